"""Selects the traces of a user's other sessions that a rule with user scope reads."""

from collections.abc import Collection, Iterable, Sequence

from spanwarden.rules.evaluation.batch import get_start_sort_key
from spanwarden.rules.ruleset import RuleSet
from spanwarden.traces.model import Trajectory


def merge_user_context(
    session: Sequence[Trajectory], candidates: Iterable[Trajectory], rules: RuleSet
) -> list[Trajectory]:
    """Return `session` with the `candidates` that `rules.user_view` may read, by start time.

    These have a user of `session`, start before its last trace, end within the longest user window
    of its first trace, and contain a step that a selector may match.
    """
    user_keys = {rules.systems.get_key(trace, "user") for trace in session} - {None}
    min_end_time = session[0].run.start - (rules.user_window or 0) * 1e9
    traces_by_id = {
        trace.trace_id: trace
        for trace in candidates
        if rules.systems.get_key(trace, "user") in user_keys
        and trace.run.end >= min_end_time
        and trace.run.start < session[-1].run.start
        and _has_selectable_step(trace, rules.user_view)
    }
    traces_by_id.update({trace.trace_id: trace for trace in session})
    return sorted(traces_by_id.values(), key=get_start_sort_key)


def select_case_rules(
    traces: Sequence[Trajectory], rules: RuleSet, violated_ids: Collection[str]
) -> RuleSet:
    """Return the `rules` that a correct agent satisfies when `traces` run as one conversation.

    If they were several, a session rule would count the steps of all of them, so it is omitted
    unless it is in `violated_ids` or is a precondition, which needs the earlier steps anyway.
    """
    if len({rules.systems.get_key(trace, "session") or trace.trace_id for trace in traces}) == 1:
        return rules
    return rules.select_rules(
        {
            rule.id
            for rule in rules.rules
            if rule.scope != "session" or rule.traits.is_precondition or rule.id in violated_ids
        }
    )


def _has_selectable_step(trace: Trajectory, rules: RuleSet) -> bool:
    return any(
        kind != "tool" or selector.tools.matches_by_name[step.name]
        for rule in rules.rules
        for selector in rule.selectors
        for kind in selector.kinds
        for step in trace.get_steps(kind)
    )
