"""Parses the chat messages of any provider or framework into a flat list of items."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder

from spanwarden.traces.normalization import provider_tools
from spanwarden.traces.normalization.attributes import (
    REDACTION_MARKERS,
    has_json_prefix,
    parse_json,
    to_text,
)
from spanwarden.traces.normalization.flattened import to_indexed_list
from spanwarden.traces.normalization.messages.blocks import (
    add_block,
    add_blocks,
    add_provider_blocks,
    add_tool_message,
    add_unknown_part,
    is_request_type,
    is_text_block,
    parse_request,
)
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.unrecognized import find_call_key
from spanwarden.util.formatting import truncate_text

ROLE_ALIASES = {
    **dict.fromkeys(("user", "human", "humanmessage"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "aimessage", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("tool", "function", "toolmessage"), "tool"),
    # smolagents repeats its tool calls as prose under these roles.
    "tool-call": "assistant",
    "tool-response": "tool",
}
_CONTAINER_KEYS = (
    *("messages", "choices", "generations", "candidates", "contents", "content"),
    *("inputs", "outputs", "input", "output", "task", "prompt", "raw", "replies", "tool_messages"),
)
# An object with one of these keys may be a message itself, and not a container.
_MESSAGE_KEYS = ("role", "lc", "type", "tool_calls", "grounding_metadata")
_TRANSCRIPT_KEYS = ("contents", "history", "traj", "chat_history", "conversation")
_PLAIN_MESSAGE_KEYS = {"role", "content", "parts", "finish_reason", "tool_calls", "function_call"}
match_message_list = re.compile(r'(?P<brackets>\[\[?)\s*(?P<opening>\{\s*"\w+")').match
"""Matches the start of a JSON list of objects, which LangChain wraps in a second list."""
_decode_raw = Decoder(Raw).decode
_decode_raw_fields = Decoder(dict[str, Raw]).decode


def parse_message_items(text: str | None, role: str) -> list[MessageItem]:
    """Return every item in the attribute value `text`. Plain text is one message from `role`."""
    return flatten_messages(parse_messages(text), role)


def flatten_messages(messages: Iterable[Any], role: str = "") -> list[MessageItem]:
    """Return the items of `messages`; `role` is the default for a message that has none."""
    items: list[MessageItem] = []
    for message in messages:
        if isinstance(message, dict):
            add_message(items, message, role)
    return items


def find_messages_key(document: dict[str, Any]) -> str | None:
    """Return the key under which the transcript `document` has its messages, or `None`."""
    if "messages" in document:
        return "messages"
    for key in _TRANSCRIPT_KEYS:
        messages = document.get(key)
        if isinstance(messages, list) and any(
            isinstance(message, dict) and "role" in message for message in messages
        ):
            return key
    return None


def extract_message_list(request: str) -> str:
    """Return the JSON list of messages that `request` is or contains, without decoding it.

    Raise `ValueError` or `RecursionError` if `request` is invalid, or needs `parse_messages`.
    """
    if request[:1] == "[":
        _decode_raw(messages := request)
    else:
        fields = _decode_raw_fields(request)
        key = next(filter(fields.__contains__, (*_MESSAGE_KEYS, *_CONTAINER_KEYS)), None)
        messages = bytes(fields[key]).decode() if key in _CONTAINER_KEYS else ""
    if not match_message_list(messages):
        raise ValueError("request has no list of messages")
    return messages


def parse_messages(text: str | None) -> list[Any]:
    if not text or (len(text) < 20 and text in REDACTION_MARKERS):
        return []
    value = parse_json(text) if text[0] in '[{" \n' else None
    if type(value) is list:
        return value[0] if value and type(value[0]) is list else value
    if not isinstance(value, dict | str):
        return [] if has_json_prefix(text) or text == "null" else [{"content": text}]
    while isinstance(value, dict) and "role" not in value and "lc" not in value:
        if value.get("tool_calls") or is_request_type(value.get("type")):
            break
        if "grounding_metadata" in value and "content" in value:
            break
        value = next(filter(None, map(value.get, _CONTAINER_KEYS)), None)
    if isinstance(value, list):
        return value[0] if value and isinstance(value[0], list) else value
    return [value if isinstance(value, dict) else {"content": value}] if value else []


def _unwrap_message(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message inside a choice, a candidate or a serialized LangChain message."""
    for key in ("message", "kwargs", "data", "content"):
        inner = message.get(key)
        if type(inner) is dict and (key != "content" or "parts" in inner):
            message = inner
    return message


def add_message(items: list[MessageItem], message: dict[str, Any], role: str) -> None:
    declared_role = message.get("role")
    if declared_role is None:
        add_provider_blocks(items, provider_tools.convert_grounding_metadata(message))
        message = _unwrap_message(message)
        declared_role = message.get("role") or message.get("type")
        if "role" not in message and add_block(items, message):
            return
        if declared_role is None and message.keys().isdisjoint(
            ("content", "parts", "tool_calls", "text")
        ):
            add_unknown_part(items, message, is_in_message=False)
            return
    kind = ROLE_ALIASES.get(
        declared_role.lower()
        if isinstance(declared_role, str) and declared_role != "message"
        else role
    )
    if kind is None:
        _add_unknown_message(items, message, declared_role)
        return
    content = message.get("parts") or message.get("content", message.get("text"))
    if not content and "contents" in message:
        content = to_indexed_list(message["contents"])
    initial_count = len(items)
    calls = message.get("tool_calls")
    texts, ends_with_text = content, False
    if isinstance(content, list):
        texts = add_blocks(items, content, bool(calls), is_assistant=kind == "assistant")
        ends_with_text = bool(texts) and not calls and is_text_block(content[-1])
    if kind == "tool":
        if len(items) == initial_count:
            add_tool_message(items, message, content or texts)
        return
    if kind == "assistant" and (
        calls or "function_call" in message or "invalid_tool_calls" in message
    ):
        calls = to_indexed_list(calls) or [message.get("function_call")]
        calls = [*calls, *to_indexed_list(message.get("invalid_tool_calls"))]
        items += [parse_request(call) for call in calls if isinstance(call, dict)]
    if kind == "assistant" and len(items) == initial_count:
        _add_unknown_fields(items, message)
    if texts or len(items) == initial_count:
        # Text follows a message's results, and precedes its requests unless it is the last block.
        insert_index = (
            initial_count
            if len(items) > initial_count and items[-1].kind == "request" and not ends_with_text
            else len(items)
        )
        items.insert(
            insert_index, MessageItem("user" if kind == "user" else "assistant", to_text(texts))
        )


def _add_unknown_message(items: list[MessageItem], message: dict[str, Any], role: Any) -> None:
    """Append an `unrecognized` item for each possible request in a `message` of an unknown role."""
    if role in ("system", "developer"):
        return
    if "role" not in message and role not in (None, "message"):
        add_unknown_part(items, message, is_in_message=False)
        return
    shape = f"a message with the role {truncate_text(str(role))}"
    items += [
        MessageItem("unrecognized", shape, item.name, item.call_id)
        for item in flatten_messages([message | {"role": "assistant"}])
        if item.kind in ("request", "unrecognized")
    ]


def _add_unknown_fields(items: list[MessageItem], message: dict[str, Any]) -> None:
    """Append an `unrecognized` item if a field of `message`, which has no request, may hold one."""
    if message.keys() <= _PLAIN_MESSAGE_KEYS and not message.get("tool_calls"):
        return
    for fields in (message, message.get("additional_kwargs")):
        if isinstance(fields, dict) and (key := find_call_key(fields)):
            items.append(
                MessageItem("unrecognized", f"a message with the key {truncate_text(key)}")
            )
            return
