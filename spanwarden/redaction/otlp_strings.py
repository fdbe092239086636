"""Lists every string of an OTLP request, without visiting its spans one by one.

The messages are redeclared so that the protobuf runtime merges all those of a repeated field into
one, whose string fields are repeated instead.
"""

from functools import cache
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto
from google.protobuf.unknown_fields import UnknownFieldSet

from spanwarden.traces.otlp.protobuf import Signal, derive_request_classes


def list_strings(signal: Signal, payload: bytes) -> list[bytes] | None:
    """Return the keys, strings and bytes of the valid request `payload`, in any order.

    Return `None` if it has an unknown field, which may hold more.
    """
    strings: list[bytes] = []
    messages = [_get_request_classes()[signal].FromString(payload)]
    while messages:
        if len(UnknownFieldSet(message := messages.pop())):
            return None
        for field, value in message.ListFields():
            if field.message_type is not None:
                messages.append(value)
            elif field.type == field.TYPE_BYTES:
                strings += value[:]
    return strings


@cache
def _get_request_classes() -> dict[Signal, Any]:
    return derive_request_classes(_merge_repeated_messages)


def _merge_repeated_messages(message: DescriptorProto, _name: str) -> None:
    del message.oneof_decl[:]
    for field in message.field:
        field.ClearField("oneof_index")
        if field.type == field.TYPE_MESSAGE:
            field.label = field.LABEL_OPTIONAL
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            field.type, field.label = field.TYPE_BYTES, field.LABEL_REPEATED
