"""All reads and writes of the pipeline, and the replay checkpoint."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple, Protocol

import msgspec

from spanwarden.rules.scope_keys import SharedScope
from spanwarden.storage import trace_rows
from spanwarden.storage.database import Cursor, Store, TableWriter
from spanwarden.storage.default_results import insert_default_results
from spanwarden.storage.journal import JournalEntry
from spanwarden.storage.key_filter import KeyFilter, compute_id_key
from spanwarden.storage.queries.incidents import Incident, IncidentFilter
from spanwarden.storage.queries.mutes import apply_mutes
from spanwarden.storage.queries.rulesets import compile_stored_document, read_ruleset
from spanwarden.storage.queries.status import UNSETTLED_TRACES_SQL
from spanwarden.storage.sql import build_integer_list_sql
from spanwarden.storage.trace_chunks import insert_chunks, split_by_size
from spanwarden.storage.trace_rows import ProcessingState, StoredTrace, TraceRow
from spanwarden.traces.model import Step

type ScopeId = tuple[SharedScope, str | None, str]
"""The scope, the environment, and the session id or user id. It covers all services."""


class Checkpoint(msgspec.Struct, frozen=True):
    """The pipeline's progress, written in the same transaction as the traces that it covers."""

    replay_from: int
    """Every span of the journal entries before this number is stored."""
    next_entry_number: int
    clock_time: float
    settle_seconds: float
    last_row_position: int


class IncidentChanges(msgspec.Struct):
    """Incident rows to write, grouped by state transition."""

    opened: list[Incident] = []
    updated: list[Incident] = []
    """Existing incidents that are reopened, or whose details changed."""
    retracted: list[Incident] = []
    deleted: list[Incident] = []
    """Open incidents to delete. One that a user has handled since is retracted instead."""


class LoadedTrace(NamedTuple):
    stored_trace: StoredTrace
    processing_state: ProcessingState
    row_position: int


class ScopeTrace(NamedTuple):
    """The summary of a trace in a session or user scope. Times are in nanoseconds."""

    trace_id: bytes
    version: str
    service: str | None
    start_time: int
    end_time: int
    content_bytes: int
    has_failure: bool
    """Whether a verdict is `fail` or `unknown`."""


class TraceDeadline(NamedTuple):
    deadline: float
    trace_id: bytes
    content_bytes: int


class ArrivalCount(NamedTuple):
    arrival_time: float
    record_count: int


class OpenIncidentCount(NamedTuple):
    rule: str
    severity: str
    service: str
    environment: str
    incident_count: int


class TraceRepository(Protocol):
    """The read-only view of the store that the trace processor uses."""

    def read_checkpoint(self) -> Checkpoint:
        """Return the checkpoint of the last commit."""

    def read_ruleset_document(self, version: str) -> dict[str, Any]:
        """Return the rule document that was saved as `version`."""

    def read_journal_entry(self, number: int) -> tuple[JournalEntry, bytes]:
        """Return entry `number` and its OTLP payload, or raise `JournalCorruptionError`."""

    def load_traces(self, trace_ids: Iterable[bytes]) -> list[LoadedTrace]:
        """Return the stored traces among `trace_ids`."""

    def read_content_sizes(self, trace_ids: Iterable[bytes]) -> list[tuple[bytes, int]]:
        """Return the id and `content_bytes` of the stored traces among `trace_ids`."""

    def load_incidents(self, trace_ids: Collection[str]) -> list[Incident]:
        """Return the incidents of `trace_ids` in every state."""

    def may_contain_scope(self, id_text: str) -> bool:
        """Return whether a stored trace may have `id_text` as its session id or user id."""

    def find_scope_traces(
        self, min_end_times: Mapping[ScopeId, float], limit: int
    ) -> dict[ScopeId, list[ScopeTrace]]:
        """Return the last `limit` agent traces of each scope, from at least its end time on."""

    def confirm_denial(self, trace_id: str, step: Step) -> str | None:
        """Return the message with which the guard denied the call `step` of `trace_id`."""

    def list_deadlines(self, limit: int) -> list[TraceDeadline]:
        """Return the `limit` earliest deadlines of stored traces, in ascending order."""

    def count_unsettled_spans(self) -> list[ArrivalCount]:
        """Return the stored spans that are inside a settle window, in order of arrival time."""


class DatabaseTraceRepository:
    """A `TraceRepository` on `store` that also writes. It must be the only writer of traces."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key_filter = KeyFilter(store)
        self._trace_writer = TableWriter(store, "traces")
        self._incident_writer = TableWriter(store, "incidents")
        self._written_versions: set[str] = set()

    def read_checkpoint(self) -> Checkpoint:
        return read_checkpoint(self._store)

    def read_ruleset_document(self, version: str) -> dict[str, Any]:
        return read_ruleset(self._store, version)

    def read_journal_entry(self, number: int) -> tuple[JournalEntry, bytes]:
        return next(self._store.journal.read_entries([number]))

    def _select_candidate_ids(self, trace_ids: Iterable[bytes]) -> list[str]:
        """Return the `trace_ids` that may be stored, in hexadecimal."""
        return [
            trace_id
            for trace_id in map(bytes.hex, trace_ids)
            if trace_rows.compute_trace_key(trace_id) in self._key_filter
        ]

    def read_content_sizes(self, trace_ids: Iterable[bytes]) -> list[tuple[bytes, int]]:
        if not (candidate_ids := self._select_candidate_ids(trace_ids)):
            return []
        with self._store.open_snapshot() as cursor:
            positions = trace_rows.find_row_positions(cursor, candidate_ids)
            return list(trace_rows.fetch_rows(cursor, "unhex(trace_id), content_bytes", positions))

    def load_traces(self, trace_ids: Iterable[bytes]) -> list[LoadedTrace]:
        if not (candidate_ids := self._select_candidate_ids(trace_ids)):
            return []
        columns = (
            f"{trace_rows.build_stored_trace_columns()}, "
            f"{trace_rows.PROCESSING_STATE_COLUMNS}, position"
        )
        offset = len(StoredTrace.__struct_fields__)
        with self._store.open_snapshot() as cursor:
            positions = trace_rows.find_row_positions(cursor, candidate_ids)
            return [
                LoadedTrace(StoredTrace(*row[:offset]), ProcessingState(*row[offset:-1]), row[-1])
                for row in trace_rows.fetch_rows(cursor, columns, positions)
            ]

    def load_incidents(self, trace_ids: Collection[str]) -> list[Incident]:
        if not trace_ids:
            return []
        condition, parameters = IncidentFilter(trace_ids=tuple(trace_ids)).to_sql()
        rows = self._store.query_rows(f"FROM incidents WHERE {condition}", *parameters)
        return [Incident(*row) for row in rows]

    def may_contain_scope(self, id_text: str) -> bool:
        return compute_id_key(id_text) in self._key_filter

    def find_scope_traces(
        self, min_end_times: Mapping[ScopeId, float], limit: int
    ) -> dict[ScopeId, list[ScopeTrace]]:
        traces_by_scope_id: dict[ScopeId, list[ScopeTrace]] = {}
        for scope in {scope for scope, _, _ in min_end_times}:
            times = {key: time for key, time in min_end_times.items() if key[0] == scope}
            rows = self._store.query_rows(
                f"SELECT environment, {scope}_id, unhex(trace_id), ruleset, service, "
                "epoch_us(started_at)::HUGEINT * 1000, epoch_us(ended_at)::HUGEINT * 1000 + 999, "
                "content_bytes, coalesce(verdict IN ('fail', 'unknown'), false) FROM traces "
                f"WHERE is_agent AND ended_at >= make_timestamp(?::BIGINT) AND {scope}_id IN ? "
                "QUALIFY row_number() OVER "
                f"(PARTITION BY environment, {scope}_id ORDER BY ended_at DESC) <= ?",
                int(max(min(times.values()), 0)) // 1000,
                [id_text for _, _, id_text in times],
                limit,
            )
            for environment, id_text, *fields in rows:
                traces = traces_by_scope_id.setdefault((scope, environment, id_text), [])
                traces.append(ScopeTrace(*fields))
        return traces_by_scope_id

    def list_deadlines(self, limit: int) -> list[TraceDeadline]:
        rows = self._store.query_rows(
            "SELECT due, unhex(trace_id), content_bytes FROM traces "
            "WHERE due IS NOT NULL ORDER BY due LIMIT ?",
            limit,
        )
        return [TraceDeadline(*row) for row in rows]

    def count_unsettled_spans(self) -> list[ArrivalCount]:
        rows = self._store.query_rows(
            f"SELECT last_arrival, sum(spans) FROM {UNSETTLED_TRACES_SQL} GROUP BY 1 ORDER BY 1"
        )
        return [ArrivalCount(*row) for row in rows]

    def confirm_denial(self, trace_id: str, step: Step) -> str | None:
        return self._store.guard.confirm_denial(trace_id, step)

    def write_traces(
        self,
        rows: list[TraceRow],
        replaced_positions: list[int],
        incident_changes: IncidentChanges,
        checkpoint: Checkpoint,
    ) -> None:
        """Replace the rows at `replaced_positions` with `rows`.

        `incident_changes` and `checkpoint` are written in the same transaction.
        """
        for row in rows:
            self._key_filter.add_key(row.trace_key)
        for id_text in {row.session_id for row in rows} | {row.user_id for row in rows}:
            if id_text is not None:
                self._key_filter.add_key(compute_id_key(id_text))
        for version in {row.ruleset_version for row in rows} - self._written_versions:
            self._save_default_results(version)
        with self._store.open_transaction() as cursor:
            self._write_incidents(cursor, incident_changes)
            for table in ("traces", "trace_chunks") if replaced_positions else ():
                cursor.execute(
                    f"DELETE FROM {table} WHERE position >= {min(replaced_positions)} "
                    f"AND position IN {build_integer_list_sql(replaced_positions)}"
                )
            insert_chunks(cursor, trace_rows.extract_chunks(rows))
            for batch in split_by_size(rows, trace_rows.measure_row_bytes):
                self._trace_writer.insert_rows(cursor, batch)
            cursor.execute(
                f"UPDATE progress SET replay_from = {checkpoint.replay_from}, "
                f"settle = {checkpoint.settle_seconds}, "
                f"last_position = {checkpoint.last_row_position}, "
                f"next_entry = greatest(next_entry, {checkpoint.next_entry_number}), "
                f"clock = greatest(clock, {checkpoint.clock_time})"
            )
            changed_incidents = chain(*msgspec.structs.astuple(incident_changes))
            if incident_ids := tuple(incident.id for incident in changed_incidents):
                condition, parameters = IncidentFilter(ids=incident_ids).to_sql()
                self._store.state_log.append_incidents(cursor, condition, parameters)

    def delete_traces(self, trace_ids: Collection[str], clock_time: float) -> None:
        """Delete the rows of `trace_ids` from every table that has a `trace_id` column.

        Every verdict that is due at `clock_time`, on the settle clock, must be stored.
        """
        with self._store.open_transaction() as cursor:
            cursor.execute("UPDATE progress SET clock = greatest(clock, ?)", [clock_time])
            self._store.state_log.record_deletion(cursor)
            tables = cursor.execute(
                "SELECT table_name FROM duckdb_columns SEMI JOIN duckdb_tables USING (table_oid) "
                "WHERE column_name = 'trace_id' AND database_name = 'store'"
            ).fetchall()
            for (table,) in tables:
                cursor.execute(
                    f"DELETE FROM {table} WHERE trace_id IN (SELECT unnest(string_split(?, ',')))",
                    [",".join(trace_ids)],
                )

    def _save_default_results(self, version: str) -> None:
        index = compile_stored_document(self.read_ruleset_document(version)).index
        if trace_rows.omits_default_results(index):
            with self._store.open_transaction() as cursor:
                insert_default_results(cursor, version, index)
        self._written_versions.add(version)

    def _write_incidents(self, cursor: Cursor, changes: IncidentChanges) -> None:
        """Apply `changes`, preserving a state or note that a user set since they were computed."""
        replacements = {incident.id: incident for incident in changes.updated + changes.retracted}
        if stale_ids := (*replacements, *(incident.id for incident in changes.deleted)):
            condition, parameters = IncidentFilter(ids=stale_ids).to_sql()
            cursor.execute(f"DELETE FROM incidents WHERE {condition} RETURNING *", parameters)
            for current in (Incident(*row) for row in cursor.fetchall()):
                if replacement := replacements.get(current.id):
                    replacement.note = current.note
                    if (
                        "retracted" not in (current.state, replacement.state)
                        and current.changed_at >= replacement.changed_at
                    ):
                        replacement.state = current.state
                        replacement.changed_at = current.changed_at
                elif current.state != "open":
                    current.state = "retracted"
                    replacements[current.id] = current
        incidents = [*changes.opened, *replacements.values()]
        self._incident_writer.insert_rows(cursor, incidents)
        apply_mutes(self._store, cursor, incidents)


def read_checkpoint(store: Store) -> Checkpoint:
    (row,) = store.query_rows(
        "SELECT replay_from, next_entry, clock, settle, "
        "greatest(last_position, (SELECT max(position) FROM traces)) FROM progress"
    )
    return Checkpoint(*row)


def set_active_ruleset(store: Store, version: str) -> None:
    """Record `version` as the rule set that the daemon applies to new traces."""
    with store.open_transaction() as cursor:
        cursor.execute("UPDATE progress SET ruleset = ?", [version])


def count_open_incidents(store: Store) -> list[OpenIncidentCount]:
    """Return the open incident count of each label set that has any incident, excluding imports.

    Non-zero counts are listed first, oldest first.
    """
    rows = store.query_rows(
        "SELECT rule, severity, coalesce(service, ''), coalesce(environment, ''), "
        "count_if(state = 'open') AS open_count FROM incidents WHERE NOT imported "
        "GROUP BY ALL ORDER BY open_count = 0, min(opened_at)"
    )
    return [OpenIncidentCount(*row) for row in rows]
