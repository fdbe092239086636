"""Exports the tables of the `sql` command, or the parts of them that a query reads."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanwarden.errors import InputError
from spanwarden.storage.operations import operation
from spanwarden.storage.queries.snapshots import (
    Snapshot,
    create_snapshot_directory,
    describe_snapshot,
)
from spanwarden.storage.sql_views import Selection, build_view, list_view_names
from spanwarden.storage.trace_chunks import query_batches

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

    from spanwarden.storage.database import Cursor, Store

_RECORD_BATCH_ROWS = 16_384


@operation("list_tables")
def list_tables(store: Store) -> list[str]:
    """Return the names of the tables that the `sql` command can query."""
    return list_view_names()


@operation("prepare_tables")
def prepare_tables(store: Store, tables: list[str]) -> Snapshot:
    """Create a consistent snapshot of `tables`, each as a directory of Parquet files.

    Unknown names are ignored.
    """
    table_names = [name for name in list_tables(store) if name in tables]
    with create_snapshot_directory(store) as directory, store.open_snapshot() as cursor:
        for name in table_names:
            (directory / name).mkdir()
            for index, batch in enumerate(_iter_batches(cursor, name, None)):
                path = directory / name / f"{index:08}.parquet"
                batch.write_parquet(str(path), row_group_size=8192)
        return describe_snapshot(directory)


@operation("prepare_selections")
def prepare_selections(store: Store, selections: dict[str, Selection]) -> Snapshot:
    """Create a consistent snapshot of `selections`, each as an Arrow stream named by its table."""
    import duckdb

    with create_snapshot_directory(store) as directory, store.open_snapshot() as cursor:
        for name, selection in selections.items():
            try:
                _validate_selection(cursor, name, selection)
                batches = _iter_batches(cursor, name, selection)
                _write_arrow_stream(batches, selection.limit, directory / name)
            except (duckdb.ProgrammingError, duckdb.ConversionException) as error:
                raise InputError(f"cannot export table {name}: {error}") from error
        return describe_snapshot(directory)


def _validate_selection(cursor: Cursor, name: str, selection: Selection) -> None:
    if name not in list_view_names():
        raise InputError(f"there is no table {name!r}")
    columns = cursor.sql(build_view(name).query).columns
    if unknown_columns := set(selection.list_used_columns()).difference(columns):
        raise InputError(f"table {name} has no column {min(unknown_columns)!r}")


def _write_arrow_stream(batches: Iterator[DuckDBPyRelation], limit: int | None, path: Path) -> None:
    """Write the rows of `batches` to `path`, up to `limit` if it is set."""
    import pyarrow

    options = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with ExitStack() as stack:
        writer, row_count = None, 0
        for batch in batches:
            limited_batch = batch if limit is None else batch.limit(limit - row_count)
            reader: Any = limited_batch.to_arrow_reader(_RECORD_BATCH_ROWS)
            writer = writer or stack.enter_context(
                pyarrow.ipc.new_stream(str(path), reader.schema, options=options)
            )
            for record_batch in reader:
                writer.write_batch(record_batch)
                row_count += len(record_batch)
            if row_count == limit:
                return


def _iter_batches(
    cursor: Cursor, name: str, selection: Selection | None
) -> Iterator[DuckDBPyRelation]:
    """Yield the rows of `selection` in at least one relation, which provides the schema."""
    is_sparse = bool(cursor.execute("SELECT 1 FROM default_results LIMIT 1").fetchall())
    query, source, condition = build_view(name, selection, is_sparse=is_sparse)
    if source is None:
        yield cursor.sql(query)
        return
    incomplete_columns = {*source.content_columns, *(source.sparse_columns if is_sparse else ())}
    if incomplete_columns.isdisjoint(re.findall(r"\w+", query)):
        yield cursor.sql(
            f"WITH {source.name} AS (FROM main.{source.name} WHERE {condition}) {query}"
        )
        return
    conditions = [condition]
    if selection is not None and selection.limit is not None:
        # Dividing all rows into batches takes longer than reading the first ones.
        ((start,),) = cursor.execute(f"SELECT min(position) FROM {source.name}").fetchall()
        boundary = (start or 0) + _RECORD_BATCH_ROWS
        conditions = [f"position {operator} {boundary} AND {condition}" for operator in ("<", ">=")]
    is_empty = True
    for each in conditions:
        for batch in query_batches(cursor, query, each, table=source):
            is_empty = False
            yield batch
    if is_empty:
        yield cursor.sql(query).limit(0)
