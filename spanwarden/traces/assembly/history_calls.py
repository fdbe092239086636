"""Finds the tool calls that only the history of a later model request shows."""

import re
from collections import Counter, defaultdict

from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.assembly.tool_requests import ToolCallRequest
from spanwarden.traces.assembly.unread_calls import build_unread_call
from spanwarden.traces.model import UnreadCall
from spanwarden.traces.normalization.messages.items import MessageItem, pair_requests_with_results
from spanwarden.traces.normalization.span import ANSWER_TOOLS, NormalizedSpan

HISTORY_CALL_SHAPE = "a tool call that only a later request's history shows"

# In each message format, one of these occurs once for each tool result.
_RESULT_MARKERS = (
    "tool_call_response",
    "tool_call_id",
    "tool_use_id",
    "_call_output",
    "function_response",
    "toolResult",
)
_search_rejection = re.compile(
    r"\b(?:tool|call|execution|invocation|user)\b.{0,60}\b(?:rejected|denied|not approved)\b",
    re.IGNORECASE,
).search


def may_have_history_calls(
    models: list[NormalizedSpan], requests: list[ToolCallRequest], tools: list[NormalizedSpan]
) -> bool:
    """Return whether the histories of `models` may show more calls than `requests` and `tools`.

    Parsing every history is slow, so this counts the results in the last one where it can.
    """
    if not models or not (models[-1].inputs or models[-1].history or models[-1].duplicate_spans):
        return False
    if not tools:
        return True
    if isinstance(models[-1].history, list):  # parsing discarded all but its last turn
        known_ids = {request.item.call_id for request in requests} | {t.call_id for t in tools}
        items = (item for model in models for item in model.get_latest_input())
        if any(item.kind == "result" and item.call_id not in known_ids for item in items):
            return True
    last_history, first_history = models[-1].inputs or "", models[0].inputs or ""
    for marker in _RESULT_MARKERS:
        if result_count := _count_results(last_history, marker):
            earlier_count = _count_results(first_history, marker)
            if earlier_count and any(i.kind == "result" for i in models[0].get_latest_input()[-1:]):
                return True  # the run resumes with the result of an earlier trace's request
            return result_count - earlier_count > max(len(requests), len(tools))
    return not tools[0].origin.emits_tool_spans or (
        len(requests) > len(tools)
        and sum(request.item.name not in ANSWER_TOOLS for request in requests) > len(tools)
    )


def _count_results(history: str, marker: str) -> int:
    """Return the occurrences of `marker` in `history`, except as the key of a null."""
    count = history.count(marker)
    if count and marker == "tool_call_id":  # MLflow writes it for every message
        count -= history.count(f'{marker}": null')
    return count


def add_history_calls(
    requests: list[ToolCallRequest],
    models: list[NormalizedSpan],
    tools: list[NormalizedSpan],
    ancestries: AncestryBySpanId,
) -> tuple[list[ToolCallRequest], list[UnreadCall]]:
    """Return `requests` completed from the histories of `models`, and the other calls in them.

    A call is added to a response only if the next history repeats that response. Otherwise the
    call has no known model span, and may belong to an earlier trace.
    """
    items_by_model_id: dict[bytes, list[MessageItem]] = defaultdict(list)
    for request in requests:
        items_by_model_id[request.model_span.span_id].append(request.item)
    known_ids = {request.item.call_id for request in requests} | {tool.call_id for tool in tools}
    known_ids.discard(None)
    unrequested_counts = _count_unrequested_tools(requests, tools)
    unread_calls = []
    previous_by_scope: dict[bytes, NormalizedSpan] = {}
    for model in models:
        scope_span_id = ancestries[model.span_id].scope_span_id
        previous = previous_by_scope.get(scope_span_id)
        if model.error is None:
            previous_by_scope[scope_span_id] = model
        if previous is None and _is_standalone_request(model):
            continue  # each request is its own trace, so an earlier trace has the calls
        history = model.get_latest_input()
        if not history or (previous is None and history[-1].kind == "user"):
            continue
        previous_items = items_by_model_id[previous.span_id] if previous else []
        new_items, is_continuation = _find_new_calls(history, previous, previous_items, known_ids)
        if new_items and previous is None:
            new_items = _exclude_rejected_calls(new_items, history)
        for item in new_items:
            if item.call_id:
                known_ids.add(item.call_id)
            if unrequested_counts[item.name] > 0:
                unrequested_counts[item.name] -= 1
            elif is_continuation and item.kind == "request" and item.name:
                previous_items.append(item)
            elif item.name not in ANSWER_TOOLS and (item.name or not tools):
                shape = HISTORY_CALL_SHAPE
                if item.kind == "unrecognized":
                    shape = item.text or shape
                unread_calls.append(build_unread_call(shape, item.name, model, model.start))
    completed_requests = [
        ToolCallRequest(item, model)
        for model in models
        for item in items_by_model_id[model.span_id]
    ]
    return completed_requests, unread_calls


def _is_standalone_request(model: NormalizedSpan) -> bool:
    """Return whether `model` is a root span, and not a run that its own library's spans were in."""
    scope = model.origin.scope
    return not model.parent_id and all(span.origin.scope != scope for span in model.duplicate_spans)


def _count_unrequested_tools(
    requests: list[ToolCallRequest], tools: list[NormalizedSpan]
) -> dict[str | None, int]:
    """Return the number of `tools` minus the number of `requests`, by tool name."""
    counts: dict[str | None, int] = defaultdict(int)
    for tool in tools:
        counts[tool.name] += 1
    for request in requests:
        counts[request.item.name] -= 1
    return counts


def _exclude_rejected_calls(
    calls: list[MessageItem], history: list[MessageItem]
) -> list[MessageItem]:
    """Return `calls` without those whose result in `history` reports a denied approval.

    Handoffs are excluded too, since the agent that they start receives them as history.
    """
    rejected_ids = {
        id(request)
        for request, result in pair_requests_with_results(history)
        if _search_rejection((result.text or "")[:200])
    }
    return [
        call
        for call in calls
        if id(call) not in rejected_ids and not (call.name or "").startswith("transfer_to_")
    ]


def _find_new_calls(
    history: list[MessageItem],
    previous: NormalizedSpan | None,
    previous_requests: list[MessageItem],
    known_ids: set[str | None],
) -> tuple[list[MessageItem], bool]:
    """Return the unknown calls in `history`, and whether it repeats the response of `previous`."""
    if all(item.call_id in known_ids for item in history if item.kind not in ("user", "assistant")):
        return [], False
    previous_output = (previous and previous.output_items) or []
    previous_ids = {item.call_id for item in previous_requests}
    calls = [item for item in history if item.kind in ("request", "unrecognized")]
    history_ids = {item.call_id for item in calls if item.call_id}
    # Some libraries omit or regenerate ids, so the remaining requests are matched by name.
    unmatched_counts = Counter(
        item.name for item in previous_requests if item.call_id not in history_ids
    )
    unmatched_counts.update(item.name for item in previous_output if item.kind == "unrecognized")
    previous_texts = {item.text for item in previous_output if item.kind == "assistant"} - {None}
    is_continuation = any(
        item.kind == "assistant" and item.text in previous_texts for item in history
    )
    new_calls = []
    for item in calls:
        if item.call_id in known_ids and not (item.call_id in previous_ids and item.name is None):
            is_continuation |= item.call_id in previous_ids
        elif unmatched_counts[item.name] > 0:
            unmatched_counts[item.name] -= 1
            is_continuation = True
        elif item.call_id not in known_ids:
            new_calls.append(item)
    if previous and not (calls or previous_requests or previous.requested_tools):
        new_calls = [
            result
            for _, result in pair_requests_with_results(history)
            if result.call_id not in known_ids
        ]
    if new_calls and previous:  # a call that `previous` had already received is not its request
        received = {(item.call_id, item.name) for item in previous.get_latest_input()}
        new_calls = [
            item
            for item in new_calls
            if not item.call_id or (item.call_id, item.name) not in received
        ]
    return new_calls, is_continuation
