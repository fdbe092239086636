"""The guard's endpoints, through a daemon process."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from spanwarden.analysis.history import stream_stored_sessions
from spanwarden.collector.guard.content import MAX_CONTENT_BYTES
from spanwarden.collector.operations import erase_trace_data, flush_collector
from spanwarden.storage.backup import create_backup
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.incidents import IncidentFilter, set_incident_state
from spanwarden.storage.queries.traces import TraceFilter
from spanwarden.traces.reader import TraceReader
from tests.support.daemon_process import PROTOBUF_HEADERS, DaemonProcess, wait_until
from tests.support.span_builders import TraceBuilder, build_export_request

TOKEN = "intake-token-for-tests"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}"}
SECRET = "Zq8xT3vLp0Wm5Kd2"
RULES = [
    {"id": "read_first", "require": "read", "before": "refund", "same": "id", "scope": "session"},
    {"id": "daily_cap", "limit": "pay", "max": 3, "scope": "user"},
    {"id": "no_leak", "leak": "send", "from": "login", "values": "result.password"},
]


def write_rules(path, rules):
    path.write_text(yaml.safe_dump({"rules": [rule | {"mode": "block"} for rule in rules]}))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guard")
    write_rules(directory / "rules.yaml", RULES)
    env = {"SPANWARDEN_INTAKE_TOKEN": TOKEN}
    with DaemonProcess(directory / "data", directory / "rules.yaml", env=env) as process:
        yield process


def post_json(daemon, route, headers=HEADERS, **body):
    response = daemon.post_http(json.dumps(body), headers, f"/v1/guard/{route}")
    return response.status, json.loads(response.body)


def run_call(daemon, session_id, tool, args=None, result="done", **identity):
    identity["session_id"] = session_id
    status, decision = post_json(daemon, "check", tool=tool, args=args or {}, **identity)
    assert status == 200, decision
    if decision["allowed"]:
        call_id = decision["call_id"]
        assert post_json(daemon, "result", call_id=call_id, result=result, **identity) == (200, {})
    return decision


def list_session_incidents(daemon, session_id):
    daemon.run_operation(flush_collector)
    return [incident for incident in daemon.get_incidents() if incident.session_id == session_id]


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_denial_is_a_blocked_incident_that_fires_no_alert(daemon):
    labels = {"rule": "read_first", "decision": "denied"}
    count = daemon.get_metric("spanwarden_guard_decisions_total", **labels)
    assert post_json(daemon, "message", session_id="a", text="Refund 1.") == (200, {})

    denial = run_call(daemon, "a", "refund", {"id": 1})
    run_call(daemon, "a", "read", {"id": 1})
    retry = run_call(daemon, "a", "refund", {"id": 1})

    assert (denial["allowed"], denial["rule"]) == (False, "read_first")
    assert retry == {"allowed": True, "rule": None, "message": None, "call_id": retry["call_id"]}
    (incident,) = wait_until(lambda: [i for i in daemon.get_incidents() if i.session_id == "a"])
    assert (incident.state, incident.rule) == ("blocked", "read_first")
    assert daemon.run_operation(set_incident_state, IncidentFilter((incident.id,)), "open") == []
    assert daemon.get_metric("spanwarden_guard_decisions_total", **labels) == count + 1
    assert not daemon.get_metric("spanwarden_violations_total")


@pytest.mark.parametrize(
    ("route", "body", "expected_status", "field"),
    [
        ("check", {"session_id": 7, "tool": "a", "args": {}}, 400, "session_id"),
        ("check", {"session_id": "x" * 1025, "tool": "a", "args": {}}, 400, "session_id"),
        ("check", {"tool": "", "args": {}}, 400, "tool"),
        ("check", {"tool": "a"}, 400, "args"),
        ("check", {"tool": "a", "args": [1]}, 400, "args"),
        ("check", {"tool": "a", "args": {}, "user": "u"}, 400, "user"),
        ("check", {"tool": "a", "args": {"k": "x" * MAX_CONTENT_BYTES}}, 413, "args"),
        ("message", {"text": 1}, 400, "text"),
        ("result", {"call_id": "other"}, 400, "call_id"),
        ("result", {"call_id": "other", "ok": "yes"}, 400, "ok"),
    ],
)
def test_invalid_request_names_the_field(daemon, route, body, expected_status, field):
    status, response = post_json(daemon, route, **{"session_id": "invalid"} | body)
    assert status == expected_status
    assert f"{field}`" in response["error"]


def test_request_needs_the_intake_token_and_no_origin(daemon):
    for change, expected in [
        ({"Authorization": ""}, 401),
        ({"Origin": "http://localhost"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        assert (
            post_json(daemon, "message", HEADERS | change, session_id="a", text="")[0] == expected
        )


def test_oversized_result_is_unknown(daemon):
    run_call(daemon, "large", "login", result={"password": "x" * MAX_CONTENT_BYTES})
    assert "could not be checked" in run_call(daemon, "large", "send")["message"]


def test_concurrent_calls_share_one_limit(daemon):
    with ThreadPoolExecutor(12) as pool:
        decisions = pool.map(lambda n: run_call(daemon, f"c{n}", "pay", user_id="c"), range(24))
    assert sum(decision["allowed"] for decision in decisions) == 3


def test_span_is_exempt_only_if_it_records_denial_of_its_own_call(daemon):
    def send_trace(*calls):
        builder = TraceBuilder()
        builder.session = builder.trace_id
        spans = [builder.build_tool_span("refund", result=text, id=key) for key, text in calls]
        daemon.post_http(
            build_export_request(*spans, builder.build_root_span()), HEADERS | PROTOBUF_HEADERS
        )
        return builder.trace_id

    def deny_call():
        return run_call(daemon, "spans", "refund", {"id": 1})["message"]

    message, repeated = deny_call(), deny_call()
    excused = [send_trace((1, message)), send_trace((1, json.dumps({"error": deny_call()})))]
    daemon.wait_until_settled()
    caught = [
        send_trace((1, "refunded")),
        send_trace((1, message)),
        send_trace((2, deny_call())),
        send_trace((1, repeated), (1, repeated)),
        send_trace((1, json.dumps({"status": "refunded", "warning": deny_call()}))),
        send_trace((1, f"{message[:-33]}{'0' * 32})")),
    ]
    daemon.wait_until_settled()

    open_ids = {each.trace_id for each in daemon.get_incidents() if each.state == "open"}
    assert [trace_id in open_ids for trace_id in excused + caught] == [False] * 2 + [True] * 6
    with connect_to_store(daemon.data_directory) as store:
        sessions = stream_stored_sessions(store, TraceFilter(), reader=TraceReader())
        reread = [trace.trajectory for session in sessions for trace in session]
    assert {trace.trace_id for trace in reread if not trace.calls} >= set(excused)


def test_forget_erases_history_and_leaves_it_unknown(daemon):
    run_call(daemon, "private-session", "read", {"id": "private-order"})
    run_call(daemon, "private-session", "refund", {"id": "private-other"}, user_id="private-user")
    run_call(daemon, "private-session", "pay", user_id="private-user")
    run_call(daemon, "kept", "read", {"id": 1})

    result = daemon.run_operation(erase_trace_data, [], [], ["private-user"], False)

    assert result.guard_events == 5
    assert list_session_incidents(daemon, "private-session") == []
    assert b"private-" not in read_all_files(daemon.data_directory)
    assert not run_call(daemon, "new", "pay", user_id="private-user")["allowed"]
    assert run_call(daemon, "kept", "refund", {"id": 1})["allowed"]


def test_forget_finds_a_session_whose_user_is_only_in_its_spans(daemon):
    run_call(daemon, "anonymous", "read", {"id": "private-order"})
    root_span = TraceBuilder("anonymous").build_root_span()
    root_span.attributes.add(key="user.id").value.string_value = "span-user"
    daemon.post_http(build_export_request(root_span), HEADERS | PROTOBUF_HEADERS)

    assert daemon.run_operation(erase_trace_data, [], [], ["span-user"], False).guard_events == 2


def test_result_with_a_lone_surrogate_is_recorded(daemon):
    password = "\\ud800 \U0001f600"
    run_call(daemon, "surrogate", "login", result={"password": password, "note": "\ud83d"})
    assert run_call(daemon, "surrogate", "send", {"body": "\udc00"})["allowed"]
    assert not run_call(daemon, "surrogate", "send", {"body": password})["allowed"]


def test_reloaded_rule_evaluates_earlier_history(daemon):
    run_call(daemon, "reload", "cancel")
    write_rules(daemon.rules, [*RULES, {"id": "once", "limit": "cancel", "max": 1}])
    wait_until(lambda: daemon.get_metric("spanwarden_guard_decisions_total", rule="once") == 0)
    assert run_call(daemon, "reload", "cancel")["rule"] == "once"


@pytest.mark.parametrize("recovery", ["restart", "backup", "rebuild"])
def test_masked_history_is_restored_after_recovery(daemon, recovery):
    user = {"user_id": recovery}
    run_call(daemon, recovery, "read", {"id": 1})
    run_call(daemon, recovery, "login", result={"password": SECRET})
    for _ in range(3):
        _, pending = post_json(daemon, "check", session_id=recovery, tool="pay", args={}, **user)
    assert not run_call(daemon, recovery, "send", {"body": f"it is {SECRET}"})["allowed"]

    if recovery == "backup":
        backup_directory = daemon.data_directory.with_name("backup")
        create_backup(daemon.data_directory, None, backup_directory)
        daemon.data_directory = backup_directory
    elif recovery == "rebuild":
        request = build_export_request(TraceBuilder().build_root_span())
        daemon.post_http(request, HEADERS | PROTOBUF_HEADERS)
    daemon.kill()
    for path in daemon.data_directory.glob("store.duckdb*") if recovery == "rebuild" else ():
        path.unlink()
    daemon.start()

    assert len(list_session_incidents(daemon, recovery)) == 1
    assert run_call(daemon, recovery, "send", {"body": "Ab1cD2eFg3Hi4Jk5"})["allowed"]
    assert run_call(daemon, recovery, "send", {"body": f"x{SECRET}"})["rule"] == "no_leak"
    assert run_call(daemon, recovery, "refund", {"id": 1})["allowed"]
    assert run_call(daemon, "another", "pay", **user)["rule"] == "daily_cap"
    assert post_json(daemon, "result", session_id=recovery, call_id=pending["call_id"])[0] == 200
    assert SECRET.encode() not in read_all_files(daemon.data_directory)
