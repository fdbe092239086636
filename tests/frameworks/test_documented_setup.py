"""Runs the set-up code of docs/frameworks.md with real frameworks on scripted models."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from spanwarden.traces.approvals import resolve_approvals
from spanwarden.traces.model import Trajectory
from tests.client.conftest import REPOSITORY_ROOT, get_interpreter  # noqa: F401 - a fixture
from tests.support.network_namespace import build_isolated_command

pytestmark = pytest.mark.slow

AGENT_DIRECTORY = Path(__file__).with_name("agents")
PAGE = (REPOSITORY_ROOT / "docs" / "frameworks.md").read_text()
TITLE_BY_FRAMEWORK = {
    "pydantic_ai": "Pydantic AI",
    "langgraph": "LangGraph, OpenInference",
    "openai_agents": "OpenAI Agents",
    "adk": "Google ADK",
}
APPROVAL_RULE = {
    "id": "refund-approved",
    "require": {"kind": "approval", "tool": "write_refund", "where": "approved"},
    "before": "write_refund",
    "same": "order_id",
    "scope": "session",
    "mode": "block",
}


def find_code_block(word):
    [block] = [code for code in re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL) if word in code]
    return block


def assert_agent_is_read(data_directory, command, variables):
    process = subprocess.run(
        build_isolated_command(
            sys.executable, "-m", "tests.frameworks.run_agent", data_directory, *command
        ),
        cwd=REPOSITORY_ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        timeout=300,
        check=True,
    )
    traces = msgspec.json.decode(process.stdout, type=list[Trajectory])
    traces.sort(key=lambda trace: trace.run.start)
    refund = ("write_refund", {"order_id": "991", "amount": 40})
    for session_id, is_approved in (("approved", True), ("rejected", False)):
        paused, resumed = resolve_approvals([t for t in traces if t.session_id == session_id])
        assert (paused.input, resumed.output) == ("Refund order 991.", "Done.")
        assert [(c.name, c.args) for c in paused.calls] == [("read_order", {"order_id": "991"})]
        assert [(call.name, call.args) for call in resumed.calls] == [refund] * is_approved
        assert [(s.name, s.args, s.approved) for s in resumed.approvals] == [(*refund, is_approved)]
    return traces


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("framework", TITLE_BY_FRAMEWORK)
def test_documented_python_setup_exports_readable_traces(
    framework,
    is_guarded,
    get_interpreter,  # noqa: F811
    tmp_path,
):
    row = re.search(rf"^\| {TITLE_BY_FRAMEWORK[framework]} \| (.*) \| (.*) \|$", PAGE, re.MULTILINE)
    statement = ""
    if match := re.match(r"`((\w+)\S*)` from `([\w.]+)`", row[1]):
        statement = f"from {match[3]} import {match[2]}\n{match[1]}"
    variables = {}
    if is_guarded:
        adapter = framework.replace("langgraph", "langchain")
        statement += f"\nfrom spanwarden.client.{adapter} import intercept_tools\nintercept_tools()"
        variables["GUARD_RULES"] = str(tmp_path / "rules.yaml")
        (tmp_path / "rules.yaml").write_text(json.dumps({"rules": [APPROVAL_RULE]}))
    snippets = {
        "exporter": find_code_block("TracerProvider"),
        "framework": statement,
        "resume": find_code_block("resume_run"),
    }
    variables["DOCUMENTATION_SNIPPETS"] = json.dumps(snippets)
    if match := re.search(r"`CAPTURE=(\w+)`", row[2]):
        variables[re.search(r"`CAPTURE` stands for the variable `(\w+)`", PAGE)[1]] = match[1]
    command = [get_interpreter(framework), AGENT_DIRECTORY / f"with_{framework}.py"]

    assert_agent_is_read(tmp_path / "data", command, variables)


@pytest.mark.skipif(shutil.which("npm") is None, reason="needs Node.js")
def test_documented_vercel_setup_exports_readable_traces(tmp_path):
    project_directory = shutil.copytree(AGENT_DIRECTORY, tmp_path / "project")
    (project_directory / "setup.mjs").write_text(find_code_block("registerTelemetry"))
    subprocess.run(["npm", "install", "--ignore-scripts"], cwd=project_directory, check=True)

    command = ["node", project_directory / "with_vercel.mjs"]
    traces = assert_agent_is_read(tmp_path / "data", command, {})

    assert {trace.user_id for trace in traces} == {"customer"}
