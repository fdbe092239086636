"""Backup of a store to a new data directory."""

import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from spanwarden.errors import InputError
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.data_directory import (
    DATABASE_FILENAME,
    QUARANTINE_DIRECTORY_NAME,
    fsync_directory,
    is_data_directory_locked,
    lock_data_directory,
)
from spanwarden.storage.queries.erasure import RECORD_COPY_SQL, record_copy
from spanwarden.storage.queries.snapshots import download_snapshot, prepare_backup


def create_backup(data_directory: Path, url: str | None, output_directory: Path) -> list[str]:
    """Copy the store at `url` or in `data_directory` to the absolute path `output_directory`.

    A store of an earlier format is not migrated, so the release that wrote it opens both copies.
    Return the warnings of `verify_backup`. Raise `InputError` if `output_directory` is not empty.
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty; a backup never overwrites files")
    location = f"{socket.gethostname()}:{output_directory}"
    if url is None and _needs_migration(data_directory):
        from spanwarden.storage.database_file import connect_database

        with lock_data_directory(data_directory):
            warnings = _write_backup(output_directory, partial(_copy_files, data_directory))
            with connect_database(data_directory / DATABASE_FILENAME, write=True) as connection:
                connection.execute(RECORD_COPY_SQL, ["backup", location])
        return warnings
    with connect_to_store(data_directory, url, write=True) as store:
        warnings = _write_backup(
            output_directory,
            lambda path: download_snapshot(store, store.run_operation(prepare_backup), path),
        )
        store.run_operation(record_copy, "backup", location)
    return warnings


def verify_backup(directory: Path) -> list[str]:
    """Read all of `directory`, and raise `InputError` if a daemon could not start on it.

    Return a warning for each loss of original spans, unless the daemon has already set it aside.
    """
    from spanwarden.storage.database import DatabaseError, Store

    try:
        with closing(Store(directory)) as store:
            for table in store.list_tables():
                # DuckDB verifies the checksum of each block that it reads.
                store.query_rows(f"SELECT bit_xor(hash(COLUMNS(*))) FROM {table}")
            versions = {version for (version,) in store.query_rows("SELECT version FROM rulesets")}
            entry_rows = store.query_rows(
                "SELECT unnest(entries) FROM traces "
                "UNION SELECT unnest(range(replay_from, next_entry)) FROM progress"
            )
    except (DatabaseError, InputError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the backup failed verification and was deleted: {cause}") from error
    versions.update(version for version, _ in store.state_log.iter_rulesets())
    missing_numbers = {number for (number,) in entry_rows}
    for entry in store.journal.iter_entries():
        missing_numbers.discard(entry.number)
        if entry.ruleset_version not in versions:
            raise InputError(
                "the backup failed verification and was deleted: "
                f"it lacks the rules of journal entry {entry.number}"
            )
    segments = {
        *store.journal.find_corrupt_segments(),
        *store.journal.find_segments(missing_numbers),
    }
    warnings = [
        f"journal segment {segment.name} is damaged, or an entry after it is missing"
        for segment in sorted(segments)
        if not (directory / QUARANTINE_DIRECTORY_NAME / segment.name).exists()
    ]
    if missing_numbers and not store.journal.find_segments([min(missing_numbers)]):
        warnings.append(f"the journal segment of entry {min(missing_numbers)} is missing")
    return warnings


def _write_backup(output_directory: Path, write_files: Callable[[Path], None]) -> list[str]:
    """Call `write_files` on a temporary directory, verify it, and rename it `output_directory`."""
    parent = output_directory.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output_directory.name}-", dir=parent) as name:
        temporary_directory = Path(name)
        write_files(temporary_directory)
        warnings = verify_backup(temporary_directory)
        for directory in (temporary_directory, *filter(Path.is_dir, temporary_directory.iterdir())):
            fsync_directory(directory)
        temporary_directory.replace(output_directory)
        fsync_directory(parent)
    return warnings


def _needs_migration(data_directory: Path) -> bool:
    """Return whether `data_directory` has a readable, unused database of an earlier format."""
    if is_data_directory_locked(data_directory):
        return False
    from spanwarden.storage.database import DatabaseError
    from spanwarden.storage.database_file import (
        FORMAT_VERSION,
        connect_database,
        read_format_version,
    )

    try:
        with connect_database(data_directory / DATABASE_FILENAME, write=False) as connection:
            return read_format_version(connection) < FORMAT_VERSION
    except DatabaseError, InputError:
        return False


def _copy_files(data_directory: Path, output_directory: Path) -> None:
    """Copy and sync the files of `data_directory`, which the caller must have locked."""
    # The output may be inside the data directory.
    ignore = shutil.ignore_patterns(glob.escape(output_directory.name))
    shutil.copytree(data_directory, output_directory, ignore=ignore, dirs_exist_ok=True)
    for path in filter(Path.is_file, output_directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
