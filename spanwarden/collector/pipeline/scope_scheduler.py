"""Runs the updates of sessions and users in time slices, and one at a time for each group."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.ruleset_cache import RuleSetCache
from spanwarden.collector.pipeline.scheduler import SettlePolicy
from spanwarden.collector.pipeline.scope_evaluation import ResultsByTrace, ScopeUpdate
from spanwarden.collector.pipeline.scope_group import ScopeGroup
from spanwarden.collector.pipeline.scope_index import ScopeIndex
from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.evaluation.evaluator import compute_pending_results
from spanwarden.rules.evaluation.verdicts import keep_previous_failures
from spanwarden.rules.matching.expression_budget import ExpressionBudget, Sliced

type TracesByGroup = dict[ScopeGroup, list[TraceState]]

# Multiples of the user lookback. The margins cover overlapping traces and late traces.
_REQUIRED_LOOKBACKS, _LOADED_LOOKBACKS = 1.5, 2


@dataclass(slots=True)
class _Task:
    update: ScopeUpdate
    computation: Sliced[ResultsByTrace]
    queued_traces: dict[TraceState, bool] = field(default_factory=dict)
    """The traces that changed after `update` began, each with whether it was assembled."""


class ScopeScheduler:
    """Evaluates changes to groups. The changed traces of a suspended group get pending results."""

    def __init__(
        self,
        policy: SettlePolicy,
        scopes: ScopeIndex,
        rulesets: RuleSetCache,
        limits: PipelineLimits,
    ) -> None:
        self.groups_by_waiting_trace: dict[TraceState, set[ScopeGroup]] = {}
        """The traces that await a suspended update. They must stay in the cache."""
        self._policy = policy
        self._scopes = scopes
        self._rulesets = rulesets
        self._limits = limits
        self._tasks: dict[ScopeGroup, _Task] = {}
        """The suspended updates, the longest waiting first."""

    def evaluate_changes(
        self, changes: TracesByGroup, assembled_traces: Collection[TraceState], now: float
    ) -> ResultsByTrace:
        """Return the results of the traces in `changes`, and of the others that they affect."""
        results_by_trace: ResultsByTrace = {}
        for group in changes.keys() & self._tasks.keys():
            queued_traces, traces = self._tasks[group].queued_traces, changes.pop(group)
            for trace in traces:
                queued_traces[trace] = queued_traces.get(trace) or trace in assembled_traces
            results_by_trace |= self._suspend_traces(group, traces, now)
        self._scopes.load_members(dict(self._iter_groups_to_load(changes)))
        self._scopes.prefetch_members(changes)
        for group in changes:
            self._scopes.pin_group(group)
        limits = self._limits
        for group, traces in changes.items():
            span_count = sum([trace.header.spans for trace in traces])
            slice_seconds = limits.get_first_slice_seconds(span_count, len(traces), len(changes))
            budget = ExpressionBudget(slice_seconds, limits.max_expression_seconds)
            update = ScopeUpdate(
                group,
                traces,
                assembled_traces,
                self._scopes,
                self._rulesets,
                self._policy,
                limits,
                budget,
                now,
            )
            if (results := self._run_slice(_Task(update, update.compute_results()))) is None:
                results = self._suspend_traces(group, traces, now)
            results_by_trace |= results
        return results_by_trace

    def resume_updates(self, now: float) -> Iterator[tuple[ScopeGroup, ResultsByTrace]]:
        """Continue the suspended updates for one slice, and yield the results of each that ends.

        The results include each trace that no longer waits for the group.
        """
        deadline = time.thread_time() + self._limits.expression_slice_seconds
        while self._tasks:
            group = next(iter(self._tasks))
            task = self._tasks.pop(group)
            update = task.update
            update.now = now
            span_count = max(trace.header.spans for trace in update.changed_traces)
            update.budget.start_slice(self._limits.get_slice_seconds(span_count))
            if (results := self._run_slice(task)) is not None:
                yield group, self._finish_task(task, results, now)
            if time.thread_time() >= deadline:
                break

    def _run_slice(self, task: _Task) -> ResultsByTrace | None:
        """Return the results of `task`, or suspend it and return `None`."""
        try:
            next(task.computation)
        except StopIteration as stop:
            self._scopes.record_use(task.update.group)
            results: ResultsByTrace = stop.value
            return results
        self._tasks[task.update.group] = task
        return None

    def _finish_task(self, task: _Task, results: ResultsByTrace, now: float) -> ResultsByTrace:
        """Release the traces of `task`, and start the update for those that it has queued."""
        group, queued_traces = task.update.group, task.queued_traces
        waiting_traces = {*task.update.changed_traces, *queued_traces}
        for trace in waiting_traces:
            self.groups_by_waiting_trace[trace].remove(group)
            if not self.groups_by_waiting_trace[trace]:
                del self.groups_by_waiting_trace[trace]
        results = {trace: each for trace, each in results.items() if trace not in queued_traces}
        if queued_traces:
            assembled_traces = set(filter(queued_traces.get, queued_traces))
            changes = {self._scopes.get_or_create_group(group.scope_id): list(queued_traces)}
            results |= self.evaluate_changes(changes, assembled_traces, now)
        for trace in waiting_traces - results.keys():
            results[trace] = group.get_view(trace.rules).index.select_results(trace.results)
        return results

    def _suspend_traces(
        self, group: ScopeGroup, traces: list[TraceState], now: float
    ) -> ResultsByTrace:
        """Make `traces` wait for `group`, and return the pending results of its members."""
        results_by_trace, limits = {}, self._limits
        budget = ExpressionBudget(limits.expression_slice_seconds / len(traces), math.inf)
        for trace in traces:
            self.groups_by_waiting_trace.setdefault(trace, set()).add(group)
            if group.scope_id in trace.scope_ids:
                budget.start_slice()
                rules, state = (
                    group.get_view(trace.rules),
                    self._policy.get_settle_state(trace, now),
                )
                results = compute_pending_results(trace.get_trajectory(), rules, state, budget)
                results_by_trace[trace] = keep_previous_failures(results, trace.results)
        return results_by_trace

    def _iter_groups_to_load(self, changes: TracesByGroup) -> Iterator[tuple[ScopeGroup, float]]:
        """Yield each group that needs other members, with the end time to load them from."""
        user_lookback = (self._rulesets.user_lookback_seconds or 0.0) * 1e9
        for group, traces in changes.items():
            lookback = user_lookback if group.scope_id[0] == "user" else math.inf
            start_time = min(trace.header.run.start for trace in traces)
            is_covered = group.min_end_time <= start_time - _REQUIRED_LOOKBACKS * lookback
            # A truncated group is complete again once the window has moved past its gap.
            if not group.is_loaded or is_covered == group.is_truncated:
                yield group, start_time - _LOADED_LOOKBACKS * lookback
