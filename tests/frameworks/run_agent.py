"""Runs an agent against a new daemon, and prints the stored trajectories as JSON.

python -m tests.frameworks.run_agent DATA_DIRECTORY COMMAND...

With the variable GUARD_RULES, the daemon has that rule file and the agent gets the guard's URL.
"""

import os
import subprocess
import sys

import msgspec

from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.traces import TraceFilter, find_traces, stream_evaluated_traces
from tests.support.daemon_process import SUPPORT_RULES, DaemonProcess

if __name__ == "__main__":
    data_directory, *command = sys.argv[1:]
    with DaemonProcess(data_directory, os.getenv("GUARD_RULES", SUPPORT_RULES)) as daemon:
        # As under `spanwarden test`, only this variable gives the port.
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{daemon.http_address}"}
        if "GUARD_RULES" in os.environ:
            variables["SPANWARDEN_GUARD_URL"] = f"http://{daemon.http_address}"
        subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
        daemon.wait_until_settled()
        with connect_to_store(daemon.data_directory) as store:
            traces = stream_evaluated_traces(store, store.run_operation(find_traces, TraceFilter()))
            print(msgspec.json.encode([trace for trace, _ in traces]).decode())
