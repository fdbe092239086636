"""Recreate a damaged or missing database from the journal. Stop the daemon first."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    DataDirectoryOption,
    FormatOption,
)
from spanwarden.cli.output.terminal import print_json, sanitize_text
from spanwarden.collector.rebuild import rebuild_store
from spanwarden.settings import load_settings
from spanwarden.util.formatting import format_count


def run_command(
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    rules_path: Annotated[
        Path | None, Option("--rules", help="Rules for the traces whose own rules are lost.")
    ] = None,
    output_format: FormatOption = "text",
    config_path: ConfigOption = None,
) -> None:
    os.umask(0o077)
    report = rebuild_store(data_directory, load_settings(config_path, rules=rules_path))
    if output_format == "json":
        print_json(report)
        return
    print(
        f"Rebuilt {format_count(report.traces, 'trace')} and "
        f"{format_count(report.incidents, 'incident')} ({report.alerting_incidents:,} alerting)."
    )
    for loss in report.losses:
        print(sanitize_text(f"Not restored: {loss}"))
    if report.old_database:
        print(
            sanitize_text(f"Delete the old database when you are satisfied: {report.old_database}")
        )
