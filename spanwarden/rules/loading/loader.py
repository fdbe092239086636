"""Reads and merges rule files into a `RuleSet`. One `InputError` lists all of their errors."""

import copyreg
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spanwarden.errors import InputError
from spanwarden.rules.expressions.patterns import GlobSet
from spanwarden.rules.loading.compiler import RuleCompiler
from spanwarden.rules.loading.documents import TABLE_KEYS
from spanwarden.rules.loading.metadata import build_rule, build_trace_matcher
from spanwarden.rules.loading.operands import expand_tool_groups
from spanwarden.rules.matching.overrides import FailureCondition, TokenPrices
from spanwarden.rules.matching.step_fields import StepExpression, get_field_names
from spanwarden.rules.ruleset import Rule, RuleSet, compute_version_hash
from spanwarden.rules.scope_keys import SystemMap
from spanwarden.rules.spec import BaseSpec, RuleFileSections, RuleSpec, TaskSpec, to_list
from spanwarden.rules.stub_match import StubMatch
from spanwarden.rules.tasks import Task, TraceExpression
from spanwarden.util.yaml_document import (
    DocumentIssue,
    KeyPath,
    YamlDocument,
    convert_validation_error,
    format_suggestion,
)

_SECTION_KEYS = (*TABLE_KEYS, "rules", "tasks")
_UNVERSIONED_KEYS = ("description", "runbook", "alert_rate", "tests")


def load_rules(path: Path | str) -> RuleSet:
    """Load the rule file `path`, or all non-hidden YAML files under the directory `path`."""
    path = Path(path)
    files = _find_yaml_files(path) if path.is_dir() else [path]
    documents, errors = [], []
    for file in files:
        try:
            documents.append(YamlDocument.from_file(file))
        except InputError as error:
            errors.append(str(error))
    schema_files = {file for document in documents for file in _iter_schema_files(document)}
    documents = [each for each in documents if Path(each.name).resolve() not in schema_files]
    try:
        ruleset = _RuleSetBuilder(documents, files).build_ruleset()
    except InputError as error:
        errors.append(str(error))
    if errors:
        raise InputError("\n".join(errors))
    if not (ruleset.rules or ruleset.tasks or ruleset.prices):
        raise InputError(f"{path}: there is no rule here; a rule file starts with `rules:`")
    return ruleset


def compile_document(document: Mapping[str, Any]) -> RuleSet:
    """Compile `document`, the data of a rule file. A `schema` that names a file is an error."""
    return _RuleSetBuilder([YamlDocument(document, "rules")]).build_ruleset()


def compile_snippet(document: YamlDocument) -> RuleSet:
    """Compile `document` without reading any other file. Its errors have line numbers."""
    return _RuleSetBuilder([document]).build_ruleset()


# Compiled expressions cannot be pickled, so the receiving process compiles the document again.
copyreg.pickle(RuleSet, lambda ruleset: (compile_document, (ruleset.document,)))


class _RuleSetBuilder:
    """Merges `documents` and collects their errors. Reads schema files only if `files` is set."""

    def __init__(self, documents: Sequence[YamlDocument], files: Sequence[Path] = ()) -> None:
        self._documents = documents
        self._files = list(files)
        self._merged_document: dict[str, Any] = {"rules": []}
        self._tables = RuleFileSections.model_construct(groups={}, systems={}, tools={}, prices={})
        self._errors: dict[YamlDocument, list[DocumentIssue]] = {each: [] for each in documents}

    def build_ruleset(self) -> RuleSet:
        for document in self._documents:
            self._merge_tables(document)
        failure_conditions = tuple(self._compile_failure_conditions())
        systems = self._compile_systems()
        rules: list[Rule] = []
        tasks: list[Task] = []
        for document in self._documents:
            rules += self._compile_rules(document, failure_conditions)
            for key_path, _, spec in self._merge_items(document, "tasks", TaskSpec):
                tasks.append(self._compile_task(document, key_path, spec))
        error_lines = [
            line
            for document, errors in self._errors.items()
            for line in document.format_issues(errors)
        ]
        if error_lines:
            raise InputError("\n".join(error_lines))
        return RuleSet(
            document=self._merged_document,
            rules=tuple(rules),
            tasks=tuple(tasks),
            failure_conditions=failure_conditions,
            systems=systems,
            prices={
                model: TokenPrices(price.input, price.output)
                for model, price in self._tables.prices.items()
            },
            stub_matches=tuple(self._compile_stub_matches()),
            files=tuple(self._files),
        )

    def _merge_tables(self, document: YamlDocument) -> None:
        data = {} if document.data is None else document.data
        if isinstance(data, dict):
            # A section whose lines are all commented out is null.
            data = {k: v for k, v in data.items() if v is not None or k not in _SECTION_KEYS}
        sections = self._validate_spec(document, (), RuleFileSections, data)
        for table in TABLE_KEYS if sections else ():
            for name, value in getattr(sections, table).items():
                if getattr(self._tables, table).setdefault(name, value) != value:
                    self._add_error(document, (table, name), "differs in another file")
                self._merged_document.setdefault(table, {})[name] = data[table][name]

    def _merge_items[S: BaseSpec](
        self, document: YamlDocument, section: str, model: type[S]
    ) -> Iterator[tuple[KeyPath, dict[str, Any], S]]:
        """Merge each valid item of `section`, and yield its key path, merged data and spec."""
        for index, data in enumerate(_get_section(document, section, list)):
            key_path = section, index
            if (spec := self._validate_spec(document, key_path, model, data)) is None:
                continue
            merged_items = self._merged_document.setdefault(section, [])
            if any(other["id"] == data["id"] for other in merged_items):
                self._add_error(document, (*key_path, "id"), "is used twice")
            merged_items.append({key: value for key, value in data.items() if key != "tests"})
            yield key_path, merged_items[-1], spec

    def _compile_systems(self) -> SystemMap:
        systems = {name: GlobSet(to_list(value)) for name, value in self._tables.systems.items()}
        for name, services in systems.items():
            owner = next(d for d in self._documents if name in _get_section(d, "systems", dict))
            for other_name, other in systems.items():
                for service in services.patterns:
                    if other is not services and other.matches_by_name[service]:
                        message = f"lists {service}, which is also in the system {other_name}"
                        self._add_error(owner, ("systems", name), message)
        return SystemMap(systems)

    def _compile_failure_conditions(self) -> Iterator[FailureCondition]:
        variables = get_field_names(["tool"])
        for name, tool in self._tables.tools.items():
            if tool.failed_when is None:
                continue
            try:
                expression = StepExpression(
                    tool.failed_when, variables, is_condition=True, use_span_status=True
                )
            except InputError as error:
                owner = next(d for d in self._documents if name in _get_section(d, "tools", dict))
                self._add_error(owner, ("tools", name, "failed_when"), str(error))
            else:
                yield FailureCondition(expand_tool_groups([name], self._tables.groups), expression)

    def _compile_stub_matches(self) -> Iterator[StubMatch]:
        for name, tool in self._tables.tools.items():
            if (spec := tool.stub_match) is not None:
                ignored_args = None if spec == "any" else frozenset(to_list(spec.ignore))
                yield StubMatch(expand_tool_groups([name], self._tables.groups), ignored_args)

    def _compile_rules(
        self, document: YamlDocument, failure_conditions: Sequence[FailureCondition]
    ) -> Iterator[Rule]:
        for key_path, data, spec in self._merge_items(document, "rules", RuleSpec):
            if self._files and isinstance(spec.schema_, str) and spec.schema_ != "declared":
                self._files.append(Path(document.name).parent / spec.schema_)
                try:
                    data["schema"] = spec.schema_ = YamlDocument.from_file(self._files[-1]).data
                except InputError as error:
                    suggestion = format_suggestion(str(data["schema"]), ["declared"])
                    self._add_error(document, (*key_path, "schema"), f"{error}{suggestion}")
                    continue
            compiler = RuleCompiler(spec, self._tables.groups, key_path)
            verb = compiler.compile_verb()
            self._errors[document] += compiler.errors
            if verb is not None:
                version = self._compute_rule_version(data, compiler, failure_conditions)
                yield build_rule(compiler, verb, version, document)

    def _compute_rule_version(
        self,
        data: dict[str, Any],
        compiler: RuleCompiler,
        failure_conditions: Sequence[FailureCondition],
    ) -> str:
        """Hash the rule's `data` with the entries of the shared tables that affect it."""
        tool_sets = [selector.tools for selector in compiler.selectors]
        conditions = [
            (tools.patterns, expression.source)
            for tools, expression in failure_conditions
            if any(map(tools.may_overlap, tool_sets))
        ]
        reads_cost = any("cost" in expression.fields for expression in compiler.expressions)
        prices = self._merged_document.get("prices") if reads_cost else None
        versioned_data = {k: v for k, v in data.items() if k not in _UNVERSIONED_KEYS}
        if self._tables.systems and compiler.spec.scope != "trace":
            versioned_data["systems"] = self._tables.systems
        patterns = [tools.patterns for tools in tool_sets]
        return compute_version_hash([versioned_data, patterns, conditions, prices])

    def _compile_task(self, document: YamlDocument, key_path: KeyPath, spec: TaskSpec) -> Task:
        def compile_expression(source: str | None, *keys: str) -> TraceExpression | None:
            if source is None:
                return None
            try:
                return TraceExpression(source, is_condition=keys[0] != "metrics")
            except InputError as error:
                self._add_error(document, (*key_path, *keys), str(error))
                return None

        return Task(
            id=spec.id,
            trace_matcher=build_trace_matcher(spec.applies_to),
            where=compile_expression(spec.where, "where"),
            success=compile_expression(spec.success, "success"),
            intervention=compile_expression(spec.intervention, "intervention"),
            metrics={
                name: expression
                for name, source in spec.metrics.items()
                if (expression := compile_expression(source, "metrics", name))
            },
        )

    def _validate_spec[S: BaseSpec](
        self, document: YamlDocument, key_path: KeyPath, model: type[S], data: Any
    ) -> S | None:
        """Return `data` as a `model`, or record the validation errors and return `None`."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            self._errors[document] += convert_validation_error(error, model, key_path)
            return None

    def _add_error(self, document: YamlDocument, key_path: KeyPath, message: str) -> None:
        self._errors[document].append(DocumentIssue(key_path, message))


def _find_yaml_files(directory: Path) -> list[Path]:
    return sorted(
        file
        for file in directory.rglob("*")
        if file.suffix.lower() in (".yaml", ".yml")
        and not any(part.startswith(".") for part in file.relative_to(directory).parts)
    )


def _iter_schema_files(document: YamlDocument) -> Iterator[Path]:
    """Yield the schema files that `document` names, which may be inside the rule directory."""
    for rule in _get_section(document, "rules", list):
        if isinstance(rule, dict) and isinstance(name := rule.get("schema"), str):
            yield (Path(document.name).parent / name.replace("\0", "")).resolve()


def _get_section(document: YamlDocument, key: str, expected_type: type) -> Any:
    """Return the section `key` of `document`, or `()` if it is not of `expected_type`."""
    section = document.data.get(key) if isinstance(document.data, dict) else None
    return section if isinstance(section, expected_type) else ()
