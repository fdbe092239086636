"""Show the evidence that traces lack, the rules that it leaves unevaluable, and how to fix it."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from spanwarden.analysis.diagnostics import diagnose_traces
from spanwarden.analysis.suggestions.report import suggest_rules
from spanwarden.analysis.suggestions.runs import RunSampler
from spanwarden.cli.inputs import InputFiles, OptionalFilesArgument
from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    DataDirectoryOption,
    EnvironmentOption,
    FormatOption,
    OptionalRulesOption,
    ServiceOption,
    SinceOption,
    UntilOption,
    UrlOption,
)
from spanwarden.cli.output.diagnostics import print_diagnostics
from spanwarden.cli.output.terminal import print_json, print_notice
from spanwarden.cli.trace_source import create_trace_source
from spanwarden.errors import InputError
from spanwarden.rules.loading.loader import load_rules
from spanwarden.rules.tasks import TraceExpression
from spanwarden.storage.queries.traces import TraceFilter

_EXPORTER_HINT = (
    "If `spanwarden status` counts no spans, check that the agent has an OTLP exporter, that it "
    "flushes before it exits, and that OTEL_EXPORTER_OTLP_ENDPOINT has the daemon's port for its "
    "protocol: by default 4317 for gRPC and 4318 for HTTP."
)


def run_command(
    paths: OptionalFilesArgument = None,
    rules_path: OptionalRulesOption = None,
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    service: ServiceOption = None,
    environment: EnvironmentOption = None,
    output_path: Annotated[
        Path | None,
        Option("--write-rules", help="Write suggested rules, mined from the traces, to this file."),
    ] = None,
    success_source: Annotated[
        str | None,
        Option(
            "--success",
            metavar="EXPR",
            help="Suggest rules that separate the runs for which this is true: labels.reward == 1.",
        ),
    ] = None,
    output_format: FormatOption = "text",
    config_path: ConfigOption = None,
) -> None:
    if output_path is not None and output_path.exists():
        raise InputError(f"--write-rules: {output_path} already exists; name a new file")
    if success_source and output_path is None:
        raise InputError("--success needs --write-rules")
    success = TraceExpression(success_source, is_condition=True) if success_source else None
    input_files = InputFiles(paths) if paths else None
    source = create_trace_source(input_files, data_directory, url, config_path)
    ruleset = load_rules(rules_path) if rules_path else source.load_current_rules()
    trace_filter = TraceFilter(service, environment, since=since, until=until, agents_only=False)
    sampler = RunSampler(ruleset, success) if output_path else None
    report = diagnose_traces(source.read_traces(ruleset, trace_filter), ruleset, sampler)
    report.rejected_events = source.list_rejected_events()
    has_errors = input_files is not None and input_files.has_errors
    if output_format == "json":
        print_json(report)
    else:
        print_diagnostics(report)
    if not report.traces and not has_errors:
        print_notice("No trace was found.")
        if input_files is None:
            print_notice(_EXPORTER_HINT)
    if output_path and sampler:
        suggestions = suggest_rules(sampler)
        output_path.write_text(suggestions.format_rule_file(), encoding="utf-8")
        print_notice(suggestions.summary)
        print_notice(f"Wrote {output_path}. Review it, then try it with `check` or `backtest`.")
    raise Exit(2 if has_errors else 0)
