"""Measures what each optional feature adds to the daemon, and the commands on two store sizes."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from benchmarks.batch_commands import verify_backtest
from benchmarks.context import BenchmarkContext
from benchmarks.ingestion import measure_running_daemon
from benchmarks.results import Measurement, verify_contains, verify_equal
from tests.support.daemon_process import SUPPORT_RULES, DaemonProcess, wait_until
from tests.support.recording_server import RecordingServer
from tests.support.span_builders import get_expected_incidents
from tests.support.workload import Workload

_SIZE_FACTOR = 10
_RESULT_START = re.compile(rb'(\\?)"ok\\?":true,\\?"ref\\?":(?=\d*[05],)')
"""Matches in one of five tool results, and in their copies in message histories."""


def _insert_result_key(key: bytes) -> Callable[[bytes], bytes]:
    """Return a function that renames a member of some results to `key`, at the same length."""
    return lambda request: _RESULT_START.sub(
        lambda match: (b'%s"%s%s":' % (match[1], key, match[1])).ljust(len(match[0]), b"7"), request
    )


_REQUEST_EDITS: dict[str, Callable[[bytes], bytes]] = {
    "Page tokens in results": _insert_result_key(b"pageToken"),
    "A prompt that mentions a credential": lambda request: request.replace(
        b"Never delete a customer.", b"Say if a token is stale."
    ),
    "Two passwords in each trace": _insert_result_key(b"password"),
}
_RULE_OPTIONS: dict[str, dict[str, Any]] = {
    "Session scope": {"scope": "session"},
    "User scope": {"scope": "user", "window": "1h"},
}


def measure_daemon_features(context: BenchmarkContext) -> Iterator[Measurement]:
    workload = context.get_workload(context.scale_count(1500, 60), "content")
    reference = _measure_daemon(context, workload)

    def compare_cost(label: str, microseconds: float) -> Measurement:
        detail = f"{microseconds:.0f} µs/span, against {reference:.0f}"
        return Measurement(label, microseconds / reference, "times", detail=detail)

    for label, edit_request in _REQUEST_EDITS.items():
        edited = dataclasses.replace(workload, requests=list(map(edit_request, workload.requests)))
        yield compare_cost(label, _measure_daemon(context, edited))
    for label, options in _RULE_OPTIONS.items():
        yield compare_cost(label, _measure_daemon(context, workload, options))
    with RecordingServer() as server:
        destinations = json.dumps([{"webhook": f"{server.url}/hook", "group_wait": "1s"}])
        for label, env, is_delivered in (
            ("`notify`", {"SPANWARDEN_NOTIFY": destinations}, server.list_messages),
            (
                "`export_verdicts`",
                {"SPANWARDEN_EXPORT_VERDICTS": server.url},
                lambda: (
                    len({e[0] for e in server.list_verdict_events()}) == len(workload.ground_truth)
                ),
            ),
        ):
            yield compare_cost(label, _measure_daemon(context, workload, {}, env, is_delivered))


def _measure_daemon(
    context: BenchmarkContext,
    workload: Workload,
    precondition_options: dict[str, Any] | None = None,
    env: dict[str, str] | None = None,
    is_delivered: Callable[[], object] = lambda: True,
) -> float:
    """Return the CPU µs per span, including the time until `is_delivered`."""
    document = yaml.safe_load(SUPPORT_RULES.read_text())
    document["rules"][1] |= precondition_options or {}
    rules = context.write_file([json.dumps(document).encode()], ".yaml")
    settle = context.settle_seconds
    with DaemonProcess(context.allocate_path(), rules, settle=settle, env=env) as daemon:
        return measure_running_daemon(
            daemon, workload, wait_for_output=lambda: wait_until(is_delivered, poll_interval=0.5)
        ).microseconds_per_span


def measure_store_commands(context: BenchmarkContext) -> Iterator[Measurement]:
    trace_count = context.scale_count(500, 60)
    small, large = (
        dict(_time_commands(context, context.get_workload(count, "content")))
        for count in (trace_count, _SIZE_FACTOR * trace_count)
    )
    for name, seconds in large.items():
        yield Measurement(
            f"`{name}` on {_SIZE_FACTOR * trace_count:,} `content` traces",
            seconds,
            "s of CPU",
            detail=f"{small[name]:.2f} s on {trace_count:,}",
        )


def _time_commands(context: BenchmarkContext, workload: Workload) -> Iterator[tuple[str, float]]:
    """Yield the CPU time of each command on a store of `workload`, with no daemon."""
    store_options = "--data", context.allocate_path()
    rules_options = "--rules", SUPPORT_RULES
    trace_id, rule = min(incidents := get_expected_incidents(workload))
    trace_count = str(len(workload.ground_truth))
    for arguments, expected_text in (
        (("import", context.write_file(workload.requests), *rules_options), trace_id),
        (("rebuild",), trace_count),
        (("backtest", *rules_options), trace_count),
        (("doctor", *rules_options), trace_count),
        (("report", *rules_options), trace_count),
        (("incidents", "--group-by", "rule"), rule),
        (("replay", trace_id, "--out", context.allocate_path()), ".yaml"),
        (("forget", trace_id), trace_id),
    ):
        result = context.run_command(
            *arguments, *store_options, "--format", "json", expected_status=None
        )
        verify_contains(arguments[0], result.stdout, expected_text)
        if arguments[0] == "backtest":
            verify_backtest(result.stdout, workload)
        yield arguments[0], result.cpu_seconds
    remaining = context.run_command("incidents", "--limit", 0, *store_options, "--format", "json")
    verify_equal(
        "incidents after `forget`",
        {
            (each["trace_id"], each["rule"])
            for each in map(json.loads, remaining.stdout.splitlines())
        },
        {incident for incident in incidents if incident[0] != trace_id},
    )
