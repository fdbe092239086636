"""The spans and log events that Codex exports. Arguments and output are only in the log events."""

import re
from typing import Any

from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.normalization.approvals import ApprovalRecord
from spanwarden.traces.normalization.attributes import (
    get_attribute_text,
    parse_arguments,
    parse_json_object,
    to_text,
)
from spanwarden.traces.normalization.events import mark_call_event
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.normalization.unrecognized import inspect_event

_CALL_EVENTS = ("codex.tool_call_received", "codex.tool_result")
_CALLER_SPAN_ID = b"\xff" * 8
_search_exit_code = re.compile(
    r"^(?:Exit code:|Process exited with code) (-?\d+)$", re.MULTILINE
).search
_match_failure = re.compile(
    r"[\w ]{0,30}(?:rejected by user|verification failed|aborted by user)|aborted$|\w+ failed\b"
    r"|failed (?:to parse function arguments|in sandbox)|unsupported (?:custom tool )?call"
    r"|execution error|(?:patch|command) rejected|tool call error|user (?:rejected|cancelled)"
    r"|Wall time: .*\naborted by user"
).match


def parse_tool_output(text: str) -> tuple[str | None, bool | None]:
    """Return the result in `text`, and whether the call succeeded; `None` while it still runs."""
    envelope = parse_json_object(text) if text.startswith("{") else {}
    if isinstance(metadata := envelope.get("metadata"), dict) and "exit_code" in metadata:
        return to_text(envelope.get("output")), not metadata["exit_code"]
    # The header precedes the command's own output, which could imitate it.
    has_header = text.startswith(("Exit code", "Chunk ID", "Wall time", "Command:"))
    header = text.partition("Output:")[0] if has_header else ""
    match = _search_exit_code(header)
    if int(match[1]) if match else _match_failure(text):
        return text, False
    return text, None if "Process running with session ID" in header else True


def _classify_span(otlp_span: Any) -> SpanRole:
    if "codex.tool.phase" in otlp_span.attributes and "call_id" in otlp_span.attributes:
        return SpanRole.TOOL
    if otlp_span.name == "codex.sampling":
        return SpanRole.MODEL
    return SpanRole.AGENT if otlp_span.name == "session_task.turn" else SpanRole.OTHER


def _refine_span(span: NormalizedSpan, otlp_span: Any) -> None:
    if span.role is SpanRole.TOOL:
        span.is_result_missing = True  # only the log event shows a command's exit code
        if get_attribute_text(otlp_span.attributes, "aborted") == "true":
            span.error = "aborted"
        return
    if otlp_span.name == "turn/start" and not span.parent_id:
        # This request returns as soon as the turn starts, so it must not end the run as a root.
        span.parent_id, span.has_remote_parent = _CALLER_SPAN_ID, True
    span.unrecognized = tuple(
        inspect_event(name, event.attributes)
        for event in otlp_span.events
        if (name := get_attribute_text(event.attributes, "event.name") or "") in _CALL_EVENTS
    )


def _read_call_event(event: NormalizedSpan, attributes: Any) -> None:
    name, call_id = (get_attribute_text(attributes, key) for key in ("tool_name", "call_id"))
    mark_call_event(event, name, call_id)


def _read_tool_result(event: NormalizedSpan, attributes: Any) -> None:
    _read_call_event(event, attributes)
    event.role = SpanRole.TOOL
    arguments = get_attribute_text(attributes, "arguments")
    is_freeform = arguments and not arguments.startswith("{")
    event.args = {"input": arguments} if is_freeform else parse_arguments(arguments)
    output = get_attribute_text(attributes, "output")
    event.outputs, ok = (None, None) if output is None else parse_tool_output(output)
    event.is_result_missing = ok is None
    if ok is False or get_attribute_text(attributes, "success") == "false":
        event.error = ""


def _read_tool_decision(event: NormalizedSpan, attributes: Any) -> None:
    _read_call_event(event, attributes)
    if (get_attribute_text(attributes, "source") or "").lower() == "user":
        decision = get_attribute_text(attributes, "decision") or ""
        event.approvals = (ApprovalRecord(decision.lower().startswith("approved")),)


def _read_user_prompt(event: NormalizedSpan, attributes: Any) -> None:
    event.role = SpanRole.USER
    event.history = [MessageItem("user", get_attribute_text(attributes, "prompt"))]


DIALECT = Dialect(
    name="codex",
    markers=(),
    rank=81,
    owns_scope=True,
    is_exhaustive=True,
    classify=_classify_span,
    common={"session_id": ("conversation.id",)},
    tool={"name": ("tool_name",), "call_id": ("call_id",)},
    refine=_refine_span,
    log_readers={
        "codex.tool_result": _read_tool_result,
        "codex.tool_decision": _read_tool_decision,
        "codex.user_prompt": _read_user_prompt,
    },
)
