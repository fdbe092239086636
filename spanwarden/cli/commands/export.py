"""Write stored traces to a Parquet archive. Run it again to append new traces."""

from typing import Annotated

from typer import Option

from spanwarden.archive.export import export_store
from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    DataDirectoryOption,
    FormatOption,
    UrlOption,
)
from spanwarden.cli.output.terminal import print_json, print_notice, sanitize_text


def run_command(
    archive_location: Annotated[
        str, Option("--out", metavar="DIR_OR_URL", help="A directory, or s3://bucket/prefix.")
    ],
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    output_format: FormatOption = "text",
) -> None:
    totals, pending_count = export_store(data_directory, url, archive_location)
    if pending_count:
        print_notice(
            f"{pending_count:,} spans are pending; export again once `serve` has settled them."
        )
    if output_format == "json":
        print_json(totals)
    elif totals.traces:
        size = f"{totals.bytes / 1e6:,.1f} MB"
        print(sanitize_text(f"Added {totals.traces:,} traces ({size}) to {totals.archive}"))
    else:
        print(sanitize_text(f"Nothing new for {totals.archive}"))
