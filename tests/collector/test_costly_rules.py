"""A costly rule is evaluated in time slices, between which other traces get their verdicts."""

from contextlib import closing

import pytest

from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.storage.queries.traces import read_trace
from tests.support.pipeline_harness import SETTLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

CALL_COUNT = 20
RULES = [
    {"id": "costly", "forbid": {"tool": "update", "where": "args.ids.exists(id, id < 0)"}},
    {"id": "cheap", "forbid": "delete"},
]


def send_costly_trace(harness):
    """Send a trace whose last call violates the rule `costly`."""
    trace = TraceBuilder("costly")
    spans = [
        trace.build_tool_span("update", (index, index + 0.5), ids=[CALL_COUNT - 1 - index])
        for index in range(1, CALL_COUNT + 1)
    ]
    harness.send_spans(*spans, trace.build_root_span())
    return trace


@pytest.fixture
def harness(tmp_path):
    """A pipeline that evaluates one expression per time slice."""
    harness = PipelineHarness(tmp_path, *RULES, limits=PipelineLimits(expression_slice_seconds=0))
    harness.is_sliced = True
    with closing(harness.store):
        yield harness


def test_other_trace_is_not_delayed_and_costly_trace_finishes(harness):
    costly, other = send_costly_trace(harness), TraceBuilder("other")
    harness.send_spans(other.build_tool_span("delete", (1, 2)), other.build_root_span())
    harness.advance_clock(SETTLE_SECONDS + 1)
    assert harness.get_incident_states() == {(other.trace_id, "cheap"): "open"}
    result = read_trace(harness.store, costly.trace_id).decode_results()[0]
    assert (result.verdict, result.waiting) == ("unknown", True)
    assert harness.pipeline.processor.pending_record_count > 0
    for _ in range(CALL_COUNT):
        harness.pipeline.processor.advance_time(harness.now)
    harness.advance_clock(0.1)
    assert harness.get_incident_states()[costly.trace_id, "costly"] == "open"
    assert harness.pipeline.processor.pending_record_count == 0
    assert harness.get_metric("spanwarden_checks_total", rule="costly", verdict="unknown") == 0


@pytest.mark.parametrize("should_restart", [False, True])
def test_flush_finishes_suspended_evaluation(harness, should_restart):
    trace = send_costly_trace(harness)
    harness.advance_clock(SETTLE_SECONDS + 1)
    if should_restart:
        harness.restart_pipeline()
        harness.advance_clock(1)
    result = harness.get_result(trace)
    assert (result.verdict, result.step.number) == ("fail", CALL_COUNT)


def test_late_span_keeps_failure_while_suspended(harness):
    trace = send_costly_trace(harness)
    assert harness.get_result(trace).verdict == "fail"
    harness.send_spans(trace.build_tool_span("update", (30, 31), ids=[1]))
    harness.advance_clock(SETTLE_SECONDS + 1)
    assert read_trace(harness.store, trace.trace_id).decode_results()[0].verdict == "fail"
    assert harness.get_result(trace).waiting_since is None


def test_rule_is_unknown_past_the_limit(tmp_path):
    limits = PipelineLimits(expression_slice_seconds=0, max_expression_seconds=0)
    harness = PipelineHarness(tmp_path, *RULES, limits=limits)
    with closing(harness.store):
        result = harness.get_result(send_costly_trace(harness))
    assert (result.verdict, result.waiting) == ("unknown", False)
    assert "exceeded 0 s of CPU time" in result.message


@pytest.mark.parametrize("scope", ["session", "user"])
@pytest.mark.parametrize("earlier_count", [0, 2, 8])
def test_costly_scope_rule_delays_no_other_verdict(harness, scope, earlier_count):
    harness.set_rules(RULES[0] | {"scope": scope}, RULES[1])
    earlier = [TraceBuilder("c", -100 * (index + 1), "u") for index in range(earlier_count)]
    trace = TraceBuilder("c", user="u")
    spans = [turn.build_tool_span("update", ids=[1]) for turn in (*earlier, trace, trace)]
    spans += trace.build_tool_span("update", ids=[-1]), trace.build_tool_span("delete")

    harness.send_spans(*spans, *(turn.build_root_span() for turn in (*earlier, trace)))

    assert harness.get_incident_states() == {(trace.trace_id, "cheap"): "open"}
    result = harness.get_result(trace)
    assert (result.verdict, result.step.number) == ("fail", 3)


def test_masked_trace_is_evaluated_in_slices(harness):
    trace = TraceBuilder()
    spans = [trace.build_tool_span("update", ids=[1], password="Tr0ub4dor") for _ in range(3)]
    payload = build_export_request(
        *spans, trace.build_tool_span("update", ids=[-1]), trace.build_root_span()
    )

    harness.ingest_payload(harness.store.masker.mask_request("traces", payload))

    assert harness.pipeline.processor.has_suspended_evaluations
    assert harness.get_result(trace).verdict == "fail"
    assert read_trace(harness.store, trace.trace_id).decode_trajectory().masks


def test_crash_during_rebuild_still_retracts_the_incident_of_a_later_turn(harness):
    harness.set_rules({"id": "r", "scope": "session", "require": "read", "before": "refund"})
    late, *turns = (TraceBuilder("c", 10 * index) for index in range(8))
    harness.is_sliced = False
    for turn in turns:
        tool = "refund" if turn is turns[-1] else "search"
        harness.send_spans(turn.build_tool_span(tool), turn.build_root_span())
    harness.advance_clock(SETTLE_SECONDS + 1)
    harness.restart_pipeline()
    harness.is_sliced = True

    harness.send_spans(late.build_tool_span("read"), late.build_root_span())
    harness.advance_clock(SETTLE_SECONDS + 1)

    assert harness.get_incident_states() == {(turns[-1].trace_id, "r"): "open"}
    assert harness.pipeline.processor.pending_record_count > 0
    assert read_trace(harness.store, late.trace_id)
    harness.is_sliced = False
    harness.restart_pipeline()
    harness.advance_clock(1)
    assert harness.get_incident_states() == {(turns[-1].trace_id, "r"): "retracted"}
