"""Selects the new part of a history: the last assistant turn and the messages after it."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.json import Decoder

from spanwarden.traces.normalization.attributes import to_text
from spanwarden.traces.normalization.messages.items import ASSISTANT_KINDS, MessageItem
from spanwarden.traces.normalization.messages.parsing import (
    add_message,
    extract_message_list,
    match_message_list,
    parse_messages,
)

_MIN_LONG_HISTORY_LENGTH = 4096


class _TextPart(Struct, gc=False, forbid_unknown_fields=True):
    type: Literal["text"]
    content: Annotated[str, Meta(min_length=1)]


class _TextMessage(Struct, gc=False, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    parts: tuple[_TextPart]
    finish_reason: str | None = None


_decode_json = Decoder().decode
_decode_text_messages = Decoder(list[_TextMessage]).decode


def parse_last_turn(text: str | None, role: str) -> list[MessageItem]:
    """Return the items in the attribute value `text` from the last assistant turn on.

    A long history is decoded from its end, so the cost does not depend on the earlier messages.
    """
    if not text:
        return []
    try:
        if len(text) >= _MIN_LONG_HISTORY_LENGTH:
            messages = extract_message_list(text) if text[0] == "{" else text
            return flatten_last_turn(_decode_newest_first(messages), role)
        if '"parts"' in text[:40]:  # GenAI messages with one text part each have a fast path
            return select_last_turn(
                [
                    MessageItem(message.role, to_text(message.parts[0].content))
                    for message in reversed(_decode_text_messages(text))
                    if message.role != "system"
                ]
            )
    except ValueError, RecursionError:
        pass
    return flatten_last_turn(reversed(parse_messages(text)), role)


def _decode_newest_first(text: str) -> Iterator[Any]:
    """Yield the messages of the JSON list `text` in reverse, or raise `ValueError`.

    A message is found by the first key of the first message. If that finds a nested object, the
    text from there on has unbalanced brackets, and does not decode.
    """
    match = match_message_list(text)
    if not (match and text.endswith("]" * len(match["brackets"]))):
        raise ValueError("text is not a complete list of messages")
    first_start, end = match.start("opening"), len(text) - len(match["brackets"])
    while end > first_start:
        start = text.rindex(match["opening"], first_start, end)
        yield from reversed(_decode_json(f"[{text[start:end]}]"))
        end = text.rindex(",", first_start, start) if start > first_start else 0


def flatten_last_turn(newest_first: Iterable[Any], role: str = "") -> list[MessageItem]:
    """Return the items of the messages `newest_first` from the last assistant turn on, in order."""
    items: list[MessageItem] = []
    has_assistant_item = False
    for message in newest_first:
        if type(message) is dict:
            if has_assistant_item and message.get("role") in ("user", "tool"):
                break
            message_items: list[MessageItem] = []
            add_message(message_items, message, role)
            if message_items:
                if has_assistant_item and message_items[-1].kind not in ASSISTANT_KINDS:
                    break
                has_assistant_item = has_assistant_item or message_items[0].kind in ASSISTANT_KINDS
                items += message_items[::-1]
    return select_last_turn(items)


def select_last_turn(newest_first: Iterable[MessageItem]) -> list[MessageItem]:
    """Return the last assistant turn in `newest_first` and all later items, oldest first."""
    items = []
    has_assistant_item = False
    for item in newest_first:
        if item.kind in ASSISTANT_KINDS:
            has_assistant_item = True
        elif has_assistant_item:
            break
        items.append(item)
    return items[::-1]
