"""Migration of the released format 1 store. `tests/releases` checks it through the commands."""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

from spanwarden.generation.promotion import promote_incident
from spanwarden.storage import migration
from spanwarden.storage.backup import create_backup
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.database import Store
from spanwarden.storage.database_file import FORMAT_VERSION
from spanwarden.storage.journal import Journal
from spanwarden.storage.queries.incidents import list_incidents
from spanwarden.storage.queries.traces import read_traces
from spanwarden.traces.otlp import protobuf as otlp

RELEASE_ARCHIVE = Path(__file__).parents[1] / "releases" / "1a646c4.tar.gz"
LARGE_VALUE = json.dumps(["é€😀" * 9000], ensure_ascii=False)


@pytest.fixture
def data_directory(tmp_path):
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with duckdb.connect(tmp_path / "store" / "store.duckdb") as connection:
        connection.execute("UPDATE traces SET calls = ? WHERE position % 2 = 0", [LARGE_VALUE])
    return tmp_path / "store"


def query_file(data_directory, sql):
    with duckdb.connect(data_directory / "store.duckdb", read_only=True) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize(("write", "expected_version"), [(False, 1), (True, FORMAT_VERSION)])
def test_migration_preserves_rows_and_changes_file_only_for_writer(
    data_directory, write, expected_version
):
    expected_calls = dict(query_file(data_directory, "SELECT trace_id, calls FROM traces"))
    source_ids = query_file(data_directory, "FROM archive_source")

    with closing(Store(data_directory, write=write)) as store:
        traces = read_traces(store, list(expected_calls))
        assert store.query_rows("FROM archive_source") == source_ids

    assert LARGE_VALUE in expected_calls.values()
    assert {trace.trace_id: trace.calls for trace in traces} == expected_calls
    assert query_file(data_directory, "FROM format") == [(expected_version,)]


def test_backup_leaves_store_and_copy_in_released_format(data_directory, tmp_path):
    backup_directory = tmp_path / "backup"

    assert create_backup(data_directory, None, backup_directory) == []

    for directory in (data_directory, backup_directory):
        assert query_file(directory, "FROM format") == [(1,)]
        assert query_file(directory, "SELECT count(*) FROM traces") == [(125,)]
    [(location,)] = query_file(data_directory, "SELECT place FROM copies WHERE kind = 'backup'")
    assert location.endswith(str(backup_directory))


def test_migration_derives_releases_models_and_fingerprints(tmp_path):
    def add_release(entry, payload):
        request = otlp.parse_request(entry.signal, payload)
        for resource, _, _ in otlp.list_scopes(entry.signal, request):
            resource.attributes["service.version"].string_value = '2.4.0 "é"'
        return request.SerializeToString()

    with tarfile.open(RELEASE_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    journal = Journal(tmp_path / "store")
    for segment in journal.list_segments():
        journal.rewrite_segment(segment, add_release)

    with closing(Store(tmp_path / "store", write=True)) as store:
        rows = store.query_rows("SELECT trace_id, release, models FROM traces WHERE spans > 0")
        traces = [item.decode_trajectory() for item in read_traces(store, [row[0] for row in rows])]
        incidents = list_incidents(store)
        incident = next(item for item in incidents if item.state == "open")
        case = promote_incident(LocalConnection(store), incident.id)

    assert [(trace.trace_id, trace.release, trace.models) for trace in traces] == rows
    assert {item.release for item in (*traces, *incidents)} == {'2.4.0 "é"'}
    assert any(trace.models for trace in traces)
    assert all(item.fingerprint and item.started_at for item in incidents)
    assert incident.fingerprint in case.text


def test_interrupted_migration_leaves_old_file_and_is_retried(data_directory, monkeypatch):
    trace_count = query_file(data_directory, "SELECT count(*) FROM traces")

    def fail_insert(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr(migration, "insert_chunks", fail_insert)
        with pytest.raises(OSError, match="no space left"):
            Store(data_directory, write=True)

    assert query_file(data_directory, "FROM format") == [(1,)]
    with closing(Store(data_directory, write=True)) as store:
        assert store.query_rows("SELECT count(*) FROM traces") == trace_count
