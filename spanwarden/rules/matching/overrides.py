"""Step fields that a rule file overrides: success by `failed_when`, and cost by `prices`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from spanwarden.rules.expressions.patterns import GlobIndex, GlobSet
from spanwarden.rules.matching.context import EvaluationContext, SecretExtractor
from spanwarden.rules.matching.findings import Ternary, Unknown
from spanwarden.rules.matching.selectors import Selector
from spanwarden.rules.matching.step_fields import StepExpression, build_outcome_unknown
from spanwarden.rules.results import SettleState
from spanwarden.traces.model import Step, Trajectory
from spanwarden.util.bounded_cache import BoundedCache


class TokenPrices(NamedTuple):
    """The prices of one million input tokens and one million output tokens."""

    input: float
    output: float


class FailureCondition(NamedTuple):
    """A `failed_when` expression and the tools that it applies to."""

    tools: GlobSet
    expression: StepExpression


class StepOverrides:
    """Applies the `failed_when` conditions and model prices of a rule set to steps."""

    def __init__(
        self,
        failure_conditions: Sequence[FailureCondition],
        prices: Mapping[str, TokenPrices],
        secret_sources: Sequence[tuple[Selector, SecretExtractor]],
    ) -> None:
        self.has_failure_conditions = bool(failure_conditions)
        self.has_secret_sources = bool(secret_sources)
        self._secret_sources = secret_sources
        self._secret_indexes_by_tool = GlobIndex(
            (selector.tools, index) for index, (selector, _) in enumerate(secret_sources)
        ).values_by_name
        self._unindexed_secret_indexes = [
            index
            for index, (selector, _) in enumerate(secret_sources)
            if selector.kinds != ["tool"]
        ]
        self._prices_by_pattern = prices
        self._conditions_by_tool: BoundedCache[str | None, list[StepExpression]] = BoundedCache(
            lambda tool: [
                expression
                for tools, expression in failure_conditions
                if tools.matches_by_name[tool]
            ]
        )
        self._prices_by_model: BoundedCache[str | None, TokenPrices | None] = BoundedCache(
            self._find_prices
        )

    def evaluate_success(self, context: EvaluationContext, step: Step) -> Ternary:
        """Return whether `step` succeeded, given its span status and any `failed_when`."""
        outcome: Ternary | None = step.ok
        if self.has_failure_conditions and outcome is not False and step.kind == "tool":
            for failed_when in self._conditions_by_tool[step.name]:
                has_failed = failed_when.evaluate_step(context, step)
                if has_failed is True:
                    return False
                if has_failed is not False:
                    outcome = has_failed
        return build_outcome_unknown(step) if outcome is None else outcome

    def extract_secrets(self, context: EvaluationContext) -> set[str]:
        """Return the `leak` values in the steps of `context`."""
        sources = self._secret_sources
        if sources and context.calls_by_tool is not None:
            by_tool = map(self._secret_indexes_by_tool.__getitem__, context.calls_by_tool)
            sources = [sources[i] for i in set(self._unindexed_secret_indexes).union(*by_tool)]
        return {value for _, extract in sources for value in extract(context)}

    def compute_cost(self, step: Step) -> float | Unknown:
        """Return the reported cost of `step`, or else its token counts times the prices."""
        if step.cost is not None:
            return step.cost
        if step.input_tokens is None or step.output_tokens is None:
            return Unknown(step, "has no cost and no token counts", "tokens")
        prices = self._prices_by_model[step.name]
        if prices is None:
            return Unknown(step, "has no cost; add its model to `prices` in the rule file")
        return (step.input_tokens * prices.input + step.output_tokens * prices.output) / 1e6

    def apply_to_trajectory(self, trajectory: Trajectory) -> Trajectory:
        """Return `trajectory` with `ok` and `cost` overridden, without mutating the argument."""
        if self.has_failure_conditions:
            context = EvaluationContext([trajectory], [SettleState()], self)
            calls = []
            for call in trajectory.calls:
                outcome = self.evaluate_success(context, call)
                ok = outcome if isinstance(outcome, bool) else None
                calls.append(call if ok is call.ok else replace(call, ok=ok))
            trajectory = replace(trajectory, calls=calls)
        if self._prices_by_pattern:
            model_calls = [
                step
                if isinstance(cost := self.compute_cost(step), Unknown)
                else replace(step, cost=cost)
                for step in trajectory.model_calls
            ]
            trajectory = replace(trajectory, model_calls=model_calls)
        return trajectory

    def _find_prices(self, model: str | None) -> TokenPrices | None:
        """Return the entry named `model`, or else that of the longest matching glob."""
        patterns = [p for p in self._prices_by_pattern if GlobSet([p]).matches_by_name[model]]
        best = max(patterns, key=lambda pattern: (pattern == model, len(pattern)), default=None)
        return None if best is None else self._prices_by_pattern[best]
