import gzip
import io
import json
import random
import sys
from compression import zstd
from pathlib import Path

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from spanwarden.traces.files import json_stream, protobuf_stream
from spanwarden.traces.files.reader import ChunkLimits, read_batches, read_requests
from spanwarden.traces.otlp import protobuf as otlp
from tests.support import workload

REQUESTS = workload.generate_workload(3, batch_spans=25).requests
LINES = [workload.to_otlp_json(request) for request in REQUESTS]
DOCUMENTS = [json.loads(line) for line in LINES]
GROUPS = [group for document in DOCUMENTS for group in document["resourceSpans"]]
CHAT = [{"role": "user", "content": "Hi " * 900}, {"role": "assistant", "content": "Hello"}]


def decode_spans(requests):
    return [
        (group.resource.attributes.get("service.name"), group.scope.name, span)
        for request in requests
        for group in otlp.decode_request("traces", request).groups
        for *_, span in group.records
    ]


@pytest.fixture(params=["default limits", "small chunks"])
def read_content(request, tmp_path, monkeypatch):
    """Return a function that reads `content` as a file; small chunks exercise large-file paths."""
    limits = ChunkLimits(700, 2000) if request.param == "small chunks" else ChunkLimits()
    monkeypatch.chdir(tmp_path)

    def write_and_read(content, name="f"):
        Path(name).write_bytes(content)
        errors = []
        return [
            payload for _, payload in read_requests([Path(name)], errors.append, limits=limits)
        ], errors

    return write_and_read


def encode_json(value, **options):
    return json.dumps(value, **options).encode()


def add_length_prefixes(records):
    return b"".join(len(record).to_bytes(4) + record for record in records)


def reverse_keys(value):
    if isinstance(value, dict):
        return {key: reverse_keys(value[key]) for key in reversed(value)}
    return [reverse_keys(item) for item in value] if isinstance(value, list) else value


def move_resource_last(request):
    (group,) = ExportTraceServiceRequest.FromString(request).resource_spans
    messages = ResourceSpans(scope_spans=group.scope_spans), ResourceSpans(resource=group.resource)
    content = b"".join(message.SerializeToString() for message in messages)
    return protobuf_stream._encode_header(0x0A, len(content)) + content


CONTENT_BY_FORMAT = {
    "protobuf": b"".join(REQUESTS),
    "protobuf, resource last": b"".join(map(move_resource_last, REQUESTS)),
    "framed protobuf": add_length_prefixes(REQUESTS),
    "framed zstd protobuf": add_length_prefixes(map(zstd.compress, REQUESTS)),
    "framed zstd JSON": add_length_prefixes(map(zstd.compress, LINES)),
    "lines": b"\n".join(LINES),
    "lines from Windows": b"\xef\xbb\xbf" + b"\r\n\r\n".join(LINES),
    "lines in UTF-16": b"\n".join(LINES).decode().encode("utf-16"),
    "lines with metrics": b'\n{"resourceMetrics": []}\n{}\n'.join(LINES),
    "object after a blank line": b"\n" + encode_json({"resourceSpans": GROUPS}, indent=2),
    "object, resource last": encode_json(reverse_keys({"resourceSpans": GROUPS})),
    "objects back to back": b"".join(encode_json(document, indent=1) for document in DOCUMENTS),
    "array": encode_json(DOCUMENTS),
    "array of resources": encode_json(GROUPS),
    "tempo": encode_json({"batches": GROUPS}).replace(b'"scope', b'"instrumentationLibrary'),
    "tempo 2": encode_json({"trace": {"resourceSpans": GROUPS}, "metrics": {}}),
    "jaeger 3": encode_json({"result": {"resourceSpans": GROUPS}}),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
@pytest.mark.parametrize("file_format", CONTENT_BY_FORMAT)
def test_every_format_yields_same_spans(read_content, file_format, compress):
    requests, errors = read_content(compress(CONTENT_BY_FORMAT[file_format]))

    assert errors == []
    assert decode_spans(requests) == decode_spans(REQUESTS)


@pytest.mark.parametrize("file_format", ["protobuf", "array", "tempo 2"])
def test_large_content_is_split_into_small_requests(tmp_path, file_format):
    limits = ChunkLimits(2000, 2000)
    (tmp_path / "f").write_bytes(CONTENT_BY_FORMAT[file_format])
    block_sizes = []

    sizes = [
        len(payload)
        for _, payload in read_requests(
            [tmp_path / "f"], pytest.fail, block_sizes.append, limits=limits
        )
    ]

    assert max(sizes) < 2500 < len(REQUESTS[0])
    assert sum(block_sizes) == len(CONTENT_BY_FORMAT[file_format])


def test_jaeger_json_is_converted_to_otlp(read_content):
    def build_tags(**values):
        types = {str: "string", int: "int64", bool: "bool"}
        return [{"key": k, "type": types[type(v)], "value": v} for k, v in values.items()]

    span = {
        "traceID": "abc",
        "spanID": "2",
        "operationName": "execute_tool",
        "references": [{"refType": "CHILD_OF", "traceID": "abc", "spanID": "1"}],
        "startTime": 5,
        "duration": 2,
        "tags": build_tags(error=True, n=3, **{"otel.scope.name": "lib", "span.kind": "client"}),
        "logs": [{"timestamp": 6, "fields": build_tags(event="exception", why="no")}],
        "processID": "p1",
    }
    trace = {"traceID": "abc", "spans": [span] * 5, "processes": {"p1": {"serviceName": "shop"}}}

    for document in ({"data": [trace], "errors": None}, trace, [trace]):
        requests, errors = read_content(encode_json(document))

        spans = decode_spans(requests)
        service, scope, first_span = spans[0]
        assert (len(spans), errors, service.string_value, scope) == (5, [], "shop", "lib")
        assert (first_span.trace_id.hex(), first_span.parent_span_id.hex()) == (
            "abc".zfill(32),
            "1".zfill(16),
        )
        assert (first_span.start_time_unix_nano, first_span.end_time_unix_nano) == (5000, 7000)
        assert (
            first_span.status.code,
            first_span.kind,
            first_span.attributes.get("n").int_value,
        ) == (2, 3, 3)
        assert (first_span.events[0].name, list(first_span.events[0].attributes)) == (
            "exception",
            ["why"],
        )

    requests, errors = read_content(
        encode_json(trace | {"spans": [span, span | {"startTime": None}, 7]})
    )

    assert len(decode_spans(requests)) == 1
    assert "dropped 2 of 3 spans" in errors[0]


@pytest.mark.parametrize(
    ("content", "trace_count"),
    [
        (encode_json(CHAT), 1),
        (encode_json({"messages": CHAT, "data": list(range(900))}, indent=2), 1),
        (encode_json([{"messages": CHAT}] * 3), 3),
        (encode_json([CHAT, CHAT]), 2),
        (b"\n".join([encode_json({"messages": CHAT})] * 2), 2),
        (b"\n".join([encode_json(CHAT)] * 2), 2),
    ],
    ids=range(6),
)
def test_equal_transcripts_get_distinct_trace_ids(read_content, content, trace_count):
    requests, errors = read_content(content)

    assert errors == []
    assert len({span.trace_id for *_, span in decode_spans(requests)}) == trace_count


def test_equal_transcripts_in_two_files_get_distinct_trace_ids(tmp_path):
    for name in ("1.json", "2.json"):
        (tmp_path / name).write_bytes(encode_json(CHAT))

    requests = [
        payload for _, payload in read_requests([tmp_path / "2.json", tmp_path], pytest.fail)
    ]

    assert len({span.trace_id for *_, span in decode_spans(requests)}) == 2


@pytest.mark.parametrize("time_field", ["time_unix_nano", "observed_time_unix_nano"])
def test_log_signal_is_detected_from_content(tmp_path, time_field):
    record = {"trace_id": b"t" * 16, "span_id": b"s" * 8, time_field: 1}
    logs = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [record]}]}])
    (tmp_path / "f").write_bytes(logs.SerializeToString() + REQUESTS[0])

    batches = [batch for _, batch in read_batches([tmp_path / "f"], pytest.fail)]

    assert [(batch.signal, batch.accepted_count) for batch in batches] == [
        ("logs", 1),
        ("traces", 25),
    ]


@pytest.mark.parametrize("name", ["f", "f.jsonl"])
@pytest.mark.parametrize("line_index", range(4))
@pytest.mark.parametrize(
    "invalid_line",
    [b"junk", b"{'a': 1}", b'{"other": 1}', b'{"resourceSpans": 1}', b"[" * 5000, b"7"],
    ids=range(6),
)
def test_invalid_line_is_reported_and_other_lines_are_read(
    read_content, invalid_line, line_index, name
):
    requests, errors = read_content(
        b"\n".join([*LINES[:line_index], invalid_line, *LINES[line_index:]]), name
    )

    assert decode_spans(requests) == decode_spans(REQUESTS)
    assert [error.split(":")[0] for error in errors] == [f"{name}, line {line_index + 1}"]


def test_truncated_line_does_not_affect_other_lines(read_content):
    for length in [*range(1, 40), *random.Random(1).sample(range(1, len(LINES[0])), 60)]:
        requests, errors = read_content(b"\n".join([LINES[1], LINES[0][:length], LINES[2], b""]))

        assert decode_spans(requests) == decode_spans(REQUESTS[1:]), length
        assert [error.split(":")[0] for error in errors] == ["f, line 2"], length


@pytest.mark.parametrize("window", [17, 23, 40, 1000])
def test_consecutive_truncated_lines_are_reported_by_line_number(window):
    document = {"data": [{"n": ["x" * 9, "y"]}] * 4}
    line = json.dumps(document, separators=(",", ":"))
    for length in range(1, len(line)):
        text = "\n".join([line[:length], line, line[:length], line[:length], line, line, ""])
        error_lines = []
        stream = json_stream.JsonStream(
            io.StringIO(text), (), lambda n, _, b=error_lines: b.append(n), window
        )

        assert list(stream) == [(2, document), (5, document), (6, document)], length
        assert error_lines == [1, 3, 4], length


def test_syntax_error_in_long_document_has_line_number(read_content):
    lines = encode_json(DOCUMENTS, indent=2).split(b"\n")
    lines.insert(900, b"   oops")

    _, errors = read_content(b"\n".join(lines), "f.json")

    assert [error.split(":")[0] for error in errors] == ["f.json, line 901"]


@pytest.mark.parametrize("file_format", ["protobuf", "framed protobuf"])
def test_requests_before_protobuf_truncation_are_read(read_content, file_format):
    requests, errors = read_content(CONTENT_BY_FORMAT[file_format][:-10])

    assert decode_spans(requests) == decode_spans(REQUESTS[:-1])
    assert errors == ["f: the protobuf is truncated or corrupt"]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_truncated_compressed_file_is_reported(read_content, compress):
    requests, errors = read_content(compress(LINES[0] + b"\n") + compress(LINES[1])[:200])

    assert decode_spans(requests) == decode_spans(REQUESTS[:1])
    assert "compressed data is truncated" in errors[0]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
@pytest.mark.parametrize("valid_byte_count", [0, 4])
def test_corrupt_compressed_member_is_reported(read_content, compress, valid_byte_count):
    corrupt_member = compress(LINES[1])[:valid_byte_count] + b"\xff" * 200

    requests, errors = read_content(compress(LINES[0] + b"\n") + corrupt_member)

    assert decode_spans(requests) == decode_spans(REQUESTS[:1])
    assert len(errors) == 1
    assert "compressed data is" in errors[0]


def test_gzip_checksum_mismatch_is_reported(read_content):
    requests, errors = read_content(gzip.compress(LINES[0])[:-8] + bytes(8))

    assert decode_spans(requests) == decode_spans(REQUESTS[:1])
    assert "compressed data is corrupt" in errors[0]


def test_spans_without_ids_are_reported(read_content):
    span_id = GROUPS[1]["scopeSpans"][0]["spans"][0]["spanId"].encode()

    requests, errors = read_content(b"\n".join(LINES).replace(span_id, b"x"))

    assert len(decode_spans(requests)) == len(decode_spans(REQUESTS)) - 1
    assert [error[:23] for error in errors] == ["f, line 2: dropped 1 of"]


@pytest.mark.parametrize("name", ["f", "f.json"])
@pytest.mark.parametrize(
    "content", [b"a,b\n1,2\n", b'{"name": "x"}', b"\x89PNG\r\n\x1a\n\0\0", b"[1, 2]", b"\n# Title"]
)
def test_non_trace_file_error_lists_expected_formats(read_content, content, name):
    requests, (error,) = read_content(content, name)

    assert requests == []
    assert "not a trace file" in error
    assert "expected OTLP" in error


def test_corrupt_file_is_reported_without_exception(read_content):
    rng = random.Random(2)
    for content in CONTENT_BY_FORMAT.values():
        for _ in range(5):
            corrupted = bytearray(content[:6000])
            for _ in range(3):
                corrupted[rng.randrange(rng.choice([40, 6000]))] = rng.randrange(256)

            assert read_content(bytes(corrupted))[1]


def test_directory_is_read_recursively_and_non_trace_files_are_skipped(tmp_path):
    files = {
        "a/1.pb": REQUESTS[0],
        "a/b/2": LINES[1],
        "a/.hidden.pb": REQUESTS[2],
        "a/README.md": b"[a link](x)",
        "a/package.json": b'{"name": "x"}',
        "a/torn.json": LINES[2][:50],
        "empty/notes.txt": b"words",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a/b/loop").symlink_to(tmp_path / "a")
    errors, skipped = [], []

    paths = [tmp_path / name for name in ("missing", "a", "empty")]
    requests = [
        payload for _, payload in read_requests(paths, errors.append, on_skip=skipped.append)
    ]

    def get_file_names(messages):
        return [Path(message.split(":")[0]).name for message in messages]

    assert decode_spans(requests) == decode_spans(REQUESTS[:2])
    assert get_file_names(errors) == ["missing", "torn.json, line 1", "empty"]
    assert get_file_names(skipped) == ["README.md", "package.json", "notes.txt"]


def test_dash_path_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(LINES[0]))))

    assert list(read_requests([Path("-")], pytest.fail)) == [("traces", REQUESTS[0])]


def test_public_corpus_files_yield_expected_trace_ids(corpus):
    directory = corpus / "public/traces"
    for entry in json.loads((directory / "manifest.json").read_bytes()):
        requests = [
            payload for _, payload in read_requests([directory / entry["file"]], pytest.fail)
        ]

        assert {span.trace_id.hex() for *_, span in decode_spans(requests)} == set(entry["calls"])
