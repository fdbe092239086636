"""Measure the CPU time to read and assemble traces, in plain decodes of the same requests.

python -m benchmarks.dialects [DIRECTORY]    # captures, in one subdirectory per instrumentation
"""

import gc
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.baseline import split_by_signal, time_plain_decode
from benchmarks.context import CAPTURES_DIRECTORY, list_capture_files
from benchmarks.results import verify_equal
from spanwarden.traces.files.reader import read_requests
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from tests.support.workload import generate_workload

ROUND_COUNT = 11


def time_reader(requests: Sequence[tuple[otlp.Signal, bytes]]) -> tuple[float, float, int]:
    """Return the CPU seconds to read and to assemble decoded `requests`, and the call count."""
    reader = TraceReader()
    batches = [otlp.decode_request(*request) for request in requests]
    started = time.process_time()
    spans = [span for batch in batches for span in reader.read_batch(batch)]
    read_seconds = time.process_time() - started
    spans_by_trace = defaultdict(list)
    for span in spans:
        spans_by_trace[span.trace_id].append(span)
    started = time.process_time()
    call_count = sum(
        len(reader.assemble_trajectory(*item).calls) for item in spans_by_trace.items()
    )
    return read_seconds, time.process_time() - started, call_count


def print_reader_cost(
    name: str, requests: Sequence[tuple[otlp.Signal, bytes]], expected_calls: int | None = None
) -> None:
    """Print the minimum read and assembly times of `ROUND_COUNT` rounds, in plain decodes."""
    bodies = split_by_signal(requests)
    rounds = [(time_plain_decode(*bodies), *time_reader(requests)) for _ in range(ROUND_COUNT)]
    baseline, read_seconds, assembly_seconds, call_count = map(min, zip(*rounds, strict=True))
    if expected_calls is not None:
        verify_equal(f"call count of {name}", call_count, expected_calls)
    durations = (read_seconds, assembly_seconds, read_seconds + assembly_seconds)
    print(f"{name:30}", *(f"{seconds / baseline:9.2f}" for seconds in durations))


def main(captures_directory: Path) -> None:
    gc.freeze()
    print(f"{'':30}", *(f"{title:>9}" for title in ("read", "assemble", "total")))
    for profile in ("lean", "content"):
        workload = generate_workload(100, profile, seed=time.time_ns())
        call_count = sum(len(trace.calls) for trace in workload.ground_truth)
        print_reader_cost(profile, [("traces", body) for body in workload.requests], call_count)
    for directory in sorted(path for path in captures_directory.glob("*") if path.is_dir()):
        requests = read_requests(list_capture_files(directory), sys.exit)
        print_reader_cost(directory.name, list(requests))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else CAPTURES_DIRECTORY)
