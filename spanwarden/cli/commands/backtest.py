"""Evaluate rules on stored traces, and show which verdicts would change. Nothing is written."""

import functools
from typing import Annotated

from typer import Option

from spanwarden.analysis.backtest import DEFAULT_EXAMPLE_LIMIT
from spanwarden.analysis.backtest_sources import BacktestSource, backtest_source
from spanwarden.cli.inputs import load_span_mapping
from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    DataDirectoryOption,
    EnvironmentOption,
    FormatOption,
    RulesOption,
    ServiceOption,
    SinceOption,
    UntilOption,
    UrlOption,
)
from spanwarden.cli.output.backtest import print_backtest_summary
from spanwarden.cli.output.terminal import print_json, print_notice
from spanwarden.rules.loading.loader import load_rules
from spanwarden.storage.queries.traces import TraceFilter


def run_command(
    rules_path: RulesOption,
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    archive_urls: Annotated[
        list[str] | None,
        Option(
            "--archive", metavar="DIR_OR_URL", help="Read this archive, not a store; repeatable."
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        Option("--ray", metavar="ADDRESS", help="Read the archives on this Ray cluster."),
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    service: ServiceOption = None,
    environment: EnvironmentOption = None,
    reread: Annotated[
        bool, Option("--reread", help="Reread the original spans with the current dialects.")
    ] = False,
    example_limit: Annotated[
        int, Option("--examples", min=0, help="The number of examples of each kind of change.")
    ] = DEFAULT_EXAMPLE_LIMIT,
    success_source: Annotated[
        str | None,
        Option("--success", metavar="EXPR", help="The success condition, for `block` rules."),
    ] = None,
    output_format: FormatOption = "text",
    config_path: ConfigOption = None,
) -> None:
    summary = backtest_source(
        BacktestSource(data_directory, url, archive_urls or (), ray_address),
        load_rules(rules_path),
        TraceFilter(service, environment, since=since, until=until),
        functools.partial(load_span_mapping, config_path),
        example_limit=example_limit,
        reread=reread,
        success_source=success_source,
    )
    if not summary.traces:
        print_notice("No stored agent trace matches.")
    if output_format == "json":
        print_json(summary)
    elif summary.traces:
        print_backtest_summary(summary)
