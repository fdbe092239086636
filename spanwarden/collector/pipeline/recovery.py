"""Journal replay after a restart, and quarantine of entries that are corrupt or crash it."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from spanwarden.collector.backlog import JournaledBatch
from spanwarden.collector.metrics.instruments import CollectorMetrics
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.storage.data_directory import QUARANTINE_DIRECTORY_NAME, write_atomically
from spanwarden.storage.database import Store
from spanwarden.storage.journal import JournalCorruptionError
from spanwarden.storage.trace_repository import read_checkpoint

MAX_CRASHES = 3
"""An entry is quarantined after this many consecutive crashes during its replay."""

# Contains the number of the entry being replayed, and the number of attempts to replay it.
_CRASH_MARKER_FILENAME = "replaying"

log = logging.getLogger(__name__)


class ResumePoint(NamedTuple):
    next_entry_number: int
    clock_time: float


def find_resume_point(store: Store) -> ResumePoint:
    """Return the entry number and the settle clock time at which ingestion resumes."""
    checkpoint = read_checkpoint(store)
    next_entry_number, clock_time = checkpoint.next_entry_number, checkpoint.clock_time
    for entry in store.journal.iter_entries(next_entry_number - 1):
        next_entry_number = max(next_entry_number, entry.number + 1)
        clock_time = max(clock_time, entry.arrival_time)
    # The number of a corrupt last entry is not reused, so that the replay reports it.
    next_entry_number += store.journal.has_corrupt_tail(next_entry_number)
    return ResumePoint(next_entry_number, clock_time)


def recover_pipeline(
    driver: PipelineDriver, store: Store, end_entry_number: int, metrics: CollectorMetrics
) -> None:
    """Replay the entries from the checkpoint to `end_entry_number`, exclusive, and commit them."""
    processor, now = driver.processor, 0.0
    for batch in replay_journal(store, processor.next_entry_number, end_entry_number, metrics):
        now = batch.entry.arrival_time
        driver.ingest_batches([batch])
        processor.advance_time(now)
        driver.commit_if_due(now)
    processor.next_entry_number = end_entry_number
    driver.commit_traces(now, flush_all=True, allows_suspension=True)
    clear_crash_marker(store)


def replay_journal(
    store: Store, start: int, stop: int, metrics: CollectorMetrics
) -> Iterator[JournaledBatch]:
    """Yield the entries in `range(start, stop)` that are neither corrupt nor quarantined.

    Process each batch before requesting the next: a crash is attributed to the last one yielded.
    """
    quarantine_directory = store.data_directory / QUARANTINE_DIRECTORY_NAME
    marker_file = store.data_directory / _CRASH_MARKER_FILENAME
    crash_entry_number = crash_count = 0
    with suppress(FileNotFoundError, ValueError):
        crash_entry_number, crash_count = map(int, marker_file.read_text().split())
    for number in range(start, stop):
        try:
            ((entry, payload),) = store.journal.read_entries([number])
        except JournalCorruptionError as error:
            _quarantine_segment(store, number, error)
            metrics.entries_quarantined.labels("damaged").inc()
            continue
        suffix = "logs.pb" if entry.signal == "logs" else "pb"
        quarantine_file = quarantine_directory / f"{number}.{suffix}"
        previous_attempts = crash_count if number == crash_entry_number else 0
        if previous_attempts >= MAX_CRASHES:
            quarantine_directory.mkdir(exist_ok=True)
            write_atomically(quarantine_file, payload)
            log.error(
                "journal entry %d crashes the pipeline; quarantined as %s", number, quarantine_file
            )
            metrics.entries_quarantined.labels("crashing").inc()
        if not quarantine_file.exists():
            marker_file.write_text(f"{number} {previous_attempts + 1}")
            yield JournaledBatch.from_payload(entry, payload)


def record_quarantined_entries(store: Store, metrics: CollectorMetrics) -> None:
    """Add the files in the quarantine directory to `metrics`.

    They are counted at every start until removed, so a crash before a scrape cannot hide them.
    """
    quarantine_directory = store.data_directory / QUARANTINE_DIRECTORY_NAME
    for reason, suffix in (("damaged", "segment"), ("crashing", "pb")):
        file_count = len(list(quarantine_directory.glob(f"[0-9]*.{suffix}")))
        metrics.entries_quarantined.labels(reason).inc(file_count)


def clear_crash_marker(store: Store) -> None:
    """Reset the crash count, after a replay completed or failed for a storage error."""
    (store.data_directory / _CRASH_MARKER_FILENAME).unlink(missing_ok=True)


def _quarantine_segment(store: Store, entry_number: int, error: JournalCorruptionError) -> None:
    directory = store.data_directory / QUARANTINE_DIRECTORY_NAME
    log.error("acknowledged spans are lost: %s; copying the segment to %s", error, directory)
    directory.mkdir(exist_ok=True)
    for segment in store.journal.find_segments([entry_number]):
        if not (directory / segment.name).exists():
            shutil.copy(segment, directory)
