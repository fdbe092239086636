"""Masks the copies of secrets in stored requests, given only the masks of those secrets.

A mask has the character classes of its secret. Each substring with those classes is hashed, and it
is the secret if its hash is the mask. That needs no plain secret, so it works after a restart.
A short mask, such as a PIN's, is also the hash of other values, so its secret must be in memory.
"""

import functools
import json
import math
import re
import string
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from spanwarden.redaction.copies import (
    SEARCHED_LENGTHS,
    is_high_entropy,
    list_escaped_forms,
    list_unescaped_forms,
)
from spanwarden.redaction.masks import compute_mask
from spanwarden.redaction.otlp_messages import (
    group_messages,
    iter_text_fields,
    list_attributes,
    parse_without_unknown_fields,
)
from spanwarden.redaction.replacer import SecretReplacer
from spanwarden.traces.model import MASKS_ATTRIBUTE
from spanwarden.traces.otlp.protobuf import Signal

_CHARACTER_CLASSES = bytes.maketrans(
    (string.digits + string.ascii_uppercase + string.ascii_lowercase).encode()
    + bytes(range(0x80, 0x100)),
    b"0" * 10 + b"A" * 26 + b"a" * 26 + b"\x80" * 0x80,
)
_CODE_UNIT = re.compile(rb"\\u[0-9A-Fa-f]{4}")

_MIN_MASK_SPACE = 10**11
"""The number of masks with one shape from which an equal mask identifies a secret."""

type _FormsByShape = dict[bytes, set[bytes]]


class SearchTarget(NamedTuple):
    masks: Collection[str]
    known_secrets: Collection[bytes] = ()
    """The secrets of the traces that had `masks`, as far as they are in memory."""


class MaskedRequest(NamedTuple):
    payload: bytes
    changed_trace_ids: set[bytes]


def mask_request_copies(
    key: bytes, signal: Signal, payload: bytes, targets: Mapping[bytes, SearchTarget]
) -> MaskedRequest:
    """Mask the secrets of each trace's target in the stored request `payload`.

    Nothing else is masked, so the masks that `payload` already has are preserved.
    """
    request, changed_ids = parse_without_unknown_fields(signal, payload), set()
    for trace_id, records in group_messages(signal, request).items():
        if (target := targets.get(trace_id)) and _mask_records(key, records, target):
            changed_ids.add(trace_id)
    return MaskedRequest(request.SerializeToString() if changed_ids else payload, changed_ids)


def mask_text_copies(key: bytes, text: str, target: SearchTarget) -> str:
    """Return `text` with the secrets of `target` masked."""
    encoded = text.encode(errors="replace")
    secrets = _recover_secrets(key, [encoded], _index_masks(target.masks), target.known_secrets)
    return SecretReplacer(key, secrets).replace_secrets(encoded, "", [], secrets).decode()


def _mask_records(key: bytes, records: list[Any], target: SearchTarget) -> bool:
    """Mask `records` in place, and return whether any of them changed."""
    shape = compute_shape(b"\0".join([record.SerializeToString() for record in records]))
    forms_by_shape = {k: forms for k, forms in _index_masks(target.masks).items() if k in shape}
    if not forms_by_shape:
        return False
    fields_by_record = [
        list(iter_text_fields(record, lambda _: True, list_attributes)) for record in records
    ]
    texts = {field.text for fields in fields_by_record for field in fields}
    if not (secrets := _recover_secrets(key, texts, forms_by_shape, target.known_secrets)):
        return False
    replacer, is_changed = SecretReplacer(key, secrets), False
    for record, fields in zip(records, fields_by_record, strict=True):
        replacer.masked_secrets = set()
        for field in fields:
            if (text := replacer.replace_secrets(field.text, field.key, [], secrets)) != field.text:
                field.set_text(text)
        if replacer.masked_secrets:
            is_changed = True
            _list_masks(record, map(replacer.get_mask, replacer.masked_secrets))
    return is_changed


def _list_masks(record: Any, masks: Iterable[bytes]) -> None:
    """Add `masks` to the `MASKS_ATTRIBUTE` of `record`."""
    value = record.attributes[MASKS_ATTRIBUTE]
    span_counts = {mask.decode(errors="replace"): 0 for mask in masks}
    with suppress(ValueError, TypeError):  # The attribute is new, or a sender has set it.
        span_counts |= json.loads(value.string_value)
    value.string_value = json.dumps(span_counts)


def _recover_secrets(
    key: bytes,
    texts: Iterable[bytes],
    forms_by_shape: _FormsByShape,
    known_secrets: Collection[bytes],
) -> set[bytes]:
    """Return the substrings of `texts` whose masks are in `forms_by_shape`, unescaped."""
    text = b"\0".join(texts)
    text_shape = compute_shape(text)
    return {
        secret
        for shape, forms in forms_by_shape.items()
        for candidate in set(_iter_candidates(text, text_shape, shape)) - forms
        if _compute_cached_mask(key, candidate) in forms
        and _is_unambiguous(list_unescaped_forms(candidate), known_secrets)
        for secret in list_unescaped_forms(candidate)
    }


def _is_unambiguous(forms: list[bytes], known_secrets: Collection[bytes]) -> bool:
    """Return whether the value with the unescaped `forms` cannot match its mask by collision."""
    return (
        any(form in known_secrets for form in forms)
        or math.prod(
            10 if character.isdigit() else 26
            for character in forms[-1].decode(errors="replace")
            if character.isalnum() or not character.isascii()
        )
        >= _MIN_MASK_SPACE
    )


def _iter_candidates(text: bytes, text_shape: bytes, shape: bytes) -> Iterator[bytes]:
    """Yield the substrings of `text` that have `shape`. A low-entropy one must end a word."""
    must_end_word = shape[-1:].isalnum() and not is_high_entropy(shape)
    start = -1
    while (start := text_shape.find(shape, start + 1)) >= 0:
        end = start + len(shape)
        if not (must_end_word and text[end : end + 1].isalnum()):
            yield text[start:end]


def _index_masks(masks: Collection[str]) -> _FormsByShape:
    forms_by_shape: _FormsByShape = defaultdict(set)
    for mask in masks:
        for shape, form in _list_mask_forms(mask):
            forms_by_shape[shape].add(form)
    return forms_by_shape


@functools.lru_cache(maxsize=1024)
def _list_mask_forms(mask: str) -> list[tuple[bytes, bytes]]:
    """Return each JSON-escaped form of `mask`, after its shape. Escaping commutes with masking."""
    encoded = mask.encode(errors="replace")
    forms = list_escaped_forms(encoded) if len(encoded) in SEARCHED_LENGTHS else ()
    return [(compute_shape(form), form) for form in forms]


def compute_shape(text: bytes) -> bytes:
    """Return the class of each byte of `text`, which a mask has in common with its secret."""
    return _CODE_UNIT.sub(rb"\\u0000", text).translate(_CHARACTER_CLASSES)


_compute_cached_mask = functools.lru_cache(maxsize=2**14)(compute_mask)
