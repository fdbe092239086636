"""Tests that the fast path gives the same results as the CEL engine."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwarden.rules.expressions.cel import CelExpression, ExpressionError
from spanwarden.rules.expressions.fast_path import compile_sum_expression
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.findings import Unknown
from spanwarden.rules.matching.overrides import StepOverrides
from spanwarden.rules.matching.step_fields import StepExpression
from spanwarden.rules.results import SettleState
from spanwarden.traces.model import Step, Trajectory

VARIABLES = ("args", "input_tokens", "step.args")
PATHS = st.sampled_from(["args.a", "args.b.c", "input_tokens", "step.args.a"])
VALUES = st.one_of(
    st.integers(-600, 600),
    st.sampled_from([500, 500.0, 499.5, 0.1, 0.2, 2**53 + 1, 2**63 - 1, 10**30, 1e300]),
    st.sampled_from([True, None, "500", [1], {}]),
)
BOUNDS = st.sampled_from(["", " > 500", ">=500", " < 499.5", " <= 0", " > 0.3", " > 0500"])


def evaluate_expression(source, values):
    try:
        value = CelExpression(source, VARIABLES).compute_value(values)
    except ExpressionError as error:
        return str(error)
    return type(value), value


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(PATHS, min_size=1, max_size=3), BOUNDS, st.tuples(*[VALUES] * 4))
def test_fast_path_matches_engine_for_sums_and_comparisons(paths, bound, numbers):
    source = " + ".join(paths) + (bound if bound or len(paths) > 1 else " > 1")
    a, c, tokens, other = numbers
    values = {"args": {"a": a, "b": {"c": c}}, "input_tokens": tokens, "step.args": {"a": other}}

    # Parentheses disable the fast path.
    assert evaluate_expression(source, values) == evaluate_expression(f"({source})", values)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("input_tokens + args.a", 12), ("args.a > 6", True), ("args.missing > 6", None)],
)
def test_compile_sum_expression_evaluates_common_forms(source, expected):
    assert (
        compile_sum_expression(source, VARIABLES)({"input_tokens": 5, "args": {"a": 7}}) == expected
    )


@pytest.mark.parametrize("literal", ['"(?i)i promise"', r'r"^\d+$"', "'é.$'", r'"a\\.b"', '""'])
def test_fast_path_matches_engine_for_regex_searches(literal):
    source = f"args.a.matches({literal})"
    for text in ["I Promise", "12", "12\n", "", "aé🙂", "a.b", "a\0b", "é\ud800", b"12 ", 5, None]:
        values = {"args": {"a": text}}
        assert evaluate_expression(source, values) == evaluate_expression(f"({source})", values)


@pytest.mark.parametrize("source", ["args.a > 5", "args.a + input_tokens", "input_tokens <= 2"])
@pytest.mark.parametrize("is_condition", [False, True])
def test_sum_of_step_attributes_matches_engine(source, is_condition):
    trace = Trajectory("t", Step("run", 0, 9))
    context = EvaluationContext([trace], [SettleState()], StepOverrides([], {}, []))
    expressions = [
        StepExpression(text, list(VARIABLES), is_condition=is_condition)
        for text in (source, f"({source})")
    ]
    for args, is_partial, tokens in product(
        [None, {}, {"a": 7}, {"a": 0.5}, {"a": "7"}, {"a": True}], [False, True], [None, 2]
    ):
        step = Step("tool", 1, 2, "t", args, partial_args=is_partial, input_tokens=tokens)
        values = [expression.evaluate_step(context, step) for expression in expressions]
        fast, slow = ("unknown" if isinstance(value, Unknown) else repr(value) for value in values)
        assert fast == slow, step
