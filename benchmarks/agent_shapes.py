"""Measures the daemon and `check` on the workloads of `agent_workload`, and how their cost grows.

A model span repeats the conversation, so a conversation's bytes are quadratic in its length. The
cost of a byte must not rise with that length.
"""

from collections.abc import Iterator

from benchmarks.agent_workload import SHAPES, AgentShape, generate_agent_workload
from benchmarks.baseline import BaselineTimer
from benchmarks.batch_commands import RULES_AND_JSON_OPTIONS, verify_records
from benchmarks.context import BenchmarkContext
from benchmarks.ingestion import measure_ingestion
from benchmarks.results import Measurement
from tests.support.span_builders import get_expected_incidents
from tests.support.workload import Workload

_WORKLOAD_BYTES = 200 * 10**6
_LENGTH_FACTOR = 4
_MAX_GROWTH_RATIO = 1.2


def measure_shapes(context: BenchmarkContext) -> Iterator[Measurement]:
    for name, shape in SHAPES.items():
        rows = list(_measure_shape(context, name, shape))
        yield from rows
        if context.scale < 1:
            continue
        for row, longer_row in zip(
            rows, _measure_shape(context, name, _lengthen_shape(shape)), strict=True
        ):
            yield Measurement(
                f"{row.label}, {_LENGTH_FACTOR} times as long",
                longer_row.value / row.value,
                "times",
                _MAX_GROWTH_RATIO,
                detail=longer_row.detail,
            )


def _lengthen_shape(shape: AgentShape) -> AgentShape:
    if shape.turn_count > 1:
        return shape._replace(turn_count=_LENGTH_FACTOR * shape.turn_count)
    return shape._replace(calls_per_turn=_LENGTH_FACTOR * shape.calls_per_turn)


def _measure_shape(
    context: BenchmarkContext, name: str, shape: AgentShape
) -> Iterator[Measurement]:
    """Yield the CPU time per byte of the daemon and of `check`, and the daemon's memory."""
    workload = generate_agent_workload(shape, context.scale_count(_WORKLOAD_BYTES), context.seed)
    megabytes = workload.raw_bytes / 1e6
    result = measure_ingestion(workload, settle=context.settle_seconds)
    yield Measurement(
        f"{name}: daemon CPU",
        result.microseconds_per_span * workload.span_count / 1000 / megabytes,
        "ms per MB",
        detail=f"{result.plain_decodes:.1f} plain decodes; {len(workload.ground_truth):,} traces, "
        f"{megabytes:,.0f} MB; disk {result.disk_ratio:.3f} of that",
    )
    yield Measurement(f"{name}: daemon memory afterwards", result.memory_megabytes, "MB")
    cpu_seconds, plain_decodes = _time_check(context, workload)
    yield Measurement(
        f"{name}: `check` CPU",
        cpu_seconds * 1000 / megabytes,
        "ms per MB",
        detail=f"{plain_decodes:.1f} plain decodes",
    )


def _time_check(context: BenchmarkContext, workload: Workload) -> tuple[float, float]:
    """Return the CPU time of `check` on `workload`, in seconds and in plain decodes."""
    path = context.write_file(workload.requests)
    status = int(bool(get_expected_incidents(workload)))
    with BaselineTimer(workload.requests) as baseline:
        result = context.run_command("check", path, *RULES_AND_JSON_OPTIONS, expected_status=status)
    path.unlink()
    verify_records(result.stdout, workload)
    return result.cpu_seconds, result.cpu_seconds / baseline.seconds
