"""Evaluates variable paths, sums and searches without the CEL engine, which takes 10 µs a call."""

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from spanwarden.rules.expressions.patterns import compile_pattern

_PATH = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*"
_SUM = re.compile(
    rf"({_PATH}(?: *\+ *{_PATH})*)(?: *([<>]=?) *((?:0|[1-9]\d{{0,11}})(?:\.\d+)?))?", re.ASCII
)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# Below this, CEL's 64-bit integers and doubles behave as Python's numbers do.
_MAX_EXACT = 2**40
_MAX_TERMS = 100

type FastPathEvaluator = Callable[[Any], float | bool | None]


def parse_variable_path(source: str, variables: Collection[str]) -> list[str]:
    """Return the variable and keys of a `source` such as `args.order.id`, or else `[]`."""
    if re.fullmatch(_PATH, source, re.ASCII):
        for name in variables:
            if f"{source}.".startswith(f"{name}."):
                return [name, *source[len(name) :].split(".")[1:]]
    return []


def compile_sum_expression(
    source: str, variables: Collection[str], get_variable: Callable[[Any, str], Any] = dict.get
) -> FastPathEvaluator | None:
    """Return an evaluator for a `source` such as `a + b` or `args.amount > 500`, or else `None`.

    The evaluator reads each variable from its argument with `get_variable`. It returns `None`
    unless every term is a number of magnitude below `_MAX_EXACT`.
    """
    if (match := _SUM.fullmatch(source)) is None:
        return None
    paths = [parse_variable_path(term.strip(), variables) for term in match[1].split("+")]
    if not all(paths) or len(paths) > _MAX_TERMS:
        return None
    compare, bound = _COMPARISONS.get(match[2]), float(match[3] or 0)

    terms = [(name, keys) for name, *keys in paths]

    def evaluate_sum(values: Any) -> float | bool | None:
        total: float = 0
        for name, keys in terms:
            value = get_variable(values, name)
            for key in keys:
                value = value.get(key) if type(value) is dict else None
            is_number = type(value) is int or type(value) is float
            if not (is_number and -_MAX_EXACT < value < _MAX_EXACT):
                return None
            total += value
        return compare(total, bound) if compare else total

    return evaluate_sum


def compile_regex_search(path: list[str], pattern: str) -> FastPathEvaluator:
    """Return an evaluator for `path.matches(pattern)`, which is `None` unless `path` is a string.

    The engine also uses RE2, but it compiles `pattern` at every call.
    """
    search = compile_pattern(pattern)

    def evaluate_search(value: Any) -> bool | None:
        for key in path:
            value = value.get(key) if type(value) is dict else None
        return search(value) is not None if type(value) is str else None

    return evaluate_search
