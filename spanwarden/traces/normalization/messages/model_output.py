"""Parses a model's response."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from spanwarden.traces.normalization.attributes import (
    to_text,
)
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.parsing import parse_message_items

search_call_marker = re.compile(
    r'"(?:\w*tool[_-]?(?:[cC]all|[uU]se)\w*|\w+_call|functionCall|executable_?[cC]ode)"'
    r"(?!\s*:\s*(?:null|\[\]|\d|true|false))"
).search
"""Finds a key or type that introduces a tool request in JSON text, which may be truncated."""
_EMPTY_CALL_LIST = re.compile(r'"tool_call(?:s|_chunks)":\s*(?:\[\]|null)')


class _OutputPart(Struct, gc=False):
    type: Literal["text", "tool_call"]
    content: str | None = None
    name: str | None = None
    id: str | None = None
    arguments: Any = None


class _OutputMessage(Struct, gc=False):
    role: Literal["assistant"]
    parts: tuple[_OutputPart]


_decode_single_part_output = Decoder(tuple[_OutputMessage]).decode


def parse_model_output(text: str) -> list[MessageItem]:
    """Return the items in the model output `text`.

    The common case, one message with one part in the GenAI format, has a fast path.
    """
    try:  # an exception costs more than the test of the first character
        block = _decode_single_part_output(text)[0].parts[0] if text[:1] == "[" else None
    except ValueError, RecursionError:
        block = None
    if block is None:
        return parse_message_items(text, "assistant") or _parse_truncated_output(text)
    # Longer text may contain arguments that exceed `MAX_NESTING`.
    if block.arguments is not None and block.type == "tool_call" and len(text) < 400:
        return [MessageItem("request", None, block.name, block.id, block.arguments)]
    if block.content and block.type == "text":
        return [MessageItem("assistant", to_text(block.content))]
    return parse_message_items(text, "assistant")


def _parse_truncated_output(text: str) -> list[MessageItem]:
    """Return an answer without text if the truncated `text` has only empty tool call lists."""
    is_answer = _EMPTY_CALL_LIST.search(text) and not search_call_marker(text)
    return [MessageItem("assistant")] if is_answer else []
