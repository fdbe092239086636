"""The DuckDB connection, with snapshots and transactions.

One process may open the file for writing; no other process can then open it, even to read.
"""

import functools
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import msgspec

from spanwarden.errors import InputError
from spanwarden.storage import database_file
from spanwarden.storage.data_directory import DATABASE_FILENAME, fsync_directory, load_mask_key
from spanwarden.storage.database_file import (
    BLOCK_BYTES,
    FORMAT_VERSION,
    REBUILD_HINT,
    StoreCorruptionError,
)
from spanwarden.storage.journal import Journal
from spanwarden.storage.state_log import StateLog

if TYPE_CHECKING:
    from spanwarden.redaction.masker import Masker
    from spanwarden.storage.guard_store import GuardStore

Cursor = duckdb.DuckDBPyConnection
DatabaseError = duckdb.Error
OutOfMemoryError = duckdb.OutOfMemoryException

_LAST_POSITION_SQL = "SELECT last_position FROM progress"
# Reopening blocks ingestion, so it interrupts queries that are still running after this timeout.
_REOPEN_TIMEOUT_SECONDS = 2


class Store:
    """Thread-safe access to the database and the journal in `data_directory`.

    With `create`, a missing database is created with blocks of `block_bytes`. A database of an
    earlier format is migrated: in place with `write`, and otherwise to a temporary copy.
    `database_directory` holds the database and the state log in place of `data_directory`.
    """

    def __init__(
        self,
        data_directory: Path,
        *,
        write: bool = False,
        create: bool = False,
        block_bytes: int = BLOCK_BYTES,
        database_directory: Path | None = None,
    ) -> None:
        self.data_directory = data_directory
        self.journal = Journal(data_directory)
        self.state_log = StateLog(database_directory or data_directory)
        self.maintenance_lock = threading.RLock()
        """Held while files are copied, rewritten or removed."""
        self.write_lock = threading.RLock()
        """Held by each write transaction. Acquire it after `maintenance_lock`."""
        self._is_writable = write
        self._database_file = (database_directory or data_directory) / DATABASE_FILENAME
        self._exit_stack = ExitStack()
        self._thread_id_by_snapshot: dict[Cursor, int] = {}
        self._is_reopening = False
        self._snapshots_changed = threading.Condition()
        if not self._database_file.exists():
            if self.journal.list_segments():
                raise StoreCorruptionError(f"{self._database_file} is missing; {REBUILD_HINT}")
            if not create:
                raise InputError(
                    f"there is no store in {data_directory}; create one with `serve` or `import`, "
                    "or select another directory with --data"
                )
            database_file.create_database(data_directory, block_bytes)
        try:
            self._connection = self._open_connection()
            if write:
                self.import_rulesets(self.state_log)
                with self.open_snapshot() as cursor:
                    self.state_log.add_missing_files(cursor)
        except (
            duckdb.IOException,
            duckdb.CatalogException,
            duckdb.SerializationException,
        ) as error:
            cause = str(error).partition("\n")[0]
            raise StoreCorruptionError(
                f"cannot read {self._database_file}: {cause}\nIf it is damaged, {REBUILD_HINT}."
            ) from error

    @functools.cached_property
    def masker(self) -> Masker:
        """Masks all free text before it is stored. A collector replaces it with its own."""
        from spanwarden.redaction.masker import Masker
        from spanwarden.settings import load_settings

        settings = load_settings().masking
        return Masker(settings, load_mask_key(self.data_directory, settings.key))

    @functools.cached_property
    def guard(self) -> GuardStore:
        from spanwarden.storage.guard_store import GuardStore

        return self._exit_stack.enter_context(closing(GuardStore(self.data_directory)))

    def close(self) -> None:
        self._connection.close()
        self._exit_stack.close()

    def import_rulesets(self, state_log: StateLog) -> None:
        """Insert the rule sets of `state_log` that the database lacks, as that of a backup may."""
        with self.open_transaction() as cursor:
            versions = {row[0] for row in cursor.sql("SELECT version FROM rulesets").fetchall()}
            for version, document_json in state_log.iter_rulesets():
                if version not in versions:
                    cursor.execute("INSERT INTO rulesets VALUES (?, ?)", [version, document_json])

    def reopen_database(self, replacement_file: Path | None = None) -> None:
        """Close and reopen the database, replacing its file with `replacement_file` if provided.

        After some failures, such as a full disk, DuckDB rejects every query until it is reopened.
        """
        with self.write_lock, self._snapshots_changed:
            self._is_reopening = True
            while not self._wait_for_snapshots(_REOPEN_TIMEOUT_SECONDS):
                for cursor in self._thread_id_by_snapshot:
                    with suppress(duckdb.Error):
                        cursor.interrupt()
            self._is_reopening = False
            self._snapshots_changed.notify_all()
            if replacement_file is not None:
                # A remaining write-ahead log would be replayed onto the new file.
                self._connection.execute("FORCE CHECKPOINT store")
            with suppress(duckdb.Error):
                self._connection.close()
            if replacement_file is not None:
                replacement_file.replace(self._database_file)
                fsync_directory(self._database_file.parent)
            self._connection = self._open_connection()

    def count_rows_since_open(self) -> int:
        """Return the number of trace rows and chunks written since the file was last opened."""
        ((row_count,),) = self.query_rows(
            f"SELECT ({_LAST_POSITION_SQL}) - {self._position_at_open} + count(*) "
            f"FROM trace_chunks WHERE position > {self._position_at_open}"
        )
        return int(row_count)

    def run_checkpoint(self) -> None:
        with self.write_lock:
            self.query_rows("COMMIT; CHECKPOINT")

    def copy_database(self, output_directory: Path) -> None:
        """Write one snapshot of all tables to a new database in `output_directory`."""
        with (
            self.maintenance_lock,
            self.attach_new_database(output_directory),
            self.open_snapshot() as cursor,
        ):
            copy_tables(cursor, self.list_tables())
            cursor.commit()

    @contextmanager
    def open_snapshot(self) -> Iterator[Cursor]:
        """Yield a cursor whose queries all read the same state of the database."""
        thread_id = threading.get_ident()
        with self._snapshots_changed:
            # Blocking a thread that already holds a snapshot would deadlock with the reopen.
            self._snapshots_changed.wait_for(
                lambda: not self._is_reopening or thread_id in self._thread_id_by_snapshot.values()
            )
            cursor = self._connection.cursor()
            self._thread_id_by_snapshot[cursor] = thread_id
        try:
            with cursor:
                cursor.execute("USE store; BEGIN")
                yield cursor
        except duckdb.Error as error:
            if re.search("(?i)corrupt", str(error)) and REBUILD_HINT not in str(error):
                error.args = (f"{error}\nThe database is damaged; {REBUILD_HINT}.",)
            raise
        finally:
            with self._snapshots_changed:
                del self._thread_id_by_snapshot[cursor]
                self._snapshots_changed.notify_all()

    @contextmanager
    def open_transaction(self) -> Iterator[Cursor]:
        """Yield a cursor that commits on exit and rolls back on an exception.

        Transactions are serialized, so they never conflict.
        """
        with self.write_lock, self.open_snapshot() as cursor:
            yield cursor
            cursor.commit()

    @contextmanager
    def acquire_exclusive_access(self, timeout: float) -> Iterator[bool]:
        """Yield whether all snapshots closed within `timeout` seconds.

        Other threads cannot open a snapshot or a transaction until the block exits.
        """
        with self.write_lock, self._snapshots_changed:
            yield self._wait_for_snapshots(timeout)

    @contextmanager
    def attach_new_database(self, directory: Path) -> Iterator[None]:
        """Create an empty database in `directory`, and attach it as `target` during the block."""
        database_file.create_database(directory)
        attach_sql = database_file.build_attach_sql(
            directory / DATABASE_FILENAME, "target", write=True
        )
        self.query_rows(f"COMMIT; {attach_sql}")
        try:
            yield
            self.query_rows("COMMIT; CHECKPOINT target")
        finally:
            self.query_rows("COMMIT; DETACH target")

    def query_rows(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self.open_snapshot() as cursor:
            return cursor.execute(sql, parameters).fetchall()

    def query_records(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        """Return the rows of `sql` as dicts keyed by column name."""
        with self.open_snapshot() as cursor:
            rows = cursor.execute(sql, parameters).fetchall()
            column_names = [column[0] for column in cursor.description]
        return [dict(zip(column_names, row, strict=True)) for row in rows]

    def list_tables(self) -> list[str]:
        with self.open_snapshot() as cursor:
            return database_file.list_tables(cursor, "store")

    def _wait_for_snapshots(self, timeout: float) -> bool:
        return self._snapshots_changed.wait_for(lambda: not self._thread_id_by_snapshot, timeout)

    def _open_connection(self) -> Cursor:
        connection = database_file.connect_database(self._database_file, write=self._is_writable)
        with ExitStack() as cleanup:
            cleanup.enter_context(connection)
            if database_file.read_format_version(connection) < FORMAT_VERSION:
                self._migrate_database(connection)
                return self._open_connection()
            ((self._position_at_open,),) = connection.execute(_LAST_POSITION_SQL).fetchall()
            cleanup.pop_all()
        return connection

    def _migrate_database(self, connection: Cursor) -> None:
        """Close `connection`, and make `_database_file` a database of the current format."""
        from spanwarden.storage import migration

        if self._is_writable:
            connection.close()
            migration.migrate_database(self.data_directory)
            return
        with connection:
            name = self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="spanwarden-"))
            migration.write_migrated_copy(connection, self.journal, Path(name))
        self._database_file = Path(name) / DATABASE_FILENAME


class TableWriter:
    """Inserts rows into one table through Arrow, which is much faster than binding each value."""

    def __init__(self, store: Store, table_name: str) -> None:
        import pyarrow

        # Arrow's default allocator retains freed memory that the rest of the process cannot use.
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())
        self._table_name = table_name
        with store.open_snapshot() as cursor:
            self._schema = cursor.table(table_name).limit(0).to_arrow_table().schema

    def insert_rows(self, cursor: Cursor, rows: Sequence[msgspec.Struct]) -> None:
        """Insert `rows`, whose fields must be the columns of the table, in order."""
        import pyarrow

        if rows:
            columns = list(zip(*map(msgspec.structs.astuple, rows), strict=True))
            table = pyarrow.table(columns, schema=self._schema)
            cursor.from_arrow(table).insert_into(self._table_name)


def copy_tables(cursor: Cursor, table_names: Iterable[str]) -> None:
    """Replace the rows of `table_names` in the attached `target` database with the store's."""
    for name in table_names:
        database_file.copy_table(cursor, name)
