"""Haystack's own tags, and the `ToolInvoker` spans that its Langfuse tracer also writes."""

import re
from typing import Any

from msgspec.structs import replace

from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.normalization.attributes import (
    get_attribute_text,
    parse_arguments,
    parse_json_object,
    to_text,
)
from spanwarden.traces.normalization.messages.items import MessageItem, pair_requests_with_results
from spanwarden.traces.normalization.messages.parsing import parse_message_items
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.normalization.unrecognized import UnrecognizedContent

_TOOL_NAME_KEY = "haystack.tool.name"
_COMPONENT_TYPE_KEY = "haystack.component.type"
_AGENT_KEY = "haystack.agent.max_steps"
_MODEL_INPUT_KEY = "haystack.agent.step.llm.input"
_INVOKER_CONTENT = UnrecognizedContent("a Haystack ToolInvoker span without content")
_match_invoker_name = re.compile(r".* - \[('.*')\]").fullmatch
_find_listed_tools = re.compile(r"'([^']+?)(?: \(x(\d{1,3})\))?'").findall


def read_langfuse_tool_span(span: NormalizedSpan, span_name: str) -> None:
    """Read the tool names in `span_name`, such as `tool - a` or `invoker - ['a', 'b (x2)']`."""
    if match := _match_invoker_name(span_name):
        listed_tools = _find_listed_tools(match[1])
        _split_invoker_span(span, [n for n, count in listed_tools for _ in range(int(count or 1))])
    elif span_name == "tool_invoker":
        _split_invoker_span(span, [])
    elif span_name.startswith("tool - "):
        span.name = span_name.removeprefix("tool - ")
        if (result := parse_json_object(span.outputs)).keys() == {"error"}:
            span.error = to_text(result["error"])


def _split_invoker_span(span: NormalizedSpan, tool_names: list[str]) -> None:
    """Give `span` one embedded call for each request in its input, or else each of `tool_names`."""
    items = parse_message_items(span.inputs, "assistant")
    requests = [item for item in items if item.kind == "request"]
    requests = requests or [MessageItem("request", name=name) for name in tool_names]
    results = [item for item in parse_message_items(span.outputs, "tool") if item.kind == "result"]
    results_by_request = {id(k): v for k, v in pair_requests_with_results(requests + results)}
    span.role, span.inputs, span.outputs = SpanRole.OTHER, None, None
    calls = []
    for index, request in enumerate(requests):
        result = results_by_request.get(id(request))
        call = replace(span, role=SpanRole.TOOL, name=request.name, call_id=request.call_id)
        call.span_id, call.parent_id = span.span_id + index.to_bytes(4), span.span_id
        call.args, call.outputs = parse_arguments(request.args), result.text if result else None
        call.error, call.is_result_missing = "" if result and result.failed else None, not result
        calls.append(call)
    span.embedded_calls = tuple(calls)
    if calls or not items or any(item.kind == "unrecognized" for item in items):
        span.unrecognized += (_INVOKER_CONTENT,)


def _classify_span(otlp_span: Any) -> SpanRole:
    attributes = otlp_span.attributes
    component_type = get_attribute_text(attributes, _COMPONENT_TYPE_KEY) or ""
    if component_type.endswith("ToolInvoker") or (
        _TOOL_NAME_KEY in attributes and ".hook." not in str(otlp_span.name)
    ):
        return SpanRole.TOOL
    if component_type.endswith("Generator") or _MODEL_INPUT_KEY in attributes:
        return SpanRole.MODEL
    return SpanRole.AGENT if _AGENT_KEY in attributes else SpanRole.OTHER


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    if span.role is SpanRole.TOOL and span.name is None:
        _split_invoker_span(span, [])
    elif get_attribute_text(otlp_span.attributes, "haystack.tool.error") == "true":
        span.error = ""


DIALECT = Dialect(
    name="haystack",
    markers=(_TOOL_NAME_KEY, _COMPONENT_TYPE_KEY, _AGENT_KEY, _MODEL_INPUT_KEY),
    rank=65,
    is_exhaustive=True,
    classify=_classify_span,
    tool={
        "name": (_TOOL_NAME_KEY,),
        "inputs": ("haystack.agent.step.tool.input", "haystack.component.input"),
        "outputs": ("haystack.agent.step.tool.output", "haystack.component.output"),
    },
    model={
        "inputs": (_MODEL_INPUT_KEY, "haystack.component.input"),
        "outputs": ("haystack.agent.step.llm.output", "haystack.component.output"),
    },
    agent={"inputs": ("haystack.agent.input",)},
    refine=_refine_span,
)
