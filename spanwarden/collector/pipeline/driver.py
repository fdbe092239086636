"""Connects the trace processor to the store and the metrics, and decides when to commit."""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from spanwarden.collector.backlog import JournaledBatch
from spanwarden.collector.metrics.instruments import CollectorMetrics
from spanwarden.collector.pipeline.decided_results import MessageMasker
from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.processor import TraceProcessor
from spanwarden.collector.pipeline.scheduler import SettlePolicy
from spanwarden.storage.database import Store
from spanwarden.storage.trace_chunks import split_by_size
from spanwarden.storage.trace_repository import DatabaseTraceRepository

if TYPE_CHECKING:
    from spanwarden.traces.dialects.mapping_settings import SpanMapping

_URGENT_COMMIT_INTERVAL_SECONDS = 0.05
# A commit costs as much CPU as 300 spans, so the interval grows with the ingestion rate.
_COMMIT_INTERVAL_SECONDS_PER_RECORD = 0.0005


class PipelineDriver:
    """Writes the batches of a `TraceProcessor` to `store`. Discard it after any exception.

    Only `wait_for_incident_commit` may be called from another thread.
    """

    def __init__(
        self,
        store: Store,
        metrics: CollectorMetrics,
        policy: SettlePolicy,
        mapping: SpanMapping | None,
        limits: PipelineLimits,
    ) -> None:
        self._repository = DatabaseTraceRepository(store)
        self.processor = TraceProcessor(self._repository, policy, mapping, limits)
        self._store = store
        self._metrics = metrics
        self._limits = limits
        self._commit_completed = threading.Condition()
        self._last_commit_time = self._last_scrape_time = -math.inf
        self._committed_clock_time = 0.0

    def ingest_batches(self, batches: Sequence[JournaledBatch]) -> None:
        """Add `batches` to the processor, with a commit for each group of traces that they reload.

        The commits let the cache evict, so memory does not grow with the size of those traces.
        """
        ingested_ids: set[bytes] = set()
        for trace_ids in map(set, self.processor.split_stored_traces(batches)[:-1]):
            self.processor.add_spans(batches, trace_ids.__contains__)
            self.commit_traces(batches[0].entry.arrival_time)
            ingested_ids |= trace_ids
        self.processor.ingest_batches(batches, ingested_ids)

    def commit_traces(
        self, now: float, *, flush_all: bool = False, allows_suspension: bool = False
    ) -> None:
        """Write the changes that `TraceProcessor.prepare_commit` returns, and update metrics."""
        while True:
            batch = self.processor.prepare_commit(
                now, flush_all=flush_all, allows_suspension=allows_suspension
            )
            if batch.checkpoint is not None:
                for incident in (*batch.incident_changes.opened, *batch.incident_changes.updated):
                    # A stored trace can hold a copy of a secret that another request identified.
                    incident.message = self._store.masker.mask_secret_copies(
                        incident.message, bytes.fromhex(incident.trace_id)
                    )
                self._repository.write_traces(
                    batch.rows, batch.replaced_positions, batch.incident_changes, batch.checkpoint
                )
            self._metrics.apply_deltas(batch.metric_deltas)
            if not batch.is_partial:
                break
        self.processor.complete_commit(now)
        self._committed_clock_time = now
        with self._commit_completed:
            self._last_commit_time = time.monotonic()
            self._commit_completed.notify_all()

    def commit_if_due(self, now: float) -> None:
        """Call `commit_traces` if the commit interval has elapsed."""
        if time.monotonic() - self._last_commit_time >= self._get_commit_interval():
            self.commit_traces(now)

    def delete_traces(self, trace_ids: Collection[str]) -> None:
        """Delete `trace_ids` from the database and from memory. Flush all changes first."""
        self._repository.delete_traces(trace_ids, self._committed_clock_time)
        self.processor.discard_traces(trace_ids)

    def reload_traces(self, trace_ids: Collection[str], mask_message: MessageMasker) -> None:
        """Rebuild the rows of `trace_ids` from their rewritten journal entries. Flush first.

        Every decided verdict is kept, and its message passed through `mask_message`.
        """
        sizes = self._repository.read_content_sizes(map(bytes.fromhex, trace_ids))
        now = self._committed_clock_time
        with self.processor.preserve_decided_results(mask_message):
            for group in split_by_size(sizes, lambda item: item[1], self._limits.max_commit_bytes):
                self.processor.reload_traces([trace_id for trace_id, _ in group], now)
                self.commit_traces(now, flush_all=True)

    def wait_for_incident_commit(self, wake_worker: Callable[[], None]) -> None:
        """If incidents are uncommitted, call `wake_worker` and wait for an expedited commit."""
        with self._commit_completed:
            self._last_scrape_time = time.monotonic()
            if self.processor.has_incident_changes:
                wake_worker()
                self._commit_completed.wait(self._limits.scrape_timeout_seconds)

    def _get_commit_interval(self) -> float:
        processor, limits = self.processor, self._limits
        is_scrape_waiting = self._last_scrape_time > self._last_commit_time
        if processor.is_over_limit or (is_scrape_waiting and processor.has_incident_changes):
            return _URGENT_COMMIT_INTERVAL_SECONDS
        interval = processor.uncommitted_record_count * _COMMIT_INTERVAL_SECONDS_PER_RECORD
        return min(
            max(interval, limits.min_commit_interval_seconds), limits.max_commit_interval_seconds
        )
