import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.otlp.projections import SpanSignature
from tests.traces.builders import TRACE_ID, build_span, build_trace_request

VALUES = st.sampled_from([{}, {"string_value": "text"}, {"int_value": 1}])
PAIRS = st.fixed_dictionaries({"key": st.sampled_from(["", "a", "b", "é"]), "value": VALUES})
SPANS = st.builds(
    Span,
    trace_id=st.sampled_from([TRACE_ID, TRACE_ID[::-1], bytes(16), b"short", b""]),
    span_id=st.sampled_from([b"12345678", b"12345678", bytes(8), b"short", b""]),
    attributes=st.lists(PAIRS, max_size=4),
    events=st.lists(st.just({}), max_size=2),
    status=st.none() | st.fixed_dictionaries({"code": st.integers(0, 2)}),
    flags=st.sampled_from([0, 0x100, 0x300]),
    dropped_attributes_count=st.integers(0, 1),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.lists(SPANS, max_size=3), max_size=3), max_size=3))
def test_signatures_align_with_spans_despite_rejected_spans_and_empty_scopes(resources):
    request = ExportTraceServiceRequest(
        resource_spans=[{"scope_spans": [{"spans": s} for s in scopes]} for scopes in resources]
    )

    batch = otlp.decode_request("traces", request.SerializeToString())

    assert batch.accepted_count + batch.rejected_count == sum(
        len(s) for scopes in resources for s in scopes
    )
    for group in batch.groups:
        for _, _, encoded, span in group.records:
            signature = SpanSignature.FromString(encoded)
            assert set(signature.attributes.keys) == set(span.attributes) - {""}
            assert signature.HasField("events") == bool(span.events)
            assert signature.status.code == span.status.code
            assert signature.flags == span.flags
            assert signature.dropped_attributes == span.dropped_attributes_count


@pytest.mark.parametrize("field", ["trace_id", "span_id"])
@pytest.mark.parametrize("corrupt_id", [lambda b: bytes(len(b)), lambda b: b[1:], lambda _: b""])
def test_decode_request_counts_invalid_id_as_rejected(field, corrupt_id):
    invalid_span = build_span(2, 1, 0, 1)
    setattr(invalid_span, field, corrupt_id(getattr(invalid_span, field)))

    batch = otlp.decode_request(*build_trace_request(build_span(1, 0, 0, 1), invalid_span))

    assert batch.to_summary() == otlp.RequestSummary(1, 1, {TRACE_ID: None})
