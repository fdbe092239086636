"""Run the benchmarks with a random seed and print Markdown tables. Exit on a wrong verdict."""

import argparse
import compileall
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import spanwarden
from benchmarks import (
    agent_shapes,
    batch_commands,
    features,
    file_formats,
    framework_captures,
    guard,
    ingestion,
    peers,
    store_operations,
    sustained_load,
)
from benchmarks.context import REPOSITORY_ROOT, BenchmarkContext
from benchmarks.results import Measurement, describe_hardware, print_table


class TableSection(NamedTuple):
    """A benchmark that runs in this process and yields the rows of a table."""

    title: str
    measure: Callable[[BenchmarkContext], Iterable[Measurement]]


class ProgramSection(NamedTuple):
    """A benchmark module that prints its own output; `arguments` limit its run time."""

    title: str
    module: str
    arguments: tuple[str, ...] = ()


TABLE_SECTIONS = {
    "start": TableSection("Startup time", batch_commands.measure_startup),
    "intake": TableSection(
        "Daemon CPU from first byte to last verdict, four rules", ingestion.measure_four_rules
    ),
    "fifteen": TableSection("Daemon CPU with fifteen rules", ingestion.measure_fifteen_rules),
    "producers": TableSection(
        f"Daemon CPU on framework captures, settle window {framework_captures.SETTLE_SECONDS:g} s",
        framework_captures.measure_frameworks,
    ),
    "agents": TableSection(
        "Growing histories, large results and long conversations", agent_shapes.measure_shapes
    ),
    "shapes": TableSection(
        "Daemon CPU on JSON and on one-span requests", ingestion.measure_request_formats
    ),
    "features": TableSection(
        "Daemon CPU with each feature, relative to none", features.measure_daemon_features
    ),
    "formats": TableSection("`check` of each file format", file_formats.measure_formats),
    "sizes": TableSection("Commands on two store sizes", features.measure_store_commands),
    "latency": TableSection(
        "A forbidden call, from acknowledgement to `/metrics`", sustained_load.measure_alert_latency
    ),
    "history": TableSection("Batch commands, including startup", batch_commands.measure_commands),
    "evaluator": TableSection("Rule evaluation only", batch_commands.measure_evaluator),
    "memory": TableSection("Daemon memory", sustained_load.measure_memory),
    "sql": TableSection("Selective SQL on a large store", store_operations.measure_sql),
    "store": TableSection("A large store", store_operations.measure_large_store),
    "commands": TableSection(
        "Other commands and endpoints", store_operations.measure_commands_and_endpoints
    ),
    "guard": TableSection("The guard in the daemon", guard.measure_daemon_latency),
    "dogwood": TableSection("The guard in process, beside Dogwood", guard.compare_with_dogwood),
    "peers": TableSection("Comparison with other tools", peers.compare_with_peers),
}
PROGRAM_SECTIONS = {
    "pages": ProgramSection("Page latency", "page_latency", ("--repeats", "3")),
    "groups": ProgramSection("Incident groups", "incident_groups"),
    "cases": ProgramSection("Replay overhead", "replay_overhead"),
    "verbs": ProgramSection("Scaling of each verb", "verb_scaling"),
    "incremental": ProgramSection("One more step or turn in a history", "history_scaling"),
    "scopes": ProgramSection(
        "One more trace of a session or user in the pipeline", "scope_scaling"
    ),
    "suggestions": ProgramSection("Rule suggestions", "suggestions"),
    "growth": ProgramSection("Many rules, long traces and costly rules", "pipeline_scaling"),
    "dialects": ProgramSection("Reading each dialect", "dialects"),
    "kafka": ProgramSection("Kafka ingestion, from a mock cluster", "kafka", ("--traces", "1000")),
    "archive": ProgramSection(
        "The Parquet archive", "archive", ("--traces", "3000", "--profile", "lean")
    ),
}
SECTIONS = TABLE_SECTIONS | PROGRAM_SECTIONS
PEER_SECTIONS = ["peers", "dogwood"]
QUICK_SCALE = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    add("--quick", action="store_true", help="only the targets, on small loads, in about a minute")
    add("--scale", type=float, help="the workload size, as a fraction of the full size")
    add("--long", action="store_true", help="add ten minutes of load, and full-store commands")
    add("--peers", action="store_true", help=f"also run other tools, from {peers.CACHE_DIRECTORY}")
    add("--seed", type=int, default=random.randrange(10**9), help="reproduces a run's inputs")
    options = parser.parse_args()
    excluded = {
        *PEER_SECTIONS,
        *(
            ["commands", "features", "formats", "sizes", "sql", "guard", *PROGRAM_SECTIONS]
            if options.quick
            else []
        ),
    }
    default_names = [name for name in SECTIONS if name not in excluded]
    options.only = list(
        dict.fromkeys((options.only or default_names) + PEER_SECTIONS * options.peers)
    )
    options.scale = options.scale or (QUICK_SCALE if options.quick else 1)
    return options


def prepare_environment() -> None:
    """Unset `SPANWARDEN_*` variables and compile bytecode, to match an installed package."""
    for name in list(os.environ):
        if name.startswith("SPANWARDEN_") or name == "PYTHONDONTWRITEBYTECODE":
            del os.environ[name]
    compileall.compile_dir(Path(spanwarden.__file__).parent, quiet=1)


def run_program(context: BenchmarkContext, section: ProgramSection) -> bool:
    """Run `section` in a subprocess, and return whether it exited with status 0.

    A failure does not stop the run, since some programs exit with 1 for a missed target.
    """
    command = [sys.executable, "-m", f"benchmarks.{section.module}", *section.arguments]
    if section.module == "page_latency":
        command += ["--keep", str(store_operations.get_large_store_directory(context))]
    print("```", flush=True)
    status = subprocess.run(command, cwd=REPOSITORY_ROOT, check=False).returncode
    print(f"```\n\n**Exit status {status}.**" if status else "```")
    return status == 0


def main() -> None:
    options = parse_arguments()
    prepare_environment()
    # SystemExit unwinds the stack, which stops the daemons and removes the temporary directory.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped by SIGTERM"))
    measurements, programs_passed = [], True
    with tempfile.TemporaryDirectory(prefix="spanwarden-bench-") as directory:
        context = BenchmarkContext(Path(directory), options.seed, options.scale, options.long)
        scale_note = "" if context.scale == 1 else f" Loads are {context.scale:g} of the full size."
        print(f"{describe_hardware()}. Seed {context.seed}.{scale_note}")
        print(f"The settle window is {context.settle_seconds:g} s unless stated otherwise.")
        for name in options.only:
            section, started = SECTIONS[name], time.monotonic()
            print(f"\n### {section.title}\n", flush=True)
            if isinstance(section, ProgramSection):
                programs_passed &= run_program(context, section)
            else:
                measurements += print_table(section.measure(context))
            print(f"({name} took {time.monotonic() - started:.0f} s)", file=sys.stderr, flush=True)
    outcomes = [row.meets_target for row in measurements if row.meets_target is not None]
    print(f"\n{sum(outcomes)} of {len(outcomes)} targets in the tables were met.")
    sys.exit(not programs_passed)


if __name__ == "__main__":
    main()
