"""`DurableGuard`: a `GuardEngine` whose scopes are loaded from, and written to, the store."""

import os
import time
from collections import OrderedDict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanwarden.client.denials import format_denial_reference
from spanwarden.collector.guard.masking import (
    SecretsByMask,
    build_session_target,
    find_secrets,
    mask_event,
    mask_identity,
    mask_stored_event,
    unmask_event,
)
from spanwarden.collector.receivers.errors import RejectionError, RejectionReason
from spanwarden.errors import InputError
from spanwarden.redaction.stored_copies import SearchTarget
from spanwarden.rules.fingerprints import compute_short_hash
from spanwarden.rules.guard.engine import GuardEngine, ScopeId, build_decision
from spanwarden.rules.guard.events import Decision, GuardEvent, Identity
from spanwarden.rules.guard.scopes import RESULT_TIMEOUT_SECONDS
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.storage.database import Store
from spanwarden.storage.guard_store import StoredDenial
from spanwarden.storage.queries.incidents import Incident
from spanwarden.storage.trace_rows import to_naive_utc
from spanwarden.util.formatting import truncate_text

_EVENT_OVERHEAD_BYTES = 1024
# Bounds the latency that a new secret adds to its decision.
_MAX_REMASKED_EVENTS = 200


class GuardLimits(Struct, frozen=True):
    max_session_bytes: int = 64 * 2**20
    """Past this size, a session accepts only results."""
    max_memory_bytes: int = 256 * 2**20
    max_sessions_in_memory: int = 10_000
    idle_seconds: float = 900
    max_queued_requests: int = 1024


DEFAULT_GUARD_LIMITS = GuardLimits()


class EventOutcome(NamedTuple):
    decision: Decision | None
    """`None` unless the event is a call."""
    incidents: list[Incident]
    """That of a denied call, and the earlier ones in which a secret was masked."""


class _LoadedScope(Struct):
    size_bytes: int
    masks: set[str]
    """The masks that the history holds in place of their secrets."""
    secrets_by_mask: SecretsByMask
    stored_masks: set[str]
    """The masks whose secrets were removed from the stored events."""


class DurableGuard:
    """Not thread-safe. Discard it if a transaction of `store.guard` fails."""

    def __init__(self, store: Store, ruleset: RuleSet, limits: GuardLimits) -> None:
        self._store = store
        self._limits = limits
        self._engine = GuardEngine(ruleset, self, limits.max_sessions_in_memory)
        self._scopes: OrderedDict[ScopeId, _LoadedScope] = OrderedDict()
        self._size_bytes = 0
        self._recovered_secrets: SecretsByMask = {}

    def apply_event(self, event: GuardEvent, trace_id: str | None) -> EventOutcome:
        """Decide and write `event` in the open transaction.

        Raises `InputError` or `RejectionError` without having changed anything.
        """
        masker, guard_store = self._store.masker, self._store.guard
        event.identity, event.time = mask_identity(masker, event.identity), time.time_ns()
        event.tool = event.tool and masker.mask_attribute("gen_ai.tool.name", event.tool)
        event.agent = event.agent and masker.mask_attribute("gen_ai.agent.name", event.agent)
        if event.kind == "call" and not event.call_id:
            event.call_id = os.urandom(16).hex()
        scopes = self._load_scopes(event)
        if event.kind != "result" and scopes[0].size_bytes > self._limits.max_session_bytes:
            message = (
                f"the history of `session_id` is over {self._limits.max_session_bytes:,} bytes"
            )
            raise RejectionError(RejectionReason.TOO_LARGE, f"{message}; start a new session")
        if event.kind == "call" and self._engine.is_pending_call(event):
            raise InputError("`call_id` is already that of a pending call in this session")
        denials = self._engine.apply_event(event)
        secrets = (secret for scope in scopes for secret in scope.secrets_by_mask.values())
        stored = mask_event(masker, event, filter(None, secrets))
        identity = event.identity
        digests = (
            guard_store.compute_digest("session", identity.session_id),
            guard_store.compute_digest("user", identity.user_id) if identity.user_id else None,
        )
        incidents = []
        if new_masks := set(stored.masks) - scopes[0].stored_masks:
            scopes[0].stored_masks |= new_masks
            incidents = self._mask_stored_copies(
                digests[0], build_session_target(self._store.masker, event.identity, new_masks)
            )
        if denials:
            # The id in the message must be unpredictable, even if the caller chose `call_id`.
            denial_id = os.urandom(16).hex()
            decision = build_decision(denial_id, denials)
            message = masker.mask_text(decision.message or "")
            reason = message.removesuffix(format_denial_reference(denial_id)).strip()
            # Arguments may hold a value that a `leak` rule protects.
            has_leak_rules = self._engine.ruleset.overrides.has_secret_sources
            call = replace(stored.event, args=None) if has_leak_rules else stored.event
            incident = _build_incident(denial_id, call, denials[0].rule, reason, trace_id)
            document = msgspec.Raw(msgspec.json.encode(incident))
            denial = StoredDenial(
                denial_id, stored, message, incident.id, incident.trace_id, document
            )
            guard_store.append_denial(denial, *digests)
            return EventOutcome(replace(decision, message=message), [*incidents, incident])
        guard_store.append_event(stored, *digests)
        size_bytes = _estimate_event_bytes(event)
        for scope in scopes:
            scope.size_bytes += size_bytes
            self._size_bytes += size_bytes
        is_call = event.kind == "call"
        return EventOutcome(build_decision(event.call_id, ()) if is_call else None, incidents)

    def evict_scopes(self) -> None:
        """Remove idle scopes from memory, then the least recently used above the memory limit."""
        self._engine.evict_idle_scopes(time.time_ns() - round(self._limits.idle_seconds * 1e9))
        while self._size_bytes > self._limits.max_memory_bytes:
            self._engine.evict_scope(next(iter(self._scopes)))

    def count_sessions(self) -> int:
        return sum(name == "session" for name, _ in list(self._scopes))

    def load_events(self, scope_id: ScopeId, identity: Identity) -> Iterable[GuardEvent]:
        (name, key), ruleset, masker = scope_id, self._engine.ruleset, self._store.masker
        digest, min_time = self._store.guard.compute_digest(name, key[2]), 0
        if name == "user":
            seconds = (ruleset.user_window or 0) + RESULT_TIMEOUT_SECONDS
            min_time = max(time.time_ns() - round(seconds * 1e9), 0)
        stored_events = [
            stored
            for stored in self._store.guard.read_events(name, digest, min_time)
            if key
            == ruleset.systems.build_key(
                stored.event.identity.service, stored.event.identity.environment, key[2]
            )
        ]
        masks = {mask for stored in stored_events for mask in stored.masks}
        if name == "session":
            masks |= self._store.guard.read_denial_masks(digest)
        secrets = {m: secret for m, secret in self._recovered_secrets.items() if m in masks}
        if masks:
            secrets = find_secrets(masker, masks, (each.event for each in stored_events)) | secrets
        events = [unmask_event(masker, stored, secrets) for stored in stored_events]
        size_bytes = sum(map(_estimate_event_bytes, events))
        self._scopes[scope_id] = _LoadedScope(size_bytes, masks - secrets.keys(), secrets, masks)
        self._size_bytes += size_bytes
        if (deletion_time := self._store.guard.read_deletion_time(digest)) is not None:
            events.append(GuardEvent("lost", identity, deletion_time))
            events.sort(key=lambda event: event.time)
        return events

    def record_eviction(self, scope_id: ScopeId, last_time: int) -> None:
        self._size_bytes -= self._scopes.pop(scope_id).size_bytes

    def _mask_stored_copies(self, session_digest: bytes, target: SearchTarget) -> list[Incident]:
        """Mask the secrets of `target` in a session's rows, and return the changed incidents."""
        masker, incidents = self._store.masker, []

        def mask_denial(denial: StoredDenial) -> StoredDenial | None:
            if (call := mask_stored_event(masker, denial.call, target)) is None:
                return None
            incident = msgspec.json.decode(denial.incident_json, type=Incident)
            incident = replace(
                incident, message=masker.mask_stored_copies(incident.message, target)
            )
            incidents.append(incident)
            document = msgspec.Raw(msgspec.json.encode(incident))
            return replace(denial, call=call, incident_json=document)

        self._store.guard.update_events(
            session_digest, _MAX_REMASKED_EVENTS, lambda e: mask_stored_event(masker, e, target)
        )
        self._store.guard.update_denials(session_digest, _MAX_REMASKED_EVENTS, mask_denial)
        return incidents

    def _load_scopes(self, event: GuardEvent) -> list[_LoadedScope]:
        """Load the scopes of `event`, again if it contains the secret of one of their masks."""
        scope_ids = self._engine.load_scopes(event)
        for scope_id in scope_ids:
            scope = self._scopes[scope_id]
            if scope.masks and (secrets := find_secrets(self._store.masker, scope.masks, [event])):
                self._recovered_secrets = scope.secrets_by_mask | secrets
                self._engine.evict_scope(scope_id)
                self._engine.load_scopes(event)
                self._recovered_secrets = {}
            self._scopes.move_to_end(scope_id)
        return [self._scopes[scope_id] for scope_id in scope_ids]


def _estimate_event_bytes(event: GuardEvent) -> int:
    return _EVENT_OVERHEAD_BYTES + len(event.text or "") + len(msgspec.json.encode(event.args))


def _build_incident(
    denial_id: str, call: GuardEvent, rule: Rule, reason: str, trace_id: str | None
) -> Incident:
    identity, now = call.identity, to_naive_utc(datetime.fromtimestamp(call.time / 1e9, UTC))
    args = "…" if call.args is None else truncate_text(msgspec.json.encode(call.args).decode(), 300)
    return Incident(
        id=denial_id[:16],
        rule=rule.id,
        trace_id=trace_id or denial_id,
        state="blocked",
        message=f"{call.tool}({args}): {reason}",
        severity=rule.severity,
        service=identity.service,
        environment=identity.environment,
        session_id=identity.session_id,
        user_id=identity.user_id,
        description=rule.description,
        runbook=rule.runbook,
        imported=False,
        opened_at=now,
        changed_at=now,
        release=identity.release,
        fingerprint=compute_short_hash(identity.service, rule.id, call.tool, "blocked"),
        started_at=now,
    )
