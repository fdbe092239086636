"""The Prometheus series from which the alert rules compute each `alert_rate`."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from spanwarden.collector.metrics.cardinality import LabelLimiter
from spanwarden.collector.metrics.instruments import INCIDENT_LABELS
from spanwarden.storage.database import Store
from spanwarden.storage.queries.alert_rates import list_active_rules, measure_alert_rates


class AlertRateGauges:
    """Exports counts instead of ratios, so that Prometheus can sum them across a fleet."""

    def __init__(self, store: Store, label_limiter: LabelLimiter) -> None:
        self._store = store
        self._label_limiter = label_limiter
        self._thresholds: dict[str, float] = {}
        self._failed_counts: Counter[tuple[str, ...]] = Counter()
        self._checked_counts: Counter[tuple[str, ...]] = Counter()

    def refresh_counts(self) -> None:
        """Read the store. A label set without recent traces stays at 0, which clears its alert."""
        rules, measurements = list_active_rules(self._store), measure_alert_rates(self._store)
        failed_counts = Counter(dict.fromkeys(self._failed_counts, 0))
        checked_counts = failed_counts.copy()
        for item in measurements:
            source = self._label_limiter.get_labels(item.service, item.environment)
            failed_counts[item.rule, item.severity, *source] += item.failed
            checked_counts[item.rule, item.severity, *source] += item.checked
        self._failed_counts, self._checked_counts = failed_counts, checked_counts
        self._thresholds = {
            rule.id: rule.alert_rate.above if rule.alert_rate else 0 for rule in rules
        }

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "spanwarden_alert_rate_threshold",
            "The failure ratio above which a rule alerts; 0 if each incident alerts.",
            labels=["rule"],
        )
        for rule_id, threshold in self._thresholds.items():
            family.add_metric([rule_id], threshold)
        yield family
        for name, help_text, counts in (
            ("failed", "Traces in a rule's window with an open incident.", self._failed_counts),
            ("checked", "Traces in a rule's window.", self._checked_counts),
        ):
            family = GaugeMetricFamily(
                f"spanwarden_alert_rate_{name}_traces", help_text, labels=INCIDENT_LABELS
            )
            for labels, count in counts.items():
                family.add_metric(labels, count)
            yield family
