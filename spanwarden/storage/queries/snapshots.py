"""Snapshots: files that the store's process writes to a temporary directory for a client to read.

No other process can open the database, and this one must not write to a path that a client chose.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from spanwarden.errors import InputError, NotFoundError
from spanwarden.storage.data_directory import (
    JOURNAL_DIRECTORY_NAME,
    MASK_KEY_FILENAME,
    QUARANTINE_DIRECTORY_NAME,
    TEMPORARY_DIRECTORY_NAME,
    create_temporary_directory,
    open_private_file,
)
from spanwarden.storage.operations import OperationContext, operation

if TYPE_CHECKING:
    from spanwarden.storage.client import StoreConnection
    from spanwarden.storage.database import Store

_CHUNK_BYTES = 8 * 2**20
_FILE_NAME_PATTERN = re.compile(r"(?:[\w-]+/)?\w[\w.-]*")


class Snapshot(msgspec.Struct):
    name: str
    files: list[str]


@operation("prepare_backup", takes_context=True)
def prepare_backup(context: OperationContext) -> Snapshot:
    """Create a snapshot of the complete data directory.

    The database is copied first, then the segments, then the rule sets, so that whatever a file
    refers to is in a later one. Files that can still grow are copied, and the others are linked.
    """
    store = context.store
    # A flush masks pending secrets, but a failing daemon needs a backup too.
    with suppress(InputError, OSError):
        context.require_collector().flush()
    with create_snapshot_directory(store) as directory, store.maintenance_lock:
        store.copy_database(directory)
        store.guard.copy_file(directory)
        journal_directory = directory / JOURNAL_DIRECTORY_NAME
        journal_directory.mkdir()
        segments = store.journal.list_segments()
        for segment in segments[:-1]:
            os.link(segment, journal_directory / segment.name)
        for segment in segments[-1:]:
            shutil.copy(segment, journal_directory)
        for path in store.state_log.list_files():
            shutil.copy2(path, journal_directory)
        if (source := store.data_directory / QUARANTINE_DIRECTORY_NAME).exists():
            shutil.copytree(source, directory / source.name, copy_function=os.link)
        if (key_path := store.data_directory / MASK_KEY_FILENAME).exists():
            shutil.copy(key_path, directory)
        return describe_snapshot(directory)


@operation("read_snapshot")
def read_snapshot(store: Store, name: str, file: str, offset: int) -> bytes:
    """Return the chunk at `offset` of `file` in the snapshot `name`; it is empty at the end."""
    directory = _get_snapshot_directory(store, name)
    if not (_FILE_NAME_PATTERN.fullmatch(file) and (directory / file).is_file()):
        raise NotFoundError(f"snapshot {name} has no file {file!r}")
    with (directory / file).open("rb") as source:
        return os.pread(source.fileno(), _CHUNK_BYTES, max(offset, 0))


@operation("discard_snapshot")
def discard_snapshot(store: Store, name: str) -> None:
    """Delete the files of the snapshot `name`."""
    shutil.rmtree(_get_snapshot_directory(store, name))


def download_snapshot(
    connection: StoreConnection, snapshot: Snapshot, output_directory: Path, *, fsync: bool = True
) -> None:
    """Copy the files of `snapshot` to `output_directory`, then discard the snapshot."""
    try:
        for file in snapshot.files:
            if not _FILE_NAME_PATTERN.fullmatch(file):
                raise NotFoundError(f"snapshot {snapshot.name} has an invalid file name: {file!r}")
            output_path = output_directory / file
            output_path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(output_path, "wb", opener=open_private_file) as output:
                while chunk := connection.run_operation(
                    read_snapshot, snapshot.name, file, output.tell()
                ):
                    output.write(chunk)
                if fsync:
                    output.flush()
                    os.fsync(output.fileno())
    finally:
        connection.run_operation(discard_snapshot, snapshot.name)


@contextmanager
def create_snapshot_directory(store: Store) -> Iterator[Path]:
    """Yield a new temporary directory, which is deleted only if the block raises."""
    directory = create_temporary_directory(store.data_directory)
    try:
        yield directory
    except BaseException:
        shutil.rmtree(directory)
        raise


def _get_snapshot_directory(store: Store, name: str) -> Path:
    directory = store.data_directory / TEMPORARY_DIRECTORY_NAME / name
    if not (re.fullmatch(r"\w+", name) and directory.is_dir()):
        raise NotFoundError(f"there is no snapshot {name!r}")
    return directory


def describe_snapshot(directory: Path) -> Snapshot:
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return Snapshot(directory.name, sorted(map(str, paths)))
