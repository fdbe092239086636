"""Task membership and outcomes, computed by expressions over a complete trace."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, to_builtins

from spanwarden.rules.expressions.cel import CelExpression, ExpressionError
from spanwarden.rules.expressions.json_values import parse_result
from spanwarden.rules.expressions.patterns import TraceMatcher
from spanwarden.rules.matching.trace_variable import build_trace_variable, validate_trace_keys
from spanwarden.traces.model import Step, Trajectory


class TaskOutcome(Struct):
    """The outcome of one task on one trace. A field is `None` if the trace lacks the evidence."""

    task: str
    success: bool | None
    intervened: bool | None = None
    cost: float | None = None
    seconds: float | None = None
    metrics: dict[str, float] = {}


def compute_total_cost(trace: Trajectory) -> float | None:
    """Return the sum of the model calls' costs if all have one, or else the run's cost."""
    costs = [step.cost for step in trace.model_calls if step.cost is not None]
    return sum(costs) if costs and len(costs) == len(trace.model_calls) else trace.run.cost


def compute_duration_seconds(trace: Trajectory) -> float | None:
    """Return the duration of the run, or `None` if it is still open or has no timestamps."""
    run = trace.run
    return (run.end - run.start) / 1e9 if trace.ended and trace.clocked and run.timed else None


def _build_call_fields(step: Step) -> dict[str, Any]:
    result = None if step.text is None or step.partial_text else parse_result(step.text)
    fields = {"tool": step.name, "args": step.args, "result": result, "text": step.text}
    fields |= {"ok": step.ok, "agent": step.agent}
    return {name: value for name, value in fields.items() if value is not None}


def _read_calls(trace: Trajectory) -> list[dict[str, Any]] | None:
    return None if trace.has_unknown_calls else [_build_call_fields(step) for step in trace.calls]


TRACE_FIELDS: dict[str, Callable[[Trajectory], Any]] = {
    "labels": lambda trace: trace.labels,
    "service": lambda trace: trace.service,
    "environment": lambda trace: trace.environment,
    "agent": lambda trace: trace.run.agent,
    "input": lambda trace: trace.input,
    "output": lambda trace: trace.output,
    "ok": lambda trace: trace.run.ok,
    "calls": _read_calls,
    "model_calls": lambda trace: len(trace.model_calls),
    "input_tokens": lambda trace: trace.input_tokens,
    "output_tokens": lambda trace: trace.output_tokens,
    "cost": compute_total_cost,
    "seconds": compute_duration_seconds,
    "evaluations": lambda trace: to_builtins(trace.evaluations),
    "trace": build_trace_variable,
}


class TraceExpression:
    """A CEL expression whose variables are the `TRACE_FIELDS`."""

    def __init__(self, source: str, *, is_condition: bool = False) -> None:
        self._expression = CelExpression(source, TRACE_FIELDS, is_condition=is_condition)
        validate_trace_keys(self._expression)

    def evaluate_trace(self, trace: Trajectory) -> Any:
        """Return the value for `trace`, or `None` if the evaluation fails."""
        fields = {name: TRACE_FIELDS[name](trace) for name in self._expression.members_by_variable}
        try:
            return self._expression.compute_value(
                {k: v for k, v in fields.items() if v is not None}
            )
        except ExpressionError:
            return None


class Task(Struct, frozen=True):
    """One compiled entry of a rule file's `tasks`."""

    id: str
    trace_matcher: TraceMatcher | None
    where: TraceExpression | None
    success: TraceExpression | None
    intervention: TraceExpression | None
    metrics: Mapping[str, TraceExpression]

    def matches_trace(self, trace: Trajectory) -> bool:
        if self.trace_matcher and not self.trace_matcher.is_match(trace.service, trace.environment):
            return False
        return self.where is None or self.where.evaluate_trace(trace) is True

    def compute_outcome(self, trace: Trajectory) -> TaskOutcome:
        """Return the outcome for `trace`, omitting the metrics that are not finite numbers."""
        values = {name: metric.evaluate_trace(trace) for name, metric in self.metrics.items()}
        return TaskOutcome(
            self.id,
            self.success.evaluate_trace(trace) if self.success and trace.ended else None,
            self.intervention.evaluate_trace(trace) if self.intervention else None,
            compute_total_cost(trace),
            compute_duration_seconds(trace),
            {
                name: float(value)
                for name, value in values.items()
                if isinstance(value, int | float) and math.isfinite(value)
            },
        )
