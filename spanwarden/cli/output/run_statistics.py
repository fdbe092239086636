"""Terminal output of `report`."""

from collections.abc import Iterator

from typer import echo

from spanwarden.analysis.run_statistics import RunStatistics, RunStatisticsReport
from spanwarden.cli.output.terminal import apply_style, print_table, sanitize_text
from spanwarden.util.formatting import (
    format_count,
    format_percent_interval,
    format_rounded_duration,
)


def print_run_report(report: RunStatisticsReport, *, has_success_condition: bool) -> None:
    _print_statistics("All runs", report, show_unknown=has_success_condition)
    for task, statistics in report.tasks.items():
        echo()
        _print_statistics(f"Task {task}", statistics, show_unknown=True)


def _print_statistics(title: str, statistics: RunStatistics, *, show_unknown: bool) -> None:
    echo(f"{apply_style(sanitize_text(title), 'bold')}: {format_count(statistics.runs, 'run')}")
    for heading, text in _format_statistics(statistics, show_unknown):
        echo(f"  {sanitize_text(heading):17} {text}")
    if statistics.violations:
        echo()
        print_table(
            ("  rule", "violating runs", "of those, failed", "95% interval", "others failed"),
            [
                (
                    f"  {entry.rule}",
                    entry.violating_runs,
                    f"{entry.failure_rate_when_violated:.1%}",
                    format_percent_interval(entry.interval),
                    None if (rate := entry.failure_rate_otherwise) is None else f"{rate:.1%}",
                )
                for entry in statistics.violations
            ],
        )


def _format_statistics(statistics: RunStatistics, show_unknown: bool) -> Iterator[tuple[str, str]]:
    """Yield a heading and a text for each value of `statistics` that is known."""
    if statistics.interval is not None:
        counts = f"{statistics.successes:,} of {statistics.runs - statistics.unknown:,}"
        interval = f"95% interval {format_percent_interval(statistics.interval)}"
        yield "success rate", f"{statistics.success_rate:.1%} ({counts}; {interval})"
    if show_unknown and statistics.unknown:
        yield "unknown outcome", f"{format_count(statistics.unknown, 'run')}, excluded from rates"
    for k, probability in statistics.pass_hat_k.items():
        groups = format_count(statistics.groups_with_k_runs[k], "group")
        yield f"pass^{k}", f"{probability:.3f} over {groups}"
    if statistics.groups and statistics.ungrouped:
        yield "in no group", format_count(statistics.ungrouped, "run")
    if statistics.cost is not None:
        text = f"{statistics.cost:,.4f}"
        if unpriced_count := statistics.runs_without_cost:
            text += f" (excluding {format_count(unpriced_count, 'run')} of unknown cost)"
        yield "cost", text
    if statistics.cost_per_success is not None:
        yield "cost per success", f"{statistics.cost_per_success:,.4f}"
    if (seconds := statistics.seconds) is not None:
        median, p95 = map(format_rounded_duration, (seconds.median, seconds.p95))
        yield "duration", f"median {median}, p95 {p95}"
    if statistics.intervention_rate is not None:
        yield "intervention rate", f"{statistics.intervention_rate:.1%}"
    for name, metric in statistics.metrics.items():
        if metric is not None:
            yield name, f"mean {metric.mean:,g}, median {metric.median:,g}, p95 {metric.p95:,g}"
