"""Recognizes the span of a call that the guard denied, so that rules do not treat it as run."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from spanwarden.client.denials import format_denial_reference
from spanwarden.traces.model import Step, Trajectory, UnreadCall

type DenialLookup = Callable[[str, Step], str | None]
"""Given a trace id and a call, returns the message with which the daemon denied that call."""

_REFERENCE_PREFIX = "(spanwarden denial "
_search_reference = re.compile(r"\(spanwarden denial ([0-9a-f]{32})\)").search
_MESSAGE_PREFIX = "This call "
_WRAPPER_WORDS = {
    *("text", "type", "content", "result", "status", "message", "reason"),
    *("error", "denied", "blocked", "allowed", "false"),
}
_MAX_START_DELAY_NS = 10**8
"""Shorter than a model request, so a call that starts within it cannot repeat a denial's id."""
_MAX_CANDIDATE_CALLS = 8
_HIDDEN_RESULT_SHAPE = "a denied call whose result is hidden"


class DenialRecord(Struct, frozen=True, gc=False):
    """A denial that the agent's process reported outside any tool result."""

    span_id: str
    """The span that was current."""
    time: int
    id: str | None = None
    tool: str | None = None
    """`None` if it is the tool of `span_id`."""
    is_enforced: bool = False
    """True if the reporter prevented the call. Otherwise the agent may have ignored the denial."""
    call_id: str | None = None


def get_denial_id(call: Step) -> str | None:
    """Return the denial id that the result of `call` refers to, which may be unconfirmed."""
    return match[1] if (match := _search_reference(call.text or "")) else None


def is_call_to(call: Step, tool: str | None) -> bool:
    """Return whether `call` is to `tool`. An MCP client may prefix the name of its server."""
    return call.name == tool or (call.name or "").endswith(f"_{tool}")


def has_denial_result(call: Step) -> bool:
    """Return whether `call` failed, or returned only a denial's message in an error wrapper."""
    if call.ok is False:
        return True
    text = call.text or ""
    if not (match := _search_reference(text)) or (start := text.find(_MESSAGE_PREFIX)) < 0:
        return False
    wrapper = f"{text[:start]} {text[match.end() :]}".lower()
    return all(word[0] in _WRAPPER_WORDS for word in re.finditer(r"\w+", wrapper))


def apply_denial_records(trace: Trajectory, records: Iterable[DenialRecord]) -> None:
    """Move the calls of `trace` that `records` account for to `denied_calls`, one for each id.

    A call whose result does not show whether the agent obeyed becomes an `UnreadCall`.
    """
    calls_by_span_id, calls_by_denial_id = {}, defaultdict(list)
    for call in _list_leaf_calls(trace):
        calls_by_span_id[call.span_id] = call
        calls_by_denial_id[get_denial_id(call)].append(call)
    calls_by_denial_id.pop(None, None)
    matched_ids: set[int] = set()
    used_keys: set[str] = set()
    for record in records:
        if (key := record.id or record.span_id) in used_keys:
            continue
        calls = calls_by_denial_id.get(record.id, [])[:_MAX_CANDIDATE_CALLS]
        denied_call = next((each for each in calls if _is_result_of(each, record, trace)), None)
        if (matched_call := denied_call or calls_by_span_id.get(record.span_id)) is None:
            continue
        if id(matched_call) in matched_ids:
            continue
        if denied_call:
            trace.denied_calls.append(denied_call)
        elif not _may_hide_result_of(matched_call, record):
            continue
        elif record.is_enforced:
            text = format_denial_reference(record.id) if record.id else matched_call.text
            call = replace(matched_call, text=text, ok=False, call_id=record.call_id)
            trace.denied_calls.append(call)
        else:
            call = matched_call
            trace.unread_calls.append(
                UnreadCall(_HIDDEN_RESULT_SHAPE, call.start, call.end, call.name, call.arrived)
            )
        matched_ids.add(id(matched_call))
        used_keys.add(key)
    trace.calls = [call for call in trace.calls if id(call) not in matched_ids]
    trace.denied_calls.sort(key=attrgetter("start"))


def split_denied_calls(trace: Trajectory, find_denial: DenialLookup) -> Trajectory:
    """Return `trace` with each call that `find_denial` confirms moved to `denied_calls`.

    The calls that are already there are looked up first, so that each denial is used once.
    """
    for call in trace.calls:
        if call.text and _REFERENCE_PREFIX in call.text:
            break
    else:
        if not trace.denied_calls:
            return trace
    denied_calls = [
        replace(call, text=find_denial(trace.trace_id, call) or call.text)
        for call in trace.denied_calls
    ]
    used_ids, matched_ids = {None, *map(get_denial_id, denied_calls)}, set()
    for call in _list_leaf_calls(trace):
        if (denial_id := get_denial_id(call)) not in used_ids and find_denial(trace.trace_id, call):
            used_ids.add(denial_id)
            matched_ids.add(id(call))
            denied_calls.append(call)
    calls = [call for call in trace.calls if id(call) not in matched_ids]
    return replace(trace, calls=calls, denied_calls=sorted(denied_calls, key=attrgetter("start")))


def copy_denials(reread: Trajectory, stored: Trajectory) -> Trajectory:
    """Return `reread`, split by the denials that the daemon confirmed for the same trace."""
    if not stored.denied_calls:
        return reread
    texts = {
        (call.span_id, call.name, get_denial_id(call)): call.text for call in stored.denied_calls
    }
    return split_denied_calls(
        reread, lambda _, call: texts.get((call.span_id, call.name, get_denial_id(call)))
    )


def restore_denied_calls(trace: Trajectory) -> Trajectory:
    """Return `trace` with its denied calls among `calls`, as attempts that failed."""
    attempts = [replace(call, ok=False) for call in trace.denied_calls]
    calls = sorted([*trace.calls, *attempts], key=lambda call: call.start)
    return replace(trace, calls=calls, denied_calls=[])


def _list_leaf_calls(trace: Trajectory) -> list[Step]:
    """Return the calls inside which no other step ran."""
    parent_ids = {step.parent for step in trace.calls + trace.model_calls} - {None}
    return [call for call in trace.calls if call.span_id not in parent_ids]


def _is_result_of(call: Step, record: DenialRecord, trace: Trajectory) -> bool:
    """Return whether `call`, whose result has the id of `record`, is the call that it denied.

    A model that has read the message can make a later call, such as a shell command, return it.
    """
    if not is_call_to(call, record.tool):
        return False
    if call.span_id == record.span_id:
        return record.is_enforced or has_denial_result(call)
    index = bisect_right(trace.model_calls, record.time, key=attrgetter("start"))
    if index < len(trace.model_calls) and trace.model_calls[index].start < call.start:
        return False
    return (index > 0 or call.start < record.time + _MAX_START_DELAY_NS) and has_denial_result(call)


def _may_hide_result_of(call: Step, record: DenialRecord) -> bool:
    """Return whether `call`, whose span has `record`, is its call with an incomplete result."""
    if record.tool is None:
        return True
    is_hidden = call.text is None or call.partial_text or (record.is_enforced and call.ok is False)
    return is_hidden and is_call_to(call, record.tool)
