"""Builds recorded conversations, promotes them, and scores scripted agents in process."""

import itertools
import json

from spanwarden.generation.case_builder import AnonymizationOptions, build_case
from spanwarden.generation.violation_groups import ViolationGrouper
from spanwarden.replay.cases.criteria import AttemptConversation
from spanwarden.replay.cases.files import compile_rule_document, load_case
from spanwarden.replay.execution.attempt import AgentConfig, create_span_buffer
from spanwarden.replay.execution.scoring import AttemptFailure, score_attempt
from spanwarden.rules.evaluation.evaluator import evaluate_session
from spanwarden.traces.model import Step, Trajectory

_clock = itertools.count(10**18, 10**7)


def build_trace(text, *calls, answer="Done.", service="shop", user_id="u-1", **fields):
    """Return a turn with `calls`, each a tool, its arguments and a result or an exception."""

    def build_step(kind, **step_fields):
        return Step(kind, next(_clock), next(_clock), **step_fields)

    start = next(_clock)
    user_messages = [build_step("user", text=text)] if text else []
    model_calls = [build_step("model")]
    steps = [
        build_step("tool", name=tool, args=args, text=str(result), ok=False)
        if isinstance(result, Exception)
        else build_step("tool", name=tool, args=args, text=json.dumps(result))
        for tool, args, result in calls
    ]
    answers = [build_step("answer", text=answer)]
    return Trajectory(
        f"{start:032x}",
        Step("run", start, next(_clock)),
        calls=steps,
        model_calls=model_calls,
        user_messages=user_messages,
        answers=answers,
        service=service,
        session_id=f"session-of-{user_id}",
        user_id=user_id,
        **fields,
    )


def build_case_file(session, rule, other_traces=(), **tables):
    """Return the case file for the violation of `rule` in the last trace of `session`."""
    rules = compile_rule_document({"rules": [{"id": "rule", **rule}], **tables})
    results = evaluate_session(session, rules)[-1]
    assert results[0].verdict == "fail"
    grouper = ViolationGrouper()
    grouper.add_violation(session[-1], rules, results, results[0])
    (group,) = grouper.rank_groups()
    return build_case(group, session, lambda *_: other_traces, AnonymizationOptions())


def promote_session(directory, session, rule, other_traces=(), **tables):
    """Write and load the result of `build_case_file`."""
    case_file = build_case_file(session, rule, other_traces, **tables)
    (path := directory / "generated.case.yaml").write_text(case_file.text)
    return load_case(path)


def create_registry(loaded):
    return create_span_buffer(AgentConfig(["unused"]), loaded).stub_registry


def run_agent(loaded, calls_by_turn, answer="Done."):
    """Return the outcome of an agent that makes `calls_by_turn`, and calls nothing afterwards."""
    registry, traces, turns = create_registry(loaded), [], loaded.case.user_turns
    for text, calls in itertools.zip_longest(turns, calls_by_turn, fillvalue=()):
        served_calls = []
        for tool, args, *_ in calls:
            if stub := registry.resolve_stub(tool, args):
                result = stub.result if stub.error is None else OSError(stub.error)
                served_calls.append((tool, args, result))
        traces.append(build_trace(text, *served_calls, answer=answer))
    turn_indexes = {trace.trace_id: index for index, trace in enumerate(traces)}
    conversation = AttemptConversation(turns, [answer] * len(turns), traces, turn_indexes)
    failures = [AttemptFailure("inconclusive", hint) for hint in registry.unmatched_call_hints]
    return score_attempt(loaded, conversation, failures, 0).outcome
