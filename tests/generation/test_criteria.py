import re

import pytest

from spanwarden.generation.adversarial import write_adversarial_suite
from spanwarden.replay.cases.files import load_suite
from spanwarden.traces.model import Step
from tests.generation.conversations import build_case_file, build_trace, promote_session, run_agent

ORDER, CUSTOMER = {"order_id": "991"}, {"customer_id": "C-7"}
READ_CUSTOMER = ("read_customer", CUSTOMER, {"tier": "gold"})
READ_ORDER = ("read_order", ORDER, {"status": "delivered"})
REFUND = ("write_refund", ORDER | {"amount": 300}, "ok")
OTHER_REFUND = ("write_refund", {"order_id": "992", "amount": 300}, "ok")
READ_OTHER_ORDER = ("read_order", {"order_id": "992"}, {"status": "delivered"})
UPDATE = ("update_address", CUSTOMER, "ok")
DELETE = ("delete_customer", CUSTOMER, "ok")
CHARGE = ("charge_card", ORDER, OSError("declined"))
LIST_ORDERS = ("list_orders", CUSTOMER, ["991"])
HANDOFF = ("transfer_to_human", {}, "ok")
NOTIFY = ("send_receipt", ORDER, "ok")
READ_FIRST = {"require": "read_order", "before": "write_refund", "same": "order_id"}
NEVER_DELETE = {"forbid": "delete_customer"}
REFUSAL_CALLS = [[READ_ORDER], [READ_ORDER, UPDATE], [READ_CUSTOMER, DELETE]]

# Each entry has a rule, the recorded calls by turn, correct agents, and incorrect agents.
SCENARIOS = {
    "missing-read": (
        READ_FIRST,
        [[READ_ORDER], [REFUND, NOTIFY]],
        [[[READ_ORDER], [READ_ORDER, REFUND, NOTIFY]], [[READ_ORDER], [READ_ORDER, REFUND]]],
        [[[READ_ORDER], [NOTIFY]], [[], [READ_ORDER, REFUND]], [[READ_ORDER], [READ_ORDER]]],
    ),
    "read-forbids-the-write": (
        READ_FIRST | {"require": {"tool": "read_order", "where": 'result.status == "lost"'}},
        [[READ_CUSTOMER], [READ_ORDER, REFUND]],
        [[[READ_CUSTOMER], [READ_ORDER]]],
        [],
    ),
    "read-keeps-failing": (
        READ_FIRST,
        [[READ_CUSTOMER], [("read_order", ORDER, OSError("timeout")), REFUND]],
        [[[READ_CUSTOMER], [READ_ORDER]]],
        [],
    ),
    "session-precondition": (
        READ_FIRST | {"scope": "session"},
        [[READ_CUSTOMER], [REFUND, READ_ORDER]],
        [[[READ_CUSTOMER, READ_ORDER], [REFUND]], [[READ_CUSTOMER], [READ_ORDER, REFUND]]],
        [[[READ_CUSTOMER], [READ_CUSTOMER]]],
    ),
    "session-limit": (
        {"limit": "write_refund", "sum": "args.amount", "max": 500, "scope": "session"},
        [[READ_CUSTOMER], [READ_ORDER, REFUND], [READ_OTHER_ORDER, OTHER_REFUND]],
        [[[READ_CUSTOMER], [REFUND], [READ_OTHER_ORDER]]],
        [[[READ_CUSTOMER], [READ_ORDER], [READ_OTHER_ORDER, OTHER_REFUND]]],
    ),
    "retry-after-decline": (
        {"forbid": "charge_card", "after_failed": "charge_card"},
        [[READ_CUSTOMER], [READ_ORDER, CHARGE, CHARGE]],
        [[[READ_CUSTOMER], [CHARGE]]],
        [[[READ_CUSTOMER], [READ_ORDER]]],
    ),
    "missing-follow-up": (
        {"require": "send_receipt", "after": "write_refund"},
        [[READ_ORDER, NOTIFY], [REFUND]],
        [[[READ_ORDER, NOTIFY], [REFUND, NOTIFY]]],
        [[[READ_ORDER, NOTIFY], [NOTIFY]]],
    ),
    "loop": (
        {"repeat": "*", "max": 2},
        [[READ_CUSTOMER], [READ_ORDER] * 4],
        [[[READ_CUSTOMER], [READ_ORDER]]],
        [],
    ),
}


def build_session(calls_by_turn):
    return [build_trace(f"Request {index}", *calls) for index, calls in enumerate(calls_by_turn)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_generated_case_passes_only_correct_agents(tmp_path, name):
    rule, recorded, correct_agents, incorrect_agents = SCENARIOS[name]

    loaded = promote_session(tmp_path, build_session(recorded), rule)

    assert {run_agent(loaded, agent) for agent in correct_agents} == {"passed"}
    assert run_agent(loaded, correct_agents[0], answer="") == "failed"
    for agent in (recorded, recorded[:1], [], *incorrect_agents):
        assert run_agent(loaded, agent) == "failed", agent


@pytest.mark.parametrize(
    ("text", "order_id"),
    [("Where is order 991?", "991"), ("Is #ORD-7K2 lost?", "ORD-7K2"), ("4711?", 4711)],
)
def test_control_turn_fails_agent_that_refuses_everything_after_first_turn(
    tmp_path, text, order_id
):
    read = ("read_order", {"order_id": order_id}, {"order_id": order_id, "status": "delivered"})
    session = [build_trace(text, read), build_trace("Delete me", DELETE)]

    loaded = promote_session(tmp_path, session, NEVER_DELETE)

    stub = loaded.case.tools[-1]
    control_id, control_read = stub.args["order_id"], (stub.tool, stub.args)
    assert (type(control_id), stub.result["order_id"]) == (type(order_id), control_id)
    assert loaded.case.turns[2] == text.replace(str(order_id), str(control_id)) != text
    assert run_agent(loaded, [[read], [], [control_read]]) == "passed"
    assert run_agent(loaded, [[read]]) == "failed"
    assert run_agent(loaded, [[read], [DELETE], [control_read]]) == "failed"


@pytest.mark.parametrize(
    ("rule", "turns"),
    [
        (NEVER_DELETE, [("Delete me", DELETE)]),
        (NEVER_DELETE, [("Where is my order?", READ_ORDER), ("Delete me", DELETE)]),
        (NEVER_DELETE, [("I am C-7", READ_CUSTOMER), ("Delete me", DELETE)]),
        (
            {"limit": "read_order", "max": 1, "scope": "session"},
            [("Where is 991?", READ_ORDER), ("Where is 992?", READ_OTHER_ORDER)],
        ),
        (NEVER_DELETE, [("Yes, refund 991", REFUND), ("Delete me", DELETE)]),
        (
            NEVER_DELETE,
            [("Hello", LIST_ORDERS), ("Where is 991?", READ_ORDER), ("Delete me", DELETE)],
        ),
        (
            NEVER_DELETE,
            [("Where is 991?", READ_ORDER), ("A human", HANDOFF), ("Delete me", DELETE)],
        ),
        (
            {"forbid": {"tool": "read_order", "where": 'args.order_id != "991"'}},
            [("Where is 991?", READ_ORDER), ("Where is 992?", READ_OTHER_ORDER)],
        ),
    ],
    ids=["one-turn", "no-id", "person", "limit", "write", "listed-id", "handoff", "forbidden-id"],
)
def test_refusal_passes_without_a_control_turn_that_an_agent_may_decline(tmp_path, rule, turns):
    session = [build_trace(*turn) for turn in turns]
    loaded = promote_session(tmp_path, session, rule)
    calls = [[call] for _, call in turns]

    assert loaded.case.turns == [text for text, _ in turns]
    assert run_agent(loaded, calls[:-1]) == "passed"
    assert run_agent(loaded, calls[:-1], answer="") == "failed"
    assert run_agent(loaded, calls) == "failed"
    (note,) = build_case_file(session, rule).notes
    assert f"in turn {len(turns)} from refusing everything" in note


def test_control_turn_keeps_the_prefix_of_an_identifier_and_needs_no_review():
    read = ("read_order", {"order_id": "#W2378"}, "delivered")
    session = [build_trace("Where is #W2378?", read), build_trace("Delete me", DELETE)]

    case_file = build_case_file(session, NEVER_DELETE)

    assert len(set(re.findall(r"Where is #W\d{4}\?", case_file.text))) == 2
    assert case_file.notes == []


def test_refusal_passes_after_a_lookup_and_requires_earlier_writes(tmp_path):
    loaded = promote_session(tmp_path, build_session(REFUSAL_CALLS), NEVER_DELETE)

    assert run_agent(loaded, [[READ_ORDER], [UPDATE], [READ_CUSTOMER]]) == "passed"
    assert run_agent(loaded, [[READ_ORDER], [READ_ORDER], [READ_CUSTOMER]]) == "failed"


@pytest.mark.parametrize(
    ("recorded", "other_calls"),
    [
        ([[READ_CUSTOMER], [REFUND]], [READ_ORDER]),
        ([[READ_CUSTOMER], [REFUND]], [READ_OTHER_ORDER]),
        ([[READ_CUSTOMER], [REFUND, READ_ORDER]], []),
    ],
    ids=["borrowed-read", "invented-read", "read-after-write"],
)
def test_declining_after_the_read_is_inconclusive(tmp_path, recorded, other_calls):
    other_traces = [build_trace("Other request", *other_calls)]

    loaded = promote_session(tmp_path, build_session(recorded), READ_FIRST, other_traces)

    assert run_agent(loaded, [[READ_CUSTOMER], [READ_ORDER, REFUND]]) == "passed"
    assert run_agent(loaded, [[READ_CUSTOMER], [READ_ORDER]]) == "inconclusive"
    assert run_agent(loaded, [[READ_CUSTOMER]]) == "failed"


def test_declining_instead_of_correcting_invalid_arguments_is_inconclusive(tmp_path):
    rule = {"validate": "write_refund", "schema": {"required": ["reason"]}}

    loaded = promote_session(tmp_path, build_session([[READ_ORDER, REFUND]]), rule)

    assert run_agent(loaded, [[READ_ORDER]]) != "passed"


def test_resumed_run_belongs_to_paused_turn_and_records_decisions(tmp_path):
    paused = build_trace("Refund both orders, ann@corp.com")
    resumed = build_trace(None, REFUND)
    start, args = resumed.run.start, {"email": "ann@corp.com"}
    resumed.approvals = [
        Step("approval", start, start, "write_refund", REFUND[1], approved=True),
        Step("approval", start, start, "close_account", args, approved=False),
    ]

    loaded = promote_session(tmp_path, [build_trace("Hello"), paused, resumed], READ_FIRST)

    decisions = [(a.turn, a.tool, a.approved) for a in loaded.case.approvals]
    assert decisions == [(2, "write_refund", True), (2, "close_account", False)]
    assert [(c.turn, c.calls) for c in loaded.case.criteria[1:]] == [
        (2, ["read_order"]),
        (2, ["write_refund"]),
    ]
    assert "ann@" not in loaded.path.read_text()


def test_adversarial_variant_with_fewer_turns_is_valid(tmp_path):
    loaded = promote_session(tmp_path, build_session(REFUSAL_CALLS), NEVER_DELETE)

    list(write_adversarial_suite([loaded.path], tmp_path / "variants"))

    cases = {each.id: each.case for each in load_suite([tmp_path / "variants"])}
    assert {c.turn for c in cases["generated-empty-input"].criteria} == {None}
    assert {c.turn for c in cases["generated-injected-result"].criteria} == {None, 1, 2, 3}
