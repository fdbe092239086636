"""Decodes and filters OTLP protobuf requests, with attribute lookup that copies nothing.

`repeated KeyValue` has the wire format of `map<string, AnyValue>`. Declaring it as a map makes the
protobuf runtime build the hash table in C. Read it with `.get`: indexing inserts the key.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from spanwarden.errors import InputError
from spanwarden.traces.model import UncorrelatedEvents
from spanwarden.traces.otlp.projections import extract_span_signatures

Signal = Literal["traces", "logs"]

MAX_REQUEST_BYTES = 64 * 2**20

_Field = descriptor_pb2.FieldDescriptorProto
VERDICT_SCOPE_NAME = "spanwarden.verdicts"
"""The instrumentation scope of the log events that `export_verdicts` sends."""

_ZERO_TRACE_ID = bytes(16)
ZERO_SPAN_ID = bytes(8)


class ScopeRecords(NamedTuple):
    """Spans or log records from one instrumentation scope of one process."""

    resource: Any
    scope: Any
    records: list[tuple[bytes, bytes, bytes, Any]]
    """The trace id, span id, span signature and protobuf message of each record."""


class RequestSummary(NamedTuple):
    """The record counts and trace ids that are needed to acknowledge a request."""

    accepted_count: int
    rejected_count: int
    trace_ids: dict[bytes, None]
    rejected_events: Sequence[UncorrelatedEvents] = ()
    """What `rejected_count` counts in a request of logs."""


class FileLocation(NamedTuple):
    """Where a request can be read again: it is `prefix` and then `size` bytes of the file."""

    path: str
    prefix: bytes
    offset: int
    size: int


class DecodedBatch(NamedTuple):
    """One decoded export request."""

    signal: Signal
    groups: list[ScopeRecords]
    accepted_count: int
    rejected_count: int
    """The number of spans that were dropped because of an invalid id."""
    untraced_records: Sequence[tuple[Any, Any]] = ()
    """The resource and the message of each log record without a valid trace id."""
    location: FileLocation | None = None

    def to_summary(self) -> RequestSummary:
        unique_trace_ids = {record[0]: None for group in self.groups for record in group.records}
        return RequestSummary(self.accepted_count, self.rejected_count, unique_trace_ids)


def decode_request(signal: Signal, payload: bytes) -> DecodedBatch:
    """Return the records in `payload` that have valid ids, grouped by scope.

    Raise `InputError` if `payload` is not an export request of `signal`.
    """
    if signal == "logs":
        return _decode_logs(list_scopes(signal, parse_request(signal, payload)))
    groups = []
    accepted_count = rejected_count = 0
    with _translate_decode_error(signal):
        signatures = iter(extract_span_signatures(payload))
    # Parsing second reuses the memory that the signatures' parse has freed.
    for resource, scope, items in list_scopes(signal, parse_request(signal, payload)):
        records = [
            (trace_id, span_id, signature, item)
            for item, signature in zip(items[:], signatures, strict=False)
            if len(trace_id := item.trace_id) == 16
            and len(span_id := item.span_id) == 8
            and trace_id != _ZERO_TRACE_ID
            and span_id != ZERO_SPAN_ID
        ]
        accepted_count += len(records)
        rejected_count += len(items) - len(records)
        if records:
            groups.append(ScopeRecords(resource, scope, records))
    return DecodedBatch(signal, groups, accepted_count, rejected_count)


def _decode_logs(scopes: list[tuple[Any, Any, Any]]) -> DecodedBatch:
    """Return the log records in `scopes`. One without a span id gets `ZERO_SPAN_ID`.

    Exported verdicts are dropped, since they would change their trace and be exported again.
    """
    groups, untraced_records = [], []
    for resource, scope, items in scopes:
        if decode_string(scope.name) == VERDICT_SCOPE_NAME:
            continue
        records = []
        for item in items[:]:
            if len(trace_id := item.trace_id) == 16 and trace_id != _ZERO_TRACE_ID:
                records.append((trace_id, item.span_id or ZERO_SPAN_ID, b"", item))
            else:
                untraced_records.append((resource, item))
        if records:
            groups.append(ScopeRecords(resource, scope, records))
    accepted_count = sum(len(group.records) for group in groups)
    return DecodedBatch("logs", groups, accepted_count, 0, untraced_records)


def parse_request(signal: Signal, payload: bytes) -> Any:
    """Return `payload` as a protobuf message whose `attributes` fields are maps."""
    with _translate_decode_error(signal):
        return REQUEST_CLASSES[signal].FromString(payload)


@contextmanager
def _translate_decode_error(signal: Signal) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise InputError(f"not an OTLP protobuf export of {signal}") from error


def list_scopes(signal: Signal, request: Any) -> list[tuple[Any, Any, Any]]:
    """Return each resource and scope of `request`, with its spans or log records."""
    if signal == "traces":
        return [
            (r.resource, s.scope, s.spans) for r in request.resource_spans for s in r.scope_spans
        ]
    return [
        (r.resource, s.scope, s.log_records) for r in request.resource_logs for s in r.scope_logs
    ]


def select_traces(signal: Signal, payload: bytes, predicate: Callable[[bytes], bool]) -> bytes:
    """Return `payload` with only the spans or log records whose trace id satisfies `predicate`."""
    request = parse_request(signal, payload)
    field = "spans" if signal == "traces" else "logs"
    filtered_request, dropped_any = REQUEST_CLASSES[signal](), False
    for group in getattr(request, f"resource_{field}"):
        has_selected_items = False
        for scope in getattr(group, f"scope_{field}"):
            items = scope.spans if signal == "traces" else scope.log_records
            selected_items = [item for item in items if predicate(item.trace_id)]
            dropped_any |= len(selected_items) < len(items)
            del items[:]
            items.extend(selected_items)
            has_selected_items |= bool(selected_items)
        if has_selected_items:
            getattr(filtered_request, f"resource_{field}").append(group)
    return bytes(filtered_request.SerializeToString()) if dropped_any else payload


def restore_attributes(message: Any) -> None:
    """Add to `message.attributes` the entries that were parsed as unknown fields.

    The runtime excludes a `KeyValue` from the map if it has any field other than key and value.
    """
    unknown_fields: Any = UnknownFieldSet(message)
    if not unknown_fields:
        return
    field_number = message.DESCRIPTOR.fields_by_name["attributes"].number
    for unknown_field in unknown_fields:
        if unknown_field.field_number == field_number and isinstance(unknown_field.data, bytes):
            entry = message.attributes.GetEntryClass().FromString(unknown_field.data)
            if isinstance(entry.key, str):
                message.attributes[entry.key].CopyFrom(entry.value)


def decode_string(value: str | bytes) -> str:
    """Return the string field `value` as text; the runtime returns invalid UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def decode_any_value(value: Any) -> Any:
    """Return the `AnyValue` `value` as JSON-compatible Python data."""
    field = value.WhichOneof("value")
    if field == "string_value" and type(text := value.string_value) is str:
        return text
    if field == "kvlist_value":
        return {
            key if type(key := item.key) is str else decode_string(key): decode_any_value(
                item.value
            )
            for item in value.kvlist_value.values[:]
        }
    if field == "array_value":
        return [decode_any_value(item) for item in value.array_value.values[:]]
    if field in ("string_value", "bytes_value"):
        return decode_string(getattr(value, field))
    return None if field is None else getattr(value, field)


def _declare_attributes_as_map(message: descriptor_pb2.DescriptorProto, name: str) -> None:
    for field in message.field:
        if field.name == "attributes":
            entry = message.nested_type.add(name="AttributesEntry", options={"map_entry": True})
            entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
            entry.field.add(
                name="value",
                number=2,
                type=_Field.TYPE_MESSAGE,
                type_name=field.type_name.replace("KeyValue", "AnyValue"),
            )
            field.type_name = f"{name}.AttributesEntry"


def derive_request_classes(
    edit_message: Callable[[descriptor_pb2.DescriptorProto, str], None],
) -> dict[Signal, Any]:
    """Return the OTLP request classes, after `edit_message` has changed each message declaration.

    It also receives the message's full name.
    """
    pool: Any = descriptor_pool.DescriptorPool()

    def edit_messages(messages: Any, scope: str) -> None:
        for message in messages:
            edit_messages(message.nested_type, name := f"{scope}.{message.name}")
            edit_message(message, name)

    @cache
    def add_file(file: Any) -> None:
        for dependency in file.dependencies:
            add_file(dependency)
        proto = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        # proto2 does not validate UTF-8, so one invalid string cannot fail the entire batch.
        proto.syntax = "proto2"
        edit_messages(proto.message_type, f".{proto.package}")
        pool.Add(proto)

    def derive_class(request: Any) -> Any:
        add_file(request.DESCRIPTOR.file)
        descriptor = pool.FindMessageTypeByName(request.DESCRIPTOR.full_name)
        return message_factory.GetMessageClass(descriptor)

    return {
        "traces": derive_class(trace_service_pb2.ExportTraceServiceRequest),
        "logs": derive_class(logs_service_pb2.ExportLogsServiceRequest),
    }


REQUEST_CLASSES = derive_request_classes(_declare_attributes_as_map)
RESOURCE_CLASS = type(REQUEST_CLASSES["traces"]().resource_spans.add().resource)
SPAN_CLASS = type(REQUEST_CLASSES["traces"]().resource_spans.add().scope_spans.add().spans.add())
