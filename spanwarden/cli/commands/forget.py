"""Permanently erase a trace, a conversation or a user, and list the copies that may remain."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from spanwarden.cli.connection import run_with_collector
from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    DataDirectoryOption,
    FormatOption,
    UrlOption,
)
from spanwarden.cli.output.terminal import print_json, print_notice, sanitize_text
from spanwarden.collector.operations import erase_trace_data
from spanwarden.errors import InputError, NotFoundError
from spanwarden.storage.client import connect_to_store


def run_command(
    trace_ids: Annotated[list[str] | None, Argument(metavar="[TRACE_ID]...")] = None,
    session_ids: Annotated[list[str] | None, Option("--session", help="A conversation id.")] = None,
    user_ids: Annotated[
        list[str] | None, Option("--user", help="A user id, as recorded in the spans.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be erased.")] = False,
    case_directories: Annotated[
        list[Path] | None,
        Option("--cases", exists=True, help="A directory of cases to search. [default: cases]"),
    ] = None,
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    output_format: FormatOption = "text",
    config_path: ConfigOption = None,
) -> None:
    from spanwarden.replay.cases.provenance import find_cases_with_traces

    if not (trace_ids or session_ids or user_ids):
        raise InputError("nothing is selected; pass complete trace ids, --session or --user")
    with connect_to_store(data_directory, url):
        pass  # Raises for a missing data directory, which the collector would create.
    erasure = run_with_collector(
        lambda store: store.run_operation(
            erase_trace_data, trace_ids or [], session_ids or [], user_ids or [], dry_run
        ),
        data_directory,
        url,
        config_path,
    )
    if not (erasure.traces or erasure.guard_events or erasure.quarantined_files):
        message = "no stored trace matches, so nothing was erased"
        if erasure.unreadable_files:
            paths = sanitize_text(", ".join(erasure.unreadable_files))
            message += f"; these cannot be searched, so delete them if they may match: {paths}"
        # Repeating an erasure by trace id succeeds. Any other selection may have a typing error.
        are_ids_complete = all(re.fullmatch("[0-9a-fA-F]{32}", item) for item in trace_ids or ())
        if session_ids or user_ids or not are_ids_complete:
            raise NotFoundError(message)
        print_notice(message)
    case_directories = case_directories or [path for path in [Path("cases")] if path.is_dir()]
    case_paths = find_cases_with_traces(case_directories, [*erasure.traces, *(trace_ids or ())])
    erasure.remaining_copies[:0] = [f"{path} (case), and its git history" for path in case_paths]
    if output_format == "json":
        print_json(erasure)
        return
    lines = [f"  trace {trace_id}" for trace_id in erasure.traces]
    lines += [f"  data in {sanitize_text(path)}" for path in erasure.quarantined_files]
    if erasure.guard_events:
        lines.append(f"  guard events: {erasure.guard_events:,}")
    if lines:
        print("Would erase:" if dry_run else "Erased:", *lines, sep="\n")
    print("Copies may remain in:")
    print(*(f"  {sanitize_text(location)}" for location in erasure.remaining_copies), sep="\n")
