"""Evaluates traces and sessions as a pure function of trajectories, rules and settle states."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from spanwarden.rules.evaluation.masked_values import resolve_masked_results
from spanwarden.rules.evaluation.progress import RuleProgress
from spanwarden.rules.evaluation.verdicts import (
    build_error_result,
    build_pending_result,
    build_timeout_result,
    finalize_results,
    resolve_verdict,
)
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.expression_budget import BudgetExceededError, ExpressionBudget
from spanwarden.rules.matching.findings import Violation
from spanwarden.rules.matching.service_scope import matches_any_service
from spanwarden.rules.results import Result, SettleState
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.approvals import resolve_approvals
from spanwarden.traces.model import Step, Trajectory

SETTLED = SettleState()

_MAX_UNINDEXED_RULES = 8
"""Up to this count, evaluating every rule is cheaper than finding the triggered ones."""
_SESSION_HINT = "an earlier trace of this conversation met it, so consider `scope: session`"


class SessionOptions(Struct, frozen=True):
    """How the traces of one session or user are evaluated."""

    has_older_traces: bool = False
    """Whether earlier traces are omitted."""
    has_sliding_windows: bool = False
    """See `EvaluationContext.has_sliding_windows`."""
    budget: ExpressionBudget | None = None


DEFAULT_OPTIONS = SessionOptions()


def evaluate_trace(
    trajectory: Trajectory, rules: RuleSet, settle_state: SettleState = SETTLED
) -> list[Result]:
    """Return one result per rule, treating `trajectory` as a complete session.

    A trace without an agent step has no results. An exception in a rule becomes `unknown`.
    """
    if not has_results(trajectory):
        return []
    if (
        settle_state is SETTLED
        and len(rules.rules) <= _MAX_UNINDEXED_RULES
        and not trajectory.masks
    ):
        context = EvaluationContext((trajectory,), (SETTLED,), rules.overrides)
        return _evaluate_rules(rules.rules, context)
    return rules.index.add_defaults(compute_sparse_results(trajectory, rules, settle_state))


def has_results(trajectory: Trajectory) -> bool:
    return trajectory.is_agent or bool(trajectory.unreadable)


def compute_sparse_results(
    trajectory: Trajectory,
    rules: RuleSet,
    settle_state: SettleState = SETTLED,
    budget: ExpressionBudget | None = None,
) -> list[Result]:
    """Return the results of `evaluate_trace` without the defaults of untriggered rules.

    A rule that `budget` interrupts is `unknown`.
    """
    if not has_results(trajectory):
        return []
    if trajectory.masks:
        options = SessionOptions(budget=budget)
        return compute_session_results([trajectory], rules, [settle_state], options)[0]
    context = EvaluationContext((trajectory,), (settle_state,), rules.overrides)
    context.budget = budget
    is_indexed = len(rules.rules) > _MAX_UNINDEXED_RULES
    candidates = rules.index.find_candidate_rules(context) if is_indexed else rules.rules
    return finalize_results(context, 0, rules.index, _evaluate_rules(candidates, context))


def compute_pending_results(
    trajectory: Trajectory, rules: RuleSet, settle_state: SettleState, budget: ExpressionBudget
) -> list[Result]:
    """Return sparse results in which each triggered rule with session or user scope is pending."""
    if not has_results(trajectory):
        return []
    results = compute_sparse_results(trajectory, rules.trace_view, settle_state, budget)
    context = EvaluationContext([trajectory], [settle_state], rules.overrides)
    candidates = rules.index.find_candidate_rules(context)
    results += [build_pending_result(rule) for rule in candidates if rule.scope != "trace"]
    return rules.index.sort_results(results)


def measure_rule_costs(
    trajectory: Trajectory, rules: RuleSet, max_seconds: float
) -> Iterator[tuple[str, float]]:
    """Yield the id and the CPU seconds of each rule that `trajectory` may trigger.

    A rule's expressions are interrupted after `max_seconds`.
    """
    context = EvaluationContext([trajectory], [SETTLED], rules.overrides)
    for rule in rules.index.find_candidate_rules(context):
        context.budget = ExpressionBudget(max_seconds, max_seconds)
        start_time = time.thread_time()
        _evaluate_rules([rule], context)
        yield rule.id, time.thread_time() - start_time


def evaluate_session(
    session: Sequence[Trajectory],
    rules: RuleSet,
    settle_states: Sequence[SettleState] | None = None,
    *,
    selected_indexes: Collection[int] | None = None,
    has_older_traces: bool = False,
) -> list[list[Result]]:
    """Return the results for each trace in `session`, or only for those at `selected_indexes`.

    `session` must be sorted by start time. Set `has_older_traces` if it omits earlier traces.
    A rule with user scope reads only the traces in `session` that have the same user key.
    """
    options = SessionOptions(has_older_traces)
    results = compute_session_results(session, rules, settle_states, options, selected_indexes)
    traces = session if selected_indexes is None else [session[i] for i in selected_indexes]
    return add_default_results(traces, rules, results)


def add_default_results(
    traces: Sequence[Trajectory], rules: RuleSet, results_by_trace: list[list[Result]]
) -> list[list[Result]]:
    """Return one result per rule for each of `traces`, given their sparse results."""
    return [
        rules.index.add_defaults(results) if has_results(trace) else []
        for trace, results in zip(traces, results_by_trace, strict=True)
    ]


def compute_session_results(
    session: Sequence[Trajectory],
    rules: RuleSet,
    settle_states: Sequence[SettleState] | None,
    options: SessionOptions,
    selected_indexes: Collection[int] | None = None,
) -> list[list[Result]]:
    """Return the results of `evaluate_session` as sparse results.

    If it suspends `options.budget`, it raises `BudgetExceededError` or returns pending results.
    """
    settle_states, budget = settle_states or [SETTLED] * len(session), options.budget
    indexes = range(len(session)) if selected_indexes is None else selected_indexes
    if rules.user_window is not None and len(_group_by_user(session, rules)) > 1:
        results = compute_session_results(session, rules.session_view, settle_states, options)
        user_results = compute_user_results(session, rules, settle_states, options)
        return [rules.index.sort_results(results[i] + user_results[i]) for i in indexes]
    if any(trace.masks for trace in session):
        evaluate = partial(
            compute_session_results,
            rules=rules,
            settle_states=settle_states,
            options=options,
            selected_indexes=selected_indexes,
        )
        return resolve_masked_results(session, rules, evaluate, budget)
    if len(session) == len(indexes) == 1 and not options.has_older_traces:
        return [compute_sparse_results(session[0], rules, settle_states[0], budget)]
    session_context = EvaluationContext(
        resolve_approvals(session), settle_states, rules.overrides, options.has_older_traces
    )
    session_context.has_sliding_windows = options.has_sliding_windows
    progress_by_rule: dict[Rule, RuleProgress] = {}

    def get_progress(rule: Rule) -> RuleProgress:
        if rule not in progress_by_rule:
            progress_by_rule[rule] = RuleProgress(rule, session_context)
            progress_by_rule[rule].advance_state(budget)
        return progress_by_rule[rule]

    return [
        compute_turn_results(session[index], index, rules, session_context, get_progress, budget)
        for index in indexes
    ]


def evaluate_users(traces: Sequence[Trajectory], rules: RuleSet) -> list[list[Result]]:
    """Return the results of `rules.user_view` for `traces`, which are sorted by start time."""
    results = compute_user_results(traces, rules, None, DEFAULT_OPTIONS)
    return add_default_results(traces, rules.user_view, results)


def compute_user_results(
    traces: Sequence[Trajectory],
    rules: RuleSet,
    settle_states: Sequence[SettleState] | None,
    options: SessionOptions,
) -> list[list[Result]]:
    """Return the results of `evaluate_users` as sparse results."""
    results_by_index: dict[int, list[Result]] = {}
    for indexes in _group_by_user(traces, rules):
        states = settle_states and [settle_states[index] for index in indexes]
        user_traces = [traces[index] for index in indexes]
        results = compute_session_results(user_traces, rules.user_view, states, options)
        results_by_index.update(zip(indexes, results, strict=True))
    return [results_by_index[index] for index in range(len(traces))]


def _group_by_user(traces: Sequence[Trajectory], rules: RuleSet) -> Collection[list[int]]:
    """Return the indexes in `traces` by user. A trace without a user key is its own group."""
    indexes_by_key: dict[object, list[int]] = {}
    for index, trace in enumerate(traces):
        indexes_by_key.setdefault(rules.systems.get_key(trace, "user") or index, []).append(index)
    return indexes_by_key.values()


def compute_turn_results(
    trace: Trajectory,
    trace_index: int,
    rules: RuleSet,
    session_context: EvaluationContext,
    get_progress: Callable[[Rule], RuleProgress | None],
    budget: ExpressionBudget | None,
) -> list[Result]:
    """Return the sparse results of `trace`, which is at `trace_index` in `session_context`.

    `get_progress` returns a rule's progress over the session. `None` means that the session does
    not trigger the rule or, with trace scope, that a failure gets no hint.
    """
    if not has_results(trace):
        return []
    settle_states = [session_context.settle_states[trace_index]]
    context = EvaluationContext(
        [trace], settle_states, rules.overrides, session_context=session_context
    )
    context.budget = budget
    results = []
    for rule in rules.index.find_candidate_rules(context):
        if rule.scope != "trace":
            if progress := get_progress(rule):
                results.append(progress.resolve_result(trace_index))
            continue
        (result,) = _evaluate_rules((rule,), context)
        if (
            result.verdict == "fail"
            and trace_index
            and result.step
            and rule.traits.is_precondition
            and (progress := get_progress(rule))
            and progress.resolve_result(trace_index).verdict == "pass"
        ):
            result = replace(result, message=f"{result.message}; {_SESSION_HINT}")
        results.append(result)
    return finalize_results(context, 0, rules.index, results)


def needs_session_context(results: Sequence[Result], rules: RuleSet) -> bool:
    """Return whether earlier traces of the session could add a hint to any of `results`."""
    for result in results:
        rule = rules.get_rule(result.rule) if result.verdict == "fail" else None
        if rule and rule.traits.is_precondition:
            return True
    return False


def find_single_step_violations(fragment: Trajectory, rules: RuleSet) -> dict[str, list[Step]]:
    """Return by rule id the steps of `fragment`, a part of a trace, that alone violate a rule."""
    context = EvaluationContext([fragment], [SETTLED], rules.overrides)
    steps_by_rule: dict[str, list[Step]] = {}
    for rule in rules.index.find_candidate_rules(context):
        if rule.traits.is_single_step and _evaluate_rules([rule], context)[0].verdict == "fail":
            state = rule.verb.create_state(context)
            for finding in state.evaluate_steps(context, rule.select_steps(context)):
                if isinstance(finding, Violation) and finding.resolvable_by is None:
                    steps_by_rule.setdefault(rule.id, []).append(finding.step)
    return steps_by_rule


def _evaluate_rules(rules: Sequence[Rule], context: EvaluationContext) -> list[Result]:
    """Return the result of each of `rules` on the only trace in `context`."""
    trace, results = context.traces[0], []
    for rule in rules:
        try:
            if rule.trace_matcher and not matches_any_service(trace, rule.trace_matcher):
                result = rule.not_triggered_result
            elif not (selection := rule.select_steps(context)).steps:
                result = rule.empty_selection_result
            elif (
                (is_satisfied := rule.traits.is_trivially_satisfied)
                and is_satisfied(context, selection)
                and not trace.has_uncertain_order
                and rule.scope != "user"
            ):
                result = rule.pass_result
            else:
                findings = rule.verb.create_state(context).evaluate_steps(context, selection)
                result = resolve_verdict(rule, context, 0, findings)
        except BudgetExceededError:
            budget = context.budget
            assert budget is not None
            result = (
                build_pending_result(rule)
                if budget.is_suspended
                else build_timeout_result(rule, budget)
            )
        except Exception as error:  # noqa: BLE001 - an error in one rule must not affect the others
            result = build_error_result(rule, error)
        results.append(result)
    return results
