"""The routes under /v1/guard/, which convert JSON requests to guard events."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from spanwarden.collector.guard import claude_code
from spanwarden.collector.guard.content import decode_request, read_arguments, read_text
from spanwarden.collector.guard.service import GuardService
from spanwarden.collector.receivers.http import JsonHandler
from spanwarden.errors import InputError
from spanwarden.rules.guard.events import (
    EventKind,
    GuardEvent,
    Identity,
    build_result_event,
    to_arguments,
)

type GuardRoute = Callable[[GuardService, bytes, str | None], Awaitable[Any]]
"""Takes the request body and the trace id of its `traceparent`, and returns the JSON response."""

_MAX_LABEL_BYTES = 8 * 2**10
_KIND_BY_ROLE: dict[str, EventKind] = {"user": "user", "assistant": "answer", "system": "system"}

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class _Request(Struct, kw_only=True, forbid_unknown_fields=True):
    session_id: _Name
    service: _Name | None = None
    environment: _Name | None = None
    user_id: _Name | None = None
    release: _Name | None = None
    labels: dict[str, Any] | None = None

    def build_identity(self) -> Identity:
        if self.labels and len(msgspec.json.encode(self.labels)) > _MAX_LABEL_BYTES:
            raise InputError(f"`labels` is over {_MAX_LABEL_BYTES:,} bytes")
        fields = self.service, self.environment, self.user_id, self.release
        return Identity(self.session_id, *fields, to_arguments(self.labels))


class _MessageRequest(_Request, kw_only=True):
    text: Raw
    role: Literal["user", "assistant", "system"] = "user"


class _CheckRequest(_Request, kw_only=True):
    tool: _Name
    args: Raw
    agent: _Name | None = None


class _ResultRequest(_Request, kw_only=True):
    call_id: _Name
    result: Raw = Raw()
    ok: bool | None = True


class _ApprovalRequest(_Request, kw_only=True):
    tool: _Name
    args: Raw
    approved: bool


async def _record_message(service: GuardService, body: bytes, trace_id: str | None) -> Any:
    request = decode_request(body, _MessageRequest)
    if not bytes(request.text).startswith(b'"'):
        raise InputError("`text` must be a string")
    kind = _KIND_BY_ROLE[request.role]
    event = GuardEvent(kind, request.build_identity(), starts_turn=kind == "user")
    event.text = read_text(request.text)
    await service.submit_event(event)
    return {}


async def _check_call(service: GuardService, body: bytes, trace_id: str | None) -> Any:
    request = decode_request(body, _CheckRequest)
    event = GuardEvent("call", request.build_identity(), tool=request.tool, agent=request.agent)
    event.args = read_arguments(request.args)
    return await service.submit_event(event, trace_id)


async def _record_result(service: GuardService, body: bytes, trace_id: str | None) -> Any:
    request = decode_request(body, _ResultRequest)
    identity, text = request.build_identity(), read_text(request.result)
    await service.submit_event(build_result_event(identity, request.call_id, text, request.ok))
    return {}


async def _record_approval(service: GuardService, body: bytes, trace_id: str | None) -> Any:
    request = decode_request(body, _ApprovalRequest)
    event = GuardEvent("approval", request.build_identity(), tool=request.tool, ok=request.approved)
    event.args = read_arguments(request.args)
    await service.submit_event(event)
    return {}


ROUTES: dict[str, GuardRoute] = {
    "message": _record_message,
    "check": _check_call,
    "result": _record_result,
    "approval": _record_approval,
}


def bind_routes(service: GuardService) -> dict[str, JsonHandler]:
    """Return the handlers of `service` by path."""
    handlers = {name: JsonHandler(partial(route, service)) for name, route in ROUTES.items()}
    handlers["claude-code"] = JsonHandler(
        partial(claude_code.handle_hook, service), claude_code.build_error_output
    )
    return {f"/v1/guard/{name}": handler for name, handler in handlers.items()}
