"""Creates and opens DuckDB files."""

from pathlib import Path
from typing import Any

import duckdb

from spanwarden.errors import InputError
from spanwarden.storage.data_directory import DATABASE_FILENAME, fsync_directory
from spanwarden.storage.sql import quote_sql_literal, read_schema_sql

FORMAT_VERSION = 2
MEMORY_LIMIT = "320MB"
REBUILD_HINT = "stop the daemon and run `spanwarden rebuild` to recreate it from the journal"

Cursor = duckdb.DuckDBPyConnection

CONNECTION_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": MEMORY_LIMIT,
    "threads": 1,
    # A checkpoint blocks writers, so checkpoints are small and do not vacuum by default.
    "checkpoint_threshold": "4MB",
    "max_vacuum_tasks": 0,
}
# Reading one narrow column loads a full block from every row group, so blocks are small.
BLOCK_BYTES = 2**15
# Vacuuming rewrites entire row groups, so they have the minimum size.
_ROW_GROUP_SIZE = 2048


class StoreBusyError(InputError):
    """Raised when another process has locked the database file."""


class StoreCorruptionError(InputError):
    """Raised when the database file is missing or cannot be opened."""


def build_attach_sql(path: Path, alias: str, *, write: bool) -> str:
    if "?" in str(path.absolute()):
        raise InputError(
            f"DuckDB cannot create its write-ahead log in {path.parent}: the path contains `?`"
        )
    options = f"TYPE duckdb, READ_{'WRITE' if write else 'ONLY'}, ROW_GROUP_SIZE {_ROW_GROUP_SIZE}"
    return f"ATTACH {quote_sql_literal(path.absolute())} AS {alias} ({options})"


def connect_database(path: Path, *, write: bool, block_bytes: int = BLOCK_BYTES) -> Cursor:
    config: dict[str, Any] = {
        "temp_directory": str(path.parent / "spill"),
        "default_block_size": block_bytes,
    }
    connection = duckdb.connect(config=CONNECTION_CONFIG | config)
    try:
        connection.execute(f"{build_attach_sql(path, 'store', write=write)}; USE store")
    except duckdb.Error as error:
        connection.close()
        # DuckDB has no exception class or error code for a lock conflict.
        if "Could not set lock" in str(error):
            raise StoreBusyError(f"another process is using {path}: {error}") from error
        raise StoreCorruptionError(
            f"cannot open {path}: {error}\nIf it is damaged, {REBUILD_HINT}."
        ) from error
    return connection


def create_database(directory: Path, block_bytes: int = BLOCK_BYTES) -> None:
    """Create the database in `directory` atomically, so that a crash leaves no partial schema."""
    temporary_file = directory / "new.duckdb"
    for stale_file in directory.glob("new.duckdb*"):
        stale_file.unlink()
    with connect_database(temporary_file, write=True, block_bytes=block_bytes) as connection:
        connection.execute(f"BEGIN; CREATE TABLE format AS SELECT {FORMAT_VERSION} AS version")
        connection.execute(read_schema_sql())
        connection.execute("COMMIT; CHECKPOINT")
    temporary_file.chmod(0o600)
    temporary_file.replace(directory / DATABASE_FILENAME)
    fsync_directory(directory)


def read_format_version(connection: Cursor) -> int:
    """Return the format of the database of `connection`. Raise `InputError` if it is too new."""
    ((version,),) = connection.execute("SELECT version FROM store.format").fetchall()
    if version > FORMAT_VERSION:
        raise InputError(
            f"the store has format {version}, but this spanwarden reads up to {FORMAT_VERSION}; "
            "upgrade spanwarden"
        )
    return int(version)


def list_tables(cursor: Cursor, database: str) -> list[str]:
    query = "SELECT table_name FROM duckdb_tables WHERE database_name = ?"
    return [name for (name,) in cursor.execute(query, [database]).fetchall()]


def copy_table(cursor: Cursor, name: str) -> None:
    """Replace the rows of table `name` in the attached database `target` with those in `store`."""
    cursor.execute(
        f"DELETE FROM target.{name}; INSERT INTO target.{name} BY NAME FROM store.{name}"
    )
