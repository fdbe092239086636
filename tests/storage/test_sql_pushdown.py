"""`sql` exports only what a query reads, and returns the same rows as on whole tables."""

import json
import random
from contextlib import closing, nullcontext

import duckdb
import pytest

from spanwarden.errors import InputError
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.queries.snapshots import download_snapshot
from spanwarden.storage.queries.sql_tables import list_tables, prepare_selections, prepare_tables
from spanwarden.storage.queries.traces import read_trace
from spanwarden.storage.sql import quote_sql_literal
from spanwarden.storage.sql_sandbox import run_sandboxed_query
from spanwarden.storage.sql_views import ColumnFilter, Selection
from spanwarden.storage.trace_chunks import CHUNK_BYTES
from tests.support.pipeline_harness import IDLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder
from tests.support.sql import run_sql

TOOLS = ["read", "delete", "refund", "it's", 'é"%']
RULES = [
    {"id": "no-delete", "forbid": "delete"},
    {"id": "read-first", "require": "read", "before": "refund"},
]
# With these, rows omit the default results.
EXTRA_RULES = [{"id": f"forbid-{index}", "forbid": f"tool-{index}"} for index in range(120)]
TABLES = ["traces", "tool_calls", "verdicts", "incidents"]
COMMON_FILTER_COLUMNS = ["trace_id", "started_at", "tool", "tools", "rule", "verdict", "ok"]
QUERY_TEMPLATES = [
    "SELECT {columns} FROM {table} WHERE {first}",
    "SELECT {columns} FROM {table} WHERE {first} AND {second}",
    "SELECT {columns} FROM {table} WHERE {first} OR {second}",
    "SELECT count(*) FROM {table} WHERE {first} AND NOT ({second})",
    "SELECT {columns} FROM {table} LIMIT 3 OFFSET 2",
    "SELECT {columns} FROM {table} WHERE {first} LIMIT 2",
    "SELECT {columns} FROM {table} ORDER BY ALL DESC LIMIT 2",
    "FROM {table} WHERE {first} UNION ALL FROM {table} WHERE {second}",
    "WITH t AS (FROM {table} WHERE {first}) SELECT {columns}, (SELECT count(*) FROM t) FROM t",
    "FROM (SELECT *, count(*) OVER (PARTITION BY service) FROM {table}) WHERE {first}",
    "SELECT t.spans, a.* FROM traces t LEFT JOIN (FROM {table} WHERE {first}) a USING (trace_id)",
    "SELECT spans FROM traces WHERE trace_id NOT IN (SELECT trace_id FROM {table} WHERE {first})",
]


def send_random_trace(harness, rng):
    trace = TraceBuilder(session=rng.choice([None, "a", "b"]), start=rng.randrange(20_000))
    spans = [
        trace.build_tool_span(
            rng.choice(TOOLS),
            failed=rng.random() < 0.2,
            result=rng.choices(["ok", "no", "", "é" * CHUNK_BYTES], [5, 2, 1, 1])[0],
            amount=rng.randrange(3),
        )
        for _ in range(rng.randrange(4))
    ]
    if rng.random() < 0.3:
        request = {"type": "tool_call", "id": "1", "name": "read", "arguments": {}}
        output = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [request]}])}
        spans.append(trace.build_span("chat", trace.now, trace.now + 1, output))
    harness.send_spans(
        *spans,
        trace.build_root_span(),
        service=rng.choice(["support", "billing"]),
        environment=rng.choice([None, "staging"]),
    )


@pytest.fixture(scope="module", params=[[], EXTRA_RULES], ids=["dense", "sparse"])
def store(request, tmp_path_factory):
    harness, rng = PipelineHarness(tmp_path_factory.mktemp("data"), *RULES), random.Random(1)
    for extra_rules in ([], request.param):
        harness.set_rules(*RULES, *extra_rules, tools={"*": {"failed_when": 'text == "no"'}})
        for _ in range(12):
            send_random_trace(harness, rng)
    harness.advance_clock(2 * IDLE_SECONDS)
    harness.pipeline.commit_traces(harness.now, flush_all=True)
    with closing(harness.store):
        yield harness.store


@pytest.fixture(scope="module")
def reference(store, tmp_path_factory):
    """A database with a complete copy of every table."""
    directory, names = tmp_path_factory.mktemp("tables"), list_tables(store)
    download_snapshot(LocalConnection(store), prepare_tables(store, names), directory)
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        for name in names:
            connection.execute(f"CREATE TABLE {name} AS FROM '{directory / name}/*.parquet'")
        yield connection


def generate_condition(reference, table, rng):
    """Return a condition on a column of `table`, with values from its rows."""
    relation = reference.table(table)
    types = dict(zip(relation.columns, map(str, relation.types), strict=True))
    column = rng.choice([name for name in [*types, *COMMON_FILTER_COLUMNS * 3] if name in types])
    if types[column] == "VARCHAR[]":
        tool = quote_sql_literal(rng.choice(TOOLS))
        return rng.choice([f"list_contains({column}, {tool})", f"{tool} IN {column}"])
    rows = reference.execute(f'SELECT "{column}"::VARCHAR FROM {table}').fetchall()
    first, second = (
        "NULL" if value is None else quote_sql_literal(value) for (value,) in rng.choices(rows, k=2)
    )
    operator = rng.choice(["=", "=", "<>", "<", "<=", ">", ">="])
    conditions = [
        *[f"{operator} {first}"] * 3,
        f"IN ({first}, {second})",
        f"BETWEEN {first} AND {second}",
        f"IS DISTINCT FROM {first}",
    ]
    conditions += {
        "VARCHAR": [f"LIKE left({first}, 3) || '%'", f"= upper({first}) COLLATE NOCASE", "= ''"],
        "TIMESTAMP": [f"{operator} {first}::TIMESTAMPTZ", f"::DATE = {first}::TIMESTAMP::DATE"] * 2,
        "BOOLEAN": ["", "IS NOT TRUE"],
    }.get(types[column], [])
    return f'"{column}" {rng.choice(conditions)}'


def test_random_queries_return_the_same_rows_as_on_whole_tables(store, reference, request):
    rng, row_counts = random.Random(request.node.name), []
    for template in QUERY_TEMPLATES * 2:
        table = rng.choice(TABLES)
        columns = rng.sample(reference.table(table).columns, 2)
        query = template.format(
            table=table,
            columns=", ".join(f'"{name}"' for name in columns),
            first=generate_condition(reference, table, rng),
            second=generate_condition(reference, table, rng),
        )
        expected = reference.execute(query).fetchall()

        assert sorted(run_sql(store, query), key=repr) == sorted(expected, key=repr), query
        row_counts.append(len(expected))
    assert sum(map(bool, row_counts)) > len(row_counts) / 2


@pytest.mark.parametrize(
    "query",
    [
        "SELECT trace_id, verdict FROM verdicts WHERE rule = 'no-delete'",
        "SELECT trace_id, rule FROM verdicts WHERE verdict = 'pass'",
        "SELECT column_name, column_type FROM (DESCRIBE incidents)",
        "SELECT key FROM traces, json_tree(verdict_by_rule) WHERE spans = 2 ORDER BY ALL",
        "SELECT count(*) FROM query_table('traces') WHERE started_at < 'infinity'",
        "SELECT count(*) FROM traces WHERE service <> chr(0)",
        "PIVOT verdicts ON verdict IN ('pass', 'fail') GROUP BY rule ORDER BY rule",
        pytest.param(
            " UNION ALL ".join(f"SELECT 1 FROM traces WHERE spans = {n}" for n in range(130)),
            id="too many filters",
        ),
    ],
)
def test_special_queries_return_the_same_rows_as_on_whole_tables(store, reference, query):
    assert run_sql(store, query) == reference.execute(query).fetchall()


def test_pivot_error_names_the_missing_list_of_values(store):
    with pytest.raises(InputError, match="PIVOT needs a list of values"):
        run_sql(store, "PIVOT verdicts ON verdict GROUP BY rule")


def test_internal_tables_are_hidden(store):
    names = {name for (name,) in run_sql(store, "SHOW TABLES")}

    assert names >= {*TABLES, "feedback"}
    assert names.isdisjoint({"progress", "remasking", "trace_masks", "trace_chunks"})


def test_tool_calls_equal_the_stored_steps(store, reference):
    rows = reference.execute("SELECT trace_id, tool, args, result, ok, seconds FROM tool_calls")
    expected = [
        (trace_id, call.name, call.args, call.text, call.ok, 1.0 if call.timed else None)
        for (trace_id,) in store.query_rows("SELECT trace_id FROM traces")
        for call in read_trace(store, trace_id).decode_evaluated_trace()[0].calls
    ]

    assert [(*row[:2], json.loads(row[2]), *row[3:]) for row in rows.fetchall()] == expected
    assert {row[4] for row in expected} == {True, False, None}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT count(*) FROM traces", Selection([])),
        ("SELECT spans FROM traces LIMIT 2 OFFSET 1", Selection(["spans"], limit=3)),
        (
            "SELECT 1 FROM traces WHERE list_contains(tools, 'read')",
            Selection(["tools"], [[ColumnFilter("tools", "contains", ["read"])]]),
        ),
        (
            "SELECT 1 FROM incidents JOIN traces USING (trace_id) WHERE incidents.trace_id = 'a'",
            Selection(["trace_id"], [[ColumnFilter("trace_id", "=", ["a"])]]),
        ),
    ],
)
def test_selection_is_pushed_down(store, query, expected):
    selections = {}

    class RecordingConnection(LocalConnection):
        def run_operation(self, operation, *arguments):
            if operation is prepare_selections:
                selections.update(arguments[0])
            return super().run_operation(operation, *arguments)

    with run_sandboxed_query(nullcontext(RecordingConnection(store)), query, 0):
        assert selections["traces"] == expected


@pytest.mark.parametrize(
    "selection",
    [
        Selection(["position"]),
        Selection(['spans" FROM progress --']),
        Selection([], [[ColumnFilter("spans", "=", ["1') OR ('1"])]]),
        Selection([], [[ColumnFilter("spans", "contains", ["1"])]]),
    ],
)
def test_invalid_selection_is_rejected(store, selection):
    with pytest.raises(InputError):
        prepare_selections(store, {"traces": selection})
    with pytest.raises(InputError, match="no table"):
        prepare_selections(store, {"progress": selection})
