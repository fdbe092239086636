import json
import random
import re

import pytest
import yaml

from spanwarden.analysis.suggestions.preconditions import mine_preconditions
from spanwarden.analysis.suggestions.report import suggest_rules
from spanwarden.analysis.suggestions.runs import RunSampler
from spanwarden.analysis.suggestions.validation import evaluate_candidates
from spanwarden.analysis.suggestions.violation_rates import estimate_violation_rates
from spanwarden.errors import InputError
from spanwarden.rules.evaluation.batch import evaluate_trajectories
from spanwarden.rules.loading.loader import compile_document, load_rules
from spanwarden.rules.tasks import TraceExpression
from spanwarden.traces.model import NestedService, Step, Trajectory
from tests.support.procedures import measure_flag_rates, parse_transcripts
from tests.support.support_desk import generate_transcripts


def build_trace(index, *calls, good=True, turn=0, message=None, **fields):
    """Return a trace of `calls`, each a tool, its arguments and optionally its result."""
    start = turn * 1000
    steps = [
        Step("tool", start + 10 * i + 5, start + 10 * i + 9, tool, args, json.dumps(*rest or [{}]))
        for i, (tool, args, *rest) in enumerate(calls)
    ]
    return Trajectory(
        f"{index:016x}{turn:016x}",
        Step("run", start, start + 999),
        calls=steps,
        user_messages=[Step("user", start, start + 1, text=message or f"task {index}")],
        labels={"good": good} | fields.pop("labels", {}),
        **fields,
    )


def build_sampler(traces, success=None, tables=None, **options):
    ruleset = compile_document({"rules": []} | (tables or {}))
    sampler = RunSampler(
        ruleset, success and TraceExpression(success, is_condition=True), **options
    )
    for trace in traces:
        sampler.add_trajectory(trace)
    return sampler


def generate_rule_file(traces, success=None, **options):
    return suggest_rules(build_sampler(traces, success, **options)).format_rule_file()


def suggest_definitions(traces, success=None, **options):
    rules = yaml.safe_load(generate_rule_file(traces, success, **options))["rules"]
    assert {rule.pop("severity") for rule in rules} == {"warning"}
    return {rule.pop("id"): rule for rule in rules}


def test_preconditions_span_turns_and_implied_rule_is_dropped():
    traces = []
    for index in range(60):
        order = {"order_id": f"o{index}x"}
        turns = [("verify", {"pin": index}), ("read", order), ("refund", order)]
        for turn, call in enumerate(turns):
            if (index, turn) != (7, 1):
                traces.append(build_trace(index, call, turn=turn, session_id=f"s{index}"))

    rules, text = suggest_definitions(traces), generate_rule_file(traces)

    assert {key: rule for key, rule in rules.items() if "require" in rule} == {
        "verify-before-read": {"scope": "session", "require": "verify", "before": "read"},
        "read-before-refund": {
            "scope": "session",
            "require": "read",
            "before": "refund",
            "same": "order_id",
        },
    }
    assert "Flags 1 of 60 runs" in text
    assert f"Example: trace {7:016x}{2:016x}" in text


def test_argument_rules_cover_ids_enumerations_and_limits_without_quoting_secrets():
    traces = []
    for index in range(100):
        order = {"order_id": f"o{index}x"}
        options = {"method": ["card", "cash"][index % 2], "password": ["hunter", "owl"][index % 2]}
        calls = ("a", order), ("b", order | options)
        traces.append(build_trace(index, *calls, message=f"order o{index}x"))

    rules = suggest_definitions(traces)

    assert rules["b-once-per-order-id"] == {"limit": "b", "per": "args.order_id", "max": 1}
    assert "a-once-per-order-id" not in rules
    assert rules["grounded-order-id"]["ground"] == ["a", "b"]
    assert '["card", "cash"]' in rules["known-method-in-b"]["forbid"]["where"]
    assert "hunter" not in str(rules)


@pytest.mark.parametrize(
    ("good_results", "bad_result", "key", "condition"),
    [
        ([True], False, "require", 'text.startsWith("true")'),
        ([[True, 3], [True, 4]], [False, 3], "require", 'text.startsWith("[true")'),
        ([{"status": "open"}], {"status": "closed"}, "require", 'result.status == "open"'),
        ([{"funds": 50}, {"funds": 90}], {"funds": 9}, "holds", "result.funds >= step.args.amount"),
    ],
)
def test_success_finds_condition_on_earlier_result(good_results, bad_result, key, condition):
    traces = []
    for index in range(120):
        result = good_results[index % len(good_results)] if index % 3 else bad_result
        calls = ("a", {}, result), ("b", {"amount": 50})
        traces.append(build_trace(index, *calls, good=bool(index % 3)))

    (rule,) = suggest_definitions(traces, "labels.good").values()

    assert condition in str(rule[key])


def test_success_finds_alternatives_and_renamed_argument():
    traces = []
    for index in range(120):
        is_good = bool(index % 3)
        lookup = ["mail", "zip"][index % 2], {"login": index if is_good else -1}
        traces.append(build_trace(index, lookup, ("pay", {"payer": index}), good=is_good))

    assert suggest_definitions(traces, "labels.good") == {
        "mail-or-zip-before-pay": {
            "require": ["mail", "zip"],
            "before": "pay",
            "same": {"args.payer": "args.login"},
        }
    }


def test_rule_that_held_out_runs_refute_is_dropped():
    traces = [build_trace(index, ("a", {}), ("b", {})) for index in range(60)]
    (sample,) = build_sampler(traces).build_samples()
    assert "a-before-b" in suggest_definitions(traces)

    for run in sample.runs:
        if run.is_held_out:
            del run.traces[0].calls[0]

    assert "a-before-b" not in suggest_definitions(traces)


def test_suggestions_generalize_to_new_tasks():
    training, test = (parse_transcripts(generate_transcripts(seed, 600, 20, 1)) for seed in (1, 2))

    rules = compile_document(yaml.safe_load(generate_rule_file(training, "labels.success")))

    recall, false_positive_rate = measure_flag_rates(test, rules)
    assert recall >= 0.55
    assert false_positive_rate <= 0.02


def test_grounded_id_covers_a_tool_to_which_a_good_run_passed_a_wrong_id():
    traces = []
    for index in range(200):
        user = f"user_{index % 6}"
        calls = ("a", {"user": user}), ("b", {"user": "unknown" if index < 4 else user})
        traces.append(build_trace(index, *calls, message=f"Task {index}: I am {user}"))

    assert suggest_definitions(traces)["grounded-user"]["ground"] == ["a", "b"]


@pytest.mark.parametrize("task_source", ["message", "label"])
def test_attempts_at_one_task_are_not_independent_evidence(task_source):
    def estimate_rare_tool_rate(task_count):
        traces = []
        for index in range(600):
            is_good, is_rare = bool(index % 4), index < 60
            task = index % task_count if is_rare else index
            identity = {"message": f"task {task}"}
            if task_source == "label":
                identity = {"labels": {"task_id": task}}
            tools = ["check", "rare"] if is_rare else ["login", "common"]
            calls = [(tool, {}) for tool in tools[not is_good :]]
            traces.append(build_trace(index, *calls, good=is_good, **identity))
        sampler = build_sampler(traces, "labels.good")
        (sample,) = sampler.build_samples()
        candidates = evaluate_candidates(mine_preconditions(sample.runs, True), sample, {})
        rates = estimate_violation_rates(candidates, sample.runs)
        return next(
            rate for each, rate in rates.items() if each.candidate.name == "check before rare"
        )

    assert estimate_rare_tool_rate(1) > 5 * estimate_rare_tool_rate(59)


def test_rules_without_success_flag_few_runs_together():
    traces = []
    for index in range(400):
        pair = index % 10
        calls = [(f"a{pair}", {}), (f"b{pair}", {})]
        traces.append(build_trace(index, *calls[index >= 360 :]))

    text = generate_rule_file(traces)

    assert "-before-" in text
    assert int(re.search(r"Together the rules flag (\d+) of 400", text)[1]) <= 8


def test_violated_policy_is_preferred_to_an_incidental_order():
    traces = []
    for index in range(40):
        tools = ["verify", "refund", "notify"][index < 2 : 2 + index % 2]
        traces.append(build_trace(index, *[(tool, {}) for tool in tools]))

    assert "verify-before-refund" in suggest_definitions(traces)


def test_rules_of_one_service_do_not_flag_another():
    traces = [
        build_trace(index + offset, *[(tool, {}) for tool in tools], service=service)
        for offset, service, tools in [(0, "bank", "ab"), (100, "shop[1]", "bc"), (200, None, "cb")]
        for index in range(40)
    ]

    rules = suggest_definitions(traces)

    assert {key: rule for key, rule in rules.items() if "require" in rule} == {
        "bank-a-before-b": {"applies_to": {"service": "bank"}, "require": "a", "before": "b"},
        "shop-1-b-before-c": {
            "applies_to": {"service": "shop[[]1]"},
            "require": "b",
            "before": "c",
        },
    }
    ruleset = compile_document(yaml.safe_load(generate_rule_file(traces)))
    verdicts = {r.verdict for _, results in evaluate_trajectories(traces, ruleset) for r in results}
    assert verdicts == {"pass", "not_triggered"}


def test_services_of_one_system_are_mined_together():
    traces = [
        build_trace(index, (tool, {}), turn=turn, session_id=f"s{index}", service=service)
        for index in range(40)
        for turn, (service, tool) in enumerate([("triage", "verify"), ("support", "refund")])
    ]

    rules = suggest_definitions(traces, tables={"systems": {"shop": ["triage", "support"]}})

    assert rules["verify-before-refund"]["applies_to"] == {"service": ["support", "triage"]}
    assert not any("require" in rule for rule in suggest_definitions(traces).values())


def test_rules_apply_to_a_service_that_runs_only_inside_another():
    fields = {"service": "front", "nested_services": [NestedService("worker", None, [])]}
    traces = [build_trace(index, ("a", {}), ("b", {}), **fields) for index in range(40)]
    for trace in traces:
        trace.calls[1].services = ("worker",)

    rules = suggest_definitions(traces)

    assert rules["a-before-b"]["applies_to"] == {"service": ["front", "worker"]}


def test_sample_has_whole_conversations_in_any_input_order():
    traces = [
        build_trace(index, (tool, {}), turn=turn, session_id=f"s{index}")
        for index in range(200)
        for turn, tool in enumerate("ab")
    ]
    traces.append(build_trace(999, ("rare", {})))
    text = generate_rule_file(traces, max_runs=40)

    random.Random(0).shuffle(traces)

    assert generate_rule_file(traces, max_runs=40) == text
    assert "of 401 traces. Together the rules flag 0 of 40 runs" in text
    assert "- rare" in text


def test_suggested_rules_escape_tool_and_argument_names(tmp_path):
    names = [
        "get[",
        "*",
        "a\n- id: x",
        "[x]",
        "true",
        "0991",
        "1e3",
        "é: #",
        "a,b",
        "支付",
        "付款",
        "!a",
    ]
    traces = []
    for index in range(30):
        args = dict.fromkeys(["id", "in", "if", "a b", "package"], f"id{index}")
        result = dict.fromkeys(args, index % 2 == 0)
        traces.append(build_trace(index, *[(name, args, result) for name in names]))
    (tmp_path / "rules.yaml").write_text(generate_rule_file(traces))

    rules = load_rules(tmp_path / "rules.yaml")

    *observed, (_, new_tool_results) = evaluate_trajectories(
        [*traces, build_trace(99, ("x", {}))], rules
    )
    assert len(rules.rules) > len(names)
    assert {result.verdict for _, results in observed for result in results} == {"pass"}
    assert [result.rule for result in new_tool_results if result.verdict == "fail"] == [
        "known-tools"
    ]


@pytest.mark.parametrize(
    ("calls", "success", "message"),
    [
        ([], None, "no named tool call"),
        ([("a", {})], "labels.missing", "true for 0 and false for 0"),
        ([("a", {})], "true", "true for 20 and false for 0"),
        ([("a", {})], "labels.good", "no rule separates"),
    ],
)
def test_suggest_rules_explains_why_there_is_no_suggestion(calls, success, message):
    traces = [build_trace(index, *calls, good=bool(index % 2)) for index in range(20)]

    with pytest.raises(InputError, match=message):
        generate_rule_file(traces, success)
