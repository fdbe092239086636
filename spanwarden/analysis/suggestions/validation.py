"""Evaluates candidates on the mining runs and the held-out runs, with the rule evaluator."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from spanwarden.analysis.suggestions.candidates import Candidate
from spanwarden.analysis.suggestions.runs import Run, SystemSample
from spanwarden.rules.evaluation.evaluator import evaluate_session, evaluate_trace
from spanwarden.rules.expressions.patterns import escape_glob
from spanwarden.rules.loading.documents import RuleDocument
from spanwarden.rules.loading.loader import compile_document

_MAX_EXAMPLES = 3
_BATCH_SIZE = 500
_MIN_REFUTING_RUNS = 30
_MIN_REFUTING_SHARE = 0.2


class Evidence(Struct, eq=False):
    """The verdicts of one candidate. The sets hold indexes of runs."""

    candidate: Candidate
    definition: dict[str, Any]
    """The evaluated rule, without its id."""
    checked: set[int]
    """The runs that call one of the candidate's subject tools, until the rule is refuted."""
    flagged: set[int] = set()
    unknown: set[int] = set()
    example_trace_ids: list[str] = []

    def truncate_runs(self, run_count: int) -> Evidence:
        """Return a copy with the verdicts of only the first `run_count` runs."""
        checked, flagged, unknown = (
            {index for index in indexes if index < run_count}
            for indexes in (self.checked, self.flagged, self.unknown)
        )
        return replace(self, checked=checked, flagged=flagged, unknown=unknown)


def evaluate_candidates(
    candidates: Iterable[Candidate], sample: SystemSample, tables: RuleDocument
) -> list[Evidence]:
    """Return the evidence for each of `candidates`, in a rule file with the sections `tables`."""
    runs, globs = sample.runs, sorted(map(escape_glob, sample.services))
    applies_to = {"applies_to": {"service": globs if globs[1:] else globs[0]}} if globs else {}
    has_sessions = any(run.traces[0].session_id for run in runs)
    indexes_by_tool: defaultdict[str | None, set[int]] = defaultdict(set)
    for index, run in enumerate(runs):
        for call in run.calls:
            if not call.services or not sample.services.isdisjoint(call.services):
                indexes_by_tool[call.name].add(index)
    groups: defaultdict[tuple[str, ...], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        groups[candidate.subject_tools].append(candidate)
    all_evidence = []
    for tools, group in groups.items():
        checked = {index for tool in tools for index in indexes_by_tool[tool]}
        checked = checked if tools else set(range(len(runs)))
        evidence = []
        for candidate in group:
            needs_session = has_sessions and tools and "forbid" not in candidate.definition
            scope = {"scope": "session"} if needs_session else {}
            evidence.append(Evidence(candidate, applies_to | scope | candidate.definition, checked))
        _evaluate_group(evidence, runs, tables)
        all_evidence += evidence
    return all_evidence


def _evaluate_group(group: list[Evidence], runs: Sequence[Run], tables: RuleDocument) -> None:
    """Record the verdicts of `group`, whose members have the same subject tools."""
    checked: set[int] = set()
    for indexes in batched(sorted(group[0].checked), _BATCH_SIZE, strict=False):
        if not group:
            break
        _record_verdicts(group, runs, indexes, tables)
        checked = checked.union(indexes)
        good_count = sum(bool(runs[index].success) for index in checked)
        for evidence in group:
            evidence.checked = checked
        group = [each for each in group if not _is_refuted(each, runs, good_count)]


def _is_refuted(evidence: Evidence, runs: Sequence[Run], good_count: int) -> bool:
    """Return whether so many of `good_count` runs fail the rule that no selection can keep it."""
    failure_count = sum(bool(runs[index].success) for index in evidence.flagged)
    return bool(evidence.candidate.subject_tools) and failure_count > max(
        _MIN_REFUTING_RUNS, _MIN_REFUTING_SHARE * good_count, len(evidence.flagged) / 3
    )


def _record_verdicts(
    group: list[Evidence], runs: Sequence[Run], indexes: Iterable[int], tables: RuleDocument
) -> None:
    rules = [{"id": f"rule-{index}"} | each.definition for index, each in enumerate(group)]
    ruleset = compile_document(tables | {"rules": rules})
    for index in indexes:
        traces = runs[index].traces
        if len(traces) == 1:
            session_results = [evaluate_trace(traces[0], ruleset)]
        else:
            session_results = evaluate_session(traces, ruleset)
        for trace, results in zip(traces, session_results, strict=True):
            for evidence, result in zip(group, results, strict=True):
                if result.verdict == "unknown":
                    evidence.unknown.add(index)
                elif result.verdict == "fail":
                    evidence.flagged.add(index)
                    if len(evidence.example_trace_ids) < _MAX_EXAMPLES:
                        evidence.example_trace_ids.append(trace.trace_id)
