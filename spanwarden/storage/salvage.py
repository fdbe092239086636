"""The database side of `rebuild`: salvages tables, and restores the states of incidents."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec

from spanwarden.errors import InputError
from spanwarden.storage import database_file, migration
from spanwarden.storage.data_directory import (
    DATABASE_FILENAME,
    QUARANTINE_DIRECTORY_NAME,
    fsync_directory,
)
from spanwarden.storage.database import Store
from spanwarden.storage.database_file import StoreCorruptionError
from spanwarden.storage.state_log import TRACE_DIGEST_SQL, IncidentRecord, StateLog, StateRecord
from spanwarden.storage.trace_chunks import CHUNKED_TABLES

# Row positions change in a rebuild, so the archive needs a new source id and a complete export.
_REGENERATED_TABLES = {
    "format",
    "progress",
    "traces",
    "default_results",
    "incidents",
    "archives",
    "archive_source",
    "verdict_export",
    "trace_masks",
    "remasking",
}


class SalvageResult(NamedTuple):
    lost_tables: list[str]
    notes_by_incident_id: dict[str, str]


def salvage_tables(data_directory: Path, output_directory: Path) -> SalvageResult:
    """Create a database in `output_directory` with the old tables that are not regenerated."""
    database_file.create_database(output_directory)
    old_path, new_path = data_directory / DATABASE_FILENAME, output_directory / DATABASE_FILENAME
    with database_file.connect_database(new_path, write=False) as connection:
        names = set(database_file.list_tables(connection, "store")) - _REGENERATED_TABLES
    names -= {table.chunk_table for table in CHUNKED_TABLES}
    lost_tables, notes = {*names, "incident notes"}, {}
    # Each read has its own connection, because a corrupt block can invalidate the connection.
    with (
        suppress(StoreCorruptionError, duckdb.Error),
        database_file.connect_database(old_path, write=False) as connection,
    ):
        database_file.read_format_version(connection)
        StateLog(data_directory).add_missing_files(connection)
        notes = dict(connection.sql("SELECT id, note FROM incidents WHERE note > ''").fetchall())
        lost_tables.remove("incident notes")
    for name in names:
        with (
            suppress(StoreCorruptionError, duckdb.Error),
            database_file.connect_database(old_path, write=False) as connection,
        ):
            if name in database_file.list_tables(connection, "store"):
                connection.execute(database_file.build_attach_sql(new_path, "target", write=True))
                version = database_file.read_format_version(connection)
                migration.copy_versioned_table(connection, name, version)
            lost_tables.remove(name)
    return SalvageResult(sorted(lost_tables - {"rulesets"}), notes)


def restore_rulesets(store: Store, state_log: StateLog, fallback: dict[str, Any] | None) -> int:
    """Insert the rule set of every journal entry. Return the number that needed `fallback`."""
    store.import_rulesets(state_log)
    versions = {entry.ruleset_version for entry in store.journal.iter_entries()}
    versions -= {version for (version,) in store.query_rows("SELECT version FROM rulesets")}
    if versions and fallback is None:
        raise InputError(
            f"{len(versions)} of the rule sets that the journal refers to are lost; "
            "run `spanwarden rebuild` with --rules to check those traces with other rules"
        )
    fallback_json = msgspec.json.encode(fallback).decode()
    with store.open_transaction() as cursor:
        for version in versions:
            cursor.execute("INSERT INTO rulesets VALUES (?, ?)", [version, fallback_json])
    return len(versions)


def count_due_traces(store: Store, clock_time: float) -> int:
    return int(store.query_rows("SELECT count(*) FROM traces WHERE due <= ?", clock_time)[0][0])


def restore_incident_states(store: Store, state: StateRecord, notes: dict[str, str]) -> list[str]:
    """Apply `state` and `notes` to the incidents, and return the ids of the expired traces.

    An incident that `state` lacks arose only in the rebuild, for example because an earlier turn
    was deleted. It is marked as imported, so it is listed but fires no alert.
    """
    import pyarrow

    text, timestamp = pyarrow.string(), pyarrow.timestamp("us")
    types = text, text, text, pyarrow.bool_(), timestamp, timestamp, text
    schema = pyarrow.schema(zip((*IncidentRecord.__struct_fields__, "note"), types, strict=True))
    records = [
        msgspec.structs.asdict(record) | {"note": notes.get(record.id)}
        for record in state.incidents
    ]
    with store.open_transaction() as cursor:
        cursor.register("logged", pyarrow.Table.from_pylist(records, schema))
        cursor.execute(
            f"""
            UPDATE incidents SET imported = true WHERE id NOT IN (SELECT id FROM logged);
            UPDATE incidents SET imported = logged.imported, note = logged.note,
                state = if(incidents.state = 'retracted', 'retracted', logged.state),
                opened_at = logged.opened_at, changed_at = logged.changed_at
            FROM logged WHERE incidents.id = logged.id;
            UPDATE progress SET replay_from = {state.next_entry_number},
                next_entry = {state.next_entry_number}, clock = greatest(clock, {state.clock_time});
            SELECT trace_id FROM traces
            WHERE received_at < make_timestamp({int(state.expiry_time * 1e6)})
                AND {TRACE_DIGEST_SQL} NOT IN (SELECT trace_digest FROM logged)
            """
        )
        return [trace_id for (trace_id,) in cursor.fetchall()]


def replace_database(data_directory: Path, source_directory: Path) -> Path | None:
    """Move the database in `source_directory` to `data_directory`. Return the old file's path."""
    quarantine_directory = data_directory / QUARANTINE_DIRECTORY_NAME
    path = data_directory / DATABASE_FILENAME
    old_path = quarantine_directory / f"store-{time.time_ns()}.duckdb"
    # A crash after the first rename leaves no database, which the next start rebuilds.
    for suffix in ("", ".wal", ".wal.checkpoint", ".wal.recovery"):
        if Path(f"{path}{suffix}").exists():
            quarantine_directory.mkdir(exist_ok=True)
            Path(f"{path}{suffix}").replace(f"{old_path}{suffix}")
    (source_directory / DATABASE_FILENAME).replace(path)
    fsync_directory(data_directory)
    return old_path if old_path.exists() else None
