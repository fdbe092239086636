"""Counts and summaries over many traces and incidents. Each query reads only narrow columns."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import msgspec

from spanwarden.rules.results import Result, Severity, Verdict
from spanwarden.storage import trace_rows
from spanwarden.storage.operations import operation
from spanwarden.storage.queries.incidents import ALL_INCIDENTS, IncidentFilter, IncidentState
from spanwarden.storage.queries.traces import (
    ALL_AGENT_TRACES,
    EFFECTIVE_TIME_SQL,
    TraceFilter,
    iter_rows_with_verdicts,
)

if TYPE_CHECKING:
    from spanwarden.storage.database import Store

type PositiveCount = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]

_MAX_FILTER_VALUES = 200
_RECENT_TRACE_COUNT = 1000


class RuleImpact(msgspec.Struct):
    rule: str
    severity: Severity
    incidents: int
    users: int
    services: list[str]
    """At most five names; `environments` has the same limit."""
    environments: list[str]
    first: datetime
    latest: datetime
    message: str
    """The message of the latest incident."""
    service_count: int
    environment_count: int


class TraceTimeRange(msgspec.Struct):
    """A trace count, and the `first` and `latest` start times in seconds since the epoch."""

    traces: int
    first: float | None
    latest: float | None


class TraceOutcomeCounts(msgspec.Struct):
    """Counts of traces, by the worst of their verdicts."""

    traces: int = 0
    fail: int = 0
    unknown: int = 0


class VerdictCounts(msgspec.Struct):
    environment: str | None
    outcomes: TraceOutcomeCounts
    rules: dict[str, dict[Verdict, int]]
    pending: int = 0
    """The traces in `outcomes` that have no violation yet, and a verdict that has not settled."""


class SourceVerdictCounts(VerdictCounts, kw_only=True):
    """The counts of one service in one environment, under one version of the rule set."""

    service: str | None
    ruleset: str


class TraceSummary(msgspec.Struct):
    trace_id: str
    service: str | None
    environment: str | None
    started_at: datetime
    seconds: float
    spans: int
    tools: list[str]
    verdicts: dict[str, Verdict]
    input: str | None
    """The first 300 characters of the first user message."""
    effective_time: datetime
    """`started_at`, or the arrival time if that is missing or invalid."""
    release: str | None = None


class FilterValues(msgspec.Struct):
    services: list[str]
    environments: list[str]
    tools: list[str]
    is_truncated: bool = False
    """Whether `services` or `environments` may omit a name."""


@operation("incident_impact")
def get_incident_impact(store: Store, where: IncidentFilter = ALL_INCIDENTS) -> list[RuleImpact]:
    """Summarize the incidents that match `where` by rule.

    The rules are sorted by severity, then by the number of affected users and traces.
    """
    condition, parameters = where.to_sql()
    rows = store.query_rows(
        f"""
        SELECT rule, min(severity) AS worst_severity, count(*) AS incident_count,
            count(DISTINCT user_id) AS user_count,
            coalesce(min(DISTINCT service, 5), []), coalesce(min(DISTINCT environment, 5), []),
            min(opened_at), max(opened_at), arg_max(message, opened_at),
            count(DISTINCT service), count(DISTINCT environment)
        FROM incidents WHERE {condition} GROUP BY rule
        ORDER BY worst_severity, user_count DESC, incident_count DESC, rule
        """,
        *parameters,
    )
    impacts = [RuleImpact(*row) for row in rows]
    for impact in impacts:
        impact.first = impact.first.replace(tzinfo=UTC)
        impact.latest = impact.latest.replace(tzinfo=UTC)
    return impacts


@operation("count_incidents")
def count_incidents(
    store: Store, where: IncidentFilter = ALL_INCIDENTS
) -> dict[IncidentState, int]:
    """Count the incidents that match `where`, by state."""
    condition, parameters = where.to_sql()
    sql = f"SELECT state, count(*) FROM incidents WHERE {condition} GROUP BY state"
    return dict(store.query_rows(sql, *parameters))


@operation("find_incidents")
def find_incidents(store: Store, where: IncidentFilter, until: datetime) -> list[str]:
    """Return the ids of the incidents that match `where` and opened no later than `until`."""
    condition, parameters = where.to_sql()
    sql = f"SELECT id FROM incidents WHERE {condition} AND opened_at <= ?"
    rows = store.query_rows(sql, *parameters, trace_rows.to_naive_utc(until))
    return [incident_id for (incident_id,) in rows]


@operation("trace_extent")
def get_trace_time_range(store: Store, where: TraceFilter = ALL_AGENT_TRACES) -> TraceTimeRange:
    """Return the count and the first and latest start times of the traces that match `where`."""
    condition, parameters = where.to_sql()
    (row,) = store.query_rows(
        "SELECT count(*), epoch(min(trace_time)), epoch(max(trace_time)) "
        f"FROM (SELECT {EFFECTIVE_TIME_SQL} AS trace_time FROM traces WHERE {condition})",
        *parameters,
    )
    return TraceTimeRange(*row)


@operation("outcomes_over_time")
def count_outcomes_by_interval(
    store: Store, where: TraceFilter = ALL_AGENT_TRACES, minutes: PositiveCount = 60
) -> dict[int, TraceOutcomeCounts]:
    """Count the traces that match `where` in intervals of `minutes`.

    Each key is the start of an interval, in seconds since the epoch.
    """
    condition, parameters = where.to_sql()
    rows = store.query_rows(
        f"SELECT epoch_us({EFFECTIVE_TIME_SQL}) // {minutes * 60_000_000} AS bucket, count(*), "
        "count(*) FILTER (verdict = 'fail'), count(*) FILTER (verdict = 'unknown' AND due IS NULL) "
        f"FROM traces WHERE {condition} GROUP BY bucket",
        *parameters,
    )
    return {bucket * minutes * 60: TraceOutcomeCounts(*counts) for bucket, *counts in rows}


@operation("count_verdicts")
def count_verdicts(store: Store, where: TraceFilter = ALL_AGENT_TRACES) -> list[VerdictCounts]:
    """Count each rule's verdicts on the traces that match `where`, by environment.

    The environment with the most traces is first. An `unknown` verdict of a trace that has not
    settled is not counted.
    """
    return sum_by_environment(count_verdicts_by_source(store, where))


@operation("count_verdicts_by_source")
def count_verdicts_by_source(
    store: Store, where: TraceFilter = ALL_AGENT_TRACES
) -> list[SourceVerdictCounts]:
    """Like `count_verdicts`, but by service, environment and rule set version, in no order."""
    condition, parameters = where.to_sql()
    rows = iter_rows_with_verdicts(
        store,
        "service, environment, ruleset, due IS NULL, count(*) "
        f"FROM traces WHERE {condition} GROUP BY ALL",
        parameters,
    )
    totals: dict[tuple[str | None, ...], SourceVerdictCounts] = {}
    for service, environment, ruleset, is_settled, trace_count, verdicts in rows:
        total = totals.setdefault(
            (service, environment, ruleset),
            SourceVerdictCounts(
                environment, TraceOutcomeCounts(), {}, service=service, ruleset=ruleset
            ),
        )
        for rule, verdict in verdicts.items():
            if is_settled or verdict != "unknown":
                counts = total.rules.setdefault(rule, {})
                counts[verdict] = counts.get(verdict, 0) + trace_count
        total.outcomes.traces += trace_count
        if "fail" in verdicts.values():
            total.outcomes.fail += trace_count
        elif "unknown" in verdicts.values() and is_settled:
            total.outcomes.unknown += trace_count
        elif "unknown" in verdicts.values():
            total.pending += trace_count
    return list(totals.values())


def sum_by_environment(sources: Iterable[VerdictCounts]) -> list[VerdictCounts]:
    """Return the sum of `sources` for each environment, the one with the most traces first."""
    totals: dict[str | None, VerdictCounts] = {}
    for source in sources:
        name = source.environment
        total = totals.setdefault(name, VerdictCounts(name, TraceOutcomeCounts(), {}))
        total.outcomes.traces += source.outcomes.traces
        total.outcomes.fail += source.outcomes.fail
        total.outcomes.unknown += source.outcomes.unknown
        total.pending += source.pending
        for rule, counts in source.rules.items():
            total.rules[rule] = dict(Counter(total.rules.get(rule)) + Counter(counts))
    return sorted(totals.values(), key=lambda total: -total.outcomes.traces)


@operation("latest_unknown")
def get_latest_unknown_reason(
    store: Store, rule: str, where: TraceFilter = ALL_AGENT_TRACES
) -> str | None:
    """Return the message of the latest `unknown` result of `rule` on a trace that matches `where`.

    The message gives the cause and the remediation.
    """
    condition, parameters = msgspec.structs.replace(where, rule=rule, verdict="unknown").to_sql()
    with store.open_snapshot() as cursor:
        position_rows = cursor.execute(
            f"SELECT position FROM traces WHERE {condition} AND due IS NULL "
            "ORDER BY position DESC LIMIT 1",
            parameters,
        ).fetchall()
        positions = [position for (position,) in position_rows]
        rows = list(trace_rows.fetch_rows(cursor, "results", positions))
    results = (
        result for (text,) in rows for result in msgspec.json.decode(text, type=list[Result])
    )
    return next((result.message for result in results if result.rule == rule), None)


@operation("latest_task_outcomes")
def list_latest_task_outcomes(
    store: Store, task: str, where: TraceFilter = ALL_AGENT_TRACES, limit: PositiveCount = 1000
) -> list[str]:
    """Return the task outcomes of the latest `limit` traces of `task`, one JSON list per trace."""
    condition, parameters = where.to_sql()
    rows = store.query_rows(
        f"SELECT task_outcomes FROM traces WHERE {condition} AND contains(task_outcomes, ?) "
        f"ORDER BY position DESC LIMIT {limit}",
        *parameters,
        msgspec.json.encode({"task": task}).decode()[1:-1],
    )
    return [outcomes_json for (outcomes_json,) in rows]


@operation("trace_summaries")
def read_trace_summaries(store: Store, trace_ids: list[str]) -> list[TraceSummary]:
    """Return a summary of each stored trace in `trace_ids`, in the same order."""
    columns = (
        "trace_id, service, environment, started_at, epoch(ended_at - started_at), spans, tools, "
        f"verdict_by_rule, (user_messages ->> '$[0].text')[:300], {EFFECTIVE_TIME_SQL}, release"
    )
    with store.open_snapshot() as cursor:
        positions = trace_rows.find_row_positions(cursor, trace_ids)
        summaries = {
            row[0]: TraceSummary(*[*row[:7], msgspec.json.decode(row[7]), *row[8:]])
            for row in trace_rows.fetch_rows(cursor, columns, positions)
        }
    for summary in summaries.values():
        summary.started_at = summary.started_at.replace(tzinfo=UTC)
        summary.effective_time = summary.effective_time.replace(tzinfo=UTC)
    return [summaries[trace_id] for trace_id in trace_ids if trace_id in summaries]


@operation("list_names")
def list_names(store: Store) -> FilterValues:
    """Return the most frequent services and environments, and the tools of the latest traces."""
    source_rows = store.query_rows(
        "SELECT service, environment FROM traces WHERE is_agent "
        f"GROUP BY ALL ORDER BY count(*) DESC LIMIT {_MAX_FILTER_VALUES}"
    )
    tool_rows = store.query_rows(
        "SELECT DISTINCT unnest(tools) "
        f"FROM (SELECT tools FROM traces ORDER BY position DESC LIMIT {_RECENT_TRACE_COUNT}) "
        f"LIMIT {_MAX_FILTER_VALUES}"
    )
    return FilterValues(
        services=sorted({service for service, _ in source_rows if service}),
        environments=sorted({environment for _, environment in source_rows if environment}),
        tools=sorted(tool for (tool,) in tool_rows),
        is_truncated=len(source_rows) == _MAX_FILTER_VALUES,
    )


@operation("list_tools")
def list_tools(store: Store, limit: PositiveCount = 10_000) -> list[str]:
    """Return up to `limit` names of the tools that any stored trace called, in no order."""
    rows = store.query_rows(f"SELECT DISTINCT unnest(tools) FROM traces LIMIT {limit}")
    return [tool for (tool,) in rows]


@operation("find_conversation")
def find_conversation(
    store: Store,
    service: str | None,
    environment: str | None,
    session_id: str,
    other_services: tuple[str | None, ...] = (),
) -> list[str]:
    """Return the ids of the agent traces of `session_id`, ordered by start time.

    They belong to `service` or to one of `other_services`.
    """
    session_keys = [
        trace_rows.compute_session_checksum(each, environment, session_id)
        for each in (service, *other_services)
    ]
    rows = store.query_rows(
        f"SELECT trace_id FROM traces WHERE session_key IN ({', '.join('?' * len(session_keys))}) "
        "AND session_id = ? AND is_agent AND spans > 0 ORDER BY started_at, trace_id",
        *session_keys,
        session_id,
    )
    return [trace_id for (trace_id,) in rows]
