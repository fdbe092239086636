"""The units that a history stores, and the context that presents them to verbs batch by batch."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import count
from types import MappingProxyType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from spanwarden.rules.evaluation.history_plan import HistoryPlan
from spanwarden.rules.matching.context import (
    STEP_KINDS,
    EvaluationContext,
    Overrides,
    add_secrets,
    group_calls_by_tool,
)
from spanwarden.rules.matching.findings import Ternary, Unknown
from spanwarden.rules.matching.ordering import PENDING_END_TIME, get_start_time
from spanwarden.rules.matching.substrings import SubstringIndex
from spanwarden.rules.matching.undo_log import UndoLog
from spanwarden.rules.results import SettleState
from spanwarden.rules.ruleset import Rule
from spanwarden.traces.model import Step, StepKind, Trajectory, estimate_trajectory_bytes

_SEGMENT_OVERHEAD_BYTES = 256
# A history holds many traces, so they share these objects. Never mutate them.
_EMPTY_LIST: list[Any] = []
_EMPTY_MAPPING: Mapping[Any, Any] = MappingProxyType({})
_UNREAD_FIELDS = dict.fromkeys(("evaluations", "other_user_ids", "denied_calls"), _EMPTY_LIST)
_STEP_LIST_FIELDS = ("calls", "model_calls", "user_messages", "answers", "approvals")


class Segment(Struct, eq=False):
    """One whole trace, or one step that was appended to a trace."""

    trace_id: str
    start: int
    sequence_number: int
    """Orders segments that have the same `start`."""
    last_start: int
    """The start time of the last step."""
    steps_by_kind: Mapping[StepKind, list[Step]]
    """The settled steps and the placeholders."""
    triggered_rules: Sequence[Rule]
    """The rules that may select one of the steps as their subject; all for a single step."""
    success_by_step_id: Mapping[int, Ternary] = _EMPTY_MAPPING
    """The outcomes under `failed_when`, which may have read text that has since been dropped."""
    trace: Trajectory | None = None
    """`None` for a single step, which also has none of the following fields."""
    settle_state: SettleState = SettleState()
    placeholder_unknowns: Mapping[int, Unknown] = _EMPTY_MAPPING
    has_named_calls: bool = True
    """Whether no call is unnamed or a placeholder."""
    nested_steps: Sequence[Step] = ()
    size_bytes: int = 0
    """The estimated memory usage."""


class SegmentBuilder:
    """Builds segments from copies of steps, without the content that the rules cannot read."""

    def __init__(self, plan: HistoryPlan, overrides: Overrides) -> None:
        self.secrets: SubstringIndex[bool] = SubstringIndex()
        """The values to mask, from all segments ever built."""
        self._plan = plan
        self._overrides = overrides
        self._sequence_numbers = count()

    def build_trace_segment(self, trace: Trajectory, settle_state: SettleState) -> Segment:
        plan = self._plan
        lists = {
            name: list(map(copy, steps)) if (steps := getattr(trace, name)) else _EMPTY_LIST
            for name in _STEP_LIST_FIELDS
        }
        sources = trace.context_sources if plan.keeps_sources else ()
        trace = replace(
            trace,
            run=copy(trace.run),
            context_sources=list(map(copy, sources)) or _EMPTY_LIST,
            definitions=trace.definitions if plan.keeps_definitions else None,
            unread_calls=trace.unread_calls or _EMPTY_LIST,
            nested_services=trace.nested_services or _EMPTY_LIST,
            **lists,
            **_UNREAD_FIELDS,
        )
        context = EvaluationContext([trace], [settle_state], self._overrides)
        steps_by_kind = {kind: steps for kind in plan.kinds if (steps := context.get_steps(kind))}
        starts = [
            step.start
            for steps in (*steps_by_kind.values(), context.context_sources, context.nested_steps)
            for step in steps
        ]
        outcomes = self._read_content(context)
        for kind in plan.kinds:
            for step in trace.get_steps(kind):
                self._drop_unread_content(step)
        number = next(self._sequence_numbers)
        rules = plan.index.find_candidate_rules(context)
        segment = Segment(trace.trace_id, min(starts), number, max(starts), steps_by_kind, rules)
        segment.success_by_step_id = outcomes or _EMPTY_MAPPING
        segment.trace, segment.settle_state = trace, settle_state
        segment.placeholder_unknowns = context.placeholder_unknowns or _EMPTY_MAPPING
        segment.has_named_calls = context.calls_by_tool is not None
        segment.nested_steps = context.nested_steps or ()
        segment.size_bytes = _SEGMENT_OVERHEAD_BYTES + estimate_trajectory_bytes(trace)
        return segment

    def build_step_segment(self, trace: Trajectory, step: Step) -> Segment:
        """Return a segment of `trace` that takes ownership of `step`."""
        number, overrides = next(self._sequence_numbers), self._overrides
        steps_by_kind, rules = {step.kind: [step]}, self._plan.rules
        segment = Segment(trace.trace_id, step.start, number, step.start, steps_by_kind, rules)
        if step.end == PENDING_END_TIME:
            # Assuming success makes the call consume its `each` predecessor.
            segment.success_by_step_id = {id(step): True}
            return segment
        if overrides.has_failure_conditions or overrides.has_secret_sources:
            fragment = replace(trace, **{name: [] for name in _STEP_LIST_FIELDS})
            fragment.get_steps(step.kind).append(step)
            context = EvaluationContext([fragment], [SettleState()], overrides)
            segment.success_by_step_id = self._read_content(context)
        self._drop_unread_content(step)
        return segment

    def _read_content(self, context: EvaluationContext) -> dict[int, Ternary]:
        """Collect the secrets of `context`, and return the success of each call by `id()`."""
        add_secrets(self.secrets, context)
        calls = context.calls if self._overrides.has_failure_conditions else ()
        return {id(call): context.evaluate_success(call) for call in calls}

    def _drop_unread_content(self, step: Step) -> None:
        if not self._plan.text_readers.may_select_step(step):
            step.text = None
            if not self._plan.readers.may_select_step(step):
                step.args = step.attrs = None


class HistoryContext(EvaluationContext):
    """Locates the steps of all loaded segments, and selects only from the latest batch."""

    log: UndoLog
    traces: list[Trajectory]
    settle_states: list[SettleState]

    def __init__(
        self, overrides: Overrides, has_older_traces: bool, secrets: SubstringIndex[bool]
    ) -> None:
        self._batch_steps_by_kind: Mapping[StepKind, list[Step]] = {}
        super().__init__([], [], overrides, has_older_traces)
        self.log = UndoLog()
        self.secrets = secrets
        self.trace_index_by_id: dict[str, int] = {}
        self._trace_index_by_step = {}
        self._success_by_step_id: dict[int, Ternary] = {}
        self._mutable_traces: dict[int, Trajectory] = {}

    def load_batch(self, segments: Sequence[Segment]) -> None:
        """Add `segments`, which are sorted by start time, and make them the current batch."""
        for segment in segments:
            if segment.trace:
                self._load_trace(segment, segment.trace)
            index = self.trace_index_by_id[segment.trace_id]
            for kind, steps in segment.steps_by_kind.items():
                for step in steps:
                    self.log.set_item(self._trace_index_by_step, id(step), index)
                    if not segment.trace:
                        self.log.append_item(self._get_mutable_trace(index).get_steps(kind), step)
            if segment.success_by_step_id:
                self.log.add_items(self._success_by_step_id, segment.success_by_step_id)
        self.select_batch(segments)

    def select_batch(self, segments: Sequence[Segment]) -> None:
        """Make `segments`, which `load_batch` has added, the current batch."""
        self.context_sources, self.nested_steps = [], []
        has_placeholders = False
        for segment in segments:
            if segment.trace:
                self.nested_steps += segment.nested_steps
                self.context_sources += segment.trace.context_sources
                has_placeholders |= not segment.has_named_calls
        self._batch_steps_by_kind = (
            segments[0].steps_by_kind if len(segments) == 1 else _merge_steps(segments)
        )
        self.calls = self.get_steps("tool")
        self.calls_by_tool = (
            None if has_placeholders else group_calls_by_tool(self.calls, are_settled=True)
        )

    def get_steps(self, kind: StepKind) -> list[Step]:
        return self._batch_steps_by_kind.get(kind, _EMPTY_LIST)

    def get_trace_index(self, step: Step) -> int:
        return self._trace_index_by_step[id(step)]

    def evaluate_success(self, step: Step) -> Ternary:
        outcome = self._success_by_step_id.get(id(step))
        return super().evaluate_success(step) if outcome is None else outcome

    def _load_trace(self, segment: Segment, trace: Trajectory) -> None:
        log, index = self.log, len(self.traces)
        log.append_item(self.traces, trace)
        log.append_item(self.settle_states, segment.settle_state)
        log.set_item(self.trace_index_by_id, trace.trace_id, index)
        if (unknowns := segment.placeholder_unknowns) or segment.nested_steps:
            log.add_items(self.placeholder_unknowns, unknowns)
            # The cause of a placeholder may be an unsettled step, which no batch contains.
            step_ids = [*unknowns, *(id(unknown.step) for unknown in unknowns.values())]
            step_ids += map(id, segment.nested_steps)
            log.add_items(self._trace_index_by_step, dict.fromkeys(step_ids, index))

    def _get_mutable_trace(self, index: int) -> Trajectory:
        """Return the trace at `index` with its own lists, so that its segment stays unchanged."""
        if (trace := self.traces[index]) is not self._mutable_traces.get(index):
            lists = {name: list(getattr(trace, name)) for name in _STEP_LIST_FIELDS}
            trace = self.traces[index] = self._mutable_traces[index] = replace(trace, **lists)
        return trace


def _merge_steps(segments: Sequence[Segment]) -> dict[StepKind, list[Step]]:
    return {
        kind: sorted(
            (step for segment in segments for step in segment.steps_by_kind.get(kind, ())),
            key=get_start_time,
        )
        for kind in STEP_KINDS
    }
