"""Rebuilds lists from flattened span attributes, such as `gen_ai.prompt.0.role`."""

from bisect import bisect_left
from functools import lru_cache
from typing import Any

from spanwarden.traces.normalization.attributes import decode_attribute_value, list_keys_with_prefix


def unflatten_attributes(
    attributes: Any,
    prefix: str,
    ignored_segments: tuple[str, ...] = (),
    keys: list[str] | None = None,
) -> list[Any]:
    """Return the list that is encoded in keys such as `prefix.0.tool_calls.1.name`.

    Key segments in `ignored_segments` are omitted.
    Passing the sorted `keys` of `attributes` saves listing them.
    """
    keys = list_keys_with_prefix(attributes, prefix) if keys is None else _slice_keys(keys, prefix)
    return _unflatten_keys(attributes, keys, prefix, ignored_segments)


def _slice_keys(keys: list[str], prefix: str) -> list[str]:
    return keys[bisect_left(keys, prefix) : bisect_left(keys, prefix + "\U0010ffff")]


def read_flattened_last_turn(
    attributes: Any,
    keys: list[str],
    prefix: str,
    role_key: str,
    ignored_segments: tuple[str, ...] = (),
) -> list[Any]:
    """Return `unflatten_attributes` without the messages before the last assistant turn.

    The role of message N is in the attribute `prefix` + `N.` + `role_key`.
    """
    keys = _slice_keys(keys, prefix)
    suffix = f".{role_key}"
    indexes = [key[len(prefix) : -len(suffix)] for key in keys if key.endswith(suffix)]
    indexes = sorted(filter(str.isdigit, indexes), key=len)  # stable, so in numeric order
    has_assistant = False
    while indexes:
        role = attributes[f"{prefix}{indexes[-1]}.{role_key}"].string_value
        if has_assistant and role in ("user", "tool", "tool-response"):
            break
        has_assistant = has_assistant or role in ("assistant", "model", "tool-call")
        indexes.pop()
    if earlier_indexes := set(indexes):
        start = len(prefix)
        keys = [key for key in keys if key[start : key.find(".", start)] not in earlier_indexes]
    return _unflatten_keys(attributes, keys, prefix, ignored_segments)


def _unflatten_keys(
    attributes: Any, keys: list[str], prefix: str, ignored_segments: tuple[str, ...]
) -> list[Any]:
    tree: dict[str, Any] = {}
    for key in keys:
        path, leaf = _split_key(key, prefix, ignored_segments)
        node = tree
        for segment in path:
            if type(child := node.get(segment)) is not dict:
                child = node[segment] = {}
            node = child
        node[leaf] = decode_attribute_value(attributes[key])
    return to_indexed_list(tree)


@lru_cache(maxsize=1024)
def _split_key(key: str, prefix: str, ignored_segments: tuple[str, ...]) -> tuple[list[str], str]:
    """Return the parent segments and the last segment of `key`, after `prefix`."""
    segments = key.removeprefix(prefix).split(".", 8)
    *path, leaf = [segment for segment in segments if segment not in ignored_segments] or [""]
    return path, leaf


def to_indexed_list(value: Any) -> list[Any]:
    """Return a list unchanged, or the values of a dict with numeric keys in index order."""
    if isinstance(value, dict):
        if len(value) == 1 and "0" in value:
            return [value["0"]]
        indexes = sorted([(len(key), key) for key in value if key.isdigit()])
        return [value[key] for _, key in indexes]
    return value if isinstance(value, list) else []
