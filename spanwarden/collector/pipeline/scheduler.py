"""Settle windows, deadlines and the timer heap. All times are on the settle clock."""

import heapq
import math
from dataclasses import dataclass

from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.evaluation.evaluator import SETTLED
from spanwarden.rules.results import SettleState

HUNG_RUN_TIMEOUT_SECONDS = 24 * 3600
"""The idle time after which duration rules are no longer evaluated on a run with no root span."""

# Added to each deadline, so that floating-point rounding cannot make a timer fire too early.
_EPSILON_SECONDS = 1e-4
_MIN_STALE_TIMERS_FOR_REBUILD = 1000


@dataclass(frozen=True)
class SettlePolicy:
    settle_seconds: float
    idle_seconds: float
    """After this time with no new span, a missing root span is no longer expected."""

    def get_settle_state(self, trace: TraceState, now: float) -> SettleState:
        if trace.processing_state.imported:
            return SETTLED
        idle_time = max(now - trace.processing_state.last_arrival, 0.0)
        return SettleState(now - self.settle_seconds, idle_time >= self.idle_seconds, idle_time)

    def get_settle_time(self, trace: TraceState) -> float:
        """Return the time at which the settle window of the last span of `trace` ends."""
        return trace.processing_state.last_arrival + self.settle_seconds + _EPSILON_SECONDS

    def get_close_time(self, trace: TraceState) -> float:
        """Return the time after which no more spans are expected for `trace`."""
        timeout = self.settle_seconds if trace.header.ended else self.idle_seconds
        return trace.processing_state.last_arrival + timeout + _EPSILON_SECONDS

    def get_deadline(self, trace: TraceState, now: float, is_suspended: bool) -> float | None:
        """Return the next time at which a verdict of `trace` can change without a new span."""
        if is_suspended:  # After a crash, this deadline repeats the evaluation.
            return now + _EPSILON_SECONDS
        header, state = trace.header, trace.processing_state
        deadlines = [
            state.last_arrival + self.idle_seconds
            if result.waiting_since is None
            else result.waiting_since + self.settle_seconds
            for result in trace.results
            if result.waiting or result.waiting_since is not None
        ]
        is_running = not header.ended and header.is_agent and not state.imported
        idle_time = now - state.last_arrival
        if (
            is_running
            and trace.scope_ids
            and trace.rules.max_window
            and idle_time < self.idle_seconds
        ):
            # Other traces of its scopes read an idle run differently.
            deadlines.append(state.last_arrival + self.idle_seconds)
        if is_running and trace.rules.reads_run_duration and idle_time < HUNG_RUN_TIMEOUT_SECONDS:
            deadlines.append(now + max(self.settle_seconds, 1.0, idle_time / 10))
        return max(min(deadlines), now) + _EPSILON_SECONDS if deadlines else None


class TimerHeap:
    """At most one timer for each trace id. Replaced and canceled timers are removed lazily."""

    def __init__(self) -> None:
        self._deadline_by_id: dict[bytes, float] = {}
        self._heap: list[tuple[float, bytes]] = []

    def get_next_deadline(self) -> float:
        """Return a lower bound on the earliest deadline, or infinity if there is no timer."""
        return self._heap[0][0] if self._heap else math.inf

    def set_timer(self, trace_id: bytes, deadline: float) -> None:
        if deadline != self._deadline_by_id.get(trace_id):
            self._deadline_by_id[trace_id] = deadline
            heapq.heappush(self._heap, (deadline, trace_id))

    def cancel_timer(self, trace_id: bytes) -> None:
        self._deadline_by_id.pop(trace_id, None)

    def pop_expired_timers(self, now: float) -> list[bytes]:
        """Remove the timers whose deadline is at most `now`, and return their trace ids."""
        trace_ids = []
        while self._heap and self._heap[0][0] <= now:
            deadline, trace_id = heapq.heappop(self._heap)
            if self._deadline_by_id.get(trace_id) == deadline:
                del self._deadline_by_id[trace_id]
                trace_ids.append(trace_id)
        return trace_ids

    def prune_stale_timers(self) -> None:
        """Rebuild the heap if most of its entries were replaced or canceled."""
        if len(self._heap) > 2 * len(self._deadline_by_id) + _MIN_STALE_TIMERS_FOR_REBUILD:
            self._heap = [
                (deadline, trace_id) for trace_id, deadline in self._deadline_by_id.items()
            ]
            heapq.heapify(self._heap)
