"""Decodes attribute values, and unwraps tool arguments and tool results."""

import ast
import json
import math
import re
import warnings
from typing import Any

import msgspec

from spanwarden.traces.model import MASKS_ATTRIBUTE
from spanwarden.traces.otlp import protobuf as otlp

MAX_NESTING = 64
"""Arguments and schemas that are nested deeper are treated as hidden."""
MAX_TOKENS = 2**40
_MAX_REPR_LENGTH = 100_000
_LENGTH_LIMITS = frozenset(
    [2**exponent - reserved for exponent in range(7, 21) for reserved in (0, 1)]
    + [factor * 10**exponent for factor in (10, 20, 25, 30, 40, 50, 80) for exponent in (2, 3, 4)]
    + [200, 250, 500]
)
"""Typical values of an exporter's attribute length limit, in characters or UTF-8 bytes."""
_CANDIDATE_LENGTHS = frozenset(limit + suffix for limit in _LENGTH_LIMITS for suffix in (0, 3))
"""The lengths of ASCII text that fills a limit, with or without an appended `...`."""
_MIN_CONCLUSIVE_LENGTH_LIMIT = 1000

REDACTION_MARKERS = frozenset(
    {"__REDACTED__", "[REDACTED]", "<REDACTED>", "<redacted>", "<not serializable>"}
)

_decode_json = msgspec.json.Decoder().decode
_validate_json = msgspec.json.Decoder(msgspec.Raw).decode
_encode_json = msgspec.json.Encoder().encode
_match_json_start = re.compile(r'\s*(\[\s*)*\{\s*"').match
_match_data_start = re.compile(r"""\s*(\[\s*)*[\[{]\s*["']""").match
_decode_first_value = json.JSONDecoder(strict=False).raw_decode
_match_envelope_start = re.compile(
    r'\[?+\s*+\{\s*+"(?:type|text|json|content|output|result|blocks|lc|_?meta|is_?[eE]rror'
    r'|result_?[tT]ype|structured_?[cC]ontent)"'
    r"|\".|\{'"  # a JSON string, or the repr of a Python dict
).match
_search_truncation_marker = re.compile(
    r"[\[<(]truncated[^\n]{0,40}[\]>)]\W{0,4}$", re.IGNORECASE
).search


def parse_json(text: str | None) -> Any:
    """Return `text` parsed as data that can be encoded again, or `None` if it is not JSON."""
    if not text:
        return None
    try:
        return _decode_json(text)
    except ValueError, RecursionError:
        pass
    try:
        # Python's encoder writes NaN, Infinity and lone surrogates, which JSON does not allow.
        return _make_encodable(
            json.loads(text, parse_constant=str, parse_float=_parse_finite_float, strict=False)
        )
    except ValueError, RecursionError:
        return None


def parse_json_object(text: str | None) -> dict[str, Any]:
    value = parse_json(text)
    return value if isinstance(value, dict) else {}


def _parse_finite_float(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _make_encodable(value: Any) -> Any:
    return _decode_json(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def parse_python_literal(text: str) -> Any:
    if len(text) > _MAX_REPR_LENGTH:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _make_encodable(ast.literal_eval(text))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None


def has_json_prefix(text: str) -> bool:
    return _match_json_start(text) is not None


def exceeds_max_nesting(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def to_text(value: Any) -> str | None:
    """Return a string `value` unchanged and other data as JSON; `None` for a redaction marker."""
    if isinstance(value, str):
        return None if len(value) < 20 and value in REDACTION_MARKERS else value
    return None if value is None else _encode_json(value).decode()


def decode_attribute_value(value: Any) -> Any:
    """Return the `AnyValue` `value` as Python data, with a fast path for strings."""
    text = value.string_value
    return text if text and type(text) is str else otlp.decode_any_value(value)


def get_attribute_text(attributes: Any, key: str) -> str | None:
    if key not in attributes:
        return None
    value = attributes[key]
    text = value.string_value
    return to_text(text if text and type(text) is str else otlp.decode_any_value(value))


def list_keys_with_prefix(attributes: Any, prefix: str) -> list[str]:
    """Return the valid UTF-8 keys that start with `prefix`, sorted since map order is arbitrary."""
    upper_bound = prefix + "\U0010ffff"
    return sorted([key for key in attributes if type(key) is str and prefix <= key < upper_bound])


def decode_attributes(
    attributes: Any, prefix: str = "", omitted_prefixes: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return the attributes under `prefix`, with it removed. NaN and infinity become `None`."""
    keys = list_keys_with_prefix(attributes, prefix)
    if omitted_prefixes:
        keys = [key for key in keys if not key.startswith(omitted_prefixes)]
    if not keys:
        return {}
    decoded_attributes: dict[str, Any] = _decode_json(
        _encode_json({key[len(prefix) :]: decode_attribute_value(attributes[key]) for key in keys})
    )
    return decoded_attributes


def read_masks(attributes: Any) -> dict[str, int]:
    return msgspec.json.decode(attributes[MASKS_ATTRIBUTE].string_value, type=dict[str, int])


def parse_number(value: Any) -> float | None:
    """Return `value`, a number or numeric string, as a finite float; otherwise `None`."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except ValueError, OverflowError:
        return None
    return number if math.isfinite(number) else None


def parse_token_count(value: Any) -> int | None:
    number = value if type(value) is int else parse_number(value)
    return int(number) if number is not None and 0 <= number < MAX_TOKENS else None


def parse_token_usage(usage: dict[str, Any]) -> tuple[int | None, int | None]:
    """Return the input and output token counts in a response's `usage` object."""
    input_tokens = parse_token_count(usage.get("input_tokens", usage.get("prompt_tokens")))
    if input_tokens is not None:  # Anthropic reports cached tokens separately
        for key in ("cache_read_input_tokens", "cache_creation_input_tokens"):
            input_tokens += parse_token_count(usage.get(key)) or 0
    return input_tokens, parse_token_count(
        usage.get("output_tokens", usage.get("completion_tokens"))
    )


def parse_arguments(value: Any) -> dict[str, Any] | None:
    """Return `value`, a dict, JSON text or Python repr, as named arguments; otherwise `None`."""
    is_shallow = False
    if isinstance(value, str):
        text, is_shallow = value, len(value) <= 2 * MAX_NESTING
        value = parse_json(text)
        if is_shallow and type(value) is dict:
            return value
        if isinstance(value, str):  # double-encoded JSON
            value = parse_json(value)
        elif value is None and text.startswith("{'"):
            value = parse_python_literal(text)
    return (
        value
        if isinstance(value, dict) and (is_shallow or not exceeds_max_nesting(value))
        else None
    )


def bind_call_arguments(args: dict[str, Any], parameter_names: list[str]) -> dict[str, Any] | None:
    """Return the `args` and `kwargs` of a recorded Python call, bound to `parameter_names`.

    Other arguments are returned unchanged. Return `None` if a positional argument has no name.
    """
    if not args or not args.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}:
        return args
    positional_args, keyword_args = args.get("args", []), args.get("kwargs", {})
    if not isinstance(positional_args, list) or not isinstance(keyword_args, dict):
        return args
    if "kwargs" in parameter_names or (
        "kwargs" not in args and (not parameter_names or "args" in parameter_names)
    ):
        return args  # the tool's own parameters have these names
    single_argument = positional_args[0] if len(positional_args) == 1 and not keyword_args else None
    if isinstance(single_argument, dict) and (
        not parameter_names or single_argument.keys() <= set(parameter_names)
    ):
        return single_argument
    if len(positional_args) > len(parameter_names):
        return None
    return dict(zip(parameter_names, positional_args, strict=False)) | keyword_args


def is_truncated(text: str) -> bool:
    """Return whether `text` has a truncation marker, a typical limit's length, or open data."""
    if text[-1:] in "}]":
        try:
            _validate_json(text)
        except ValueError, RecursionError:
            pass
        else:
            return False
    if text[-1:] != "}" and _search_truncation_marker(text[-64:]):
        return True
    if (len(text) in _CANDIDATE_LENGTHS or not text.isascii()) and _ends_at_length_limit(text):
        return True
    if not _match_data_start(text) or all(
        text.count(opening) <= text.count(closing) for opening, closing in ("{}", "[]")
    ):
        return False
    try:
        _decode_first_value(text.lstrip())  # the open brackets may be inside strings
    except ValueError, RecursionError:
        return text[-1] not in "}]" or parse_python_literal(text) is None
    return False


def _ends_at_length_limit(text: str) -> bool:
    """Return whether `text`, with or without a final ellipsis, fills one of `_LENGTH_LIMITS`."""
    lengths = [len(text)]
    if not text.isascii():
        # A limit in bytes also removes the character that it would split.
        byte_count = len(text.encode(errors="replace"))
        lengths += range(byte_count, byte_count + (1 if text[-1].isascii() else 4))
    if text.endswith(("...", "…")):
        lengths.append(len(text) - (3 if text[-1] == "." else 1))
    elif lengths[0] < _MIN_CONCLUSIVE_LENGTH_LIMIT and text[-1] in ".!?。":
        return False  # Many complete sentences have one of the short lengths.
    return not _LENGTH_LIMITS.isdisjoint(lengths)


def parse_tool_result(value: Any) -> tuple[str | None, bool]:
    """Return the unwrapped text of the tool result `value`, and whether it is marked as failed."""
    if type(value) is not str:
        return _unwrap_result(value) or (to_text(value), False)
    if _match_envelope_start(value):
        is_repr = value[0] == "{" and value[1] == "'"
        parsed = parse_python_literal(value) if is_repr else parse_json(value)
        if isinstance(parsed, str) or (is_repr and parsed is not None):
            return to_text(parsed), False
        return _unwrap_result(parsed) or (value, False)
    return (None if len(value) < 20 and value in REDACTION_MARKERS else value), False


def _unwrap_result(value: Any) -> tuple[str | None, bool] | None:
    """Return the text and failure flag in a framework's result envelope; `None` for other data."""
    if not isinstance(value, dict):
        blocks = _join_text_blocks(value)
        return None if blocks is None else (blocks, False)
    message = value
    for key in ("output", "kwargs", "data"):
        if isinstance(message.get(key), dict):
            message = message[key]
    if "tool_call_id" in message and "content" in message:  # LangChain's ToolMessage
        content = message["content"]
        return _join_text_blocks(content) or to_text(content), message.get("status") == "error"
    if "raw_output" in value and "tool_name" in value:  # LlamaIndex's ToolOutput
        return to_text(value["raw_output"]), value.get("is_error") is True
    is_error = value.get("isError", value.get("is_error"))
    if isinstance(is_error, bool):  # MCP's CallToolResult
        text = _join_text_blocks(value.get("content"))
        return text if text and _is_text_complete(text, value) else to_text(value), is_error
    text = _join_text_blocks([value]) if value.get("type") == "text" else None
    return None if text is None else (text, False)


def _is_text_complete(text: str, envelope: dict[str, Any]) -> bool:
    """Return whether `text` contains all the data in the MCP result `envelope`."""
    if not envelope.keys() <= _MCP_KEYS:
        return False
    data = envelope.get("structuredContent") or envelope.get("structured_content")
    # MCP servers wrap a non-object result in the key "result".
    return not isinstance(data, dict) or data.keys() == {"result"} or data == parse_json(text)


def _join_text_blocks(value: Any) -> str | None:
    """Return the joined text of the content blocks in `value`, or `None` for any other data."""
    if not isinstance(value, list) or not value:
        return None
    texts = []
    for block in value:
        if not isinstance(block, dict) or not block.keys() <= _BLOCK_KEYS:
            return None
        if len(block) > 1 and block.get("type") not in _BLOCK_TYPES:
            return None
        if block.get("id") and not str(block["id"]).startswith(("lc_", "msg_")):
            return None  # the tool's own record id, not a block id from LangChain or OpenAI
        text = to_text(block.get("text", block.get("json")))
        if text is None:
            return None
        texts.append(text)
    return "\n".join(texts)


_BLOCK_KEYS = {"type", "text", "json", "annotations", "meta", "_meta", "id", "cache_control"}
_BLOCK_TYPES = ("text", "input_text", "output_text", "json")
_MCP_KEYS = {
    *("content", "isError", "is_error", "structuredContent", "structured_content"),
    *("meta", "_meta", "resultType", "result_type", "type", "tool_use_id"),
}


def unquote_json_string(text: str | None) -> str | None:
    """Return the decoded value if `text` is a JSON string, and otherwise `text` unchanged."""
    return (
        parsed if text and text[0] == '"' and isinstance(parsed := parse_json(text), str) else text
    )
