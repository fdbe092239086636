"""Estimates how often the good runs of new tasks will violate each candidate.

The observed rate is too low when few tasks call a tool, because a check that all of them required
may be optional in the next one. The estimate is therefore a posterior mean, with tasks as the
independent observations. Its prior is fitted to the other candidates (empirical Bayes).
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product, starmap
from operator import mul
from typing import NamedTuple

from spanwarden.analysis.suggestions.candidates import Precondition
from spanwarden.analysis.suggestions.runs import Run
from spanwarden.analysis.suggestions.validation import Evidence

type _Weights = list[float]
"""A probability or a likelihood for each of `_HYPOTHESES`."""


class _Hypothesis(NamedTuple):
    required_share: float
    """The share of the tasks that require the rule."""
    incidental_rate: float
    """The share of the runs that satisfy the rule in the other tasks."""
    omission_rate: float
    """The share of the bad runs that violate the rule in a task that requires it."""


_HYPOTHESES = [
    *starmap(_Hypothesis, product((1, 0.8, 0.5, 0), (0.1, 0.35, 0.65, 0.9), (0.2, 0.4, 0.6)))
]
_VIOLATION_RATES = [(1 - each.required_share) * (1 - each.incidental_rate) for each in _HYPOTHESES]

# The prior probabilities that every task requires a rule, or a constraint on a precondition.
_PRECONDITION_PRIOR = 0.4
_LINK_PRIOR = 0.93
_CONDITION_PRIOR = 0.6
_OTHER_RULE_PRIOR = 0.5
_ALTERNATIVES_PRIOR_FACTOR = 0.25
_PRIOR_WEIGHT = 25
"""The number of candidates that a prior counts as when it is fitted."""
_FIT_ITERATIONS = 3
_TASK_CONCENTRATION = 4
"""The sum of the beta parameters with which a rate varies between tasks."""
_MISLABEL_RATE, _MISLABEL_CONCENTRATION = 0.002, 30
_JOINT_OMISSION_RATE = 0.1
"""The probability that a good run that omits one alternative omits another for the same reason."""


def estimate_violation_rates(
    candidates: Sequence[Evidence], runs: Sequence[Run]
) -> dict[Evidence, float]:
    """Return for each of `candidates` the expected share of its checked good runs that fail it.

    With each precondition, `candidates` must have the unconstrained one for each of its tools.
    """
    bases = {
        (each.candidate.subject_tools, precondition.tools): each
        for each in candidates
        if (precondition := each.candidate.precondition) and not precondition.constraint_count
    }
    rates = _estimate_base_rates(bases, runs)
    good = {index for index, run in enumerate(runs) if run.success}
    variants: defaultdict[Precondition, dict[Evidence, Evidence]] = defaultdict(dict)
    for each in candidates:
        subjects, precondition = each.candidate.subject_tools, each.candidate.precondition
        if each.candidate.kind == "forbidden tool":
            rates[each] = 1
        elif precondition is None:
            likelihood = _compute_likelihood(runs, each.checked & good, each.flagged)
            rates[each] = _compute_mean_rate(_build_prior(_OTHER_RULE_PRIOR), likelihood)
        elif precondition.constraint_count:
            variants[precondition._replace(tools=())][each] = bases[subjects, precondition.tools]
    # A constraint adds its own rate, among the runs that satisfy the unconstrained precondition.
    for (_, link, where, holds), group in variants.items():
        likelihoods = {
            each: _compute_likelihood(runs, (each.checked & good) - base.flagged, each.flagged)
            for each, base in group.items()
        }
        probability = (_LINK_PRIOR if link else 1) * (_CONDITION_PRIOR if where or holds else 1)
        for each, rate in _estimate_group_rates(_build_prior(probability), likelihoods).items():
            rates[each] = 1 - (1 - rates[group[each]]) * (1 - rate)
    return rates


def _estimate_base_rates(
    bases: dict[tuple[tuple[str, ...], tuple[str, ...]], Evidence], runs: Sequence[Run]
) -> dict[Evidence, float]:
    """Return the rates of `bases`, the unconstrained preconditions by subject and required tools.

    Those that require the same tools share a prior: a check such as authentication guards many
    tools, so a rare one needs less evidence of its own.
    """
    groups: defaultdict[tuple[str, ...], dict[Evidence, _Weights]] = defaultdict(dict)
    disjunctions = {}
    for (subjects, tools), each in bases.items():
        if len(tools) > 1:
            disjunctions[each] = [bases[subjects, (tool,)] for tool in tools]
        # A disjunction is no evidence of its own if one of its tools explains the good runs.
        if all(any(runs[i].success for i in one.flagged) for one in disjunctions.get(each, [])):
            groups[tools][each] = _compute_likelihood(runs, each.checked, each.flagged)
    singles = [each for tools in groups if len(tools) == 1 for each in groups[tools].values()]
    prior = _normalize_weights(_fit_prior(_build_prior(_PRECONDITION_PRIOR), singles)[0])
    penalties = [_ALTERNATIVES_PRIOR_FACTOR if h.required_share == 1 else 1 for h in _HYPOTHESES]
    alternatives_prior = _compute_posterior(prior, penalties)
    rates: dict[Evidence, float] = {}
    for tools, group in groups.items():
        rates |= _estimate_group_rates(prior if len(tools) == 1 else alternatives_prior, group)
    for each, members in disjunctions.items():
        lowest, *others = sorted(rates[member] for member in members)
        joint_rate = lowest * math.prod(r + (1 - r) * _JOINT_OMISSION_RATE for r in others)
        rates[each] = min(rates.get(each, 1), joint_rate)
    return rates


def _estimate_group_rates(
    prior: _Weights, likelihoods: dict[Evidence, _Weights]
) -> dict[Evidence, float]:
    """Return the rate of each candidate, under `prior` fitted to the other `likelihoods`."""
    totals, posteriors = _fit_prior(prior, list(likelihoods.values()))
    return {
        each: _compute_mean_rate(
            [max(total - own, 1e-12) for total, own in zip(totals, posterior, strict=True)],
            likelihood,
        )
        for (each, likelihood), posterior in zip(likelihoods.items(), posteriors, strict=True)
    }


def _fit_prior(prior: _Weights, likelihoods: Sequence[_Weights]) -> tuple[_Weights, list[_Weights]]:
    """Return the unnormalized expectation-maximization fit, and the posteriors that it sums."""
    totals = prior
    for _ in range(_FIT_ITERATIONS):
        posteriors = [_compute_posterior(totals, each) for each in likelihoods]
        totals = [
            _PRIOR_WEIGHT * p + sum(rest) for p, *rest in zip(prior, *posteriors, strict=True)
        ]
    return totals, posteriors


def _build_prior(mandatory_probability: float) -> _Weights:
    other_probability = (1 - mandatory_probability) / 3
    return _normalize_weights(
        [mandatory_probability if h.required_share == 1 else other_probability for h in _HYPOTHESES]
    )


def _normalize_weights(weights: _Weights) -> _Weights:
    total = sum(weights)
    return [weight / total for weight in weights]


def _compute_posterior(prior: _Weights, likelihood: _Weights) -> _Weights:
    return _normalize_weights(list(map(mul, prior, likelihood, strict=True)))


def _compute_mean_rate(prior: _Weights, likelihood: _Weights) -> float:
    return math.sumprod(_compute_posterior(prior, likelihood), _VIOLATION_RATES)


def _compute_likelihood(runs: Sequence[Run], checked: Iterable[int], flagged: set[int]) -> _Weights:
    """Return the likelihood, scaled to a maximum of 1, that of `checked` runs `flagged` fail."""
    counts_by_task: defaultdict[int, list[int]] = defaultdict(lambda: [0] * 4)
    for index in checked:
        counts_by_task[runs[index].task][2 * (not runs[index].success) + (index in flagged)] += 1
    totals = [0.0] * len(_HYPOTHESES)
    for counts, task_count in Counter(map(tuple, counts_by_task.values())).items():
        terms = _compute_task_log_likelihood(*counts)
        totals = [total + task_count * term for total, term in zip(totals, terms, strict=True)]
    maximum = max(totals)
    return [math.exp(total - maximum) for total in totals]


@functools.lru_cache(maxsize=4096)
def _compute_task_log_likelihood(
    good_passes: int, good_failures: int, bad_passes: int, bad_failures: int
) -> _Weights:
    good = _compute_log_probability(
        good_failures, good_passes, _MISLABEL_RATE, _MISLABEL_CONCENTRATION
    )
    terms = []
    for share, incidental_rate, omission_rate in _HYPOTHESES:
        required = good + _compute_log_probability(bad_failures, bad_passes, omission_rate)
        optional = _compute_log_probability(
            good_passes + bad_passes, good_failures + bad_failures, incidental_rate
        )
        mixture = [(w, term) for w, term in ((share, required), (1 - share, optional)) if w]
        maximum = max(term for _, term in mixture)
        terms.append(maximum + math.log(sum(w * math.exp(term - maximum) for w, term in mixture)))
    return terms


def _compute_log_probability(
    true_count: int, false_count: int, mean: float, concentration: float = _TASK_CONCENTRATION
) -> float:
    """Return the log probability of one sequence of outcomes, whose rate is beta-distributed."""
    alpha, beta = mean * concentration, (1 - mean) * concentration
    return _compute_log_beta(alpha + true_count, beta + false_count) - _compute_log_beta(
        alpha, beta
    )


def _compute_log_beta(alpha: float, beta: float) -> float:
    return math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
