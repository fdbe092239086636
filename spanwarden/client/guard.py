"""The interceptor that asks the daemon's guard before each call."""

import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any

from spanwarden.client.calls import Message, Proceed, ToolCall, ToolResult
from spanwarden.client.denial_exporter import DenialExporter
from spanwarden.client.denials import format_denial_reference, record_denial
from spanwarden.client.sessions import resolve_session
from spanwarden.client.transport import send_json_request

ON_UNAVAILABLE_VARIABLE = "SPANWARDEN_GUARD_ON_UNAVAILABLE"
_TOKEN_VARIABLE = "SPANWARDEN_INTAKE_TOKEN"
_TIMEOUT_SECONDS = 10
_MAX_TRACKED_SESSIONS = 10_000

_logger = logging.getLogger(__name__)


class _UnavailableError(Exception):
    """Raised after a connection error, a timeout or a 5xx response."""


class _SessionState:
    """The turns that this process has seen in a session, and the requests not yet accepted."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.turn_ids: deque[str] = deque(maxlen=16)
        self.unsent_requests: deque[tuple[str, dict[str, Any]]] = deque()
        """The path and the body of each message, approval and result."""


_state_lock = threading.Lock()


@functools.lru_cache(_MAX_TRACKED_SESSIONS)
def _get_session_state(*_key: str | None) -> _SessionState:
    return _SessionState()


class GuardInterceptor:
    """Lets a call proceed only if the guard at `url`, the daemon's OTLP/HTTP port, allows it."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"the guard's URL must start with http:// or https://, got {url!r}")
        on_unavailable = os.getenv(ON_UNAVAILABLE_VARIABLE) or "deny"
        if on_unavailable not in ("allow", "deny"):
            raise ValueError(
                f"{ON_UNAVAILABLE_VARIABLE} must be allow or deny, got {on_unavailable!r}"
            )
        self._url = url.rstrip("/").removesuffix("/v1/guard")
        self._allows_when_unavailable = on_unavailable == "allow"
        self._denial_exporter = DenialExporter(self._send_spans)

    def decide_call(self, call: ToolCall) -> ToolResult | Proceed:
        try:
            return self._request_decision(call)
        except Exception as error:  # noqa: BLE001 (no error may let the call run)
            is_allowed = self._allows_when_unavailable and isinstance(error, _UnavailableError)
            outcome = "allowed" if is_allowed else "denied"
            _logger.warning("spanwarden %s %r without a decision: %s", outcome, call.name, error)
            if is_allowed:
                return Proceed()
            denial_id = os.urandom(16).hex()
            if isinstance(call.traceparent, str):
                # The call's span is in another process, and the daemon has no record of the denial.
                self._denial_exporter.export_denial(denial_id, call.name, call.traceparent)
            message = f"This call did not run, because the guard could not check it: {error}"
            return _deny_call(call, denial_id, f"{message} {format_denial_reference(denial_id)}")

    def record_approval(self, call: ToolCall, *, approved: bool) -> None:
        """Send the decision on `call`. After an outage, it precedes the session's next call."""
        try:
            self._send_history(call, approved)
        except Exception as error:  # noqa: BLE001 (no error may interrupt the agent)
            _logger.warning("spanwarden could not report the approval of %r: %s", call.name, error)

    def _request_decision(self, call: ToolCall) -> ToolResult | Proceed:
        identity, state = self._send_history(call, call.is_approved or None)
        body = {**identity, "tool": call.name, "args": call.args, "agent": call.agent or None}
        decision = self._send_request("guard/check", body, call.traceparent)
        if decision["allowed"] is not True:
            return _deny_call(call, decision["call_id"], decision["message"])
        call_fields = {**identity, "call_id": decision["call_id"]}
        return Proceed(functools.partial(self._report_result, state, call_fields))

    def _send_history(
        self, call: ToolCall, approved: bool | None
    ) -> tuple[dict[str, Any], _SessionState]:
        """Send the messages that start the turn, once, and then any decision on `call`.

        Returns the identity fields and the state of the session.
        """
        identity, conversation = resolve_session(call.read_conversation())
        if "session_id" not in identity:
            raise ValueError("there is no session id; set one with `use_session`")
        with _state_lock:
            key = map(identity.get, ("service", "environment", "session_id"))
            state = _get_session_state(self._url, *key)
        with state.lock:
            requests = state.unsent_requests
            if conversation.turn_id and conversation.turn_id not in state.turn_ids:
                state.turn_ids.append(conversation.turn_id)
                messages = _select_new_messages(conversation.messages)
                requests += [("message", identity | message._asdict()) for message in messages]
            if approved is not None:
                fields = {"tool": call.name, "args": call.args, "approved": approved}
                requests.append(("approval", identity | fields))
            self._flush_requests(state)
        return identity, state

    def _report_result(
        self, state: _SessionState, call_fields: dict[str, Any], result: ToolResult | None
    ) -> None:
        """Send `result`. After an outage, it precedes the session's next call."""
        outcome = {"result": result.value, "ok": not result.is_error} if result else {"ok": None}
        with state.lock:
            state.unsent_requests.append(("result", call_fields | outcome))
            try:
                self._flush_requests(state)
            except Exception as error:  # noqa: BLE001 (no error may interrupt the agent)
                _logger.warning("spanwarden could not report the result of a call: %s", error)

    def _flush_requests(self, state: _SessionState) -> None:
        """Send the unsent requests in order. Hold `state.lock`.

        A rejected result is sent again without its value. A rejected message stays in the queue,
        since the calls of its turn cannot be decided without it.
        """
        requests = state.unsent_requests
        while requests:
            path, body = requests[0]
            try:
                self._send_request(f"guard/{path}", body)
            except (ValueError, TypeError, RecursionError) as error:
                if path == "message":
                    raise
                if "result" in body:
                    del body["result"]
                    continue
                if path == "approval":
                    requests.popleft()
                    raise
                _logger.warning("spanwarden could not report the result of a call: %s", error)
            requests.popleft()

    def _send_spans(self, request: dict[str, Any]) -> bool:
        """Send an OTLP request, and return whether the daemon accepted or rejected it."""
        try:
            self._send_request("traces", request)
        except _UnavailableError:
            return False
        except ValueError as error:
            _logger.warning("spanwarden could not export a denial: %s", error)
        return True

    def _send_request(self, path: str, body: dict[str, Any], traceparent: str | None = None) -> Any:
        """Return the response. Raises `_UnavailableError`, or `ValueError` for a rejection."""
        headers = {"traceparent": traceparent} if traceparent else {}
        if token := os.getenv(_TOKEN_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {token}"
        url = f"{self._url}/v1/{path}"
        try:
            status, response = send_json_request(url, body, headers, _TIMEOUT_SECONDS)
        except (OSError, HTTPException) as error:
            raise _UnavailableError(f"the daemon is unreachable ({error})") from error
        if status == 200:
            return response
        error_type = _UnavailableError if status >= 500 else ValueError
        hint = f"; set {_TOKEN_VARIABLE}" if status == 401 else ""
        raise error_type(f"HTTP {status}: {response.get('error')}{hint}")


def _deny_call(call: ToolCall, denial_id: str, message: str) -> ToolResult:
    # The span around a function with `@recorded` may have other calls of it, which ran.
    record_denial(denial_id, call.name, is_enforced=call.defaults is None)
    return ToolResult(message, is_error=True)


def _select_new_messages(messages: Sequence[Message]) -> list[Message]:
    """Return the messages up to the last user message that follow the last earlier tool result.

    Those before that result were sent with its call, possibly by another process.
    """
    new_messages: list[Message] = []
    for message in reversed(messages):
        if new_messages and message.role == "tool":
            break
        if message.role == "user" or (new_messages and message.text):
            new_messages.append(message)
    return new_messages[::-1]
