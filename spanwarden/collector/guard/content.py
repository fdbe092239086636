"""Decodes the bodies of guard requests, and limits the size of their content."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from spanwarden.collector.receivers.errors import RejectionError, RejectionReason
from spanwarden.errors import InputError
from spanwarden.rules.guard.events import to_arguments

MAX_CONTENT_BYTES = 2**20
"""Larger arguments are rejected. A larger result or message is recorded as hidden."""

_ESCAPE = re.compile(
    rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(?P<lone_surrogate>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


def decode_request[T](body: bytes, request_type: type[T]) -> T:
    """Return `body` as `request_type`, or raise an `InputError` that names the invalid field.

    A lone surrogate, as in text that JavaScript truncated, is read as U+FFFD.
    """
    try:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=request_type)
        body = _ESCAPE.sub(lambda match: rb"\ufffd" if match["lone_surrogate"] else match[0], body)
        return msgspec.json.decode(body, type=request_type)
    except (ValueError, RecursionError) as error:
        raise InputError(f"invalid request body: {str(error)[:300]}") from None


def read_arguments(raw: Raw, field_name: str = "args") -> dict[str, Any] | None:
    """Return the JSON object `raw` or the one that it holds as text; `None` if it is hidden."""
    if len(raw) > MAX_CONTENT_BYTES:
        message = f"`{field_name}` is over {MAX_CONTENT_BYTES:,} bytes"
        raise RejectionError(RejectionReason.TOO_LARGE, message)
    if not bytes(raw).startswith((b"{", b'"', b"null")):
        raise InputError(f"`{field_name}` must be an object, its JSON text or null")
    return to_arguments(read_text(raw))


def read_text(raw: Raw) -> str | None:
    """Return the JSON string `raw` decoded, or other JSON as text; `None` if it is hidden."""
    if not 0 < len(raw) <= MAX_CONTENT_BYTES:
        return None
    data = bytes(raw)
    try:
        return msgspec.json.decode(data, type=str) if data.startswith(b'"') else data.decode()
    except ValueError:
        return None
