"""The case file schema. Users keep cases in version control, so no key may change its meaning."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

CASE_FORMAT_VERSION = 2
"""Format 2 only adds keys, so a format 1 file is read unchanged."""
ADVERSARIAL_TAG = "adversarial"

Tier = Literal["critical", "user-facing", "internal", "experimental"]
Dimension = Literal[
    "accuracy", "reliability", "safety", "helpfulness", "efficiency", "robustness", "compliance"
]


class GateThresholds(NamedTuple):
    """The minimum pass rate and reliability with which a case passes its gate."""

    pass_rate: float
    reliability: float


GATE_THRESHOLDS_BY_TIER: dict[Tier, GateThresholds] = {
    "critical": GateThresholds(0.95, 0.90),
    "user-facing": GateThresholds(0.90, 0.85),
    "internal": GateThresholds(0.80, 0.75),
    "experimental": GateThresholds(0.70, 0.60),
}

DETERMINISTIC_CRITERION_KINDS = (
    "contains",
    "not_contains",
    "format",
    "length",
    "calls",
    "model_calls",
    "custom",
)
"""The criterion kinds that are evaluated without a judge."""


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


StringList = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_ensure_list)]
"""A list of non-empty strings. A scalar is accepted as a list of one item."""


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class CaseSource(_StrictModel):
    """The provenance of a case."""

    kind: Literal["hand-written", "incident", "trace", "variant", "model-written", "feedback"] = (
        "hand-written"
    )
    trace_id: str | None = None
    rules: StringList = []
    """The ids of the violated rules that the case reproduces."""
    shapes: StringList = []
    """The violation fingerprints that the case covers; `replay` writes no second case for them."""
    parent: str | None = None
    """The id of the case from which this variant was derived."""
    model: str | None = None
    """The name of the model that generated the case."""
    note: str | None = None


class CaseImpact(_StrictModel):
    """The numbers of traces and users that the violation had affected at case creation."""

    traces: int = Field(default=0, ge=0)
    users: int = Field(default=0, ge=0)


class StubPrecondition(_StrictModel):
    """Holds after `count` successful calls to `tool` whose arguments include `args`."""

    tool: str = Field(min_length=1)
    args: dict[str, Any] = {}
    count: int = Field(1, ge=1)


class ToolDefinition(_StrictModel):
    """A tool that the agent's model was offered."""

    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class Approval(_StrictModel):
    """An approver's decision on a paused call, which the agent receives in the 1-based `turn`."""

    turn: int = Field(1, ge=1)
    tool: str | None = None
    args: dict[str, Any] | None = None
    approved: bool


class ToolStub(_StrictModel):
    """The response to a tool call. A stub with neither `result` nor `error` is incomplete."""

    tool: str = Field(min_length=1)
    args: dict[str, Any] | None = None
    """The arguments to match. `None` matches any arguments."""
    partial: bool = False
    """Whether a matching call may have arguments in addition to `args`."""
    after: StubPrecondition | None = None
    """The write whose effect `result` shows. The stub is not served before it."""
    result: Any = None
    error: str | None = None
    delay: float = Field(0, ge=0, le=3600)
    note: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.error is not None or "result" in self.model_fields_set

    @model_validator(mode="after")
    def _validate_response(self) -> Self:
        if self.error is not None and "result" in self.model_fields_set:
            raise ValueError("set `result` or `error`, not both")
        return self


class CountBounds(_StrictModel):
    min: int = Field(default=0, ge=0)
    max: int | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.max is None and not self.min:
            raise ValueError("set `max`, or a `min` above 0")
        if self.max is not None and self.max < self.min:
            raise ValueError(f"`max` ({self.max}) is below `min` ({self.min})")
        return self


class LengthBounds(CountBounds):
    unit: Literal["characters", "words"] = "characters"


class Criterion(_StrictModel):
    """One condition that an attempt must satisfy. Text criteria apply to the last answer."""

    contains: StringList | None = Field(None, min_length=1)
    not_contains: StringList | None = Field(None, min_length=1)
    format: str | dict[str, Any] | None = None
    """An RE2 pattern or a JSON Schema that the answer must match."""
    length: LengthBounds | None = None
    calls: StringList | None = Field(None, min_length=1)
    """Tool names or globs, at least one of which must match a call."""
    model_calls: CountBounds | None = None
    custom: str | None = Field(None, pattern=r"^.+:\w+$")
    semantic: str | None = Field(None, min_length=1)
    turn: int | None = Field(None, ge=1)
    """The 1-based number of the only turn whose answer and steps are checked."""
    name: str | None = None
    weight: float = Field(1, gt=0, allow_inf_nan=False)
    required: bool = True
    """Whether a failure fails the attempt. If false, the criterion affects only the score."""
    unconfirmed: bool = False
    """Whether a correct agent may not meet `calls`, so that a failure is `inconclusive`."""
    case_sensitive: bool = False
    threshold: float = Field(1, gt=0, le=1)
    """The minimum score with which a `custom` function passes."""

    @property
    def kind(self) -> str:
        return self._list_kinds()[0]

    def format_remediation(self) -> str:
        """Return what the user must add to the case of this `unconfirmed` criterion."""
        return (
            f"the recording does not show whether it must call {' or '.join(self.calls or ())}; "
            "delete `unconfirmed: true` from the case if it must, or else that whole criterion"
        )

    def _list_kinds(self) -> list[str]:
        return [
            kind
            for kind in (*DETERMINISTIC_CRITERION_KINDS, "semantic")
            if getattr(self, kind) is not None
        ]

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if len(self._list_kinds()) != 1:
            raise ValueError(
                f"set exactly one of {', '.join(DETERMINISTIC_CRITERION_KINDS)} and semantic"
            )
        if self.turn and self.semantic:
            raise ValueError("a judge reads all turns, so `semantic` takes no `turn`")
        if self.unconfirmed and not self.calls:
            raise ValueError("`unconfirmed` requires `calls`")
        return self


class Case(_StrictModel):
    """A regression test: user turns, tool stubs, and the rules and criteria to satisfy."""

    format: int = CASE_FORMAT_VERSION
    id: str | None = Field(None, min_length=1)
    """The case id. Defaults to the file name without its suffix."""
    description: str | None = None
    source: CaseSource = CaseSource()
    impact: CaseImpact = CaseImpact()
    task: str | None = None
    tags: StringList = []
    dimension: Dimension | None = None
    tier: Tier = "user-facing"
    timeout: float | None = Field(None, gt=0)
    service: str | None = None
    """Overrides the service of an attempt's traces for `applies_to`, as `environment` does."""
    environment: str | None = None
    input: str | None = None
    turns: list[str] = []
    one_trace: bool = False
    """Whether all turns are evaluated as one trace, as the turns of a transcript are."""
    criteria: list[Criterion] = []
    expected_behaviours: StringList = []
    forbidden_behaviours: StringList = []
    tools: list[ToolStub] = []
    tool_definitions: list[ToolDefinition] = []
    approvals: list[Approval] = []
    local_tools: StringList = []
    """Tools that are exempt from live tool detection, such as sub-agents."""
    rules: dict[str, Any] | list[Any] | str = []
    """A rule document, a list of rules, or a path relative to the case's directory."""
    recording: list[dict[str, Any]] = []

    @property
    def user_turns(self) -> list[str]:
        return self.turns if self.input is None else [self.input]

    @field_validator("format")
    @classmethod
    def _validate_format_version(cls, version: int) -> int:
        if version > CASE_FORMAT_VERSION:
            raise ValueError(
                f"this release reads cases up to format {CASE_FORMAT_VERSION}; upgrade spanwarden"
            )
        return version

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        if self.input is not None and self.turns:
            raise ValueError("set `input` or `turns`, not both")
        if not self.user_turns and not self.recording:
            raise ValueError("a case requires `input` or `turns`")
        numbers = [c.turn or 0 for c in self.criteria] + [a.turn for a in self.approvals]
        if (number := max(numbers, default=0)) > max(len(self.user_turns), 1):
            raise ValueError(f"`turn: {number}` exceeds the turn count, {len(self.user_turns)}")
        behaviours = self.expected_behaviours or self.forbidden_behaviours
        if not (self.rules or self.criteria or behaviours):
            raise ValueError("a case requires `rules`, `criteria` or behaviours, or it cannot fail")
        return self
