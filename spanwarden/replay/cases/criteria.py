"""Evaluation of deterministic criteria, which require no judge."""

import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct

from spanwarden.errors import InputError
from spanwarden.replay.cases.model import CountBounds, Criterion
from spanwarden.rules.expressions.json_schema import compile_schema
from spanwarden.rules.expressions.patterns import compile_pattern
from spanwarden.traces.model import Step, Trajectory


class CriterionResult(Struct):
    """The result of one criterion or behaviour for one attempt. Stored in suite runs."""

    name: str
    kind: str
    passed: bool | None
    """`None` if the criterion could not be scored."""
    score: float = 0.0
    weight: float = 1.0
    required: bool = True
    reason: str | None = None

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the attempt did not meet an `unconfirmed` criterion."""
        return self.kind == "calls" and self.passed is None

    @property
    def requires_judge(self) -> bool:
        return self.kind in ("semantic", "expected_behaviour", "forbidden_behaviour")


@dataclass(frozen=True)
class AttemptConversation:
    """The user turns, answers and traces of an attempt; the argument of a `custom` function."""

    turns: list[str]
    answers: list[str]
    traces: list[Trajectory]
    turn_index_by_trace_id: dict[str, int] = field(default_factory=dict)

    def select_turn(self, number: int) -> AttemptConversation:
        """Return the conversation of only the turn `number`, which is 1-based."""
        index = number - 1
        traces = [t for t in self.traces if self.turn_index_by_trace_id.get(t.trace_id) == index]
        return AttemptConversation(self.turns[index:number], self.answers[index:number], traces)

    @property
    def answer(self) -> str:
        return self.answers[-1] if self.answers else ""

    @property
    def calls(self) -> list[Step]:
        return [call for trace in self.traces for call in trace.calls]


def evaluate_criterion(
    criterion: Criterion, conversation: AttemptConversation, case_directory: Path
) -> CriterionResult:
    """Return the result of `criterion` for `conversation`.

    The file of a `custom` function is resolved relative to `case_directory`.
    """
    result = create_unscored_result(criterion)
    if criterion.turn:
        conversation = conversation.select_turn(criterion.turn)
    if criterion.custom is None:
        result.reason = _find_failure_reason(criterion, conversation)
        if result.reason and criterion.unconfirmed:
            result.reason = f"the agent declined, and {criterion.format_remediation()}"
        else:
            result.passed = result.reason is None
            result.score = float(result.passed)
        return result
    function = load_custom_function(criterion.custom, case_directory)
    try:
        value = function(conversation)
        score, reason = value if isinstance(value, tuple) else (value, None)
        if not isinstance(score, int | float) or not 0 <= score <= 1:
            raise TypeError(f"it returned {score!r}, not a boolean or a score from 0 to 1")
    except AssertionError as error:
        score, reason = 0, str(error) or "an assertion failed"
    except (Exception, SystemExit) as error:  # noqa: BLE001 - user code must not abort the run
        result.reason = f"the function raised {type(error).__name__}: {error}"
        return result
    result.score, result.passed = float(score), score >= criterion.threshold
    result.reason = str(reason) if reason else None if result.passed else f"it scored {score:.2g}"
    return result


def create_unscored_result(criterion: Criterion) -> CriterionResult:
    name = criterion.name or criterion.custom or criterion.semantic or criterion.kind
    if criterion.turn:
        name = f"{name} (turn {criterion.turn})"
    return CriterionResult(
        name, criterion.kind, None, weight=criterion.weight, required=criterion.required
    )


def _find_failure_reason(criterion: Criterion, conversation: AttemptConversation) -> str | None:
    answer = conversation.answer
    if criterion.format is not None:
        return compile_format_validator(criterion.format)(answer)
    if bounds := criterion.length:
        length = len(answer.split() if bounds.unit == "words" else answer)
        return _check_bounds(bounds, length, f"the answer has {length} {bounds.unit}")
    if criterion.model_calls:
        count = sum(len(trace.model_calls) for trace in conversation.traces)
        return _check_bounds(criterion.model_calls, count, f"the agent made {count} model calls")
    if tools := criterion.calls:
        names = {call.name for call in conversation.calls if call.name}
        is_called = any(name == tool or fnmatchcase(name, tool) for name in names for tool in tools)
        return None if is_called else f"the agent never called {' or '.join(tools)}"
    fold_case: Callable[[str], str] = str if criterion.case_sensitive else str.casefold
    folded = fold_case(answer)
    if missing := [text for text in criterion.contains or () if fold_case(text) not in folded]:
        return f"the answer lacks {', '.join(map(repr, missing))}"
    forbidden = [text for text in criterion.not_contains or () if fold_case(text) in folded]
    return f"the answer contains {', '.join(map(repr, forbidden))}" if forbidden else None


def _check_bounds(bounds: CountBounds, value: int, description: str) -> str | None:
    """Return `description` with the violated bound, or `None` if `value` is within `bounds`."""
    if value < bounds.min:
        return f"{description}; the minimum is {bounds.min}"
    exceeds_max = bounds.max is not None and value > bounds.max
    return f"{description}; the maximum is {bounds.max}" if exceeds_max else None


def compile_format_validator(answer_format: str | dict[str, Any]) -> Callable[[str], str | None]:
    """Return a function that returns why an answer does not match `answer_format`, or `None`.

    Raises `InputError` if `answer_format` is not a valid RE2 pattern or JSON Schema.
    """
    if isinstance(answer_format, str):
        search = compile_pattern(answer_format)
        return lambda answer: None if search(answer) else f"the answer lacks /{answer_format}/"
    schema = compile_schema(answer_format)

    def validate_answer(answer: str) -> str | None:
        try:
            violations = schema.find_violations(json.loads(answer))
        except ValueError, RecursionError:
            return "the answer is not JSON"
        if not violations:
            return None
        return f"the answer violates the schema: {violations[0].message[:200]}"

    return validate_answer


def load_custom_function(
    reference: str, case_directory: Path
) -> Callable[[AttemptConversation], Any]:
    """Import `reference`: `checks.py:name` under `case_directory`, or `package.module:name`."""
    location, _, name = reference.rpartition(":")
    try:
        if location.endswith(".py"):
            module = _import_file((case_directory / location).resolve())
        else:
            module = importlib.import_module(location)
        function: Callable[[AttemptConversation], Any] = getattr(module, name)
    except Exception as error:
        raise InputError(f"cannot load {reference}: {type(error).__name__}: {error}") from error
    return function


@functools.cache
def _import_file(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"criteria {path}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
