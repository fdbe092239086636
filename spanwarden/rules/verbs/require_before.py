"""`require` with `before`: a step must be preceded by a successful required step."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec import Struct

from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.correlation import (
    Correlation,
    CorrelationKey,
    LookbackWindow,
    PredecessorIndex,
    WindowResolver,
    compute_correlation_key,
)
from spanwarden.rules.matching.findings import (
    Explanation,
    Finding,
    PossibleViolation,
    Ternary,
    Unknown,
    Violation,
    ternary_and,
)
from spanwarden.rules.matching.ordering import (
    insert_step,
    is_before,
    iter_preceding_steps,
    remove_step,
)
from spanwarden.rules.matching.selectors import Selection, Selector, can_evaluate_before_call
from spanwarden.rules.matching.step_fields import StepExpression
from spanwarden.rules.matching.step_formatter import (
    describe_step,
    format_call,
    format_step_reference,
    format_value,
)
from spanwarden.rules.verbs import VerbState, VerbTraits
from spanwarden.rules.verbs.require import list_attempts
from spanwarden.traces.model import Step
from spanwarden.util.formatting import truncate_text

_MAX_POSSIBLE_PRIORS = 32


class RequireBefore(Struct, frozen=True):
    subject: Selector
    required: Selector
    correlation: Correlation
    each: bool
    holds: StepExpression | None

    @property
    def traits(self) -> VerbTraits:
        return VerbTraits(
            denial_advice=self._format_denial_advice(),
            is_precondition=True,
            allows_omitting_step=True,
            required_selector=self.required,
            reads_text=self.holds is not None,
            is_decidable_before_call=can_evaluate_before_call(
                self.subject, self.holds, *self.correlation.later_key_parts
            ),
            is_trivially_satisfied=None if self.each or self.holds else self._is_trivially_paired,
        )

    def create_state(self, context: EvaluationContext) -> VerbState:
        return _RequireBeforeState(self, context)

    def _format_denial_advice(self) -> str:
        required = f"{self.required.required_label}{self.correlation.format_constraint()}"
        if self.holds:
            required += f", for which `{' '.join(self.holds.source.split())}` holds"
        article = "a new" if self.each else "an" if required[0] in "aeio" else "a"
        return f"It needs {article} {required} first. Do that, then try again."

    def _is_trivially_paired(self, context: EvaluationContext, selection: Selection) -> bool:
        required = self.required.select_successful_steps(context)
        return self.correlation.is_trivially_paired(context, selection, required)

    def explain_violation(
        self,
        context: EvaluationContext,
        step: Step,
        key: CorrelationKey,
        window: LookbackWindow,
        prior: Step | None,
    ) -> Explanation:
        correlation, argument_names = self.correlation, self.correlation.argument_names
        subject = describe_step(context, step, argument_names=argument_names)
        if prior and self.holds:
            message = f"{subject} follows {describe_step(context, prior, step, argument_names)}"
            if prior.text is not None:
                message += f", whose text is {format_value(context, prior.text)}"
            condition = truncate_text(" ".join(self.holds.source.split()), 200)
            return Explanation(f"{message}, but `{condition}` is false", (prior,))
        label = self.required.required_label
        message = f"{subject} has no earlier {label}{correlation.format_constraint()}"
        attempts = [
            each for each in list_attempts(context, self.required, step) if each is not step
        ]
        same_key_attempts = [
            attempt
            for attempt in attempts
            if compute_correlation_key(context, attempt, correlation.earlier_key_parts) == key
        ]
        earlier_attempts = [
            each for each in same_key_attempts or attempts if each.start <= step.start
        ]
        if not (earlier_attempts or same_key_attempts):
            return Explanation(message)
        nearest = earlier_attempts[-1] if earlier_attempts else same_key_attempts[0]
        reason = ""
        if context.evaluate_success(nearest) is False:
            reason = " and failed"
        elif not is_before(nearest, step):
            reason = ", after it" if is_before(step, nearest) else ", overlapping it"
        elif window.reset_step and not is_before(window.reset_step, nearest):
            reason = f", but not after {describe_step(context, window.reset_step, step)}"
        elif nearest.end < window.min_end_time:
            reason = ", too long before"
        elif same_key_attempts and self.each:
            reason = " and has served another call"
        call = format_call(context, nearest, argument_names)
        prefix = f"{call} ran at" if nearest.kind == "tool" else "there is"
        location = format_step_reference(context, nearest)
        return Explanation(f"{message}; {prefix} {location}{reason}", (nearest,))


class _RequireBeforeState:
    def __init__(self, verb: RequireBefore, context: EvaluationContext) -> None:
        self._verb = verb
        self._predecessors = PredecessorIndex(verb.correlation)
        self._windows = WindowResolver(context, verb.correlation)
        self._allocator = _PredecessorAllocator(context, self._predecessors) if verb.each else None

    def evaluate_steps(self, context: EvaluationContext, selection: Selection) -> Iterator[Finding]:
        verb, predecessors, allocator = self._verb, self._predecessors, self._allocator
        correlation = verb.correlation
        required = predecessors.add_steps(context, verb.required.select_successful_steps(context))
        if allocator:
            allocator.add_steps(required)
        self._windows.add_resets()
        for step in selection.steps:
            unknown = selection.unknowns.get(id(step))
            key = compute_correlation_key(context, step, correlation.later_key_parts)
            window = self._windows.resolve_window(step)
            # Under `each`, only a successful step consumes its predecessor.
            consumes = (
                ternary_and(unknown or True, context.evaluate_success(step)) if allocator else False
            )
            prior = None
            if verb.holds:
                outcome, prior = _evaluate_holds(
                    verb.holds, context, predecessors, step, key, window, consumes
                )
            elif allocator:
                outcome = allocator.allocate_predecessor(step, key, window, consumes)
            elif predecessors.find_definite_predecessor(step, key, window):
                continue
            else:
                candidates = predecessors.iter_possible_predecessors(step, key, window)
                _, outcome = next(candidates, (None, window.out_of_window_unknown or False))
            if allocator and id(step) in context.placeholder_unknowns:
                outcome = False  # A placeholder may represent any number of calls.
            if outcome is True:
                continue
            if isinstance(cause := unknown or outcome, Unknown):
                yield PossibleViolation(step, cause)
            else:
                explain = partial(verb.explain_violation, context, step, key, window, prior)
                yield Violation(step, explain, "earlier", bool(prior or window.reset_step))


def _evaluate_holds(
    holds: StepExpression,
    context: EvaluationContext,
    predecessors: PredecessorIndex,
    step: Step,
    key: CorrelationKey,
    window: LookbackWindow,
    consumes: Ternary,
) -> tuple[Ternary, Step | None]:
    """Return the outcome of `holds` for `step` and, if it is false, the prior step to report.

    `holds` is evaluated for each step that could be the latest predecessor. The outcome is
    definite only if all of them agree.
    """
    priors: list[Step] = []
    outcomes: list[Ternary] = []
    unknown = None
    candidates = predecessors.iter_possible_predecessors(step, key, window)
    for prior, match in islice(candidates, _MAX_POSSIBLE_PRIORS):
        priors.append(prior)
        outcomes.append(holds.evaluate_step(context, step, prior))
        if not isinstance(match, Unknown):
            break
        unknown = unknown or match
    else:
        outcomes.append(unknown if unknown and len(priors) == _MAX_POSSIBLE_PRIORS else False)
        outcomes.append(window.out_of_window_unknown or False)
    if not any(outcomes):
        return False, priors[0] if priors else None
    outcome: Ternary = next((each for each in outcomes if isinstance(each, Unknown)), True)
    if outcome is True and unknown and not all(outcomes):
        outcome = unknown
    if consumes is True and outcome is True and not unknown:
        remove_step(context.log, predecessors.steps_by_key[key], priors[0])
        remove_step(context.log, predecessors.steps, priors[0])
    elif consumes and isinstance(cause := ternary_and(consumes, unknown or outcome), Unknown):
        context.log.add_items(
            predecessors.unknowns_by_step_id, dict.fromkeys(map(id, priors), cause)
        )
    return outcome, None


class _PredecessorAllocator:
    """Implements `each` by assigning the oldest unused predecessor, which maximizes the matches."""

    def __init__(self, context: EvaluationContext, predecessors: PredecessorIndex) -> None:
        self._context = context
        self._predecessors = predecessors
        self._unused_steps: list[Step] = []  # Of all keys.
        self._consumer_key_unknown: Unknown | None = None
        self._consumption_unknown: Unknown | None = None

    def add_steps(self, steps: list[Step]) -> None:
        for step in steps:
            insert_step(self._context.log, self._unused_steps, step)

    def allocate_predecessor(
        self, step: Step, key: CorrelationKey, window: LookbackWindow, consumes: Ternary
    ) -> Ternary:
        """Return whether `step` has an unused predecessor, and mark it as used if `consumes`."""
        predecessors, log = self._predecessors, self._context.log
        definite = predecessors.find_definite_predecessor(step, key, window, oldest_first=True)
        _, outcome = next(predecessors.iter_possible_predecessors(step, key, window), (None, False))
        oldest_unused = _find_oldest_step(self._unused_steps, step, window)
        if definite:
            outcome = self._consumer_key_unknown or True
        elif not (outcome and oldest_unused):
            return window.out_of_window_unknown or False
        elif outcome is True:
            outcome = self._consumption_unknown or False
        if not consumes:
            return outcome
        if isinstance(cause := ternary_and(consumes, outcome), Unknown):
            log.set_attribute(self, "_consumption_unknown", cause)
        if isinstance(key, Unknown):
            log.set_attribute(self, "_consumer_key_unknown", key)
        elif definite:
            remove_step(log, predecessors.definite_steps_by_key[key], definite)
        if consumes is True:
            self._consume_step(self._unused_steps, oldest_unused)
            keyless_steps, unknowns = predecessors.keyless_steps, predecessors.unknowns_by_step_id
            if not isinstance(key, Unknown) and not _find_oldest_step(keyless_steps, step, window):
                same_key_steps = predecessors.steps_by_key[key]
                consumed = _find_oldest_step(same_key_steps, step, window)
                self._consume_step(same_key_steps, consumed)
                if consumed is not definite and id(consumed) in unknowns:
                    log.set_attribute(self, "_consumption_unknown", unknowns[id(consumed)])
            elif keyless_steps:
                log.set_attribute(self, "_consumption_unknown", unknowns[id(keyless_steps[0])])
        return outcome

    def _consume_step(self, steps: list[Step], step: Step | None) -> None:
        if step and id(step) not in self._context.placeholder_unknowns:
            remove_step(self._context.log, steps, step)


def _find_oldest_step(steps: list[Step], later: Step, window: LookbackWindow) -> Step | None:
    candidates = iter_preceding_steps(steps, later, window.min_end_time, oldest_first=True)
    return next((step for step in candidates if window.contains_step(step)), None)
