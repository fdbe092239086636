"""Finds the evidence that each service's traces lack, and the rules that it leaves unevaluable."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from spanwarden.analysis.sources import TraceWithResults
from spanwarden.analysis.suggestions.runs import MAX_TOOLS, RunSampler
from spanwarden.analysis.unobserved_tools import UnobservedTool, find_unobserved_tools
from spanwarden.rules.matching.service_scope import matches_any_service
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.traces.dialects.instrumentations import get_remediation
from spanwarden.traces.model import Trajectory, UncorrelatedEvents

MAX_SERVICES = 500
OVERFLOW_LABEL = "(others)"

_MAX_OBSERVED_TOOLS = 20 * MAX_TOOLS
_ROOT_SPAN_REMEDIATION = (
    "end the run's outermost span, and flush the exporter before the process exits"
)


class EvidenceGap(Struct):
    """The number of traces that lack one kind of evidence, and how to export it."""

    traces: int = 0
    remediations: list[str] = field(default=[], name="cures")
    """One entry for each of the service's frameworks that omits the evidence."""


class UnevaluableRule(Struct):
    missing: list[str] = []
    """The evidence that the rule requires and the service's traces lack."""
    unknown: int = 0
    """The number of traces whose verdict is `unknown`."""
    example: str | None = None


class ServiceDiagnostics(Struct):
    service: str | None
    traces: int = 0
    agent_traces: int = 0
    environments: dict[str, int] = {}
    dialects: dict[str, int] = {}
    tools: dict[str, int] = {}
    """The call count by tool name."""
    missing: dict[str, EvidenceGap] = {}
    unevaluable_rules: dict[str, UnevaluableRule] = field(default={}, name="blind_rules")


class DiagnosticsReport(Struct):
    traces: int
    services: list[ServiceDiagnostics]
    unobserved_tools: list[UnobservedTool] = field(name="unseen_tools")
    unmatched_rules: list[str] = field(name="idle_rules")
    """The ids of rules whose `applies_to` matched no trace."""
    rejected_events: list[UncorrelatedEvents] = []


def diagnose_traces(
    traces: Iterable[TraceWithResults], ruleset: RuleSet, sampler: RunSampler | None = None
) -> DiagnosticsReport:
    """Return the diagnostics of `traces` under `ruleset`, adding agent traces to `sampler`."""
    builder = _DiagnosticsBuilder(ruleset)
    for trajectory, results, _ in traces:
        builder.add_trajectory(trajectory, results)
        if sampler is not None and trajectory.is_agent:
            sampler.add_trajectory(trajectory)
    return builder.build_report()


class _DiagnosticsBuilder:
    def __init__(self, ruleset: RuleSet) -> None:
        self._rules = ruleset.rules
        self._services: dict[str | None, ServiceDiagnostics] = {}
        self._observed_tools: set[str] = set()
        self._referenced_tools = {name for rule in ruleset.rules for name in rule.tool_names}
        self._matched_rule_ids: set[str] = set()

    def add_trajectory(self, trajectory: Trajectory, results: Sequence[Result]) -> None:
        name = trajectory.service
        if name not in self._services and len(self._services) >= MAX_SERVICES:
            name = OVERFLOW_LABEL
        if (service := self._services.get(name)) is None:
            service = self._services[name] = ServiceDiagnostics(name)
        service.traces += 1
        if not trajectory.is_agent:
            return
        service.agent_traces += 1
        if trajectory.environment:
            _increment_count(service.environments, trajectory.environment)
        for dialect in trajectory.dialects:
            _increment_count(service.dialects, dialect)
        for tool, call_count in Counter(call.name for call in trajectory.calls).items():
            if tool is None:
                continue
            _increment_count(service.tools, tool, call_count)
            if tool in self._referenced_tools or len(self._observed_tools) < _MAX_OBSERVED_TOOLS:
                self._observed_tools.add(tool)
        for evidence in trajectory.gaps:
            _record_gap(service, evidence, get_remediation(trajectory, evidence))
        if not trajectory.ended:
            _record_gap(service, "root_span", _ROOT_SPAN_REMEDIATION)
        if trajectory.unreadable:
            remediation = f"see trace {trajectory.trace_id}"
            _record_gap(service, "readable_spans", remediation, max_remediations=1)
        self._record_unevaluable_rules(service, trajectory, results)

    def build_report(self) -> DiagnosticsReport:
        services = sorted(
            self._services.values(), key=lambda entry: (-entry.agent_traces, entry.service or "")
        )
        for service in services:
            service.tools = dict(Counter(service.tools).most_common())
            service.missing = dict(sorted(service.missing.items()))
        unobserved_tools = find_unobserved_tools(self._rules, self._observed_tools)
        unmatched_rules = []
        if any(service.agent_traces for service in services):
            unmatched_rules = [
                rule.id for rule in self._rules if rule.id not in self._matched_rule_ids
            ]
        trace_count = sum(service.traces for service in services)
        return DiagnosticsReport(trace_count, services, unobserved_tools, unmatched_rules)

    def _record_unevaluable_rules(
        self, service: ServiceDiagnostics, trajectory: Trajectory, results: Sequence[Result]
    ) -> None:
        for rule, result in zip(self._rules, results, strict=True):
            matcher = rule.trace_matcher
            if matcher and not matches_any_service(trajectory, matcher):
                continue
            self._matched_rule_ids.add(rule.id)
            missing_evidence = rule.required_evidence.intersection(trajectory.gaps)
            if missing_evidence or result.verdict == "unknown":
                entry = service.unevaluable_rules.setdefault(result.rule, UnevaluableRule())
                entry.missing = sorted({*entry.missing, *missing_evidence})
                if result.verdict == "unknown":
                    entry.unknown += 1
                    entry.example = entry.example or result.message


def _increment_count(counts: dict[str, int], name: str, amount: int = 1) -> None:
    """Add `amount` to `counts[name]`, or to `OVERFLOW_LABEL` once there are `MAX_TOOLS` names."""
    if name not in counts and len(counts) >= MAX_TOOLS:
        name = OVERFLOW_LABEL
    counts[name] = counts.get(name, 0) + amount


def _record_gap(
    service: ServiceDiagnostics, evidence: str, remediation: str, max_remediations: int = 5
) -> None:
    if (gap := service.missing.get(evidence)) is None:
        gap = service.missing[evidence] = EvidenceGap()
    gap.traces += 1
    if remediation not in gap.remediations and len(gap.remediations) < max_remediations:
        gap.remediations.append(remediation)
