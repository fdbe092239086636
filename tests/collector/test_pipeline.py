"""When the pipeline produces, revises, stores and counts verdicts."""

import json

import msgspec

from spanwarden.collector.pipeline.commit_batch import CommitBatch
from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.storage import trace_rows
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents, set_incident_state
from spanwarden.storage.queries.status import read_store_status
from spanwarden.storage.queries.traces import read_trace
from spanwarden.storage.trace_repository import DatabaseTraceRepository
from spanwarden.traces.reader import TraceReader
from tests.collector.collector_runner import call_with_collector
from tests.collector.sample_rules import (
    FORBID_DELETE,
    READ_BEFORE_REFUND,
    SESSION_READ_BEFORE_REFUND,
)
from tests.support.daemon_process import wait_until
from tests.support.pipeline_harness import IDLE_SECONDS, SETTLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request
from tests.support.sql import run_sql


def test_forbid_rule_opens_incident_immediately_without_root_span(create_harness):
    harness, trace = create_harness(FORBID_DELETE), TraceBuilder()

    harness.send_spans(trace.build_tool_span("delete"))

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}


def test_missing_precondition_fails_only_after_settle_window(create_harness):
    harness, trace = create_harness(READ_BEFORE_REFUND), TraceBuilder()

    harness.send_spans(trace.build_tool_span("refund", order=1))
    harness.advance_clock(SETTLE_SECONDS - 1)
    assert harness.get_incident_states() == {}
    assert harness.pipeline.processor.pending_record_count == 1

    harness.advance_clock(2)
    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}
    assert harness.pipeline.processor.pending_record_count == 0


def test_precondition_passes_when_span_arrives_within_settle_window(create_harness):
    harness, trace = create_harness(READ_BEFORE_REFUND), TraceBuilder()
    read_span = trace.build_tool_span("read", order=1)

    harness.send_spans(trace.build_tool_span("refund", order=1), trace.build_root_span())
    harness.advance_clock(SETTLE_SECONDS - 1)
    harness.send_spans(read_span)
    harness.advance_clock(IDLE_SECONDS)

    assert (harness.get_incident_states(), harness.get_result(trace).verdict) == ({}, "pass")


def test_new_spans_do_not_extend_settle_window_of_earlier_step(create_harness):
    harness, trace = create_harness(READ_BEFORE_REFUND), TraceBuilder()
    harness.send_spans(trace.build_tool_span("refund", order=1))

    for _ in range(3):
        harness.advance_clock(SETTLE_SECONDS / 2.9)
        harness.send_spans(trace.build_tool_span("search"))

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}


def test_late_span_retracts_incident_after_restart(create_harness):
    harness, trace = create_harness(READ_BEFORE_REFUND), TraceBuilder()
    read_span = trace.build_tool_span("read", order=1)
    harness.send_spans(trace.build_tool_span("refund", order=1), trace.build_root_span())
    harness.advance_clock(IDLE_SECONDS)

    harness.restart_pipeline()
    harness.send_spans(read_span)

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "retracted"}
    assert harness.get_metric("spanwarden_retractions_total") == 1
    assert read_store_status(harness.store).spans == 3


def test_new_violation_reopens_retracted_incident_without_recounting(create_harness):
    harness, trace = create_harness(READ_BEFORE_REFUND), TraceBuilder()
    read_span = trace.build_tool_span("read", order=1)
    refund_span = trace.build_tool_span("refund", order=1)

    for span in (refund_span, read_span, trace.build_tool_span("refund", order=2)):
        harness.send_spans(span)
        harness.advance_clock(SETTLE_SECONDS + 1)

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}
    assert harness.get_metric("spanwarden_violations_total") == 1


def test_new_spans_preserve_acknowledged_state(create_harness):
    harness, trace = create_harness(FORBID_DELETE), TraceBuilder()
    harness.send_spans(trace.build_tool_span("delete"))
    set_incident_state(harness.store, IncidentFilter(), "acknowledged")

    harness.send_spans(trace.build_tool_span("search"), trace.build_root_span())

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "acknowledged"}


def test_commit_preserves_state_and_note_set_after_batch_was_prepared(tmp_path):
    harness, trace = PipelineHarness(tmp_path, FORBID_DELETE), TraceBuilder()
    harness.send_spans(trace.build_tool_span("delete"))
    trace.session = "c"  # the root span updates the incident's `session_id`
    harness.ingest_payload(build_export_request(trace.build_root_span()))

    batch = harness.pipeline.processor.prepare_commit(harness.now, flush_all=True)
    set_incident_state(harness.store, IncidentFilter(), "dismissed", "expected")
    DatabaseTraceRepository(harness.store).write_traces(
        batch.rows, batch.replaced_positions, batch.incident_changes, batch.checkpoint
    )

    (incident,) = list_incidents(harness.store)
    assert (incident.state, incident.note, incident.session_id) == ("dismissed", "expected", "c")


def test_prepare_commit_returns_serializable_batch_without_side_effects(tmp_path):
    harness, trace = PipelineHarness(tmp_path, FORBID_DELETE), TraceBuilder()
    harness.ingest_payload(
        build_export_request(trace.build_tool_span("delete"), trace.build_root_span())
    )

    batch = harness.pipeline.processor.prepare_commit(harness.now + IDLE_SECONDS)

    assert msgspec.msgpack.decode(msgspec.msgpack.encode(batch), type=CommitBatch) == batch
    assert [row.trace_id for row in batch.rows] == [trace.trace_id]
    assert [incident.rule for incident in batch.incident_changes.opened] == ["r"]
    assert batch.metric_deltas.sources["support", None].verdict_counts == {("r", "fail"): 1}
    assert (batch.metric_deltas.stored_span_count, batch.checkpoint.replay_from) == (2, 2)
    assert (read_store_status(harness.store).spans, harness.get_incident_states()) == (0, {})
    assert harness.get_metric("spanwarden_violations_total") == 0


def test_prepare_commit_splits_batches_between_sessions_at_size_limit(tmp_path):
    limits = PipelineLimits(max_commit_bytes=1)
    harness = PipelineHarness(tmp_path, SESSION_READ_BEFORE_REFUND, limits=limits)
    for session_id in ("a", "b", "a"):
        harness.ingest_payload(build_export_request(TraceBuilder(session_id).build_root_span()))

    processor = harness.pipeline.processor
    batches = [processor.prepare_commit(harness.now, flush_all=True) for _ in range(3)]

    assert [[row.session_id for row in batch.rows] for batch in batches] == [["a", "a"], ["b"], []]
    assert [batch.is_partial for batch in batches] == [True, True, False]
    assert [batch.checkpoint.replay_from for batch in batches[:2]] == [2, 4]


def test_end_of_run_rule_is_unknown_until_idle_timeout_without_root_span(create_harness):
    harness = create_harness({"id": "r", "require": "verify", "on_unknown": "fail"})
    trace = TraceBuilder()

    harness.send_spans(trace.build_tool_span("edit"))
    harness.advance_clock(IDLE_SECONDS - 1)
    assert harness.get_incident_states() == {}
    assert harness.pipeline.processor.pending_record_count == 0
    assert harness.get_result(trace).verdict == "unknown"

    harness.advance_clock(2)
    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}


def test_duration_rule_fails_when_run_hangs(create_harness):
    harness = create_harness({"id": "r", "forbid": {"kind": "run", "where": "seconds > 1000"}})
    trace = TraceBuilder()

    harness.send_spans(trace.build_tool_span("edit"))
    harness.advance_clock(900)
    assert harness.get_incident_states() == {}

    harness.advance_clock(250)
    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}


def test_shadow_rule_stores_verdict_without_incident(create_harness):
    harness, trace = create_harness({**FORBID_DELETE, "mode": "shadow"}), TraceBuilder()

    harness.send_spans(trace.build_tool_span("delete"), trace.build_root_span())

    assert (harness.get_incident_states(), harness.get_result(trace).verdict) == ({}, "fail")


def test_trace_uses_initial_ruleset_after_rules_change(create_harness):
    harness, old_trace, new_trace = create_harness(FORBID_DELETE), TraceBuilder(), TraceBuilder()
    harness.send_spans(old_trace.build_tool_span("search"))

    harness.set_rules({"id": "r", "forbid": "search"})
    harness.restart_pipeline()
    harness.send_spans(
        old_trace.build_tool_span("search"),
        old_trace.build_root_span(),
        new_trace.build_tool_span("search"),
    )

    assert harness.get_incident_states() == {(new_trace.trace_id, "r"): "open"}


def test_stored_calls_reflect_failed_when(create_harness):
    harness = create_harness(FORBID_DELETE, tools={"*": {"failed_when": 'text == "no"'}})
    trace = TraceBuilder()

    harness.send_spans(
        trace.build_tool_span("read"),
        trace.build_tool_span("read", result="no"),
        trace.build_root_span(),
    )

    trajectory, _ = read_trace(harness.store, trace.trace_id).decode_evaluated_trace()
    assert [call.ok for call in trajectory.calls] == [True, False]
    rows = run_sql(harness.store, "SELECT ok FROM tool_calls ORDER BY number")
    assert rows == [(True,), (False,)]


def test_metrics_count_each_verdict_once_when_spans_are_resent(create_harness):
    harness = create_harness(FORBID_DELETE)
    passing_trace, failing_trace = TraceBuilder(), TraceBuilder()
    spans = (
        passing_trace.build_tool_span("read"),
        passing_trace.build_root_span(),
        failing_trace.build_tool_span("delete"),
        failing_trace.build_root_span(),
    )

    for _ in range(2):
        harness.send_spans(*spans)
        harness.advance_clock(IDLE_SECONDS)

    assert harness.get_metric("spanwarden_checks_total", verdict="pass") == 1
    assert harness.get_metric("spanwarden_checks_total", verdict="fail") == 1
    assert harness.get_metric("spanwarden_spans_stored_total") == 4
    assert read_store_status(harness.store).spans == 4


def test_non_agent_trace_is_stored_without_incident_or_verdict_count(create_harness):
    harness, span = create_harness({"id": "r", "require": "read"}), TraceBuilder().build_root_span()
    del span.attributes[:]
    span.name = "GET /cart"

    harness.send_spans(span)
    harness.advance_clock(IDLE_SECONDS + 1)

    assert (read_store_status(harness.store).spans, harness.get_incident_states()) == (1, {})
    assert harness.get_metric("spanwarden_checks_total") == 0


def test_trace_over_span_limit_is_unknown_and_keeps_incident(create_harness):
    harness = create_harness(
        FORBID_DELETE, {"id": "other", "forbid": "drop"}, limit_overrides={"max_trace_spans": 2}
    )
    trace = TraceBuilder()

    harness.send_spans(*map(trace.build_tool_span, ("delete", "a", "b")))
    harness.send_spans(trace.build_tool_span("c"))
    harness.advance_clock(SETTLE_SECONDS + 1)

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}
    result = harness.get_result(trace, 1)
    assert (result.verdict, read_store_status(harness.store).spans) == ("unknown", 4)
    assert "grew past" in result.message


def test_trace_over_content_limit_is_evaluated_in_full_and_stored_truncated(tmp_path):
    rule, trace = {"id": "r", "forbid": {"where": "text.endsWith('!')"}}, TraceBuilder()
    harness = PipelineHarness(tmp_path, rule, limits=PipelineLimits(max_content_bytes=4000))

    harness.send_spans(
        trace.build_tool_span("read", result="x" * 5000 + "!"),
        trace.build_tool_span("read", order=1),
    )

    calls = read_trace(harness.store, trace.trace_id).decode_trajectory().calls
    assert [(len(call.text), call.partial_text) for call in calls] == [(1000, True), (2, False)]
    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}


def test_commit_stores_fallback_row_when_serialization_fails(tmp_path, monkeypatch):
    harness, serialize = PipelineHarness(tmp_path, FORBID_DELETE), trace_rows.serialize_trajectory
    invalid_trace, valid_trace = TraceBuilder(), TraceBuilder()

    def serialize_or_raise(trajectory, failed_calls):
        if trajectory.trace_id == invalid_trace.trace_id and trajectory.calls:
            raise ValueError
        return serialize(trajectory, failed_calls)

    monkeypatch.setattr(trace_rows, "serialize_trajectory", serialize_or_raise)
    harness.send_spans(
        invalid_trace.build_tool_span("delete"), valid_trace.build_tool_span("delete")
    )

    assert harness.get_incident_states() == {
        (invalid_trace.trace_id, "r"): "open",
        (valid_trace.trace_id, "r"): "open",
    }
    assert read_trace(harness.store, invalid_trace.trace_id).decode_trajectory().unreadable
    assert harness.get_metric("spanwarden_traces_unreadable_total") == 1


def test_long_trace_is_not_reassembled_for_each_batch(tmp_path, monkeypatch):
    harness, trace = PipelineHarness(tmp_path, FORBID_DELETE), TraceBuilder()
    assemble_trajectory, span_counts = TraceReader.assemble_trajectory, []

    def record_assembly(reader, trace_id, spans):
        span_counts.append(len(spans))
        return assemble_trajectory(reader, trace_id, spans)

    monkeypatch.setattr(TraceReader, "assemble_trajectory", record_assembly)
    for _ in range(300):
        harness.ingest_payload(build_export_request(*map(trace.build_tool_span, ["search"] * 10)))
    harness.send_spans(trace.build_tool_span("delete"))

    assert harness.get_incident_states() == {(trace.trace_id, "r"): "open"}
    assert sum(span_counts) < 10 * 3000


def test_spans_are_reloaded_once_when_root_span_arrives_first(tmp_path, monkeypatch):
    limits, trace = PipelineLimits(compaction_threshold_bytes=0), TraceBuilder()
    harness = PipelineHarness(tmp_path, FORBID_DELETE, limits=limits)
    read_entries, entry_numbers = harness.store.journal.read_entries, []

    def record_read(numbers):
        entry_numbers.extend(numbers)
        return read_entries(numbers)

    monkeypatch.setattr(harness.store.journal, "read_entries", record_read)
    for span in [trace.build_root_span(), *map(trace.build_tool_span, ["search"] * 5)]:
        harness.send_spans(span)

    assert (entry_numbers, read_store_status(harness.store).spans) == ([1], 6)


def test_cache_size_limit_includes_tool_definitions(tmp_path):
    rules = SESSION_READ_BEFORE_REFUND, {"id": "v", "validate": "*", "schema": "declared"}
    harness = PipelineHarness(tmp_path, *rules, limits=PipelineLimits(max_finished_bytes=2**20))
    schema = {"type": "object", "description": "word " * 20_000}
    definitions = json.dumps([{"name": "read", "parameters": schema}])

    for trace in (TraceBuilder(f"conversation {number}") for number in range(30)):
        chat_span = trace.build_span("chat", 0, 1, {"gen_ai.tool.definitions": definitions})
        harness.send_spans(chat_span, trace.build_root_span())
        harness.advance_clock(SETTLE_SECONDS + 1)

    assert 0 < harness.pipeline.processor.cached_trace_count * len(definitions) < 2**20


def test_scrape_commits_incidents_before_commit_interval_elapses(tmp_path):
    limits = PipelineLimits(
        min_commit_interval_seconds=60, max_commit_interval_seconds=60, scrape_timeout_seconds=60
    )

    def count_incidents_around_scrape(collector, send_payload):
        collector.flush()
        send_payload(build_export_request(TraceBuilder().build_tool_span("delete")))
        wait_until(lambda: collector.pipeline.driver.processor.has_incident_changes)
        count_before_scrape = len(list_incidents(collector.store))
        collector.pipeline.wait_for_incident_commit()
        return count_before_scrape, len(list_incidents(collector.store))

    counts = call_with_collector(tmp_path, FORBID_DELETE, count_incidents_around_scrape, limits)

    assert counts == (0, 1)
