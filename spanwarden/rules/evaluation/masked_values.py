"""Withholds the verdicts that depend on whether a mask equals an unmasked value.

The session is evaluated as stored, and again as an alternative in which every possible copy of a
secret equals its mask.
"""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from spanwarden.rules.evaluation.mask_index import MaskIndex
from spanwarden.rules.matching.expression_budget import ExpressionBudget, run_all_slices
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.traces.model import Trajectory

_MESSAGE = (
    "a masked credential may equal a value that arrived unmasked in another request, and the "
    "verdict depends on it; add the credential's format to `masking.patterns`"
)


def resolve_masked_results(
    session: Sequence[Trajectory],
    rules: RuleSet,
    evaluate: Callable[[Sequence[Trajectory]], list[list[Result]]],
    budget: ExpressionBudget | None,
) -> list[list[Result]]:
    """Return `evaluate(session)`, with `unknown` for each verdict that a mask makes uncertain.

    `evaluate` receives trajectories without `masks`, and returns sparse results.
    """
    build_sessions = partial(_build_sessions, session, rules)
    plain_session, alternative = (
        budget.get_or_create((rules, *session), build_sessions) if budget else build_sessions()
    )
    results_by_trace = evaluate(plain_session)
    if alternative is plain_session:
        return results_by_trace
    if alternative is None:
        return [withhold_differences(results, None, rules) for results in results_by_trace]
    return [
        withhold_differences(results, others, rules)
        for results, others in zip(results_by_trace, evaluate(alternative), strict=True)
    ]


def withhold_differences(
    results: list[Result], alternative_results: list[Result] | None, rules: RuleSet
) -> list[Result]:
    """Return `results`, with `unknown` for each verdict that differs in `alternative_results`.

    Both are sparse. `None` means that any triggered rule may differ.
    """
    if results == alternative_results:
        return results
    defaults = rules.index.default_results
    result_by_id = {result.rule: result for result in results}
    other_by_id = {result.rule: result for result in alternative_results or ()}
    for rule in filter(None, map(rules.get_rule, result_by_id | other_by_id)):
        result = result_by_id.get(rule.id, defaults[rule.id])
        other = other_by_id.get(rule.id, defaults[rule.id])
        other_verdict = "not_triggered" if alternative_results is None else other.verdict
        # The copies within one step arrive together, so they are masked alike.
        if not (rule.traits.is_single_step or result.verdict in ("unknown", other_verdict)):
            is_waiting = result.waiting or other.waiting
            result_by_id[rule.id] = rule.build_result(
                "fail" if rule.spec.on_unknown == "fail" and not is_waiting else "unknown",
                message=_MESSAGE,
                step=result.step or other.step,
                ignored=rule.spec.on_unknown == "ignore",
                waiting=is_waiting,
                waiting_since=(result if result.waiting or not is_waiting else other).waiting_since,
            )
    return rules.index.sort_results(result_by_id.values())


def _build_sessions(
    session: Sequence[Trajectory], rules: RuleSet
) -> tuple[list[Trajectory], list[Trajectory] | None]:
    """Return `session` without `masks`, and its alternative: the same list if they are equal.

    The alternative is `None` if there are too many possible copies.
    """
    plain_session = [replace(trace, masks=None) for trace in session]
    index = MaskIndex(rules.literals, is_single_use=True)
    run_all_slices(index.add_traces(session))
    if index.is_over_limit:
        return plain_session, None
    alternative = list(map(index.replace_copies, plain_session))
    return plain_session, plain_session if alternative == plain_session else alternative
