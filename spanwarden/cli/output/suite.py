"""Terminal and file output for suite runs, comparisons, drift and generated cases."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer

from spanwarden.cli.output.terminal import (
    apply_style,
    print_json,
    print_notice,
    print_table,
    sanitize_text,
)
from spanwarden.util.formatting import format_count

if TYPE_CHECKING:
    from spanwarden.generation.case_directory import PromotionResult
    from spanwarden.generation.writer import CaseWriteResult
    from spanwarden.replay.judge.pairwise import PairwiseSummary
    from spanwarden.replay.lint import LintFinding
    from spanwarden.replay.results.comparison import CaseRunSummary, DriftPoint, RunComparison
    from spanwarden.replay.results.model import CaseRun, SuiteRun

SuiteFormat = Literal["text", "json", "junit", "markdown", "html"]


def print_case_progress(case: CaseRun) -> None:
    print_notice(f"{sanitize_text(case.id)}: {case.passed} of {case.runs} passed")


def print_suite_run(run: SuiteRun) -> None:
    from spanwarden.replay.results import formats

    if run.stopped and not run.runs:
        return
    print_table(*formats.build_results_table(run))
    for case in run.cases:
        if lines := formats.format_case_failures(case):
            heading = apply_style(sanitize_text(case.id), "red" if case.gate_failures else "yellow")
            typer.echo(f"\n{heading}  {apply_style(sanitize_text(case.path), 'dim')}")
            print("\n".join(f"  {sanitize_text(line)}" for line in lines))
    *summary_lines, verdict = map(sanitize_text, formats.format_summary_lines(run))
    print("", *summary_lines, sep="\n")
    typer.echo(apply_style(verdict, "green" if run.ok else "red"))


def render_suite_run(
    run: SuiteRun, output_format: SuiteFormat, data_directory: Path, url: str | None
) -> bytes:
    """Render `run` in a file format. The HTML report adds drift from the store, if one exists."""
    from spanwarden.replay.results import formats, repository

    if output_format == "html":
        from spanwarden.web.pages.suite_report import render_html_report

        history = repository.load_earlier_runs(run, data_directory, url)
        return render_html_report(run, history).encode()
    if output_format == "junit":
        return formats.render_junit_xml(run).encode()
    if output_format == "markdown":
        return formats.render_markdown(run).encode()
    return f"{repository.serialize_suite_run(run)}\n".encode()


def print_comparison(comparison: RunComparison) -> None:
    summaries = {"before": comparison.before, "after": comparison.after}
    print_table(
        ["", "run", "pass rate", "score", "seconds", "tokens", "cost", "labels"],
        [
            [
                name,
                run.id,
                f"{run.pass_rate:.0%}",
                *map(_format_number, (run.score, run.seconds, run.tokens, run.cost)),
                _format_labels(run.labels),
            ]
            for name, run in summaries.items()
        ],
    )
    print()
    print_table(
        ["case", "before", "after", "change", "p"],
        [
            [
                case.id + " (edited)" * case.edited,
                _format_pass_count(case.before),
                _format_pass_count(case.after),
                case.change,
                _format_number(case.p_value),
            ]
            for case in comparison.cases
        ],
    )
    print()
    for case in comparison.cases:
        if case.change == "regressed":
            details = sanitize_text(": ".join([case.id, *case.reasons[:1]]))
            typer.echo(f"{apply_style('Regressed', 'red')} {details}")
    for name, ids in (("before", comparison.only_before), ("after", comparison.only_after)):
        if ids:
            print(sanitize_text(f"Excluded, because they ran only {name}: {', '.join(ids)}"))
    verdict = comparison.verdict
    conclusion = "chance could explain that" if verdict == "unclear" else f"clearly {verdict}"
    print(
        f"Pass rate {100 * comparison.difference:+.0f} points: {conclusion} "
        f"(p = {comparison.p_value:.2g})"
    )
    for name, run in summaries.items():
        if run.judge_summary:
            print(sanitize_text(f"{name.title()}: {run.judge_summary}"))


def print_preferences(summary: PairwiseSummary) -> None:
    calibration = "uncalibrated"
    if summary.kappa_interval:
        low, high = summary.kappa_interval
        calibration = f"kappa between {low:.2f} and {high:.2f} on {summary.labels} labels"
    print(
        f"\nThe judge preferred after in {summary.after} pairs and before in {summary.before}, "
        f"with {summary.ties} ties (p = {summary.p_value:.2g}; {calibration})"
    )
    if summary.flip_rate is not None:
        print(f"Its verdict changed with the order in {summary.flip_rate:.0%} of pairs (tied)")
    reasons = {pair.case: pair.reason for pair in summary.pairs if pair.winner == "before"}
    for case_id, reason in reasons.items():
        print(sanitize_text(f"Better before, in {case_id}: {reason}", max_length=300))


def print_drift(points: Sequence[DriftPoint]) -> None:
    if not points:
        print_notice("No suite run is stored; `test --agent COMMAND --data DIR` stores one.")
        return
    print_table(
        ["run", "started (UTC)", "cases", "pass rate", "gate", "since first", "p", "labels"],
        [
            [
                point.id,
                f"{datetime.fromtimestamp(point.started, UTC):%Y-%m-%d %H:%M}",
                point.cases,
                f"{point.pass_rate:4.0%} {'█' * round(10 * point.pass_rate)}",
                "pass" if point.ok else "FAIL",
                None if point.difference is None else f"{100 * point.difference:+.0f}",
                _format_number(point.p_value),
                _format_labels(point.labels),
            ]
            for point in points
        ],
    )


def print_promotion_results(
    results: Sequence[PromotionResult], output_directory: Path, *, dry_run: bool
) -> None:
    if not results:
        print_notice("There is no violation to make a case from.")
        return
    print_table(
        ["case", "status", "rules", "severity", "traces", "users"],
        [
            [
                result.path or result.trace_id,
                result.status,
                ",".join(result.rules) or None,
                result.severity,
                result.traces,
                result.users,
            ]
            for result in results
        ],
    )
    for result in results:
        for note in result.notes:
            print_notice(f"{result.path or 'error: trace ' + result.trace_id}: {note}")
        for line in _list_promotion_effects(result, dry_run=dry_run):
            print(sanitize_text(f"{result.path}: {line}", max_length=500))
    if dry_run:
        print_notice("This was a dry run: no file was written, and no incident was changed.")
    elif any(result.path for result in results):
        print_notice(f"Next: spanwarden test {output_directory} --agent COMMAND")


def _list_promotion_effects(result: PromotionResult, *, dry_run: bool) -> list[str]:
    promote_verb, clear_verb = (
        ("would promote", "would clear") if dry_run else ("promoted", "cleared")
    )
    lines = [
        f"the result of {item.tool} {json.dumps(item.args)} is borrowed from trace {item.trace_id}"
        for item in result.borrowed
    ]
    if result.promoted:
        lines.append(f"{promote_verb} {format_count(len(result.promoted), 'incident')}")
    for alert in result.cleared_alerts:
        labels = filter(None, [alert.rule, alert.service, alert.environment])
        lines.append(f"{clear_verb} the alert for {', '.join(labels)}")
    if result.recurrences:
        recurrences = format_count(len(result.recurrences), "incident")
        lines.append(f"{recurrences} recurred despite a case and will stay open")
    return lines


def print_write_result(result: CaseWriteResult, output_format: str) -> None:
    """Print `result` on one line. Text is flushed, because the next result may take minutes."""
    if output_format == "json":
        print_json(result)
    else:
        line = f"{result.status:8} {result.path or result.id}  {result.note or ''}"
        print(sanitize_text(line.rstrip(), max_length=300), flush=True)


def print_lint_findings(findings: Sequence[LintFinding]) -> None:
    for finding in findings:
        print(f"{finding.check}: {finding.message}")
        for name in finding.names:
            print(f"  {sanitize_text(name)}")


def _format_pass_count(summary: CaseRunSummary) -> str:
    return f"{summary.passed}/{summary.runs}" + " FAIL" * summary.blocked


def _format_number(value: float | None) -> str | None:
    return None if value is None else f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _format_labels(labels: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())
