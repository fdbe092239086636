"""Judges a sample of a daemon's live traffic, reading only traces that are already stored."""

import asyncio
import contextlib
import logging
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING

from spanwarden.errors import InputError
from spanwarden.replay.judge.budget import SpendingBudget
from spanwarden.replay.judge.client import ModelClient
from spanwarden.replay.judge.judge import JUDGE_BATCH_SIZE, Judge
from spanwarden.replay.judge.rubrics import Rubric, load_rubric
from spanwarden.replay.judge.stored_traces import judge_traces
from spanwarden.settings import LiveJudgeSettings
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.queries.judgments import add_spending, sample_traffic
from spanwarden.storage.queries.traces import TraceFilter

if TYPE_CHECKING:
    from spanwarden.settings import Settings
    from spanwarden.storage.database import Store

POLL_INTERVAL_SECONDS = 2.0
LOOKBACK_WINDOW = timedelta(hours=1)
"""Traces older than this, as after a restart or an exhausted budget, are not judged."""

_MAX_BACKOFF_SECONDS = 300.0
_logger = logging.getLogger(__name__)


async def judge_live_traffic(store: Store, settings: Settings) -> None:
    """Judge sampled traces of `store` until cancelled.

    Return immediately if `judge.live` is unset or the judge is misconfigured.
    """
    if (live_settings := settings.judge.live) is None:
        return
    try:
        rubrics = [load_rubric(reference) for reference in live_settings.rubrics]
        # Importing a provider's SDK would block the event loop for a second or more.
        model = await asyncio.to_thread(
            ModelClient, settings.judge, masking_patterns=settings.masking.patterns
        )
    except InputError as error:
        _logger.error("live judging is disabled: %s", error)
        return
    async with model:
        judge = Judge(model, lambda: contextlib.nullcontext(LocalConnection(store)))
        sampler = TrafficSampler(store, judge, rubrics, live_settings, settings.settle)
        delay = POLL_INTERVAL_SECONDS
        # An exception raised while the store closes can replace the `CancelledError`.
        while (task := asyncio.current_task()) and not task.cancelling():
            await asyncio.sleep(delay)
            try:
                is_healthy = await sampler.poll_traces(datetime.now(UTC))
            except Exception as error:  # noqa: BLE001 - retried after a full disk or an invalid key
                _logger.error("live judging failed: %s", error)
                is_healthy = False
            delay = POLL_INTERVAL_SECONDS if is_healthy else min(2 * delay, _MAX_BACKOFF_SECONDS)


class TrafficSampler:
    """Judges a sample of settled traces under each of `rubrics`, within the daily spending cap."""

    def __init__(
        self,
        store: Store,
        judge: Judge,
        rubrics: list[Rubric],
        settings: LiveJudgeSettings,
        settle_seconds: float,
    ) -> None:
        self._store = store
        self._judge = judge
        self._settings = settings
        self._settle_window = timedelta(seconds=settle_seconds)
        self._position_by_rubric = dict.fromkeys(rubrics, 0)
        self._budget_date: date | None = None

    async def poll_traces(self, now: datetime) -> bool:
        """Judge one batch per rubric. Return False if every trace of a batch ended in an error."""
        if now.date() != self._budget_date:
            await self._load_daily_budget(now.date())
        is_healthy = True
        for rubric in self._position_by_rubric:
            if not self._judge.model.budget.is_exhausted:
                is_healthy &= await self._judge_batch(rubric, now)
        return is_healthy

    async def _load_daily_budget(self, budget_date: date) -> None:
        async def record_charge(dollars: float) -> float:
            return await asyncio.to_thread(add_spending, self._store, budget_date, dollars)

        spent_dollars = await record_charge(0.0)
        model = self._judge.model
        model.budget = SpendingBudget(
            model.settings, self._settings.daily_cap, spent_dollars, record_charge
        )
        self._budget_date = budget_date

    async def _judge_batch(self, rubric: Rubric, now: datetime) -> bool:
        settings, settled_before = self._settings, now - self._settle_window
        position = self._position_by_rubric[rubric]
        position_by_trace_id = await asyncio.to_thread(
            sample_traffic,
            self._store,
            self._judge.get_version(rubric),
            TraceFilter(settings.service, settings.environment),
            settings.sample,
            (settled_before - LOOKBACK_WINDOW, settled_before),
            position,
            JUDGE_BATCH_SIZE,
        )
        # Each trace is attempted once, so that one which always fails cannot exhaust the budget.
        self._position_by_rubric[rubric] = max(position_by_trace_id.values(), default=position)
        results = await judge_traces(self._judge, rubric, list(position_by_trace_id))
        if self._judge.model.budget.is_exhausted:
            _logger.warning(
                "live judging is paused until 00:00 UTC: daily_cap is $%g", settings.daily_cap
            )
            return True
        error_counts = Counter(result.reason for result in results if result.verdict == "error")
        for reason, count in error_counts.items():
            _logger.warning("%s: %d sampled traces were not judged: %s", rubric.name, count, reason)
        return not results or error_counts.total() < len(results)
