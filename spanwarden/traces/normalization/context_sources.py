"""Reads the text that an agent was given apart from user messages and tool results."""

from collections.abc import Collection
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from spanwarden.traces.normalization.attributes import (
    decode_attributes,
    get_attribute_text,
    parse_json,
    to_text,
)
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole

SYSTEM_INSTRUCTIONS_KEY = "gen_ai.system_instructions"
SYSTEM_ROLES = ("system", "developer")
SYSTEM_MESSAGE_EVENT = "gen_ai.system.message"

_RETRIEVAL_KINDS = {"retrieval", "retrieve", "retriever", "search_memory", "memory"}
_DOCUMENT_KEYS = (
    *("gen_ai.retrieval.documents", "gen_ai.memory.records", "output.value", "gen_ai.completion"),
    *("langfuse.observation.output", "mlflow.spanOutputs", "traceloop.entity.output"),
)
_PROMPT_ATTRIBUTES = (
    SYSTEM_INSTRUCTIONS_KEY,
    "llm.input_messages.0.message.role",
    "gen_ai.prompt.0.role",
    "input.value",
)
_PROMPT_KEYS = ("system", "instructions", "system_instruction", "systemInstruction")
_CONTAINER_KEYS = ("messages", "input", "config", "kwargs", "data")
_MAX_CONTAINER_DEPTH = 5
_NO_REQUEST = ("", "", None)


class _Message(Struct, gc=False):
    role: str
    content: Raw = Raw()
    parts: Raw = Raw()


_decode_messages = Decoder(list[_Message]).decode


def list_prompt_keys(keys: Collection[str]) -> list[str]:
    """Return those of a span's attribute `keys` that can lead to its system prompt."""
    return [key for key in _PROMPT_ATTRIBUTES if key in keys]


def read_retrieved_text(span: NormalizedSpan, attributes: Any, marker_value: str) -> None:
    """Set `span.context_text` if `marker_value` marks a retrieval or a memory search."""
    if span.error is None and str(marker_value).strip('"').lower() in _RETRIEVAL_KINDS:
        span.is_retrieval = True
        flattened_documents = decode_attributes(attributes, "retrieval.documents.")
        span.context_text = next(
            filter(None, (get_attribute_text(attributes, key) for key in _DOCUMENT_KEYS)), None
        ) or to_text([*flattened_documents.values()] or None)


def read_attribute_prompt(
    span: NormalizedSpan, otlp_span: Any, prompt_keys: list[str], has_events: bool
) -> None:
    """Set `span.context_text` to a system prompt that is not in `span.inputs`."""
    text = None
    for key in prompt_keys:
        if key == SYSTEM_INSTRUCTIONS_KEY:
            text = get_attribute_text(otlp_span.attributes, key)
        elif not text and key.endswith("role"):
            text = _read_flattened_prompt(otlp_span.attributes, key)
        elif not (text or span.inputs):
            text = _parse_request(get_attribute_text(otlp_span.attributes, key) or "")[0]
    span.context_text = _read_event_prompt(otlp_span) if has_events and not text else text


def read_request_prompts(spans: list[NormalizedSpan]) -> None:
    """Add the system prompt in the `inputs` of each model or agent span to its `context_text`.

    A request is usually a prefix of its trace's next one, so only the last is parsed.
    """
    later_by_trace: dict[bytes, tuple[str, str, str | None]] = {}
    model_role, agent_role = SpanRole.MODEL, SpanRole.AGENT
    for span in reversed(spans):
        if span.role is model_role and (request := span.inputs):
            later_request, head, prompt = later_by_trace.get(span.trace_id, _NO_REQUEST)
            # A request is a prefix if it has the same prompt, and the same end at the same offset.
            if not (
                later_request.startswith(request[-64:-1], len(request) - 64)
                and request.startswith(head)
                and later_request
            ):
                prompt, is_leading = _parse_request(request)
                if is_leading:
                    head = request[: len(prompt or "") + 64]
                    later_by_trace[span.trace_id] = request, head, prompt
        elif span.role is agent_role and span.inputs:
            prompt = _parse_request(span.inputs)[0]
        else:
            continue
        if prompt:
            span.context_text = f"{span.context_text}\n{prompt}" if span.context_text else prompt


def _parse_request(request: str) -> tuple[str | None, bool]:
    """Return the system prompt in `request`, and whether only its first message has one."""
    try:  # a plain list of messages has a fast path, which skips the other messages' content
        messages = _decode_messages(request) if request[:1] == "[" else None
    except ValueError, RecursionError:
        messages = None
    if messages is None:
        if "system" in request or "developer" in request or "instructions" in request:
            return find_system_prompt(parse_json(request)), False
        return None, True
    prompts = [message for message in messages if message.role in SYSTEM_ROLES]
    if not prompts:
        return None, True
    contents = [message.content or message.parts or b"null" for message in prompts]
    return f"[{b','.join(contents).decode()}]", prompts[-1] is messages[0]


def find_system_prompt(request: Any) -> str | None:
    """Return the system prompts in `request`, a model request or its messages, as a JSON list."""
    prompts = []
    level = [request]
    for _ in range(_MAX_CONTAINER_DEPTH):
        children = []
        for node in level:
            if isinstance(node, list):
                children += node
            elif isinstance(node, dict):
                if (node.get("role") or node.get("type")) in SYSTEM_ROLES:
                    prompts.append(node.get("content") or node.get("parts") or node.get("data"))
                elif "role" not in node:
                    prompts += [node[key] for key in _PROMPT_KEYS if node.get(key)]
                    children += [node[key] for key in _CONTAINER_KEYS if key in node]
        level = children
    return to_text(prompts or None)


def _read_flattened_prompt(attributes: Any, key: str) -> str | None:
    """Return the system prompt in the flattened messages whose first role is at `key`."""
    contents: list[Any] = []
    while get_attribute_text(attributes, key) in SYSTEM_ROLES:
        prefix = key.removesuffix("role")
        contents.append(
            get_attribute_text(attributes, f"{prefix}content")
            or [*decode_attributes(attributes, f"{prefix}contents.").values()]
        )
        key = key.replace(f".{len(contents) - 1}.", f".{len(contents)}.")
    return to_text(contents or None)


def _read_event_prompt(otlp_span: Any) -> str:
    texts = (
        get_attribute_text(
            event.attributes,
            "content" if event.name == SYSTEM_MESSAGE_EVENT else SYSTEM_INSTRUCTIONS_KEY,
        )
        for event in otlp_span.events
    )
    return "\n".join(filter(None, texts))
