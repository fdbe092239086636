"""Counts the spans and log records whose verdicts are not final yet."""

import math
from collections import deque
from collections.abc import Iterable

from spanwarden.storage.trace_repository import ArrivalCount

# Records stay pending slightly longer than their settle window, so that its timers fire first.
_MARGIN_SECONDS = 0.001


class PendingRecords:
    """The records that are uncommitted or inside their settle window, in order of arrival."""

    def __init__(self, stored_arrivals: Iterable[ArrivalCount], settle_seconds: float) -> None:
        self._arrivals = deque(stored_arrivals)
        self._settle_seconds = settle_seconds
        self.record_count = sum(arrival.record_count for arrival in self._arrivals)

    def add_records(self, arrival_time: float, record_count: int) -> None:
        self._arrivals.append(ArrivalCount(arrival_time, record_count))
        self.record_count += record_count

    def get_next_settle_time(self) -> float:
        return self._arrivals[0].arrival_time + self._settle_seconds if self._arrivals else math.inf

    def remove_settled_records(self, end_time: float) -> None:
        """Remove the records whose window ended by `end_time`, and whose verdicts are committed."""
        while self.get_next_settle_time() + _MARGIN_SECONDS <= end_time:
            self.record_count -= self._arrivals.popleft().record_count
