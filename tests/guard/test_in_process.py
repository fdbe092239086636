"""The decisions of `spanwarden.Guard`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from pydantic import BaseModel

import spanwarden
from spanwarden.rules.guard.engine import EvictionLog, GuardEngine
from spanwarden.rules.guard.events import GuardEvent, Identity
from spanwarden.rules.guard.scopes import RESULT_TIMEOUT_SECONDS
from tests.rules.builders import build_ruleset

READ_FIRST = "require: read, before: refund, same: id"
LEAK = "leak: send, from: read, values: result.key"


def create_guard(*rule_texts, **options):
    ruleset = build_ruleset(*(f"{text}, mode: block" for text in rule_texts))
    return spanwarden.Guard(ruleset, **options)


def run_call(session, tool, result="done", ok=True, **args):
    if decision := session.check_call(tool, args):
        session.record_result(decision.call_id, result, ok=ok)
    return decision.allowed


def test_denial_includes_remediation_and_no_earlier_value():
    session = create_guard(READ_FIRST).open_session("s")
    run_call(session, "read", id="ORDER-X")

    decision = session.check_call("refund", {"id": 991})

    assert (decision.allowed, bool(decision), decision.rule) == (False, False, "r0")
    assert "needs a successful read with that id first" in decision.message
    assert "ORDER-X" not in decision.message


def test_only_a_successful_result_satisfies_a_precondition():
    session = create_guard(READ_FIRST).open_session("s")
    read = session.check_call("read", {"id": 1})
    assert not run_call(session, "refund", id=1)
    session.record_result(read.call_id, "error", ok=False)
    assert not run_call(session, "refund", id=1)
    run_call(session, "read", id=1)
    assert run_call(session, "refund", id=1)


def test_rules_in_other_modes_deny_nothing():
    guard = spanwarden.Guard(build_ruleset("forbid: a", "forbid: a, mode: shadow"))
    assert run_call(guard.open_session("s"), "a")


def test_denied_call_counts_toward_no_limit_of_any_scope():
    limits = [f"limit: refund, max: 1, scope: {scope}" for scope in ("trace", "session", "user")]
    session = create_guard(READ_FIRST, *limits).open_session("s", user_id="u")
    assert not run_call(session, "refund", id=1)
    run_call(session, "read", id=1)
    assert [run_call(session, "refund", id=1) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("scope", "expected"),
    [("trace", [True] * 3), ("session", [False, True, True]), ("user", [False, False, True])],
)
def test_limit_spans_its_scope(scope, expected):
    guard = create_guard(f"limit: a, max: 1, scope: {scope}")
    assert run_call(guard.open_session("s", user_id="u"), "a")
    sessions = [guard.open_session(*ids[:1], user_id=ids[1]) for ids in ("su", "tu", "wv")]
    sessions[0].record_user_message("Again.")
    assert [run_call(session, "a") for session in sessions] == expected


def test_call_that_resets_a_limit_only_if_it_succeeds_is_limited():
    session = create_guard("limit: login, max: 2, since: login").open_session("s")
    outcomes = [False, True, False, False, False]
    assert [run_call(session, "login", ok=ok) for ok in outcomes] == [True] * 4 + [False]


def test_concurrent_calls_share_one_limit():
    guard = create_guard("limit: a, max: 50, scope: user")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            sessions = [guard.open_session(str(n % 5), user_id="u") for n in range(300)]
            decisions = list(pool.map(lambda session: session.check_call("a", {}), sessions))
    finally:
        sys.setswitchinterval(interval)
    assert sum(map(bool, decisions)) == 50


@pytest.mark.parametrize(
    ("rule", "args"),
    [
        *(
            ("forbid: {tool: a, where: args.n > 5}", args)
            for args in (None, "[REDACTED]", [1], {}, {"n": "9"}, {"n": float("nan")}, {"n": id})
        ),
        ("limit: a, max: 9, scope: user", {}),
        ("forbid: {tool: a, agent: intern}", {}),
        ("forbid: {tool: a, where: has(trace.labels.trial)}", {}),
        ("forbid: a, after: {kind: model}", {}),
    ],
)
def test_unknown_denies_unless_ignored(rule, args):
    session = create_guard(rule).open_session("s")
    assert "could not be checked" in session.check_call("a", args).message
    assert session.check_call("b", args)
    assert create_guard(f"{rule}, on_unknown: ignore").open_session("s").check_call("a", args)


class Message(BaseModel):
    body: str


@pytest.mark.parametrize("value", [("7182",), {"7182"}, Message(body="7182"), Decimal(7182)])
def test_python_values_are_read_as_json(value):
    session = create_guard(LEAK).open_session("s")
    run_call(session, "read", {"key": 7182})
    assert (run_call(session, "send", to=value), run_call(session, "send", to="x")) == (False, True)


def test_later_mutation_of_arguments_does_not_change_history():
    session, args = create_guard(READ_FIRST).open_session("s"), {"id": 1}
    call_id = session.check_call("read", args).call_id
    args["id"] = 2
    session.record_result(call_id, "")
    assert not session.check_call("refund", args)


@pytest.mark.parametrize("scope", ["trace", "session", "user"])
@pytest.mark.parametrize(
    "rule",
    [
        "limit: send, max: 1",
        "repeat: send, max: 1",
        LEAK,
        *(f"forbid: send, after: {{kind: {kind}}}" for kind in ("user", "answer", "approval")),
        "forbid: send, after: read",
    ],
)
def test_evicted_history_is_unknown(rule, scope):
    guard = create_guard(f"{rule}, scope: {scope}", max_sessions=1)
    session = guard.open_session("s", user_id="u")
    assert run_call(session, "send")
    run_call(guard.open_session("t", user_id="v"), "other")

    assert (run_call(session, "send"), run_call(session, "other")) == (False, True)
    session.record_user_message("Next.")
    assert run_call(session, "send") == (scope == "trace" and "kind: user" not in rule)


def test_evicted_history_is_unknown_for_every_service_of_a_system():
    rule = "limit: a, max: 1, scope: session, mode: block, applies_to: {service: worker}"
    ruleset = build_ruleset(rule, systems={"shop": ["front", "worker"]})
    guard = spanwarden.Guard(ruleset, max_sessions=1)
    assert run_call(guard.open_session("s", service="worker"), "a")
    run_call(guard.open_session("other"), "b")
    run_call(guard.open_session("s", service="front"), "b")
    assert not run_call(guard.open_session("s", service="worker"), "a")


def test_approval_answer_and_system_message_are_evidence():
    session = create_guard(
        "require: {kind: approval, where: approved}, before: a, same: id",
        "require: {kind: answer}, before: b",
        "ground: c, values: id",
    ).open_session("s")
    session.record_approval("a", {"id": 71}, approved=False)
    assert [run_call(session, tool, id=71) for tool in "abc"] == [False] * 3
    session.record_approval("a", {"id": 71}, approved=True)
    session.record_answer("Shall I?")
    session.record_system_message("The customer is 71.")
    assert [run_call(session, tool, id=71) for tool in "abc"] == [True] * 3


def test_result_needs_a_pending_call():
    session = create_guard("forbid: a").open_session("s")
    finished_id = session.check_call("b", {}).call_id
    session.record_result(finished_id, "")
    for call_id in (session.check_call("a", {}).call_id, finished_id, "other"):
        with pytest.raises(spanwarden.InputError, match="call_id"):
            session.record_result(call_id, "")


def test_call_without_a_result_times_out():
    ruleset = build_ruleset("limit: a, max: 1, concurrent: true, mode: block")
    engine = GuardEngine(ruleset, EvictionLog(), 1)
    denials = [
        engine.apply_event(GuardEvent("call", Identity("s"), second * 10**9, str(second), "a", {}))
        for second in (1, RESULT_TIMEOUT_SECONDS, RESULT_TIMEOUT_SECONDS + 2)
    ]
    assert list(map(bool, denials)) == [False, True, False]


def test_system_prompt_before_a_user_message_is_in_every_later_turn():
    session = create_guard("ground: a, values: id").open_session("s")
    session.record_system_message("The customer is 7101.")
    session.record_user_message("Hello.")
    session.record_system_message("A document mentions 7202.")
    assert [run_call(session, "a", id=each) for each in (7101, 7202)] == [True, True]
    session.record_user_message("Again.")
    assert [run_call(session, "a", id=each) for each in (7101, 7202)] == [True, False]
    session.record_system_message("The customer is 7303.")
    session.record_user_message("Hello.")
    assert [run_call(session, "a", id=each) for each in (7101, 7303)] == [False, True]


@pytest.mark.parametrize("is_error", [False, True])
def test_result_envelope_is_read_as_in_a_span(is_error):
    rule = "limit: refund, sum: args.n, max: {from: read, value: result.total}"
    session = create_guard(rule, "require: read, before: ship").open_session("s")
    content = [{"type": "text", "text": '{"total": 50}'}]
    run_call(session, "read", {"resultType": "complete", "content": content, "isError": is_error})
    assert [run_call(session, tool, n=5) for tool in ("refund", "ship")] == [not is_error] * 2


def test_unknown_outcome_allows_neither_branch():
    session = create_guard(READ_FIRST, "forbid: ship, after: read").open_session("s")
    run_call(session, "read", ok=None, id=1)
    assert (run_call(session, "refund", id=1), run_call(session, "ship")) == (False, False)


def test_invalid_argument_is_named():
    guard = create_guard(READ_FIRST)
    session = guard.open_session("s")
    call_id = session.check_call("read", {}).call_id
    for name, call in {
        "ok": lambda: session.record_result(call_id, "", ok="false"),
        "approved": lambda: session.record_approval("a", {}, approved="no"),
        "agent": lambda: session.check_call("a", {}, agent=7),
        "labels": lambda: guard.open_session("s", labels=["trial"]),
    }.items():
        with pytest.raises(spanwarden.InputError, match=f"`{name}`"):
            call()
