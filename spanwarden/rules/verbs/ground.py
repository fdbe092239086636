"""`ground`: argument values must appear in an earlier user message or tool result."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import Struct

from spanwarden.rules.expressions.json_values import iter_scalars, parse_result, to_text
from spanwarden.rules.expressions.patterns import GlobSet
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.matching.correlation import (
    Correlation,
    CorrelationKey,
    LookbackWindow,
    PredecessorIndex,
    WindowResolver,
    compute_correlation_key,
)
from spanwarden.rules.matching.findings import (
    Explanation,
    Finding,
    PossibleViolation,
    Ternary,
    Unknown,
    Violation,
    build_arguments_unknown,
    build_text_unknown,
    ternary_and,
)
from spanwarden.rules.matching.ordering import insert_step, iter_preceding_steps, remove_step
from spanwarden.rules.matching.selectors import Selection, Selector, can_evaluate_before_call
from spanwarden.rules.matching.step_formatter import describe_step, format_value
from spanwarden.rules.matching.undo_log import NO_UNDO
from spanwarden.rules.verbs import VerbState, VerbTraits
from spanwarden.traces.model import Step

_WORD = re.compile(r"[^\W_]+")
_BYTES_PER_WORD = 170
_MAX_UNINDEXED_SEARCHES = 64


class Ground(Struct, frozen=True):
    subject: Selector
    argument_names: GlobSet
    sources: Selector
    correlation: Correlation
    uses_context_sources: bool
    """True if system prompts and retrieved texts are sources too."""

    @property
    def traits(self) -> VerbTraits:
        return VerbTraits(
            denial_advice=f"Look up the value of {', '.join(self.argument_names.patterns)} "
            "or ask the user for it first, then try again.",
            is_precondition=True,
            allows_omitting_step=True,
            reads_text=True,
            is_decidable_before_call=can_evaluate_before_call(
                self.subject, *self.correlation.later_key_parts
            ),
        )

    def create_state(self, context: EvaluationContext) -> VerbState:
        return _GroundState(self, context)

    def iter_argument_values(self, args: Any) -> Iterator[tuple[str, str | float]]:
        """Yield each non-empty scalar under a matching key at any depth of `args`, with the key."""
        stack = [args]
        while stack:
            item = stack.pop()
            if isinstance(item, list):
                stack += reversed(item)
            elif isinstance(item, dict):
                for name, child in item.items():
                    if self.argument_names.matches_by_name[name]:
                        yield from ((name, value) for value in iter_scalars(child) if value != "")
                    else:
                        stack.append(child)

    def explain_violation(
        self, context: EvaluationContext, step: Step, name: str, value: str | float
    ) -> Explanation:
        argument = f"{format_value(context, name)}={format_value(context, value)}"
        return Explanation(
            f"{describe_step(context, step, argument_names=())} uses {argument}, "
            f"which is in no earlier {self.sources.label}{self.correlation.format_constraint()}"
        )


class _GroundState:
    def __init__(self, verb: Ground, context: EvaluationContext) -> None:
        self._verb = verb
        self._source_index = _SourceIndex(context, PredecessorIndex(verb.correlation))
        self._windows = WindowResolver(context, verb.correlation)

    def evaluate_steps(self, context: EvaluationContext, selection: Selection) -> Iterator[Finding]:
        verb, source_index, correlation = self._verb, self._source_index, self._verb.correlation
        sources = verb.sources.select_successful_steps(context)
        if verb.uses_context_sources and context.context_sources:
            sources = Selection(sources.steps + context.context_sources, sources.unknowns)
        source_index.add_sources(sources)
        self._windows.add_resets()
        for step in selection.steps:
            unknown = selection.unknowns.get(id(step))
            if step.args is None or step.partial_args:
                yield PossibleViolation(step, unknown or build_arguments_unknown(step))
            key = compute_correlation_key(context, step, correlation.later_key_parts)
            window = self._windows.resolve_window(step)
            for name, value in verb.iter_argument_values(step.args):
                outcome = source_index.contains_value(value, step, key, window)
                if outcome is True:
                    continue
                if isinstance(cause := unknown or outcome, Unknown):
                    yield PossibleViolation(step, cause)
                else:
                    explain = partial(verb.explain_violation, context, step, name, value)
                    yield Violation(step, explain, "earlier")
                    break


class _SourceIndex:
    """Searches the source texts through an inverted word index, or linearly for a few searches."""

    def __init__(self, context: EvaluationContext, predecessors: PredecessorIndex) -> None:
        self._context = context
        self._predecessors = predecessors
        self._incomplete_sources: list[Step] = []
        self._texts_by_step_id: dict[int, str] = {}
        self._sources_by_word: dict[str, list[Step]] = {}
        self._is_indexed = context.log.is_recording
        self._search_count = 0

    def add_sources(self, sources: Selection) -> None:
        log = self._context.log
        for source in self._predecessors.add_steps(self._context, sources):
            if source.text is None or source.partial_text:
                insert_step(log, self._incomplete_sources, source)
            if self._is_indexed:
                self._index_words(source)
                # One record for each word would take more memory than the index.
                log.record_undo(self._remove_words, source)

    def contains_value(
        self, value: str | float, step: Step, key: CorrelationKey, window: LookbackWindow
    ) -> Ternary:
        """Return whether `value` appears in a source that precedes and pairs with `step`."""
        outcome: Ternary = False
        for text in _list_text_forms(value):
            for source in iter_preceding_steps(
                self._find_candidates(text), step, window.min_end_time
            ):
                if _contains_token(self._get_searchable_text(source), text, source.partial_text):
                    match = self._predecessors.match_predecessor(source, key, window)
                    if match is True:
                        return True
                    outcome = outcome or match
        if outcome:
            return outcome
        for source in iter_preceding_steps(self._incomplete_sources, step, window.min_end_time):
            if match := self._predecessors.match_predecessor(source, key, window):
                unknown = self._context.placeholder_unknowns.get(id(source))
                return ternary_and(unknown or build_text_unknown(source), match)
        return window.out_of_window_unknown or False

    def _find_candidates(self, text: str) -> list[Step]:
        if not self._is_indexed:
            self._search_count += 1
            if self._search_count <= _MAX_UNINDEXED_SEARCHES:
                return self._predecessors.steps
            self._is_indexed = True
            for source in self._predecessors.steps:
                self._index_words(source)
        postings = (self._sources_by_word.get(word, []) for word in _WORD.findall(text))
        return min(postings, key=len, default=self._predecessors.steps)

    def _index_words(self, source: Step) -> None:
        words = _list_words(self._get_searchable_text(source))
        previous_count = len(self._sources_by_word)
        for word in words:
            insert_step(NO_UNDO, self._sources_by_word.setdefault(word, []), source)
        new_word_count = len(self._sources_by_word) - previous_count
        self._context.log.record_allocation(_BYTES_PER_WORD * new_word_count + 8 * len(words))

    def _remove_words(self, source: Step) -> None:
        for word in _list_words(self._get_searchable_text(source)):
            remove_step(NO_UNDO, self._sources_by_word[word], source)
            if not self._sources_by_word[word]:
                del self._sources_by_word[word]
        self._texts_by_step_id.pop(id(source), None)

    def _get_searchable_text(self, source: Step) -> str:
        """Return the text of `source`, followed by its decoded JSON scalars if it has escapes.

        An escape sequence can hide a value or remove the word boundary before it.
        """
        text, texts = source.text or "", self._texts_by_step_id
        if "\\" not in text:
            return text
        if id(source) not in texts:
            scalars = map(to_text, iter_scalars(parse_result(text), include_keys=True))
            texts[id(source)] = text if source.partial_text else "\n".join((text, *scalars))
        return texts[id(source)]


def _list_words(text: str) -> set[str]:
    # Splitting is faster than the regular expression, which then skips the repeated words.
    return set(_WORD.findall(" ".join(set(text.split()))))


def _list_text_forms(value: str | float) -> list[str]:
    forms = [to_text(value)]
    if isinstance(value, float) and not value.is_integer() and round(value, 1) == value:
        forms.append(f"{value:.2f}")  # The text 49.90 is the number 49.9.
    elif isinstance(value, float) and "e" in forms[0]:
        forms.append(f"{Decimal(forms[0]):f}")  # Python formats 0.00001 as 1e-05.
    return forms


def _contains_token(text: str, token: str, is_truncated: bool) -> bool:
    """Return whether `token` occurs in `text` between word boundaries; a truncation is not one."""
    start = text.find(token)
    while start >= 0:
        end = start + len(token)
        is_inside_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
        if not is_inside_word and not (is_truncated and end == len(text)):
            return True
        start = text.find(token, start + 1)
    return False
