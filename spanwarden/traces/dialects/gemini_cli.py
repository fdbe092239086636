"""The spans that Gemini CLI exports. Each model call and each batch of tool calls is a trace."""

import re
from typing import Any

from spanwarden.traces.dialects import genai
from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.normalization.attributes import (
    get_attribute_text,
    parse_arguments,
    parse_json,
    parse_json_object,
    to_text,
)
from spanwarden.traces.normalization.messages.parsing import flatten_messages
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.normalization.unrecognized import UnrecognizedContent

_ROLE_BY_OPERATION = {
    "tool_call": SpanRole.TOOL,
    "llm_call": SpanRole.MODEL,
    "agent_call": SpanRole.AGENT,
    "schedule_tool_calls": SpanRole.INTERNAL_TOOL,
}
_match_status = re.compile(r'\{"status":\s*"(\w+)"').match


def _classify_span(otlp_span: Any) -> SpanRole:
    operation = get_attribute_text(otlp_span.attributes, "gen_ai.operation.name")
    return _ROLE_BY_OPERATION.get(operation or "") or genai.get_operation_role(otlp_span)


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    outputs = get_attribute_text(otlp_span.attributes, "gen_ai.output.messages")
    if span.role is SpanRole.INTERNAL_TOOL:
        batch = parse_json(outputs)
        span.role = SpanRole.OTHER
        span.unrecognized = tuple(
            UnrecognizedContent(
                "a scheduled call without a span",
                to_text(request.get("name")),
                call_id=to_text(request.get("callId")),
            )
            for call in (batch if isinstance(batch, list) else ())
            if isinstance(call, dict) and isinstance(request := call.get("request"), dict)
            if call.get("status") not in ("error", "cancelled")
        )
    elif span.role is SpanRole.TOOL and span.inputs is None:
        request = parse_json_object(
            get_attribute_text(otlp_span.attributes, "gen_ai.input.messages")
        )
        span.args = parse_arguments(request.get("args"))
        _read_completed_call(span, outputs or "")


def _read_completed_call(span: NormalizedSpan, text: str) -> None:
    """Set the result of `span`, whose own status is OK even if the call failed."""
    call = parse_json_object(text)
    response = parse_arguments(call.get("response")) or {}
    data = parse_arguments(response.get("data")) or {}
    for item in flatten_messages([{"role": "user", "parts": response.get("responseParts")}]):
        if item.kind == "result":
            content = parse_json_object(item.text)
            span.outputs = to_text(content.get("output", content.get("error"))) or item.text
    match = _match_status(text)  # the text may be truncated
    status = match[1] if match else call.get("status")
    if status in ("error", "cancelled") or data.get("isError") or data.get("exitCode"):
        span.error = span.error or ""
    elif status != "success" or not response or (span.args or {}).get("is_background"):
        span.is_result_missing = True


DIALECT = Dialect(
    name="gemini-cli",
    markers=(),
    rank=82,
    owns_scope=True,
    classify=_classify_span,
    tool={"call_id": ("gen_ai.tool.call_id",)},
    refine=_refine_span,
)
