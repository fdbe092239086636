"""Mines rules about which tools are called, and how often."""

from collections.abc import Collection, Iterator, Sequence

from spanwarden.analysis.suggestions.candidates import Candidate
from spanwarden.analysis.suggestions.runs import Run
from spanwarden.rules.expressions.patterns import escape_glob

_MIN_CALL_CEILING = 10


def mine_general_rules(
    runs: Sequence[Run], tools: Collection[str], is_labelled: bool
) -> Iterator[Candidate]:
    good_runs = [run for run in runs if run.success]
    if is_labelled:
        good_tools = {call.name for run in good_runs for call in run.calls}
        for tool in sorted(tool for tool in tools if tool not in good_tools):
            yield Candidate(
                "forbidden tool", f"never {tool}", {"forbid": escape_glob(tool)}, (tool,)
            )
    else:
        allow_list = {"forbid": "*", "except": sorted(map(escape_glob, tools))}
        yield Candidate("general", "known tools", allow_list)
    call_counts = sorted(len(trace.calls) for run in good_runs for trace in run.traces) or [0]
    ceiling = max(_MIN_CALL_CEILING, 2 * call_counts[int(0.95 * (len(call_counts) - 1))])
    yield Candidate("general", "call ceiling", {"limit": "*", "max": ceiling})
    yield Candidate("general", "no loops", {"repeat": "*", "max": 3})
