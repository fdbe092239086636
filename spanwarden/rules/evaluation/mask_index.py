"""Finds the unmasked values that may be a copy or a part of a masked secret.

A secret is masked where its context identifies it, but a copy in another request may not be. A mask
has the character classes of its secret (its shape), so only text with that shape can be a copy.
"""

import json
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from spanwarden.rules.expressions.json_values import (
    iter_scalars,
    parse_result,
    sanitize_value,
    to_text,
)
from spanwarden.rules.matching.expression_budget import ExpressionBudget, Sliced
from spanwarden.rules.matching.substrings import SubstringIndex
from spanwarden.rules.matching.undo_log import NO_UNDO
from spanwarden.traces.model import Step, Trajectory
from spanwarden.util.json_strings import map_strings

_CHARACTER_CLASSES = bytes.maketrans(
    (string.digits + string.ascii_uppercase + string.ascii_lowercase).encode(),
    b"0" * 10 + b"A" * 26 + b"a" * 26,
)
_STEP_FIELDS = ("calls", "model_calls", "user_messages", "answers", "context_sources", "approvals")
_SEPARATORS_TO_SPACES = {code: " " for code in range(128) if chr(code) not in "0Aa?"}
_JSON_KEYWORDS = ("true", "false", "null")
_MAX_SEARCHED_CHARACTERS = 2**28
_MAX_REPLACEMENTS = 2**12
"""This limit and the previous one apply to one trace."""
_MAX_PARTS = 2**16
_MIN_PART_LENGTH = 8
_MAX_JSON_DEPTH = 3
_ENTRY_BYTES = 250


@dataclass(slots=True, eq=False)
class _ShapeGroup:
    """The masks that have `shape`, and the values that may equal or be inside their secrets."""

    shape: str
    first_mask: str
    masks: set[str] = field(default_factory=set)
    copies: set[str] = field(default_factory=set)
    cleared_values: set[str] = field(default_factory=set)
    """Values with `shape`, but only in traces where every copy of these secrets is masked."""
    parts: set[str] = field(default_factory=set)


class MaskIndex:
    """The masks and values of one session. Values are indexed by the shapes of their words.

    A trace costs time for its own text, and for the earlier traces that have a word with the shape
    of one of its new masks. `literals` are the values that the masker never masks. With
    `is_single_use`, `add_traces` is called only once, so nothing is indexed for later masks.
    """

    def __init__(self, literals: set[str], *, is_single_use: bool = False) -> None:
        self.is_over_limit = False
        """Whether there are too many possible copies to compare."""
        self.size_bytes = 0
        self._literals = literals
        self._is_single_use = is_single_use
        self._max_mask_length = 0
        self._traces: dict[str, Trajectory] = {}
        self._groups: SubstringIndex[_ShapeGroup] = SubstringIndex()
        self._groups_by_word: SubstringIndex[list[_ShapeGroup]] = SubstringIndex()
        """By the longest word of their shape."""
        self._trace_ids_by_word: SubstringIndex[list[str]] = SubstringIndex()
        self._values_by_shape: SubstringIndex[set[str]] = SubstringIndex()
        self._trace_ids_by_match: dict[str, set[str]] = {}
        self._matches_by_trace_id: dict[str, dict[str, _ShapeGroup]] = {}
        """The strings in each trace that have the shape of a mask."""
        self._part_count = 0
        self._changed_ids: set[str] = set()

    def add_traces(
        self, traces: Sequence[Trajectory], budget: ExpressionBudget | None = None
    ) -> Sliced[set[str]]:
        """Add or extend `traces`. Return the ids of all traces whose replacements have changed."""
        for trace in traces:
            self._traces[trace.trace_id] = trace
        for mask in sorted({mask for trace in traces for mask in trace.masks or ()}):
            yield from self._add_mask(mask, budget)
        for trace in traces:
            self._add_trace(trace)
            if budget and budget.is_slice_over():
                yield
        changed_ids, self._changed_ids = self._changed_ids, set()
        return changed_ids

    def replace_copies(self, trace: Trajectory) -> Trajectory:
        """Return `trace` with every possible copy equal to its mask, or itself if it has none.

        Each mask is followed by the values that may be a part of its secret.
        """
        replacements = {}
        for text, group in self._matches_by_trace_id.get(trace.trace_id, {}).items():
            if text in group.masks:
                target = group.first_mask if group.copies else text
            elif text in group.copies:
                target = group.first_mask
            else:
                continue
            if (replacement := " ".join([target, *sorted(group.parts)])) != text:
                replacements[text] = replacement
        return _apply_replacements(trace, replacements) if replacements else trace

    def _add_mask(self, mask: str, budget: ExpressionBudget | None) -> Sliced[None]:
        shape = _get_shape(mask)
        group = self._groups.get_or_create(NO_UNDO, shape, lambda: _ShapeGroup(shape, mask))
        if self.is_over_limit or mask in group.masks:
            return
        is_new_shape = not group.masks
        group.masks.add(mask)
        self._max_mask_length = max(self._max_mask_length, len(mask))
        self.size_bytes += 4 * _ENTRY_BYTES
        self._add_value(mask)
        if mask in group.copies:
            group.copies.remove(mask)
            self._mark_changed(group.masks)
        for text in list(group.cleared_values):
            for trace_id in self._trace_ids_by_match[text]:
                self._add_match(group, text, self._traces[trace_id])
        # A secret without a letter or digit equals its mask.
        if not (is_new_shape and (word := max(_split_words(shape), key=len, default=""))):
            return
        self._groups_by_word.get_or_create(NO_UNDO, word, list).append(group)
        for part_shape, values in self._values_by_shape.iter_matches(shape):
            if part_shape != shape:
                self._add_parts(group, values)
        postings = self._trace_ids_by_word.iter_superstrings(word)
        for trace_id in {trace_id for _, trace_ids in postings for trace_id in trace_ids}:
            text = "\0".join(set(_iter_values(trace := self._traces[trace_id])))
            self._search_trace(trace, text, _get_shape(text), [group])
            if budget and budget.is_slice_over():
                yield

    def _add_trace(self, trace: Trajectory) -> None:
        if self.is_over_limit:
            return
        values = set(_iter_values(trace))
        text = "\0".join(values)
        words = set(_split_words(text_shape := _get_shape(text)))
        for word in () if self._is_single_use else words:
            trace_ids = self._trace_ids_by_word.get_or_create(NO_UNDO, word, list)
            if trace.trace_id not in trace_ids[-1:]:
                self.size_bytes += 8 if trace_ids else _ENTRY_BYTES + len(word)
                trace_ids.append(trace.trace_id)
        matches = self._groups_by_word.iter_matches(" ".join(words))
        self._search_trace(trace, text, text_shape, [g for _, groups in matches for g in groups])
        for value in values:
            if not self._is_single_use or _MIN_PART_LENGTH <= len(value) < self._max_mask_length:
                self._add_value(value)

    def _search_trace(
        self, trace: Trajectory, text: str, text_shape: str, groups: list[_ShapeGroup]
    ) -> None:
        self.is_over_limit |= len(text) * len(groups) > _MAX_SEARCHED_CHARACTERS
        for group in groups:
            for match in _find_shape(text, text_shape, group.shape):
                if self.is_over_limit:
                    return
                self._add_match(group, match, trace)

    def _add_match(self, group: _ShapeGroup, text: str, trace: Trajectory) -> None:
        """Record that `text`, which has the shape of `group`, occurs in `trace`."""
        if text not in group.masks and (text in self._literals or text in _JSON_KEYWORDS):
            return
        matches = self._matches_by_trace_id.setdefault(trace.trace_id, {})
        if text not in matches:
            matches[text] = group
            self._trace_ids_by_match.setdefault(text, set()).add(trace.trace_id)
            self._changed_ids.add(trace.trace_id)
            self.size_bytes += 2 * _ENTRY_BYTES
            self.is_over_limit |= len(matches) > _MAX_REPLACEMENTS
        if text in group.masks or text in group.copies:
            group.cleared_values.discard(text)
        elif all(map((trace.masks or {}).get, group.masks)):
            group.cleared_values.add(text)
        else:
            self._mark_changed(
                [text] if group.copies else [text, *group.masks - {group.first_mask}]
            )
            group.cleared_values.discard(text)
            group.copies.add(text)

    def _add_value(self, value: str) -> None:
        """Record `value` as a possible part of each secret whose shape contains its own."""
        if len(value) < _MIN_PART_LENGTH or (shape := _get_shape(value)) == shape[0] * len(shape):
            return
        if value not in (values := self._values_by_shape.get_or_create(NO_UNDO, shape, set)):
            self.size_bytes += (_ENTRY_BYTES + len(value)) * (1 if values else 2)
            values.add(value)
            for mask_shape, group in self._groups.iter_superstrings(shape):
                if mask_shape != shape:
                    self._add_parts(group, {value})

    def _add_parts(self, group: _ShapeGroup, values: set[str]) -> None:
        self._part_count += len(values)
        self.is_over_limit |= self._part_count > _MAX_PARTS
        if not self.is_over_limit:
            group.parts |= values
            self._mark_changed(group.masks | group.copies)

    def _mark_changed(self, matches: Iterable[str]) -> None:
        for text in matches:
            self._changed_ids.update(self._trace_ids_by_match.get(text, ()))


def _find_shape(text: str, text_shape: str, shape: str) -> Iterator[str]:
    """Yield the substrings of `text` that have `shape`; whole words, if `shape` is common."""
    is_common = len(shape) < 12 or len(set(shape)) < 2
    start = text_shape.find(shape) if shape else -1
    while start >= 0:
        end = start + len(shape)
        if is_common and (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            start = text_shape.find(shape, start + 1)
        else:
            yield text[start:end]
            start = text_shape.find(shape, end)


def _split_words(shape: str) -> list[str]:
    return shape.translate(_SEPARATORS_TO_SPACES).split()


def _get_shape(text: str) -> str:
    """Return the class of each character of `text`. All non-ASCII characters are one class."""
    return text.encode("ascii", "replace").translate(_CHARACTER_CLASSES).decode()


def _iter_values(trace: Trajectory) -> Iterator[str]:
    """Yield the decoded scalars of the arguments and texts of `trace`."""
    for name in _STEP_FIELDS:
        for step in getattr(trace, name):
            yield from _decode_scalars([step.args, step.text], _MAX_JSON_DEPTH)


def _decode_scalars(data: Any, depth: int) -> Iterator[str]:
    for text in map(to_text, iter_scalars(data)):
        if depth and text.startswith(("{", "[", '"')) and (parsed := parse_result(text)) != text:
            yield from _decode_scalars(parsed, depth - 1)
        else:
            yield text


def _apply_replacements(trace: Trajectory, replacements: dict[str, str]) -> Trajectory:
    import re2

    escaped = replacements
    for _ in range(_MAX_JSON_DEPTH):
        escaped = {
            json.dumps(old, ensure_ascii=is_ascii)[1:-1]: json.dumps(new)[1:-1]
            for old, new in escaped.items()
            for is_ascii in (True, False)
        }
        replacements = escaped | replacements
    options = re2.Options()
    options.longest_match, options.max_mem = True, 2**28
    regex = re2.compile("|".join(map(re2.escape, sanitize_value(list(replacements)))), options)

    def replace_copies(_key: str, text: str) -> str:
        def get_replacement(match: Any) -> str:
            is_inside_word = len(match[0]) < 12 and text[match.end() : match.end() + 1].isalnum()
            return str(match[0] if is_inside_word else replacements.get(match[0], match[0]))

        return str(regex.sub(get_replacement, sanitize_value(text)))

    def replace_step(step: Step) -> Step:
        args, text = map_strings([step.args, step.text], replace_copies)
        return replace(step, args=args, text=text)

    return replace(trace, **{f: list(map(replace_step, getattr(trace, f))) for f in _STEP_FIELDS})
