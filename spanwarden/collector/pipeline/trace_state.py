"""One in-memory trace and its state transitions. No other module mutates a `TraceState`."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

import msgspec

from spanwarden.collector.pipeline import fragments
from spanwarden.collector.pipeline.limits import PipelineLimits
from spanwarden.collector.pipeline.retained_size import SPAN_OVERHEAD_BYTES, SpanCompactor
from spanwarden.rules.evaluation.evaluator import has_results
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.rules.tasks import TaskOutcome
from spanwarden.storage import trace_rows
from spanwarden.storage.journal import JournalEntry
from spanwarden.storage.trace_repository import LoadedTrace, ScopeId
from spanwarden.storage.trace_rows import ProcessingState, SerializedTrajectory, TraceRow
from spanwarden.traces.model import Step, Trajectory
from spanwarden.traces.normalization.span import NormalizedSpan
from spanwarden.traces.reader import TraceReader

# Compaction parses histories that a short run never reads, so it starts only above these sizes.
_MIN_COMPACTION_BYTES = 2**18
_MAX_UNCOMPACTED_BYTES = 2**23
# The ratio of a trajectory's size as objects to its size as JSON.
_DECODED_SIZE_RATIO = 3
_UNASSEMBLED_HEADER = Trajectory("", Step("run", 0, 0), ended=False, is_agent=False)


@dataclass(slots=True, eq=False)
class TraceState:
    """A trace in the cache.

    Its life cycle is `record_entry`, `assemble_trajectory`, `record_evaluation` and `build_row`,
    repeated as spans arrive. Call `TraceCache.update_trace` after a transition that changes
    `size_bytes` or `is_finished`.
    """

    id: bytes
    rules: RuleSet
    processing_state: ProcessingState
    header: Trajectory
    """The trajectory, possibly without its steps. `get_trajectory` always includes them."""
    spans_by_id: dict[bytes, NormalizedSpan] | None = field(default_factory=dict)
    """`None` while the spans are only in the journal."""
    results: list[Result] = field(default_factory=list)
    """Sparse: without the default results of untriggered rules. See `list_all_results`."""
    has_results: bool = False
    """Whether the rules have evaluated the trace, although `results` may be empty."""
    stored_results: list[Result] = field(default_factory=list)
    """The `results` of the last row."""
    task_outcomes: list[TaskOutcome] = field(default_factory=list)
    scope_ids: tuple[ScopeId, ...] = ()
    size_bytes: int = 0
    """The estimated memory usage."""
    is_finished: bool = False
    """Whether the run has ended, it has no deadline, and no span arrived late."""
    has_late_spans: bool = False
    """Whether a span arrived after the trace had finished, which makes further spans likely."""
    new_spans: list[NormalizedSpan] = field(default_factory=list)
    """The spans that the trajectory does not include yet."""
    evaluated_at: float = 0.0
    row_position: int | None = None
    """`None` until the trace is first stored."""
    stored_span_count: int = 0
    counted_rules: tuple[str, ...] = ()
    """The rules whose `fail` verdict was counted in the metrics when their incident opened."""
    is_counted: bool = False
    """Whether the final verdicts were counted in the metrics."""
    _serialized: SerializedTrajectory | None = None
    _received_bytes: int = 0
    """The encoded size of the spans in `spans_by_id`, before compaction."""
    _uncompacted_bytes: int = 0
    _compacted_span_count: int = 0
    _compactor: SpanCompactor | None = None
    _unassembled_violations: dict[str, list[Step]] | None = None
    """By rule id, the violating steps among the last `new_spans` of a disabled trace."""

    @classmethod
    def from_entry(cls, trace_id: bytes, rules: RuleSet, entry: JournalEntry) -> Self:
        """Return an empty trace whose first spans are in `entry`."""
        state = ProcessingState(entry.ruleset_version, entry.imported)
        return cls(trace_id, rules, state, _UNASSEMBLED_HEADER)

    @classmethod
    def from_row(cls, loaded_trace: LoadedTrace, rules: RuleSet) -> Self:
        """Return the state that `loaded_trace` was stored with, without its spans."""
        stored_trace, state, row_position = loaded_trace
        trajectory, all_results = stored_trace.decode_trajectory(), stored_trace.decode_results()
        results = rules.index.remove_defaults(all_results)
        json_bytes = sum(
            len(value) for value in msgspec.structs.astuple(stored_trace) if isinstance(value, str)
        )
        return cls(
            id=bytes.fromhex(stored_trace.trace_id),
            rules=rules,
            processing_state=state,
            header=trajectory,
            spans_by_id=None,
            results=results,
            has_results=bool(all_results),
            stored_results=results,
            size_bytes=_DECODED_SIZE_RATIO * json_bytes,
            is_finished=trajectory.ended and state.deadline is None,
            row_position=row_position,
            stored_span_count=trajectory.spans,
            counted_rules=tuple(state.incident_rules),
            is_counted=state.is_counted,
        )

    @property
    def needs_original_spans(self) -> bool:
        """Whether the steps in memory are truncated, and the journal can restore them."""
        return self.header.has_truncated_steps and not self.processing_state.disabled_reason

    def get_trajectory(self) -> Trajectory:
        """Return the trajectory with its steps, decoding them if `drop_spans` released them."""
        if self._serialized is not None:
            self.header = trace_rows.attach_steps(self.header, self._serialized.steps)
            self._serialized = None
        return self.header

    def list_all_results(self) -> list[Result]:
        """Return one result per rule, or none if the trace was not evaluated."""
        return self.rules.index.add_defaults(self.results) if self.has_results else []

    def record_entry(
        self, entry: JournalEntry, spans: list[NormalizedSpan], bytes_per_span: int
    ) -> list[NormalizedSpan]:
        """Add the `spans` of journal `entry`, and return those that are not duplicates."""
        state = self.processing_state
        # An entry with only duplicates is also listed, so that erasure finds every copy.
        state.entry_numbers.append(entry.number)
        if state.disabled_reason:
            added_spans = spans
            self._add_uncompacted_bytes(len(spans), bytes_per_span)
        else:
            added_spans = self.add_spans(spans, bytes_per_span)
        if added_spans:
            self.has_late_spans |= self.is_finished
            self.new_spans += added_spans
            state.last_arrival, state.received_at = entry.arrival_time, entry.received_at
            state.imported &= entry.imported
        return added_spans

    def add_spans(self, spans: list[NormalizedSpan], bytes_per_span: int) -> list[NormalizedSpan]:
        """Add `spans` to `spans_by_id`, and return those that it did not contain."""
        spans_by_id, added_spans = self.spans_by_id, []
        assert spans_by_id is not None
        for span in spans:
            if span.span_id not in spans_by_id:
                spans_by_id[span.span_id] = span
                added_spans.append(span)
        self._add_uncompacted_bytes(len(added_spans), bytes_per_span)
        if self._uncompacted_bytes > _MAX_UNCOMPACTED_BYTES:
            self.compact_spans()
        return added_spans

    def compact_spans(self) -> bool:
        """Release what the spans repeat, and measure the rest. Return whether any was compacted."""
        if self.spans_by_id is None or self._received_bytes < _MIN_COMPACTION_BYTES:
            return False
        self._compactor = compactor = self._compactor or SpanCompactor()
        span_count = len(self.spans_by_id) - self._compacted_span_count
        spans = islice(reversed(self.spans_by_id.values()), span_count)
        self.size_bytes += sum(map(compactor.compact_span, spans)) - self._uncompacted_bytes
        self._compacted_span_count, self._uncompacted_bytes = len(self.spans_by_id), 0
        return span_count > 0

    def reset_spans(self) -> None:
        """Empty `spans_by_id`, before the spans are reloaded from the journal."""
        self._release_spans()
        self.spans_by_id, self.size_bytes, self._received_bytes = {}, 0, 0

    def mark_spans_unassembled(self) -> None:
        """Make the next `assemble_trajectory` use the reloaded spans, unless some were lost."""
        if self.spans_by_id and not self.processing_state.disabled_reason:
            self.new_spans = list(self.spans_by_id.values())

    def drop_spans(self, max_content_bytes: int) -> None:
        """Release the spans and the `Step` objects, and retain the trajectory as JSON."""
        self._release_spans()
        with suppress(Exception):  # `build_row` raises the same error, and its caller logs it
            self._serialized = serialized = self._serialize_trajectory(max_content_bytes)
            self.header = trace_rows.strip_steps(self.header)
            self.header.has_truncated_steps = serialized.has_truncated_steps
            json_bytes = sum(map(len, serialized.steps), len(serialized.header_json))
            self.size_bytes = _DECODED_SIZE_RATIO * json_bytes

    def disable_evaluation(self, reason: str) -> None:
        """Stop assembling new spans. Verdicts besides `fail` become `unknown`, with `reason`."""
        self.processing_state.disabled_reason = reason

    def assemble_trajectory(self, reader: TraceReader, limits: PipelineLimits) -> None:
        """Rebuild the trajectory with `new_spans`, and disable evaluation above `limits`."""
        disabled_reason = self.processing_state.disabled_reason
        if disabled_reason or self.spans_by_id is None:
            self.get_trajectory().unreadable = disabled_reason
            self.header.spans += sum(span.is_span for span in self.new_spans)
            self._unassembled_violations = fragments.find_fragment_violations(
                self.header, self.new_spans, self.rules, reader
            )
            self.size_bytes -= self._uncompacted_bytes
            self._release_spans()
        else:
            self.header = reader.assemble_trajectory(self.id, self.spans_by_id.values())
            self._serialized = None
            if self.size_bytes > limits.max_trace_bytes:
                self.compact_spans()
            if (
                len(self.spans_by_id) > limits.max_trace_spans
                or self.size_bytes > limits.max_trace_bytes
            ):
                self.disable_evaluation(
                    f"it grew past {limits.max_trace_spans:,} spans or "
                    f"{limits.max_trace_bytes // 2**20} MiB; later spans are kept, "
                    "and checked only against rules about a single step"
                )
                self._release_spans()
        self.new_spans = []

    def merge_failures(self, results: list[Result]) -> list[Result]:
        """Return sparse `results`, with failures that a disabled trace's steps may not show."""
        if not (self.processing_state.disabled_reason and has_results(self.header)):
            return results
        results = self.rules.index.add_defaults(results)
        if self.header.unreadable or self.header.has_truncated_steps:
            failures = {
                result.rule: msgspec.structs.replace(result, waiting_since=None)
                for result in self.results
                if result.verdict == "fail"
            }
            results = [failures.get(result.rule, result) for result in results]
        steps_by_rule, self._unassembled_violations = self._unassembled_violations, None
        if steps_by_rule:
            results = fragments.record_unassembled_violations(
                self.get_trajectory(), results, steps_by_rule, self.rules
            )
        return self.rules.index.remove_defaults(results)

    def set_scope_ids(self, scope_ids: tuple[ScopeId, ...]) -> None:
        self.scope_ids = scope_ids

    def set_results(self, results: list[Result]) -> None:
        self.results = results

    def record_evaluation(self, now: float, deadline: float | None) -> bool:
        """Record an evaluation at `now` and `deadline`. Return whether `is_finished` changed."""
        was_finished, self.has_results = self.is_finished, has_results(self.header)
        self.evaluated_at, self.processing_state.deadline = now, deadline
        self.is_finished = self.header.ended and deadline is None and not self.has_late_spans
        return self.is_finished != was_finished

    def mark_finished(self) -> None:
        self.is_finished = True

    def add_incident_rule(self, rule_id: str) -> None:
        """Record that `rule_id` opened an incident, which counts its verdict unless imported."""
        self.restore_incident_rule(rule_id)
        if not (self.is_counted or self.processing_state.imported):
            self.counted_rules += (rule_id,)

    def restore_incident_rule(self, rule_id: str) -> None:
        """Record that `rule_id` has a stored incident."""
        if rule_id not in self.processing_state.incident_rules:
            self.processing_state.incident_rules.append(rule_id)

    def remove_incident_rule(self, rule_id: str) -> None:
        self.processing_state.incident_rules.remove(rule_id)

    def mark_counted(self) -> None:
        self.is_counted = True

    def build_row(self, position: int, max_content_bytes: int) -> TraceRow:
        """Return the row for `position`, and record the trace as stored there."""
        state = self.processing_state
        self.row_position, self.stored_span_count = position, self.header.spans
        self.stored_results = self.results
        state.is_counted = self.is_counted or not any(result.waiting for result in self.results)
        serialized = self._serialize_trajectory(max_content_bytes)
        return trace_rows.build_trace_row(
            position, self.header, serialized, self._serialize_results(), self.task_outcomes, state
        )

    def build_fallback_row(self, position: int) -> TraceRow:
        """Return a row for `position` with results but no steps, after `build_row` has raised."""
        header = Trajectory(self.header.trace_id, Step("run", 0, 0), spans=self.header.spans)
        header.unreadable = "its steps could not be stored"
        serialized = trace_rows.serialize_trajectory(header, [])
        return trace_rows.build_trace_row(
            position, header, serialized, self._serialize_results(), [], self.processing_state
        )

    def _add_uncompacted_bytes(self, span_count: int, bytes_per_span: int) -> None:
        added_bytes = span_count * (bytes_per_span + SPAN_OVERHEAD_BYTES)
        self.size_bytes += added_bytes
        self._received_bytes += added_bytes
        self._uncompacted_bytes += added_bytes

    def _release_spans(self) -> None:
        self.spans_by_id = self._compactor = None
        self._compacted_span_count = self._uncompacted_bytes = 0

    def _serialize_results(self) -> trace_rows.SerializedResults:
        if self.has_results:
            return trace_rows.serialize_sparse_results(self.results, self.rules.index)
        return trace_rows.serialize_results([])

    def _serialize_trajectory(self, max_content_bytes: int) -> SerializedTrajectory:
        """Return the trajectory as JSON of at most `max_content_bytes`; update `task_outcomes`."""
        if self._serialized is not None:
            return self._serialized
        trajectory, failed_indexes = self.header, []
        self.task_outcomes = self.rules.compute_task_outcomes(trajectory)
        overridden_calls = self.rules.overrides.apply_to_trajectory(trajectory).calls
        if overridden_calls is not trajectory.calls:
            failed_indexes = [
                index
                for index, call in enumerate(overridden_calls)
                if call.ok is False and trajectory.calls[index].ok
            ]
        if max(self.size_bytes, self._received_bytes) > max_content_bytes:
            trajectory = trace_rows.truncate_trajectory(trajectory, max_content_bytes)
        return trace_rows.serialize_trajectory(trajectory, failed_indexes)
