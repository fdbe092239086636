"""Formats steps and values for result messages, with secrets masked."""

from collections.abc import Collection
from operator import indexOf
from typing import Any

from spanwarden.rules.expressions.json_values import format_json_value, sanitize_value
from spanwarden.rules.matching.context import STEP_KIND_LABELS, EvaluationContext
from spanwarden.rules.results import StepRef
from spanwarden.traces.model import Step
from spanwarden.util.formatting import truncate_text

_MAX_ARGUMENTS_SHOWN = 4


def build_step_reference(context: EvaluationContext, step: Step, origin: Step) -> StepRef:
    """Return a reference to `step`, with a trace id only if `origin` is in another trace.

    A placeholder resolves to the step that caused its coverage gap. The run and the messages of a
    nested service resolve to the run of the trace.
    """
    if id(step) in context.placeholder_unknowns:
        step = context.placeholder_unknowns[id(step)].step
    trace_index = context.get_trace_index(step)
    trace = context.traces[trace_index]
    is_same_trace = origin is step or trace_index == context.get_trace_index(origin)
    trace_id = None if is_same_trace else trace.trace_id
    if trace.nested_services and id(step) not in map(id, trace.get_steps(step.kind)):
        return StepRef("run", 1, trace_id)
    return StepRef(step.kind, indexOf(map(id, trace.get_steps(step.kind)), id(step)) + 1, trace_id)


def format_step_reference(
    context: EvaluationContext, step: Step, origin: Step | None = None
) -> str:
    """Return the location of `step` relative to `origin`, such as `step 3 of trace 5b8e…`."""
    reference = build_step_reference(context, step, origin or step)
    kind = reference.kind
    text = "the run" if kind == "run" else f"{STEP_KIND_LABELS[kind]} {reference.number}"
    return f"{text} of trace {reference.trace_id}" if reference.trace_id else text


def describe_step(
    context: EvaluationContext,
    step: Step,
    origin: Step | None = None,
    argument_names: Collection[str] | None = None,
) -> str:
    """Return the call and location of `step`, such as `write_refund(order_id=991) at step 3`."""
    location = format_step_reference(context, step, origin)
    if id(step) in context.placeholder_unknowns:
        return location
    if step.kind == "approval" and step.name:
        return f"{location} for {format_call(context, step, argument_names)}"
    if step.kind != "tool":
        return location
    return f"{format_call(context, step, argument_names)} at {location}"


def format_call(
    context: EvaluationContext, call: Step, argument_names: Collection[str] | None = None
) -> str:
    """Return `call` as `tool(name=value)`, with only `argument_names` unless that is `None`."""
    tool = truncate_text(call.name or "an unnamed tool")
    arguments = [
        (name, value)
        for name, value in (call.args or {}).items()
        if argument_names is None or name in argument_names
    ]
    parts = [
        f"{format_value(context, name)}={format_value(context, value)}"
        for name, value in arguments[:_MAX_ARGUMENTS_SHOWN]
    ]
    if len(arguments) > _MAX_ARGUMENTS_SHOWN:
        parts.append("…")
    return f"{tool}({', '.join(parts)})" if parts else tool


def format_value(context: EvaluationContext, value: Any) -> str:
    """Return `value` masked and then truncated, because a truncated secret would not match."""
    return truncate_text(mask_secrets(context, format_json_value(sanitize_value(value))))


def mask_secrets(context: EvaluationContext, text: str) -> str:
    """Return `text` with each of `context.secrets` replaced by `***`, longest first."""
    if not context.overrides.has_secret_sources:
        return text
    secrets = [secret for secret, _ in context.secrets.iter_matches(text)]
    for secret in sorted(secrets, key=lambda value: (-len(value), value)):
        text = text.replace(secret, "***")
    return text
