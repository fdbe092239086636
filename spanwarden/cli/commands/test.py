"""Run cases against an agent, or re-check their recordings."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    ConfigOption,
    JudgeCapOption,
    JudgeModelOption,
    UrlOption,
)
from spanwarden.cli.output.judge import run_with_judge
from spanwarden.cli.output.suite import (
    SuiteFormat,
    print_case_progress,
    print_suite_run,
    render_suite_run,
)
from spanwarden.cli.output.terminal import print_notice
from spanwarden.errors import InputError

if TYPE_CHECKING:
    from spanwarden.replay.judge.judge import Judge
    from spanwarden.replay.results.model import SuiteRun

_Tier = Literal["critical", "user-facing", "internal", "experimental"]

_DATA_HELP = "The store that saves this run for `compare`. [default: .spanwarden, if it exists]"
_AGENT_HELP = "Started once for each turn, or once in all with --agent-url."
_AGENT_URL_HELP = "The loopback URL of the service that --agent starts. Each turn is a POST."
_REPORT_HELP = "Also write the result to this .json, .xml (JUnit), .md or .html file."
_JUDGE_HELP = "Send scrubbed attempts to a model that scores semantic criteria and behaviours."
_TIMEOUT_HELP = "The timeout per turn, such as 30s. [default: the case's, or 60s]"
_BUDGET_HELP = "Run the highest-impact cases that fit in this time, such as 60s."
_FORMAT_BY_SUFFIX: dict[str, SuiteFormat] = {
    ".json": "json",
    ".xml": "junit",
    ".md": "markdown",
    ".html": "html",
}


def run_command(
    paths: Annotated[list[Path], Argument(metavar="DIR...", help="Case files or directories.")],
    agent_command: Annotated[
        str | None, Option("--agent", metavar="COMMAND", help=_AGENT_HELP)
    ] = None,
    agent_url: Annotated[
        str | None, Option("--agent-url", metavar="URL", help=_AGENT_URL_HELP)
    ] = None,
    rules_path: Annotated[
        Path | None, Option("--rules", help="Rules that replace those in the cases.")
    ] = None,
    run_count: Annotated[int, Option("--runs", min=1, max=1000, help="Attempts per case.")] = 5,
    concurrency: Annotated[int, Option("--jobs", min=1, max=64, help="Concurrent attempts.")] = 4,
    timeout: Annotated[str | None, Option("--timeout", help=_TIMEOUT_HELP)] = None,
    budget: Annotated[str | None, Option("--budget", help=_BUDGET_HELP)] = None,
    tier: Annotated[_Tier | None, Option("--tier", help="Gate every case at this tier.")] = None,
    tags: Annotated[list[str] | None, Option("--tag", help="Only cases with this tag.")] = None,
    live_tools: Annotated[bool, Option("--live-tools", help="Allow real tool calls.")] = False,
    use_judge: Annotated[bool, Option("--judge", help=_JUDGE_HELP)] = False,
    judge_model: JudgeModelOption = None,
    judge_cap: JudgeCapOption = None,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="NAME=VALUE", help="A label for the run, such as prompt=v2."),
    ] = None,
    output_format: Annotated[SuiteFormat, Option("--format", help="The output format.")] = "text",
    report_paths: Annotated[list[Path] | None, Option("--report", help=_REPORT_HELP)] = None,
    data: Annotated[
        Path | None, Option("--data", envvar="SPANWARDEN_DATA", help=_DATA_HELP)
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
) -> None:
    from spanwarden.replay.execution.runner import RunOptions
    from spanwarden.replay.execution.suite import StoreLocation, execute_suite
    from spanwarden.replay.results.repository import parse_labels
    from spanwarden.util.runtime import configure_gc

    for path in report_paths or ():
        if path.suffix not in _FORMAT_BY_SUFFIX:
            suffixes = ", ".join(_FORMAT_BY_SUFFIX)
            raise InputError(f"--report {path}: the name must end in {suffixes}")
    if use_judge and agent_command is None:
        raise InputError("--judge scores an agent's attempts; specify the agent with --agent")
    if agent_url is not None and agent_command is None:
        raise InputError("--agent-url needs --agent, the command that starts the service")
    options = RunOptions(
        runs_per_case=run_count,
        concurrency=concurrency,
        time_budget_seconds=_parse_duration_option("--budget", budget),
        tier_override=tier,
        labels=parse_labels(labels or []),
        on_case_finished=print_case_progress,
    )
    timeout_seconds = _parse_duration_option("--timeout", timeout)
    data_directory = data or DEFAULT_DATA_DIRECTORY
    agent = None
    if agent_command is None:
        configure_gc()
    else:
        from spanwarden.replay.execution.attempt import AgentConfig
        from spanwarden.settings import load_settings

        settings = load_settings(config, judge__model=judge_model, judge__cap=judge_cap)
        agent = AgentConfig.from_command_line(
            agent_command,
            settings,
            timeout=timeout_seconds,
            allow_live_tools=live_tools,
            url=agent_url,
        )

    def run_judged_suite(run_cases: Callable[[Judge], Awaitable[SuiteRun]]) -> SuiteRun:
        return run_with_judge(run_cases, settings, data_directory, url)

    execution = execute_suite(
        paths,
        options,
        tags=tags or (),
        agent=agent,
        run_with_judge=run_judged_suite if use_judge else None,
        location=StoreLocation(data_directory, url, create_if_missing=data is not None),
        rules_path=rules_path,
    )

    suite_run = execution.run
    if output_format == "text":
        print_suite_run(suite_run)
    else:
        sys.stdout.buffer.write(render_suite_run(suite_run, output_format, data_directory, url))
    for path in report_paths or ():
        path.parent.mkdir(parents=True, exist_ok=True)
        report_format = _FORMAT_BY_SUFFIX[path.suffix]
        path.write_bytes(render_suite_run(suite_run, report_format, data_directory, url))
    if suite_run.stopped:
        raise InputError(suite_run.stopped)
    if execution.is_stored:
        print_notice(f"Stored as run {suite_run.id}; see `spanwarden compare`.")
    elif execution.storage_error is not None:
        print_notice(f"warning: the run was not stored: {execution.storage_error}")
    raise typer.Exit(0 if suite_run.ok else 1)


def _parse_duration_option(flag: str, text: str | None) -> float | None:
    """Return `text` in seconds. A number without a unit is taken as seconds."""
    from spanwarden.util.durations import parse_seconds

    try:
        return None if text is None else parse_seconds(f"{text}s" if text[-1:].isdigit() else text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
