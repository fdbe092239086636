"""Converts a chat transcript to spans, so that later stages need no transcript support."""

import hashlib
import json
from itertools import groupby
from typing import Any

from spanwarden.errors import InputError
from spanwarden.traces.dialects.transcript import (
    MISSING_RESULT_ATTRIBUTE,
    STEP_ATTRIBUTE,
    TEXT_ATTRIBUTE,
)
from spanwarden.traces.extraction import LABEL_PREFIX
from spanwarden.traces.normalization import attributes as attribute_values
from spanwarden.traces.normalization.context_sources import (
    SYSTEM_INSTRUCTIONS_KEY,
    find_system_prompt,
)
from spanwarden.traces.normalization.messages.items import (
    ASSISTANT_KINDS,
    MessageItem,
    extract_final_answer,
    is_provider_run,
    pair_requests_with_results,
)
from spanwarden.traces.normalization.messages.parsing import (
    ROLE_ALIASES,
    find_messages_key,
    flatten_messages,
)
from spanwarden.traces.normalization.span import ANSWER_TOOLS
from spanwarden.traces.otlp import protobuf as otlp

SUBAGENT_KEY = "spanwarden.subagent"
"""A message field with the name of the sub-agent whose conversation the message is in."""
UNREAD_CALL_KEY = "spanwarden.unread_call"
"""A message field that describes calls that the converter of a run log could not read."""
PENDING_RESULT_KEY = "spanwarden.pending"
"""A field of a result message that does not show the outcome of its call."""
CALL_END_KEY = "spanwarden.call_end"
"""A field of a result message whose call ran until then, concurrently with any later calls."""

_TICK_NANOSECONDS = 10**9
_ROOT_SPAN_ID = (1).to_bytes(8)
_KNOWN_ROLES = {"system", "developer", *ROLE_ALIASES}
_EXPECTED_FORMAT_HINT = (
    "expected an object with `messages`, or a list of messages that each have a `role`"
)


def to_otlp_request(transcript: dict[str, Any] | list[Any], identity: bytes = b"") -> bytes:
    """Return `transcript` as a serialized OTLP trace request, or raise `InputError`.

    The trace id is a hash of the content and `identity`.
    """
    try:
        content = json.dumps(transcript, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"not a transcript: {error}") from error
    document = attribute_values.parse_json(content)
    if isinstance(document, list):
        document = {"messages": document}
    if isinstance(document, dict) and (messages_key := find_messages_key(document)):
        document["messages"] = document.pop(messages_key)
    if not isinstance(document, dict) or not isinstance(document.get("messages"), list):
        raise InputError(f"not a transcript: {_EXPECTED_FORMAT_HINT}")
    for number, message in enumerate(document["messages"], 1):
        if not isinstance(message, dict) or not message.keys() & {"role", "type"}:
            raise InputError(f"not a transcript: message {number} has no `role`")
        # Skipping such a message could hide its calls.
        if "role" in message and str(message["role"]).lower() not in _KNOWN_ROLES:
            raise InputError(
                f"message {number} has the role {str(message['role'])[:40]!r}: "
                "expected system, user, assistant or tool"
            )

    digest = hashlib.blake2b(content.encode(errors="replace") + b"\0" + identity, digest_size=16)
    writer = _SpanWriter(digest.digest())
    root_attributes = {
        LABEL_PREFIX + key: value
        for key, value in document.items()
        if not isinstance(value, dict | list)
    }
    root_attributes["gen_ai.tool.definitions"] = attribute_values.to_text(document.get("tools"))
    root_attributes[SYSTEM_INSTRUCTIONS_KEY] = find_system_prompt(document)
    run_span = writer.add_span("run", 0, 0, root_attributes)
    last_tick = _write_steps(writer, document)
    run_span.end_time_unix_nano = (last_tick + 2) * _TICK_NANOSECONDS
    return writer.request.SerializeToString()  # type: ignore[no-any-return]


class _SpanWriter:
    def __init__(self, trace_id: bytes) -> None:
        self.trace_id = trace_id
        self.subagent: str | None = None
        """The sub-agent whose steps are being written. Its prompt and answer are not the run's."""
        self.tool_spans_by_result_id: dict[int, Any] = {}
        self.request = otlp.REQUEST_CLASSES["traces"]()
        self.spans = self.request.resource_spans.add().scope_spans.add().spans

    def add_span(self, step: str, start: int, end: int, attributes: dict[str, Any]) -> Any:
        if self.subagent:
            if step in ("user", "answer"):
                return None
            attributes = attributes | {"gen_ai.agent.name": self.subagent}
        span = self.spans.add(
            trace_id=self.trace_id,
            span_id=(len(self.spans) + 1).to_bytes(8),
            parent_span_id=b"" if step == "run" else _ROOT_SPAN_ID,
            name=step,
            start_time_unix_nano=(start + 1) * _TICK_NANOSECONDS,
            end_time_unix_nano=(end + 1) * _TICK_NANOSECONDS,
        )
        for key, value in {STEP_ATTRIBUTE: step, **attributes}.items():
            if value is not None or key.startswith(LABEL_PREFIX):
                _set_any_value(span.attributes[key], value)
        return span


def _set_any_value(target: Any, value: Any) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and abs(value) < 2**63:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif value is not None:
        target.string_value = str(value)


def _write_steps(writer: _SpanWriter, document: dict[str, Any]) -> int:
    """Write a span for each step in `document`, and return the last tick."""
    items: list[MessageItem] = []
    messages_by_item_id: dict[int, dict[str, Any]] = {}
    for message in document["messages"]:
        shape = message.get(UNREAD_CALL_KEY)
        for item in (
            [MessageItem("unrecognized", str(shape))] if shape else flatten_messages([message])
        ):
            items.append(item)
            messages_by_item_id[id(item)] = message
    pairs = pair_requests_with_results(items)
    results_by_request_id = {
        id(request): result
        for request, result in pairs
        if request and PENDING_RESULT_KEY not in messages_by_item_id[id(result)]
    }
    unread_ids = {item.call_id for item in items if item.kind == "unrecognized"}
    orphan_result_ids = {
        id(result) for request, result in pairs if not request and result.call_id not in unread_ids
    }

    def get_turn_key(item: MessageItem) -> tuple[bool, str | None]:
        message = messages_by_item_id[id(item)]
        is_model = item.kind in ASSISTANT_KINDS and UNREAD_CALL_KEY not in message
        return is_model, message.get(SUBAGENT_KEY)

    tick = 1
    for (is_model, subagent), group in groupby(items, get_turn_key):
        writer.subagent = subagent
        turn = list(group)
        if not is_model:
            for item in turn:
                if item.kind == "unrecognized":
                    _write_unread_call(writer, tick, item.text, None)
                    tick += 1
                elif item.kind == "user":
                    writer.add_span("user", tick, tick + 1, {TEXT_ATTRIBUTE: item.text})
                    tick += 1
                elif id(item) in orphan_result_ids:
                    _write_unread_call(writer, tick, "a tool result without a request", item.name)
                    tick += 1
                elif CALL_END_KEY in messages_by_item_id[id(item)] and (
                    span := writer.tool_spans_by_result_id.get(id(item))
                ):
                    span.end_time_unix_nano = (tick + 1) * _TICK_NANOSECONDS
            continue
        message = messages_by_item_id[id(turn[-1])]
        model_attributes = _build_model_attributes(message, document)
        if "usage" in message:  # provider-run calls split a message into several turns
            message["usage"] = {"input_tokens": 0, "output_tokens": 0}
        _write_model_turn(writer, tick, turn, model_attributes, results_by_request_id)
        tick += 2
    return tick


def _write_model_turn(
    writer: _SpanWriter,
    tick: int,
    turn: list[MessageItem],
    model_attributes: dict[str, Any],
    results_by_request_id: dict[int, MessageItem],
) -> None:
    """Write the model call at `tick` whose response is `turn`, and then its calls or its answer."""
    requests = [item for item in turn if item.kind == "request"]
    if any(request.name is None for request in requests):
        model_attributes["gen_ai.response.finish_reasons"] = "tool_calls"
    writer.add_span("model", tick, tick + 1, model_attributes)
    for request in requests:
        if request.name in ANSWER_TOOLS:
            writer.add_span(
                "answer", tick + 2, tick + 2, {TEXT_ATTRIBUTE: extract_final_answer(request)}
            )
        elif request.name is not None:
            _write_tool_call(writer, tick + 1, request, results_by_request_id.get(id(request)))
    for item in turn:
        if item.kind == "unrecognized":
            _write_unread_call(writer, tick + 1, item.text, item.name)
        elif item.kind == "request" and item.name is None and len(requests) > 1:
            _write_unread_call(writer, tick + 1, "a tool request without a name", None)
    awaits_client = not all(map(is_provider_run, requests))
    if not awaits_client and any(
        item.kind == "assistant" for item in turn[-1 if requests else 0 :]
    ):
        text = "\n".join(item.text for item in turn if item.text and item.kind == "assistant")
        output_tokens = model_attributes["gen_ai.usage.output_tokens"]
        writer.add_span(
            "answer",
            tick + (2 if requests else 1),
            tick + 2,
            {TEXT_ATTRIBUTE: text, "gen_ai.usage.output_tokens": output_tokens},
        )


def _build_model_attributes(message: dict[str, Any], document: dict[str, Any]) -> dict[str, Any]:
    usage = message["usage"] if isinstance(message.get("usage"), dict) else {}
    name = message.get("model") or document.get("model")
    input_tokens, output_tokens = attribute_values.parse_token_usage(usage)
    return {
        "gen_ai.request.model": name if isinstance(name, str) else None,
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
    }


def _write_unread_call(
    writer: _SpanWriter, tick: int, shape: str | None, tool_name: str | None
) -> None:
    attributes = {TEXT_ATTRIBUTE: shape, "gen_ai.tool.name": tool_name}
    writer.add_span("unrecognized", tick, tick + 1, attributes)


def _write_tool_call(
    writer: _SpanWriter, tick: int, request: MessageItem, result: MessageItem | None
) -> None:
    attributes = {
        "gen_ai.tool.name": request.name,
        "gen_ai.tool.call.id": request.call_id,
        "gen_ai.tool.call.arguments": "{}"
        if request.args == ""
        else attribute_values.to_text(request.args),
        "gen_ai.tool.call.result": result and result.text,
        "error.type": "tool_error" if result and result.failed else None,
        MISSING_RESULT_ATTRIBUTE: True if result is None else None,
    }
    writer.tool_spans_by_result_id[id(result)] = writer.add_span("tool", tick, tick + 1, attributes)
