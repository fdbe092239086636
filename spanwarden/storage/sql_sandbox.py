"""Runs a user's SQL on an export of what it reads, in a DuckDB instance with no external access."""

import importlib
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import duckdb

from spanwarden.errors import InputError
from spanwarden.storage.client import StoreConnection
from spanwarden.storage.database_file import Cursor
from spanwarden.storage.queries.snapshots import download_snapshot
from spanwarden.storage.queries.sql_tables import prepare_selections
from spanwarden.storage.sql import read_schema_sql
from spanwarden.storage.sql_plan import plan_selections
from spanwarden.storage.sql_views import Selection, build_view, list_view_names

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}


class _ArrowStreamFile:
    """An Arrow stream in a file, which DuckDB can scan any number of times without file access."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._open_stream().__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        return self._open_stream().schema.__arrow_c_schema__()

    def _open_stream(self) -> Any:
        import pyarrow

        return pyarrow.ipc.open_stream(self._path)


@contextmanager
def run_sandboxed_query(
    store: AbstractContextManager[StoreConnection], query: str, timeout_seconds: float
) -> Iterator[duckdb.DuckDBPyRelation]:
    """Yield the relation of `query`. A `timeout_seconds` of 0 sets no limit.

    `store` is open only during the export, so that a slow query cannot block a daemon's start.
    """
    # The import takes 25 ms, and DuckDB releases the GIL for longer than that while it starts.
    threading.Thread(target=importlib.import_module, args=["pyarrow"]).start()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="spanwarden-") as directory,
            duckdb.connect(config=_CONFIG) as sandbox,
        ):
            types_by_table = _describe_tables(sandbox, query)
            sandbox.execute(
                f"""
                SET TimeZone = 'UTC';
                SET max_execution_time = {round(timeout_seconds * 1000)};
                SET enable_external_access = false;
                BEGIN TRANSACTION READ ONLY
                """
            )
            statements = sandbox.extract_statements(query)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                message = "pass exactly one SELECT statement; `sql` is read-only"
                if re.search(r"\bpivot\b", query, re.IGNORECASE):
                    # DuckDB otherwise prepends a CREATE TYPE statement that collects the values.
                    message += ". PIVOT needs a list of values: ON column IN ('a', 'b')"
                raise InputError(message)
            selections = _plan_query(sandbox, query, types_by_table)
            with store as connection:
                snapshot = connection.run_operation(prepare_selections, selections)
                download_snapshot(connection, snapshot, Path(directory), fsync=False)
            for name, types in types_by_table.items():
                _create_view(sandbox, Path(directory, name), types, selections.get(name))
            sandbox.execute("SET lock_configuration = true")
            yield sandbox.sql(query)
    except duckdb.Error as error:
        raise InputError(str(error)) from None


def _describe_tables(sandbox: Cursor, query: str) -> dict[str, dict[str, str]]:
    """Return the column types of each table that `query` names, or else of all tables."""
    all_names = list_view_names()
    identifiers = set(re.findall(r"\w+", query.lower()))
    sandbox.execute(f"BEGIN; {read_schema_sql()}")
    types_by_table = {}
    for name in [name for name in all_names if name in identifiers] or all_names:
        relation = sandbox.sql(build_view(name).query)
        types_by_table[name] = dict(zip(relation.columns, map(str, relation.types), strict=True))
    sandbox.rollback()
    return types_by_table


def _plan_query(
    sandbox: Cursor, query: str, types_by_table: dict[str, dict[str, str]]
) -> dict[str, Selection]:
    """Return the selection of each table that `query` reads. Raise if `query` is invalid."""
    for name, types in types_by_table.items():
        columns = ", ".join(f'"{column}" {type_name}' for column, type_name in types.items())
        sandbox.execute(f"CREATE TEMP TABLE {name} ({columns})")
    selections = plan_selections(sandbox, query)
    if selections is None:
        sandbox.sql(query)
        selections = {name: Selection(list(types)) for name, types in types_by_table.items()}
    for name in types_by_table:
        sandbox.execute(f"DROP TABLE {name}")
    return selections


def _create_view(
    sandbox: Cursor, path: Path, types: dict[str, str], selection: Selection | None
) -> None:
    """Create a view of the table at `path`, with NULL in the columns outside `selection`."""
    import pyarrow

    selected_columns = selection.columns if selection else ()
    columns = ", ".join(
        f'{f'"{column}"' if column in selected_columns else "NULL"}::{type_name} AS "{column}"'
        for column, type_name in types.items()
    )
    source = _ArrowStreamFile(path) if selection else pyarrow.table({"empty": []})
    sandbox.register(path.name, sandbox.from_arrow(source).project(columns))
