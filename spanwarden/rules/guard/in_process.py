"""`Guard`: the guard as a library, with its history in memory."""

import os
import threading
import time
from typing import Any

from spanwarden.client.denials import record_denial
from spanwarden.errors import InputError
from spanwarden.rules.guard.engine import Denial, EvictionLog, GuardEngine, build_decision
from spanwarden.rules.guard.events import (
    Decision,
    GuardEvent,
    Identity,
    build_result_event,
    to_arguments,
    to_json_text,
)
from spanwarden.rules.ruleset import RuleSet

_MIN_IDLE_SECONDS = 24 * 3600
_EVICTION_INTERVAL_NS = 60 * 10**9


class InProcessGuard:
    """Enforces the rules of `ruleset` that are in `mode: block`. Thread-safe.

    A session or user leaves memory when it has been idle for a day and for the longest `window`,
    or when `max_sessions` others were used later. A rule that needs its history is then unknown.
    """

    def __init__(self, ruleset: RuleSet, max_sessions: int) -> None:
        if max_sessions < 1:
            raise InputError(f"`max_sessions` must be at least 1, not {max_sessions}")
        self._engine = GuardEngine(ruleset, EvictionLog(), max_sessions)
        self._lock = threading.Lock()
        self._idle_ns = round(max(ruleset.max_window or 0, _MIN_IDLE_SECONDS) * 1e9)
        self._next_eviction_time = 0

    def open_session(
        self,
        session_id: str,
        *,
        user_id: str | None = None,
        service: str | None = None,
        environment: str | None = None,
        release: str | None = None,
        labels: dict[str, Any] | None = None,
    ) -> GuardSession:
        """Return the session `session_id`. Opening it again continues the same history."""
        _validate_name("session_id", session_id)
        fields = {
            "service": service,
            "environment": environment,
            "user_id": user_id,
            "release": release,
        }
        for name, value in fields.items():
            if value is not None:
                _validate_name(name, value)
        if labels is not None and (labels := to_arguments(labels)) is None:
            raise InputError("`labels` must be a mapping of JSON values")
        identity = Identity(session_id, service, environment, user_id, release, labels)
        return GuardSession(self, identity)

    def _apply_event(self, event: GuardEvent) -> list[Denial]:
        with self._lock:
            now = event.time = time.time_ns()
            if now > self._next_eviction_time:
                self._next_eviction_time = now + _EVICTION_INTERVAL_NS
                self._engine.evict_idle_scopes(now - self._idle_ns)
            return self._engine.apply_event(event)


class GuardSession:
    """One conversation of a guard."""

    def __init__(self, guard: InProcessGuard, identity: Identity) -> None:
        self._apply_event = guard._apply_event
        self._identity = identity

    def record_user_message(self, text: str) -> None:
        """Record a user message, and begin a turn."""
        event = GuardEvent("user", self._identity, text=to_json_text(text), starts_turn=True)
        self._apply_event(event)

    def record_answer(self, text: str) -> None:
        """Record the agent's answer, for the rules that select `kind: answer`."""
        self._apply_event(GuardEvent("answer", self._identity, text=to_json_text(text)))

    def record_system_message(self, text: str) -> None:
        """Record a system prompt or retrieved text, which is a default source of `ground`."""
        self._apply_event(GuardEvent("system", self._identity, text=to_json_text(text)))

    def record_approval(self, tool: str, args: Any, *, approved: bool) -> None:
        """Record an approver's decision on a call, for the rules that select `kind: approval`."""
        _validate_name("tool", tool)
        args, ok = to_arguments(args), _to_outcome("approved", approved)
        self._apply_event(GuardEvent("approval", self._identity, 0, "", tool, args, ok=ok))

    def check_call(self, tool: str, args: Any, *, agent: str | None = None) -> Decision:
        """Decide a call. If it is allowed, it counts as running until `record_result`.

        `args` is a mapping or its JSON text. Anything else counts as hidden arguments.
        A denial is recorded as an event of the current OpenTelemetry span.
        """
        _validate_name("tool", tool)
        if agent is not None:
            _validate_name("agent", agent)
        call_id = os.urandom(16).hex()
        event = GuardEvent("call", self._identity, 0, call_id, tool, to_arguments(args))
        event.agent = agent
        if denials := self._apply_event(event):
            record_denial(call_id, tool, is_enforced=False)
        return build_decision(call_id, denials)

    def record_result(self, call_id: str, result: Any, ok: bool | None = True) -> None:
        """Finish the allowed call `call_id`. `ok` is `None` if the outcome is unknown.

        Raises `InputError` if the call is not pending.
        """
        _validate_name("call_id", call_id)
        text, ok = to_json_text(result), _to_outcome("ok", ok)
        self._apply_event(build_result_event(self._identity, call_id, text, ok))


def _to_outcome(name: str, value: object) -> bool | None:
    if value not in (True, False, None):
        raise InputError(f"`{name}` must be a bool or None, not {type(value).__name__}")
    return None if value is None else bool(value)


def _validate_name(name: str, value: object) -> None:
    if not (isinstance(value, str) and value):
        raise InputError(f"`{name}` must be a non-empty string")
