"""The values that adapters and interceptors exchange."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Message(NamedTuple):
    role: str
    """`user`, `assistant`, `system` or `tool`. The text of a `tool` message is not used."""
    text: str = ""


class Conversation(NamedTuple):
    """What a framework knows about the conversation in which a call is made."""

    session_id: str | None = None
    user_id: str | None = None
    turn_id: str | None = None
    """A globally unique id that is equal for the calls of one turn."""
    messages: Sequence[Message] = ()


class ToolCall(NamedTuple):
    """A call that is about to run."""

    name: str
    args: Any
    """The arguments that the model supplied, without those that the framework injects."""
    defaults: Mapping[str, Any] | None = None
    """The default values of the parameters, if the framework may have added them to `args`."""
    is_control_flow: bool = False
    """Whether the framework implements the tool, and it only runs or ends an agent."""
    traceparent: str | None = None
    """The trace context of the call. Defaults to that of the current span."""
    agent: str | None = None
    read_conversation: Callable[[], Conversation] = Conversation
    is_approved: bool = False
    """Whether the framework paused for this call, and resumed it with an approval."""


class ToolResult(NamedTuple):
    """The return value of a call, or its error message."""

    value: Any
    is_error: bool = False

    @property
    def text(self) -> str:
        """`value` if it is a string, and its JSON otherwise."""
        import json

        value = self.value
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Proceed(NamedTuple):
    """The decision that the real tool runs."""

    report_result: Callable[[ToolResult | None], None] | None = None
    """Called with the tool's return value or error, or with `None` if the outcome is unknown."""


class Interceptor(Protocol):
    def decide_call(self, call: ToolCall) -> ToolResult | Proceed:
        """Return the result that replaces `call`, or `Proceed`. This may block.

        The real tool does not run if this raises.
        """

    def record_approval(self, call: ToolCall, *, approved: bool) -> None:
        """Report an approver's decision on `call`, before the framework resumes. This may block."""
