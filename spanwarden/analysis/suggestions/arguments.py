"""Mines rules about argument values: enumerations, grounded ids and once-per-entity limits."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from spanwarden.analysis.suggestions.candidates import Candidate, is_category, is_field_name
from spanwarden.analysis.suggestions.runs import Run
from spanwarden.rules.expressions.patterns import escape_glob

_MAX_ARGUMENTS = 2000
_MAX_ENUMERATION_SIZE = 8
_MIN_RUNS_PER_ENUMERATION_VALUE = 10
_MIN_DISTINCT_IDS = 5
_MIN_ID_SHARE = 0.9
_ID_VALUE = re.compile(r"(?=\S{0,99}[\d_@])\S{3,100}")
_ID_NAME = re.compile(r"(?:^id|_id|Id|ID|number|Number)$")


class _ArgumentUsage:
    """The values of one argument of one tool, each counted once for each run."""

    def __init__(self) -> None:
        self.run_counts: Counter[str | int] = Counter()
        self.reuse_count = 0
        """How many of those values another tool received earlier in the run."""

    def is_identifier(self, name: str) -> bool:
        id_count = sum(
            bool(_ID_NAME.search(name) or (type(value) is str and _ID_VALUE.fullmatch(value)))
            for value in self.run_counts
        )
        return id_count >= max(_MIN_DISTINCT_IDS, _MIN_ID_SHARE * len(self.run_counts))

    def list_categories(self, name: str) -> list[str | int]:
        """Return the recurring values if they form an enumeration, or else `[]`."""
        counts = self.run_counts
        values = [value for value, count in counts.items() if count > 1]
        is_enumeration = (
            1 < len(values) <= len(counts) <= _MAX_ENUMERATION_SIZE
            and counts.total() >= _MIN_RUNS_PER_ENUMERATION_VALUE * len(counts)
            and all(is_category(name, value) for value in values)
        )
        return sorted(values) if is_enumeration else []


def mine_argument_rules(good_runs: Sequence[Run]) -> Iterator[Candidate]:
    tools_by_id_name: defaultdict[str, list[str]] = defaultdict(list)
    entities_by_tool: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    usages = _collect_usage(good_runs)
    # Judging each tool alone would exclude just those in which a good run passed a wrong id.
    id_names = {name for (_, name), usage in usages.items() if usage.is_identifier(name)}
    for (tool, name), usage in sorted(usages.items()):
        if values := usage.list_categories(name):
            where = f"has(args.{name}) && !(args.{name} in {json.dumps(values)})"
            definition = {"forbid": {"tool": escape_glob(tool), "where": where}}
            yield Candidate("enumeration", f"known {name} in {tool}", definition, (tool,))
        elif name in id_names:
            tools_by_id_name[name].append(tool)
            # A tool that acts on an entity follows one that looked it up, whatever their names.
            if usage.is_identifier(name) and 2 * usage.reuse_count > usage.run_counts.total():
                entities_by_tool[tool].append((len(usage.run_counts), name))
    for tool, entities in entities_by_tool.items():
        _, name = max(entities)
        limit = {"limit": escape_glob(tool), "per": f"args.{name}", "max": 1}
        yield Candidate("limit", f"{tool} once per {name}", limit, (tool,))
    for name, tools in tools_by_id_name.items():
        # The sources are explicit, because the sample has no system prompts.
        sources = [{"kind": "user"}, "*"]
        ground = {"ground": [*map(escape_glob, tools)], "values": [name], "from": sources}
        yield Candidate("ground", f"grounded {name}", ground, tuple(tools))


def _collect_usage(runs: Sequence[Run]) -> dict[tuple[str, str], _ArgumentUsage]:
    usages: defaultdict[tuple[str, str], _ArgumentUsage] = defaultdict(_ArgumentUsage)
    for run in runs:
        first_tools: dict[str | int, str] = {}
        counted: set[tuple[tuple[str, str], str | int]] = set()
        for call in run.calls:
            tool = call.name or ""
            for name, value in (call.args or {}).items():
                key = tool, name
                if type(value) not in (str, int) or (key, value) in counted:
                    continue
                if key in usages or (len(usages) < _MAX_ARGUMENTS and is_field_name(name)):
                    counted.add((key, value))
                    usages[key].run_counts[value] += 1
                    usages[key].reuse_count += first_tools.setdefault(value, tool) != tool
    return usages
