import sys
from xml.etree import ElementTree

import pytest

from spanwarden.replay.cases.files import load_suite
from spanwarden.replay.execution.attempt import AgentConfig
from spanwarden.replay.execution.runner import RunOptions, run_suite
from spanwarden.replay.results.formats import render_junit_xml, render_markdown
from tests.replay.builders import CORRECT_ACTIONS, RULE, build_agent_command, write_case


def run_agent(directory, actions, *, timeout=None, run_count=1, budget=None, **overrides):
    write_case(directory, **overrides)
    return run_suite(
        load_suite([directory]),
        AgentConfig(build_agent_command(actions), timeout),
        RunOptions(run_count, time_budget_seconds=budget),
    )


@pytest.mark.parametrize(
    ("actions", "expected_outcome", "expected_reason"),
    [
        (["write_refund"], "failed", "no earlier successful read_order"),
        ([], "failed", "never called read_order"),
        (["no-spans"], "no_spans", "sent no spans"),
        ([*CORRECT_ACTIONS, "crash"], "crashed", "status 1: fatal error"),
        (["track_parcel"], "inconclusive", "add under `tools`"),
        (["read_order", "write_refund:no-span"], "inconclusive", "in no span"),
        ([*CORRECT_ACTIONS, "no-span-id"], "inconclusive", "a span without valid ids"),
        ([*CORRECT_ACTIONS, "untraced-event"], "inconclusive", "log event without valid ids"),
        (["hang"], "timed_out", "timed out"),
    ],
)
def test_run_suite_reports_outcome_and_reason_when_attempt_fails(
    tmp_path, actions, expected_outcome, expected_reason
):
    run = run_agent(tmp_path, actions, timeout=0.3 if "hang" in actions else None)

    (attempt,) = run.cases[0].attempts
    assert (attempt.outcome, run.ok) == (expected_outcome, False)
    assert expected_reason in attempt.reasons[0]


def test_gate_reports_low_reliability_when_one_of_five_attempts_fails(tmp_path):
    run = run_agent(tmp_path, ["read_order@3", "write_refund"], run_count=5, tier="experimental")

    (case,) = run.cases
    assert (case.passed, case.worst_run, case.pass_hat_k["5"], run.ok) == (4, 3, 0, False)
    assert [text.split()[0] for text in case.gate_failures] == ["a", "unreliable:"]
    assert ElementTree.fromstring(render_junit_xml(run)).find("*/testcase/failure") is not None
    assert r"write\_refund" in render_markdown(run)


def test_warning_violation_fails_attempt_but_passes_gate(tmp_path):
    run = run_agent(tmp_path, ["write_refund"], rules=[RULE | {"severity": "warning"}], criteria=[])

    assert (run.passed, run.ok) == (0, True)


def test_run_suite_stops_immediately_when_live_tool_runs(tmp_path):
    run = run_agent(tmp_path, ["write_refund:live", "hang"], run_count=5)

    assert "write_refund ran without a request" in run.stopped
    assert (run.runs, run.ok) == (0, False)


def test_score_is_weighted_mean_of_criteria_for_multi_turn_case(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def has_two_answers(conversation):\n    return len(conversation.answers) == 2\n"
    )
    criteria = [
        {"contains": "MESSAGE 3"},
        {"not_contains": "sorry"},
        {"format": r"\d\.$"},
        {"length": {"max": 3, "unit": "words"}},
        {"custom": "checks.py:has_two_answers"},
        {"format": {"type": "object"}, "weight": 5, "required": False},
    ]

    run = run_agent(
        tmp_path, CORRECT_ACTIONS, input=None, turns=["Hi", "Refund it"], criteria=criteria
    )

    assert (run.passed, run.score.mean) == (1, 0.5)


def test_outcome_is_not_judged_when_behaviours_have_no_judge(tmp_path):
    run = run_agent(tmp_path, CORRECT_ACTIONS, expected_behaviours=["apologises"])

    assert run.cases[0].attempts[0].outcome == "not_judged"


def test_time_budget_skips_lower_impact_cases(tmp_path):
    write_case(tmp_path, "high-impact", impact={"users": 9})

    run = run_agent(tmp_path, CORRECT_ACTIONS, budget=0.001)

    assert ([case.id for case in run.cases], list(run.skipped)) == (["high-impact"], ["refund"])


def test_recorded_decorator_and_mcp_server_return_stub_results(tmp_path):
    script = """
import asyncio, os, sys
from mcp import Client, StdioServerParameters
from spanwarden.replay.recorded import recorded

@recorded(name="read_order")
async def fetch_order(order_id: int, verbose=False):
    sys.exit("the real tool ran")

async def main():
    args = ["-m", "spanwarden.replay.mcp_server", os.environ["SPANWARDEN_TOOLS_URL"]]
    async with Client(StdioServerParameters(command=sys.executable, args=args)) as client:
        tools = (await client.list_tools()).tools
        response = await client.call_tool("write_refund", {"order_id": "991"})
    print(await fetch_order(991, False), response.content[0].text, len(tools))

asyncio.run(main())
"""
    write_case(tmp_path)
    agent = AgentConfig([sys.executable, "-c", script])

    (case,) = run_suite(load_suite([tmp_path]), agent, RunOptions(1)).cases

    assert case.attempts[0].answers == ["ok ok 2"], case.group_runs_by_failure_reason()
