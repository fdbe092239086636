"""`EvaluationContext`: the steps of one trace or session, indexed for rule evaluation."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Protocol, get_args

from spanwarden.rules.matching.expression_budget import ExpressionBudget
from spanwarden.rules.matching.findings import Ternary, Unknown
from spanwarden.rules.matching.ordering import get_start_time
from spanwarden.rules.matching.substrings import SubstringIndex
from spanwarden.rules.matching.undo_log import NO_UNDO
from spanwarden.rules.results import SettleState
from spanwarden.traces.model import Step, StepKind, Trajectory
from spanwarden.util.formatting import truncate_text

STEP_KINDS: tuple[StepKind, ...] = get_args(StepKind)
STEP_KIND_LABELS = {
    "tool": "step",
    "model": "model call",
    "user": "user message",
    "answer": "answer",
    "approval": "approval",
}
_MISSING_SPAN_REMEDIATION = "check for a sampler, a filter or a full export queue"
_PAUSE_REMEDIATION = "use `scope: session`, and resume the run inside `agents.trace`"
_HANDOFF_REASON = "may be one agent's prompt to another; the run's root span will tell"
_HIDDEN_SOURCE_REASON = "has a system prompt or retrieved text that was truncated or not captured"

type SecretExtractor = Callable[[EvaluationContext], Iterable[str]]


class Overrides(Protocol):
    """The settings of a rule set that apply to all of its rules; see `StepOverrides`."""

    has_failure_conditions: bool
    has_secret_sources: bool

    def evaluate_success(self, context: EvaluationContext, step: Step) -> Ternary: ...

    def extract_secrets(self, context: EvaluationContext) -> set[str]: ...

    def compute_cost(self, step: Step) -> float | Unknown: ...


class EvaluationContext:
    """The steps in a rule's scope, with a placeholder step for each coverage gap.

    Steps are identified by `id()`, because two calls may be equal in every field. All steps form
    one batch; `HistoryContext` presents a scope as many.
    """

    log = NO_UNDO
    """Performs the mutations of verb state."""
    budget: ExpressionBudget | None = None
    has_sliding_windows = False
    """Whether steps before a session rule's window are out of scope, as for a user rule."""

    def __init__(
        self,
        traces: Sequence[Trajectory],
        settle_states: Sequence[SettleState],
        overrides: Overrides,
        has_older_traces: bool = False,
        session_context: EvaluationContext | None = None,
    ) -> None:
        self.traces = traces
        self.settle_states = settle_states
        self.overrides = overrides
        self.has_older_traces = has_older_traces
        self.placeholder_unknowns: dict[int, Unknown] = {}
        self._session_context = session_context
        self._trace_index_by_placeholder: dict[int, int] = {}
        self._steps_by_kind: dict[StepKind, list[Step]] = {}
        self.calls_by_tool: dict[str, list[Step]] | None = None
        """The calls by tool name; `None` if any call is unnamed or a placeholder."""
        if len(traces) == 1 and (trace := traces[0]).unreadable is None and not trace.unread_calls:
            for step in trace.model_calls:
                if step.unnamed_calls:
                    break
            else:
                self.calls = trace.calls
                self.calls_by_tool = group_calls_by_tool(trace.calls)
        if self.calls_by_tool is None:
            self.calls = self.get_steps("tool")
            if not self.placeholder_unknowns:
                self.calls_by_tool = group_calls_by_tool(self.calls, are_settled=True)

    def get_steps(self, kind: StepKind) -> list[Step]:
        """Return the settled steps and the placeholders of `kind`, sorted by start time."""
        if kind not in self._steps_by_kind:
            steps = []
            for index, trace in enumerate(self.traces):
                watermark = self.settle_states[index].watermark
                steps += [
                    step
                    for step in trace.get_steps(kind)
                    if not step.tentative or step.arrived <= watermark
                ]
                if kind == "user" and not (trace.ended or self.settle_states[index].idle):
                    self.placeholder_unknowns |= {
                        id(step): Unknown(step, _HANDOFF_REASON)
                        for step in trace.user_messages
                        if step.tentative
                    }
                gaps = _find_coverage_gaps(trace, kind)
                if not (gaps or trace.unread_calls):
                    continue
                for placeholder, unknown in _build_placeholders(trace, kind, gaps):
                    self.placeholder_unknowns[id(placeholder)] = unknown
                    self._trace_index_by_placeholder[id(placeholder)] = index
                    steps.append(placeholder)
            if len(steps) > 1:
                steps.sort(key=get_start_time)
            self._steps_by_kind[kind] = steps
        return self._steps_by_kind[kind]

    @cached_property
    def context_sources(self) -> list[Step]:
        """The system prompts and retrieved texts. Each is a placeholder for its trace's run."""
        sources = []
        for index, trace in enumerate(self.traces):
            unknown = Unknown(trace.run, _HIDDEN_SOURCE_REASON, "messages")
            for source in trace.context_sources:
                self._trace_index_by_placeholder[id(source)] = index
                self.placeholder_unknowns[id(source)] = unknown
                sources.append(source)
        return sources

    @cached_property
    def nested_steps(self) -> list[Step]:
        """The settled steps of each `NestedService`, which only `applies_to` selects."""
        steps = []
        for index, trace in enumerate(self.traces):
            for service in trace.nested_services:
                for step in service.steps:
                    if not step.tentative or step.arrived <= self.settle_states[index].watermark:
                        self._trace_index_by_placeholder[id(step)] = index
                        steps.append(step)
        return steps

    def get_unsettled_steps(self, trace_index: int) -> list[Step]:
        """Return the tentative steps of a trace that a late span could still invalidate."""
        watermark, trace = self.settle_states[trace_index].watermark, self.traces[trace_index]
        if watermark == math.inf:
            return []
        return [
            step
            for steps in (trace.calls, trace.model_calls, trace.user_messages, trace.answers)
            for step in steps
            if step.tentative and step.arrived > watermark
        ]

    def evaluate_success(self, step: Step) -> Ternary:
        return self.overrides.evaluate_success(self, step)

    def exceeds_window(self, window_ns: float, step: Step) -> bool:
        """Return whether the session may have started more than `window_ns` before `step`."""
        return self.has_older_traces or step.start - self.traces[0].run.start > window_ns

    def get_trace_index(self, step: Step) -> int:
        """Return the index in `traces` of the trace that contains `step`."""
        if len(self.traces) == 1:
            return 0
        index = self._trace_index_by_placeholder.get(id(step))
        return self._trace_index_by_step[id(step)] if index is None else index

    def get_trace(self, step: Step) -> Trajectory:
        return self.traces[self.get_trace_index(step)]

    @cached_property
    def secrets(self) -> SubstringIndex[bool]:
        """The session's `leak` values, which messages mask."""
        if self._session_context:
            return self._session_context.secrets
        secrets: SubstringIndex[bool] = SubstringIndex()
        add_secrets(secrets, self)
        return secrets

    @cached_property
    def _trace_index_by_step(self) -> dict[int, int]:
        return {
            id(step): index
            for index, trace in enumerate(self.traces)
            for kind in STEP_KINDS
            for step in trace.get_steps(kind)
        }


def add_secrets(index: SubstringIndex[bool], context: EvaluationContext) -> None:
    """Add the `leak` values of `context` to `index`, also in JSON-escaped and nested forms."""
    if not (secrets := context.overrides.extract_secrets(context)):
        return
    for ensure_ascii in (True, False, False):
        secrets |= {json.dumps(value, ensure_ascii=ensure_ascii)[1:-1] for value in secrets}
    for secret in secrets:
        index.get_or_create(NO_UNDO, secret, bool)


def group_calls_by_tool(
    calls: list[Step], are_settled: bool = False
) -> dict[str, list[Step]] | None:
    """Return `calls` by tool name, or `None` if one is unnamed or may be unsettled."""
    calls_by_tool: dict[str, list[Step]] = {}
    for call in calls:
        if (name := call.name) is None or (call.tentative and not are_settled):
            return None
        if name in calls_by_tool:
            calls_by_tool[name].append(call)
        else:
            calls_by_tool[name] = [call]
    return calls_by_tool


def _build_placeholders(
    trace: Trajectory, kind: StepKind, gaps: list[tuple[int, Unknown]]
) -> list[tuple[Step, Unknown]]:
    """Return a step of `kind` for each of `gaps` and each unread call of `trace`, with its cause.

    A placeholder that has a name represents calls to that tool only.
    """
    placeholders = [
        (Step(kind, time, time, ok=None, arrived=unknown.step.arrived), unknown)
        for time, unknown in gaps
    ]
    if not trace.unread_calls:
        return placeholders
    args_by_pause = defaultdict(list)
    for pause in trace.approvals:
        args_by_pause[pause.start, pause.name].append(pause.args)
    for call in trace.unread_calls:
        if not (kind == "tool" or (kind == "model" and call.is_missing_span)):
            continue
        subject = f"a call to {truncate_text(call.tool_name)}" if call.tool_name else "a tool call"
        reason = f"has {call.shape}, which may be {subject}; see `spanwarden doctor`"
        if call.is_missing_span:
            reason = f"has {call.shape}, which may be a {kind} call; {_MISSING_SPAN_REMEDIATION}"
        step = Step(kind, call.start, call.end, call.tool_name, ok=None, arrived=call.arrived)
        if call.is_paused:
            reason = f"has {call.shape}, so {subject} may have run; {_PAUSE_REMEDIATION}"
            args = args_by_pause[call.start, call.tool_name]
            step.args = args.pop() if args else None
        placeholders.append((step, Unknown(trace.run, reason)))
    return placeholders


def _find_coverage_gaps(trace: Trajectory, kind: StepKind) -> list[tuple[int, Unknown]]:
    """Return the time and cause of each point at which `trace` may omit steps of `kind`."""
    run = trace.run
    if trace.unreadable is not None:
        reason = f"could not be read ({truncate_text(trace.unreadable, 200)}); check its spans"
        return [(run.start, Unknown(run, reason))]
    if kind == "tool":
        reason = "may have asked for tools that the trace does not name"
        model_calls = [step for step in trace.model_calls if step.unnamed_calls]
        return [(step.end, Unknown(step, reason, "tool_names")) for step in model_calls]
    if kind == "approval":
        return [(run.start, unknown)] if (unknown := _find_approval_gap(trace)) else []
    if kind in ("user", "answer") and "messages" in trace.gaps and not trace.get_steps(kind):
        reason = f"shows no {STEP_KIND_LABELS[kind]}, as messages were not captured"
        return [(run.start if kind == "user" else run.end, Unknown(run, reason, "messages"))]
    return []


def _find_approval_gap(trace: Trajectory) -> Unknown | None:
    """Return why `trace` may omit an approval. Frameworks record one in an agent span's content."""
    if trace.approvals:
        return None
    if not trace.ended:
        return Unknown(trace.run, "has no root or agent span so far, which may hold an approval")
    if "messages" in trace.gaps and "arguments" in trace.gaps:
        return Unknown(trace.run, "shows no approval, as content was not captured", "messages")
    return None
