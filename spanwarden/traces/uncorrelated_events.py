"""Finds the log events that may record a tool call but have no trace id.

No rule can check such a call, so the daemon and the file commands reject these events. Other log
records outside a trace are normal, and are ignored.
"""

from collections import Counter

from spanwarden.traces.model import UncorrelatedEvents
from spanwarden.traces.normalization.attributes import get_attribute_text
from spanwarden.traces.normalization.events import get_log_event_name, may_record_call
from spanwarden.traces.otlp.protobuf import DecodedBatch, RequestSummary
from spanwarden.util.formatting import truncate_text


def summarize_batch(batch: DecodedBatch) -> RequestSummary:
    """Return the summary of `batch`, in which its uncorrelated events count as rejected."""
    summary = batch.to_summary()
    if events := find_uncorrelated_events(batch):
        rejected_count = sum(item.event_count for item in events)
        return summary._replace(rejected_count=rejected_count, rejected_events=events)
    return summary


def find_uncorrelated_events(batch: DecodedBatch) -> list[UncorrelatedEvents]:
    """Return the uncorrelated events of `batch`, with one item for each service and event name."""
    counts: Counter[tuple[str | None, str]] = Counter()
    for resource, record in batch.untraced_records:
        # The JSON decoder replaces a malformed record with an empty one.
        if may_record_call(name := get_log_event_name(record), record) or not record.ByteSize():
            counts[get_attribute_text(resource.attributes, "service.name"), name] += 1
    return [
        UncorrelatedEvents(service and truncate_text(service, 200), name, count)
        for (service, name), count in counts.items()
    ]
