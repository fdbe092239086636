"""Scheduling of attempts within the concurrency limit and time budget, and runs with no agent."""

import asyncio
import contextlib
import math
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import msgspec

from spanwarden.errors import InputError
from spanwarden.replay.cases.criteria import AttemptConversation, load_custom_function
from spanwarden.replay.cases.files import LoadedCase
from spanwarden.replay.cases.model import Tier
from spanwarden.replay.execution.scoring import score_attempt, score_recording
from spanwarden.replay.results.model import (
    Attempt,
    CaseRun,
    SuiteRun,
    compute_attempt_statistics,
    find_gate_failures,
)
from spanwarden.traces.model import Step, Trajectory
from spanwarden.util.runtime import run_coroutine

if TYPE_CHECKING:
    from spanwarden.replay.execution.attempt import AgentConfig, AgentDriver
    from spanwarden.replay.execution.suite_judge import SuiteJudge
    from spanwarden.replay.judge.judge import Judge

_NOOP_ANSWER = "Sorry, I cannot help with that."


@dataclass(frozen=True)
class RunOptions:
    runs_per_case: int = 5
    concurrency: int = 4
    time_budget_seconds: float | None = None
    """The time limit of the run. A case starts only if it is estimated to finish within it."""
    tier_override: Tier | None = None
    """The tier that replaces the `tier` of every case."""
    labels: Mapping[str, str] = field(default_factory=dict)
    on_case_finished: Callable[[CaseRun], None] = lambda _: None


def recheck_recordings(cases: Sequence[LoadedCase], options: RunOptions) -> SuiteRun:
    """Re-evaluate the recordings of `cases`. A case passes if its verdicts are unchanged."""
    start_time = time.time()
    case_runs = []
    skipped = {}
    for loaded in cases:
        if not loaded.recording:
            skipped[loaded.id] = "it has no recording, so it needs an agent"
            continue
        case_run = _build_case_run(loaded, [score_recording(loaded)], options)
        if case_run.gate_failures:
            case_run.gate_failures = ["the recording no longer reproduces"]
        case_runs.append(case_run)
    return _build_suite_run("recordings", start_time, case_runs, skipped, options)


def run_noop_baseline(cases: Sequence[LoadedCase], options: RunOptions) -> SuiteRun:
    """Score `cases` for a simulated agent that calls no tool and declines every request.

    A case that this agent passes cannot detect an agent that does no work.
    """
    start_time = time.time()
    case_runs = []
    for loaded in cases:
        turns = loaded.case.user_turns or [""]
        traces = [
            Trajectory(
                f"{timestamp:032x}",
                Step("run", timestamp, timestamp + 1),
                user_messages=[Step("user", timestamp, timestamp, text=text)],
                answers=[Step("answer", timestamp + 1, timestamp + 1, text=_NOOP_ANSWER)],
            )
            for timestamp, text in enumerate(turns, 1)
        ]
        turn_indexes = {trace.trace_id: index for index, trace in enumerate(traces)}
        conversation = AttemptConversation(turns, [_NOOP_ANSWER] * len(turns), traces, turn_indexes)
        attempt = score_attempt(loaded, conversation, [], 0)
        case_runs.append(_build_case_run(loaded, [attempt] * options.runs_per_case, options))
    run = _build_suite_run("agent", start_time, case_runs, {}, options)
    return msgspec.structs.replace(run, id="baseline")


def run_suite(cases: Sequence[LoadedCase], agent: AgentConfig, options: RunOptions) -> SuiteRun:
    """Call `run_cases` with no judge in a new event loop."""
    return run_coroutine(run_cases(cases, agent, options))


async def run_cases(
    cases: Sequence[LoadedCase], agent: AgentConfig, options: RunOptions, judge: Judge | None = None
) -> SuiteRun:
    """Run `agent` on `cases` in order. `judge` scores semantic criteria and behaviours."""
    for loaded in cases:
        for criterion in loaded.case.criteria:
            if criterion.custom:
                load_custom_function(criterion.custom, loaded.path.parent)
    # By default gRPC logs a line for each subprocess that starts while its threads are running.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if judge is None:
        return await _AttemptScheduler(cases, agent, options, None).run_attempts()
    from spanwarden.replay.execution.suite_judge import SuiteJudge

    suite_judge = SuiteJudge(judge, agent.masking)
    run = await _AttemptScheduler(cases, agent, options, suite_judge).run_attempts()
    run.judge_summary = await suite_judge.build_summary()
    return run


class _AttemptScheduler:
    """Distributes the attempts of one suite run over concurrent workers."""

    def __init__(
        self,
        cases: Sequence[LoadedCase],
        agent: AgentConfig,
        options: RunOptions,
        judge: SuiteJudge | None,
    ) -> None:
        self._cases, self._agent, self._options, self._judge = cases, agent, options, judge
        self._start_time = time.time()
        self._attempts_by_case_id: dict[str, dict[int, Attempt]] = {}
        self._skip_reasons: dict[str, str] = {}
        self._pending_attempts = self._schedule_attempts()
        self._workers: list[asyncio.Task[None]] = []
        self._first_attempt_done = asyncio.Event()
        self._scheduled_turn_count = self._finished_turn_count = 0
        self._total_attempt_seconds = 0.0

    async def run_attempts(self) -> SuiteRun:
        from spanwarden.replay.execution.attempt import RunAbortedError

        task = asyncio.current_task()
        if task and threading.current_thread() is threading.main_thread():
            # Agents run in separate process groups, so they do not receive these signals.
            for signal_number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        options = self._options
        stop_reason = None
        worker_count = min(options.concurrency, len(self._cases) * options.runs_per_case)
        try:
            async with self._run_service() as service, asyncio.TaskGroup() as group:
                for index in range(worker_count):
                    worker = self._run_worker(service, is_first=index == 0)
                    self._workers.append(group.create_task(worker))
        except* RunAbortedError as errors:
            stop_reason = str(_get_first_exception(errors))
        except* InputError as errors:
            raise _get_first_exception(errors) from None
        started_ids = self._attempts_by_case_id.keys()
        case_runs = [self._collect_case_run(c) for c in self._cases if c.id in started_ids]
        unstarted_ids = [loaded.id for loaded in self._cases if loaded.id not in started_ids]
        skipped = dict.fromkeys(unstarted_ids, "the run was stopped") | self._skip_reasons
        return _build_suite_run("agent", self._start_time, case_runs, skipped, options, stop_reason)

    def _run_service(self) -> contextlib.AbstractAsyncContextManager[AgentDriver | None]:
        """Return a context that yields the driver of the agent's service, if it is one."""
        if self._agent.endpoint is None:
            return contextlib.nullcontext()
        from spanwarden.replay.execution.agent_service import run_service

        return run_service(self._agent, self._agent.endpoint, self._cases)

    async def _run_worker(self, driver: AgentDriver | None, *, is_first: bool) -> None:
        """Run pending attempts until none remains.

        Only the first worker runs until an attempt has finished, so that an agent with real
        tools calls them only once.
        """
        from spanwarden.replay.execution.attempt import ProcessDriver
        from spanwarden.replay.execution.attempt_server import AttemptServer

        if not is_first:
            await self._first_attempt_done.wait()
        async with contextlib.AsyncExitStack() as stack:
            if driver is None:
                driver = ProcessDriver(self._agent, AttemptServer())
                await stack.enter_async_context(driver.server.run_servers())
            stack.push(self._cancel_other_workers)
            for loaded, run_number in self._pending_attempts:
                if (await self._run_attempt(loaded, run_number, driver)).answers:
                    self._first_attempt_done.set()
            self._first_attempt_done.set()

    def _cancel_other_workers(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Cancel the other workers immediately if this one raised an exception.

        The task group would cancel them only after this worker's server has closed.
        """
        for worker in self._workers if error_type and issubclass(error_type, Exception) else ():
            if worker is not asyncio.current_task():
                worker.cancel()

    async def _run_attempt(
        self, loaded: LoadedCase, run_number: int, driver: AgentDriver
    ) -> Attempt:
        from spanwarden.replay.execution.attempt import run_attempt

        start_time = time.monotonic()
        attempt = await run_attempt(self._agent, loaded, run_number, driver, self._judge)
        self._total_attempt_seconds += time.monotonic() - start_time
        self._finished_turn_count += len(loaded.case.user_turns)
        attempts = self._attempts_by_case_id[loaded.id]
        attempts[run_number] = attempt
        if len(attempts) == self._options.runs_per_case:
            self._options.on_case_finished(self._collect_case_run(loaded))
        return attempt

    def _schedule_attempts(self) -> Iterator[tuple[LoadedCase, int]]:
        runs_per_case = self._options.runs_per_case
        for loaded in self._cases:
            turn_count = len(loaded.case.user_turns)
            if not self._is_within_budget(turn_count):
                self._skip_reasons[loaded.id] = "it did not fit in the budget"
                continue
            self._attempts_by_case_id[loaded.id] = {}
            self._scheduled_turn_count += turn_count * runs_per_case
            yield from ((loaded, run_number) for run_number in range(1, runs_per_case + 1))

    def _is_within_budget(self, turn_count: int) -> bool:
        """Return whether a case of `turn_count` turns fits the budget at the mean turn duration.

        The first case always fits, so that a run tests at least one case.
        """
        options = self._options
        if options.time_budget_seconds is None or not self._finished_turn_count:
            return True
        pending_turn_count = self._scheduled_turn_count - self._finished_turn_count
        pending_turn_count += turn_count * options.runs_per_case
        round_count = max(turn_count, math.ceil(pending_turn_count / options.concurrency))
        remaining_seconds = round_count * self._total_attempt_seconds / self._finished_turn_count
        return time.time() - self._start_time + remaining_seconds <= options.time_budget_seconds

    def _collect_case_run(self, loaded: LoadedCase) -> CaseRun:
        attempts = [attempt for _, attempt in sorted(self._attempts_by_case_id[loaded.id].items())]
        return _build_case_run(loaded, attempts, self._options)


def _get_first_exception(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _build_case_run(loaded: LoadedCase, attempts: list[Attempt], options: RunOptions) -> CaseRun:
    case = loaded.case
    tier = options.tier_override or case.tier
    sort_keys = [(a.score, a.outcome == "passed", number) for number, a in enumerate(attempts, 1)]
    return CaseRun(
        id=loaded.id,
        path=str(loaded.path),
        version=loaded.version,
        tier=tier,
        task=case.task,
        dimension=case.dimension,
        tags=case.tags,
        turns=case.user_turns,
        gate_failures=find_gate_failures(attempts, tier),
        worst_run=min(sort_keys)[-1] if sort_keys else None,
        attempts=attempts,
        **msgspec.structs.asdict(compute_attempt_statistics([attempts])),
    )


def _build_suite_run(
    mode: Literal["agent", "recordings"],
    start_time: float,
    cases: list[CaseRun],
    skipped: dict[str, str],
    options: RunOptions,
    stop_reason: str | None = None,
) -> SuiteRun:
    return SuiteRun(
        id=secrets.token_hex(4),
        started=start_time,
        duration=time.time() - start_time,
        mode=mode,
        ok=stop_reason is None and not any(case.gate_failures for case in cases),
        labels=dict(options.labels),
        stopped=stop_reason,
        skipped=skipped,
        cases=cases,
        **msgspec.structs.asdict(compute_attempt_statistics([case.attempts for case in cases])),
    )
