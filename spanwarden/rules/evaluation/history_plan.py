"""`HistoryPlan`: the indexes that all histories of the same rules share."""

from collections.abc import Iterable
from functools import lru_cache

from spanwarden.rules.expressions.patterns import GlobIndex
from spanwarden.rules.matching.context import STEP_KINDS
from spanwarden.rules.ruleset import Rule, RuleIndex
from spanwarden.traces.model import Step


class ReaderIndex:
    """Indexes `rules` by the steps that any of their selectors may select."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        selectors = [
            (selector, rule) for rule in rules for selector in (rule.verb.subject, *rule.selectors)
        ]
        self.kinds = {kind for selector, _ in selectors for kind in selector.kinds}
        self.unindexed_rules = {rule for selector, rule in selectors if selector.kinds != ["tool"]}
        """The rules that also read other steps than calls."""
        self.rules_by_tool = GlobIndex(
            (selector.tools, rule) for selector, rule in selectors if "tool" in selector.kinds
        ).values_by_name

    def may_select_step(self, step: Step) -> bool:
        if step.kind == "tool" and step.name is not None:
            return bool(self.rules_by_tool[step.name])
        return step.kind in self.kinds


class HistoryPlan:
    """Which of `rules` a trace triggers, and which of its steps and content they read."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.index = RuleIndex(rules)
        self.trace_rule_ids = {rule.id for rule in rules if rule.scope == "trace"}
        self.readers = ReaderIndex(rules)
        self.text_readers = ReaderIndex(
            rule for rule in rules if rule.traits.reads_text or rule.fields & {"text", "result"}
        )
        self.selects_approvals = "approval" in self.readers.kinds
        self.kinds = [kind for kind in STEP_KINDS if self.selects_approvals or kind != "approval"]
        self.keeps_sources = "user" in self.text_readers.kinds
        self.keeps_definitions = any("definitions" in rule.required_evidence for rule in rules)


get_history_plan = lru_cache(maxsize=64)(HistoryPlan)
