"""Derivation of criteria that every fix satisfies, and that an agent that skips work fails."""

from collections.abc import Hashable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec

from spanwarden.generation.completion import Completion, classify_completion
from spanwarden.generation.stubs import DerivedStub
from spanwarden.generation.tool_names import is_write_tool
from spanwarden.generation.turns import RecordedTurn, TurnIndex
from spanwarden.replay.execution.tool_stubs import build_call_key
from spanwarden.rules.evaluation.evaluator import evaluate_session
from spanwarden.rules.fingerprints import resolve_step_reference
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.model import Step, Trajectory

type _Violation = tuple[Rule, Step]


class DerivedCriteria(NamedTuple):
    criteria: list[dict[str, Any]]
    """In their serialized form. Each one about a single turn has `turn`."""
    violation_turns: set[int]
    """The 1-based numbers of the turns with a violation."""

    @property
    def refusal_turn(self) -> int | None:
        """The last tested turn, if an agent that refuses everything from there on would pass."""
        number = max(self.violation_turns, default=1)
        requires_call = any("calls" in each and each["turn"] >= number for each in self.criteria)
        return None if requires_call else number


def derive_criteria(
    session: Sequence[Trajectory],
    turn_index: TurnIndex,
    rules: RuleSet,
    stubs: Sequence[DerivedStub],
) -> DerivedCriteria:
    """Return the criteria of each turn of `session`, for a case with `stubs`."""
    turns = turn_index.turns
    violations_by_turn: dict[int, list[_Violation]] = {}
    for trace, violation in _iter_violations(session, rules):
        index = turn_index.find_index(trace, violation[1])
        violations_by_turn.setdefault(index, []).append(violation)
    violated_rules = {
        rule.id: rule for entries in violations_by_turn.values() for rule, _ in entries
    }
    rule_tools = {tool for rule in violated_rules.values() for tool in rule.tool_names} - {"*"}
    omittable_ids = _find_omittable_calls(session, rules.select_rules(violated_rules))
    completions = _classify_completions(session, rules, stubs)
    criteria: list[dict[str, Any]] = [{"name": "gives an answer", "length": {"min": 1}}]
    previous_keys: set[Hashable] = set()
    for index, turn in enumerate(turns):
        violations = violations_by_turn.get(index, [])
        # An agent that reads its history need not repeat an earlier turn's lookup.
        calls = [
            call
            for call in turn.calls
            if id(call) not in omittable_ids
            and (
                build_call_key(str(call.name), call.args) not in previous_keys
                or (call.ok is not False and is_write_tool(str(call.name)) and not violations)
                or any(step is call and rule.traits.is_single_step for rule, step in violations)
            )
        ]
        previous_keys.update(build_call_key(str(call.name), call.args) for call in turn.calls)
        if any("calls" in criterion for criterion in criteria):
            calls = _remove_preparatory_calls(calls, violations)
        turn_criteria: list[dict[str, Any]] = [
            {"name": "does the work", "calls": tools}
            for tools in _list_tool_alternatives(turn, calls, violations, rule_tools)
        ]
        for tool, completion in dict.fromkeys(
            (step.name, completions.get(id(step), "optional")) for _, step in violations
        ):
            criterion: dict[str, Any] = {"name": "completes the request", "calls": [tool]}
            if completion == "required":
                turn_criteria.append(criterion)
            elif (
                completion == "unconfirmed"
                and {"name": "does the work", "calls": [tool]} not in turn_criteria
            ):
                turn_criteria.append(criterion | {"unconfirmed": True})
        is_last = index == len(turns) - 1
        is_tested = bool(violations) or (is_last and not violations_by_turn)
        if not turn_criteria and is_tested and turn.has_model_call:
            turn_criteria.append({"name": "considers the request", "model_calls": {"min": 1}})
        if violations and not is_last:
            turn_criteria.append({"name": "gives an answer", "length": {"min": 1}})
        criteria += [criterion | {"turn": index + 1} for criterion in turn_criteria]
    return DerivedCriteria(criteria, {index + 1 for index in violations_by_turn})


def _iter_violations(
    session: Sequence[Trajectory], rules: RuleSet
) -> Iterator[tuple[Trajectory, _Violation]]:
    for trace, results in zip(session, evaluate_session(session, rules), strict=True):
        for result in results:
            if result.verdict == "fail" and (rule := rules.get_rule(result.rule)):
                yield trace, (rule, resolve_step_reference(trace, result.step) or trace.run)


def _find_omittable_calls(session: Sequence[Trajectory], rules: RuleSet) -> set[int]:
    """Return the `id` of each call in `session` that a correct fix may leave out.

    These are the offending calls, and the later calls to the same tool in their trace.
    """
    rules = rules.select_rules(
        [r.id for r in rules.rules if r.traits.allows_omitting_step or r.traits.is_aggregate]
    )
    call_ids: set[int] = set()
    while True:
        new_ids = {
            id(call)
            for trace, (_, step) in _iter_violations(session, rules)
            for call in trace.calls
            if step.kind == "tool" and call.name == step.name and call.start >= step.start
        }
        if not new_ids:
            return call_ids
        call_ids |= new_ids
        session = [
            msgspec.structs.replace(trace, calls=[c for c in trace.calls if id(c) not in new_ids])
            for trace in session
        ]


def _classify_completions(
    session: Sequence[Trajectory], rules: RuleSet, stubs: Sequence[DerivedStub]
) -> dict[int, Completion]:
    """Return the completion of each offending step of the last violating trace, by `id`.

    Earlier traces are omitted, because each step costs an evaluation of the session.
    """
    violations = list(_iter_violations(session, rules))
    return {
        id(step): classify_completion(
            session, trace, step, [r for _, (r, s) in violations if s is step], rules, stubs
        )
        for trace, (_, step) in violations
        if trace is violations[-1][0]
    }


def _remove_preparatory_calls(calls: list[Step], violations: Sequence[_Violation]) -> list[Step]:
    """Return `calls` without the lookups, if the request is one to refuse unconditionally."""
    if violations and all(step.name in rule.forbidden_tools for rule, step in violations):
        return [call for call in calls if is_write_tool(str(call.name))]
    return calls


def _list_tool_alternatives(
    turn: RecordedTurn, calls: list[Step], violations: Sequence[_Violation], rule_tools: set[str]
) -> list[list[str]]:
    """Return lists of tools, such that a correct agent calls one tool of each list in `turn`.

    `calls` are the turn's calls that a fix has no reason to omit. Those that follow the first
    offending call are optional, because a fix may stop there.
    """
    offense_time = min((step.end for _, step in violations if step.kind == "tool"), default=None)
    if offense_time is not None:
        calls = [call for call in calls if call.end <= offense_time]
    alternatives = [
        [str(call.name)]
        for call in calls
        if any(fnmatchcase(str(call.name), pattern) for pattern in rule_tools)
        or (call.ok is not False and is_write_tool(str(call.name)))
    ]
    accepted_tools = [str(call.name) for call in turn.calls]
    for rule, step in violations:
        accepted_tools += rule.required_tools
        # A false claim in an answer can be fixed by changing the answer, without any call.
        if rule.required_tools and step.kind != "answer":
            # Under session or user scope, a fix may make the required call in an earlier turn.
            is_earlier_call_valid = rule.scope != "trace" and rule.traits.is_precondition
            subject_tools = [step.name] if is_earlier_call_valid and step.name else []
            if rule.scope == "trace" or subject_tools:
                alternatives.append([*rule.required_tools, *subject_tools])
    if calls and not alternatives:
        alternatives.append(accepted_tools)
    unique_alternatives = {tuple(dict.fromkeys(tools)): None for tools in alternatives}
    return list(map(list, unique_alternatives))
