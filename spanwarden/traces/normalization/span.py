"""The dialect-independent form of a span or GenAI log event."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, Final

from msgspec import Struct

from spanwarden.traces.denials import DenialRecord
from spanwarden.traces.model import Evaluation
from spanwarden.traces.normalization.approvals import ApprovalRecord
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.last_turn import parse_last_turn
from spanwarden.traces.normalization.unrecognized import UnrecognizedContent
from spanwarden.traces.otlp import protobuf as otlp

ANSWER_TOOLS: Final = frozenset({"final_answer", "final_result"})


class SpanRole(Enum):
    """What a span represents in an agent run."""

    OTHER = auto()
    TOOL = auto()
    MODEL = auto()
    AGENT = auto()
    CHAIN = auto()
    """A framework's unit of work. It counts as the agent if it is a process's outermost span."""
    INTERNAL_TOOL = auto()
    """A framework-internal tool span, which is not a tool call."""
    OUTCOME = auto()
    """A child span that reports whether its parent's call failed."""
    USER = auto()
    ANSWER = auto()


class SpanOrigin(Struct, frozen=True, gc=False):
    """The process and the instrumentation that emitted a span."""

    service: str | None
    environment: str | None
    scope: str
    labels: dict[str, Any]
    instrumentation: str | None
    emits_tool_spans: bool
    has_unmarked_interrupts: bool
    """This field and `emits_tool_spans` are copied from the span's `Instrumentation`."""
    resource_hash: int = 0
    """Spans with different hashes come from different processes."""
    user_id: str | None = None
    release: str | None = None


type HistoryLoader = Callable[[], list[MessageItem]]
"""A function that parses a message history on demand."""


def defer_history(
    read_history: Callable[[Any], list[MessageItem]], otlp_span: Any
) -> HistoryLoader:
    """Return a loader that applies `read_history` to `otlp_span` on demand.

    The loader holds a serialized copy, since the message would keep its entire request in memory.
    """
    return partial(_load_history, read_history, otlp_span.SerializeToString())


def _load_history(
    read_history: Callable[[Any], list[MessageItem]], serialized_span: bytes
) -> list[MessageItem]:
    return read_history(otlp.SPAN_CLASS.FromString(serialized_span))


class NormalizedSpan(Struct, gc=False):
    """One span or GenAI log event. Within a trace, an equal `span_id` marks a duplicate."""

    trace_id: bytes
    span_id: bytes
    """For a log event, a hash of the log record."""
    parent_id: bytes
    """For a log event, the id of the span that it belongs to."""
    start: int
    end: int
    """For a log event, its index in its request, which orders events with equal timestamps."""
    origin: SpanOrigin
    arrival_time: float
    kind: int = 0
    """The OTLP span kind. It is not read for a model call, which is always a request."""
    has_remote_parent: bool | None = None
    """Whether the parent is in another process; `None` if the exporter does not set the flag."""
    role: SpanRole = SpanRole.OTHER
    is_implicit_agent: bool = False
    """True for a chain span that counts as the agent, but alone is no evidence of an agent run."""
    dialect: str | None = None
    has_dropped_attributes: bool = False
    is_span: bool = True
    name: str | None = None
    """The tool name or the model name."""
    agent_name: str | None = None
    session_id: str | None = None
    user_id: str | None = None
    environment: str | None = None
    call_id: str | None = None
    """The id of the tool call or of the model's response."""
    inputs: str | None = None
    outputs: str | None = None
    """`inputs` and `outputs` are as exported: arguments and result, or messages."""
    args: dict[str, Any] | None = None
    partial_args: bool = False
    history: list[MessageItem] | HistoryLoader | None = None
    duplicate_spans: tuple[NormalizedSpan, ...] = ()
    """Other spans of the same model call, which were merged into this one."""
    output_items: list[MessageItem] | None = None
    requested_tools: bool | None = None
    """Whether the finish reason is a tool request; `None` if there is no usable finish reason."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    error: str | None = None
    """The error message; empty if the span failed without one, and `None` if it did not fail."""
    protocol: str | None = None
    """Set on the client and server spans that carry a tool call to another process."""
    is_interrupted: bool = False
    """True if the span was interrupted to wait for user approval, or its call was rejected."""
    is_result_missing: bool = False
    """True for a tool call whose outcome is unknown, such as one that runs in the background."""
    labels: dict[str, Any] | None = None
    attrs: dict[str, Any] | None = None
    tool_definitions: dict[str, Any] | None = None
    evaluations: tuple[Evaluation, ...] = ()
    read_error: str | None = None
    masks: dict[str, int] | None = None
    """The value of `MASKS_ATTRIBUTE`."""
    unrecognized: tuple[UnrecognizedContent, ...] = ()
    context_text: str | None = None
    """The system prompt, or the documents of a retrieval span."""
    is_retrieval: bool = False
    approvals: tuple[ApprovalRecord, ...] = ()
    denials: tuple[DenialRecord, ...] = ()
    embedded_calls: tuple[NormalizedSpan, ...] = ()
    """The calls of a span that runs several. Such a span must also have `unrecognized` content."""

    def is_remote_from(self, ancestor: NormalizedSpan) -> bool:
        """Return whether a process boundary is known to lie between this span and `ancestor`."""
        return self.has_remote_parent or self.origin.resource_hash != ancestor.origin.resource_hash

    def get_latest_input(self) -> list[MessageItem]:
        """Return the input messages from the last assistant turn on; empty if they are hidden."""
        history = self.history
        if callable(history):
            history = history()
        elif history is None:
            history = parse_last_turn(self.inputs, "user")
        # Each request repeats the conversation, so retaining `inputs` would take quadratic memory.
        self.history, self.inputs = history, None
        return history or next(
            filter(None, map(NormalizedSpan.get_latest_input, self.duplicate_spans)), history
        )
