"""The retention task on a running collector."""

import asyncio
import os

import pytest

from spanwarden.collector.retention import RetentionTask
from spanwarden.rules.guard.events import GuardEvent, Identity
from spanwarden.settings import RetentionSettings
from spanwarden.storage.data_directory import get_disk_usage
from spanwarden.storage.maintenance import CacheLimits
from spanwarden.storage.operations import OperationContext
from spanwarden.storage.queries.incidents import list_incidents
from spanwarden.storage.queries.snapshots import prepare_backup
from spanwarden.storage.queries.status import read_store_status
from tests.collector.collector_runner import call_with_collector, wait_until_settled
from tests.collector.sample_rules import (
    FORBID_DELETE,
    READ_BEFORE_REFUND,
    SESSION_READ_BEFORE_REFUND,
)
from tests.support.span_builders import TraceBuilder, build_export_request


def create_retention_task(collector, age=None, size=None, get_lookback_seconds=None, **options):
    return RetentionTask(
        collector.store,
        collector.pipeline,
        collector.ingestion,
        RetentionSettings.model_construct(age=age, size=size),
        get_lookback_seconds or collector.get_lookback_seconds,
        **options,
    )


def test_retention_reopens_database_between_queries_after_row_limit(tmp_path):
    def record_reopens(collector, send_payload):
        store, reopen_flags = collector.store, []
        task = create_retention_task(collector, cache_limits=CacheLimits(max_rows_before_reopen=1))
        for _ in range(4):
            connection, trace = store._connection, TraceBuilder()
            spans = trace.build_tool_span("delete"), trace.build_root_span()
            send_payload(build_export_request(*spans))
            collector.flush()
            with store.open_snapshot() as cursor:
                task.enforce_limits()
                assert cursor.execute("SELECT count(*) FROM traces").fetchall()
            task.enforce_limits()
            reopen_flags.append(store._connection is not connection)
        return reopen_flags, len(list_incidents(store))

    reopen_flags, incident_count = call_with_collector(tmp_path, FORBID_DELETE, record_reopens)

    assert (reopen_flags, incident_count) == ([False, True, False, True], 4)


def test_size_limit_excludes_backup_in_progress(tmp_path):
    def count_traces_during_backup(collector, send_payload):
        for _ in range(40):
            trace = TraceBuilder()
            large_span = trace.build_tool_span("read", result=os.urandom(100_000).hex())
            send_payload(build_export_request(large_span, trace.build_root_span()))
        collector.flush()
        collector.store.run_checkpoint()
        max_bytes = int(get_disk_usage(tmp_path) * 1.1)
        task = create_retention_task(collector, size=max_bytes, get_lookback_seconds=lambda: 0)
        task.enforce_limits()
        assert read_store_status(collector.store).traces == 40
        prepare_backup(OperationContext(collector.store))
        task.enforce_limits()
        return read_store_status(collector.store).traces

    assert call_with_collector(tmp_path, FORBID_DELETE, count_traces_during_backup) == 40


def test_size_limit_deletes_oldest_guard_history(tmp_path):
    def list_retained_sessions(collector, send_payload):
        async def submit_messages():
            for number in range(40):
                event = GuardEvent("user", Identity(str(number)), text="word " * 40_000)
                await collector.guard.submit_event(event)

        asyncio.run(submit_messages())
        trace, store = TraceBuilder(), collector.store
        send_payload(build_export_request(trace.build_tool_span("read"), trace.build_root_span()))
        wait_until_settled(collector)
        store.run_checkpoint()
        store.guard.run_checkpoint()
        max_bytes = get_disk_usage(tmp_path) - 4_000_000
        create_retention_task(
            collector,
            size=max_bytes,
            get_lookback_seconds=lambda: 0,
            delete_guard_history=collector.guard.delete_expired_history,
        ).enforce_limits()
        assert get_disk_usage(tmp_path) <= max_bytes
        assert read_store_status(store).traces == 1
        digests = [store.guard.compute_digest("session", str(number)) for number in range(40)]
        return [bool(store.guard.read_events("session", digest, 0)) for digest in digests]

    retained_flags = call_with_collector(tmp_path, FORBID_DELETE, list_retained_sessions)

    assert retained_flags == sorted(retained_flags)
    assert 15 <= sum(retained_flags) <= 20


@pytest.mark.parametrize(
    "rule",
    [READ_BEFORE_REFUND, SESSION_READ_BEFORE_REFUND, READ_BEFORE_REFUND | {"scope": "user"}],
    ids=["running-trace", "earlier-turn", "earlier-trace-of-user"],
)
def test_age_limit_retains_spans_that_rule_still_needs(tmp_path, rule):
    has_two_traces, first_trace = rule is not READ_BEFORE_REFUND, TraceBuilder("c", user="u")
    refund_trace = TraceBuilder("c", 100, "u") if has_two_traces else first_trace

    def list_incidents_after_retention(collector, send_payload):
        spans = [first_trace.build_tool_span("read", order=1)]
        if has_two_traces:
            spans.append(first_trace.build_root_span())
        send_payload(build_export_request(*spans))
        wait_until_settled(collector)  # the settle window of 0.2 s exceeds the retention age
        create_retention_task(collector, age=0.1).enforce_limits()
        refund_span = refund_trace.build_tool_span("refund", order=1)
        send_payload(build_export_request(refund_span, refund_trace.build_root_span()))
        wait_until_settled(collector)
        return list_incidents(collector.store)

    assert call_with_collector(tmp_path, rule, list_incidents_after_retention) == []
