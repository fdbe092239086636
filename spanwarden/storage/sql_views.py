"""The tables of the `sql` command, as queries that read only what a `Selection` needs."""

import functools
from collections.abc import Callable, Collection
from typing import Annotated, Literal, NamedTuple

import msgspec

from spanwarden.storage.sql import quote_sql_literal
from spanwarden.storage.trace_chunks import (
    JUDGMENTS,
    SUITE_RUNS,
    TRACES,
    ChunkedTable,
)
from spanwarden.storage.trace_rows import compute_trace_key

# Beyond these limits the filters are ignored, so that a query cannot make the store plan for long.
_MAX_FILTER_TERMS = 256
_MAX_FILTER_VALUES = 10_000

type Operator = Literal["=", "<>", "<", "<=", ">", ">=", "contains"]


class ColumnFilter(msgspec.Struct):
    """Matches a row if `column operator value` is true for any of `values`, cast to its type."""

    column: str
    operator: Operator
    values: Annotated[list[str], msgspec.Meta(min_length=1)]


class Selection(msgspec.Struct):
    """The part of a table that a query reads. It is data, so the store never runs a user's SQL."""

    columns: list[str]
    alternatives: Annotated[list[list[ColumnFilter]], msgspec.Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: [[]]
    )
    """A row is selected if it matches all filters of any alternative."""
    limit: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] | None = None
    """If set, only this many of the first rows are needed."""

    def list_used_columns(self) -> list[str]:
        filter_columns = [each.column for filters in self.alternatives for each in filters]
        return list(dict.fromkeys(self.columns + filter_columns))

    def has_too_many_filters(self) -> bool:
        filters = [each for alternative in self.alternatives for each in alternative]
        term_count = sum(1 if each.operator == "=" else len(each.values) for each in filters)
        return (
            term_count + len(self.alternatives) > _MAX_FILTER_TERMS
            or sum(len(each.values) for each in filters) > _MAX_FILTER_VALUES
        )


class View(NamedTuple):
    """A query on the stored table `source`, which needs only the rows that match `condition`."""

    query: str
    source: ChunkedTable | None = None
    condition: str = "true"


def _select_stored(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


_STORED_TRACE_COLUMNS = _select_stored(
    "trace_id service environment session_id user_id started_at ended_at received_at is_agent "
    "imported spans tools verdict verdict_by_rule task_outcomes ruleset"
)
_EXPRESSIONS_BY_TABLE = {
    "traces": _STORED_TRACE_COLUMNS
    | {
        "labels": "(outline -> 'labels')::VARCHAR",
        "input": "user_messages ->> '$[0].text'",
        "output": "answers ->> '$[#-1].text'",
    }
    | _select_stored("release models"),
    "tool_calls": _select_stored("trace_id service environment number")
    | {
        "tool": "step.name",
        "args": "step.args::VARCHAR",
        "result": "step.text",
        "ok": "CASE WHEN list_contains(failed_calls, number - 1) THEN false "
        "WHEN is_ok_null THEN NULL ELSE coalesce(step.ok, true) END",
        "agent": "step.agent",
        "started_at": "make_timestamp(step.start // 1000)",
        "seconds": "CASE WHEN step.timed IS NULL THEN (step.end::HUGEINT - step.start) / 1e9 END",
    },
    "verdicts": _select_stored("trace_id service environment started_at")
    | {name: f"item.{name}" for name in ("rule", "verdict", "severity", "version", "message")},
    "suite_runs": _select_stored("id started_at labels summary run"),
    "judgements": _select_stored(
        "item rubric version model verdict reason question exhibit subject trace_id judged_at"
    ),
}
_STEP_FIELD_TYPES = {
    "name": "VARCHAR",
    "args": "JSON",
    "text": "VARCHAR",
    "ok": "BOOLEAN",
    "agent": "VARCHAR",
    "start": "BIGINT",
    "end": "BIGINT",
    "timed": "BOOLEAN",
}
# `from_json` does not distinguish null from an omitted field, whose default is true.
_IS_OK_NULL_SQL = """unnest(CASE WHEN contains(calls, '"ok":null') THEN list_transform(
    json_extract(calls, '$[*]'), lambda call: json_type(call, 'ok') = 'NULL') END) AS is_ok_null"""
# These are exported as they are stored. Any other stored table is internal.
_PUBLIC_STORED_TABLES = (
    *("archive_source", "archives", "copies", "feedback", "human_labels", "incidents"),
    *("judge_spending", "rulesets"),
)


def list_view_names() -> list[str]:
    return sorted([*_PUBLIC_STORED_TABLES, *_EXPRESSIONS_BY_TABLE])


def build_view(name: str, selection: Selection | None = None, *, is_sparse: bool = True) -> View:
    """Return the view of `selection` in table `name`, or else of the whole table.

    The columns of `selection` must exist. Unless `is_sparse`, no row may omit default results.
    """
    expressions = _EXPRESSIONS_BY_TABLE.get(name)
    if expressions is None and selection is None:
        return View(f"FROM {name}")
    selection = selection or Selection(list(expressions or ()))
    if selection.has_too_many_filters():
        selection = Selection(selection.columns)
    columns = selection.list_used_columns()
    select_list = ", ".join(
        f'{expressions[column] if expressions else f'"{column}"'} AS "{column}"'
        for column in columns
    )
    if name == "tool_calls":
        rows_sql = _build_steps_sql(select_list)
    elif name == "verdicts":
        rows_sql = _build_results_sql(columns, selection)
    else:
        rows_sql = name
    # A query needs a column, even if only its rows are counted.
    query = f"SELECT {select_list or 'true'} FROM {rows_sql}"
    query = f"FROM ({query}) WHERE {_join_conditions(selection, _build_filter_sql)}"
    if expressions is None:
        return View(query)
    if source := {"suite_runs": SUITE_RUNS, "judgements": JUDGMENTS}.get(name):
        return View(query, source)
    build_prefilter = functools.partial(
        _build_prefilter, name, _get_only_rule(selection), is_sparse
    )
    condition = _join_conditions(selection, build_prefilter)
    return View(query, TRACES, f"spans > 0 AND {condition}" if name == "traces" else condition)


def _build_steps_sql(select_list: str) -> str:
    """Return a subquery with a row for each call, which parses the fields in `select_list`."""
    types = {key: type_ for key, type_ in _STEP_FIELD_TYPES.items() if f"step.{key}" in select_list}
    structure = _encode_json([types or {"timed": "BOOLEAN"}])
    return f"""(
        SELECT trace_id, service, environment, failed_calls, unnest(steps) AS step,
            generate_subscripts(steps, 1) AS number, {_IS_OK_NULL_SQL if "ok" in types else ""}
        FROM (SELECT *, from_json(calls, '{structure}') AS steps FROM traces)
    )"""


def _build_results_sql(columns: Collection[str], selection: Selection) -> str:
    """Return a subquery with an `item` for each result, from the smallest column that has it."""
    shared_columns = "trace_id, service, environment, started_at"
    if {"severity", "version", "message"}.intersection(columns):
        fields = [name for name in columns if "." in _EXPRESSIONS_BY_TABLE["verdicts"][name]]
        structure = _encode_json([dict.fromkeys(fields, "VARCHAR")])
        item_sql = f"unnest(from_json(results, '{structure}'))"
    elif (rule := _get_only_rule(selection)) is not None:
        # Unlike a JSON function, this is evaluated once for each distinct value of the column.
        key = quote_sql_literal(_encode_json(rule))
        pattern = rf"""'[{{,]' || regexp_escape({key}) || ':"(\w+)'"""
        verdict_sql = f"regexp_extract(verdict_by_rule, {pattern}, 1)"
        return f"""(
            SELECT *, {{rule: {quote_sql_literal(rule)}, verdict: verdict}} AS item
            FROM (SELECT {shared_columns}, {verdict_sql} AS verdict FROM traces) WHERE verdict <> ''
        )"""
    else:
        item_sql = (
            "{rule: unnest(json_keys(verdict_by_rule)), verdict: unnest(verdict_by_rule ->> '$.*')}"
        )
    return f"(SELECT {shared_columns}, {item_sql} AS item FROM traces)"


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _get_only_rule(selection: Selection) -> str | None:
    match selection.alternatives:
        case [filters]:
            for each in filters:
                if (each.column, each.operator, len(each.values)) == ("rule", "=", 1):
                    return each.values[0]
    return None


def _join_conditions(selection: Selection, build_sql: Callable[[ColumnFilter], str]) -> str:
    conjunctions = (
        " AND ".join(["true", *(f"({build_sql(each)})" for each in filters)])
        for filters in selection.alternatives
    )
    return f"({' OR '.join(conjunctions)})"


def _build_filter_sql(column_filter: ColumnFilter) -> str:
    column, literals = f'"{column_filter.column}"', map(quote_sql_literal, column_filter.values)
    match column_filter.operator:
        case "=":
            return f"{column} IN ({', '.join(literals)})"
        case "contains":
            return " OR ".join(f"contains({column}, {literal})" for literal in literals)
        case operator:
            return " OR ".join(f"{column} {operator} {literal}" for literal in literals)


def _build_prefilter(
    name: str, rule: str | None, is_sparse: bool, column_filter: ColumnFilter
) -> str:
    """Return a condition that each stored trace meets if it has a matching row in table `name`."""
    column, operator, values = msgspec.structs.astuple(column_filter)
    match name, column, operator:
        case _, "trace_id", "=":
            return f"trace_key IN {(*map(compute_trace_key, values),)}"
        case "tool_calls", "tool", "=" if all(values):
            return _build_filter_sql(ColumnFilter("tools", "contains", values))
        case "tool_calls", "started_at", "<" | "<=" | ">" | ">=" if len(values) == 1:
            # A call starts during its trace, or nanoseconds later if the reader assigned its time.
            time_sql = f"{quote_sql_literal(values[0])}::TIMESTAMP"
            if "<" in operator:
                return f"started_at <= {time_sql}"
            return f"ended_at >= {time_sql} - INTERVAL 1 SECOND"
        case "verdicts", "verdict", "=":
            key = "" if rule is None else _encode_json(rule)
            members = [f"{key}:{_encode_json(value)}" for value in values]
            condition = _build_filter_sql(ColumnFilter("verdict_by_rule", "contains", members))
            if is_sparse:
                condition += " OR ruleset IN (SELECT ruleset FROM default_results)"
            return condition
    is_stored = _EXPRESSIONS_BY_TABLE[name][column] == column
    if is_stored and column not in ("number", *TRACES.sparse_columns):
        return _build_filter_sql(column_filter)
    return "true"
