"""Compaction, vacuum, cache trimming and the queries that retention runs."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from spanwarden.storage.data_directory import DATABASE_FILENAME, use_temporary_directory
from spanwarden.storage.database import OutOfMemoryError, Store, copy_tables
from spanwarden.storage.database_file import MEMORY_LIMIT
from spanwarden.storage.trace_chunks import CHUNKED_TABLES

_TRACE_TABLES = ("traces", "trace_chunks")
_MAX_DEAD_ROW_RATIO = 0.1
_VACUUM_TASK_COUNT = 8
_TRIM_TIMEOUT_SECONDS = 0.05
_MEMORY_USAGE_SQL = (
    "SELECT sum(memory_usage_bytes) FILTER (tag = 'BASE_TABLE'), sum(memory_usage_bytes) "
    "FROM duckdb_memory()"
)


@dataclass(frozen=True)
class CacheLimits:
    """The thresholds at which `trim_cache` releases DuckDB's memory."""

    max_cached_bytes: int = 48 * 2**20
    max_rows_before_reopen: int = 200_000


DEFAULT_CACHE_LIMITS = CacheLimits()


class ExpiredTrace(NamedTuple):
    trace_id: str
    entry_numbers: list[int]


def get_dead_row_ratio(store: Store) -> float:
    """Return the fraction of chunked rows and chunks that were deleted but still use space."""
    names = tuple(name for table in CHUNKED_TABLES for name in (table.name, table.chunk_table))
    live_count_sql = " + ".join(f"(SELECT count(*) FROM {name})" for name in names)
    ((total_row_count, live_row_count),) = store.query_rows(
        f"SELECT sum(estimated_size), {live_count_sql} "
        f"FROM duckdb_tables WHERE database_name = 'store' AND table_name IN {names}"
    )
    return float(1 - live_row_count / total_row_count) if total_row_count else 0.0


def estimate_reclaimable_bytes(store: Store) -> int:
    """Return the bytes that `compact_database` would free. DuckDB never shrinks its file."""
    ((free_bytes, used_bytes),) = store.query_rows(
        "SELECT free_blocks * block_size, used_blocks * block_size "
        "FROM pragma_database_size() WHERE database_name = 'store'"
    )
    return int(free_bytes + used_bytes * get_dead_row_ratio(store))


def configure_vacuum(store: Store) -> None:
    """Enable vacuuming at checkpoints if the dead row ratio exceeds 10%, and disable it if not."""
    task_count = _VACUUM_TASK_COUNT if get_dead_row_ratio(store) > _MAX_DEAD_ROW_RATIO else 0
    store.query_rows(f"SET max_vacuum_tasks = {task_count}")


def trim_cache(store: Store, limits: CacheLimits = DEFAULT_CACHE_LIMITS) -> None:
    """Evict cached blocks or reopen the database if it exceeds `limits` and no query is running.

    DuckDB caches blocks up to its memory limit, which is sized for queries. It also retains about
    100 KB for each row group that it has written until the file is closed.
    """
    with store.maintenance_lock:
        ((cached_bytes, _),) = store.query_rows(_MEMORY_USAGE_SQL)
        needs_reopen = store.count_rows_since_open() > limits.max_rows_before_reopen
        if not needs_reopen and cached_bytes <= limits.max_cached_bytes:
            return
        # Both reopening and lowering the memory limit could fail a running query.
        with store.acquire_exclusive_access(_TRIM_TIMEOUT_SECONDS) as is_exclusive:
            if is_exclusive and needs_reopen:
                store.reopen_database()
            elif is_exclusive:
                _evict_blocks(store, limits.max_cached_bytes)


def compact_database(store: Store) -> None:
    """Replace the database file with a copy of its live rows.

    Deleted rows remain readable in the free blocks of the old file. Writers are blocked only while
    the rows that changed during the bulk copy are copied.
    """
    with (
        store.maintenance_lock,
        use_temporary_directory(store.data_directory) as temporary_directory,
        ExitStack() as locks,
    ):
        with store.attach_new_database(temporary_directory):
            ((max_position,),) = store.query_rows("SELECT coalesce(max(position), 0) FROM traces")
            for name in _TRACE_TABLES:
                store.query_rows(
                    f"INSERT INTO target.{name} FROM {name} "
                    f"WHERE position <= {max_position}; COMMIT"
                )
            locks.enter_context(store.write_lock)
            with store.open_snapshot() as cursor:
                for name in _TRACE_TABLES:
                    cursor.execute(
                        f"DELETE FROM target.{name} "
                        "WHERE position NOT IN (SELECT position FROM traces);"
                        f"INSERT INTO target.{name} FROM {name} WHERE position > {max_position}"
                    )
                copy_tables(cursor, set(store.list_tables()).difference(_TRACE_TABLES))
                cursor.commit()
        store.reopen_database(temporary_directory / DATABASE_FILENAME)


def find_expired_traces(
    store: Store, cutoff_time: float, max_position: int, limit: int
) -> list[ExpiredTrace]:
    """Return up to `limit` traces received by `cutoff_time`, in rows up to `max_position`.

    Traces that have an incident or a verdict that is not final never expire.
    """
    rows = store.query_rows(
        "SELECT trace_id, entries FROM traces WHERE received_at <= make_timestamp(?) "
        f"AND len(incident_rules) = 0 AND due IS NULL AND position <= {max_position} LIMIT {limit}",
        int(cutoff_time * 1e6),
    )
    return [ExpiredTrace(*row) for row in rows]


def record_expiry(store: Store, cutoff_time: float) -> None:
    """Record that retention has applied `cutoff_time`, except to the traces that it must keep."""
    with store.open_transaction() as cursor:
        ((expiry_time,),) = cursor.execute(
            "SELECT least(?, epoch(min(received_at)) - 1e-5) FROM traces "
            "WHERE len(incident_rules) = 0",
            [cutoff_time + 1e-5],
        ).fetchall()
        store.state_log.record_deletion(cursor, expiry_time)


def find_earliest_receive_time(store: Store, after_position: int) -> float | None:
    """Return the minimum `received_at` of the rows after `after_position`, in epoch seconds."""
    ((received_at,),) = store.query_rows(
        f"SELECT epoch(min(received_at)) FROM traces WHERE position > {after_position}"
    )
    return None if received_at is None else float(received_at)


def find_traces_in_entry_range(store: Store, first_entry: int, last_entry: int) -> set[bytes]:
    """Return the ids of traces whose journal entries overlap `first_entry` to `last_entry`."""
    rows = store.query_rows(
        "SELECT trace_id FROM traces WHERE entries[1] <= ? AND entries[-1] >= ?",
        last_entry,
        first_entry,
    )
    return {bytes.fromhex(trace_id) for (trace_id,) in rows}


def _evict_blocks(store: Store, max_cached_bytes: int) -> None:
    """Lower the memory limit temporarily, so that at most `max_cached_bytes` stay cached."""
    ((cached_bytes, total_bytes),) = store.query_rows(_MEMORY_USAGE_SQL)
    try:
        with suppress(OutOfMemoryError):
            store.query_rows(
                f"SET memory_limit = '{total_bytes - cached_bytes + max_cached_bytes}B'"
            )
    finally:
        store.query_rows(f"SET memory_limit = '{MEMORY_LIMIT}'")
