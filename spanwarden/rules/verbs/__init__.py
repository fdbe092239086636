"""The `Verb` protocol, its traits and its state. Each submodule implements one verb."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct

from spanwarden.rules.matching.context import EvaluationContext, SecretExtractor
from spanwarden.rules.matching.findings import Finding
from spanwarden.rules.matching.selectors import Selection, Selector
from spanwarden.traces.model import Step

NO_RETRY_ADVICE = "Do not retry it; tell the user that it is not allowed."


class VerbTraits(Struct, frozen=True, kw_only=True):
    """The properties that a verb declares, so that no caller switches on its type."""

    selects_successful_steps: bool = False
    """Failed steps do not trigger the rule."""
    passes_without_steps: bool = False
    """An empty selection gives `pass` instead of `not_triggered`."""
    is_single_step: bool = False
    """One step can prove a violation without the rest of its trace."""
    ignores_order: bool = False
    """The verdict depends on several steps, but not on their order."""
    is_precondition: bool = False
    """A step in an earlier trace could satisfy the rule under `scope: session`."""
    is_prohibition: bool = False
    """The rule forbids steps, so a `pass` does not show that a trace exercised it."""
    is_aggregate: bool = False
    """A violation belongs to a total; the reported step is only the one that exceeded it."""
    allows_omitting_step: bool = False
    """Never calling the tool of the violating step is a valid fix."""
    is_decidable_before_call: bool = False
    """Whether a call is the offending step depends only on its request and on earlier steps."""
    denial_advice: str = NO_RETRY_ADVICE
    """The instruction to the model after a denied call. It quotes no value of any step."""
    reads_text: bool = False
    """The verb reads the text of steps, apart from what its expressions read."""
    is_trivially_satisfied: Callable[[EvaluationContext, Selection], bool] | None = None
    """A fast test that a whole scope has no findings, which skips the state. `False` is
    inconclusive."""
    required_selector: Selector | None = None
    """The steps whose absence violates the rule."""
    secret_source: tuple[Selector, SecretExtractor] | None = None
    """The steps with values to mask in the messages of all rules, and what yields those values."""

    @property
    def is_revisable(self) -> bool:
        """Whether a step in a later trace can satisfy the rule."""
        return self.required_selector is not None and not self.is_precondition


class ReplayRequiredError(Exception):
    """A batch changes how earlier batches are read, so all must be evaluated as one batch."""


class VerbState(Protocol):
    """What a verb remembers of the steps so far. All mutations go through `context.log`.

    A batch is one step, one trace or a whole session. Every step of a batch starts after every
    step of the earlier batches, so it cannot precede any of them.
    """

    def evaluate_steps(
        self, context: EvaluationContext, selection: Selection, /
    ) -> Iterable[Finding]:
        """Advance by the current batch of `context`, and return the findings for `selection`.

        `selection` has the batch's subject steps, and may be empty. The caller exhausts the
        result before the next batch.
        """


class RevisableState(ABC):
    """A `VerbState` in which a later batch can change the finding for an earlier step."""

    @abstractmethod
    def add_steps(self, context: EvaluationContext, selection: Selection) -> Sequence[Step]:
        """Advance by the current batch, and return the steps whose findings may have changed."""

    @abstractmethod
    def find_violation(self, context: EvaluationContext, step: Step) -> Finding | None:
        """Return the current finding for the subject `step`."""

    def evaluate_steps(self, context: EvaluationContext, selection: Selection) -> Iterator[Finding]:
        self.add_steps(context, selection)
        for step in selection.steps:
            if finding := self.find_violation(context, step):
                yield finding


class Verb(Protocol):
    """The compiled condition of a rule."""

    @property
    def subject(self) -> Selector:
        """The selector of the steps to evaluate."""

    @property
    def traits(self) -> VerbTraits:
        """The verb's declared properties, read once when the rule is loaded."""

    def create_state(self, context: EvaluationContext, /) -> VerbState:
        """Return the state before the first batch of `context`."""
