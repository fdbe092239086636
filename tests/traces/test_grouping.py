import copy
import gzip
import itertools
import random
import tempfile

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanwarden.errors import InputError
from spanwarden.traces.files.reader import ChunkLimits, read_batches, read_requests
from spanwarden.traces.grouping import assemble_trajectories, read_trajectories
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from spanwarden.util.external_grouping import ExternalGrouper
from tests.support import workload
from tests.traces import builders


def sort_by_trace_id(trajectories):
    return sorted(trajectories, key=lambda trajectory: trajectory.trace_id)


@pytest.mark.parametrize("memory_limit_bytes", [0, 100_000, 10**9])
def test_grouping_is_independent_of_order_duplicates_and_spilling(memory_limit_bytes):
    generated = workload.generate_workload(20, "content")
    (request,) = map(ExportTraceServiceRequest.FromString, generated.requests)
    spans = [*request.resource_spans[0].scope_spans[0].spans] * 2
    random.Random(1).shuffle(spans)
    payloads = [
        workload.serialize_spans(spans[offset : offset + 7]) for offset in range(0, len(spans), 7)
    ]

    trajectories = sort_by_trace_id(
        assemble_trajectories(
            ((payload, otlp.decode_request("traces", payload)) for payload in payloads),
            TraceReader(),
            memory_limit_bytes,
        )
    )

    assert trajectories == sort_by_trace_id(
        read_trajectories([("traces", generated.requests[0])], TraceReader())
    )
    assert sum(trajectory.spans for trajectory in trajectories) == generated.span_count


def read_file(path, memory_limit_bytes):
    batches = read_batches([path], pytest.fail, limits=ChunkLimits(protobuf_chunk_bytes=30_000))
    return assemble_trajectories(batches, TraceReader(), memory_limit_bytes)


@pytest.mark.parametrize("seed", range(8))
def test_late_and_conflicting_spans_give_the_trajectories_of_one_batch(seed, tmp_path):
    rng = random.Random(seed)
    (request,) = map(
        ExportTraceServiceRequest.FromString, workload.generate_workload(20, "content").requests
    )
    # Without some of the tool spans, calls are inferred from the model spans' histories.
    spans = [span for span in request.resource_spans[0].scope_spans[0].spans if rng.random() < 0.9]
    for _ in range(rng.choice([1, 10, 100])):
        span = copy.copy(spans[index := rng.randrange(len(spans))])
        if rng.random() < 0.5:
            del spans[index]
        span.status.code = 2
        spans.insert(rng.randrange(len(spans)), span)
    content = b"".join(map(workload.serialize_spans, itertools.batched(spans, 25, strict=False)))
    (tmp_path / "file").write_bytes(gzip.compress(content, 1) if seed % 2 else content)

    actual = sort_by_trace_id(read_file(tmp_path / "file", rng.choice([50_000, 500_000])))

    assert actual == sort_by_trace_id(read_trajectories([("traces", content)], TraceReader()))


def test_ordered_file_above_memory_limit_needs_no_temporary_file(tmp_path, monkeypatch):
    generated = workload.generate_workload(20, "content")
    (path := tmp_path / "file").write_bytes(b"".join(generated.requests))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    trajectories = read_file(path, path.stat().st_size * 9 // 10)

    assert sum(trajectory.spans for trajectory in trajectories) == generated.span_count


def test_file_that_is_overwritten_before_a_reread_is_an_error(tmp_path):
    generated = workload.generate_workload(10, "content", batch_spans=20)
    (path := tmp_path / "file").write_bytes(b"".join(generated.requests * 2))

    def iter_batches():
        yield from read_batches([path], pytest.fail)
        path.write_bytes(b"")

    with pytest.raises(InputError, match="overwritten"):
        list(assemble_trajectories(iter_batches(), TraceReader(), 1_000_000))


@pytest.mark.parametrize("result_length", [1, 2**18])
def test_call_without_spans_is_found_in_a_history_of_any_length(result_length):
    history = [builders.build_text_message("user", "Refund my order.")]
    spans = [builders.build_span(1, 0, 0, 20, builders.build_agent_attributes())]
    for number, name in [(2, "search"), (4, "delete"), (6, "read")]:
        call = builders.build_tool_call_message((name, name, {}))
        if name != "delete":
            chat = builders.build_chat_attributes(history, call)
            tool = builders.build_tool_attributes(name, {}, **{"gen_ai.tool.call.id": name})
            spans.append(builders.build_span(number, 1, number, number + 0.5, chat))
            spans.append(builders.build_span(number + 1, 1, number + 1, number + 1.5, tool))
        history = [*history, call, builders.build_tool_result_message(name, "x" * result_length)]
    chat = builders.build_chat_attributes(history, builders.build_text_message("assistant", "OK"))
    spans.append(builders.build_span(8, 1, 8, 9, chat))
    request = builders.build_trace_request(*spans, scope="pydantic-ai")

    (trajectory,) = read_trajectories([request], TraceReader())

    assert [call.tool_name for call in trajectory.unread_calls] == ["delete"]


def test_grouper_buffer_never_exceeds_memory_limit():
    grouper = ExternalGrouper(memory_limit_bytes=50)
    for number in range(1000):
        grouper.buffered_groups[bytes([number % 7])].append(number)
        grouper.record_added_bytes(1)

        assert sum(map(len, grouper.buffered_groups.values())) <= 50

    assert list(grouper.drain_groups()) == [(bytes([n]), list(range(n, 1000, 7))) for n in range(7)]


def test_logs_are_joined_to_spans_in_another_file(corpus):
    spans, logs = (corpus / "frameworks/openai_otel_logs" / n for n in ("bad.pb", "bad.logs.pb"))

    def read_files(*paths):
        return list(read_trajectories(read_requests(paths, pytest.fail), TraceReader()))

    assert read_files(logs) == []
    assert read_files(logs, spans) == read_files(spans, logs)
    assert "delete_customer" in [
        call.name for trajectory in read_files(logs, spans) for call in trajectory.calls
    ]
