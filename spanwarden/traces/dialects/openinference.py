"""The OpenInference conventions, as written by its framework and provider instrumentors."""

import re
from functools import partial
from typing import Any

from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.normalization.attributes import (
    REDACTION_MARKERS,
    bind_call_arguments,
    get_attribute_text,
    parse_arguments,
    parse_json,
    parse_json_object,
    parse_token_usage,
    to_text,
)
from spanwarden.traces.normalization.flattened import read_flattened_last_turn, unflatten_attributes
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.last_turn import flatten_last_turn, parse_last_turn
from spanwarden.traces.normalization.messages.parsing import (
    extract_message_list,
    flatten_messages,
    parse_message_items,
)
from spanwarden.traces.normalization.provider_tools import mentions_provider_tool
from spanwarden.traces.normalization.span import (
    HistoryLoader,
    NormalizedSpan,
    SpanRole,
    defer_history,
)
from spanwarden.traces.normalization.tool_definitions import (
    extract_tool_definitions,
    parse_object_schema,
)
from spanwarden.traces.otlp import protobuf as otlp

_SPAN_KIND_KEY = "openinference.span.kind"
_WRAPPER_SEGMENTS = ("message", "message_content", "tool_call")
_match_constructor_repr = re.compile(r"[A-Z]\w*\(\w+=").match
_match_object_repr = re.compile(r"<[\w.]+ object at 0x[0-9a-fA-F]+>").fullmatch
_find_names = re.compile(r'"name":\s*"([\w-]+)"').findall
_HANDOFF_PREFIX = "handoff to "


def read_langchain_metadata(span: NormalizedSpan, text: str | None) -> None:
    metadata = parse_json_object(text)
    span.agent_name = to_text(metadata.get("lc_agent_name")) or span.agent_name
    span.session_id = span.session_id or to_text(
        metadata.get("thread_id") or metadata.get("session_id")
    )
    if span.role is SpanRole.TOOL:
        span.call_id = span.call_id or to_text(metadata.get("lc_tool_call_id"))


def _classify_span(otlp_span: Any) -> SpanRole:
    if get_attribute_text(otlp_span.attributes, _SPAN_KIND_KEY) != "AGENT":
        return SpanRole.OTHER
    # The LangChain instrumentor gives this kind to anything with "agent" in its name.
    if "tool.name" in otlp_span.attributes:
        return SpanRole.TOOL
    is_node = otlp_span.name == "agent" and "langgraph_node" in (
        get_attribute_text(otlp_span.attributes, "metadata") or ""
    )
    return SpanRole.OTHER if is_node else SpanRole.AGENT


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    span_name = otlp.decode_string(otlp_span.name)
    if span.role is SpanRole.OTHER:
        if (
            span_name == "tools"
        ):  # LangGraph's node has the argument names that its tool span may lack
            span.outputs = get_attribute_text(otlp_span.attributes, "input.value")
        return
    attributes = otlp_span.attributes
    if "metadata" in attributes:
        read_langchain_metadata(span, get_attribute_text(attributes, "metadata"))
    if span.role is SpanRole.TOOL:
        _refine_tool_span(span, span_name, attributes)
    elif span.role is SpanRole.AGENT:
        _refine_agent_span(span, span_name, attributes)
    elif "._prepare_" in span_name:  # LlamaIndex marks building a request as a model call too
        span.role = SpanRole.OTHER
    elif span_name.lower() == "response":  # this API's finish reason is always "stop"
        span.requested_tools = span.requested_tools or None


def _refine_model_span(keys: list[str], span: NormalizedSpan, otlp_span: Any) -> None:
    if span.role is not SpanRole.MODEL:
        return
    attributes = otlp_span.attributes
    output_items = flatten_messages(
        unflatten_attributes(attributes, "llm.output_messages.", _WRAPPER_SEGMENTS, keys),
        "assistant",
    )
    raw_text = get_attribute_text(attributes, "output.value")
    if (
        not output_items
        or (raw_text and mentions_provider_tool(raw_text))  # the flattened messages omit those
        or span.has_dropped_attributes
        or any(item.kind == "request" and item.args is None for item in output_items)
    ):
        raw_items = parse_message_items(raw_text, "assistant")
        if not output_items or any(item.kind in ("request", "unrecognized") for item in raw_items):
            output_items = raw_items
        usage = parse_json_object(raw_text).get("usage") if span.input_tokens is None else None
        if isinstance(usage, dict):
            span.input_tokens, span.output_tokens = parse_token_usage(usage)
    for item in output_items if raw_text else ():
        if item.kind == "request" and item.name and f'"{item.name}"' not in (raw_text or ""):
            output_items = [*_find_longer_names(item.name, raw_text or ""), *output_items]
    span.output_items = output_items
    if span.inputs is None:
        span.history = _create_history_loader(keys, otlp_span)


def _find_longer_names(name: str, raw_text: str) -> list[MessageItem]:
    """Return a possible call for each name in `raw_text` that `name` may be a truncation of."""
    names = {other for other in _find_names(raw_text) if other.startswith(name)}
    return [MessageItem("unrecognized", "a truncated tool name", other) for other in sorted(names)]


def _create_history_loader(keys: list[str], otlp_span: Any) -> HistoryLoader:
    """Return a loader of the last input turn of the model span `otlp_span`.

    The raw request is preferred: it marks failed results and is not dropped by the attribute limit.
    If it has a list with a user message, the rest of the span is not retained.
    """
    raw_text = get_attribute_text(otlp_span.attributes, "input.value") or ""
    try:
        messages = extract_message_list(raw_text) if _is_structured_request(raw_text) else ""
    except ValueError, RecursionError:
        messages = ""
    if ('"HumanMessage"' if messages.startswith("[[") else '"user"') in messages:
        return partial(parse_last_turn, messages, "user")
    return defer_history(partial(_read_history, keys), otlp_span)


def _is_structured_request(raw_text: str) -> bool:
    """Return whether `raw_text` is JSON whose messages are not the reprs of Python objects."""
    return raw_text.startswith(("[", "{")) and not raw_text.startswith(
        '{"messages": ["ChatMessage('
    )


def _read_history(keys: list[str], otlp_span: Any) -> list[MessageItem]:
    attributes = otlp_span.attributes
    raw_text = get_attribute_text(attributes, "input.value") or ""
    if _is_structured_request(raw_text) and (items := parse_last_turn(raw_text, "user")):
        return items
    messages = read_flattened_last_turn(
        attributes, keys, "llm.input_messages.", "message.role", _WRAPPER_SEGMENTS
    )
    return flatten_last_turn(reversed(messages), "user") or parse_last_turn(raw_text, "user")


def _refine_tool_span(span: NormalizedSpan, span_name: str, attributes: Any) -> None:
    if span.name is None and span_name.startswith(_HANDOFF_PREFIX):
        # The tool name that OpenAI Agents declares to the model for this handoff.
        span.name = "transfer_to_" + re.sub(
            r"[^a-z0-9]", "_", span_name[len(_HANDOFF_PREFIX) :].lower()
        )
        span.inputs = None
    elif span.inputs is None or span.inputs in REDACTION_MARKERS:
        # Agno writes the arguments to `tool.parameters`, where others write the schema.
        parameters = parse_json_object(get_attribute_text(attributes, "tool.parameters"))
        if parse_object_schema(parameters) is None and not all(
            isinstance(value, dict) for value in parameters.values()
        ):
            span.args = parse_arguments(parameters)
    elif '"kwargs"' in span.inputs or '"args"' in span.inputs:
        parameters = parse_json_object(get_attribute_text(attributes, "tool.parameters"))
        properties = parameters.get("properties")
        parameter_names = list(properties if isinstance(properties, dict) else parameters)
        if (envelope := parse_arguments(span.inputs)) is not None:
            args, span.inputs = bind_call_arguments(envelope, parameter_names), None
            # LlamaIndex passes its context object in addition to the model's arguments.
            span.args = args and {
                key: value
                for key, value in args.items()
                if key in parameter_names or not _is_object_repr(value)
            }


def _is_object_repr(value: Any) -> bool:
    return isinstance(value, str) and _match_object_repr(value) is not None


def _refine_agent_span(span: NormalizedSpan, span_name: str, attributes: Any) -> None:
    span.agent_name = span.agent_name or re.sub(r"\.(a?run|kickoff|_execute_core)$", "", span_name)
    tasks = parse_json(get_attribute_text(attributes, "crew_tasks"))
    if isinstance(tasks, list) and tasks and isinstance(tasks[0], dict):
        span.history = [MessageItem("user", to_text(tasks[0].get("description")))]
    # The repr of a Python object is framework state, not a message.
    if span.inputs and _match_constructor_repr(span.inputs):
        span.inputs = None
    if span.outputs and _match_constructor_repr(span.outputs):
        span.outputs = None


def _read_tool_definitions(span: NormalizedSpan, otlp_span: Any) -> dict[str, Any]:
    if span.role is SpanRole.TOOL:
        schema = parse_object_schema(get_attribute_text(otlp_span.attributes, "tool.parameters"))
        return {span.name: schema} if schema and span.name else {}
    return extract_tool_definitions(unflatten_attributes(otlp_span.attributes, "llm.tools."))


DIALECT = Dialect(
    name="openinference",
    markers=(_SPAN_KIND_KEY,),
    rank=10,
    roles={"TOOL": SpanRole.TOOL, "LLM": SpanRole.MODEL, "CHAIN": SpanRole.CHAIN},
    classify=_classify_span,
    fallback_prefixes=("llm.input_messages.", "llm.output_messages."),
    common={"session_id": ("session.id",)},
    tool={
        "name": ("tool.name",),
        "call_id": ("tool.id", "tool_call.id"),
        "inputs": ("input.value",),
        "outputs": ("output.value",),
    },
    model={
        "requested_tools": ("llm.finish_reason",),
        "name": ("llm.model_name",),
        "input_tokens": ("llm.token_count.prompt",),
        "output_tokens": ("llm.token_count.completion",),
        "cost": ("llm.cost.total",),
    },
    agent={
        "agent_name": ("agent.name", "graph.node.name", "graph.node.id"),
        "inputs": ("input.value",),
        "outputs": ("output.value",),
    },
    refine=_refine_span,
    refine_model=_refine_model_span,
    read_tool_definitions=_read_tool_definitions,
)
