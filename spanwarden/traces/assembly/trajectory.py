"""Builds the trajectory of one trace, and lists the evidence that the trace lacks."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from spanwarden.traces.assembly import unread_calls
from spanwarden.traces.assembly.ancestry import (
    AncestryBySpanId,
    find_closing_span,
    reparent_orphans,
    resolve_ancestry,
)
from spanwarden.traces.assembly.clock_skew import correct_clock_skew, has_uncertain_order
from spanwarden.traces.assembly.context_sources import build_context_sources
from spanwarden.traces.assembly.log_events import clear_unexecuted_requests, merge_log_events
from spanwarden.traces.assembly.missing_spans import find_missing_spans
from spanwarden.traces.assembly.services import add_nested_services
from spanwarden.traces.assembly.span_index import SpanIndex, build_span_index
from spanwarden.traces.assembly.steps import add_steps
from spanwarden.traces.assembly.turns import may_have_earlier_turns
from spanwarden.traces.denials import apply_denial_records
from spanwarden.traces.model import ExtractionOptions, Step, Trajectory
from spanwarden.traces.normalization.span import NormalizedSpan
from spanwarden.traces.normalization.tool_definitions import TRUNCATION_MARKER


def build_trajectory(
    trace_id: bytes, spans: Collection[NormalizedSpan], options: ExtractionOptions
) -> Trajectory:
    """Return the trajectory of `spans`, with the optional fields that `options` selects."""
    span_index = build_span_index(spans)
    if span_index.read_error:
        return build_unreadable_trajectory(trace_id, spans, span_index.read_error)
    evaluations, events = span_index.evaluations, span_index.events
    unmatched_events = events
    masks = _merge_masks(spans) if span_index.has_masks else None
    if events:
        merged_spans, unmatched_events = merge_log_events(span_index)
        span_index = build_span_index(merged_spans)
    if span_index.embedded_calls:
        span_index = build_span_index(span_index.spans + span_index.embedded_calls)
    skew_correction = correct_clock_skew(span_index) if len(span_index.resources) > 1 else None
    if skew_correction:
        span_index = build_span_index(skew_correction.spans)
    ancestries = resolve_ancestry(span_index)
    if len(span_index.agents) > 1 and (
        reparented_spans := reparent_orphans(span_index, ancestries)
    ):
        span_index = build_span_index(reparented_spans)
        ancestries = resolve_ancestry(span_index)
    runs = [
        agent
        for agent in span_index.agents
        if not ((ancestry := ancestries[agent.span_id]).run_span or ancestry.tool_span)
    ]
    trajectory = _build_trajectory_header(
        trace_id, span_index, runs, find_closing_span(span_index, runs, ancestries)
    )
    trajectory.evaluations, trajectory.masks = evaluations, masks
    trajectory.is_agent = bool(span_index.tools or span_index.models) or not all(
        agent.is_implicit_agent for agent in span_index.agents
    )
    if span_index.unrecognized_spans and not trajectory.is_agent:
        trajectory.is_agent = unread_calls.has_agent_evidence(span_index)
    if trajectory.is_agent:
        add_steps(trajectory, span_index, runs, ancestries)
        if trajectory.session_id is None:
            trajectory.may_lack_earlier_turns = may_have_earlier_turns(span_index, runs)
        _add_unread_calls(trajectory, span_index, runs, events, unmatched_events, ancestries)
        if len(span_index.origins) > 1:
            assemble_spans = partial(build_trajectory, trace_id, options=ExtractionOptions())
            add_nested_services(trajectory, span_index, ancestries, assemble_spans)
        if options.sources:
            trajectory.context_sources = build_context_sources(span_index.spans, ancestries)
        if options.definitions:
            trajectory.definitions = _merge_tool_definitions(span_index)
        trajectory.gaps = _find_evidence_gaps(trajectory, span_index, options)
        if not span_index.is_flat():
            trajectory.unread_calls += find_missing_spans(span_index, ancestries)
        if skew_correction:
            trajectory.has_uncertain_order = has_uncertain_order(trajectory, skew_correction)
    return trajectory


def build_unreadable_trajectory(
    trace_id: bytes, spans: Collection[NormalizedSpan], reason: str
) -> Trajectory:
    """Return a trajectory without steps, whose `unreadable` is `reason`."""
    span_index = build_span_index(spans)
    trajectory = _build_trajectory_header(trace_id, span_index, span_index.agents, span_index.root)
    trajectory.unreadable = reason
    return trajectory


def _add_unread_calls(
    trajectory: Trajectory,
    span_index: SpanIndex,
    runs: list[NormalizedSpan],
    events: list[NormalizedSpan],
    unmatched_events: list[NormalizedSpan],
    ancestries: AncestryBySpanId,
) -> None:
    """Add the possible calls that are outside the model spans' messages to `trajectory`.

    The denied calls are removed last, since they account for spans and events too.
    """
    calls = trajectory.calls
    if span_index.unrecognized_spans:
        trajectory.unread_calls += unread_calls.find_unread_spans(span_index, calls, ancestries)
    if not span_index.models:
        trajectory.unread_calls += unread_calls.find_calls_in_agent_outputs(runs, calls, span_index)
    if events:
        clear_unexecuted_requests(trajectory.model_calls, events)
        trajectory.unread_calls += unread_calls.find_calls_in_orphan_events(
            unmatched_events, span_index, calls
        )
    if span_index.denials:
        apply_denial_records(trajectory, span_index.denials)


def _build_trajectory_header(
    trace_id: bytes,
    span_index: SpanIndex,
    runs: list[NormalizedSpan],
    closing_span: NormalizedSpan | None,
) -> Trajectory:
    """Return a trajectory with its times, ids and labels, but without steps."""
    spans = span_index.spans
    run = Step("run", spans[0].start if spans else 0, span_index.end, ok=None)
    trajectory = Trajectory(trace_id.hex(), run, closing_span is not None, spans=len(spans))
    if not spans:
        return trajectory
    if runs:
        agent = runs[0]
        run.agent, run.attrs = agent.agent_name, agent.attrs
    else:
        local_spans = (
            span
            for span in span_index.models or span_index.tools
            if not (span.protocol and span.has_remote_parent)
        )
        agent = next(local_spans, None) or closing_span or spans[0]
    trajectory.labels = agent.origin.labels | (agent.labels or {})
    if closing_span:
        run.ok = closing_span.error is None and not (runs and runs[-1].error is not None)
        run.span_id, run.arrived = closing_span.span_id.hex(), closing_span.arrival_time
        if closing_span.attrs:
            run.attrs = closing_span.attrs | (run.attrs or {})
        if closing_span.labels:
            trajectory.labels |= closing_span.labels
    trajectory.service, trajectory.release = agent.origin.service, agent.origin.release
    trajectory.environment = agent.origin.environment or agent.environment
    trajectory.session_id = (agent.session_id if runs else None) or span_index.session_id
    if user_ids := span_index.user_ids:
        trajectory.user_id = (agent.user_id if runs else None) or user_ids[0]
        if len(user_ids) > 1:
            trajectory.other_user_ids = sorted(set(user_ids) - {trajectory.user_id})
    dialect_names = span_index.dialects.union(
        [origin.instrumentation for origin in span_index.origins]
    )
    trajectory.dialects = sorted(filter(None, dialect_names))
    if "transcript" in dialect_names:
        trajectory.clocked = run.timed = False
    return trajectory


def _merge_masks(spans: Collection[NormalizedSpan]) -> dict[str, bool]:
    """Return each mask in `spans`, with whether all of `spans` were searched for its secret."""
    span_counts: Counter[str] = Counter()
    for span in spans:
        span_counts.update(span.masks)
    return {mask: count == len(spans) for mask, count in sorted(span_counts.items())}


def _merge_tool_definitions(span_index: SpanIndex) -> dict[str, Any] | None:
    schemas_by_name: dict[str, Any] = {}
    previous = None
    for span in span_index.models + span_index.agents + span_index.tools:
        if span.tool_definitions and span.tool_definitions is not previous:
            previous = span.tool_definitions
            schemas_by_name |= {
                name: schema
                for name, schema in previous.items()
                if schemas_by_name.get(name) is None
            }
    schemas_by_name.pop(TRUNCATION_MARKER, None)
    return schemas_by_name or None


def _has_complete_definitions(trajectory: Trajectory, span_index: SpanIndex) -> bool:
    """Return whether the definitions suffice to decide that a called tool is undeclared.

    A tool span declares only its own tool, so it cannot show that another is undeclared.
    """
    schemas_by_name = trajectory.definitions or {}
    if not any(schemas_by_name.values()):
        return False
    definition_lists = [
        span.tool_definitions
        for span in span_index.models + span_index.agents
        if span.tool_definitions
    ]
    has_complete_list = bool(definition_lists) and not any(
        TRUNCATION_MARKER in names for names in definition_lists
    )
    return has_complete_list or all(call.name in schemas_by_name for call in trajectory.calls)


def _find_evidence_gaps(
    trajectory: Trajectory, span_index: SpanIndex, options: ExtractionOptions
) -> list[str]:
    gaps = set() if trajectory.model_calls else {"tokens"}
    for call in trajectory.calls:
        if call.args is None or call.partial_args:
            gaps.add("arguments")
        if call.partial_text or (call.text is None and call.ok):
            gaps.add("results")
    for model in trajectory.model_calls:
        if model.unnamed_calls:
            gaps.add("tool_names")
        if model.input_tokens is None and model.ok:
            gaps.add("tokens")
    texts = [step.text for step in trajectory.user_messages + trajectory.answers]
    if None in texts or not (texts or trajectory.model_calls):
        gaps.add("messages")
    if not trajectory.model_calls and "gemini-cli" in trajectory.dialects:
        gaps -= {"messages", "tokens"}  # its model calls are traces of their own
    if trajectory.session_id is None:
        gaps.add("conversation_id")
    if options.definitions and not _has_complete_definitions(trajectory, span_index):
        gaps.add("definitions")
    for unread_call in trajectory.unread_calls:
        if not unread_call.is_paused:
            gaps.add("unrecognized_shapes")
    if span_index.has_dropped_attributes:
        gaps.add("dropped_attributes")
    return sorted(gaps)
