"""Tests the loader's errors and the fields of compiled rules and rule sets."""

import json
import subprocess
import sys
from dataclasses import FrozenInstanceError

import pytest

from spanwarden.errors import InputError
from spanwarden.rules.loading.loader import compile_document, load_rules
from tests.rules.builders import build_ruleset

INVALID_RULES = """\
rules:
  - id: one
    require: a
    befor: b
  - id: two
    forbid: {tool: a, where: argz.x > 1}
  - id: three
    limit: a
  - id: three
    forbid: {kind: answer, where: 'text.matches("(")'}
"""


def test_load_rules_lists_errors_by_line_and_rule(tmp_path):
    (tmp_path / "r.yaml").write_text(INVALID_RULES)

    with pytest.raises(InputError) as error:
        load_rules(tmp_path)

    lines = [line.partition("r.yaml:")[2] for line in str(error.value).splitlines()]
    assert lines[0] == "4: rule one: befor: unknown key; did you mean 'before'?"
    assert lines[1].startswith("6: rule two")
    assert lines[1].endswith("did you mean 'args'?")
    assert lines[2:4] == ["8: rule three: limit: needs `max`", "9: rule three: id: is used twice"]
    assert "not a valid RE2 pattern" in lines[4]


def test_load_rules_rejects_empty_file(tmp_path):
    (tmp_path / "r.yaml").write_text("")

    with pytest.raises(InputError, match="no rule here"):
        load_rules(tmp_path / "r.yaml")


def test_document_inlines_schema_and_version_depends_on_it(tmp_path):
    (tmp_path / "r.yaml").write_text("rules: [{id: a, validate: x, schema: t.json, tests: []}]")
    rulesets = []
    for key in ("a", "b"):
        tools = [{"name": "x", "input_schema": {"required": [key]}}]
        (tmp_path / "t.json").write_text(json.dumps(tools))
        rulesets.append(load_rules(tmp_path))

    assert rulesets[1].document == {"rules": [{"id": "a", "validate": "x", "schema": tools}]}
    assert rulesets[0].rules[0].version != rulesets[1].rules[0].version
    assert compile_document(rulesets[1].document).version == rulesets[1].version


def test_compile_document_rejects_file_reference(tmp_path):
    (tmp_path / "s.json").write_text("{}")
    rule = {"id": "a", "validate": "x", "schema": {"$ref": (tmp_path / "s.json").as_uri()}}

    with pytest.raises(InputError, match="not a usable JSON Schema"):
        compile_document({"rules": [rule]})


def test_simple_rules_import_no_native_engine():
    code = """import sys, spanwarden
assert "pydantic" not in sys.modules
spanwarden.load_rules({"rules": [{"id": "a", "limit": "x", "max": 1, "per": "args.id"}]})
print(sorted({"cel_expr_python", "jsonschema_rs", "re2"} & set(sys.modules)))"""

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_ruleset_and_rule_reject_assignment():
    ruleset = build_ruleset("forbid: a")

    with pytest.raises(FrozenInstanceError):
        ruleset.rules = ()
    with pytest.raises(FrozenInstanceError):
        ruleset.rules[0].severity = "warning"


def test_select_rules_equals_compiling_the_subset():
    ruleset = build_ruleset("forbid: a", "leak: a, from: b, values: result, scope: session")
    assert ruleset.session_window
    assert ruleset.overrides.has_secret_sources

    subset = ruleset.select_rules(["r0"])

    assert subset.version == build_ruleset("forbid: a").version
    assert (subset.session_window, subset.overrides.has_secret_sources) == (None, False)


@pytest.mark.parametrize(
    ("rule_yaml", "field", "expected"),
    [
        ("forbid: [a, 'b*', reads, {tool: c, where: ok}]", "forbidden_tools", ("a",)),
        ("forbid: a, after: b", "forbidden_tools", ()),
        ("require: [reads, {tool: c}, {kind: user}]", "required_tools", ("read", "c")),
        ("require: a, before: b, same: {args.x: args.y}", "argument_links", (("x", "y"),)),
        ("require: a, after: b, same: {args.x: args.y}", "argument_links", (("y", "x"),)),
    ],
)
def test_rule_exposes_typed_fields(rule_yaml, field, expected):
    (rule,) = build_ruleset(rule_yaml, groups={"reads": "read"}).rules

    assert getattr(rule, field) == expected


def test_repeat_is_not_aggregate_when_max_is_zero():
    rules = build_ruleset("limit: a, max: 0", "repeat: a, max: 0").rules

    assert [rule.traits.is_aggregate for rule in rules] == [True, False]
