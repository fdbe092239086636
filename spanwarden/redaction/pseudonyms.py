"""Format-preserving pseudonyms.

Equal values get equal pseudonyms, and different values get different ones. Pseudonyms are numbered
rather than hashed, because a hashed phone or card number can be recovered by brute force.
"""

import re
from collections.abc import Callable, Container
from typing import Literal

_DECIMAL_FRACTION = re.compile(r"-\d+|-?\d+\.\d+")

type _PseudonymKind = Literal["person", "domain", "card", "number", "secret"]


class PseudonymTable:
    """Numbers pseudonyms from `first_serial`. `preserved_values` are their own pseudonyms."""

    def __init__(self, preserved_values: Container[str], first_serial: int) -> None:
        self._preserved_values = preserved_values
        self._first_serial = first_serial
        self._pseudonyms_by_kind: dict[_PseudonymKind, dict[str, str]] = {}

    @property
    def value_count(self) -> int:
        """The number of distinct values that have a pseudonym, not counting email domains."""
        return sum(len(each) for kind, each in self._pseudonyms_by_kind.items() if kind != "domain")

    def has_number(self, text: str) -> bool:
        """Return whether the digits of `text` are those of a number that has a pseudonym."""
        return extract_digits(text)[-10:] in self._pseudonyms_by_kind.get("number", ())

    def anonymize_number_match(self, match: re.Match[str]) -> str:
        if match["card"] and _compute_luhn_checksum(extract_digits(match[0])):
            return match[0]
        return self.anonymize_number(match[0])

    def anonymize_number(self, text: str) -> str:
        """Replace the digits of `text`. Two formats of one number get the same digits."""
        digits = extract_digits(text)
        if text in self._preserved_values:
            return text
        if len(digits) >= 13 and not text.startswith("+") and not _compute_luhn_checksum(digits):

            def build_card_number(serial: int) -> str:
                payload = digits[0] + str(serial).zfill(len(digits) - 2)
                return payload + str(-_compute_luhn_checksum(payload + "0") % 10)

            new_digits = self.assign_pseudonym("card", digits, build_card_number)
        else:
            # The last ten digits are the same with and without a country code.
            suffix = digits[-10:]
            new_digits = digits[:-10] + self.assign_pseudonym(
                "number", suffix, lambda serial: "555" + str(serial).zfill(len(suffix) - 3)
            )
        remaining_digits = iter(new_digits)
        return "".join(next(remaining_digits, "0") if char.isdecimal() else char for char in text)

    def anonymize_secret(self, secret: str) -> str:
        if secret in self._preserved_values:
            return secret
        if secret.isdecimal():
            return self.assign_pseudonym(
                "secret", secret, lambda serial: "9" + str(serial).zfill(len(secret) - 1)
            )
        if _DECIMAL_FRACTION.fullmatch(secret):
            return self.assign_pseudonym("secret", secret, "9{:03}.5".format)
        # The length is preserved, so that a rule which matches this key format still matches.
        length = min(len(secret), 128)
        return self.assign_pseudonym(
            "secret", secret, lambda serial: f"REDACTED{serial}".ljust(length, "X")
        )

    def assign_pseudonym(
        self, kind: _PseudonymKind, value: str, build_pseudonym: Callable[[int], str]
    ) -> str:
        """Return the pseudonym of `value`; a new one is built from the next serial of `kind`."""
        pseudonyms = self._pseudonyms_by_kind.setdefault(kind, {})
        if value not in pseudonyms:
            pseudonyms[value] = build_pseudonym(len(pseudonyms) + self._first_serial)
        return pseudonyms[value]


def extract_digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


def _compute_luhn_checksum(digits: str) -> int:
    """Return the Luhn checksum of `digits`, which is 0 for a valid card number."""
    doubled_digits = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(doubled_digits) + sum(map(int, digits[::-2]))) % 10
