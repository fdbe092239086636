"""Compiles the operands of a rule: its selectors, expressions and correlations."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from spanwarden.errors import InputError
from spanwarden.rules.expressions.patterns import CURLY_QUOTES, GlobSet
from spanwarden.rules.matching.correlation import Correlation, CorrelationKeyPart
from spanwarden.rules.matching.selectors import FailedStepSelector, Selector, StepPattern
from spanwarden.rules.matching.step_fields import StepExpression, get_field_names
from spanwarden.rules.spec import RuleSpec, SameSpec, StepSpec, to_list
from spanwarden.util.durations import parse_seconds
from spanwarden.util.yaml_document import DocumentIssue, KeyPath, format_suggestion

COMMON_KEYS = {
    *("id", "description", "runbook", "severity", "scope", "window"),
    *("on_unknown", "applies_to", "mode", "alert_rate", "tests"),
}
_KINDS_WITH_ARGUMENTS = {"tool", "approval"}


class OperandCompiler:
    """Compiles parts of `spec`. Collects `errors`, `warnings`, `selectors` and `expressions`."""

    def __init__(
        self, spec: RuleSpec, groups: Mapping[str, str | list[str]], key_path: KeyPath
    ) -> None:
        self.spec = spec
        self.groups = groups
        self.key_path = key_path
        self.errors: list[DocumentIssue] = []
        self.warnings: list[DocumentIssue] = []
        """Valid constructs that are probably unintended."""
        self.selectors: list[Selector] = []
        """In order of compilation, which the rule's version hash depends on."""
        self.selectors_by_key: dict[KeyPath, Selector] = {}
        self.expressions: list[StepExpression] = []
        self._provided_keys = {name.rstrip("_") for name in spec.model_fields_set} - COMMON_KEYS

    def _compile_correlation(self, later: Selector, earlier: Selector | None) -> Correlation:
        spec = self.spec
        return replace(
            self._compile_join(("same",), spec.same, later, earlier),
            within_seconds=parse_seconds(spec.within) if spec.within else None,
            since=self._compile_optional_selector("since"),
        )

    def _compile_join(
        self, key_path: KeyPath, same: SameSpec | None, later: Selector, earlier: Selector | None
    ) -> Correlation:
        """Return the correlation by `same` within the rule's scope."""
        spec = self.spec
        later_parts: list[CorrelationKeyPart | None] = []
        earlier_parts: list[CorrelationKeyPart | None] = []
        if isinstance(same, dict) and earlier:
            later_fields, earlier_fields = (
                get_field_names(later.kinds),
                get_field_names(earlier.kinds),
            )
            for later_source, earlier_source in same.items():
                keys = *key_path, later_source
                later_parts.append(self._compile_expression(keys, later_source, later_fields))
                earlier_parts.append(self._compile_expression(keys, earlier_source, earlier_fields))
        elif isinstance(same, str | list) and earlier:
            names = to_list(same)
            later_parts = earlier_parts = list(names)
            if not _KINDS_WITH_ARGUMENTS.issuperset(later.kinds + earlier.kinds):
                self._add_warning(
                    key_path, "names arguments, which only tool calls have; use a mapping"
                )
            if any(name.startswith(("args.", "result.")) for name in names):
                self._add_warning(
                    key_path, "takes bare argument names; expressions go in a mapping"
                )
        return Correlation(
            later_key_parts=[part for part in later_parts if part is not None],
            earlier_key_parts=[part for part in earlier_parts if part is not None],
            window_seconds=parse_seconds(spec.window) if spec.scope != "trace" else None,
            is_sliding=spec.scope == "user",
        )

    def _compile_optional_selector(self, key: str) -> Selector | None:
        return self._compile_selector(key) if key in self._provided_keys else None

    def _compile_trigger(self) -> Selector | None:
        if self.spec.after_failed is None:
            return self._compile_optional_selector("after")
        key_path = ("after_failed",)
        return self._compile_selector_spec(key_path, self.spec.after_failed, FailedStepSelector)

    def _compile_selector(self, key: str) -> Selector:
        return self._compile_selector_spec((key,), self._get_value(key))

    def _compile_selector_spec(
        self, key_path: KeyPath, value: Any, selector_type: type[Selector] = Selector
    ) -> Selector:
        items = list(enumerate(value)) if isinstance(value, list) else [("", value)]
        if all(isinstance(item, str) for _, item in items):
            items = [("", StepSpec.model_construct(tool=to_list(value)))]
        steps = [
            (index, StepSpec.model_construct(tool=item) if isinstance(item, str) else item)
            for index, item in items
        ]
        patterns = [self._compile_step_pattern((*key_path, index), step) for index, step in steps]
        label = " or ".join(_format_step_label(step) for _, step in steps)
        selector = self.selectors_by_key[key_path] = selector_type(patterns, label)
        self.selectors.append(selector)
        return selector

    def _compile_step_pattern(self, key_path: KeyPath, step: StepSpec) -> StepPattern:
        if step.tool is not None and step.kind not in _KINDS_WITH_ARGUMENTS:
            self._add_error((*key_path, "tool"), f"cannot be used with `kind: {step.kind}`")
        for name in to_list(step.tool or []):
            if name not in self.groups and name.removesuffix("s") + "s" in self.groups:
                suggestion = format_suggestion(name, self.groups)
                self._add_warning(key_path, f"'{name}' is read as a tool{suggestion}")
        tools = None
        if step.tool:
            tools = expand_tool_groups(to_list(step.tool), self.groups)
            self._validate_names(key_path, tools.patterns)
        agents = None if step.agent is None else GlobSet(to_list(step.agent))
        where = self._compile_expression(
            (*key_path, "where"), step.where, get_field_names([step.kind]), is_condition=True
        )
        return StepPattern(step.kind, tools, agents, where)

    def _compile_argument_names(self, key: str) -> GlobSet:
        names = GlobSet(to_list(self._get_value(key) or []))
        for name in names.patterns:
            if name.startswith("args."):
                self._add_error(
                    (key,), f"takes bare argument names; write {name.rpartition('.')[2]}"
                )
        self._validate_names((key,), names.patterns)
        return names

    def _validate_names(self, key_path: KeyPath, names: tuple[str, ...]) -> None:
        """Record an error for each typo in `names` that would match nothing and so always pass."""
        for name in names:
            if name.startswith(tuple(CURLY_QUOTES)):
                self._add_error(key_path, f"{name} is in curly quotes; use straight ones")
            elif "," in name.replace("[,]", ""):
                self._add_error(key_path, f"'{name}' is read as one name; write a list as [{name}]")

    def _compile_expression(
        self,
        key_path: KeyPath,
        source: str | None,
        variables: list[str],
        *,
        is_condition: bool = False,
    ) -> StepExpression | None:
        if source is None:
            return None
        try:
            expression = StepExpression(source, variables, is_condition=is_condition)
        except InputError as error:
            self._add_error(key_path, str(error))
            return None
        self.expressions.append(expression)
        return expression

    def _get_value(self, key: str) -> Any:
        return getattr(self.spec, key if key in RuleSpec.model_fields else f"{key}_")

    def _add_error(self, key_path: KeyPath, message: str) -> None:
        self.errors.append(DocumentIssue((*self.key_path, *key_path), message))

    def _add_warning(self, key_path: KeyPath, message: str) -> None:
        self.warnings.append(DocumentIssue((*self.key_path, *key_path), message))


def expand_tool_groups(names: list[str], groups: Mapping[str, str | list[str]]) -> GlobSet:
    """Return `names` with each group replaced by its members, recursively.

    A member that has the name of its own group refers to the tool of that name.
    """
    tools: list[str] = []
    expanded_groups: set[str] = set()
    stack: list[tuple[str, str | None]] = [(name, None) for name in reversed(names)]
    while stack:
        name, parent_group = stack.pop()
        if name not in groups or name == parent_group:
            tools.append(name)
        elif name not in expanded_groups:
            expanded_groups.add(name)
            stack += [(member, name) for member in reversed(to_list(groups[name]))]
    return GlobSet(tools)


def _format_step_label(step: StepSpec) -> str:
    nouns = {"tool": "tool call", "model": "model call", "user": "user message"}
    tools = to_list(step.tool or "*")
    label = nouns.get(step.kind, step.kind) if tools == ["*"] else " or ".join(tools)
    if step.kind == "approval" and tools != ["*"]:
        label = f"approval of {label}"
    label += f" by {' or '.join(to_list(step.agent))}" if step.agent else ""
    return label + (f" where `{' '.join(step.where.split())}`" if step.where else "")
