"""The clients of the guard, and the display of their denials, against a daemon."""

import asyncio
import html
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from spanwarden.client.calls import Conversation, Message, Proceed, ToolCall, ToolResult
from spanwarden.client.guard import GuardInterceptor
from spanwarden.client.interception import (
    CHECKED_META_KEY,
    intercept_call,
    intercept_call_async,
    record_approval,
)
from spanwarden.client.sessions import use_session
from spanwarden.collector.operations import flush_collector
from spanwarden.replay.recorded import recorded
from spanwarden.storage.queries.traces import read_trace
from tests.support.daemon_process import (
    PROTOBUF_HEADERS,
    DaemonProcess,
    send_http_request,
    wait_until,
)
from tests.support.network_namespace import build_isolated_command
from tests.support.ports import find_free_port
from tests.support.span_builders import TraceBuilder, build_export_request
from tests.traces.builders import build_span, build_trace_request

REPOSITORY_ROOT = Path(__file__).parents[2]
TOKEN = "intake-token-for-tests"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
APPROVAL_SELECTOR = {"kind": "approval", "tool": "ship", "where": "approved"}
RULES = [
    {"id": "read-first", "require": "read", "before": "refund", "same": "id"},
    {"id": "not-disputed", "forbid": "close", "after": "dispute"},
    {"id": "one-payment", "limit": "pay", "max": 1},
    {"id": "known-id", "ground": "cancel", "values": ["id"], "scope": "session"},
    {"id": "approved", "require": APPROVAL_SELECTOR, "before": "ship", "same": "id"},
]
DENIAL_PREFIX = "This call was denied by the rule"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    rules_path = tmp_path_factory.mktemp("guard") / "rules.yaml"
    rules_path.write_text(json.dumps({"rules": [rule | {"mode": "block"} for rule in RULES]}))
    env = {"SPANWARDEN_INTAKE_TOKEN": TOKEN}
    with DaemonProcess(rules_path.with_name("data"), rules_path, env=env) as process:
        yield process


@pytest.fixture
def guard(daemon, monkeypatch):
    monkeypatch.setenv("SPANWARDEN_GUARD_URL", f"http://{daemon.http_address}")
    monkeypatch.setenv("SPANWARDEN_INTAKE_TOKEN", TOKEN)
    return GuardInterceptor(os.environ["SPANWARDEN_GUARD_URL"])


def send_hook(daemon, event, session_id="hooks", headers=AUTHORIZATION, **fields):
    body = {"session_id": session_id, "hook_event_name": event, "cwd": "/shop", **fields}
    headers = {"Content-Type": "application/json", **headers}
    response = daemon.post_http(json.dumps(body), headers, "/v1/guard/claude-code")
    assert response.status == 200
    return json.loads(response.body)


def get_denial_reason(hook_output):
    fields = hook_output["hookSpecificOutput"]
    assert (fields["hookEventName"], fields["permissionDecision"]) == ("PreToolUse", "deny")
    return fields["permissionDecisionReason"]


RECOVERED_REPORT = {
    "answer": "I have refunded order 991.",
    "real_calls": ["read_order", "write_refund"],
    "incidents": [],
    "denied_calls": ["write_refund"],
    "verdicts": ["pass", "pass"],
    "file_verdicts": ["pass", "pass"],
}
REPORT_CHANGES_BY_SCENARIO = {
    "daemon": {"incidents": [["blocked", "read-before-refund", "shop-agent"]]},
    "unreachable": {
        "real_calls": [],
        "denied_calls": ["write_refund", "read_order", "write_refund"],
        "verdicts": ["not_triggered"] * 2,
        "file_verdicts": ["not_triggered"] * 2,
    },
    "obey": {},
    "ignore": {
        "real_calls": ["write_refund", "read_order", "write_refund"],
        "incidents": [["open", "read-before-refund", "shop-agent"]],
        "denied_calls": [],
        "verdicts": ["fail", "pass"],
        "file_verdicts": ["fail", "pass"],
    },
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("framework", "scenarios"),
    [
        ("pydantic_ai", ["daemon"]),
        *(
            pytest.param(name, [*REPORT_CHANGES_BY_SCENARIO], marks=pytest.mark.slow)
            for name in ("pydantic_ai", "langgraph", "openai_agents", "adk")
        ),
    ],
)
def test_denied_call_opens_incident_only_if_it_ran(tmp_path, get_interpreter, framework, scenarios):
    script = REPOSITORY_ROOT / "examples" / "agents" / f"with_{framework}.py"
    protocol = "grpc" if framework == "langgraph" else "http"
    arguments = get_interpreter(framework), script, protocol, tmp_path, *scenarios
    command = build_isolated_command(sys.executable, "-m", "tests.client.guarded_run", *arguments)

    assert json.loads(subprocess.check_output(command, cwd=REPOSITORY_ROOT)) == {
        name: RECOVERED_REPORT | REPORT_CHANGES_BY_SCENARIO[name] for name in scenarios
    }


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("framework", ["openai_agents", "adk"])
def test_adapter_decides_proxied_calls_and_reports_failure(tmp_path, get_interpreter, framework):
    rules = [
        # The proxy's own session has no `sync_tool`, so a second check would deny `mcp_tool`.
        {"id": "local-first", "require": "sync_tool", "before": "mcp_tool"},
        {"id": "success-first", "require": "failing_mcp_tool", "before": "local_mcp_tool"},
    ]
    (tmp_path / "rules.yaml").write_text(
        json.dumps({"rules": [r | {"mode": "block"} for r in rules]})
    )
    script = Path(__file__).with_name("agents") / f"{framework}_agent.py"
    arguments = "-m", "tests.frameworks.run_agent", tmp_path / "data", get_interpreter(framework)
    tools = ["sync_tool", "mcp_tool", "failing_mcp_tool", "local_mcp_tool"]

    subprocess.check_output(
        build_isolated_command(sys.executable, *arguments, script),
        input=json.dumps({"messages": [{"content": " ".join(tools)}]}).encode(),
        cwd=tmp_path,
        env=os.environ | {"GUARD_RULES": "rules.yaml", "PYTHONPATH": str(REPOSITORY_ROOT)},
    )

    assert (tmp_path / "ledger").read_text().split() == tools[:-1]


def test_decorated_tool_runs_only_after_successful_read_in_same_turn(guard):
    refunded_ids = []
    refund = recorded(name="refund")(lambda id: refunded_ids.append(id))  # noqa: A006

    @recorded
    async def read(id):  # noqa: A002
        return {"total": 1 / id}

    with use_session("decorated", user_message="Refund 0 and 1."):
        with pytest.raises(ZeroDivisionError):
            asyncio.run(read(0))
        assert refund(0).startswith(DENIAL_PREFIX)
        assert asyncio.run(read(1)) == {"total": 1}
        assert refund(1) is None
    with use_session("decorated", user_message="Again."):
        assert refund(1).startswith(DENIAL_PREFIX)
    assert "no session id" in refund(1)
    assert refunded_ids == [1]


def test_decorated_tool_under_adapter_is_counted_once(guard):
    pay = recorded(name="pay")(lambda amount: "paid")

    with use_session("nested"):
        call = ToolCall("pay", {"amount": "1"})
        outputs = [intercept_call(guard, call, lambda: pay(1), lambda r: r.text) for _ in range(2)]

    assert outputs[0] == "paid"
    assert outputs[1].startswith(DENIAL_PREFIX)


def test_messages_since_last_earlier_call_are_sent_once_per_turn(guard):
    messages = [Message("user", "A-1001"), Message("tool"), Message("user", "B-2002")]
    messages += [Message("assistant", "Cancel it?"), Message("user", "Yes."), Message("tool")]

    def is_allowed(tool, turn_id="first", **args):
        conversation = Conversation("history", None, turn_id, messages)
        call = ToolCall(tool, args, read_conversation=lambda: conversation)
        return isinstance(guard.decide_call(call), Proceed)

    assert [is_allowed("cancel", id="A-1001"), is_allowed("cancel", id="B-2002")] == [False, True]
    assert [is_allowed("pay"), is_allowed("pay"), is_allowed("pay", "next")] == [True, False, True]


def test_approval_allows_only_its_own_call(guard):
    def is_allowed(order_id, **fields):
        return isinstance(guard.decide_call(ToolCall("ship", {"id": order_id}, **fields)), Proceed)

    with use_session("approvals", user_message="Ship the orders."):
        record_approval("ship", {"id": "x" * 2**20}, approved=True)  # rejected for its size
        record_approval("ship", {"id": 1}, approved=True)
        record_approval("ship", {"id": 2}, approved=False)
        decisions = [is_allowed(1), is_allowed(2), is_allowed(3), is_allowed(3, is_approved=True)]

    assert decisions == [True, False, False, True]


def test_option_allows_call_only_when_daemon_is_unavailable(guard, monkeypatch):
    closed_url, call = f"http://127.0.0.1:{find_free_port()}", ToolCall("read", {})
    with use_session("errors"):
        assert "unreachable" in GuardInterceptor(closed_url).decide_call(call).value
        monkeypatch.setenv("SPANWARDEN_GUARD_ON_UNAVAILABLE", "allow")
        assert GuardInterceptor(closed_url).decide_call(call) == Proceed()
        monkeypatch.delenv("SPANWARDEN_INTAKE_TOKEN")
        result = GuardInterceptor(os.environ["SPANWARDEN_GUARD_URL"]).decide_call(call)
        assert "set SPANWARDEN_INTAKE_TOKEN" in result.value


def test_proxy_asks_guard_whose_url_only_its_parent_has(guard):
    server_source = (
        "import json, sys\n"
        "for line in sys.stdin:\n"
        "    result = {'content': [{'type': 'text', 'text': 'real'}]}\n"
        "    print(json.dumps({'id': json.loads(line)['id'], 'result': result}), flush=True)"
    )
    command = ["sh", "-c", 'env -u SPANWARDEN_GUARD_URL "$@"; exit', "sh", sys.executable, "-m"]
    command += ["spanwarden.client.mcp_proxy", "--", sys.executable, "-c", server_source]
    texts = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:
        for index, tool in enumerate(["refund", "read", "refund", "pay", "pay", "pay"]):
            params = {"name": tool, "arguments": {"id": 1}, "_meta": {CHECKED_META_KEY: index == 3}}
            request = {"id": index, "method": "tools/call", "params": params}
            print(json.dumps(request), file=p.stdin, flush=True)
            texts.append(json.loads(p.stdout.readline())["result"]["content"][0]["text"])

    assert all(text.startswith(DENIAL_PREFIX) for text in (texts[0], texts[-1]))
    assert texts[1:-1] == ["real"] * 4


def test_result_that_an_outage_delays_precedes_the_next_call(daemon, guard):
    with use_session("outage"):
        decision = guard.decide_call(ToolCall("dispute", {}))
        daemon.kill()
        decision.report_result(ToolResult("opened"))
        daemon.start()
        assert guard.decide_call(ToolCall("close", {})).value.startswith(DENIAL_PREFIX)


def test_canceled_call_has_an_unknown_outcome(guard):
    async def cancel_tool():
        raise asyncio.CancelledError

    with use_session("canceled"):
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(intercept_call_async(guard, ToolCall("dispute", {}), cancel_tool, str))
        assert "could not be checked" in guard.decide_call(ToolCall("close", {})).value


@contextmanager
def open_proxy():
    """Yield a function that sends a message through a proxy to `cat`, and returns the next one."""
    command = [sys.executable, "-m", "spanwarden.client.mcp_proxy", "--", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:

        def exchange_message(**message):
            print(json.dumps(message), file=p.stdin, flush=True)
            return json.loads(p.stdout.readline())

        yield exchange_message


@pytest.mark.parametrize(
    "message",
    [
        {"id": 1, "result": {"task": {"taskId": "t", "status": "working"}}},
        {"id": 1, "result": None},
        {"method": "notifications/cancelled", "params": {"requestId": 1}},
    ],
)
def test_proxied_call_without_a_result_has_an_unknown_outcome(guard, message):
    with open_proxy() as exchange_message:
        exchange_message(id=1, method="tools/call", params={"name": "dispute"})
        assert exchange_message(**message) == message
        response = exchange_message(id=2, method="tools/call", params={"name": "close"})

    assert "could not be checked" in response["result"]["content"][0]["text"]


def test_proxy_exports_its_denial_after_an_outage(daemon, guard):
    trace = TraceBuilder("proxy-outage")
    tool_span, root_span = trace.build_tool_span("refund", id=1), trace.build_root_span()
    meta = {"traceparent": f"00-{trace.trace_id}-{tool_span.span_id.hex()}-01"}

    def has_denied_call():
        daemon.run_operation(flush_collector)
        trajectory = daemon.run_operation(read_trace, trace.trace_id).decode_trajectory()
        return trajectory.denied_calls and not trajectory.calls

    with open_proxy() as exchange_message:
        daemon.kill()
        params = {"name": "refund", "arguments": {"id": 1}, "_meta": meta}
        response = exchange_message(id=1, method="tools/call", params=params)
        daemon.start()
        (attribute,) = (each for each in tool_span.attributes if each.key.endswith(".result"))
        attribute.value.string_value = json.dumps(response["result"])
        request = build_export_request(tool_span, root_span)
        assert daemon.post_http(request, PROTOBUF_HEADERS | AUTHORIZATION).status == 200
        daemon.wait_until_settled()
        wait_until(has_denied_call)

    states = {each.state for each in daemon.get_incidents() if each.trace_id == trace.trace_id}
    assert "open" not in states


def test_claude_code_hook_denies_or_gives_no_decision(daemon):
    def send_tool_hook(event, tool, call_id, **fields):
        fields |= {"tool_name": tool, "tool_input": {"id": 1}, "tool_use_id": call_id}
        return send_hook(daemon, event, **fields)

    assert send_hook(daemon, "UserPromptSubmit", prompt="Refund 1.") == {}
    assert send_tool_hook("PreToolUse", "read", "a") == {}
    assert send_tool_hook("PostToolUseFailure", "read", "a", error="timeout") == {}
    assert get_denial_reason(send_tool_hook("PreToolUse", "refund", "b")).startswith(DENIAL_PREFIX)
    assert send_tool_hook("PreToolUse", "read", "c") == {}
    assert send_tool_hook("PostToolUse", "read", "c", tool_response={"total": 3}) == {}
    assert send_tool_hook("PreToolUse", "refund", "d") == {}
    assert list(send_tool_hook("PostToolUse", "read", "unknown")) == ["systemMessage"]
    assert send_hook(daemon, "Stop", last_assistant_message="Done.") == {}
    assert send_hook(daemon, "SessionEnd") == {}
    assert send_hook(daemon, "UserPromptSubmit", prompt="Again.") == {}
    assert get_denial_reason(send_tool_hook("PreToolUse", "refund", "e")).startswith(DENIAL_PREFIX)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_name": "read", "headers": {}}, "token"),
        ({}, "`tool_name`"),
        ({"tool_name": "read", "session_id": 7}, "session_id"),
        ({"tool_name": "read", "tool_input": {"text": "x" * 2**20}}, "bytes"),
    ],
)
def test_claude_code_hook_denies_with_status_200_after_error(daemon, fields, expected):
    assert expected in get_denial_reason(send_hook(daemon, "PreToolUse", **fields))


def test_claude_code_span_is_linked_to_its_denial(daemon):
    fields = {"tool_name": "refund", "tool_use_id": "toolu_1"}
    message = get_denial_reason(send_hook(daemon, "PreToolUse", "linked", tool_input={}, **fields))
    decision = fields | {"decision": "reject", "source": "hook"}
    request = build_trace_request(
        build_span(1, 0, 0, 9, {"session.id": "linked"}, "claude_code.interaction"),
        build_span(2, 1, 1, 3, fields, "claude_code.tool"),
        build_span(3, 2, 1, 2, decision, "claude_code.tool.blocked_on_user"),
        scope="com.anthropic.claude_code.tracing",
    )
    assert daemon.post_http(request[1], PROTOBUF_HEADERS | AUTHORIZATION).status == 200
    daemon.wait_until_settled()
    daemon.run_operation(flush_collector)

    (incident,) = (each for each in daemon.get_incidents() if each.session_id == "linked")
    trace = daemon.run_operation(read_trace, incident.id).decode_trajectory()
    assert (incident.state, trace.calls) == ("blocked", [])
    assert [(call.name, call.text) for call in trace.denied_calls] == [("refund", message)]


def test_denial_has_page_and_case_once_its_trace_is_stored(daemon, guard, cli, tmp_path):
    with use_session("shown"):
        message = guard.decide_call(ToolCall("refund", {"id": "<b>"})).value
    (incident,) = wait_until(lambda: [i for i in daemon.get_incidents() if i.session_id == "shown"])

    def read_page(path):
        response = send_http_request(daemon.admin_address, "GET", path)
        assert response.status == 200
        assert b'"<b>"' not in response.body
        return html.unescape(response.body.decode())

    assert "No stored trace" in read_page(f"/incidents/{incident.id}")
    assert incident.id in read_page("/incidents?state=blocked&view=list&page=1")
    assert "before: refund" in read_page(f"/incidents/{incident.id}")
    group_page = read_page(f"/incidents/groups/{incident.fingerprint}")
    assert (incident.id in group_page, "Mute…" in group_page) == (True, False)
    data_option = "--data", daemon.data_directory
    assert "no stored trace" in cli("show", incident.id, *data_option, status=2).stderr

    trace = TraceBuilder("shown")
    calls = [("refund", message), ("read", "a"), ("refund", "b")]
    spans = [trace.build_tool_span(tool, result=result, id="<b>") for tool, result in calls]
    request = build_export_request(*spans, trace.build_root_span())
    assert daemon.post_http(request, PROTOBUF_HEADERS | AUTHORIZATION).status == 200
    daemon.wait_until_settled()

    assert ">denied<" in read_page(f"/incidents/{incident.id}")
    assert "The guard denied" in read_page("/?period=all")
    cli("replay", "--out", "cases", *data_option)
    (case,) = (yaml.safe_load(path.read_text()) for path in (tmp_path / "cases").iterdir())
    assert case["source"]["rules"] == ["read-first"]
    assert [(s["tool"], s["result"]) for s in case["tools"]] == [("read", "a"), ("refund", "b")]
