"""Selects rules without a success condition: those that nearly all runs pass."""

from collections.abc import Sequence

from spanwarden.analysis.suggestions.candidates import Precondition
from spanwarden.analysis.suggestions.implication import (
    count_constraints,
    drop_implied_rules,
    has_same_tools,
)
from spanwarden.analysis.suggestions.runs import Run
from spanwarden.analysis.suggestions.validation import Evidence
from spanwarden.analysis.suggestions.violation_rates import estimate_violation_rates
from spanwarden.util.statistics import compute_wilson_interval

_MAX_RULES = 40
_FLAGGED_RUN_BUDGET = 0.02
"""The expected share of new runs that the rules may flag; the best of each kind can exceed it."""


def select_by_confidence(candidates: Sequence[Evidence], runs: Sequence[Run]) -> list[Evidence]:
    """Return the preconditions, the argument rules and the general rules, best supported first."""
    rates = estimate_violation_rates(candidates, runs)
    supported = [each for each in candidates if _is_supported(each, runs)]
    distinct: list[Evidence] = []
    for evidence in sorted(supported, key=lambda each: (-count_constraints(each), rates[each])):
        if not any(has_same_tools(evidence, other) for other in distinct):
            distinct.append(evidence)
    distinct = drop_implied_rules(distinct)
    # A real policy has violations, so the rule of each kind that most runs pass is always kept.
    by_support = sorted(distinct, key=lambda each: len(each.checked - each.flagged - each.unknown))
    selected = list({each.candidate.kind: each for each in by_support}.values())
    costs = {each: max(rates[each] * len(each.checked), len(each.flagged)) for each in distinct}
    budget = _FLAGGED_RUN_BUDGET * len(runs) - sum(costs[each] for each in selected)
    for evidence in sorted(distinct, key=rates.__getitem__):
        if evidence not in selected and costs[evidence] <= budget:
            selected.append(evidence)
            budget -= costs[evidence]
    selected.sort(key=lambda each: (not each.candidate.precondition, rates[each]))
    return selected[:_MAX_RULES] + [each for each in candidates if not each.candidate.subject_tools]


def _is_supported(evidence: Evidence, runs: Sequence[Run]) -> bool:
    """Return whether the rule checks particular tools, and enough runs and tasks pass it."""
    candidate, checked = evidence.candidate, evidence.checked
    passed = checked - evidence.flagged - evidence.unknown
    if not (candidate.subject_tools and passed):
        return False
    held_out = {index for index in checked if runs[index].is_held_out}
    _, upper_bound = compute_wilson_interval(len(passed & held_out), len(held_out))
    if min(len(passed) / len(checked), upper_bound) < candidate.min_confidence:
        return False
    # Attempts at one task are not independent evidence.
    task_count = len({runs[index].task for index in checked})
    passed_count = round(task_count * len(passed) / len(checked))
    lower_bound, _ = compute_wilson_interval(passed_count, task_count)
    return lower_bound >= _get_min_lower_bound(candidate.precondition)


def _get_min_lower_bound(precondition: Precondition | None) -> float:
    """Return the required bound: alternatives often fit by chance, and equal arguments rarely."""
    if precondition and len(precondition.tools) > 1:
        return 0.85
    return 0.5 if precondition and precondition.link else 0.7
