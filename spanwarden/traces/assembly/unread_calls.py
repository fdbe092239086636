"""Lists the possible tool calls of a trace that none of its known calls accounts for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from operator import attrgetter

from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.assembly.span_index import SpanIndex
from spanwarden.traces.assembly.tool_requests import ToolCallRequest
from spanwarden.traces.model import Step, UnreadCall
from spanwarden.traces.normalization.attributes import is_truncated
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.parsing import parse_message_items
from spanwarden.traces.normalization.span import ANSWER_TOOLS, NormalizedSpan, SpanRole
from spanwarden.traces.normalization.unrecognized import (
    TRUNCATED_RESPONSE,
    Resemblance,
    UnrecognizedContent,
)

_MAX_OVERLAPPING_CALLS = 32
"""The limit on calls that one span is compared with, which keeps the time linear."""


def build_unread_call(
    shape: str, tool_name: str | None, span: NormalizedSpan, timestamp: int
) -> UnreadCall:
    """Return a possible call at `timestamp`, for which `span` has the evidence."""
    return UnreadCall(shape, timestamp, timestamp, tool_name, span.arrival_time)


def has_agent_evidence(span_index: SpanIndex) -> bool:
    """Return whether an unrecognized span or event shows that the trace is an agent's."""
    return any(
        content.resemblance in (Resemblance.TOOL_SPAN, Resemblance.MODEL_SPAN)
        or (content.resemblance is Resemblance.EVENT and content.tool_name)
        for span in span_index.unrecognized_spans
        for content in span.unrecognized
    )


def find_unread_spans(
    span_index: SpanIndex, calls: list[Step], ancestries: AncestryBySpanId
) -> Iterator[UnreadCall]:
    """Yield the unrecognized spans and events that are not another view of a known step."""
    known_steps = _KnownSteps(span_index, calls, ancestries)
    for span in span_index.unrecognized_spans:
        for content in span.unrecognized:
            if content.tool_name in ANSWER_TOOLS or known_steps.accounts_for(span, content):
                continue
            call = build_unread_call(
                content.shape, content.tool_name, span, content.timestamp or span.end
            )
            if content.resemblance in (Resemblance.TOOL_SPAN, Resemblance.ANY_SPAN):
                call.start = span.start
            yield call


class _KnownSteps:
    """The recognized spans and calls of a trace, indexed for comparison with unrecognized spans."""

    def __init__(
        self, span_index: SpanIndex, calls: list[Step], ancestries: AncestryBySpanId
    ) -> None:
        self._ancestries = ancestries
        self._spans_by_id = {span.span_id: span for span in span_index.spans}
        self._call_keys = {(tool.name, tool.call_id) for tool in span_index.tools if tool.call_id}
        self._calls_by_name: dict[str | None, list[Step]] = defaultdict(list)
        for call in calls:
            self._calls_by_name[call.name].append(call)
        internal_tools = [s for s in span_index.other_spans if s.role is SpanRole.INTERNAL_TOOL]
        self._tool_wrapper_ids = self._collect_ancestor_ids(span_index.tools + internal_tools)
        self._model_wrapper_ids = self._collect_ancestor_ids(span_index.models + span_index.agents)

    def _collect_ancestor_ids(self, spans: list[NormalizedSpan]) -> set[bytes]:
        """Return the ids of the ancestors of `spans`, up to the nearest one that has a role."""
        ancestor_ids: set[bytes] = set()
        for span in spans:
            parent = self._spans_by_id.get(span.parent_id)
            while parent and parent.span_id not in ancestor_ids:
                ancestor_ids.add(parent.span_id)
                if parent.role is not SpanRole.OTHER:
                    break
                parent = self._spans_by_id.get(parent.parent_id)
        return ancestor_ids

    def accounts_for(self, span: NormalizedSpan, content: UnrecognizedContent) -> bool:
        if span.dialect == "transcript":  # each of its steps has exactly one span
            return False
        ancestor = self._ancestries[span.span_id].nearest_ancestor
        ancestor_role = ancestor.role if ancestor else None
        wraps_tool = span.span_id in self._tool_wrapper_ids
        wraps_model = span.span_id in self._model_wrapper_ids
        if content.tool_name:
            return (content.tool_name, content.call_id) in self._call_keys or (
                self._overlaps_same_call(span, content)
            )
        if content.resemblance is Resemblance.MODEL_SPAN:
            return wraps_model or ancestor_role is SpanRole.MODEL
        if wraps_tool or ancestor_role in (SpanRole.TOOL, SpanRole.INTERNAL_TOOL):
            return True
        return content.resemblance is Resemblance.ANY_SPAN and (
            wraps_model or ancestor_role is SpanRole.MODEL
        )

    def _overlaps_same_call(self, span: NormalizedSpan, content: UnrecognizedContent) -> bool:
        """Return whether a call to the same tool overlaps `span` and is not a parallel sibling."""
        calls = self._calls_by_name.get(content.tool_name, [])
        end_index = bisect_right(calls, span.end, key=attrgetter("start"))
        for call in calls[max(0, end_index - _MAX_OVERLAPPING_CALLS) : end_index]:
            if call.end >= span.start:
                other = self._spans_by_id.get(bytes.fromhex(call.span_id or ""))
                if not (
                    call.timed
                    and other
                    and other.parent_id == span.parent_id
                    and other.origin.scope == span.origin.scope
                ):
                    return True
        return False


def find_unread_parts(
    models: list[NormalizedSpan],
    requests: list[ToolCallRequest],
    tools: list[NormalizedSpan],
    *,
    has_tool_spans: bool,
) -> Iterator[UnreadCall]:
    """Yield the unrecognized parts and unnamed requests in the responses of `models`.

    Each span in `tools` that matches none of `requests` accounts for one earlier part.
    """
    tools_by_name: dict[str | None, list[NormalizedSpan]] = defaultdict(list)
    for tool in reversed(tools):
        tools_by_name[tool.name].append(tool)
        tools_by_name[None].append(tool)
    used_span_ids = {request.tool_span.span_id for request in requests if request.tool_span}
    requesting_ids = {request.model_span.span_id for request in requests}
    request_keys = {
        (request.item.name, request.item.call_id) for request in requests if request.item.call_id
    }
    for model, next_model in zip_longest(models, models[1:]):
        for item in model.output_items or ():
            if item.kind == "unrecognized" and item.text == TRUNCATED_RESPONSE:
                if model.span_id not in requesting_ids and not (
                    has_tool_spans and _is_response_explained(model, next_model, tools)
                ):
                    yield build_unread_call(TRUNCATED_RESPONSE, None, model, model.end)
                continue
            if item.kind == "unrecognized" and item.name not in ANSWER_TOOLS:
                if (item.name, item.call_id) in request_keys:
                    continue  # recovered from the next request's history
                shape = item.text or ""
                candidates = tools_by_name[item.name] if item.name or item.call_id else []
            elif item.kind == "request" and not item.name:
                if model.requested_tools and model.span_id not in requesting_ids:
                    continue  # reported as `Step.unnamed_calls`
                shape, candidates = "a tool request without a name", tools_by_name[None]
            else:
                continue
            while candidates and (
                candidates[-1].start < model.start or candidates[-1].span_id in used_span_ids
            ):
                candidates.pop()
            if candidates and (
                item.name or item.kind == "request" or candidates[-1].call_id == item.call_id
            ):
                used_span_ids.add(candidates.pop().span_id)
            else:
                yield build_unread_call(shape, item.name, model, model.end)


def _is_response_explained(
    model: NormalizedSpan, next_model: NormalizedSpan | None, tools: list[NormalizedSpan]
) -> bool:
    """Return whether `model` is the last model call, or a tool span starts before `next_model`."""
    index = bisect_right(tools, model.start, key=attrgetter("start"))
    return next_model is None or (index < len(tools) and tools[index].start <= next_model.start)


def find_unanswered_requests(
    requests: list[ToolCallRequest],
    span_index: SpanIndex,
    ancestries: AncestryBySpanId,
) -> Iterator[UnreadCall]:
    """Yield the `requests` that have neither a tool span nor a result, although the run went on."""
    if all(request.tool_span or request.result for request in requests):
        return
    last_starts = {ancestries[m.span_id].scope_span_id: m.start for m in span_index.models}
    answered_ids = {agent.span_id for agent in span_index.agents if _may_end_with_answer(agent)}
    agent_names = {agent.agent_name for agent in span_index.agents}
    # A step that failed, for example on invalid arguments, did not run its requests.
    failed_span_ids = {span.span_id for span in span_index.spans if span.error is not None}
    for index, request in enumerate(requests):
        item, model = request.item, request.model_span
        scope_span_id = ancestries[model.span_id].scope_span_id
        if (
            not (request.tool_span or request.result or request.is_provider_run)
            and item.name not in ANSWER_TOOLS
            and item.name not in agent_names
            and (last_starts[scope_span_id] > model.start or scope_span_id in answered_ids)
            and not (item.name or "").startswith("transfer_to_")
            and model.parent_id not in failed_span_ids
            and not _has_executed_duplicate(requests, index)
        ):
            shape = "a tool request with neither a span nor a result"
            yield build_unread_call(shape, item.name, model, model.end)


def _may_end_with_answer(agent: NormalizedSpan) -> bool:
    """Return whether the output of `agent` has a tool result and then text, or is truncated."""
    items = agent.output_items or parse_message_items(agent.outputs, "assistant")
    if not items and agent.outputs:
        return is_truncated(agent.outputs)
    return len(items) > 1 and items[-2].kind == "result" and items[-1].kind == "assistant"


def _has_executed_duplicate(requests: list[ToolCallRequest], index: int) -> bool:
    """Return whether a second library recorded `requests[index]`, and that copy has a tool span."""
    name, model = requests[index].item.name, requests[index].model_span
    return any(
        other.tool_span
        and other.item.name == name
        and other.model_span.origin.scope != model.origin.scope
        and other.model_span.start < model.end
        and model.start < other.model_span.end
        for other in requests[
            max(0, index - _MAX_OVERLAPPING_CALLS) : index + _MAX_OVERLAPPING_CALLS
        ]
    )


def find_calls_in_agent_outputs(
    runs: list[NormalizedSpan], calls: list[Step], span_index: SpanIndex
) -> Iterator[UnreadCall]:
    """Yield the calls that only the output messages of `runs` show, after the last user message."""
    known_names = {step.name for step in calls} | {tool.name for tool in span_index.tools}
    for run in runs:
        if run.is_interrupted:
            continue
        items: list[MessageItem] = run.output_items or parse_message_items(run.outputs, "assistant")
        for item in reversed(items):
            if item.kind == "user":
                break
            if item.kind in ("request", "unrecognized") and not (
                item.name in known_names or item.name in ANSWER_TOOLS
            ):
                shape = "a tool request that only an agent span's output shows"
                for timestamp in (run.start, run.end):  # it may precede or follow any other step
                    yield build_unread_call(shape, item.name, run, timestamp)


def find_calls_in_orphan_events(
    events: list[NormalizedSpan], span_index: SpanIndex, calls: list[Step]
) -> Iterator[UnreadCall]:
    """Yield the calls in log `events` that belong to no model or agent span."""
    owner_ids = {span.span_id for span in span_index.models + span_index.agents}
    tool_ids = {span.span_id for span in span_index.tools}
    known_names = {step.name for step in calls} | ANSWER_TOOLS
    for event in events:
        if event.parent_id in tool_ids:
            continue
        possible_calls = [(content.shape, content.tool_name) for content in event.unrecognized]
        if event.parent_id not in owner_ids:
            possible_calls += [
                ("a tool request in a log event without a model span", item.name)
                for item in event.output_items or ()
                if item.kind in ("request", "unrecognized")
            ]
        for shape, tool_name in possible_calls:
            if tool_name not in known_names:
                yield build_unread_call(shape, tool_name, event, event.start)
