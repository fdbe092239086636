"""A cardinality limit for the label values that senders control."""

import re
from collections.abc import Iterable

MAX_SOURCES = 100
OVERFLOW_LABEL = "other"

_MAX_LABEL_LENGTH = 100
# Alerts are routed by these words, so they are preserved above the limit. Otherwise a flood of
# service names would make a staging incident page.
_PRODUCTION_PATTERN = re.compile(r"(?<![a-z])(production|prod|prd|live)(?![a-z])")
_NON_PRODUCTION_PATTERN = re.compile(
    r"(?<![a-z])(staging|stage|stg|development|develop|dev|testing|test|local|demo|sandbox|preview"
    r"|preprod|nonprod|qa|uat|ci)(?![a-z])"
)

type SourceLabels = tuple[str, str]
"""The values of the `service` and `environment` labels."""


class LabelLimiter:
    """Admits the first `MAX_SOURCES` pairs of service and environment as label values."""

    def __init__(self) -> None:
        self._admitted_labels: set[SourceLabels] = set()

    def get_labels(self, service: str | None, environment: str | None) -> SourceLabels:
        """Return the labels for `service` and `environment`, or overflow labels above the limit."""
        labels = _truncate_labels(service, environment)
        if labels not in self._admitted_labels and len(self._admitted_labels) < MAX_SOURCES:
            self._admitted_labels.add(labels)
        return self.peek_labels(*labels)

    def peek_labels(self, service: str | None, environment: str | None) -> SourceLabels:
        """Return the labels that `get_labels` would return, without admitting them."""
        labels = _truncate_labels(service, environment)
        if labels in self._admitted_labels or len(self._admitted_labels) < MAX_SOURCES:
            return labels
        name = labels[1].lower()
        match = _PRODUCTION_PATTERN.search(name) or _NON_PRODUCTION_PATTERN.search(name)
        return OVERFLOW_LABEL, match[0] if match else name and OVERFLOW_LABEL

    def __contains__(self, labels: SourceLabels) -> bool:
        return labels in self._admitted_labels


def assign_incident_labels(
    sources: Iterable[SourceLabels], label_limiter: LabelLimiter
) -> dict[SourceLabels, SourceLabels]:
    """Return the labels of `spanwarden_incidents_open` for `sources`, which are in priority order.

    A second limiter is used, so that sources without incidents cannot exhaust the limit.
    """
    incident_limiter = LabelLimiter()
    return {
        source: source if source in label_limiter else incident_limiter.get_labels(*source)
        for source in sources
    }


def _truncate_labels(service: str | None, environment: str | None) -> SourceLabels:
    return (service or "")[:_MAX_LABEL_LENGTH], (environment or "")[:_MAX_LABEL_LENGTH]
