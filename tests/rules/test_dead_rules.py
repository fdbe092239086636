"""Tests the lint warnings for rules that cannot fire or cannot be met."""

import itertools
import random

import pytest

from spanwarden.rules.expressions.cel import CelExpression, ExpressionError
from spanwarden.rules.expressions.satisfiability import is_satisfiable, translate_condition
from spanwarden.rules.loading.dead_rules import find_dead_conditions
from spanwarden.rules.loading.loader import compile_document
from spanwarden.rules.testing.lint import lint_rule_files
from tests.rules import oracle
from tests.rules.builders import build_ruleset
from tests.rules.generators import FORMS, generate_rule, generate_session
from tests.rules.test_examples import RULE_PACKS


def list_warnings(rule_text):
    (rule,) = build_ruleset(rule_text, groups={"nothing": []}).rules
    return [issue.message for issue in find_dead_conditions(rule)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("forbid: a, after: {tool: a, where: '!ok'}", "never fire; use `after_failed`"),
        ("require: a, after: {where: 'args.n > 1 && ok == false'}", "use `after_failed`"),
        ("forbid: a, after_failed: {tool: a, where: ok}", "never fire; use `after`"),
        ("forbid: a, after_failed: {kind: approval}", "no failed step"),
        ("require: {tool: a, where: '!ok'}", "can never be met"),
        ("limit: a, max: 1, since: {where: '!ok'}", "has no effect"),
        ("limit: a, max: {from: {where: '!ok'}, value: result.n}", "never fire"),
        ("forbid: {where: 'false'}", "can match no step"),
        ("forbid: {where: '1 + 1 == 3'}", "can match no step"),
        ("forbid: {where: 'args.n > 100 && args.n < 50'}", "can match no step"),
        ("""forbid: {where: 'args.s == "a" && args.s in ["b", "c"]'}""", "can match no step"),
        ("forbid: {where: 'args.a != args.a'}", "can match no step"),
        ("""forbid: {where: 'text.contains("x") && !text.contains("x")'}""", "can match no step"),
        ("""forbid: {where: 'ok == "false"'}""", "can match no step"),
        ("forbid: {where: 'size(args.items) < 0'}", "can match no step"),
        ("""forbid: {tool: read_*, where: 'tool == "write"'}""", "can match no step"),
        ("require: a, before: nothing", "never fire"),
        ("forbid: [read_a, read_b], except: read_*", "covers every step"),
        ("forbid: read_*, except: '*'", "covers every step"),
        ("forbid: {where: 'args.n > 9'}, except: {where: 'args.n > 5'}", "covers every step"),
        ("forbid: a, after: b, since: [b, c]", "resets at every step"),
        ("limit: {kind: user}, max: 1, since: {kind: user}", "resets at every step"),
        ("forbid: a, after: {kind: run}", "use `scope: session`"),
        ("limit: {kind: run}, max: 1", "at most 1"),
        ("limit: [a, b], distinct: tool, max: 2", "at most 2"),
        ("limit: a, distinct: args.id, per: args.id, max: 1", "at most 1"),
        ("limit: a, sum: '0', max: 0", "at most 0"),
        ("validate: a, schema: {}", "accepts any arguments"),
        ("forbid: a, after: b, within: 0s", "is zero"),
        ("limit: a, max: 1, scope: user, window: 0s", "is zero"),
        ("limit: a, max: 1, scope: session, within: 7d", "lengthen `window`"),
        ("require: {kind: approval}, before: a", "add `where: approved`"),
    ],
)
def test_dead_rule_has_one_warning(rule, expected):
    (warning,) = list_warnings(rule)

    assert expected in warning


@pytest.mark.parametrize(
    "rule",
    [
        "forbid: {tool: a, where: '!ok'}",
        "forbid: a, after: {where: '!ok || args.force'}",
        "forbid: a, after: {where: '!result.ok'}",
        "forbid: a, after: {kind: approval, where: '!approved'}",
        "forbid: {where: 'args.n > 1 && args.n < 2'}",
        "forbid: {where: 'args.n > 1 ? false : true'}",
        "forbid: {where: 'args.items.exists(x, x > 1) && args.items.exists(x, x < 1)'}",
        """forbid: {where: 'args.s == "a && !ok" // && false'}""",
        "forbid: read_*, except: read_public",
        "forbid: '*', except: {agent: admin}",
        "limit: a, max: 3, since: a",
        "limit: {kind: run}, max: 1, scope: session",
        "limit: [a, b], distinct: tool, max: 1",
        "validate: a, schema: {}, closed: true",
    ],
)
def test_live_rule_has_no_warning(rule):
    assert list_warnings(rule) == []


def test_example_packs_have_no_warnings():
    assert lint_rule_files(RULE_PACKS).warnings == []


def test_lint_reports_line_and_hint(cli, tmp_path):
    rule = "rules:\n- id: a\n  forbid: x\n  after: {tool: x, where: '!ok'}\n"
    (tmp_path / "r.yaml").write_text(rule)

    output = cli("rules", "lint", "r.yaml")

    assert "r.yaml:4: rule a: after: matches only failed steps" in output.stderr
    assert "1 rule, no errors, 1 warning" in output.stdout
    cli("rules", "lint", "r.yaml", "--strict", status=1)


def test_satisfiability_agrees_with_cel_on_random_conditions():
    rng = random.Random(0)
    values = [-1, 0, 0.5, 1, 1.5, 2, 3, "", "a", "b", True, False, None]

    def generate_condition(depth):
        if depth == 0:
            comparison = rng.choice(["< 1", "<= 0", "> 1", ">= 2", "== 1", "!= 1", "== 'a'"])
            return rng.choice([f"x {comparison}"] * 5 + ["ok", "!ok", "x in [0, 'a']", "x != null"])
        first, second = generate_condition(depth - 1), generate_condition(depth - 1)
        return f"{rng.choice(['', '', '!'])}({first} {rng.choice(['&&', '&&', '||'])} {second})"

    def is_true(expression, x, ok):
        try:
            return expression.compute_value({"x": x, "ok": ok})
        except ExpressionError:
            return False

    outcomes = []
    for _ in range(120):
        expression = CelExpression(source := generate_condition(2), ["x", "ok"])
        assignments = itertools.product(values, [True, False])
        outcomes.append(any(is_true(expression, *assignment) for assignment in assignments))

        assert is_satisfiable(translate_condition(source)) == outcomes[-1], source
    assert outcomes.count(False) > 10


def test_generated_rule_reported_as_dead_never_fails_in_oracle():
    rng, dead_count = random.Random(0), 0
    for form in FORMS * 25:
        rule = generate_rule(rng, form)
        (compiled,) = compile_document({"rules": [rule]}).rules
        if any("never fire" in issue.message for issue in find_dead_conditions(compiled)):
            dead_count += 1
            for session in (generate_session(rng) for _ in range(30)):
                # Rounded start times can make a step precede one that ended before it.
                if all(call.start % oracle.MS for trace in session for call in trace.calls):
                    assert "fail" not in oracle.compute_verdicts(rule, session), rule

    assert dead_count > 5
