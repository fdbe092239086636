"""Counts the log events that the daemon has rejected since it started, for the log and `doctor`."""

import logging
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from spanwarden.traces.model import UncorrelatedEvents

_MAX_KINDS = 100

log = logging.getLogger(__name__)


class RejectedEventCounter:
    """Keeps a count for the first `_MAX_KINDS` pairs of a service and an event name."""

    def __init__(self, mask_text: Callable[[str], str]) -> None:
        self._mask_text = mask_text
        self._events_by_kind: dict[tuple[str | None, str], UncorrelatedEvents] = {}

    def record_events(self, rejected_events: Iterable[UncorrelatedEvents]) -> None:
        """Add `rejected_events` to the counts, and log each kind at its first occurrence."""
        for events in rejected_events:
            kind = events.service, events.event_name
            if total := self._events_by_kind.get(kind):
                total.event_count += events.event_count
            elif len(self._events_by_kind) < _MAX_KINDS:
                self._events_by_kind[kind] = total = replace(
                    events,
                    service=events.service and self._mask_text(events.service),
                    event_name=self._mask_text(events.event_name),
                )
                log.warning("%s", total.describe_rejection())

    def list_events(self) -> list[UncorrelatedEvents]:
        return list(self._events_by_kind.values())
