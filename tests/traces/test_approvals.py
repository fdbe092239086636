"""Approval steps, and the verdicts of traces that pause or continue a conversation."""

import pytest

from spanwarden.replay.cases.recording import from_recording, to_recording
from spanwarden.rules.evaluation.evaluator import evaluate_session, evaluate_trace
from spanwarden.rules.evaluation.history import History
from spanwarden.rules.loading.loader import compile_document
from spanwarden.traces.approvals import resolve_approvals
from spanwarden.traces.files.reader import read_requests
from spanwarden.traces.normalization.approvals import (
    ApprovalRecord,
    parse_agent_input,
    parse_interrupt,
)
from tests.traces.builders import (
    build_agent_attributes,
    build_chat_attributes,
    build_span,
    build_text_message,
    build_tool_attributes,
    build_trace_request,
    get_call_names,
    group_spans_by_trace,
    read_trajectory,
)
from tests.traces.test_captures import (
    CAPTURE_DIRECTORY,
    READER,
    assemble_agent_trajectories,
    list_captures,
    read_capture,
)

REFUND_ARGS = {"order_id": "991", "amount": 40}
OPENAI_AGENTS_SCOPE = "opentelemetry.instrumentation.openai_agents"


def read_session(framework, session_id):
    requests = read_requests([CAPTURE_DIRECTORY / "approvals" / f"{framework}.pb.gz"], pytest.fail)
    traces = assemble_agent_trajectories(group_spans_by_trace(requests, READER))
    return [trace for trace in traces if trace.session_id == session_id]


def list_approvals(trace):
    return [(step.name, step.args, step.approved) for step in trace.approvals]


def compile_rules(*rules):
    return compile_document({"rules": [{"id": f"r{i}"} | rule for i, rule in enumerate(rules)]})


@pytest.mark.parametrize("is_approved", [True, False])
@pytest.mark.parametrize("name", ["adk", "langgraph", "openai_agents", "pydantic_ai", "vercel"])
def test_pause_is_resolved_by_later_trace(name, is_approved):
    session = read_session(name, "approved" if is_approved else "rejected")
    paused, resumed = resolve_approvals(session)

    assert list_approvals(session[0]) == [("write_refund", REFUND_ARGS, None)]
    assert list_approvals(paused) == []
    assert list_approvals(resumed) == [("write_refund", REFUND_ARGS, is_approved)]
    assert get_call_names(paused) == ["read_order"]
    assert get_call_names(resumed) == ["write_refund"] * is_approved
    assert all(resumed.approvals[0].end < call.start for call in resumed.calls)
    assert paused.unread_calls == resumed.unread_calls == []


@pytest.mark.parametrize(
    "name", [name for name in list_captures(CAPTURE_DIRECTORY) if name.endswith("approval")]
)
def test_captured_approval_names_its_call(name):
    paused, resumed = resolve_approvals(read_capture(name))

    assert list_approvals(paused) == []
    assert list_approvals(resumed) == [("write_refund", resumed.calls[0].args, True)]


def test_unmarked_pause_is_unknown_until_resolved():
    session = read_session("openai_agents", "rejected")
    rules = compile_rules(
        {"scope": "session", "forbid": "write_refund"},
        {"scope": "session", "forbid": {"tool": "write_refund", "where": "args.amount > 50"}},
    )
    history = History(rules, rules.rules)

    history.append_trace(session[0])
    verdicts = [result.verdict for result in history.resolve_results(session[0].trace_id)]
    assert verdicts == ["unknown", "pass"]
    assert session[0].trace_id in history.append_trace(session[1])
    recorded_session = from_recording(to_recording(session, [[], []]))
    for results in (
        history.resolve_results(session[0].trace_id),
        evaluate_session(session, rules)[0],
        evaluate_session(recorded_session, rules)[0],
    ):
        assert [result.verdict for result in results] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("later_spans", "call_count", "decisions"),
    [
        ([], 0, [None]),
        ([(5, 2, 40, 41, build_chat_attributes())], 1, []),  # the tool returned nothing
        (
            [
                (5, 1, 60, 70, build_agent_attributes()),
                (6, 5, 61, 62, build_tool_attributes("write_refund", REFUND_ARGS)),
                (7, 5, 63, 64, build_chat_attributes()),
            ],
            1,
            [True],
        ),
        (
            [
                (5, 1, 60, 70, build_agent_attributes()),
                (6, 5, 61, 62, build_chat_attributes()),  # a new request is not an approval
                (7, 5, 63, 64, build_tool_attributes("write_refund", REFUND_ARGS)),
            ],
            1,
            [None],
        ),
    ],
)
def test_unmarked_pause_does_not_depend_on_duration(later_spans, call_count, decisions):
    spans = [
        (1, 0, 0, 99),
        (2, 1, 1, 50, build_agent_attributes()),
        (3, 2, 2, 3, build_chat_attributes()),
        (4, 2, 4, 30, build_tool_attributes("write_refund", REFUND_ARGS, None)),
        *later_spans,
    ]
    request = build_trace_request(*(build_span(*s) for s in spans), scope=OPENAI_AGENTS_SCOPE)

    trace = read_trajectory(request)

    assert len(trace.calls) == call_count
    assert [step.approved for step in trace.approvals] == decisions


def test_tool_that_interrupts_itself_is_not_approved_by_running_again():
    attributes = build_tool_attributes("write_refund", REFUND_ARGS, None)
    status = {"code": 2, "message": "GraphInterrupt((Interrupt(value='Refund?'),))"}

    trace = read_trajectory(
        build_span(1, 0, 0, 9, build_agent_attributes()),
        build_span(2, 1, 1, 3, status=status),
        build_span(3, 2, 1, 2, attributes, status=status),
        build_span(4, 1, 4, 5, build_tool_attributes("write_refund", REFUND_ARGS)),
    )

    assert list_approvals(trace) == [("write_refund", REFUND_ARGS, None)]


def test_langgraph_per_call_interrupt_names_its_call():
    value = {"type": "tool_approval", "tool_call_id": "c", "name": "refund", "args": {"a": 1}}
    text = f"GraphInterrupt((Interrupt(value={value}, id='1', response_schema={{'a': {{}}}}),))"

    assert parse_interrupt(text) == (ApprovalRecord(None, "refund", {"a": 1}),)


@pytest.mark.parametrize(
    ("resume", "records"),
    [
        ("false", (ApprovalRecord(False),)),
        ('"tomorrow"', ()),
        (
            '{"decisions": [{"type": "edit", "edited_action": {"args": {"a": 1}}}, "reject"]}',
            (ApprovalRecord(True, args={"a": 1}), ApprovalRecord(False)),
        ),
    ],
)
def test_langgraph_resume_value_is_parsed_as_approval_records(resume, records):
    assert parse_agent_input(f'{{"graph": null, "resume": {resume}, "goto": []}}') == records


@pytest.mark.parametrize(
    ("roles", "dropped_count", "options", "verdict"),
    [
        (["user"], 0, {}, "fail"),
        (["user"], 3, {}, "unknown"),
        (["user", "assistant", "user"], 0, {}, "unknown"),
        (["user", "assistant", "user"], 0, {"scope": "trace"}, "fail"),
        (["user", "assistant", "user"], 0, {"since": {"kind": "user"}}, "fail"),
    ],
)
def test_session_precondition_without_conversation_id_has_expected_verdict(
    roles, dropped_count, options, verdict
):
    history = [build_text_message(role, "text") for role in roles]
    trace = read_trajectory(
        build_span(1, 0, 0, 9, build_agent_attributes(), dropped_attributes_count=dropped_count),
        build_span(2, 1, 1, 2, build_chat_attributes(history)),
        build_span(3, 1, 3, 4, build_tool_attributes("write_refund", {})),
    )
    rule = {"scope": "session", "require": "read_order", "before": "write_refund"} | options

    assert evaluate_trace(trace, compile_rules(rule))[0].verdict == verdict


def test_vercel_user_id_is_read_from_runtime_context():
    assert [trace.user_id for trace in read_session("vercel", "approved")] == ["customer"] * 2
