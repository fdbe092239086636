"""Decides which stored traces are searched for the secrets of which masks."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from spanwarden.redaction.copies import is_high_entropy
from spanwarden.storage import remasking
from spanwarden.storage.database import Store
from spanwarden.storage.remasking import MaskRecord, TraceLocation

_MAX_MASKS = 64
"""The limit for one trace, and for one session."""
_MAX_EARLIER_TURNS = 1000
_NEIGHBOR_DISTANCE = 100
_MAX_NEIGHBOR_MASKS = 16


@dataclass
class SearchPlan:
    records_by_trace: dict[bytes, set[MaskRecord]] = field(default_factory=dict)
    """The masks to search each trace for, each with a trace that has it."""
    entry_numbers: set[int] = field(default_factory=set)
    """The journal entries of the traces in `records_by_trace`."""
    new_records: list[MaskRecord] = field(default_factory=list)

    def add_trace(self, trace: TraceLocation, records: Iterable[MaskRecord]) -> None:
        if records := set(records):
            self.records_by_trace.setdefault(bytes.fromhex(trace.trace_id), set()).update(records)
            self.entry_numbers.update(trace.entry_numbers)


def plan_search(store: Store, positions: range) -> SearchPlan:
    """Return the search that the new rows at `positions` require.

    A secret is searched for in its trace and its session. A low-entropy secret could be a common
    word elsewhere; a high-entropy one is also searched for in the rows near its first occurrence.
    """
    plan, masked_traces = SearchPlan(), remasking.list_masked_traces(store, positions)
    min_position = positions.start - _NEIGHBOR_DISTANCE
    current_masks = {mask for _, masks in masked_traces for mask in list(masks)[:_MAX_MASKS]}
    records = remasking.list_mask_records(store, positions, min_position, current_masks)
    known_pairs = {(record.session_id, record.mask) for record in records}
    known_masks = {record.mask for record in records}
    searched_masks: dict[str, set[str]] = {}
    for trace, masks in masked_traces:
        searched_masks[trace.trace_id] = {mask for mask in masks if masks[mask]}
        for mask in list(masks)[:_MAX_MASKS]:
            record = MaskRecord(trace.position, trace.trace_id, trace.session_id, mask)
            if not masks[mask]:
                plan.add_trace(trace, [record])
            is_new_pair = trace.session_id and (trace.session_id, mask) not in known_pairs
            if is_new_pair or mask not in known_masks:
                known_pairs.add((trace.session_id, mask))
                known_masks.add(mask)
                plan.new_records.append(record)
    if not (records := records + plan.new_records):
        return plan
    neighbors = _list_first_occurrences(records, min_position)
    session_masks = _group_by_session(records)
    for trace in remasking.list_traces_in_range(store, positions):
        candidates = {*session_masks[trace.session_id], *_select_near(neighbors, trace.position)}
        searched = searched_masks.get(trace.trace_id, ())
        plan.add_trace(trace, (record for record in candidates if record.mask not in searched))
    new_session_masks = _group_by_session(plan.new_records)
    for trace in remasking.list_session_traces(
        store, list(filter(None, new_session_masks)), positions.start, _MAX_EARLIER_TURNS
    ):
        plan.add_trace(trace, new_session_masks[trace.session_id])
    if new_neighbors := [record for record in neighbors if record.position >= positions.start]:
        for trace in remasking.list_traces_in_range(store, range(min_position, positions.start)):
            plan.add_trace(trace, _select_near(new_neighbors, trace.position))
    return plan


def _group_by_session(records: Iterable[MaskRecord]) -> defaultdict[str | None, list[MaskRecord]]:
    """Return the latest masks of each session."""
    masks_by_session: defaultdict[str | None, list[MaskRecord]] = defaultdict(list)
    for record in records:
        if record.session_id:
            masks = masks_by_session[record.session_id]
            masks.append(record)
            del masks[:-_MAX_MASKS]
    return masks_by_session


def _list_first_occurrences(records: list[MaskRecord], min_position: int) -> list[MaskRecord]:
    """Return the first record of each high-entropy mask, if it is at `min_position` or later."""
    first_records = {record.mask: record for record in reversed(records)}
    return sorted(
        (
            record
            for record in first_records.values()
            if record.position >= min_position and is_high_entropy(record.mask.encode())
        ),
        key=lambda record: record.position,
    )


def _select_near(records: list[MaskRecord], position: int) -> list[MaskRecord]:
    """Return those of the sorted `records` that are nearest to `position`."""
    index = bisect_left(records, position, key=lambda record: record.position)
    half_count = _MAX_NEIGHBOR_MASKS // 2
    return [
        record
        for record in records[max(index - half_count, 0) : index + half_count]
        if abs(record.position - position) <= _NEIGHBOR_DISTANCE
    ]
