"""Deletion of the oldest traces, by time since arrival and by store size."""

import asyncio
import heapq
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from spanwarden.collector.ingestion import SegmentControl
from spanwarden.collector.pipeline.control import PipelineControl
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.storage import maintenance
from spanwarden.storage.data_directory import DATABASE_FILENAME, get_disk_usage
from spanwarden.storage.database import Store
from spanwarden.storage.maintenance import DEFAULT_CACHE_LIMITS, CacheLimits, ExpiredTrace
from spanwarden.storage.trace_repository import read_checkpoint
from spanwarden.traces.otlp.protobuf import select_traces

if TYPE_CHECKING:
    from spanwarden.settings import RetentionSettings

_MAX_INTERVAL_SECONDS = 10
_MAX_ACTIVE_SEGMENT_SECONDS = 3600
# Freeing this fraction of the size limit in addition avoids rewriting a segment on every pass.
_HEADROOM_RATIO = 0.05
# The database is compacted only if that frees more than this fraction of the size limit.
_MIN_RECLAIMABLE_RATIO = 0.1
_DELETE_BATCH_SIZE = 20_000
_MAX_POSITION = 2**62

log = logging.getLogger(__name__)


class RetentionTask:
    """Enforces `settings` on `store`, and trims the database cache to `cache_limits`.

    It never deletes a row after `get_archived_position()`, or a trace received in the last
    `get_lookback_seconds()`.
    """

    def __init__(
        self,
        store: Store,
        pipeline: PipelineControl,
        segments: SegmentControl,
        settings: RetentionSettings,
        get_lookback_seconds: Callable[[], float],
        get_archived_position: Callable[[], int] | None = None,
        cache_limits: CacheLimits = DEFAULT_CACHE_LIMITS,
        delete_guard_history: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._delete_guard_history = delete_guard_history
        self._store = store
        self._journal = store.journal
        self._pipeline = pipeline
        self._segments = segments
        self._settings = settings
        self._get_lookback_seconds = get_lookback_seconds
        self._get_archived_position = get_archived_position or (lambda: _MAX_POSITION)
        self._cache_limits = cache_limits
        self._last_size_cutoff = 0.0
        self._compacted_segments: set[Path] = set()
        """The segments that contain no deleted trace."""

    async def run_retention_loop(self, record_success: Callable[[bool], None]) -> None:
        """Call `enforce_limits` periodically, and pass each outcome to `record_success`."""
        record_success(True)
        interval = min(_MAX_INTERVAL_SECONDS, (self._settings.age or _MAX_INTERVAL_SECONDS) / 2)
        while True:
            await asyncio.sleep(interval)
            try:
                await asyncio.to_thread(self.enforce_limits)
            except Exception:
                log.exception("retention failed; retrying in %g s", interval)
                record_success(False)
            else:
                record_success(True)

    def enforce_limits(self) -> None:
        """Delete the expired traces, and reclaim their disk space and cached memory."""
        with self._store.maintenance_lock:
            size_cutoff = self._compute_size_cutoff()
            cutoff_time = max(self._compute_age_cutoff(), size_cutoff)
            deleted_count = 0
            if cutoff_time:
                self._delete_guard_history(cutoff_time)
                while self._find_expired_traces(cutoff_time, 1):
                    deleted_count += self._pipeline.call_after_flush(
                        lambda driver: self._delete_expired_traces(driver, cutoff_time)
                    )
                if deleted_count:
                    maintenance.record_expiry(self._store, cutoff_time)
                self._compact_segments(cutoff_time, include_partial=size_cutoff > 0)
            maintenance.trim_cache(self._store, self._cache_limits)
            maintenance.configure_vacuum(self._store)
            if deleted_count:
                log.info("retention deleted %d traces", deleted_count)
            max_bytes = self._settings.size
            if (
                max_bytes
                and self._get_store_bytes() > max_bytes
                and self._get_reclaimable_bytes(max_bytes)
            ):
                maintenance.compact_database(self._store)

    def _get_lookback_start_time(self) -> float:
        """Return the time after which no trace may be deleted.

        Deleting the start of a running trace or an earlier turn would open a false incident.
        """
        return time.time() - self._get_lookback_seconds()

    def _get_store_bytes(self) -> int:
        """Return the size of the database, the journal and the guard's history.

        The temporary directory is excluded, because a backup in progress would double the size.
        """
        database_files = self._store.data_directory.glob(f"{DATABASE_FILENAME}*")
        paths = [*database_files, self._journal.directory]
        return sum(map(get_disk_usage, paths)) + self._store.guard.get_file_bytes()

    def _get_reclaimable_bytes(self, max_bytes: int) -> int:
        """Return the bytes that compaction would free, or 0 if negligible next to `max_bytes`."""
        reclaimable_bytes = maintenance.estimate_reclaimable_bytes(self._store)
        return reclaimable_bytes if reclaimable_bytes > max_bytes * _MIN_RECLAIMABLE_RATIO else 0

    def _compute_age_cutoff(self) -> float:
        """Return the receive time up to which traces exceed the age limit, or 0 with no limit."""
        if self._settings.age is None:
            return 0.0
        # With little traffic, the active segment would stay open and uncompacted for days.
        max_segment_age = min(self._settings.age, _MAX_ACTIVE_SEGMENT_SECONDS)
        for segment in self._journal.list_segments()[-1:]:
            for first_entry, _ in self._journal.list_entry_sizes(segment)[:1]:
                if first_entry.received_at < time.time() - max_segment_age:
                    self._segments.close_segment()
        return min(time.time() - self._settings.age, self._get_lookback_start_time())

    def _compute_size_cutoff(self) -> float:
        """Return the receive time up to which deletion meets the size limit, or 0 if it is met."""
        max_bytes = self._settings.size
        if max_bytes is None or self._get_store_bytes() <= max_bytes:
            return 0.0
        self._store.run_checkpoint()
        self._store.guard.run_checkpoint()
        excess_bytes = self._get_store_bytes() - max_bytes - self._get_reclaimable_bytes(max_bytes)
        if excess_bytes <= 0:
            return 0.0
        self._segments.close_segment()
        excess_bytes += int(max_bytes * _HEADROOM_RATIO)
        unarchived_time = maintenance.find_earliest_receive_time(
            self._store, self._get_archived_position()
        )
        # The cutoff must not pass a protected entry, or its bytes would be counted as freed.
        protected_time = min(unarchived_time or math.inf, self._get_lookback_start_time())
        guard_rows = self._store.guard.iter_row_sizes(int(self._last_size_cutoff * 1e9))
        guard_sizes = ((time_ns / 1e9, size_bytes) for time_ns, size_bytes in guard_rows)
        for received_at, size_bytes in heapq.merge(self._iter_entry_sizes(), guard_sizes):
            if excess_bytes <= 0 or received_at >= protected_time:
                break
            if received_at > self._last_size_cutoff:
                self._last_size_cutoff = received_at
                excess_bytes -= size_bytes
        return self._last_size_cutoff

    def _iter_entry_sizes(self) -> Iterator[tuple[float, int]]:
        """Yield each entry's receive time, and its bytes with its share of the database."""
        database_bytes = (self._store.data_directory / DATABASE_FILENAME).stat().st_size
        size_multiplier = 1 + database_bytes / max(get_disk_usage(self._journal.directory), 1)
        for segment in self._journal.list_segments():
            for entry, entry_bytes in self._journal.list_entry_sizes(segment):
                yield entry.received_at, int(entry_bytes * size_multiplier)

    def _find_expired_traces(self, cutoff_time: float, limit: int) -> list[ExpiredTrace]:
        return maintenance.find_expired_traces(
            self._store, cutoff_time, self._get_archived_position(), limit
        )

    def _delete_expired_traces(self, driver: PipelineDriver, cutoff_time: float) -> int:
        """Delete one batch of the traces received by `cutoff_time`, and return their count."""
        traces = self._find_expired_traces(cutoff_time, _DELETE_BATCH_SIZE)
        driver.delete_traces([trace.trace_id for trace in traces])
        entry_numbers = {number for trace in traces for number in trace.entry_numbers}
        self._compacted_segments.difference_update(self._journal.find_segments(entry_numbers))
        return len(traces)

    def _compact_segments(self, cutoff_time: float, *, include_partial: bool) -> None:
        """Remove the spans of deleted traces from the segments received by `cutoff_time`.

        With `include_partial`, a segment that also has newer entries is rewritten too.
        """
        replay_from = read_checkpoint(self._store).replay_from
        closed_segments = self._segments.filter_closed_segments(self._journal.list_segments())
        self._compacted_segments.intersection_update(closed_segments)
        for segment in closed_segments:
            if segment in self._compacted_segments:
                continue
            entries = [entry for entry, _ in self._journal.list_entry_sizes(segment)]
            expired_flags = [entry.received_at <= cutoff_time for entry in entries]
            if not (all(expired_flags) or (include_partial and any(expired_flags))):
                break
            if entries and entries[-1].number < replay_from:
                self._compact_segment(segment, entries[0].number, entries[-1].number)
                self._compacted_segments.add(segment)

    def _compact_segment(self, segment: Path, first_entry: int, last_entry: int) -> None:
        stored_ids = maintenance.find_traces_in_entry_range(self._store, first_entry, last_entry)
        if not stored_ids:
            segment.unlink()
            return
        self._journal.rewrite_segment(
            segment,
            lambda entry, payload: select_traces(entry.signal, payload, stored_ids.__contains__),
        )
