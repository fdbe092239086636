"""Converts a database of an earlier format to `FORMAT_VERSION`.

`schema/` always defines the current format. A migration creates a new file with that schema,
copies the old rows by column name, and runs `schema/migrations/N.sql` for each later format N.
The old file is not modified, so a crash loses nothing.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from spanwarden.storage import database_file
from spanwarden.storage.chunked_records import insert_records
from spanwarden.storage.data_directory import (
    DATABASE_FILENAME,
    fsync_directory,
    use_temporary_directory,
)
from spanwarden.storage.database_file import FORMAT_VERSION, Cursor
from spanwarden.storage.journal import Journal
from spanwarden.storage.sql import SCHEMA_DIRECTORY
from spanwarden.storage.trace_chunks import (
    BATCH_BYTES,
    CHUNK_BYTES,
    CONTENT_COLUMNS,
    JUDGMENTS,
    SUITE_RUNS,
    Chunk,
    ChunkedTable,
    insert_chunks,
    split_value,
)

# Format 1 has no bound on the size of the 2,048 rows that DuckDB reads at a time.
_MEMORY_LIMIT = "1GB"

log = logging.getLogger(__name__)


def migrate_database(data_directory: Path) -> None:
    """Replace the database in `data_directory` with a migrated copy, unless it is current."""
    path = data_directory / DATABASE_FILENAME
    descriptor = os.open(data_directory, os.O_RDONLY)
    try:
        # Without the lock, a second migration could overwrite what was written after the first.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with use_temporary_directory(data_directory) as temporary_directory:
            with database_file.connect_database(path, write=True) as connection:
                if database_file.read_format_version(connection) == FORMAT_VERSION:
                    return
                log.info("migrating %s to store format %d", path, FORMAT_VERSION)
                # A remaining write-ahead log would be replayed onto the new file.
                connection.execute("CHECKPOINT")
                write_migrated_copy(connection, Journal(data_directory), temporary_directory)
            (temporary_directory / DATABASE_FILENAME).replace(path)
        fsync_directory(data_directory)
    finally:
        os.close(descriptor)


def write_migrated_copy(connection: Cursor, journal: Journal, output_directory: Path) -> None:
    """Write the database of `connection` to `output_directory`, in the current format."""
    from spanwarden.storage import backfill

    version = database_file.read_format_version(connection)
    database_file.create_database(output_directory)
    attach_sql = database_file.build_attach_sql(
        output_directory / DATABASE_FILENAME, "target", write=True
    )
    connection.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'; {attach_sql}; USE target")
    for name in database_file.list_tables(connection, "store"):
        if name == "traces" and version == 1:
            _copy_unchunked_traces(connection, backfill.create_trace_source(connection, journal))
        elif name != "format":
            copy_versioned_table(connection, name, version)
    if version == 1:
        backfill.backfill_incidents(connection)
    for next_version in range(version + 1, FORMAT_VERSION + 1):
        connection.execute((SCHEMA_DIRECTORY / f"migrations/{next_version}.sql").read_text())
    connection.execute("CHECKPOINT target; USE store; DETACH target")


def copy_versioned_table(connection: Cursor, name: str, format_version: int) -> None:
    """Copy table `name`, and its chunks, from `store` of `format_version` to the empty `target`."""
    table = next((table for table in (SUITE_RUNS, JUDGMENTS) if table.name == name), None)
    if table is None:
        database_file.copy_table(connection, name)
    elif format_version == 1:
        _copy_unchunked_records(connection, table)
    else:
        connection.begin()
        database_file.copy_table(connection, table.name)
        database_file.copy_table(connection, table.chunk_table)
        connection.commit()


def _copy_unchunked_records(connection: Cursor, table: ChunkedTable) -> None:
    size_sql = " + ".join(f"strlen({name})" for name in table.content_columns)
    batches = connection.execute(
        f"""
        SELECT min(id), max(id) FROM (
            SELECT id, sum(size_bytes) OVER (ORDER BY id) // {BATCH_BYTES} AS batch
            FROM (SELECT rowid AS id, {size_sql} AS size_bytes FROM store.{table.name})
        ) GROUP BY batch ORDER BY batch
        """
    ).fetchall()
    with connection.cursor() as writer:
        writer.execute("USE target")
        for first_id, last_id in batches:
            query = f"FROM store.{table.name} WHERE rowid BETWEEN {first_id} AND {last_id}"
            writer.begin()
            insert_records(writer, table, connection.execute(query).fetchall())
            writer.commit()


def _copy_unchunked_traces(connection: Cursor, source: str) -> None:
    small_values = [
        f"CASE WHEN strlen({name}) <= {CHUNK_BYTES} THEN {name} END AS {name}"
        for name in CONTENT_COLUMNS
    ]
    size_sql = " + ".join(f"strlen({name})" for name in CONTENT_COLUMNS)
    connection.execute(
        f"INSERT INTO target.traces BY NAME SELECT * REPLACE ({', '.join(small_values)}), "
        f"{size_sql} AS content_bytes FROM {source}"
    )
    connection.begin()
    insert_chunks(connection, _iter_chunks(connection, source))
    connection.commit()


def _iter_chunks(connection: Cursor, source: str) -> Iterator[Chunk]:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT position, trace_id, {', '.join(CONTENT_COLUMNS)} FROM {source}")
        while row := cursor.fetchone():
            position, trace_id, *texts = row
            for name, value in zip(CONTENT_COLUMNS, map(str.encode, texts), strict=True):
                if len(value) > CHUNK_BYTES:
                    yield from split_value(position, trace_id, name, value)
