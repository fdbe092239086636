"""Partial OTLP schemas that extract span signatures from a serialized request.

A span's signature is its attribute keys and rarely set fields, as one byte string. An
instrumentation sends few distinct signatures, so each is parsed once. The protobuf runtime extracts
them for an entire request in half the time that it takes to list each span's keys.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SINGULAR, _REPEATED = _Field.LABEL_OPTIONAL, _Field.LABEL_REPEATED

# Projections of OTLP by field number. A repeated field declared as singular is merged.
_PROJECTIONS: dict[str, dict[str, tuple[int, Any, Any]]] = {
    "Request": {"resources": (1, _SINGULAR, "Resource")},
    "Resource": {"scopes": (2, _SINGULAR, "Scope")},
    "Scope": {"spans": (2, _REPEATED, "Signature")},
    "Signature": {
        "attributes": (9, _SINGULAR, "Keys"),
        "dropped_attributes": (10, _SINGULAR, _Field.TYPE_UINT32),
        "events": (11, _SINGULAR, "Present"),
        "dropped_events": (12, _SINGULAR, _Field.TYPE_UINT32),
        "status": (15, _SINGULAR, "Status"),
        "flags": (16, _SINGULAR, _Field.TYPE_FIXED32),
    },
    "Keys": {"keys": (1, _REPEATED, _Field.TYPE_STRING)},
    "Present": {},
    "Status": {"code": (3, _SINGULAR, _Field.TYPE_INT32)},
    "Encoded": {"signatures": (2, _REPEATED, _Field.TYPE_BYTES)},
}


def extract_span_signatures(payload: bytes) -> list[bytes]:
    """Return the signature of each span in the export request `payload`, in order."""
    scope = _Request.FromString(payload).resources.scopes
    if not scope.spans:
        return []
    scope.DiscardUnknownFields()
    signatures: list[bytes] = _Encoded.FromString(scope.SerializeToString()).signatures[:]
    return signatures


def _build_message_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="projections.proto", syntax="proto2")
    for name, fields in _PROJECTIONS.items():
        message = file.message_type.add(name=name)
        for field, (number, label, field_type) in fields.items():
            type_options: Any = (
                {"type_name": field_type} if isinstance(field_type, str) else {"type": field_type}
            )
            message.field.add(name=field, number=number, label=label, **type_options)
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


_Request, _Encoded, SpanSignature = _build_message_classes("Request", "Encoded", "Signature")
