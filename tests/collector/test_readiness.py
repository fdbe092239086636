"""`spanwarden_ready` is 0 whenever a violation could go without an alert."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from spanwarden.collector.metrics.gauges import GaugeCollector
from spanwarden.collector.metrics.instruments import CollectorMetrics
from tests.collector.sample_rules import FORBID_DELETE
from tests.support.pipeline_harness import PipelineHarness
from tests.support.span_builders import TraceBuilder


@pytest.fixture
def store(tmp_path):
    harness = PipelineHarness(tmp_path, FORBID_DELETE)
    harness.send_spans(TraceBuilder().build_tool_span("delete"))
    with closing(harness.store):
        yield harness.store


def create_gauges(store, lag_seconds=0):
    backlog = SimpleNamespace(record_count=0, get_lag_seconds=lambda: lag_seconds)
    status = SimpleNamespace(is_ready=True, count_cached_traces=lambda: 0)
    return GaugeCollector(store, backlog, status, CollectorMetrics(), "")


def get_ready_and_open_count(gauges):
    totals = {
        family.name: sum(sample.value for sample in family.samples) for family in gauges.collect()
    }
    return totals["spanwarden_ready"], totals["spanwarden_incidents_open"]


def test_daemon_is_not_ready_while_incidents_are_unreadable(store, caplog):
    gauges = create_gauges(store)
    assert get_ready_and_open_count(gauges) == (1, 1)

    store.query_rows("ALTER TABLE incidents RENAME TO unreadable; COMMIT")
    assert get_ready_and_open_count(gauges) == (0, 1)
    assert get_ready_and_open_count(create_gauges(store)) == (0, 0)
    assert "cannot read the open incidents" in caplog.text

    store.query_rows("ALTER TABLE unreadable RENAME TO incidents; COMMIT")
    assert get_ready_and_open_count(gauges) == (1, 1)


@pytest.mark.parametrize(("lag_seconds", "expected"), [(299, 1), (300, 0)])
def test_daemon_is_not_ready_while_pipeline_is_stuck(store, lag_seconds, expected):
    assert get_ready_and_open_count(create_gauges(store, lag_seconds)) == (expected, 1)


@pytest.mark.parametrize(("error_type", "expected"), [(OSError, 0), (asyncio.CancelledError, 1)])
def test_daemon_is_not_ready_after_background_task_fails(store, error_type, expected):
    gauges = create_gauges(store)

    async def raise_error():
        raise error_type

    async def run_task():
        task = asyncio.create_task(raise_error())
        gauges.watch_task(task)
        await asyncio.wait([task])

    asyncio.run(run_task())

    assert get_ready_and_open_count(gauges) == (expected, 1)
