"""The write path of a request: masking, backpressure and group commit to the journal."""

import asyncio
import itertools
import logging
import threading
import time
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Protocol

from spanwarden.collector.backlog import Backlog, JournaledBatch
from spanwarden.collector.clock import SettleClock
from spanwarden.collector.metrics.instruments import CollectorMetrics
from spanwarden.collector.receivers.errors import (
    RETRY_SECONDS,
    RejectionError,
    RejectionReason,
    create_overloaded_error,
    create_too_large_error,
)
from spanwarden.collector.rejected_events import RejectedEventCounter
from spanwarden.redaction.masker import Masker
from spanwarden.storage.journal import JournalEntry, JournalWriter
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.otlp.protobuf import DecodedBatch, RequestSummary, Signal
from spanwarden.traces.uncorrelated_events import summarize_batch

# Exporters time out after five seconds or more.
_CAPACITY_TIMEOUT_SECONDS = 2.0
_CAPACITY_POLL_SECONDS = 0.02
# Longer than any delay of the event loop between two polls, so that the pause is continuous.
_CAPACITY_PAUSE_SECONDS = 0.5
# Larger requests are masked on a thread, so that they do not block the event loop.
_MAX_INLINE_BYTES = 4 * 2**20
_MERGED_ENTRY_BYTES = 2**18
# An fsync costs more than a small request, so this delay lets more concurrent requests share one.
_LINGER_SECONDS = 0.01
# The settle clock pauses when a journal write takes longer than this.
_SLOW_WRITE_SECONDS = 0.25
# The time after a retryable rejection during which its spans are assumed to be in transit.
_RETRY_WINDOW_SECONDS = 2 * RETRY_SECONDS

log = logging.getLogger(__name__)


class RejectionCause(NamedTuple):
    reason: RejectionReason
    message: str


class SegmentControl(Protocol):
    """Access to the journal's active segment, for the tasks that rewrite closed segments."""

    def close_segment(self) -> None:
        """Close the active segment, so that every acknowledged entry is in a closed segment."""

    def filter_closed_segments(self, segments: list[Path]) -> list[Path]:
        """Return `segments` without the one that is being written."""


class _MaskedRequest(NamedTuple):
    payload: bytes
    decoded: DecodedBatch
    """The pipeline reads this, so that validating `payload` is its only parse."""
    summary: RequestSummary


@dataclass(slots=True)
class _PendingRequest:
    signal: Signal
    payload: bytes
    decoded: DecodedBatch
    summary: RequestSummary
    imported: bool
    ruleset_version: str
    arrival_time: float
    write_future: asyncio.Future[None]


class Ingestion:
    """Writes requests to the journal and appends them to `backlog`. Implements `SegmentControl`.

    All coroutines must run on one event loop. A request waits up to `capacity_timeout` seconds
    while the backlog is full.
    """

    def __init__(
        self,
        writer: JournalWriter,
        backlog: Backlog,
        clock: SettleClock,
        masker: Masker,
        metrics: CollectorMetrics,
        capacity_timeout: float = _CAPACITY_TIMEOUT_SECONDS,
    ) -> None:
        self.backlog = backlog
        self.ruleset_version = ""
        self.rejection_cause: RejectionCause | None = None
        """While this is set, every request is rejected with it."""
        self.rejected_events = RejectedEventCounter(masker.mask_text)
        self._writer = writer
        self._writer_lock = threading.Lock()
        self._clock = clock
        self._masker = masker
        self._metrics = metrics
        self._capacity_timeout = capacity_timeout
        self._waiting_bytes = 0
        self._is_journal_failing = False
        self._pending_requests: list[_PendingRequest] = []
        self._flush_task: asyncio.Task[None] | None = None

    @property
    def next_entry_number(self) -> int:
        return self._writer.next_entry_number

    async def accept_request(
        self, signal: Signal, payload: bytes, ruleset_version: str | None = None
    ) -> RequestSummary:
        """Mask `payload`, and return after it is on disk or raise `RejectionError`.

        With a `ruleset_version`, the request is an import that is evaluated under those rules.
        """
        if len(payload) > otlp.MAX_REQUEST_BYTES:
            raise create_too_large_error()
        if self.backlog.is_full:
            await self._wait_for_capacity(len(payload))
        if len(payload) <= _MAX_INLINE_BYTES:
            request = self._mask_request(signal, payload)
        else:
            request = await asyncio.to_thread(self._mask_request, signal, payload)
        summary = request.summary
        if summary.accepted_count:
            try:
                await self._enqueue_request(request, ruleset_version)
            except RejectionError as error:
                span_count = summary.accepted_count if signal == "traces" else 0
                raise RejectionError(error.reason, str(error), span_count) from None
        if summary.rejected_count:
            self._metrics.spans_rejected.labels("invalid_id").inc(summary.rejected_count)
            self.rejected_events.record_events(summary.rejected_events)
        return summary

    def record_rejection(self, rejection: RejectionError) -> None:
        """Count `rejection`, and hold back the settle clock until its retry is due.

        A rejection that any client can provoke, such as a stalled upload, does not affect it.
        """
        self._metrics.record_rejection(rejection)
        if rejection.reason is RejectionReason.OVERLOADED:
            self._clock.record_overload(_RETRY_WINDOW_SECONDS)
        elif rejection.reason in (RejectionReason.STORAGE, RejectionReason.STOPPING):
            self._clock.pause_for(_RETRY_WINDOW_SECONDS)

    async def drain_requests(self) -> None:
        """Reject new requests, and wait until the pending ones are written."""
        self.rejection_cause = RejectionCause(RejectionReason.STOPPING, "the daemon is stopping")
        if self._flush_task is not None:
            await self._flush_task

    def close_segment(self) -> None:
        with self._writer_lock:
            self._writer.close()

    def filter_closed_segments(self, segments: list[Path]) -> list[Path]:
        with self._writer_lock:
            return [segment for segment in segments if segment != self._writer.active_segment]

    def _mask_request(self, signal: Signal, payload: bytes) -> _MaskedRequest:
        decoded = otlp.decode_request(signal, payload)
        summary = summarize_batch(decoded)
        masked_payload = self._masker.mask_request(signal, payload, summary.trace_ids)
        if masked_payload is not payload:
            decoded = otlp.decode_request(signal, masked_payload)
        return _MaskedRequest(masked_payload, decoded, summary)

    async def _wait_for_capacity(self, payload_bytes: int) -> None:
        """Wait for backlog capacity until the timeout, unless too many bytes are waiting."""
        if self._waiting_bytes > otlp.MAX_REQUEST_BYTES:
            return
        deadline = time.monotonic() + self._capacity_timeout
        self._waiting_bytes += payload_bytes
        try:
            while self.backlog.is_full and time.monotonic() < deadline:
                self._clock.record_overload(_CAPACITY_PAUSE_SECONDS)
                await asyncio.sleep(_CAPACITY_POLL_SECONDS)
        finally:
            self._waiting_bytes -= payload_bytes

    def _enqueue_request(
        self, masked: _MaskedRequest, ruleset_version: str | None
    ) -> asyncio.Future[None]:
        """Queue `masked` for the next journal write, and return the future of that write."""
        if self.rejection_cause is not None:
            raise RejectionError(*self.rejection_cause)
        if self.backlog.is_full:
            raise create_overloaded_error()
        request = _PendingRequest(
            masked.decoded.signal,
            *masked,
            imported=ruleset_version is not None,
            ruleset_version=ruleset_version or self.ruleset_version,
            arrival_time=self.backlog.reserve_capacity(len(masked.payload)),
            write_future=asyncio.get_running_loop().create_future(),
        )
        self._pending_requests.append(request)
        if self._flush_task is None:
            self._flush_task = asyncio.create_task(self._flush_requests())
        return request.write_future

    async def _flush_requests(self) -> None:
        """Write all pending requests. Those that arrive during one fsync share the next."""
        while requests := self._pending_requests:
            self._pending_requests, rejection = [], None
            try:
                await asyncio.to_thread(self._write_requests, requests)
            except Exception as error:  # noqa: BLE001 - no request is acknowledged after any error
                if not self._is_journal_failing:
                    log.error("rejecting spans, because the journal cannot be written: %s", error)
                rejection = RejectionError(
                    RejectionReason.STORAGE, "the daemon cannot write to its disk"
                )
                self.backlog.cancel_reservations(len(requests))
            if self._is_journal_failing and rejection is None:
                log.info("accepting spans again: the journal is writable")
            self._is_journal_failing = rejection is not None
            for request in requests:
                if request.write_future.cancelled():
                    continue
                if rejection is None:
                    request.write_future.set_result(None)
                else:
                    request.write_future.set_exception(rejection)
            total_bytes = sum(len(request.payload) for request in requests)
            if len(requests) > 1 and total_bytes < _MERGED_ENTRY_BYTES:
                await asyncio.sleep(_LINGER_SECONDS)
        self._flush_task = None

    def _write_requests(self, requests: list[_PendingRequest]) -> None:
        with self._clock.pause_clock(delay_seconds=_SLOW_WRITE_SECONDS), self._writer_lock:
            batches, entries = [], []
            for number, group in enumerate(_group_requests(requests), self.next_entry_number):
                batches.append(batch := _merge_requests(group, number))
                # Concatenated protobuf messages form one valid message.
                entries.append((batch.entry, b"".join([request.payload for request in group])))
            self._writer.append_entries(entries)
        self._metrics.spans_accepted.inc(
            sum(batch.entry.record_count for batch in batches if batch.entry.signal == "traces")
        )
        self.backlog.append_batches(batches)


def _group_requests(requests: list[_PendingRequest]) -> list[list[_PendingRequest]]:
    """Group consecutive `requests` that can share an entry; small ones compress better together."""
    groups: list[list[_PendingRequest]] = []
    get_entry_key = attrgetter("signal", "imported", "ruleset_version")
    for _, compatible_requests in itertools.groupby(requests, get_entry_key):
        group_bytes = _MERGED_ENTRY_BYTES
        for request in compatible_requests:
            if group_bytes >= _MERGED_ENTRY_BYTES:
                groups.append([])
                group_bytes = 0
            groups[-1].append(request)
            group_bytes += len(request.payload)
    return groups


def _merge_requests(requests: list[_PendingRequest], entry_number: int) -> JournaledBatch:
    last_request, summaries = requests[-1], [request.summary for request in requests]
    entry = JournalEntry(
        number=entry_number,
        signal=last_request.signal,
        imported=last_request.imported,
        record_count=sum(summary.accepted_count for summary in summaries),
        arrival_time=last_request.arrival_time,
        received_at=time.time(),
        ruleset_version=last_request.ruleset_version,
    )
    return JournaledBatch(
        entry,
        [request.decoded for request in requests],
        {trace_id: None for summary in summaries for trace_id in summary.trace_ids},
        sum(len(request.payload) for request in requests),
    )
