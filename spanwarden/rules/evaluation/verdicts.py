"""Reduces a verb's findings to a verdict, given the settle state of the trace."""

from collections.abc import Iterable

from msgspec.structs import replace

from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.expression_budget import ExpressionBudget
from spanwarden.rules.matching.findings import Finding, PossibleViolation, Unknown, Violation
from spanwarden.rules.matching.step_fields import build_unended_run_unknown
from spanwarden.rules.matching.step_formatter import (
    build_step_reference,
    describe_step,
    mask_secrets,
)
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import Rule, RuleIndex
from spanwarden.traces.dialects.instrumentations import get_remediation

_CLOCK_SKEW_REASON = "has clock skew that may change the order of its steps; synchronize the hosts"
_EARLIER_TURNS_REASON = "has no conversation id, and an earlier turn may have met the precondition"
_NO_USER_REASON = "has no user id, which `scope: user` needs; set `user.id` on a span"
_NO_SESSION_REASON = "has no conversation id so far; set one on every span for a quicker verdict"


def resolve_verdict(
    rule: Rule, context: EvaluationContext, trace_index: int, findings: Iterable[Finding]
) -> Result:
    """Return the result for the trace at `trace_index`. The first settled violation fails it."""
    possible_violation: PossibleViolation | None = None
    unsettled: tuple[float, Violation] | None = None
    violations: list[Violation] = []
    trace = context.traces[trace_index]
    if trace.has_uncertain_order and not (rule.traits.is_single_step or rule.traits.ignores_order):
        findings = [PossibleViolation(trace.run, Unknown(trace.run, _CLOCK_SKEW_REASON))]
    if rule.scope == "user" and trace.user_id is None:
        findings = [PossibleViolation(trace.run, Unknown(trace.run, _NO_USER_REASON))]
    for finding in findings:
        if isinstance(finding, PossibleViolation):
            possible_violation = possible_violation or finding
        elif finding.resolvable_by == "later" and not trace.ended:
            unknown = build_unended_run_unknown(trace.run)
            possible_violation = possible_violation or PossibleViolation(finding.step, unknown)
        elif (
            finding.resolvable_by
            and rule.scope == "session"
            and _may_join_session(context, trace_index)
        ):
            unknown = Unknown(trace.run, _NO_SESSION_REASON)
            possible_violation = possible_violation or PossibleViolation(finding.step, unknown)
        elif (
            trace.may_lack_earlier_turns
            and rule.scope == "session"
            and rule.traits.is_precondition
            and not finding.ignores_earlier_turns
        ):
            gap = "dropped_attributes" if "dropped_attributes" in trace.gaps else "conversation_id"
            unknown = Unknown(trace.run, _EARLIER_TURNS_REASON, gap)
            possible_violation = possible_violation or PossibleViolation(finding.step, unknown)
        elif (arrival_time := _find_unsettled_arrival(context, trace_index, finding)) is None:
            violations.append(finding)
        elif unsettled is None or arrival_time < unsettled[0]:
            unsettled = arrival_time, finding
    if violations:
        result = _build_fail_result(rule, context, violations)
        return replace(result, waiting_since=unsettled[0]) if unsettled else result
    if unsettled:
        arrival_time, violation = unsettled
        message = violation.build_explanation().message
        return rule.build_result(
            "unknown",
            message=f"{message}, so far; waiting for spans that may be on their way",
            step=build_step_reference(context, violation.step, violation.step),
            waiting=True,
            waiting_since=arrival_time,
        )
    if possible_violation:
        return _build_unknown_result(rule, context, trace_index, possible_violation)
    return rule.pass_result


def finalize_results(
    context: EvaluationContext, trace_index: int, index: RuleIndex, results: list[Result]
) -> list[Result]:
    """Return `results` as sparse results. If the trace has unsettled steps, all but `fail` wait."""
    if not (unsettled_steps := context.get_unsettled_steps(trace_index)):
        return index.remove_defaults(results)
    earliest = min(step.arrived for step in unsettled_steps)
    return [
        replace(
            result,
            waiting=result.verdict != "fail",
            waiting_since=min(result.waiting_since or earliest, earliest),
        )
        for result in index.add_defaults(results)
    ]


def build_error_result(rule: Rule, error: Exception) -> Result:
    message = f"internal error: the rule raised {type(error).__name__}; please report this"
    return rule.build_result("unknown", message=message, internal_error=True)


def build_pending_result(rule: Rule) -> Result:
    """Return the result of `rule` while its evaluation is suspended. It is due immediately."""
    message = "the rule is still being evaluated"
    return rule.build_result("unknown", message=message, waiting=True, waiting_since=0.0)


def keep_previous_failures(results: list[Result], previous: list[Result]) -> list[Result]:
    """Return the suspended `results`, in which a `previous` failure stays and is due now."""
    failures = {result.rule: result for result in previous if result.verdict == "fail"}
    return [
        replace(failures[result.rule], waiting_since=0.0)
        if result.waiting and result.rule in failures
        else result
        for result in results
    ]


def build_timeout_result(rule: Rule, budget: ExpressionBudget) -> Result:
    message = (
        f"the expressions on this trace exceeded {budget.max_seconds:g} s of CPU time; "
        "simplify the rules that spanwarden_rule_cpu_seconds shows as slowest"
    )
    return rule.build_result("unknown", message=message)


def _may_join_session(context: EvaluationContext, trace_index: int) -> bool:
    """Return whether the trace at `trace_index` may still receive a conversation id.

    Some frameworks set the id only on the root span, which is exported last.
    """
    trace = context.traces[trace_index]
    return trace.session_id is None and not (trace.ended or context.settle_states[trace_index].idle)


def _find_unsettled_arrival(
    context: EvaluationContext, trace_index: int, violation: Violation
) -> float | None:
    """Return the arrival time whose settle window delays `violation`, or `None` if it is final."""
    if violation.resolvable_by is None:
        return None
    step, watermark = violation.step, context.settle_states[trace_index].watermark
    arrival_time = step.arrived
    if violation.resolvable_by == "later":
        arrival_time = max(arrival_time, context.traces[trace_index].run.arrived)
    if arrival_time <= watermark:
        for candidate in context.get_unsettled_steps(trace_index):
            if violation.resolvable_by == "later" or candidate.end <= step.start:
                arrival_time = max(arrival_time, candidate.arrived)
    return arrival_time if arrival_time > watermark else None


def _build_fail_result(
    rule: Rule, context: EvaluationContext, violations: list[Violation]
) -> Result:
    step, explanation = violations[0].step, violations[0].build_explanation()
    return rule.build_result(
        "fail",
        message=explanation.message,
        step=build_step_reference(context, step, step),
        related=tuple(
            build_step_reference(context, other, step) for other in explanation.related_steps
        ),
        later_violations=len(violations) - 1,
    )


def _build_unknown_result(
    rule: Rule, context: EvaluationContext, trace_index: int, finding: PossibleViolation
) -> Result:
    """Return the result for `finding` under the rule's `on_unknown`, which may make it `fail`."""
    trace, settle_state = context.traces[trace_index], context.settle_states[trace_index]
    unknown, policy = finding.unknown, rule.spec.on_unknown
    subject = describe_step(context, unknown.step, finding.step, argument_names=())
    message = f"{subject} {mask_secrets(context, unknown.reason)}"
    if unknown.gap:
        message += f"; {get_remediation(context.get_trace(unknown.step), unknown.gap)}"
    step = build_step_reference(context, finding.step, finding.step)
    # The evidence may still arrive. After the run ends, only `on_unknown: fail` waits for it.
    arrival_time = max(trace.run.arrived, finding.step.arrived)
    is_final = trace.ended and (policy != "fail" or arrival_time <= settle_state.watermark)
    is_waiting = not (is_final or settle_state.idle)
    if policy == "fail" and not is_waiting:
        return rule.build_result("fail", message=f"{message} (`on_unknown: fail`)", step=step)
    return rule.build_result(
        "unknown",
        message=message,
        step=step,
        ignored=policy == "ignore",
        waiting=is_waiting,
        waiting_since=arrival_time if is_waiting and trace.ended else None,
    )
