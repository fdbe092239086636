"""Keyed masking of credentials in OTLP requests and text, before they are written to disk.

Masking has two passes. The first finds the secrets that their format or context identifies. The
second replaces them, and their copies in any other context, so that equal values stay equal.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress
from typing import TYPE_CHECKING, Any

import re2

from spanwarden.redaction.copies import (
    SecretCache,
    is_high_entropy,
    list_unescaped_forms,
)
from spanwarden.redaction.detection import find_credentials
from spanwarden.redaction.histories import HistoryScanner
from spanwarden.redaction.masks import compute_mask
from spanwarden.redaction.otlp_messages import (
    group_messages,
    iter_text_fields,
    list_attributes,
    list_containers,
    parse_without_unknown_fields,
)
from spanwarden.redaction.otlp_strings import list_strings
from spanwarden.redaction.prefilter import SecretPrefilter, compile_alternatives
from spanwarden.redaction.replacer import SecretReplacer
from spanwarden.redaction.secret_keys import KIND_BY_KEY, TextRange
from spanwarden.redaction.stored_copies import SearchTarget, mask_text_copies
from spanwarden.traces.model import MASKS_ATTRIBUTE
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.util.bounded_cache import BoundedCache
from spanwarden.util.json_strings import collect_literals, map_strings

if TYPE_CHECKING:
    from spanwarden.settings import MaskingSettings

type _Predicate = Callable[[bytes], bool]
type _RangesByText = dict[tuple[str, bytes], list[TextRange]]


class Masker:
    """Replaces secrets with hashes under `key` that preserve their format.

    Equal secrets get equal masks, so rules that compare or match them still work.
    """

    def __init__(self, settings: MaskingSettings, key: bytes) -> None:
        self._settings = settings
        self.patterns = settings.patterns
        self._key = key
        self._user_regexes = [compile_alternatives([pattern]) for pattern in settings.patterns]
        self._is_masked_key = _build_key_matcher(settings.attributes)
        self._is_dropped_key = _build_key_matcher(settings.drop)
        self._secret_cache = SecretCache()
        self._rule_literals: frozenset[bytes] = frozenset()

    @functools.cached_property
    def may_contain_secret(self) -> SecretPrefilter:
        """Tests an encoded message for anything that `mask_request` may change."""
        return SecretPrefilter(self._settings)

    @functools.cached_property
    def _history_scanner(self) -> HistoryScanner:
        return HistoryScanner(self.may_contain_secret)

    def preserve_rule_literals(self, rule_document: Any) -> None:
        """Stop masking the low-entropy values that `rule_document` names, such as `admin`.

        The store holds the rules in plain text, and a mask would change their verdicts.
        """
        literals = map(_to_bytes, collect_literals(rule_document))
        self._rule_literals |= {literal for literal in literals if not is_high_entropy(literal)}

    def mask_request(
        self, signal: otlp.Signal, payload: bytes, trace_ids: Collection[bytes] = ()
    ) -> bytes:
        """Return the masked OTLP request, or `payload` itself if it cannot contain a secret.

        Pass the request's `trace_ids` to mask copies of the secrets in their earlier requests.
        """
        if not (self._secret_cache.has_any_trace(trace_ids) or self._is_suspect(signal, payload)):
            return payload
        request = parse_without_unknown_fields(signal, payload)
        messages_by_trace = group_messages(signal, request)
        ranges_by_text: _RangesByText = {}
        may_contain_secret = _memoize_short_values(self.may_contain_secret)
        has_key_settings = bool(self._settings.attributes or self._settings.drop)
        encoded_by_trace, secrets_by_trace = {}, {}
        for trace_id, messages in messages_by_trace.items():
            encoded_messages = [message.SerializeToString() for message in messages]
            is_suspect = self.may_contain_secret(encoded := b"\0".join(encoded_messages))
            suspects = compress(messages, map(may_contain_secret, encoded_messages))
            secrets = (
                self._collect_secrets(suspects, may_contain_secret, ranges_by_text)
                if is_suspect
                else []
            )
            merged = self._secret_cache.merge_secrets(trace_id, secrets) if trace_id else secrets
            secrets_by_trace[trace_id] = dict.fromkeys(merged)
            encoded_by_trace[trace_id] = (
                None if merged or (is_suspect and has_key_settings) else encoded
            )
        replacer = SecretReplacer(self._key, chain.from_iterable(secrets_by_trace.values()))
        may_change = _memoize_short_values(
            lambda data: self.may_contain_secret(data) or replacer.finder.contains_copy(data)
        )
        for trace_id, messages in messages_by_trace.items():
            if (clean := encoded_by_trace[trace_id]) and not replacer.finder.contains_copy(clean):
                continue
            own_secrets, replacer.skipped_secrets = secrets_by_trace[trace_id], set()
            secrets_by_message = [
                self._mask_message(message, may_change, replacer, ranges_by_text, own_secrets)
                for message in messages
            ]
            if trace_id:
                _list_masks(signal, messages, secrets_by_message, own_secrets, replacer)
        for container in list_containers(signal, request):
            if container.schema_url:
                container.schema_url = self.mask_text(otlp.decode_string(container.schema_url))
        return bytes(request.SerializeToString())

    def mask_text(self, text: str) -> str:
        masked_text: str = self.mask_data(text)
        return masked_text

    def mask_data(self, data: Any, content_keys: Collection[str] | None = None) -> Any:
        """Return a copy of the JSON-like `data` with its secrets and their copies masked.

        With `content_keys`, only the values at any depth under one of those keys are masked.
        """
        return self._mask_strings(data, content_keys, list)[0]

    def mask_session_text(
        self, text: str, session_key: bytes, known_secrets: Iterable[str]
    ) -> tuple[str, list[str]]:
        """Return `text` masked, and its masks.

        Copies of `known_secrets`, and of the secrets in earlier texts of `session_key`, are masked.
        """
        cache, encoded_secrets = self._secret_cache, list(map(_to_bytes, known_secrets))
        if not (
            encoded_secrets or cache.has_any_trace([session_key]) or self._may_change_text(text)
        ):
            return text, []
        masked_text, secrets = self._mask_strings(
            text,
            None,
            lambda secrets: cache.merge_secrets(session_key, [*encoded_secrets, *secrets]),
        )
        return masked_text, sorted({self.compute_mask(s).decode(errors="replace") for s in secrets})

    def mask_secret_copies(self, text: str, trace_id: bytes) -> str:
        """Return `text`, which quotes the stored trace `trace_id`, with cached secrets masked.

        A high-entropy secret is masked also if it is truncated, or is known from another trace.
        """
        encoded, secrets = _to_bytes(text), self._secret_cache.get_secrets(trace_id)
        ranges = list(self._secret_cache.find_prefixed_tokens(encoded))
        if not (ranges or secrets):
            return text
        masked = SecretReplacer(self._key, secrets).replace_secrets(encoded, "", ranges, secrets)
        return masked.decode(errors="replace")

    def build_search_target(self, masks: Collection[str], sources: Iterable[bytes]) -> SearchTarget:
        """Return the target for `masks`, from the trace ids or the session keys `sources`."""
        secrets = chain.from_iterable(map(self._secret_cache.get_secrets, sources))
        return SearchTarget(masks, set(secrets))

    def mask_stored_copies(self, text: str, target: SearchTarget) -> str:
        """Return the stored `text` with the secrets of `target` masked, and its masks unchanged."""
        return mask_text_copies(self._key, text, target)

    def mask_attribute(self, key: str, value: str) -> str:
        """Return `value` as the span attribute `key` is stored, or hashed if it is dropped."""
        if self.is_withheld_attribute(key):
            return self._hash_value(value)
        return self.mask_text(value) if self._may_change_text(value) else value

    def is_withheld_attribute(self, key: str) -> bool:
        """Return whether `masking.attributes` or `masking.drop` matches `key`."""
        return self._is_masked_key(key) or self._is_dropped_key(key)

    def compute_mask(self, secret: bytes) -> bytes:
        return compute_mask(self._key, secret)

    def compute_digest(self, *parts: str) -> bytes:
        """Return a keyed hash of `parts`, which can be stored in place of an id."""
        return hashlib.shake_256(self._key + _to_bytes(repr(parts))).digest(12)

    def _is_suspect(self, signal: otlp.Signal, payload: bytes) -> bool:
        """Return whether the request `payload` may have a secret, and not only a prefilter match.

        Ordinary text, such as a tool's schema or `risk-assessment-guidelines-v2`, often matches.
        """
        prefilter, scan = self.may_contain_secret, self._history_scanner.find_credentials
        if not prefilter(payload):
            return False
        if prefilter.matches_user_settings(payload) or not (texts := list_strings(signal, payload)):
            return True
        return any(
            (text.rstrip()[-1:].isalpha() and KIND_BY_KEY[text[-64:].decode(errors="replace")])
            or self._find_secrets(text, "", scan)
            for text in {texts[index] for index in prefilter.select_texts(texts)}
        )

    def _may_change_text(self, text: str) -> bool:
        return self.may_contain_secret(_to_bytes(text))

    def _hash_value(self, value: Any) -> str:
        return f"masked-{hashlib.shake_256(self._key + _to_bytes(repr(value))).hexdigest(8)}"

    def _mask_strings(
        self,
        data: Any,
        content_keys: Collection[str] | None,
        extend_secrets: Callable[[Iterable[bytes]], list[bytes]],
    ) -> tuple[Any, set[bytes]]:
        """Return `data` masked, and the secrets that it contained."""
        ranges_by_text: dict[tuple[str, str], list[TextRange]] = {}

        def find_ranges(key: str, text: str) -> str:
            if (key, text) not in ranges_by_text:
                ranges_by_text[key, text] = self._find_secrets(_to_bytes(text), key)
            return text

        map_strings(data, find_ranges, content_keys)
        found_secrets = (
            secret
            for (_, text), ranges in ranges_by_text.items()
            for secret in _extract_secrets(_to_bytes(text), ranges)
        )
        secrets = dict.fromkeys(extend_secrets(found_secrets))
        replacer = SecretReplacer(self._key, secrets)

        @functools.cache
        def replace_secrets(key: str, text: str) -> str:
            ranges = ranges_by_text[key, text]
            return replacer.replace_secrets(_to_bytes(text), key, ranges, secrets).decode(
                errors="replace"
            )

        return map_strings(data, replace_secrets, content_keys), replacer.masked_secrets

    def _find_secrets(
        self,
        text: bytes,
        key: str,
        scan: Callable[[bytes, str], list[TextRange]] = find_credentials,
    ) -> list[TextRange]:
        """Return the disjoint ranges of the credentials and pattern matches in `text`, in order."""
        ranges = scan(text, key) if self._settings.credentials else []
        ranges = [
            (start, end) for start, end in ranges if text[start:end] not in self._rule_literals
        ]
        for regex in self._user_regexes:
            ranges += (match.span(match.lastindex or 0) for match in regex.finditer(text))
        merged: list[TextRange] = []
        for start, end in sorted(ranges):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        return merged

    def _collect_secrets(
        self, messages: Iterable[Any], is_suspect: _Predicate, ranges_by_text: _RangesByText
    ) -> list[bytes]:
        """Return the secrets in `messages`, and add their locations to `ranges_by_text`."""
        secrets, scan = [], self._history_scanner.find_credentials
        for message in messages:
            fields = iter_text_fields(message, is_suspect, self._list_unhashed_attributes)
            for _, _, key, text in fields:
                if (key, text) not in ranges_by_text:
                    ranges_by_text[key, text] = self._find_secrets(text, key, scan)
                secrets += _extract_secrets(text, ranges_by_text[key, text])
        return secrets

    def _mask_message(
        self,
        message: Any,
        may_change: _Predicate,
        replacer: SecretReplacer,
        ranges_by_text: _RangesByText,
        own_secrets: Collection[bytes],
    ) -> set[bytes]:
        """Mask `message` in place, and return the secrets that it contained."""
        replacer.masked_secrets = set()
        if may_change(message.SerializeToString()):
            for field in iter_text_fields(message, may_change, self._apply_key_settings):
                ranges = ranges_by_text.get((field.key, field.text), [])
                masked_text = replacer.replace_secrets(field.text, field.key, ranges, own_secrets)
                if masked_text != field.text:
                    field.set_text(masked_text)
        return replacer.masked_secrets

    def _apply_key_settings(self, message: Any) -> list[tuple[str, Any]]:
        """Apply `masking.drop` and `masking.attributes` to `message`; return the rest."""
        if "attributes" in message.DESCRIPTOR.fields_by_name:
            for key in list(filter(self._is_dropped_key, dict(list_attributes(message)))):
                del message.attributes[key]
        for key, value in list_attributes(message):
            if self._is_masked_key(key):
                value.string_value = self._hash_value(otlp.decode_any_value(value))
        return self._list_unhashed_attributes(message)

    def _list_unhashed_attributes(self, message: Any) -> list[tuple[str, Any]]:
        return [item for item in list_attributes(message) if not self._is_masked_key(item[0])]


def _memoize_short_values(predicate: _Predicate) -> _Predicate:
    """Return `predicate` with a cache for short values, which most spans of a request repeat."""
    cached_predicate = functools.cache(predicate)
    return lambda data: (cached_predicate if len(data) < 128 else predicate)(data)


def _extract_secrets(text: bytes, ranges: list[TextRange]) -> list[bytes]:
    return [form for start, end in ranges for form in list_unescaped_forms(text[start:end])]


def _list_masks(
    signal: otlp.Signal,
    records: list[Any],
    secrets_by_record: list[set[bytes]],
    own_secrets: Collection[bytes],
    replacer: SecretReplacer,
) -> None:
    """Set `MASKS_ATTRIBUTE` on the `records` of one trace, so that rules distinguish masks."""
    all_secrets = set(own_secrets).union(*secrets_by_record)
    # An import of masked spans masks them again, which unlinks them from any unmasked copy.
    is_remasked = bool(all_secrets) and any(MASKS_ATTRIBUTE in each.attributes for each in records)
    for index, (record, secrets) in enumerate(zip(records, secrets_by_record, strict=True)):
        span_counts = dict.fromkeys(secrets, 0)
        if index == 0 and signal == "traces" and not is_remasked:
            searched_secrets = (all_secrets & replacer.finder.secrets) - replacer.skipped_secrets
            span_counts |= dict.fromkeys(searched_secrets, len({each.span_id for each in records}))
        if span_counts:
            # Escaped forms of one secret can share a mask, which then has the lowest count.
            counts = sorted(span_counts.items(), key=lambda item: -item[1])
            masks = {replacer.get_mask(secret).decode(): count for secret, count in counts}
            record.attributes[MASKS_ATTRIBUTE].string_value = json.dumps(masks, sort_keys=True)


def _build_key_matcher(globs: Iterable[str]) -> Callable[[str | bytes], bool]:
    """Return a cached, case-insensitive test of whether a key matches one of `globs`."""
    regex = compile_alternatives(
        f"(?is:{'.*'.join(map(re2.escape, glob.split('*')))})" for glob in globs
    )
    cache = BoundedCache[str | bytes, bool](lambda key: bool(regex.fullmatch(_to_bytes(key))))
    return cache.__getitem__


def _to_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text
