"""What the pipeline retains of the traces that share a session id or a user id."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.evaluation.history import History
from spanwarden.rules.evaluation.masked_history import MaskedHistory
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.trace_repository import ScopeId, ScopeTrace

MEMBER_OVERHEAD_BYTES = 1024


class ScopeSizeError(Exception):
    """The state of a group exceeds its memory limit."""


class HistoryKey(NamedTuple):
    """A history that holds all members in `system`, under the rule set `version`."""

    version: str
    system: str | None
    is_merged: bool = False
    """Whether it instead holds the members of all systems, for `apply_other_services`."""


@dataclass(slots=True)
class ScopeMember:
    summary: ScopeTrace
    results: list[Result] = field(default_factory=list)
    """The last known sparse results, once a history or a snapshot has the trace."""
    snapshot: TraceState | None = None
    """The trace without its spans, retained only for batch evaluation."""


@dataclass(slots=True)
class SourceSummary:
    """Bounds on the members that have one rule set version and one service."""

    max_end_time: int = 0
    has_failure: bool = False


@dataclass(slots=True, eq=False)
class ScopeGroup:
    """The traces with `scope_id` in all services, since each rule set version has its `systems`.

    Everything except `cached_traces` can be rebuilt from the cache and the store.
    """

    scope_id: ScopeId
    is_fully_cached: bool
    """Whether the store has no trace of the group besides `cached_traces`."""
    cached_traces: set[TraceState] = field(default_factory=set)
    is_loaded: bool = False
    members: dict[bytes, ScopeMember] = field(default_factory=dict)
    """Once `is_loaded`, every trace that ends from `min_end_time` on."""
    min_end_time: float = -math.inf
    is_truncated: bool = False
    """Whether the size limit has removed members that a rule may need."""
    sources: dict[tuple[str, str | None], SourceSummary] = field(default_factory=dict)
    """By rule set version and service."""
    histories: dict[HistoryKey, History | MaskedHistory] = field(default_factory=dict)
    snapshot_bytes: int = 0
    has_masks: bool = False
    has_clearable_failure: bool = False
    """Whether the steps of another system may change a result."""
    replayed_count: int = 0
    """The number of unchanged members that the last evaluation processed again."""

    def estimate_size_bytes(self) -> int:
        history_bytes = sum([history.size_bytes for history in self.histories.values()])
        return MEMBER_OVERHEAD_BYTES * (len(self.members) + 1) + history_bytes + self.snapshot_bytes

    def check_size(self, max_bytes: int) -> None:
        if self.members and self.estimate_size_bytes() > max_bytes:
            raise ScopeSizeError

    def get_view(self, rules: RuleSet) -> RuleSet:
        """Return the part of `rules` that is evaluated for this group."""
        return rules.session_view if self.scope_id[0] == "session" else rules.user_view

    def add_member(self, summary: ScopeTrace) -> None:
        """Add or replace the member `summary`, unless it ends before `min_end_time`."""
        if summary.end_time < self.min_end_time:
            self.members.pop(summary.trace_id, None)
            return
        self.members[summary.trace_id] = ScopeMember(summary)
        source = self.sources.setdefault((summary.version, summary.service), SourceSummary())
        source.max_end_time = max(source.max_end_time, summary.end_time)
        source.has_failure |= summary.has_failure

    def record_results(self, trace_id: bytes, results: list[Result]) -> None:
        if member := self.members.get(trace_id):
            member.results, summary = results, member.summary
            self.sources[summary.version, summary.service].has_failure |= _has_failure(results)

    def drop_older_members(self) -> None:
        """Remove the older half of the members, and the state that includes them."""
        end_times = sorted(member.summary.end_time for member in self.members.values())
        self.min_end_time, self.is_truncated = end_times[(len(end_times) - 1) // 2] + 1, True
        self.members = {
            trace_id: member
            for trace_id, member in self.members.items()
            if member.summary.end_time >= self.min_end_time
        }
        self.histories.clear()
        self.drop_snapshots()

    def drop_snapshots(self) -> None:
        for member in self.members.values() if self.snapshot_bytes else ():
            member.snapshot = None
        self.snapshot_bytes = 0

    def unload_members(self) -> None:
        self.members, self.sources, self.histories = {}, {}, {}
        self.is_loaded = self.is_truncated = self.has_masks = self.has_clearable_failure = False
        self.snapshot_bytes = self.replayed_count = 0


def summarize_trace(trace: TraceState) -> ScopeTrace:
    header = trace.header
    return ScopeTrace(
        trace.id,
        trace.processing_state.ruleset_version,
        header.service,
        header.run.start,
        header.run.end,
        trace.size_bytes,
        _has_failure(trace.results),
    )


def _has_failure(results: list[Result]) -> bool:
    return any(result.verdict in ("fail", "unknown") for result in results)
