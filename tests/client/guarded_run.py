"""Runs an example agent once for each scenario, and prints a JSON report by scenario.

python -m tests.client.guarded_run INTERPRETER SCRIPT PROTOCOL DIRECTORY SCENARIO...
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import spanwarden
from spanwarden.collector.operations import flush_collector
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.journal import Journal
from spanwarden.storage.queries.traces import TraceFilter, find_traces, stream_evaluated_traces
from tests.support.daemon_process import DaemonProcess
from tests.support.ports import find_free_port

PRECONDITION = {"require": "read_order", "before": "write_refund", "same": "order_id"}
RULES = [
    {"id": "read-before-refund", **PRECONDITION, "scope": "session", "mode": "block"},
    # Denies every call unless the adapter sends the user's message.
    {"id": "known-order", "ground": "*", "values": ["order_id"], "mode": "block"},
]
MESSAGES = [{"role": "user", "content": "Please refund order 991."}]

interpreter, script, protocol, directory = *sys.argv[1:4], Path(sys.argv[4])
rules_path = directory / "rules.yaml"
rules_path.write_text(json.dumps({"rules": RULES}))


def run_scenario(daemon, scenario):
    ledger_path, command = directory / scenario, [interpreter, script, "--variant=retrying"]
    ledger_path.touch()
    environment = os.environ | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{getattr(daemon, protocol + '_address')}",
        "SHOP_LEDGER": str(ledger_path),
    }
    if scenario in ("obey", "ignore"):
        wrapper_path = Path(__file__).with_name("agents") / "in_process_guard.py"
        command[1:1] = [wrapper_path, sysconfig.get_path("purelib"), rules_path, scenario]
    else:
        address = daemon.http_address if scenario == "daemon" else f"127.0.0.1:{find_free_port()}"
        environment["SPANWARDEN_GUARD_URL"] = f"http://{address}"
    request = json.dumps({"messages": MESSAGES, "conversation_id": scenario})
    answer = subprocess.check_output(command, input=request, env=environment, text=True)
    daemon.wait_until_settled()
    daemon.run_operation(flush_collector)
    with connect_to_store(daemon.data_directory) as store:
        traces = stream_evaluated_traces(store, store.run_operation(find_traces, TraceFilter()))
        [(trace, results)] = [each for each in traces if each[0].session_id == scenario]
    incidents = [each for each in daemon.get_incidents() if each.session_id == scenario]
    journal = Journal(daemon.data_directory)
    entries = journal.read_entries([entry.number for entry in journal.iter_entries()])
    report = spanwarden.check_spans(b"".join(payload for _, payload in entries), rules_path)
    return {
        "answer": answer.strip(),
        "real_calls": ledger_path.read_text().split(),
        "incidents": [[each.state, each.rule, each.service] for each in incidents],
        "denied_calls": [call.name for call in trace.denied_calls],
        "verdicts": [result.verdict for result in results],
        "file_verdicts": [result.verdict for result in report.checked[-1][1]],
    }


with DaemonProcess(directory / "data", rules_path) as daemon_process:
    print(json.dumps({name: run_scenario(daemon_process, name) for name in sys.argv[5:]}))
