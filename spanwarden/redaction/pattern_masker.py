"""Applies `masking.patterns` to data that leaves through a case file or a model's prompt."""

import json
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import Any

import re2

from spanwarden.redaction.copies import SEARCHED_LENGTHS, CopyFinder, list_unescaped_forms
from spanwarden.redaction.masks import compute_mask
from spanwarden.redaction.prefilter import compile_alternatives
from spanwarden.redaction.stored_copies import compute_shape

# Bounds the search for an unused pseudonym, of which a very short value has few.
_MAX_PSEUDONYM_ATTEMPTS = 100


class PatternMasker:
    """Replaces the matches of `patterns`, and their copies, except for `preserved_values`.

    A pseudonym depends only on the character classes of its value and on the order of the values,
    so it needs no key. Use one instance for all related data.
    """

    def __init__(self, patterns: Sequence[str], preserved_values: Container[str] = ()) -> None:
        self._regexes = [compile_alternatives([pattern]) for pattern in patterns]
        self._preserved_values = preserved_values
        self._values: dict[bytes, None] = {}
        self._finder = CopyFinder(())
        self._pseudonyms: dict[bytes, str] = {}
        self._originals: dict[str, str] = {}

    def mask_data(self, data: Any) -> Any:
        self.collect_sensitive_values(data)
        return self.replace_sensitive_values(data)

    def collect_sensitive_values(self, data: Any) -> None:
        """Record the matches in the JSON-like `data`. Later calls also replace their copies."""
        if not self._regexes:
            return
        # As at intake, a pattern may span a key and its value.
        texts = {
            json.dumps(data, ensure_ascii=False, default=str, separators=separators): ""
            for separators in ((", ", ": "), (",", ":"))
        }
        _map_scalars(data, lambda text: texts.setdefault(text, text))
        for text in (text.encode(errors="replace") for text in texts):
            for start, end in self._find_matches(text):
                if end - start in SEARCHED_LENGTHS:
                    self._values |= dict.fromkeys(list_unescaped_forms(text[start:end]))
        self._finder = CopyFinder(self._values)

    def replace_sensitive_values(self, data: Any) -> Any:
        return _map_scalars(data, self._mask_text) if self._regexes else data

    def restore_original_values(self, data: Any) -> Any:
        """Return `data`, such as a model's response, with the original of each pseudonym."""
        if not self._originals:
            return data
        pseudonyms = sorted(self._originals, key=len, reverse=True)
        regex = re2.compile(
            "|".join(rf"\b{re2.escape(p)}\b" if len(p) < 4 else re2.escape(p) for p in pseudonyms)
        )
        return _map_scalars(data, lambda text: regex.sub(lambda m: self._originals[m[0]], text))

    def _find_matches(self, text: bytes) -> Iterator[tuple[int, int]]:
        for regex in self._regexes:
            yield from (match.span(match.lastindex or 0) for match in regex.finditer(text))

    def _mask_text(self, text: str) -> str:
        encoded = text.encode(errors="replace")
        ranges = [
            (copy.start, copy.end)
            for copy in self._finder.find_copies(encoded, "")
            if copy.is_replaceable or _is_whole_word(encoded, copy.start, copy.end)
        ]
        ranges += self._find_matches(encoded)
        parts: list[bytes] = []
        offset = 0
        for start, end in sorted(ranges, key=lambda each: (each[0], -each[1])):
            if (start := max(start, offset)) < end:
                parts += encoded[offset:start], self._assign_pseudonym(encoded[start:end])
                offset = end
        return b"".join([*parts, encoded[offset:]]).decode(errors="replace") if parts else text

    def _assign_pseudonym(self, escaped_value: bytes) -> bytes:
        """Return the pseudonym of `escaped_value`, with as many levels of JSON escaping."""
        *escaped_forms, value = list_unescaped_forms(escaped_value)
        if (original := value.decode(errors="replace")) in self._preserved_values:
            return escaped_value
        if value not in self._pseudonyms:
            template = compute_shape(value).replace(b"\x80", b"a")
            for attempt in range(_MAX_PSEUDONYM_ATTEMPTS):
                key = b"%d/%d" % (len(self._pseudonyms), attempt)
                pseudonym = compute_mask(key, template).decode()
                if pseudonym != original and pseudonym not in self._originals:
                    break
            self._pseudonyms[value], self._originals[pseudonym] = pseudonym, original
        pseudonym = self._pseudonyms[value]
        for _ in escaped_forms:
            pseudonym = json.dumps(pseudonym)[1:-1]
        return pseudonym.encode()


def _is_whole_word(text: bytes, start: int, end: int) -> bool:
    boundaries = text[start - 1 : start + 1], text[end - 1 : end + 1]
    return not any(len(pair) == 2 and pair.isalnum() for pair in boundaries)


def _map_scalars(data: Any, transform: Callable[[str], str]) -> Any:
    """Return `data` with `transform` applied to its keys, its strings and its numbers as text."""
    if isinstance(data, dict):
        return {_map_scalars(k, transform): _map_scalars(v, transform) for k, v in data.items()}
    if isinstance(data, list | tuple):
        return [_map_scalars(item, transform) for item in data]
    if type(data) not in (str, int, float) or (text := transform(str(data))) == str(data):
        return data
    with suppress(ValueError):
        return type(data)(text)
    return text
