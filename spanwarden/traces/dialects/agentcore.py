"""The log records into which AgentCore's OpenTelemetry distribution moves a span's content.

Each message wraps one attribute value or the attributes of one span event.
"""

from typing import Any

from spanwarden.traces.dialects.openllmetry import unwrap_tool_content
from spanwarden.traces.normalization.attributes import parse_arguments, parse_tool_result, to_text
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.last_turn import select_last_turn
from spanwarden.traces.normalization.messages.parsing import parse_message_items
from spanwarden.traces.normalization.span import NormalizedSpan
from spanwarden.traces.otlp import protobuf as otlp


def read_content_record(event: NormalizedSpan, record: Any) -> None:
    """Read `record` as both a tool's and a model's content, since its span may arrive later."""
    body = parse_arguments(otlp.decode_any_value(record.body)) or {}
    inputs, outputs = _list_contents(body.get("input")), _list_contents(body.get("output"))
    event.context_text = next((text for role, text in inputs if role == "system"), None)
    inputs = [(role, text) for role, text in inputs if role != "system"]
    event.history = select_last_turn(reversed(_parse_items(inputs)))
    event.output_items = _parse_items(outputs)
    event.inputs, event.outputs = (texts[-1][1] if texts else None for texts in (inputs, outputs))
    unwrap_tool_content(event)
    event.inputs = None if event.args is not None else event.inputs
    event.args = parse_arguments(event.inputs) if event.args is None else event.args
    event.outputs, is_failure = parse_tool_result(event.outputs)
    event.error = "" if is_failure else None


def _list_contents(section: Any) -> list[tuple[str, str | None]]:
    """Return the role and the text of each message in `section`."""
    messages = section.get("messages") if isinstance(section, dict) else None
    contents = []
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            content = message.get("content")
            if isinstance(content, dict):
                content = content.get("content", content.get("message", content))
            contents.append((str(message.get("role")), to_text(content)))
    return contents


def _parse_items(contents: list[tuple[str, str | None]]) -> list[MessageItem]:
    return [item for role, text in contents for item in parse_message_items(text, role)]
