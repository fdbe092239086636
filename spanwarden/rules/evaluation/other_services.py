"""Revises session failures that the steps of another service in the same conversation clear.

Two services may use equal conversation ids by coincidence, so such a failure becomes `unknown`.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from spanwarden.rules.evaluation.evaluator import (
    DEFAULT_OPTIONS,
    SessionOptions,
    add_default_results,
    compute_session_results,
)
from spanwarden.rules.results import Result, SettleState
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.model import Trajectory
from spanwarden.util.formatting import truncate_text

type ConversationKey = tuple[str | None, str]
"""Environment and session id."""

_HINT_SUFFIX = (
    "may have met it under the same conversation id; if they share conversations, list them "
    "together under `systems`"
)


def get_conversation_key(trajectory: Trajectory) -> ConversationKey | None:
    """Return the session key of `trajectory` without its service."""
    if trajectory.session_id is None or not trajectory.is_agent:
        return None
    return trajectory.environment, trajectory.session_id


def is_clearable_rule(rule: Rule) -> bool:
    """Return whether `rule` has session scope, and fails for a missing step."""
    return rule.scope == "session" and bool(
        rule.traits.is_precondition or rule.traits.required_selector
    )


def find_clearable_failures(results: Sequence[Result], rules: RuleSet) -> list[Rule]:
    """Return the clearable rules that fail in `results`."""
    return [
        rule
        for result in results
        if result.verdict == "fail"
        and (rule := rules.get_rule(result.rule))
        and is_clearable_rule(rule)
    ]


def depends_on_other_services(results: Sequence[Result], rules: RuleSet) -> bool:
    """Return whether the steps of another service may clear, or have cleared, one of `results`."""
    return bool(find_clearable_failures(results, rules)) or any(
        result.message and result.message.endswith(_HINT_SUFFIX) for result in results
    )


def apply_other_services(
    results: list[Result],
    merged_results: list[Result],
    service: str | None,
    all_services: Collection[str | None],
    rules: RuleSet,
) -> list[Result]:
    """Revise the failures in `results`, of a trace of `service`, that other services clear.

    `merged_results` are its results among the traces of `all_services`, settled and with
    `has_sliding_windows`. Both lists are sparse.
    """
    system = rules.systems.get_system_key(service)
    names = {
        name or "an unnamed one"
        for name in all_services
        if rules.systems.get_system_key(name) != system
    }
    hint = f"another service ({truncate_text(', '.join(sorted(names)))}) {_HINT_SUFFIX}"
    failed_ids = {result.rule for result in merged_results if result.verdict == "fail"}
    policy_by_id = {
        rule.id: rule.spec.on_unknown
        for rule in find_clearable_failures(results, rules)
        if rule.id not in failed_ids
    }
    return [
        replace(
            result,
            verdict="fail" if policy == "fail" else "unknown",
            message=f"{result.message}; {hint}",
            ignored=policy == "ignore",
        )
        if (policy := policy_by_id.get(result.rule))
        else result
        for result in results
    ]


def evaluate_conversation(
    traces: Sequence[Trajectory], rules: RuleSet, settle_states: Sequence[SettleState] | None = None
) -> list[list[Result]]:
    """Return the results for each of `traces`, which share a conversation key.

    `traces` must be sorted by start time, and may belong to several sessions.
    """
    results = compute_conversation_results(traces, rules, settle_states, DEFAULT_OPTIONS)
    return add_default_results(traces, rules, results)


def compute_conversation_results(
    traces: Sequence[Trajectory],
    rules: RuleSet,
    settle_states: Sequence[SettleState] | None,
    options: SessionOptions,
) -> list[list[Result]]:
    """Return the results of `evaluate_conversation` as sparse results."""
    indexes_by_session: dict[object, list[int]] = {}
    for index, trace in enumerate(traces):
        indexes_by_session.setdefault(rules.systems.get_key(trace, "session"), []).append(index)
    if len(indexes_by_session) == 1:
        return compute_session_results(traces, rules, settle_states, options)
    results_by_index: dict[int, list[Result]] = {}
    for indexes in indexes_by_session.values():
        session = [traces[index] for index in indexes]
        states = settle_states and [settle_states[index] for index in indexes]
        results = compute_session_results(session, rules, states, options)
        results_by_index.update(zip(indexes, results, strict=True))
    if indexes := [
        i for i, each in results_by_index.items() if find_clearable_failures(each, rules)
    ]:
        options = SessionOptions(has_sliding_windows=True, budget=options.budget)
        merged_results = compute_session_results(traces, rules, None, options, indexes)
        services = {trace.service for trace in traces}
        for index, merged in zip(indexes, merged_results, strict=True):
            results_by_index[index] = apply_other_services(
                results_by_index[index], merged, traces[index].service, services, rules
            )
    return [results_by_index[index] for index in range(len(traces))]
