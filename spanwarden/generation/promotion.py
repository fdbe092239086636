"""Conversion of incidents, stored traces, sessions and trace files to case files."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from spanwarden.collector.operations import flush_collector
from spanwarden.errors import InputError, NotFoundError
from spanwarden.generation.case_builder import AnonymizationOptions, GeneratedCaseFile, build_case
from spanwarden.generation.case_directory import (
    CaseDirectory,
    PromotionResult,
    mark_incidents_promoted,
)
from spanwarden.generation.user_context import merge_user_context, select_case_rules
from spanwarden.generation.violation_groups import ViolationGroup, ViolationGrouper
from spanwarden.replay.cases.files import CASE_FILE_SUFFIX, compile_rule_document
from spanwarden.rules.evaluation.batch import get_start_sort_key, group_traces
from spanwarden.rules.evaluation.evaluator import evaluate_session, evaluate_users
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.client import StoreConnection
from spanwarden.storage.queries import incidents, rulesets, traces
from spanwarden.storage.queries.incidents import Incident, IncidentFilter
from spanwarden.storage.queries.suite_runs import find_traces_containing
from spanwarden.storage.trace_rows import StoredTrace
from spanwarden.traces.denials import restore_denied_calls
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.model import ExtractionOptions, Trajectory
from spanwarden.traces.reader import TraceReader

# The limit on preceding traces that a case includes. It does not apply to session rules.
_MAX_CONTEXT_TRACES = 10
_MAX_DENIALS_PER_FINGERPRINT = 100


class CasePromoter:
    """Collects violation groups from any combination of sources, then writes their cases."""

    def __init__(
        self,
        store: StoreConnection | None,
        *,
        rules: RuleSet | None = None,
        rule_ids: Sequence[str] = (),
        case_per_trace: bool = False,
        anonymization: AnonymizationOptions | None = None,
    ) -> None:
        """Use `rules` instead of each trace's stored rules, and only violations of `rule_ids`."""
        self._store = store
        self._rules_override = rules
        self._rule_ids = rule_ids
        self._anonymization = anonymization or AnonymizationOptions()
        self._case_per_trace = case_per_trace
        self._discovered_groups = ViolationGrouper(group_by_fingerprint=not case_per_trace)
        self._requested_groups = ViolationGrouper(group_by_fingerprint=False)
        self._sessions_by_trace_id: dict[str, Sequence[Trajectory]] = {}
        self._file_traces: list[Trajectory] = []
        self._file_user_results: dict[str, list[Result]] = {}
        self._rules_by_version: dict[str, RuleSet] = {}

    def add_incidents(self, incident_filter: IncidentFilter) -> None:
        """Add the incidents that match `incident_filter`, except dismissed and retracted ones."""
        states = ("open", "acknowledged", "promoted")
        incident_filter = msgspec.structs.replace(incident_filter, states=states)
        by_trace_id: dict[str, list[Incident]] = {}
        for incident in self._connection.run_operation(incidents.list_incidents, incident_filter):
            by_trace_id.setdefault(incident.trace_id, []).append(incident)
        for stored in traces.stream_traces(self._connection, list(by_trace_id)):
            self._add_stored_results(self._discovered_groups, stored, by_trace_id[stored.trace_id])
        denial_filter = msgspec.structs.replace(incident_filter, states=("blocked",))
        denial_counts: Counter[str | None] = Counter()
        for incident in self._connection.run_operation(incidents.list_incidents, denial_filter):
            denial_counts[incident.fingerprint] += 1
            if self._is_rule_selected(incident.rule) and (
                self._case_per_trace
                or denial_counts[incident.fingerprint] <= _MAX_DENIALS_PER_FINGERPRINT
            ):
                with contextlib.suppress(NotFoundError):
                    self._add_denial(self._discovered_groups, incident)

    def add_trace(self, reference: str) -> None:
        """Add the trace that `reference` identifies: a trace id, its prefix or an incident id."""
        denial_filter = IncidentFilter(ids=(reference,), states=("blocked",))
        for denial in self._connection.run_operation(incidents.list_incidents, denial_filter):
            if not self._add_denial(self._requested_groups, denial):
                raise InputError(f"the trace of incident {reference} shows no violation to record")
            return
        stored = self._connection.run_operation(traces.read_trace, reference)
        trace_incidents = self._list_incidents([stored.trace_id])
        selected = [incident for incident in trace_incidents if incident.id == reference]
        selected = selected or [i for i in trace_incidents if self._is_rule_selected(i.rule)]
        if selected and self._rules_override is None:
            self._add_stored_results(self._requested_groups, stored, selected)
            return
        rules = self._load_rules(stored.ruleset)
        session = self._load_session(
            stored.decode_trajectory(), rules, full_session=bool(rules.session_window)
        )
        self._evaluate_and_add(
            self._requested_groups, session, rules, trace_incidents, start_index=len(session) - 1
        )

    def add_session(self, session_id: str) -> None:
        """Add all stored traces of `session_id` as one case."""
        trace_ids = self._find_session_trace_ids(session_id)
        if not trace_ids:
            raise NotFoundError(f"there is no session {session_id!r} in the store")
        stored_traces = list(traces.stream_traces(self._connection, trace_ids[::-1]))
        rules = self._load_rules(stored_traces[-1].ruleset)
        sessions: dict[object, list[Trajectory]] = {}
        for trace in (stored.decode_trajectory() for stored in stored_traces):
            sessions.setdefault(rules.systems.get_key(trace, "session"), []).append(trace)
        session_incidents = self._list_incidents(trace_ids)
        for session in sessions.values():
            self._evaluate_and_add(
                self._requested_groups, session, rules, session_incidents, full_session=True
            )

    def add_files(self, trajectories: Iterable[Trajectory], rules: RuleSet) -> None:
        """Add the violations of `rules` in `trajectories`, which were read from files.

        Passing sessions are added only if there is no violation, or with `case_per_trace`.
        """
        groups = self._discovered_groups
        agent_traces = (trace for trace in trajectories if trace.is_agent)
        get_key = partial(rules.systems.get_key, scope="session")
        sessions = list(group_traces(agent_traces, lambda trace: trace, get_key))
        self._file_traces += itertools.chain.from_iterable(sessions)
        if rules.user_window is not None:
            file_traces = sorted(self._file_traces, key=get_start_sort_key)
            self._file_user_results = _compute_user_results(file_traces, rules)
        passing_sessions = [
            session
            for session in sessions
            if not self._evaluate_and_add(groups, session, rules, include_passing=False)
        ]
        if not self._rule_ids and (self._case_per_trace or not groups):
            for session in passing_sessions:
                self._evaluate_and_add(groups, session, rules, full_session=True)

    def write_cases(
        self, output_directory: Path, limit: int = 0, *, dry_run: bool = False
    ) -> Iterator[PromotionResult]:
        """Write a case for each of the first `limit` groups (0 for all) that no case covers.

        No file is overwritten. Incidents are marked as promoted after their case is on disk.
        """
        directory = CaseDirectory(output_directory, self._store, dry_run=dry_run)
        groups = [(group, True) for group in self._requested_groups.rank_groups()]
        groups += [(group, self._case_per_trace) for group in self._discovered_groups.rank_groups()]
        for group, is_per_trace in groups[: limit or None]:
            yield directory.add_group(group, self.build_case_file, is_per_trace=is_per_trace)

    def build_case_file(
        self, group: ViolationGroup, overrides: dict[str, Any] | None = None
    ) -> GeneratedCaseFile:
        rule_ids = {result.rule for result in group.violations}
        rules = group.rules
        scopes = {rule.scope for rule in rules.rules if rule.id in rule_ids}
        session = self._sessions_by_trace_id.get(group.trace.trace_id)
        session = session or self._load_session(
            group.trace, rules, full_session="session" in scopes
        )
        if "user" in scopes:
            session = self._load_user_context(session, rules.select_rules(rule_ids))
            group = dataclasses.replace(group, rules=select_case_rules(session, rules, rule_ids))
        if not self._file_traces and not rules.extraction_options.definitions:
            session = self._load_tool_definitions(session)
        return build_case(group, session, self._find_traces, self._anonymization, overrides)

    def get_requested_groups(self) -> list[ViolationGroup]:
        return self._requested_groups.rank_groups()

    @property
    def _connection(self) -> StoreConnection:
        assert self._store is not None, "only files can be read without a store"
        return self._store

    def _is_rule_selected(self, rule_id: str) -> bool:
        return not self._rule_ids or rule_id in self._rule_ids

    def _list_incidents(self, trace_ids: Sequence[str]) -> list[Incident]:
        incident_filter = IncidentFilter(trace_ids=tuple(trace_ids))
        matches = self._connection.run_operation(incidents.list_incidents, incident_filter)
        return [incident for incident in matches if incident.state not in ("retracted", "blocked")]

    def _find_session_trace_ids(self, session_id: str) -> list[str]:
        trace_filter = traces.TraceFilter(session_id=session_id)
        return self._connection.run_operation(traces.find_traces, trace_filter)

    def _load_rules(self, version: str) -> RuleSet:
        if self._rules_override is not None:
            return self._rules_override
        if version not in self._rules_by_version:
            document = self._connection.run_operation(rulesets.read_ruleset, version)
            self._rules_by_version[version] = compile_rule_document(document)
        return self._rules_by_version[version]

    def _add_denial(self, groups: ViolationGrouper, incident: Incident) -> bool:
        """Add the denied call of `incident` as an attempt; return whether it violates its rule."""
        stored = self._connection.run_operation(traces.read_trace, incident.id)
        rules = self._load_rules(stored.ruleset)
        trace = restore_denied_calls(stored.decode_trajectory())
        session = self._load_session(trace, rules, full_session=bool(rules.session_window))
        return self._evaluate_and_add(
            groups,
            session,
            rules,
            [msgspec.structs.replace(incident, trace_id=trace.trace_id)],
            start_index=len(session) - 1,
            include_passing=False,
            only_rule_id=incident.rule,
        )

    def _add_stored_results(
        self, groups: ViolationGrouper, stored: StoredTrace, trace_incidents: list[Incident]
    ) -> None:
        trace, results = stored.decode_trajectory(), stored.decode_results()
        violations_by_rule = {result.rule: result for result in results if result.verdict == "fail"}
        for incident in trace_incidents:
            if incident.rule in violations_by_rule and self._is_rule_selected(incident.rule):
                violation = violations_by_rule[incident.rule]
                if not trace.ended and violation.step and violation.step.kind == "run":
                    # A hung run violated its rule during idle time, which no span records.
                    idle_seconds = max(0, incident.opened_at.timestamp() - stored.received_at)
                    trace.run.end += int((idle_seconds + 1) * 1e9)
                rules = self._load_rules(stored.ruleset)
                groups.add_violation(trace, rules, results, violation, incident.id)

    def _evaluate_and_add(
        self,
        groups: ViolationGrouper,
        session: Sequence[Trajectory],
        rules: RuleSet,
        session_incidents: Sequence[Incident] = (),
        *,
        start_index: int = 0,
        full_session: bool = False,
        include_passing: bool = True,
        only_rule_id: str | None = None,
    ) -> bool:
        """Add the violations in `session[start_index:]` to `groups`; return whether any exists."""
        incident_ids = {(i.trace_id, i.rule): i.id for i in session_incidents}
        session_results = evaluate_session(session, rules.session_view)
        if rules.user_window is not None:
            user_results = self._file_user_results
            if any(trace.trace_id not in user_results for trace in session):
                user_results = _compute_user_results(self._load_user_context(session, rules), rules)
            session_results = [
                rules.merge_results(results, user_results[trace.trace_id])
                for trace, results in zip(session, session_results, strict=True)
            ]
        has_violation = False
        for index in range(start_index, len(session)):
            trace, results = session[index], session_results[index]
            for result in results:
                is_failure = result.verdict == "fail" and only_rule_id in (None, result.rule)
                if is_failure and self._is_rule_selected(result.rule):
                    case_traces = session if full_session else session[: index + 1]
                    self._sessions_by_trace_id[case_traces[-1].trace_id] = case_traces
                    incident_id = incident_ids.get((trace.trace_id, result.rule))
                    groups.add_violation(case_traces[-1], rules, results, result, incident_id)
                    has_violation = True
        if include_passing and not has_violation and not self._rule_ids:
            if not session[-1].is_agent:
                raise InputError(f"trace {session[-1].trace_id} contains no agent step")
            self._sessions_by_trace_id[session[-1].trace_id] = session
            groups.add_violation(session[-1], rules, session_results[-1], None)
        return has_violation

    def _load_session(
        self, trace: Trajectory, rules: RuleSet, *, full_session: bool
    ) -> list[Trajectory]:
        """Return the stored traces that precede `trace` in its session, followed by `trace`."""
        if trace.session_id is None:
            return [trace]
        ids = self._find_session_trace_ids(trace.session_id)
        older_ids = ids[ids.index(trace.trace_id) + 1 :] if trace.trace_id in ids else []
        older = (s.decode_trajectory() for s in traces.stream_traces(self._connection, older_ids))
        key = rules.systems.get_key(trace, "session")
        preceding = (other for other in older if rules.systems.get_key(other, "session") == key)
        limit = None if full_session else _MAX_CONTEXT_TRACES
        return [*reversed(list(itertools.islice(preceding, limit))), trace]

    def _load_user_context(self, session: Sequence[Trajectory], rules: RuleSet) -> list[Trajectory]:
        """Return `session` with its users' earlier traces, from the same files or the store."""
        if session[-1].trace_id in self._file_user_results:
            return merge_user_context(session, self._file_traces, rules)
        # The filter is on start times, so the second window covers the duration of a trace.
        min_start_seconds = session[0].run.start / 1e9 - 2 * (rules.user_window or 0)
        since = datetime.fromtimestamp(max(min_start_seconds, 0), UTC)
        trace_ids = [
            trace_id
            for user_id in {trace.user_id for trace in session} - {None}
            for trace_id in self._connection.run_operation(
                traces.find_traces, traces.TraceFilter(user_id=user_id, since=since)
            )
        ]
        stored_traces = traces.stream_traces(self._connection, trace_ids)
        return merge_user_context(session, (s.decode_trajectory() for s in stored_traces), rules)

    def _load_tool_definitions(self, session: Sequence[Trajectory]) -> list[Trajectory]:
        """Return `session` with `definitions`, which a store keeps only in the original spans."""
        trace_ids = [trace.trace_id for trace in session[-_MAX_CONTEXT_TRACES - 1 :]]
        requests = []
        with contextlib.suppress(InputError):  # The operation does not support several daemons.
            requests = self._connection.run_operation(traces.read_original_requests, trace_ids)
        reader = TraceReader(options=ExtractionOptions(definitions=True))
        definitions = {t.trace_id: t.definitions for t in read_trajectories(requests, reader)}
        return [
            msgspec.structs.replace(trace, definitions=definitions.get(trace.trace_id))
            for trace in session
        ]

    def _find_traces(self, tools: list[str], values: list[str]) -> Iterator[Trajectory]:
        yield from self._file_traces
        if self._store is not None:
            trace_ids = self._store.run_operation(find_traces_containing, tools, values)
            for stored in traces.stream_traces(self._store, trace_ids, ["tool", "user"]):
                yield stored.decode_trajectory()


def _compute_user_results(
    trajectories: Sequence[Trajectory], rules: RuleSet
) -> dict[str, list[Result]]:
    trace_ids = (trace.trace_id for trace in trajectories)
    return dict(zip(trace_ids, evaluate_users(trajectories, rules), strict=True))


def flush_pending_masks(store: StoreConnection) -> None:
    """Make a running daemon mask the secrets that it has identified but not yet replaced."""
    with contextlib.suppress(InputError):  # There is no daemon, or there are several.
        store.run_operation(flush_collector)


def promote_incident(
    store: StoreConnection, incident_id: str, masking_patterns: Sequence[str] = ()
) -> GeneratedCaseFile:
    """Build the anonymized case for `incident_id`, and mark the incident as promoted.

    The returned `name` includes the case file suffix.
    """
    incident = store.run_operation(incidents.read_incident, incident_id)
    if incident.state == "retracted":
        raise InputError(f"incident {incident.id} was retracted, so it has no violation to record")
    flush_pending_masks(store)
    promoter = CasePromoter(store, anonymization=AnonymizationOptions(patterns=masking_patterns))
    promoter.add_trace(incident.id)
    (group,) = promoter.get_requested_groups()
    case_file = promoter.build_case_file(group)
    filename = case_file.name + CASE_FILE_SUFFIX
    mark_incidents_promoted(store, group.fingerprint_by_incident_id, filename)
    return case_file._replace(name=filename)
