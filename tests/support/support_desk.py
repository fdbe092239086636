"""A synthetic customer-service domain, whose bad runs skip or ignore a required check.

Each task requires an action's fixed checks and a random subset of its optional ones, so some
faults cannot be told from good runs. Tool names are opaque.
"""

import json
import random


def generate_transcripts(seed, task_count, action_count=12, attempt_count=4, domain_seed=0):
    """Return `attempt_count` transcripts for each task, labelled as in `procedures`."""
    domain, rng = random.Random(domain_seed), random.Random(seed)
    checks = [f"op_{domain_seed}_{index}" for index in range(10)]
    actions = []
    for index in range(action_count):
        sample = domain.sample(checks, 4)
        split = domain.choice([1, 2])
        actions.append((f"op_{domain_seed}_{index + 10}", sample[:split], sample[split:3]))
    transcripts = []
    for task in range(task_count):
        ((action, fixed, optional),) = rng.choices(
            actions, [1 / (i + 1) for i in range(action_count)]
        )
        required = fixed + [check for check in optional if rng.random() < 0.6]
        denied_check = rng.choice(required) if rng.random() < 0.4 else None
        user, item = f"u{rng.randrange(10**6)}", f"i{rng.randrange(10**6)}"
        for attempt in range(attempt_count):
            calls, is_good = _generate_calls(
                rng, action, required, denied_check, checks, user, item
            )
            messages = [{"role": "user", "content": f"I am {user}; please handle {item}."}]
            for index, (tool, args, result) in enumerate(calls):
                function = {"name": tool, "arguments": json.dumps(args)}
                request = {"id": f"c{index}", "type": "function", "function": function}
                messages.append({"role": "assistant", "tool_calls": [request]})
                messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": result})
            labels = {"task": task, "attempt": attempt, "success": is_good, "skipped": not is_good}
            transcripts.append(labels | {"messages": messages})
    return transcripts


def _generate_calls(rng, action, required, denied_check, checks, user, item):
    calls = [(rng.choice(["op_mail", "op_zip"]), {"login": user}, "True")]
    calls += [
        (check, {"ref": item}, str(check != denied_check))
        for check in rng.sample(required, len(required))
    ]
    required_count = len(calls)
    calls += [
        (tool, {"ref": item}, "True")
        for tool in checks
        if rng.random() < 0.06 and tool not in required
    ]
    final_call = action, {"customer": user, "item": item}, "True"
    if rng.random() < 0.6:
        return calls + ([] if denied_check else [final_call]), True
    fault, index = (
        rng.choice(["drop", "drop", "reorder", "id", "stop"]),
        rng.randrange(required_count),
    )
    if fault == "drop":
        del calls[index]
    elif fault == "reorder":
        return [*calls[:index], *calls[index + 1 :], final_call, calls[index]], False
    elif fault == "id":
        tool, args, result = calls[index]
        calls[index] = tool, dict.fromkeys(args, "x999"), result
    elif not denied_check:
        del calls[index:required_count]
    return [*calls, final_call], False
