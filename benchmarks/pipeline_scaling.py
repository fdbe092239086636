"""Measure how the pipeline's CPU time grows with rules, trace length and the cost of a rule.

    python -m benchmarks.pipeline_scaling

Every measurement covers journaling, assembly, evaluation and commits, and checks the incidents.
Exits with status 1 if an incident is wrong, or if a ratio or the memory exceeds its limit.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

from spanwarden.util.runtime import configure_gc
from tests.support.pipeline_harness import SETTLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

MAX_GROWTH_RATIO = 2
MAX_DELAY_RATIO = 0.25
MAX_MEMORY_MEGABYTES = 600
_TRACE_COUNT = 4000
_SPANS_PER_REQUEST = 512
_COSTLY_CONDITION = "args.ids.exists(a, args.ids.filter(b, a == b).size() > 1)"

type Incidents = set[tuple[str, str]]


@contextmanager
def open_pipeline(
    rule_count: int, *extra_rules: dict[str, Any], scope: str = "trace"
) -> Iterator[PipelineHarness]:
    rules = [
        {"id": f"rule-{index}", "require": f"read_{index}", "before": f"write_{index}"}
        if index % 2
        else {"id": f"rule-{index}", "forbid": f"tool_{index}"}
        for index in range(rule_count)
    ]
    with tempfile.TemporaryDirectory() as directory:
        harness = PipelineHarness(
            Path(directory), *(rule | {"scope": scope} for rule in (*rules, *extra_rules))
        )
        with closing(harness.store):
            # The first commit loads modules and creates the metric series.
            harness.send_spans(*build_spans(["search"])[1])
            harness.advance_clock(SETTLE_SECONDS + 1)
            yield harness


def build_spans(tools: list[str], index: int = 0, turn_count: int = 0) -> tuple[str, list[Any]]:
    """Return the id and the spans of a new trace that calls `tools`.

    With a `turn_count`, it is the trace at `index` among sessions and users of that length.
    """
    name = str(index // turn_count) if turn_count else None
    trace = TraceBuilder(name, 10 * index, name) if name else TraceBuilder()
    return trace.trace_id, [*map(trace.build_tool_span, tools), trace.build_root_span()]


def check_incidents(harness: PipelineHarness, expected: Incidents) -> None:
    if (actual := set(harness.get_incident_states())) != expected:
        sys.exit(f"expected the incidents {expected}, but found {actual}")


def time_spans(harness: PipelineHarness, spans: list[Any], expected: Incidents) -> float:
    """Return the CPU seconds for `spans`, which arrive as one request every 0.1 s."""
    batches = batched(spans, _SPANS_PER_REQUEST, strict=False)
    payloads = [build_export_request(*batch) for batch in batches]
    start_time = time.process_time()
    for payload in payloads:
        harness.ingest_payload(payload)
        harness.advance_clock(0.1)
    harness.advance_clock(SETTLE_SECONDS + 1)
    cpu_seconds = time.process_time() - start_time
    check_incidents(harness, expected)
    return cpu_seconds


def measure_trace_cost(rule_count: int, scope: str = "trace", turn_count: int = 0) -> float:
    trace_id, spans = build_spans(["tool_0"], 0, turn_count)
    for index in range(1, _TRACE_COUNT):
        spans += build_spans(["read_1", "write_1", "search"], index, turn_count)[1]
    with open_pipeline(rule_count, scope=scope) as harness:
        return time_spans(harness, spans, {(trace_id, "rule-0")}) / _TRACE_COUNT


def measure_span_cost(span_count: int) -> float:
    trace_id, spans = build_spans(["read_1", "write_1"] * (span_count // 2) + ["write_3"])
    with open_pipeline(20) as harness:
        return time_spans(harness, spans, {(trace_id, "rule-3")}) / span_count


def measure_delay(scope: str) -> tuple[float, float]:
    """Return the CPU seconds until the incidents of a cheap trace and of an earlier costly one."""
    costly = TraceBuilder(None if scope == "trace" else "costly")
    id_lists = [list(range(90))] * 5000 + [[1, 1]]
    spans = [costly.build_tool_span("update", ids=ids) for ids in id_lists]
    payload = build_export_request(*spans, costly.build_root_span(), service="batch")
    cheap_id, cheap_spans = build_spans(["tool_0"])
    rule = {"id": "costly", "forbid": {"tool": "update", "where": _COSTLY_CONDITION}}
    with open_pipeline(20, rule, scope=scope) as harness:
        harness.is_sliced = True
        start_time = time.process_time()
        harness.ingest_payload(payload)
        harness.send_spans(*cheap_spans)
        delay_seconds = time.process_time() - start_time
        check_incidents(harness, {(cheap_id, "rule-0")})
        harness.pipeline.commit_traces(harness.now, flush_all=True)
        total_seconds = time.process_time() - start_time
        check_incidents(harness, {(cheap_id, "rule-0"), (costly.trace_id, "costly")})
    return delay_seconds, total_seconds


def report_ratio(label: str, seconds: float, base_seconds: float, max_ratio: float) -> bool:
    ratio = seconds / base_seconds
    print(f"{label}: {seconds * 1e3:.3f} ms against {base_seconds * 1e3:.3f}, ratio {ratio:.2f}")
    return ratio <= max_ratio


def main() -> int:
    configure_gc(50_000)
    outcomes = []
    for scope, turn_count in (("trace", 0), ("session", 3), ("session", 40), ("user", 40)):
        label = f"a trace under 2,000 {scope} rules, and 20"
        label += f", in groups of {turn_count}" if turn_count else ""
        costs = [measure_trace_cost(rule_count, scope, turn_count) for rule_count in (2000, 20)]
        outcomes.append(report_ratio(label, costs[0], costs[1], MAX_GROWTH_RATIO))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"peak memory under 2,000 rules: {peak_megabytes} MB")
    outcomes.append(peak_megabytes <= MAX_MEMORY_MEGABYTES)
    span_costs = measure_span_cost(50_000), measure_span_cost(5000)
    label = "a span in a trace of 50,000, and 5,000"
    outcomes.append(report_ratio(label, *span_costs, MAX_GROWTH_RATIO))
    for scope in ("trace", "session"):
        label = f"delay by a costly {scope} rule, and its cost"
        outcomes.append(report_ratio(label, *measure_delay(scope), MAX_DELAY_RATIO))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
