"""Immutable compiled rules and rule sets. `loading.loader` builds them."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from spanwarden.rules.expressions.patterns import GlobIndex, TraceMatcher
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.overrides import FailureCondition, StepOverrides, TokenPrices
from spanwarden.rules.matching.selectors import Selection, Selector
from spanwarden.rules.results import Result, Severity, Verdict
from spanwarden.rules.scope_keys import SystemMap
from spanwarden.rules.spec import RuleMode, RuleScope, RuleSpec
from spanwarden.rules.stub_match import StubMatch
from spanwarden.rules.tasks import Task, TaskOutcome
from spanwarden.rules.verbs import Verb, VerbTraits
from spanwarden.traces.model import ExtractionOptions, StepKind, Trajectory
from spanwarden.util.bounded_cache import BoundedCache
from spanwarden.util.json_strings import collect_literals
from spanwarden.util.yaml_document import DocumentIssue, KeyPath, YamlDocument


class ArgumentLink(NamedTuple):
    """Two argument names whose values must be equal under a rule's `same`."""

    subject_name: str
    required_name: str


class AlertRate(NamedTuple):
    """The ratio of failing traces `above` which a rule alerts, `over` a window in seconds."""

    above: float
    over: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True, slots=True)
class Rule:
    """One compiled rule. Other packages read these fields instead of the rule's document."""

    id: str
    version: str
    severity: Severity
    scope: RuleScope
    mode: RuleMode
    """`block` is `alert` everywhere except in the guard, which enforces it."""
    description: str | None
    runbook: str | None
    alert_rate: AlertRate | None
    """`None` if each incident alerts."""
    trace_matcher: TraceMatcher | None
    window_seconds: float | None
    """The lookback; `None` if `scope` is `trace`."""
    verb: Verb
    traits: VerbTraits
    select_steps: Callable[[EvaluationContext], Selection]
    """Selects the steps that `verb` evaluates."""
    selectors: tuple[Selector, ...]
    selectors_by_key: Mapping[KeyPath, Selector]
    """The selectors that the rule's document spells out, by their path inside the rule."""
    fields: frozenset[str]
    """The step fields that the rule's expressions read, and those of `trace` as `trace.KEY`.

    `attrs.history` means that they may read the conversation among a model span's attributes.
    """
    required_evidence: frozenset[str]
    """The `Trajectory.gaps` that can make the verdict `unknown`."""
    forbidden_tools: tuple[str, ...]
    """The literal tool names that the rule forbids unconditionally."""
    required_tools: tuple[str, ...]
    """The tool names and globs that satisfy a `require`, with groups expanded."""
    argument_links: tuple[ArgumentLink, ...]
    """The arguments that a required call shares with the step that needs it."""
    spec: RuleSpec
    source_document: YamlDocument
    key_path: KeyPath
    warnings: tuple[DocumentIssue, ...]
    tool_names: tuple[str, ...]
    """The tool names and globs in all selectors, with groups expanded."""
    pass_result: Result
    """Prebuilt like the next two, because most evaluations return one of them."""
    not_triggered_result: Result
    empty_selection_result: Result

    def build_result(self, verdict: Verdict, **details: Any) -> Result:
        is_shadow = self.mode == "shadow"
        return Result(self.id, verdict, self.severity, self.version, shadow=is_shadow, **details)


class RuleIndex:
    """Indexes `rules` by id, and by the tools and services that trigger them.

    A rule has a default result on a trace that does not trigger it. Sparse results omit those.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.position_by_id = {rule.id: position for position, rule in enumerate(rules)}
        self.default_results = {
            rule.id: rule.not_triggered_result
            if rule.trace_matcher
            else rule.empty_selection_result
            for rule in rules
        }
        self._rules = rules
        self._default_pass_ids = {
            result.rule for result in self.default_results.values() if result.verdict == "pass"
        }
        self._unindexed_positions: list[int] = []
        tool_sets = []
        for position, rule in enumerate(rules):
            subject, default_result = rule.verb.subject, self.default_results[rule.id]
            if subject.kinds == ["tool"] and rule.empty_selection_result == default_result:
                tool_sets.append((subject.tools, position))
            else:
                self._unindexed_positions.append(position)
        self._positions_by_tool = GlobIndex(tool_sets).values_by_name
        self._positions_by_source = BoundedCache(self._list_source_positions)

    @cached_property
    def default_results_json(self) -> bytes:
        return msgspec.json.encode(list(self.default_results.values()))

    def find_candidate_rules(self, context: EvaluationContext) -> Sequence[Rule]:
        """Return in order the rules that may have no default result on the trace in `context`.

        A coverage gap, an unnamed call or a nested service makes every rule a candidate.
        """
        trace = context.traces[0]
        if context.calls_by_tool is None or trace.nested_services:
            return self._rules
        positions = set(self._positions_by_source[trace.service, trace.environment])
        for name in context.calls_by_tool:
            positions.update(self._positions_by_tool[name])
        return [self._rules[position] for position in sorted(positions)]

    def remove_defaults(self, results: Iterable[Result]) -> list[Result]:
        """Return `results` as sparse results."""
        defaults = self.default_results
        return [result for result in results if result != defaults.get(result.rule)]

    def add_defaults(self, sparse_results: Iterable[Result]) -> list[Result]:
        """Return one result per rule, in order."""
        results = self.default_results.copy()
        for result in sparse_results:
            results[result.rule] = result
        return list(results.values())

    def select_results(self, results: Iterable[Result]) -> list[Result]:
        """Return the `results` of the indexed rules."""
        return [result for result in results if result.rule in self.position_by_id]

    def sort_results(self, results: Iterable[Result]) -> list[Result]:
        """Return `results` in the order of their rules."""
        return sorted(results, key=lambda result: self.position_by_id[result.rule])

    def get_worst_default_verdict(self, sparse_results: Iterable[Result]) -> Verdict:
        """Return `pass` if `sparse_results` omits a `pass`, or else `not_triggered`."""
        replaced_count = sum(result.rule in self._default_pass_ids for result in sparse_results)
        return "pass" if replaced_count < len(self._default_pass_ids) else "not_triggered"

    def _list_source_positions(self, source: tuple[str | None, str | None]) -> list[int]:
        """Return the unindexed rules that apply to `source`, a service and an environment."""
        return [
            position
            for position in self._unindexed_positions
            if (matcher := self._rules[position].trace_matcher) is None or matcher.is_match(*source)
        ]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RuleSet:
    """The compiled rules, tasks and shared tables of one or more rule files."""

    document: dict[str, Any]
    """Self-contained JSON data, as stores and cases persist it. Opaque outside `rules/`."""
    rules: tuple[Rule, ...]
    tasks: tuple[Task, ...]
    failure_conditions: tuple[FailureCondition, ...]
    systems: SystemMap
    prices: Mapping[str, TokenPrices]
    stub_matches: tuple[StubMatch, ...] = ()
    files: tuple[Path, ...]
    """The rule and schema files that were read."""
    parent: RuleSet | None = None
    """The rule set that this one is a view of. Messages mask the `leak` values of all its rules."""

    @cached_property
    def version(self) -> str:
        return compute_version_hash(self.document)

    @cached_property
    def literals(self) -> set[str]:
        """The strings and words in the rules, which the masker leaves unmasked."""
        return collect_literals(self.document)

    @cached_property
    def index(self) -> RuleIndex:
        return RuleIndex(self.rules)

    @cached_property
    def overrides(self) -> StepOverrides:
        if self.parent:
            return self.parent.overrides
        sources = [rule.traits.secret_source for rule in self.rules if rule.traits.secret_source]
        return StepOverrides(self.failure_conditions, self.prices, sources)

    @cached_property
    def extraction_options(self) -> ExtractionOptions:
        """The optional trajectory fields that the rules read."""
        field_sets = [
            *(rule.fields for rule in self.rules),
            *(condition.expression.fields for condition in self.failure_conditions),
        ]
        return ExtractionOptions(
            attrs=any("attrs" in fields for fields in field_sets),
            histories=any("attrs.history" in rule.fields for rule in self.rules),
            definitions=any("definitions" in rule.required_evidence for rule in self.rules),
            sources=any(rule.spec.ground and not rule.spec.from_ for rule in self.rules),
        )

    @cached_property
    def step_kinds(self) -> frozenset[StepKind]:
        """The step kinds to load. Includes model calls, which can reveal unnamed tool calls."""
        selectors = (selector for rule in self.rules for selector in rule.selectors)
        return frozenset({*(kind for each in selectors for kind in each.kinds), "tool", "model"})

    @cached_property
    def session_window(self) -> float | None:
        """The longest session lookback in seconds; `None` if no rule has session scope."""
        return self._compute_max_window("session")

    @cached_property
    def user_window(self) -> float | None:
        """The longest user lookback in seconds; `None` if no rule has user scope."""
        return self._compute_max_window("user")

    @cached_property
    def max_window(self) -> float | None:
        """The longest lookback in seconds; `None` if every rule has trace scope."""
        return self._compute_max_window("session", "user")

    @cached_property
    def trace_view(self) -> RuleSet:
        """The rules with trace scope."""
        return self._create_view("trace")

    @cached_property
    def precondition_view(self) -> RuleSet:
        """The rules whose failure may get a `scope: session` hint."""
        rule_ids = {rule.id for rule in self.rules if rule.traits.is_precondition}
        return replace(self.trace_view.select_rules(rule_ids), parent=self)

    @cached_property
    def session_view(self) -> RuleSet:
        """The rules with trace or session scope."""
        return self if self.user_window is None else self._create_view("trace", "session")

    @cached_property
    def user_view(self) -> RuleSet:
        """The rules with user scope."""
        return self._create_view("user")

    def merge_results(
        self, session_results: list[Result], user_results: list[Result]
    ) -> list[Result]:
        """Return the results of `session_view` and of `user_view` in the order of `rules`."""
        if not user_results:
            return session_results
        session, user = iter(session_results), iter(user_results)
        return [next(user if rule.scope == "user" else session) for rule in self.rules]

    def _create_view(self, *scopes: RuleScope) -> RuleSet:
        rule_ids = {rule.id for rule in self.rules if rule.scope in scopes}
        return replace(self.select_rules(rule_ids), parent=self)

    def _compute_max_window(self, *scopes: RuleScope) -> float | None:
        windows = (rule.window_seconds or 0 for rule in self.rules if rule.scope in scopes)
        return max(windows, default=None)

    @cached_property
    def reads_run_duration(self) -> bool:
        """Whether a verdict can change with elapsed time while a run is still open."""
        return any(
            "seconds" in rule.fields and any("run" in selector.kinds for selector in rule.selectors)
            for rule in self.rules
        )

    @cached_property
    def reads_user_id(self) -> bool:
        return any(
            rule.scope == "user" or "trace.user_id" in rule.fields for rule in self.rules
        ) or any(
            "trace.user_id" in condition.expression.fields for condition in self.failure_conditions
        )

    def get_rule(self, rule_id: str) -> Rule | None:
        position = self.index.position_by_id.get(rule_id)
        return None if position is None else self.rules[position]

    def select_rules(self, rule_ids: Collection[str]) -> RuleSet:
        """Return a rule set with only the rules in `rule_ids`, and the same tables and tasks."""
        rule_documents = [data for data in self.document["rules"] if data["id"] in rule_ids]
        return replace(
            self,
            document={**self.document, "rules": rule_documents},
            rules=tuple(rule for rule in self.rules if rule.id in rule_ids),
        )

    def compute_task_outcomes(self, trajectory: Trajectory) -> list[TaskOutcome]:
        """Return an outcome for each task that matches `trajectory`, with overrides applied."""
        if not (self.tasks and trajectory.is_agent) or trajectory.unreadable:
            return []
        trace = self.overrides.apply_to_trajectory(trajectory)
        return [task.compute_outcome(trace) for task in self.tasks if task.matches_trace(trace)]


def compute_version_hash(data: Any) -> str:
    """Return 12 hex digits of the SHA-256 of `data` as canonical JSON. Stores persist them."""
    return hashlib.sha256(msgspec.json.encode(data, order="deterministic")).hexdigest()[:12]
