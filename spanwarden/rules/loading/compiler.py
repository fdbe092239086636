"""Compiles the spec of one rule to a verb, and records each error with its key path."""

from collections.abc import Callable
from typing import Any

from spanwarden.errors import InputError
from spanwarden.rules.expressions.json_schema import (
    CompiledSchema,
    compile_schema,
    extract_tool_definitions,
    index_schemas_by_tool,
)
from spanwarden.rules.loading.operands import OperandCompiler
from spanwarden.rules.matching.selectors import Selector, StepPattern
from spanwarden.rules.matching.step_fields import get_field_names
from spanwarden.rules.spec import DerivedMaximumSpec
from spanwarden.rules.verbs import Verb
from spanwarden.rules.verbs.derived_maximum import DerivedMaximum
from spanwarden.rules.verbs.forbid import Forbid
from spanwarden.rules.verbs.ground import Ground
from spanwarden.rules.verbs.leak import Leak
from spanwarden.rules.verbs.limit import Limit
from spanwarden.rules.verbs.repeat import Repeat
from spanwarden.rules.verbs.require import Require, RequireAfter
from spanwarden.rules.verbs.require_before import RequireBefore
from spanwarden.rules.verbs.validate import Validate

VERBS = ("forbid", "require", "limit", "repeat", "validate", "ground", "leak")
_CORRELATION_KEYS = {"same", "within", "since"}
_OPTIONS_BY_FORM = {
    "forbid": {"except", "after", "after_failed"},
    "forbid after": {"except", "after", *_CORRELATION_KEYS},
    "forbid after_failed": {"except", "after_failed", *_CORRELATION_KEYS},
    "require": {"before", "after", "after_failed", "since"},
    "require before": {"before", "each", "holds", *_CORRELATION_KEYS},
    "require after": {"after", "each", *_CORRELATION_KEYS},
    "require after_failed": {"after_failed", "each", *_CORRELATION_KEYS},
    "limit": {"max", "sum", "distinct", "concurrent", "per", "since", "within"},
    "repeat": {"max", "ignore", "same_result", "cycle", "since", "within"},
    "validate": {"schema", "closed"},
    "ground": {"values", "from", *_CORRELATION_KEYS},
    "leak": {"values", "from", *_CORRELATION_KEYS},
}
_ORDER_KEYS = ("before", "after", "after_failed")
_REQUIRED_KEYS_BY_VERB = {
    "limit": ["max"],
    "repeat": ["max"],
    "validate": ["schema"],
    "ground": ["values"],
    "leak": ["from", "values"],
}
_STEP_KINDS_BY_VERB = {"repeat": {"tool"}, "ground": {"tool"}, "validate": {"tool", "answer"}}
_NOT_BLOCKABLE_MESSAGE = (
    "cannot be `block`, because this rule cannot be decided before a tool call runs. It must "
    "select tool calls, and depend only on their names, their arguments and earlier steps; "
    "use `mode: alert`"
)


class RuleCompiler(OperandCompiler):
    """Checks which keys `spec` combines, and builds its verb from the compiled operands."""

    def compile_verb(self) -> Verb | None:
        """Return the rule's verb, or `None` if `errors` is not empty."""
        names = [name for name in VERBS if name in self._provided_keys]
        if len(names) != 1:
            hint = f"it has {' and '.join(names)}" if names else f"use one of {', '.join(VERBS)}"
            self._add_error((), f"a rule has exactly one verb; {hint}")
            return None
        (name,) = names
        self._validate_keys(name)
        keys = *self._provided_keys, *_REQUIRED_KEYS_BY_VERB.get(name, [])
        if any(self._get_value(key) is None for key in keys):
            return None
        subject = self._compile_selector(name)
        if (kinds := _STEP_KINDS_BY_VERB.get(name)) and not kinds.issuperset(subject.kinds):
            self._add_error((name,), f"takes only steps of kind {' or '.join(sorted(kinds))}")
        build_verb: Callable[[Selector], Verb] = getattr(self, f"_build_{name}")
        verb = build_verb(subject)
        if self.spec.mode == "block" and not (self.errors or verb.traits.is_decidable_before_call):
            self._add_error(("mode",), _NOT_BLOCKABLE_MESSAGE)
        return None if self.errors else verb

    def _validate_keys(self, verb: str) -> None:
        provided_keys = self._provided_keys
        forms = (f"{verb} {order}" for order in _ORDER_KEYS if order in provided_keys)
        form = next((form for form in forms if form in _OPTIONS_BY_FORM), verb)
        for key in sorted(provided_keys - _OPTIONS_BY_FORM[form] - {verb}):
            if self._get_value(key) is not False:
                label, options = form.replace(" ", " … "), ", ".join(sorted(_OPTIONS_BY_FORM[form]))
                self._add_error((key,), f"is not an option of `{label}`, which takes {options}")
        for key in provided_keys:
            if self._get_value(key) is None:
                self._add_error((key,), "has no value")
        for key in _REQUIRED_KEYS_BY_VERB.get(verb, []):
            if key not in provided_keys:
                self._add_error((verb,), f"needs `{key}`")
        if "window" in self.spec.model_fields_set and self.spec.scope == "trace":
            self._add_warning(
                ("window",), "has no effect without `scope: session` or `user`; see also `within`"
            )

    def _build_forbid(self, subject: Selector) -> Verb:
        after = self._compile_trigger()
        exclusions = self._compile_optional_selector("except")
        return Forbid(subject, exclusions, after, self._compile_correlation(subject, after))

    def _build_require(self, required: Selector) -> Verb:
        spec = self.spec
        if later := self._compile_optional_selector("before"):
            variables = get_field_names(later.kinds, "step.")
            variables += get_field_names(required.kinds, "prior.")
            holds = self._compile_expression(("holds",), spec.holds, variables, is_condition=True)
            correlation = self._compile_correlation(later, required)
            return RequireBefore(later, required, correlation, spec.each, holds)
        if earlier := self._compile_trigger():
            correlation = self._compile_correlation(required, earlier)
            return RequireAfter(earlier, required, correlation, spec.each)
        run = Selector([StepPattern("run")], "the run")
        return Require(run, required, self._compile_correlation(run, None))

    def _build_limit(self, subject: Selector) -> Verb:
        spec, variables = self.spec, get_field_names(subject.kinds)
        if spec.sum and spec.distinct:
            self._add_error(("distinct",), "cannot be used together with `sum`")
        return Limit(
            subject,
            self._compile_maximum(subject),
            self._compile_correlation(subject, None),
            sum_expression=self._compile_expression(("sum",), spec.sum, variables),
            distinct=self._compile_expression(("distinct",), spec.distinct, variables),
            per=self._compile_expression(("per",), spec.per, variables),
            concurrent=spec.concurrent,
            is_aggregate=spec.limit is not None,
        )

    def _compile_maximum(self, subject: Selector) -> float | DerivedMaximum:
        spec = self.spec.max
        if not isinstance(spec, DerivedMaximumSpec):
            return spec or 0
        if self.spec.repeat:
            self._add_error(("max",), "should be an integer; only `limit` reads it from a step")
        elif spec.same and not self.spec.per:
            self._add_warning(
                ("max", "same"),
                "picks a maximum for each value, but without `per` all share a total",
            )
        sources = self._compile_selector_spec(("max", "from"), spec.from_)
        value: Any = self._compile_expression(
            ("max", "value"), spec.value, get_field_names(sources.kinds)
        )
        correlation = self._compile_join(("max", "same"), spec.same, subject, sources)
        return DerivedMaximum(sources, correlation, value)

    def _build_repeat(self, subject: Selector) -> Verb:
        spec = self.spec
        if not spec.max or isinstance(spec.max, DerivedMaximumSpec):
            return self._build_limit(subject)  # Any call exceeds 0, whatever its arguments.
        if spec.max % 1:
            self._add_error(("max",), f"should be an integer, not {spec.max}")
        return Repeat(
            subject,
            int(spec.max),
            self._compile_correlation(subject, None),
            ignore=self._compile_argument_names("ignore") if spec.ignore else None,
            same_result=spec.same_result,
            cycle=spec.cycle,
        )

    def _build_validate(self, subject: Selector) -> Verb:
        schemas = None
        try:
            schemas = _compile_schemas(self.spec.schema_, subject, closed=self.spec.closed)
        except InputError as error:
            self._add_error(("schema",), str(error))
        return Validate(subject, schemas, self.spec.closed)

    def _build_ground(self, subject: Selector) -> Verb:
        sources = self._compile_optional_selector("from")
        has_default_sources = sources is None
        if sources is None:
            patterns = [StepPattern("user"), StepPattern("tool")]
            sources = Selector(patterns, "user message or tool result")
            self.selectors.append(sources)
        names = self._compile_argument_names("values")
        return Ground(
            subject,
            names,
            sources,
            self._compile_correlation(subject, sources),
            has_default_sources,
        )

    def _build_leak(self, subject: Selector) -> Verb:
        sources, values = self._compile_selector("from"), self.spec.values
        if not isinstance(values, str):
            values = f"[{', '.join(values or [])}]"
        expression: Any = self._compile_expression(
            ("values",), values, get_field_names(sources.kinds)
        )
        return Leak(subject, sources, expression, self._compile_correlation(subject, sources))


def _compile_schemas(
    schema: Any, subject: Selector, *, closed: bool
) -> CompiledSchema | dict[str, CompiledSchema] | None:
    """Return one schema, one schema per tool, or `None` if `schema` is `declared`."""
    definitions = extract_tool_definitions(schema)
    if "answer" in subject.kinds and (schema == "declared" or definitions is not None):
        raise InputError("should be a JSON Schema, since an answer has no tool definition")
    if schema == "declared":
        return None
    if not isinstance(schema, dict | list | bool):
        raise InputError("should be a JSON Schema, tool definitions or `declared`")
    if definitions is None:
        return compile_schema(schema, closed=closed)
    return {
        tool: compile_schema(tool_schema, closed=closed)
        for tool, tool_schema in index_schemas_by_tool(definitions).items()
    }
