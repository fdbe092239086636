"""Mines `require … before` rules: which earlier calls every call to a tool has in common.

Sets of runs are bit masks. They only shortlist candidates; the evaluator gives the counts.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from itertools import combinations
from operator import or_
from typing import Any

from spanwarden.analysis.suggestions.candidates import (
    Candidate,
    CandidateKind,
    Precondition,
    is_field_name,
)
from spanwarden.analysis.suggestions.conditions import ResultIndex
from spanwarden.analysis.suggestions.runs import Run
from spanwarden.rules.expressions.json_values import to_identifier_key
from spanwarden.rules.expressions.patterns import escape_glob
from spanwarden.rules.matching.ordering import get_end_time, is_before
from spanwarden.traces.model import Step

_MIN_CONFIDENCE = 0.8
_MIN_PREDECESSOR_SHARE = 0.25
_MAX_ALTERNATIVES = 3
_MAX_DISJUNCTION_TOOLS = 5
_MAX_PREDECESSORS_PER_TOOL = 16
_MAX_VARIANTS_PER_TOOL = 40
_MAX_PRECONDITIONS_PER_TOOL = 5000
_MAX_COINCIDENCE_PROBABILITY = 0.01
_MAX_ARGUMENTS = 32


class _ToolEvidence:
    """The runs that call one tool, and those in which each precondition held for every call."""

    def __init__(self) -> None:
        self.good_runs = self.bad_runs = 0
        self.runs_by_precondition: dict[Precondition, int] = {}

    def add_run(self, run: Run, preconditions: set[Precondition]) -> None:
        bit, masks = (self.good_runs | self.bad_runs) + 1, self.runs_by_precondition
        if run.success:
            self.good_runs |= bit
        else:
            self.bad_runs |= bit
        has_capacity = len(masks) < _MAX_PRECONDITIONS_PER_TOOL
        for precondition in preconditions:
            if has_capacity or precondition in masks:
                masks[precondition] = masks.get(precondition, 0) | bit


class _EarlierCalls:
    """An index of the successful calls that precede the current call of a run."""

    def __init__(self, results: ResultIndex) -> None:
        self._results = results
        self._unlinked: set[Precondition] = set()
        self._arguments_by_value: defaultdict[Hashable, set[tuple[str, str, str | None]]]
        self._arguments_by_value = defaultdict(set)
        self._numbers_by_tool: dict[str, dict[str, float]] = {}

    def add_call(self, tool: str, call: Step) -> None:
        conditions = [None, *self._results.list_conditions(call)]
        self._unlinked.update([Precondition((tool,), None, where) for where in conditions])
        for name, value in _list_arguments(call):
            arguments = self._arguments_by_value[to_identifier_key(value)]
            arguments.update([(tool, name, where) for where in conditions])
        if numbers := self._results.get_numbers(call):
            self._numbers_by_tool[tool] = numbers

    def find_preconditions(self, call: Step) -> set[Precondition]:
        found = set(self._unlinked)
        for name, value in _list_arguments(call):
            for tool, earlier_name, where in self._arguments_by_value[to_identifier_key(value)]:
                found.add(Precondition((tool,), (name, earlier_name), where))
            if type(value) is not str and not name.lower().endswith("id"):
                found.update(
                    Precondition((tool,), holds=f"prior.{path} >= step.args.{name}")
                    for tool, numbers in self._numbers_by_tool.items()
                    for path, number in numbers.items()
                    if number >= value and not path.lower().endswith("id")
                )
        return found


def mine_preconditions(runs: Sequence[Run], is_labelled: bool) -> Iterator[Candidate]:
    results = ResultIndex(runs)
    evidence_by_tool: defaultdict[str, _ToolEvidence] = defaultdict(_ToolEvidence)
    for run in runs:
        for tool, preconditions in _find_run_preconditions(run, results).items():
            evidence_by_tool[tool].add_run(run, preconditions)
    for tool, evidence in sorted(evidence_by_tool.items()):
        for precondition in _shortlist_preconditions(tool, evidence, results, is_labelled):
            yield _build_candidate(tool, precondition)


def _list_arguments(call: Step) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in (call.args or {}).items()
        if type(value) in (str, int, float) and value != "" and is_field_name(name)
    ][:_MAX_ARGUMENTS]


def _find_run_preconditions(run: Run, results: ResultIndex) -> dict[str, set[Precondition]]:
    """Return by tool the preconditions that all of its calls in `run` satisfy."""
    earlier_calls = _EarlierCalls(results)
    pending = deque(sorted((call for call in run.calls if call.ok), key=get_end_time))
    found: dict[str, set[Precondition]] = {}
    for call in run.calls:
        while pending and is_before(pending[0], call):
            earlier = pending.popleft()
            earlier_calls.add_call(earlier.name or "", earlier)
        tool = call.name or ""
        if tool not in found:
            found[tool] = earlier_calls.find_preconditions(call)
        elif found[tool]:
            found[tool] &= earlier_calls.find_preconditions(call)
    return found


def _shortlist_preconditions(
    tool: str, evidence: _ToolEvidence, results: ResultIndex, is_labelled: bool
) -> list[Precondition]:
    """Return the frequent predecessors of `tool`, and their most promising variants.

    A predecessor that good runs refute is kept, since it informs the prior of the other tools.
    """
    good_runs, bad_runs = evidence.good_runs, evidence.bad_runs
    masks = dict(sorted(evidence.runs_by_precondition.items(), key=lambda item: repr(item[0])))
    masks |= dict(_iter_alternatives(masks, good_runs, is_labelled))
    good_count, run_count = good_runs.bit_count(), (good_runs | bad_runs).bit_count()
    predecessors = [
        each
        for each, mask in masks.items()
        if each == Precondition(each.tools[:1])
        and each.tools != (tool,)
        and mask.bit_count() >= _MIN_PREDECESSOR_SHARE * run_count
    ]
    predecessors.sort(key=lambda each: -masks[each].bit_count())
    scores: dict[Precondition, tuple[int, int]] = {}
    for precondition, mask in masks.items():
        support = (good_runs & mask).bit_count()
        if not support or support < _MIN_CONFIDENCE * good_count or tool in precondition.tools:
            continue
        if precondition.where or precondition.holds:
            # A condition needs a run that it alone flags, or support that chance does not explain.
            unconditional = masks.get(precondition._replace(where=None, holds=None), 0) & ~mask
            base_rate = results.base_rates.get((precondition.tools[0], precondition.where or ""), 1)
            is_significant = (
                support / good_count > base_rate
                and (base_rate * good_count / support) ** support < _MAX_COINCIDENCE_PROBABILITY
            )
            if not (is_significant or unconditional & bad_runs):
                continue
        score = (bad_runs & ~mask).bit_count() - 4 * (good_count - support)
        scores[precondition] = -score, len(precondition.tools) + precondition.constraint_count
    variants = sorted(scores, key=scores.__getitem__)[:_MAX_VARIANTS_PER_TOOL]
    del predecessors[_MAX_PREDECESSORS_PER_TOOL:]
    bases = [Precondition(tools) for each in variants for tools in (*zip(each.tools), each.tools)]
    disjunctions = _iter_disjunctions({each: masks[each] for each in predecessors}, evidence)
    return list(dict.fromkeys([*predecessors, *bases, *variants, *disjunctions]))


def _iter_disjunctions(
    masks: dict[Precondition, int], evidence: _ToolEvidence
) -> Iterator[Precondition]:
    """Yield the combinations of the tools in `masks` of which some bad runs called none.

    While few tasks show which checks are mandatory, it is safer to require any one of them.
    """
    supports = {each: (mask & evidence.good_runs).bit_count() for each, mask in masks.items()}
    min_support = _MIN_CONFIDENCE * evidence.good_runs.bit_count()
    ranked = sorted((e for e in masks if supports[e] >= min_support), key=lambda e: -supports[e])
    for size in range(2, _MAX_ALTERNATIVES + 1):
        for members in combinations(ranked[:_MAX_DISJUNCTION_TOOLS], size):
            flagged = ~reduce(or_, (masks[each] for each in members))
            good_count = (flagged & evidence.good_runs).bit_count()
            if (flagged & evidence.bad_runs).bit_count() > 2 * good_count:
                yield Precondition(tuple(sorted(each.tools[0] for each in members)))


def _iter_alternatives(
    masks: dict[Precondition, int], good_runs: int, is_labelled: bool
) -> Iterator[tuple[Precondition, int]]:
    """Extend each frequent precondition with the tools that cover the good runs that it misses."""
    good_count = good_runs.bit_count()
    min_gain = 2 if is_labelled else max(2, good_count // 10)
    peers: defaultdict[Precondition, dict[str, int]] = defaultdict(dict)
    for precondition, mask in masks.items():
        if not precondition.holds and (mask & good_runs).bit_count() >= min_gain:
            peers[precondition._replace(tools=())][precondition.tools[0]] = mask
    for template, masks_by_tool in peers.items():
        for first_tool, mask in masks_by_tool.items():
            tools = [first_tool]
            if (mask & good_runs).bit_count() * _MAX_ALTERNATIVES < good_count:
                continue
            while len(tools) < _MAX_ALTERNATIVES:
                # A true alternative replaces the others, so it rarely occurs together with them.
                gains = [
                    (gain, -overlap, tool)
                    for tool, other in masks_by_tool.items()
                    if (gain := (other & good_runs & ~mask).bit_count()) >= min_gain
                    and (overlap := (other & good_runs & mask).bit_count())
                    <= gain * (4 if is_labelled else 0.5)
                ]
                if not gains:
                    break
                tools.append(max(gains)[2])
                mask |= masks_by_tool[tools[-1]]
                yield template._replace(tools=tuple(sorted(tools))), mask


def _build_candidate(tool: str, precondition: Precondition) -> Candidate:
    globs = [escape_glob(each) for each in precondition.tools]
    required: Any = globs[0] if len(globs) == 1 else globs
    if precondition.where:
        required = {"tool": required, "where": precondition.where}
    definition = {"require": required, "before": escape_glob(tool)}
    if precondition.link:
        later, earlier = precondition.link
        definition["same"] = later if later == earlier else {f"args.{later}": f"args.{earlier}"}
    if precondition.holds:
        definition["holds"] = precondition.holds
    name = f"{' or '.join(precondition.tools)} before {tool}"
    is_simple = len(globs) == 1 and not (precondition.where or precondition.holds)
    kind: CandidateKind = "linked precondition" if precondition.link else "precondition"
    return Candidate(kind, name, definition, (tool,), precondition, 0.85 if is_simple else 0.95)
