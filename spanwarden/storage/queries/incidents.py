"""Lists incidents and changes their state."""

import json
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from spanwarden.errors import NotFoundError
from spanwarden.rules.results import Severity
from spanwarden.storage.operations import (
    FanOutResults,
    concatenate_unique,
    operation,
    select_first_result,
)
from spanwarden.storage.sql import build_glob_clause, build_limit_clause
from spanwarden.storage.trace_rows import to_naive_utc

if TYPE_CHECKING:
    from spanwarden.storage.database import Store

IncidentState = Literal[
    "open", "acknowledged", "promoted", "dismissed", "muted", "retracted", "blocked"
]
ManualIncidentState = Literal["open", "acknowledged", "promoted", "dismissed"]

_SOURCES_CLAUSE = (
    "[coalesce(service, ''), coalesce(environment, '')] "
    """IN (SELECT unnest(from_json(?, '[["VARCHAR"]]')))"""
)


class Incident(msgspec.Struct):
    """A violation of one rule by one trace. The fields are the table's columns, in order."""

    id: str
    rule: str
    trace_id: str
    state: IncidentState
    message: str
    severity: Severity
    service: str | None
    environment: str | None
    session_id: str | None
    user_id: str | None
    description: str | None
    runbook: str | None
    imported: bool
    """Whether the trace was imported from a file, in which case no alert fires."""
    opened_at: datetime
    changed_at: datetime
    note: str | None = None
    release: str | None = None
    fingerprint: str | None = None
    """Equal for violations with the same fix; a case lists those it covers in `source.shapes`."""
    models: list[str] = []
    labels: dict[str, str] = {}
    started_at: datetime | None = None
    """The start of the trace."""


class IncidentFilter(msgspec.Struct, frozen=True, omit_defaults=True):
    """Conditions that an incident must all meet. `rule`, `service` and `environment` are globs."""

    ids: tuple[str, ...] | None = None
    trace_ids: tuple[str, ...] | None = None
    states: tuple[IncidentState, ...] | None = None
    rule: str | None = None
    severity: Severity | None = None
    service: str | None = None
    environment: str | None = None
    since: datetime | None = None
    changed_until: datetime | None = None
    """Excludes the incidents whose state changed after this time."""
    fingerprints: tuple[str, ...] | None = None
    release: str | None = None
    model: str | None = None
    user_id: str | None = None
    labels: dict[str, str] = {}
    sources: tuple[tuple[str, str], ...] | None = None
    """Exact pairs of service and environment, in which an empty name means not set."""

    def to_sql(self) -> tuple[str, list[Any]]:
        """Return a SQL condition on `incidents`, and its parameters."""
        values_by_column = {
            "id": self.ids,
            "trace_id": self.trace_ids,
            "state": self.states,
            "fingerprint": self.fingerprints,
        }
        parameter_by_clause = {
            **{
                f"{column} IN (SELECT unnest(string_split(?, ',')))": ",".join(values)
                for column, values in values_by_column.items()
                if values is not None
            },
            "rule GLOB ?": self.rule,
            "severity = ?": self.severity,
            build_glob_clause("service", self.service): self.service,
            build_glob_clause("environment", self.environment): self.environment,
            _SOURCES_CLAUSE: None if self.sources is None else json.dumps(self.sources),
            "coalesce(release, '') = ?": self.release,
            "list_contains(models, ?)": self.model,
            "user_id = ?": self.user_id,
            "opened_at >= ?": self.since and to_naive_utc(self.since),
            "changed_at <= ?": self.changed_until and to_naive_utc(self.changed_until),
        }
        conditions = {sql: value for sql, value in parameter_by_clause.items() if value is not None}
        clauses = ["true", *conditions, *["labels[?::VARCHAR] = ?"] * len(self.labels)]
        return " AND ".join(clauses), [*conditions.values(), *chain(*self.labels.items())]


ALL_INCIDENTS = IncidentFilter()


def _merge_incident_lists(fan_out: FanOutResults[list[Incident]]) -> list[Incident]:
    incidents = sorted(chain(*fan_out.results), key=lambda item: item.opened_at, reverse=True)
    return incidents[: fan_out.arguments.get("limit") or None]


@operation("list_incidents", merge=_merge_incident_lists)
def list_incidents(
    store: Store, where: IncidentFilter = ALL_INCIDENTS, limit: int = 0, offset: int = 0
) -> list[Incident]:
    """Return the incidents that match `where`, newest first. A `limit` of 0 returns all."""
    condition, parameters = where.to_sql()
    rows = store.query_rows(
        f"FROM incidents WHERE {condition} ORDER BY opened_at DESC, id "
        f"{build_limit_clause(limit, offset)}",
        *parameters,
    )
    incidents = [Incident(*row) for row in rows]
    for incident in incidents:
        incident.opened_at = incident.opened_at.replace(tzinfo=UTC)
        incident.changed_at = incident.changed_at.replace(tzinfo=UTC)
        incident.started_at = incident.started_at and incident.started_at.replace(tzinfo=UTC)
    return incidents


@operation("read_incident", merge=select_first_result)
def read_incident(store: Store, incident_id: str) -> Incident:
    """Return the incident with the id `incident_id`."""
    if not (incidents := list_incidents(store, IncidentFilter(ids=(incident_id,)))):
        raise NotFoundError(f"there is no incident {incident_id!r} in the store")
    return incidents[0]


@operation("set_incident_state", merge=concatenate_unique)
def set_incident_state(
    store: Store, where: IncidentFilter, state: ManualIncidentState, note: str | None = None
) -> list[str]:
    """Set `state` on the incidents that match `where`; return their ids.

    A retracted or blocked incident keeps its state.
    """
    condition, parameters = where.to_sql()
    condition += " AND state NOT IN ('retracted', 'blocked')"
    note = note and store.masker.mask_text(note)
    with store.open_transaction() as cursor:
        rows = cursor.execute(f"SELECT id FROM incidents WHERE {condition}", parameters).fetchall()
        cursor.execute(
            "UPDATE incidents SET state = ?, note = coalesce(?, note), changed_at = ? "
            f"WHERE {condition}",
            [state, note, to_naive_utc(datetime.now(UTC)), *parameters],
        )
        if incident_ids := [incident_id for (incident_id,) in rows]:
            store.state_log.append_incidents(cursor, *IncidentFilter(tuple(incident_ids)).to_sql())
    return incident_ids
