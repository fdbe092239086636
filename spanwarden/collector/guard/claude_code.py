"""The route for Claude Code's HTTP hooks, which converts their input to guard events."""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

from spanwarden.collector.guard.content import decode_request, read_arguments, read_text
from spanwarden.collector.guard.service import GuardService
from spanwarden.collector.receivers.errors import RejectionError
from spanwarden.errors import InputError
from spanwarden.rules.guard.events import GuardEvent, Identity, build_result_event

_SERVICE_NAME = "claude-code"
"""The `service.name` of Claude Code's own telemetry."""

_Name = Annotated[str, Meta(max_length=1024)]


class _HookInput(Struct):
    session_id: Annotated[str, Meta(min_length=1, max_length=1024)]
    hook_event_name: _Name
    tool_name: _Name = ""
    tool_use_id: _Name = ""
    agent_type: _Name | None = None
    tool_input: Raw = Raw(b"null")
    tool_response: Raw = Raw()
    error: Raw = Raw()
    prompt: Raw = Raw()
    last_assistant_message: Raw = Raw()


async def handle_hook(service: GuardService, body: bytes, trace_id: str | None) -> Any:
    """Return the hook's output. The caller must pass any error to `build_error_output`.

    An allowed call gets `{}`, because the decision `allow` would skip the user's permission prompt.
    """
    hook = decode_request(body, _HookInput)
    if (event := _build_event(hook)) is None:
        return {}
    try:
        decision = await service.submit_event(event, trace_id)
    except (InputError, RejectionError) as error:
        if event.kind == "call":
            raise
        message = f"spanwarden could not record {hook.hook_event_name}: {error}"
        # Without its prompt, a turn would be decided on the history of the previous turn.
        if event.starts_turn:
            return {"decision": "block", "reason": message}
        return {"systemMessage": message}
    return {} if decision is None or decision.allowed else _build_denial(decision.message)


def build_error_output(message: str) -> Any:
    """Return the output that denies a call. Claude Code runs it after any status but 2xx."""
    return _build_denial(f"This call did not run, because the guard could not check it: {message}")


def _build_denial(reason: str | None) -> Any:
    fields = {"permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields}}


def _build_event(hook: _HookInput) -> GuardEvent | None:
    identity, call_id = Identity(hook.session_id, _SERVICE_NAME), hook.tool_use_id
    match hook.hook_event_name:
        case "PreToolUse":
            if not hook.tool_name:
                raise InputError("`tool_name` is missing")
            event = GuardEvent("call", identity, call_id=call_id, tool=hook.tool_name)
            event.args, event.agent = (
                read_arguments(hook.tool_input, "tool_input"),
                hook.agent_type or None,
            )
            return event
        case "PostToolUse":
            return build_result_event(identity, call_id, read_text(hook.tool_response), True)
        case "PostToolUseFailure":
            return build_result_event(identity, call_id, read_text(hook.error), False)
        case "UserPromptSubmit":
            return GuardEvent("user", identity, text=read_text(hook.prompt), starts_turn=True)
        case "Stop":
            return GuardEvent("answer", identity, text=read_text(hook.last_assistant_message))
    return None
