"""Query the store with one read-only SELECT: traces, tool_calls, verdicts, incidents."""

from decimal import Decimal
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    DataDirectoryOption,
    FormatOption,
    UrlOption,
)
from spanwarden.cli.output.terminal import print_json, print_table
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.sql_sandbox import run_sandboxed_query

_ROW_BATCH_SIZE = 10_000


def run_command(
    query: Annotated[str, Argument(help="DuckDB SQL. Try: SHOW TABLES")],
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    timeout_seconds: Annotated[
        float, Option("--timeout", min=0, help="Seconds; 0 means no limit.")
    ] = 60,
    output_format: FormatOption = "text",
) -> None:
    store = connect_to_store(data_directory, url)
    with run_sandboxed_query(store, query, timeout_seconds) as relation:
        batches: Any = relation.to_arrow_reader(_ROW_BATCH_SIZE)
        if output_format == "json":
            for batch in batches:
                print_json(
                    *msgspec.to_builtins(batch.to_pylist(), enc_hook=str, builtin_types=[Decimal])
                )
        else:
            columns = [column.to_pylist() for column in batches.read_all().columns]
            print_table(batches.schema.names, zip(*columns, strict=True))
