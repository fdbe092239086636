"""`HistoryState`: applies batches of segments to the state of rules, and rolls them back."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import batched
from operator import attrgetter

from msgspec import Struct

from spanwarden.rules.evaluation.history_plan import HistoryPlan
from spanwarden.rules.evaluation.progress import RuleProgress
from spanwarden.rules.evaluation.segments import HistoryContext, Segment
from spanwarden.rules.matching.expression_budget import (
    BudgetExceededError,
    ExpressionBudget,
    Sliced,
    retry_in_slices,
)
from spanwarden.rules.matching.undo_log import UndoRecord, roll_back
from spanwarden.rules.ruleset import Rule
from spanwarden.rules.verbs import ReplayRequiredError
from spanwarden.traces.model import Step

_MAX_UNFILTERED_RULES = 4
"""Up to this count, advancing every active rule is cheaper than finding the readers of a batch."""
_MERGED_BATCH_COUNT = 16
_get_sort_key = attrgetter("start", "trace_id", "sequence_number")


class _Batch(Struct):
    """Segments whose steps interleave, and which the verbs therefore consume together."""

    segments: list[Segment]
    last_start: int
    undo_records: list[UndoRecord] | None = None
    revised_trace_ids: Collection[str] = ()
    """The earlier traces whose findings this batch changed."""
    state_bytes: int = 0
    """The estimated size of the state that this batch added."""


class HistoryState:
    """The applied batches, and the progress over them of each rule that a segment has triggered."""

    def __init__(
        self, plan: HistoryPlan, create_context: Callable[[], HistoryContext], max_undo_batches: int
    ) -> None:
        self.progress_by_rule: dict[Rule, RuleProgress] = {}
        self._plan = plan
        self._create_context = create_context
        self._max_undo_batches = max_undo_batches
        self._clear_state()

    def replace_segments(
        self, removed: Collection[Segment], added: list[Segment], budget: ExpressionBudget | None
    ) -> Sliced[set[str]]:
        """Replay from the earliest change, and return the ids of the affected traces."""
        start = min([segment.start for segment in (*removed, *added)])
        batches, segments = self._batches, list(added)
        trace_ids: set[str] = set()
        while batches and batches[-1].last_start >= start:
            batch = batches.pop()
            segments += [segment for segment in batch.segments if segment not in removed]
            trace_ids.update(batch.revised_trace_ids)
            if batches is not self._batches:
                continue
            if batch.undo_records is None:
                # This batch and all earlier ones remain in the state, so the state is discarded.
                self._clear_state()
            else:
                roll_back(batch.undo_records)
                self.size_bytes -= batch.state_bytes
        if len(self.progress_by_rule) < len(self._plan.rules):
            yield from self._activate_rules(added, budget)
        for batch in batches if batches is not self._batches else ():
            yield from self._apply_batch(batch, budget)
        new_batches = _group_into_batches(segments)
        if (final_count := len(new_batches) - self._max_undo_batches) > 1:
            # These will have no undo records, and larger batches cost less for each step.
            groups = batched(new_batches[:final_count], _MERGED_BATCH_COUNT, strict=False)
            new_batches[:final_count] = map(_merge_batches, groups)
        for batch in new_batches:
            applied = yield from self._apply_batch(batch, budget)
            trace_ids.update(
                [each.trace_id for each in applied.segments], applied.revised_trace_ids
            )
        return trace_ids

    def _clear_state(self) -> None:
        self.context = context = self._create_context()
        self.progress_by_rule = {
            rule: RuleProgress(rule, context) for rule in self.progress_by_rule
        }
        self.size_bytes = 0
        self._batches: list[_Batch] = []
        self._batch_indexes_by_tool: dict[str, list[int]] = {}

    def _activate_rules(
        self, segments: list[Segment], budget: ExpressionBudget | None
    ) -> Sliced[None]:
        """Create the progress of the rules that `segments` are the first to trigger.

        The earlier batches have none of their subject steps, so they yield no finding.
        """
        for rule in [rule for segment in segments for rule in segment.triggered_rules]:
            if rule in self.progress_by_rule:
                continue
            progress = self.progress_by_rule[rule] = RuleProgress(rule, self.context)
            for batch in self._find_batches_to_read(rule):
                yield from retry_in_slices(
                    budget, partial(self._backfill_progress, progress, batch, budget)
                )
                if budget and budget.is_slice_over():
                    yield

    def _find_batches_to_read(self, rule: Rule) -> Sequence[_Batch]:
        if rule in self._plan.readers.unindexed_rules:
            return self._batches
        # A batch with an unnamed call or a placeholder is absent, because it activates every rule.
        indexes = {
            index
            for tool, tool_indexes in self._batch_indexes_by_tool.items()
            if rule in self._plan.readers.rules_by_tool[tool]
            for index in tool_indexes
        }
        return [self._batches[index] for index in sorted(indexes)]

    def _backfill_progress(
        self, progress: RuleProgress, batch: _Batch, budget: ExpressionBudget | None
    ) -> None:
        """Advance `progress` alone by `batch`, which the other rules have already consumed."""
        records = self.context.log.begin_batch()
        self.context.select_batch(batch.segments)
        self._advance_rules([progress], batch, budget)
        if batch.undo_records is not None:
            batch.undo_records += records

    def _apply_batch(self, batch: _Batch, budget: ExpressionBudget | None) -> Sliced[_Batch]:
        """Advance the rules by `batch`. Returns it, merged with all earlier ones after a replay."""
        while True:
            context, log = self.context, self.context.log
            batch.undo_records, batch.state_bytes = log.begin_batch(), 0
            context.load_batch(batch.segments)
            if len(self.progress_by_rule) < len(self._plan.rules):
                for tool in context.calls_by_tool or ():
                    indexes = log.get_or_create(self._batch_indexes_by_tool, tool, list)
                    log.append_item(indexes, len(self._batches))
            try:
                steps = self._advance_rules(self._find_readers(), batch, budget)
                break
            except BudgetExceededError:
                yield
            except ReplayRequiredError:
                batch = _merge_batches([*self._batches, batch])
                self._clear_state()
        batch.revised_trace_ids = {context.get_trace(s).trace_id for s in steps} if steps else ()
        self._batches.append(batch)
        if len(self._batches) > self._max_undo_batches:
            self._batches[-self._max_undo_batches - 1].undo_records = None
        if budget and budget.is_slice_over():
            yield
        return batch

    def _find_readers(self) -> Iterable[RuleProgress]:
        """Return the progress of the active rules that may select a step of the current batch."""
        active, readers = self.progress_by_rule, self._plan.readers
        if len(active) <= _MAX_UNFILTERED_RULES or self.context.calls_by_tool is None:
            return active.values()
        rules = active.keys() & readers.unindexed_rules
        for tool in self.context.calls_by_tool:
            rules |= active.keys() & readers.rules_by_tool[tool]
        return map(active.__getitem__, rules)

    def _advance_rules(
        self, progresses: Iterable[RuleProgress], batch: _Batch, budget: ExpressionBudget | None
    ) -> list[Step]:
        """Return the revised steps. On `BudgetExceededError`, roll back to `begin_batch`."""
        log, revised_steps = self.context.log, list[Step]()
        try:
            for progress in progresses:
                revised_steps += progress.advance_state(budget)
        except BudgetExceededError:
            roll_back(log.records)
            raise
        added_bytes = log.estimate_added_bytes()
        batch.state_bytes += added_bytes
        self.size_bytes += added_bytes
        return revised_steps


def _merge_batches(batches: Sequence[_Batch]) -> _Batch:
    return _Batch(
        [segment for batch in batches for segment in batch.segments], batches[-1].last_start
    )


def _group_into_batches(segments: Iterable[Segment]) -> list[_Batch]:
    """Return the smallest batches such that each starts after all steps of the previous one."""
    batches: list[_Batch] = []
    for segment in sorted(segments, key=_get_sort_key):
        if batches and segment.start <= batches[-1].last_start:
            batches[-1].segments.append(segment)
            batches[-1].last_start = max(batches[-1].last_start, segment.last_start)
        else:
            batches.append(_Batch([segment], segment.last_start))
    return batches
