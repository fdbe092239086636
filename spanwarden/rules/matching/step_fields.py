"""Exposes the fields of a step as expression variables."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from spanwarden.rules.expressions.cel import CelExpression, ExpressionError
from spanwarden.rules.expressions.fast_path import compile_sum_expression
from spanwarden.rules.expressions.json_values import parse_result, sanitize_value
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.findings import (
    Unknown,
    build_arguments_unknown,
    build_text_unknown,
    build_tool_name_unknown,
)
from spanwarden.rules.matching.trace_variable import TraceVariableReader
from spanwarden.traces.model import Step, StepKind
from spanwarden.util.formatting import truncate_text

_FIELDS_BY_KIND = {
    "tool": ("tool", "args", "result", "text", "ok"),
    "model": ("model", "input_tokens", "output_tokens", "cost"),
    "user": ("text",),
    "answer": ("text", "output_tokens"),
    "run": ("ok",),
    "approval": ("tool", "args", "approved"),
}
_SHARED_FIELDS = ("agent", "seconds", "attrs")
_PLAIN_FIELDS = {"args", "input_tokens", "output_tokens"}
"""The variables that equal the step's attribute of the same name."""
_OUTCOME_FIELDS = {"result", "text", "ok", "seconds", "attrs"}


def get_field_names(kinds: Iterable[StepKind], prefix: str = "") -> list[str]:
    """Return the variable names available for steps of `kinds`, each prefixed with `prefix`."""
    kind_fields = dict.fromkeys(field for kind in kinds for field in _FIELDS_BY_KIND[kind])
    return [prefix + field for field in (*kind_fields, *_SHARED_FIELDS)]


class StepExpression:
    """An expression over `trace` and the fields of one step, or `step.*` and `prior.*`.

    With `use_span_status`, `ok` ignores `failed_when`, which must not depend on itself.
    """

    def __init__(
        self,
        source: str,
        variables: list[str],
        *,
        is_condition: bool = False,
        use_span_status: bool = False,
    ) -> None:
        readers = _FIELD_READERS | {"ok": _read_span_status} if use_span_status else _FIELD_READERS
        self._expression = CelExpression(source, [*variables, "trace"], is_condition=is_condition)
        self.source = self._expression.source
        names = self._expression.members_by_variable
        self._trace_reader = TraceVariableReader(self._expression) if "trace" in names else None
        if self._trace_reader:
            readers = readers | {"trace": self._trace_reader.read_value}
        self._variable_readers = [
            (name, name.startswith("prior."), readers[name.rpartition(".")[2]]) for name in names
        ]
        self.fields = {name.rpartition(".")[2] for name in names}
        if self._trace_reader:
            self.fields.update(f"trace.{key}" for key in self._trace_reader.keys)
        self.reads_outcome = any(name.removeprefix("step.") in _OUTCOME_FIELDS for name in names)
        """Whether the expression reads a field that a call has only after it has run."""
        self._duration_variables = [name for name in names if name.endswith("seconds")]
        is_typed = not is_condition or any(operator in source for operator in "<>")
        step_fields = _PLAIN_FIELDS.intersection(variables) if is_typed else ()
        self._evaluate_sum = compile_sum_expression(self.source, step_fields, getattr)

    def evaluate_step(
        self,
        context: EvaluationContext,
        step: Step,
        prior: Step | None = None,
        *,
        use_elapsed_time: bool = False,
    ) -> Any:
        """Return the value for `step`, or an `Unknown` if it depends on missing evidence.

        With `use_elapsed_time`, the elapsed time of an open run counts as its final duration.
        """
        if (
            self._evaluate_sum
            and not step.partial_args
            and (value := self._evaluate_sum(step)) is not None
        ):
            return value
        # A run's values change with time, and approvals are new objects in each time slice.
        if (
            context.budget is None
            or self._expression.has_constant_cost
            or step.kind in ("run", "approval")
        ):
            return self._compute_value(context, step, prior, use_elapsed_time)
        return context.budget.get_or_compute(
            self, step, prior, lambda: self._compute_value(context, step, prior, use_elapsed_time)
        )

    def _compute_value(
        self, context: EvaluationContext, step: Step, prior: Step | None, use_elapsed_time: bool
    ) -> Any:
        variables: dict[str, Any] = {}
        unknown = None
        for name, reads_prior, read_field in self._variable_readers:
            source_step = prior if reads_prior and prior else step
            value = read_field(context, source_step)
            if type(value) is not Unknown:
                variables[name] = value
            elif (partial_value := self._get_partial_value(context, name, source_step)) is not None:
                variables[name] = partial_value
                unknown = unknown or value
            else:
                unknown = unknown or context.placeholder_unknowns.get(id(source_step), value)
        try:
            value = self._expression.compute_value(variables)
            if (
                step.kind == "run"
                and self._duration_variables
                and not (use_elapsed_time or context.get_trace(step).ended)
            ):
                infinite_durations = dict.fromkeys(self._duration_variables, math.inf)
                if self._expression.compute_value(variables | infinite_durations) != value:
                    return build_unended_run_unknown(step)
        except ExpressionError as error:
            if unknown:
                return unknown
            reason = f"gives no value for `{truncate_text(self.source)}`: {error}"
            return Unknown(step, f"{reason}; guard the expression with has() or type()")
        return value

    def evaluate_constant(self) -> Any:
        """Return the value of an expression with no `fields`, or `None` if it has no value."""
        try:
            return self._expression.compute_value({})
        except ExpressionError:
            return None

    def _get_partial_value(self, context: EvaluationContext, name: str, step: Step) -> Any:
        """Return the captured part of field `name`, or `None` if it could give a wrong result."""
        expression = self._expression
        if self._trace_reader and name == "trace":
            return self._trace_reader.read_partial_value(context, step)
        if name.endswith("text") and step.text and expression.is_search_only(name):
            return sanitize_value(step.text).encode()
        if name.endswith("args") and step.args and (keys := expression.get_accessed_keys(name)):
            return None if expression.has_presence_test and keys - step.args.keys() else step.args
        return None


def build_unended_run_unknown(run: Step) -> Unknown:
    return Unknown(run, "has not ended: no root or agent span has arrived; export that span too")


def build_outcome_unknown(step: Step) -> Unknown:
    if step.kind == "run":
        return build_unended_run_unknown(step)
    return Unknown(step, "does not show whether it succeeded", "results")


def _build_tokens_unknown(step: Step) -> Unknown:
    return Unknown(step, "has no token counts", "tokens")


def get_agent_name(context: EvaluationContext, step: Step) -> str | Unknown:
    return step.agent or Unknown(step, "names no agent; set gen_ai.agent.name on its span")


def _read_name(context: EvaluationContext, step: Step) -> str | Unknown:
    if step.kind != "model":
        return step.name or build_tool_name_unknown(step)
    return step.name or Unknown(step, "names no model; set gen_ai.request.model on its span")


def _read_span_status(context: EvaluationContext, step: Step) -> bool | Unknown:
    return build_outcome_unknown(step) if step.ok is None else step.ok


def _read_decision(context: EvaluationContext, step: Step) -> bool | Unknown:
    reason = "has no decision; if a later trace resolves the pause, use `scope: session`"
    return Unknown(step, reason) if step.approved is None else step.approved


def _read_arguments(context: EvaluationContext, step: Step) -> Any:
    return build_arguments_unknown(step) if step.args is None or step.partial_args else step.args


def _read_text(context: EvaluationContext, step: Step) -> str | Unknown:
    return build_text_unknown(step) if step.text is None or step.partial_text else step.text


def _read_result(context: EvaluationContext, step: Step) -> Any:
    text = _read_text(context, step)
    return parse_result(text) if isinstance(text, str) else text


def _read_input_tokens(context: EvaluationContext, step: Step) -> int | Unknown:
    return _build_tokens_unknown(step) if step.input_tokens is None else step.input_tokens


def _read_output_tokens(context: EvaluationContext, step: Step) -> int | Unknown:
    return _build_tokens_unknown(step) if step.output_tokens is None else step.output_tokens


def _read_duration(context: EvaluationContext, step: Step) -> float | Unknown:
    """Return the duration in seconds, including the time since the last span of an open run."""
    index = context.get_trace_index(step)
    trace = context.traces[index]
    if not (step.timed and trace.clocked):
        return Unknown(step, "has no known duration; export a span for it")
    is_open_run = step.kind == "run" and not trace.ended
    idle_seconds = context.settle_states[index].seconds_since_last_span if is_open_run else 0
    return (step.end - step.start) / 1e9 + idle_seconds


def _read_attributes(context: EvaluationContext, step: Step) -> Any:
    reason = "has no span attributes; export a span for it, or read the original spans again"
    return Unknown(step, reason) if step.attrs is None else step.attrs


_FIELD_READERS: dict[str, Callable[[EvaluationContext, Step], Any]] = {
    "tool": _read_name,
    "model": _read_name,
    "args": _read_arguments,
    "approved": _read_decision,
    "text": _read_text,
    "result": _read_result,
    "ok": lambda context, step: context.evaluate_success(step),
    "input_tokens": _read_input_tokens,
    "output_tokens": _read_output_tokens,
    "cost": lambda context, step: context.overrides.compute_cost(step),
    "agent": get_agent_name,
    "seconds": _read_duration,
    "attrs": _read_attributes,
}
