"""The single scan that clears most requests of containing a secret."""

import functools
import re
import threading
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import hyperscan
import re2

from spanwarden.redaction.detection import (
    PREFILTER_PATTERNS,
    SECRET_OPTION_PATTERN,
    SEPARATOR_PATTERN,
)
from spanwarden.redaction.secret_keys import KEY_SUFFIX_PATTERN, ORDINARY_SUFFIX_PATTERN

if TYPE_CHECKING:
    from spanwarden.settings import MaskingSettings

_ANCHOR = re.compile(r"(?<!\[)\^|\$|\\[bBAz]")
_KEY_PATTERNS = (KEY_SUFFIX_PATTERN, ORDINARY_SUFFIX_PATTERN)
_MAX_MATCHES = 100_000
_SCAN_LOCK = threading.Lock()
"""Guards the scratch space of the Hyperscan database."""


class SecretPrefilter:
    """Scans an encoded message once for possible secrets. Most requests have none.

    In an encoded message a string is adjacent to other bytes, so patterns must not have anchors.
    A match may extend into the tag of the next field, so it cannot be used for replacement.
    """

    def __init__(self, settings: MaskingSettings) -> None:
        user_patterns = [
            *("" if _ANCHOR.search(pattern) else pattern for pattern in settings.patterns),
            *map(_build_encoded_key_pattern, (*settings.attributes, *settings.drop)),
        ]
        # Hyperscan is seven times as fast as RE2 here, but user patterns have RE2 semantics.
        self._user_regex = (
            compile_alternatives(user_patterns, never_capture=True) if user_patterns else None
        )
        self._database = _compile_database() if settings.credentials else None

    def __call__(self, encoded_message: bytes) -> bool:
        if self._database is not None and _scan_data(self._database, encoded_message, 2) != set():
            return True
        return self.matches_user_settings(encoded_message)

    def matches_user_settings(self, encoded_message: bytes) -> bool:
        """Return whether a user's pattern, or a key to mask or drop, may be in the message."""
        return self._user_regex is not None and self._user_regex.search(encoded_message) is not None

    def select_texts(self, texts: list[bytes]) -> Iterable[int]:
        """Return in order the indexes of the `texts` that may have, or name, a credential."""
        if self._database is None:
            return ()
        match_ends = _scan_data(self._database, b"\x12".join([*texts, b""]), _MAX_MATCHES)
        if match_ends is None:
            return range(len(texts))
        text_ends = list(accumulate([len(text) + 1 for text in texts]))
        return sorted({bisect_left(text_ends, end) for end in match_ends})


def compile_alternatives(patterns: Iterable[str], *, never_capture: bool = False) -> Any:
    """Compile a bytes regex that matches any of `patterns`; with none, it matches nothing."""
    options = re2.Options()
    options.never_capture = never_capture
    options.max_mem = 64 * 2**20
    alternatives = [f"(?:{pattern})" for pattern in patterns] or [r"[^\x00-\x{10ffff}]"]
    return re2.compile("|".join(alternatives).encode(), options)


def _scan_data(database: Any, data: bytes, max_matches: int) -> set[int] | None:
    """Return the end offsets of the matches in `data`, or `None` if they exceed `max_matches`.

    A key such as `nextPageToken` matches both of `_KEY_PATTERNS`, which cancel out.
    """
    key_ends: set[int] = set()
    other_ends: set[int] = set()

    def record_match(index: int, _start: int, end: int, *_: object) -> bool:
        if index < len(_KEY_PATTERNS):
            key_ends.symmetric_difference_update((end,))
        else:
            other_ends.add(end)
        return len(key_ends) + len(other_ends) > max_matches

    try:
        with _SCAN_LOCK:
            database.scan(data, record_match)
    except hyperscan.ScanTerminated:
        return None
    return key_ends | other_ends


@functools.cache
def _compile_database() -> Any:
    # In the encoding, 0x12 follows an attribute's key, and 0x0a an item of an array.
    patterns = [
        *(rf"{key_pattern}(?:{SEPARATOR_PATTERN}|\n?\x12)" for key_pattern in _KEY_PATTERNS),
        *PREFILTER_PATTERNS,
        rf"{SECRET_OPTION_PATTERN}\n",
    ]
    database = hyperscan.Database()
    database.compile([pattern.encode() for pattern in patterns], ids=list(range(len(patterns))))
    return database


def _build_encoded_key_pattern(glob: str) -> str:
    """Return a pattern that matches each encoded request with an attribute key matching `glob`.

    In the encoding, a key is followed by 0x12, the tag of its value.
    """
    literals = glob.split("*")
    if literals[-1]:
        return rf"(?i:{re2.escape(literals[-1])})\x12"
    return f"(?i:{re2.escape(max(literals, key=len))})"
