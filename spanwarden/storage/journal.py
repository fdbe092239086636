"""The write-ahead log: append-only segment files of compressed OTLP requests.

The journal makes an acknowledgement durable and is also the permanent copy of the raw spans, so
each byte is compressed and written once. Entries are numbered from 1 without gaps, and a segment
is named after its first entry. A writer never reopens a segment. An incomplete frame is therefore
a torn write that was never acknowledged, whereas a missing entry number indicates corruption.
"""

import contextlib
import errno
import functools
import mmap
import os
import shutil
import struct
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spanwarden.errors import InputError
from spanwarden.storage.data_directory import (
    JOURNAL_DIRECTORY_NAME,
    fsync_directory,
    open_private_file,
    write_atomically,
)

if TYPE_CHECKING:
    from spanwarden.traces.otlp.protobuf import Signal

MAX_SEGMENT_BYTES = 16 * 2**20
MAX_SEGMENT_ENTRIES = 4096
RESERVED_DISK_BYTES = 256 * 2**20
"""Disk space, at most a tenth of the disk, that stays free for database commits and compaction."""

_MAGIC = b"SWJ1"
_HEADER_FIELDS = struct.Struct("<4sQ??Idd32sII")
_HEADER_BYTES = _HEADER_FIELDS.size + 4
# Each model span repeats its conversation, often at a greater distance than the default window.
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.window_log: 23,
    zstd.CompressionParameter.hash_log: 15,
}


class JournalCorruptionError(InputError):
    """Raised when an entry that was written to disk is missing or fails its checksum."""


class JournalEntry(NamedTuple):
    number: int
    signal: Signal
    imported: bool
    record_count: int
    """The number of spans or log records."""
    arrival_time: float
    """Seconds on the settle clock."""
    received_at: float
    """Seconds since the epoch."""
    ruleset_version: str


class _FrameLocation(NamedTuple):
    """An entry, with the offset, length and CRC-32 of its compressed body in a segment."""

    entry: JournalEntry
    offset: int
    length: int
    checksum: int


def _encode_header(entry: JournalEntry, length: int, checksum: int) -> bytes:
    number, signal, *other_fields, ruleset_version = entry
    fields = _HEADER_FIELDS.pack(
        _MAGIC, number, signal == "logs", *other_fields, ruleset_version.encode(), length, checksum
    )
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def _is_valid_header(header: bytes) -> bool:
    return zlib.crc32(header[:-4]).to_bytes(4, "little") == header[-4:]


def _encode_frame(entry: JournalEntry, body: bytes) -> bytes:
    return _encode_header(entry, len(body), zlib.crc32(body)) + body


@functools.lru_cache(maxsize=32)
def _scan_segment(path: Path, _inode: int, size: int, _mtime_ns: int) -> dict[int, _FrameLocation]:
    """Return the complete frames in `path` by entry number. The other arguments key the cache."""
    frames: dict[int, _FrameLocation] = {}
    if not size:
        return frames
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = 0
        while 0 <= offset <= len(data) - _HEADER_BYTES:
            body_offset = offset + _HEADER_BYTES
            header = data[offset:body_offset]
            if not _is_valid_header(header):
                offset = data.find(_MAGIC, offset + 1)
                continue
            _, number, is_logs, *other_fields, padded_version, length, checksum = (
                _HEADER_FIELDS.unpack_from(header)
            )
            offset = body_offset + length
            if offset <= len(data):
                signal = "logs" if is_logs else "traces"
                version = padded_version.rstrip(b"\0").decode()
                entry = JournalEntry._make((number, signal, *other_fields, version))
                frames[number] = _FrameLocation(entry, body_offset, length, checksum)
    return frames


def _load_frame_index(segment: Path) -> dict[int, _FrameLocation]:
    try:
        stat = segment.stat()
        return _scan_segment(segment, stat.st_ino, stat.st_size, stat.st_mtime_ns)
    except FileNotFoundError:  # deleted by retention since it was listed
        return {}


def _read_body(segment: Path, frame: _FrameLocation) -> bytes:
    with segment.open("rb") as file:
        return os.pread(file.fileno(), frame.length, frame.offset)


def _is_segment_corrupt(segment: Path) -> bool:
    end_offset = 0
    for frame in _load_frame_index(segment).values():
        is_contiguous = frame.offset == end_offset + _HEADER_BYTES
        if not is_contiguous or zlib.crc32(_read_body(segment, frame)) != frame.checksum:
            return True
        end_offset = frame.offset + frame.length
    return _has_corrupt_header(segment, end_offset)


def _has_corrupt_header(segment: Path, offset: int) -> bool:
    with segment.open("rb") as file:
        header = os.pread(file.fileno(), _HEADER_BYTES, offset)
    return len(header) == _HEADER_BYTES and any(header) and not _is_valid_header(header)


def _get_first_entry_number(segment: Path) -> int:
    return int(segment.stem)


class Journal:
    """Reads the journal of `data_directory`, also while a `JournalWriter` appends to it."""

    def __init__(self, data_directory: Path) -> None:
        self.directory = data_directory / JOURNAL_DIRECTORY_NAME
        self._rewrite_lock = threading.Lock()
        self._cached_segments: list[Path] = []

    def list_segments(self) -> list[Path]:
        return sorted(self.directory.glob("*.segment"))

    def iter_entries(self, start_number: int = 1) -> Iterator[JournalEntry]:
        """Yield the readable entries whose number is at least `start_number`."""
        segments = self.list_segments()
        first_numbers = [*map(_get_first_entry_number, segments), 2**64]
        for index in range(max(bisect_right(first_numbers, start_number) - 1, 0), len(segments)):
            for frame in _load_frame_index(segments[index]).values():
                if start_number <= frame.entry.number < first_numbers[index + 1]:
                    yield frame.entry

    def read_entries(self, numbers: Sequence[int]) -> Iterator[tuple[JournalEntry, bytes]]:
        """Yield the entry and the OTLP request for each of `numbers`."""
        for number in numbers:
            with self._rewrite_lock:
                # Listing thousands of segments costs more than a read, so do it only on a miss.
                if (location := self._find_frame(number)) is None:
                    self._cached_segments = self.list_segments()
                if (location := location or self._find_frame(number)) is None:
                    raise JournalCorruptionError(f"entry {number} is missing from {self.directory}")
                segment, frame = location
                body = _read_body(segment, frame)
            if zlib.crc32(body) != frame.checksum:
                raise JournalCorruptionError(f"entry {number} in {segment} is damaged")
            yield frame.entry, zstd.decompress(body)

    def has_corrupt_tail(self, number: int) -> bool:
        """Return whether entry `number` follows the last readable one and has a corrupt header."""
        for segment in self.list_segments()[-1:]:
            frames = _load_frame_index(segment).values()
            if last_frame := max(frames, key=lambda frame: frame.offset, default=None):
                next_number = last_frame.entry.number + 1
                next_offset = last_frame.offset + last_frame.length
            else:
                next_number, next_offset = _get_first_entry_number(segment), 0
            if next_number == number:
                return _has_corrupt_header(segment, next_offset)
        return False

    def find_corrupt_segments(self) -> list[Path]:
        """Return the segments with a corrupt header or body. A torn last write is excluded."""
        return [segment for segment in self.list_segments() if _is_segment_corrupt(segment)]

    def _find_frame(self, number: int) -> tuple[Path, _FrameLocation] | None:
        segments = self._cached_segments
        index = bisect_right(segments, number, key=_get_first_entry_number) - 1
        frame = _load_frame_index(segments[index]).get(number) if index >= 0 else None
        return frame and (segments[index], frame)

    def find_segments(self, numbers: Iterable[int]) -> list[Path]:
        """Return the segments whose range of entries includes one of `numbers`."""
        segments = self.list_segments()
        first_numbers = list(map(_get_first_entry_number, segments))
        indexes = {bisect_right(first_numbers, number) - 1 for number in numbers}
        return [segments[index] for index in sorted(indexes) if index >= 0]

    def list_entry_sizes(self, segment: Path) -> list[tuple[JournalEntry, int]]:
        """Return each entry of `segment` with its size on disk, in bytes."""
        frames = _load_frame_index(segment).values()
        return [(frame.entry, _HEADER_BYTES + frame.length) for frame in frames]

    def has_unframed_bytes(self, segment: Path) -> bool:
        """Return whether `segment` has a truncated write, or an entry with a corrupt header."""
        return sum(size for _, size in self.list_entry_sizes(segment)) < segment.stat().st_size

    def rewrite_segment(
        self,
        segment: Path,
        transform: Callable[[JournalEntry, bytes], bytes],
        *,
        keep_corrupt: bool = True,
    ) -> None:
        """Replace each request in `segment` with the result of `transform`.

        The segment must be closed, and all its entries committed to the database. An entry whose
        request becomes empty is deleted. Corrupt data is deleted unless `keep_corrupt` is true.
        """
        encoded_frames, is_changed = [], False
        for frame in _load_frame_index(segment).values():
            body = _read_body(segment, frame)
            if zlib.crc32(body) != frame.checksum:
                header = _encode_header(frame.entry, frame.length, frame.checksum)
                encoded_frames += [header + body] if keep_corrupt else []
                is_changed |= not keep_corrupt
                continue
            payload = zstd.decompress(body)
            new_payload = transform(frame.entry, payload)
            is_changed |= new_payload != payload
            if new_payload:
                new_body = body if new_payload == payload else zstd.compress(new_payload)
                encoded_frames.append(_encode_frame(frame.entry, new_body))
        with self._rewrite_lock:
            if not encoded_frames:
                segment.unlink(missing_ok=True)
            elif is_changed or (not keep_corrupt and self.has_unframed_bytes(segment)):
                write_atomically(segment, b"".join(encoded_frames))


class JournalWriter:
    """Appends entries to `journal`. The process must hold the lock of the data directory."""

    def __init__(
        self,
        journal: Journal,
        next_entry_number: int,
        max_segment_entries: int = MAX_SEGMENT_ENTRIES,
    ) -> None:
        self.next_entry_number = next_entry_number
        self._max_segment_entries = max_segment_entries
        self._directory = journal.directory
        self._directory.mkdir(mode=0o700, exist_ok=True)
        fsync_directory(self._directory.parent)
        self._compressor = zstd.ZstdCompressor(options=_COMPRESSION_OPTIONS)
        self.active_segment: Path | None = None
        """The segment that is open for writing."""
        self._file: FileIO | None = None
        self._first_entry_number = next_entry_number

    def append_entries(self, requests: Sequence[tuple[JournalEntry, bytes]]) -> None:
        """Write and fsync `requests`, whose entries must be numbered from `next_entry_number`."""
        data = b"".join(
            _encode_frame(
                entry, self._compressor.compress(payload, zstd.ZstdCompressor.FLUSH_FRAME)
            )
            for entry, payload in requests
        )
        disk = shutil.disk_usage(self._directory)
        if disk.free - len(data) < min(RESERVED_DISK_BYTES, disk.total // 10):
            raise OSError(errno.ENOSPC, f"the disk has only {disk.free // 2**20} MiB free")
        file = self._file or self._start_segment()
        start_offset = file.tell()
        try:
            unwritten = memoryview(data)
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
            os.fsync(file.fileno())
        except OSError:
            # After a failed write or fsync the file's state is undefined, so it is never reused.
            with contextlib.suppress(OSError):
                file.truncate(start_offset)
            self.close()
            raise
        self.next_entry_number += len(requests)
        if (
            start_offset + len(data) >= MAX_SEGMENT_BYTES
            or self.next_entry_number - self._first_entry_number >= self._max_segment_entries
        ):
            self.close()

    def close(self) -> None:
        """Close the active segment. The next `append_entries` starts a new one."""
        file, self._file, self.active_segment = self._file, None, None
        if file is not None:
            file.close()

    def _start_segment(self) -> FileIO:
        path = self._directory / f"{self.next_entry_number:016}.segment"
        file = FileIO(path, "w", opener=open_private_file)
        fsync_directory(self._directory)
        self._file, self.active_segment = file, path
        self._first_entry_number = self.next_entry_number
        return file
