"""Mutable access to the parts of an OTLP request that can hold a secret."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from spanwarden.redaction.secret_keys import KIND_BY_KEY
from spanwarden.traces.model import MASKS_ATTRIBUTE
from spanwarden.traces.otlp import protobuf as otlp


class TextField(NamedTuple):
    """A string, bytes or integer field of a protobuf message, under the attribute `key`."""

    message: Any
    name: str
    key: str
    text: bytes

    def set_text(self, text: bytes) -> None:
        if self.name == "int_value":
            self.message.int_value = max(-(2**63), min(int(text), 2**63 - 1))
        else:
            value = text if self.name == "bytes_value" else text.decode(errors="replace")
            setattr(self.message, self.name, value)


def parse_without_unknown_fields(signal: otlp.Signal, payload: bytes) -> Any:
    """Return the request `payload` without its unknown fields, which cannot be masked."""
    request = otlp.parse_request(signal, payload)
    byte_count = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() == byte_count:
        return request
    # An attribute with an unknown field is itself parsed as one, and must be kept.
    request = otlp.parse_request(signal, payload)
    messages = [request]
    while messages:
        if "attributes" in (message := messages.pop()).DESCRIPTOR.fields_by_name:
            otlp.restore_attributes(message)
        for field, value in message.ListFields():
            if field.message_type is not None and field.name != "attributes":
                messages += value if field.is_repeated else [value]
    request.DiscardUnknownFields()
    return request


def group_messages(signal: otlp.Signal, request: Any) -> dict[bytes, list[Any]]:
    """Return the records of `request` by trace id, and its resources and scopes under `b""`."""
    messages_by_trace: dict[bytes, list[Any]] = defaultdict(list)
    for container in list_containers(signal, request):
        messages_by_trace[b""].append(getattr(container, "scope", None) or container.resource)
    for _, _, records in otlp.list_scopes(signal, request):
        for record in records:
            messages_by_trace[record.trace_id].append(record)
    return messages_by_trace


def list_containers(signal: otlp.Signal, request: Any) -> list[Any]:
    """Return the messages of `request` that hold a resource or a scope, and a schema URL."""
    suffix = "spans" if signal == "traces" else "logs"
    groups = getattr(request, f"resource_{suffix}")
    return [*groups, *(scope for group in groups for scope in getattr(group, f"scope_{suffix}"))]


def list_attributes(message: Any) -> list[tuple[str, Any]]:
    """Return the keys and values of the attributes of `message`, or of a `KeyValue` itself."""
    if message.DESCRIPTOR.name == "KeyValue":
        return [(otlp.decode_string(message.key), message.value)]
    if "attributes" not in message.DESCRIPTOR.fields_by_name:
        return []
    attributes = message.attributes
    if bytes in map(type, keys := list(attributes)):
        _drop_invalid_keys(attributes)
        keys = list(attributes)
    return [(key, attributes[key]) for key in keys]


def iter_text_fields(
    message: Any,
    is_relevant: Callable[[bytes], bool],
    select_attributes: Callable[[Any], list[tuple[str, Any]]],
    key: str = "",
) -> Iterator[TextField]:
    """Yield the fields under `message` that `is_relevant` accepts or whose key names a secret.

    Of each message's attributes, only those that `select_attributes` returns are visited.
    """
    for name, value in select_attributes(message):
        if name != MASKS_ATTRIBUTE and (
            KIND_BY_KEY[name] or is_relevant(value.SerializeToString())
        ):
            yield from iter_text_fields(value, is_relevant, select_attributes, name)
    is_secret_key = KIND_BY_KEY[key] is not None
    for field, value in () if message.DESCRIPTOR.name == "KeyValue" else message.ListFields():
        if field.message_type is not None and field.name != "attributes":
            option = ""
            for child in value if field.is_repeated else [value]:
                if option or is_secret_key or is_relevant(child.SerializeToString()):
                    yield from iter_text_fields(
                        child, is_relevant, select_attributes, option or key
                    )
                option = _get_secret_option(child)
        elif field.name == "int_value" and is_secret_key:
            yield TextField(message, field.name, key, b"%d" % value)
        elif field.name == "bytes_value" or (
            field.type == field.TYPE_STRING and not field.is_repeated
        ):
            text = value.encode() if isinstance(value, str) else value
            if is_secret_key or is_relevant(text):
                field_key = key or ("name" if field.name.endswith("name") else "")
                yield TextField(message, field.name, field_key, text)


def _get_secret_option(message: Any) -> str:
    """Return the item `message` of a command line if it is an option such as `--password`."""
    text = otlp.decode_string(getattr(message, "string_value", ""))
    return text if text.startswith("--") and "=" not in text and KIND_BY_KEY[text] else ""


def _drop_invalid_keys(attributes: Any) -> None:
    """Remove the keys that are not UTF-8, which the protobuf runtime cannot look up."""
    valid_values = {key: copy.copy(attributes[key]) for key in attributes if isinstance(key, str)}
    attributes.clear()
    for key, value in valid_values.items():
        attributes[key].CopyFrom(value)
