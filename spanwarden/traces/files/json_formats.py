"""Detects the format of each record in a trace file by its keys, and converts it to OTLP."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from spanwarden.errors import InputError
from spanwarden.traces.files import jaeger
from spanwarden.traces.files.json_stream import (
    JsonStream,
    SpilledList,
    iter_items,
    iter_value_chunks,
    load_value,
)
from spanwarden.traces.files.records import (
    MALFORMED_RECORD_ERRORS,
    NoTraceError,
    Record,
    build_unknown_format_error,
    describe_error,
    get_first,
    get_nested,
    normalize_keys,
)
from spanwarden.traces.files.run_collector import RunCollector
from spanwarden.traces.normalization.messages.parsing import find_messages_key
from spanwarden.traces.otlp import json_encoding
from spanwarden.traces.otlp.protobuf import Signal

if TYPE_CHECKING:
    from spanwarden.traces.files.formats import Format
    from spanwarden.traces.files.span_exports.spans import SpanBuffer

type Request = tuple[Signal, bytes]

_SIGNALS: tuple[Signal, ...] = ("traces", "logs")
_LIST_KEYS_BY_SIGNAL = {signal: json_encoding.get_list_keys(signal) for signal in _SIGNALS}
_OTLP_LIST_KEYS = {
    "data",
    *(key for levels in _LIST_KEYS_BY_SIGNAL.values() for keys in levels for key in keys),
}
# An API response or an export puts its records under one of these.
_ENVELOPE_KEYS = ("data", "spans", "runs", "traces", "trace", "observations", "items", "events")
_RUN_LIST_KEYS = ("samples", "simulations")
_MAX_LEADING_RECORDS = 100
# Tempo's second API and Jaeger's third put a request under one of these.
_WRAPPER_KEYS = ("trace", "result")


class RecordConverter:
    """Converts the records of one file to OTLP requests."""

    def __init__(
        self,
        path: Path,
        on_error: Callable[[int | None, InputError], None],
        run_collector: RunCollector,
        chunk_chars: int,
    ) -> None:
        """Share `run_collector` between files. It receives the runs that may continue in others."""
        self._path = path
        self._on_error = on_error
        self._run_collector = run_collector
        self._chunk_chars = chunk_chars
        self._transcript_indexes = itertools.count()
        self._span_buffer: SpanBuffer | None = None
        self._line: int | None = None
        self._log_format: Format | None = None
        self._log_state: Record = {}
        self._run_id: str | None = None
        self._has_invalid_line = self._is_in_list = False
        # Unknown records, which are errors unless a run log follows them.
        self._leading_records: list[tuple[int | None, str, Record]] = []
        self.is_recognized = False
        """True once a record is in a known format, even if it gave no request."""

    def parse_json(self, file: IO[str]) -> Iterator[tuple[int, Any]]:
        """Yield each top-level value in `file` with its line number."""

        def handle_error(line: int, message: str) -> None:
            self._has_invalid_line = True
            self._on_error(line, InputError(message))

        list_keys = {*_OTLP_LIST_KEYS, *_ENVELOPE_KEYS, *_RUN_LIST_KEYS}
        yield from JsonStream(file, list_keys, handle_error, self._chunk_chars)
        if self._has_invalid_line and self._log_format:
            self._add_log_record(self._log_format, {"type": "invalid JSON, which may be a call"})

    def iter_requests(
        self, values: Iterator[tuple[int | None, Any]]
    ) -> Iterator[tuple[int | None, Signal, bytes]]:
        """Yield the line number, signal and protobuf payload of each request in `values`."""
        try:
            for self._line, value in values:
                for signal, payload in self._convert_value(value, ""):
                    yield self._line, signal, payload
        except InputError as error:  # the container is corrupt, but its earlier records are valid
            self._on_error(None, error)
        for line, location, record in self._leading_records:
            unknown_error = build_unknown_format_error(record)
            self._on_error(line, type(unknown_error)(f"{location}{unknown_error}"))
        if self._span_buffer:
            yield self._line, "traces", self._span_buffer.drain_request()

    def _convert_value(self, value: Any, location: str) -> Iterator[Request]:
        """Convert `value`, and report its errors with the prefix `location`."""
        try:
            if isinstance(value, dict):
                yield from self._convert_object(value, location)
            elif isinstance(value, list | SpilledList):
                self._run_id = None
                yield from self._convert_list(value, location)
            else:
                raise NoTraceError("not an object")
        except InputError as error:
            self._on_error(self._line, type(error)(f"{location}{error}"))
        except RecursionError:
            self._on_error(self._line, InputError(json_encoding.NESTING_ERROR_MESSAGE))

    def _convert_list(self, value: list[Any] | SpilledList, location: str) -> Iterator[Request]:
        """Convert each item of `value`, unless the items are the messages of one conversation."""
        self._is_in_list = True
        items = iter_items(value)
        first = list(itertools.islice(items, 1))
        if _is_conversation(first):
            messages = [load_value(item) for item in itertools.chain(first, items)]
            yield from self._convert_record({"messages": messages}, location, messages)
        else:
            for number, item in enumerate(itertools.chain(first, items), 1):
                yield from self._convert_value(item, f"{location}item {number}: ")

    def _convert_object(self, document: Record, location: str) -> Iterator[Request]:
        if "messages" not in document and _is_otlp(next(iter_value_chunks(document))):
            for chunk in iter_value_chunks(document):
                yield from _convert_otlp(chunk)
        else:
            yield from self._convert_record(document, location, document)

    def _convert_record(self, record: Record, location: str, transcript: Any) -> Iterator[Request]:
        """Convert `record`; `transcript` is its form for the transcript reader."""
        from spanwarden.traces.files.formats import find_format, iter_dataframe_rows

        if (rows := iter_dataframe_rows(record)) is not None:
            try:
                for number, row in enumerate(rows, 1):
                    yield from self._convert_value(row, f"{location}row {number}: ")
            except MALFORMED_RECORD_ERRORS as error:
                raise InputError(f"invalid dataframe: {describe_error(error)}") from error
        elif record_format := find_format(record):
            self.is_recognized = True
            try:
                yield from self._convert_in_format(record, record_format)
            except MALFORMED_RECORD_ERRORS as error:
                cause = describe_error(error)
                raise InputError(f"invalid {record_format.name} record: {cause}") from error
        elif find_messages_key(record):
            yield from self._convert_transcript(load_value(transcript))
        elif self._log_format and self._run_id and "items" not in record:
            self._add_log_record(self._log_format, load_value(record))
        elif members := _list_envelope_members(record):
            for key, member in members:
                if isinstance(member, dict):
                    yield from self._convert_value(member, location)
                else:
                    yield from self._convert_list(member, f"{location}{key}: ")
        elif "type" in record and len(self._leading_records) < _MAX_LEADING_RECORDS:
            self._leading_records.append((self._line, location, load_value(record)))
        else:
            raise build_unknown_format_error(load_value(record))

    def _convert_in_format(self, record: Record, record_format: Format) -> Iterator[Request]:
        if record_format.kind == "run events":
            self._add_log_record(record_format, load_value(record))
        elif record_format.kind == "runs":
            streamed_record = {
                key: map(load_value, iter_items(value))
                if key in _RUN_LIST_KEYS and isinstance(value, SpilledList)
                else load_value(value)
                for key, value in record.items()
            }
            for transcript in record_format.import_module().iter_transcripts(streamed_record):
                yield from self._convert_transcript(transcript)
        else:
            yield from self._convert_spans(load_value(record), record_format)

    def _convert_spans(self, record: Record, span_format: Format) -> Iterator[Request]:
        from spanwarden.traces.files.span_exports.spans import SpanBuffer

        if (buffer := self._span_buffer) is None:
            buffer = self._span_buffer = SpanBuffer()
        fields = normalize_keys(record)
        trace_id = get_first(fields, "traceid", "context.traceid") or get_nested(
            record, "context", "trace_id"
        )
        try:
            for span in span_format.import_module().iter_spans(record):
                trace_id = span.trace_id
                if cause := buffer.add_span(span):
                    message = f"invalid {span_format.name} record: {cause}"
                    self._on_error(self._line, InputError(message))
                if buffer.size_chars > self._chunk_chars:
                    yield "traces", buffer.drain_request()
        except MALFORMED_RECORD_ERRORS:
            buffer.add_placeholder(trace_id)
            raise

    def _convert_transcript(self, transcript: Any) -> Iterator[Request]:
        index = next(self._transcript_indexes)
        for payload in self._run_collector.convert_transcript(transcript, index):
            yield "traces", payload

    def _add_log_record(self, log_format: Format, record: Record) -> None:
        if log_format is not self._log_format:
            self._log_format, self._log_state, self._run_id = log_format, {}, None
        run_id = log_format.import_module().find_run_id(
            record, self._log_state, None if self._is_in_list else self._path
        )
        self._run_id = str(
            run_id or self._run_id or f"{self._path} {next(self._transcript_indexes)}"
        )
        for log_record in [*(leading[2] for leading in self._leading_records), record]:
            self._run_collector.add_record(log_format, self._run_id, str(self._path), log_record)
        self._leading_records.clear()


def _is_conversation(value: list[Any]) -> bool:
    first = value[0] if value else None
    return isinstance(first, dict) and "role" in first and "messages" not in first


def _list_envelope_members(document: Record) -> list[tuple[str, Any]]:
    """Return the keys of `document` that hold records, each with its value."""
    return [
        (key, member)
        for key in _ENVELOPE_KEYS
        if isinstance(member := document.get(key), SpilledList)
        or (isinstance(member, dict) and key in ("data", "trace"))
        or (isinstance(member, list) and member and isinstance(member[0], dict | list))
    ][:1]


def _unwrap_request(document: Record) -> Record:
    for key in _WRAPPER_KEYS:
        if isinstance(inner := document.get(key), dict) and inner.keys() & _OTLP_LIST_KEYS:
            document = inner
    return document


def _list_signals(document: Record) -> list[Signal]:
    return [
        signal
        for signal in _SIGNALS
        if not document.keys().isdisjoint(_LIST_KEYS_BY_SIGNAL[signal][0])
    ]


def _is_resource_spans(document: Record) -> bool:
    return not document.keys().isdisjoint(_LIST_KEYS_BY_SIGNAL["traces"][1])


def _is_otlp(document: Record) -> bool:
    """Return whether `document` is OTLP or Jaeger's JSON, or is valid there and has no spans."""
    document = _unwrap_request(document)
    return bool(
        _list_signals(document)
        or _is_resource_spans(document)
        or _is_jaeger(document)
        # The Collector's file exporter may write metrics, and empty requests, to the same file.
        or "resourceMetrics" in document
        or not document
        or document.get("data") == []
    )


def _convert_otlp(document: Record) -> Iterator[Request]:
    document = _unwrap_request(document)
    if signals := _list_signals(document):
        for signal in signals:
            yield signal, json_encoding.from_document(signal, document)
    elif _is_resource_spans(document):
        yield "traces", json_encoding.from_document("traces", {"resourceSpans": [document]})
    elif _is_jaeger(document):
        yield "traces", json_encoding.from_document("traces", jaeger.to_otlp(document))


def _is_jaeger(document: Record) -> bool:
    return "spans" in document and bool({"traceID", "processes"} & {*document})
