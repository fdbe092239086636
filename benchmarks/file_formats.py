"""Measures `check` on the same runs in several file formats, at two sizes."""

import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.batch_commands import RULES_AND_JSON_OPTIONS
from benchmarks.context import BenchmarkContext
from benchmarks.results import Measurement, verify_equal
from spanwarden.traces.otlp import protobuf as otlp
from tests.support.span_builders import get_expected_incidents
from tests.support.workload import TraceGroundTruth, Workload, to_otlp_json

_SIZE_FACTOR = 10


def _encode_lines(records: Iterable[Any]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _list_messages(truth: TraceGroundTruth) -> list[dict[str, Any]]:
    """Return the conversation of `truth` in Anthropic's format."""
    blocks: list[tuple[str, dict[str, Any]]] = [("user", {"type": "text", "text": truth.trace_id})]
    for index, call in enumerate(truth.calls):
        call_id, result = f"{truth.trace_id}-{index}", json.dumps(call.result)
        blocks += (
            (
                "assistant",
                {"type": "tool_use", "id": call_id, "name": call.name, "input": call.arguments},
            ),
            ("user", {"type": "tool_result", "tool_use_id": call_id, "content": result}),
        )
    blocks.append(("assistant", {"type": "text", "text": "Done."}))
    return [{"role": role, "content": [block]} for role, block in blocks]


def _iter_claude_code_records(workload: Workload) -> Iterator[dict[str, Any]]:
    for truth in workload.ground_truth:
        for index, message in enumerate(_list_messages(truth)):
            yield {
                "type": message["role"],
                "sessionId": truth.trace_id,
                "uuid": f"{truth.trace_id}-{index}",
                "parentUuid": f"{truth.trace_id}-{index - 1}" if index else None,
                "timestamp": f"2027-01-01T00:00:{index:02}Z",
                "message": message,
            }


def _iter_zipkin_spans(workload: Workload) -> Iterator[dict[str, Any]]:
    for request in workload.requests:
        for trace_id, span_id, _, span in otlp.decode_request("traces", request).groups[0].records:
            attributes = span.attributes
            yield {
                "traceId": trace_id.hex(),
                "id": span_id.hex(),
                "parentId": span.parent_span_id.hex() or None,
                "name": span.name,
                "timestamp": span.start_time_unix_nano // 1000,
                "duration": (span.end_time_unix_nano - span.start_time_unix_nano) // 1000,
                "localEndpoint": {"serviceName": "support"},
                "tags": {key: str(otlp.decode_any_value(attributes[key])) for key in attributes},
            }


_ENCODERS: dict[str, Callable[[Workload], bytes]] = {
    "OTLP protobuf": lambda workload: b"".join(workload.requests),
    "OTLP protobuf with gzip": lambda workload: gzip.compress(b"".join(workload.requests), 1),
    "OTLP JSON": lambda workload: b"\n".join(map(to_otlp_json, workload.requests)),
    "Zipkin": lambda workload: json.dumps(list(_iter_zipkin_spans(workload))).encode(),
    "Transcripts": lambda workload: _encode_lines(
        {"messages": _list_messages(truth)} for truth in workload.ground_truth
    ),
    "Claude Code sessions": lambda workload: _encode_lines(_iter_claude_code_records(workload)),
}


def measure_formats(context: BenchmarkContext) -> Iterator[Measurement]:
    trace_count = context.scale_count(200, 30)
    for name, encode_workload in _ENCODERS.items():
        small, large = (
            _time_check(context, context.get_workload(count, "content"), encode_workload)
            for count in (trace_count, _SIZE_FACTOR * trace_count)
        )
        label = f"{name}, {_SIZE_FACTOR * trace_count:,} runs"
        yield Measurement(label, large, "s of CPU", detail=f"{small:.2f} s for {trace_count:,}")


def _time_check(
    context: BenchmarkContext, workload: Workload, encode_workload: Callable[[Workload], bytes]
) -> float:
    path = context.write_file([encode_workload(workload)], suffix="")
    result = context.run_command("check", path, *RULES_AND_JSON_OPTIONS, expected_status=None)
    path.unlink()
    records = list(map(json.loads, result.stdout.splitlines()))
    verify_equal("run count", len(records), len(workload.ground_truth))
    verify_equal(
        "failures by rule",
        Counter(
            each["rule"]
            for record in records
            for each in record["results"]
            if each["verdict"] in ("fail", "unknown")
        ),
        Counter(rule for _, rule in get_expected_incidents(workload)),
    )
    return result.cpu_seconds
