"""The trace processor: journaled batches and a time in, a `CommitBatch` out."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from spanwarden.collector.backlog import JournaledBatch
from spanwarden.collector.pipeline.commit_batch import CommitBatch, CommitBatchBuilder
from spanwarden.collector.pipeline.decided_results import MessageMasker, keep_decided_results
from spanwarden.collector.pipeline.dirty_traces import DirtyTraces
from spanwarden.collector.pipeline.evaluation import TraceEvaluator
from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.pending_records import PendingRecords
from spanwarden.collector.pipeline.ruleset_cache import RuleSetCache
from spanwarden.collector.pipeline.scheduler import SettlePolicy, TimerHeap
from spanwarden.collector.pipeline.scope_index import ScopeIndex
from spanwarden.collector.pipeline.trace_cache import TraceCache
from spanwarden.collector.pipeline.trace_state import TraceState
from spanwarden.rules.results import Result
from spanwarden.storage.journal import JournalEntry
from spanwarden.storage.trace_chunks import split_by_size
from spanwarden.storage.trace_repository import TraceRepository
from spanwarden.traces.normalization.span import NormalizedSpan

if TYPE_CHECKING:
    from spanwarden.traces.dialects.mapping_settings import SpanMapping

_DEADLINE_BATCH_SIZE = 2000


class TraceProcessor:
    """Evaluates traces as their spans arrive, reading `repository` and writing nothing.

    It is not thread-safe. Each `now` argument is a time on the settle clock. Write each batch from
    `prepare_commit` until one is not partial, then call `complete_commit`. If a write fails,
    discard the processor.
    """

    def __init__(
        self,
        repository: TraceRepository,
        policy: SettlePolicy,
        mapping: SpanMapping | None,
        limits: PipelineLimits,
    ) -> None:
        self._repository = repository
        self._policy = policy
        self._limits = limits
        self._mask_message: MessageMasker | None = None
        self._rulesets = RuleSetCache(repository, mapping)
        self._cache = TraceCache(repository, self._rulesets.get_ruleset, limits)
        self._scopes = ScopeIndex(
            repository, self._cache, self._rulesets, limits, self._load_traces
        )
        self._builder = CommitBatchBuilder(
            repository, policy.settle_seconds, limits.max_content_bytes
        )
        self._evaluator = TraceEvaluator(
            policy, self._scopes, self._rulesets, limits, self._builder.record_cpu_sample
        )
        self._dirty_traces = DirtyTraces(policy.settle_seconds)
        self._timers = TimerHeap()
        self._added_spans: dict[TraceState, list[NormalizedSpan]] = {}
        """The spans that were ingested since the last `advance_time`."""
        self._closed_traces: set[TraceState] = set()
        """The traces that expect no more spans."""
        self._evicted_traces: set[TraceState] = set()
        """The traces that `complete_commit` will evict."""
        self._next_stored_deadline = 0.0
        """The earliest deadline among the traces that are not cached."""
        self._pending_records = PendingRecords(
            repository.count_unsettled_spans(), policy.settle_seconds
        )
        self.next_entry_number = self._builder.replay_from
        self.unevaluated_record_count = 0
        self.uncommitted_record_count = 0

    @property
    def pending_record_count(self) -> int:
        return self._pending_records.record_count

    @property
    def cached_trace_count(self) -> int:
        return len(self._cache.traces_by_id)

    @property
    def has_incident_changes(self) -> bool:
        """Whether an incident has changed since the last commit."""
        return bool(self._dirty_traces.traces_with_incident_changes)

    @property
    def has_suspended_evaluations(self) -> bool:
        return bool(self._evaluator.suspended_traces or self._evaluator.waiting_traces)

    @property
    def is_over_limit(self) -> bool:
        return self._cache.is_over_limit()

    def get_next_deadline(self) -> float:
        """Return the time until which the processor is idle, unless a batch arrives."""
        if (
            self._dirty_traces
            or self._added_spans
            or self._closed_traces
            or self.has_suspended_evaluations
            or self.uncommitted_record_count
        ):
            return 0.0
        return min(
            self._timers.get_next_deadline(),
            self._next_stored_deadline,
            self._pending_records.get_next_settle_time(),
        )

    def split_stored_traces(self, batches: Sequence[JournaledBatch]) -> list[list[bytes]]:
        """Return the ids of the traces that `batches` would reload, in groups of bounded size."""
        trace_ids = {
            trace_id
            for batch in batches
            for trace_id in batch.trace_ids
            if trace_id not in self._cache.traces_by_id
        }
        sizes = self._repository.read_content_sizes(trace_ids) if len(trace_ids) > 1 else []
        groups = split_by_size(sizes, lambda item: item[1], self._limits.max_commit_bytes)
        return [[trace_id for trace_id, _ in group] for group in groups]

    def ingest_batches(
        self, batches: Sequence[JournaledBatch], skipped_ids: Collection[bytes] = ()
    ) -> None:
        """Add the spans of `batches`, in journal order. Replaying a batch changes no trace.

        `skipped_ids` are the traces to which `add_spans` has already added `batches`.
        """
        self.add_spans(batches, lambda trace_id: trace_id not in skipped_ids)
        for entry, *_ in batches:
            self.next_entry_number = entry.number + 1
            self.unevaluated_record_count += entry.record_count
            self.uncommitted_record_count += entry.record_count
            if not entry.imported:
                self._pending_records.add_records(entry.arrival_time, entry.record_count)

    def add_spans(
        self, batches: Sequence[JournaledBatch], is_selected: Callable[[bytes], bool]
    ) -> None:
        """Add the spans of `batches` whose trace id `is_selected`; keep the checkpoint."""
        last_entry_by_id: dict[bytes, int] = {}
        for entry, _, trace_ids, _ in batches:
            self._rulesets.get_ruleset(entry.ruleset_version)  # may replace the reader
            last_entry_by_id |= dict.fromkeys(filter(is_selected, trace_ids), entry.number)
        self._load_traces(last_entry_by_id)
        traces_without_spans = [
            trace
            for trace_id, entry_number in last_entry_by_id.items()
            if (trace := self._cache.traces_by_id.get(trace_id))
            and trace.spans_by_id is None
            and trace.processing_state.entry_numbers[-1] < entry_number
            and not trace.processing_state.disabled_reason
        ]
        reader = self._rulesets.reader
        self._cache.load_spans(traces_without_spans, reader)
        for entry, requests, _, payload_bytes in batches:
            spans_by_trace = defaultdict(list)
            groups = [group for request in requests for group in request.groups]
            for span in reader.read_batch(requests[0]._replace(groups=groups), entry.arrival_time):
                spans_by_trace[span.trace_id].append(span)
            bytes_per_span = payload_bytes // max(entry.record_count, 1)
            for trace_id, spans in spans_by_trace.items():
                if is_selected(trace_id):
                    self._extend_trace(trace_id, entry, spans, bytes_per_span)

    def advance_time(self, now: float) -> None:
        """Evaluate the traces that received spans, and those whose deadline is at most `now`.

        The suspended evaluations also get a time slice.
        """
        self._resume_evaluations(now)
        self._evaluate_due_traces(now)

    def _evaluate_due_traces(self, now: float) -> None:
        evaluator, updated_traces = self._evaluator, []
        for trace, spans in self._added_spans.items():
            is_throttled = evaluator.get_earliest_evaluation_time(trace) > now
            if is_throttled and not evaluator.has_new_violation(trace, spans):
                self._schedule_trace(trace)
            else:
                updated_traces.append(trace)
        self._added_spans.clear()
        self.unevaluated_record_count = 0
        self._evaluate_traces(updated_traces, now)
        if self._next_stored_deadline <= now:
            self._load_due_traces(now)
        self._fire_timers(now)

    def prepare_commit(
        self, now: float, *, flush_all: bool = False, allows_suspension: bool = False
    ) -> CommitBatch:
        """Return the changes that are due at `now`, or all changes with `flush_all`.

        `flush_all` first finishes the suspended evaluations, unless `allows_suspension`.
        """
        self._evaluate_due_traces(now)
        self._evicted_traces = {*self._closed_traces, *self._cache.select_traces_to_evict()}
        while True:
            while self.has_suspended_evaluations and (
                (flush_all and not allows_suspension)
                or not self._evaluator.waiting_traces.isdisjoint(self._evicted_traces)
            ):
                self._resume_evaluations(now)
            traces = self._dirty_traces.select_traces_to_commit(
                self._evicted_traces, now, self._limits.max_commit_bytes, flush_all=flush_all
            )
            if not (throttled_traces := [trace for trace in traces if trace.new_spans]):
                break
            self._evaluate_traces(throttled_traces, now)
        self._dirty_traces.mark_clean(traces)
        is_partial = sum(trace.size_bytes for trace in traces) >= self._limits.max_commit_bytes
        batch = self._builder.build_batch(
            traces,
            traces_with_incident_changes=self._dirty_traces.traces_with_incident_changes,
            evicted_traces=() if is_partial else self._evicted_traces,
            replay_from=min(self.next_entry_number, self._dirty_traces.get_first_entry_number()),
            next_entry_number=self.next_entry_number,
            now=now,
        )
        batch.is_partial = is_partial
        return batch

    def complete_commit(self, now: float) -> None:
        """Evict closed and excess traces, after the batches prepared at `now` were written."""
        # Cleared only after the write, because a scrape waits while the set is not empty.
        self._dirty_traces.traces_with_incident_changes.clear()
        self.uncommitted_record_count = 0
        for trace in self._evicted_traces:
            self._evict_trace(trace)
        self._evicted_traces.clear()
        self._closed_traces.clear()
        self._timers.prune_stale_timers()
        if self._next_stored_deadline > now:
            # The records of a suspended trace stay pending until it has its verdicts.
            suspended_traces = *self._evaluator.suspended_traces, *self._evaluator.waiting_traces
            end_time = min([now, *map(self._policy.get_settle_time, suspended_traces)])
            self._pending_records.remove_settled_records(end_time)

    def discard_traces(self, trace_ids: Collection[str]) -> None:
        """Remove `trace_ids` from memory. They must have no uncommitted changes."""
        raw_ids = set(map(bytes.fromhex, trace_ids))
        for trace in filter(None, map(self._cache.traces_by_id.get, raw_ids)):
            self._remove_trace(trace)
        self._scopes.discard_traces(raw_ids)

    @contextmanager
    def preserve_decided_results(self, mask_message: MessageMasker) -> Iterator[None]:
        """Apply `keep_decided_results` to every evaluation within this context."""
        self._mask_message = mask_message
        try:
            yield
        finally:
            self._mask_message = None

    def reload_traces(self, trace_ids: Collection[bytes], now: float) -> None:
        """Read the spans of `trace_ids` from the journal again, and evaluate them.

        A trace whose evaluation is disabled is skipped, because its spans exceed the limits.
        """
        self._load_traces(trace_ids)
        cached_traces = filter(None, map(self._cache.traces_by_id.get, trace_ids))
        traces = [trace for trace in cached_traces if not trace.processing_state.disabled_reason]
        self._cache.load_spans(traces, self._rulesets.reader)
        for trace in traces:
            trace.mark_spans_unassembled()
            self._dirty_traces.mark_dirty(trace)
        self._evaluate_traces(traces, now)

    def _load_traces(self, trace_ids: Iterable[bytes]) -> None:
        for trace in self._cache.load_traces(trace_ids):
            self._scopes.index_trace(trace)
            self._schedule_trace(trace)

    def _load_due_traces(self, now: float) -> None:
        """Load one batch of the stored traces whose deadline is at most `now`."""
        deadlines = self._repository.list_deadlines(_DEADLINE_BATCH_SIZE)
        due_traces = [item for item in deadlines if item.deadline <= now]
        batch = next(
            split_by_size(
                due_traces, lambda item: item.content_bytes, self._limits.max_commit_bytes
            ),
            [],
        )
        self._load_traces(item.trace_id for item in batch)
        if len(batch) < len(deadlines):
            self._next_stored_deadline = deadlines[len(batch)].deadline
        else:
            self._next_stored_deadline = now if len(batch) == _DEADLINE_BATCH_SIZE else math.inf

    def _extend_trace(
        self, trace_id: bytes, entry: JournalEntry, spans: list[NormalizedSpan], bytes_per_span: int
    ) -> None:
        trace = self._cache.traces_by_id.get(trace_id)
        if trace is None:
            rules = self._rulesets.get_ruleset(entry.ruleset_version)
            trace = TraceState.from_entry(trace_id, rules, entry)
        elif trace.processing_state.entry_numbers[-1] >= entry.number:
            return
        if added_spans := trace.record_entry(entry, spans, bytes_per_span):
            self._added_spans.setdefault(trace, []).extend(added_spans)
            self._closed_traces.discard(trace)
        self._cache.update_trace(trace)
        self._dirty_traces.mark_dirty(trace, entry.number)

    def _evaluate_traces(self, traces: list[TraceState], now: float) -> None:
        # Running each stage over all traces is faster, because its code stays in the CPU cache.
        assembled_traces = set()
        for trace in traces:
            if trace.new_spans:
                trace.assemble_trajectory(self._rulesets.reader, self._limits)
                if trace.header.unreadable:
                    self._builder.record_unreadable_trace()
                self._scopes.index_trace(trace)
                assembled_traces.add(trace)
            elif trace.needs_original_spans:
                self._cache.restore_steps(trace, self._rulesets.reader)
                assembled_traces.add(trace)
        evaluations = list(self._evaluator.evaluate_traces(traces, assembled_traces, now))
        self._apply_evaluations(evaluations, now)

    def _apply_evaluations(
        self, evaluations: list[tuple[TraceState, list[Result]]], now: float
    ) -> None:
        for trace, evaluated_results in evaluations:
            results = trace.merge_failures(evaluated_results)
            if self._mask_message:
                results = keep_decided_results(trace, results, self._mask_message)
            if results != trace.results:
                self._dirty_traces.mark_results_changed(trace, results)
                trace.set_results(results)
            deadline = self._policy.get_deadline(
                trace, now, trace in self._evaluator.waiting_traces
            )
            if deadline != trace.processing_state.deadline:
                self._dirty_traces.mark_dirty(trace)
            if trace.record_evaluation(now, deadline):
                self._cache.update_trace(trace)
            self._schedule_trace(trace)
        # Building an incident reads the steps, which compaction would serialize.
        incident_traces = self._dirty_traces.traces_with_incident_changes
        self._cache.compact_traces(
            trace
            for trace, _ in evaluations
            if not (trace.new_spans or (trace.is_finished and trace in incident_traces))
        )

    def _resume_evaluations(self, now: float) -> None:
        """Give a slice to the suspended scopes and one to the traces, longest waiting first."""
        evaluator = self._evaluator
        if evaluator.waiting_traces:
            for evaluations in evaluator.resume_scope_updates(now):
                self._apply_evaluations(evaluations, now)
        deadline = time.monotonic() + self._limits.expression_slice_seconds
        while evaluator.suspended_traces:
            trace = next(iter(evaluator.suspended_traces))
            if trace.new_spans:  # its evaluation restarts when these are assembled
                del evaluator.suspended_traces[trace]
            else:
                self._evaluate_traces([trace], now)
            if time.monotonic() >= deadline:
                break

    def _schedule_trace(self, trace: TraceState) -> None:
        """Set the timer of `trace` to its next evaluation, or else to its close time."""
        deadline = trace.processing_state.deadline
        # Throttling never exceeds the settle time, by which `pending` guarantees a verdict.
        if trace.new_spans:
            timer_deadline = self._evaluator.get_earliest_evaluation_time(trace)
        elif self._evaluator.is_suspended(trace):
            self._timers.cancel_timer(trace.id)
            return
        elif deadline:
            timer_deadline = max(
                min(deadline, self._policy.get_close_time(trace)),
                self._evaluator.get_earliest_evaluation_time(trace),
            )
        else:
            timer_deadline = self._policy.get_close_time(trace)
        self._timers.set_timer(trace.id, timer_deadline)

    def _fire_timers(self, now: float) -> None:
        while trace_ids := self._timers.pop_expired_timers(now):
            traces = [self._cache.traces_by_id[trace_id] for trace_id in trace_ids]
            due_traces = [
                trace
                for trace in traces
                if trace.new_spans or (trace.processing_state.deadline or math.inf) <= now
            ]
            self._evaluate_traces(due_traces, now)
            for trace in traces:
                if self._policy.get_close_time(trace) <= now and not self._evaluator.is_suspended(
                    trace
                ):
                    self._closed_traces.add(trace)
                else:
                    self._schedule_trace(trace)

    def _evict_trace(self, trace: TraceState) -> None:
        deadline = trace.processing_state.deadline
        if (
            trace in self._closed_traces
            and trace.scope_ids
            and trace.rules.max_window
            and deadline is None
        ):
            # The next trace of its scope may need it, so it stays cached until the size limit.
            trace.drop_spans(self._limits.max_content_bytes)
            trace.mark_finished()
            self._cache.update_trace(trace)
        else:
            self._next_stored_deadline = min(self._next_stored_deadline, deadline or math.inf)
            self._remove_trace(trace)

    def _remove_trace(self, trace: TraceState) -> None:
        self._evaluator.suspended_traces.pop(trace, None)
        self._timers.cancel_timer(trace.id)
        self._scopes.remove_trace(trace)
        self._cache.remove_trace(trace)
