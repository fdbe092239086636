"""`leak`: a value from one step must not appear in a later step."""

from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from spanwarden.rules.expressions.json_values import iter_scalars, sanitize_value, to_text
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.correlation import (
    Correlation,
    PredecessorIndex,
    WindowResolver,
    compute_correlation_key,
)
from spanwarden.rules.matching.findings import (
    Explanation,
    Finding,
    PossibleViolation,
    Unknown,
    Violation,
    build_arguments_unknown,
    build_text_unknown,
)
from spanwarden.rules.matching.ordering import insert_step, iter_preceding_steps
from spanwarden.rules.matching.selectors import Selection, Selector, can_evaluate_before_call
from spanwarden.rules.matching.step_fields import StepExpression
from spanwarden.rules.matching.step_formatter import describe_step
from spanwarden.rules.matching.substrings import SubstringIndex
from spanwarden.rules.verbs import VerbState, VerbTraits
from spanwarden.traces.model import Step
from spanwarden.util.formatting import truncate_text


class Leak(Struct, frozen=True):
    subject: Selector
    sources: Selector
    values_expression: StepExpression
    correlation: Correlation

    @property
    def traits(self) -> VerbTraits:
        return VerbTraits(
            denial_advice=f"Remove the values that came from {self.sources.label}, then try again.",
            allows_omitting_step=True,
            secret_source=(self.sources, self.iter_secrets),
            reads_text=True,
            is_decidable_before_call=can_evaluate_before_call(
                self.subject, *self.correlation.later_key_parts
            ),
        )

    def create_state(self, context: EvaluationContext) -> VerbState:
        return _LeakState(self, context)

    def iter_secrets(self, context: EvaluationContext) -> Iterator[str]:
        """Yield the values that the rule extracts from the source steps in `context`."""
        for source in self.sources.select_steps(context).steps:
            yield from _list_scalar_texts(self.values_expression.evaluate_step(context, source))

    def explain_violation(
        self, context: EvaluationContext, step: Step, source: Step
    ) -> Explanation:
        message = (
            f"{describe_step(context, step, argument_names=())} holds a value (***) from "
            f"{truncate_text(self.values_expression.source)} of "
            f"{describe_step(context, source, step, argument_names=())}"
        )
        return Explanation(message, (source,))


class _LeakState:
    def __init__(self, verb: Leak, context: EvaluationContext) -> None:
        self._verb = verb
        self._predecessors = PredecessorIndex(verb.correlation)
        self._secrets = _SecretIndex(verb.values_expression)
        self._windows = WindowResolver(context, verb.correlation)

    def evaluate_steps(self, context: EvaluationContext, selection: Selection) -> Iterator[Finding]:
        correlation, predecessors, secrets = (
            self._verb.correlation,
            self._predecessors,
            self._secrets,
        )
        secrets.add_sources(
            context, predecessors.add_steps(context, self._verb.sources.select_steps(context))
        )
        self._windows.add_resets()
        for step in selection.steps:
            key = compute_correlation_key(context, step, correlation.later_key_parts)
            window = self._windows.resolve_window(step)
            selection_unknown = selection.unknowns.get(id(step))
            text, text_unknown = _extract_content(step)
            unknown = window.out_of_window_unknown
            candidate_groups: list[tuple[list[Step], Unknown | None]] = [
                *((sources, None) for _, sources in secrets.sources_by_secret.iter_matches(text)),
                (secrets.readable_sources if text_unknown else [], text_unknown),
                (secrets.unreadable_sources, None),
            ]
            leak_source = None
            for sources, group_unknown in candidate_groups:
                for source in iter_preceding_steps(sources, step, window.min_end_time):
                    if match := predecessors.match_predecessor(source, key, window):
                        cause = (
                            selection_unknown or group_unknown or secrets.unknowns.get(id(source))
                        )
                        if match is True and not cause:
                            leak_source = source
                        unknown = cause or (match if isinstance(match, Unknown) else unknown)
                        if (
                            leak_source
                            or cause
                            or isinstance(key, Unknown)
                            or window.timestamp_unknown
                        ):
                            break
                if leak_source:
                    break
            if leak_source:
                explain = partial(self._verb.explain_violation, context, step, leak_source)
                yield Violation(step, explain, "earlier" if correlation.since else None)
            elif unknown:
                yield PossibleViolation(step, unknown)


class _SecretIndex:
    """The values of `expression` for each source step. Step lists are sorted by end time."""

    def __init__(self, expression: StepExpression) -> None:
        self.readable_sources: list[Step] = []
        self.unreadable_sources: list[Step] = []
        self.unknowns: dict[int, Unknown] = {}
        self.sources_by_secret: SubstringIndex[list[Step]] = SubstringIndex()
        self._expression = expression

    def add_sources(self, context: EvaluationContext, sources: list[Step]) -> None:
        log = context.log
        for source in sources:
            value = self._expression.evaluate_step(context, source)
            if type(value) is Unknown:
                insert_step(log, self.unreadable_sources, source)
                log.set_item(self.unknowns, id(source), value)
            elif secrets := _list_scalar_texts(value):
                insert_step(log, self.readable_sources, source)
                for secret in secrets:
                    insert_step(
                        log, self.sources_by_secret.get_or_create(log, secret, list), source
                    )


def _list_scalar_texts(value: object) -> list[str]:
    return [text for text in dict.fromkeys(map(to_text, iter_scalars(value))) if text]


def _extract_content(step: Step) -> tuple[str, Unknown | None]:
    """Return the captured arguments or text of `step`, and an `Unknown` if they are incomplete."""
    if step.kind not in ("tool", "approval"):
        is_incomplete = step.text is None or step.partial_text
        return sanitize_value(step.text or ""), build_text_unknown(step) if is_incomplete else None
    text = "\0".join(
        sanitize_value(to_text(value)) for value in iter_scalars(step.args, include_keys=True)
    )
    return text, build_arguments_unknown(step) if step.args is None or step.partial_args else None
