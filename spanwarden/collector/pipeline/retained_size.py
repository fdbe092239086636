"""Releases the content that the spans of a trace repeat, and measures what they retain."""

import msgspec

from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole

SPAN_OVERHEAD_BYTES = 600
_MESSAGE_OVERHEAD_BYTES = 100


class SpanCompactor:
    """Reduces each history of one trace to its last turn, and shares equal content."""

    __slots__ = ("_definitions_by_json", "_shared_bytes", "_texts")

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._definitions_by_json: dict[bytes, dict[str, object]] = {}
        self._shared_bytes = 0

    def compact_span(self, span: NormalizedSpan) -> int:
        """Compact `span` in place, and return the bytes that it adds to its trace.

        Never raises: an error is recorded in `span.read_error`.
        """
        initial_shared_bytes = self._shared_bytes
        try:
            own_bytes = self._compact_fields(span)
        except Exception as error:  # noqa: BLE001 - one span must not stop the rest
            span.read_error = f"span {span.span_id.hex()} raised {type(error).__name__}"
            span.inputs = span.history = None
            own_bytes = 0
        return SPAN_OVERHEAD_BYTES + own_bytes + self._shared_bytes - initial_shared_bytes

    def _compact_fields(self, span: NormalizedSpan) -> int:
        """Compact `span`, and return the size of the content that it does not share."""
        own_bytes = 0
        if span.role is SpanRole.MODEL or span.history is not None or not span.is_span:
            span.get_latest_input()
        if isinstance(span.history, list):
            own_bytes += sum(map(self._compact_message, span.history))
        if span.output_items:
            own_bytes += sum(map(self._compact_message, span.output_items))
        if span.context_text:
            span.context_text = self._intern_text(span.context_text)
        if definitions := span.tool_definitions:
            key = _encode_value(definitions)
            if key not in self._definitions_by_json:
                self._shared_bytes += 2 * len(key)
            span.tool_definitions = self._definitions_by_json.setdefault(key, definitions)
        own_bytes += sum(len(text) for text in (span.inputs, span.outputs, span.error) if text)
        values = span.args, span.attrs, span.labels, span.evaluations
        return own_bytes + sum(len(_encode_value(value)) for value in values if value)

    def _compact_message(self, item: MessageItem) -> int:
        if item.text:
            item.text = self._intern_text(item.text)
        if isinstance(item.args, str):
            item.args = self._intern_text(item.args)
        elif item.args:
            return _MESSAGE_OVERHEAD_BYTES + len(_encode_value(item.args))
        return _MESSAGE_OVERHEAD_BYTES

    def _intern_text(self, text: str) -> str:
        if text not in self._texts:
            self._shared_bytes += len(text)
        return self._texts.setdefault(text, text)


def _encode_value(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeError, RecursionError:
        return ascii(value).encode()
