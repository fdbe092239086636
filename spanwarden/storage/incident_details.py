"""The fields that an incident copies from its trace, so that grouping and muting need no join."""

from bisect import bisect_right
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import Any, TypedDict

import msgspec

from spanwarden.rules.fingerprints import compute_fingerprint
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.trace_chunks import CHUNK_BYTES
from spanwarden.storage.trace_rows import to_naive_utc
from spanwarden.traces.model import Trajectory

_EPOCH = to_naive_utc(datetime.fromtimestamp(0, UTC))


class IncidentDetails(TypedDict):
    release: str | None
    fingerprint: str
    models: list[str]
    labels: dict[str, str]
    started_at: datetime


def build_incident_details(
    trace: Trajectory, rules: RuleSet | None, violation: Result, received_at: float
) -> IncidentDetails:
    """Return the details of `violation`. A trace without a clock starts at `received_at`."""
    start_microseconds = trace.run.start // 1000 if trace.clocked else 0
    return IncidentDetails(
        release=trace.release,
        fingerprint=compute_fingerprint(trace, rules, violation),
        models=trace.models,
        labels=_format_labels(trace.labels) if trace.labels else {},
        started_at=_EPOCH + timedelta(microseconds=start_microseconds or int(received_at * 1e6)),
    )


def _format_labels(labels: dict[str, Any]) -> dict[str, str]:
    """Return `labels` with text values, without the longest if they exceed `CHUNK_BYTES`."""
    items = [
        (name, value if isinstance(value, str) else msgspec.json.encode(value).decode())
        for name, value in labels.items()
    ]
    items.sort(key=lambda item: sum(map(len, item)))
    total_lengths = list(accumulate(sum(map(len, item)) for item in items))
    return dict(items[: bisect_right(total_lengths, CHUNK_BYTES)])
