"""Backtests on a real S3 server and a Ray cluster, run in isolation by `test_ray_cluster.py`."""

import json
import os
import secrets
import select
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil
import pyarrow.fs

from tests.support import store_fixtures
from tests.support.daemon_process import DaemonProcess, wait_until
from tests.support.span_builders import TraceBuilder

S3_ENDPOINT = "127.0.0.1:8333"  # The port is free in this network namespace.
BUCKET = "s3://traces/fleet"
RULES = [*store_fixtures.SESSION_RULES, store_fixtures.STRICTER_RULES[2]]
S3_CREDENTIALS = {"accessKey": "tester", "secretKey": "a-secret-for-this-test"}
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": S3_CREDENTIALS["accessKey"],
    "AWS_SECRET_ACCESS_KEY": S3_CREDENTIALS["secretKey"],
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": f"http://{S3_ENDPOINT}",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def start_process(stack, name, *command):
    log = stack.enter_context(Path(f"{name}.log").open("w"))  # noqa: SIM115
    process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
    stack.callback(kill_process_tree, process)
    return process


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


def start_s3(stack):
    identity = {
        "name": "tester",
        "credentials": [S3_CREDENTIALS],
        "actions": ["Admin", "Read", "Write"],
    }
    Path("s3.json").write_text(json.dumps({"identities": [identity]}))
    Path("weed").mkdir()
    options = "-dir=weed", "-ip=127.0.0.1", "-master.telemetry=false", "-volume.max=20"
    gateway = (
        "-s3",
        f"-s3.port={S3_ENDPOINT.split(':')[1]}",
        "-s3.config=s3.json",
        "-s3.localSocket=s3.sock",
    )
    start_process(
        stack, "weed", "weed", "server", *options, *gateway, "-filer.localSocket=filer.sock"
    )

    def create_bucket():
        with suppress(OSError):
            filesystem = pyarrow.fs.S3FileSystem(
                endpoint_override=f"http://{S3_ENDPOINT}", allow_bucket_creation=True
            )
            filesystem.create_dir("traces")
            filesystem.open_output_stream("traces/ready").close()
            return True

    wait_until(create_bucket, 180, poll_interval=1)


def start_ray(stack):
    """Return a cluster of two worker nodes and a head, which has no CPUs and so runs no task."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    stack.callback(cluster.shutdown)
    cluster.add_node(num_cpus=0, object_store_memory=2**27, include_dashboard=False)
    for _ in range(2):
        cluster.add_node(num_cpus=1, object_store_memory=2**27)
    return cluster


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "spanwarden", *map(str, arguments), "--format", "json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def start_backtest(*options, **popen_options):
    arguments = "backtest", "--rules", "rules.yaml", "--examples", store_fixtures.MAX_EXAMPLES
    return start_command(*arguments, *options, **popen_options)


def read_json_output(process):
    stdout, _ = process.communicate(timeout=400)
    assert (process.returncode, stdout[:1]) == (0, "{"), stdout
    return json.loads(stdout)


def wait_for_worker(task, backtest_process):
    # The summary can exceed the pipe's buffer, so a finished backtest may not have exited.
    while not select.select([backtest_process.stdout], [], [], 0.005)[0]:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()[:1]).startswith(f"ray::{task}"):
                    return process
    raise AssertionError(f"the backtest ended before any {task} was seen")


def fill_archive():
    """Export two stores and a daemon to S3; return one store's summary of the same traces."""
    full_store, *partial_stores = (
        store_fixtures.create_harness(Path(name)) for name in ("whole", "a", "b")
    )
    requests, split_trace, live_trace = (
        store_fixtures.generate_requests(7, trace_count=2000, conversation_count=300),
        TraceBuilder("c1"),
        TraceBuilder(),
    )
    for batch in (requests[:50], requests[50:]):
        store_fixtures.partition_requests(batch, [full_store])
        store_fixtures.partition_requests(batch, partial_stores)
        for harness in partial_stores:
            calls = [split_trace.build_tool_span("search_kb", n=n) for n in range(3)]
            for target in (full_store, harness):
                target.send_spans(*calls)
            store_fixtures.export_archive(harness, BUCKET, target_file_bytes=1)
    store_fixtures.settle_traces(partial_stores[0])
    for harness in partial_stores:
        harness.store.close()
    assert read_json_output(start_command("export", "--data", "a", "--out", BUCKET))["traces"] == 0
    archive_environment = {"SPANWARDEN_ARCHIVE": json.dumps({"to": BUCKET, "every": "1s"})}
    with DaemonProcess(Path("daemon").absolute(), env=archive_environment) as daemon:
        spans = live_trace.build_tool_span("delete_customer"), live_trace.build_root_span()
        full_store.send_spans(*spans)
        daemon.send_payloads(store_fixtures.build_export_request(*spans))
        wait_until(lambda: daemon.get_metric("spanwarden_archive_traces_total"), poll_interval=0.5)
    return msgspec.to_builtins(store_fixtures.run_store_backtest(full_store, RULES))


def extract_counts(summary):
    rules = summary["rules"]
    return summary["traces"], {rule: {**rules[rule], "examples": None} for rule in rules}


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "expected a loopback-only namespace"
    )
    assert Path("/etc/resolv.conf").read_text() == "nameserver 127.0.0.1\n"
    os.environ.update(AWS_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex())
    Path("rules.yaml").write_text(json.dumps({"rules": RULES}))
    with ExitStack() as stack:
        cluster = start_ray(stack)
        start_s3(stack)
        expected = fill_archive()
        local_summary = read_json_output(start_backtest("--archive", BUCKET))
        assert extract_counts(local_summary) == extract_counts(expected)
        assert all(counts["fail"] for counts in local_summary["rules"].values())

        wrong_key_environment = {**os.environ, "AWS_SECRET_ACCESS_KEY": "wrong"}
        failing_process = start_backtest(
            "--archive", BUCKET, env=wrong_key_environment, stderr=subprocess.PIPE
        )
        assert (
            "ACCESS_DENIED" in (stderr := failing_process.communicate()[1]) or "SIGNATURE" in stderr
        ), stderr
        assert failing_process.returncode == 2

        ray_options = "--archive", BUCKET, "--ray", cluster.address
        assert read_json_output(start_backtest(*ray_options)) == local_summary

        Path("damaged/traces/day=2027-01-01").mkdir(parents=True)
        Path("damaged/traces/day=2027-01-01/a.parquet").write_text("not Parquet")
        failing_process = start_backtest(
            "--archive", "damaged", "--ray", cluster.address, stderr=subprocess.PIPE
        )
        assert "error: cannot read traces/" in (stderr := failing_process.communicate()[1]), stderr

        backtest_process = start_backtest(*ray_options, "--reread")
        wait_for_worker("evaluate_files", backtest_process).kill()
        assert read_json_output(backtest_process) == local_summary

        backtest_process = start_backtest(*ray_options, "--reread")
        worker = wait_for_worker("evaluate_files", backtest_process)
        kill_process_tree(next(parent for parent in worker.parents() if parent.name() == "raylet"))
        assert read_json_output(backtest_process) == local_summary
    print("identical results locally, on Ray, and after killing a worker and a node")


if __name__ == "__main__":
    main()
