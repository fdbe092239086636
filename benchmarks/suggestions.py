"""Measure the accuracy and the CPU time of rule suggestions.

    python -m benchmarks.suggestions [--traces 100000] [--domains 10]

Accuracy is measured on new tasks of synthetic domains. CPU time is that of `doctor --write-rules`
on a store, relative to a `backtest` of fifteen rules. Exits with status 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from itertools import batched
from pathlib import Path
from statistics import mean

import yaml

from benchmarks.context import FIFTEEN_RULES, BenchmarkContext
from benchmarks.page_latency import SEED_TRACE_COUNT, duplicate_rows
from spanwarden.analysis.suggestions.report import suggest_rules
from spanwarden.analysis.suggestions.runs import RunSampler
from spanwarden.errors import InputError
from spanwarden.rules.loading.loader import compile_document, load_rules
from spanwarden.rules.tasks import TraceExpression
from spanwarden.storage.database import Store
from spanwarden.traces.model import Trajectory
from tests.support.procedures import (
    generate_runs,
    measure_flag_rates,
    parse_transcripts,
    split_by_task,
)

MAX_CPU_RATIO = 3
MIN_RECALL, MAX_FALSE_POSITIVE_RATE = 0.55, 0.02
DOMAINS_PER_GROUP = 5
FIRST_DOMAIN_SEED = 5000
"""The selection's constants were tuned on lower seeds."""


def measure_accuracy(traces: list[Trajectory]) -> list[float]:
    """Return the recall and the false positive rate on half of the tasks, after mining the rest."""
    training, test = split_by_task(traces)
    success = TraceExpression("labels.success", is_condition=True)
    sampler = RunSampler(compile_document({"rules": []}), success)
    for trace in training:
        sampler.add_trajectory(trace)
    try:
        rule_file = suggest_rules(sampler).format_rule_file()
    except InputError:
        return [0, 0]
    return measure_flag_rates(test, compile_document(yaml.safe_load(rule_file)))


def print_accuracy(domain_count: int, task_count: int, is_strict: bool) -> bool:
    """Print the accuracy on domains of `task_count` tasks, and return whether it is on target."""
    separate, together = [], []
    for seeds in batched(range(domain_count), DOMAINS_PER_GROUP, strict=False):
        domains = [
            parse_transcripts(generate_runs(FIRST_DOMAIN_SEED + s, task_count, is_strict=is_strict))
            for s in seeds
        ]
        separate += map(measure_accuracy, domains)
        together.append(measure_accuracy([trace for traces in domains for trace in traces]))
    is_on_target = True
    for mode, results in ("separately", separate), ("together", together):
        recalls, rates = zip(*results, strict=True)
        print(
            f"{task_count} tasks per {'strict' if is_strict else 'loose'} domain, mined {mode}: "
            f"flagged {mean(recalls):.1%} of the runs "
            f"that skipped a check and {mean(rates):.1%} of the good runs (worst: {max(rates):.1%})"
        )
        is_on_target &= mean(recalls) >= MIN_RECALL and mean(rates) <= MAX_FALSE_POSITIVE_RATE
    return is_on_target


def measure_cpu_seconds(context: BenchmarkContext, trace_count: int) -> tuple[float, float]:
    """Return the CPU time of the suggestions and of the backtest, on a store of `trace_count`.

    The store consists of copies, since generating and importing a trace costs ten times its mining.
    """
    path = context.write_file(context.get_workload(SEED_TRACE_COUNT).requests)
    data_directory = context.allocate_path()
    store, rules = ("--data", data_directory), ("--rules", FIFTEEN_RULES)
    context.run_command("import", path, *store, *rules, expected_status=None)
    with closing(Store(data_directory, write=True)) as database:
        duplicate_rows(database, trace_count // SEED_TRACE_COUNT - 1)
    output_path = context.allocate_path(".yaml")
    doctor = context.run_command("doctor", *store, "--write-rules", output_path)
    if not any("before" in rule for rule in load_rules(output_path).document["rules"]):
        raise SystemExit("the suggestions contain no precondition")
    return doctor.cpu_seconds, context.run_command("backtest", *store, *rules).cpu_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, default=100_000, help="0 skips the CPU measurement")
    parser.add_argument("--domains", type=int, default=10, help="0 skips the accuracy measurement")
    parser.add_argument("--tasks", type=int, nargs="+", default=[120, 500], help="per domain")
    options = parser.parse_args()
    if options.traces % SEED_TRACE_COUNT:
        parser.error(f"--traces must be a multiple of {SEED_TRACE_COUNT}, got {options.traces}")
    outcomes = [
        print_accuracy(options.domains, task_count, is_strict)
        for is_strict in (True, False)
        for task_count in options.tasks
        if options.domains
    ]
    if not options.traces:
        return int(not all(outcomes))
    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext(Path(directory), seed=0)
        suggestion_seconds, backtest_seconds = measure_cpu_seconds(context, options.traces)
    ratio = suggestion_seconds / backtest_seconds
    print(
        f"{options.traces:,} traces: suggestions took {suggestion_seconds:.1f} s of CPU and the "
        f"backtest {backtest_seconds:.1f} s, a ratio of {ratio:.2f} (target: {MAX_CPU_RATIO})"
    )
    return int(not all(outcomes) or ratio > MAX_CPU_RATIO)


if __name__ == "__main__":
    sys.exit(main())
