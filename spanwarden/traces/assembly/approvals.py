"""Builds the approval steps of a trace."""

from collections.abc import Iterator
from operator import attrgetter

from msgspec.structs import replace

from spanwarden.traces.approvals import resolve_approvals
from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.assembly.history_calls import HISTORY_CALL_SHAPE
from spanwarden.traces.assembly.span_index import SpanIndex
from spanwarden.traces.model import Step, Trajectory, UnreadCall
from spanwarden.traces.normalization.approvals import ApprovalRecord
from spanwarden.traces.normalization.attributes import parse_arguments, to_text
from spanwarden.traces.normalization.messages.items import pair_requests_with_results
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole

_REJECTION_RESULT = "Tool execution was not approved."
_PAUSE_SHAPE = "a pause for approval with no decision"


def remove_unmarked_pauses(
    trajectory: Trajectory,
    calls: dict[bytes, Step],
    tools: list[NormalizedSpan],
    span_index: SpanIndex,
    ancestries: AncestryBySpanId,
) -> list[NormalizedSpan]:
    """Remove the calls that await approval from `calls`, and return their spans.

    OpenAI Agents gives such a call a span without a result, and ends the agent's run. Until the
    trace ends, the call is only marked as tentative.
    """
    if any(agent.error is not None for agent in span_index.agents):
        return []
    last_starts = {
        ancestries[span.span_id].scope_span_id: span.start for span in span_index.models or tools
    }
    paused_tools = []
    for tool in tools:
        if (
            tool.outputs is None
            and tool.error is None
            and tool.span_id in calls
            and tool.origin.has_unmarked_interrupts
            and (tool.args is not None or span_index.models)
            and last_starts.get(ancestries[tool.span_id].scope_span_id, 0) < tool.end
            and not (tool.name or "").startswith("transfer_to_")
        ):
            if trajectory.ended:
                del calls[tool.span_id]
                paused_tools.append(replace(tool, approvals=(ApprovalRecord(),)))
            else:
                calls[tool.span_id].tentative = True
    return paused_tools


def find_unmarked_rejections(
    models: list[NormalizedSpan], ancestries: AncestryBySpanId
) -> Iterator[NormalizedSpan]:
    """Yield each agent's first model span whose history reports rejected calls, with a record each.

    OpenAI Agents emits no span for a call that is rejected.
    """
    first_models = {ancestries[model.span_id].scope_span_id: model for model in reversed(models)}
    for model in first_models.values():
        history = model.get_latest_input()
        if records := tuple(
            ApprovalRecord(False, request.name, parse_arguments(request.args), result.call_id)
            for request, result in (pair_requests_with_results(history) if history[1:] else ())
            if request and result.text == _REJECTION_RESULT and history[-1].kind == "result"
        ):
            yield replace(model, approvals=records)


def add_approvals(
    trajectory: Trajectory,
    spans: list[NormalizedSpan],
    span_index: SpanIndex,
    ancestries: AncestryBySpanId,
) -> None:
    """Set `trajectory.approvals` from the approval records of `spans`."""
    steps = _build_steps(spans, span_index, ancestries)
    unmarked_ids = {span.span_id.hex() for span in spans if span.origin.has_unmarked_interrupts}
    rejected_names = {step.name for step in steps if step.approved is False}
    trajectory.approvals = steps
    trajectory.unread_calls = [
        call
        for call in trajectory.unread_calls
        if not (call.shape == HISTORY_CALL_SHAPE and call.tool_name in rejected_names)
    ]
    # Its instrumentors can lose the resumed run, so the call may have run without a span.
    trajectory.unread_calls += [
        UnreadCall(_PAUSE_SHAPE, step.start, step.end, step.name, step.arrived, is_paused=True)
        for step in steps
        if step.approved is None and step.span_id in unmarked_ids
    ]
    [resolved] = resolve_approvals([trajectory])
    trajectory.approvals, trajectory.unread_calls = resolved.approvals, resolved.unread_calls


def _build_steps(
    spans: list[NormalizedSpan], span_index: SpanIndex, ancestries: AncestryBySpanId
) -> list[Step]:
    """Return a step for each distinct approval record of `spans`, sorted by time."""
    # An exception that interrupts a run is repeated on the spans that it propagates through.
    spans_by_id = {span.span_id: span for span in span_index.spans}
    repeating_ids: set[bytes] = set()
    for span in spans:
        parent = spans_by_id.get(span.parent_id) if span.is_interrupted else None
        while parent and parent.span_id not in repeating_ids:
            repeating_ids.add(parent.span_id)
            parent = spans_by_id.get(parent.parent_id)
    steps_by_key: dict[tuple[object, ...], Step] = {}
    for span in spans:
        for index, record in enumerate(span.approvals):
            if span.is_interrupted and span.span_id in repeating_ids and record.approved is None:
                continue
            step = _build_step(record, span, ancestries)
            key = (step.approved, step.call_id, step.name, to_text(step.args))
            steps_by_key.setdefault(key if step.call_id else (span.span_id, index), step)
    return sorted(steps_by_key.values(), key=attrgetter("start"))


def _build_step(record: ApprovalRecord, span: NormalizedSpan, ancestries: AncestryBySpanId) -> Step:
    ancestry = ancestries[span.span_id]
    if span.role is SpanRole.OUTCOME and ancestry.tool_span:
        span = ancestry.tool_span
    time = span.end if record.approved is None else span.start - 1
    step = Step(
        "approval",
        time,
        time,
        record.name,
        record.args,
        agent=span.agent_name or ancestry.agent_name,
        span_id=span.span_id.hex(),
        arrived=span.arrival_time,
        timed=False,
        approved=record.approved,
        call_id=record.call_id,
        resumes_when_rejected=record.resumes_when_rejected,
    )
    is_own_call = record.name in (None, span.name) and record.call_id in (None, span.call_id)
    if span.role is SpanRole.TOOL and is_own_call and record.args is None:
        step.name, step.call_id = span.name, span.call_id
        step.args, step.partial_args = span.args, span.partial_args
    return step
