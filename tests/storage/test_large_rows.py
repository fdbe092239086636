"""Traces whose values are stored as chunks."""

import random
from contextlib import closing

import pyarrow
import pytest

from spanwarden.storage.client import LocalConnection
from spanwarden.storage.maintenance import compact_database
from spanwarden.storage.queries import traces
from spanwarden.storage.queries.archive import read_archive_page
from spanwarden.storage.queries.suite_runs import find_traces_containing
from spanwarden.storage.trace_chunks import BATCH_BYTES, CHUNK_BYTES, CONTENT_COLUMNS, split_value
from tests.support.pipeline_harness import PipelineHarness
from tests.support.span_builders import TraceBuilder
from tests.support.sql import run_sql

RESULTS = ["small", "é€😀" * CHUNK_BYTES, "a" * (BATCH_BYTES // 2), "b" * (BATCH_BYTES // 2)]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """A store with one trace for each of `RESULTS`. Each row was replaced once."""
    harness = PipelineHarness(tmp_path_factory.mktemp("large"), {"id": "rule", "forbid": "delete"})
    harness.trace_ids = []
    for index, result in enumerate(RESULTS):
        trace = TraceBuilder()
        harness.send_spans(trace.build_tool_span("read", result=result, key=f"key-{index}"))
        harness.get_result(trace)
        harness.send_spans(trace.build_root_span())
        harness.get_result(trace)
        harness.trace_ids.append(trace.trace_id)
    with closing(harness.store):
        yield harness


def test_chunks_are_bounded_valid_utf8():
    rng = random.Random(1)
    for _ in range(20):
        text = "".join(rng.choices("aé€😀", k=rng.randrange(1, 2 * CHUNK_BYTES)))
        parts = [chunk.data for chunk in split_value(1, "id", "calls", text.encode())]

        assert "".join(map(bytes.decode, parts)) == text
        assert max(map(len, parts)) <= CHUNK_BYTES


def test_no_stored_value_exceeds_chunk_size(harness):
    lengths = ", ".join(f"strlen({name})" for name in CONTENT_COLUMNS)

    ((*max_lengths, orphan_count),) = harness.store.query_rows(
        f"SELECT (SELECT max(greatest({lengths})) FROM traces), max(strlen(data)), "
        "count(*) FILTER (position NOT IN (SELECT position FROM traces)) FROM trace_chunks"
    )

    assert (max(max_lengths), orphan_count) == (CHUNK_BYTES, 0)


def test_complete_traces_are_streamed_after_compaction(harness):
    compact_database(harness.store)
    connection, trace_ids = LocalConnection(harness.store), harness.trace_ids

    stored_traces = traces.stream_traces(connection, trace_ids)

    assert [trace.decode_trajectory().calls[0].text for trace in stored_traces] == RESULTS
    assert list(traces.split_into_pages(connection, trace_ids)) == [trace_ids[:3], trace_ids[3:]]


def test_sql_reads_complete_values(harness):
    query = "SELECT length(result), args ->> 'key' FROM tool_calls ORDER BY 2"

    assert run_sql(harness.store, query) == [
        (len(text), f"key-{index}") for index, text in enumerate(RESULTS)
    ]


def test_archive_and_search_read_complete_values(harness):
    table = pyarrow.ipc.open_stream(read_archive_page(harness.store, 0, 100).rows).read_all()

    for calls, result in zip(table["calls"].to_pylist(), RESULTS, strict=True):
        assert result in calls
    assert find_traces_containing(harness.store, [], ["key-2"]) == [harness.trace_ids[2]]


def test_original_page_is_rejected_above_limit_unless_it_has_one_trace(harness):
    assert traces.read_original_page(harness.store, harness.trace_ids[:2], 1000) is None
    assert len(traces.read_original_page(harness.store, harness.trace_ids[1:2], 1000)) == 2
