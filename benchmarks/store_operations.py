"""Latency of commands and endpoints through a running daemon, on a small and a large store."""

import json
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks import ingestion, page_latency
from benchmarks.batch_commands import RULES_AND_JSON_OPTIONS, verify_backtest, verify_records
from benchmarks.context import FIFTEEN_RULES, BenchmarkContext
from benchmarks.results import Measurement, verify_contains, verify_equal
from spanwarden.collector.operations import load_operations
from spanwarden.collector.pipeline.incidents import compute_incident_id
from spanwarden.storage.data_directory import get_disk_usage
from spanwarden.storage.database import Store
from spanwarden.storage.operations import get_operation_signature
from spanwarden.storage.trace_chunks import iter_batched_rows
from tests.support import sample_data
from tests.support.daemon_process import DaemonProcess, send_http_request, wait_until
from tests.support.span_builders import get_expected_incidents
from tests.support.workload import Workload

LARGE_STORE_SPAN_COUNT = 10_000_000
_SAMPLE_SERVICE = "sample"
_SERVICE_FILTER = "--service", _SAMPLE_SERVICE
# `prepare_backup` leaves a copy of the store on disk; it is timed through the `backup` command.
_UNTIMED_OPERATIONS = {"prepare_backup"}


class SampleTraces(NamedTuple):
    """A workload with known verdicts, and the trace id and rule of one of its incidents."""

    workload: Workload
    trace_id: str
    rule: str

    @property
    def incident_id(self) -> str:
        return compute_incident_id(self.trace_id, self.rule)


class SqlCase(NamedTuple):
    """The query `SELECT aggregate FROM clauses`, with its result."""

    label: str
    aggregate: str
    clauses: str
    expected: int


def get_large_store_directory(context: BenchmarkContext) -> Path:
    """Return a directory with the large store in `data/`, building the store on first use.

    The layout is that of `benchmarks.page_latency --keep`, so that both use one store.
    """

    def build_directory() -> Path:
        (directory := context.allocate_path()).mkdir()
        (rules := directory / "rules.yaml").write_text(sample_data.RULES)
        # Assumes 19 spans per trace, since some seed traces have fewer than the workload's 20.
        seed_count = page_latency.SEED_TRACE_COUNT
        copy_count = math.ceil(context.scale_count(LARGE_STORE_SPAN_COUNT) / 19 / seed_count)
        page_latency.build_store(directory / "data", rules, copy_count * seed_count)
        return directory

    return context.get_or_create("large store", build_directory)


def _send_sample(
    context: BenchmarkContext, daemon: DaemonProcess, service: str = _SAMPLE_SERVICE
) -> SampleTraces:
    workload = context.get_workload(100, violation_rate=0.2, resource={"service.name": service})
    ingestion.send_requests(daemon, workload.requests)
    ingestion.wait_for_verdicts(daemon)
    # A `forbidden` trace exercises every rule, so `cases lint` would have no finding to verify.
    incidents = [item for item in get_expected_incidents(workload) if item[1] != "forbidden"]
    return SampleTraces(workload, *min(incidents))


def _time_request(
    daemon: DaemonProcess, path: str, arguments: object = None
) -> tuple[float, bytes]:
    """Return the median milliseconds of up to five requests to `path`, and the last body."""
    method, body = ("GET", None) if arguments is None else ("POST", json.dumps(arguments))
    durations = []
    while len(durations) < 5 and sum(durations) < 1000:
        started = time.perf_counter()
        response = send_http_request(
            daemon.admin_address, method, path, body, ingestion.JSON_HEADERS
        )
        durations.append(1000 * (time.perf_counter() - started))
        verify_equal(f"status of {path} (body {response.body[:200]!r})", response.status, 200)
    return statistics.median(durations), response.body


def measure_large_store(context: BenchmarkContext) -> Iterator[Measurement]:
    """Measure startup, ingestion, `show` and `incidents` on the large store."""
    empty = ingestion.get_reference_result(context)
    data_directory = get_large_store_directory(context) / "data"
    started = time.monotonic()
    with DaemonProcess(data_directory, settle=context.settle_seconds) as daemon:
        wait_until(
            lambda: send_http_request(daemon.admin_address, "GET", "/readyz").status == 200,
            poll_interval=0.01,
        )
        ready_seconds, status = time.monotonic() - started, daemon.get_status()
        min_span_count = context.scale_count(LARGE_STORE_SPAN_COUNT)
        verify_equal("size of the large store", status.spans >= min_span_count, True)
        detail = (
            f"{status.traces:,} traces, {status.incidents:,} incidents, "
            f"{get_disk_usage(data_directory) / 1e6:,.0f} MB of copied rows, with no journal"
        )
        label = f"Time to readiness with {status.spans:,} spans"
        yield Measurement(label, ready_seconds, "s", 3, detail=detail)

        large = ingestion.measure_running_daemon(daemon, ingestion.get_reference_workload(context))
        for name, unit, value, reference, maximum, minimum in (
            ("CPU", "plain decodes", large.plain_decodes, empty.plain_decodes, 1.2, None),
            ("rate", "spans/s", large.spans_per_second, empty.spans_per_second, None, 0.8),
        ):
            label = f"Ingestion {name}, relative to an empty store"
            detail = f"{value:,.1f} versus {reference:,.1f} {unit}"
            yield Measurement(label, value / reference, "times", maximum, minimum, detail)

        sample = _send_sample(context, daemon, "latest")
        for name, arguments, operation, api_arguments, expected_text in (
            ("show", [sample.trace_id], "read_trace", {"trace_id": sample.trace_id}, sample.rule),
            ("incidents", [], "list_incidents", {"limit": 100}, sample.incident_id),
        ):
            runs = [
                context.run_command(name, *arguments, "--data", data_directory) for _ in range(5)
            ]
            api_ms, body = _time_request(daemon, f"/api/{operation}", api_arguments)
            for output in (body.decode(), *(run.stdout for run in runs)):
                verify_contains(name, output, expected_text)
            command_ms = 1000 * statistics.median(run.wall_seconds for run in runs)
            yield Measurement(f"`{name}` through the daemon, with startup", command_ms, "ms", 200)
            yield Measurement(f"`{name}` as an API call", api_ms, "ms", 200)
        daemon.stop()


def _build_sql_cases(data_directory: Path) -> list[SqlCase]:
    """Return queries on the store in `data_directory`, with results read without `sql`."""
    with closing(Store(data_directory)) as store:

        def count_rows(clauses: str) -> int:
            return int(store.query_rows(f"SELECT count(*) FROM {clauses}")[0][0])

        def count_calls(condition: str, tool: str | None = None) -> int:
            with store.open_snapshot() as cursor:
                rows = iter_batched_rows(cursor, "SELECT calls FROM traces", condition)
                calls = (call for (text,) in rows for call in json.loads(text))
                return sum(tool in (None, call.get("name")) for call in calls)

        ((trace_id, started_at),) = store.query_rows(
            "SELECT trace_id, started_at FROM traces WHERE len(tools) > 0 "
            f"LIMIT 1 OFFSET {count_rows('traces') // 2}"
        )
        by_id, by_service = f"trace_id = '{trace_id}'", "service = 'agent-1'"
        by_time = f"started_at BETWEEN '{started_at}' AND '{started_at + timedelta(hours=1)}'"
        by_tool, by_rule = "list_contains(tools, 'delete_customer')", "rule = 'never-delete'"
        failure_count = count_rows(f"incidents WHERE {by_rule}")
        return [
            SqlCase("count of traces", "count(*)", "traces", count_rows("traces")),
            SqlCase("one trace", "count(coalesce(output, service))", f"traces WHERE {by_id}", 1),
            SqlCase(
                "calls of one trace", "count(args)", f"tool_calls WHERE {by_id}", count_calls(by_id)
            ),
            *(
                SqlCase(label, "count(verdict)", clauses, count_rows(clauses))
                for label, clauses in (
                    ("traces of a service", f"traces WHERE {by_service}"),
                    ("traces of an hour", f"traces WHERE {by_time}"),
                    ("traces with a tool", f"traces WHERE {by_tool}"),
                )
            ),
            SqlCase(
                "calls of a tool",
                "count(args)",
                "tool_calls WHERE tool = 'delete_customer'",
                count_calls(by_tool, "delete_customer"),
            ),
            SqlCase(
                "incidents of a rule", "count(id)", f"incidents WHERE {by_rule}", failure_count
            ),
            SqlCase(
                "failures of a rule",
                "count(message)",
                f"verdicts WHERE {by_rule} AND verdict = 'fail'",
                failure_count,
            ),
        ]


def _time_sql_cases(
    context: BenchmarkContext, data_directory: Path, cases: list[SqlCase], route: str
) -> Iterator[Measurement]:
    for label, aggregate, clauses, expected in cases:
        query = f"SELECT {aggregate} AS n FROM {clauses}"
        runs = [
            context.run_command("sql", query, "--data", data_directory, "--format=json")
            for _ in range(3)
        ]
        for run in runs:
            verify_equal(query, json.loads(run.stdout), {"n": expected})
        seconds = statistics.median(run.wall_seconds for run in runs)
        yield Measurement(
            f"`sql`, {route}: {label}", seconds, "s", 0.3, detail=f"{expected:,} rows"
        )


def measure_sql(context: BenchmarkContext) -> Iterator[Measurement]:
    """Measure selective queries on the large store, including startup."""
    data_directory = get_large_store_directory(context) / "data"
    cases = _build_sql_cases(data_directory)
    yield from _time_sql_cases(context, data_directory, cases, "stopped store")
    with DaemonProcess(data_directory, settle=context.settle_seconds) as daemon:
        yield from _time_sql_cases(context, data_directory, cases, "daemon")
        daemon.stop()


def _time_endpoints(daemon: DaemonProcess, sample: SampleTraces) -> Iterator[tuple[str, float]]:
    """Yield the label and milliseconds of each endpoint whose arguments `sample` can supply.

    The other operations are timed through their commands.
    """
    for path in ("/healthz", "/readyz", "/metrics"):
        yield f"`GET {path}`", _time_request(daemon, path)[0]
    values = {
        "trace_id": sample.trace_id,
        "trace_ids": [truth.trace_id for truth in sample.workload.ground_truth],
        "incident_id": sample.incident_id,
        "limit": 100,
        "rating": "good",
    }
    for name, operation in sorted(load_operations().items()):
        fields = msgspec.structs.fields(get_operation_signature(operation).arguments_type)
        has_arguments = all(field.encode_name in values for field in fields if field.required)
        if has_arguments and name not in _UNTIMED_OPERATIONS:
            arguments = {
                key: values[key] for field in fields if (key := field.encode_name) in values
            }
            yield f"`POST /api/{name}`", _time_request(daemon, f"/api/{name}", arguments)[0]


def _time_commands(
    context: BenchmarkContext, daemon: DaemonProcess, sample: SampleTraces
) -> dict[str, float]:
    """Run each store command through `daemon`, and return the milliseconds by label."""
    durations = {}

    def time_command(label: str, *arguments: object, status: int = 0, expected: str = "") -> str:
        result = context.run_command(
            *arguments, "--data", daemon.data_directory, expected_status=status
        )
        verify_contains(label, result.stdout, expected)
        durations[label] = 1000 * result.wall_seconds
        return result.stdout

    workload, json_option, initial = sample.workload, "--format=json", daemon.get_status()
    time_command("`status`", "status", json_option, expected=str(initial.spans))
    verify_records(
        time_command("`traces --service`", "traces", *_SERVICE_FILTER, json_option), workload
    )
    time_command("`traces --rule`", "traces", "--rule", sample.rule)
    time_command("`show`", "show", sample.trace_id, expected=sample.rule)
    time_command("`show` of an id prefix", "show", sample.trace_id[:12], expected=sample.rule)
    time_command("`incidents`", "incidents", expected=sample.incident_id)
    query = "SELECT sum(spans) FROM traces"
    time_command("`sql` over all traces", "sql", query, json_option, expected=str(initial.spans))
    for options in ([], ["--reread"]):
        label = f"`{' '.join(['backtest --service', *options])}`"
        stdout = time_command(
            label, "backtest", *_SERVICE_FILTER, *RULES_AND_JSON_OPTIONS, *options
        )
        verify_backtest(stdout, workload)
    run_count = len(workload.ground_truth)
    time_command("`report --service`", "report", *_SERVICE_FILTER, expected=f"{run_count} runs")
    time_command("`doctor --service`", "doctor", *_SERVICE_FILTER, expected="read_order")
    cases = context.allocate_path()
    time_command("`replay` of a trace", "replay", sample.trace_id, "--out", cases)
    time_command("`test` of that case's recording", "test", cases, expected="1 of 1")
    time_command("`cases lint`", "cases", "lint", cases, status=1, expected="unexercised-rules")
    time_command("`acknowledge --service`", "acknowledge", *_SERVICE_FILTER)
    time_command("`dismiss --service`", "dismiss", *_SERVICE_FILTER)
    states = {i.state for i in daemon.get_incidents() if i.service == _SAMPLE_SERVICE}
    verify_equal("incident states", states, {"dismissed", "promoted"})
    imported = context.get_workload(100, violation_rate=0.2, resource={"service.name": "imported"})
    path = context.write_file(imported.requests)
    stdout = time_command(
        "`import` of 100 traces", "import", path, *RULES_AND_JSON_OPTIONS, status=1
    )
    verify_records(stdout, imported)
    # These commands scan the entire store, which takes minutes on the large one.
    if context.is_long_run or initial.spans < LARGE_STORE_SPAN_COUNT:
        time_command("`export` of all traces", "export", "--out", context.allocate_path())
        time_command("`backup`", "backup", "--out", context.allocate_path())
        time_command("`forget` of a trace", "forget", sample.trace_id)
        expected_count = initial.traces + len(imported.ground_truth) - 1
        verify_equal("trace count", daemon.get_status().traces, expected_count)
    return durations


def _measure_storeless_commands(context: BenchmarkContext) -> Iterator[Measurement]:
    labels = [(context.rng.random() < 0.7, context.rng.random() < 0.9) for _ in range(10_000)]
    rows = [f"{int(human)},{int(human == agrees)}\n".encode() for human, agrees in labels]
    calibrate = ["judge", "calibrate", context.write_file([b"human,judge\n", *rows], ".csv")]
    for label, arguments, expected_text in (
        ("`rules lint` of fifteen rules", ["rules", "lint", FIFTEEN_RULES], ""),
        ("`rules schema`", ["rules", "schema"], "forbid"),
        ("`judge calibrate` of 10,000 labels", [*calibrate, "--format=json"], "10000"),
        ("`demo`", ["demo"], "delete_customer"),
    ):
        result = context.run_command(*arguments)
        verify_contains(label, result.stdout, expected_text)
        yield Measurement(label, 1000 * result.wall_seconds, "ms", detail="no store")


def measure_commands_and_endpoints(context: BenchmarkContext) -> Iterator[Measurement]:
    small: dict[str, float] = {}
    large: dict[str, float] = {}
    for directory, durations in (
        (context.allocate_path(), small),
        (get_large_store_directory(context) / "data", large),
    ):
        with DaemonProcess(directory, settle=context.settle_seconds) as daemon:
            sample = _send_sample(context, daemon)
            span_count = daemon.get_status().spans
            durations.update(_time_endpoints(daemon, sample))
            durations.update(_time_commands(context, daemon, sample))
            verify_equal("exit status after SIGTERM", daemon.stop(), 0)
        result = context.run_command("incidents", "--data", directory)
        durations["`incidents` with no daemon"] = 1000 * result.wall_seconds
    small_store = f"on {sample.workload.span_count:,} spans"
    for label, milliseconds in small.items():
        if label in large:
            detail = f"on {span_count:,} spans; {milliseconds:,.1f} ms {small_store}"
        else:
            detail = f"{small_store}; `--long` adds the large store"
        yield Measurement(label, large.get(label, milliseconds), "ms", detail=detail)
    yield from _measure_storeless_commands(context)
