"""Matches the tool calls that models requested to tool spans and to results in later messages."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from operator import attrgetter
from typing import Any

from msgspec import Struct

from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.model import Step
from spanwarden.traces.normalization import attributes
from spanwarden.traces.normalization.messages.items import (
    MessageItem,
    is_provider_run,
    pair_requests_with_results,
)
from spanwarden.traces.normalization.span import ANSWER_TOOLS, NormalizedSpan

_NO_NEXT_CALL = (0, math.inf)
_MAX_CANDIDATES = 32
"""The limit on pending requests that one span is compared with, which keeps the time linear."""


class ToolCallRequest(Struct, gc=False):
    """A model's request for one tool call, with its matching span and result."""

    item: MessageItem
    model_span: NormalizedSpan
    tool_span: NormalizedSpan | None = None
    is_unambiguous: bool = False
    """True if `tool_span` cannot belong to another request."""
    result: MessageItem | None = None
    consumer_span: NormalizedSpan | None = None
    """The model call that received the result."""
    is_provider_run: bool = False
    """True if the call ran during `model_span`. Set by `infer_calls_from_messages`."""


def find_tool_requests(
    models: list[NormalizedSpan], ancestries: AncestryBySpanId
) -> tuple[list[ToolCallRequest], bool]:
    """Return the named tool requests of `models` in order, and whether there may be others."""
    requests: list[ToolCallRequest] = []
    is_complete, has_unread_parts = True, False
    for model in models:
        if not model.output_items:
            is_complete = is_complete and model.error is not None
            continue
        previous_count = len(requests)
        for item in model.output_items:
            if item.kind == "request" and item.name:
                requests.append(ToolCallRequest(item, model))
            elif item.kind in ("request", "unrecognized"):
                is_complete, has_unread_parts = False, True
        if model.has_dropped_attributes or (
            len(requests) == previous_count
            and (model.requested_tools or not model.output_items[-1].text)
        ):
            is_complete = False
    if is_complete or not any(
        model.history or model.inputs or model.duplicate_spans for model in models
    ):
        return requests, has_unread_parts
    return _recover_requests_from_history(requests, models, ancestries), has_unread_parts


def _recover_requests_from_history(
    requests: list[ToolCallRequest], models: list[NormalizedSpan], ancestries: AncestryBySpanId
) -> list[ToolCallRequest]:
    """Return `requests`, completed from the history of the next model call in the same scope.

    That history repeats a response whose own span is missing it or has only part of it.
    """
    items_by_model_id: dict[bytes, list[MessageItem]] = defaultdict(list)
    for request in requests:
        items_by_model_id[request.model_span.span_id].append(request.item)
    incomplete_by_scope: dict[bytes, NormalizedSpan] = {}
    for model in models:
        scope_span_id = ancestries[model.span_id].scope_span_id
        if incomplete_model := incomplete_by_scope.get(scope_span_id):
            history_requests = [
                item for item in model.get_latest_input() if item.kind == "request" and item.name
            ]
            if history_requests and len(history_requests) >= len(
                items_by_model_id[incomplete_model.span_id]
            ):
                own_items = {i.call_id: i for i in items_by_model_id[incomplete_model.span_id]}
                items_by_model_id[incomplete_model.span_id] = [
                    own
                    if _is_truncated_name(item.name, own := own_items.get(item.call_id, item))
                    else item
                    for item in history_requests
                ]
                del incomplete_by_scope[scope_span_id]
        if items_by_model_id[model.span_id] and not model.has_dropped_attributes:
            incomplete_by_scope.pop(scope_span_id, None)
        elif model.error is None and (model.has_dropped_attributes or not _is_text_response(model)):
            incomplete_by_scope[scope_span_id] = model
    return [
        ToolCallRequest(item, model)
        for model in models
        for item in items_by_model_id[model.span_id]
    ]


def _is_truncated_name(name: str | None, request: MessageItem) -> bool:
    return bool(name and request.name and name != request.name and request.name.startswith(name))


def restore_truncated_names(
    requests: list[ToolCallRequest],
    tools: list[NormalizedSpan],
    models: list[NormalizedSpan],
    calls: dict[bytes, Step],
) -> None:
    """Give each call of `tools` that matches no request the longer name that its call id has."""
    matched_ids = {request.tool_span.span_id for request in requests if request.tool_span}
    requests_by_id = {r.item.call_id: r for r in requests if not r.tool_span}
    for tool in tools:
        if not tool.call_id or tool.span_id in matched_ids or tool.span_id not in calls:
            continue
        if request := requests_by_id.get(tool.call_id):
            if _is_truncated_name(tool.name, request.item):
                request.tool_span, calls[tool.span_id].name = tool, request.item.name
        elif (index := bisect_left(models, tool.end, key=attrgetter("start"))) < len(models):
            for item in models[index].get_latest_input()[: 2 * _MAX_CANDIDATES]:
                if item.call_id == tool.call_id and _is_truncated_name(tool.name, item):
                    calls[tool.span_id].name = item.name


def _is_text_response(model: NormalizedSpan) -> bool:
    return bool(model.output_items and model.output_items[-1].text and not model.requested_tools)


def match_tool_spans(
    requests: list[ToolCallRequest], tools: list[NormalizedSpan]
) -> dict[bytes, ToolCallRequest]:
    """Link each span in `tools` to its request, and return the requests by tool span id.

    Call ids are used only to choose among the pending requests for the same tool.
    """
    requests_by_span_id = {}
    pending_by_name: dict[str | None, list[ToolCallRequest]] = defaultdict(list)
    future_requests = requests[::-1]
    for tool in tools:
        while future_requests and future_requests[-1].model_span.start <= tool.start:
            request = future_requests.pop()
            pending_by_name[request.item.name].append(request)
        if pending := pending_by_name.get(tool.name):
            index, is_unambiguous = (
                _select_request(pending, tool) if len(pending) > 1 else (0, True)
            )
            request = requests_by_span_id[tool.span_id] = pending.pop(index)
            request.tool_span, request.is_unambiguous = tool, is_unambiguous
    return requests_by_span_id


def _select_request(pending: list[ToolCallRequest], tool: NormalizedSpan) -> tuple[int, bool]:
    """Return the index of the request for `tool` in `pending`, and whether it is unambiguous."""
    latest_model = pending[-1].model_span
    recent_indexes = range(max(0, len(pending) - _MAX_CANDIDATES), len(pending))
    turn_indexes = [i for i in recent_indexes if pending[i].model_span is latest_model]
    candidate_indexes = turn_indexes + [
        i for i in reversed(recent_indexes) if pending[i].model_span is not latest_model
    ]
    if len(turn_indexes) == _MAX_CANDIDATES:  # a turn with many calls starts them in request order
        candidate_indexes = [*range(recent_indexes.start)[:_MAX_CANDIDATES], *candidate_indexes]
    for index in candidate_indexes:
        if tool.call_id and pending[index].item.call_id == tool.call_id:
            return index, True
    if tool.args is not None or tool.inputs is not None:
        for index in candidate_indexes:
            args = attributes.parse_arguments(pending[index].item.args)
            if args is not None and (args == tool.args or _is_only_value(tool.inputs, args)):
                return index, True
    return candidate_indexes[0], len(turn_indexes) == 1


def _is_only_value(unnamed_value: str | None, args: dict[str, Any]) -> bool:
    return len(args) == 1 and any(
        unnamed_value in (str(value), attributes.to_text(value)) for value in args.values()
    )


def attach_tool_results(requests: list[ToolCallRequest], models: list[NormalizedSpan]) -> None:
    """Set the `result` of `requests` from the messages of `models`.

    A history is parsed only while some request has no result from a tool span.
    """
    requests_by_model_id = defaultdict(list)
    for request in requests:
        requests_by_model_id[request.model_span.span_id].append(request)
    pending: dict[tuple[str, str | None], list[ToolCallRequest]] = defaultdict(list)
    missing_result_count = 0
    for model in models:
        if missing_result_count:
            missing_result_count -= _attach_results(model.get_latest_input(), model, pending)
        pending["name", None] = requests_by_model_id[model.span_id][::-1]
        for request in pending["name", None]:
            missing_result_count += _needs_result(request)
            pending["id", request.item.call_id].append(request)
            pending["name", request.item.name].append(request)
        if model.output_items and any(item.kind == "result" for item in model.output_items):
            missing_result_count -= _attach_results(
                model.output_items, model, pending
            )  # tools that the provider runs


def _needs_result(request: ToolCallRequest) -> bool:
    return request.tool_span is None or (
        request.tool_span.outputs is None and request.tool_span.error is None
    )


def _attach_results(
    items: list[MessageItem],
    consumer_span: NormalizedSpan,
    pending: dict[tuple[str, str | None], list[ToolCallRequest]],
) -> int:
    """Attach the results in `items` to `pending` requests; return how many of those needed one."""
    resolved_count = 0
    pairs = pair_requests_with_results(items)
    # Results with neither a name nor an id answer the previous response's requests in order.
    if len(pairs) != len(pending["name", None]):
        pending["name", None] = []
    for history_request, result in pairs:
        call_id = (history_request and history_request.call_id) or result.call_id
        name = history_request.name if history_request else result.name
        requests_with_id = pending.get(("id", call_id)) if call_id else None
        stack = pending.get(("name", name), []) if requests_with_id is None else requests_with_id
        while stack and stack[-1].result:
            stack.pop()
        if stack and requests_with_id and history_request:
            if _is_truncated_name(stack[-1].item.name, history_request):
                stack[-1].item = history_request
            elif _is_truncated_name(name, stack[-1].item):
                name = None
        if not stack or (name and stack[-1].item.name != name):
            continue
        if requests_with_id is None and call_id and stack[-1].item.call_id:
            continue  # the result of an earlier trace's call
        request = stack.pop()
        request.result, request.consumer_span = result, consumer_span
        if history_request and attributes.parse_arguments(request.item.args) is None:
            request.item = history_request
        resolved_count += _needs_result(request)
    return resolved_count


def fill_step_from_request(step: Step, request: ToolCallRequest) -> None:
    """Fill the missing arguments and result of `step` from `request`, if it is unambiguous."""
    if not request.is_unambiguous:
        return
    if step.args is None or step.partial_args:
        args = attributes.parse_arguments(request.item.args)
        if args is not None:
            step.args, step.partial_args = args, False
    if step.text is None and request.result:
        step.text = request.result.text
        step.ok = step.ok and not request.result.failed


def infer_calls_from_messages(
    requests: list[ToolCallRequest],
    ancestries: AncestryBySpanId,
    agents: list[NormalizedSpan],
    *,
    has_tool_spans: bool,
    ended: bool,
) -> list[Step]:
    """Return a step for each call that appears in messages but has no tool span.

    If `has_tool_spans` is true, a request with neither a span nor a result gets no step, unless
    the provider ran it.
    """
    traced_tool_names = {request.item.name for request in requests if request.tool_span}
    agent_names = {_slugify_name(agent.agent_name) for agent in agents if agent.agent_name}
    steps = []
    provider_call_counts: Counter[bytes] = Counter()
    for request in requests:
        item, model, result = request.item, request.model_span, request.result
        if request.tool_span or item.name in ANSWER_TOOLS:
            continue
        request.is_provider_run = _is_provider_run(request)
        if has_tool_spans and result is None and not request.is_provider_run:
            continue
        name = _slugify_name(item.name or "")
        handoff_target = name.removeprefix("transfer_to_")
        args = attributes.parse_arguments(item.args)
        if has_tool_spans and (
            handoff_target in agent_names or (handoff_target != name and not args and not ended)
        ):
            continue  # a handoff, whose agent span arrives only when that agent finishes
        consumer_span = request.consumer_span or model
        ancestry = ancestries[model.span_id]
        step = Step(
            "tool",
            model.end,
            max(model.end + 1, consumer_span.start),
            item.name,
            args,
            result.text if result else None,
            None if result is None else not result.failed,
            model.agent_name or ancestry.agent_name,
            model.span_id.hex(),
            parent=ancestry.tool_span.span_id.hex() if ancestry.tool_span else None,
            timed=False,
            arrived=model.arrival_time
            if result is None or not has_tool_spans
            else max(model.arrival_time, consumer_span.arrival_time),
            tentative=not ended and (result is None or has_tool_spans),
        )
        if request.is_provider_run:  # the provider runs its calls in order, before it responds
            provider_call_counts[model.span_id] += 1
            step.start = model.start + 2 * provider_call_counts[model.span_id]
            step.end = step.start + 1
            if item.is_provider_run or request.consumer_span is model:
                step.tentative = False  # no tool span can arrive for it
        elif step.ok and (model.origin.emits_tool_spans or item.name in traced_tool_names):
            step.ok = None  # an executed call would have a span, so the result may be a rejection
        steps.append(step)
    return steps


def _is_provider_run(request: ToolCallRequest) -> bool:
    """Return whether the provider ran `request`, which has no tool span."""
    model = request.model_span
    if request.consumer_span is model or is_provider_run(request.item):
        return True
    # A finished response whose text follows the request did not wait for the client.
    return (
        request.result is None
        and model.requested_tools is False
        and _is_text_response(model)
        and any(item is request.item for item in (model.output_items or [])[-_MAX_CANDIDATES:])
    )


def _slugify_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def find_unnamed_call_indexes(
    models: list[NormalizedSpan],
    requests: list[ToolCallRequest],
    activity_times: list[int],
    ancestries: AncestryBySpanId,
    has_tool_spans: bool,
) -> list[int]:
    """Return the indexes of the `models` that requested tools whose names are unknown.

    A model call is excluded if one of `activity_times` follows it and accounts for the request.
    """
    named_model_ids = {request.model_span.span_id for request in requests}
    candidate_ids = {
        model.span_id
        for model in models
        if model.span_id not in named_model_ids
        and (model.requested_tools or (not has_tool_spans and _may_have_requested_tools(model)))
    }
    if not candidate_ids:
        return []
    indexes = []
    next_call_by_scope: dict[bytes, tuple[int, float]] = {}
    for index in range(len(models) - 1, -1, -1):
        model = models[index]
        scope_span_id = ancestries[model.span_id].scope_span_id
        if model.span_id not in candidate_ids:
            next_call_by_scope[scope_span_id] = model.start, math.inf
            continue
        next_start, time_limit = next_call_by_scope.get(scope_span_id, _NO_NEXT_CALL)
        if next_start > model.start and next_start > model.end - 1_000_000:  # not a concurrent call
            time_limit = next_start
        next_call_by_scope[scope_span_id] = model.start, time_limit
        activity_index = bisect_left(activity_times, model.start)
        if activity_index == len(activity_times) or activity_times[activity_index] > time_limit:
            indexes.append(index)
    return indexes


def _may_have_requested_tools(model: NormalizedSpan) -> bool:
    """Return whether `model` may have requested tools despite its finish reason.

    This applies to a client library that hides the response and gives no usable finish reason.
    """
    if model.origin.instrumentation is None or model.error is not None or _is_text_response(model):
        return False
    # Gemini's finish reason is "stop" even when it requests tools.
    return model.requested_tools is None or "gemini" in (model.name or "")
