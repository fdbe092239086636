"""Writes and reads suite runs and judgments, whose large values are stored as chunks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from spanwarden.storage.sql import build_integer_list_sql
from spanwarden.storage.trace_chunks import (
    CHUNK_BYTES,
    Chunk,
    ChunkedTable,
    insert_chunks,
    iter_batched_rows,
    split_value,
)

if TYPE_CHECKING:
    from spanwarden.storage.database_file import Cursor


def insert_records(cursor: Cursor, table: ChunkedTable, rows: Sequence[Sequence[Any]]) -> None:
    """Insert `rows`, each with the columns of `table` that precede `position`, in order."""
    import pyarrow

    schema = cursor.table(table.name).limit(0).to_arrow_table().schema
    ((last_position,),) = cursor.execute(f"SELECT max(position) FROM {table.name}").fetchall()
    records = []
    chunks: list[Chunk] = []
    for position, row in enumerate(rows, (last_position or 0) + 1):
        record = dict(zip(schema.names, (*row, position, 0), strict=True))
        for name in table.content_columns:
            value = record[name].encode()
            record["content_bytes"] += len(value)
            if len(value) > CHUNK_BYTES:
                record[name] = None
                chunks += split_value(position, record.get("trace_id"), name, value)
        records.append(record)
    cursor.from_arrow(pyarrow.Table.from_pylist(records, schema)).insert_into(table.name)
    insert_chunks(cursor, chunks, table)


def delete_records(
    cursor: Cursor, table: ChunkedTable, condition: str, parameters: Sequence[Any]
) -> None:
    """Delete the rows of `table` that match `condition`, with their chunks."""
    if positions := _select_positions(cursor, table, f"WHERE {condition}", parameters):
        for name in (table.name, table.chunk_table):
            cursor.execute(f"DELETE FROM {name} WHERE {_build_position_condition(positions)}")


def select_records(
    cursor: Cursor, table: ChunkedTable, columns: str, clauses: str, parameters: Sequence[Any]
) -> list[tuple[Any, ...]]:
    """Return the rows of `SELECT columns FROM table clauses`, with complete values.

    `columns` may refer only to `table`, and `clauses` must not refer to its content columns.
    """
    if not (positions := _select_positions(cursor, table, clauses, parameters)):
        return []
    query = f"SELECT position, {columns} FROM {table.name}"
    rows = iter_batched_rows(cursor, query, _build_position_condition(positions), table=table)
    rows_by_position = {row[0]: row[1:] for row in rows}
    return [rows_by_position[position] for position in positions]


def _select_positions(
    cursor: Cursor, table: ChunkedTable, clauses: str, parameters: Sequence[Any]
) -> list[int]:
    rows = cursor.execute(f"SELECT position FROM {table.name} {clauses}", parameters).fetchall()
    return [position for (position,) in rows]


def _build_position_condition(positions: list[int]) -> str:
    """Return a condition with a literal range, from which DuckDB can skip row groups."""
    return (
        f"position BETWEEN {min(positions)} AND {max(positions)} "
        f"AND position IN {build_integer_list_sql(positions)}"
    )
