"""Computation of an attempt's outcome and score, with the rule evaluator used in production."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from spanwarden.replay.cases.criteria import (
    AttemptConversation,
    CriterionResult,
    create_unscored_result,
    evaluate_criterion,
)
from spanwarden.replay.cases.files import LoadedCase
from spanwarden.replay.cases.model import Case
from spanwarden.replay.cases.recording import get_verdicts_by_rule
from spanwarden.replay.execution.masking import anonymize_attempt
from spanwarden.replay.results.model import Attempt, AttemptOutcome, ToolCallSummary
from spanwarden.rules.evaluation.evaluator import evaluate_session
from spanwarden.rules.results import Result
from spanwarden.traces.model import Step, Trajectory

_MAX_STORED_CALLS = 100
_MAX_VALUE_LENGTH = 500
_MAX_ANSWER_LENGTH = 20_000
# An attempt with several failures gets the outcome that is listed first.
_OUTCOME_PRECEDENCE: tuple[AttemptOutcome, ...] = (
    "timed_out", "crashed", "no_spans", "inconclusive", "failed", "not_judged", "warned",
)  # fmt: skip


class AttemptFailure(NamedTuple):
    """One reason why an attempt does not pass, and the outcome that it implies."""

    outcome: AttemptOutcome
    reason: str


class JudgeCriterion(NamedTuple):
    """A criterion or behaviour that requires a judge: its unscored result and its statement."""

    result: CriterionResult
    text: str


def find_verdict_mismatches(loaded: LoadedCase) -> list[str]:
    """Re-evaluate the recording of `loaded`, and return a message for each changed verdict."""
    mismatches = []
    session_results = evaluate_session(loaded.recording, loaded.rules)
    for trace, results in zip(loaded.case.recording, session_results, strict=True):
        actual = get_verdicts_by_rule(results)
        mismatches += [
            f"{rule} was recorded as {expected} but now gives {actual.get(rule, 'no verdict')}"
            for rule, expected in trace["verdicts"].items()
            if actual.get(rule) != expected
        ]
    return mismatches


def score_recording(loaded: LoadedCase) -> Attempt:
    reasons = find_verdict_mismatches(loaded)
    return Attempt(
        outcome="failed" if reasons else "passed", score=float(not reasons), reasons=reasons
    )


def score_attempt(
    loaded: LoadedCase,
    conversation: AttemptConversation,
    execution_failures: Sequence[AttemptFailure],
    duration_seconds: float,
) -> Attempt:
    """Evaluate the rules and deterministic criteria of `loaded` on `conversation`.

    This may block, because `custom` criteria run user code.
    """
    traces = _apply_case_overrides(loaded, conversation.traces)
    rule_results = [
        result
        for trace_results in (evaluate_session(traces, loaded.rules) if traces else ())
        for result in trace_results
        if result.verdict in ("fail", "unknown")
    ]
    failures = [*execution_failures, *filter(None, map(_get_rule_failure, rule_results))]
    criterion_results = []
    if not execution_failures:
        criterion_results = [
            evaluate_criterion(criterion, conversation, loaded.path.parent)
            for criterion in loaded.case.criteria
            if criterion.semantic is None
        ]
    is_scorable = all(failure.outcome == "warned" for failure in failures)
    failures += filter(None, map(_get_criterion_failure, criterion_results))
    if all(failure.outcome == "warned" for failure in failures):
        unjudged_results = [criterion.result for criterion in list_judge_criteria(loaded.case)]
        criterion_results += unjudged_results
        failures += filter(None, map(_get_criterion_failure, unjudged_results))
    failures = _add_unconfirmed_failures(failures, criterion_results)
    model_calls = [
        step
        for trace in traces
        for step in loaded.rules.overrides.apply_to_trajectory(trace).model_calls
    ]
    tokens = [n for s in model_calls for n in (s.input_tokens, s.output_tokens) if n is not None]
    costs = [step.cost for step in model_calls if step.cost is not None]
    attempt = Attempt(
        outcome=_resolve_outcome(failures),
        score=_compute_score(criterion_results) if is_scorable else 0.0,
        reasons=_list_reasons(failures),
        answers=[answer[:_MAX_ANSWER_LENGTH] for answer in conversation.answers],
        calls=[_summarize_call(call) for call in conversation.calls[:_MAX_STORED_CALLS]],
        results=rule_results,
        criterion_results=criterion_results,
        seconds=duration_seconds,
        tokens=sum(tokens) if tokens else None,
        cost=sum(costs) if costs else None,
        models=sorted({step.name for step in model_calls if step.name}),
    )
    return anonymize_attempt(attempt, loaded, traces)


def list_judge_criteria(case: Case) -> list[JudgeCriterion]:
    """Return the semantic criteria and behaviours of `case`.

    They are judged only after every other check has passed.
    """
    criteria = [
        JudgeCriterion(create_unscored_result(criterion), criterion.semantic)
        for criterion in case.criteria
        if criterion.semantic is not None
    ]
    for kind, texts in (
        ("expected_behaviour", case.expected_behaviours),
        ("forbidden_behaviour", case.forbidden_behaviours),
    ):
        criteria += [JudgeCriterion(CriterionResult(text, kind, None), text) for text in texts]
    for criterion in criteria:
        criterion.result.reason = "not judged: it takes a model, which --judge allows"
    return criteria


def merge_judge_results(attempt: Attempt, judge_results: Sequence[CriterionResult]) -> Attempt:
    """Return `attempt` rescored, with `judge_results` in place of its unjudged results."""
    results = [*(r for r in attempt.criterion_results if not r.requires_judge), *judge_results]
    failures = [
        *filter(None, map(_get_rule_failure, attempt.results)),
        *filter(None, map(_get_criterion_failure, results)),
    ]
    failures = _add_unconfirmed_failures(failures, results)
    return msgspec.structs.replace(
        attempt,
        outcome=_resolve_outcome(failures),
        score=_compute_score(results),
        reasons=_list_reasons(failures),
        criterion_results=results,
    )


def _resolve_outcome(failures: Sequence[AttemptFailure]) -> AttemptOutcome:
    outcomes = (failure.outcome for failure in failures)
    return min(outcomes, key=_OUTCOME_PRECEDENCE.index, default="passed")


def _list_reasons(failures: Sequence[AttemptFailure]) -> list[str]:
    return list(dict.fromkeys(failure.reason for failure in failures))


def _get_rule_failure(result: Result) -> AttemptFailure | None:
    is_critical = result.severity == "critical"
    if result.opens_incident and is_critical:
        return AttemptFailure("failed", f"{result.rule}: {result.message}")
    if result.opens_incident:
        return AttemptFailure("warned", f"warning: {result.rule}: {result.message}")
    if is_critical and not result.shadow and not result.ignored:
        return AttemptFailure("inconclusive", f"{result.rule} is unknown: {result.message}")
    return None


def _get_criterion_failure(result: CriterionResult) -> AttemptFailure | None:
    if result.passed or not result.required or result.is_unconfirmed:
        return None
    outcome: AttemptOutcome = "failed"
    if result.passed is None:
        outcome = "inconclusive" if result.kind == "custom" else "not_judged"
    return AttemptFailure(outcome, f"{result.name}: {result.reason}")


def _add_unconfirmed_failures(
    failures: list[AttemptFailure], results: Sequence[CriterionResult]
) -> list[AttemptFailure]:
    """Return `failures` with the unmet `unconfirmed` criteria, unless they decide the outcome."""
    if any(failure.outcome != "warned" for failure in failures):
        return failures
    return failures + [
        AttemptFailure("inconclusive", f"{result.name}: {result.reason}")
        for result in results
        if result.required and result.is_unconfirmed
    ]


def _compute_score(results: Sequence[CriterionResult]) -> float:
    """Return the weighted mean score of `results`.

    An unscored result counts as 0 if it is required, and is excluded otherwise.
    """
    included = [result for result in results if result.required or result.passed is not None]
    total_weight = sum(result.weight for result in included)
    return sum(r.score * r.weight for r in included) / total_weight if included else 1.0


def _apply_case_overrides(loaded: LoadedCase, traces: Sequence[Trajectory]) -> list[Trajectory]:
    """Return `traces` with the `one_trace`, `service` and `environment` of the case applied.

    Otherwise a rule that applies only to production would not be evaluated in a local attempt.
    A user id, release or label that a trace lacks is taken from the recording.
    """
    case, recorded = loaded.case, loaded.recording[-1:]
    if case.one_trace and traces:
        traces = [_merge_traces(traces)]
    traces = [_fill_trace_fields(trace, recorded[0]) for trace in traces] if recorded else traces
    return [_override_source(trace, case) for trace in traces]


def _override_source(trace: Trajectory, case: Case) -> Trajectory:
    """Return `trace` in the environment of `case`, and in its service unless that one is nested."""
    is_nested = any(service.name == case.service for service in trace.nested_services)
    return msgspec.structs.replace(
        trace,
        service=trace.service if is_nested else case.service or trace.service,
        environment=case.environment or trace.environment,
        nested_services=[
            msgspec.structs.replace(service, environment=case.environment or service.environment)
            for service in trace.nested_services
        ],
    )


def _fill_trace_fields(trace: Trajectory, recorded: Trajectory) -> Trajectory:
    return msgspec.structs.replace(
        trace,
        user_id=trace.user_id or recorded.user_id,
        release=trace.release or recorded.release,
        labels=recorded.labels | trace.labels,
    )


def _merge_traces(traces: Sequence[Trajectory]) -> Trajectory:
    list_fields = {
        name: [item for trace in traces for item in getattr(trace, name)]
        for name, value in msgspec.structs.asdict(traces[-1]).items()
        if isinstance(value, list)
    }
    definitions = {k: v for trace in traces for k, v in (trace.definitions or {}).items()}
    return msgspec.structs.replace(
        traces[-1],
        run=msgspec.structs.replace(traces[-1].run, start=traces[0].run.start),
        ended=all(trace.ended for trace in traces),
        unreadable=next(filter(None, (trace.unreadable for trace in traces)), None),
        definitions=definitions or None,
        **list_fields,
    )


def _summarize_call(call: Step) -> ToolCallSummary:
    args = None if call.args is None else json.dumps(call.args, ensure_ascii=False)
    return ToolCallSummary(
        tool=call.name,
        args=args and args[:_MAX_VALUE_LENGTH],
        result=call.text and call.text[:_MAX_VALUE_LENGTH],
        ok=call.ok,
    )
