"""Groups items by key and spills them to disk above a memory limit.

The spill files are unlinked, so they never outlive the process.
"""

import heapq
import itertools
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import IO

MEMORY_LIMIT_BYTES = 256 * 2**20
_BLOCKS_PER_RUN = 1024


class SpillFile:
    """Stores blocks of bytes in a private temporary file, which is created on the first write."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write_block(self, block: bytes) -> tuple[int, int]:
        """Append `block`, and return its offset and size."""
        if self._file is None:
            import tempfile

            self._file = tempfile.TemporaryFile(prefix="spanwarden-")  # noqa: SIM115
        offset = self._file.tell()
        self._file.write(block)
        self._file.flush()
        return offset, len(block)

    def read_block(self, offset: int, size: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


class ExternalGrouper[Item]:
    """An external group-by. Callers append to `buffered_groups`, then call `record_added_bytes`."""

    def __init__(self, memory_limit_bytes: int = MEMORY_LIMIT_BYTES) -> None:
        self.buffered_groups: defaultdict[bytes, list[Item]] = defaultdict(list)
        self._memory_limit_bytes = memory_limit_bytes
        self._buffered_bytes = 0
        self._spill_file = SpillFile()
        self._sorted_runs: list[list[tuple[int, int]]] = []

    def would_spill(self, size_bytes: int) -> bool:
        """Return whether `record_added_bytes(size_bytes)` would spill `buffered_groups`."""
        return self._buffered_bytes + size_bytes > self._memory_limit_bytes

    def add_item(self, key: bytes, item: Item, size_bytes: int) -> None:
        self.buffered_groups[key].append(item)
        self.record_added_bytes(size_bytes)

    def record_added_bytes(self, size_bytes: int) -> None:
        """Add `size_bytes` to the buffered size, and spill if that exceeds the memory limit."""
        self._buffered_bytes += size_bytes
        if self._buffered_bytes > self._memory_limit_bytes:
            self._spill_groups()

    def drain_groups(self) -> Iterator[tuple[bytes, list[Item]]]:
        """Yield and remove each group, in insertion order or, after a spill, in key order."""
        if not self._sorted_runs:
            for key in list(self.buffered_groups):
                yield key, self.buffered_groups.pop(key)
            return
        buffered = ((key, self.buffered_groups.pop(key)) for key in sorted(self.buffered_groups))
        try:
            merged_groups = heapq.merge(
                *map(self._read_run, self._sorted_runs), buffered, key=itemgetter(0)
            )
            for key, entries in itertools.groupby(merged_groups, itemgetter(0)):
                yield key, [item for _, items in entries for item in items]
        finally:
            self._spill_file.close()

    def _spill_groups(self) -> None:
        groups = sorted(self.buffered_groups.items(), key=itemgetter(0))
        block_length = len(groups) // _BLOCKS_PER_RUN + 1
        blocks = (
            pickle.dumps(groups[index : index + block_length], 5)
            for index in range(0, len(groups), block_length)
        )
        self._sorted_runs.append([self._spill_file.write_block(block) for block in blocks])
        self.buffered_groups.clear()
        self._buffered_bytes = 0

    def _read_run(self, run: list[tuple[int, int]]) -> Iterator[tuple[bytes, list[Item]]]:
        for location in run:
            yield from pickle.loads(self._spill_file.read_block(*location))
