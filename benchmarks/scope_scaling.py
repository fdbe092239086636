"""Measure one more trace in the pipeline, for a short and a long history of one user or session.

    python -m benchmarks.scope_scaling [SCENARIO...]

A trace is masked, journaled, assembled and evaluated, at a user's 10th and 1,000th trace and at a
session's 10th and 20,000th turn. The commit is excluded, because its fixed cost would hide growth.
Then the pipeline restarts, and a trace that exceeds a limit must fail. `rebuild` is its CPU time,
and `longest pause` is the most CPU time for which the pipeline could evaluate no other trace.

Exits with status 1 if a verdict is wrong, if the long history costs over twice the CPU, or if a
pause exceeds its limit.
"""

import hashlib
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.util.runtime import configure_gc
from tests.support.pipeline_harness import SETTLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

MAX_GROWTH_RATIO = 2
MAX_PAUSE_SECONDS = 0.5
_SHORT_COUNT = 10
_SAMPLE_COUNT = 100
_SECONDS_PER_TRACE = 4
_RULES: list[dict[str, Any]] = [
    {"id": "cap", "limit": "refund", "sum": "args.amount", "max": 10**5},
    {"id": "read-first", "require": "read", "before": "refund", "same": "order"},
    {"id": "grounded", "ground": "refund", "values": ["order"]},
    {"id": "repeat", "repeat": "*", "max": 2},
]


class Scenario(NamedTuple):
    scope: str = "session"
    long_count: int = 20_000
    mask_interval: int = 0
    """If positive, each trace whose index is a multiple of it reads a new credential."""
    has_copy: bool = False
    """Whether the second trace reads an unmasked copy of the first credential."""
    has_other_system: bool = False
    """Whether another service makes the `read` of every fifth trace."""


SCENARIOS = {
    "user": Scenario("user", 1000),
    "session": Scenario(),
    "copied-mask": Scenario(mask_interval=10**9, has_copy=True),
    "many-masks": Scenario(mask_interval=1),
    "two-systems": Scenario(has_other_system=True),
}


class Turn(NamedTuple):
    trace: TraceBuilder
    spans: list[Any]
    other_spans: list[Any]
    """The spans of the other service."""


def build_turn(scenario: Scenario, name: str, index: int, amount: int = 1) -> Turn:
    """Return the trace at `index` of the session and user `name`."""
    start, order = index * _SECONDS_PER_TRACE, f"A{index}"
    trace, content = TraceBuilder(name, start, name), {"order": order, "text": "lorem ipsum " * 80}
    if scenario.mask_interval and index % scenario.mask_interval == 0:
        content["token"] = hashlib.md5(f"{name}{index}".encode()).hexdigest()
    elif scenario.has_copy and index == 1:
        content["note"] = hashlib.md5(f"{name}0".encode()).hexdigest()
    result = json.dumps(content)
    spans = [trace.build_tool_span("refund", (start + 1.5, start + 2), order=order, amount=amount)]
    is_shared = scenario.has_other_system and index % 5 == 4
    reader = TraceBuilder(name, start, name) if is_shared else trace
    read_span = reader.build_tool_span("read", (start + 0.5, start + 1), result=result, order=order)
    if is_shared:
        return Turn(trace, [*spans, trace.build_root_span()], [read_span, reader.build_root_span()])
    return Turn(trace, [read_span, *spans, trace.build_root_span()], [])


def ingest_turns(harness: PipelineHarness, *turns: Turn) -> float:
    """Ingest `turns`, and return the CPU seconds."""
    payloads = [build_export_request(*(span for turn in turns for span in turn.spans))]
    if other_spans := [span for turn in turns for span in turn.other_spans]:
        payloads.insert(0, build_export_request(*other_spans, service="triage"))
    start_time = time.process_time()
    for payload in payloads:
        trace_ids = otlp.decode_request("traces", payload).to_summary().trace_ids
        harness.ingest_payload(harness.store.masker.mask_request("traces", payload, trace_ids))
    return time.process_time() - start_time


def measure_turns(harness: PipelineHarness, scenario: Scenario) -> tuple[float, float]:
    """Return the median CPU seconds of a trace in a short history, and in a long one."""
    for indexes in batched(range(scenario.long_count - 1), 500, strict=False):
        ingest_turns(harness, *(build_turn(scenario, "long", index) for index in indexes))
        harness.advance_clock(SETTLE_SECONDS + 1)
    short_costs, long_costs = [], []
    for number in range(_SAMPLE_COUNT):
        # With two systems, both samples are traces that depend on the other one.
        step = 5 if scenario.has_other_system else 1
        for index in range(_SHORT_COUNT):
            cost = ingest_turns(harness, build_turn(scenario, f"short-{number}", index))
        short_costs.append(cost)
        index = scenario.long_count - 1 + step * number
        long_costs.append(ingest_turns(harness, build_turn(scenario, "long", index)))
    harness.advance_clock(SETTLE_SECONDS + 1)
    return statistics.median(short_costs), statistics.median(long_costs)


def measure_rebuild(harness: PipelineHarness, turn: Turn) -> list[float]:
    """Restart, ingest `turn`, and return the CPU seconds of each time slice."""
    harness.restart_pipeline()
    harness.is_sliced = True
    slice_seconds = [ingest_turns(harness, turn)]
    while harness.pipeline.processor.has_suspended_evaluations:
        start_time = time.process_time()
        harness.pipeline.processor.advance_time(harness.now)
        slice_seconds.append(time.process_time() - start_time)
    harness.is_sliced = False
    harness.advance_clock(SETTLE_SECONDS + 1)
    return slice_seconds


def measure_scenario(directory: Path, name: str) -> bool:
    """Print the costs of the scenario `name`; return whether they and the verdicts are right."""
    scenario = SCENARIOS[name]
    harness = PipelineHarness(directory, *(rule | {"scope": scenario.scope} for rule in _RULES))
    with closing(harness.store):
        short_cost, long_cost = measure_turns(harness, scenario)
        # This amount exceeds the cap only if every earlier trace is counted.
        earlier_count = scenario.long_count - 1 + _SAMPLE_COUNT
        turn = build_turn(scenario, "long", scenario.long_count + 1000, 10**5 - earlier_count + 1)
        slice_seconds = measure_rebuild(harness, turn)
        is_correct = bool(harness.get_incident_states() == {(turn.trace.trace_id, "cap"): "open"})
        verdicts = [harness.get_result(turn.trace, index).verdict for index in range(len(_RULES))]
        is_correct &= verdicts == ["fail", "pass", "pass", "pass"]
    print(
        f"{name}: {short_cost * 1e6:.0f} µs at trace {_SHORT_COUNT}, {long_cost * 1e6:.0f} µs at "
        f"{scenario.long_count:,}, ratio {long_cost / short_cost:.2f}; "
        f"rebuild {sum(slice_seconds):.2f} s, longest pause {max(slice_seconds):.2f} s; "
        f"verdicts {'correct' if is_correct else f'WRONG {verdicts}'}"
    )
    is_flat = long_cost <= MAX_GROWTH_RATIO * short_cost
    return is_correct and is_flat and max(slice_seconds) <= MAX_PAUSE_SECONDS


def main() -> int:
    configure_gc(50_000)
    outcomes = []
    for name in sys.argv[1:] or SCENARIOS:
        with tempfile.TemporaryDirectory() as directory:
            outcomes.append(measure_scenario(Path(directory), name))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
