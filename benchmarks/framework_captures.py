"""Sends copies of framework captures to the daemon, and compares its verdicts with `check`.

Each copy has new ids. Copies are concatenated into requests of about `BATCH_SPANS` spans.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.baseline import BaselineTimer, split_by_signal
from benchmarks.batch_commands import RULES_AND_JSON_OPTIONS
from benchmarks.context import (
    CAPTURES_DIRECTORY,
    REPOSITORY_ROOT,
    BenchmarkContext,
    list_capture_files,
)
from benchmarks.id_rewriter import create_id_rewriter, parse_spans
from benchmarks.ingestion import get_cpu_seconds, wait_for_verdicts
from benchmarks.results import Measurement, verify_equal
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.traces import stream_evaluated_traces
from spanwarden.traces.files.reader import read_requests
from tests.support.daemon_process import DaemonProcess
from tests.support.workload import BATCH_SPANS

CORPUS_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "corpus" / "frameworks"
SETTLE_SECONDS = 0.5


def measure_frameworks(context: BenchmarkContext) -> Iterator[Measurement]:
    root = CORPUS_DIRECTORY if CORPUS_DIRECTORY.is_dir() else CAPTURES_DIRECTORY
    directories = sorted(path for path in root.iterdir() if path.is_dir())
    if context.scale < 1:
        directories = context.rng.sample(directories, context.scale_count(len(directories), 2))
    # A short idle timeout evaluates a trace without a root span promptly, as `check` does.
    env = {"SPANWARDEN_IDLE": str(SETTLE_SECONDS)}
    with DaemonProcess(context.allocate_path(), settle=SETTLE_SECONDS, env=env) as daemon:
        # Warm-up, so that the first measurement excludes the daemon's first commit.
        _measure_framework(context, daemon, directories[0], BATCH_SPANS)
        for directory in directories:
            yield _measure_framework(context, daemon, directory, context.scale_count(20_000))


def _measure_framework(
    context: BenchmarkContext, daemon: DaemonProcess, directory: Path, min_span_count: int
) -> Measurement:
    """Send `daemon` at least `min_span_count` spans, copied from the captures in `directory`."""
    name, paths = directory.name, list_capture_files(directory)
    check = context.run_command("check", *paths, *RULES_AND_JSON_OPTIONS, expected_status=None)
    records = [json.loads(line) for line in check.stdout.splitlines()]
    originals = list(read_requests(paths, sys.exit))
    spans_per_copy = sum(len(parse_spans(body)) for signal, body in originals if signal == "traces")
    verify_equal(f"span count of {name}", sum(r["spans"] for r in records), spans_per_copy)
    copies_per_request = max(BATCH_SPANS // spans_per_copy, 1)
    round_count = math.ceil(min_span_count / spans_per_copy / copies_per_request)
    span_count = spans_per_copy * copies_per_request * round_count
    trace_ids = [bytes.fromhex(record["trace_id"]) for record in records]
    session_ids = sorted({record["session_id"] for record in records} - {None})

    body_by_signal = defaultdict(bytes)
    for signal, body in originals:
        body_by_signal[signal] += body

    requests, expected = [], {}
    for _ in range(round_count):
        rewriters = [
            create_id_rewriter(context.rng, trace_ids, session_ids)
            for _ in range(copies_per_request)
        ]
        for signal, body in body_by_signal.items():
            requests.append((signal, b"".join(rewrite_ids(body) for rewrite_ids in rewriters)))
        for trace_id, record in zip(trace_ids, records, strict=True):
            verdicts = {result["rule"]: result["verdict"] for result in record["results"]}
            expected |= {rewrite_ids(trace_id).hex(): verdicts for rewrite_ids in rewriters}

    initial_span_count = daemon.wait_until_settled().spans
    trace_requests, log_requests = split_by_signal(requests)
    with BaselineTimer(trace_requests, log_requests) as baseline:
        cpu_before = get_cpu_seconds(daemon)
        for signal, body in requests:
            daemon.send_payloads(body, signal=signal)
        stored_span_count = wait_for_verdicts(daemon) - initial_span_count
        cpu_seconds = get_cpu_seconds(daemon) - cpu_before
    with connect_to_store(daemon.data_directory) as store:
        actual = {
            trace.trace_id: {result.rule: result.verdict for result in results}
            for trace, results in stream_evaluated_traces(store, list(expected))
        }
    verify_equal(f"stored span count of {name}", stored_span_count, span_count)
    verify_equal(f"verdicts for {name}", actual, expected)

    kilobytes_per_span = sum(len(body) for _, body in requests) / span_count / 1000
    detail = f"{cpu_seconds / span_count * 1e6:,.0f} µs per span of {kilobytes_per_span:.1f} KB"
    if log_requests:
        detail += ", including log events"
    return Measurement(
        f"`{name}`", cpu_seconds / baseline.seconds, "plain decodes", 4, detail=detail
    )
