"""The total of one group of steps in a sliding window."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from decimal import Decimal
from operator import itemgetter

from msgspec import Struct

from spanwarden.rules.matching.correlation import UNBOUNDED_WINDOW, LookbackWindow
from spanwarden.rules.matching.findings import Unknown
from spanwarden.rules.matching.ordering import is_before
from spanwarden.rules.matching.undo_log import Mutator
from spanwarden.traces.model import Step
from spanwarden.util.formatting import truncate_text

type ExactNumber = int | Decimal
"""Decimal, so that the sum of 0.1 and 0.2 does not exceed 0.3."""

ANY_GROUP = object()
MAX_RELATED_STEPS = 20


class MaximumBounds(Struct, gc=False):
    """The range of the maximum that applies to one step."""

    lowest: ExactNumber | float
    highest: ExactNumber | float
    unknown: Unknown | None = None
    """Set if `lowest` and `highest` may differ."""
    source: Step | None = None
    """The earlier step that the maximum was read from."""


class AggregateEntry(Struct, gc=False):
    """The contribution of one step to a total."""

    step: Step
    group_key: Hashable = None
    unknown: Unknown | None = None
    """Set if the step may not count, or may belong to another group."""
    coarse_group_key: Hashable = None
    """Shared by all entries that may be in one group; `ANY_GROUP` if the group is unknown."""
    partition_key: Hashable = None
    """Entries in different partitions are never in one group."""
    amount: ExactNumber = 1
    distinct_value: Hashable = None
    """If not `None`, entries with equal values count once."""
    amount_unknown: Unknown | None = None
    """Set if the step may add any amount."""
    maximum: MaximumBounds | None = None
    """Overrides the constant maximum."""


type _Item = tuple[int, int, AggregateEntry]
"""An entry's end time, its sequence number and the entry."""

_get_sequence_number = itemgetter(1)


class RunningTotal:
    """The entries of one group, sorted by end time.

    Expiry moves an index by binary search, so its cost does not depend on how many entries expire.
    """

    # A history has one total for each distinct call, so each allocates as little as possible.
    __slots__ = (
        "_expired_count",
        "_items",
        "_last_item_by_value",
        "_last_items",
        "_log",
        "_prefix_sums",
        "_sum",
        "_window",
        "unknown",
    )

    def __init__(self, log: Mutator, window: LookbackWindow) -> None:
        self.unknown: Unknown | None = None
        self._log = log
        self._window = window
        self._items: list[_Item] = []
        self._expired_count = 0
        self._sum: ExactNumber = 0
        self._prefix_sums: list[ExactNumber] | None = None  # A cache, extended on demand.
        self._last_item_by_value: dict[Hashable, _Item] | None = None
        self._last_items: list[_Item] | None = None

    def compute_value(self) -> ExactNumber:
        """Return the sum, or the number of distinct values, of the unexpired entries."""
        items, count = self._items, self._expired_count
        if not (count or self._last_items):
            return self._sum
        if count == len(items):
            return 0
        if self._last_items:
            return len(self._last_items) - bisect_left(self._last_items, items[count])
        sums = self._prefix_sums = self._prefix_sums or [0]
        while len(sums) <= count:
            sums.append(sums[-1] + items[len(sums) - 1][2].amount)
        return self._sum - sums[count]

    def add_entry(self, entry: AggregateEntry) -> None:
        items, count, log = self._items, self._expired_count, self._log
        end = max(entry.step.end, items[count - 1][0]) if count else entry.step.end
        item = end, len(items), entry
        index = bisect_right(items, item) if items and items[-1][0] > end else len(items)
        log.record_undo(self._remove_item, index, self._sum, self.unknown)
        items.insert(index, item)
        if self._prefix_sums:
            del self._prefix_sums[index + 1 :]
        self._sum += entry.amount
        self.unknown = entry.unknown or self.unknown
        if entry.distinct_value is None:
            return
        if self._last_items is None or self._last_item_by_value is None:
            self._last_items, self._last_item_by_value = [], {}
        last_items, previous = self._last_items, self._last_item_by_value.get(entry.distinct_value)
        if previous is None or previous < item:
            if previous:
                log.delete_item(last_items, bisect_left(last_items, previous))
            log.insert_item(last_items, bisect_left(last_items, item), item)
            log.set_item(self._last_item_by_value, entry.distinct_value, item)

    def expire_entries(
        self, step: Step, window: LookbackWindow, concurrent: bool, keep_unknown: bool
    ) -> RunningTotal:
        """Expire the entries outside `window` or, if `concurrent`, not overlapping `step`.

        With `keep_unknown`, an entry expires only if it has definitely expired. Returns `self`, or
        a replacement if `window` has a new reset.
        """
        if window is UNBOUNDED_WINDOW and not concurrent:
            return self
        items, count = self._items, self._expired_count
        min_end_time = max(window.min_end_time, step.start) if concurrent else window.min_end_time
        if window.possible_reset_step and not keep_unknown:
            min_end_time = max(min_end_time, window.possible_reset_step.start)
        if count < len(items) and items[count][0] < min_end_time:
            count = bisect_left(items, (min_end_time,), count)
        if (
            window.reset_step is not self._window.reset_step
            or window.possible_reset_step is not self._window.possible_reset_step
        ):
            # A reset expires entries by start time, so the survivors are not a suffix of `items`.
            total = RunningTotal(self._log, window)
            for _, _, entry in sorted(items[count:], key=_get_sequence_number):
                if not _is_expired(entry.step, step, window, concurrent, keep_unknown):
                    total.add_entry(entry)
            total.unknown = self.unknown
            return total
        while count < len(items) and _is_expired(
            items[count][2].step, step, window, concurrent, keep_unknown
        ):
            count += 1
        if count != self._expired_count:
            self._log.set_attribute(self, "_expired_count", count)
        return self

    def list_related_steps(self) -> list[Step]:
        """Return the oldest unexpired steps, in order of start time."""
        items = self._items[self._expired_count : self._expired_count + MAX_RELATED_STEPS]
        return [entry.step for _, _, entry in sorted(items, key=_get_sequence_number)]

    def _remove_item(self, index: int, previous_sum: ExactNumber, unknown: Unknown | None) -> None:
        del self._items[index]
        if self._prefix_sums:
            del self._prefix_sums[index + 1 :]
        self._sum, self.unknown = previous_sum, unknown


def is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def to_exact_number(number: float) -> ExactNumber:
    # Rounding to 15 digits removes the floating-point error of a product such as tokens * price.
    return int(number) if number == int(number) else Decimal(f"{number:.15g}")


def build_number_unknown(step: Step, value: object, source: str) -> Unknown:
    """Return the cause for `value`, a non-numeric result of the expression `source` on `step`."""
    reason = f"gives no number for `{truncate_text(source)}`; convert it with double()"
    return value if isinstance(value, Unknown) else Unknown(step, reason)


def _is_expired(
    earlier: Step, step: Step, window: LookbackWindow, concurrent: bool, keep_unknown: bool
) -> bool:
    if concurrent and (is_before(earlier, step) or not (keep_unknown or earlier.timed)):
        return True
    in_window = window.contains_step(earlier)
    return in_window is False if keep_unknown else in_window is not True
