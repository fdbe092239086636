"""Applies guard events to the `History` of a turn, a session or a user."""

from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from spanwarden.rules.evaluation.history import CallViolation, History, PendingCall
from spanwarden.rules.guard.events import GuardEvent, Identity
from spanwarden.rules.results import SettleState
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.model import Step, Trajectory

RESULT_TIMEOUT_SECONDS = 3600
"""After this time, a call without a result is finished with an unknown outcome."""

_RESULT_TIMEOUT_NS = RESULT_TIMEOUT_SECONDS * 10**9
_TRACE_NUMBERS = count()
_OPEN_STATE = SettleState(idle=False)


def build_trajectory(identity: Identity, trace_id: str, start: int) -> Trajectory:
    """Return a trace of `identity` that has no steps."""
    session_id, user_id = identity.get_unmasked_ids()
    return Trajectory(
        trace_id,
        Step("run", start, start),
        service=identity.service,
        environment=identity.environment,
        session_id=session_id,
        user_id=user_id,
        release=identity.release,
        labels=identity.labels or {},
        clocked=identity.clocked,
    )


class ScopeHistory:
    """The state of `rules` in one scope. With `is_turn`, each turn starts an empty history."""

    def __init__(self, ruleset: RuleSet, rules: Sequence[Rule], *, is_turn: bool = False) -> None:
        self._ruleset = ruleset
        self._rules = rules
        self._is_turn = is_turn
        self._reads_labels = any("trace.labels" in rule.fields for rule in rules)
        self._system_prompt: list[GuardEvent] = []
        self._trailing_system_events: list[GuardEvent] = []
        self._clear_state()

    def apply_event(self, event: GuardEvent) -> Sequence[CallViolation]:
        """Add `event`, and return its violations if it is a call."""
        if self._is_turn:
            self._track_turn(event)
        history, pending_calls, kind, time = (
            self._history,
            self._pending_calls,
            event.kind,
            event.time,
        )
        if kind == "result" and (call := pending_calls.pop(event.call_id, None)):
            history.record_result(call, event.text, time, ok=event.ok)
        while pending_calls:
            call_id = next(iter(pending_calls))
            if (deadline := pending_calls[call_id].step.start + _RESULT_TIMEOUT_NS) >= time:
                break
            history.record_result(pending_calls.pop(call_id), None, deadline, ok=None)
        if kind == "call":
            trace_id = self._get_trace_id(event)
            call = history.begin_call(trace_id, event.tool or "", event.args, time, event.agent)
            pending_calls[event.call_id] = call
            return call.violations
        if kind in ("user", "answer", "approval"):
            step = Step(kind, time, time, event.tool, event.args, event.text, agent=event.agent)
            step.approved = event.ok if kind == "approval" else None
            history.append_step(self._get_trace_id(event), step)
        elif kind in ("system", "lost"):
            self._append_trace(event)
        elif kind == "turn":
            self._get_trace_id(event)
        return ()

    def cancel_call(self, call_id: str) -> None:
        self._history.cancel_call(self._pending_calls.pop(call_id))

    def _track_turn(self, event: GuardEvent) -> None:
        """Reset the history if `event` starts a turn.

        The latest `system` events that directly preceded a user message are in every later turn.
        """
        if event.starts_turn and self._traces:
            self._clear_state()
            if event.kind == "user":
                self._system_prompt = self._trailing_system_events or self._system_prompt
                for system_event in self._system_prompt:
                    self._append_trace(
                        replace(system_event, identity=event.identity, time=event.time - 1)
                    )
        if event.kind == "system":
            self._trailing_system_events.append(event)
        elif self._trailing_system_events:
            self._trailing_system_events = []

    def _clear_state(self) -> None:
        self._history = History(self._ruleset, self._rules)
        self._pending_calls: dict[str, PendingCall] = {}
        self._lost_time = 0
        self._lost_services: set[str | None] = set()
        self._traces: dict[tuple[str, str | None], tuple[Identity, str]] = {}

    def _get_trace_id(self, event: GuardEvent) -> str:
        identity = event.identity
        entry = self._traces.get((identity.session_id, identity.service))
        return entry[1] if entry and entry[0] == identity else self._append_trace(event)

    def _append_trace(self, event: GuardEvent) -> str:
        identity, time = event.identity, event.time
        if event.kind != "lost" and self._lost_time and identity.service not in self._lost_services:
            # `applies_to` selects the lost steps of one service only.
            self._append_trace(GuardEvent("lost", identity, self._lost_time))
        trace = build_trajectory(identity, str(next(_TRACE_NUMBERS)), time - 1)
        if event.kind == "system":
            trace.context_sources = [Step("user", time, time, text=event.text)]
        elif event.kind == "lost":
            self._lost_time = time
            self._lost_services.add(identity.service)
            trace.unreadable = "its history was removed"
        if self._reads_labels and identity.labels is None:
            # The labels of an open trace are unknown, rather than empty.
            trace.ended = False
            self._history.append_trace(trace, _OPEN_STATE)
        else:
            self._history.append_trace(trace)
        self._traces[identity.session_id, identity.service] = identity, trace.trace_id
        return trace.trace_id
