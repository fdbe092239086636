"""Derives the typed fields of a `Rule` from its spec, so that no other package reads syntax."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from spanwarden.rules.expressions.patterns import TraceMatcher, is_glob
from spanwarden.rules.loading.compiler import RuleCompiler
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.selectors import Selection
from spanwarden.rules.matching.service_scope import select_service_steps
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import AlertRate, ArgumentLink, Rule
from spanwarden.rules.spec import AppliesTo, DerivedMaximumSpec, RuleSpec, to_list
from spanwarden.rules.verbs import Verb
from spanwarden.traces.model import HISTORY_KEY_PREFIXES
from spanwarden.util.durations import parse_seconds
from spanwarden.util.yaml_document import YamlDocument

_ATTRIBUTE_ACCESS = re.compile(
    r"""\battrs\s*\[\s*["']([\w.-]+)["']\s*\]|(?:^|[(&|!])\s*["']([\w.-]+)["']\s*in\s+attrs\b(?!\s*[.\[])"""
    r"|\battrs\b"
)
_ARGUMENT_PATH = re.compile(r"\s*args\.(\w+)\s*")


def build_rule(compiler: RuleCompiler, verb: Verb, version: str, document: YamlDocument) -> Rule:
    """Return the `Rule` for the `verb` that `compiler` compiled from a rule in `document`."""
    spec, traits = compiler.spec, verb.traits
    fields = frozenset(field for expression in compiler.expressions for field in expression.fields)
    if any(
        _may_read_history(each.source) for each in compiler.expressions if "attrs" in each.fields
    ):
        fields |= {"attrs.history"}
    required_patterns = traits.required_selector.patterns if traits.required_selector else ()
    pass_result = Result(spec.id, "pass", spec.severity, version, shadow=spec.mode == "shadow")
    not_triggered_result = replace(pass_result, verdict="not_triggered")
    subject, matcher = verb.subject, build_trace_matcher(spec.applies_to)
    select_steps: Callable[[EvaluationContext], Selection] = (
        subject.select_successful_steps if traits.selects_successful_steps else subject.select_steps
    )
    if matcher:
        select_steps = partial(select_service_steps, select_steps, subject, matcher)
    return Rule(
        id=spec.id,
        version=version,
        severity=spec.severity,
        scope=spec.scope,
        mode=spec.mode,
        description=spec.description,
        runbook=spec.runbook,
        alert_rate=AlertRate(rate.above, parse_seconds(rate.over))
        if (rate := spec.alert_rate)
        else None,
        trace_matcher=matcher,
        window_seconds=parse_seconds(spec.window) if spec.scope != "trace" else None,
        verb=verb,
        traits=traits,
        select_steps=select_steps,
        selectors=tuple(compiler.selectors),
        selectors_by_key=compiler.selectors_by_key,
        fields=fields,
        required_evidence=_derive_required_evidence(compiler, fields),
        forbidden_tools=tuple(_iter_forbidden_tools(compiler)),
        required_tools=tuple(
            name
            for pattern in required_patterns
            if pattern.tools
            for name in pattern.tools.patterns
        ),
        argument_links=tuple(_iter_argument_links(spec)) if spec.require else (),
        spec=spec,
        source_document=document,
        key_path=compiler.key_path,
        warnings=tuple(compiler.warnings),
        tool_names=tuple(name for each in compiler.selectors for name in each.tools.patterns),
        pass_result=pass_result,
        not_triggered_result=not_triggered_result,
        empty_selection_result=pass_result if traits.passes_without_steps else not_triggered_result,
    )


def build_trace_matcher(applies_to: AppliesTo | None) -> TraceMatcher | None:
    return TraceMatcher(applies_to.service, applies_to.environment) if applies_to else None


def _may_read_history(source: str) -> bool:
    """Return whether the expression `source` uses `attrs` with a history key, or any key."""
    keys = map("".join, _ATTRIBUTE_ACCESS.findall(source))
    return any(not key or key.startswith(HISTORY_KEY_PREFIXES) for key in keys)


def _derive_required_evidence(compiler: RuleCompiler, fields: frozenset[str]) -> frozenset[str]:
    spec = compiler.spec
    kinds = {kind for selector in compiler.selectors for kind in selector.kinds}
    compares_arguments = spec.repeat or spec.validate_ or spec.ground or spec.leak
    reads_text = spec.ground or spec.same_result or fields & {"text", "result"}
    same = spec.max.same if isinstance(spec.max, DerivedMaximumSpec) else spec.same
    is_required_by_gap = {
        "tool_names": "tool" in kinds,
        "arguments": compares_arguments or "args" in fields or isinstance(same, str | list),
        "results": "tool" in kinds and reads_text,
        "messages": kinds & {"user", "answer"},
        "tokens": fields & {"input_tokens", "output_tokens", "cost"},
        "definitions": spec.schema_ == "declared",
        "conversation_id": spec.scope == "session",
    }
    return frozenset(gap for gap, is_required in is_required_by_gap.items() if is_required)


def _iter_forbidden_tools(compiler: RuleCompiler) -> Iterator[str]:
    spec = compiler.spec
    if spec.after or spec.after_failed or spec.except_:
        return
    for item in spec.forbid if isinstance(spec.forbid, list) else [spec.forbid]:
        if isinstance(item, str) and item not in compiler.groups and not is_glob(item):
            yield item


def _iter_argument_links(spec: RuleSpec) -> Iterator[ArgumentLink]:
    """Yield the entries of `spec.same` in which both sides are plain argument names."""
    if not isinstance(spec.same, dict):
        yield from (ArgumentLink(name, name) for name in to_list(spec.same or []))
        return
    for sources in spec.same.items():
        later, earlier = map(_ARGUMENT_PATH.fullmatch, sources)
        if later and earlier:
            subject, required = (later, earlier) if spec.before else (earlier, later)
            yield ArgumentLink(subject[1], required[1])
