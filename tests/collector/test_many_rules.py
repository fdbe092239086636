"""Rows of a large rule set omit default results, and every reader still sees each rule."""

import json
from collections import Counter
from contextlib import closing

import pyarrow
import pytest

from spanwarden.rules.evaluation.evaluator import SETTLED
from spanwarden.rules.evaluation.progress import RuleProgress
from spanwarden.rules.loading.loader import compile_document
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.storage.queries import aggregates
from spanwarden.storage.queries.alert_rates import measure_alert_rates
from spanwarden.storage.queries.archive import read_archive_page
from spanwarden.storage.queries.traces import TraceFilter, find_traces, read_trace
from tests.support.pipeline_harness import IDLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder
from tests.support.sql import run_sql

RULES = [
    *({"id": f"forbid-{n}", "forbid": f"tool_{n}"} for n in range(60)),
    *({"id": f"read-{n}", "require": f"read_{n}", "before": f"write_{n}"} for n in range(60)),
    {"id": "glob", "forbid": "drop_*", "alert_rate": {"above": 0.5, "over": "1h"}},
    {"id": "any-service", "forbid": "tool_0", "applies_to": {"service": "*"}},
    {"id": "other-service", "forbid": "tool_0", "applies_to": {"service": "other"}},
]
CALLS = [["search"], ["tool_0"], ["read_1", "write_1"], ["write_2", "drop_table"], ["orphan"]]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    harness = PipelineHarness(tmp_path_factory.mktemp("data"), *RULES)
    with closing(harness.store):
        for names in CALLS:
            trace = TraceBuilder()
            spans = [trace.build_tool_span(name, (n + 1, n + 1.5)) for n, name in enumerate(names)]
            if names == ["orphan"]:
                spans[0].parent_span_id = b"missing!"
            harness.send_spans(*spans, trace.build_root_span())
        harness.advance_clock(IDLE_SECONDS + 1)
        yield harness


@pytest.fixture(scope="module")
def expected(harness):
    """The results by trace id, from the progress of every rule, which uses no rule index."""
    rules, results_by_id = compile_document({"rules": RULES}), {}
    for trace_id in find_traces(harness.store):
        trace = read_trace(harness.store, trace_id).decode_trajectory()
        context = EvaluationContext([trace], [SETTLED], rules.overrides)
        progresses = [RuleProgress(rule, context) for rule in rules.rules]
        for progress in progresses:
            progress.advance_state()
        results_by_id[trace_id] = [progress.resolve_result(0) for progress in progresses]
    return results_by_id


def get_verdicts(results):
    return {result.rule: result.verdict for result in results}


def test_rows_are_sparse_and_read_complete(harness, expected):
    assert len(expected) == len(CALLS)
    rows = harness.store.query_rows("SELECT verdict, verdict_by_rule FROM traces ORDER BY position")
    assert rows[0] == ("pass", '{"any-service":"pass"}')
    for trace_id, results in expected.items():
        assert read_trace(harness.store, trace_id).decode_results() == results
        (summary,) = aggregates.read_trace_summaries(harness.store, [trace_id])
        assert summary.verdicts == get_verdicts(results)


def test_counts_and_filters_include_default_verdicts(harness, expected):
    counts = Counter((r.rule, r.verdict) for results in expected.values() for r in results)
    assert counts["forbid-59", "unknown"] == 1, "the missing span must reach every rule"
    (total,) = aggregates.count_verdicts(harness.store)
    for rule in ("forbid-0", "forbid-59", "read-1", "read-2", "glob", "other-service"):
        for verdict in ("pass", "fail", "unknown", "not_triggered"):
            count = counts[rule, verdict]
            assert total.rules[rule].get(verdict, 0) == count
            assert len(find_traces(harness.store, TraceFilter(rule=rule, verdict=verdict))) == count
            metric = harness.get_metric("spanwarden_checks_total", rule=rule, verdict=verdict)
            assert metric == count
    with harness.store.open_transaction() as cursor:
        cursor.execute("UPDATE progress SET ruleset = ?", [harness.ruleset_version])
    (rate,) = measure_alert_rates(harness.store)
    assert (rate.failed, rate.checked) == (1, len(CALLS))


def test_archive_and_sql_table_have_every_rule(harness, expected):
    table = pyarrow.ipc.open_stream(read_archive_page(harness.store, 0, 1000).rows).read_all()
    assert table.num_rows == len(CALLS)
    for row in table.to_pylist():
        verdicts = get_verdicts(expected[row["trace_id"]])
        assert json.loads(row["verdict_by_rule"]) == verdicts
        assert [result["rule"] for result in json.loads(row["results"])] == list(verdicts)
    assert sorted(run_sql(harness.store, "SELECT trace_id, rule, verdict FROM verdicts")) == sorted(
        (key, result.rule, result.verdict) for key in expected for result in expected[key]
    )
