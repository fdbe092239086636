"""A pytest plugin that collects each `*.case.yaml` file as a test.

pytest loads it in every environment that has spanwarden installed, so other spanwarden modules
are imported only when a case is collected.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from spanwarden.errors import InputError

if TYPE_CHECKING:
    from spanwarden.replay.cases.files import LoadedCase
    from spanwarden.replay.execution.runner import RunOptions
    from spanwarden.replay.results.model import SuiteRun

_JUDGE_COSTS_KEY = pytest.StashKey[list[float]]()
_HELP_BY_OPTION = {
    "agent": "the agent's command; without one, recordings are re-checked",
    "agent-url": "the loopback URL of the service that the agent's command starts",
    "runs": "attempts per case (default: 5)",
    "jobs": "concurrent attempts (default: 4)",
    "timeout": "timeout per turn in seconds (default: the case's, or 60)",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("spanwarden")
    for name, help_text in _HELP_BY_OPTION.items():
        group.addoption(f"--spanwarden-{name}", help=help_text)
        parser.addini(f"spanwarden_{name.replace('-', '_')}", help_text)
    group.addoption("--spanwarden-live-tools", action="store_true", help="allow real tool calls")
    group.addoption("--spanwarden-judge", action="store_true", help="score criteria with a model")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> CaseFileCollector | None:
    if file_path.name.endswith((".case.yaml", ".case.yml")):
        return CaseFileCollector.from_parent(parent, path=file_path)
    return None


class CaseFileCollector(pytest.File):
    def collect(self) -> Iterator[CaseTestItem]:
        from spanwarden.replay.cases.files import load_case

        try:
            loaded = load_case(self.path)
        except InputError as error:
            raise self.CollectError(str(error)) from None
        item = CaseTestItem.from_parent(self, name=loaded.id)
        item.extra_keyword_matches.update(loaded.case.tags)
        yield item


class CaseTestItem(pytest.Item):
    def runtest(self) -> None:
        from spanwarden.replay.cases.files import load_case
        from spanwarden.replay.execution.runner import RunOptions, recheck_recordings
        from spanwarden.replay.results.formats import format_case_failures, format_judge_summary

        cases = [load_case(self.path)]
        options = RunOptions(
            runs_per_case=self._get_integer_option("runs") or 5,
            concurrency=self._get_integer_option("jobs") or 4,
        )
        if command := self._get_option("agent"):
            run = self._run_agent(cases, command, options)
        elif self._get_option("agent_url"):
            raise InputError("spanwarden_agent_url needs spanwarden_agent, the service's command")
        else:
            run = recheck_recordings(cases, options)
        if run.stopped:
            self.session.shouldstop = "spanwarden stopped the run"
            pytest.fail(run.stopped, pytrace=False)
        if run.skipped:
            pytest.skip("the case has no recording; pass --spanwarden-agent")
        (case,) = run.cases
        self.user_properties += [("runs", case.runs), ("passed", case.passed)]
        if run.judge_summary:
            self.user_properties.append(("judging", str(run.judge_summary)))
        if case.gate_failures:
            lines = [*format_case_failures(case), format_judge_summary(run) or ""]
            pytest.fail("\n".join(lines).strip(), pytrace=False)

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        if isinstance(excinfo.value, InputError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"case {self.name}"

    def _run_agent(self, cases: list[LoadedCase], command: str, options: RunOptions) -> SuiteRun:
        from spanwarden.replay.execution.attempt import AgentConfig
        from spanwarden.replay.execution.masking import mask_suite_run
        from spanwarden.replay.execution.runner import run_cases, run_suite
        from spanwarden.settings import load_settings

        settings = load_settings()
        agent = AgentConfig.from_command_line(
            command,
            settings,
            timeout=self._get_integer_option("timeout"),
            allow_live_tools=self.config.getoption("spanwarden_live_tools"),
            url=self._get_option("agent_url") or None,
        )
        if self.config.getoption("spanwarden_judge"):
            from spanwarden.replay.judge.judge import create_store_factory, run_with_judge

            # The spending cap applies to the pytest session, not to each case.
            costs = self.config.stash.setdefault(_JUDGE_COSTS_KEY, [])
            remaining = settings.judge.model_copy(update={"cap": settings.judge.cap - sum(costs)})
            run = run_with_judge(
                lambda judge: run_cases(cases, agent, options, judge),
                settings.model_copy(update={"judge": remaining}),
                create_store_factory(settings.data, None),
                lambda usage: costs.append(usage.dollars),
            )
        else:
            run = run_suite(cases, agent, options)
        # Only the content of a failed run is printed.
        return run if run.ok else mask_suite_run(run, settings.masking)

    def _get_option(self, name: str) -> Any:
        key = f"spanwarden_{name}"
        return self.config.getoption(key) or self.config.getini(key)

    def _get_integer_option(self, name: str) -> int | None:
        text = self._get_option(name)
        if text and not (text.isdecimal() and int(text)):
            raise InputError(f"spanwarden_{name} must be a positive integer, not {text!r}")
        return int(text) if text else None
