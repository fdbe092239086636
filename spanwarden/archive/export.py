"""Incremental export of one store to an archive."""

import hashlib
import socket
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import msgspec
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from spanwarden.archive.filesystem import ArchiveFileSystem
from spanwarden.archive.format import (
    FORMAT_VERSION,
    VERSION_KEY,
    build_progress_path,
    build_trace_path,
)
from spanwarden.collector.operations import flush_collector, get_status
from spanwarden.storage.client import RemoteConnection, StoreConnection, connect_to_store
from spanwarden.storage.queries.archive import (
    get_archive_backlog,
    read_archive_page,
    record_archived_position,
)
from spanwarden.storage.queries.erasure import record_copy

TARGET_FILE_BYTES = 16 * 2**20

_STATISTICS_COLUMNS = ["service", "environment", "started_at", "received_at", "verdict", "revision"]
_DICTIONARY_COLUMNS = ["service", "environment", "verdict", "verdict_by_rule", "ruleset", "release"]


class ExportProgress(msgspec.Struct):
    archive: str
    traces: int = 0
    """The number of rows added. A trace that changed since the last export counts again."""
    files: int = 0
    bytes: int = 0
    position: int = 0
    """The position up to which the archive holds every row of the store."""


class _ParquetBuffer:
    """Builds one Parquet file in memory."""

    def __init__(self, schema: Any) -> None:
        self.sink = pyarrow.BufferOutputStream()
        self.row_count = 0
        self._first_revision = 0
        self._digest = hashlib.sha256()
        self._writer = pyarrow.parquet.ParquetWriter(
            self.sink,
            schema.with_metadata({VERSION_KEY: str(FORMAT_VERSION)}),
            compression="zstd",
            use_dictionary=_DICTIONARY_COLUMNS,
            write_statistics=_STATISTICS_COLUMNS,
            write_page_checksum=True,
        )

    def append_table(self, table: Any) -> None:
        self._writer.write_table(table)
        self._first_revision = self._first_revision or table["revision"][0].as_py()
        self.row_count += len(table)
        self._digest.update(repr(table.select(["trace_id", "revision"]).to_pydict()).encode())

    def finish_file(self, day: date, source: str) -> tuple[str, bytes]:
        """Close the writer, and return the file's path in the archive and its content.

        The path includes a hash of the rows, so a repeated export reuses it, and an export of
        different rows never does, even from a restored backup.
        """
        self._writer.close()
        path = build_trace_path(day, source, self._first_revision, self._digest.hexdigest()[:12])
        return path, self.sink.getvalue().to_pybytes()


def export_store(
    data_directory: Path, url: str | None, archive_location: str
) -> tuple[ExportProgress, int]:
    """Export the store at `url` or in `data_directory` to the archive at `archive_location`.

    Return the totals, and the number of spans that a stopped store has yet to process.
    """
    with connect_to_store(data_directory, url, write=True) as store:
        pending_count = 0
        if isinstance(store, RemoteConnection):
            store.run_operation(flush_collector)
        else:
            pending_count = store.run_operation(get_status).pending
        *_, totals = export_to_archive(store, ArchiveFileSystem(archive_location))
    return totals, pending_count


def export_to_archive(
    connection: StoreConnection,
    archive: ArchiveFileSystem,
    settle_seconds: float = 0.0,
    idle_seconds: float = 0.0,
    target_file_bytes: int = TARGET_FILE_BYTES,
) -> Iterator[ExportProgress]:
    """Write the rows that `archive` does not hold, and yield the running totals after each page.

    The caller may stop at any yield. See `get_archive_backlog` for `settle_seconds` and
    `idle_seconds`.
    """
    backlog = connection.run_operation(
        get_archive_backlog, archive.name, settle_seconds, idle_seconds
    )
    progress_path = build_progress_path(backlog.source)
    # The store's position is lower after a restore, and the archive's after it was emptied.
    position_text = (archive.read_file(progress_path) or b"").strip()
    position = min(backlog.archived_position, int(position_text) if position_text.isdigit() else 0)
    progress = ExportProgress(archive.name, position=position)
    if position < backlog.end_position:
        host_prefix = f"{socket.gethostname()}:" if archive.is_local else ""
        connection.run_operation(record_copy, "archive", host_prefix + archive.name)
    yield progress
    buffers: dict[date, _ParquetBuffer] = {}
    while position < backlog.end_position:
        page = connection.run_operation(read_archive_page, position, backlog.end_position)
        position = page.last_position
        for day, table in _split_by_day(page.rows):
            if day not in buffers:
                buffers[day] = _ParquetBuffer(table.schema)
            buffers[day].append_table(table)
        buffered_bytes = sum(buffer.sink.tell() for buffer in buffers.values())
        if position == backlog.end_position or buffered_bytes >= target_file_bytes:
            for day, buffer in buffers.items():
                path, content = buffer.finish_file(day, backlog.source)
                archive.write_file(path, content)
                progress.traces += buffer.row_count
                progress.files += 1
                progress.bytes += len(content)
            buffers.clear()
            archive.write_file(progress_path, b"%d\n" % position)
            connection.run_operation(record_archived_position, archive.name, position)
            progress.position = position
        yield progress


def _split_by_day(arrow_stream: bytes) -> Iterator[tuple[date, Any]]:
    """Yield a table for each arrival date in `arrow_stream`.

    Start times are not used, because a sender could spread them over any number of days.
    """
    if arrow_stream:
        table = pyarrow.ipc.open_stream(arrow_stream).read_all()
        days = table["received_at"].cast(pyarrow.date32())
        for day in days.unique():
            yield day.as_py(), table.filter(pyarrow.compute.equal(days, day))
