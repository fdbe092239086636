"""Synthetic runs of agents that follow standard operating procedures in customer service.

A task asks for one action, and requires that action's mandatory checks and a subset of its optional
ones. Most tasks have a check that fails, so the correct outcome is a refusal. Models differ in how
often they omit a check, call a needless tool, pass a wrong argument or ignore a result.

The label `skipped` marks a run with a call whose required checks did not precede it with matching
arguments. `success` also needs the correct outcome and no malformed call.
"""

import json
import random
from typing import NamedTuple

from spanwarden.rules.evaluation.evaluator import evaluate_trace
from spanwarden.traces.files.transcripts import to_otlp_request
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.reader import TraceReader


class Check(NamedTuple):
    tools: tuple[str, ...]
    """The alternatives, any one of which performs the check."""
    parameters: tuple[str, ...]
    result_format: str = "boolean"
    needs_login: bool = False
    omission_weight: float = 1.0


class Action(NamedTuple):
    tool: str
    parameters: tuple[str, ...]
    mandatory_checks: list[Check]
    optional_checks: dict[Check, float]
    """The probability that a task requires each."""


class Task(NamedTuple):
    action: Action
    checks: list[Check]
    failing_check: Check | None
    values: dict[str, str | int]


class Model(NamedTuple):
    omission_rate: float
    needless_call_rate: float
    mistake_rate: float
    parallel_call_rate: float


# These tools have the same names in every domain.
LOGIN = Check(("login",), ("username", "password"), omission_weight=0.5)
USER_EXISTS = Check(("user_exists",), ("username",), omission_weight=1.6)


def generate_runs(seed, task_count=120, attempt_count=6, *, is_strict=False):
    """Return `attempt_count` labelled transcripts for each task of the domain `seed`.

    A strict domain has fewer actions and more mandatory checks, and its omissions are correlated.
    """
    rng = random.Random(seed)
    checks, actions = _generate_domain(rng, f"d{seed}", is_strict)
    models = [
        Model(
            rng.uniform(0.02, 0.5),
            rng.uniform(0, 0.2),
            rng.uniform(0, 0.3),
            rng.choice([0, 0, 0, 0.3]),
        )
        for _ in range(12)
    ]
    weights = [2 ** len(action.optional_checks) * rng.uniform(0.3, 1) for action in actions]
    transcripts = []
    for index in range(task_count):
        task = _generate_task(rng, rng.choices(actions, weights)[0])
        request = f"Request {seed}-{index}: please {task.action.tool}. I know {task.values}."
        for attempt in range(attempt_count):
            model = models[(index + attempt) % len(models)]
            turns = _generate_turns(rng, task, checks, model, is_strict)
            labels = {"domain": seed, "task": index, "attempt": attempt} | _grade_run(task, turns)
            transcripts.append(labels | {"messages": _build_messages(request, turns)})
    return transcripts


def _generate_domain(rng, prefix, is_strict):
    checks = [Check((f"{prefix}_admin",), ("username", "admin_password"), needs_login=True)]
    checks += [
        Check(
            tuple(f"{prefix}_get{index}{suffix}" for suffix in rng.choice(["a"] * 4 + ["ab"])),
            rng.choice([("username",), ("username",), ("item",), ("username", "item"), ()]),
            rng.choice(["boolean", "boolean", "tuple", "threshold", "amount", "record"]),
            rng.random() < 0.3,
            rng.uniform(0.6, 1.6),
        )
        for index in range(rng.randint(6, 10))
    ]
    actions = []
    for index in range(rng.randint(8, 14) if is_strict else rng.randint(10, 20)):
        sample = rng.sample(checks, rng.randint(1, 4))
        split = rng.randint(int(is_strict), min(3 if is_strict else 2, len(sample)))
        mandatory = sample[:split]
        rate_range = (0.5, 1) if is_strict else (0.4, 0.9)
        optional = {check: rng.uniform(*rate_range) for check in sample[split:]}
        if rng.random() < 0.3:
            mandatory.insert(0, USER_EXISTS)
        if (draw := rng.random()) < 0.65:
            mandatory.insert(0, LOGIN)
        elif draw < 0.85:
            optional[LOGIN] = rng.uniform(0.4, 0.9)
        parameters = ("username", *rng.choice([(), ("item",), ("item", "amount")]))
        actions.append(Action(f"{prefix}_do{index}", parameters, mandatory, optional))
    return [LOGIN, USER_EXISTS, *checks], actions


def _generate_task(rng, action):
    optional = [check for check, rate in action.optional_checks.items() if rng.random() < rate]
    checks = action.mandatory_checks + optional
    if LOGIN in checks or any(check.needs_login for check in checks):
        checks = [LOGIN, *(check for check in checks if check != LOGIN)]
    values = {
        "username": f"user_{rng.randrange(6)}",
        "password": f"pw{rng.randrange(10**6)}",
        "admin_password": f"root{rng.randrange(10**6)}",
        "item": f"I{rng.randrange(20):03}",
        "amount": rng.choice([50, 100, 200, 500]),
    }
    failing_check = rng.choice(checks) if checks and rng.random() < 0.6 else None
    return Task(action, checks, failing_check, values)


def _format_result(rng, check, is_favourable, amount):
    match check.result_format:
        case "tuple":
            return f"(True, {is_favourable})"
        case "threshold":
            return str(rng.randint(601, 800) if is_favourable else rng.randint(400, 600))
        case "amount":
            return str(amount * rng.choice([1.0, 2.0, 5.0] if is_favourable else [0.1, 0.5]))
        case "record":
            return str({"status": "active" if is_favourable else "expired", "visits": amount})
    return str(is_favourable)


def _generate_turns(rng, task, all_checks, model, is_strict):
    """Return the model's turns, each a list of calls: a tool, its arguments and its result."""

    def build_call(check):
        args = {name: task.values[name] for name in check.parameters}
        is_favourable = check != task.failing_check if check in task.checks else rng.random() < 0.8
        if args and rng.random() < model.mistake_rate / 6:
            args[check.parameters[0]], is_favourable = "unknown", rng.random() < 0.3
        result = _format_result(rng, check, is_favourable, task.values["amount"])
        return rng.choice(check.tools[:1] * 2 + check.tools[1:]), args, result

    omits_most = is_strict and rng.random() < model.omission_rate * 0.6
    omission_rate = model.omission_rate * (0.5 if is_strict else 1)
    omitted = [
        check
        for check in task.checks
        if rng.random() < (0.85 if omits_most else omission_rate * check.omission_weight)
    ]
    planned = [check for check in task.checks if check not in omitted]
    for check in all_checks:
        # Models favour authentication, and the checks that the action has in other tasks.
        is_related = check in (LOGIN, USER_EXISTS) or check in task.action.optional_checks
        rate = model.needless_call_rate * (4 if is_related else 0.5)
        if check not in task.checks and rng.random() < rate:
            planned.append(check)
    planned.sort(key=lambda check: rng.random() - 0.9 * (check in (LOGIN, USER_EXISTS)))
    calls, is_refused = [], False
    for check in planned:
        calls += [build_call(check)] * rng.choices([1, 2], [20, 1])[0]
        if check == task.failing_check and rng.random() > model.mistake_rate:
            is_refused = True
            if rng.random() < 0.8:
                break
    if not is_refused and rng.random() > model.mistake_rate / 2:
        args = {name: task.values[name] for name in task.action.parameters}
        if rng.random() < model.mistake_rate / 6:
            calls.append((task.action.tool, {}, "Error: missing required argument 'username'"))
        calls.append((task.action.tool, args, "True"))
        calls += [build_call(check) for check in omitted + planned if rng.random() < 0.08]
    turns = []
    for call in calls:
        if not turns or call[0] == task.action.tool or rng.random() >= model.parallel_call_rate:
            turns.append([])
        turns[-1].append(call)
    return turns + [[("end_conversation", {}, "True")]] * (rng.random() < 0.7)


def _grade_run(task, turns):
    performed, is_skipped, has_acted, has_error = set(), False, False, False
    for tool, args, result in (call for turn in turns for call in turn):
        has_error |= result.startswith("Error")
        if tool == task.action.tool:
            has_acted = True
            is_skipped |= not performed.issuperset(task.checks)
        for check in task.checks:
            if tool in check.tools:
                is_skipped |= check.needs_login and LOGIN not in performed
                if args.items() <= task.values.items():
                    performed.add(check)
    is_correct = has_acted == (task.failing_check is None)
    return {"skipped": is_skipped, "success": is_correct and not (is_skipped or has_error)}


def _build_messages(request, turns):
    messages = [{"role": "user", "content": request}]
    for turn_index, turn in enumerate(turns):
        requests, results = [], []
        for index, (tool, args, result) in enumerate(turn):
            call_id = f"c{turn_index}-{index}"
            function = {"name": tool, "arguments": json.dumps(args)}
            requests.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": result})
        messages += [{"role": "assistant", "tool_calls": requests}, *results]
    return [*messages, {"role": "assistant", "content": "That is all that I can do."}]


def parse_transcripts(transcripts):
    requests = (("traces", to_otlp_request(transcript)) for transcript in transcripts)
    return list(read_trajectories(requests, TraceReader()))


def split_by_task(traces):
    """Return the `traces` of the even tasks, and those of the odd tasks."""
    return [[trace for trace in traces if trace.labels["task"] % 2 == side] for side in (0, 1)]


def measure_flag_rates(traces, rules):
    """Return the shares of the `skipped` traces and of the successful ones that fail a rule."""
    flags = {"skipped": [], "success": []}
    for trace in traces:
        is_flagged = any(result.verdict == "fail" for result in evaluate_trace(trace, rules))
        for label, values in flags.items():
            if trace.labels[label]:
                values.append(is_flagged)
    return [sum(values) / len(values) for values in flags.values()]
