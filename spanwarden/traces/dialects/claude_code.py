"""The spans and log events that Claude Code exports."""

import re
from typing import Any

from spanwarden.traces.denials import DenialRecord
from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.normalization.approvals import ApprovalRecord
from spanwarden.traces.normalization.attributes import (
    get_attribute_text,
    parse_arguments,
    parse_json_object,
    parse_token_count,
    to_text,
)
from spanwarden.traces.normalization.events import mark_call_event
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.span import (
    NormalizedSpan,
    SpanRole,
)

_ROLE_BY_SPAN_NAME = {
    "claude_code.interaction": SpanRole.AGENT,
    "claude_code.llm_request": SpanRole.MODEL,
    "claude_code.tool": SpanRole.TOOL,
    "claude_code.tool.execution": SpanRole.OUTCOME,
    "claude_code.tool.blocked_on_user": SpanRole.OUTCOME,
}
# Maps each attribute that holds a single argument to the tool's parameter name.
_PARAMETER_BY_ATTRIBUTE = {
    "file_path": "file_path",
    "full_command": "command",
    "skill_name": "skill",
    "subagent_type": "subagent_type",
}
_search_elision = re.compile(r'…\[\d+ (?:chars|items)\]"|"<nested>"|"…":').search
match_background_notice = re.compile(
    r"Command running in background|Async agent launched"
    r"|Command [^\n]{0,80}(?:moved to the background \(ID|backgrounded by user)"
).match


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    attributes = otlp_span.attributes
    if get_attribute_text(attributes, "success") == "false":
        span.error = get_attribute_text(attributes, "error") or ""
    elif get_attribute_text(attributes, "decision") == "reject":
        span.error = "Permission was refused"
        if span.role is SpanRole.OUTCOME and get_attribute_text(attributes, "source") == "hook":
            call_id = get_attribute_text(attributes, "tool_use_id")
            record = DenialRecord(span.parent_id.hex(), span.end, is_enforced=True, call_id=call_id)
            span.denials = (record,)
    if span.role is SpanRole.OUTCOME:
        _read_decision(span, attributes)
    elif span.role is SpanRole.AGENT:
        span.history = [MessageItem("user", get_attribute_text(attributes, "user_prompt"))]
    elif (
        span.role is SpanRole.MODEL
        and span.input_tokens is not None
        and "input_tokens" in attributes
    ):
        for key in ("cache_read_tokens", "cache_creation_tokens"):
            span.input_tokens += parse_token_count(get_attribute_text(attributes, key)) or 0
    elif span.role is SpanRole.TOOL:
        _refine_tool_span(span, otlp_span)


def _refine_tool_span(span: NormalizedSpan, otlp_span: Any) -> None:
    if span.inputs is None:
        args = {
            name: get_attribute_text(otlp_span.attributes, key)
            for key, name in _PARAMETER_BY_ATTRIBUTE.items()
        }
        span.args = {name: value for name, value in args.items() if value is not None} or None
        span.partial_args = span.args is not None
    for event in otlp_span.events:
        if event.name == "tool.output":
            texts = (
                get_attribute_text(event.attributes, key) for key in ("output", "content", "diff")
            )
            span.outputs = next((text for text in texts if text is not None), span.outputs)
    span.is_result_missing = bool(match_background_notice(span.outputs or ""))


def _read_decision(span: NormalizedSpan, attributes: Any) -> None:
    # The other sources, `config` and `hook`, involve no person.
    if (get_attribute_text(attributes, "source") or "").startswith("user"):
        span.approvals = (ApprovalRecord(get_attribute_text(attributes, "decision") == "accept"),)


def _read_call_event(event: NormalizedSpan, attributes: Any) -> None:
    name = get_attribute_text(attributes, "tool_name")
    if name == "mcp_tool":
        parameters = parse_json_object(get_attribute_text(attributes, "tool_parameters"))
        server, tool = parameters.get("mcp_server_name"), parameters.get("mcp_tool_name")
        name = f"mcp__{server}__{tool}" if server and tool else name
    mark_call_event(event, name, get_attribute_text(attributes, "tool_use_id"))


def _read_tool_decision(event: NormalizedSpan, attributes: Any) -> None:
    _read_call_event(event, attributes)
    _read_decision(event, attributes)


def _read_tool_result(event: NormalizedSpan, attributes: Any) -> None:
    _read_call_event(event, attributes)
    event.role = SpanRole.TOOL
    if get_attribute_text(attributes, "success") == "false":
        event.error = get_attribute_text(attributes, "error") or ""
    if (args := parse_arguments(get_attribute_text(attributes, "tool_input"))) is not None:
        # Long strings, long lists and nested values are elided, so those arguments are unknown.
        event.args = {k: v for k, v in args.items() if not _search_elision(to_text({k: v}) or "")}
        event.partial_args = len(event.args) < len(args)
        event.is_result_missing = bool(args.get("run_in_background"))


def _read_assistant_response(event: NormalizedSpan, attributes: Any) -> None:
    event.role = SpanRole.ANSWER
    event.output_items = [MessageItem("assistant", get_attribute_text(attributes, "response"))]


DIALECT = Dialect(
    name="claude-code",
    markers=(),
    prefix="claude_code.",
    rank=80,
    classify=lambda otlp_span: _ROLE_BY_SPAN_NAME.get(otlp_span.name, SpanRole.OTHER),
    common={"session_id": ("session.id",), "user_id": ("user.id",)},
    tool={"name": ("tool_name",), "call_id": ("tool_use_id",)},
    model={
        "requested_tools": ("stop_reason",),
        "name": ("model",),
        "input_tokens": ("input_tokens",),
        "output_tokens": ("output_tokens",),
        "cost": ("cost_usd",),
    },
    refine=_refine_span,
    log_readers={
        "claude_code.tool_decision": _read_tool_decision,
        "claude_code.tool_result": _read_tool_result,
        "claude_code.assistant_response": _read_assistant_response,
    },
)
