"""Measure daemon CPU from first byte to last verdict, in plain decodes of the same requests."""

import argparse
import http.client
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from benchmarks.baseline import BaselineTimer
from benchmarks.context import FIFTEEN_RULES, BenchmarkContext
from benchmarks.results import Measurement, verify_equal
from spanwarden.collector.operations import flush_collector
from spanwarden.settings import Settings
from spanwarden.storage.data_directory import get_disk_usage
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents
from tests.support.daemon_process import PROTOBUF_HEADERS, SUPPORT_RULES, DaemonProcess, wait_until
from tests.support.span_builders import get_expected_incidents
from tests.support.workload import Workload, WorkloadProfile, generate_workload, to_otlp_json

DEFAULT_SETTLE_SECONDS = Settings().settle
JSON_HEADERS = {"Content-Type": "application/json"}
TARGET_PLAIN_DECODES: dict[WorkloadProfile, float] = {"lean": 2.2, "content": 2.8}
TRANSPORT_NAMES = {"grpc": "gRPC", "http": "HTTP"}


class OtlpServer(Protocol):
    """A running process that accepts OTLP over HTTP."""

    process: subprocess.Popen[bytes]
    http_address: str


class IngestionResult(NamedTuple):
    plain_decodes: float
    microseconds_per_span: float
    spans_per_second: float
    memory_megabytes: float
    disk_ratio: float = 0
    """Store size after a clean stop, divided by the bytes sent; 0 if the daemon still runs."""
    all_plain_decodes: tuple[float, ...] = ()
    """`plain_decodes` of every run, if this result is the median of several."""


def _list_processes(server: OtlpServer) -> list[psutil.Process]:
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


def get_cpu_seconds(server: OtlpServer) -> float:
    """Return the total CPU time of `server` and its child processes."""
    return sum(sum(process.cpu_times()[:4]) for process in _list_processes(server))


def get_memory_megabytes(server: OtlpServer) -> float:
    """Return the total resident memory of `server` and its child processes."""
    return sum(process.memory_info().rss for process in _list_processes(server)) / 1e6


def send_requests(daemon: DaemonProcess, requests: Iterable[bytes], sender_count: int = 2) -> None:
    """Send `requests` over one gRPC channel from `sender_count` threads."""
    pending = iter(requests)
    daemon.send_payloads(next(pending))  # Opens the channel that the threads share.
    with ThreadPoolExecutor(sender_count) as pool:
        list(pool.map(daemon.send_payloads, pending))


def post_requests(
    address: str, requests: Iterable[bytes], sender_count: int, headers: Mapping[str, str]
) -> None:
    """POST `requests` to `address` from `sender_count` threads, retrying on 429 and 503.

    Each thread keeps one connection open, as an exporter does.
    """
    pending = iter(requests)

    def post_request(connection: http.client.HTTPConnection, body: bytes) -> bool:
        connection.request("POST", "/v1/traces", body, headers)
        response = connection.getresponse()
        content = response.read()
        if response.status not in (200, 429, 503):
            raise SystemExit(f"{address} returned status {response.status}: {content[:300]!r}")
        return response.status == 200

    def run_sender(_index: int) -> None:
        with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            for body in pending:
                wait_until(lambda body=body: post_request(connection, body), poll_interval=0.2)

    with ThreadPoolExecutor(sender_count) as pool:
        list(pool.map(run_sender, range(sender_count)))


def wait_for_verdicts(daemon: DaemonProcess) -> int:
    """Wait until `daemon` has no pending trace, and return its stored span count.

    Sleeps for the settle window first, since polling adds to the daemon's CPU time.
    """
    time.sleep(daemon.settle)
    return daemon.wait_until_settled().spans


def measure_running_daemon(
    daemon: DaemonProcess,
    workload: Workload,
    transport: str = "grpc",
    sender_count: int = 2,
    as_json: bool = False,
    wait_for_output: Callable[[], object] = lambda: None,
) -> IngestionResult:
    """Send `workload` to `daemon`, which may hold other traces, and verify the incidents."""
    bodies = list(map(to_otlp_json, workload.requests)) if as_json else workload.requests
    initial_span_count = daemon.wait_until_settled().spans
    with BaselineTimer(workload.requests) as baseline:
        started, cpu_before = time.monotonic(), get_cpu_seconds(daemon)
        if transport == "grpc":
            send_requests(daemon, bodies, sender_count)
        else:
            headers = JSON_HEADERS if as_json else PROTOBUF_HEADERS
            post_requests(daemon.http_address, bodies, sender_count, headers)
        daemon.run_operation(flush_collector)
        wall_seconds = time.monotonic() - started
        span_count = wait_for_verdicts(daemon) - initial_span_count
        wait_for_output()
        cpu_seconds = get_cpu_seconds(daemon) - cpu_before
    megabytes = get_memory_megabytes(daemon)
    trace_ids = tuple(truth.trace_id for truth in workload.ground_truth)
    incidents = daemon.run_operation(list_incidents, IncidentFilter(trace_ids=trace_ids))
    verify_equal("span count", span_count, workload.span_count)
    verify_equal(
        "incidents", {(i.trace_id, i.rule) for i in incidents}, get_expected_incidents(workload)
    )
    return IngestionResult(
        plain_decodes=cpu_seconds / baseline.seconds,
        microseconds_per_span=cpu_seconds / span_count * 1e6,
        spans_per_second=span_count / wall_seconds,
        memory_megabytes=megabytes,
    )


def measure_ingestion(
    workload: Workload,
    transport: str = "grpc",
    rules: Path = SUPPORT_RULES,
    settle: float = 2,
    **send_options: Any,
) -> IngestionResult:
    """Measure `workload` on a new daemon with an empty store."""
    with (
        tempfile.TemporaryDirectory() as directory,
        DaemonProcess(Path(directory, "data"), rules, settle=settle) as daemon,
    ):
        result = measure_running_daemon(daemon, workload, transport, **send_options)
        verify_equal("exit status after SIGTERM", daemon.stop(), 0)
        return result._replace(
            disk_ratio=get_disk_usage(daemon.data_directory) / workload.raw_bytes
        )


def measure_median_run(
    context: BenchmarkContext,
    workload: Workload,
    transport: str = "grpc",
    rules: Path = SUPPORT_RULES,
    settle: float | None = None,
) -> IngestionResult:
    """Return the median of up to five runs of `workload`, ordered by `plain_decodes`.

    One run is unreliable: a shared machine's speed can halve between the baseline and the run.
    """
    settle = settle or context.settle_seconds
    runs = [
        measure_ingestion(workload, transport, rules, settle) for _ in range(context.scale_count(5))
    ]
    runs.sort(key=lambda run: run.plain_decodes)
    return runs[len(runs) // 2]._replace(all_plain_decodes=tuple(run.plain_decodes for run in runs))


def get_reference_workload(
    context: BenchmarkContext, profile: WorkloadProfile = "lean"
) -> Workload:
    return context.get_workload(
        context.scale_count(5000 if profile == "lean" else 2500, 60), profile
    )


def get_reference_result(
    context: BenchmarkContext, profile: WorkloadProfile = "lean", transport: str = "grpc"
) -> IngestionResult:
    """Return the cached result for four rules and an empty store, for comparisons."""
    workload = get_reference_workload(context, profile)
    return context.get_or_create(
        (profile, transport), lambda: measure_median_run(context, workload, transport)
    )


def build_measurement(
    label: str, result: IngestionResult, maximum: float | None = None
) -> Measurement:
    detail = f"{result.microseconds_per_span:,.0f} µs/span; {result.spans_per_second:,.0f} spans/s"
    if result.all_plain_decodes:
        detail += f"; median of {', '.join(f'{value:.1f}' for value in result.all_plain_decodes)}"
    return Measurement(label, result.plain_decodes, "plain decodes", maximum, detail=detail)


def measure_four_rules(context: BenchmarkContext) -> Iterator[Measurement]:
    for profile, target in TARGET_PLAIN_DECODES.items():
        workload = get_reference_workload(context, profile)
        label = f"{workload.span_count:,} `{profile}` spans"
        for transport, name in TRANSPORT_NAMES.items():
            result = get_reference_result(context, profile, transport)
            yield build_measurement(f"{label} over {name}", result, target)
        if context.scale >= 1:
            result = measure_median_run(context, workload, settle=DEFAULT_SETTLE_SECONDS)
            window = f"with the default settle window of {DEFAULT_SETTLE_SECONDS:g} s"
            yield build_measurement(f"{label} over gRPC, {window}", result, target)
        detail = f"{workload.raw_bytes / 1e6:,.0f} MB sent"
        yield Measurement(
            f"Disk after a clean stop, `{profile}`", result.disk_ratio, "of raw", 0.3, detail=detail
        )


def measure_fifteen_rules(context: BenchmarkContext) -> Iterator[Measurement]:
    for profile, target in TARGET_PLAIN_DECODES.items():
        reference = get_reference_result(context, profile)
        workload = get_reference_workload(context, profile)
        result = measure_median_run(context, workload, rules=FIFTEEN_RULES)
        yield build_measurement(f"`{profile}` over gRPC", result, 1.5 * target)
        ratio = result.plain_decodes / reference.plain_decodes
        yield Measurement(f"`{profile}`, relative to four rules", ratio, "times", 1.5)


def measure_request_formats(context: BenchmarkContext) -> Iterator[Measurement]:
    """Measure OTLP/JSON requests, and one-span requests from 50 senders."""
    settle = context.settle_seconds
    for profile in TARGET_PLAIN_DECODES:
        workload = context.get_workload(context.scale_count(1000, 30), profile)
        result = measure_ingestion(workload, "http", settle=settle, as_json=True)
        yield build_measurement(f"OTLP/JSON, {workload.span_count:,} `{profile}` spans", result)
    workload = context.get_workload(context.scale_count(500, 10), batch_spans=1)
    for transport, name in TRANSPORT_NAMES.items():
        result = measure_ingestion(workload, transport, settle=settle, sender_count=50)
        label = f"{workload.span_count:,} one-span requests, 50 senders, {name}"
        yield build_measurement(label, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, default=5000)
    parser.add_argument("--profile", nargs="+", default=["lean", "content"])
    parser.add_argument("--transport", nargs="+", default=["grpc", "http"])
    options = parser.parse_args()
    for profile in options.profile:
        workload = generate_workload(options.traces, profile, random.randrange(10**6))
        for transport in options.transport:
            values = measure_ingestion(workload, transport)._asdict()
            del values["all_plain_decodes"]
            print(profile, transport, *(f"{name}={value:,.2f}" for name, value in values.items()))


if __name__ == "__main__":
    main()
