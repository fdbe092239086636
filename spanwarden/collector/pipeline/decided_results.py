"""Keeps the decided verdicts of traces that are evaluated again only because they were masked."""

from collections.abc import Callable

from msgspec.structs import replace

from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.results import Result
from spanwarden.traces.model import Trajectory

type MessageMasker = Callable[[Trajectory, str], str]


def keep_decided_results(
    trace: TraceState, results: list[Result], mask_message: MessageMasker
) -> list[Result]:
    """Return the sparse `results`, with each decided result of `trace` that they contradict.

    Masking a copy can only resolve an `unknown`. Any other difference has another cause, such as
    an earlier turn that retention has deleted, and must neither open nor retract an incident.
    """
    if not trace.has_results:
        return results
    index = trace.rules.index
    kept_results = []
    for previous, result in zip(trace.list_all_results(), index.add_defaults(results), strict=True):
        rule = trace.rules.get_rule(previous.rule)
        may_be_unknown = previous.verdict == "unknown" or (
            previous.verdict == "fail" and rule is not None and rule.spec.on_unknown == "fail"
        )
        if previous.waiting or may_be_unknown or previous.verdict == result.verdict:
            kept_results.append(result)
        else:
            message = previous.message and mask_message(trace.header, previous.message)
            kept_results.append(replace(previous, message=message))
    return index.remove_defaults(kept_results)
