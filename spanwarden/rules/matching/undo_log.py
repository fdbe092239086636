"""The mutations of verb state, which a history records so that it can roll them back."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

type UndoRecord = tuple[Callable[..., object], tuple[Any, ...]]
"""A function and its arguments, which revert one mutation."""

_BYTES_PER_MUTATION = 110


class Mutator:
    """Mutates state that is used for one batch of steps, and so is never rolled back."""

    is_recording = False
    """Whether more batches may follow the current one."""
    set_attribute: Callable[[Any, str, Any], None] = staticmethod(setattr)
    set_item: Callable[[dict[Any, Any], Any, Any], None] = staticmethod(dict.__setitem__)
    append_item: Callable[[list[Any], Any], None] = staticmethod(list.append)
    insert_item: Callable[[list[Any], int, Any], None] = staticmethod(list.insert)
    delete_item: Callable[[list[Any], int], None] = staticmethod(operator.delitem)
    add_items: Callable[[dict[Any, Any], Mapping[Any, Any]], None] = staticmethod(dict.update)

    def record_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        """Register `function(*arguments)` as the inverse of a mutation that the caller made."""

    def record_allocation(self, size_bytes: int) -> None:
        """Account for `size_bytes` of state that the caller added under a single undo record."""

    def get_or_create[K, V](self, mapping: dict[K, V], key: K, create: Callable[[], V]) -> V:
        if (value := mapping.get(key)) is None:
            value = mapping[key] = create()
            self.record_undo(mapping.pop, key)
        return value


class UndoLog(Mutator):
    """Mutates state, and appends the inverse of each mutation to `records`."""

    is_recording = True

    def __init__(self) -> None:
        self.records: list[UndoRecord] = []
        self._allocated_bytes = 0

    def begin_batch(self) -> list[UndoRecord]:
        """Return a new `records` list, which receives the following mutations."""
        self.records, self._allocated_bytes = [], 0
        return self.records

    def estimate_added_bytes(self) -> int:
        """Return the growth of the state since `begin_batch`."""
        return _BYTES_PER_MUTATION * len(self.records) + self._allocated_bytes

    def record_allocation(self, size_bytes: int) -> None:
        self._allocated_bytes += size_bytes

    def record_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self.records.append((function, arguments))

    def set_attribute(self, target: Any, name: str, value: Any) -> None:
        self.records.append((setattr, (target, name, getattr(target, name))))
        setattr(target, name, value)

    def set_item(self, mapping: dict[Any, Any], key: Any, value: Any) -> None:
        if key in mapping:
            self.records.append((mapping.__setitem__, (key, mapping[key])))
        else:
            self.records.append((mapping.pop, (key,)))
        mapping[key] = value

    def append_item(self, items: list[Any], item: Any) -> None:
        items.append(item)
        self.records.append((items.pop, ()))

    def insert_item(self, items: list[Any], index: int, item: Any) -> None:
        items.insert(index, item)
        self.records.append((items.pop, (index,)))

    def delete_item(self, items: list[Any], index: int) -> None:
        self.records.append((items.insert, (index, items.pop(index))))

    def add_items(self, mapping: dict[Any, Any], items: Mapping[Any, Any]) -> None:
        for key, value in items.items():
            self.set_item(mapping, key, value)


NO_UNDO = Mutator()


def roll_back(records: list[UndoRecord]) -> None:
    """Revert the mutations in `records`, which must be the latest ones."""
    for function, arguments in reversed(records):
        function(*arguments)
