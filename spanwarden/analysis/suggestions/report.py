"""Runs the miners, and presents the selected rules with their evidence."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import yaml
from msgspec import Struct

from spanwarden.analysis.suggestions.arguments import mine_argument_rules
from spanwarden.analysis.suggestions.candidates import Candidate
from spanwarden.analysis.suggestions.confidence import select_by_confidence
from spanwarden.analysis.suggestions.general import mine_general_rules
from spanwarden.analysis.suggestions.preconditions import mine_preconditions
from spanwarden.analysis.suggestions.runs import Run, RunSampler, SystemSample
from spanwarden.analysis.suggestions.separation import select_by_separation
from spanwarden.analysis.suggestions.validation import Evidence, evaluate_candidates
from spanwarden.errors import InputError

_MAX_ID_LENGTH = 58


class Suggestion(Struct):
    rule_id: str
    rule_text: str
    """The rule, as a YAML list of one item."""
    summary: str
    """What the rule would have flagged."""
    example_trace_ids: list[str]


class SuggestionReport(Struct):
    summary: str
    tables_text: str
    """The YAML sections besides `rules` with which the suggestions were validated."""
    suggestions: list[Suggestion]

    def format_rule_file(self) -> str:
        header = (
            f"{self.summary}\nThese describe observed behaviour, so review every rule.\n"
            "All are warnings: remove `severity` from those that should page someone.\n"
        )
        blocks = []
        for each in self.suggestions:
            comments = [each.summary, *(f"Example: trace {id_}" for id_ in each.example_trace_ids)]
            block = textwrap.indent("\n".join(comments), "# ") + "\n" + each.rule_text
            blocks.append(textwrap.indent(block, "  "))
        return f"{textwrap.indent(header, '# ')}{self.tables_text}rules:\n" + "\n".join(blocks)


class _FlagCounts(Counter[tuple[bool | None, bool]]):
    """The number of runs by their success and by whether a rule flags them."""

    def add_runs(self, runs: Sequence[Run], indexes: Iterable[int], flagged: set[int]) -> Self:
        self.update((runs[index].success, index in flagged) for index in indexes)
        return self

    def format_shares(self, is_labelled: bool) -> str:
        good, bad = (
            f"{self[success, True]:,} of {self[success, True] + self[success, False]:,}"
            for success in (True, False)
        )
        return f"{bad} bad runs and {good} good runs" if is_labelled else f"{good} runs"


def suggest_rules(sampler: RunSampler) -> SuggestionReport:
    """Return ranked suggestions for the runs in `sampler`, or raise `InputError` if there is none.

    Each system is mined separately. The `tools` and `systems` sections of the sampler's rule set
    apply to the suggestions too.
    """
    if not (samples := sampler.build_samples()):
        raise InputError("cannot suggest rules: the traces contain no named tool call")
    is_labelled = sampler.success is not None
    outcome_counts = Counter(run.success for sample in samples for run in sample.runs)
    if is_labelled and len(outcome_counts) < 2:
        raise InputError(
            f"--success must be true for some runs and false for others, but it is true for "
            f"{outcome_counts[True]:,} and false for {outcome_counts[False]:,}"
        )
    document = sampler.ruleset.document
    tables = {key: document[key] for key in ("tools", "systems") if document.get(key)}
    select_rules = select_by_separation if is_labelled else select_by_confidence
    suggestions = []
    id_counts: Counter[str] = Counter()
    counts, held_out_counts = _FlagCounts(), _FlagCounts()
    for sample in filter(lambda each: each.runs, samples):
        runs, prefix = sample.runs, min(sample.services) if len(samples) > 1 else ""
        evaluated = evaluate_candidates(_mine_candidates(sample, is_labelled), sample, tables)
        selected = select_rules(evaluated, runs)
        for evidence in selected:
            rule_id = _allocate_rule_id(f"{prefix} {evidence.candidate.name}", id_counts)
            suggestions.append(_build_suggestion(rule_id, evidence, runs, is_labelled))
        counts.add_runs(runs, range(len(runs)), set().union(*(each.flagged for each in selected)))
        # The held-out runs take part in the selection above, so the estimate needs its own.
        mining_runs = [run for run in runs if not run.is_held_out]
        originals = {each.truncate_runs(len(mining_runs)): each for each in evaluated}
        flagged_sets = (originals[each].flagged for each in select_rules([*originals], mining_runs))
        held_out_counts.add_runs(
            runs, range(len(mining_runs), len(runs)), set().union(*flagged_sets)
        )
    if not suggestions:
        raise InputError("no rule separates the good runs from the bad; try without --success")
    trace_count = sum(len(run.traces) for sample in samples for run in sample.runs)
    summary = (
        f"From {trace_count:,} of {sampler.trace_count:,} traces. "
        f"Together the rules flag {counts.format_shares(is_labelled)}.\n"
        f"As an estimate for new tasks, rules selected without the held-out tasks flag "
        f"{held_out_counts.format_shares(is_labelled)} in them."
    )
    return SuggestionReport(summary, _dump_yaml(tables) if tables else "", suggestions)


def _mine_candidates(sample: SystemSample, is_labelled: bool) -> Iterator[Candidate]:
    runs = [run for run in sample.runs if not run.is_held_out]
    yield from mine_preconditions(runs, is_labelled)
    yield from mine_argument_rules([run for run in runs if run.success])
    yield from mine_general_rules(runs, sample.tools, is_labelled)


def _allocate_rule_id(name: str, id_counts: Counter[str]) -> str:
    """Return a unique id that is derived from `name`, and count it in `id_counts`."""
    words = re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", name)
    rule_id = "-".join(words).lower()[:_MAX_ID_LENGTH].rstrip("-")
    id_counts[rule_id] += 1
    return f"{rule_id}.{id_counts[rule_id]}" if id_counts[rule_id] > 1 else rule_id


def _build_suggestion(
    rule_id: str, evidence: Evidence, runs: Sequence[Run], is_labelled: bool
) -> Suggestion:
    held_out = [index for index in evidence.checked if runs[index].is_held_out]
    shares, held_out_shares = (
        _FlagCounts().add_runs(runs, indexes, evidence.flagged).format_shares(is_labelled)
        for indexes in (evidence.checked, held_out)
    )
    summary = f"Flags {shares} (held out: {held_out_shares})."
    if undecided := evidence.unknown - evidence.flagged:
        summary += f" Unknown on {len(undecided):,}."
    rule_text = _dump_yaml([{"id": rule_id, **evidence.definition, "severity": "warning"}])
    return Suggestion(rule_id, rule_text, summary, evidence.example_trace_ids)


def _dump_yaml(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, width=1000)
