"""The pipeline's final verdicts equal those of `check` for any arrival order of the spans."""

import itertools
import random

import pytest

from spanwarden.rules.evaluation.batch import evaluate_trajectories
from spanwarden.rules.loading.loader import compile_document
from spanwarden.storage.queries.status import read_store_status
from spanwarden.storage.queries.traces import read_traces
from spanwarden.traces.files.reader import read_requests
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from tests.support.pipeline_harness import IDLE_SECONDS, SETTLE_SECONDS
from tests.support.span_builders import TraceBuilder, build_export_request

RULE_BODIES = [
    {"forbid": "delete"},
    {"forbid": "refund", "after": "delete", "within": "10s"},
    {"require": "read"},
    {"require": "read", "before": "refund", "same": "order"},
    {"require": "read", "before": "refund", "each": True, "since": "edit"},
    {"require": "test", "after": "edit", "on_unknown": "fail"},
    {"limit": "*", "max": 5},
    {"limit": "*", "max": 1, "concurrent": True},
    {"limit": "refund", "max": 3, "sum": "args.order", "since": "read"},
    {"repeat": "*", "max": 1},
    {"repeat": "*", "max": 1, "cycle": 2},
    {"validate": "refund", "schema": {"properties": {"order": {"maximum": 2}}}},
    {"ground": "refund", "values": ["order"]},
    {"leak": "edit", "from": "read", "values": "text"},
]
ALL_VERB_RULES = [
    {"id": f"{scope}-{index}", "scope": scope, **body}
    for scope in ("trace", "session")
    for index, body in enumerate(RULE_BODIES)
]
SHARED_SCOPE_RULES = [
    {"id": f"{scope}-{index}", "scope": scope, "window": "150s", **body}
    for scope in ("session", "user")
    for index, body in enumerate(RULE_BODIES)
]
# Without `each` and the rules that a later trace revises, only a user's recent traces are loaded.
BOUNDED_RULES = [
    rule
    for rule in SHARED_SCOPE_RULES
    if "each" not in rule and ("require" not in rule or "before" in rule)
]
EXPRESSION_RULES = [
    {
        "id": f"{scope}-expression",
        "scope": scope,
        "require": {"tool": "read", "where": "args.order != 1"},
        "before": {"tool": "refund", "where": "args.order != 2"},
    }
    for scope in ("trace", "session", "user")
]
CAPTURE_RULES = [
    {"id": "forbidden", "forbid": "delete_customer"},
    {"id": "precondition", "require": "read_order", "before": "write_refund", "same": "order_id"},
    {"id": "ceiling", "limit": "*", "max": 5},
    {"id": "repeat", "repeat": "*", "max": 2},
    {"id": "once", "limit": "write_refund", "max": 1},
]


@pytest.fixture
def captured_requests(corpus):
    files = [file for file in (corpus / "frameworks").glob("*/*") if ".truth" not in file.name]
    return list(read_requests(sorted(files), pytest.fail))


@pytest.fixture
def capture_harness(request, create_harness):
    """Return a harness for `CAPTURE_RULES` that splits a commit every few dozen evicted traces.

    With the default of one trace per transaction, the captures take 800 transactions.
    """
    is_evicted = request.node.callspec.params["create_harness"] == "evicted"
    limit_overrides = {"max_commit_bytes": 2**19} if is_evicted else None
    return create_harness(*CAPTURE_RULES, limit_overrides=limit_overrides)


def generate_spans(rng, turn_count=8, users=(None,), turn_intervals=(100,)):
    spans, start_time = [], 0
    for _ in range(turn_count):
        start_time += rng.choice(turn_intervals)
        trace = TraceBuilder(rng.choice(["a", "b", "c", None]), start_time, rng.choice(users))
        for _ in range(rng.randint(1, 7)):
            start = trace.now + rng.choice([1, 1, 1, -0.5])
            tool = rng.choice(["read", "read", "refund", "refund", "edit", "test", "delete"])
            options = {"failed": rng.random() < 0.15, "result": f"n{rng.randint(1, 3)} 2"}
            if tool == "edit":
                options["note"] = f"n{rng.randint(1, 3)} 2"
            spans.append(
                trace.build_tool_span(tool, (start, start + 1), order=rng.randint(1, 3), **options)
            )
        if trace.user and rng.random() < 0.1:
            trace.user = None
            spans.append(trace.build_tool_span("refund", order=1))
        if rng.random() < 0.8:
            spans.append(trace.build_root_span())
    return spans


def repartition_requests(rng, requests, request_count):
    """Return the records of `requests`, shuffled into `request_count` requests for each signal."""
    requests_by_key = {}
    for signal, payload in requests:
        field = "spans" if signal == "traces" else "logs"
        scopes = otlp.list_scopes(signal, otlp.parse_request(signal, payload))
        for resource, scope, records in scopes:
            for record in records:
                key = signal, rng.randrange(request_count)
                request = requests_by_key.setdefault(key, otlp.REQUEST_CLASSES[signal]())
                resource_group = getattr(request, f"resource_{field}").add(resource=resource)
                group = getattr(resource_group, f"scope_{field}").add(scope=scope)
                (group.spans if signal == "traces" else group.log_records).append(record)
    new_requests = [
        (signal, request.SerializeToString()) for (signal, _), request in requests_by_key.items()
    ]
    rng.shuffle(new_requests)
    return new_requests


def ingest_with_delays_and_restarts(harness, rng, requests):
    for signal, payload in requests:
        harness.ingest_payload(payload, signal)
        if rng.random() < 0.5:
            harness.advance_clock(rng.choice([0, 1, SETTLE_SECONDS + 1, IDLE_SECONDS + 1]))
        if rng.random() < 0.1:
            harness.restart_pipeline()
    harness.is_sliced = False
    harness.advance_clock(0)
    harness.advance_clock(IDLE_SECONDS + 1)


def get_verdicts(results):
    return {result.rule: result.verdict for result in results}


def assert_matches_batch_evaluation(harness, rules, requests, **sections):
    ruleset = compile_document({"rules": rules, **sections})
    trajectories = read_trajectories(requests, TraceReader(None, ruleset.extraction_options))
    expected = list(evaluate_trajectories(trajectories, ruleset))
    stored_traces = read_traces(harness.store, [trace.trace_id for trace, _ in expected])
    assert [get_verdicts(trace.decode_results()) for trace in stored_traces] == [
        get_verdicts(results) for _, results in expected
    ]
    incident_states = harness.get_incident_states()
    assert {key for key, state in incident_states.items() if state != "retracted"} == {
        (trace.trace_id, result.rule)
        for trace, results in expected
        for result in results
        if result.opens_incident
    }
    assert read_store_status(harness.store).spans == sum(trace.spans for trace, _ in expected)


@pytest.mark.parametrize("seed", range(6))
def test_verdicts_match_batch_evaluation_for_every_verb(create_harness, seed):
    harness, rng = create_harness(*ALL_VERB_RULES), random.Random(seed)
    spans = generate_spans(rng)
    unsent_spans = spans + rng.choices(spans, k=8)
    rng.shuffle(unsent_spans)
    requests = []
    while unsent_spans:
        span_count = rng.randint(1, 6)
        requests.append(("traces", build_export_request(*unsent_spans[:span_count])))
        del unsent_spans[:span_count]

    ingest_with_delays_and_restarts(harness, rng, requests)

    ordered_requests = [("traces", build_export_request(*spans))]
    assert_matches_batch_evaluation(harness, ALL_VERB_RULES, ordered_requests)


@pytest.mark.parametrize("seed", range(4))
def test_verdicts_match_batch_evaluation_across_users_and_systems(create_harness, seed):
    rng, systems = random.Random(seed), {"shop": ["triage", "support"]}
    rules = BOUNDED_RULES if seed % 2 else SHARED_SCOPE_RULES
    is_sliced = seed % 4 >= 2  # Each update is then suspended while more spans arrive.
    rules = [*rules, *EXPRESSION_RULES] if is_sliced else rules
    limits = {"expression_slice_seconds": 0} if is_sliced else None
    harness = create_harness(*rules, systems=systems, limit_overrides=limits)
    harness.is_sliced = is_sliced
    spans = generate_spans(rng, 12, ("u", "u", "u", "v", None), (3, 60, 100))
    services = ["triage", "support", "billing"][: rng.choice([2, 3])]
    service_by_trace = {span.trace_id: rng.choice(services) for span in spans}
    requests = [
        ("traces", build_export_request(*batch, service=service_by_trace[trace_id]))
        for trace_id, trace_spans in itertools.groupby(spans, lambda span: span.trace_id)
        for batch in itertools.batched(trace_spans, rng.randint(2, 8), strict=False)
    ]
    max_delay = rng.choice([3, 100])
    delayed = sorted(enumerate(requests), key=lambda item: item[0] + rng.uniform(0, max_delay))

    ingest_with_delays_and_restarts(harness, rng, [request for _, request in delayed])

    assert_matches_batch_evaluation(harness, rules, requests, systems=systems)


def test_verdicts_match_batch_evaluation_for_framework_captures(capture_harness, captured_requests):
    harness, rng = capture_harness, random.Random(1)

    ingest_with_delays_and_restarts(harness, rng, repartition_requests(rng, captured_requests, 5))

    assert_matches_batch_evaluation(harness, CAPTURE_RULES, captured_requests)


def test_captures_open_no_false_incident_within_settle_window(capture_harness, captured_requests):
    harness = capture_harness

    for signal, payload in repartition_requests(random.Random(2), captured_requests, 5):
        harness.ingest_payload(payload, signal)
        harness.advance_clock(1)
    harness.advance_clock(IDLE_SECONDS + 1)

    assert "retracted" not in harness.get_incident_states().values()
    assert_matches_batch_evaluation(harness, CAPTURE_RULES, captured_requests)
