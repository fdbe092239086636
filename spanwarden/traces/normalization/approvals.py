"""Parses the frameworks' records of an approval interrupt, and of the approver's decision."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from spanwarden.traces.normalization.attributes import (
    parse_arguments,
    parse_json,
    parse_json_object,
    parse_python_literal,
    to_text,
)

_search_action_requests = re.compile(
    r"Interrupt\(value=(\{'(?:action_requests':|type': 'tool_approval',) .*\}), (?:id|resumable)=",
    re.DOTALL,
).search
_match_interrupt_id = re.compile(r"[0-9a-f]{32}").fullmatch
_IS_APPROVED_BY_DECISION = {
    **dict.fromkeys(("approve", "accept", "edit"), True),
    **dict.fromkeys(("reject", "respond", "response", "ignore"), False),
}


class ApprovalRecord(Struct, frozen=True, gc=False):
    """A pause if `approved` is `None`, and otherwise a decision. The fields are those of `Step`."""

    approved: bool | None = None
    name: str | None = None
    args: dict[str, Any] | None = None
    call_id: str | None = None
    resumes_when_rejected: bool = False


def parse_interrupt(error_text: str) -> tuple[ApprovalRecord, ...]:
    """Return the pauses in `error_text`, an exception that interrupts a run."""
    match = _search_action_requests(error_text)
    value = parse_python_literal(match[1]) if match else None
    # In the middleware's `per_call` mode, the value is one request.
    requests = (
        _list_objects(value.get("action_requests", [value])) if isinstance(value, dict) else []
    )
    return tuple(
        ApprovalRecord(None, to_text(request.get("name")), parse_arguments(request.get("args")))
        for request in requests
    ) or (ApprovalRecord(resumes_when_rejected="Interrupt" in error_text[:100]),)


def parse_agent_input(text: str) -> tuple[ApprovalRecord, ...]:
    """Return the decisions with which the agent span input `text` resumes a run."""
    value = parse_json(text)
    if isinstance(value, dict):
        command = value.get("inputs", value)
        is_command = isinstance(command, dict) and command.keys() >= {"resume", "graph", "goto"}
        return _parse_resume_value(command["resume"]) if is_command else ()
    messages = _list_objects(value)
    reply_indexes = [i for i, message in enumerate(messages) if message.get("role") == "assistant"]
    latest_messages = messages[reply_indexes[-1] :] if reply_indexes else messages
    return tuple(_iter_part_records(latest_messages, "_approval_response"))


def parse_agent_output(text: str) -> tuple[ApprovalRecord, ...]:
    """Return the pauses with which the agent span output `text` ends a run."""
    if not text.startswith("{"):
        return tuple(_iter_part_records(_list_objects(parse_json(text)), "_approval_request"))
    return tuple(  # Pydantic AI's DeferredToolRequests
        ApprovalRecord(
            None,
            to_text(call["tool_name"]),
            parse_arguments(call.get("args")),
            to_text(call.get("tool_call_id")),
        )
        for call in _list_objects(parse_json_object(text).get("approvals"))
        if "tool_name" in call
    )


def _parse_resume_value(value: Any) -> tuple[ApprovalRecord, ...]:
    """Return the decisions in a LangGraph command's `resume`; none if one is not understood."""
    if isinstance(value, dict) and len(value) == 1 and _match_interrupt_id(next(iter(value))):
        [value] = value.values()
    if isinstance(value, dict):
        value = value.get("decisions", value)
    records = []
    for decision in value if isinstance(value, list) else [value]:
        fields = decision if isinstance(decision, dict) else {"type": decision}
        verdict = fields.get("approved", fields.get("type"))
        approved = _IS_APPROVED_BY_DECISION.get(verdict) if isinstance(verdict, str) else verdict
        if not isinstance(approved, bool):
            return ()
        action = fields.get("edited_action", fields.get("args"))
        args = parse_arguments(action.get("args")) if isinstance(action, dict) else None
        records.append(ApprovalRecord(approved, args=args))
    return tuple(records)


def _iter_part_records(messages: list[dict[str, Any]], suffix: str) -> Iterator[ApprovalRecord]:
    """Yield a record for each part whose type ends with `suffix`, and whose call has no result.

    Agent Framework nests the call in the part, and the Vercel AI SDK refers to it by id.
    """
    parts = [part for message in messages for part in _list_objects(message.get("parts"))]

    def index_parts(part_type: str, key: str) -> dict[str | None, dict[str, Any]]:
        return {to_text(part.get(key)): part for part in parts if part.get("type") == part_type}

    calls, results = index_parts("tool_call", "id"), index_parts("tool_call_response", "id")
    requests = index_parts("tool_approval_request", "approval_id")
    for part in parts:
        if not str(part.get("type")).endswith(suffix):
            continue
        call = part.get("function_call")
        if not isinstance(call, dict):
            request = requests.get(to_text(part.get("approval_id")), part)
            call = calls.get(to_text(request.get("tool_call_id")), {})
        call_id, approved = to_text(call.get("call_id") or call.get("id")), part.get("approved")
        if call_id not in results and isinstance(approved, bool) == suffix.endswith("response"):
            args = parse_arguments(call.get("arguments"))
            approved = approved if isinstance(approved, bool) else None
            yield ApprovalRecord(approved, to_text(call.get("name")), args, call_id)


def _list_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
