"""Removal of traces from every file in the data directory."""

import shutil
from collections.abc import Collection

from spanwarden.collector.ingestion import SegmentControl
from spanwarden.collector.pipeline.control import PipelineControl
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.storage.data_directory import TEMPORARY_DIRECTORY_NAME
from spanwarden.storage.database import Store
from spanwarden.storage.maintenance import compact_database
from spanwarden.storage.queries.traces import find_entry_numbers
from spanwarden.traces.otlp.protobuf import select_traces


def erase_traces(
    store: Store, pipeline: PipelineControl, segments: SegmentControl, trace_ids: Collection[str]
) -> None:
    """Remove `trace_ids` from the journal, then from the database.

    The rows list the journal entries of each trace, so deleting them last allows a retry after
    a crash.
    """
    journal, erased_ids = store.journal, set(trace_ids)
    rewritten_entries: set[int] = set()
    # A row does not list the entries that contain only non-GenAI log records of its trace.
    unlisted_entries = {entry.number for entry in journal.iter_entries() if entry.signal == "logs"}
    # Nor does it list a truncated write, which may still be readable in part.
    with store.maintenance_lock:
        damaged_segments = filter(journal.has_unframed_bytes, journal.list_segments())
        unlisted_entries.update(int(segment.stem) for segment in damaged_segments)

    def delete_rows_if_rewritten(driver: PipelineDriver) -> set[int]:
        """Return the entries that remain to be rewritten. If there are none, delete the rows."""
        remaining_entries = (
            find_entry_numbers(store, trace_ids) | unlisted_entries
        ) - rewritten_entries
        if not remaining_entries:
            driver.delete_traces(trace_ids)
        segments.close_segment()
        return remaining_entries

    with store.maintenance_lock:
        while entry_numbers := pipeline.call_after_flush(delete_rows_if_rewritten):
            pipeline.flush()
            for segment in journal.find_segments(entry_numbers):
                journal.rewrite_segment(
                    segment,
                    lambda entry, payload: select_traces(
                        entry.signal, payload, lambda trace_id: trace_id.hex() not in erased_ids
                    ),
                    keep_corrupt=False,
                )
            rewritten_entries |= entry_numbers
        compact_database(store)
        shutil.rmtree(store.data_directory / TEMPORARY_DIRECTORY_NAME, ignore_errors=True)
