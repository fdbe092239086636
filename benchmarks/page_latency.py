"""Measure page latency on a large store during ingestion. Exit with 1 if a page is too slow."""

import argparse
import itertools
import statistics
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pyarrow

from benchmarks.ingestion import get_cpu_seconds
from spanwarden.collector.pipeline.incidents import compute_incident_id
from spanwarden.replay.results.repository import save_run
from spanwarden.storage import remasking
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.database import Store
from spanwarden.storage.queries import judgments
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents
from spanwarden.storage.trace_rows import compute_trace_key
from tests.support import browser, sample_data
from tests.support.daemon_process import DaemonProcess, send_http_request
from tests.support.workload import BATCH_SPANS, generate_workload

TARGET_MS = 300
SEED_TRACE_COUNT = 2000
LONG_TRACE_CALL_COUNT = 10_000


class PageLatency(NamedTuple):
    median_ms: float
    max_ms: float
    mean_cpu_ms: float
    """The daemon's CPU time per request, including concurrent ingestion."""


def build_store(data_directory: Path, rules: Path, trace_count: int) -> None:
    """Create a store of about `trace_count` traces in `data_directory`, with all incidents open.

    A daemon writes the seed rows; the other rows are copies with new ids and earlier timestamps.
    """
    start_ns = time.time_ns() - (SEED_TRACE_COUNT + 600) * 10**9
    with DaemonProcess(data_directory, rules) as daemon:
        daemon.send_payloads(*generate_workload(SEED_TRACE_COUNT - 100, start_ns=start_ns).requests)
        daemon.send_payloads(*sample_data.generate_requests(100))
        daemon.wait_until_settled()
        daemon.stop()
    with closing(Store(data_directory, write=True)) as store:
        duplicate_rows(store, trace_count // SEED_TRACE_COUNT - 1)
        for number in range(30):
            passes = {f"case-{case}": 5 - (case * number % 17 == 1) for case in range(100)}
            save_run(LocalConnection(store), sample_data.build_suite_run(number, passes))
        judgments.save_judgments(
            store, sample_data.JUDGE_VERSION, sample_data.build_judgments(2000)
        )
        judgments.save_labels(store, {f"item-{number:04}": "pass" for number in range(300)})
    with DaemonProcess(data_directory, rules) as daemon:
        daemon.send_payloads(
            sample_data.build_long_trace(LONG_TRACE_CALL_COUNT).build_request("Done.")
        )
        for age in (300, 200, 100):
            daemon.send_payloads(
                sample_data.build_overlapping_refund(session="c-1", age_seconds=age).build_request(
                    "Refunded."
                )
            )
        daemon.wait_until_settled()
        daemon.stop()


def duplicate_rows(store: Store, copy_count: int) -> None:
    """Insert `copy_count` copies of each trace and incident, with new ids and earlier times."""
    old_ids = [trace_id for (trace_id,) in store.query_rows("SELECT trace_id FROM traces")]
    ((max_position,),) = store.query_rows("SELECT max(position) FROM traces")
    with store.open_snapshot() as cursor:
        for table in ("traces", "trace_chunks", "incidents"):
            cursor.execute(f"CREATE TEMP TABLE seed_{table} AS FROM {table}")
        for index in range(1, copy_count + 1):
            new_ids = [f"{trace_id[:24]}{index:08x}" for trace_id in old_ids]
            ids = {"old": old_ids, "new": new_ids, "key": list(map(compute_trace_key, new_ids))}
            cursor.register("ids", pyarrow.table(ids))
            offset = f"INTERVAL {(copy_count + 1 - index) * 2400} SECOND"
            shared_columns = f"""new AS trace_id, 'agent-{index % 7}' AS service,
                '{"production" if index % 3 else "staging"}' AS environment,
                'user-' || key % 5000 AS user_id"""
            cursor.execute(
                f"""
                INSERT INTO traces SELECT seed.* REPLACE ({shared_columns},
                    position + {index * max_position} AS position, key AS trace_key,
                    key // 2 AS session_key, 'c-' || new AS session_id,
                    started_at - {offset} AS started_at, ended_at - {offset} AS ended_at,
                    received_at - {offset} AS received_at, NULL AS due,
                    regexp_replace(replace(outline, old, new),
                        '"session_id":"[^"]*"', '"session_id":"c-' || new || '"') AS outline
                ) FROM seed_traces seed JOIN ids ON trace_id = old ORDER BY seed.position;
                INSERT INTO trace_chunks SELECT seed.* REPLACE (new AS trace_id,
                    position + {index * max_position} AS position, replace(data, old, new) AS data
                ) FROM seed_trace_chunks seed JOIN ids ON trace_id = old ORDER BY seed.position;
                INSERT INTO incidents SELECT seed.* REPLACE ({shared_columns},
                    sha256(new || '/' || rule)[:16] AS id, opened_at - {offset} AS opened_at
                ) FROM seed_incidents seed JOIN ids ON trace_id = old
                """
            )
        cursor.execute("COMMIT; CHECKPOINT")
    # As in a store that a daemon wrote, no row remains to be searched for copies of secrets.
    last_position = (copy_count + 1) * max_position
    with store.open_transaction() as cursor:
        cursor.execute("UPDATE progress SET last_position = ?", [last_position])
    remasking.save_progress(store, last_position, [])


def get_page_paths(daemon: DaemonProcess) -> dict[str, str]:
    """Return the URL path of each page to measure, by label."""
    (recent,) = daemon.run_operation(list_incidents, IncidentFilter(rule="read-before-refund"), 1)
    old = daemon.run_operation(list_incidents, IncidentFilter(service="agent-1"))[-1]
    deletions = daemon.run_operation(list_incidents, IncidentFilter(rule="never-delete"))
    step_reference = f"step {LONG_TRACE_CALL_COUNT * 2 // 3}"
    long_trace_id = next(i.trace_id for i in deletions if step_reference in i.message)
    return {
        "overview": "/",
        "overview, all time": "/?period=all",
        "alert's list": "/incidents?rule=never-delete&service=agent-1&state=open",
        "all incidents": "/incidents",
        "recent incident": f"/incidents/{recent.id}",
        "old incident": f"/incidents/{old.id}",
        "traces": "/traces",
        "traces, page 200": "/traces?page=200",
        "traces by tool": "/traces?tool=delete_customer&environment=staging&verdict=fail",
        "traces by rule": "/traces?rule=small-vouchers&verdict=unknown",
        "one user's traces": "/traces?user=user-7",
        "old trace": f"/traces/{old.trace_id}",
        "long incident": f"/incidents/{compute_incident_id(long_trace_id, 'never-delete')}",
        "long trace": f"/traces/{long_trace_id}?page=30",
        "rules": "/rules",
        "rules, all time": "/rules?period=all",
        "suite runs": "/runs",
        "suite run": "/runs/latest",
        "two runs": "/runs/compare",
        "labelling": "/labels",
    }


def send_until_stopped(
    daemon: DaemonProcess, spans_per_second: int, stop_event: threading.Event
) -> None:
    for seed in itertools.count(time.time_ns()):
        for payload in generate_workload(100, seed=seed, start_ns=time.time_ns()).requests:
            if stop_event.wait(BATCH_SPANS / spans_per_second):
                return
            daemon.send_payloads(payload)


def time_page(daemon: DaemonProcess, path: str, request_count: int) -> PageLatency:
    durations, cpu_before = [], get_cpu_seconds(daemon)
    for _ in range(request_count):
        started = time.perf_counter()
        assert send_http_request(daemon.admin_address, "GET", path).status == 200, path
        durations.append(1000 * (time.perf_counter() - started))
    cpu_ms = 1000 * (get_cpu_seconds(daemon) - cpu_before) / request_count
    return PageLatency(statistics.median(durations), max(durations), cpu_ms)


def time_browser_navigation(url: str) -> float:
    """Return the milliseconds for Chromium to load the page after `url` and expand a step."""
    with browser.launch_chromium() as chromium:
        page = chromium.new_page()
        page.goto(url)
        started = time.perf_counter()
        page.click("[rel=next]")
        page.click(".step >> nth=100")
        return 1000 * (time.perf_counter() - started)


def measure_pages(
    data_directory: Path, rules: Path, spans_per_second: int, request_count: int
) -> float:
    """Print the latency of each page, and return the highest median in milliseconds."""
    max_median_ms, stop_event = 0.0, threading.Event()
    with DaemonProcess(data_directory, rules, settle=2) as daemon:
        trace_count = daemon.wait_until_settled().traces
        print(f"{trace_count:,} traces stored; ingesting {spans_per_second:,} spans/s")
        paths = get_page_paths(daemon)
        sender = threading.Thread(
            target=send_until_stopped, args=(daemon, spans_per_second, stop_event)
        )
        sender.start()
        try:
            print(f"{'ms':20}{'median':>8}{'max':>8}{'CPU':>8}")
            for label, path in paths.items():
                latency = time_page(daemon, path, request_count)
                max_median_ms = max(max_median_ms, latency.median_ms)
                print(f"{label:20}" + "".join(f"{value:8.0f}" for value in latency), flush=True)
            if browser.CHROMIUM_PATH:
                duration = time_browser_navigation(
                    f"http://{daemon.admin_address}{paths['long trace']}"
                )
                print(f"Chromium: next page of the long trace, and one step: {duration:.0f} ms")
        finally:
            stop_event.set()
            sender.join()
        daemon.stop()
    return max_median_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, default=500_000)
    parser.add_argument("--rate", type=int, default=2000, help="spans per second")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument(
        "--keep", type=Path, help="a directory in which to keep and reuse the store"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        data_directory, rules = directory / "data", directory / "rules.yaml"
        rules.write_text(sample_data.RULES)
        if not data_directory.exists():
            build_store(data_directory, rules, options.traces)
        sys.exit(measure_pages(data_directory, rules, options.rate, options.repeats) > TARGET_MS)


if __name__ == "__main__":
    main()
