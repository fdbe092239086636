"""Converts OTLP requests to normalized spans, and the spans of a trace to a `Trajectory`."""

import re
import zlib
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from spanwarden.traces.assembly.trajectory import build_trajectory, build_unreadable_trajectory
from spanwarden.traces.denials import DenialLookup, split_denied_calls
from spanwarden.traces.dialects import discover_dialects, genai
from spanwarden.traces.dialects.base import Dialect
from spanwarden.traces.dialects.instrumentations import find_instrumentation
from spanwarden.traces.dialects.mapped import build_mapped_dialect
from spanwarden.traces.dialects.transcript import MISSING_RESULT_ATTRIBUTE
from spanwarden.traces.extraction import LABEL_PREFIX, ExtractionPlan, SpanLayout
from spanwarden.traces.log_reader import LogReader
from spanwarden.traces.model import (
    HISTORY_KEY_PREFIXES,
    MAX_TIMESTAMP,
    ExtractionOptions,
    Trajectory,
)
from spanwarden.traces.normalization import approvals, events
from spanwarden.traces.normalization import attributes as attribute_values
from spanwarden.traces.normalization.context_sources import (
    read_attribute_prompt,
    read_request_prompts,
    read_retrieved_text,
)
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.model_output import (
    parse_model_output,
    search_call_marker,
)
from spanwarden.traces.normalization.span import (
    ANSWER_TOOLS,
    NormalizedSpan,
    SpanOrigin,
    SpanRole,
)
from spanwarden.traces.normalization.unrecognized import (
    TOOL_SPAN_NAME,
    TRUNCATED_RESPONSE,
    inspect_span,
    restore_tool_name,
)
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.otlp.protobuf import ZERO_SPAN_ID
from spanwarden.util.bounded_cache import BoundedCache

if TYPE_CHECKING:
    from spanwarden.traces.dialects.mapping_settings import SpanMapping

_KIND_SERVER = 2
_MAX_CACHED_ORIGINS = 256
_MAX_ORIGIN_KEY_LENGTH = 2**15
_MAX_SIGNATURE_BYTES = 2**14
_PROMPTED_ROLES = (SpanRole.MODEL, SpanRole.AGENT)
_INTERNAL_TOOL_NAMES = {"(merged tools)", "(merged)", *ANSWER_TOOLS}
_DEFAULT_DIALECT = Dialect(name="", markers=(), rank=0, is_fallback=True)
# Frameworks raise these to wait for user approval or to transfer control.
_is_interrupt_error = re.compile(
    r"(?:[\w.]*\.)?(?:GraphInterrupt|NodeInterrupt|InterruptException|ApprovalRequired)\b"
    r"|\(?Interrupt\(value="
).match
_REJECTION_ERROR = "was manually rejected by user"
_is_control_flow_error = re.compile(r"(?:[\w.]*\.)?ParentCommand\b").match


class TraceReader:
    """Normalizes spans with the built-in dialects and `mapping`, and assembles trajectories."""

    def __init__(
        self,
        mapping: SpanMapping | None = None,
        options: ExtractionOptions = ExtractionOptions(),  # noqa: B008
        find_denial: DenialLookup | None = None,
    ) -> None:
        self._find_denial = find_denial
        self.mapping = mapping
        self.options = options
        mapped_dialects = () if mapping is None else (build_mapped_dialect(mapping),)
        self._dialects = (*mapped_dialects, *discover_dialects())
        self._layouts_by_signature = BoundedCache(
            partial(SpanLayout, dialects=self._dialects, mapped_dialects=mapped_dialects),
            max_key_length=_MAX_SIGNATURE_BYTES,
        )
        # Small requests repeat their origin, which costs more to decode than their spans.
        self._origins = BoundedCache(_decode_origin, _MAX_CACHED_ORIGINS, _MAX_ORIGIN_KEY_LENGTH)
        self._span_name_prefixes = tuple(
            dialect.prefix for dialect in self._dialects if dialect.prefix
        )
        self._dialects_by_instrumentation: dict[str | None, Dialect] = {
            each.name: each for each in self._dialects if each.prefix or each.owns_scope
        }
        self._log_reader = LogReader(self._dialects, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceReader, (self.mapping, self.options, self._find_denial)

    def read_batch(
        self, batch: otlp.DecodedBatch, arrival_time: float = 0.0
    ) -> list[NormalizedSpan]:
        """Return a `NormalizedSpan` for each span or GenAI log event in `batch`.

        Never raises: an error is recorded in the span's `read_error`.
        """
        read_records = self._log_reader.read_records if batch.signal == "logs" else self._read_spans
        spans = []
        for group in batch.groups:
            origin = self._origins[group.resource.SerializeToString(), group.scope.name]
            spans += read_records(group, origin, arrival_time)
        if self.options.sources:
            read_request_prompts(spans)
        return spans

    def assemble_trajectory(self, trace_id: bytes, spans: Collection[NormalizedSpan]) -> Trajectory:
        """Return the trajectory of the distinct `spans` of `trace_id`, given in any order.

        Never raises: an error is recorded in `Trajectory.unreadable`.
        """
        try:
            trace = build_trajectory(trace_id, spans, self.options)
            return split_denied_calls(trace, self._find_denial) if self._find_denial else trace
        except Exception as error:  # noqa: BLE001 - one trace must not stop the rest
            return build_unreadable_trajectory(
                trace_id, spans, f"reading the trace raised {type(error).__name__}"
            )

    def _read_spans(
        self, group: otlp.ScopeRecords, origin: SpanOrigin, arrival_time: float
    ) -> list[NormalizedSpan]:
        spans, layouts = [], self._layouts_by_signature
        scope_dialect = self._dialects_by_instrumentation.get(origin.instrumentation)
        has_optional_fields = self.options.attrs or self.options.definitions
        has_sources = self.options.sources
        model_role, tool_role, other_role = SpanRole.MODEL, SpanRole.TOOL, SpanRole.OTHER
        for trace_id, span_id, signature, otlp_span in group.records:
            start, end = otlp_span.start_time_unix_nano, otlp_span.end_time_unix_nano
            if not 0 < start <= end < MAX_TIMESTAMP:
                start = min(start or end, MAX_TIMESTAMP)
                end = min(max(start, end), MAX_TIMESTAMP)
            parent_id = otlp_span.parent_span_id
            parent_id = b"" if parent_id == ZERO_SPAN_ID else parent_id
            try:
                layout, attributes = layouts[signature], otlp_span.attributes
                if len(attributes) < layout.key_count:
                    otlp.restore_attributes(otlp_span)
                is_outermost = layout.has_remote_parent or not parent_id
                marker_value = attributes[layout.marker].string_value if layout.marker else ""
                plan = layout.plans_by_marker_value[is_outermost].get(marker_value)
                if plan is None or scope_dialect:
                    plan = self._select_plan(
                        otlp_span, layout, marker_value, is_outermost, scope_dialect
                    )
                span = NormalizedSpan(  # Keyword arguments would take measurably longer.
                    trace_id,
                    span_id,
                    parent_id,
                    start,
                    end,
                    origin,
                    arrival_time,
                    0 if plan.is_model else otlp_span.kind,
                    layout.has_remote_parent,
                    plan.role,
                    plan.is_implicit_agent,
                    plan.dialect.name,
                    layout.has_dropped_attributes,
                )
                plan.extract_fields(span, attributes)
                exception = events.read_span_events(span, otlp_span) if layout.has_events else None
                for refine in plan.refiners:
                    refine(span, otlp_span)
                role = span.role
                if layout.has_error_status or span.error is not None or exception:
                    _read_failure(span, otlp_span, layout.has_error_status, exception)
                if role is tool_role:
                    _finalize_tool_span(span, otlp_span)
                elif span.outputs is not None and role is model_role:
                    _finalize_model_span(span, span.outputs)
                elif role is other_role and plan.is_inspected:
                    _finalize_other_span(
                        span, otlp_span, layout, otlp.decode_string(marker_value), has_sources
                    )
                if has_sources and layout.may_have_prompt and role in _PROMPTED_ROLES:
                    read_attribute_prompt(span, otlp_span, layout.prompt_keys, layout.has_events)
                if layout.has_labels and (is_outermost or role is SpanRole.AGENT):
                    span.labels = attribute_values.decode_attributes(attributes, LABEL_PREFIX)
                span.masks = attribute_values.read_masks(attributes) if layout.has_masks else None
                if has_optional_fields:
                    self._read_optional_fields(span, otlp_span, plan.dialect)
            except Exception as error:  # noqa: BLE001 - one span must not stop the rest
                span = NormalizedSpan(
                    trace_id, span_id, parent_id, start, end, origin, arrival_time
                )
                span.read_error = f"span {span_id.hex()} raised {type(error).__name__}"
            spans.append(span)
        return spans

    def _find_plan_without_marker(
        self, otlp_span: Any, layout: SpanLayout
    ) -> ExtractionPlan | None:
        """Return a plan selected by the span name or by fallback key prefixes, if any matches.

        The prefixes identify a span whose marker was dropped by the attribute limit.
        """
        name = otlp.decode_string(otlp_span.name)
        if name.startswith(self._span_name_prefixes) or layout.has_dropped_attributes:
            for dialect in self._dialects:
                if dialect.prefix and dialect.classify and name.startswith(dialect.prefix):
                    return layout.get_plan(dialect, dialect.classify(otlp_span))
                if dialect.fallback_prefixes and layout.has_key_prefix(dialect.fallback_prefixes):
                    return layout.get_plan(dialect, SpanRole.MODEL)
        return None

    def _select_plan(
        self,
        otlp_span: Any,
        layout: SpanLayout,
        marker_value: str,
        is_outermost: bool,
        scope_dialect: Dialect | None,
    ) -> ExtractionPlan:
        dialect = layout.dialect or _DEFAULT_DIALECT
        if scope_dialect and scope_dialect.owns_scope and dialect.name != "mapping":
            dialect = scope_dialect
        role = dialect.roles.get(marker_value)
        is_role_uncertain = role is None and dialect.is_fallback
        if (scope_dialect or is_role_uncertain) and (
            plan := self._find_plan_without_marker(otlp_span, layout)
        ):
            return plan
        if role is None:
            role = dialect.classify(otlp_span) if dialect.classify else SpanRole.OTHER
        if role is SpanRole.CHAIN:
            plan = layout.get_plan(
                dialect, SpanRole.AGENT if is_outermost else SpanRole.OTHER, is_implicit_agent=True
            )
        else:
            plan = layout.get_plan(dialect, role)
        plans = layout.plans_by_marker_value[is_outermost]
        is_static = not (dialect.classify or dialect.is_fallback)
        if marker_value in dialect.roles or (is_static and len(plans) + len(marker_value) < 64):
            plans[marker_value] = plan
        return plan

    def _read_optional_fields(self, span: NormalizedSpan, otlp_span: Any, dialect: Dialect) -> None:
        has_role = span.role is not SpanRole.OTHER
        if self.options.attrs and (has_role or span.has_remote_parent or not span.parent_id):
            omits_history = span.role is SpanRole.MODEL and not self.options.histories
            span.attrs = attribute_values.decode_attributes(
                otlp_span.attributes, "", HISTORY_KEY_PREFIXES if omits_history else ()
            )
        if self.options.definitions and has_role:
            dialect_definitions = (
                dialect.read_tool_definitions(span, otlp_span)
                if dialect.read_tool_definitions
                else None
            )
            span.tool_definitions = dialect_definitions or genai.read_tool_definitions(
                span, otlp_span
            )


def _read_failure(
    span: NormalizedSpan, otlp_span: Any, is_failure: bool, exception: str | None
) -> None:
    """Set `span.error`, unless the error is a framework's interrupt or control flow."""
    message = otlp.decode_string(otlp_span.status.message)
    error_texts = [text for text in (exception, span.error, message) if text]
    if interrupt := next(filter(_is_interrupt_error, error_texts), None):
        span.is_interrupted, span.error = True, None
        span.approvals = span.approvals or approvals.parse_interrupt(interrupt)
    elif span.origin.has_unmarked_interrupts and _REJECTION_ERROR in message:
        span.is_interrupted, span.error = True, None
        span.approvals = (approvals.ApprovalRecord(approved=False),)
    elif any(map(_is_control_flow_error, error_texts)):
        span.error = None
    elif is_failure or span.error is not None:
        span.error = exception or message or span.error or ""


def _finalize_tool_span(span: NormalizedSpan, otlp_span: Any) -> None:
    if span.args is None:
        span.args = attribute_values.parse_arguments(span.inputs)
    if span.name is None:
        span.name = TOOL_SPAN_NAME.sub("", otlp.decode_string(otlp_span.name))
    elif otlp_span.name[-len(span.name) :] != span.name:
        is_named_after_tool = span.dialect in ("openinference", "langsmith")
        span.name = restore_tool_name(span.name, otlp_span.name, is_named_after_tool)
    if span.name in _INTERNAL_TOOL_NAMES and span.dialect != "mapping":
        span.role = SpanRole.INTERNAL_TOOL
    if span.args is not None:
        span.inputs = None
    if span.outputs is not None:
        span.outputs, is_failure = attribute_values.parse_tool_result(span.outputs)
        if is_failure and span.error is None:
            span.error = ""
    elif MISSING_RESULT_ATTRIBUTE in otlp_span.attributes:
        span.is_result_missing = True
    if span.has_remote_parent and span.protocol is None and otlp_span.kind == _KIND_SERVER:
        span.protocol = "remote"


def _finalize_model_span(span: NormalizedSpan, outputs: str) -> None:
    span.outputs = None
    span.output_items = span.output_items or parse_model_output(outputs)
    if span.output_items:
        return
    if search_call_marker(outputs):
        span.requested_tools = True  # the output was not parsed, but contains a tool request
    elif span.requested_tools is None and attribute_values.is_truncated(outputs):
        span.output_items = [
            MessageItem("unrecognized", TRUNCATED_RESPONSE),
            MessageItem("assistant"),
        ]


def _finalize_other_span(
    span: NormalizedSpan, otlp_span: Any, layout: SpanLayout, marker_value: str, has_sources: bool
) -> None:
    span.unrecognized += inspect_span(otlp_span, layout.key_evidence, layout.marker, marker_value)
    if has_sources and marker_value:
        read_retrieved_text(span, otlp_span.attributes, marker_value)


def _decode_origin(key: tuple[bytes, str | bytes]) -> SpanOrigin:
    """Return the origin for `key`, which is a serialized resource and a scope name."""
    serialized_resource, scope_name = key
    resource = otlp.RESOURCE_CLASS.FromString(serialized_resource)
    otlp.restore_attributes(resource)
    attributes = resource.attributes
    scope = otlp.decode_string(scope_name)
    instrumentation = find_instrumentation(scope)
    return SpanOrigin(
        service=attribute_values.get_attribute_text(attributes, "service.name") or None,
        environment=attribute_values.get_attribute_text(attributes, "deployment.environment.name")
        or attribute_values.get_attribute_text(attributes, "deployment.environment")
        or attribute_values.get_attribute_text(attributes, "langfuse.environment"),
        release=attribute_values.get_attribute_text(attributes, "service.version") or None,
        scope=scope,
        resource_hash=zlib.crc32(serialized_resource),
        user_id=attribute_values.get_attribute_text(attributes, "user.id")
        or attribute_values.get_attribute_text(attributes, "enduser.id"),
        labels=attribute_values.decode_attributes(attributes, LABEL_PREFIX),
        instrumentation=instrumentation and instrumentation.name,
        has_unmarked_interrupts=instrumentation is not None
        and instrumentation.has_unmarked_interrupts,
        emits_tool_spans=instrumentation is not None and instrumentation.emits_tool_spans,
    )
