"""`MaskedHistory`: the incremental form of `resolve_masked_results`."""

from collections.abc import Collection, Iterable, Sequence

from spanwarden.rules.evaluation.evaluator import SessionOptions
from spanwarden.rules.evaluation.history import History, TraceInput
from spanwarden.rules.evaluation.mask_index import MaskIndex
from spanwarden.rules.evaluation.masked_values import withhold_differences
from spanwarden.rules.matching.expression_budget import ExpressionBudget, Sliced
from spanwarden.rules.results import Result, SettleState
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.model import Trajectory, estimate_trajectory_bytes


class MaskedHistory:
    """A `History` of whole traces that withholds the verdicts that a mask makes uncertain.

    From the first possible copy of a secret on, it keeps a second history of the alternative. The
    values of a removed trace remain possible copies.
    """

    def __init__(self, ruleset: RuleSet, rules: Sequence[Rule], options: SessionOptions) -> None:
        self._ruleset = ruleset
        self._index = MaskIndex(ruleset.literals)
        self._history = History(ruleset, rules, options)
        self._alternative = History(ruleset, rules, options)
        self._has_alternative = False
        self._inputs: dict[str, TraceInput] = {}
        self._input_bytes = 0
        self._replaced_traces: dict[str, Trajectory] = {}
        """The traces that differ in the alternative."""
        self._revised_ids: Collection[str] = ()
        """The traces whose alternative the last update changed."""

    @property
    def size_bytes(self) -> int:
        # The second history shares the content of the first, which is about half of its size.
        history_bytes = self._history.size_bytes + self._alternative.size_bytes // 2
        return history_bytes + self._input_bytes + self._index.size_bytes

    def __contains__(self, trace_id: str) -> bool:
        return trace_id in self._inputs

    def update_traces(
        self,
        inputs: Iterable[TraceInput],
        removed_ids: Collection[str] = (),
        budget: ExpressionBudget | None = None,
    ) -> Sliced[set[str]]:
        """See `History.update_traces`."""
        added = {item[0].trace_id: item for item in inputs}
        for trace_id in (*removed_ids, *added):
            self._replaced_traces.pop(trace_id, None)
            if previous := self._inputs.pop(trace_id, None):
                self._input_bytes -= estimate_trajectory_bytes(previous[0])
        self._inputs |= added
        traces = [trace for trace, _ in added.values()]
        self._input_bytes += sum(map(estimate_trajectory_bytes, traces))
        trace_ids = yield from self._history.update_traces(added.values(), removed_ids, budget)
        was_over_limit = self._index.is_over_limit
        changed_ids = yield from self._index.add_traces(traces, budget)
        if self._index.is_over_limit:
            self._revised_ids = () if was_over_limit else self._inputs.keys()
        else:
            self._revised_ids = yield from self._replace_copies({*changed_ids, *added}, budget)
            stale_ids: Iterable[str] = {*self._revised_ids, *added}
            if self._replaced_traces and not self._has_alternative:
                self._has_alternative, stale_ids, removed_ids = True, self._inputs, ()
            if self._has_alternative:
                trace_ids |= yield from self._alternative.update_traces(
                    map(self._get_alternative_input, stale_ids), removed_ids, budget
                )
        return trace_ids.union(self._revised_ids)

    def advance_settle_state(self, trace_id: str, settle_state: SettleState) -> bool:
        if is_advanced := self._history.advance_settle_state(trace_id, settle_state):
            self._alternative.advance_settle_state(trace_id, settle_state)
            self._inputs[trace_id] = self._inputs[trace_id][0], settle_state
        return is_advanced

    def resolve_sparse_results(self, trace_id: str) -> list[Result]:
        results = self._history.resolve_sparse_results(trace_id)
        if self._index.is_over_limit:
            return withhold_differences(results, None, self._ruleset)
        if not self._has_alternative:
            return results
        others = self._alternative.resolve_sparse_results(trace_id)
        return withhold_differences(results, others, self._ruleset)

    def may_have_new_results(self, trace_id: str, previous: list[Result]) -> bool:
        if not (self._has_alternative or self._index.is_over_limit):
            return self._history.may_have_new_results(trace_id, previous)
        if trace_id in self._revised_ids:
            return self.compute_turn_results(self._inputs[trace_id][0]) != previous
        return self._history.may_have_new_results(
            trace_id, previous, self.resolve_sparse_results(trace_id)
        )

    def compute_turn_results(
        self, trace: Trajectory, budget: ExpressionBudget | None = None
    ) -> list[Result]:
        results = self._history.compute_turn_results(trace, budget)
        if self._index.is_over_limit:
            return withhold_differences(results, None, self._ruleset)
        if not self._has_alternative:
            return results
        alternative = self._replaced_traces.get(trace.trace_id, trace)
        others = self._alternative.compute_turn_results(alternative, budget)
        return withhold_differences(results, others, self._ruleset)

    def _replace_copies(
        self, trace_ids: set[str], budget: ExpressionBudget | None
    ) -> Sliced[set[str]]:
        """Update the alternatives of `trace_ids`, and return the ids of those that changed."""
        revised_ids = set()
        for trace_id in trace_ids & self._inputs.keys():
            trace = self._inputs[trace_id][0]
            previous = self._replaced_traces.pop(trace_id, trace)
            if (replaced := self._index.replace_copies(trace)) is not trace:
                self._replaced_traces[trace_id] = replaced
            if replaced != previous:
                revised_ids.add(trace_id)
            if budget and budget.is_slice_over():
                yield
        return revised_ids

    def _get_alternative_input(self, trace_id: str) -> TraceInput:
        trace, settle_state = self._inputs[trace_id]
        return self._replaced_traces.get(trace_id, trace), settle_state
