"""`History`: evaluates rules over one scope as its traces and steps arrive."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from spanwarden.rules.evaluation.evaluator import (
    DEFAULT_OPTIONS,
    SETTLED,
    SessionOptions,
    add_default_results,
    compute_turn_results,
)
from spanwarden.rules.evaluation.history_plan import get_history_plan
from spanwarden.rules.evaluation.history_state import HistoryState
from spanwarden.rules.evaluation.segments import (
    HistoryContext,
    Segment,
    SegmentBuilder,
)
from spanwarden.rules.evaluation.verdicts import finalize_results
from spanwarden.rules.matching.expression_budget import ExpressionBudget, Sliced, run_all_slices
from spanwarden.rules.matching.findings import Violation
from spanwarden.rules.matching.ordering import PENDING_END_TIME
from spanwarden.rules.results import Result, SettleState
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.traces.approvals import may_resume_call, resolve_approvals
from spanwarden.traces.model import Step, Trajectory

_MAX_APPROVAL_TRACES = 64
"""The number of recent traces with approvals or resumed calls that are joined to each other."""

type TraceInput = tuple[Trajectory, SettleState]


class CallViolation(NamedTuple):
    """A rule that a proposed call violates or, if `is_unknown`, may violate."""

    rule: Rule
    is_unknown: bool


class PendingCall(Struct):
    """A call without a result. Pass it once to `record_result` or `cancel_call`."""

    step: Step
    violations: list[CallViolation]
    segment: Segment


class History:
    """The traces of one scope, with the state of each of `rules` over all of them.

    An addition that starts after every earlier step costs the same at any length. Any other change
    rolls back and replays the later batches, or all batches if there are more than
    `max_undo_batches` later ones. A rule has no state until a trace triggers it or a single step is
    added, and then reads only the batches that have its tools. Call no other method while a
    `Sliced` one is unfinished. Not thread-safe.
    """

    def __init__(
        self,
        ruleset: RuleSet,
        rules: Sequence[Rule],
        options: SessionOptions = DEFAULT_OPTIONS,
        *,
        max_undo_batches: int = 128,
    ) -> None:
        self._ruleset = ruleset
        self._plan = plan = get_history_plan(tuple(rules))
        self._segment_bytes = 0
        self._options = options
        self._builder = SegmentBuilder(plan, ruleset.overrides)
        self._state = HistoryState(plan, self._create_context, max_undo_batches)
        self._segments_by_trace_id: dict[str, set[Segment]] = {}
        self._approval_traces: dict[str, TraceInput] = {}

    @property
    def size_bytes(self) -> int:
        """The estimated memory usage, without the content of the steps from `append_step`."""
        return self._segment_bytes + self._state.size_bytes

    def __contains__(self, trace_id: str) -> bool:
        return trace_id in self._segments_by_trace_id

    def append_trace(self, trace: Trajectory, settle_state: SettleState = SETTLED) -> set[str]:
        """Add `trace`, replacing any trace with its id and the steps appended to that trace.

        Returns the ids of the traces whose results may have changed, including that of `trace`.
        """
        return run_all_slices(self.update_traces([(trace, settle_state)]))

    def remove_trace(self, trace_id: str) -> set[str]:
        """Remove a trace, and return the ids of the others whose results may have changed."""
        return run_all_slices(self.update_traces((), [trace_id]))

    def update_traces(
        self,
        inputs: Iterable[TraceInput],
        removed_ids: Iterable[str] = (),
        budget: ExpressionBudget | None = None,
    ) -> Sliced[set[str]]:
        """Combine `remove_trace` and `append_trace`, with at most one replay."""
        removed: set[Segment] = set()
        for trace_id in removed_ids:
            self._approval_traces.pop(trace_id, None)
            removed |= self._segments_by_trace_id.pop(trace_id)
        inputs_by_id: dict[str, TraceInput] = {}
        for trace, settle_state in sorted(inputs, key=lambda item: item[0].run.start):
            inputs_by_id |= self._join_approvals(trace, settle_state)
        added = []
        for trace_id, item in inputs_by_id.items():
            added.append(segment := self._builder.build_trace_segment(*item))
            removed.update(self._segments_by_trace_id.get(trace_id, ()))
            self._segments_by_trace_id[trace_id] = {segment}
            if budget and budget.is_slice_over():
                yield
        if not (added or removed):
            return set()
        self._segment_bytes += sum([segment.size_bytes for segment in added])
        self._segment_bytes -= sum([segment.size_bytes for segment in removed])
        trace_ids = yield from self._state.replace_segments(removed, added, budget)
        return trace_ids & self._segments_by_trace_id.keys() if removed else trace_ids

    def advance_settle_state(self, trace_id: str, settle_state: SettleState) -> bool:
        """Give a trace the later `settle_state`, if that needs no replay. Return whether it did.

        The steps that the verbs read are final once the run has ended and none is unsettled.
        """
        context = self._state.context
        if (index := context.trace_index_by_id.get(trace_id)) is None:
            return False
        trace = context.traces[index]
        if not trace.ended or trace.nested_services or context.get_unsettled_steps(index):
            return False
        context.settle_states[index] = settle_state
        for segment in self._segments_by_trace_id[trace_id]:
            segment.settle_state = settle_state
        if entry := self._approval_traces.get(trace_id):
            self._approval_traces[trace_id] = entry[0], settle_state
        return True

    def _join_approvals(
        self, trace: Trajectory, settle_state: SettleState
    ) -> dict[str, TraceInput]:
        """Return, by id, `trace` and each recent trace whose approvals it changes."""
        recent = self._approval_traces
        # The pause may arrive after the trace that resumes it.
        may_resume = (recent or self._plan.selects_approvals) and may_resume_call(trace)
        if not (trace.approvals or may_resume or trace.trace_id in recent):
            return {trace.trace_id: (trace, settle_state)}
        previous = self._resolve_approvals()
        recent[trace.trace_id] = trace, settle_state
        inputs_by_id = {
            trace_id: (resolved, recent[trace_id][1])
            for trace_id, resolved in self._resolve_approvals().items()
            if trace_id == trace.trace_id or resolved.approvals != previous[trace_id].approvals
        }
        if len(recent) > _MAX_APPROVAL_TRACES:
            del recent[next(iter(recent))]
        return inputs_by_id

    def _resolve_approvals(self) -> dict[str, Trajectory]:
        traces = [trace for trace, _ in self._approval_traces.values()]
        traces.sort(key=attrgetter("run.start"))
        return {trace.trace_id: trace for trace in resolve_approvals(traces)}

    def append_step(self, trace_id: str, step: Step) -> set[str]:
        """Add the finished `step` to the trace `trace_id`. Returns ids as `append_trace` does."""
        return self._replace_segments((), [self._create_step_segment(trace_id, copy(step))])

    def begin_call(
        self,
        trace_id: str,
        tool: str,
        args: dict[str, Any] | None,
        start: int,
        agent: str | None = None,
    ) -> PendingCall:
        """Add a call without a result to the trace `trace_id`, and return it with its violations.

        Until its result is recorded, the call counts toward limits and repeats, and precedes no
        step. Only rules with the trait `is_decidable_before_call` are reported.
        """
        step = Step("tool", start, PENDING_END_TIME, tool, args, agent=agent)
        segment = self._create_step_segment(trace_id, step)
        self._replace_segments((), [segment])
        trace, violations = self._state.context.get_trace(step), []
        for rule in self._plan.rules:
            if not rule.traits.is_decidable_before_call:
                continue
            progress = self._state.progress_by_rule[rule]
            findings = progress.get_findings(step)
            if (findings or progress.error_result) and progress.applies_to_trace(trace):
                violations.append(CallViolation(rule, Violation not in map(type, findings)))
        return PendingCall(step, violations, segment)

    def cancel_call(self, call: PendingCall) -> None:
        """Remove `call`, so that it affects no other decision."""
        self._segments_by_trace_id[call.segment.trace_id].remove(call.segment)
        self._replace_segments([call.segment], [])

    def check_call(
        self, trace_id: str, tool: str, args: dict[str, Any] | None, start: int
    ) -> list[CallViolation]:
        """Return the violations that `begin_call` would report, without keeping the call."""
        call = self.begin_call(trace_id, tool, args, start)
        self.cancel_call(call)
        return call.violations

    def record_result(
        self, call: PendingCall, text: str | None, end: int, *, ok: bool | None = True
    ) -> None:
        """Finish `call` at time `end` with the result `text`. Calls may finish in any order."""
        pending, trace_id = call.step, call.segment.trace_id
        self._segments_by_trace_id[trace_id].remove(call.segment)
        end = max(end, pending.start)
        step = Step("tool", pending.start, end, pending.name, pending.args, text, ok, pending.agent)
        segment = self._create_step_segment(trace_id, step)
        segment.sequence_number = call.segment.sequence_number
        self._replace_segments([call.segment], [segment])

    def explain_call(self, call: PendingCall, rule: Rule) -> Result:
        """Return the result of `rule` for `call` alone. Its message may quote earlier steps."""
        index = self._state.context.get_trace_index(call.step)
        return self._state.progress_by_rule[rule].resolve_result(index, [call.step])

    def resolve_results(self, trace_id: str) -> list[Result]:
        """Return the current result of each of the history's rules for the trace `trace_id`."""
        return self._plan.index.add_defaults(self.resolve_sparse_results(trace_id))

    def resolve_sparse_results(self, trace_id: str) -> list[Result]:
        state, plan = self._state, self._plan
        index = state.context.trace_index_by_id[trace_id]
        segment, *others = self._segments_by_trace_id[trace_id]
        results = [
            state.progress_by_rule[rule].resolve_result(index)
            for rule in (plan.rules if others else segment.triggered_rules)
        ]
        return finalize_results(state.context, index, plan.index, results)

    def may_have_new_results(
        self, trace_id: str, previous: list[Result], results: list[Result] | None = None
    ) -> bool:
        """Return whether `compute_turn_results` may differ from `previous` for an unchanged trace.

        `results` replace those of `resolve_sparse_results`. A result with trace scope can change
        only in the hint of a failure.
        """
        rule_ids, trace_rule_ids = self._plan.index.position_by_id, self._plan.trace_rule_ids
        if any(each.verdict == "fail" and each.rule in trace_rule_ids for each in previous):
            return True
        results = self.resolve_sparse_results(trace_id) if results is None else results
        return [each for each in results if each.rule not in trace_rule_ids] != [
            each for each in previous if each.rule in rule_ids and each.rule not in trace_rule_ids
        ]

    def evaluate_turn(self, trace: Trajectory) -> list[Result]:
        """Return the result of every rule in the rule set for `trace`, which has been appended.

        The history's rules must include all that have session or user scope. A failed precondition
        with trace scope gets its `scope: session` hint only if it is one of the history's rules.
        """
        return add_default_results([trace], self._ruleset, [self.compute_turn_results(trace)])[0]

    def compute_turn_results(
        self, trace: Trajectory, budget: ExpressionBudget | None = None
    ) -> list[Result]:
        """Return the results of `evaluate_turn` as sparse results."""
        context, get_progress = self._state.context, self._state.progress_by_rule.get
        index = context.trace_index_by_id[trace.trace_id]
        return compute_turn_results(trace, index, self._ruleset, context, get_progress, budget)

    def _create_context(self) -> HistoryContext:
        options, overrides = self._options, self._ruleset.overrides
        context = HistoryContext(overrides, options.has_older_traces, self._builder.secrets)
        context.has_sliding_windows = options.has_sliding_windows
        return context

    def _create_step_segment(self, trace_id: str, step: Step) -> Segment:
        trace = self._state.context.traces[self._state.context.trace_index_by_id[trace_id]]
        if step.kind == "run" or step.start < trace.run.start:
            message = f"step must be inside the run of trace {trace_id}, from {trace.run.start}"
            raise ValueError(f"{message}; it has kind {step.kind} and start {step.start}")
        segment = self._builder.build_step_segment(trace, step)
        self._segments_by_trace_id[trace_id].add(segment)
        return segment

    def _replace_segments(self, removed: Collection[Segment], added: list[Segment]) -> set[str]:
        return run_all_slices(self._state.replace_segments(removed, added, None))
