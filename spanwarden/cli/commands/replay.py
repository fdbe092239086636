"""Convert incidents, traces or sessions to case files."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    DataDirectoryOption,
    FormatOption,
    LimitOption,
    UrlsOption,
)
from spanwarden.cli.output.suite import print_promotion_results
from spanwarden.cli.output.terminal import print_json

_SOURCES_HELP = "Trace ids, incident ids or trace files. [default: the store's incidents]"
_RULES_HELP = "The rules to embed. [default: those that the trace was evaluated with]"


def run_command(
    sources: Annotated[
        list[str] | None, Argument(metavar="[TRACE_ID or FILE]...", help=_SOURCES_HELP)
    ] = None,
    rule_ids: Annotated[
        list[str] | None, Option("--rule", help="Only this rule's violations.")
    ] = None,
    session_ids: Annotated[
        list[str] | None, Option("--session", help="The id of a stored session to convert.")
    ] = None,
    output_directory: Annotated[Path, Option("--out", help="The output directory.")] = Path(
        "cases"
    ),
    rules_path: Annotated[Path | None, Option("--rules", help=_RULES_HELP)] = None,
    case_per_trace: Annotated[
        bool, Option("--each", help="Write one case per trace, not per violation group.")
    ] = False,
    anonymize: Annotated[
        bool, Option("--scrub/--no-scrub", help="Replace credentials and personal identifiers.")
    ] = True,
    preserved_values: Annotated[
        list[str] | None, Option("--keep", help="A value not to scrub.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print what would be written and promoted.")
    ] = False,
    limit: LimitOption = 0,
    data: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    urls: UrlsOption = None,
    output_format: FormatOption = "text",
    config: ConfigOption = None,
) -> None:
    from spanwarden.cli.inputs import InputFiles
    from spanwarden.generation.case_builder import AnonymizationOptions
    from spanwarden.generation.sources import PromotionRequest, promote_sources
    from spanwarden.settings import load_settings

    masking = load_settings(config).masking
    paths = [Path(source) for source in sources or () if _is_path(source)]
    inputs = InputFiles(paths)
    read_files = partial(inputs.read_trajectories, config_path=config, masking=masking)
    default_rules_path = os.environ.get("SPANWARDEN_RULES")
    request = PromotionRequest(
        output_directory,
        references=[source for source in sources or () if not _is_path(source)],
        session_ids=session_ids or (),
        read_files=read_files if paths else None,
        rules_path=rules_path,
        default_rules_path=Path(default_rules_path) if default_rules_path else None,
        rule_ids=rule_ids or (),
        case_per_trace=case_per_trace,
        anonymization=AnonymizationOptions(anonymize, preserved_values or (), masking.patterns),
        limit=limit,
        dry_run=dry_run,
    )

    results = promote_sources(request, data, urls)

    if output_format == "json":
        print_json(*results)
    else:
        print_promotion_results(results, output_directory, dry_run=dry_run)
    raise typer.Exit(2 if inputs.has_errors or any(r.status == "refused" for r in results) else 0)


def _is_path(source: str) -> bool:
    """Return whether `source` is a file or not a valid id, so that a mistyped path is reported."""
    return Path(source).is_file() or not re.fullmatch(r"[0-9A-Fa-f]+", source)
