"""Finds which of many strings occur in a text."""

from collections.abc import Callable, Iterator

from spanwarden.rules.matching.undo_log import Mutator

_MAX_SUBSTRING_SEARCHES = 64


class SubstringIndex[V]:
    """Maps strings to values. A search costs one pass over the text for each distinct length."""

    def __init__(self) -> None:
        self._values_by_length: dict[int, dict[str, V]] = {}

    def get_or_create(self, log: Mutator, string: str, create: Callable[[], V]) -> V:
        values = log.get_or_create(self._values_by_length, len(string), dict)
        return log.get_or_create(values, string, create)

    def iter_matches(self, text: str) -> Iterator[tuple[str, V]]:
        """Yield each indexed string that is a substring of `text`, with its value."""
        for length, values in self._values_by_length.items():
            if length > len(text):
                continue
            if len(values) <= _MAX_SUBSTRING_SEARCHES:
                yield from (item for item in values.items() if item[0] in text)
            else:
                offsets = range(len(text) - length + 1)
                substrings = (text[offset : offset + length] for offset in offsets)
                matches = dict.fromkeys(filter(values.__contains__, substrings))
                yield from ((each, values[each]) for each in matches)

    def iter_superstrings(self, text: str) -> Iterator[tuple[str, V]]:
        """Yield each indexed string that contains `text`, with its value. Scans the longer ones."""
        for length, values in self._values_by_length.items():
            if length > len(text):
                yield from (item for item in values.items() if text in item[0])
            elif length == len(text) and text in values:
                yield text, values[text]
