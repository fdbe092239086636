"""Rebuilding the database from the journal, and verifying backups."""

import json
import time
from contextlib import closing

import pytest

from spanwarden.collector.rebuild import rebuild_store
from spanwarden.errors import InputError
from spanwarden.settings import Settings
from spanwarden.storage import maintenance
from spanwarden.storage.backup import create_backup, verify_backup
from spanwarden.storage.database import Store
from spanwarden.storage.operations import OperationContext
from spanwarden.storage.queries import snapshots
from spanwarden.storage.queries.feedback import list_feedback, save_feedback
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents, set_incident_state
from spanwarden.storage.queries.traces import find_traces
from spanwarden.traces.otlp.protobuf import select_traces
from tests.support.pipeline_harness import SETTLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

FORBID = {"id": "forbidden", "forbid": "delete"}
REQUIRE = {"id": "precondition", "require": "read", "before": "write", "scope": "session"}


@pytest.fixture
def harness(tmp_path):
    (tmp_path / "data").mkdir()
    harness = PipelineHarness(tmp_path / "data", FORBID, REQUIRE)
    with closing(harness.store):
        yield harness


def send_trace(harness, tool, **options):
    trace = TraceBuilder(**options)
    harness.send_spans(trace.build_tool_span(tool), trace.build_root_span())
    harness.advance_clock(SETTLE_SECONDS + 1)
    return trace.trace_id


def rebuild_without_database(harness, **settings):
    """Delete the database and rebuild it. Return the report, the trace ids and the incidents."""
    directory = harness.store.data_directory
    harness.store.close()
    for path in directory.glob("store.duckdb*"):
        path.unlink()
    report = rebuild_store(directory, Settings(**settings))
    with closing(Store(directory)) as store:
        return report, set(find_traces(store)), list_incidents(store)


def test_rebuild_restores_incident_states_under_original_rules(harness):
    trace_ids = [send_trace(harness, "delete")]
    harness.set_rules(REQUIRE)
    trace_ids += [send_trace(harness, tool) for tool in ("delete", "write", "write")]
    set_incident_state(harness.store, IncidentFilter(trace_ids=(trace_ids[-1],)), "dismissed")
    expected_incidents = list_incidents(harness.store)

    report, stored_ids, incidents = rebuild_without_database(harness)

    assert (stored_ids, incidents) == (set(trace_ids), expected_incidents)
    assert (report.incidents, report.alerting_incidents) == (3, 2)


def test_rebuild_alerts_for_violation_that_was_never_committed(harness):
    send_trace(harness, "delete")
    harness.ingest_payload(build_export_request(TraceBuilder().build_tool_span("delete")))

    report, _, _ = rebuild_without_database(harness)

    assert report.alerting_incidents == 2


def test_rebuild_does_not_alert_for_turn_whose_context_was_erased(harness):
    erased_id = send_trace(harness, "read", session="conversation")
    kept_id = send_trace(harness, "write", session="conversation", start=100)
    harness.writer.close()
    harness.store.journal.rewrite_segment(
        harness.store.journal.list_segments()[0],
        lambda entry, payload: select_traces(
            entry.signal, payload, lambda trace_id: trace_id.hex() != erased_id
        ),
    )
    harness.pipeline.delete_traces([erased_id])

    report, stored_ids, _ = rebuild_without_database(harness)

    assert (stored_ids, report.incidents, report.alerting_incidents) == ({kept_id}, 1, 0)
    assert not (harness.store.data_directory / "set-aside").exists()


def test_rebuild_omits_expired_trace_that_is_still_in_journal(harness):
    expired_id, incident_trace_id = send_trace(harness, "read"), send_trace(harness, "delete")
    harness.pipeline.delete_traces([expired_id])
    maintenance.record_expiry(harness.store, time.time())

    _, stored_ids, _ = rebuild_without_database(harness)

    assert stored_ids == {incident_trace_id}


def test_rebuild_of_format_1_journal_needs_rules_and_fires_no_alert(harness, tmp_path):
    send_trace(harness, "write")
    for path in harness.store.state_log.list_files():
        path.unlink()
    (tmp_path / "rules.json").write_text(json.dumps({"rules": [REQUIRE]}))

    with pytest.raises(InputError, match="--rules"):
        rebuild_without_database(harness)
    report, _, _ = rebuild_without_database(harness, rules=tmp_path / "rules.json")

    assert (report.incidents, report.alerting_incidents) == (1, 0)


def test_rebuild_command_keeps_readable_tables_and_old_file(harness, cli):
    directory, trace_id = harness.store.data_directory, send_trace(harness, "delete")
    save_feedback(harness.store, trace_id, "bad")
    set_incident_state(harness.store, IncidentFilter(), "acknowledged", "known")
    harness.store.close()

    report = json.loads(cli("rebuild", "--data", directory, "--format", "json").stdout)

    assert report["losses"] == []
    assert report["old_database"] == str(*directory.glob("set-aside/*.duckdb"))
    with closing(Store(directory)) as store:
        assert [item.rating for item in list_feedback(store)] == ["bad"]
        assert [item.note for item in list_incidents(store)] == ["known"]


@pytest.mark.parametrize(
    "content", [None, b"", b"damaged" * 5000], ids=["missing", "empty", "junk"]
)
def test_error_for_missing_or_corrupt_database_names_rebuild(harness, content):
    send_trace(harness, "delete")
    harness.store.close()
    path = harness.store.data_directory / "store.duckdb"
    path.unlink()
    if content is not None:
        path.write_bytes(content)

    with pytest.raises(InputError, match="spanwarden rebuild"):
        Store(path.parent, write=True, create=True)
    assert rebuild_store(path.parent, Settings()).alerting_incidents == 1


def test_backup_starts_when_rules_change_during_copy(harness, monkeypatch):
    copy_database = harness.store.copy_database

    def copy_then_change_rules(directory):
        copy_database(directory)
        harness.set_rules({"id": "new", "forbid": "search"})
        send_trace(harness, "search")

    monkeypatch.setattr(harness.store, "copy_database", copy_then_change_rules)
    snapshot = snapshots.prepare_backup(OperationContext(harness.store))
    directory = harness.store.data_directory / "scratch" / snapshot.name
    send_trace(harness, "search")

    assert verify_backup(directory) == []
    restored = PipelineHarness(directory, FORBID)
    with closing(restored.store):
        assert [incident.rule for incident in list_incidents(restored.store)] == ["new"]


def test_backup_verification_detects_corruption(harness, tmp_path):
    send_trace(harness, "delete")
    harness.store.close()
    backup = tmp_path / "backup"
    assert create_backup(harness.store.data_directory, None, backup) == []

    (segment,) = backup.glob("journal/*.segment")
    segment.write_bytes(segment.read_bytes()[:-4] + b"junk")
    assert len(verify_backup(backup)) == 1
    segment.unlink()
    assert len(verify_backup(backup)) == 1

    database = backup / "store.duckdb"
    database.write_bytes(database.read_bytes()[:20_000].ljust(database.stat().st_size, b"x"))
    with pytest.raises(InputError, match="failed verification"):
        verify_backup(backup)
