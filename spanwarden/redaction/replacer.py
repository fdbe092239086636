"""Replaces known secrets, and their copies, with masks."""

import functools
from collections.abc import Collection, Iterable

from spanwarden.redaction.copies import CopyFinder, is_high_entropy, list_unescaped_forms
from spanwarden.redaction.masks import compute_mask
from spanwarden.redaction.secret_keys import TextRange


class SecretReplacer:
    """The second pass over one request or document, which masks `secrets` and their copies."""

    def __init__(self, key: bytes, secrets: Iterable[bytes]) -> None:
        self.finder = CopyFinder(dict.fromkeys(secrets))
        self.get_mask = functools.cache(functools.partial(compute_mask, key))
        self.masked_secrets: set[bytes] = set()
        self.skipped_secrets: set[bytes] = set()
        """The secrets with a copy that could not be replaced."""

    def replace_secrets(
        self, text: bytes, key: str, ranges: list[TextRange], own_secrets: Collection[bytes]
    ) -> bytes:
        """Return `text` with `ranges` masked, and the copies of secrets between them.

        A low-entropy secret could be a common word, so it is masked only if in `own_secrets`.
        """
        parts: list[bytes] = []
        offset = 0
        for start, end in [*ranges, (len(text), len(text))]:
            gap, gap_offset = text[offset:start], 0
            for secret_copy in self.finder.find_copies(gap, key):
                if not secret_copy.is_replaceable:
                    self.skipped_secrets.add(secret_copy.secret)
                elif secret_copy.secret in own_secrets or is_high_entropy(secret_copy.secret):
                    self.masked_secrets.add(secret_copy.secret)
                    parts += (
                        gap[gap_offset : secret_copy.start],
                        self.get_mask(gap[secret_copy.start : secret_copy.end]),
                    )
                    gap_offset = secret_copy.end
            parts.append(gap[gap_offset:])
            if secret := text[start:end]:
                self.masked_secrets.update(list_unescaped_forms(secret))
                parts.append(self.get_mask(secret))
            offset = end
        return b"".join(parts)
