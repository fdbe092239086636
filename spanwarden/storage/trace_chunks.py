"""Stores the large values of a table as chunks, and reads rows in batches bounded by bytes.

DuckDB scans, copies and compresses 2,048 rows at a time, whatever their size. Its memory use is
therefore bounded only if every value is small.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from spanwarden.storage.default_results import SPARSE_COLUMNS, DefaultResultReader

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

    from spanwarden.storage.database_file import Cursor

CONTENT_COLUMNS = ("results", "outline", "calls", "model_calls", "user_messages", "answers")
"""The columns of `traces` that are NULL if their value is longer than `CHUNK_BYTES`."""
CHUNK_BYTES = 8 * 2**10
BATCH_BYTES = 8 * 2**20


class ChunkedTable(NamedTuple):
    """A table with the columns `position` and `content_bytes`, and the table of its chunks."""

    name: str
    chunk_table: str
    content_columns: tuple[str, ...]
    sparse_columns: tuple[str, ...] = ()


TRACES = ChunkedTable("traces", "trace_chunks", CONTENT_COLUMNS, SPARSE_COLUMNS)
SUITE_RUNS = ChunkedTable("suite_runs", "suite_run_chunks", ("summary", "run"))
JUDGMENTS = ChunkedTable("judgements", "judgement_chunks", ("reason", "question", "exhibit"))
CHUNKED_TABLES = (TRACES, SUITE_RUNS, JUDGMENTS)


class Chunk(NamedTuple):
    """The columns of a chunk table, in order."""

    position: int
    trace_id: str | None
    name: str
    number: int
    data: bytes


def split_value(position: int, trace_id: str | None, name: str, value: bytes) -> Iterator[Chunk]:
    """Yield the chunks of the UTF-8 `value` of column `name`, split between characters."""
    start = number = 0
    while start < len(value):
        end = start + CHUNK_BYTES
        while end < len(value) and value[end] & 0xC0 == 0x80:  # a continuation byte
            end -= 1
        yield Chunk(position, trace_id, name, number, value[start:end])
        start, number = end, number + 1


def insert_chunks(cursor: Cursor, chunks: Iterable[Chunk], table: ChunkedTable = TRACES) -> None:
    import pyarrow

    integer, text = pyarrow.int64(), pyarrow.string()
    schema = pyarrow.schema(zip(Chunk._fields, (integer, text, text, integer, text), strict=True))
    for batch in split_by_size(chunks, lambda chunk: len(chunk.data)):
        rows = pyarrow.table(list(zip(*batch, strict=True)), schema=schema)
        cursor.from_arrow(rows).insert_into(table.chunk_table)


def split_by_size[T](
    items: Iterable[T], get_size: Callable[[T], int], max_bytes: int = BATCH_BYTES
) -> Iterator[list[T]]:
    """Yield `items` in non-empty lists of at most `max_bytes`, or else of a single item."""
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        size_bytes = get_size(item)
        if batch and batch_bytes + size_bytes > max_bytes:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size_bytes
    if batch:
        yield batch


def query_batches(
    cursor: Cursor,
    query: str,
    condition: str = "true",
    parameters: Sequence[Any] = (),
    table: ChunkedTable = TRACES,
) -> Iterator[DuckDBPyRelation]:
    """Yield the result of `query` on each batch of the rows that match `condition`, oldest first.

    `query` takes `parameters` and may read only `table`, which has the complete values of the
    columns that `query` names and may lack the others. `condition` sees NULL in place of a large
    value, and no default results. Consume each result before requesting the next.
    """
    batches = cursor.execute(
        f"""
        SELECT min(position), max(position), bool_or(content_bytes > {CHUNK_BYTES})
        FROM (
            SELECT position, content_bytes,
                sum(content_bytes) OVER (ORDER BY position) // {BATCH_BYTES} AS batch
            FROM {table.name} WHERE {condition}
        ) GROUP BY batch ORDER BY batch
        """
    ).fetchall()
    words = set(re.findall(r"\w+", query))
    names = [name for name in table.content_columns if name in words]
    sparse_names = [name for name in table.sparse_columns if name in words]
    column_names = sorted({*words, "position", *(("verdict", "ruleset") if sparse_names else ())})
    columns = f"COLUMNS(lambda name: name IN {column_names})"
    defaults = DefaultResultReader(cursor)
    for first_position, last_position, has_large_rows in batches:
        rows_sql = (
            f"FROM main.{table.name} "
            f"WHERE position BETWEEN {first_position} AND {last_position} AND ({condition})"
        )
        if (names or sparse_names) and has_large_rows:
            # A query on a large value needs many times its size, which the store's instance lacks.
            with _connect_in_memory().cursor() as batch_cursor:
                rows = cursor.sql(f"SELECT {columns} {rows_sql}").to_arrow_table()
                rows = _reassemble_values(cursor, table, rows, names)
                for name in sparse_names:
                    rows = _add_default_results(defaults, rows, name)
                batch_cursor.register(table.name, rows)
                yield batch_cursor.sql(query, params=parameters)
        else:
            yield cursor.sql(f"WITH {table.name} AS ({rows_sql}) {query}", params=parameters)


def iter_batched_rows(
    cursor: Cursor,
    query: str,
    condition: str = "true",
    parameters: Sequence[Any] = (),
    table: ChunkedTable = TRACES,
) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of each result of `query_batches`."""
    for relation in query_batches(cursor, query, condition, parameters, table):
        yield from relation.fetchall()


@functools.cache
def _connect_in_memory() -> Cursor:
    import duckdb

    from spanwarden.storage.database_file import CONNECTION_CONFIG

    return duckdb.connect(config=CONNECTION_CONFIG | {"memory_limit": "-1", "temp_directory": ""})


def _reassemble_values(cursor: Cursor, table: ChunkedTable, rows: Any, names: list[str]) -> Any:
    """Return the Arrow table `rows` with the complete values of the columns `names`.

    The positions are inlined because DuckDB skips row groups only for literal filters.
    """
    positions = rows["position"].to_pylist()
    values_by_name = {name: rows[name].to_pylist() for name in names if rows[name].null_count}
    large_positions = {
        position
        for values in values_by_name.values()
        for position, value in zip(positions, values, strict=True)
        if value is None
    }
    if not large_positions:
        return rows
    chunk_rows = cursor.execute(
        f"SELECT position, name, number, encode(data) FROM {table.chunk_table} "
        f"WHERE position BETWEEN {min(large_positions)} AND {max(large_positions)} "
        f"AND position IN {(*large_positions,)} AND name IN {(*values_by_name,)}"
    ).fetchall()
    parts_by_key = defaultdict(list)
    for position, name, _, data in sorted(chunk_rows):
        parts_by_key[position, name].append(data)
    for name, values in values_by_name.items():
        complete_values = [
            value or b"".join(parts_by_key[position, name])
            for position, value in zip(positions, values, strict=True)
        ]
        rows = _replace_column(rows, name, complete_values)
    return rows


def _add_default_results(defaults: DefaultResultReader, table: Any, name: str) -> Any:
    """Return the Arrow `table` with every rule in its column `name`."""
    complete_value = functools.cache(functools.partial(defaults.complete_value, name))
    rows = zip(*(table[key].to_pylist() for key in ("verdict", "ruleset", name)), strict=True)
    values = [
        complete_value(ruleset, value) if verdict else value for verdict, ruleset, value in rows
    ]
    return _replace_column(table, name, values)


def _replace_column(table: Any, name: str, values: Sequence[str | bytes]) -> Any:
    import pyarrow

    index = table.column_names.index(name)
    return table.set_column(index, name, pyarrow.array(values, pyarrow.string()))
