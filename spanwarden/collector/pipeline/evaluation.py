"""Evaluation of changed traces and of the other traces of their sessions and users."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from spanwarden.collector.pipeline.fragments import find_fragment_violations
from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.ruleset_cache import RuleSetCache
from spanwarden.collector.pipeline.scheduler import SettlePolicy
from spanwarden.collector.pipeline.scope_evaluation import ResultsByTrace
from spanwarden.collector.pipeline.scope_index import ScopeIndex
from spanwarden.collector.pipeline.scope_scheduler import ScopeScheduler, TracesByGroup
from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.evaluation.evaluator import (
    DEFAULT_OPTIONS,
    compute_session_results,
    compute_sparse_results,
    measure_rule_costs,
    needs_session_context,
)
from spanwarden.rules.evaluation.verdicts import keep_previous_failures
from spanwarden.rules.matching.expression_budget import ExpressionBudget
from spanwarden.rules.results import Result, SettleState
from spanwarden.rules.ruleset import RuleSet
from spanwarden.rules.scope_keys import SharedScope
from spanwarden.storage.trace_repository import ScopeId
from spanwarden.traces.model import Trajectory
from spanwarden.traces.normalization.span import NormalizedSpan

# Without session rules, earlier turns are loaded only to add a hint to a failure message.
_MAX_TURNS_FOR_HINT = 50
_MIN_SPANS_FOR_THROTTLING = 200
_ESTIMATED_SPANS_PER_TURN = 20
# Reassembling a span takes about 5% of this delay, which bounds the CPU usage of one trace.
_THROTTLE_SECONDS_PER_SPAN = 2e-4
_EVALUATIONS_PER_CPU_SAMPLE = 499


class _SlicedEvaluation(NamedTuple):
    trajectory: Trajectory
    settle_state: SettleState
    budget: ExpressionBudget


class TraceEvaluator:
    """Computes results without modifying traces.

    `record_cpu_sample` receives a rule id and the CPU seconds of one sampled evaluation.
    """

    def __init__(
        self,
        policy: SettlePolicy,
        scopes: ScopeIndex,
        rulesets: RuleSetCache,
        limits: PipelineLimits,
        record_cpu_sample: Callable[[str, float], None],
    ) -> None:
        self._policy = policy
        self._scopes = scopes
        self._limits = limits
        self._rulesets = rulesets
        self._record_cpu_sample = record_cpu_sample
        self._evaluation_count = 0
        self.suspended_traces: dict[TraceState, _SlicedEvaluation] = {}
        """The traces whose next evaluation continues their last one, the longest waiting first."""
        self._scheduler = ScopeScheduler(policy, scopes, rulesets, limits)
        self.waiting_traces = self._scheduler.groups_by_waiting_trace.keys()
        """The traces that await `resume_scope_updates`. They must stay in the cache."""

    def is_suspended(self, trace: TraceState) -> bool:
        return trace in self.suspended_traces or trace in self.waiting_traces

    def get_earliest_evaluation_time(self, trace: TraceState) -> float:
        """Return the time before which `trace` must not be evaluated again.

        Throttling large traces and replayed scopes keeps the total work linear in their span count.
        """
        span_count = trace.header.spans
        for scope_id in trace.scope_ids:
            span_count += _ESTIMATED_SPANS_PER_TURN * self._scopes.groups[scope_id].replayed_count
        if span_count < _MIN_SPANS_FOR_THROTTLING or 4 * len(trace.new_spans) >= span_count:
            return 0.0
        throttle_end_time = trace.evaluated_at + span_count * _THROTTLE_SECONDS_PER_SPAN
        return min(throttle_end_time, self._policy.get_settle_time(trace))

    def has_new_violation(self, trace: TraceState, spans: list[NormalizedSpan]) -> bool:
        """Return whether `spans` violate a single-step rule that `trace` does not fail yet."""
        violations = find_fragment_violations(
            trace.header, spans, trace.rules, self._rulesets.reader
        )
        failed_rules = {result.rule for result in trace.results if result.verdict == "fail"}
        return bool(violations.keys() - failed_rules)

    def evaluate_traces(
        self, traces: list[TraceState], assembled_traces: Collection[TraceState], now: float
    ) -> Iterator[tuple[TraceState, list[Result]]]:
        """Yield sparse results for `traces`, and for the traces of their scopes that they affect.

        Those that are not in `assembled_traces` have the same steps as at their last evaluation.
        """
        self._scopes.index_users_if_needed()
        departures = self._scopes.pop_departures()
        has_user_rules = self._rulesets.user_lookback_seconds is not None
        session_results: ResultsByTrace = {}
        user_results: ResultsByTrace = {}
        if self._rulesets.has_session_rules:
            changes = self._group_changes("session", traces, departures)
            session_results = self._scheduler.evaluate_changes(changes, assembled_traces, now)
        if has_user_rules:
            changes = self._group_changes("user", traces, departures)
            user_results = self._scheduler.evaluate_changes(changes, assembled_traces, now)
        hinted_traces = []
        for trace in traces:
            self._sample_cpu_time(trace)
            evaluation, rules = self.suspended_traces.pop(trace, None), trace.rules
            lacks_user_results = has_user_rules and trace not in user_results
            if trace in session_results:
                if lacks_user_results:
                    user_results[trace] = self._evaluate_slice(
                        trace, rules.user_view, evaluation, len(traces), now
                    )
                continue
            view = rules if lacks_user_results else rules.session_view
            results = self._evaluate_slice(trace, view, evaluation, len(traces), now)
            if lacks_user_results:
                results, user_results[trace] = _split_results(results, rules)
            session_results[trace] = results
            if (
                trace.scope_ids
                and trace not in self.suspended_traces
                and needs_session_context(results, rules)
            ):
                hinted_traces.append(trace)
        if hinted_traces:
            for trace, hinted_results in self._add_session_hints(hinted_traces, now).items():
                failures = {each.rule: each for each in hinted_results if each.verdict == "fail"}
                session_results[trace] = [failures.get(r.rule, r) for r in session_results[trace]]
        if self._rulesets.user_lookback_seconds is None:
            yield from session_results.items()
            return
        for trace in session_results | user_results:
            yield trace, _merge_results(trace, session_results.get(trace), user_results.get(trace))

    def resume_scope_updates(self, now: float) -> Iterator[list[tuple[TraceState, list[Result]]]]:
        """Give the suspended sessions and users a time slice. Apply each item before the next."""
        for group, results_by_trace in self._scheduler.resume_updates(now):
            is_session = group.scope_id[0] == "session"
            yield [
                (
                    trace,
                    _merge_results(trace, *((results, None) if is_session else (None, results))),
                )
                for trace, results in results_by_trace.items()
            ]

    def _evaluate_slice(
        self,
        trace: TraceState,
        rules: RuleSet,
        evaluation: _SlicedEvaluation | None,
        peer_count: int,
        now: float,
    ) -> list[Result]:
        """Evaluate `trace` alone for one time slice. Continue `evaluation` if it still applies."""
        trajectory, limits = trace.get_trajectory(), self._limits
        if evaluation and evaluation.trajectory is trajectory:
            _, settle_state, budget = evaluation
            budget.start_slice(limits.get_slice_seconds(trajectory.spans))
        else:
            settle_state = self._policy.get_settle_state(trace, now)
            slice_seconds = limits.get_first_slice_seconds(trajectory.spans, 1, peer_count)
            budget = ExpressionBudget(slice_seconds, limits.max_expression_seconds)
        results = compute_sparse_results(trajectory, rules, settle_state, budget)
        if not budget.is_suspended:
            return results
        self.suspended_traces[trace] = _SlicedEvaluation(trajectory, settle_state, budget)
        return keep_previous_failures(results, trace.results)

    def _group_changes(
        self,
        scope: SharedScope,
        traces: list[TraceState],
        departures: Iterable[tuple[ScopeId, TraceState]] = (),
    ) -> TracesByGroup:
        memberships = [(scope_id, trace) for trace in traces for scope_id in trace.scope_ids]
        changes: TracesByGroup = {}
        for scope_id, trace in (*departures, *memberships):
            if scope_id[0] == scope:
                changes.setdefault(self._scopes.get_or_create_group(scope_id), []).append(trace)
        return changes

    def _add_session_hints(self, traces: list[TraceState], now: float) -> ResultsByTrace:
        """Return the results of the preconditions on `traces`, after their earlier turns."""
        changes = self._group_changes("session", traces)
        self._scopes.load_members(dict.fromkeys(changes, -math.inf))
        self._scopes.prefetch_members(changes)
        results_by_trace: ResultsByTrace = {}
        for group, group_traces in changes.items():
            summaries = [member.summary for member in group.members.values()]
            summaries.sort(key=attrgetter("start_time", "trace_id"))
            self._scopes.unload_group(group)
            for trace in group_traces:
                rules = trace.rules.precondition_view
                end = bisect_left(summaries, trace.header.run.start, key=attrgetter("start_time"))
                system = rules.systems.get_system_key(trace.header.service)
                earlier_ids = [
                    summary.trace_id
                    for summary in summaries[max(end - _MAX_TURNS_FOR_HINT, 0) : end]
                    if rules.systems.get_system_key(summary.service) == system
                ]
                session = [*self._scopes.cache_traces(earlier_ids), trace]
                (results_by_trace[trace],) = compute_session_results(
                    [turn.get_trajectory() for turn in session],
                    rules,
                    [self._policy.get_settle_state(turn, now) for turn in session],
                    DEFAULT_OPTIONS,
                    [len(session) - 1],
                )
        return results_by_trace

    def _sample_cpu_time(self, trace: TraceState) -> None:
        """Time each rule on `trace` if it is sampled. Timing all would cost more than the rules."""
        self._evaluation_count += 1
        if self._evaluation_count % _EVALUATIONS_PER_CPU_SAMPLE == 1 and trace.header.is_agent:
            for rule_id, cpu_seconds in measure_rule_costs(
                trace.get_trajectory(), trace.rules, self._limits.expression_slice_seconds
            ):
                self._record_cpu_sample(rule_id, cpu_seconds)


def _merge_results(
    trace: TraceState, session_results: list[Result] | None, user_results: list[Result] | None
) -> list[Result]:
    """Return the sparse results of `trace`. Its current results replace a part that is `None`."""
    if session_results is None or user_results is None:
        current_session_results, current_user_results = _split_results(trace.results, trace.rules)
        session_results = current_session_results if session_results is None else session_results
        user_results = current_user_results if user_results is None else user_results
    return trace.rules.index.sort_results(session_results + user_results)


def _split_results(results: list[Result], rules: RuleSet) -> tuple[list[Result], list[Result]]:
    """Return the `results` of `rules.session_view`, and those of `rules.user_view`."""
    session_index, user_index = rules.session_view.index, rules.user_view.index
    return session_index.select_results(results), user_index.select_results(results)
