"""Glob matching for names, and RE2 for regular expressions, both with bounded caches."""

import fnmatch
import functools
import glob
import re
from collections.abc import Callable, Iterable
from typing import Any

from spanwarden.errors import InputError
from spanwarden.rules.expressions.json_values import sanitize_value
from spanwarden.util.bounded_cache import BoundedCache

CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"


class GlobSet:
    """A set of names and globs. `matches_by_name[name]` is whether any of them matches `name`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(dict.fromkeys(patterns))
        self.matches_all = "*" in self.patterns
        self._globs = [re.compile(fnmatch.translate(p)) for p in self.patterns if is_glob(p)]
        self.single_name = self.patterns[0] if len(self.patterns) == 1 and not self._globs else None
        """The only matching name, if the set is one literal."""
        self.matches_by_name: BoundedCache[str | None, bool] = BoundedCache(self._matches_name)

    def may_overlap(self, other: GlobSet) -> bool:
        """Return whether a name may match both sets. Two globs are assumed to overlap."""
        return (
            bool(self._globs and other._globs)
            or any(map(self._matches_name, other.patterns))
            or any(map(other._matches_name, self.patterns))
        )

    def _matches_name(self, name: str | None) -> bool:
        if name is None:
            return self.matches_all
        return name in self.patterns or any(regex.match(name) for regex in self._globs)


class GlobIndex[V]:
    """Maps glob sets to values. `values_by_name[name]` has those whose set matches `name`."""

    def __init__(self, items: Iterable[tuple[GlobSet, V]]) -> None:
        self._values_by_literal: dict[str, list[V]] = {}
        self._glob_items: list[tuple[GlobSet, V]] = []
        for names, value in items:
            if any(map(is_glob, names.patterns)):
                self._glob_items.append((names, value))
            else:
                for name in names.patterns:
                    self._values_by_literal.setdefault(name, []).append(value)
        self.values_by_name = BoundedCache(self._find_values)

    def _find_values(self, name: str) -> set[V]:
        values = [value for names, value in self._glob_items if names.matches_by_name[name]]
        return {*values, *self._values_by_literal.get(name, ())}


class TraceMatcher:
    """A compiled `applies_to`. A missing service or environment matches only `*`."""

    def __init__(
        self, service: str | list[str] | None, environment: str | list[str] | None
    ) -> None:
        self._services, self._environments = (
            GlobSet([names] if isinstance(names, str) else names or ["*"])
            for names in (service, environment)
        )

    def is_match(self, service: str | None, environment: str | None) -> bool:
        return (
            self._services.matches_by_name[service]
            and self._environments.matches_by_name[environment]
        )


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def escape_glob(name: str) -> str:
    """Return a glob that matches only `name` and that the rule compiler accepts."""
    return re.sub(f"[,{CURLY_QUOTES}]", r"[\g<0>]", glob.escape(name))


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> Callable[[str], Any]:
    """Return a function that finds the first match of `pattern` in a text, or `None`.

    RE2 runs in time linear in the text. An invalid `pattern` raises `InputError`.
    """
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        search = re2.compile(pattern, options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise InputError(f"not a valid RE2 pattern: {cause}") from None
    return lambda text: search(sanitize_value(text))
