"""Removal of a user's data from the quarantine directory, and from its sources in the journal."""

from collections.abc import Collection
from pathlib import Path

from spanwarden.collector.ingestion import SegmentControl
from spanwarden.collector.pipeline.control import PipelineControl
from spanwarden.errors import InputError
from spanwarden.storage.data_directory import (
    QUARANTINE_DIRECTORY_NAME,
    fsync_directory,
    write_atomically,
)
from spanwarden.storage.database import Store
from spanwarden.storage.journal import JournalEntry
from spanwarden.storage.operations import ErasureSelection, QuarantineErasure
from spanwarden.storage.queries.erasure import find_user_sessions
from spanwarden.traces.dialects.mapping_settings import SpanMapping
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader


def erase_quarantined_data(
    store: Store,
    pipeline: PipelineControl,
    segments: SegmentControl,
    mapping: SpanMapping | None,
    selection: ErasureSelection,
    dry_run: bool,
) -> QuarantineErasure:
    """Remove the selected traces from quarantined requests, and erase each file that is unreadable.

    An unreadable file, such as a damaged database or segment, may hold anyone's data. It is kept if
    `selection` matches nothing, which may be a typing error.
    """
    directory = store.data_directory / QUARANTINE_DIRECTORY_NAME
    with store.maintenance_lock:
        paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
        paths = [path for path in paths if path.stat().st_size]
        request_paths = [path for path in paths if _read_request(path)]
        crash_paths = [path for path in request_paths if _get_entry_number(path) is not None]
        dead_letter_paths = sorted(set(request_paths).difference(crash_paths))
        sessions = find_user_sessions(store, selection.user_ids)
        matched_ids = _match_dead_letters(
            dead_letter_paths, TraceReader(mapping), selection, sessions
        )
        trace_ids = {*matched_ids, *(each.strip().lower() for each in selection.trace_ids)}
        names = [*selection.user_ids, *selection.session_ids, *(key[-1] for key in sessions)]
        crash_ids = trace_ids.union(*(_search_request(path, names) for path in crash_paths))

        def filter_file(path: Path) -> bytes:
            request = _read_request(path)
            erased_ids = crash_ids if path in crash_paths else trace_ids
            return _remove_traces(*request, erased_ids) if request else b""

        changed_paths = [path for path in paths if len(filter_file(path)) < path.stat().st_size]
        if not selection.has_stored_traces and set(changed_paths).isdisjoint(request_paths):
            return QuarantineErasure([], [], list(map(str, changed_paths)))
        if not dry_run and changed_paths:
            pipeline.call_after_flush(lambda _: segments.close_segment())
            # The files identify the entries, so they are changed last to allow a retry.
            _rewrite_journal(store, changed_paths, crash_ids)
            for path in changed_paths:
                # An empty segment file still records that the damage was reported.
                if (content := filter_file(path)) or path.suffix == ".segment":
                    write_atomically(path, content)
                else:
                    path.unlink(missing_ok=True)
            fsync_directory(directory)
    return QuarantineErasure([str(path) for path in changed_paths], matched_ids)


def _get_entry_number(path: Path) -> int | None:
    """Return the number of the journal entry that `path` is a copy of, or that it starts with."""
    prefix = path.name.partition(".")[0]
    return int(prefix) if prefix.isdecimal() else None


def _read_request(path: Path) -> tuple[otlp.Signal, bytes] | None:
    """Return the signal and content of `path`, if it is an OTLP request."""
    if path.suffix != ".pb":
        return None
    signal: otlp.Signal = "logs" if path.name.endswith(".logs.pb") else "traces"
    try:
        otlp.parse_request(signal, payload := path.read_bytes())
    except InputError:
        return None
    return signal, payload


def _remove_traces(signal: otlp.Signal, payload: bytes, trace_ids: Collection[str]) -> bytes:
    return otlp.select_traces(signal, payload, lambda trace_id: trace_id.hex() not in trace_ids)


def _match_dead_letters(
    paths: list[Path],
    reader: TraceReader,
    selection: ErasureSelection,
    stored_sessions: Collection[tuple[str | None, str | None, str]],
) -> list[str]:
    """Return the traces in `paths` of the selected sessions and users, as the store would."""
    headers = [
        (
            trace.trace_id,
            (trace.service, trace.environment, trace.session_id),
            {trace.user_id, *trace.other_user_ids} - {None},
        )
        for trace in read_trajectories(filter(None, map(_read_request, paths)), reader)
    ]
    user_ids = set(selection.user_ids)
    sessions = {
        *stored_sessions,
        *(key for _, key, users in headers if key[-1] and users & user_ids),
    }
    return [
        trace_id
        for trace_id, session, users in headers
        if session[-1] in selection.session_ids
        or (users & user_ids if users else session in sessions)
    ]


def _search_request(path: Path, names: list[str]) -> set[str]:
    """Return the traces with a record or resource that contains any of `names`.

    The request at `path` crashes the pipeline, so its spans must not be normalized.
    """
    signal, payload = _read_request(path) or ("traces", b"")
    needles = [name.encode() for name in names]
    return {
        item.trace_id.hex()
        for resource, _, items in otlp.list_scopes(signal, otlp.parse_request(signal, payload))
        for item in items
        if any(map((resource.SerializeToString() + item.SerializeToString()).__contains__, needles))
    }


def _rewrite_journal(store: Store, paths: list[Path], trace_ids: Collection[str]) -> None:
    """Remove `trace_ids` and corrupt data from the originals of `paths`, which no row lists."""
    numbers_by_path = {path: number for path in paths if (number := _get_entry_number(path))}
    crash_numbers = {number for path, number in numbers_by_path.items() if path.suffix == ".pb"}

    def filter_entry(entry: JournalEntry, payload: bytes) -> bytes:
        is_quarantined = entry.number in crash_numbers
        return _remove_traces(entry.signal, payload, trace_ids) if is_quarantined else payload

    for segment in store.journal.find_segments(numbers_by_path.values()):
        store.journal.rewrite_segment(segment, filter_entry, keep_corrupt=False)
