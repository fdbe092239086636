"""Indexes traces by session and user, and loads and evicts the state of each `ScopeGroup`."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from operator import attrgetter

from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.ruleset_cache import RuleSetCache
from spanwarden.collector.pipeline.scope_group import (
    MEMBER_OVERHEAD_BYTES,
    ScopeGroup,
    summarize_trace,
)
from spanwarden.collector.pipeline.trace_cache import TraceCache
from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.storage.trace_chunks import split_by_size
from spanwarden.storage.trace_repository import ScopeId, ScopeTrace, TraceRepository

_LARGE_GROUP_BYTES = 2**20
_MAX_PREFETCHED_MEMBERS = 64
_PAGE_BYTES = 2**20


class ScopeIndex:
    """`load_into_cache` loads stored traces into `cache`, and passes each to `index_trace`."""

    def __init__(
        self,
        repository: TraceRepository,
        cache: TraceCache,
        rulesets: RuleSetCache,
        limits: PipelineLimits,
        load_into_cache: Callable[[Iterable[bytes]], None],
    ) -> None:
        self.groups: dict[ScopeId, ScopeGroup] = {}
        self._repository = repository
        self._cache = cache
        self._rulesets = rulesets
        self._limits = limits
        self._load_into_cache = load_into_cache
        self._indexes_users = False
        self._departures: list[tuple[ScopeId, TraceState]] = []
        # Separate limits prevent many small groups from evicting one that is costly to rebuild.
        self._small_groups = _GroupQueue(limits.max_small_scope_bytes)
        self._large_groups = _GroupQueue(limits.max_scope_bytes)

    def index_trace(self, trace: TraceState) -> None:
        """Move `trace` to the groups of its current ids."""
        header = trace.header
        scope_ids: tuple[ScopeId, ...] = ()
        if header.is_agent:
            if header.session_id is not None:
                scope_ids = (("session", header.environment, header.session_id),)
            if self._indexes_users and header.user_id is not None:
                scope_ids += (("user", header.environment, header.user_id),)
        if scope_ids == trace.scope_ids:
            return
        for scope_id in trace.scope_ids:
            if scope_id not in scope_ids:
                self._departures.append((scope_id, trace))
                self._remove_from_group(self.groups[scope_id], trace)
        trace.set_scope_ids(scope_ids)
        for scope_id in scope_ids:
            self.get_or_create_group(scope_id).cached_traces.add(trace)

    def remove_trace(self, trace: TraceState) -> None:
        """Record that `trace` has left the cache."""
        for scope_id in trace.scope_ids:
            self._remove_from_group(self.groups[scope_id], trace)

    def get_or_create_group(self, scope_id: ScopeId) -> ScopeGroup:
        if (group := self.groups.get(scope_id)) is None:
            is_stored = self._repository.may_contain_scope(scope_id[2])
            group = self.groups[scope_id] = ScopeGroup(scope_id, not is_stored)
        return group

    def index_users_if_needed(self) -> None:
        """Start to index by user once a loaded rule has user scope."""
        if self._rulesets.user_lookback_seconds is not None and not self._indexes_users:
            self._indexes_users = True
            for trace in self._cache.traces_by_id.values():
                self.index_trace(trace)

    def pop_departures(self) -> list[tuple[ScopeId, TraceState]]:
        """Return the traces whose ids have changed since the last call, with each former id."""
        departures, self._departures = self._departures, []
        return departures

    def load_members(self, min_end_times: Mapping[ScopeGroup, float]) -> None:
        """Replace the members of each group by its traces that end from its time (ns) on."""
        # More members than this exceed the size limit, so the omission is never unnoticed.
        limit = 2 * self._limits.max_scope_bytes // MEMBER_OVERHEAD_BYTES
        stored_ids = {
            g.scope_id: time for g, time in min_end_times.items() if not g.is_fully_cached
        }
        stored_by_scope_id = self._repository.find_scope_traces(stored_ids, limit)
        for group, min_end_time in min_end_times.items():
            group.unload_members()
            group.is_loaded, group.min_end_time = True, min_end_time
            for summary in stored_by_scope_id.get(group.scope_id, ()):
                if summary.trace_id not in self._cache.traces_by_id:
                    group.add_member(summary)
            for trace in group.cached_traces:
                group.add_member(summarize_trace(trace))
            group.has_clearable_failure = any(each.has_failure for each in group.sources.values())

    def prefetch_members(self, groups: Iterable[ScopeGroup]) -> None:
        """Cache the members of the small `groups` that have no state, with one query for all."""
        summaries = [
            member.summary
            for group in groups
            if not (group.histories or group.snapshot_bytes)
            and 1 < len(group.members) <= _MAX_PREFETCHED_MEMBERS
            for trace_id, member in group.members.items()
            if trace_id not in self._cache.traces_by_id
        ]
        pages = split_by_size(summaries, _get_content_bytes, self._limits.max_commit_bytes)
        self._load_into_cache(summary.trace_id for summary in next(pages, ()))

    def stream_traces(self, summaries: Iterable[ScopeTrace]) -> Iterator[list[TraceState]]:
        """Yield the traces of `summaries` in pages, by start time, without caching them.

        Truncated steps are restored from the journal, up to `max_trace_bytes` in total.
        """
        remaining_bytes = self._limits.max_trace_bytes
        ordered = sorted(summaries, key=attrgetter("start_time", "trace_id"))
        for page in split_by_size(ordered, _get_content_bytes, _PAGE_BYTES):
            traces = self._cache.read_traces([summary.trace_id for summary in page])
            for index, trace in enumerate(traces):
                if remaining_bytes > 0 and trace.needs_original_spans:
                    (traces[index],) = self.load_traces([trace.id])
                    remaining_bytes -= traces[index].size_bytes
            yield traces

    def cache_traces(self, trace_ids: Collection[bytes]) -> list[TraceState]:
        """Cache and return the traces among `trace_ids` that exist, in that order."""
        self._load_into_cache(trace_ids)
        return list(filter(None, map(self._cache.traces_by_id.get, trace_ids)))

    def load_traces(self, trace_ids: Collection[bytes]) -> list[TraceState]:
        """Return `cache_traces(trace_ids)`, with truncated steps restored from the journal."""
        traces = self.cache_traces(trace_ids)
        for trace in traces:
            if trace.needs_original_spans and not trace.new_spans:
                self._cache.restore_steps(trace, self._rulesets.reader)
        return traces

    def record_use(self, group: ScopeGroup) -> None:
        """Update the size of `group`, and unload the least recently used ones above the limit."""
        size_bytes = group.estimate_size_bytes()
        self.pin_group(group)
        queue = self._large_groups if size_bytes >= _LARGE_GROUP_BYTES else self._small_groups
        queue.size_by_group[group] = size_bytes
        queue.total_bytes += size_bytes
        while queue.total_bytes > queue.max_bytes:
            self.unload_group(next(iter(queue.size_by_group)))

    def unload_group(self, group: ScopeGroup) -> None:
        self.pin_group(group)
        group.unload_members()
        if not group.cached_traces:
            self.groups.pop(group.scope_id, None)

    def discard_traces(self, trace_ids: set[bytes]) -> None:
        """Unload the groups that contain one of `trace_ids`, which have been deleted."""
        for queue in (self._small_groups, self._large_groups):
            for group in list(queue.size_by_group):
                if not group.members.keys().isdisjoint(trace_ids):
                    self.unload_group(group)

    def pin_group(self, group: ScopeGroup) -> None:
        """Exempt `group` from eviction until `record_use`."""
        for queue in (self._small_groups, self._large_groups):
            queue.total_bytes -= queue.size_by_group.pop(group, 0)

    def _remove_from_group(self, group: ScopeGroup, trace: TraceState) -> None:
        group.is_fully_cached = False
        group.cached_traces.remove(trace)
        if not (group.cached_traces or group.is_loaded):
            del self.groups[group.scope_id]


class _GroupQueue:
    """Loaded groups with their sizes, least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.total_bytes = 0
        self.size_by_group: OrderedDict[ScopeGroup, int] = OrderedDict()


def _get_content_bytes(summary: ScopeTrace) -> int:
    return summary.content_bytes
