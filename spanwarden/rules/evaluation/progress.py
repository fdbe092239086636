"""`RuleProgress`: the state and findings of one rule over the batches of a context."""

from collections.abc import Iterable, Iterator, Sequence

from spanwarden.rules.evaluation.verdicts import (
    build_error_result,
    build_timeout_result,
    resolve_verdict,
)
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.expression_budget import BudgetExceededError, ExpressionBudget
from spanwarden.rules.matching.findings import Finding
from spanwarden.rules.matching.service_scope import matches_any_service
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import Rule
from spanwarden.rules.verbs import ReplayRequiredError, RevisableState
from spanwarden.traces.model import Step, Trajectory


class RuleProgress:
    """Evaluates `rule` across all traces of `context`, whatever the rule's own scope is."""

    def __init__(self, rule: Rule, context: EvaluationContext) -> None:
        self.rule = rule
        self.error_result: Result | None = None
        """Set once the rule has raised an exception, which leaves its state unusable."""
        self._context = context
        self._state = rule.verb.create_state(context)
        self._revisable_state = self._state if isinstance(self._state, RevisableState) else None
        self._steps_by_trace_index: dict[int, list[Step]] = {}
        self._findings_by_step_id: dict[int, list[Finding]] = {}

    def advance_state(self, budget: ExpressionBudget | None = None) -> Sequence[Step]:
        """Consume the context's current batch, and return the steps whose findings it revised.

        Raises `BudgetExceededError` if it suspends `budget`; roll back or discard the state then.
        """
        context, log = self._context, self._context.log
        if self.error_result:
            return ()
        context.budget = budget
        try:
            selection = self.rule.select_steps(context)
            if not (selection.steps or log.is_recording):
                return ()
            for step in selection.steps:
                index = context.get_trace_index(step)
                log.append_item(log.get_or_create(self._steps_by_trace_index, index, list), step)
            is_satisfied = self.rule.traits.is_trivially_satisfied
            if is_satisfied and not log.is_recording and is_satisfied(context, selection):
                return ()
            if self._revisable_state:
                return self._revisable_state.add_steps(context, selection)
            for finding in self._state.evaluate_steps(context, selection):
                log.get_or_create(self._findings_by_step_id, id(finding.step), list).append(finding)
        except ReplayRequiredError:
            raise
        except BudgetExceededError:
            assert budget is not None
            if budget.is_suspended:
                raise
            log.set_attribute(self, "error_result", build_timeout_result(self.rule, budget))
        except Exception as error:  # noqa: BLE001 - an error in one rule must not affect the others
            log.set_attribute(self, "error_result", build_error_result(self.rule, error))
        finally:
            context.budget = None
        return ()

    def applies_to_trace(self, trace: Trajectory) -> bool:
        matcher = self.rule.trace_matcher
        return matcher is None or matches_any_service(trace, matcher)

    def get_findings(self, step: Step) -> Sequence[Finding]:
        if self._revisable_state is None:
            return self._findings_by_step_id.get(id(step), ())
        finding = self._revisable_state.find_violation(self._context, step)
        return (finding,) if finding else ()

    def resolve_result(self, trace_index: int, steps: Iterable[Step] | None = None) -> Result:
        """Return the result of the trace at `trace_index`, or of only its `steps`."""
        rule = self.rule
        if not self.applies_to_trace(self._context.traces[trace_index]):
            return rule.not_triggered_result
        if self.error_result:
            return self.error_result
        if (steps := steps or self._steps_by_trace_index.get(trace_index)) is None:
            return rule.empty_selection_result
        try:
            return resolve_verdict(rule, self._context, trace_index, self._iter_findings(steps))
        except Exception as error:  # noqa: BLE001 - an error in one rule must not affect the others
            return build_error_result(rule, error)

    def _iter_findings(self, steps: Iterable[Step]) -> Iterator[Finding]:
        for step in steps:
            yield from self.get_findings(step)
