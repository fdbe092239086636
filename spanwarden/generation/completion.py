"""Decides whether a fixed agent must go on to make the offending call properly."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from spanwarden.generation.stubs import DerivedStub
from spanwarden.generation.tool_names import is_read_tool, is_write_tool
from spanwarden.rules.evaluation.evaluator import evaluate_session
from spanwarden.rules.fingerprints import resolve_step_reference
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.model import Step, Trajectory

type Completion = Literal["required", "unconfirmed", "optional"]


def classify_completion(
    session: Sequence[Trajectory],
    trace: Trajectory,
    call: Step,
    violated_rules: Sequence[Rule],
    rules: RuleSet,
    stubs: Sequence[DerivedStub],
) -> Completion:
    """Return whether a fix must make `call`, the step of `trace` that violates `violated_rules`.

    It is `optional` if a rule still forbids the call after the required calls got their `stubs`,
    and `unconfirmed` if the recording shows neither that nor that the call was legitimate.
    """
    if call.kind != "tool" or not call.name or not all(map(_is_repairable, violated_rules)):
        return "optional"
    required_tools = [tool for rule in violated_rules for tool in rule.required_tools]
    if reads := _find_repeatable_reads(session, call, required_tools):
        _, results = _evaluate_with_reads(session, trace, call, reads, rules)
        if all(result.verdict in ("pass", "not_triggered") for result in results):
            return "required"
    required_stubs = [s for s in stubs if _matches_any(s.fields["tool"], required_tools)]
    if not required_tools or any(stub.needs_review for stub in required_stubs):
        return "unconfirmed"
    reads = [_build_call(stub) for stub in required_stubs if "result" in stub.fields]
    repaired, results = _evaluate_with_reads(session, trace, call, reads, rules)
    is_forbidden = any(
        result.verdict == "fail" and resolve_step_reference(repaired, result.step) is call
        for result in results
    )
    return "optional" if is_forbidden else "unconfirmed"


def _is_repairable(rule: Rule) -> bool:
    """Return whether an earlier tool call, or other arguments, make a call satisfy `rule`."""
    traits = rule.traits
    if traits.is_precondition:
        return bool(rule.required_tools)
    return traits.is_single_step and not traits.is_prohibition


def _matches_any(tool: str | None, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(str(tool), pattern) for pattern in patterns)


def _find_repeatable_reads(
    session: Sequence[Trajectory], write: Step, tools: Sequence[str]
) -> list[Step]:
    """Return the calls to `tools` whose results the agent had when it chose `write`.

    No call changed the state in between, so a fix that reads again gets the same results.
    """
    if not (write.ok and is_write_tool(str(write.name))):
        return []
    earlier_calls = [call for trace in session for call in trace.calls if call.start < write.start]
    return [
        call
        for call in takewhile(lambda c: is_read_tool(str(c.name)), reversed(earlier_calls))
        if call.ok
        and call.text is not None
        and call.end <= write.start
        and _matches_any(call.name, tools)
    ]


def _build_call(stub: DerivedStub) -> Step:
    result = stub.fields["result"]
    text = result if isinstance(result, str) else json.dumps(result)
    return Step("tool", 0, 0, stub.fields["tool"], stub.fields.get("args"), text=text, ok=True)


def _evaluate_with_reads(
    session: Sequence[Trajectory], trace: Trajectory, call: Step, reads: list[Step], rules: RuleSet
) -> tuple[Trajectory, list[Result]]:
    """Return `trace` with `reads` inserted immediately before `call`, and its results."""
    time = call.start - 1
    inserted = [replace(read, start=time, end=time, span_id=None) for read in reads]
    repaired = replace(trace, calls=sorted([*trace.calls, *inserted], key=attrgetter("start")))
    index = [each is trace for each in session].index(True)
    results = evaluate_session([*session[:index], repaired, *session[index + 1 :]], rules)
    return repaired, results[index]
