"""Tests of the commands that take `--data`, with and without a running daemon."""

import json
import re

import pytest

from tests.support.daemon_process import SUPPORT_RULES, DaemonProcess, parse_json_lines
from tests.support.span_builders import TraceBuilder, build_export_request


def test_query_commands_print_same_output_with_and_without_daemon(tmp_path, cli):
    passing_trace, failing_trace = TraceBuilder(), TraceBuilder()
    with DaemonProcess(tmp_path / ".spanwarden") as daemon:
        daemon.send_payloads(
            build_export_request(
                passing_trace.build_tool_span("read_order", order_id="1"),
                passing_trace.build_root_span(),
            )
        )
        daemon.send_payloads(
            build_export_request(
                failing_trace.build_tool_span(
                    "read_order", order_id="990", result="\x1b]0;owned\x07"
                ),
                failing_trace.build_tool_span("write_refund", order_id="991"),
                failing_trace.build_root_span(),
                environment="staging",
            )
        )
        daemon.wait_until_settled()

        def run_query_commands():
            return [
                cli("status", "--format", "json").stdout,
                cli("incidents", "--format", "json").stdout,
                cli("traces", "--format", "json", "--environment", "stag*").stdout,
                cli("show", failing_trace.trace_id).stdout,
            ]

        daemon_outputs = run_query_commands()
        assert (
            cli("status", "--format", "json", "--url", daemon.admin_address).stdout
            == daemon_outputs[0]
        )
        assert "no trace 'beef'" in cli("show", "beef", status=2).stderr
        daemon.kill()

    assert run_query_commands() == daemon_outputs
    status, incident, record = map(json.loads, daemon_outputs[:3])
    assert status.items() >= {"spans": 5, "traces": 2, "incidents": 1, "pending": 0}.items()
    assert (
        incident.items()
        >= {"rule": "precondition", "trace_id": failing_trace.trace_id, "state": "open"}.items()
    )
    assert [call["args"] for call in record["calls"]] == [{"order_id": "990"}, {"order_id": "991"}]
    (annotated_line,) = [
        line for line in daemon_outputs[3].splitlines() if "✗ precondition" in line
    ]
    assert 'step 2 write_refund(order_id="991")' in annotated_line
    assert "\x1b" not in daemon_outputs[3]


@pytest.mark.parametrize("with_daemon", [False, True])
def test_import_stores_check_results_without_alerting(tmp_path, cli, with_daemon):
    failing_trace, passing_trace = TraceBuilder(), TraceBuilder()
    read_span, refund_span = (
        passing_trace.build_tool_span("read_order", order_id=1),
        passing_trace.build_tool_span("write_refund", order_id=1),
    )
    (tmp_path / "a.pb").write_bytes(
        build_export_request(
            failing_trace.build_tool_span("delete_customer"),
            refund_span,
            passing_trace.build_root_span(),
        )
    )
    (tmp_path / "b.pb").write_bytes(
        build_export_request(failing_trace.build_tool_span("write_refund", order_id=2), read_span)
    )
    arguments = "a.pb", "b.pb", "--rules", SUPPORT_RULES, "--format", "json"
    daemon = DaemonProcess(tmp_path / ".spanwarden", settle=600)

    with daemon:
        if not with_daemon:
            daemon.stop()
        import_records = parse_json_lines(cli("import", *arguments, status=1))
        cli("import", *arguments, status=1)
        if not with_daemon:
            daemon.start()

        check_records = parse_json_lines(cli("check", *arguments, status=1))
        assert sorted(import_records, key=str) == sorted(check_records, key=str)
        assert daemon.get_active_incidents() == {
            (failing_trace.trace_id, "forbidden"),
            (failing_trace.trace_id, "precondition"),
        }
        assert (daemon.wait_until_settled().spans, len(daemon.get_incidents())) == (5, 2)
        assert not daemon.get_metric("spanwarden_incidents_open")
        assert not daemon.get_metric("spanwarden_violations_total")


def test_state_change_clears_open_gauge_until_new_violation(tmp_path, cli):
    with DaemonProcess(tmp_path / ".spanwarden") as daemon:
        daemon.send_payloads(
            *(
                build_export_request(TraceBuilder().build_tool_span("delete_customer"))
                for _ in range(3)
            )
        )
        daemon.wait_until_settled()
        incident_id = daemon.get_incidents()[0].id

        assert "no incident 'nope'" in cli("dismiss", incident_id, "nope", status=2).stderr
        cli("dismiss", incident_id, "--reason", "a drill")
        cli("acknowledge", "--rule", "forbidden")
        assert daemon.get_metric("spanwarden_incidents_open") == 0

        daemon.send_payloads(
            build_export_request(TraceBuilder().build_tool_span("delete_customer"))
        )
        daemon.wait_until_settled()
        assert daemon.get_metric("spanwarden_incidents_open") == 1
        assert sorted((incident.state, incident.note) for incident in daemon.get_incidents()) == [
            ("acknowledged", None),
            ("acknowledged", None),
            ("dismissed", "a drill"),
            ("open", None),
        ]


def test_demo_creates_four_incidents_reproducing_case_and_denial(cli):
    output = cli("demo").stdout

    incidents = parse_json_lines(
        cli("incidents", "--data", "spanwarden-demo/store", "--format", "json")
    )
    assert len({incident["rule"] for incident in incidents}) == 4
    assert sorted(i["state"] for i in incidents) == ["blocked", "open", "open", "open", "promoted"]
    guarded_run = output.partition("Please refund order 992.")[2]
    steps = ["denied write_refund", "step 1 read_order", "step 2 write_refund"]
    assert re.findall(r"─ (.*)\(order_id", guarded_run) == steps
    assert "FAIL" not in guarded_run
    assert output.count("spanwarden_incidents_open{") == 4
    assert (
        len(json.loads(cli("test", "spanwarden-demo/cases", "--format", "json").stdout)["cases"])
        == 1
    )


def test_empty_results_explain_missing_and_pending_spans(cli, tmp_path):
    trace = TraceBuilder()
    spans = trace.build_tool_span("write_refund", order_id=991), trace.build_root_span()
    with DaemonProcess(tmp_path / ".spanwarden", settle=600) as daemon:
        assert cli("incidents").stderr == "No incidents.\n"
        assert "OTEL_EXPORTER_OTLP_ENDPOINT" in cli("doctor").stderr

        daemon.send_payloads(build_export_request(*spans))

        assert cli("incidents").stderr.startswith("No incidents.\n2 spans pending.")
