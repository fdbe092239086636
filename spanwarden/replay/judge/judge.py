"""Requests judgments from a model, and caches them in memory and in the store."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

import msgspec
from pydantic import BaseModel

from spanwarden.errors import InputError
from spanwarden.replay.judge.budget import ModelUsage
from spanwarden.replay.judge.client import ModelClient
from spanwarden.replay.judge.provider import ModelError
from spanwarden.replay.judge.rubrics import Rubric
from spanwarden.settings import Settings
from spanwarden.storage.client import StoreConnection, connect_to_store
from spanwarden.storage.data_directory import DATABASE_FILENAME
from spanwarden.storage.queries.judgments import (
    JudgeInput,
    JudgeLabel,
    JudgeVersion,
    Judgment,
    LabelPair,
    read_judgments,
    read_label_pairs,
    save_judgments,
)
from spanwarden.util.runtime import run_coroutine

type StoreFactory = Callable[[], AbstractContextManager[StoreConnection]]

JUDGE_BATCH_SIZE = 32
"""The number of traces or pairs between saves, which bounds the repeated cost after a crash."""

_MAX_REASON_LENGTH = 2000
_MAX_CACHED_REQUESTS = 10_000
_LABEL_BY_PREFERENCE: dict[str, JudgeLabel] = {"first": "pass", "second": "fail", "tie": "unknown"}


class _Verdict(BaseModel):
    reason: str
    verdict: JudgeLabel


class _Preference(BaseModel):
    reason: str
    better: Literal["first", "second", "tie"]


class JudgeResult(msgspec.Struct, frozen=True):
    """The result of one request. `error` means no verdict was returned; `unknown` is a verdict."""

    verdict: Literal["pass", "fail", "unknown", "error"]
    reason: str


def create_store_factory(data_directory: Path | None, url: str | None) -> StoreFactory | None:
    """Return a factory of writable connections to `url` or the store in `data_directory`.

    Return `None` if there is no store in which to cache verdicts.
    """
    if url is None and not (data_directory and (data_directory / DATABASE_FILENAME).exists()):
        return None
    return lambda: connect_to_store(data_directory or Path(), url, write=True)


def run_with_judge[T](
    callback: Callable[[Judge], Awaitable[T]],
    settings: Settings,
    open_store: StoreFactory | None,
    report_usage: Callable[[ModelUsage], object],
) -> T:
    """Run `callback` with a `Judge` in a new event loop, and return its result.

    `report_usage` is called afterwards, even if `callback` raises.
    """

    async def run_callback() -> T:
        async with ModelClient(settings.judge, masking_patterns=settings.masking.patterns) as model:
            try:
                return await callback(Judge(model, open_store))
            except ModelError as error:
                raise InputError(str(error)) from error
            finally:
                report_usage(model.budget.usage)

    return run_coroutine(run_callback())


class Judge:
    """Judges inputs with `model`, and requests each distinct input only once.

    `open_store` is called for each access, because an open database file locks out other processes.
    """

    def __init__(self, model: ModelClient, open_store: StoreFactory | None = None) -> None:
        self.model = model
        self._open_store = open_store
        self._store_lock = threading.Lock()
        self._request_tasks: dict[tuple[str, str], asyncio.Task[JudgeResult]] = {}

    def get_version(self, rubric: Rubric) -> JudgeVersion:
        """Return the key under which this model's verdicts for `rubric` are stored."""
        settings = self.model.settings
        name = f"{settings.model} ({settings.effort} effort)" if settings.effort else settings.model
        return JudgeVersion(rubric.name, rubric.version, name)

    async def judge_items(self, rubric: Rubric, inputs: Sequence[JudgeInput]) -> list[JudgeResult]:
        """Return a cached or new result for each of `inputs`, and store the verdicts.

        Raise `InputError` if the model is unusable; verdicts received until then are still stored.
        """
        version, input_ids = self.get_version(rubric), [judge_input.id for judge_input in inputs]
        stored_judgments: dict[str, Judgment] = await self.call_with_store(
            lambda store: store.run_operation(read_judgments, version, input_ids), {}
        )
        futures = [
            self._schedule_judgment(rubric, judge_input, stored_judgments.get(judge_input.id))
            for judge_input in inputs
        ]
        try:
            return await asyncio.gather(*futures)
        finally:
            judgments = []
            for judge_input, future in zip(inputs, futures, strict=True):
                has_failed = future.cancel() or future.cancelled() or future.exception()
                if not has_failed and (result := future.result()).verdict != "error":
                    judgments.append((judge_input, Judgment(result.verdict, result.reason)))
                else:
                    self._request_tasks.pop((rubric.version, judge_input.id), None)
            if judgments:
                await self.call_with_store(
                    lambda store: store.run_operation(save_judgments, version, judgments), None
                )

    async def request_judgment(self, rubric: Rubric, judge_input: JudgeInput) -> JudgeResult:
        """Send `judge_input` to the model without reading or writing the cache."""
        prompt_data = {"record": msgspec.to_builtins(judge_input.transcript)}
        if not rubric.question:
            prompt_data = {"question": judge_input.question, **prompt_data}
        request_output = self.model.request_structured_output
        try:
            if rubric.is_pairwise:
                preference = await request_output(rubric.instructions, prompt_data, _Preference)
                verdict, reason = _LABEL_BY_PREFERENCE[preference.better], preference.reason
            else:
                response = await request_output(rubric.instructions, prompt_data, _Verdict)
                verdict, reason = response.verdict, response.reason
        except ModelError as error:
            return JudgeResult("error", str(error))
        return JudgeResult(verdict, reason[:_MAX_REASON_LENGTH])

    async def load_label_pairs(self, rubric: Rubric) -> list[LabelPair]:
        """Return the stored human labels paired with this model's verdicts for `rubric`."""
        version = self.get_version(rubric)
        return await self.call_with_store(
            lambda store: store.run_operation(read_label_pairs, version), []
        )

    async def call_with_store[T](self, callback: Callable[[StoreConnection], T], default: T) -> T:
        """Call `callback` with the store in a worker thread; return `default` without a store."""

        def run_callback(open_store: StoreFactory) -> T:
            with self._store_lock, open_store() as store:
                return callback(store)

        if self._open_store is None:
            return default
        return await asyncio.to_thread(run_callback, self._open_store)

    def _schedule_judgment(
        self, rubric: Rubric, judge_input: JudgeInput, stored_judgment: Judgment | None
    ) -> asyncio.Future[JudgeResult]:
        """Return a future for `stored_judgment`, an earlier identical request, or a new request."""
        key = rubric.version, judge_input.id
        self.model.budget.usage.cached += bool(stored_judgment or key in self._request_tasks)
        if stored_judgment:
            future = asyncio.get_running_loop().create_future()
            future.set_result(JudgeResult(stored_judgment.verdict, stored_judgment.reason))
            return future
        tasks = self._request_tasks
        if key not in tasks:
            if len(tasks) >= _MAX_CACHED_REQUESTS:
                del tasks[next(iter(tasks))]
            tasks[key] = asyncio.create_task(self.request_judgment(rubric, judge_input))
        return tasks[key]
