"""The Prometheus series that are computed at scrape time."""

import asyncio
import logging
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client.core import GaugeMetricFamily, Metric

from spanwarden.collector.backlog import Backlog
from spanwarden.collector.metrics.alert_rates import AlertRateGauges
from spanwarden.collector.metrics.cardinality import assign_incident_labels
from spanwarden.collector.metrics.instruments import INCIDENT_LABELS, CollectorMetrics
from spanwarden.collector.status import CollectorStatus
from spanwarden.storage.data_directory import get_disk_usage
from spanwarden.storage.database import DatabaseError, Store
from spanwarden.storage.trace_repository import OpenIncidentCount, count_open_incidents

_STORE_SIZE_TTL_SECONDS = 10
# Light traffic never fills the backlog, so only its age shows that the pipeline thread is stuck.
_MAX_BACKLOG_SECONDS = 300

log = logging.getLogger(__name__)


class GaugeCollector:
    """A `prometheus_client` collector. `external_url` is exported for links in alerts."""

    def __init__(
        self,
        store: Store,
        backlog: Backlog,
        status: CollectorStatus,
        metrics: CollectorMetrics,
        external_url: str,
    ) -> None:
        self._store = store
        self._backlog = backlog
        self._status = status
        self._label_limiter = metrics.label_limiter
        self._info_labels = {"version": version("spanwarden"), "url": external_url}
        self._store_bytes, self._store_bytes_expiry_time = 0, 0.0
        self._incident_counts: list[OpenIncidentCount] = []
        self._alert_rates = AlertRateGauges(store, metrics.rate_label_limiter)
        self._has_incident_read_error = self._has_failed_task = False

    def watch_task(self, task: asyncio.Task[None]) -> None:
        """Log an exception that ends `task`, and export `spanwarden_ready` as 0 from then on."""

        def record_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("a background task failed; restart the daemon", exc_info=error)
                self._has_failed_task = True

        task.add_done_callback(record_failure)

    def collect(self) -> Iterator[Metric]:
        status, backlog = self._status, self._backlog
        disk_usage = shutil.disk_usage(self._store.data_directory)
        yield self._collect_open_incidents()
        yield from self._alert_rates.collect()
        lag_seconds = backlog.get_lag_seconds()
        is_ready = (
            status.is_ready
            and lag_seconds < _MAX_BACKLOG_SECONDS
            and not (self._has_incident_read_error or self._has_failed_task)
        )
        for name, help_text, value in (
            ("ready", "Whether spans are being evaluated and incidents exported.", is_ready),
            ("backlog_spans", "Acknowledged spans awaiting evaluation.", backlog.record_count),
            ("backlog_seconds", "Age of the oldest backlog entry.", lag_seconds),
            ("open_traces", "Traces in memory.", status.count_cached_traces()),
            ("store_bytes", "Size of the data directory.", self._get_store_bytes()),
            ("disk_free_bytes", "Free space on the data directory's disk.", disk_usage.free),
            ("disk_size_bytes", "Size of the data directory's disk.", disk_usage.total),
        ):
            yield GaugeMetricFamily(f"spanwarden_{name}", help_text, value)
        info = GaugeMetricFamily(
            "spanwarden_info", "Version and URL of the daemon.", labels=list(self._info_labels)
        )
        info.add_metric(list(self._info_labels.values()), 1)
        yield info

    def _get_store_bytes(self) -> int:
        """Return the size of the data directory, from a cache.

        It has thousands of files, and each `stat` call competes with the pipeline for the GIL.
        """
        if time.monotonic() >= self._store_bytes_expiry_time:
            self._store_bytes = get_disk_usage(self._store.data_directory)
            self._store_bytes_expiry_time = time.monotonic() + _STORE_SIZE_TTL_SECONDS
        return self._store_bytes

    def _collect_open_incidents(self) -> Metric:
        """Return the open incident counts from the store, so that a crash cannot lose an alert.

        If the query fails, the previous counts are returned, so that alerts keep firing, and
        `spanwarden_ready` is 0, so that the failure pages.
        """
        try:
            self._incident_counts = count_open_incidents(self._store)
            self._alert_rates.refresh_counts()
        except DatabaseError as error:
            if not self._has_incident_read_error:
                log.error("cannot read the open incidents, so new ones fire no alert: %s", error)
            self._has_incident_read_error = True
        else:
            self._has_incident_read_error = False
        count_by_labels: Counter[tuple[str, ...]] = Counter()
        labels_by_source = assign_incident_labels(
            ((item.service, item.environment) for item in self._incident_counts),
            self._label_limiter,
        )
        for rule, severity, service, environment, count in self._incident_counts:
            count_by_labels[rule, severity, *labels_by_source[service, environment]] += count
        family = GaugeMetricFamily(
            "spanwarden_incidents_open", "Incidents in the open state.", labels=INCIDENT_LABELS
        )
        for labels, count in count_by_labels.items():
            family.add_metric(labels, count)
        return family
