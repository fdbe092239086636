"""Selects the rules that separate bad runs from good runs.

This is a greedy set cover of the bad runs, within a budget of expected false positives.
"""

from collections.abc import Sequence

from msgspec import Struct

from spanwarden.analysis.suggestions.implication import drop_implied_rules, is_stricter_variant
from spanwarden.analysis.suggestions.runs import Run
from spanwarden.analysis.suggestions.validation import Evidence
from spanwarden.analysis.suggestions.violation_rates import estimate_violation_rates

_FALSE_POSITIVE_BUDGET = 0.014
"""A share of the good runs. Selection favours underestimates, so the real rate can be higher."""
_MAX_UNKNOWN_SHARE = 0.2
_MIN_BAD_RUNS_PER_GOOD_RUN = 5
_MIN_TASKS_PER_CONDITION = 2
_COVERED_RUN_GAIN = 0.1
"""A bad run often skips several checks, and a later run may skip only one of them."""
_RULE_COST = 0.05
_GOOD_SHARE_PRIOR_TASKS = 2
_MIN_SIMPLE_RULE_RUNS, _MIN_SIMPLE_RULE_TASKS = 5, 3
_SIMPLE_RULE_WEIGHT, _OTHER_RULE_WEIGHT = 0.4, 1.5
"""Weights of a rule's cost. One that is picked from many variants does worse than its estimate."""


class _Option(Struct, eq=False):
    evidence: Evidence
    bad_runs: int
    """A bit mask of the bad runs that the rule flags."""
    cost: float
    """The expected number of false positives, in as many new runs as there are sampled runs."""
    paid_cost: float = 0
    """The cost of the selected rules that this one implies, and would replace."""

    def compute_benefit_ratio(self, covered_runs: int) -> float:
        gain: float = (self.bad_runs & ~covered_runs).bit_count()
        if not self.paid_cost:
            gain += _COVERED_RUN_GAIN * self.bad_runs.bit_count()
        return gain / (max(self.cost - self.paid_cost, 0) + _RULE_COST)


def select_by_separation(candidates: Sequence[Evidence], runs: Sequence[Run]) -> list[Evidence]:
    """Return the selected `candidates`, those that flag most bad `runs` first."""
    if not (good := {index for index, run in enumerate(runs) if run.success}):
        return []
    options = [
        _Option(
            evidence,
            sum(1 << index for index in evidence.flagged - good),
            _compute_cost(evidence, rate, runs, good),
        )
        for evidence, rate in estimate_violation_rates(candidates, runs).items()
        if _has_enough_evidence(evidence, runs, good)
    ]
    # Flagging at random has the ratio of bad runs to good runs.
    min_ratio = max(_MIN_BAD_RUNS_PER_GOOD_RUN, 2 * (len(runs) - len(good)) / len(good))
    options = [option for option in options if option.compute_benefit_ratio(0) >= min_ratio]
    selected = _cover_bad_runs(options, _FALSE_POSITIVE_BUDGET * len(good), min_ratio)
    if options and not selected:
        selected = [max(options, key=lambda option: option.compute_benefit_ratio(0))]
    selected.sort(key=lambda option: -option.bad_runs.bit_count())
    return drop_implied_rules([option.evidence for option in selected])


def _has_enough_evidence(evidence: Evidence, runs: Sequence[Run], good: set[int]) -> bool:
    checked, precondition = evidence.checked & good, evidence.candidate.precondition
    if precondition and (precondition.where or precondition.holds):
        tasks = {runs[index].task for index in checked - evidence.flagged}
        if len(tasks) < _MIN_TASKS_PER_CONDITION:
            return False
    is_decidable = len(evidence.unknown & good) <= _MAX_UNKNOWN_SHARE * len(checked)
    return is_decidable and not evidence.flagged <= good


def _compute_cost(evidence: Evidence, rate: float, runs: Sequence[Run], good: set[int]) -> float:
    """Return the false positives to charge for `evidence`, whose estimated rate is `rate`.

    A simple rule requires one tool with no condition, and holds in the good runs of several tasks.
    """
    precondition, checked = evidence.candidate.precondition, evidence.checked & good
    false_positive_count = len(evidence.flagged & good)
    is_simple = (
        precondition is not None
        and len(precondition.tools) == 1
        and not (precondition.where or precondition.holds or false_positive_count)
        and len(checked) >= _MIN_SIMPLE_RULE_RUNS
        and len({runs[index].task for index in checked}) >= _MIN_SIMPLE_RULE_TASKS
    )
    weight = _SIMPLE_RULE_WEIGHT if is_simple else _OTHER_RULE_WEIGHT
    return max(weight * rate * _estimate_good_count(evidence, runs, good), false_positive_count)


def _estimate_good_count(evidence: Evidence, runs: Sequence[Run], good: set[int]) -> float:
    """Return the expected number of good runs among those that the rule checks.

    It is never 0: a tool that the sampled tasks all prohibit may be permitted in a new task.
    """
    checked = evidence.checked
    task_count = len({runs[index].task for index in checked})
    weight = task_count / (task_count + _GOOD_SHARE_PRIOR_TASKS)
    return weight * len(checked & good) + (1 - weight) * len(checked) * len(good) / len(runs)


def _cover_bad_runs(options: list[_Option], budget: float, min_ratio: float) -> list[_Option]:
    selected: list[_Option] = []
    covered_runs = 0
    while affordable := [option for option in options if option.cost - option.paid_cost <= budget]:
        best = max(affordable, key=lambda option: option.compute_benefit_ratio(covered_runs))
        if best.compute_benefit_ratio(covered_runs) < min_ratio:
            break
        budget -= best.cost - best.paid_cost
        covered_runs |= best.bad_runs
        selected, options = (
            [each for each in group if not is_stricter_variant(best.evidence, each.evidence)]
            for group in (selected, options)
        )
        selected.append(best)
        for option in options:
            if option.evidence.candidate.subject_tools == best.evidence.candidate.subject_tools:
                option.paid_cost = sum(
                    each.cost
                    for each in selected
                    if is_stricter_variant(option.evidence, each.evidence)
                )
    return selected
