"""Evaluates the changes to one `ScopeGroup`, with the same results as batch evaluation.

A `History` makes the cost independent of the group's length. A very short group is evaluated as one
batch, which costs less than keeping rule state. All results are sparse.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain

from msgspec.structs import replace

from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.ruleset_cache import RuleSetCache
from spanwarden.collector.pipeline.scheduler import SettlePolicy
from spanwarden.collector.pipeline.scope_group import (
    HistoryKey,
    ScopeGroup,
    ScopeSizeError,
    summarize_trace,
)
from spanwarden.collector.pipeline.scope_histories import HistoryUpdater
from spanwarden.collector.pipeline.scope_index import ScopeIndex
from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.evaluation.evaluator import (
    SessionOptions,
    compute_session_results,
    compute_sparse_results,
    compute_user_results,
)
from spanwarden.rules.evaluation.history import TraceInput
from spanwarden.rules.evaluation.other_services import (
    apply_other_services,
    compute_conversation_results,
    depends_on_other_services,
    find_clearable_failures,
)
from spanwarden.rules.matching.expression_budget import ExpressionBudget, Sliced, retry_in_slices
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.traces.model import estimate_trajectory_bytes

type ResultsByTrace = dict[TraceState, list[Result]]
type _ResultsById = dict[bytes, list[Result]]

_PAGE_TRACES = 256
_OUT_OF_RANGE_MESSAGE = "a later trace may have met it, but its scope exceeds the memory limit"


@dataclass(slots=True)
class ScopeUpdate:
    """One evaluation of `group`, which is loaded, after a change to `changed_traces`.

    Between its time slices, other traces may be evicted, and `group` must not be modified.
    """

    group: ScopeGroup
    changed_traces: list[TraceState]
    """Includes the traces that have left the group."""
    assembled_traces: Collection[TraceState]
    """The traces that may have new steps. The others have only a new settle state."""
    index: ScopeIndex
    rulesets: RuleSetCache
    policy: SettlePolicy
    limits: PipelineLimits
    budget: ExpressionBudget
    now: float
    _start_time: int = 0
    """The earliest start time of a changed trace, before or after its change."""
    _services: set[str | None] = field(default_factory=set)
    """The former and current services of the changed traces."""

    def compute_results(self) -> Sliced[ResultsByTrace]:
        """Return the results in the group's scope for the changed and the affected traces."""
        group = self.group
        self._update_members()
        while True:
            try:
                results_by_id = yield from self._evaluate_members()
                break
            except ScopeSizeError:
                group.drop_older_members()
        results_by_trace = {}
        for trace in self.changed_traces:
            if group.scope_id in trace.scope_ids and trace.id not in group.members:
                results_by_trace[trace] = yield from self._evaluate_omitted_trace(trace)
        changed_ids = {trace.id for trace in self.changed_traces}
        affected_ids = [
            trace_id
            for trace_id, results in results_by_id.items()
            if trace_id in changed_ids or results != self._get_previous_results(trace_id)
        ]
        for trace in self.index.load_traces(affected_ids):
            results = results_by_id[trace.id]
            if trace.has_results and group.members[trace.id].summary.end_time < self._start_time:
                results = _limit_revisions(group.get_view(trace.rules), trace.results, results)
            group.record_results(trace.id, results)
            results_by_trace[trace] = results
        return results_by_trace

    def _update_members(self) -> None:
        group, summaries = self.group, []
        for trace in self.changed_traces:
            if previous := group.members.pop(trace.id, None):
                summaries.append(previous.summary)
            summaries.append(summarize_trace(trace))
            if group.scope_id in trace.scope_ids:
                group.add_member(summaries[-1])
                if trace.header.masks and not group.has_masks:
                    group.has_masks = True
                    group.histories.clear()
        self._start_time = min(summary.start_time for summary in summaries)
        self._services = {summary.service for summary in summaries}

    def _evaluate_members(self) -> Sliced[_ResultsById]:
        group = self.group
        traces = [trace for trace in self.changed_traces if trace.id in group.members]
        group.replayed_count = 0
        if len(group.members) <= len(traces) <= 1 and not group.is_truncated:
            group.histories.clear()
            group.drop_snapshots()
            return (yield from self._evaluate_only_member(*traces)) if traces else {}
        changed_ids = {trace.id for trace in traces}
        if len(group.members) <= self.limits.max_batch_scope_traces:
            group.histories.clear()
            return (yield from self._evaluate_batch(changed_ids))
        group.drop_snapshots()
        results_by_id: _ResultsById = {}
        updater = HistoryUpdater(
            group,
            self.changed_traces,
            self.assembled_traces,
            self.index,
            self.rulesets,
            self._get_input,
            self.budget,
            self.limits.max_scope_bytes,
        )
        for version, keys in self._select_histories().items():
            results: _ResultsById = {}
            for key in keys:
                trace_ids = yield from updater.update_history(key)
                results |= yield from self._evaluate_turns(key, trace_ids, changed_ids)
            yield from self._consult_other_systems(updater, version, results)
            results_by_id |= results
        return results_by_id

    def _evaluate_only_member(self, trace: TraceState) -> Sliced[_ResultsById]:
        rules, (trajectory, settle_state) = self.group.get_view(trace.rules), self._get_input(trace)
        evaluate = partial(compute_sparse_results, trajectory, rules, settle_state, self.budget)
        results = yield from retry_in_slices(self.budget, evaluate)
        self.group.has_clearable_failure |= depends_on_other_services(results, rules)
        return {trace.id: results}

    def _iter_affected_sources(self) -> Iterator[tuple[str, str | None]]:
        """Yield each rule set version and service that has a member whose results may change."""
        for (version, service), source in self.group.sources.items():
            if (source.has_failure or source.max_end_time >= self._start_time) and (
                self._get_rules(version).rules
            ):
                yield version, service

    def _select_histories(self) -> dict[str, list[HistoryKey]]:
        """Return by affected version the histories to update. Drop those that would be stale."""

        def is_changed(key: HistoryKey) -> bool:
            systems = self._get_rules(key.version).systems
            return key.system in map(systems.get_system_key, self._services)

        keys_by_version: dict[str, list[HistoryKey]] = {}
        for version, service in self._iter_affected_sources():
            key = HistoryKey(version, self._get_rules(version).systems.get_system_key(service))
            if key not in (keys := keys_by_version.setdefault(version, [])) and is_changed(key):
                keys.append(key)
        for key in list(self.group.histories):
            if (
                key.version not in keys_by_version
                if key.is_merged
                else is_changed(key) and key not in keys_by_version.get(key.version, ())
            ):
                del self.group.histories[key]
        return keys_by_version

    def _evaluate_turns(
        self, key: HistoryKey, trace_ids: set[bytes], changed_ids: set[bytes]
    ) -> Sliced[_ResultsById]:
        """Return the results of the `trace_ids` that are in `changed_ids` or have new results."""
        history, budget, affected_ids = self.group.histories[key], self.budget, []
        for trace_id in trace_ids:
            member = self.group.members[trace_id]
            if member.summary.version == key.version and (
                trace_id in changed_ids
                or history.may_have_new_results(trace_id.hex(), member.results)
            ):
                affected_ids.append(trace_id)
            if len(trace_ids) > 1 and budget.is_slice_over():
                yield
        results_by_id = {}
        pages = map(self.index.load_traces, batched(affected_ids, _PAGE_TRACES, strict=False))
        for trace in chain.from_iterable(pages):
            trajectory, settle_state = self._get_input(trace)
            history.advance_settle_state(trajectory.trace_id, settle_state)
            evaluate = partial(history.compute_turn_results, trajectory, budget)
            results_by_id[trace.id] = yield from retry_in_slices(budget, evaluate)
            if len(results_by_id) < len(affected_ids) and budget.is_slice_over():
                yield
        return results_by_id

    def _consult_other_systems(
        self, updater: HistoryUpdater, version: str, results_by_id: _ResultsById
    ) -> Sliced[None]:
        """Apply `apply_other_services` to `results_by_id`, and add the members that it affects."""
        group, rules = self.group, self._get_rules(version)
        merged_key = HistoryKey(version, None, is_merged=True)
        group.has_clearable_failure |= any(
            depends_on_other_services(results, rules) for results in results_by_id.values()
        )
        if not group.has_clearable_failure or rules.session_window is None:
            return
        services, get_system = (
            {service for _, service in group.sources},
            rules.systems.get_system_key,
        )
        if len(set(map(get_system, services))) == 1:
            return
        ids_by_key: dict[HistoryKey, set[bytes]] = {}
        for trace_id in (yield from updater.update_history(merged_key)) - results_by_id.keys():
            member = group.members[trace_id]
            if member.summary.version == version and depends_on_other_services(
                member.results, rules
            ):
                key = HistoryKey(version, get_system(member.summary.service))
                ids_by_key.setdefault(key, set()).add(trace_id)
        for key, trace_ids in ids_by_key.items():
            if key not in group.histories:
                yield from updater.build_history(key)
            results_by_id |= yield from self._evaluate_turns(key, trace_ids, trace_ids)
        for trace_id, results in results_by_id.items():
            if find_clearable_failures(results, rules):
                merged = group.histories[merged_key].resolve_sparse_results(trace_id.hex())
                service = group.members[trace_id].summary.service
                results[:] = apply_other_services(results, merged, service, services, rules)

    def _evaluate_batch(self, changed_ids: set[bytes]) -> Sliced[_ResultsById]:
        group = self.group
        snapshots = self._load_snapshots()
        trajectories = [snapshot.header for snapshot in snapshots]
        states = [self.policy.get_settle_state(snapshot, self.now) for snapshot in snapshots]
        is_session, results_by_id = group.scope_id[0] == "session", {}
        compute_results = compute_conversation_results if is_session else compute_user_results
        options = SessionOptions(group.is_truncated, budget=self.budget)
        for version in {version for version, _ in self._iter_affected_sources()}:
            rules = self._get_rules(version)
            evaluate = partial(compute_results, trajectories, rules, states, options)
            all_results = yield from retry_in_slices(self.budget, evaluate)
            for snapshot, results in zip(snapshots, all_results, strict=True):
                if group.members[snapshot.id].summary.version == version:
                    group.has_clearable_failure |= depends_on_other_services(results, rules)
                    results_by_id[snapshot.id] = results
        group.replayed_count = len(snapshots) - len(changed_ids)
        return results_by_id

    def _load_snapshots(self) -> list[TraceState]:
        """Return the snapshots of all members by start time, and load the missing ones."""
        group, members = self.group, self.group.members
        snapshots = [member.snapshot for member in members.values() if member.snapshot]
        group.snapshot_bytes = sum(snapshot.size_bytes for snapshot in snapshots)
        for page in self.index.stream_traces(m.summary for m in members.values() if not m.snapshot):
            for trace in page:
                trajectory = trace.get_trajectory()
                snapshot = TraceState(trace.id, trace.rules, trace.processing_state, trajectory)
                snapshot.size_bytes = estimate_trajectory_bytes(trajectory)
                members[trace.id].snapshot = snapshot
                members[trace.id].results = trace.results
                group.snapshot_bytes += snapshot.size_bytes
                snapshots.append(snapshot)
            group.check_size(self.limits.max_scope_bytes)
        return sorted(snapshots, key=lambda snapshot: (snapshot.header.run.start, snapshot.id))

    def _evaluate_omitted_trace(self, trace: TraceState) -> Sliced[list[Result]]:
        """Return the results of `trace`, which is older than every member."""
        rules, (trajectory, settle_state) = self.group.get_view(trace.rules), self._get_input(trace)
        options = SessionOptions(has_older_traces=True, budget=self.budget)
        evaluate = partial(compute_session_results, [trajectory], rules, [settle_state], options)
        (results,) = yield from retry_in_slices(self.budget, evaluate)
        return [
            replace(result, verdict="unknown", message=f"{result.message}; {_OUT_OF_RANGE_MESSAGE}")
            if result.verdict == "fail"
            and (rule := rules.get_rule(result.rule))
            and rule.scope != "trace"
            and rule.traits.is_revisable
            else result
            for result in results
        ]

    def _get_previous_results(self, trace_id: bytes) -> list[Result]:
        member = self.group.members[trace_id]
        return self._get_rules(member.summary.version).index.select_results(member.results)

    def _get_rules(self, version: str) -> RuleSet:
        return self.group.get_view(self.rulesets.get_ruleset(version))

    def _get_input(self, trace: TraceState) -> TraceInput:
        return trace.get_trajectory(), self.policy.get_settle_state(trace, self.now)


def _limit_revisions(rules: RuleSet, previous: list[Result], results: list[Result]) -> list[Result]:
    """Return `results`, with the `previous` one for each rule that a later trace cannot change.

    The traces that preceded an earlier turn may have been deleted, or may not be loaded.
    """
    index = rules.index
    previous_by_id = {result.rule: result for result in previous}
    result_by_id = {result.rule: result for result in results}
    for rule in filter(None, map(rules.get_rule, previous_by_id | result_by_id)):
        default_result = index.default_results[rule.id]
        previous_result = previous_by_id.get(rule.id, default_result)
        verdicts = result_by_id.get(rule.id, default_result).verdict, previous_result.verdict
        if not (
            rule.traits.is_revisable or rule.spec.on_unknown == "fail" or "unknown" in verdicts
        ):
            result_by_id[rule.id] = previous_result
    return index.sort_results(index.remove_defaults(result_by_id.values()))
