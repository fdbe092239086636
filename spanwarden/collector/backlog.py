"""The bounded queue of journaled batches between ingestion and the pipeline."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Self

from spanwarden.collector.clock import SettleClock
from spanwarden.storage.journal import JournalEntry
from spanwarden.traces.otlp.protobuf import DecodedBatch, decode_request

_MAX_BACKLOG_BYTES = 8 * 2**20
_REQUEST_OVERHEAD_BYTES = 4096


class JournaledBatch(NamedTuple):
    """A journal entry, with the requests that were merged into it."""

    entry: JournalEntry
    requests: list[DecodedBatch]
    trace_ids: dict[bytes, None]
    payload_bytes: int

    @classmethod
    def from_payload(cls, entry: JournalEntry, payload: bytes) -> Self:
        request = decode_request(entry.signal, payload)
        return cls(entry, [request], request.to_summary().trace_ids, len(payload))


class _Reservation(NamedTuple):
    arrival_time: float
    size_bytes: int


class Backlog:
    """A thread-safe FIFO queue that is full at `max_bytes`.

    A request counts towards the limit from `reserve_capacity`, before its journal write, until
    `release_batches`.
    """

    def __init__(self, clock: SettleClock, max_bytes: int = _MAX_BACKLOG_BYTES) -> None:
        self.size_bytes = 0
        self.record_count = 0
        self._max_bytes = max_bytes
        self._clock = clock
        self._reservations: deque[_Reservation] = deque()
        self._batches: deque[JournaledBatch] = deque()
        self._is_wakeup_pending = False
        self._condition = threading.Condition()

    @property
    def is_full(self) -> bool:
        return self.size_bytes >= self._max_bytes

    def reserve_capacity(self, payload_bytes: int) -> float:
        """Account for a request of `payload_bytes`, and return its time on the settle clock."""
        with self._condition:
            arrival_time = self._clock.get_time()
            size_bytes = payload_bytes + _REQUEST_OVERHEAD_BYTES
            self._reservations.append(_Reservation(arrival_time, size_bytes))
            self.size_bytes += size_bytes
            return arrival_time

    def cancel_reservations(self, count: int) -> None:
        """Release the `count` oldest reservations, after their journal write has failed."""
        with self._condition:
            for _ in range(count):
                self.size_bytes -= self._reservations.popleft().size_bytes

    def append_batches(self, batches: Iterable[JournaledBatch]) -> None:
        """Enqueue `batches`, which must contain the requests of the oldest reservations."""
        with self._condition:
            for batch in batches:
                for _ in batch.requests:
                    self._reservations.popleft()
                self._batches.append(batch)
                self.record_count += batch.entry.record_count
            self._condition.notify()

    def peek_batches(self, max_bytes: int, timeout: float) -> list[JournaledBatch]:
        """Return the oldest batches, up to the one that reaches `max_bytes`, without removing them.

        If the queue is empty, wait up to `timeout` seconds for a batch.
        """
        with self._condition:
            if not (self._batches or self._is_wakeup_pending):
                self._condition.wait(timeout)
            self._is_wakeup_pending = False
            batches, total_bytes = [], 0
            for batch in self._batches:
                batches.append(batch)
                if (total_bytes := total_bytes + batch.payload_bytes) >= max_bytes:
                    break
            return batches

    def wake_consumer(self) -> None:
        """Make the current or the next `peek_batches` call return without waiting."""
        with self._condition:
            self._is_wakeup_pending = True
            self._condition.notify()

    def release_batches(self, count: int) -> None:
        """Remove the `count` oldest batches, and free their capacity."""
        with self._condition:
            for _ in range(count):
                entry, requests, _, payload_bytes = self._batches.popleft()
                self.size_bytes -= payload_bytes + _REQUEST_OVERHEAD_BYTES * len(requests)
                self.record_count -= entry.record_count

    def get_watermark(self) -> float:
        """Return the settle clock time before which every request has left the backlog."""
        with self._condition:
            if self._batches:
                return self._batches[0].entry.arrival_time
            if self._reservations:
                return self._reservations[0].arrival_time
            return self._clock.get_time()

    def get_lag_seconds(self) -> float:
        """Return the time that the oldest acknowledged request has waited for the pipeline."""
        with self._condition:
            return time.time() - self._batches[0].entry.received_at if self._batches else 0.0
