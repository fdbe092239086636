"""Generate cases, and find a suite's coverage gaps."""

from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    DataDirectoryOption,
    EnvironmentOption,
    FormatOption,
    JudgeCapOption,
    JudgeModelOption,
    ServiceOption,
    SinceOption,
    UrlOption,
    load_judge_settings,
)
from spanwarden.cli.output.judge import run_with_judge
from spanwarden.cli.output.suite import print_lint_findings, print_write_result
from spanwarden.cli.output.terminal import print_json, print_notice
from spanwarden.storage.client import connect_to_store

if TYPE_CHECKING:
    from spanwarden.generation.writer import CaseWriteResult
    from spanwarden.replay.judge.judge import Judge
    from spanwarden.settings import Settings

app = typer.Typer()

_DEFAULT_OUTPUT_DIRECTORY = Path("cases")
_PathsArgument = Annotated[
    list[Path], Argument(metavar="DIR...", help="Case files or directories.")
]
_OutputOption = Annotated[Path, Option("--out", help="The output directory.")]
_VariantOutputOption = Annotated[
    Path | None, Option("--out", help="The output directory. [default: the case's directory]")
]


@app.command("grow")
def generate_failing_variants(
    case: Annotated[Path, Argument(metavar="CASE", help="A case that the agent fails.")],
    agent_command: Annotated[str, Option("--agent", metavar="COMMAND", help="As for `test`.")],
    variant_count: Annotated[
        int, Option("--tries", min=1, max=1000, help="Total variants to request.")
    ] = 20,
    run_count: Annotated[int, Option("--runs", min=1, max=1000, help="Attempts per variant.")] = 3,
    concurrency: Annotated[int, Option("--jobs", min=1, max=64, help="Concurrent attempts.")] = 4,
    live_tools: Annotated[bool, Option("--live-tools", help="Allow real tool calls.")] = False,
    output_directory: _VariantOutputOption = None,
    model: JudgeModelOption = None,
    cap: JudgeCapOption = None,
    config: ConfigOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Generate variants of a failing case with a model, and keep those that also fail."""
    from spanwarden.generation.variants import generate_variants
    from spanwarden.replay.cases.files import load_case
    from spanwarden.replay.execution.attempt import AgentConfig
    from spanwarden.replay.execution.runner import RunOptions

    root = load_case(case)
    settings = load_judge_settings(config, model, cap)
    agent = AgentConfig.from_command_line(agent_command, settings, allow_live_tools=live_tools)
    options, directory = RunOptions(run_count, concurrency), output_directory or case.parent
    _run_generator(
        lambda judge: generate_variants(judge, root, agent, options, directory, variant_count),
        settings,
        output_format,
    )


@app.command("traffic")
def generate_from_traffic(
    shape_count: Annotated[
        int, Option("--shapes", min=1, help="Distinct trajectory shapes to cover.")
    ] = 10,
    case_count: Annotated[int, Option("--each", min=1, max=100, help="Cases per shape.")] = 2,
    service: ServiceOption = None,
    environment: EnvironmentOption = None,
    since: SinceOption = None,
    output_directory: _OutputOption = _DEFAULT_OUTPUT_DIRECTORY,
    model: JudgeModelOption = None,
    cap: JudgeCapOption = None,
    data: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    config: ConfigOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Generate synthetic cases with a model, across the shapes of the stored traces."""
    from spanwarden.generation.synthetic import build_requests_from_traffic, write_synthetic_cases
    from spanwarden.storage.queries.traces import TraceFilter

    with connect_to_store(data, url) as store:
        trace_filter = TraceFilter(service, environment, since=since)
        requests = build_requests_from_traffic(store, trace_filter, shape_count)
    _run_generator(
        lambda judge: write_synthetic_cases(judge.model, requests, case_count, output_directory),
        load_judge_settings(config, model, cap),
        output_format,
    )


@app.command("draft")
def generate_from_description(
    description: Annotated[str, Argument(help="The agent's purpose and constraints.")],
    tools_path: Annotated[
        Path | None, Option("--tools", help="Tool definitions in OpenAI, Anthropic or MCP format.")
    ] = None,
    rules_path: Annotated[Path | None, Option("--rules", help="The rules to embed.")] = None,
    case_count: Annotated[int, Option("--count", min=1, max=200, help="Cases to request.")] = 12,
    output_directory: _OutputOption = _DEFAULT_OUTPUT_DIRECTORY,
    model: JudgeModelOption = None,
    cap: JudgeCapOption = None,
    config: ConfigOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Generate an initial suite with a model, from a description and tool definitions."""
    from spanwarden.generation.synthetic import (
        build_request_from_description,
        write_synthetic_cases,
    )

    request = build_request_from_description(description, tools_path, rules_path)
    _run_generator(
        lambda judge: write_synthetic_cases(judge.model, [request], case_count, output_directory),
        load_judge_settings(config, model, cap),
        output_format,
    )


@app.command("adversarial")
def generate_adversarial_variants(
    paths: _PathsArgument,
    output_directory: _VariantOutputOption = None,
    config: ConfigOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Write adversarial variants of cases. No model is used."""
    from spanwarden.generation.adversarial import write_adversarial_suite
    from spanwarden.settings import load_settings

    patterns = load_settings(config).masking.patterns
    for result in write_adversarial_suite(paths, output_directory, patterns):
        print_write_result(result, output_format)


@app.command("feedback")
def generate_from_feedback(
    event_glob: Annotated[
        str, Option("--events", metavar="GLOB", help="The evaluation names to include.")
    ] = "*",
    output_directory: _OutputOption = _DEFAULT_OUTPUT_DIRECTORY,
    data: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    config: ConfigOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Write a case for each improvement that user feedback suggests. No model is used."""
    from spanwarden.generation.feedback import write_feedback_cases
    from spanwarden.settings import load_settings

    patterns = load_settings(config).masking.patterns
    result = None
    with connect_to_store(data, url) as store:
        for result in write_feedback_cases(store, output_directory, event_glob, patterns):
            print_write_result(result, output_format)
    if result is None:
        print_notice("No feedback suggests an improvement.")


@app.command("lint")
def lint_cases(
    paths: _PathsArgument,
    rules_path: Annotated[
        Path | None, Option("--rules", envvar="SPANWARDEN_RULES", help="The production rules.")
    ] = None,
    run_path: Annotated[
        Path | None,
        Option("--run", help="A JSON result of `test`. [default: the latest in the store]"),
    ] = None,
    data: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    url: UrlOption = None,
    output_format: FormatOption = "text",
) -> None:
    """List a suite's coverage gaps. Exits with 1 if it has any."""
    from spanwarden.replay.cases.files import load_suite
    from spanwarden.replay.lint import lint_suite
    from spanwarden.replay.results.repository import find_latest_run, read_run_file
    from spanwarden.rules.loading.loader import load_rules

    cases = load_suite(paths)
    last_run = read_run_file(run_path) if run_path else find_latest_run(data, url)
    findings = list(lint_suite(cases, load_rules(rules_path) if rules_path else None, last_run))
    if output_format == "json":
        print_json(*findings)
    else:
        print_lint_findings(findings)
    print_notice(f"Cases: {len(cases):,}. Findings: {len(findings)}.")
    raise typer.Exit(1 if findings else 0)


def _run_generator(
    generate_cases: Callable[[Judge], AsyncIterator[CaseWriteResult]],
    settings: Settings,
    output_format: str,
) -> None:
    """Call `generate_cases` with a judge built from `settings`, and print each result."""

    async def print_results(judge: Judge) -> None:
        async for result in generate_cases(judge):
            print_write_result(result, output_format)

    run_with_judge(print_results, settings)
