"""Export to a Parquet archive, on demand and by the daemon."""

import itertools
import json
import pickle
import re
import shutil
import time
from pathlib import Path

import duckdb
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanwarden.archive.export import export_to_archive
from spanwarden.archive.filesystem import ArchiveFileSystem
from spanwarden.collector.operations import erase_trace_data
from spanwarden.errors import InputError
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.journal import Journal
from spanwarden.storage.queries.archive import (
    PageLimits,
    build_archive_page,
    get_archive_backlog,
    read_archive_page,
)
from spanwarden.traces.otlp import protobuf as otlp
from tests.support import workload
from tests.support.daemon_process import DaemonProcess, wait_until
from tests.support.metric_assertions import assert_alerts_and_docs_match
from tests.support.pipeline_harness import PipelineHarness
from tests.support.span_builders import TraceBuilder
from tests.support.store_fixtures import (
    STORED_RULES,
    STRICTER_RULES,
    export_archive,
    generate_requests,
    run_archive_backtest,
    run_store_backtest,
    settle_traces,
)

DOCS_PATH = Path(__file__).parents[2] / "docs" / "archive.md"


class LimitedPageConnection(LocalConnection):
    """Reads archive pages with `limits` instead of the default limits."""

    def __init__(self, store, limits):
        super().__init__(store)
        self._limits = limits

    def run_operation(self, operation, /, *args):
        if operation is read_archive_page:
            return build_archive_page(self.store, *args, self._limits)
        return super().run_operation(operation, *args)


@pytest.fixture
def archive_path(tmp_path):
    return tmp_path / "archive"


def export_with_limits(harness, archive, limits):
    """Export the store of `harness` to `archive`, with one file for each page."""
    settle_traces(harness)
    connection = LimitedPageConnection(harness.store, limits)
    list(export_to_archive(connection, archive, target_file_bytes=1))


def query_archive(archive_path, sql):
    """Run `sql` on the archive's files, as the view `rows` in a separate DuckDB instance."""
    with duckdb.connect() as connection:
        connection.execute(f"CREATE VIEW rows AS FROM '{archive_path}/**/*.parquet'")
        return connection.execute(sql).fetchall()


def test_export_adds_only_new_rows_and_revisions(harness, archive_path):
    trace = TraceBuilder()
    read_span = trace.build_tool_span("read_order", order_id=1)
    harness.send_spans(
        trace.build_tool_span("write_refund", order_id=1),
        trace.build_root_span(),
        TraceBuilder().build_root_span(),
    )

    assert [export_archive(harness, archive_path).traces for _ in range(2)] == [2, 0]
    assert run_archive_backtest([archive_path], STORED_RULES).rules["precondition"].fail == 1
    harness.send_spans(read_span)
    assert export_archive(harness, archive_path).traces == 1

    revisions_sql = (
        f"SELECT spans, verdict FROM rows WHERE trace_id = '{trace.trace_id}' ORDER BY revision"
    )
    assert query_archive(archive_path, revisions_sql) == [(2, "fail"), (3, "pass")]
    assert run_archive_backtest([archive_path], STORED_RULES) == run_store_backtest(
        harness, STORED_RULES
    )


def test_archive_row_contains_raw_spans_and_logs_of_its_trace(harness, archive_path):
    traces = [TraceBuilder(), TraceBuilder()]
    spans = [
        trace.build_tool_span("read_order", order_id=order_id)
        for order_id in range(2)
        for trace in traces
    ]
    record = {
        "trace_id": spans[0].trace_id,
        "span_id": spans[0].span_id,
    }
    record["event_name"] = "gen_ai.evaluation.result"
    logs = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [record]}]}])
    harness.send_spans(*spans[:3])
    harness.ingest_payload(logs.SerializeToString(), "logs")
    harness.send_spans(spans[3])
    export_archive(harness, archive_path)

    rows = query_archive(archive_path, "SELECT otlp_traces, otlp_logs FROM rows ORDER BY trace_id")

    for (request, _), sent_spans in zip(rows, (spans[::2], spans[1::2]), strict=True):
        groups = ExportTraceServiceRequest.FromString(request).resource_spans
        archived_spans = [span for group in groups for span in group.scope_spans[0].spans]
        for span in (*archived_spans, *sent_spans):
            span.attributes.sort(key=lambda attribute: attribute.key)
        assert archived_spans == sent_spans
        assert groups[0].resource.attributes[0].value.string_value == "support"
    (group,) = ExportLogsServiceRequest.FromString(rows[0][1]).resource_logs
    assert group.scope_logs[0].log_records == logs.resource_logs[0].scope_logs[0].log_records
    assert rows[1][1] == b""


@pytest.mark.parametrize("successful_writes", range(4))
def test_export_resumes_after_failure_at_any_write(harness, archive_path, successful_writes):
    for request in generate_requests(seed=1, trace_count=20, conversation_count=2):
        harness.ingest_payload(request)
    limits, write_indexes = PageLimits(target_bytes=1), itertools.count()

    class FailingFileSystem(ArchiveFileSystem):
        def write_file(self, path, content):
            if next(write_indexes) == successful_writes:
                raise OSError("simulated write failure")
            super().write_file(path, content)

    archive = FailingFileSystem(str(archive_path))
    with pytest.raises(OSError, match="simulated write failure"):
        export_with_limits(harness, archive, limits)
    export_with_limits(harness, archive, limits)

    ((trace_count,),) = harness.store.query_rows("SELECT count(*) FROM traces")
    assert query_archive(archive_path, "SELECT count(*), count(DISTINCT trace_id) FROM rows") == [
        (trace_count, trace_count)
    ]
    assert run_archive_backtest([archive_path], STRICTER_RULES) == run_store_backtest(
        harness, STRICTER_RULES
    )


def test_export_rewrites_archive_when_it_was_emptied(harness, archive_path):
    harness.send_spans(TraceBuilder().build_root_span())
    export_archive(harness, archive_path)
    shutil.rmtree(archive_path)

    assert export_archive(harness, archive_path).traces == 1


def test_export_neither_skips_nor_overwrites_rows_after_restore(harness, archive_path, tmp_path):
    harness.send_spans(TraceBuilder().build_root_span())
    export_archive(harness, archive_path)
    (tmp_path / "backup").mkdir()
    harness.store.copy_database(tmp_path / "backup")
    shutil.copytree(harness.store.journal.directory, tmp_path / "backup" / "journal")
    harness.send_spans(TraceBuilder().build_root_span())
    export_archive(harness, archive_path)
    restored = PipelineHarness(tmp_path / "backup", *STORED_RULES)
    restored.writer.next_entry_number = 2
    restored.send_spans(TraceBuilder().build_root_span())

    assert export_archive(restored, archive_path).traces == 1
    assert run_archive_backtest([archive_path], STORED_RULES).traces == 3
    restored.store.close()


def test_documented_query_returns_latest_revisions(harness, archive_path, monkeypatch):
    trace = TraceBuilder()
    for _ in range(2):
        harness.send_spans(trace.build_tool_span("delete_customer"))
        export_archive(harness, archive_path)
    monkeypatch.chdir(archive_path.parent)

    (sql,) = re.findall(r"```sql\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL)

    assert duckdb.connect().execute(sql).fetchall() == [("support", "delete_customer", 2)]


def test_archive_name_omits_credentials():
    archive = ArchiveFileSystem(
        "s3://key:se%2Fcret@bucket/a/?endpoint_override=minio:9000&scheme=http"
    )

    assert archive.name == pickle.loads(pickle.dumps(archive)).name == "s3://bucket/a at minio:9000"
    with pytest.raises(InputError, match=r"^ftp://host is neither"):
        ArchiveFileSystem("ftp://user:secret@host")


def test_archive_rejects_empty_name():
    with pytest.raises(InputError, match="is empty"):
        ArchiveFileSystem("")


def wait_for_retention_pass(daemon, request):
    """Block until a complete retention pass has trace, resending one trace of the stored `request`.

    A pass starts by closing an expired journal segment, and the next resend opens a new one.
    So the second new segment shows that the pass which caused the first has ended.
    """
    trace_id = min(otlp.decode_request("traces", request).to_summary().trace_ids)
    duplicate = otlp.select_traces("traces", request, trace_id.__eq__)

    def resend_and_count_segments():
        daemon.send_payloads(duplicate)
        return len(Journal(daemon.data_directory).list_segments())

    initial_count = resend_and_count_segments()
    wait_until(lambda: resend_and_count_segments() >= initial_count + 2, poll_interval=0.2)
    daemon.wait_until_settled()


def test_retention_keeps_traces_until_daemon_archives_them(archive_path, tmp_path, cli):
    blocking_file = archive_path / "traces"
    archive_path.mkdir()
    blocking_file.write_text("a file at the path of the directory")
    env = {
        "SPANWARDEN_ARCHIVE": json.dumps({"to": str(archive_path), "every": "200ms"}),
        "SPANWARDEN_RETENTION": json.dumps({"age": "500ms", "size": "1MiB"}),
    }
    load = workload.generate_workload(30, violation_rate=0)
    with DaemonProcess(tmp_path / "data", env=env) as daemon:
        daemon.send_payloads(*load.requests)
        daemon.wait_until_settled()
        wait_until(
            lambda: daemon.get_metric("spanwarden_archive_overdue_seconds") > 1.5, poll_interval=0.2
        )
        assert daemon.get_metric("spanwarden_archive_failures_total") > 0
        assert daemon.get_status().traces == 30
        result = cli("export", "--url", daemon.admin_address, "--out", "other", "--format", "json")
        assert json.loads(result.stdout)["traces"] == 30
        wait_for_retention_pass(daemon, load.requests[0])
        assert daemon.get_status().traces == 30

        blocking_file.unlink()

        wait_until(lambda: daemon.get_status().traces == 0, poll_interval=0.2)
        assert daemon.get_metric("spanwarden_archive_traces_total") == 30
        assert_alerts_and_docs_match(daemon, "spanwarden_archive_")
        copies = "\n".join(
            daemon.run_operation(
                erase_trace_data, ["0" * 32], [], [], dry_run=True
            ).remaining_copies
        )
        assert f"{archive_path} (archive)" in copies
        assert f"{tmp_path / 'other'} (archive)" in copies
        assert daemon.stop() == 0
    assert query_archive(archive_path, "SELECT sum(spans) FROM rows") == [(load.span_count,)]
    assert run_archive_backtest(
        [archive_path], STRICTER_RULES, reread=True
    ) == run_archive_backtest([tmp_path / "other"], STRICTER_RULES)


def test_archive_backlog_excludes_traces_within_settle_or_idle_time(harness):
    for span, age_seconds in (
        (TraceBuilder().build_root_span(), 100),
        (TraceBuilder().build_tool_span("read_order"), 100),
        (TraceBuilder().build_root_span(), 5),
    ):
        harness.send_spans(span)
        harness.pipeline.commit_traces(harness.now, flush_all=True)
        with harness.store.open_transaction() as cursor:
            cursor.execute(
                "UPDATE traces SET received_at = make_timestamp(?) WHERE trace_id = ?",
                [int((time.time() - age_seconds) * 1e6), span.trace_id.hex()],
            )

    def get_end_position(*delays):
        return get_archive_backlog(harness.store, "archive", *delays).end_position

    assert (get_end_position(20, 300), get_end_position(20, 60), get_end_position()) == (1, 2, 3)


def test_export_omits_raw_spans_when_trace_exceeds_max_bytes(harness, archive_path):
    trace = TraceBuilder()
    for _ in range(3):
        harness.send_spans(trace.build_tool_span("search_kb"))
    export_with_limits(harness, ArchiveFileSystem(str(archive_path)), PageLimits(max_bytes=1))

    assert run_archive_backtest([archive_path], STORED_RULES, reread=True).rules["repeat"].fail == 1
