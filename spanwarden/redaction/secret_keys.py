"""Classifies key names, and locates the secret in the value of a key that names a credential."""

import re
from collections.abc import Iterator
from typing import Literal

from spanwarden.util.bounded_cache import BoundedCache

type KeyKind = Literal["secret", "ambiguous", "authorization", "cookie"]
"""The value of an `ambiguous` key is a secret only if `is_opaque_value` accepts it."""
type TextRange = tuple[int, int]

_SECRET_SUFFIXES = (
    r"pass(?:words?|wd|phrase|code)|secrets?|(?:api|access|secret|private|account|signing"
    r"|encryption|master|subscription|license|auth|app)[ _.-]?keys?"
)
KEY_SUFFIX_PATTERN = (
    rf"(?i:{_SECRET_SUFFIXES}|token|pwd|pass|authorization|auth|cookies?|credentials?)"
)
"""Matches the end of every key name that `KIND_BY_KEY` classifies."""
_ORDINARY_TOKEN_KINDS = (
    "page|paging|pagination|next|prev|previous|continuation|cursor|resume|sync|delta|scroll"
    "|idempotency|forward|backward|first|last|max"
)
ORDINARY_SUFFIX_PATTERN = rf"(?i:(?:{_ORDINARY_TOKEN_KINDS})[_.-]?token)"
"""Matches the end of common key names that `KEY_SUFFIX_PATTERN` matches, but hold no secret."""

_SECRET_KEY = re.compile(
    rf"(?:{_SECRET_SUFFIXES}|pwd|(?:db|pg|sql|smtp|mail|ftp|ssh|redis|user|admin|root)_?pass"
    r"|(?:access|refresh|auth|api|session|bearer)_?token)$"
)
_AMBIGUOUS_KEY = re.compile(r"(?:token|credentials?|(?:^|_)(?:pass|o?auth))$")
_ORDINARY_KEY = re.compile(
    rf"(?:{_ORDINARY_TOKEN_KINDS}|(?:^|_)(?:per_\w+|per|eos|bos|pad|unk|stop))"
    r"_?token$|(?:boarding|day|season|lounge)_pass$|^oldpwd$"
)
_PLACEHOLDER = re.compile(
    rb"(?i:true|false|null|none|nil|undefined|yes|off|str|string|required|optional"
    rb"|[\W_]*(?:redacted|masked|hidden|filtered)[\W_]*)|REDACTED\d+X*|masked-[0-9a-f]{16}"
    rb"|\$\{?[A-Z_][A-Z0-9_]*\}?|\$\(.*|\$?\{\{.*|\{[a-z_]+\}|<[A-Za-z _-]+>|[\x00-/:-@]*"
)
_AUTHORIZATION_SCHEME = re.compile(
    rb"(?i:bearer|basic|token|digest|api-?key|key|bot|ssws|oauth|negotiate|ntlm|dpop)(?: +|%20)"
)
_COOKIE_PAIR = re.compile(rb"(?:^|[;,] ?)([\w.-]+)=([^;\s]+)")
_COOKIE_ATTRIBUTES = (b"path", b"domain", b"expires", b"max-age", b"samesite")
_OPAQUE_VALUE = re.compile(rb"(?![\d.:-]{1,11}$|\d+\.\d+$)(?:(?=\D*\d)\S{6,}|\S{12,})")
_MIN_SECRET_LENGTH = 3


def _classify_key(key: str) -> KeyKind | None:
    name = re.sub(r"[ .-]", "_", key[-64:].lower())
    if _ORDINARY_KEY.search(name):
        return None
    if name.endswith("authorization"):
        return "authorization"
    if name.endswith(("cookie", "cookies")):
        return "cookie"
    if _SECRET_KEY.search(name):
        return "secret"
    return "ambiguous" if _AMBIGUOUS_KEY.search(name) else None


KIND_BY_KEY = BoundedCache(_classify_key)
"""The kind of each key name, in any letter case; `None` for an ordinary key."""


def is_opaque_value(value: bytes) -> bool:
    """Return whether `value` looks generated, unlike a word, a phrase or a small number."""
    return _OPAQUE_VALUE.fullmatch(value) is not None


def is_placeholder(value: bytes) -> bool:
    """Return whether `value` is a placeholder for a secret, such as `$TOKEN`, `***` or `null`."""
    return _PLACEHOLDER.fullmatch(value) is not None


def find_value_secrets(kind: KeyKind, text: bytes, start: int, end: int) -> Iterator[TextRange]:
    """Yield the ranges of the secrets in `text[start:end]`, the value of a key of `kind`."""
    value = text[start:end]
    if kind == "cookie" and (pairs := list(_COOKIE_PAIR.finditer(value))):
        for pair in pairs:
            if pair[1].lower() not in _COOKIE_ATTRIBUTES and is_opaque_value(pair[2]):
                yield start + pair.start(2), start + pair.end(2)
    elif kind != "secret" and (scheme := _AUTHORIZATION_SCHEME.match(value)):
        yield from find_value_secrets("secret", text, start + scheme.end(), end)
    elif kind == "secret" or is_opaque_value(value):
        if len(value) >= _MIN_SECRET_LENGTH and not is_placeholder(value):
            yield start, end
    elif kind == "authorization" and is_opaque_value(last_word := value.rpartition(b" ")[2]):
        yield end - len(last_word), end
