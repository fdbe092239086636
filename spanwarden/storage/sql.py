"""SQL fragments: the schema, literals, `IN` lists and pagination."""

from collections.abc import Iterable
from pathlib import Path

SCHEMA_DIRECTORY = Path(__file__).parent / "schema"


def read_schema_sql() -> str:
    """Return the statements that create the tables of the current store format."""
    return "".join(path.read_text() for path in sorted(SCHEMA_DIRECTORY.glob("*.sql")))


def quote_sql_literal(value: object) -> str:
    """Return `value` as a string literal, for statements that accept no parameters."""
    return "'" + str(value).replace("'", "''") + "'"


def build_integer_list_sql(values: Iterable[int]) -> str:
    """Return a subquery that yields `values`, for the right side of `IN`.

    DuckDB splits a string much faster than it binds or parses a long list.
    """
    return f"(SELECT unnest(string_split('{','.join(map(int.__str__, values))}', ','))::BIGINT)"


def build_limit_clause(limit: int, offset: int = 0) -> str:
    """Return a `LIMIT ... OFFSET ...` clause. A `limit` of 0 selects all rows."""
    return f"LIMIT {max(limit, 0) or 'ALL'} OFFSET {max(offset, 0)}"


def build_glob_clause(column: str, glob: str | None) -> str:
    """Return a condition on `column` with one parameter, `glob`. The empty glob matches NULL."""
    return f"coalesce({column}, '') = ?" if glob == "" else f"{column} GLOB ?"
