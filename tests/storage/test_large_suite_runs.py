"""Suite runs and judgments whose values are stored as chunks."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from spanwarden.storage import maintenance
from spanwarden.storage.chunked_records import delete_records, insert_records
from spanwarden.storage.database import Store
from spanwarden.storage.queries import judgments, suite_runs
from spanwarden.storage.salvage import salvage_tables
from spanwarden.storage.trace_chunks import CHUNK_BYTES, SUITE_RUNS
from tests.support import sample_data
from tests.support.sql import run_sql

LARGE_TEXT = "é€ " * CHUNK_BYTES
NOW = datetime.now(UTC).replace(tzinfo=None)


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, write=True, create=True)) as store:
        yield store


def build_run_text(number):
    return chr(ord("A") + number) * 3_000_000


def test_vacuum_backup_and_compaction_handle_suite_runs_above_memory_limit(store, tmp_path):
    for number in range(40):
        with store.open_transaction() as cursor:
            row = f"{number:02}", NOW, "{}", "{}", build_run_text(number)
            insert_records(cursor, SUITE_RUNS, [row])
    with store.open_transaction() as cursor:
        delete_records(cursor, SUITE_RUNS, "position % 2 = 0", [])
    store.query_rows("SET memory_limit = '80MB'")
    (output_directory := tmp_path / "copy").mkdir()

    assert maintenance.get_dead_row_ratio(store) > 0.4
    maintenance.configure_vacuum(store)
    store.run_checkpoint()
    assert maintenance.get_dead_row_ratio(store) < 0.3
    store.copy_database(output_directory)
    maintenance.compact_database(store)

    with closing(Store(output_directory)) as copy:
        for each in (store, copy):
            assert len(suite_runs.list_suite_runs(each)) == 20
            assert suite_runs.read_suite_run(each, "38") == build_run_text(38)


def test_large_judgments_are_replaced_salvaged_and_read_complete(store, tmp_path):
    version = sample_data.JUDGE_VERSION
    ((item, _),) = sample_data.build_judgments(1, LARGE_TEXT)
    judgment = judgments.Judgment("fail", LARGE_TEXT)
    for _ in range(2):
        judgments.save_judgments(store, version, [(item, judgment)])
    store.close()
    (output_directory := tmp_path / "copy").mkdir()

    assert not salvage_tables(tmp_path, output_directory).lost_tables

    with closing(Store(output_directory)) as copy:
        assert judgments.read_judgments(copy, version, [item.id]) == {item.id: judgment}
        assert judgments.sample_judge_inputs(copy, version) == [item]
        assert run_sql(copy, "SELECT reason FROM judgements") == [(LARGE_TEXT,)]
        assert copy.query_rows(
            "SELECT count(DISTINCT position), max(strlen(data)) FROM judgement_chunks"
        ) == [(1, CHUNK_BYTES)]
