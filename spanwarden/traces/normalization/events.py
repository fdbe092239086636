"""Reads GenAI events, both span events and log records that reference a span."""

import re
from typing import Any

from spanwarden.client import denials
from spanwarden.traces.denials import DenialRecord
from spanwarden.traces.model import Evaluation, ExtractionOptions
from spanwarden.traces.normalization.approvals import ApprovalRecord
from spanwarden.traces.normalization.attributes import (
    decode_attribute_value,
    decode_attributes,
    get_attribute_text,
    parse_json,
    parse_json_object,
    parse_number,
    to_text,
)
from spanwarden.traces.normalization.context_sources import (
    SYSTEM_INSTRUCTIONS_KEY,
    SYSTEM_MESSAGE_EVENT,
)
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.last_turn import (
    flatten_last_turn,
    parse_last_turn,
    select_last_turn,
)
from spanwarden.traces.normalization.messages.parsing import flatten_messages, parse_message_items
from spanwarden.traces.normalization.span import (
    NormalizedSpan,
    SpanRole,
    defer_history,
)
from spanwarden.traces.normalization.tool_definitions import parse_tool_definitions
from spanwarden.traces.normalization.unrecognized import (
    UnrecognizedContent,
    inspect_event,
    is_call_event_name,
)
from spanwarden.traces.otlp import protobuf as otlp

_EVALUATION_EVENT = "gen_ai.evaluation.result"
_APPROVAL_EVENT = "pydantic_ai.approval.decision"
_CHOICE_EVENT = "gen_ai.choice"
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
ROLE_BY_EVENT = {f"gen_ai.{role}.message": role for role in ("user", "assistant", "tool")}
_INPUT_KEY_BY_EVENT = {
    _DETAILS_EVENT: "gen_ai.input.messages",
    "gen_ai.content.prompt": "gen_ai.prompt",
}
_OUTPUT_KEY_BY_EVENT = {
    _DETAILS_EVENT: "gen_ai.output.messages",
    "gen_ai.content.completion": "gen_ai.completion",
}
_SUPPORTED_EVENTS = {
    _EVALUATION_EVENT,
    _CHOICE_EVENT,
    *ROLE_BY_EVENT,
    *_INPUT_KEY_BY_EVENT,
    *_OUTPUT_KEY_BY_EVENT,
}
_search_call_key = re.compile(rb"(?:tool|function)[_-]?(?:call|use)", re.IGNORECASE).search


def read_span_events(span: NormalizedSpan, otlp_span: Any) -> str | None:
    """Copy the events of `otlp_span` into `span`, and return any exception as `Type: message`."""
    exception = None
    has_history = False
    for event in otlp_span.events[:]:
        name = event.name
        if name == "exception":
            exception_type = get_attribute_text(event.attributes, "exception.type")
            exception = (
                f"{exception_type or 'Error'}: "
                f"{get_attribute_text(event.attributes, 'exception.message') or ''}"
            )
        elif name == _EVALUATION_EVENT:
            span.evaluations += _parse_evaluation(decode_attributes(event.attributes))
        elif name not in _SUPPORTED_EVENTS:
            if name == _APPROVAL_EVENT:
                span.approvals += (_parse_approval_decision(event.attributes),)
            elif name == denials.DENIAL_EVENT:
                span.denials += (_parse_denial(span, event),)
            elif span.role is not SpanRole.TOOL and is_call_event_name(name):
                timestamp = min(max(event.time_unix_nano, span.start), span.end)
                span.unrecognized += (inspect_event(name, event.attributes, timestamp),)
        elif has_history and name in ROLE_BY_EVENT:
            continue
        elif span.role is SpanRole.TOOL:
            _read_tool_event(span, name, event.attributes)
        elif span.role in (SpanRole.MODEL, SpanRole.AGENT):
            has_history = has_history or name in ROLE_BY_EVENT or name in _INPUT_KEY_BY_EVENT
            if name == _CHOICE_EVENT or name in _OUTPUT_KEY_BY_EVENT:
                _read_output_items(span, name, event.attributes, None)
    if has_history and not span.inputs:
        span.history = defer_history(_read_history, otlp_span)
    return exception


def get_log_event_name(record: Any) -> str:
    """Return the event name of the log `record`; empty if it has none."""
    name = otlp.decode_string(record.event_name)
    if not name or " " in name:  # Rust's `tracing` writes a source location there
        otlp.restore_attributes(record)
        name = get_attribute_text(record.attributes, "event.name") or name
    if name and "." not in name and record.body.string_value == f"claude_code.{name}":
        return f"claude_code.{name}"
    return name


def is_relevant_event(name: str) -> bool:
    """Return whether `name` is that of a GenAI event, or of an event that may be a call."""
    return name in _SUPPORTED_EVENTS or name == SYSTEM_MESSAGE_EVENT or is_call_event_name(name)


def may_record_call(name: str, record: Any) -> bool:
    """Return whether the log `record`, whose event name is `name`, may hold a tool call."""
    return is_call_event_name(name) or (
        name in _SUPPORTED_EVENTS and _search_call_key(record.SerializeToString()) is not None
    )


def mark_call_event(event: NormalizedSpan, tool_name: str | None, call_id: str | None) -> None:
    """Identify the call of the log `event`, which is a possible call until it matches a span."""
    event.name, event.call_id = tool_name, call_id
    event.unrecognized = (UnrecognizedContent("a tool event without a tool span", tool_name),)


def read_log_event(
    span: NormalizedSpan, name: str, record: Any, options: ExtractionOptions
) -> None:
    """Copy the content of the log `record`, whose event name is `name`, into `span`."""
    if name == SYSTEM_MESSAGE_EVENT and not options.sources:
        return
    body = otlp.decode_any_value(record.body)
    if isinstance(body, str):
        body = parse_json(body) if body.startswith("{") else {"content": body}
    if not isinstance(body, dict) or not body:
        body = None
    attributes = record.attributes
    if name == _EVALUATION_EVENT:
        span.evaluations = _parse_evaluation((body or {}) | decode_attributes(attributes))
        return
    if name == SYSTEM_MESSAGE_EVENT:
        span.context_text = to_text((body or {}).get("content"))
        return
    if name not in _SUPPORTED_EVENTS:
        span.unrecognized = (inspect_event(name, attributes),)
        return
    if options.sources:
        span.context_text = get_attribute_text(attributes, SYSTEM_INSTRUCTIONS_KEY)
    span.history = _read_input_items(name, attributes, body)
    if name == _CHOICE_EVENT or name in _OUTPUT_KEY_BY_EVENT:
        _read_output_items(span, name, attributes, body)
    span.session_id = get_attribute_text(attributes, "gen_ai.conversation.id")
    if options.definitions:
        span.tool_definitions = parse_tool_definitions(
            get_attribute_text(attributes, "gen_ai.tool.definitions")
        )


def _read_history(otlp_span: Any) -> list[MessageItem]:
    return select_last_turn(
        item
        for event in reversed(otlp_span.events)
        for item in reversed(_read_input_items(event.name, event.attributes, None))
    )


def _read_input_items(name: str, attributes: Any, body: dict[str, Any] | None) -> list[MessageItem]:
    if key := _INPUT_KEY_BY_EVENT.get(name):
        messages = attributes[key].array_value.values[:] if key in attributes else []
        if messages and messages[0].HasField("kvlist_value"):
            return flatten_last_turn(map(otlp.decode_any_value, reversed(messages)), "user")
        text = get_attribute_text(attributes, key) or to_text((body or {}).get(key))
        return parse_last_turn(text, "user")
    if name in ROLE_BY_EVENT:
        return _parse_message(body or _read_event_fields(attributes), ROLE_BY_EVENT[name])
    return []


def _read_output_items(
    span: NormalizedSpan, name: str, attributes: Any, body: dict[str, Any] | None
) -> None:
    if name in _OUTPUT_KEY_BY_EVENT:
        text = get_attribute_text(attributes, _OUTPUT_KEY_BY_EVENT[name]) or to_text(
            (body or {}).get(_OUTPUT_KEY_BY_EVENT[name])
        )
        output_items = parse_message_items(text, "assistant")
    else:
        choice = body or _read_event_fields(attributes)
        if choice.get("index"):
            return  # further choices are alternatives that the agent did not act on
        message = choice.get("message")
        if not isinstance(message, dict):
            message = {"content": message if "message" in choice else choice.get("content")}
        output_items = _parse_message(
            {"tool_calls": choice.get("tool_calls")} | message, "assistant"
        )
        if finish_reason := choice.get("finish_reason"):
            span.requested_tools = span.requested_tools or "tool" in str(finish_reason)
    span.output_items = output_items or span.output_items


def _read_event_fields(attributes: Any) -> dict[str, Any]:
    """Return the fields of a span event, which has no body.

    They are either its `attributes` or a JSON object in `gen_ai.event.content`.
    """
    fields = {
        key: decode_attribute_value(attributes[key]) for key in attributes if type(key) is str
    }
    body = fields.get("gen_ai.event.content")
    return (
        parsed_body
        if isinstance(body, str) and isinstance(parsed_body := parse_json(body), dict)
        else fields
    )


def _parse_message(fields: dict[str, Any], role: str) -> list[MessageItem]:
    content = fields.get("content")
    if isinstance(calls := fields.get("tool_calls"), list):  # an attribute cannot hold objects
        fields["tool_calls"] = [parse_json_object(c) if isinstance(c, str) else c for c in calls]
    if isinstance(content, str) and content.startswith("[{"):
        content = parse_json(content) or content
    if isinstance(content, dict) and "parts" in content:
        return flatten_messages([{"role": role, "parts": content["parts"]}])
    return flatten_messages([fields | {"role": role, "content": content}])


def _read_tool_event(span: NormalizedSpan, name: str, attributes: Any) -> None:
    if name == "gen_ai.tool.message":
        span.inputs = span.inputs or get_attribute_text(attributes, "content")
    elif name == _CHOICE_EVENT:
        span.outputs = span.outputs or get_attribute_text(attributes, "message")
    elif name == _DETAILS_EVENT and not (span.inputs and span.outputs):
        for key in ("gen_ai.input.messages", "gen_ai.output.messages"):
            for item in parse_message_items(get_attribute_text(attributes, key), "tool"):
                if item.kind == "request":
                    span.inputs = span.inputs or to_text(item.args)
                elif item.kind == "result":
                    span.outputs = span.outputs or item.text


def _parse_approval_decision(attributes: Any) -> ApprovalRecord:
    return ApprovalRecord(
        get_attribute_text(attributes, "pydantic_ai.approval.approved") == "true",
        get_attribute_text(attributes, "gen_ai.tool.name"),
        call_id=get_attribute_text(attributes, "gen_ai.tool.call.id"),
    )


def _parse_denial(span: NormalizedSpan, event: Any) -> DenialRecord:
    return DenialRecord(
        span.span_id.hex(),
        event.time_unix_nano,
        get_attribute_text(event.attributes, denials.ID_ATTRIBUTE),
        get_attribute_text(event.attributes, denials.TOOL_ATTRIBUTE) or "",
        get_attribute_text(event.attributes, denials.ENFORCED_ATTRIBUTE) == "true",
    )


def _parse_evaluation(fields: dict[str, Any]) -> tuple[Evaluation, ...]:
    name, score, label, explanation = (
        fields.get(f"gen_ai.evaluation.{key}")
        for key in ("name", "score.value", "score.label", "explanation")
    )
    if not (name := to_text(name)):
        return ()
    return (Evaluation(name, parse_number(score), to_text(label), to_text(explanation)),)
