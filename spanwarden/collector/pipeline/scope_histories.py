"""Builds and updates the histories of one `ScopeGroup`, in time slices."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from spanwarden.collector.pipeline.ruleset_cache import RuleSetCache
from spanwarden.collector.pipeline.scope_group import HistoryKey, ScopeGroup
from spanwarden.collector.pipeline.scope_index import ScopeIndex
from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.evaluation.evaluator import SETTLED, SessionOptions
from spanwarden.rules.evaluation.history import History, TraceInput
from spanwarden.rules.evaluation.masked_history import MaskedHistory
from spanwarden.rules.evaluation.other_services import is_clearable_rule
from spanwarden.rules.matching.expression_budget import ExpressionBudget, Sliced


@dataclass(slots=True)
class HistoryUpdater:
    """Applies `changed_traces` to histories. Raises `ScopeSizeError` above `max_bytes`."""

    group: ScopeGroup
    changed_traces: list[TraceState]
    assembled_traces: Collection[TraceState]
    index: ScopeIndex
    rulesets: RuleSetCache
    get_input: Callable[[TraceState], TraceInput]
    budget: ExpressionBudget
    max_bytes: int

    def update_history(self, key: HistoryKey) -> Sliced[set[bytes]]:
        """Update or build the history `key`, and return the members whose results may differ."""
        members = self.group.members
        traces = [
            trace
            for trace in self.changed_traces
            if trace.id in members
            and self._includes_service(key, members[trace.id].summary.service)
        ]
        if key not in self.group.histories or any(map(self._has_late_approval, traces)):
            trace_ids = yield from self.build_history(key)
        else:
            trace_ids = yield from self._apply_changes(key, traces)
        return {*map(bytes.fromhex, trace_ids), *(trace.id for trace in traces)}

    def build_history(self, key: HistoryKey) -> Sliced[set[str]]:
        """Create the history `key` from the stored members, and return its trace ids."""
        group, rules = self.group, self.group.get_view(self.rulesets.get_ruleset(key.version))
        if key.is_merged:
            history_rules = list(filter(is_clearable_rule, rules.rules))
            options = SessionOptions(has_sliding_windows=True)
        else:
            # A precondition with trace scope needs the session for its `scope: session` hint.
            history_rules = [
                r for r in rules.rules if r.scope != "trace" or r.traits.is_precondition
            ]
            options = SessionOptions(group.is_truncated)
        history_type = MaskedHistory if group.has_masks else History
        history = group.histories[key] = history_type(rules, history_rules, options)
        trace_ids: set[str] = set()
        summaries = (member.summary for member in group.members.values())
        for page in self.index.stream_traces(
            each for each in summaries if self._includes_service(key, each.service)
        ):
            if history_type is History and any(trace.header.masks for trace in page):
                group.has_masks = True
                return (yield from self.build_history(key))
            for trace in page:
                group.members[trace.id].results = trace.results
            trace_ids |= yield from history.update_traces(
                self._list_inputs(key, page), (), self.budget
            )
            group.check_size(self.max_bytes)
        return trace_ids

    def _apply_changes(self, key: HistoryKey, traces: list[TraceState]) -> Sliced[set[str]]:
        """Make `traces` the only changed traces in the history `key`; return the affected ids."""
        history = self.group.histories[key]
        departed_ids = [t.header.trace_id for t in set(self.changed_traces).difference(traces)]
        removed_ids = [trace_id for trace_id in departed_ids if trace_id in history]
        inputs = [
            (trajectory, state)
            for trace, (trajectory, state) in zip(
                traces, self._list_inputs(key, traces), strict=True
            )
            if trace in self.assembled_traces
            or not history.advance_settle_state(trajectory.trace_id, state)
        ]
        trace_ids = yield from history.update_traces(inputs, removed_ids, self.budget)
        self.group.replayed_count += max(len(trace_ids) - len(inputs), 0)
        self.group.check_size(self.max_bytes)
        return trace_ids

    def _has_late_approval(self, trace: TraceState) -> bool:
        """Return whether `trace` may have a pause whose resumption a history has already read."""
        return bool(trace.header.approvals and trace in self.assembled_traces) and any(
            source.max_end_time > trace.header.run.end for source in self.group.sources.values()
        )

    def _includes_service(self, key: HistoryKey, service: str | None) -> bool:
        systems = self.rulesets.get_ruleset(key.version).systems
        return key.is_merged or systems.get_system_key(service) == key.system

    def _list_inputs(self, key: HistoryKey, traces: Iterable[TraceState]) -> list[TraceInput]:
        if key.is_merged:
            return [(trace.get_trajectory(), SETTLED) for trace in traces]
        return list(map(self.get_input, traces))
