"""Terminal output of the judge: verdicts, stability, calibration and token usage."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spanwarden.cli.output.terminal import print_notice, print_table, sanitize_text
from spanwarden.util.formatting import format_percent_interval

if TYPE_CHECKING:
    from spanwarden.replay.judge.calibration import Calibration, Convergence, RateEstimate
    from spanwarden.replay.judge.judge import Judge
    from spanwarden.replay.judge.stability import StabilityResult
    from spanwarden.replay.judge.stored_traces import TraceJudgeReport
    from spanwarden.replay.judge.stored_verdicts import VerdictReport
    from spanwarden.settings import Settings
    from spanwarden.storage.queries.judgments import JudgeVersion


def run_with_judge[T](
    callback: Callable[[Judge], Awaitable[T]],
    settings: Settings,
    data_directory: Path | None = None,
    url: str | None = None,
) -> T:
    """Run `callback` with a `Judge`, then print the token usage, even if `callback` raises.

    Verdicts are cached in the store at `url` or in `data_directory`, if there is one.
    """
    from spanwarden.replay.judge import judge

    open_store = judge.create_store_factory(data_directory, url)
    return judge.run_with_judge(
        callback, settings, open_store, lambda usage: print_notice(str(usage))
    )


def print_trace_report(report: TraceJudgeReport) -> None:
    print_table(
        ["trace", "verdict", "reason"],
        [
            (result.trace_id, result.verdict, sanitize_text(result.reason, max_length=160))
            for result in report.traces
        ],
    )
    print(f"\n{sanitize_text(report.judge_version.rubric)}: {report.pass_rate}")


def print_verdict_report(report: VerdictReport) -> None:
    print(sanitize_text(f"{_format_version(report.counts.judge_version)}: {report.pass_rate}"))
    for source_id, reason in report.failures:
        print(sanitize_text(f"  {source_id}  {reason}", max_length=200))


def print_stability(results: Sequence[StabilityResult]) -> None:
    print_table(
        ["change", "same verdict", "95% interval"],
        [
            (
                result.perturbation,
                f"{result.unchanged_count} of {result.judged_count}",
                format_percent_interval(result.interval, decimals=0),
            )
            for result in results
        ],
    )
    for result in results:
        for flip in result.flips:
            change = f"{result.perturbation}: {flip.before} became {flip.after}"
            print(sanitize_text(f"{flip.trace_id} {change}: {flip.reason}"))


def print_calibration(calibration: Calibration) -> None:
    if calibration.judge_version:
        print(sanitize_text(f"{_format_version(calibration.judge_version)}\n"))
    print_table(["", "value", "95% interval", ""], _build_agreement_rows(calibration))
    print()
    print_table(
        ["", *(f"judge: {label}" for label in calibration.labels)],
        [
            [f"human: {label}", *row]
            for label, row in zip(calibration.labels, calibration.confusion, strict=True)
        ],
    )
    print()
    print(_format_convergence(calibration.convergence))
    if hard_cases := calibration.hard_cases:
        print(
            f"The judge is wrong on {_format_rate(hard_cases.hardest)} of the agent's hardest "
            f"cases and {_format_rate(hard_cases.others)} of the rest "
            f"(p = {hard_cases.p_value:.2g})."
        )
        if hard_cases.is_lenient:
            print(
                "Its errors cluster there, so it overestimates the agent's pass rate by "
                f"{100 * hard_cases.leniency:.0f} points on those cases."
            )


def _build_agreement_rows(calibration: Calibration) -> list[list[str]]:
    interval = format_percent_interval(calibration.agreement_interval)
    item_count = f"{calibration.label_count:,} items"
    rows = [["agreement", f"{calibration.agreement:.1%}", interval, item_count]]
    if calibration.kappa is None or calibration.kappa_interval is None:
        rows.append(["kappa", "-", "-", "undefined: every label is the same"])
    else:
        interval = "{:.2f} to {:.2f}".format(*calibration.kappa_interval)
        rows.append(["kappa", f"{calibration.kappa:.4f}", interval, "agreement beyond chance"])
    for name, estimate, population in (
        ("false passes", calibration.false_pass, "that the human failed"),
        ("false fails", calibration.false_fail, "that the human passed"),
        ("unknown", calibration.unknown, "items"),
    ):
        if estimate:
            interval = format_percent_interval(estimate.interval)
            counts = f"{estimate.count:,} of {estimate.total:,} {population}"
            rows.append([name, _format_rate(estimate), interval, counts])
    return rows


def _format_convergence(convergence: Convergence) -> str:
    from spanwarden.replay.judge.calibration import CONVERGENCE_TOLERANCE, MIN_LABELS_PER_CLASS

    advice = "it has converged"
    if convergence.max_change > CONVERGENCE_TOLERANCE:
        advice = "label more"
    elif not convergence.is_converged:
        minimum = MIN_LABELS_PER_CLASS
        advice = f"label more, until there are {minimum} passes and {minimum} fails"
    return (
        f"The disagreement rate is {convergence.disagreement_rate:.1%}. "
        f"Another {convergence.batch_size} labels could change it "
        f"by {100 * convergence.max_change:.1f} points: {advice}."
    )


def _format_version(version: JudgeVersion) -> str:
    return f"{version.rubric} (version {version.version}) on {version.model}"


def _format_rate(estimate: RateEstimate) -> str:
    return "-" if estimate.rate is None else f"{estimate.rate:.1%}"
