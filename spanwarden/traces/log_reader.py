"""Converts log records to the normalized events that assembly joins to their spans."""

import hashlib
from collections.abc import Iterable
from typing import Any

from spanwarden.traces.dialects import agentcore
from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.model import MASKS_ATTRIBUTE, MAX_TIMESTAMP, ExtractionOptions
from spanwarden.traces.normalization import events
from spanwarden.traces.normalization.attributes import read_masks
from spanwarden.traces.normalization.messages.items import ASSISTANT_KINDS, MessageItem
from spanwarden.traces.normalization.span import NormalizedSpan, SpanOrigin
from spanwarden.traces.otlp import protobuf as otlp


class LogReader:
    """Reads GenAI events and the events of `dialects`, and ignores other log records."""

    def __init__(self, dialects: Iterable[Dialect], options: ExtractionOptions) -> None:
        self._options = options
        self._readers_by_name = {
            name: read for dialect in dialects for name, read in dialect.log_readers.items()
        }

    def read_records(
        self, group: otlp.ScopeRecords, origin: SpanOrigin, arrival_time: float
    ) -> list[NormalizedSpan]:
        """Return the events in `group`, without the messages before each span's last turn.

        A model call repeats the conversation as one event for each message. The message just before
        its last assistant turn is kept without content, which separates that turn from older ones.
        """
        spans = []
        # The spans whose last assistant turn was reached, and those for which it was passed.
        reached_keys, passed_keys = set(), set()
        for timestamp, index, trace_id, span_id, record in _sort_newest_first(group):
            name = events.get_log_event_name(record)
            role, span_key = events.ROLE_BY_EVENT.get(name), (trace_id, span_id)
            is_content = name == origin.scope and record.body.HasField("kvlist_value")
            if role:
                if span_key in passed_keys:
                    continue
            elif not (
                name in self._readers_by_name or is_content or events.is_relevant_event(name)
            ):
                continue
            otlp.restore_attributes(record)
            content = record.SerializeToString(deterministic=True)
            content_hash = hashlib.blake2b(content, digest_size=16).digest()
            span = NormalizedSpan(
                trace_id, content_hash, span_id, timestamp, index, origin, arrival_time
            )
            span.is_span = False
            spans.append(span)
            if role in ("user", "tool") and span_key in reached_keys:
                span.history = [MessageItem("user")]
                passed_keys.add(span_key)
                continue
            self._read_content(span, name, record, is_content)
            if role == "assistant" and any(
                item.kind in ASSISTANT_KINDS for item in span.get_latest_input()
            ):
                reached_keys.add(span_key)
        return spans[::-1]

    def _read_content(self, span: NormalizedSpan, name: str, record: Any, is_content: bool) -> None:
        try:
            if MASKS_ATTRIBUTE in record.attributes:
                span.masks = read_masks(record.attributes)
            if read_event := self._readers_by_name.get(name):
                read_event(span, record.attributes)
            elif is_content:
                agentcore.read_content_record(span, record)
            else:
                events.read_log_event(span, name, record, self._options)
        except Exception as error:  # noqa: BLE001 - one event must not stop the rest
            span.read_error = f"a {name} event raised {type(error).__name__}"


def _sort_newest_first(group: otlp.ScopeRecords) -> list[tuple[int, int, bytes, bytes, Any]]:
    """Return the timestamp, index, trace id, span id and message of each record in `group`."""
    records = [
        (
            min(record.time_unix_nano or record.observed_time_unix_nano, MAX_TIMESTAMP),
            index,
            trace_id,
            span_id,
            record,
        )
        for index, (trace_id, span_id, _, record) in enumerate(group.records)
    ]
    return sorted(records, reverse=True)
