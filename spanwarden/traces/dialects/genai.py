"""The OpenTelemetry GenAI conventions, with their older names and frameworks' additions."""

from functools import partial
from typing import Any

from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.dialects.vercel import SESSION_KEYS, USER_KEYS
from spanwarden.traces.normalization.approvals import ApprovalRecord
from spanwarden.traces.normalization.attributes import get_attribute_text, parse_json, parse_number
from spanwarden.traces.normalization.flattened import read_flattened_last_turn, unflatten_attributes
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.last_turn import flatten_last_turn
from spanwarden.traces.normalization.messages.parsing import flatten_messages
from spanwarden.traces.normalization.span import (
    NormalizedSpan,
    SpanRole,
    defer_history,
)
from spanwarden.traces.normalization.tool_definitions import (
    extract_tool_definitions,
    parse_object_schema,
    parse_tool_definitions,
)

ROLE_BY_OPERATION = {
    "execute_tool": SpanRole.TOOL,
    **dict.fromkeys(
        ("chat", "generate_content", "text_completion", "realtime_inference"), SpanRole.MODEL
    ),
    **{  # LiteLLM's call types, which have the prefix "a" if they are asynchronous
        prefix + call_type: SpanRole.MODEL
        for prefix in ("", "a")
        for call_type in (
            *("completion", "text_completion", "responses", "anthropic_messages"),
            *("generate_content", "generate_content_stream"),
        )
    },
    **dict.fromkeys(("invoke_agent", "invoke_workflow"), SpanRole.AGENT),
}
# A Pydantic AI sub-agent has a conversation id of its own.
_SESSION_ID_KEYS = ("pydantic_ai.root_conversation_id", "gen_ai.conversation.id", "session.id")
_TRACELOOP_SESSION_KEYS = tuple(
    f"traceloop.association.properties.{key}" for key in ("session_id", "thread_id")
)
_TOOL_STATUS_KEY = "gen_ai.tool.status"
_EXIT_CODE_KEY = "process.exit.code"
_DEFERRAL_KEY = "pydantic_ai.tool.deferral.name"
_ADK_CALL_KEY = "gcp.vertex.agent.event_id"
_ADK_APPROVAL_BY_RESULT = {
    f'{{"error": "This tool call {notice}."}}': ApprovalRecord(approved)
    for notice, approved in (
        ("requires confirmation, please approve or reject", None),
        ("is rejected", False),
    )
}


def get_operation_role(otlp_span: Any, default: SpanRole = SpanRole.OTHER) -> SpanRole:
    """Return the role for the span's `gen_ai.operation.name`, or `default` if it has none."""
    operation = get_attribute_text(otlp_span.attributes, "gen_ai.operation.name")
    return ROLE_BY_OPERATION.get(operation or "", default)


def read_flattened_messages(keys: list[str], span: NormalizedSpan, otlp_span: Any) -> None:
    """Read the messages in `gen_ai.prompt.N.*` and `gen_ai.completion.N.*` into `span`."""
    attributes = otlp_span.attributes
    if span.outputs is None:
        choices = unflatten_attributes(attributes, "gen_ai.completion.", keys=keys)
        span.output_items = (
            flatten_messages(_decode_content_blocks(choices), "assistant") or span.output_items
        )
    if span.inputs is None and span.history is None:
        span.history = defer_history(partial(_read_flattened_history, keys), otlp_span)


def _read_flattened_history(keys: list[str], otlp_span: Any) -> list[MessageItem]:
    messages = read_flattened_last_turn(otlp_span.attributes, keys, "gen_ai.prompt.", "role")
    return flatten_last_turn(reversed(_decode_content_blocks(messages)), "user")


def _decode_content_blocks(messages: list[Any]) -> list[Any]:
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, str) and content.startswith('[{"'):
            message["content"] = parse_json(content) or content
    return messages


def read_adk_approval(span: NormalizedSpan) -> None:
    """Mark the tool `span` as not run if its result is ADK's notice of a pause or a rejection."""
    if record := _ADK_APPROVAL_BY_RESULT.get((span.outputs or "")[:100]):
        span.is_interrupted, span.approvals = True, (record,)


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    if span.role is SpanRole.TOOL:
        attributes = otlp_span.attributes
        if (
            _TOOL_STATUS_KEY in attributes
            and get_attribute_text(attributes, _TOOL_STATUS_KEY) == "error"
        ):
            span.error = span.error or ""
        if exit_code := parse_number(get_attribute_text(attributes, _EXIT_CODE_KEY)):
            span.error = span.error or f"exit code {exit_code:.0f}"
        if get_attribute_text(attributes, _DEFERRAL_KEY) == "ApprovalRequired":
            span.is_interrupted, span.approvals = True, (ApprovalRecord(),)
        read_adk_approval(span)


def _refine_model_span(keys: list[str], span: NormalizedSpan, otlp_span: Any) -> None:
    if span.outputs is None:
        attributes = otlp_span.attributes
        is_flattened = (
            "gen_ai.prompt.0.role" in attributes or "gen_ai.completion.0.role" in attributes
        )
        if is_flattened or span.has_dropped_attributes:
            read_flattened_messages(keys, span, otlp_span)


def read_tool_definitions(span: NormalizedSpan, otlp_span: Any) -> dict[str, Any]:
    attributes = otlp_span.attributes
    if span.role is SpanRole.TOOL:
        schema = parse_object_schema(get_attribute_text(attributes, "gen_ai.tool.json_schema"))
        return {span.name: schema} if schema and span.name else {}
    tool_names = parse_json(get_attribute_text(attributes, "gen_ai.agent.tools"))
    return parse_tool_definitions(get_attribute_text(attributes, "gen_ai.tool.definitions")) or (
        extract_tool_definitions(unflatten_attributes(attributes, "llm.request.functions."))
        or {
            name: None
            for name in (tool_names if isinstance(tool_names, list) else ())
            if type(name) is str
        }
    )


DIALECT = Dialect(
    name="genai",
    markers=("gen_ai.operation.name",),
    rank=50,
    roles=ROLE_BY_OPERATION,
    common={
        "user_id": ("user.id", "enduser.id"),
        "agent_name": ("gen_ai.agent.name",),
        "session_id": _SESSION_ID_KEYS,
    },
    tool={
        "name": ("gen_ai.tool.name",),
        "call_id": ("gen_ai.tool.call.id",),
        "inputs": (
            "gen_ai.tool.call.arguments",
            "tool_arguments",
            "gen_ai.tool.arguments",
            "gen_ai.tool.args",
            "gen_ai.tool.input",
            "gen_ai.tool.call.input",
            "input.value",
        ),
        "outputs": (
            "gen_ai.tool.call.result",
            "tool_response",
            "gen_ai.tool.result",
            "gen_ai.tool.output",
            "gen_ai.tool.call.output",
            "output.value",
        ),
        "error": ("error.type",),
        "protocol": ("mcp.method.name",),
    },
    model={
        "requested_tools": (
            "gen_ai.response.finish_reasons",
            "anthropic.message.stop_reason",
            "gen_ai.completion.0.finish_reason",
        ),
        "name": ("gen_ai.request.model", "gen_ai.response.model"),
        "call_id": ("gen_ai.response.id",),
        "inputs": ("gen_ai.input.messages",),
        "outputs": ("gen_ai.output.messages",),
        "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        "cost": ("gen_ai.usage.cost", "operation.cost"),
        "error": ("error.type",),
        "session_id": (*_SESSION_ID_KEYS, *_TRACELOOP_SESSION_KEYS),
    },
    agent={
        "inputs": ("gen_ai.input.messages",),
        "outputs": ("gen_ai.output.messages", "final_result"),
        "error": ("error.type",),
        "session_id": (*_SESSION_ID_KEYS, *_TRACELOOP_SESSION_KEYS, *SESSION_KEYS),
        "user_id": ("user.id", "enduser.id", *USER_KEYS),
    },
    refine=_refine_span,
    refine_model=_refine_model_span,
    refine_key_prefixes=(
        _TOOL_STATUS_KEY,
        _EXIT_CODE_KEY,
        _DEFERRAL_KEY,
        _ADK_CALL_KEY,
        "gen_ai.prompt.",
        "gen_ai.completion.",
    ),
    read_tool_definitions=read_tool_definitions,
)
