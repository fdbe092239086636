"""Pairs a step with earlier steps by `same`, `within`, `since` and the session window."""

import heapq
from collections.abc import Hashable, Iterator, Sequence

from msgspec import Struct

from spanwarden.rules.expressions.json_values import to_identifier_key
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.findings import (
    Ternary,
    Unknown,
    build_arguments_unknown,
    ternary_and,
)
from spanwarden.rules.matching.ordering import (
    PENDING_END_TIME,
    UNBOUNDED_END_TIME,
    get_end_time,
    insert_step,
    is_before,
    iter_preceding_steps,
)
from spanwarden.rules.matching.selectors import EMPTY_SELECTION, Selection, Selector
from spanwarden.rules.matching.step_fields import StepExpression
from spanwarden.traces.model import Step
from spanwarden.util.formatting import format_duration

type CorrelationKey = Hashable | Unknown
type CorrelationKeyPart = str | StepExpression
"""An argument name or an expression."""

_MAX_UNINDEXED_STEPS = 3
_OMITTED_TRACES_REASON = "may depend on an earlier trace that is no longer in memory"


class LookbackWindow(Struct, gc=False):
    """The bounds on which earlier steps are in scope for one step."""

    min_end_time: float = UNBOUNDED_END_TIME
    reset_step: Step | None = None
    """The latest step that definitely matches `since`."""
    possible_reset_step: Step | None = None
    reset_unknown: Unknown | None = None
    timestamp_unknown: Unknown | None = None
    out_of_window_unknown: Unknown | None = None
    """Set if steps older than the session window could affect the result."""

    def contains_step(self, earlier: Step) -> Ternary:
        if earlier.end < self.min_end_time or (
            self.reset_step and not is_before(self.reset_step, earlier)
        ):
            return False
        if (
            self.possible_reset_step
            and self.reset_unknown
            and not is_before(self.possible_reset_step, earlier)
        ):
            return self.reset_unknown
        return self.timestamp_unknown or True


UNBOUNDED_WINDOW = LookbackWindow()


class Correlation(Struct, frozen=True):
    """The join condition between a later step and an earlier step."""

    later_key_parts: Sequence[CorrelationKeyPart] = ()
    earlier_key_parts: Sequence[CorrelationKeyPart] = ()
    within_seconds: float | None = None
    since: Selector | None = None
    window_seconds: float | None = None
    """The rule's `window`; `None` for a rule with trace scope."""
    is_sliding: bool = False
    """Whether steps before the window are out of scope, rather than missing evidence."""

    def is_session_within_window(self, context: EvaluationContext, last_step: Step) -> bool:
        """Return whether the window that ends at `last_step` covers the start of the session."""
        window_seconds = self.window_seconds
        return window_seconds is None or not context.exceeds_window(window_seconds * 1e9, last_step)

    def is_trivially_paired(
        self, context: EvaluationContext, later: Selection, earlier: Selection
    ) -> bool:
        """Return whether a linear scan finds a definite match in `earlier` for all of `later`.

        For a few steps, this is faster than a `PredecessorIndex`. `False` is inconclusive.
        """
        if (
            len(later.steps) > _MAX_UNINDEXED_STEPS
            or earlier.unknowns
            or self.since
            or self.within_seconds is not None
        ):
            return False
        for step in later.steps:
            key = compute_correlation_key(context, step, self.later_key_parts)
            if type(key) is Unknown or (
                self.window_seconds is not None
                and not (
                    self.is_session_within_window(context, step)
                    and (not self.is_sliding or context.get_trace(step).clocked)
                )
            ):
                return False
            for candidate in reversed(earlier.steps):
                if (
                    candidate.end < step.start
                    and compute_correlation_key(context, candidate, self.earlier_key_parts) == key
                ):
                    break
            else:
                return False
        return True

    @property
    def argument_names(self) -> list[str] | None:
        """The arguments to show in a message; `None` means all."""
        return [part for part in self.later_key_parts if isinstance(part, str)] or None

    def format_constraint(self) -> str:
        """Return the condition as a message suffix, such as ` with that order_id within 5m`."""
        parts = [
            f"that {later}"
            if isinstance(later, str)
            else f"{_get_source_text(earlier)} equal to {later.source}"
            for later, earlier in zip(self.later_key_parts, self.earlier_key_parts, strict=True)
        ]
        text = f" with {' and '.join(parts)}" if parts else ""
        if self.within_seconds is not None:
            text += f" within {format_duration(self.within_seconds)}"
        return text + (f" since the last {self.since.label}" if self.since else "")


def compute_correlation_key(
    context: EvaluationContext, step: Step, parts: Sequence[CorrelationKeyPart]
) -> CorrelationKey:
    """Return the values of `parts` for `step` as a tuple, or an `Unknown` if one is missing."""
    key: tuple[Hashable, ...] = ()
    args = step.args
    for part in parts:
        if not isinstance(part, str):
            value = part.evaluate_step(context, step)
            if type(value) is Unknown:
                return value
        elif args is not None and part in args:
            value = args[part]
        elif step.kind in ("tool", "approval") and (args is None or step.partial_args):
            return context.placeholder_unknowns.get(id(step)) or build_arguments_unknown(step)
        else:
            return Unknown(step, f"has no argument {part}; name one that both steps have in `same`")
        key += (value if type(value) is str else to_identifier_key(value),)
    return key


class PredecessorIndex:
    """Candidates for the earlier step of a pair, by correlation key and sorted by end time."""

    def __init__(self, correlation: Correlation) -> None:
        self._key_parts = correlation.earlier_key_parts
        self.steps: list[Step] = []
        self.unknowns_by_step_id: dict[int, Unknown] = {}
        self.keys_by_step_id: dict[int, CorrelationKey] = {}
        self.steps_by_key: dict[CorrelationKey, list[Step]] = {}
        self.definite_steps_by_key: dict[CorrelationKey, list[Step]] = {}
        self.keyless_steps: list[Step] = []

    def add_steps(self, context: EvaluationContext, selection: Selection) -> list[Step]:
        """Index the steps of `selection`, and return them sorted by end time."""
        log, steps = context.log, sorted(selection.steps, key=get_end_time)
        for step in steps:
            key = compute_correlation_key(context, step, self._key_parts)
            unknown = selection.unknowns.get(id(step))
            log.set_item(self.keys_by_step_id, id(step), key)
            insert_step(log, self.steps, step)
            if type(key) is Unknown:
                unknown = unknown or key
                insert_step(log, self.keyless_steps, step)
            else:
                insert_step(log, log.get_or_create(self.steps_by_key, key, list), step)
            if unknown:
                log.set_item(self.unknowns_by_step_id, id(step), unknown)
            else:
                insert_step(log, log.get_or_create(self.definite_steps_by_key, key, list), step)
        return steps

    def match_predecessor(self, step: Step, key: CorrelationKey, window: LookbackWindow) -> Ternary:
        """Return whether the indexed `step` pairs with a later step that has `key` and `window`."""
        step_key = self.keys_by_step_id[id(step)]
        if isinstance(key, Unknown):
            return ternary_and(key, window.contains_step(step))
        if step_key != key and type(step_key) is not Unknown:
            return False
        return ternary_and(self.unknowns_by_step_id.get(id(step), True), window.contains_step(step))

    def find_definite_predecessor(
        self, later: Step, key: CorrelationKey, window: LookbackWindow, oldest_first: bool = False
    ) -> Step | None:
        """Return the latest definite match for `later`, or the oldest if `oldest_first`."""
        if type(key) is Unknown or window.timestamp_unknown:
            return None
        min_end_time = window.min_end_time
        if window.possible_reset_step:
            min_end_time = max(min_end_time, window.possible_reset_step.start)
        candidates = self.definite_steps_by_key.get(key, [])
        for step in iter_preceding_steps(
            candidates, later, min_end_time, oldest_first=oldest_first
        ):
            if window is UNBOUNDED_WINDOW or window.contains_step(step) is True:
                return step
        return None

    def iter_possible_predecessors(
        self, later: Step, key: CorrelationKey, window: LookbackWindow
    ) -> Iterator[tuple[Step, Ternary]]:
        """Yield each step that may pair with `later` and its match outcome, latest first."""
        min_end_time = window.min_end_time
        if type(key) is Unknown:
            steps = iter_preceding_steps(self.steps, later, min_end_time)
        else:
            steps = iter_preceding_steps(self.steps_by_key.get(key, []), later, min_end_time)
            if self.keyless_steps:
                keyless_steps = iter_preceding_steps(self.keyless_steps, later, min_end_time)
                steps = iter(heapq.merge(steps, keyless_steps, key=get_end_time, reverse=True))
        for step in steps:
            if outcome := self.match_predecessor(step, key, window):
                yield step, outcome


class WindowResolver:
    """Computes lookback windows from the steps so far that match `since`."""

    def __init__(self, context: EvaluationContext, correlation: Correlation) -> None:
        self._context = context
        self._correlation = correlation
        self._is_unbounded = (
            correlation.within_seconds is None
            and correlation.since is None
            and correlation.window_seconds is None
        )
        self._unknowns: dict[int, Unknown] = {}
        self._resets: list[Step] = []
        self._possible_resets: list[Step] = []

    def add_resets(self) -> Selection:
        """Index and return the steps of the current batch that match `since`."""
        if (since := self._correlation.since) is None:
            return EMPTY_SELECTION
        log, resets = self._context.log, since.select_successful_steps(self._context)
        if log.is_recording and (pending := [s for s in resets.steps if s.end == PENDING_END_TIME]):
            # A running call may fail, and then counts instead of resetting.
            unknowns = {id(step): Unknown(step, "has no result yet") for step in pending}
            resets = Selection(resets.steps, {**resets.unknowns, **unknowns})
        log.add_items(self._unknowns, resets.unknowns)
        for step in sorted(resets.steps, key=get_end_time):
            is_definite = id(step) not in resets.unknowns
            insert_step(log, self._resets if is_definite else self._possible_resets, step)
        return resets

    def resolve_final_window(self) -> LookbackWindow:
        """Return the window of the steps that follow every reset so far."""
        window = LookbackWindow(reset_step=self._resets[-1] if self._resets else None)
        if self._possible_resets:
            window.possible_reset_step = self._possible_resets[-1]
            window.reset_unknown = self._unknowns[id(window.possible_reset_step)]
        return window

    def resolve_window(self, step: Step) -> LookbackWindow:
        if self._is_unbounded:
            return UNBOUNDED_WINDOW
        correlation, window = self._correlation, LookbackWindow()
        if self._resets and (reset := next(iter_preceding_steps(self._resets, step), None)):
            window.reset_step, window.min_end_time = reset, reset.start
        if self._possible_resets and (
            reset := next(iter_preceding_steps(self._possible_resets, step), None)
        ):
            window.possible_reset_step, window.reset_unknown = reset, self._unknowns[id(reset)]
        if correlation.within_seconds is not None:
            # A transcript sorts first in its session, and any of its steps may be in the window.
            follows_transcript = not (correlation.is_sliding or self._context.traces[0].clocked)
            if self._context.get_trace(step).clocked and not follows_transcript:
                within_start = step.start - round(correlation.within_seconds * 1e9)
                window.min_end_time = max(window.min_end_time, within_start)
            else:
                reason = "has no time for `within`; check spans instead"
                window.timestamp_unknown = Unknown(step, reason)
        if correlation.is_sliding and not self._context.get_trace(step).clocked:
            reason = "has no time for the `window` of `scope: user`; check spans instead"
            window.timestamp_unknown = Unknown(step, reason)
        elif correlation.window_seconds is not None:
            window_start = step.start - round(correlation.window_seconds * 1e9)
            if window.min_end_time < window_start:
                window.min_end_time = window_start
                if self._context.has_older_traces:
                    window.out_of_window_unknown = Unknown(step, _OMITTED_TRACES_REASON)
                elif not (
                    correlation.is_sliding
                    or self._context.has_sliding_windows
                    or correlation.is_session_within_window(self._context, step)
                ):
                    duration = format_duration(correlation.window_seconds)
                    reason = f"may depend on a step more than {duration} earlier"
                    reason += "; lengthen the rule's `window`"
                    window.out_of_window_unknown = Unknown(step, reason)
        return window


def _get_source_text(part: CorrelationKeyPart) -> str:
    return part if isinstance(part, str) else part.source
