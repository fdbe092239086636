"""The daemon's periodic export to its archive."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from spanwarden.archive.export import export_to_archive
from spanwarden.archive.filesystem import ArchiveFileSystem
from spanwarden.errors import InputError
from spanwarden.settings import Settings
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.database import DatabaseError, Store

_MAX_IDLE_SECONDS = 600.0
_STOP_TIMEOUT_SECONDS = 10.0

log = logging.getLogger(__name__)


class ArchiveExportTask:
    """Exports `store` to `settings.archive` at its interval, in a background thread.

    `prepare_export` is called before each export.
    """

    def __init__(
        self,
        store: Store,
        registry: CollectorRegistry,
        settings: Settings,
        prepare_export: Callable[[], object] = lambda: None,
    ) -> None:
        assert settings.archive is not None
        self._prepare_export = prepare_export
        self.archived_position = 0
        """The position up to which the archive holds every row."""
        self._connection = LocalConnection(store)
        self._archive = ArchiveFileSystem(settings.archive.to)
        self._interval_seconds = settings.archive.every
        # The delays avoid a second row for most traces, and a row per export for a long trace.
        self._settle_seconds = settings.settle
        self._idle_seconds = min(settings.idle_seconds, _MAX_IDLE_SECONDS)
        self._stop_event = threading.Event()
        self._last_success_at = time.monotonic()
        options: dict[str, Any] = {"namespace": "spanwarden_archive", "registry": registry}
        self._row_counter = Counter("traces", "Rows written to the archive.", **options)
        self._failure_counter = Counter("failures", "Exports that failed.", **options)
        Gauge(
            "overdue_seconds", "Seconds by which the next complete export is overdue.", **options
        ).set_function(self._get_overdue_seconds)

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        # A daemon thread, so that unresponsive storage cannot block shutdown.
        thread = threading.Thread(target=self._run_export_loop, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            await asyncio.to_thread(thread.join, _STOP_TIMEOUT_SECONDS)

    def _get_overdue_seconds(self) -> float:
        return max(time.monotonic() - self._last_success_at - self._interval_seconds, 0.0)

    def _run_export_loop(self) -> None:
        while not self._stop_event.is_set():
            started_at = time.monotonic()
            try:
                self._export_backlog()
            except Exception as error:
                self._failure_counter.inc()
                is_expected = isinstance(error, OSError | InputError | DatabaseError)
                log.error(
                    "cannot archive to %s, so retention is paused: %s",
                    self._archive.name,
                    error if is_expected else "an internal error",
                    exc_info=not is_expected,
                )
            else:
                self._last_success_at = started_at
            self._stop_event.wait(started_at + self._interval_seconds - time.monotonic())

    def _export_backlog(self) -> None:
        self._prepare_export()
        previous_row_count = 0
        for progress in export_to_archive(
            self._connection, self._archive, self._settle_seconds, self._idle_seconds
        ):
            self._row_counter.inc(progress.traces - previous_row_count)
            self.archived_position, previous_row_count = progress.position, progress.traces
            if self._stop_event.is_set():
                return
