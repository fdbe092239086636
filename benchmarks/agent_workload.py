"""Seeded workloads of real agents' shape, in which every model span repeats the conversation."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.workload import (
    BATCH_SPANS,
    DEFAULT_START_NS,
    RULE_IDS,
    TraceGroundTruth,
    Workload,
    build_trace,
    create_conversation,
    generate_text,
    plan_calls,
    serialize_spans,
)

_MAX_REQUEST_BYTES = 4 * 2**20  # the default limit of a gRPC server, which senders stay under
_VIOLATION_RATE = 0.2
_BYTES_PER_WORD = 5.5
_CONVERSATION_INTERVAL_NS = 10**9
_TURN_INTERVAL_NS = 5 * 10**9


class AgentShape(NamedTuple):
    """The size of one conversation. Each turn is a trace."""

    turn_count: int
    calls_per_turn: int
    result_bytes: int


SHAPES = {
    "growing histories": AgentShape(turn_count=1, calls_per_turn=40, result_bytes=1000),
    "large results": AgentShape(turn_count=1, calls_per_turn=9, result_bytes=25_000),
    "long conversations": AgentShape(turn_count=20, calls_per_turn=7, result_bytes=300),
}


def generate_agent_workload(shape: AgentShape, min_bytes: int, seed: int | str = 1) -> Workload:
    """Return concurrent conversations of `shape`, of at least `min_bytes` in total."""
    rng = random.Random(f"{seed}/{shape}")
    spans: list[Span] = []
    ground_truth: list[TraceGroundTruth] = []
    start_times = itertools.count(DEFAULT_START_NS, _CONVERSATION_INTERVAL_NS)
    total_bytes = 0
    while total_bytes < min_bytes:
        for turn_spans, truth in _generate_turns(rng, shape, next(start_times)):
            spans += turn_spans
            ground_truth.append(truth)
            total_bytes += sum(span.ByteSize() for span in turn_spans)
    spans.sort(key=lambda span: span.end_time_unix_nano)
    batches = list(_split_into_batches(spans))
    return Workload(list(map(serialize_spans, batches)), list(map(len, batches)), ground_truth)


def _generate_turns(
    rng: random.Random, shape: AgentShape, start_ns: int
) -> Iterator[tuple[list[Span], TraceGroundTruth]]:
    conversation = create_conversation(rng)
    word_count = round(shape.result_bytes / _BYTES_PER_WORD)
    for _ in range(shape.turn_count):
        violated_rule = rng.choice(RULE_IDS) if rng.random() < _VIOLATION_RATE else None
        calls = [
            replace(call, result={"detail": generate_text(rng, word_count, word_count)})
            for call in plan_calls(rng, "lean", shape.calls_per_turn, violated_rule)
        ]
        spans, truth = build_trace(rng, "content", calls, start_ns, conversation)
        start_ns = spans[-1].end_time_unix_nano + _TURN_INTERVAL_NS
        yield spans, truth


def _split_into_batches(spans: list[Span]) -> Iterator[list[Span]]:
    batch: list[Span] = []
    batch_bytes = 0
    for span in spans:
        span_bytes = span.ByteSize()
        if batch and (len(batch) == BATCH_SPANS or batch_bytes + span_bytes > _MAX_REQUEST_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(span)
        batch_bytes += span_bytes
    yield batch
