"""Parses the content blocks of a message: text, tool requests and tool results."""

from typing import Any

from spanwarden.traces.normalization import provider_tools
from spanwarden.traces.normalization.attributes import (
    exceeds_max_nesting,
    parse_tool_result,
    to_text,
)
from spanwarden.traces.normalization.flattened import to_indexed_list
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.unrecognized import describe_unknown_part

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", None)
_REQUEST_TYPES = {"tool_call", "tool-call", "tool_use", "function_call", "custom_tool_call"}
_RESULT_TYPES = {
    *("tool_call_response", "tool-result", "tool-error", "tool_result", "function_result"),
    *("function_call_output", "custom_tool_call_output"),
}
# Bedrock, Gemini and Haystack identify a block's type by its only key.
_REQUEST_KEYS = ("toolUse", "function_call", "functionCall", "tool_call")
_RESULT_KEYS = ("toolResult", "function_response", "functionResponse", "tool_call_result")
_CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
_RESULT_CONTENT_KEYS = ("response", "result", "output", "content", "outputs", "results", "error")


def is_request_type(block_type: Any) -> bool:
    return isinstance(block_type, str) and (
        block_type in _REQUEST_TYPES or block_type in provider_tools.TOOL_NAME_BY_ITEM_TYPE
    )


def _get_first_value(value: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (candidate := value.get(key)) is not None:
            return candidate
    return None


def _to_identifier(value: Any) -> str | None:
    return value or None if isinstance(value, str) else to_text(value)


def is_text_block(block: Any) -> bool:
    return type(block) is dict and (block.get("type") == "text" or block.keys() == {"text"})


def add_unknown_part(items: list[MessageItem], part: dict[str, Any], is_in_message: bool) -> None:
    """Append an `unrecognized` item to `items` if the unsupported `part` may be a request."""
    if shape := describe_unknown_part(part, is_in_message=is_in_message):
        request = parse_request(part)
        items.append(MessageItem("unrecognized", shape, request.name, request.call_id))


def add_tool_message(items: list[MessageItem], message: dict[str, Any], content: Any) -> None:
    if isinstance(content, dict) and content.get("type") == "function":
        return  # Langfuse lists tool definitions as tool messages
    if "parts" in message and isinstance(content, list):
        content = add_blocks([], content, False)
    for call_id in to_indexed_list(message.get("tool_call_ids")) or [
        _get_first_value(message, _CALL_ID_KEYS)
    ]:
        item = parse_result(message, content)
        item.call_id = _to_identifier(call_id)
        items.append(item)


def add_blocks(
    items: list[MessageItem], blocks: list[Any], skip_requests: bool, is_assistant: bool = False
) -> str | None:
    """Append the requests and results in `blocks` to `items`.

    Return the text that follows the last result.
    """
    texts = []
    for block in blocks:
        if type(block) is not dict:
            texts += [block] if type(block) is str else []
        elif (kind := block.get("type")) != "text" and add_block(items, block):
            if items[-1].kind == "result":
                texts.clear()
            elif skip_requests and not items[-1].is_provider_run:
                items.pop()  # the message lists it again under `tool_calls`
        elif kind in _TEXT_TYPES and not block.get("thought"):
            text = to_text(block.get("content") or block.get("text") or block.get("refusal"))
            if text:
                texts.append(text)
            elif is_assistant and kind is None:
                add_unknown_part(items, block, is_in_message=True)
        elif is_assistant and not (skip_requests and "name" in block):
            add_unknown_part(items, block, is_in_message=True)
    return "\n".join(texts) if texts else None


def add_block(items: list[MessageItem], block: dict[str, Any]) -> bool:
    """Append `block` to `items` if it is a tool request or result, and return whether it was."""
    kind = block.get("type")
    if not isinstance(kind, str):
        for key in _REQUEST_KEYS + _RESULT_KEYS:
            if isinstance(inner := block.get(key), dict):
                items.append(parse_request(inner) if key in _REQUEST_KEYS else parse_result(inner))
                return True
        return add_provider_blocks(items, provider_tools.convert_gemini_part(block))
    if kind in _REQUEST_TYPES:
        items.append(parse_request(block))
    elif kind in _RESULT_TYPES or kind.endswith("_tool_result"):
        items.append(parse_result(block))
    else:
        return add_provider_blocks(items, provider_tools.convert_typed_block(block, kind))
    return True


def add_provider_blocks(
    items: list[MessageItem], blocks: provider_tools.ProviderBlocks | None
) -> bool:
    """Append the request and result in `blocks` to `items`, and return whether there were any."""
    if blocks is None:
        return False
    if blocks.request is not None:
        items.append(parse_request(blocks.request))
        items[-1].is_provider_run = blocks.is_provider_run
    if blocks.result is not None:
        items.append(parse_result(blocks.result))
    return True


def parse_request(call: dict[str, Any]) -> MessageItem:
    function = call.get("function") or call.get("custom")
    if not isinstance(function, dict):
        function = call
    name = function.get("name") or function.get("toolName") or function.get("tool_name")
    args = function.get("arguments")
    if args is None:
        args = _get_first_value(function, ("args", "input"))
    if type(args) in (dict, list) and exceeds_max_nesting(args):
        args = None
    call_id = call.get("call_id") or call.get("id") or _get_first_value(call, _CALL_ID_KEYS)
    if type(name) is not str or type(call_id) is not str:
        name, call_id = _to_identifier(name), _to_identifier(call_id)
    if name in provider_tools.TOOL_NAME_BY_ITEM_TYPE:  # a library used the item's type as its name
        name = provider_tools.TOOL_NAME_BY_ITEM_TYPE[name]
    is_builtin = call.get("providerExecuted") is True or call.get("builtin") is True
    return MessageItem("request", None, name, call_id, args, False, is_builtin)


def parse_result(block: dict[str, Any], content: Any = None) -> MessageItem:
    if content is None:
        content = _get_first_value(block, _RESULT_CONTENT_KEYS)
    kind = block.get("type")
    if kind == "tool-result" and isinstance(content, dict) and "value" in content:
        kind, content = content.get("type"), content["value"]
    text, failed = parse_tool_result(content)
    failed = (
        failed
        or bool(block.get("is_error") or block.get("isError") or block.get("error"))
        or provider_tools.is_failed_result(block, content)
        or kind in ("tool-error", "error-text", "error-json")
    )
    if type(origin := block.get("origin")) is dict:  # Haystack repeats the request
        block = {"name": origin.get("tool_name"), "id": origin.get("id")}
    name = _to_identifier(block.get("name") or block.get("toolName"))
    return MessageItem(
        "result", text, name, _to_identifier(_get_first_value(block, _CALL_ID_KEYS)), None, failed
    )
