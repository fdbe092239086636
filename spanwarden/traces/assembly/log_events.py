"""Joins the log events of a trace to its spans."""

from bisect import bisect_right
from collections import defaultdict
from copy import copy
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import replace

from spanwarden.traces.assembly.span_index import SpanIndex
from spanwarden.traces.model import Step
from spanwarden.traces.normalization.messages.last_turn import select_last_turn
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole


def merge_log_events(span_index: SpanIndex) -> tuple[list[NormalizedSpan], list[NormalizedSpan]]:
    """Return the spans completed from their log events, and the events that match no call id.

    The result event of a call without a span becomes that span. Any other event whose span has not
    arrived is ignored.
    """
    tools_by_call_id = defaultdict(list)
    for tool in span_index.tools:
        tools_by_call_id[tool.call_id].append(tool)
    spans = list(span_index.spans)
    if None not in tools_by_call_id:  # otherwise an event may belong to a span without an id
        for event in span_index.events:
            if (
                event.role is SpanRole.TOOL
                and event.call_id
                and event.call_id not in tools_by_call_id
            ):
                spans.append(replace(event, is_span=True, end=event.start, unrecognized=()))
                tools_by_call_id[event.call_id].append(spans[-1])
    events_by_span_id, remaining_events = defaultdict(list), []
    for event in span_index.events:
        if tools := event.call_id and tools_by_call_id.get(event.call_id):
            events_by_span_id[_find_latest_span(tools, event).span_id].append(event)
        elif event.role is SpanRole.USER and span_index.agents:
            events_by_span_id[_find_latest_span(span_index.agents, event).span_id].append(event)
        else:
            remaining_events.append(event)
            if event.role is not SpanRole.TOOL and not event.unrecognized:
                events_by_span_id[event.parent_id].append(event)
    for index, span in enumerate(spans):
        if events := events_by_span_id.get(span.span_id):
            spans[index] = copy(span)
            fill_span = _fill_tool_span if span.role is SpanRole.TOOL else _fill_message_span
            fill_span(spans[index], events)
    return spans, remaining_events


def clear_unexecuted_requests(model_calls: list[Step], events: list[NormalizedSpan]) -> None:
    """Clear `unnamed_calls` of the `model_calls` that Claude Code's log `events` continue past.

    It emits both a span and log events for a call that runs, and neither for an invalid request.
    """
    times = [event.start for event in events if event.origin.instrumentation == "claude-code"]
    last_time = max(times, default=0)
    for step, next_step in pairwise(model_calls):
        if next_step.start < last_time:
            step.unnamed_calls = False


def _find_latest_span(spans: list[NormalizedSpan], event: NormalizedSpan) -> NormalizedSpan:
    """Return the last of `spans` that starts before `event`, or else the first."""
    return spans[max(0, bisect_right(spans, event.start, key=attrgetter("start")) - 1)]


def _fill_tool_span(span: NormalizedSpan, events: list[NormalizedSpan]) -> None:
    for event in events:
        if event.args is not None and (span.args is None or span.partial_args):
            span.args, span.partial_args = (span.args or {}) | event.args, event.partial_args
            span.arrival_time = max(span.arrival_time, event.arrival_time)
        if span.outputs is None:
            span.outputs = event.outputs
        if span.error is None:
            span.error = event.error
        if event.role is SpanRole.TOOL:
            span.is_result_missing = event.is_result_missing
        span.approvals += event.approvals


def _fill_message_span(span: NormalizedSpan, events: list[NormalizedSpan]) -> None:
    history = [item for event in events for item in event.get_latest_input()]
    if history and not span.get_latest_input():
        span.history = select_last_turn(reversed(history))
    for event in events:
        if event.output_items and (not span.output_items or event.role is SpanRole.ANSWER):
            span.output_items = event.output_items
            span.arrival_time = max(span.arrival_time, event.arrival_time)
        if event.requested_tools is not None:
            span.requested_tools = span.requested_tools or event.requested_tools
        span.session_id = span.session_id or event.session_id
        if event.context_text:
            span.context_text = f"{span.context_text or ''}\n{event.context_text}"
        span.tool_definitions = span.tool_definitions or event.tool_definitions
