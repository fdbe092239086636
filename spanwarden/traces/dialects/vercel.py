"""The Vercel AI SDK's `ai.*` attributes."""

from typing import Any

from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.normalization.attributes import get_attribute_text, parse_json
from spanwarden.traces.normalization.messages.parsing import flatten_messages
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.normalization.tool_definitions import parse_tool_definitions

_RUN_OPERATIONS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
_OUTPUT_KEYS = {"outputs": ("ai.response.text", "ai.response.object")}


def _build_metadata_keys(*names: str) -> tuple[str, ...]:
    """Return the attribute keys under which the SDK exports the application metadata `names`.

    The application chooses these names, so callers pass all the common spellings.
    """
    prefixes = ("ai.telemetry.metadata", "ai.settings.context")
    return tuple(f"{prefix}.{name}" for name in names for prefix in prefixes)


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    if span.role in (SpanRole.MODEL, SpanRole.AGENT):
        # The outer span's calls are those of all its steps.
        calls = parse_json(get_attribute_text(otlp_span.attributes, "ai.response.toolCalls"))
        calls = calls if span.role is SpanRole.MODEL else None
        if span.outputs or calls:
            message = {"role": "assistant", "content": span.outputs, "tool_calls": calls}
            span.output_items = flatten_messages([message])
        span.outputs = None


SESSION_KEYS = _build_metadata_keys(
    *("sessionId", "conversationId", "threadId", "chatId"),
    *("session_id", "conversation_id", "thread_id"),
)
USER_KEYS = _build_metadata_keys("userId", "user_id")

DIALECT = Dialect(
    name="vercel-ai",
    markers=("ai.operationId",),
    rank=62,
    roles={
        "ai.toolCall": SpanRole.TOOL,
        **dict.fromkeys(_RUN_OPERATIONS, SpanRole.AGENT),
        **{
            f"{run}.{request}": SpanRole.MODEL
            for run in _RUN_OPERATIONS
            for request in ("doGenerate", "doStream")
        },
    },
    common={
        "agent_name": ("ai.telemetry.functionId",),
        "session_id": SESSION_KEYS,
        "user_id": USER_KEYS,
    },
    tool={
        "name": ("ai.toolCall.name",),
        "call_id": ("ai.toolCall.id",),
        "inputs": ("ai.toolCall.args", "ai.toolCall.input"),
        "outputs": ("ai.toolCall.result", "ai.toolCall.output"),
    },
    model={
        "requested_tools": ("ai.response.finishReason",),
        "name": ("ai.model.id",),
        "inputs": ("ai.prompt.messages",),
        "input_tokens": ("ai.usage.inputTokens", "ai.usage.promptTokens"),
        "output_tokens": ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        **_OUTPUT_KEYS,
    },
    agent={"inputs": ("ai.prompt",), **_OUTPUT_KEYS},
    refine=_refine_span,
    read_tool_definitions=lambda _, otlp_span: parse_tool_definitions(
        get_attribute_text(otlp_span.attributes, "ai.prompt.tools")
    ),
)
