"""Runs an example agent whose tools ask a `spanwarden.Guard`.

python in_process_guard.py SITE_PACKAGES RULES obey|ignore SCRIPT ARGUMENT...
"""

import functools
import importlib
import runpy
import sys
from pathlib import Path

site_packages, rules_path, behavior, *sys.argv = sys.argv[1:]
# A framework's environment has only the client, so the engine comes from the repository.
sys.path[:0] = [str(Path(__file__).parents[3]), str(Path(sys.argv[0]).parent)]
sys.path.append(site_packages)
shop = importlib.import_module("shop")
session = importlib.import_module("spanwarden").Guard(rules_path).open_session("conversation")
session.record_user_message("Please refund order 991.")
sys.path.remove(site_packages)


def guard_tool(function):
    @functools.wraps(function)
    def run_guarded(order_id):
        decision = session.check_call(function.__name__, {"order_id": order_id})
        if not decision.allowed:
            return function(order_id) if behavior == "ignore" else {"error": decision.message}
        result = function(order_id)
        session.record_result(decision.call_id, result)
        return result

    return run_guarded


shop.read_order, shop.write_refund = guard_tool(shop.read_order), guard_tool(shop.write_refund)
runpy.run_path(sys.argv[0])
