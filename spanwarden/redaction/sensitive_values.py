"""Collects the credentials and personal identifiers in data, by their format, key or context."""

import itertools
import re
from collections.abc import Container, Iterator
from typing import Any

import msgspec
import re2

from spanwarden.redaction.copies import list_unescaped_forms
from spanwarden.redaction.credentials import CREDENTIAL_PATTERN
from spanwarden.redaction.detection import find_credentials
from spanwarden.redaction.personal_data import PersonalDataCollector
from spanwarden.redaction.pseudonyms import PseudonymTable, extract_digits

CREDENTIAL = re2.compile(CREDENTIAL_PATTERN)
# The lookbehinds and bounds keep matching linear. RE2 cannot be used: it has no lookaround.
_EMAIL = r"(?<![\w.+-])(?P<local>\w[\w.+'-]{0,63}?)(?P<at>@|%40)(?P<domain>(?:[\w-]{1,63}\.){1,8}[^\W\d_]{2,24})"  # noqa: E501
_CARD = r"[2-6]\d{12,18}|[2-6]\d{3}(?P<gap>[ .-])(?:\d{6}(?P=gap)\d{4,5}|\d{4}(?P=gap)\d{4}(?P=gap)\d{4})"  # noqa: E501
_PHONE = (
    r"(?<![\w+])\+\d(?:[ .()-]{0,2}\d){7,14}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|\(?0[1-9]\d{0,3}\)?(?: \d{3,4}){2}|0[1-9]\d{1,3}[ /]\d{6,8}|0[1-9](?:[ .]\d\d){4}"
)
FORMATTED_NUMBER = re.compile(
    rf"(?<![^\W_])(?<!\d[.-])(?:(?P<card>{_CARD})|(?P<ssn>\d{{3}}-\d\d-\d{{4}})|{_PHONE})"
    r"(?![^\W_]|[.-]\d)"
)
EMAIL_ADDRESS = re.compile(_EMAIL)
_SECRET_NAMES = (
    r"pass(?:word|wd|phrase)|secret(?:[ _-]?(?:access_?)?key)?|(?:api|private)[ _-]?key"
    r"|(?:access|refresh|auth|api|session|bearer)[ _-]?token"
)
SECRET_KEY = re.compile(
    rf"(?i)(?:{_SECRET_NAMES}|authorization|cookie)$|^(?:token|pwd|pin|cv[cv])$"
)
_NUMBER_KEY = re.compile(r"(?i)phone|mobile|msisdn|^(?:tel|fax|cell|ssn)$|card_?n|credit_?card")
_SECRET_IN_TEXT = re.compile(
    rf"(?i)(?:{_SECRET_NAMES})[\"']?(?: ?[=:] ?| is (?=\S{{0,40}}\d))[\"']?"
    r"([^\s\"',;&<>]{3,200}[^\s\"',;&<>.)}])"
)
_NUMBER_IN_TEXT = re.compile(
    r"(?i)\b(?:(?:tele)?phone|mobile|tel|cell|(?:call|text|reach) me|my number)\b[^\d\n]{0,16}"
    r"(\d(?:[ .-]?\d){6,14})(?!\d)"
)
_MAX_EMBEDDED_JSON_DEPTH = 4


class SensitiveValues:
    """The values found so far. Each number is added to `pseudonyms` as soon as it is found."""

    def __init__(
        self, pseudonyms: PseudonymTable, preserved_values: Container[str], first_serial: int
    ) -> None:
        self._pseudonyms = pseudonyms
        self._preserved_values = preserved_values
        self.personal_data = PersonalDataCollector(preserved_values, first_serial)
        self.collected_values: set[str] = set()
        self.protected_values: set[str] = set()
        """The values that are replaced as a whole, before any part that has a format."""
        self.account_names: set[str] = set()

    def collect_values(self, data: Any) -> None:
        """Record the values in `data` that their key or context identifies, such as a password."""
        for key, text in _iter_values(data):
            if isinstance(text, dict):
                self.personal_data.collect_from_object(text, key)
                names = [value for name, value in text.items() if name.lower() in ("name", "key")]
                self._collect_pairs(
                    [*names[:1], text.get("value", text.get("Value"))], is_named=True
                )
                continue
            if isinstance(text, list):
                self._collect_pairs(text, is_named=len(text) == 2 and _is_header_name(text[0]))
                continue
            self.personal_data.collect_from_text(text, key)
            self._collect_credentials(text, key)
            for match in EMAIL_ADDRESS.finditer(text) if "@" in text else ():
                if not match["local"].isalpha() and match[0] not in self._preserved_values:
                    self.account_names.add(match["local"])
            if SECRET_KEY.search(key) and not CREDENTIAL.search(text):
                self.collected_values.add(text)
            elif _NUMBER_KEY.search(key) and len(text) < 32 and len(extract_digits(text)) >= 7:
                self.collected_values.add(text)
                self._pseudonyms.anonymize_number(text)
            self.collected_values.update(_SECRET_IN_TEXT.findall(text))
            for number in _NUMBER_IN_TEXT.findall(text):
                self.collected_values.add(number)
                self._pseudonyms.anonymize_number(number)
            FORMATTED_NUMBER.sub(self._pseudonyms.anonymize_number_match, text)
            self.collected_values.update(
                match.group(match.lastindex) for match in CREDENTIAL.finditer(text)
            )

    def _collect_pairs(self, items: list[Any], *, is_named: bool) -> None:
        """Collect the items that follow a credential's name, as in `["--password", "x"]`."""
        for name, value in itertools.pairwise(items):
            is_pair = isinstance(name, str) and isinstance(value, str) and len(name) < 64
            if is_pair and (name.startswith("--") or is_named) and " " not in name:
                self._collect_credentials(value, name)

    def _collect_credentials(self, text: str, key: str) -> None:
        encoded_text = text.encode(errors="replace")
        for start, end in find_credentials(encoded_text, key):
            for form in list_unescaped_forms(encoded_text[start:end]):
                self.collected_values.add(secret := form.decode(errors="replace"))
                # A later stage would replace only the part that has a format.
                if FORMATTED_NUMBER.search(secret) or EMAIL_ADDRESS.search(secret):
                    self.protected_values.add(secret)


def _iter_values(
    data: Any, key: str = "", depth: int = 0
) -> Iterator[tuple[str, str | dict[str, Any] | list[Any]]]:
    """Yield each object, list, non-empty string and integer (as text) in `data`, with its key."""
    if isinstance(data, dict):
        yield key, data
        for name, value in data.items():
            yield from _iter_values(value, name, depth)
    elif isinstance(data, list):
        yield key, data
        for item in data:
            yield from _iter_values(item, key, depth)
    elif (embedded := parse_embedded_json(data, depth)) is not None:
        yield from _iter_values(embedded, key, depth + 1)
    elif isinstance(data, str | int) and not isinstance(data, bool) and data != "":
        yield key, str(data)


def parse_embedded_json(data: Any, depth: int) -> Any:
    """Return the JSON value in the string `data`, or `None`. Escapes would prevent matches."""
    if not isinstance(data, str) or depth >= _MAX_EMBEDDED_JSON_DEPTH:
        return None
    try:
        return msgspec.json.decode(data) if data.lstrip().startswith(("{", "[", '"')) else None
    except ValueError, RecursionError:
        return None


def _is_header_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().startswith(("x-", "authorization"))
