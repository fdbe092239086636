"""Execution of one attempt: all turns of a case, with tool calls served from its stubs."""

import asyncio
import contextlib
import json
import os
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

from spanwarden.client.stubs import TOOLS_URL_VARIABLE
from spanwarden.errors import InputError
from spanwarden.replay.cases.criteria import AttemptConversation
from spanwarden.replay.cases.files import LoadedCase
from spanwarden.replay.execution.agent_process import (
    MIN_HANDSHAKE_TIMEOUT_SECONDS,
    TurnResult,
    run_turn,
)
from spanwarden.replay.execution.attempt_server import (
    MAX_EXPORTED_BYTES,
    AttemptServer,
    AttemptUrls,
    SpanBuffer,
)
from spanwarden.replay.execution.history import ConversationHistory
from spanwarden.replay.execution.local_tools import find_unconfirmed_local_tools
from spanwarden.replay.execution.scoring import AttemptFailure, score_attempt
from spanwarden.replay.execution.service_endpoint import ServiceEndpoint
from spanwarden.replay.execution.tool_list import list_tools
from spanwarden.replay.execution.tool_stubs import ToolStubRegistry
from spanwarden.replay.results.model import Attempt
from spanwarden.traces.model import Step, Trajectory
from spanwarden.traces.reader import TraceReader

if TYPE_CHECKING:
    from spanwarden.replay.execution.suite_judge import SuiteJudge
    from spanwarden.settings import MaskingSettings, Settings
    from spanwarden.traces.dialects.mapping_settings import SpanMapping

DEFAULT_TURN_TIMEOUT_SECONDS = 60.0

_NO_SPANS_REASON = (
    "the agent sent no spans of an agent, model or tool; it must export to "
    "$OTEL_EXPORTER_OTLP_ENDPOINT and flush before it exits"
)
_OTEL_ENVIRONMENT = {
    "OTEL_EXPORTER_OTLP_INSECURE": "true",
    "OTEL_TRACES_EXPORTER": "otlp",
    "OTEL_TRACES_SAMPLER": "always_on",
    "OTEL_METRICS_EXPORTER": "none",
    # The export delay is short, because a live tool call is detected only when its span arrives.
    "OTEL_BSP_SCHEDULE_DELAY": "20",
    "OTEL_BLRP_SCHEDULE_DELAY": "20",
    "OTEL_BSP_MAX_QUEUE_SIZE": "65536",
}


type TurnRunner = Callable[[dict[str, Any], float], Awaitable[TurnResult]]
"""Runs one turn, given the agent's input and the timeout in seconds."""


class RunAbortedError(Exception):
    """Raised to stop a run, because its attempts cannot be run or cannot be trusted."""


class UnsafeAgentError(RunAbortedError):
    """Raised to stop a run, because the agent's real tools have run or could run."""


class MissingHandshakeError(UnsafeAgentError):
    """Raised when the agent exits normally or times out before its handshake."""

    def __init__(self) -> None:
        super().__init__(
            "the agent was sent no input, because it did not show that its tools are redirected. "
            "Add this line before it reads its input:\n"
            "  from spanwarden.client.langchain import intercept_tools; intercept_tools()\n"
            "The other adapters are pydantic_ai, openai_agents and adk. An agent that redirects "
            f"its own tools must first send GET ${TOOLS_URL_VARIABLE}. "
            "To run real tools, pass --live-tools"
        )


class LiveToolError(UnsafeAgentError):
    """Raised when a tool ran without a stub request, so it may have had real side effects."""

    def __init__(self, case_id: str, tool: str) -> None:
        super().__init__(
            f"real tools are running: in case {case_id}, {tool} ran without a request to "
            f"${TOOLS_URL_VARIABLE}. Send its calls there, list it under `local_tools` in the "
            "case if it is harmless, or pass --live-tools"
        )


@dataclass(frozen=True)
class AgentConfig:
    """The command of the agent under test, and its execution options."""

    command: Sequence[str]
    timeout: float | None = None
    """The timeout per turn in seconds. Defaults to the case's `timeout`."""
    allow_live_tools: bool = False
    mapping: SpanMapping | None = None
    masking: MaskingSettings | None = None
    """The masking of results and of judge input, which is also always anonymized."""
    endpoint: ServiceEndpoint | None = None
    """If set, `command` starts a service that listens there, and runs once for all attempts."""
    min_startup_seconds: float = MIN_HANDSHAKE_TIMEOUT_SECONDS
    """The lower bound of a service's startup timeout, which is otherwise `timeout`."""

    @classmethod
    def from_command_line(
        cls,
        command_line: str,
        settings: Settings,
        *,
        timeout: float | None = None,
        allow_live_tools: bool = False,
        url: str | None = None,
    ) -> Self:
        """Split `command_line` with shell syntax, and take mapping and masking from `settings`."""
        try:
            command = shlex.split(command_line)
        except ValueError as error:
            raise InputError(f"cannot split the agent's command into arguments: {error}") from None
        if not command:
            raise InputError("the agent's command is empty")
        endpoint = None if url is None else ServiceEndpoint(url, settings.agent)
        return cls(command, timeout, allow_live_tools, settings.mapping, settings.masking, endpoint)


class AgentDriver(Protocol):
    """A way to deliver the turns of an attempt to the agent."""

    def open_attempt(
        self, loaded: LoadedCase, run_number: int, buffer: SpanBuffer
    ) -> contextlib.AbstractAsyncContextManager[TurnRunner]:
        """Route the agent's spans and tool requests to `buffer` while the context is open."""


@dataclass(frozen=True)
class ProcessDriver:
    """Starts the agent's command for each turn, and runs one attempt at a time."""

    agent: AgentConfig
    server: AttemptServer

    @contextlib.asynccontextmanager
    async def open_attempt(
        self, loaded: LoadedCase, run_number: int, buffer: SpanBuffer
    ) -> AsyncIterator[TurnRunner]:
        handshake_event = None if self.agent.allow_live_tools else buffer.handshake_event

        async def run_process(agent_input: dict[str, Any], timeout: float) -> TurnResult:
            request = json.dumps(agent_input).encode() + b"\n"
            turn = await run_turn(
                self.agent.command, request, environment, timeout, handshake_event
            )
            await buffer.drain_connections()
            return turn

        async with self.server.open_attempt_port(buffer) as urls:
            attempt_variables = {"SPANWARDEN_CASE": loaded.id, "SPANWARDEN_RUN": str(run_number)}
            environment = build_environment(urls) | attempt_variables
            yield run_process


def create_span_buffer(agent: AgentConfig, loaded: LoadedCase) -> SpanBuffer:
    """Return an empty buffer with the stubs of `loaded`, for one attempt."""
    case = loaded.case
    stub_registry = ToolStubRegistry(
        case.tools,
        case.local_tools,
        find_unconfirmed_local_tools(loaded),
        loaded.rules.stub_matches,
    )
    return SpanBuffer(
        TraceReader(agent.mapping, loaded.rules.extraction_options),
        stub_registry,
        list_tools(loaded),
    )


async def run_attempt(
    agent: AgentConfig,
    loaded: LoadedCase,
    run_number: int,
    driver: AgentDriver,
    judge: SuiteJudge | None,
) -> Attempt:
    """Run `agent` through all turns of `loaded`, and return the scored attempt.

    Raises `UnsafeAgentError`, after killing the agent, if a real tool ran or could run.
    """
    case = loaded.case
    if not case.user_turns:
        reason = "the case has no input; add the user's message to it as `input`"
        return Attempt(outcome="inconclusive", score=0.0, reasons=[reason])
    buffer = create_span_buffer(agent, loaded)
    stub_registry = buffer.stub_registry
    timeout = agent.timeout or case.timeout or DEFAULT_TURN_TIMEOUT_SECONDS
    history = ConversationHistory(case.approvals)
    turns: list[TurnResult] = []
    turn_index_by_trace_id: dict[str, int] = {}
    span_count = 0
    async with driver.open_attempt(loaded, run_number, buffer) as run_agent_turn:
        for text in case.user_turns:
            async with asyncio.TaskGroup() as group:
                monitor_task = group.create_task(monitor_live_tools(agent, loaded, buffer))
                turn = await run_agent_turn(history.start_turn(text), timeout)
                monitor_task.cancel()
            traces = buffer.build_trajectories()
            if not agent.allow_live_tools:
                _check_live_tools(loaded.id, stub_registry, traces, is_turn_finished=True)
            if not turn.is_input_sent and not turn.crash_reason:
                raise MissingHandshakeError
            previous_span_count, span_count = span_count, sum(trace.spans for trace in traces)
            for trace in traces:
                turn_index_by_trace_id.setdefault(trace.trace_id, len(turns))
            turn_traces = [t for t in traces if turn_index_by_trace_id[t.trace_id] == len(turns)]
            history.finish_turn(turn_traces, stub_registry.pop_served_calls(), turn.answer)
            turns.append(turn)
            has_new_spans = span_count > previous_span_count
            if failures := _find_execution_failures(turn, timeout, buffer, traces, has_new_spans):
                break
    for index, turn in enumerate(turns):
        turn_traces = [t for t in traces if turn_index_by_trace_id[t.trace_id] == index]
        _add_missing_messages(turn_traces, case.user_turns[index], turn.answer)
    answers = [turn.answer for turn in turns]
    conversation = AttemptConversation(case.user_turns, answers, traces, turn_index_by_trace_id)
    duration = sum(turn.duration_seconds for turn in turns)
    attempt = await asyncio.to_thread(score_attempt, loaded, conversation, failures, duration)
    return await judge.judge_attempt(loaded, conversation, attempt) if judge else attempt


def build_environment(urls: AttemptUrls) -> dict[str, str]:
    """Return the agent's environment, without variables that redirect or disable span export."""
    inherited_variables = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OTEL_SDK_DISABLED", "TRACEPARENT")
        and (not name.startswith("OTEL_EXPORTER_OTLP_") or name.endswith("_PROTOCOL"))
    }
    proxy_variables = {
        name: ",".join(
            filter(None, [os.environ.get(name, os.environ.get(name.swapcase())), "127.0.0.1"])
        )
        for name in ("no_proxy", "NO_PROXY")
    }
    url_variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": urls.otlp, TOOLS_URL_VARIABLE: urls.tools}
    return inherited_variables | proxy_variables | _OTEL_ENVIRONMENT | url_variables


async def monitor_live_tools(agent: AgentConfig, loaded: LoadedCase, buffer: SpanBuffer) -> None:
    """Raise `LiveToolError` when `buffer` receives the span of a real call."""
    while not agent.allow_live_tools:
        await buffer.updated_event.wait()
        buffer.updated_event.clear()
        start_time = time.monotonic()
        traces = buffer.build_trajectories()
        _check_live_tools(loaded.id, buffer.stub_registry, traces, is_turn_finished=False)
        # Limits monitoring to 20% of the elapsed time, regardless of the trace size.
        await asyncio.sleep(4 * (time.monotonic() - start_time))


def _check_live_tools(
    case_id: str,
    stub_registry: ToolStubRegistry,
    traces: list[Trajectory],
    *,
    is_turn_finished: bool,
) -> None:
    """Raise `LiveToolError` if `traces` contain an executed call that had no stub request."""
    # A call that is inferred from messages was executed if a later message contains its result.
    executed_calls = [
        call
        for trace in traces
        for call in trace.calls
        if (call.timed or call.ok) and (is_turn_finished or not call.tentative)
    ]
    if tool := stub_registry.find_live_tool(executed_calls):
        raise LiveToolError(case_id, tool)


def _find_execution_failures(
    turn: TurnResult,
    timeout: float,
    buffer: SpanBuffer,
    traces: list[Trajectory],
    has_new_spans: bool,
) -> list[AttemptFailure]:
    stub_failures = [
        AttemptFailure("inconclusive", hint) for hint in buffer.stub_registry.unmatched_call_hints
    ]
    if turn.timed_out:
        reason = f"the agent timed out after {timeout:g} s"
        return [AttemptFailure("timed_out", reason), *stub_failures]
    if stub_failures:  # These take precedence over a crash, which they are likely to have caused.
        return stub_failures
    if turn.crash_reason:
        return [AttemptFailure("crashed", turn.crash_reason)]
    if buffer.is_over_limit:
        reason = f"the agent sent over {MAX_EXPORTED_BYTES >> 20} MiB of spans"
        return [AttemptFailure("inconclusive", reason)]
    if buffer.rejected_subject:
        reason = f"the agent sent {buffer.rejected_subject} without valid ids, so no rule read it"
        return [AttemptFailure("inconclusive", reason)]
    if not has_new_spans:
        return [AttemptFailure("no_spans", turn.missing_spans_reason or _NO_SPANS_REASON)]
    if turn.missing_spans_reason:
        return [AttemptFailure("inconclusive", turn.missing_spans_reason)]
    calls = (call for trace in traces for call in trace.calls)
    return [
        AttemptFailure(
            "inconclusive", f"{tool} was called but is in no span, so no rule could see it"
        )
        for tool in buffer.stub_registry.find_unreported_tools(calls)
    ]


def _add_missing_messages(traces: list[Trajectory], user_text: str, answer: str) -> None:
    """Add `user_text` and `answer` to the `traces` of one turn, if their spans omit them."""
    if not traces:
        return
    first, last = traces[0], traces[-1]
    if not any(step.text for trace in traces for step in trace.user_messages):
        first.user_messages = [
            Step("user", first.run.start, first.run.start, text=user_text, timed=False)
        ]
    if answer and not any(step.text for trace in traces for step in trace.answers):
        last.answers = [Step("answer", last.run.end, last.run.end, text=answer, timed=False)]
