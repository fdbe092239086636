"""The pipeline thread: backlog polling, restart after a failure, and control requests."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from spanwarden.collector.clock import SettleClock
from spanwarden.collector.ingestion import Ingestion, RejectionCause
from spanwarden.collector.metrics.instruments import CollectorMetrics
from spanwarden.collector.pipeline import recovery
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.collector.receivers.errors import RejectionReason
from spanwarden.errors import InputError
from spanwarden.storage.database import DatabaseError, OutOfMemoryError, Store
from spanwarden.storage.trace_repository import read_checkpoint

_MAX_CYCLE_BYTES = 2 * 2**20
_BACKLOGGED_EVALUATION_BATCH_SIZE = 2000
_MIN_POLL_TIMEOUT_SECONDS = 0.05
_MAX_POLL_TIMEOUT_SECONDS = 0.5
# The pause between time slices leaves the interpreter to the receivers and the guard.
_SLICE_INTERVAL_SECONDS = 0.02
# Each cycle reassembles its traces, so a small cycle is followed by a delay that batches requests.
_SMALL_CYCLE_BYTES = _MAX_CYCLE_BYTES // 16
_BATCH_DELAY_SECONDS = 0.02
_RESTART_DELAY_SECONDS = 1.0
_STORE_FAILURE = RejectionCause(RejectionReason.STORAGE, "the daemon cannot write to its store")

log = logging.getLogger(__name__)


class _ControlRequest(NamedTuple):
    function: Callable[[PipelineDriver], Any]
    future: Future[Any]


class PipelineWorker:
    """Feeds the backlog to a `PipelineDriver`. Implements `PipelineControl` and `CollectorStatus`.

    `run_pipeline` is the body of the pipeline thread; other threads call the other methods.
    """

    def __init__(
        self,
        store: Store,
        ingestion: Ingestion,
        clock: SettleClock,
        metrics: CollectorMetrics,
        create_driver: Callable[[], PipelineDriver],
    ) -> None:
        self.is_ready = False
        self.driver: PipelineDriver | None = None
        self._store = store
        self._ingestion = ingestion
        self._backlog = ingestion.backlog
        self._clock = clock
        self._metrics = metrics
        self._create_driver = create_driver
        self._control_requests: queue.SimpleQueue[_ControlRequest] = queue.SimpleQueue()
        self._stop_requested = threading.Event()

    def get_readiness_error(self) -> str | None:
        if (cause := self._ingestion.rejection_cause) is not None:
            return cause.message
        return None if self.is_ready else "replaying the journal"

    def count_cached_traces(self) -> int:
        return driver.processor.cached_trace_count if (driver := self.driver) else 0

    def count_pending_records(self) -> int:
        """Return the number of acknowledged records that are unstored or in a settle window.

        The result is at least 1 until recovery has completed.
        """
        # Read the backlog first: a record enters the processor before it leaves the backlog.
        queued_count, driver = self._backlog.record_count, self.driver
        if self.is_ready and driver is not None:
            return queued_count + driver.processor.pending_record_count
        entries = self._store.journal.iter_entries(read_checkpoint(self._store).replay_from)
        return max(sum(entry.record_count for entry in entries), 1)

    def wait_for_incident_commit(self) -> None:
        if self.is_ready and (driver := self.driver):
            driver.wait_for_incident_commit(self._backlog.wake_consumer)

    def flush(self) -> None:
        self.call_after_flush(lambda _: None)

    def call_after_flush[T](self, function: Callable[[PipelineDriver], T]) -> T:
        future: Future[T] = Future()
        self._control_requests.put(_ControlRequest(function, future))
        self._backlog.wake_consumer()
        while not future.done() and not self._stop_requested.is_set():
            cause = self._ingestion.rejection_cause
            if cause is not None and not self.is_ready and future.cancel():
                raise InputError(cause.message)
            time.sleep(0.01)
        if future.cancel():
            raise InputError("the daemon is stopping")
        return future.result()

    def stop_pipeline(self) -> None:
        """Make `run_pipeline` store all acknowledged spans and return."""
        self._stop_requested.set()
        self._backlog.wake_consumer()

    def run_pipeline(self) -> None:
        """Process the backlog until `stop_pipeline`. After any failure, replay the journal."""
        while True:
            try:
                self._process_backlog(self._recover_driver())
            except BaseException as error:  # a panic in a Rust extension is not an `Exception`
                self.is_ready = False
                is_storage_error = isinstance(error, DatabaseError | OSError | InputError)
                cause = error if is_storage_error else "an internal error"
                log.error("restarting the pipeline after %s", cause, exc_info=not is_storage_error)
                if is_storage_error and not isinstance(error, OutOfMemoryError):
                    recovery.clear_crash_marker(self._store)
                if self._stop_requested.is_set():
                    raise
                self._ingestion.rejection_cause = self._ingestion.rejection_cause or _STORE_FAILURE
                with self._clock.pause_clock():
                    self._stop_requested.wait(_RESTART_DELAY_SECONDS)
                self.driver = None
            else:
                return

    def _recover_driver(self) -> PipelineDriver:
        with self._clock.pause_clock():
            if self._ingestion.rejection_cause is _STORE_FAILURE:
                self._store.reopen_database()
            self.driver = driver = self._create_driver()
            recovery.recover_pipeline(
                driver, self._store, self._ingestion.next_entry_number, self._metrics
            )
        if self._ingestion.rejection_cause is _STORE_FAILURE:
            self._ingestion.rejection_cause = None
        self.is_ready = True
        return driver

    def _process_backlog(self, driver: PipelineDriver) -> None:
        while not self._stop_requested.is_set():
            timeout = 0.0
            if driver.processor.has_suspended_evaluations:
                timeout = _SLICE_INTERVAL_SECONDS
            elif self._control_requests.empty():
                idle_time = driver.processor.get_next_deadline() - self._clock.get_time()
                timeout = min(max(idle_time, _MIN_POLL_TIMEOUT_SECONDS), _MAX_POLL_TIMEOUT_SECONDS)
            if 0 < self._run_cycle(driver, timeout) < _SMALL_CYCLE_BYTES:
                time.sleep(_BATCH_DELAY_SECONDS)
            if not self._control_requests.empty():
                self._handle_request(driver, self._control_requests.get())
        self._flush_backlog(driver)

    def _handle_request(self, driver: PipelineDriver, request: _ControlRequest) -> None:
        if request.future.set_running_or_notify_cancel():
            try:
                self._flush_backlog(driver)
                request.future.set_result(request.function(driver))
            except Exception as error:
                request.future.set_exception(error)
                raise

    def _flush_backlog(self, driver: PipelineDriver) -> None:
        end_entry_number = self._ingestion.next_entry_number
        while driver.processor.next_entry_number < end_entry_number:
            self._run_cycle(driver, _MIN_POLL_TIMEOUT_SECONDS)
        driver.commit_traces(self._backlog.get_watermark(), flush_all=True)

    def _run_cycle(self, driver: PipelineDriver, timeout: float) -> int:
        """Process the batches that are available within `timeout`; return their payload bytes."""
        processor, batches = driver.processor, self._backlog.peek_batches(_MAX_CYCLE_BYTES, timeout)
        # After a restart, recovery has already replayed some of the queued batches.
        driver.ingest_batches(
            [batch for batch in batches if batch.entry.number >= processor.next_entry_number]
        )
        self._backlog.release_batches(len(batches))
        now = self._backlog.get_watermark()
        # With a backlog, a running trace probably has queued spans, so evaluation is deferred.
        if (
            self._backlog.size_bytes <= _MAX_CYCLE_BYTES
            or processor.unevaluated_record_count >= _BACKLOGGED_EVALUATION_BATCH_SIZE
        ):
            processor.advance_time(now)
        driver.commit_if_due(now)
        return sum(batch.payload_bytes for batch in batches)
