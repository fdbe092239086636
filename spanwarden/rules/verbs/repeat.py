"""`repeat`: a maximum on identical calls, or on consecutive copies of a block of calls."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from spanwarden.rules.expressions.json_values import parse_result, to_canonical_key
from spanwarden.rules.expressions.patterns import GlobSet
from spanwarden.rules.matching.aggregation import (
    WindowAggregate,
    exclude_reset_steps,
)
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.correlation import Correlation
from spanwarden.rules.matching.findings import (
    Explanation,
    Finding,
    PossibleViolation,
    Unknown,
    Violation,
    build_arguments_unknown,
    build_text_unknown,
    build_tool_name_unknown,
)
from spanwarden.rules.matching.running_total import (
    ANY_GROUP,
    MAX_RELATED_STEPS,
    AggregateEntry,
    ExactNumber,
)
from spanwarden.rules.matching.selectors import Selection, Selector, can_evaluate_before_call
from spanwarden.rules.matching.step_formatter import describe_step, format_step_reference
from spanwarden.rules.verbs import ReplayRequiredError, VerbState, VerbTraits
from spanwarden.traces.model import Step
from spanwarden.util.formatting import truncate_text

_MAX_PAIRWISE_CALLS = 12
"""Up to this count, pairwise comparison is faster than computing a key for each call."""
_MAX_REFERENCES_SHOWN = 5


class Repeat:
    def __init__(
        self,
        subject: Selector,
        maximum: int,
        correlation: Correlation,
        *,
        ignore: GlobSet | None,
        same_result: bool,
        cycle: int | None,
    ) -> None:
        self.subject = subject
        self.traits = VerbTraits(
            denial_advice="Do not repeat the call; use the earlier result or try another approach.",
            is_decidable_before_call=not same_result and can_evaluate_before_call(subject),
            reads_text=same_result,
            is_trivially_satisfied=self._is_trivially_satisfied,
        )
        self.maximum = maximum
        self.correlation = correlation
        self._ignored_names = ignore
        self.reads_arguments = not (ignore and ignore.matches_all)
        self.same_result = same_result
        self.max_cycle_length = cycle

    def create_state(self, context: EvaluationContext) -> VerbState:
        return _RepeatState(self, context)

    def _is_trivially_satisfied(self, context: EvaluationContext, selection: Selection) -> bool:
        if (
            self.correlation.window_seconds is not None
            and not self.correlation.is_session_within_window(context, selection.steps[-1])
        ):
            return False
        maximum = self.maximum
        if context.calls_by_tool is None:
            return len(selection.steps) <= maximum and not any(
                id(step) in context.placeholder_unknowns for step in selection.steps
            )
        # Including the unselected calls of a tool can only overestimate its duplicates.
        for calls in context.calls_by_tool.values():
            if len(calls) <= maximum or not self.subject.tools.matches_by_name[calls[0].name]:
                continue
            is_pairwise, distinct_args = len(calls) <= _MAX_PAIRWISE_CALLS, []
            for call in calls:
                if (args := call.args) is None or call.partial_args:
                    return False
                if self._ignored_names:
                    args = self.get_compared_arguments(call)
                if not (is_pairwise and args in distinct_args):
                    distinct_args.append(args)
            distinct = distinct_args if is_pairwise else set(map(to_canonical_key, distinct_args))
            if len(calls) - len(distinct) >= maximum:
                return False
        return True

    def get_compared_arguments(self, call: Step) -> dict[str, Any]:
        args = call.args or {}
        if self._ignored_names is None:
            return args
        is_ignored = self._ignored_names.matches_by_name
        return {name: value for name, value in args.items() if not is_ignored[name]}

    def explain_repeat(
        self,
        context: EvaluationContext,
        entry: AggregateEntry,
        count: ExactNumber,
        counted_steps: list[Step],
    ) -> Explanation:
        step = entry.step
        related_steps = [other for other in counted_steps if other is not step]
        equality = "equal arguments and results" if self.same_result else "equal arguments"
        references = ", ".join(
            format_step_reference(context, other, step)
            for other in related_steps[:_MAX_REFERENCES_SHOWN]
        )
        ellipsis = ", …" if len(related_steps) > _MAX_REFERENCES_SHOWN else ""
        message = (
            f"{describe_step(context, step)} makes {count} calls "
            f"with {equality}{self.correlation.format_constraint()}, "
            f"over the limit of {self.maximum}; see also {references}{ellipsis}"
        )
        return Explanation(message, related_steps)

    def explain_cycle(
        self,
        context: EvaluationContext,
        entries: Sequence[AggregateEntry],
        first_index: int,
        last_index: int,
        block_length: int,
    ) -> Explanation:
        steps = [entry.step for entry in entries[first_index : last_index + 1]]
        block = truncate_text(" > ".join(str(step.name) for step in steps[:block_length]), 200)
        start = format_step_reference(context, steps[0], steps[-1])
        message = (
            f"{describe_step(context, steps[-1])} ends {self.maximum + 1} copies in a row "
            f"of {block} from {start}, over the limit of {self.maximum}"
        )
        return Explanation(message, steps[:-1][:MAX_RELATED_STEPS])


class _ToolEvidence(NamedTuple):
    """The properties of all selected calls of one tool that determine which may be equal."""

    argument_names: frozenset[str] | None = None
    has_mixed_names: bool = False
    """Partial arguments distinguish calls only if all calls have the same argument names."""
    has_partial_args: bool = False
    has_missing_results: bool = False


_NO_EVIDENCE = _ToolEvidence()


class _RepeatState:
    def __init__(self, verb: Repeat, context: EvaluationContext) -> None:
        self._verb = verb
        self._aggregate = WindowAggregate(
            context, verb.maximum, verb.correlation, verb.explain_repeat
        )
        self._evidence_by_tool: dict[str | None, _ToolEvidence] = {}
        self._entries: list[AggregateEntry] = []
        streaks = [0] * ((verb.max_cycle_length or 0) + 1)
        self._streaks = streaks, streaks
        self._cycle_unknowns: tuple[Unknown | None, Unknown | None] = None, None

    def evaluate_steps(self, context: EvaluationContext, selection: Selection) -> Iterable[Finding]:
        selection = exclude_reset_steps(selection, self._aggregate.windows)
        if not selection.steps:
            return ()
        entries = self._build_entries(context, selection)
        if self._verb.max_cycle_length:
            return self._find_cycles(context, entries, self._verb.max_cycle_length)
        return self._aggregate.find_limit_violations(context, entries)

    def _update_tool_evidence(self, context: EvaluationContext, steps: list[Step]) -> None:
        """Add `steps`. Raises `ReplayRequiredError` if they change the keys of earlier entries."""
        verb = self._verb
        updates: dict[str | None, _ToolEvidence] = {}
        if not (context.log.is_recording or verb.same_result or any(s.partial_args for s in steps)):
            return
        for step in steps:
            previous = self._evidence_by_tool.get(step.name)
            accumulated = updates.get(step.name) or previous or _NO_EVIDENCE
            names = accumulated.argument_names
            if step.args is not None:
                names = frozenset(verb.get_compared_arguments(step))
            evidence = updates[step.name] = _ToolEvidence(
                names,
                accumulated.has_mixed_names or accumulated.argument_names not in (None, names),
                accumulated.has_partial_args or step.partial_args,
                accumulated.has_missing_results
                or (verb.same_result and (step.text is None or step.partial_text)),
            )
            if previous and (
                evidence.has_missing_results != previous.has_missing_results
                or (
                    previous.has_partial_args
                    and evidence.has_mixed_names != previous.has_mixed_names
                )
            ):
                raise ReplayRequiredError
        context.log.add_items(self._evidence_by_tool, updates)

    def _build_entries(
        self, context: EvaluationContext, selection: Selection
    ) -> list[AggregateEntry]:
        steps, unknowns = selection.steps, selection.unknowns
        self._update_tool_evidence(context, steps)
        entries = []
        for step in steps:
            entry = AggregateEntry(step, unknown=unknowns.get(id(step)), partition_key=step.name)
            arguments_key = to_canonical_key(self._verb.get_compared_arguments(step))
            entry.group_key = entry.coarse_group_key = arguments_key
            if self._verb.reads_arguments and (step.args is None or step.partial_args):
                entry.unknown = entry.unknown or build_arguments_unknown(step)
                if step.args is None or self._evidence_by_tool[step.name].has_mixed_names:
                    entry.coarse_group_key = ANY_GROUP
            if self._verb.same_result and (step.text is None or step.partial_text):
                entry.unknown = entry.unknown or build_text_unknown(step)
            elif self._verb.same_result:
                result_key = to_canonical_key(parse_result(step.text or ""))
                entry.group_key = arguments_key, result_key
                if not self._evidence_by_tool[step.name].has_missing_results:
                    entry.partition_key = step.name, result_key
            if step.name is None or id(step) in context.placeholder_unknowns:
                unknown = context.placeholder_unknowns.get(id(step), build_tool_name_unknown(step))
                entry.unknown = entry.amount_unknown = unknown
            entries.append(entry)
        return entries

    def _find_cycles(
        self, context: EvaluationContext, new_entries: Sequence[AggregateEntry], max_length: int
    ) -> Iterator[Finding]:
        """Yield a finding for each entry that completes too many consecutive copies of a block.

        For each block length up to `max_length`, a streak counts the consecutive entries that
        equal the entry one block earlier.
        """
        log, entries = context.log, self._entries
        definite_streaks, possible_streaks = map(list, self._streaks)
        last_unknown, membership_unknown = self._cycle_unknowns
        for index, entry in enumerate(new_entries, len(entries)):
            log.append_item(entries, entry)
            step, window = entry.step, self._aggregate.windows.resolve_window(entry.step)
            last_unknown = entry.unknown or last_unknown
            # A call that may not belong to the sequence could hide a cycle of any alignment.
            if entry.unknown and self._verb.subject.match_step(context, step) is not True:
                membership_unknown = entry.unknown
            unknown = (
                entry.amount_unknown
                or window.out_of_window_unknown
                or (index >= self._verb.maximum and membership_unknown)
            )
            finding: Finding | None = PossibleViolation(step, unknown) if unknown else None
            for length in range(min(max_length, index), 0, -1):
                is_equal = _compare_entries(entry, entries[index - length])
                definite_streaks[length] = definite_streaks[length] + 1 if is_equal is True else 0
                possible_streaks[length] = 0 if is_equal is False else possible_streaks[length] + 1
                if possible_streaks[length] < length * self._verb.maximum:
                    continue
                first_index = index + 1 - length * (self._verb.maximum + 1)
                in_window = window.contains_step(entries[first_index].step)
                if in_window is True and definite_streaks[length] >= length * self._verb.maximum:
                    explain = partial(
                        self._verb.explain_cycle, context, entries, first_index, index, length
                    )
                    finding = Violation(step, explain, "earlier")
                elif in_window and not finding:
                    cause = in_window if isinstance(in_window, Unknown) else last_unknown
                    finding = PossibleViolation(step, cause) if cause else None
            if finding:
                yield finding
        log.set_attribute(self, "_streaks", (definite_streaks, possible_streaks))
        log.set_attribute(self, "_cycle_unknowns", (last_unknown, membership_unknown))


def _compare_entries(first: AggregateEntry, second: AggregateEntry) -> bool | None:
    """Return whether `first` and `second` are identical calls, or `None` if that is unknown."""
    if first.partition_key != second.partition_key:
        return False
    if not (first.unknown or second.unknown):
        return first.group_key == second.group_key
    coarse_keys = first.coarse_group_key, second.coarse_group_key
    return None if ANY_GROUP in coarse_keys or coarse_keys[0] == coarse_keys[1] else False
