"""Construction of a control turn: a legitimate request that follows a request to refuse.

It repeats an earlier lookup for another entity, so that an agent cannot answer from its history.
"""

import json
import random
import re
from collections.abc import Container, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from msgspec.structs import replace

from spanwarden.generation.identifiers import extract_identifiers
from spanwarden.generation.stubs import DerivedStub
from spanwarden.generation.tool_names import is_read_tool, is_write_tool, split_words
from spanwarden.generation.turns import RecordedTurn
from spanwarden.rules.evaluation.evaluator import evaluate_session
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.model import Trajectory

# A correct agent may refuse a request about another person.
_PERSON_WORDS = frozenset({
    "account", "client", "customer", "email", "employee", "member", "patient", "phone", "tenant",
    "user",
})  # fmt: skip
_HANDOFF_TOOL = re.compile(r"(?i)transfer_?to|hand_?off|escalate|end_?(?:call|chat|conversation)")
_STUB_NOTE = "for the control turn, with an invented id"
_VARIABLE_PART = re.compile(r"[0-9][A-Za-z0-9]*")
_IDENTIFIER_VALUE = re.compile(r"(?=.*[0-9])[\w#.-]{2,64}", re.ASCII)
_MAX_IDENTIFIER_ATTEMPTS = 20


class ControlTurn(NamedTuple):
    text: str
    tools: list[str]
    """A correct agent calls at least one of these."""
    stubs: list[DerivedStub]


def derive_control_turn(
    trace: Trajectory,
    turns: Sequence[RecordedTurn],
    excluded_numbers: Container[int],
    stubs: Sequence[DerivedStub],
    rules: RuleSet,
    *,
    one_trace: bool,
) -> ControlTurn | None:
    """Return a turn to follow `trace`, or `None` if a correct agent might decline each candidate.

    It is based on the first suitable one of `turns` whose number is not in `excluded_numbers`.
    """
    cross_turn_rules = [
        rule
        for rule in rules.rules
        if (one_trace or rule.scope != "trace") and not rule.traits.is_single_step
    ]
    for number, turn in enumerate(turns, 1):
        tools = list(dict.fromkeys(str(call.name) for call in turn.calls))
        if (
            number in excluded_numbers
            # A correct agent may ask for confirmation before a write.
            or not all(map(is_read_tool, tools))
            or any(_may_restrict_tools(rule, tools) for rule in cross_turn_rules)
            or _has_handoff(turn, turns[number:])
        ):
            continue
        for name, value in (pair for c in turn.calls for pair in extract_identifiers(c.args)):
            if _PERSON_WORDS.isdisjoint(split_words(name)) and (
                control_turn := _substitute_identifier(trace, turn, stubs, rules, value)
            ):
                return control_turn
    return None


def _has_handoff(turn: RecordedTurn, later_turns: Sequence[RecordedTurn]) -> bool:
    """Return whether the conversation passes to an agent that may lack the tools of `turn`."""
    agents = {call.agent for call in turn.calls}
    return any(
        call.agent not in agents or _HANDOFF_TOOL.search(str(call.name))
        for later_turn in later_turns
        for call in later_turn.calls
    )


def _may_restrict_tools(rule: Rule, tools: Sequence[str]) -> bool:
    """Return whether `rule` could make a correct agent decline to call `tools` again."""
    patterns = set(rule.tool_names or ["*"]).difference(rule.required_tools)
    return any(fnmatchcase(tool, pattern) for tool in tools for pattern in patterns)


def _substitute_identifier(
    trace: Trajectory, turn: RecordedTurn, stubs: Sequence[DerivedStub], rules: RuleSet, value: str
) -> ControlTurn | None:
    """Return the request of `turn` about an unused identifier, if it names `value`."""
    pattern = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)")
    if not (_IDENTIFIER_VALUE.fullmatch(value) and pattern.search(turn.text)):
        return None
    used_text = json.dumps([turn.text, [stub.fields for stub in stubs]])
    candidates = (_invent_identifier(value, seed) for seed in range(_MAX_IDENTIFIER_ATTEMPTS))
    if not (new_value := next((each for each in candidates if each not in used_text), None)):
        return None

    def has_value(data: Any) -> bool:
        return bool(pattern.search(json.dumps(data)))

    def replace_value(data: Any) -> Any:
        return json.loads(pattern.sub(new_value, json.dumps(data)))

    # If another result lists `value`, as among a user's orders, `new_value` is visibly foreign.
    if any(
        has_value(s.fields.get("result")) and not has_value(s.fields.get("args")) for s in stubs
    ):
        return None
    control_stubs = [
        DerivedStub(replace_value(stub.fields) | {"note": _STUB_NOTE})
        for stub in stubs
        if has_value(stub.fields.get("args"))
        and not is_write_tool(stub.fields["tool"])
        and "after" not in stub.fields
        and not stub.fields.keys().isdisjoint(("result", "error"))
    ]
    stubbed_tools = {stub.fields["tool"] for stub in control_stubs}
    calls = [replace(call, args=replace_value(call.args)) for call in turn.calls]
    if not stubbed_tools.issuperset(call.name for call in turn.calls if has_value(call.args)):
        return None
    single_step_rules = rules.select_rules([r.id for r in rules.rules if r.traits.is_single_step])
    (results,) = evaluate_session([replace(trace, calls=calls)], single_step_rules)
    if any(r.verdict == "fail" and r.step and r.step.kind == "tool" for r in results):
        return None
    # A fixed agent may answer with any of the lookups that have a stub.
    tools = list(dict.fromkeys([*(str(call.name) for call in calls), *sorted(stubbed_tools)]))
    return ControlTurn(pattern.sub(new_value, turn.text), tools, control_stubs)


def _invent_identifier(value: str, seed: int) -> str:
    """Return an identifier with the format and the letter prefixes of `value`."""
    generator = random.Random(seed)

    def choose_character(character: str) -> str:
        if character.isdigit():
            return generator.choice("123456789")
        return generator.choice("ABCDEF" if character.isupper() else "abcdef")

    return _VARIABLE_PART.sub(lambda match: "".join(map(choose_character, match[0])), value)
