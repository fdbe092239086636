"""Masks the stored copies of a secret that another request has identified.

Intake masks what one request and the cache of its traces reveal. This task follows the committed
rows, and rewrites the journal entries and the rows that still hold a copy. Its progress is stored.
"""

import asyncio
import logging
import math
import shutil
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from spanwarden.collector.ingestion import SegmentControl
from spanwarden.collector.pipeline.control import PipelineControl
from spanwarden.collector.remasking_plan import plan_search
from spanwarden.errors import InputError
from spanwarden.redaction.stored_copies import SearchTarget, mask_request_copies
from spanwarden.storage import remasking
from spanwarden.storage.data_directory import DATABASE_FILENAME
from spanwarden.storage.database import DatabaseError, Store
from spanwarden.storage.journal import RESERVED_DISK_BYTES, JournalCorruptionError, JournalEntry
from spanwarden.storage.maintenance import compact_database
from spanwarden.traces.model import Trajectory

_POLL_SECONDS = 2
_RETRY_SECONDS = 30
_FULL_DISK_RETRY_SECONDS = 600
_BATCH_ROWS = 5000
_MAX_UNSAVED_ROWS = 100_000
# These bound the share of the time that searching and compaction take.
_SEARCH_IDLE_RATIO, _COMPACTION_IDLE_RATIO = 4, 100
# Each rewrite closes the active segment, so a token bucket limits the number of small segments.
_REWRITE_INTERVAL_SECONDS, _REWRITE_BURST = 60, 30
# A row does not list the entries with only non-GenAI log records, so nearby ones are searched.
_LOG_ENTRY_DISTANCE = 16
_STOP_TIMEOUT_SECONDS = 5
_MAX_COMPACTED_BYTES_AT_STOP = 256 * 2**20

type _Targets = Mapping[bytes, SearchTarget]

log = logging.getLogger(__name__)


class RemaskingTask:
    """Masks the copies in `store` with the masker's `key`. It is thread-safe."""

    def __init__(
        self, store: Store, pipeline: PipelineControl, segments: SegmentControl, key: bytes
    ) -> None:
        self._store = store
        self._pipeline = pipeline
        self._segments = segments
        self._key = key
        self._lock = threading.Lock()
        """Acquire it before `store.maintenance_lock`."""
        state = remasking.read_remasking_state(store)
        self._position = self._saved_position = state.position
        self._stale_trace_ids: Collection[str] = state.stale_trace_ids
        self._needs_compaction = state.needs_compaction
        self._next_rewrite_time = self._next_compaction_time = -math.inf

    async def run_remasking_loop(self) -> None:
        """Mask the copies in new rows, and compact the database, until the task is canceled."""
        delay_seconds: float = _POLL_SECONDS
        while True:
            await asyncio.sleep(max(delay_seconds, self._next_rewrite_time - time.monotonic()))
            try:
                started_at = time.monotonic()
                is_complete = await asyncio.to_thread(self.mask_copies, started_at + _POLL_SECONDS)
                busy_seconds = min(time.monotonic() - started_at, 2 * _POLL_SECONDS)
                delay_seconds = max(_SEARCH_IDLE_RATIO * busy_seconds, is_complete * _POLL_SECONDS)
                if self._needs_compaction and time.monotonic() >= self._next_compaction_time:
                    await asyncio.to_thread(self._compact_database)
            except Exception:
                log.exception("cannot mask stored secrets; retrying in %d s", _RETRY_SECONDS)
                delay_seconds = _RETRY_SECONDS

    def mask_copies(self, deadline: float = math.inf) -> bool:
        """Mask the copies that the committed rows reveal. Return false if `deadline` ended it.

        `deadline` is a `time.monotonic` value.
        """
        with self._lock:
            self._reload_stale_traces({})
            stop_position = remasking.read_last_position(self._store) + 1
            for start in range(self._position + 1, stop_position, _BATCH_ROWS):
                if time.monotonic() > deadline:
                    return False
                self._process_rows(range(start, min(start + _BATCH_ROWS, stop_position)))
        return True

    def finish_pending_work(self) -> None:
        """Do the work that fits in a shutdown. The next start continues with the rest."""
        try:
            self._pipeline.flush()
            self.mask_copies(time.monotonic() + _STOP_TIMEOUT_SECONDS)
            with self._store.maintenance_lock:
                if self._needs_compaction and self._get_file_bytes() < _MAX_COMPACTED_BYTES_AT_STOP:
                    self._compact_database()
        except (DatabaseError, InputError, OSError) as error:
            log.warning("stored secrets are searched for at the next start: %s", error)

    def _process_rows(self, positions: range) -> None:
        plan = plan_search(self._store, positions)
        targets = {
            trace_id: self._store.masker.build_search_target(
                {record.mask for record in records},
                {bytes.fromhex(record.trace_id) for record in records},
            )
            for trace_id, records in plan.records_by_trace.items()
        }
        if changed_ids_by_entry := dict(self._find_copies(plan.entry_numbers, targets)):
            self._rewrite_traces(targets, changed_ids_by_entry)
        if plan.new_records or positions[-1] - self._saved_position >= _MAX_UNSAVED_ROWS:
            remasking.save_progress(self._store, positions[-1], plan.new_records)
            self._saved_position = positions[-1]
        self._position = positions[-1]

    def _find_copies(
        self, entry_numbers: set[int], targets: _Targets
    ) -> Iterator[tuple[int, set[bytes]]]:
        """Yield the number of each entry that has an unmasked copy, and the traces concerned."""
        if not entry_numbers:
            return
        journal, offsets = self._store.journal, range(-_LOG_ENTRY_DISTANCE, _LOG_ENTRY_DISTANCE + 1)
        nearby_numbers = {number + offset for number in entry_numbers for offset in offsets}
        log_numbers = {
            entry.number
            for segment in journal.find_segments(nearby_numbers)
            for entry, _ in journal.list_entry_sizes(segment)
            if entry.signal == "logs" and entry.number in nearby_numbers
        }
        for number in sorted(entry_numbers | log_numbers):
            with suppress(JournalCorruptionError, FileNotFoundError):  # It is damaged or deleted.
                ((entry, payload),) = journal.read_entries([number])
                masked = mask_request_copies(self._key, entry.signal, payload, targets)
                if masked.changed_trace_ids:
                    yield number, masked.changed_trace_ids

    def _rewrite_traces(
        self, targets: _Targets, changed_ids_by_entry: dict[int, set[bytes]]
    ) -> None:
        """Rewrite the entries of `changed_ids_by_entry`, and then the rows of its traces."""
        store = self._store

        def mask_entry(entry: JournalEntry, payload: bytes) -> bytes:
            if entry.number not in changed_ids_by_entry:
                return payload
            return mask_request_copies(self._key, entry.signal, payload, targets).payload

        def mask_message(trace_id: str, message: str) -> str:
            return store.masker.mask_stored_copies(message, targets[bytes.fromhex(trace_id)])

        trace_ids = {each.hex() for ids in changed_ids_by_entry.values() for each in ids}
        earliest_time = time.monotonic() - _REWRITE_BURST * _REWRITE_INTERVAL_SECONDS
        self._next_rewrite_time = min(
            max(self._next_rewrite_time, earliest_time) + _REWRITE_INTERVAL_SECONDS,
            time.monotonic() + _REWRITE_INTERVAL_SECONDS,
        )
        with store.maintenance_lock:
            # After a crash below, the journal may no longer show that these rows are stale.
            remasking.mark_traces_stale(store, trace_ids, mask_message)
            self._stale_trace_ids, self._needs_compaction = trace_ids, True
            segments = store.journal.find_segments(changed_ids_by_entry)
            if self._segments.filter_closed_segments(segments) != segments:
                self._segments.close_segment()
            self._pipeline.flush()
            for segment in segments:
                store.journal.rewrite_segment(segment, mask_entry)
            self._reload_stale_traces(targets)

    def _reload_stale_traces(self, targets: _Targets) -> None:
        def mask_message(trace: Trajectory, message: str) -> str:
            target = targets.get(bytes.fromhex(trace.trace_id), SearchTarget(trace.masks or ()))
            return self._store.masker.mask_stored_copies(message, target)

        if trace_ids := self._stale_trace_ids:
            self._pipeline.call_after_flush(
                lambda driver: driver.reload_traces(trace_ids, mask_message)
            )
            remasking.clear_stale_traces(self._store)
            self._stale_trace_ids = ()

    def _compact_database(self) -> None:
        """Remove the replaced rows, which stay readable in the free blocks of the file."""
        with self._store.maintenance_lock:
            if self._stale_trace_ids:
                return
            disk = shutil.disk_usage(self._store.data_directory)
            if disk.free < self._get_file_bytes() + min(RESERVED_DISK_BYTES, disk.total // 10):
                log.warning("masked secrets stay in free blocks: no space to copy the database")
                self._next_compaction_time = time.monotonic() + _FULL_DISK_RETRY_SECONDS
                return
            started_at = time.monotonic()
            try:
                compact_database(self._store)
            finally:
                now = time.monotonic()
                self._next_compaction_time = now + _COMPACTION_IDLE_RATIO * (now - started_at)
            remasking.record_compaction(self._store)
            self._needs_compaction = False

    def _get_file_bytes(self) -> int:
        return (self._store.data_directory / DATABASE_FILENAME).stat().st_size
