"""Splits a costly evaluation into time slices."""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from spanwarden.traces.model import Step

type Sliced[T] = Generator[None, None, T]
"""A computation of `T` that yields at the end of each time slice."""


class BudgetExceededError(Exception):
    """The current time slice has ended."""


@dataclass(slots=True)
class ExpressionBudget:
    """The CPU time and the expression values of one evaluation.

    Repeat the evaluation after `start_slice` while it `is_suspended`. Each repetition reuses the
    earlier values, so it continues where the last one stopped.
    """

    slice_seconds: float
    max_seconds: float
    """The total after which a rule that is still unfinished becomes `unknown`."""
    is_suspended: bool = False
    _used_seconds: float = 0.0
    _deadlines: tuple[float, float] | None = None
    """The end of the slice in wall time, which is cheaper to read, and in CPU time."""
    _values: dict[tuple[int, ...], tuple[Any, object]] = field(default_factory=dict)
    """Keyed by object ids. An entry references its objects, so that their ids are not reused."""

    def start_slice(self, slice_seconds: float | None = None) -> None:
        """Begin the next slice, which lasts `slice_seconds` or else as long as the last one."""
        self._used_seconds += self.slice_seconds
        self.slice_seconds = slice_seconds or self.slice_seconds
        self.is_suspended, self._deadlines = False, None

    def is_slice_over(self) -> bool:
        """Return whether the time slice has ended. The first call in a slice starts its clock."""
        if self._deadlines is None:
            seconds = self.slice_seconds
            self._deadlines = time.perf_counter() + seconds, time.thread_time() + seconds
            return False
        wall_deadline, cpu_deadline = self._deadlines
        return time.perf_counter() >= wall_deadline and time.thread_time() >= cpu_deadline

    def get_or_compute(
        self, expression: object, step: Step, prior: Step | None, compute_value: Callable[[], Any]
    ) -> Any:
        """Return the value of `expression` on the steps, or raise `BudgetExceededError`."""
        key = id(expression), id(step), id(prior)
        if entry := self._values.get(key):
            return entry[0]
        if self.is_slice_over():
            self.is_suspended = self._used_seconds + self.slice_seconds < self.max_seconds
            raise BudgetExceededError
        value = compute_value()
        self._values[key] = value, (step, prior)
        return value

    def get_or_create[T](self, inputs: tuple[object, ...], create: Callable[[], T]) -> T:
        """Return the same result of `create` in every slice, for the same objects in `inputs`."""
        if (key := tuple(map(id, inputs))) not in self._values:
            self._values[key] = create(), inputs
        value: T = self._values[key][0]
        return value


def retry_in_slices[T](budget: ExpressionBudget | None, compute: Callable[[], T]) -> Sliced[T]:
    """Call `compute` once in each time slice, until it returns without suspending `budget`."""
    while True:
        with suppress(BudgetExceededError):
            value = compute()
            if not (budget and budget.is_suspended):
                return value
        yield


def run_all_slices[T](computation: Sliced[T]) -> T:
    """Return the result of `computation`, which must have no budget."""
    try:
        while True:
            next(computation)
    except StopIteration as stop:
        value: T = stop.value
        return value
