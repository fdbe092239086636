"""Reads trace files as OTLP protobuf requests, detecting format and compression by content."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from spanwarden.errors import InputError
from spanwarden.traces.files import protobuf_stream
from spanwarden.traces.files.records import NoTraceError, UnknownFormatError
from spanwarden.traces.files.run_collector import RunCollector
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.otlp.protobuf import DecodedBatch, FileLocation, Signal
from spanwarden.traces.uncorrelated_events import find_uncorrelated_events

if TYPE_CHECKING:
    from spanwarden.traces.files.json_formats import RecordConverter

STANDARD_INPUT = Path("-")
EXPECTED_FORMATS_HINT = (
    "expected OTLP (protobuf or JSON), transcripts with `messages`, "
    "or a span export or run log that docs/files.md lists"
)

_HEAD_BYTES = 4096
_BUFFER_BYTES = 2**16
_MAX_DEFERRED_ERRORS = 1000
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_PARQUET_MAGIC, _ZIP_MAGIC = b"PAR1", b"PK\x03\x04"
_TRACE_FILE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".otlp", ".traj", ".eval"}
_search_trace_key = re.compile(
    r'span_?id\b|"(?:resource_?spans|tool_?calls)"', re.IGNORECASE
).search

MessageCallback = Callable[[str], None]


class ChunkLimits(NamedTuple):
    """The sizes above which the content of a file is split into several requests."""

    json_window_chars: int = 2 * 2**20
    protobuf_chunk_bytes: int = 2 * 2**20


_DEFAULT_LIMITS = ChunkLimits()


def read_requests(
    paths: Sequence[Path],
    on_error: MessageCallback,
    on_bytes: Callable[[int], None] | None = None,
    on_skip: MessageCallback | None = None,
    limits: ChunkLimits = _DEFAULT_LIMITS,
) -> Iterator[tuple[Signal, bytes]]:
    """Yield the valid requests in `paths`, concatenating small ones; see `read_batches`."""
    payloads_by_signal: dict[Signal, list[bytes]] = {"traces": [], "logs": []}
    sizes: Counter[Signal] = Counter()
    for payload, batch in read_batches(paths, on_error, on_bytes, on_skip, limits):
        payloads = payloads_by_signal[signal := batch.signal]
        if payloads and sizes[signal] + len(payload) > limits.protobuf_chunk_bytes // 4:
            yield signal, b"".join(payloads)
            payloads.clear()
            del sizes[signal]
        payloads.append(payload)
        sizes[signal] += len(payload)
    yield from ((signal, b"".join(items)) for signal, items in payloads_by_signal.items() if items)


def read_batches(
    paths: Sequence[Path],
    on_error: MessageCallback,
    on_bytes: Callable[[int], None] | None = None,
    on_skip: MessageCallback | None = None,
    limits: ChunkLimits = _DEFAULT_LIMITS,
) -> Iterator[tuple[bytes, DecodedBatch]]:
    """Yield each request in `paths` with its decoded form.

    Unreadable content is reported to `on_error`, and reading continues. `on_bytes` receives the
    size of each block read from disk, and `on_skip` a message for each non-trace file in a
    directory.
    """
    is_skipped_by_path: dict[Path, bool] = {}
    run_collector = RunCollector()
    for input_path in paths:
        is_directory = input_path != STANDARD_INPUT and input_path.is_dir()
        has_trace_file = False
        for path in list_files(input_path):
            real_path = Path(os.path.realpath(path))
            if is_skipped_by_path.get(real_path, True):  # a file that is named twice is read once
                report_skip = (on_skip or _ignore_value) if is_directory else None
                file = _TraceFileReader(path, on_error, report_skip, run_collector, limits)
                yield from file.iter_batches(on_bytes or _ignore_value)
                is_skipped_by_path[real_path] = file.is_skipped
            has_trace_file |= not is_skipped_by_path[real_path]
        if not has_trace_file:
            on_error(f"{input_path}: the directory contains no trace file; {EXPECTED_FORMATS_HINT}")
    for payload in run_collector.drain_requests(on_error):
        yield payload, otlp.decode_request("traces", payload)


def list_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, or all non-hidden files under the directory `path`."""
    if path == STANDARD_INPUT or not path.is_dir():
        return [path]
    files = []
    for child in sorted(path.iterdir()):
        if child.name.startswith("."):
            continue
        if child.is_file():
            files.append(child)
        elif child.is_dir() and not path.resolve().is_relative_to(child.resolve()):
            files += list_files(child)
    return files


def _ignore_value(_: object) -> None:
    pass


class _PeekableStream(io.RawIOBase):
    """Exposes the `head` of a stream without consuming it, even on a pipe, and counts bytes."""

    def __init__(self, file: Any, on_bytes: Callable[[int], None] = _ignore_value) -> None:
        self._file = file
        self._on_bytes = on_bytes
        self.head = self._unread = file.read(_HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := min(len(buffer), len(self._unread)):
            buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        else:
            size = self._file.readinto1(buffer)
        self._on_bytes(size)
        return size


class _DecompressedStream(io.RawIOBase):
    """Decompresses `source`. An error ends the stream, so that the data before it is read."""

    def __init__(self, source: _PeekableStream, on_error: MessageCallback) -> None:
        compressed = io.BufferedReader(source, _BUFFER_BYTES)
        is_zstd = source.head.startswith(_ZSTD_MAGIC)
        self._file = zstd.ZstdFile(compressed) if is_zstd else gzip.GzipFile(fileobj=compressed)
        self._on_error = on_error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._file.closed:
            return 0
        try:
            data = self._file.read1(len(buffer))
        except EOFError:
            self._on_error("the compressed data is truncated")
        except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            self._on_error(f"the compressed data is corrupt ({error})")
        else:
            buffer[: len(data)] = data
            return len(data)
        self._file.close()
        return 0


class _TraceFileReader:
    """Reads one file, and reports each error with the file name and line number."""

    def __init__(
        self,
        path: Path,
        on_error: MessageCallback,
        on_skip: MessageCallback | None,
        run_collector: RunCollector,
        limits: ChunkLimits,
    ) -> None:
        self._limits = limits
        self._run_collector = run_collector
        self._path = path
        self._name = "standard input" if path == STANDARD_INPUT else str(path)
        self._on_error = on_error
        self._on_skip = on_skip
        self._is_recognized = self._resembles_traces = self._has_trace_head = False
        # Deferred until the file is known to be a trace file with some unrecognized lines.
        self._deferred_errors: list[tuple[int | None, str]] = []
        self.is_skipped = False

    def iter_batches(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[bytes, DecodedBatch]]:
        try:
            is_standard_input = self._path == STANDARD_INPUT
            with (
                nullcontext(sys.stdin.buffer)
                if is_standard_input
                else self._path.open("rb") as file
            ):
                source = _PeekableStream(file, on_bytes)
                if _is_protobuf(source.head) and not is_standard_input and self._path.is_file():
                    yield from self._read_protobuf_file(file, on_bytes)
                else:
                    yield from self._decode_requests(self._split_requests(source))
        except OSError as error:
            self._report_error(error.strerror or str(error))
        except InputError as error:
            self._report_error(str(error))
        if self._is_recognized:
            self._report_deferred_errors()
        elif self._deferred_errors:
            message = f"not a trace file ({self._deferred_errors[0][1]}); {EXPECTED_FORMATS_HINT}"
            if self._on_skip and not self._resembles_traces:
                self.is_skipped = True
                self._on_skip(f"{self._name}: skipped, as it is not a trace file")
            else:
                self._report_error(message)

    def _read_protobuf_file(
        self, file: IO[bytes], on_bytes: Callable[[int], None]
    ) -> Iterator[tuple[bytes, DecodedBatch]]:
        """Yield the batches of the uncompressed regular `file`, with their locations."""
        path, position = str(self._path.absolute()), file.seek(0)
        for chunk in protobuf_stream.split_requests(file, self._limits.protobuf_chunk_bytes):
            payload, size = chunk.prefix + chunk.content, len(chunk.content)
            on_bytes(chunk.offset + size - position)
            position = chunk.offset + size
            location = FileLocation(path, chunk.prefix, chunk.offset, size)
            signal = protobuf_stream.detect_signal(payload)
            for _, batch in self._decode_requests([(None, signal, payload)]):
                yield payload, batch._replace(location=location)
        on_bytes(file.tell() - position)

    def _decode_requests(
        self, requests: Iterable[tuple[int | None, Signal, bytes]]
    ) -> Iterator[tuple[bytes, DecodedBatch]]:
        for line, signal, payload in requests:
            self._is_recognized = True
            self._report_deferred_errors()
            try:
                batch = otlp.decode_request(signal, payload)
            except InputError as error:
                self._report_error(f"a part of the file is {error}", line)
                continue
            if batch.rejected_count:
                span_counts = (
                    f"{batch.rejected_count} of {batch.rejected_count + batch.accepted_count} spans"
                )
                self._report_error(
                    f"dropped {span_counts}: malformed, or no valid trace and span id", line
                )
            for events in find_uncorrelated_events(batch):
                self._report_error(events.describe_rejection(), line)
            if batch.accepted_count:
                yield payload, batch

    def _split_requests(
        self, source: _PeekableStream, *, is_record: bool = False
    ) -> Iterator[tuple[int | None, Signal, bytes]]:
        if source.head.startswith((_GZIP_MAGIC, _ZSTD_MAGIC)):
            source = _PeekableStream(
                io.BufferedReader(_DecompressedStream(source, self._report_error))
            )
        head, file = source.head, io.BufferedReader(source, _BUFFER_BYTES)
        encoding = json.detect_encoding(head)
        if head.startswith((_PARQUET_MAGIC, _ZIP_MAGIC)):
            from spanwarden.traces.files import containers

            is_parquet = head.startswith(_PARQUET_MAGIC)
            records = (containers.iter_parquet_rows if is_parquet else containers.iter_zip_records)(
                file
            )
            yield from self._convert_records(lambda _: ((None, record) for record in records))
        elif _is_protobuf(head):
            for chunk in protobuf_stream.split_requests(file, self._limits.protobuf_chunk_bytes):
                payload = chunk.prefix + chunk.content
                yield None, protobuf_stream.detect_signal(payload), payload
        elif (
            not is_record
            and head[:1] <= b"\x03"
            and head[4:].startswith((b"\n", b'{"', _ZSTD_MAGIC))
        ):
            while size := file.read(4):
                record = protobuf_stream.read_exact_bytes(file, int.from_bytes(size))
                yield from self._split_requests(_PeekableStream(io.BytesIO(record)), is_record=True)
        else:
            text_file = io.TextIOWrapper(file, encoding, "replace")
            yield from self._read_text(text_file, head.decode(encoding, "replace"))

    def _read_text(self, file: IO[str], head: str) -> Iterator[tuple[int | None, Signal, bytes]]:
        if head.lstrip()[:1] not in "{[":
            from spanwarden.traces.files import containers

            if delimiter := containers.find_csv_delimiter(head):
                yield from self._convert_records(
                    lambda _: containers.iter_csv_rows(file, delimiter)
                )
                return
        if _may_be_json(head):
            self._has_trace_head = head.lstrip()[:1] in "{[" and bool(_search_trace_key(head))
            yield from self._convert_records(lambda converter: converter.parse_json(file))
        elif _TRACE_FILE_SUFFIXES.isdisjoint(self._path.suffixes):
            self._resembles_traces |= ".csv" in self._path.suffixes and bool(
                _search_trace_key(head)
            )
            self._deferred_errors.append((None, "neither JSON nor protobuf"))
        else:
            self._report_error(
                f"not a trace file (neither JSON nor protobuf); {EXPECTED_FORMATS_HINT}"
            )

    def _convert_records(
        self, read_records: Callable[[RecordConverter], Iterator[tuple[int | None, Any]]]
    ) -> Iterator[tuple[int | None, Signal, bytes]]:
        from spanwarden.traces.files.json_formats import RecordConverter

        has_trace_suffix = not _TRACE_FILE_SUFFIXES.isdisjoint(self._path.suffixes)

        def handle_error(line: int | None, error: InputError) -> None:
            is_unknown = isinstance(error, NoTraceError | UnknownFormatError)
            self._resembles_traces |= (
                isinstance(error, UnknownFormatError) if is_unknown else self._has_trace_head
            )
            if not is_unknown and (has_trace_suffix or converter.is_recognized or line is None):
                self._report_error(str(error), line)
            elif len(self._deferred_errors) < _MAX_DEFERRED_ERRORS:
                self._deferred_errors.append((line, str(error)))

        converter = RecordConverter(
            self._path, handle_error, self._run_collector, self._limits.json_window_chars
        )
        yield from converter.iter_requests(read_records(converter))
        self._is_recognized |= converter.is_recognized

    def _report_deferred_errors(self) -> None:
        for line, cause in self._deferred_errors:
            self._report_error(f"{cause}; {EXPECTED_FORMATS_HINT}", line)
        self._deferred_errors.clear()

    def _report_error(self, cause: str, line: int | None = None) -> None:
        self._on_error(f"{self._name}{'' if line is None else f', line {line}'}: {cause}")


def _is_protobuf(head: bytes) -> bool:
    # Text may also start with a newline, but only protobuf has the tag 0x12 early on.
    return head.startswith(b"\n") and b"\x12" in head


def _may_be_json(head: str) -> bool:
    """Return whether `head` may be JSON, even with invalid first lines as in the tail of a file."""
    return head.lstrip()[:1] in "{[" or "\n{" in head or '":' in head
