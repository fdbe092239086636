"""Tests of `forget`, `backup`, `sql` and retention."""

import json
import secrets
import threading

import pytest

from spanwarden.errors import InputError
from spanwarden.storage import sql_sandbox
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.data_directory import get_disk_usage
from spanwarden.storage.journal import Journal
from spanwarden.storage.queries.traces import read_original_requests
from spanwarden.traces.otlp import protobuf as otlp
from tests.support import workload
from tests.support.daemon_process import DaemonProcess, parse_json_lines, wait_until
from tests.support.span_builders import TraceBuilder, build_export_request, get_expected_incidents


def read_all_stored_bytes(data_directory):
    journal = Journal(data_directory)
    payloads = [
        payload
        for _, payload in journal.read_entries([entry.number for entry in journal.iter_entries()])
    ]
    return b"".join(
        payloads + [file.read_bytes() for file in data_directory.rglob("*") if file.is_file()]
    )


@pytest.mark.parametrize("is_daemon_running", [True, False])
def test_forget_erases_all_bytes_of_user_and_keeps_other_traces(tmp_path, cli, is_daemon_running):
    user_id, other_trace = secrets.token_hex(), TraceBuilder("d")
    user_trace, same_conversation = TraceBuilder("c"), TraceBuilder("c", start=60)
    spans = [
        user_trace.build_span("invoke_agent", 0, 9, {"user.id": user_id}),
        same_conversation.build_tool_span("delete_customer", name=user_id),
        other_trace.build_tool_span("delete_customer"),
    ]
    with DaemonProcess(tmp_path / ".spanwarden") as daemon:
        daemon.send_payloads(build_export_request(*spans), build_export_request(*spans))
        daemon.stop()
        cli("backup", "--out", "saved")
        assert user_id.encode() in (daemon.data_directory / "store.duckdb").read_bytes()
        if is_daemon_running:
            daemon.start()

        erasure = json.loads(cli("forget", "--user", user_id, "--format", "json").stdout)

        assert user_id.encode() not in read_all_stored_bytes(daemon.data_directory)
        assert set(erasure["traces"]) == {user_trace.trace_id, same_conversation.trace_id}
        assert any(str(tmp_path / "saved") in location for location in erasure["unreachable"])
        if not is_daemon_running:
            daemon.start()
        daemon.send_payloads(build_export_request(other_trace.build_root_span()))
        assert (daemon.wait_until_settled().spans, daemon.get_active_incidents()) == (
            2,
            {(other_trace.trace_id, "forbidden")},
        )


def test_forget_and_backup_lose_no_spans_during_ingestion(tmp_path, cli):
    generated_workload, erased_trace = (
        workload.generate_workload(600, seed=3, batch_spans=40),
        TraceBuilder(),
    )
    with DaemonProcess(tmp_path / ".spanwarden", settle=2) as daemon:
        daemon.send_payloads(
            build_export_request(erased_trace.build_root_span()), *generated_workload.requests[:100]
        )
        sender = threading.Thread(
            target=daemon.send_payloads, args=generated_workload.requests[100:]
        )
        sender.start()
        cli("forget", erased_trace.trace_id)
        assert "nothing was erased" in cli("forget", erased_trace.trace_id).stderr
        cli("forget", erased_trace.trace_id[:8], status=2)
        cli("backup", "--out", "saved")
        sender.join()
        assert daemon.wait_until_settled().spans == generated_workload.span_count

    with DaemonProcess(tmp_path / "saved", settle=2) as restored:
        assert restored.wait_until_settled().spans >= 100 * 40
        restored.send_payloads(*generated_workload.requests[100:])
        assert restored.wait_until_settled().spans == generated_workload.span_count
        assert restored.get_active_incidents() == get_expected_incidents(generated_workload)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    builder = TraceBuilder()
    with DaemonProcess(tmp_path_factory.mktemp("sql") / "data") as daemon:
        daemon.send_payloads(
            build_export_request(
                builder.build_tool_span("read_order", order_id=9),
                builder.build_tool_span("delete_customer", failed=True),
            )
        )
        daemon.wait_until_settled()
        yield daemon


def test_sql_joins_exported_tables(daemon, cli):
    query = """
        SELECT tool, ok, args ->> 'order_id' AS order_id, seconds, spans::HUGEINT, state, v.verdict
        FROM tool_calls JOIN traces USING (trace_id) JOIN incidents USING (trace_id)
        JOIN verdicts v USING (trace_id, rule) ORDER BY number
    """

    process = cli("sql", query, "--data", daemon.data_directory, "--format", "json")

    assert not process.stderr
    assert [tuple(row.values()) for row in parse_json_lines(process)] == [
        ("read_order", True, "9", 1.0, 2, "open", "fail"),
        ("delete_customer", False, None, 1.0, 2, "open", "fail"),
    ]


def test_sql_sandbox_rejects_writes_file_access_and_slow_queries(daemon, tmp_path):
    (tmp_path / "private.txt").write_text("x")
    rejected_queries = [
        "DELETE FROM incidents",
        "WITH gone AS (DELETE FROM incidents RETURNING *) SELECT * FROM gone",
        "WITH new AS (INSERT INTO copies VALUES ('a', 'b') RETURNING *) SELECT * FROM new",
        "FROM trace_chunks",
        "FROM progress, traces",
        "SELECT 1; SELECT 2",
        "SET enable_external_access = true",
        f"COPY incidents TO '{tmp_path}/out.csv'",
        f"FROM read_text('{tmp_path}/private.txt')",
        f"FROM read_blob('{daemon.data_directory}/store.duckdb')",
        f"FROM glob('{tmp_path}/*')",
        f"WITH copied AS (COPY incidents TO '{tmp_path}/out.csv') FROM copied",
        "SELECT count(*) FROM range(10000000000) a, range(10000000) b WHERE hash(a, b) = 1",
    ]

    for query in rejected_queries:
        store = connect_to_store(daemon.data_directory)
        with (
            pytest.raises(InputError),
            sql_sandbox.run_sandboxed_query(store, query, 0.3) as relation,
        ):
            relation.fetchall()

    assert len(daemon.get_incidents()) == 1
    assert not list((daemon.data_directory / "scratch").iterdir())


def test_age_retention_keeps_traces_with_incidents(tmp_path):
    passing_trace, failing_trace = TraceBuilder(), TraceBuilder()
    with DaemonProcess(
        tmp_path / "data", env={"SPANWARDEN_RETENTION__AGE": "1s", "SPANWARDEN_IDLE": "1"}
    ) as daemon:
        daemon.send_payloads(
            build_export_request(
                passing_trace.build_tool_span("search", q="needle"),
                passing_trace.build_root_span(),
                failing_trace.build_tool_span("delete_customer"),
            )
        )
        daemon.wait_until_settled()

        wait_until(
            lambda: (
                b"needle"
                not in b"".join(
                    payload for _, payload in Journal(daemon.data_directory).read_entries([1])
                )
            )
        )

        assert (daemon.get_status().traces, daemon.get_active_incidents()) == (
            1,
            {(failing_trace.trace_id, "forbidden")},
        )
        (original,) = daemon.run_operation(read_original_requests, [failing_trace.trace_id])
        assert otlp.decode_request(*original).accepted_count == 1


def test_size_retention_deletes_oldest_traces_first(tmp_path):
    max_bytes, builders = 12 * 2**20, [TraceBuilder() for _ in range(12)]
    with DaemonProcess(
        tmp_path / "data", env={"SPANWARDEN_RETENTION__SIZE": str(max_bytes)}
    ) as daemon:
        for builder in builders:
            daemon.send_payloads(
                build_export_request(
                    builder.build_tool_span("read", result=secrets.token_urlsafe(2**20)),
                    builder.build_root_span(),
                )
            )
        daemon.wait_until_settled()

        wait_until(lambda: get_disk_usage(daemon.data_directory) <= max_bytes, poll_interval=0.2)

        retained_ids = sorted(daemon.get_verdicts())
        assert 0 < len(retained_ids) < len(builders)
        assert retained_ids == [builder.trace_id for builder in builders[-len(retained_ids) :]]
