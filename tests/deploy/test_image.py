"""Builds the Dockerfile with buildah, on a base image made from the local Python."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.deploy.programs import DEPLOY_DIRECTORY, find_executable, run_command
from tests.support.daemon_process import PROTOBUF_HEADERS, send_http_request, wait_until
from tests.support.span_builders import TraceBuilder, build_export_request

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(os.geteuid() != 0, reason="buildah's chroot isolation needs root"),
]

TOKENS = {"SPANWARDEN_INTAKE_TOKEN": "i" * 32, "SPANWARDEN_API_TOKEN": "a" * 32}


def populate_base_image(root):
    """Install a shell, Python, pip and the wheels that the build needs into `root`."""
    python, version = Path(sys.base_prefix), f"python{sysconfig.get_python_version()}"
    library = root / "usr/local/lib" / version
    ignore_patterns = shutil.ignore_patterns("site-packages", "test", "__pycache__", "config-*")
    shutil.copytree(python / "lib" / version, library, ignore=ignore_patterns)
    pip = sys.executable, "-m", "pip", "--quiet"
    run_command(*pip, "install", "--target", library / "site-packages", "pip")
    constraints = "-c", DEPLOY_DIRECTORY.parent / "constraints.txt"
    run_command(
        *pip,
        "wheel",
        "--wheel-dir",
        root / "wheels",
        *constraints,
        DEPLOY_DIRECTORY.parent,
        "hatchling",
    )

    programs = {f"bin/{name}": shutil.which(name) for name in ("sh", "rm", "mkdir", "chown", "cat")}
    programs["usr/local/bin/python3"] = python / "bin" / version
    # Wheels depend on the C and C++ runtimes.
    runtimes = r"=> (/\S+/lib(?:stdc\+\+|gcc_s|rt|dl|pthread|util)\.so\.\d+)\n"
    linked = [*programs.values(), *(python / "lib" / version).glob("lib-dynload/*.so")]
    shared = re.findall(r"\s(/\S+) \(0x", run_command("ldd", *linked))
    for path in {*shared, *re.findall(runtimes, run_command("/sbin/ldconfig", "-p"))}:
        # A relocatable Python loads its own libraries relative to its prefix, others from /lib.
        is_bundled = Path(path).resolve().parent == (python / "lib").resolve()
        for directory in ("usr/local/lib", "lib") if is_bundled else (Path(path[1:]).parent,):
            programs[f"{directory}/{Path(path).name}"] = path
    for target, source in programs.items():
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Yield a buildah command whose temporary storage contains the image `spanwarden`."""
    directory = tmp_path_factory.mktemp("image")
    storage = (
        "--root",
        directory / "root",
        "--runroot",
        directory / "run",
        "--storage-driver",
        "vfs",
    )
    command = [find_executable("buildah"), *map(str, storage)]
    base = run_command(*command, "from", "scratch").strip()
    populate_base_image(Path(run_command(*command, "mount", base).strip()))
    variables = "PATH=/usr/local/bin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"
    run_command(*command, "config", *(f"--env={variable}" for variable in variables), base)
    run_command(*command, "commit", "--rm", base, "localhost/base")
    run_command(
        *(*command, "build", "--isolation=chroot", "--format=docker", "--pull-never"),
        *("--build-arg", "BASE=localhost/base", "--tag", "spanwarden", DEPLOY_DIRECTORY.parent),
    )
    yield command
    shutil.rmtree(directory)


def test_image_serves_as_non_root_user_and_passes_health_check(buildah, tmp_path):
    config = json.loads(run_command(*buildah, "inspect", "--type=image", "spanwarden"))["Docker"][
        "config"
    ]
    assert list(config["Volumes"]) == ["/data"]
    container = run_command(*buildah, "from", "--pull-never", "spanwarden").strip()
    # The image binds all interfaces by default, and chroot isolation shares the host network.
    settings = {f"SPANWARDEN_{port}": "127.0.0.1:0" for port in ("GRPC", "HTTP", "ADMIN")}
    settings |= {**TOKENS, "SPANWARDEN_RULES": "/etc/spanwarden/rules"}
    run_prefix = [
        *(
            *buildah,
            "run",
            "--isolation=chroot",
            f"-v={DEPLOY_DIRECTORY}/rules:/etc/spanwarden/rules:ro",
        ),
        *(f"--env={name}={value}" for name, value in settings.items()),
        *(container, "--"),
    ]
    health = [*run_prefix, *config["Healthcheck"]["Test"][1:]]
    assert subprocess.run(health, capture_output=True, check=False).returncode == 1

    log, serve = tmp_path / "log", [*run_prefix, *config["Entrypoint"], *config["Cmd"]]
    with log.open("w") as output, subprocess.Popen(serve, stderr=output) as process:

        def find_address():
            assert process.poll() is None, log.read_text()
            return re.search(r"http=(\S+)", log.read_text())

        try:
            http = wait_until(find_address)[1]
            daemon = psutil.Process(process.pid).children(recursive=True)[-1]
            assert daemon.uids().effective == 10001
            run_command(*health)

            trace = TraceBuilder()
            payload = build_export_request(
                *(trace.build_tool_span("search") for _ in range(6)), trace.build_root_span()
            )
            token = {"Authorization": f"Bearer {TOKENS['SPANWARDEN_INTAKE_TOKEN']}"}
            assert (
                send_http_request(http, "POST", "/v1/traces", payload, PROTOBUF_HEADERS).status
                == 401
            )
            assert (
                send_http_request(
                    http, "POST", "/v1/traces", payload, PROTOBUF_HEADERS | token
                ).status
                == 200
            )
            listing = *run_prefix, "spanwarden", "incidents", "--format=json"
            assert json.loads(wait_until(lambda: run_command(*listing)))["rule"] == "stuck"

            daemon.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
