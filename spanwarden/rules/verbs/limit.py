"""`limit`: a maximum on a count, a sum, distinct values or concurrent steps."""

from collections.abc import Callable, Iterable
from decimal import Decimal

from msgspec import Struct

from spanwarden.rules.expressions.json_values import to_identifier_key
from spanwarden.rules.matching.aggregation import WindowAggregate, exclude_reset_steps
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.correlation import Correlation
from spanwarden.rules.matching.findings import Explanation, Finding, Unknown
from spanwarden.rules.matching.running_total import (
    ANY_GROUP,
    AggregateEntry,
    ExactNumber,
    build_number_unknown,
    is_number,
    to_exact_number,
)
from spanwarden.rules.matching.selectors import Selection, Selector, can_evaluate_before_call
from spanwarden.rules.matching.step_fields import StepExpression
from spanwarden.rules.matching.step_formatter import describe_step, format_value
from spanwarden.rules.verbs import VerbState, VerbTraits
from spanwarden.rules.verbs.derived_maximum import DerivedMaximum, MaximumResolver
from spanwarden.traces.model import Step
from spanwarden.util.formatting import truncate_text

_ROUNDING_MARGIN = 1 + 1e-9


class Limit:
    def __init__(
        self,
        subject: Selector,
        maximum: float | DerivedMaximum,
        correlation: Correlation,
        *,
        sum_expression: StepExpression | None,
        distinct: StepExpression | None,
        per: StepExpression | None,
        concurrent: bool,
        is_aggregate: bool,
    ) -> None:
        self.subject = subject
        derived = self._derived_maximum = maximum if isinstance(maximum, DerivedMaximum) else None
        self._maximum = 0 if isinstance(maximum, DerivedMaximum) else to_exact_number(maximum)
        key_parts = derived.correlation.later_key_parts if derived else ()
        is_ordered = (
            concurrent or derived or correlation.since or correlation.within_seconds is not None
        )
        self.traits = VerbTraits(
            denial_advice=f"It would exceed a limit on {subject.label}. Stay below it, or stop.",
            is_aggregate=is_aggregate,
            ignores_order=not is_ordered,
            is_decidable_before_call=can_evaluate_before_call(
                subject, sum_expression, distinct, per, *key_parts
            ),
            is_trivially_satisfied=None if derived else self._is_trivially_satisfied,
        )
        self._correlation = correlation
        self._sum = sum_expression
        # Any step exceeds a count of 0, whatever its value or group.
        self._distinct = distinct if maximum else None
        self._per = per if maximum or sum_expression else None
        self._concurrent = concurrent

    def create_state(self, context: EvaluationContext) -> VerbState:
        aggregate = WindowAggregate(
            context, self._maximum, self._correlation, self._explain_violation, self._concurrent
        )
        derived = self._derived_maximum
        resolver = MaximumResolver(derived, context) if derived else None
        return _LimitState(aggregate, self._build_entry, resolver)

    def _is_trivially_satisfied(self, context: EvaluationContext, selection: Selection) -> bool:
        steps = selection.steps
        if selection.unknowns or (
            self._correlation.window_seconds is not None
            and not self._correlation.is_session_within_window(context, steps[-1])
        ):
            return False
        if self._sum is None:
            return len(steps) <= self._maximum
        return self._is_sum_within_limit(context, steps, self._sum)

    def _is_sum_within_limit(
        self, context: EvaluationContext, steps: list[Step], expression: StepExpression
    ) -> bool:
        """Return whether the sum over all `steps` is below the maximum, which skips aggregation."""
        total = 0.0
        for step in steps:
            amount = expression.evaluate_step(context, step)
            if not is_number(amount) or amount < 0:
                return False
            total += amount
        return total * _ROUNDING_MARGIN < self._maximum

    def _build_entry(
        self, context: EvaluationContext, step: Step, unknown: Unknown | None
    ) -> AggregateEntry:
        amount_unknown = context.placeholder_unknowns.get(id(step))
        entry = AggregateEntry(step, unknown=unknown, amount_unknown=amount_unknown)
        if self._per:
            group = self._per.evaluate_step(context, step)
            if type(group) is Unknown:
                entry.coarse_group_key, entry.unknown = ANY_GROUP, unknown or group
            else:
                entry.group_key = entry.coarse_group_key = to_identifier_key(group)
        if self._distinct:
            value = self._distinct.evaluate_step(context, step)
            if type(value) is Unknown:
                entry.distinct_value, entry.unknown = id(step), entry.unknown or value
            else:
                entry.distinct_value = (to_identifier_key(value),)
        elif self._sum:
            amount = self._sum.evaluate_step(context, step)
            if not is_number(amount):
                entry.amount_unknown = build_number_unknown(step, amount, self._sum.source)
                if step.kind == "run":
                    amount = self._sum.evaluate_step(context, step, use_elapsed_time=True)
            entry.amount = to_exact_number(amount) if is_number(amount) else 0
        if self._concurrent and not step.timed and (self._maximum or self._derived_maximum):
            reason = "has no span to show whether it overlapped others; export tool spans"
            entry.unknown = entry.unknown or Unknown(step, reason)
        return entry

    def _explain_violation(
        self,
        context: EvaluationContext,
        entry: AggregateEntry,
        total: ExactNumber,
        counted_steps: list[Step],
    ) -> Explanation:
        step, label = entry.step, self.subject.label
        related_steps = [other for other in counted_steps if other is not step]
        limit = _format_number(self._maximum)
        if self._derived_maximum and (bounds := entry.maximum) and bounds.source:
            limit = _format_number(bounds.highest)
            if not bounds.unknown:
                origin = describe_step(context, bounds.source, step)
                limit += f", {truncate_text(self._derived_maximum.value.source)} of {origin}"
                related_steps.append(bounds.source)
        if self._sum:
            measure = f"the sum of {truncate_text(self._sum.source)}"
        elif self._distinct:
            measure = f"the number of distinct {truncate_text(self._distinct.source)}"
        else:
            measure = f"the count of {label}{'s' * label.endswith((' call', ' message', 'answer'))}"
        if self._concurrent:
            measure += " at once"
        if self._per:
            group = format_value(context, self._per.evaluate_step(context, step))
            measure += f" for {truncate_text(self._per.source)}={group}"
        message = (
            f"{describe_step(context, step)} brings {measure}"
            f"{self._correlation.format_constraint()} to {_format_number(total)}, "
            f"over the limit of {limit}"
        )
        return Explanation(message, related_steps)


class _LimitState(Struct):
    aggregate: WindowAggregate
    build_entry: Callable[[EvaluationContext, Step, Unknown | None], AggregateEntry]
    maximum_resolver: MaximumResolver | None

    def evaluate_steps(self, context: EvaluationContext, selection: Selection) -> Iterable[Finding]:
        selection = exclude_reset_steps(selection, self.aggregate.windows)
        entries = [
            self.build_entry(context, step, selection.unknowns.get(id(step)))
            for step in selection.steps
        ]
        if resolver := self.maximum_resolver:
            resolver.add_sources(context)
            for entry in entries:
                entry.maximum = resolver.resolve_bounds(context, entry.step)
        return self.aggregate.find_limit_violations(context, entries) if entries else ()


def _format_number(number: ExactNumber | float) -> str:
    return truncate_text(f"{Decimal(number).normalize():f}")
