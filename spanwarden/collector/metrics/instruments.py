"""The Prometheus series that are updated on events. See `gauges` for scrape-time series."""

import functools
import time

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary

from spanwarden.collector.metrics.cardinality import LabelLimiter, SourceLabels
from spanwarden.collector.metrics.deltas import MetricDeltas, SourceDeltas
from spanwarden.collector.receivers.errors import RejectionError, RejectionReason
from spanwarden.rules.ruleset import RuleSet
from spanwarden.rules.tasks import TaskOutcome

INCIDENT_LABELS = ("rule", "severity", "service", "environment")

_SOURCE_LABELS = ("service", "environment")
_TASK_LABELS = ("task", *_SOURCE_LABELS)
_DURATION_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600)
_OUTCOME_LABELS = {True: "success", False: "failure", None: "unknown"}


class CollectorMetrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.label_limiter = LabelLimiter()
        self.rate_label_limiter = LabelLimiter()
        self._initialized_sources: set[tuple[str, SourceLabels]] = set()
        prometheus_client.ProcessCollector(registry=self.registry)
        counter = functools.partial(Counter, namespace="spanwarden", registry=self.registry)
        gauge = functools.partial(Gauge, namespace="spanwarden", registry=self.registry)
        summary = functools.partial(Summary, namespace="spanwarden", registry=self.registry)
        histogram = functools.partial(
            Histogram, namespace="spanwarden", registry=self.registry, buckets=_DURATION_BUCKETS
        )

        self.spans_accepted = counter("spans_accepted", "Spans acknowledged, including retries.")
        self.spans_stored = counter("spans_stored", "Distinct spans written to the store.")
        self.spans_rejected = counter("spans_refused", "Spans rejected.", ["reason"])
        self.requests_rejected = counter("requests_refused", "Requests rejected.", ["reason"])
        self.entries_quarantined = counter(
            "journal_entries_set_aside", "Journal entries quarantined during replay.", ["reason"]
        )
        self.traces_unreadable = counter(
            "traces_unreadable", "Failures to assemble or serialize a trace."
        )
        self.rule_errors = counter("rule_errors", "Internal errors in rule evaluation.", ["rule"])
        self.violations = counter("violations", "Incidents opened.", INCIDENT_LABELS)
        self.retractions = counter("retractions", "Incidents retracted by late spans.", ["rule"])
        self.checks = counter("checks", "Final verdicts.", ["rule", "verdict", *_SOURCE_LABELS])
        self.detection_delay_seconds = histogram(
            "detection_delay_seconds", "Time from a trace's last span to its incident."
        )
        self.rule_cpu_seconds = summary(
            "rule_cpu_seconds", "CPU time per trace, sampled.", ["rule"]
        )
        self.last_trace_timestamp = gauge(
            "last_trace_timestamp_seconds", "Arrival time of the last agent span.", _SOURCE_LABELS
        )
        self.rule_info = gauge("rule_info", "The active rules.", ["rule", "severity", "runbook"])
        self.rules_reload_successful = gauge(
            "rules_reload_successful", "Whether the last load of the rule files succeeded."
        )
        self.retention_successful = gauge(
            "retention_successful", "Whether the last retention pass succeeded."
        )
        self.rules_loaded_timestamp = gauge(
            "rules_loaded_timestamp_seconds", "Load time of the active rules."
        )
        self.task_runs = counter("task_runs", "Runs of a task.", [*_TASK_LABELS, "outcome"])
        self.task_cost = counter("task_cost", "Total cost of a task's runs.", _TASK_LABELS)
        self.task_interventions = counter(
            "task_interventions", "Task runs with a human intervention.", _TASK_LABELS
        )
        self.task_duration_seconds = histogram(
            "task_duration_seconds", "Duration of a task's runs.", _TASK_LABELS
        )
        self.task_metric_values = summary(
            "task_metric", "User-defined task metrics.", [*_TASK_LABELS, "metric"]
        )
        self._get_check_counter = functools.lru_cache(maxsize=2**14)(self.checks.labels)
        self._get_violation_counter = functools.lru_cache(maxsize=2**14)(self.violations.labels)

        # Counters start at 0, because a series that is first scraped at 1 shows no increase.
        for reason in RejectionReason:
            self.spans_rejected.labels(reason.label)
            self.requests_rejected.labels(reason.label)
        self.spans_rejected.labels("invalid_id")
        self.entries_quarantined.labels("damaged")
        self.entries_quarantined.labels("crashing")

    def register_rules(self, rules: RuleSet) -> None:
        """Export `rules` as the active rules, and initialize their counters."""
        self.rule_info.clear()
        for rule in rules.rules:
            self.rule_info.labels(rule.id, rule.severity, rule.runbook or "").set(1)
            self.retractions.labels(rule.id)
            self.rule_errors.labels(rule.id)
        self.rules_loaded_timestamp.set_to_current_time()

    def record_rejection(self, rejection: RejectionError) -> None:
        self.requests_rejected.labels(rejection.reason.label).inc()
        self.spans_rejected.labels(rejection.reason.label).inc(rejection.span_count)

    def apply_deltas(self, deltas: MetricDeltas) -> None:
        """Add the `deltas` of a written commit to the series, within the cardinality limit."""
        self.spans_stored.inc(max(deltas.stored_span_count, 0))
        self.traces_unreadable.inc(deltas.unreadable_trace_count)
        for rule_id in deltas.retracted_rules:
            self.retractions.labels(rule_id).inc()
        for rule_id in deltas.errored_rules:
            self.rule_errors.labels(rule_id).inc()
        for rule_id, samples in deltas.cpu_seconds_by_rule.items():
            for cpu_seconds in samples:
                self.rule_cpu_seconds.labels(rule_id).observe(cpu_seconds)
        last_received_at: dict[SourceLabels, float] = {}
        for (service, environment), source in deltas.sources.items():
            labels = self.label_limiter.get_labels(service, environment)
            for version in source.ruleset_versions:
                if (version, labels) not in self._initialized_sources:
                    self._initialized_sources.add((version, labels))
                    for rule_id, severity in deltas.alerting_rules_by_version[version].items():
                        self.violations.labels(rule_id, severity, *labels)
            if (received_at := source.last_received_at) is not None:
                last_received_at[labels] = max(last_received_at.get(labels, 0.0), received_at)
            self._apply_source_deltas(source, labels)
        for labels, received_at in last_received_at.items():
            self.last_trace_timestamp.labels(*labels).set(received_at)

    def _apply_source_deltas(self, source: SourceDeltas, labels: SourceLabels) -> None:
        for violation in source.violations:
            counter = self._get_violation_counter(violation.rule, violation.severity, *labels)
            counter.inc(exemplar={"trace_id": violation.trace_id})
            self.detection_delay_seconds.observe(max(time.time() - violation.received_at, 0.0))
        for (rule_id, verdict), count in source.verdict_counts.items():
            self._get_check_counter(rule_id, verdict, *labels).inc(count)
        for outcome in source.task_outcomes:
            self._record_task_outcome(outcome, (outcome.task, *labels))

    def _record_task_outcome(self, outcome: TaskOutcome, labels: tuple[str, ...]) -> None:
        for success, outcome_label in _OUTCOME_LABELS.items():
            self.task_runs.labels(*labels, outcome_label).inc(success is outcome.success)
        self.task_interventions.labels(*labels).inc(outcome.intervened is True)
        self.task_cost.labels(*labels).inc(max(outcome.cost or 0.0, 0.0))
        if outcome.seconds is not None:
            self.task_duration_seconds.labels(*labels).observe(outcome.seconds)
        for name, value in outcome.metrics.items():
            self.task_metric_values.labels(*labels, name).observe(value)
