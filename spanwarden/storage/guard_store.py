"""The guard's history, in SQLite: a DuckDB commit is too slow to precede every response."""

import functools
import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from spanwarden.rules.expressions.json_values import to_identifier_key
from spanwarden.rules.guard.events import GuardEvent
from spanwarden.storage.data_directory import fsync_directory, get_disk_usage
from spanwarden.traces.denials import get_denial_id, has_denial_result, is_call_to
from spanwarden.traces.model import Step

GUARD_FILENAME = "guard.sqlite3"

_SETUP_SQL = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
-- A digest is a salted hash of a session id or a user id. Times are in nanoseconds.
CREATE TABLE IF NOT EXISTS salt (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS events (
    time INTEGER NOT NULL, session_digest BLOB NOT NULL, user_digest BLOB, data BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_session ON events (session_digest);
CREATE INDEX IF NOT EXISTS events_by_user ON events (user_digest, time) WHERE user_digest NOTNULL;
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
CREATE TABLE IF NOT EXISTS denials (
    id TEXT PRIMARY KEY, time INTEGER NOT NULL, session_digest BLOB NOT NULL, user_digest BLOB,
    incident_trace_id TEXT NOT NULL, call_id TEXT NOT NULL, matched_trace_id TEXT,
    data BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS denials_by_session ON denials (session_digest);
CREATE INDEX IF NOT EXISTS denials_by_call ON denials (call_id);
CREATE INDEX IF NOT EXISTS denials_by_time ON denials (time);
-- The time of the latest deleted event of a session or user.
CREATE TABLE IF NOT EXISTS deletions (digest BLOB PRIMARY KEY, time INTEGER NOT NULL) WITHOUT ROWID;
"""
_ROW_OVERHEAD_BYTES = 128
"""The approximate size of a row's other columns and index entries."""
_SIZE_BATCH_ROWS = 1000
_DELETE_BATCH_BYTES = 2**20
_DELETE_PAUSE_SECONDS = 0.002


class StoredEvent(Struct, omit_defaults=True):
    event: GuardEvent
    masks: list[str] = []
    """The masks that replaced secrets in the arguments or the text."""
    key_id: bytes = b""
    """Identifies the masking key of `masks`."""


class StoredDenial(Struct):
    id: str
    call: StoredEvent
    message: str
    incident_id: str
    incident_trace_id: str
    incident_json: msgspec.Raw

    def matches_call(self, step: Step) -> bool:
        """Return whether `step` is this call, and shows the denial instead of a result."""
        args = self.call.event.args or {}
        return (
            is_call_to(step, self.call.event.tool)
            and all(
                to_identifier_key(value) == to_identifier_key(args[name])
                for name, value in (step.args or {}).items()
                if name in args
            )
            and has_denial_result(step)
        )


_EVENT_DECODER = msgspec.json.Decoder(StoredEvent)
_DENIAL_DECODER = msgspec.json.Decoder(StoredDenial)


class GuardStore:
    """The guard's file in `data_directory`, which the first write creates. Thread-safe.

    Outside `open_transaction`, each write is durable when it returns.
    """

    def __init__(self, data_directory: Path) -> None:
        self._path = data_directory / GUARD_FILENAME
        self._lock = threading.RLock()
        self._has_replaced_events = False
        self._new_salt = os.urandom(32)

    @functools.cached_property
    def _salt(self) -> bytes:
        rows = self._query_rows("SELECT value FROM salt")
        return rows[0][0] if rows else self._new_salt

    @functools.cached_property
    def _connection(self) -> sqlite3.Connection:
        self._path.touch(mode=0o600)
        fsync_directory(self._path.parent)
        connection = sqlite3.connect(self._path, check_same_thread=False, isolation_level=None)
        connection.executescript(_SETUP_SQL)
        connection.execute("INSERT OR IGNORE INTO salt VALUES (0, ?)", [self._new_salt])
        return connection

    def compute_digest(self, scope: str, identifier: str) -> bytes:
        """Return the digest of a session id or user id, which outlives a change of masking key."""
        return hashlib.shake_256(self._salt + repr((scope, identifier)).encode()).digest(12)

    def close(self) -> None:
        with self._lock:
            if connection := self.__dict__.pop("_connection", None):
                connection.close()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Make the writes of the block durable with one fsync, or discard them if it raises."""
        with self._lock, self._connection:
            self._connection.execute("BEGIN")
            yield

    def append_event(
        self, stored: StoredEvent, session_digest: bytes, user_digest: bytes | None
    ) -> None:
        row = stored.event.time, session_digest, user_digest, msgspec.json.encode(stored)
        with self._lock:
            self._connection.execute("INSERT INTO events VALUES (?, ?, ?, ?)", row)

    def update_events(
        self, session_digest: bytes, limit: int, update: Callable[[StoredEvent], StoredEvent | None]
    ) -> None:
        """Replace each of the session's last `limit` events with the result of `update`, if any.

        The old content stays in the write-ahead log until `purge_replaced_events`.
        """
        self._update_rows("events", _EVENT_DECODER, session_digest, limit, update)

    def update_denials(
        self,
        session_digest: bytes,
        limit: int,
        update: Callable[[StoredDenial], StoredDenial | None],
    ) -> None:
        """Like `update_events`, for the session's denials."""
        self._update_rows("denials", _DENIAL_DECODER, session_digest, limit, update)

    def _update_rows[Row](
        self,
        table: str,
        decoder: msgspec.json.Decoder[Row],
        session_digest: bytes,
        limit: int,
        update: Callable[[Row], Row | None],
    ) -> None:
        sql = f"SELECT rowid, data FROM {table} WHERE session_digest = ? ORDER BY 1 DESC LIMIT ?"
        with self._lock:
            for row_id, data in self._query_rows(sql, session_digest, limit):
                if updated := update(decoder.decode(data)):
                    row = msgspec.json.encode(updated), row_id
                    self._connection.execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", row)
                    self._has_replaced_events = True

    def purge_replaced_events(self) -> None:
        with self._lock:
            if self._has_replaced_events:
                self.run_checkpoint()
                self._has_replaced_events = False

    def append_denial(
        self, denial: StoredDenial, session_digest: bytes, user_digest: bytes | None
    ) -> None:
        call = denial.call.event
        row = denial.id, call.time, session_digest, user_digest, denial.incident_trace_id
        with self._lock:
            self._connection.execute(
                "INSERT INTO denials VALUES (?, ?, ?, ?, ?, ?, NULL, ?)",
                (*row, call.call_id, msgspec.json.encode(denial)),
            )

    def read_events(self, scope: str, digest: bytes, min_time: int) -> list[StoredEvent]:
        """Return the events of a session or user from `min_time` on, in the order of writing."""
        column = "session_digest" if scope == "session" else "user_digest"
        sql = f"SELECT data FROM events WHERE {column} = ? AND time >= ? ORDER BY rowid"
        return [_EVENT_DECODER.decode(data) for (data,) in self._query_rows(sql, digest, min_time)]

    def read_denial_masks(self, session_digest: bytes) -> set[str]:
        """Return the masks in the arguments of the session's denied calls."""
        rows = self._query_rows("SELECT data FROM denials WHERE session_digest = ?", session_digest)
        return {mask for (data,) in rows for mask in _DENIAL_DECODER.decode(data).call.masks}

    def read_deletion_time(self, digest: bytes) -> int | None:
        rows = self._query_rows("SELECT time FROM deletions WHERE digest = ?", digest)
        return rows[0][0] if rows else None

    def read_incidents(self, min_time: int) -> list[msgspec.Raw]:
        rows = self._query_rows("SELECT data FROM denials WHERE time >= ?", min_time)
        return [_DENIAL_DECODER.decode(data).incident_json for (data,) in rows]

    def confirm_denial(self, trace_id: str, step: Step) -> str | None:
        """Return the message of the denial of `step`, unless another trace has used that denial."""
        denial_id = get_denial_id(step)
        # The span of a call that a hook denied has no result.
        column = "id" if denial_id else "call_id"
        with self._lock:
            for matched_trace_id, data in self._query_rows(
                f"SELECT matched_trace_id, data FROM denials WHERE {column} = ?1 "
                "AND coalesce(matched_trace_id, ?2) = ?2",
                denial_id or step.call_id,
                trace_id,
            ):
                if (denial := _DENIAL_DECODER.decode(data)).matches_call(step):
                    if matched_trace_id is None:
                        sql = "UPDATE denials SET matched_trace_id = ? WHERE id = ?"
                        self._connection.execute(sql, (trace_id, denial.id))
                    return denial.message
        return None

    def find_matched_trace_id(self, incident_id: str) -> str | None:
        """Return the trace with the span of the denial whose id starts with `incident_id`."""
        sql = "SELECT matched_trace_id FROM denials WHERE id BETWEEN ?1 AND ?1 || 'g'"
        rows = self._query_rows(sql, incident_id)
        return rows[0][0] if rows else None

    def iter_row_sizes(self, after_time: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the time and approximate bytes of each row later than `after_time`, in order."""
        sql = " UNION ALL ".join(
            f"SELECT time, length(data) + {_ROW_OVERHEAD_BYTES} FROM {table} WHERE time > ?1"
            for table in ("events", "denials")
        )
        while rows := self._query_rows(f"{sql} ORDER BY 1 LIMIT {_SIZE_BATCH_ROWS}", after_time):
            yield from rows
            after_time = rows[-1][0]

    def delete_expired_rows(self, cutoff_time: int) -> Iterator[list[str]]:
        """Delete the events and denials before `cutoff_time`, and yield each batch's incident ids.

        Requests are served between the batches.
        """
        batch_bytes = 0
        for row_time, size_bytes in self.iter_row_sizes():
            if row_time >= cutoff_time:
                break
            if batch_bytes >= _DELETE_BATCH_BYTES:
                yield self._delete_rows("time < ?1", "time < ?1", [row_time], dry_run=False)[1]
                time.sleep(_DELETE_PAUSE_SECONDS)  # The lock is not fair.
                batch_bytes = 0
            batch_bytes += size_bytes
        yield self._delete_rows("time < ?1", "time < ?1", [cutoff_time], dry_run=False)[1]

    def get_file_bytes(self) -> int:
        """Return the size of the file and its write-ahead log."""
        return sum(map(get_disk_usage, self._path.parent.glob(f"{GUARD_FILENAME}*")))

    def run_checkpoint(self) -> None:
        """Move the write-ahead log into the file, and truncate the log."""
        self._query_rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def erase_rows(
        self,
        session_digests: Collection[bytes],
        user_digests: Collection[bytes],
        trace_ids: Collection[str],
        user_session_digests: Collection[bytes],
        *,
        dry_run: bool,
    ) -> tuple[int, list[str]]:
        """Delete the rows of sessions, users and traces. Return their count and the incident ids.

        The rows without a user are included if they are in `user_session_digests`, or in a session
        that has a row of one of the users.
        """
        sessions, users = (f"(SELECT unhex(value) FROM json_each(?1, '$[{n}]'))" for n in (0, 1))
        digests = [[each.hex() for each in group] for group in (session_digests, user_digests)]
        user_sessions = " UNION ".join(
            f"SELECT session_digest FROM {table} WHERE user_digest IN {users}"
            for table in ("events", "denials")
        )
        traces = "(SELECT value FROM json_each(?1, '$[2]'))"
        with self._lock:
            selection = msgspec.json.encode([*digests, []]).decode()
            found_digests = [row[0] for row in self._query_rows(user_sessions, selection)]
            digests.append(list(trace_ids))
            digests.append([each.hex() for each in (*found_digests, *user_session_digests)])
            condition = (
                f"session_digest IN {sessions} OR user_digest IN {users} OR user_digest ISNULL "
                "AND session_digest IN (SELECT unhex(value) FROM json_each(?1, '$[3]'))"
            )
            return self._delete_rows(
                condition,
                f"{condition} OR incident_trace_id IN {traces} OR matched_trace_id IN {traces}",
                [msgspec.json.encode(digests).decode()],
                dry_run=dry_run,
            )

    def copy_file(self, output_directory: Path) -> None:
        """Write a consistent copy to `output_directory`, without blocking writes."""
        if self._path.exists():
            with closing(sqlite3.connect(self._path)) as connection:
                connection.execute("VACUUM INTO ?", [str(output_directory / GUARD_FILENAME)])

    def _delete_rows(
        self, event_condition: str, denial_condition: str, parameters: list[Any], *, dry_run: bool
    ) -> tuple[int, list[str]]:
        if not self._path.exists():
            return 0, []
        with self._lock:
            ((count,),) = self._query_rows(
                f"SELECT count(*) FROM events WHERE {event_condition}", *parameters
            )
            rows = self._query_rows(
                f"SELECT data FROM denials WHERE {denial_condition}", *parameters
            )
            if (count or rows) and not dry_run:
                execute = self._connection.execute
                with self.open_transaction():
                    for column in ("session_digest", "user_digest"):
                        execute(
                            f"INSERT INTO deletions SELECT {column}, max(time) FROM events "
                            f"WHERE ({event_condition}) AND {column} NOTNULL GROUP BY 1 "
                            "ON CONFLICT DO UPDATE SET time = max(time, excluded.time)",
                            parameters,
                        )
                    execute(f"DELETE FROM events WHERE {event_condition}", parameters)
                    execute(f"DELETE FROM denials WHERE {denial_condition}", parameters)
                self.run_checkpoint()  # The write-ahead log still holds the old pages.
        return count + len(rows), [_DENIAL_DECODER.decode(data).incident_id for (data,) in rows]

    def _query_rows(self, sql: str, *parameters: Any) -> list[Any]:
        with self._lock:
            is_created = "_connection" in self.__dict__ or self._path.exists()
            return self._connection.execute(sql, parameters).fetchall() if is_created else []
