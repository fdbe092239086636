"""Indexes the spans of a trace in one pass, so that later stages can skip absent features."""

from collections.abc import Collection
from operator import attrgetter

from msgspec import Struct

from spanwarden.traces.denials import DenialRecord
from spanwarden.traces.model import Evaluation
from spanwarden.traces.normalization.span import (
    NormalizedSpan,
    SpanOrigin,
    SpanRole,
)

_SORT_KEY = attrgetter("start", "end", "span_id")


class SpanIndex(Struct, gc=False):
    """The spans of one trace, partitioned by role. Every list is sorted by start time."""

    spans: list[NormalizedSpan]
    events: list[NormalizedSpan]
    tools: list[NormalizedSpan]
    models: list[NormalizedSpan]
    agents: list[NormalizedSpan]
    other_spans: list[NormalizedSpan]
    """The spans of the remaining roles, except `SpanRole.OTHER`."""
    parent_ids: set[bytes]
    dialects: set[str | None]
    origins: list[SpanOrigin]
    """The origins of the spans that have a role, possibly with duplicates."""
    evaluations: list[Evaluation]
    unrecognized_spans: list[NormalizedSpan]
    approval_spans: list[NormalizedSpan] = []
    denials: list[DenialRecord] = []
    embedded_calls: list[NormalizedSpan] = []
    end: int = 0
    root: NormalizedSpan | None = None
    session_id: str | None = None
    user_ids: list[str] = []
    """The user ids of the spans and then of their resources, with duplicates."""
    resources: list[SpanOrigin] = []
    """The origin at each change of resource or remote parent; only one in a single process."""
    has_interrupt: bool = False
    has_masks: bool = False
    has_dropped_attributes: bool = False
    read_error: str | None = None

    def is_flat(self) -> bool:
        """Return whether only the root span has children, which is the common case."""
        return (
            self.root is not None
            and len(self.parent_ids) == 2
            and self.root.span_id in self.parent_ids
        )


def build_span_index(records: Collection[NormalizedSpan]) -> SpanIndex:
    span_index = SpanIndex([], [], [], [], [], [], set(), set(), [], [], [])
    spans, parent_ids = span_index.spans, span_index.parent_ids
    tools, models = span_index.tools, span_index.models
    end, origin, dialect, session_id, user_id = 0, None, None, None, None
    resources, last_origin = span_index.resources, None
    model_role, tool_role = SpanRole.MODEL, SpanRole.TOOL
    for span in sorted(records, key=_SORT_KEY):
        if (
            span.evaluations
            or span.read_error
            or span.masks
            or span.unrecognized
            or span.approvals
            or span.denials
            or span.has_dropped_attributes
            or not span.parent_id
        ):
            _record_uncommon_fields(span_index, span)
        if not span.is_span:
            span_index.events.append(span)
            continue
        spans.append(span)
        parent_ids.add(span.parent_id)
        if span.end > end:
            end = span.end
        session_id = session_id or span.session_id
        if span.user_id != user_id and span.user_id:
            span_index.user_ids.append(user_id := span.user_id)
        if span.origin is not last_origin or span.has_remote_parent:
            last_origin = span.origin
            _record_resource(resources, span)
        if span.dialect is not dialect:
            span_index.dialects.add(dialect := span.dialect)
        if (role := span.role) is model_role:
            models.append(span)
        elif role is tool_role:
            tools.append(span)
        elif role is SpanRole.OTHER:
            continue
        else:
            (span_index.agents if role is SpanRole.AGENT else span_index.other_spans).append(span)
        if span.origin is not origin:
            span_index.origins.append(origin := span.origin)
    for origin in resources:
        if origin.user_id:
            span_index.user_ids.append(origin.user_id)
    span_index.end, span_index.session_id = end, session_id
    return span_index


def _record_resource(resources: list[SpanOrigin], span: NormalizedSpan) -> None:
    origin = span.origin
    if (
        not resources
        or span.has_remote_parent
        or origin.resource_hash != resources[-1].resource_hash
    ):
        resources.append(origin)


def _record_uncommon_fields(span_index: SpanIndex, span: NormalizedSpan) -> None:
    span_index.evaluations += span.evaluations
    span_index.read_error = span_index.read_error or span.read_error
    if span.unrecognized and span.is_span:
        span_index.unrecognized_spans.append(span)
        span_index.embedded_calls += span.embedded_calls
    span_index.has_masks |= bool(span.masks)
    if span.approvals and span.is_span:
        span_index.approval_spans.append(span)
    span_index.denials += span.denials
    span_index.has_interrupt |= span.is_interrupted
    span_index.has_dropped_attributes |= span.has_dropped_attributes
    if not span.parent_id and span_index.root is None:
        span_index.root = span
