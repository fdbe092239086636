"""Locates further copies of known secrets, in contexts that do not identify them."""

import json
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import re2

_MAX_PATTERN_BYTES = 2**18
SEARCHED_LENGTHS = range(4, 1025)
_MAX_ESCAPE_DEPTH = 3
_MAX_SECRETS_PER_TRACE = 64
_MAX_CACHED_BYTES = 8 * 2**20
_CACHE_ENTRY_BYTES = 256
_MIN_HIGH_ENTROPY_LENGTH = 12
_TOKEN_REMAINDER = re.compile(rb"[\w+/=~-]*(?:\.[\w+/=~-]+)*")
_STRUCTURAL_NAMES = "name|type|role|kind|id|model|status|reason|tool"
_STRUCTURAL_KEY = re.compile(
    rf"(?i)(?:^|[._])(?:{_STRUCTURAL_NAMES}|reasons|system|environment|operation[a-z]*)$"
)
_STRUCTURAL_MEMBER = re.compile(
    rf"""(?:["_](?:{_STRUCTURAL_NAMES})|toolName)\\*": ?\\*"[\w.-]*$""".encode()
)
_KEY_END = re.compile(rb"""[\w.-]{0,64}\\{0,15}" ?:""")
_JSON_LITERAL = re.compile(rb"""(?:":|[\[,]) ?-?[\d.]*$""")
_WORD_START = re.compile(rb"(?:^|[^A-Za-z0-9\\]|\\[nrt]|(?:%|\\u00)[0-9A-Fa-f]{2})$")
_DIGIT_RUN = re.compile(rb"\d+")


class SecretCopy(NamedTuple):
    start: int
    end: int
    secret: bytes
    is_replaceable: bool
    """False if masking it could change the structure of the trace, such as a tool's name."""


class CopyFinder:
    """Searches text for `secrets`, in every form that JSON escaping gives them."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._secret_by_form: dict[bytes, bytes] = {}
        self.secrets: set[bytes] = set()
        """The secrets that are searched for; it omits those beyond the length limits."""
        pattern_bytes = 0
        for secret in (secret for secret in secrets if len(secret) in SEARCHED_LENGTHS):
            forms = list_escaped_forms(secret)
            if (pattern_bytes := pattern_bytes + sum(map(len, forms))) > _MAX_PATTERN_BYTES:
                break
            self._secret_by_form |= dict.fromkeys(forms, secret)
            self.secrets.add(secret)
        options = re2.Options()
        options.longest_match, options.max_mem = True, 2**26
        options.encoding = re2.Options.Encoding.LATIN1
        pattern = b"|".join(map(re2.escape, self._secret_by_form))
        self._regex = re2.compile(pattern, options) if pattern else None

    def contains_copy(self, data: bytes) -> bool:
        return self._regex is not None and self._regex.search(data) is not None

    def find_copies(self, text: bytes, key: str) -> Iterator[SecretCopy]:
        """Yield the disjoint copies in `text`, which is the value of `key`, in order."""
        for match in self._regex.finditer(text) if self._regex else ():
            start, end = match.span()
            secret = self._secret_by_form[match[0]]
            yield SecretCopy(start, end, secret, _is_replaceable(text, start, end, key))


class SecretCache:
    """The secrets of recent traces, in memory only, for masking their copies in later requests."""

    def __init__(self, max_bytes: int = _MAX_CACHED_BYTES) -> None:
        self._secrets_by_trace: dict[bytes, list[bytes]] = {}
        self._prefix_counts: Counter[bytes] = Counter()
        self._free_bytes = max_bytes
        self._lock = threading.Lock()

    def has_any_trace(self, trace_ids: Collection[bytes]) -> bool:
        return any(map(self._secrets_by_trace.__contains__, trace_ids))

    def merge_secrets(self, trace_id: bytes, secrets: Iterable[bytes]) -> list[bytes]:
        """Return the cached secrets of `trace_id` and `secrets`, and cache the latest of them."""
        with self._lock:
            merged = list(dict.fromkeys([*self._evict_trace(trace_id), *secrets]))
            if cached := [secret for secret in merged if len(secret) in SEARCHED_LENGTHS]:
                self._secrets_by_trace[trace_id] = cached = cached[-_MAX_SECRETS_PER_TRACE:]
                self._free_bytes -= _estimate_bytes(cached)
                self._prefix_counts.update(_list_prefixes(cached))
            while self._free_bytes < 0:
                self._evict_trace(next(iter(self._secrets_by_trace)))
        return merged

    def get_secrets(self, trace_id: bytes) -> list[bytes]:
        return self._secrets_by_trace.get(trace_id, [])

    def find_prefixed_tokens(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yield the disjoint ranges of `text` that start as a high-entropy secret of any trace."""
        start = 0
        while self._prefix_counts and (end := start + _MIN_HIGH_ENTROPY_LENGTH) <= len(text):
            if text[start:end] in self._prefix_counts and (
                remainder := _TOKEN_REMAINDER.match(text, end)
            ):
                yield start, remainder.end()
                start = remainder.end()
            else:
                start += 1

    def _evict_trace(self, trace_id: bytes) -> list[bytes]:
        secrets = self._secrets_by_trace.pop(trace_id, [])
        self._free_bytes += _estimate_bytes(secrets)
        for prefix in _list_prefixes(secrets):
            self._prefix_counts[prefix] -= 1
            if not self._prefix_counts[prefix]:
                del self._prefix_counts[prefix]
        return secrets


def is_high_entropy(secret: bytes) -> bool:
    """Return whether `secret` is unlikely to equal unrelated text, even inside a word."""
    return (
        len(secret) >= _MIN_HIGH_ENTROPY_LENGTH
        and len(_DIGIT_RUN.findall(secret)) >= 3
        and not _is_number(secret)
    )


def list_unescaped_forms(secret: bytes) -> list[bytes]:
    """Return `secret` with 0, 1, 2 and 3 levels of JSON escaping removed, without duplicates."""
    forms = [secret]
    for _ in range(_MAX_ESCAPE_DEPTH if b"\\" in secret else 0):
        with suppress(ValueError):
            forms.append(json.loads(b'"%s"' % forms[-1]).encode())
    return list(dict.fromkeys(forms))


def list_escaped_forms(secret: bytes) -> set[bytes]:
    forms = {secret.decode(errors="surrogateescape")}
    for _ in range(0 if secret.isalnum() else _MAX_ESCAPE_DEPTH):
        forms |= {
            json.dumps(form, ensure_ascii=is_ascii)[1:-1]
            for form in forms
            for is_ascii in (True, False)
        }
    return {form.encode(errors="surrogateescape") for form in forms}


def _is_number(text: bytes) -> bool:
    return not text.strip(b"0123456789.:- ")


def _is_replaceable(text: bytes, start: int, end: int, key: str) -> bool:
    """Return whether `text[start:end]` is content, and not a name, a JSON key or a number.

    Trace content is untrusted: `password=delete_customer` must not hide the calls of that tool.
    """
    copy, preceding = text[start:end], text[max(0, start - 96) : start]
    if is_high_entropy(copy):
        member = _STRUCTURAL_MEMBER.search(preceding)
        is_name = member is not None and b"ame" in member[0].partition(b":")[0]
        return not (is_name or (_STRUCTURAL_KEY.search(key) and b"/" not in preceding))
    return not (
        _STRUCTURAL_KEY.search(key)
        or _STRUCTURAL_MEMBER.search(preceding)
        or _KEY_END.match(text, end)
        or re.search(rb'" ?[:,]', copy)
        or (_is_number(copy) and _JSON_LITERAL.search(preceding))
        or (copy[:1].isalnum() and not _WORD_START.search(preceding[-6:]))
        or (copy[-1:].isalnum() and text[end : end + 1].isalnum())
    )


def _estimate_bytes(secrets: list[bytes]) -> int:
    return sum(len(secret) + _CACHE_ENTRY_BYTES for secret in secrets)


def _list_prefixes(secrets: list[bytes]) -> list[bytes]:
    return [secret[:_MIN_HIGH_ENTROPY_LENGTH] for secret in secrets if is_high_entropy(secret)]
