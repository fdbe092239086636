"""Stored suite runs, and the search for recorded tool calls that cases can use as stubs."""

import heapq
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from spanwarden.errors import InputError, NotFoundError
from spanwarden.storage.chunked_records import delete_records, insert_records, select_records
from spanwarden.storage.operations import concatenate_unique, operation
from spanwarden.storage.sql import build_limit_clause
from spanwarden.storage.trace_chunks import SUITE_RUNS, iter_batched_rows
from spanwarden.storage.trace_rows import to_naive_utc

if TYPE_CHECKING:
    from spanwarden.storage.database import Store

SUITE_RUN_CONTENT_KEYS = (
    *("turns", "answers", "args", "result", "message", "reason", "reasons", "stopped"),
)
"""The keys of a suite run's JSON whose values come from the agent or from a case."""

_MAX_TRACES_PER_QUERY = 200
_MAX_SEARCHED_ROWS = 100_000


@operation("find_traces_holding", merge=concatenate_unique)
def find_traces_containing(store: Store, tools: list[str], values: list[str]) -> list[str]:
    """Return the ids of recent traces that have one of `values` in a tool call or call `tools`.

    Traces that contain the first of `values` come first.
    """
    rows: list[tuple[str]] = []
    if values:
        import re2

        ((last_position,),) = store.query_rows("SELECT coalesce(max(position), 0) FROM traces")
        patterns = [f'[:"]{re2.escape(_escape_json(value))}[",}}]' for value in values]
        with store.open_snapshot() as cursor:
            matches = iter_batched_rows(
                cursor,
                "SELECT regexp_matches(calls, ?), position, trace_id FROM traces "
                "WHERE regexp_matches(calls, ?)",
                f"position > {last_position - _MAX_SEARCHED_ROWS}",
                [patterns[0], "|".join(patterns)],
            )
            rows += [(match[2],) for match in heapq.nlargest(_MAX_TRACES_PER_QUERY, matches)]
    for tool in dict.fromkeys(tools):
        rows += store.query_rows(
            "SELECT trace_id FROM traces WHERE len(list_filter(tools, lambda n: n GLOB ?)) > 0 "
            f"ORDER BY position DESC LIMIT {_MAX_TRACES_PER_QUERY}",
            tool,
        )
    return list(dict.fromkeys(trace_id for (trace_id,) in rows))


def _escape_json(text: str) -> str:
    return msgspec.json.encode(text).decode()[1:-1]


def _decode_document(text: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError as error:
        raise InputError(f"a suite run and its summary must be JSON objects: {error}") from None


@operation("save_suite_run")
def save_suite_run(
    store: Store, run_id: str, started: datetime, labels: dict[str, str], summary: str, run: str
) -> None:
    """Store a suite run. `run` is its JSON, and `summary` is the same without the attempts."""
    documents = [{"labels": labels}, *map(_decode_document, (summary, run))]
    masked = store.masker.mask_data(documents, (*SUITE_RUN_CONTENT_KEYS, "labels"))
    texts = [msgspec.json.encode(each).decode() for each in (masked[0]["labels"], *masked[1:])]
    with store.open_transaction() as cursor:
        delete_records(cursor, SUITE_RUNS, "id = ?", [run_id])
        insert_records(cursor, SUITE_RUNS, [(run_id, to_naive_utc(started), *texts)])


@operation("list_suite_runs")
def list_suite_runs(
    store: Store, labels: dict[str, str] | None = None, limit: int = 0
) -> list[str]:
    """Return the JSON summaries of the runs with `labels`, newest first; all if `limit` is 0."""
    json_members = [
        f'"{_escape_json(name)}":"{_escape_json(form)}"'
        for name, value in (labels or {}).items()
        for form in (value, store.masker.mask_data({name: value})[name])
    ]
    label_condition = "(contains(labels, ?) OR contains(labels, ?))"
    condition = " AND ".join(["true", *[label_condition] * len(labels or ())])
    clauses = f"WHERE {condition} ORDER BY started_at DESC {build_limit_clause(limit)}"
    with store.open_snapshot() as cursor:
        rows = select_records(cursor, SUITE_RUNS, "summary", clauses, json_members)
    return [summary for (summary,) in rows]


@operation("list_earlier_suite_runs")
def list_earlier_suite_runs(
    store: Store, before: datetime, mode: str, case_ids: list[str], limit: int = 0
) -> list[str]:
    """Return the JSON of runs of `mode` that started `before` and attempted one of `case_ids`.

    The result has the last run of each case in full, however old, and the summaries of the other
    runs among the latest `limit`.
    """
    with store.open_snapshot() as cursor:
        rows = iter_batched_rows(
            cursor,
            """
            SELECT started_at, id, list(entry.id) FROM (
                SELECT id, started_at,
                    unnest(from_json(summary -> 'cases', '[{"id": "VARCHAR", "runs": "BIGINT"}]'))
                        AS entry
                FROM suite_runs WHERE started_at < ? AND (summary ->> 'mode') = ?
            )
            WHERE entry.runs > 0 AND entry.id IN (SELECT unnest(from_json(?, '["VARCHAR"]')))
            GROUP BY started_at, id
            """,
            parameters=[to_naive_utc(before), mode, msgspec.json.encode(case_ids).decode()],
            table=SUITE_RUNS,
        )
        column_by_id: dict[str, str] = {}
        last_times: dict[str, datetime] = {}
        for index, (started, run_id, attempted_ids) in enumerate(sorted(rows, reverse=True)):
            is_last = started in {last_times.setdefault(case, started) for case in attempted_ids}
            if is_last or not limit or index < limit:
                column_by_id[run_id] = "run" if is_last else "summary"
        text_by_id: dict[str, str] = {}
        for column in set(column_by_id.values()):
            run_ids = [run_id for run_id, name in column_by_id.items() if name == column]
            text_by_id.update(
                select_records(cursor, SUITE_RUNS, f"id, {column}", "WHERE id IN ?", [run_ids])
            )
        return [text_by_id[run_id] for run_id in column_by_id]


@operation("read_suite_run")
def read_suite_run(store: Store, run_id: str) -> str:
    """Return the JSON of the only suite run whose id starts with `run_id`."""
    with store.open_snapshot() as cursor:
        clauses = "WHERE starts_with(id, ?) LIMIT 2"
        rows = select_records(cursor, SUITE_RUNS, "run", clauses, [run_id])
    if not rows:
        raise NotFoundError(f"there is no suite run {run_id!r} in the store")
    if len(rows) > 1:
        raise InputError(f"more than one suite run starts with {run_id!r}; use a longer prefix")
    return str(rows[0][0])
