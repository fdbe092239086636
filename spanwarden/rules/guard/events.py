"""The inputs and outputs of the guard. The daemon stores events as JSON."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pydantic_core import to_jsonable_python

from spanwarden.traces.normalization.attributes import parse_arguments, parse_tool_result

type EventKind = Literal["turn", "user", "answer", "system", "approval", "call", "result", "lost"]

_ENCODER = msgspec.json.Encoder(enc_hook=to_jsonable_python, decimal_format="number")
_JSON_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)


class Identity(Struct, frozen=True, omit_defaults=True):
    """The fields that assign an event to its scopes, and that expressions read as `trace`."""

    session_id: str
    service: str | None = None
    environment: str | None = None
    user_id: str | None = None
    release: str | None = None
    labels: dict[str, Any] | None = None
    clocked: bool = True
    """False if the times give an order but no intervals."""
    unmasked_ids: tuple[str | None, str | None] | None = None
    """The session id and user id for expressions, if masking changed one. `None` is hidden."""

    def get_unmasked_ids(self) -> tuple[str | None, str | None]:
        return self.unmasked_ids or (self.session_id, self.user_id)

    def inherit_user_id(self, earlier: Identity) -> Identity:
        """Return this identity with the user id of `earlier`."""
        ids = self.get_unmasked_ids()[0], earlier.get_unmasked_ids()[1]
        is_masked = self.unmasked_ids or earlier.unmasked_ids
        return replace(self, user_id=earlier.user_id, unmasked_ids=ids if is_masked else None)


class GuardEvent(Struct, omit_defaults=True):
    """A step of a session, or half of a call. `lost` represents any events up to `time`."""

    kind: EventKind
    identity: Identity
    time: int = 0
    """Nanoseconds since the epoch. The engine raises it above the time of every earlier event."""
    call_id: str = ""
    tool: str | None = None
    args: dict[str, Any] | None = None
    """`None` if the arguments are hidden."""
    text: str | None = None
    ok: bool | None = True
    """The outcome of a `result`, or the decision of an `approval`."""
    agent: str | None = None
    starts_turn: bool = False


class Decision(Struct, frozen=True):
    """The guard's answer for one call. It is truthy if the call may run."""

    allowed: bool
    rule: str | None
    """The id of the rule that denied the call."""
    message: str | None
    """The text to give to the model as the result of a denied call."""
    call_id: str

    def __bool__(self) -> bool:
        return self.allowed


def build_result_event(
    identity: Identity, call_id: str, text: str | None, ok: bool | None
) -> GuardEvent:
    """Return a `result` event, with a framework's or MCP's envelope unwrapped as in a span."""
    text, is_error = parse_tool_result(text) if text else (text, False)
    return GuardEvent("result", identity, 0, call_id, text=text, ok=False if is_error else ok)


def to_arguments(value: Any) -> dict[str, Any] | None:
    """Return a copy of `value` as a JSON object, or `None` if it is neither one nor its text."""
    return parse_arguments(to_json_text(value))


def to_json_text(value: Any) -> str | None:
    """Return `value` if it is a string and otherwise its JSON, or `None` if it has none."""
    try:
        return value if isinstance(value, str) else _ENCODER.encode(value).decode()
    except _JSON_ERRORS:
        return None
