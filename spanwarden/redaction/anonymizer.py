"""Replaces credentials and personal identifiers with format-preserving pseudonyms."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import re2

from spanwarden.redaction.pseudonyms import PseudonymTable
from spanwarden.redaction.secret_keys import is_opaque_value
from spanwarden.redaction.sensitive_values import (
    CREDENTIAL,
    EMAIL_ADDRESS,
    FORMATTED_NUMBER,
    SECRET_KEY,
    SensitiveValues,
    parse_embedded_json,
)

_DIGIT_RUN = re.compile(r"(?<![^\W_])(?<!\d\.)\d{7,19}(?![^\W_]|\.\d)")
_WORD_START = re.compile(r"(?<![^\W_])(?<!\d\.)|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\.)(?=\D)")
_WORD_END = re.compile(r"(?![^\W_])(?!(?<=\d)\.\d)|(?<=-\d\d)T\d")
_MIN_SECRET_LENGTH = 4


class _Replacement(NamedTuple):
    start: int
    end: int
    pseudonym: str


class Anonymizer:
    """Assigns consistent pseudonyms. Use one instance for all related data, such as one case.

    `preserved_values` are never replaced, nor are the email domains that `is_domain_preserved`
    accepts. `protected_values`, such as those of a `leak` rule, are replaced wherever they occur.
    Pseudonyms are numbered from `first_serial`.
    """

    def __init__(
        self,
        preserved_values: Container[str] = (),
        is_domain_preserved: Callable[[str], bool] | None = None,
        *,
        protected_values: Iterable[str] = (),
        first_serial: int = 1,
    ):
        self._preserved_values = preserved_values
        self._pseudonyms = PseudonymTable(preserved_values, first_serial)
        self._values = SensitiveValues(self._pseudonyms, preserved_values, first_serial)
        self._values.protected_values.update(protected_values)
        self._is_domain_preserved = is_domain_preserved
        self._regex_by_stage: dict[str, Any] = {}
        self._originals_by_pseudonym: dict[str, str] = {}

    @property
    def replacement_count(self) -> int:
        """The number of distinct values that have a pseudonym, not counting email domains."""
        return self._values.personal_data.value_count + self._pseudonyms.value_count

    def collect_sensitive_values(self, data: Any) -> None:
        """Record the sensitive values in `data`. Later calls replace them wherever they occur."""
        self._values.collect_values(data)
        self._regex_by_stage.clear()

    def anonymize_data(self, data: Any) -> Any:
        """Collect the sensitive values of the JSON-like `data`; return a copy with pseudonyms."""
        self.collect_sensitive_values(data)
        return self.replace_sensitive_values(data)

    def replace_sensitive_values(self, data: Any, key: str = "", depth: int = 0) -> Any:
        """Return a copy of `data` with pseudonyms, without collecting values from it.

        Use this for rules, and for data whose values are already collected.
        """
        if isinstance(data, dict):
            return {
                self._anonymize_text(name): self.replace_sensitive_values(value, name, depth)
                for name, value in data.items()
            }
        if isinstance(data, list):
            return [self.replace_sensitive_values(item, key, depth) for item in data]
        if (
            isinstance(data, float)
            and str(data).removesuffix(".0") in self._values.protected_values
        ):
            return float(self._anonymize_text(str(data).removesuffix(".0")))
        if not isinstance(data, str | int) or isinstance(data, bool):
            return data
        if (embedded := parse_embedded_json(data, depth)) is not None:
            anonymized = self.replace_sensitive_values(embedded, key, depth + 1)
            return data if anonymized == embedded else json.dumps(anonymized, ensure_ascii=False)
        text = str(data)
        is_short = len(text) < _MIN_SECRET_LENGTH
        if is_short and text in self._values.collected_values and SECRET_KEY.search(key):
            text = self._pseudonyms.anonymize_secret(text)
        else:
            text = self._anonymize_text(text)
        return int(text) if isinstance(data, int) and text.lstrip("-").isdecimal() else text

    def restore_original_values(self, text: str) -> str:
        """Replace the pseudonyms in `text`, such as a model's response, with their originals."""
        originals = self._originals_by_pseudonym
        pattern = "|".join(map(re.escape, sorted(originals, key=len, reverse=True)))
        return re.sub(pattern, lambda match: originals[match[0]], text) if pattern else text

    def _anonymize_text(self, text: str) -> str:
        if len(text) < _MIN_SECRET_LENGTH:
            return self._values.personal_data.pseudonyms_by_value.get(text, text)
        # Each stage skips the segments that are already replaced, so no pseudonym is replaced.
        segments = [(text, False)]
        for find_replacements in (
            self._find_protected_values,
            self._find_credentials,
            self._find_email_addresses,
            self._find_account_names,
            self._find_personal_values,
            self._find_formatted_numbers,
            self._find_collected_values,
            self._find_unformatted_numbers,
        ):
            segments = [
                new_segment
                for segment in segments
                for new_segment in self._split_segment(segment, find_replacements)
            ]
        return "".join(segment_text for segment_text, _ in segments)

    def _split_segment(
        self, segment: tuple[str, bool], find_replacements: Callable[[str], Iterator[_Replacement]]
    ) -> Iterator[tuple[str, bool]]:
        """Split `segment` at its replacements. A segment is a text and whether it is replaced."""
        text, is_replaced = segment
        offset = 0
        for start, end, pseudonym in () if is_replaced else find_replacements(text):
            yield text[offset:start], False
            original = self._originals_by_pseudonym[pseudonym] = text[start:end]
            yield (original if original in self._preserved_values else pseudonym), True
            offset = end
        yield text[offset:], is_replaced

    def _find_protected_values(self, text: str) -> Iterator[_Replacement]:
        for match in self._find_words("protected", self._values.protected_values, text):
            value, finders = (
                match.group(),
                (
                    self._find_credentials,
                    self._find_email_addresses,
                    self._find_personal_values,
                    self._find_formatted_numbers,
                ),
            )
            # A value with a known format keeps it, since a rule may depend on it.
            whole_matches = (
                replacement.pseudonym
                for find_replacements in finders
                for replacement in find_replacements(value)
                if replacement.end - replacement.start == len(value)
            )
            pseudonym = next(whole_matches, None) or self._pseudonyms.anonymize_secret(value)
            yield _Replacement(match.start(), match.end(), pseudonym)

    def _find_account_names(self, text: str) -> Iterator[_Replacement]:
        """Find the local parts of email addresses that also occur alone, such as user ids."""
        for match in self._find_words("accounts", self._values.account_names, text):
            start, end = match.span()
            if _WORD_START.match(text, start) and _WORD_END.match(text, end):
                pseudonym = self._pseudonyms.assign_pseudonym(
                    "person", match.group(), "person{}".format
                )
                yield _Replacement(start, end, pseudonym)

    def _find_personal_values(self, text: str) -> Iterator[_Replacement]:
        pseudonyms = self._values.personal_data.pseudonyms_by_value
        if "personal" not in self._regex_by_stage:
            self._regex_by_stage["personal"] = _compile_longest_regex(map(re2.escape, pseudonyms))
        regex = self._regex_by_stage["personal"]
        for match in regex.finditer(text) if regex else ():
            start, end = match.span()
            if _WORD_START.match(text, start) and _WORD_END.match(text, end):
                yield _Replacement(start, end, pseudonyms[match.group()])

    def _find_words(self, stage: str, words: Iterable[str], text: str) -> Iterable[Any]:
        """Return the matches of `words` in `text`, with the regex that is cached for `stage`."""
        if stage not in self._regex_by_stage:
            self._regex_by_stage[stage] = _compile_longest_regex(
                _build_word_pattern(word) for word in words if len(word) >= _MIN_SECRET_LENGTH
            )
        regex = self._regex_by_stage[stage]
        return regex.finditer(text) if regex else ()

    def _find_credentials(self, text: str) -> Iterator[_Replacement]:
        for match in CREDENTIAL.finditer(text):
            start, end = match.span(match.lastindex)
            prefix, suffix = text[match.start() : start], text[end : match.end()]
            pseudonym = prefix + self._pseudonyms.anonymize_secret(text[start:end]) + suffix
            yield _Replacement(match.start(), match.end(), pseudonym)

    def _find_email_addresses(self, text: str) -> Iterator[_Replacement]:
        for match in EMAIL_ADDRESS.finditer(text) if "@" in text or "%40" in text else ():
            if match[0] in self._preserved_values:
                yield _Replacement(*match.span(), match[0])
                continue
            local_part = self._pseudonyms.assign_pseudonym(
                "person", match["local"], "person{}".format
            )
            domain = match["domain"]
            if not (self._is_domain_preserved and self._is_domain_preserved(domain.lower())):
                domain = self._pseudonyms.assign_pseudonym(
                    "domain", domain, "domain{}.example".format
                )
            yield _Replacement(*match.span(), local_part + match["at"] + domain)

    def _find_formatted_numbers(self, text: str) -> Iterator[_Replacement]:
        for match in FORMATTED_NUMBER.finditer(text):
            if (pseudonym := self._pseudonyms.anonymize_number_match(match)) != match[0]:
                yield _Replacement(*match.span(), pseudonym)

    def _find_collected_values(self, text: str) -> Iterator[_Replacement]:
        for match in self._find_words("collected", self._values.collected_values, text):
            word = match.group()
            is_number = len(word) < 32 and self._pseudonyms.has_number(word)
            pseudonym = (
                self._pseudonyms.anonymize_number(word)
                if is_number
                else self._pseudonyms.anonymize_secret(word)
            )
            yield _Replacement(match.start(), match.end(), pseudonym)

    def _find_unformatted_numbers(self, text: str) -> Iterator[_Replacement]:
        """Find the digit runs in `text` that equal a number which already has a pseudonym."""
        for match in _DIGIT_RUN.finditer(text):
            if self._pseudonyms.has_number(match[0]):
                yield _Replacement(*match.span(), self._pseudonyms.anonymize_number(match[0]))


def _build_word_pattern(word: str) -> str:
    """Return a pattern for `word`, between word boundaries unless it looks generated."""
    if not word.isdecimal() and is_opaque_value(word.encode(errors="replace")):
        return str(re2.escape(word))
    prefix, suffix = (r"\b" if c.isascii() and c.isalnum() else "" for c in (word[0], word[-1]))
    return f"{prefix}{re2.escape(word)}{suffix}"


def _compile_longest_regex(patterns: Iterable[str]) -> Any:
    """Compile a regex that matches the longest of `patterns`; return `None` if there are none."""
    options = re2.Options()
    options.longest_match = True
    options.max_mem = 2**28
    pattern = "|".join(sorted(patterns))
    return re2.compile(pattern, options) if pattern else None
