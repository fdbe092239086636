"""Masks guard events for storage, and restores a secret when a later event contains it.

The guard decides on unmasked values. After a reload from disk, a mask would differ from its secret,
which would allow a leak or a repeat. So every new event is searched for the secrets of the masks.
"""

import re
from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from spanwarden.redaction.masker import Masker
from spanwarden.redaction.stored_copies import SearchTarget, compute_shape
from spanwarden.rules.guard.events import GuardEvent, Identity, to_arguments
from spanwarden.storage.guard_store import StoredEvent

type SecretsByMask = dict[str, str | None]
"""`None` means that the secret cannot be searched for."""

_ARGUMENT_ATTRIBUTES = ("gen_ai.tool.call.arguments", "input.value")
_TEXT_ATTRIBUTES_BY_KIND = {
    "result": ("gen_ai.tool.call.result", "output.value"),
    "user": ("gen_ai.input.messages", "input.value"),
    "answer": ("gen_ai.output.messages", "output.value"),
    "system": ("gen_ai.system_instructions", "input.value"),
}
_is_escape_free = re.compile(r"[ !#-\[\]-~]+").fullmatch
_MAX_CANDIDATES = 20_000
_MAX_SEARCHED_BYTES = 2**28


def mask_identity(masker: Masker, identity: Identity) -> Identity:
    """Return `identity` as the attributes of a span would be stored."""

    def mask_field(attribute: str, value: str | None) -> str | None:
        return value and masker.mask_attribute(attribute, value)

    session_id = masker.mask_attribute("gen_ai.conversation.id", identity.session_id)
    user_id, ids = mask_field("user.id", identity.user_id), identity.get_unmasked_ids()
    return Identity(
        session_id,
        mask_field("service.name", identity.service),
        mask_field("deployment.environment.name", identity.environment),
        user_id,
        mask_field("service.version", identity.release),
        identity.labels and masker.mask_data(identity.labels),
        unmasked_ids=None if ids == (session_id, user_id) else ids,
    )


def mask_event(masker: Masker, event: GuardEvent, known_secrets: Iterable[str]) -> StoredEvent:
    """Return `event` without secrets, and without content whose attribute is dropped or hashed."""
    if (identity := event.identity).unmasked_ids:
        session_id, user_id = identity.unmasked_ids
        ids = (
            session_id if session_id == identity.session_id else None,
            user_id if user_id == identity.user_id else None,
        )
        event = replace(event, identity=replace(identity, unmasked_ids=ids))
    text_attributes = _TEXT_ATTRIBUTES_BY_KIND.get(event.kind, ())
    if any(map(masker.is_withheld_attribute, text_attributes or _ARGUMENT_ATTRIBUTES)):
        return StoredEvent(replace(event, args=None, text=None))
    if (content := _get_content(event)) is None:
        return StoredEvent(event)
    session_key = _build_session_key(event.identity)
    masked_content, masks = masker.mask_session_text(content, session_key, known_secrets)
    if not masks:
        return StoredEvent(event)
    return StoredEvent(_replace_content(event, masked_content), masks, _compute_key_id(masker))


def build_session_target(
    masker: Masker, identity: Identity, masks: Collection[str]
) -> SearchTarget:
    """Return the target for `masks`, which an event of the session of `identity` has."""
    return masker.build_search_target(masks, [_build_session_key(identity)])


def mask_stored_event(
    masker: Masker, stored: StoredEvent, target: SearchTarget
) -> StoredEvent | None:
    """Return `stored` with the secrets of `target` masked, or `None` if it has no copy of one."""
    content = _get_content(stored.event) or ""
    if (masked_content := masker.mask_stored_copies(content, target)) == content:
        return None
    all_masks = {
        *stored.masks,
        *(m for m in target.masks if m in masked_content or not _is_escape_free(m)),
    }
    event = _replace_content(stored.event, masked_content)
    return StoredEvent(event, sorted(all_masks), stored.key_id or _compute_key_id(masker))


def unmask_event(
    masker: Masker, stored: StoredEvent, secrets_by_mask: Mapping[str, str | None]
) -> GuardEvent:
    """Return the event with its known secrets, or with hidden content if one is unsearchable."""
    content = _get_content(stored.event) if stored.masks else None
    if content is None:
        return stored.event
    if stored.key_id != _compute_key_id(masker):
        return _replace_content(stored.event, None)
    for mask in sorted(stored.masks, key=len, reverse=True):
        if (secret := secrets_by_mask.get(mask, mask)) is None:
            return _replace_content(stored.event, None)
        content = content.replace(mask, secret)
    return _replace_content(stored.event, content)


def find_secrets(
    masker: Masker, masks: Collection[str], events: Iterable[GuardEvent]
) -> SecretsByMask:
    """Return the secrets of `masks` that `events` contain, and the masks that are unsearchable.

    A mask has the character classes of its secret, so only text with those classes is hashed.
    """
    secrets: SecretsByMask = {mask: None for mask in masks if not _is_escape_free(mask)}
    shapes = {compute_shape(mask.encode()) for mask in masks if mask not in secrets}
    text = "\0".join(filter(None, map(_get_content, events))).encode(errors="replace")
    if len(text) * len(shapes) > _MAX_SEARCHED_BYTES:
        return dict.fromkeys(masks)
    text_shape, candidates = compute_shape(text), set()
    for shape in shapes:
        start = -1
        while (start := text_shape.find(shape, start + 1)) >= 0:
            candidates.add(text[start : start + len(shape)])
            if len(candidates) > _MAX_CANDIDATES:
                return dict.fromkeys(masks)
    for candidate in candidates:
        if (mask := masker.compute_mask(candidate).decode()) in masks:
            secrets[mask] = candidate.decode()
    return secrets


def _compute_key_id(masker: Masker) -> bytes:
    return masker.compute_digest("key id")


def _build_session_key(identity: Identity) -> bytes:
    return f"guard {identity.session_id}".encode()


def _get_content(event: GuardEvent) -> str | None:
    return event.text if event.args is None else msgspec.json.encode(event.args).decode()


def _replace_content(event: GuardEvent, content: str | None) -> GuardEvent:
    if event.args is None:
        return replace(event, text=content)
    return replace(event, args=to_arguments(content))
