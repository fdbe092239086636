"""`scope: user` and `systems` in the loader, in backtests and in generated cases."""

import random
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

import pytest

from spanwarden.errors import InputError
from spanwarden.generation.promotion import CasePromoter
from spanwarden.replay.execution.scoring import find_verdict_mismatches
from spanwarden.replay.execution.suite import load_suite
from spanwarden.rules.evaluation.batch import evaluate_trajectories
from spanwarden.rules.loading.loader import compile_document
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.queries.traces import TraceFilter
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.reader import TraceReader
from tests.support import workload
from tests.support.pipeline_harness import PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request
from tests.support.store_fixtures import (
    export_archive,
    run_archive_backtest,
    run_store_backtest,
    settle_traces,
)

HOUR = 3600
CAP = {"id": "cap", "scope": "user", "limit": "refund", "sum": "args.amount", "max": 500}
ONCE = {"id": "once", "scope": "session", "limit": "refund", "max": 1}
SYSTEMS = {"shop": ["triage", "support"]}


def build_request(hour, session, user, service="support", tool="refund"):
    trace = TraceBuilder(session, hour * HOUR, user)
    spans = trace.build_tool_span(tool, amount=300), trace.build_root_span()
    return build_export_request(*spans, service=service)


def parse_traces(requests):
    return read_trajectories([("traces", request) for request in requests], TraceReader())


def test_service_in_two_systems_is_an_error():
    with pytest.raises(InputError, match="lists support, which is also in the system all"):
        compile_document({"systems": SYSTEMS | {"all": "s*"}, "rules": [CAP]})


def test_systems_change_the_version_of_rules_with_a_shared_scope_only():
    rules = [CAP, {"id": "f", "forbid": "x"}]
    old, new = (compile_document({"rules": rules, **extra}) for extra in ({}, {"systems": SYSTEMS}))

    is_equal = [a.version == b.version for a, b in zip(old.rules, new.rules, strict=True)]
    assert is_equal == [False, True]


@pytest.mark.parametrize("rules", [[CAP], [ONCE, CAP]])
def test_backtests_of_a_time_range_equal_check(tmp_path, rules):
    rng = random.Random(1)
    requests = [
        build_request(6 * index, f"c{rng.randrange(12)}", rng.choice(["u", "v", "w", None]))
        for index in range(30)
    ]
    since_ns = workload.DEFAULT_START_NS + 90 * HOUR * 10**9
    expected = Counter(
        (result.rule, result.verdict)
        for trace, results in evaluate_trajectories(
            parse_traces(requests), compile_document({"rules": rules})
        )
        for result in results
        if trace.run.start >= since_ns and result.verdict in ("fail", "unknown")
    )
    where = TraceFilter(since=datetime.fromtimestamp(since_ns / 1e9, UTC))
    harness = PipelineHarness(tmp_path, {"id": "f", "forbid": "x"})
    with closing(harness.store):
        for request in requests:
            harness.ingest_payload(request)
        export_archive(harness, tmp_path / "archive")

        summaries = [
            run_store_backtest(harness, rules, where),
            run_store_backtest(harness, rules, where, reread=True),
            run_archive_backtest([tmp_path / "archive"], rules, where),
        ]

    assert min(expected["cap", "fail"], expected["cap", "unknown"]) > 1
    for summary in summaries:
        assert summary.traces == 15
        assert expected == Counter(
            {
                (rule_id, verdict): getattr(counts, verdict)
                for rule_id, counts in summary.rules.items()
                for verdict in ("fail", "unknown")
            }
        )


@pytest.mark.parametrize("source", ["files", "incident", "trace"])
def test_case_records_the_earlier_traces_that_user_rule_read(tmp_path, source):
    requests = [
        build_request(0, "expired", "u"),
        build_request(30, "counted", "u", "triage"),
        build_request(31, "unrelated", "u", tool="search"),
        build_request(32, "other-user", "v"),
        build_request(33, "failing", "u"),
    ]
    rules = compile_document({"rules": [CAP, ONCE], "systems": SYSTEMS})
    harness = PipelineHarness(tmp_path, CAP, ONCE, systems=SYSTEMS)
    with closing(harness.store):
        for request in requests:
            harness.ingest_payload(request)
        settle_traces(harness)
        ((trace_id, _),) = harness.get_incident_states()
        promoter = CasePromoter(
            LocalConnection(harness.store), rules=rules if source == "trace" else None
        )
        if source == "files":
            promoter.add_files(parse_traces(requests), rules)
        else:
            promoter.add_trace(trace_id)

        (result,) = promoter.write_cases(tmp_path / "cases")

    assert result.status == "written", result.notes
    (loaded,) = load_suite([tmp_path / "cases"])
    recorded = [(trace["session_id"], trace["verdicts"]["cap"]) for trace in loaded.case.recording]
    assert recorded == [("counted", "pass"), ("failing", "fail")]
    # As one conversation, the two refunds would violate `once`, which no recorded session did.
    assert [rule.id for rule in loaded.rules.rules] == ["cap"]
    assert find_verdict_mismatches(loaded) == []
