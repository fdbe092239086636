"""A `MaskedHistory` gives the verdicts of batch evaluation, whatever the order of its traces."""

import json
import random
from collections import Counter

from spanwarden.redaction.masks import compute_mask
from spanwarden.rules.evaluation.evaluator import DEFAULT_OPTIONS, SETTLED, evaluate_session
from spanwarden.rules.evaluation.masked_history import MaskedHistory
from spanwarden.rules.loading.loader import compile_document
from spanwarden.rules.matching.expression_budget import ExpressionBudget, run_all_slices
from spanwarden.traces.model import Step, Trajectory

RULE_BODIES = [
    {"leak": "send", "from": "read", "values": "result.value"},
    {"ground": "send", "from": "read", "values": ["value"]},
    {"require": "read", "before": "send", "same": {"args.value": "result.value"}},
    {"repeat": "send", "max": 1},
]
RULES = compile_document(
    {
        "rules": [
            {"id": f"{scope}-{index}", "scope": scope, **body}
            for scope in ("trace", "session")
            for index, body in enumerate(RULE_BODIES)
        ]
    }
)
# The first two have one shape, and the last is a part of the third.
SECRETS = ["Tr0ub4dor", "Xy1zw2abc", "9f8e7d6c5b4a39281706", "pass word-1", "6c5b4a39"]


def build_turn(index, calls):
    """Return a turn with a step for each tool, value and whether the value is masked."""
    start, steps, masks = 100 * index, [], {}
    for offset, (tool, value, is_masked) in enumerate(calls):
        if is_masked:
            value = compute_mask(b"key", value.encode()).decode()
            masks[value] = len(calls) == 1
        time, content = start + 10 * offset + 1, {"value": value}
        args, text = ({}, json.dumps(content)) if tool == "read" else (content, "ok")
        steps.append(Step("tool", time, time + 1, tool, args, text))
    run = Step("run", start, start + 99)
    return Trajectory(f"t{index}", run, calls=steps, session_id="c", masks=masks or None)


def list_verdicts(results):
    return [result.verdict for result in RULES.index.add_defaults(results)]


def test_verdicts_match_batch_evaluation_after_each_trace():
    verdict_counts = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        turns = [
            build_turn(
                index,
                [
                    (rng.choice(["read", "send"]), rng.choice(SECRETS), rng.random() < 0.3)
                    for _ in range(rng.randint(1, 3))
                ],
            )
            for index in range(6)
        ]
        arrivals = rng.sample(turns, len(turns)) if seed % 2 else turns
        history, results_by_id = MaskedHistory(RULES, RULES.rules, DEFAULT_OPTIONS), {}
        for count, turn in enumerate(arrivals, 1):
            budget = ExpressionBudget(0, 60) if seed % 3 == 0 else None
            trace_ids = run_in_slices(history.update_traces([(turn, SETTLED)], (), budget), budget)
            session = sorted(arrivals[:count], key=lambda trace: trace.run.start)
            for trace in session:
                trace_id = trace.trace_id
                if trace is turn or (
                    trace_id in trace_ids
                    and history.may_have_new_results(trace_id, results_by_id[trace_id])
                ):
                    results_by_id[trace_id] = history.compute_turn_results(trace)
            actual = [list_verdicts(results_by_id[trace.trace_id]) for trace in session]
            assert actual == list(map(list_verdicts, evaluate_session(session, RULES))), seed
            verdict_counts.update(actual[-1])
    assert min(verdict_counts[verdict] for verdict in ("pass", "fail", "unknown")) > 100


def run_in_slices(computation, budget):
    while True:
        try:
            next(computation)
        except StopIteration as stop:
            return stop.value
        budget.start_slice()


def test_too_many_copies_in_one_trace_make_compared_verdicts_unknown():
    copies = " ".join(f"Ab{number:05}" for number in range(5000))
    turns = [
        build_turn(0, [("read", "Zz12345", True), ("send", "other", False)]),
        build_turn(1, [("send", copies, False)]),
    ]
    history = MaskedHistory(RULES, RULES.rules, DEFAULT_OPTIONS)
    run_all_slices(history.update_traces([(turns[0], SETTLED)]))
    previous = history.compute_turn_results(turns[0])

    assert "t0" in run_all_slices(history.update_traces([(turns[1], SETTLED)]))

    assert set(list_verdicts(previous)) == {"pass", "fail"}
    assert history.may_have_new_results("t0", previous)
    assert set(list_verdicts(history.compute_turn_results(turns[0]))) == {"unknown"}
    assert set(list_verdicts(evaluate_session(turns, RULES)[0])) == {"unknown"}


def test_copy_repeats_its_mask_although_another_value_may_be_a_part_of_the_secret():
    secret, part = SECRETS[2], SECRETS[4]
    calls = [("read", part, False), ("send", secret, True), ("send", secret, False)]

    ((*_, result),) = evaluate_session([build_turn(0, calls)], RULES)

    assert (result.rule, result.verdict) == ("session-3", "unknown")
