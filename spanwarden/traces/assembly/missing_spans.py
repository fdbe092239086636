"""Finds the spans that other spans name as their parent, but that the trace lacks."""

from collections import defaultdict

from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.assembly.span_index import SpanIndex
from spanwarden.traces.model import UnreadCall
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.otlp.protobuf import ZERO_SPAN_ID


def find_missing_spans(span_index: SpanIndex, ancestries: AncestryBySpanId) -> list[UnreadCall]:
    """Return a possible call for each missing parent span, over the time range of its children.

    Without a root, a missing parent may be the root or a remote caller. It then counts only if
    its children are local, and the children of another missing parent run before and after them.
    """
    parent_ids = span_index.parent_ids.difference(ancestries)
    parent_ids -= {b"", ZERO_SPAN_ID}  # the latter is on a log event that names no span
    root = span_index.root
    if len(parent_ids) < (1 if root else 2):
        return []
    children_by_parent_id = defaultdict(list)
    latest_call_end = 0
    for span in span_index.spans:
        if span.parent_id in parent_ids and not (
            root and _is_accounted_for(span, root, latest_call_end)
        ):
            children_by_parent_id[span.parent_id].append(span)
        if span.role in (SpanRole.TOOL, SpanRole.MODEL):
            latest_call_end = max(latest_call_end, span.end)
    missing_spans, enclosing_end = [], 0
    for parent_id, children in children_by_parent_id.items():
        first_child, end = children[0], max(child.end for child in children)
        if root or (end < enclosing_end and not first_child.has_remote_parent):
            missing_spans.append(
                UnreadCall(
                    f"a missing span ({parent_id.hex()})",
                    first_child.start,
                    end,
                    arrived=min(child.arrival_time for child in children),
                    is_missing_span=True,
                )
            )
        enclosing_end = max(enclosing_end, end)
    return missing_spans


def _is_accounted_for(orphan: NormalizedSpan, root: NormalizedSpan, latest_call_end: int) -> bool:
    """Return whether the missing parent of `orphan` belongs to a call that the trace shows.

    That parent is the client of a tool's server span, or a proxy that a received call went through.
    `latest_call_end` covers the calls that started before `orphan`.
    """
    if orphan.role is SpanRole.TOOL and orphan.protocol:
        return True
    return orphan.is_remote_from(root) and orphan.end <= latest_call_end
