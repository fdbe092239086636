"""Log events that may record a tool call but lack ids, in the daemon, in files and in the API."""

import json

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceResponse,
)

from spanwarden.api import check_spans
from spanwarden.errors import InputError
from spanwarden.traces.otlp.json_encoding import to_protobuf
from tests.support.daemon_process import SUPPORT_RULES, DaemonProcess, wait_until
from tests.support.span_builders import TraceBuilder, build_export_request

FORBIDDEN_CALL = {
    "eventName": "claude_code.tool_result",
    "attributes": [
        {"key": "tool_name", "value": {"stringValue": "delete_customer"}},
        {"key": "tool_use_id", "value": {"stringValue": "c1"}},
    ],
}
CALL_RECORDS = [
    FORBIDDEN_CALL,
    FORBIDDEN_CALL | {"traceId": "00" * 16, "spanId": "02" * 8},
    {"eventName": "gen_ai.choice", "body": {"stringValue": '{"tool_calls": [{"id": "c1"}]}'}},
]
OTHER_RECORDS = [
    {"eventName": "gen_ai.choice", "body": {"stringValue": "Hello"}},
    {"eventName": "claude_code.plugin_loaded"},
    {"body": {"stringValue": "a tool was registered"}},
]
REJECTION = "rejected 2 log events named 'claude_code.tool_result' of the service 'support'"


def build_json_logs(*records):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "support"}}]}
    group = {"resource": resource, "scopeLogs": [{"logRecords": records}]}
    return json.dumps({"resourceLogs": [group]}).encode()


def build_trace_with_event():
    """Return a trace's id, its spans, and a forbidden call that has its trace id but no span id."""
    trace = TraceBuilder()
    spans = build_export_request(trace.build_root_span())
    return trace.trace_id, spans, FORBIDDEN_CALL | {"traceId": trace.trace_id}


def test_daemon_rejects_tool_events_without_trace_id_and_keeps_the_rest(tmp_path, cli):
    trace_id, spans, traced_event = build_trace_with_event()
    body = build_json_logs(*CALL_RECORDS, *OTHER_RECORDS, traced_event)
    with DaemonProcess(tmp_path / "data") as daemon:
        daemon.send_payloads(spans)

        other_response = daemon.export_grpc(
            to_protobuf("logs", build_json_logs(*OTHER_RECORDS)), "logs"
        )
        grpc_response = daemon.export_grpc(to_protobuf("logs", body), "logs")
        http_response = daemon.post_http(body, {"Content-Type": "application/json"}, "/v1/logs")

        assert other_response == b""
        partial_success = ExportLogsServiceResponse.FromString(grpc_response).partial_success
        assert partial_success.rejected_log_records == 3
        assert partial_success.error_message.startswith(REJECTION)
        assert json.loads(http_response.body)["partialSuccess"]["rejectedLogRecords"] == "3"
        assert daemon.get_metric("spanwarden_spans_refused_total", reason="invalid_id") == 6
        assert daemon.log_path.read_text().count("named 'claude_code.tool_result'") == 1
        wait_until(lambda: (trace_id, "forbidden") in daemon.get_active_incidents())
        doctor = "doctor", "--data", daemon.data_directory
        assert "rejected 4 log events named 'claude_code.tool_result'" in cli(*doctor).stdout
        assert json.loads(cli(*doctor, "--format", "json").stdout)["rejected_events"] == [
            {"service": "support", "event_name": "claude_code.tool_result", "event_count": 4},
            {"service": "support", "event_name": "gen_ai.choice", "event_count": 2},
        ]


def test_check_fails_on_tool_events_without_trace_id(tmp_path, cli):
    (tmp_path / "spans.pb").write_bytes(build_trace_with_event()[1])
    (tmp_path / "calls.json").write_bytes(build_json_logs(*CALL_RECORDS))
    (tmp_path / "other.json").write_bytes(build_json_logs(*OTHER_RECORDS))

    cli("check", "spans.pb", "other.json", "--rules", SUPPORT_RULES)
    result = cli("check", "spans.pb", "calls.json", "--rules", SUPPORT_RULES, status=2)

    assert REJECTION in result.stderr


def test_malformed_json_log_record_is_rejected():
    logs = to_protobuf("logs", build_json_logs(FORBIDDEN_CALL | {"timeUnixNano": "noon"}))

    with pytest.raises(InputError, match="rejected 1 malformed log record of the service"):
        check_spans(build_trace_with_event()[1], SUPPORT_RULES, logs=logs)


def test_check_spans_raises_on_tool_events_without_trace_id():
    logs = to_protobuf("logs", build_json_logs(*CALL_RECORDS))

    with pytest.raises(InputError, match=REJECTION):
        check_spans(build_trace_with_event()[1], SUPPORT_RULES, logs=logs)


def test_tool_event_without_span_id_is_a_call_of_its_trace():
    _, spans, event = build_trace_with_event()

    report = check_spans(spans, SUPPORT_RULES, logs=to_protobuf("logs", build_json_logs(event)))

    [(trace, results)] = report.checked
    assert ([call.name for call in trace.calls], trace.unread_calls) == (["delete_customer"], [])
    assert [result.rule for result in results if result.verdict == "fail"] == ["forbidden"]
