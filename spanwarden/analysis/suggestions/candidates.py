"""The output of every miner: a rule that has not been validated yet."""

import re
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from spanwarden.redaction.secret_keys import KIND_BY_KEY

_FIELD_NAME = re.compile(r"(?!(?:in|true|false|null)$)[A-Za-z_]\w{0,63}", re.ASCII)
_CATEGORY = re.compile(r"[A-Za-z][A-Za-z_ -]{0,29}")

type CandidateKind = Literal[
    "precondition",
    "linked precondition",
    "limit",
    "ground",
    "enumeration",
    "forbidden tool",
    "general",
]


class Precondition(NamedTuple):
    """What must precede each call to a tool."""

    tools: tuple[str, ...]
    """The alternatives, any one of which suffices."""
    link: tuple[str, str] | None = None
    """An argument of the later call, and the argument of the earlier call that it must equal."""
    where: str | None = None
    holds: str | None = None

    @property
    def constraint_count(self) -> int:
        return bool(self.link) + bool(self.where or self.holds)

    def implies_precondition(self, other: Precondition) -> bool:
        return (
            set(self.tools) <= set(other.tools)
            and other.link in (None, self.link)
            and other.where in (None, self.where)
            and other.holds in (None, self.holds)
        )


class Candidate(Struct, frozen=True):
    kind: CandidateKind
    name: str
    """The text from which the rule's id is derived."""
    definition: dict[str, Any]
    subject_tools: tuple[str, ...] = ()
    """The tools whose calls the rule checks; empty for all."""
    precondition: Precondition | None = None
    min_confidence: float = 0.95
    """Without a success condition, the share of the runs with such a call that must pass."""


def is_field_name(name: str) -> bool:
    """Return whether an expression can select `name` with a dot."""
    return _FIELD_NAME.fullmatch(name) is not None


def is_category(name: str, value: object) -> bool:
    """Return whether `value` of the field `name` is a short phrase that a rule file may quote."""
    return type(value) is str and bool(_CATEGORY.fullmatch(value)) and not KIND_BY_KEY[name]
