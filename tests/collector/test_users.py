"""Rules with user scope, `systems`, and the limits on the state of long scopes."""

import pytest

from spanwarden.rules.evaluation.segments import SegmentBuilder
from tests.collector.sample_rules import FORBID_DELETE, SESSION_READ_BEFORE_REFUND
from tests.support.pipeline_harness import IDLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

HOUR = 3600
DAILY_CAP = {"id": "cap", "scope": "user", "limit": "refund", "sum": "args.amount", "max": 500}
ONE_CREDIT = {"id": "once", "scope": "session", "limit": "credit", "max": 1}


def send_refund(harness, hour, amount=300, user="u", **resource):
    trace = TraceBuilder(f"c{hour}", hour * HOUR, user)
    spans = trace.build_tool_span("refund", amount=amount), trace.build_root_span()
    harness.send_spans(*spans, **resource)
    harness.advance_clock(IDLE_SECONDS + 1)
    return trace


def build_turn(index, tool="read"):
    trace = TraceBuilder("c", 10 * index)
    return trace, [trace.build_tool_span(tool, order=1), trace.build_root_span()]


def send_turns(harness, indexes):
    harness.send_spans(*(span for index in indexes for span in build_turn(index)[1]))


@pytest.mark.parametrize("restarts", [False, True])
def test_user_window_slides(create_harness, restarts):
    harness, verdicts = create_harness(DAILY_CAP), []

    for hour in (0, 25, 50, 60, 200):
        verdicts.append(harness.get_result(send_refund(harness, hour)).verdict)
        if restarts:
            harness.restart_pipeline()

    assert verdicts == ["pass", "pass", "pass", "fail", "pass"]


def test_user_scope_is_one_user_in_one_system_and_environment(create_harness):
    harness = create_harness(DAILY_CAP, systems={"shop": ["triage", "support*"]})
    send_refund(harness, 0, service="triage")

    traces = [
        send_refund(harness, 1, user="v"),
        send_refund(harness, 2, service="shop"),
        send_refund(harness, 3, environment="staging"),
        send_refund(harness, 4, user=None),
        send_refund(harness, 5, service="support-eu"),
    ]

    verdicts = [harness.get_result(trace).verdict for trace in traces]
    assert verdicts == ["pass", "pass", "pass", "unknown", "fail"]


def test_late_trace_opens_incident_on_evicted_later_trace(create_harness):
    harness = create_harness(DAILY_CAP)
    later_trace = send_refund(harness, 10)
    send_refund(harness, 200)

    send_refund(harness, 1)

    assert harness.get_incident_states() == {(later_trace.trace_id, "cap"): "open"}


def test_new_user_rule_counts_traces_from_before_the_reload(create_harness):
    harness = create_harness(FORBID_DELETE)
    stored_trace, cached_trace = send_refund(harness, 0, 200), TraceBuilder("d", HOUR, "u")
    harness.send_spans(cached_trace.build_tool_span("refund", amount=200))

    harness.set_rules(DAILY_CAP)

    assert harness.get_result(send_refund(harness, 2, 200)).verdict == "fail"
    assert harness.get_result(stored_trace).rule == FORBID_DELETE["id"]


def test_deleted_trace_no_longer_counts(create_harness):
    harness = create_harness(DAILY_CAP)
    deleted_trace = send_refund(harness, 0)
    send_refund(harness, 1, 100)

    harness.pipeline.delete_traces([deleted_trace.trace_id])

    assert harness.get_result(send_refund(harness, 2)).verdict == "pass"


def test_new_turn_does_not_fail_earlier_turn_whose_precondition_was_deleted(create_harness):
    harness = create_harness(SESSION_READ_BEFORE_REFUND)
    (read_trace, read_spans), (_, refund_spans) = build_turn(0), build_turn(1, "refund")
    harness.send_spans(*read_spans, *refund_spans)
    harness.advance_clock(IDLE_SECONDS)
    harness.pipeline.delete_traces([read_trace.trace_id])

    send_turns(harness, [2])
    harness.advance_clock(IDLE_SECONDS)

    assert harness.get_incident_states() == {}


def test_late_trace_of_other_service_retracts_evicted_failure(create_harness):
    harness = create_harness(SESSION_READ_BEFORE_REFUND)
    trace, spans = build_turn(1, "refund")
    harness.send_spans(*spans)
    harness.advance_clock(IDLE_SECONDS)
    harness.restart_pipeline()

    harness.send_spans(*build_turn(0)[1], service="triage")

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "retracted"}
    assert "`systems`" in harness.get_result(trace).message


def test_step_of_other_service_before_the_window_does_not_clear_failure(create_harness):
    harness = create_harness(SESSION_READ_BEFORE_REFUND | {"window": "100s"})
    harness.send_spans(*build_turn(0)[1], service="triage")
    harness.send_spans(*build_turn(15, "search")[1], service="triage")
    trace, spans = build_turn(20, "refund")

    harness.send_spans(*spans)
    harness.advance_clock(IDLE_SECONDS)

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}


@pytest.mark.parametrize("restarts", [False, True])
def test_later_mask_makes_failure_on_its_earlier_copy_unknown(create_harness, restarts):
    rule = {"id": "r", "scope": "session", "ground": "send", "from": "read", "values": ["body"]}
    harness = create_harness(rule)
    send_turns(harness, range(6))
    late, trace = TraceBuilder("c", 60), TraceBuilder("c", 70)
    harness.send_spans(trace.build_tool_span("send", body="Tr0ub4dor"), trace.build_root_span())
    harness.advance_clock(IDLE_SECONDS)
    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}
    if restarts:
        harness.restart_pipeline()

    read_span = late.build_tool_span("read", result='{"password": "Tr0ub4dor"}')
    payload = build_export_request(read_span, late.build_root_span())
    harness.ingest_payload(harness.store.masker.mask_request("traces", payload))

    assert "masked credential" in harness.get_result(trace).message
    assert harness.get_incident_states() == {(trace.trace_id, "r"): "retracted"}


def test_long_session_reads_each_turn_once_and_is_rebuilt_after_restart(tmp_path, monkeypatch):
    harness = PipelineHarness(tmp_path, ONE_CREDIT)
    harness.send_spans(*build_turn(0, "credit")[1])
    send_turns(harness, range(1, 2100))
    harness.advance_clock(IDLE_SECONDS)
    harness.restart_pipeline()
    send_turns(harness, [2100])
    trace_ids, build_segment = [], SegmentBuilder.build_trace_segment

    def record_segment(builder, trace, settle_state):
        trace_ids.append(trace.trace_id)
        return build_segment(builder, trace, settle_state)

    monkeypatch.setattr(SegmentBuilder, "build_trace_segment", record_segment)
    trace, spans = build_turn(2101, "credit")
    harness.send_spans(*spans)
    harness.advance_clock(IDLE_SECONDS)

    assert harness.get_incident_states() == {(trace.trace_id, "once"): "open"}
    assert trace_ids == [trace.trace_id]


def test_session_above_memory_limit_is_unknown_instead_of_passing(create_harness):
    rules = ONE_CREDIT, SESSION_READ_BEFORE_REFUND | {"require": "credit"}
    harness = create_harness(*rules, limit_overrides={"max_scope_bytes": 200_000})
    harness.send_spans(*build_turn(0, "credit")[1])
    send_turns(harness, range(1, 100))
    (refund, refund_spans), (credit, credit_spans) = (
        build_turn(100, "refund"),
        build_turn(101, "credit"),
    )

    harness.send_spans(*refund_spans, *credit_spans)
    harness.advance_clock(IDLE_SECONDS)

    results = harness.get_result(credit), harness.get_result(refund, 1)
    assert [result.verdict for result in results] == ["unknown", "unknown"]
    assert "no longer in memory" in results[0].message


def test_user_above_memory_limit_is_unknown_until_window_has_moved(create_harness):
    harness = create_harness(DAILY_CAP, limit_overrides={"max_scope_bytes": 50_000})
    for minute in range(12):
        trace = send_refund(harness, minute / 60, 1)

    assert harness.get_result(trace).verdict == "unknown"
    assert harness.get_result(send_refund(harness, 72)).verdict == "pass"
