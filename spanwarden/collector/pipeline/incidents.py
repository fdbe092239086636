"""Incident state transitions, as pure functions of results and stored incidents."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.matching.service_scope import get_matching_source
from spanwarden.rules.results import Result
from spanwarden.storage.incident_details import build_incident_details
from spanwarden.storage.queries.incidents import Incident
from spanwarden.storage.trace_repository import IncidentChanges
from spanwarden.storage.trace_rows import to_naive_utc


def compute_incident_id(trace_id: str, rule: str) -> str:
    return hashlib.sha256(f"{trace_id}/{rule}".encode()).hexdigest()[:16]


def compute_incident_changes(
    traces: Iterable[TraceState], stored_incidents: Iterable[Incident], now: datetime
) -> IncidentChanges:
    """Return the changes at `now` that make `stored_incidents` match the results of `traces`."""
    changes = IncidentChanges()
    stored_by_id = {incident.id: incident for incident in stored_incidents}
    for trace in traces:
        for result in trace.results:
            if not result.opens_incident:
                continue
            incident = _build_incident(trace, result, now)
            if (stored := stored_by_id.get(incident.id)) is None:
                changes.opened.append(incident)
                continue
            incident.opened_at, incident.note = stored.opened_at, stored.note
            received_at = datetime.fromtimestamp(trace.processing_state.received_at, UTC)
            if stored.state == "retracted":
                pass
            elif (
                (stored.state != "open" or stored.imported != incident.imported)
                and (arrival_time := to_naive_utc(received_at)) > stored.changed_at
                and _has_new_violation(trace, result, stored)
            ):
                incident.changed_at = arrival_time
                incident.imported &= stored.imported
            else:
                incident.state, incident.changed_at = stored.state, stored.changed_at
                incident.imported = stored.imported
            if incident != stored:
                changes.updated.append(incident)
        for rule_id in _list_cleared_rules(trace):
            stored = stored_by_id.get(compute_incident_id(trace.header.trace_id, rule_id))
            if stored is None or stored.state == "retracted":
                continue
            if stored.imported and stored.state == "open":
                # It resulted from a partially imported trace, and it fired no alert.
                changes.deleted.append(stored)
            else:
                changes.retracted.append(
                    msgspec.structs.replace(stored, state="retracted", changed_at=now)
                )
    return changes


def _has_new_violation(trace: TraceState, result: Result, stored: Incident) -> bool:
    """Return whether `result` has a violating step that the stored row of `trace` lacks."""
    for previous in trace.stored_results:
        if previous.rule == result.rule and previous.opens_incident:
            return result.later_violations > previous.later_violations
    return result.message != stored.message


def _list_cleared_rules(trace: TraceState) -> list[str]:
    """Return the rules that have an incident on `trace` and no longer fail.

    An unreadable or truncated trace, a verdict that is not final and an internal error clear none.
    """
    if trace.header.unreadable or trace.header.has_truncated_steps:
        return []
    uncleared_rules = {
        result.rule
        for result in trace.results
        if result.opens_incident or result.waiting or result.is_internal_error
    }
    return [rule for rule in trace.processing_state.incident_rules if rule not in uncleared_rules]


def _build_incident(trace: TraceState, result: Result, now: datetime) -> Incident:
    header = trace.header
    rule = trace.rules.get_rule(result.rule)
    assert rule is not None
    service, environment = get_matching_source(header, rule.trace_matcher)
    return Incident(
        id=compute_incident_id(header.trace_id, rule.id),
        rule=rule.id,
        trace_id=header.trace_id,
        state="open",
        message=result.message or "",
        severity=result.severity,
        service=service,
        environment=environment,
        session_id=header.session_id,
        user_id=header.user_id,
        description=rule.description,
        runbook=rule.runbook,
        imported=trace.processing_state.imported,
        opened_at=now,
        changed_at=now,
        **build_incident_details(
            trace.get_trajectory(), trace.rules, result, trace.processing_state.received_at
        ),
    )
