"""Construction, startup and shutdown of the collector's components on one store."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from spanwarden.collector import erasure, quarantine_erasure
from spanwarden.collector.backlog import Backlog
from spanwarden.collector.clock import SettleClock
from spanwarden.collector.guard.service import GuardService
from spanwarden.collector.ingestion import Ingestion
from spanwarden.collector.metrics.instruments import CollectorMetrics
from spanwarden.collector.pipeline import recovery
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.collector.pipeline.limits import DEFAULT_PIPELINE_LIMITS, PipelineLimits
from spanwarden.collector.pipeline.scheduler import SettlePolicy
from spanwarden.collector.pipeline.worker import PipelineWorker
from spanwarden.collector.rebuild import rebuild_database
from spanwarden.collector.receivers.errors import RejectionError, RejectionReason
from spanwarden.collector.remasking import RemaskingTask
from spanwarden.errors import InputError
from spanwarden.redaction.masker import Masker
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.client import LOCK_TIMEOUT_SECONDS
from spanwarden.storage.data_directory import DATABASE_FILENAME, load_mask_key, lock_data_directory
from spanwarden.storage.database import Store
from spanwarden.storage.database_file import StoreBusyError
from spanwarden.storage.journal import Journal, JournalWriter
from spanwarden.storage.operations import ErasureSelection, QuarantineErasure
from spanwarden.storage.queries.rulesets import read_ruleset, save_ruleset
from spanwarden.storage.trace_repository import read_checkpoint, set_active_ruleset
from spanwarden.traces.model import UncorrelatedEvents
from spanwarden.traces.otlp.protobuf import Signal
from spanwarden.util.runtime import configure_gc

if TYPE_CHECKING:
    from spanwarden.settings import Settings

log = logging.getLogger(__name__)


class Collector:
    """The components that `run_collector` starts. Implements `CollectorControl`.

    Only a composition root uses this class; pass other code the component that it needs.
    """

    def __init__(self, store: Store, settings: Settings, limits: PipelineLimits) -> None:
        resume_point = recovery.find_resume_point(store)
        mask_key = load_mask_key(store.data_directory, settings.masking.key)
        store.masker = Masker(settings.masking, mask_key)
        store.masker.may_contain_secret(b"")  # The first scan compiles patterns for 0.2 s.
        policy = SettlePolicy(settings.settle, settings.idle_seconds)
        self.store = store
        self.clock = SettleClock(resume_point.clock_time)
        self.metrics = CollectorMetrics()
        recovery.record_quarantined_entries(store, self.metrics)
        self.ingestion = Ingestion(
            JournalWriter(store.journal, resume_point.next_entry_number),
            Backlog(self.clock),
            self.clock,
            store.masker,
            self.metrics,
        )
        create_driver = functools.partial(
            PipelineDriver, store, self.metrics, policy, settings.mapping, limits
        )
        self.pipeline = PipelineWorker(
            store, self.ingestion, self.clock, self.metrics, create_driver
        )
        self.remasking = RemaskingTask(store, self.pipeline, self.ingestion, mask_key)
        self.guard = GuardService(store, self.metrics.registry)
        self._mapping = settings.mapping
        self._idle_seconds = policy.idle_seconds
        self._lookback_seconds = policy.idle_seconds
        self._loop = asyncio.get_running_loop()

    def activate_rules(self, rules: RuleSet) -> None:
        """Save `rules`, and apply them to the traces that start after this call."""
        save_ruleset(self.store, rules.document)
        set_active_ruleset(self.store, rules.version)
        self.store.masker.preserve_rule_literals(rules.document)
        self.ingestion.ruleset_version = rules.version
        # A user window slides, so it also covers a step that arrives late by the idle timeout.
        self._lookback_seconds = max(
            rules.session_window or 0.0, (rules.user_window or 0.0) + self._idle_seconds
        )
        self.metrics.register_rules(rules)
        self.guard.activate_rules(rules)

    def get_lookback_seconds(self) -> float:
        """Return the maximum age of a stored trace that the evaluation of a new span may need."""
        return self._lookback_seconds

    def count_pending_records(self) -> int:
        return self.pipeline.count_pending_records()

    def list_rejected_events(self) -> list[UncorrelatedEvents]:
        return self.ingestion.rejected_events.list_events()

    def flush(self) -> None:
        self.pipeline.flush()
        self.remasking.mask_copies()
        self.guard.run_maintenance()

    def erase_guard_history(
        self, trace_ids: list[str], session_ids: list[str], user_ids: list[str], dry_run: bool
    ) -> int:
        return self.guard.erase_history(trace_ids, session_ids, user_ids, dry_run)

    def erase_quarantined_data(
        self, selection: ErasureSelection, dry_run: bool
    ) -> QuarantineErasure:
        return quarantine_erasure.erase_quarantined_data(
            self.store, self.pipeline, self.ingestion, self._mapping, selection, dry_run
        )

    def erase_traces(self, trace_ids: Collection[str]) -> None:
        erasure.erase_traces(self.store, self.pipeline, self.ingestion, trace_ids)

    def import_request(self, signal: Signal, payload: bytes, ruleset_version: str) -> list[str]:
        """Ingest `payload` under `ruleset_version`, and return its trace ids.

        It blocks while the backlog is full, so it must not be called on the event loop's thread.
        """
        self.store.masker.preserve_rule_literals(read_ruleset(self.store, ruleset_version))
        while True:
            coroutine = self.ingestion.accept_request(signal, payload, ruleset_version)
            try:
                summary = asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
            except RejectionError as error:
                if error.reason is not RejectionReason.OVERLOADED:
                    raise InputError(str(error)) from None
            else:
                return [trace_id.hex() for trace_id in summary.trace_ids]


@asynccontextmanager
async def run_collector(
    data_directory: Path,
    settings: Settings,
    *,
    use_stored_settle: bool = False,
    limits: PipelineLimits = DEFAULT_PIPELINE_LIMITS,
) -> AsyncIterator[Collector]:
    """Lock `data_directory` and run a collector on it. On exit, store all acknowledged spans.

    The settle clock is paused until the caller enters `clock.running()`. With `use_stored_settle`,
    the window of the last commit overrides `settings.settle`, so that waiting traces keep theirs.
    """
    with (
        lock_data_directory(data_directory),
        closing(_open_store(data_directory, settings)) as store,
    ):
        if use_stored_settle and (settle_seconds := read_checkpoint(store).settle_seconds):
            settings = settings.model_copy(update={"settle": settle_seconds})
        collector = Collector(store, settings, limits)
        configure_gc(50_000)
        pipeline_task = asyncio.create_task(asyncio.to_thread(collector.pipeline.run_pipeline))
        try:
            yield collector
        finally:
            await collector.ingestion.drain_requests()
            try:
                await asyncio.to_thread(collector.remasking.finish_pending_work)
            finally:
                collector.pipeline.stop_pipeline()
                await pipeline_task
            collector.ingestion.close_segment()
            await collector.guard.close()


def _open_store(data_directory: Path, settings: Settings) -> Store:
    """Open the store for writing, and retry while a command holds its lock for a short read.

    A missing database is rebuilt first if there is a journal.
    """
    database_path = data_directory / DATABASE_FILENAME
    if not database_path.exists() and Journal(data_directory).list_segments():
        log.warning("%s is missing; recreating it as `spanwarden rebuild` does", database_path)
        for loss in rebuild_database(data_directory, settings).losses:
            log.warning("not restored: %s", loss)
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return Store(data_directory, write=True, create=True)
        except StoreBusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
