"""Finds the credentials in a conversation history, without examining a repeated message again."""

from itertools import accumulate

from spanwarden.redaction.detection import find_credentials, is_inside_command
from spanwarden.redaction.prefilter import SecretPrefilter
from spanwarden.redaction.secret_keys import KIND_BY_KEY, TextRange

# Its quotes end every value, so only a command, such as `curl -d BODY -u`, extends across it.
_MESSAGE_START = b'{"role":'
_MAX_CACHED_MESSAGES = 2**15


class HistoryScanner:
    """Skips the messages that `prefilter` clears, and caches the results of the rest."""

    def __init__(self, prefilter: SecretPrefilter) -> None:
        self._prefilter = prefilter
        self._ranges_by_hash: dict[int, list[TextRange]] = {}
        """Keyed by Python's salted 64-bit hash, so that no content stays in memory."""

    def find_credentials(self, text: bytes, key: str) -> list[TextRange]:
        """Return `detection.find_credentials(text, key)`, applied to each message of `text`."""
        if KIND_BY_KEY[key] or _MESSAGE_START not in text:
            return find_credentials(text, key)
        *leading_parts, last_part = text.split(_MESSAGE_START)
        messages = [*(part + _MESSAGE_START for part in leading_parts), last_part]
        offsets = list(accumulate(map(len, messages), initial=0))
        ranges: list[TextRange] = []
        end_index = 0
        for index in self._prefilter.select_texts(messages):
            if index < end_index:
                continue
            offset, end_index = offsets[index], index + 1
            while end_index < len(messages) and is_inside_command(text, offsets[end_index]):
                end_index += 1
            relative_ranges = self._scan_message(text[offset : offsets[end_index]])
            ranges += [(offset + start, offset + end) for start, end in relative_ranges]
        return ranges

    def _scan_message(self, message: bytes) -> list[TextRange]:
        if (ranges := self._ranges_by_hash.get(hash(message))) is None:
            if len(self._ranges_by_hash) >= _MAX_CACHED_MESSAGES:
                self._ranges_by_hash.clear()
            ranges = self._ranges_by_hash[hash(message)] = find_credentials(message)
        return ranges
