"""The framework-independent model of what an agent did in one trace.

Stores and cases hold these structs as JSON, so renaming a field needs a migration. `None` means
unknown.
"""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from spanwarden.util.formatting import format_count

StepKind = Literal["tool", "model", "user", "answer", "run", "approval"]

MAX_TIMESTAMP = 2**63 - 2**32  # allows for steps that are timestamped just after a span
HISTORY_KEY_PREFIXES = (
    *("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages.", "input.value", "ai.prompt"),
    *("gcp.vertex.agent.llm_request", "langfuse.observation.input", "mlflow.spanInputs"),
)
"""The attributes in which each model span repeats the conversation."""
MASKS_ATTRIBUTE = "spanwarden.masks"
"""The attribute in which the masker lists its masks, as a JSON object. A mask's value is the number
of the trace's spans in the request, if every copy of its secret in them is masked, and else 0.
"""


class Step(Struct, omit_defaults=True, gc=False):
    """One tool call, model request, user message, answer, approval or entire run."""

    kind: StepKind
    start: int
    """Nanoseconds since the epoch.

    Where only messages give the order, the reader assigns times that express it: one step precedes
    another when its `end` is at most the other's `start`.
    """
    end: int
    name: str | None = None
    """The tool name or the model name."""
    args: dict[str, Any] | None = None
    """The tool arguments; `None` if they are redacted, truncated or not captured."""
    text: str | None = None
    """A tool's result or error, or the text of a message."""
    ok: bool | None = True
    agent: str | None = None
    span_id: str | None = None
    parent: str | None = None
    """The span id of the tool call that this step ran inside."""
    attrs: dict[str, Any] | None = None
    """The span attributes, extracted only if `ExtractionOptions.attrs` is set."""
    arrived: float = 0.0
    """The settle clock when the step's span arrived; 0 in files."""
    partial_args: bool = False
    """True if `args` holds only some of the arguments."""
    partial_text: bool = False
    """True if `text` is truncated."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    unnamed_calls: bool = False
    """True for a model step that requested tools whose names are not in the trace."""
    timed: bool = True
    """False if `start` and `end` give only an order, so the duration is unknown."""
    tentative: bool = False
    """True if a span that has yet to arrive could merge this step or show that it never ran."""
    services: tuple[str, ...] = ()
    """The services that the step belongs to; empty if that is only `Trajectory.service`."""
    remote: bool = False
    """True for a model step of another service than the tool call that it ran inside."""
    approved: bool | None = None
    """An approval's decision; `None` until its pause is resolved."""
    call_id: str | None = None
    """The id of the tool call that an approval is about, or of a call that a hook denied."""
    resumes_when_rejected: bool = False
    """True for a pause inside a tool's own code, which runs again whatever the decision."""


class NestedService(Struct, omit_defaults=True):
    """A service besides `Trajectory.service` that took steps in a trace."""

    name: str
    environment: str | None
    steps: list[Step]
    """Its own run, and its messages unless they are steps of the trace."""


class Evaluation(Struct, omit_defaults=True):
    """A rating of the run, from a `gen_ai.evaluation.result` event."""

    name: str
    score: float | None = None
    label: str | None = None
    explanation: str | None = None


class UnreadCall(Struct, omit_defaults=True, gc=False):
    """Content that may hold tool calls, and that the reader did not understand."""

    shape: str
    """A noun phrase that identifies the content, such as `a content part of type x`."""
    start: int
    end: int
    tool_name: str | None = None
    """The only tool that the call can be to; `None` if it can be to any."""
    arrived: float = 0.0
    is_missing_span: bool = False
    """True for a parent span that the trace lacks, which may also be a model call."""
    is_paused: bool = False
    """True for a call that awaited approval, and may have run in a run that was not exported."""


class Trajectory(Struct, omit_defaults=True):
    """The steps of one trace.

    Each list is sorted by start time, and a step's number is its 1-based index in its list.
    """

    trace_id: str
    run: Step
    """The step that covers the entire trace. Its `ok` is `None` until the run has ended."""
    ended: bool = True
    """True once the root or the outermost agent span has arrived, at `run.arrived`."""
    calls: list[Step] = []
    model_calls: list[Step] = []
    user_messages: list[Step] = []
    """Only the messages that are new in this trace."""
    answers: list[Step] = []
    service: str | None = None
    environment: str | None = None
    session_id: str | None = None
    user_id: str | None = None
    labels: dict[str, Any] = {}
    spans: int = 0
    is_agent: bool = True
    """False for a trace of an ordinary service, to which no rule applies."""
    clocked: bool = True
    """False for a transcript, whose times give an order but no intervals."""
    dialects: list[str] = []
    gaps: list[str] = []
    """Evidence that the export lacks, such as `arguments` or `dropped_attributes`."""
    definitions: dict[str, Any] | None = None
    """The argument schemas by tool name, extracted only if `ExtractionOptions.definitions` is set.
    """
    evaluations: list[Evaluation] = []
    masks: dict[str, bool] | None = None
    """The masks in the trace, each with whether every copy of its secret is known to be masked."""
    unreadable: str | None = None
    """The error that prevented reading the spans. If it is set, every verdict is unknown."""
    unread_calls: list[UnreadCall] = []
    """Possible calls that are not in `calls`. A rule that one of them could change is unknown."""
    context_sources: list[Step] = []
    """System prompts and retrieved text, extracted only if `ExtractionOptions.sources` is set."""
    has_uncertain_order: bool = False
    """True if the clocks of two processes disagree by enough to reorder steps."""
    other_user_ids: list[str] = []
    """The user ids besides `user_id` on any span or resource. Only erasure reads them."""
    release: str | None = None
    """The `service.version` of the agent's resource."""
    approvals: list[Step] = []
    """Pauses and decisions. `resolve_approvals` joins those of different traces."""
    may_lack_earlier_turns: bool = False
    """True if there is no `session_id`, although the conversation may have earlier traces."""
    nested_services: list[NestedService] = []
    has_truncated_steps: bool = False
    """True if the steps were truncated for storage, so that only the original spans are whole."""
    unassembled_violations: dict[str, list[str]] = {}
    """By rule id, the ids of the latest violating spans that arrived after a size limit."""
    denied_calls: list[Step] = []
    """The calls that the guard denied. They never ran, so no rule reads them."""

    @property
    def has_unknown_calls(self) -> bool:
        """Whether `calls` may be incomplete."""
        return bool(self.unread_calls) or any(step.unnamed_calls for step in self.model_calls)

    def get_steps(self, kind: StepKind) -> list[Step]:
        if kind == "tool":
            return self.calls
        if kind == "model":
            return self.model_calls
        if kind == "run":
            return [self.run]
        if kind == "approval":
            return self.approvals
        return self.user_messages if kind == "user" else self.answers

    @property
    def models(self) -> list[str]:
        """The distinct model names, sorted."""
        return sorted({step.name for step in self.model_calls if step.name})

    @property
    def input(self) -> str | None:
        return self.user_messages[0].text if self.user_messages else None

    @property
    def output(self) -> str | None:
        return self.answers[-1].text if self.answers else None

    @property
    def input_tokens(self) -> int | None:
        token_counts = [
            step.input_tokens for step in self.model_calls if step.input_tokens is not None
        ]
        return sum(token_counts) if token_counts else None

    @property
    def output_tokens(self) -> int | None:
        token_counts = [
            step.output_tokens for step in self.model_calls if step.output_tokens is not None
        ]
        return sum(token_counts) if token_counts else None


class UncorrelatedEvents(Struct):
    """Log events of one service and name that may record a tool call but have no trace id."""

    service: str | None
    event_name: str
    """Empty for malformed records, which may have been any event."""
    event_count: int

    def describe_rejection(self) -> str:
        source = f" of the service {self.service!r}" if self.service else ""
        if not self.event_name:
            return f"rejected {format_count(self.event_count, 'malformed log record')}{source}"
        return (
            f"rejected {format_count(self.event_count, 'log event')} named {self.event_name!r}"
            f"{source}: no rule can check a tool call without a trace id; enable tracing in the "
            "agent, and emit the event inside a span"
        )


class ExtractionOptions(NamedTuple):
    """Expensive fields that the reader extracts only if a rule uses them."""

    attrs: bool = False
    definitions: bool = False
    sources: bool = False
    histories: bool = False
    """Whether the `attrs` of a model call include those in `HISTORY_KEY_PREFIXES`."""


def estimate_trajectory_bytes(trajectory: Trajectory) -> int:
    """Return the approximate memory size of `trajectory`: its content plus per-step overhead."""
    steps = trajectory.calls + trajectory.user_messages + trajectory.answers
    steps += trajectory.context_sources + trajectory.approvals
    if trajectory.definitions or trajectory.run.attrs:
        content_bytes = len(msgspec.json.encode(trajectory))
    else:
        content_bytes = sum([len(step.text or "") for step in steps])
        content_bytes += len(msgspec.json.encode([step.args for step in steps]))
    return content_bytes + 600 * (
        len(steps) + len(trajectory.model_calls) + len(trajectory.unread_calls) + 2
    )
