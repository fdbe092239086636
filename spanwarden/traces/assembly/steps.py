"""Converts the spans of a trace to the step lists of its trajectory."""

from copy import copy
from operator import attrgetter

from spanwarden.traces.assembly import approvals, history_calls, tool_requests, unread_calls
from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.assembly.deduplication import merge_model_spans, merge_tool_spans
from spanwarden.traces.assembly.span_index import SpanIndex
from spanwarden.traces.assembly.turns import build_message_steps
from spanwarden.traces.model import Step, StepKind, Trajectory
from spanwarden.traces.normalization import attributes
from spanwarden.traces.normalization.messages.parsing import parse_message_items
from spanwarden.traces.normalization.span import (
    NormalizedSpan,
    SpanRole,
)

_get_span_id = attrgetter("span_id")


def add_steps(
    trajectory: Trajectory,
    span_index: SpanIndex,
    runs: list[NormalizedSpan],
    ancestries: AncestryBySpanId,
) -> None:
    """Set the tool calls, model calls, user messages, answers and approvals of `trajectory`."""
    tools = _apply_outcomes(span_index) if span_index.other_spans else span_index.tools
    models = span_index.models
    target_ids: dict[bytes, bytes] = {}
    if _may_have_duplicates(span_index):
        tools, target_ids = merge_tool_spans(tools, ancestries)
        models = _exclude_tool_time(merge_model_spans(models, ancestries), span_index, ancestries)
    calls = _build_tool_steps(tools, ancestries)
    approval_spans = span_index.approval_spans
    if any([origin.has_unmarked_interrupts for origin in span_index.origins]):  # noqa: C419
        approval_spans = [
            *approval_spans,
            *approvals.remove_unmarked_pauses(trajectory, calls, tools, span_index, ancestries),
            *approvals.find_unmarked_rejections(models, ancestries),
        ]
    trajectory.model_calls = _build_model_steps(models, ancestries)
    inferred_calls = _apply_requests(trajectory, calls, tools, models, span_index, ancestries)
    trajectory.calls = list(calls.values())
    if inferred_calls:
        trajectory.calls += inferred_calls
        trajectory.calls.sort(key=attrgetter("start"))
    if target_ids:
        hex_target_ids = {
            span_id.hex(): target_id.hex() for span_id, target_id in target_ids.items()
        }
        for step in trajectory.calls + trajectory.model_calls:
            step.parent = hex_target_ids.get(step.parent or "", step.parent)
    if approval_spans:
        approvals.add_approvals(trajectory, approval_spans, span_index, ancestries)
    if trajectory.clocked:
        trajectory.user_messages, trajectory.answers = build_message_steps(
            runs, models, trajectory.calls, ancestries, ended=trajectory.ended
        )
    else:
        trajectory.user_messages = [
            _build_transcript_step("user", span)
            for span in span_index.other_spans
            if span.role is SpanRole.USER
        ]
        trajectory.answers = [
            _build_transcript_step("answer", span)
            for span in span_index.other_spans
            if span.role is SpanRole.ANSWER
        ]
        for step in trajectory.calls + trajectory.model_calls:
            step.timed = False


def _apply_requests(
    trajectory: Trajectory,
    calls: dict[bytes, Step],
    tools: list[NormalizedSpan],
    models: list[NormalizedSpan],
    span_index: SpanIndex,
    ancestries: AncestryBySpanId,
) -> list[Step]:
    """Complete `calls` from the messages of `models`, and return the calls that have no span.

    Possible calls that could not be read are recorded in `trajectory`.
    """
    has_tool_spans = (
        bool(tools)
        or span_index.has_interrupt
        or any(origin.emits_tool_spans for origin in span_index.origins)
    )

    requests, has_unread_parts = tool_requests.find_tool_requests(models, ancestries)
    if history_calls.may_have_history_calls(models, requests, tools):
        requests, trajectory.unread_calls = history_calls.add_history_calls(
            requests, models, tools, ancestries
        )
    inferred_calls = []
    if requests:
        requests_by_span_id = tool_requests.match_tool_spans(requests, tools)
        if len(requests_by_span_id) < len(tools):
            tool_requests.restore_truncated_names(requests, tools, models, calls)
        if len(requests_by_span_id) < len(requests) or None in [tool.outputs for tool in tools]:
            tool_requests.attach_tool_results(requests, models)
            inferred_calls = tool_requests.infer_calls_from_messages(
                requests,
                ancestries,
                span_index.agents,
                has_tool_spans=has_tool_spans,
                ended=trajectory.ended,
            )
            if has_tool_spans and not span_index.has_interrupt:
                trajectory.unread_calls += unread_calls.find_unanswered_requests(
                    requests, span_index, ancestries
                )
        for span_id, step in calls.items():
            if (
                step.args is None or step.text is None or step.partial_args
            ) and span_id in requests_by_span_id:
                tool_requests.fill_step_from_request(step, requests_by_span_id[span_id])
    if has_unread_parts:
        trajectory.unread_calls += unread_calls.find_unread_parts(
            models, requests, tools, has_tool_spans=has_tool_spans
        )
    _fill_unnamed_arguments(calls, tools, span_index)
    for index in tool_requests.find_unnamed_call_indexes(
        models, requests, _list_activity_times(span_index, ancestries), ancestries, has_tool_spans
    ):
        trajectory.model_calls[index].unnamed_calls = True
    return inferred_calls


def _may_have_duplicates(span_index: SpanIndex) -> bool:
    if len(span_index.origins) > 1 and len({origin.scope for origin in span_index.origins}) > 1:
        return True
    if span_index.root and span_index.root.role is SpanRole.AGENT and span_index.is_flat():
        return False
    return not span_index.parent_ids.isdisjoint(
        map(_get_span_id, span_index.tools + span_index.models)
    )


def _apply_outcomes(span_index: SpanIndex) -> list[NormalizedSpan]:
    """Return the tool spans, with the errors of their outcome spans applied."""
    errors_by_span_id = {
        span.parent_id: span.error
        for span in span_index.other_spans
        if span.role is SpanRole.OUTCOME and span.error is not None
    }
    if not errors_by_span_id:
        return span_index.tools
    tools = [copy(tool) if tool.span_id in errors_by_span_id else tool for tool in span_index.tools]
    for tool in tools:
        tool.error = errors_by_span_id.get(tool.span_id, tool.error)
    return tools


def _exclude_tool_time(
    models: list[NormalizedSpan], span_index: SpanIndex, ancestries: AncestryBySpanId
) -> list[NormalizedSpan]:
    """Return `models`, with each span ending where its first nested tool or agent span starts.

    Some frameworks keep the model span open while the requested tools run.
    """
    first_child_starts: dict[bytes, int] = {}
    for span in span_index.tools + span_index.agents:
        ancestor = ancestries[span.span_id].nearest_ancestor
        while (
            ancestor
            and ancestor.role is SpanRole.MODEL
            and span.start < first_child_starts.get(ancestor.span_id, ancestor.end)
        ):
            first_child_starts[ancestor.span_id] = span.start
            ancestor = ancestries[ancestor.span_id].nearest_ancestor
    if not first_child_starts:
        return models
    models = [copy(model) if model.span_id in first_child_starts else model for model in models]
    for model in models:
        if model.span_id in first_child_starts:
            model.end = max(model.start, first_child_starts[model.span_id])
    return models


def _build_tool_steps(
    tools: list[NormalizedSpan], ancestries: AncestryBySpanId
) -> dict[bytes, Step]:
    calls = {}
    for tool in tools:
        if tool.is_interrupted:
            continue
        span_id, text = tool.span_id, tool.outputs
        ancestry = ancestries[span_id]
        step = calls[span_id] = Step(
            "tool",
            tool.start,
            tool.end,
            name=tool.name,
            args=tool.args,
            text=text,
            ok=tool.error is None,
            agent=tool.agent_name or ancestry.agent_name,
            span_id=span_id.hex(),
            parent=ancestry.tool_span.span_id.hex() if ancestry.tool_span else None,
            attrs=tool.attrs,
            arrived=tool.arrival_time,
            partial_args=tool.partial_args,
            partial_text=attributes.is_truncated(text) if text else False,
        )
        if not text and tool.error:
            step.text = tool.error
        elif tool.is_result_missing and step.ok:
            step.ok = None
        if (
            tool.protocol
            and ancestry.nearest_ancestor is None
            and (ancestry.top_ancestor or tool).parent_id
        ):
            step.tentative = True
    return calls


def _build_model_steps(models: list[NormalizedSpan], ancestries: AncestryBySpanId) -> list[Step]:
    steps = []
    for model in models:
        ancestry = ancestries[model.span_id]
        step = Step(
            "model",
            model.start,
            model.end,
            name=model.name,
            ok=model.error is None,
            agent=model.agent_name or ancestry.agent_name,
            span_id=model.span_id.hex(),
            parent=ancestry.tool_span.span_id.hex() if ancestry.tool_span else None,
            attrs=model.attrs,
            arrived=model.arrival_time,
            input_tokens=model.input_tokens,
            output_tokens=model.output_tokens,
            cost=model.cost,
        )
        if ancestry.tool_span:
            step.remote = ancestry.tool_span.origin.service != model.origin.service
        steps.append(step)
    return steps


def _build_transcript_step(kind: StepKind, span: NormalizedSpan) -> Step:
    step = Step(
        kind, span.start, span.end, text=span.outputs, span_id=span.span_id.hex(), timed=False
    )
    step.attrs, step.arrived, step.output_tokens = span.attrs, span.arrival_time, span.output_tokens
    return step


def _fill_unnamed_arguments(
    calls: dict[bytes, Step], tools: list[NormalizedSpan], span_index: SpanIndex
) -> None:
    """Fill in the arguments of calls that were exported without parameter names.

    A graph node lists the calls that it runs, even if they were requested in another trace.
    """
    unnamed_tools = [
        tool
        for tool in tools
        if tool.inputs and tool.span_id in calls and calls[tool.span_id].args is None
    ]
    if unnamed_tools:
        node_ids = {tool.parent_id for tool in unnamed_tools}
        args_by_call = {
            (node.span_id, item.name, item.call_id): item.args
            for node in span_index.spans
            if node.role is SpanRole.OTHER and node.span_id in node_ids
            for item in parse_message_items(node.outputs, "assistant")
        }
        for tool in unnamed_tools:
            calls[tool.span_id].args = attributes.parse_arguments(
                args_by_call.get((tool.parent_id, tool.name, tool.call_id))
            )


def _list_activity_times(span_index: SpanIndex, ancestries: AncestryBySpanId) -> list[int]:
    """Return the sorted timestamps of the spans that can account for a model's tool request."""
    times = [tool.start for tool in span_index.tools]
    if span_index.other_spans or span_index.has_interrupt or len(span_index.agents) > 1:
        times += [
            span.start for span in span_index.other_spans if span.role is SpanRole.INTERNAL_TOOL
        ]
        times += [agent.start for agent in span_index.agents if ancestries[agent.span_id].run_span]
        times += [span.end for span in span_index.spans if span.is_interrupted]
        times.sort()
    return times
