"""`GuardService`: serializes guard requests, and commits those that wait together."""

import asyncio
import gc
import logging
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from spanwarden.collector.guard.durable import (
    DEFAULT_GUARD_LIMITS,
    DurableGuard,
    EventOutcome,
    GuardLimits,
)
from spanwarden.collector.receivers.errors import RejectionError, RejectionReason
from spanwarden.errors import InputError
from spanwarden.rules.guard.events import Decision, GuardEvent
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage import blocked_incidents
from spanwarden.storage.database import Store
from spanwarden.storage.queries.erasure import find_traces_to_erase

_MAINTENANCE_INTERVAL_SECONDS = 10
_MIN_PUBLISH_INTERVAL_SECONDS = 0.2
# A request reacquires the GIL several times, and by default waits up to 5 ms for the pipeline.
_SWITCH_INTERVAL_SECONDS = 0.0002
# A young collection of this many objects stops every thread for about 1 ms.
_YOUNG_GENERATION_SIZE = 5000

log = logging.getLogger(__name__)


class _Request(NamedTuple):
    event: GuardEvent
    trace_id: str | None
    future: asyncio.Future[Decision | None]


def _configure_low_latency() -> None:
    """Shorten the time for which another thread of this process can hold the GIL."""
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    young_size, young_count, _ = gc.get_threshold()
    if young_size > _YOUNG_GENERATION_SIZE:  # The older generations keep their frequency.
        gc.set_threshold(_YOUNG_GENERATION_SIZE, young_count * young_size // _YOUNG_GENERATION_SIZE)


class GuardService:
    """The daemon's guard. Call the coroutines on one event loop, and the rest from any thread."""

    def __init__(
        self, store: Store, registry: CollectorRegistry, limits: GuardLimits = DEFAULT_GUARD_LIMITS
    ) -> None:
        self._store = store
        self._limits = limits
        self._ruleset: RuleSet | None = None
        self._guard: DurableGuard | None = None
        self._guard_lock = threading.Lock()
        self._publish_lock = threading.RLock()
        """Acquire it before `_guard_lock`."""
        self._unpublished_incidents = blocked_incidents.find_missing_incidents(store)
        self._denial_event = asyncio.Event()
        self._queue: deque[_Request] = deque()
        self._unanswered_count = 0
        self._executor = ThreadPoolExecutor(1, "guard", _configure_low_latency)
        """Its thread starts with the first request, so a daemon without any keeps the defaults."""
        self._decisions = Counter(
            "spanwarden_guard_decisions",
            "Calls that the guard allowed or denied.",
            ["rule", "decision"],
            registry=registry,
        )
        Gauge(
            "spanwarden_guard_sessions", "Sessions in the guard's memory.", registry=registry
        ).set_function(lambda: guard.count_sessions() if (guard := self._guard) else 0)

    def activate_rules(self, ruleset: RuleSet) -> None:
        """Decide later calls by `ruleset`, over the whole stored history."""
        with self._guard_lock:
            self._ruleset, self._guard = ruleset, None
        self._decisions.labels("", "allowed")
        for rule in ruleset.rules:
            if rule.mode == "block":
                self._decisions.labels(rule.id, "denied")

    async def submit_event(self, event: GuardEvent, trace_id: str | None = None) -> Decision | None:
        """Return once `event` is durable, with its decision if it is a call.

        Raises `InputError` or `RejectionError`, in which case the call must not run.
        """
        if self._unanswered_count >= self._limits.max_queued_requests:
            raise RejectionError(RejectionReason.OVERLOADED, "the guard's queue is full")
        request = _Request(event, trace_id, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        self._unanswered_count += 1
        self._executor.submit(self._drain_queue)
        return await request.future

    async def run_maintenance_loop(self) -> None:
        """Publish incidents and evict idle sessions until the task is canceled."""
        while True:
            self._denial_event.clear()
            try:
                await asyncio.to_thread(self.run_maintenance)
            except Exception:
                log.exception("cannot store the guard's incidents; retrying")
            await asyncio.sleep(_MIN_PUBLISH_INTERVAL_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._denial_event.wait(), _MAINTENANCE_INTERVAL_SECONDS)

    def run_maintenance(self) -> None:
        """Evict idle sessions, and make the incidents of all denials so far queryable."""
        self._store.guard.purge_replaced_events()
        with self._publish_lock:
            with self._guard_lock:
                if self._guard:
                    self._guard.evict_scopes()
                incidents = list(self._unpublished_incidents)
            if incidents:
                blocked_incidents.upsert_incidents(self._store, incidents)
                with self._guard_lock:
                    del self._unpublished_incidents[: len(incidents)]

    def delete_expired_history(self, cutoff_time: float) -> None:
        """Delete the events, denials and incidents before the epoch time `cutoff_time`."""
        with self._publish_lock:
            self.run_maintenance()
            for incident_ids in self._store.guard.delete_expired_rows(int(cutoff_time * 1e9)):
                blocked_incidents.delete_incidents(self._store, incident_ids)

    def erase_history(
        self, trace_ids: list[str], session_ids: list[str], user_ids: list[str], dry_run: bool
    ) -> int:
        """Erase the events and denials of the ids, and return their count.

        Events belong to no trace, so all those of the sessions of `trace_ids` are erased.
        """
        store, trace_ids = self._store, [trace_id.strip().lower() for trace_id in trace_ids]
        with self._publish_lock:
            self.run_maintenance()
            session_ids = session_ids + blocked_incidents.list_session_ids(store, trace_ids)
            # A user's id may be only in the spans of a session, as with Claude Code.
            user_trace_ids = find_traces_to_erase(store, [], [], user_ids) if user_ids else []
            user_session_ids = blocked_incidents.list_session_ids(store, user_trace_ids)
            selection = (
                self._list_digests("session", session_ids),
                self._list_digests("user", user_ids),
                trace_ids,
                self._list_digests("session", user_session_ids),
            )
            with self._guard_lock:
                count, incident_ids = store.guard.erase_rows(*selection, dry_run=True)
                if not dry_run:
                    # The denials list the incidents, so deleting them last allows a retry.
                    blocked_incidents.delete_incidents(store, incident_ids)
                    store.guard.erase_rows(*selection, dry_run=False)
                    self._guard, erased_ids = None, set(incident_ids)
                    self._unpublished_incidents = [
                        each for each in self._unpublished_incidents if each.id not in erased_ids
                    ]
        return count

    async def close(self) -> None:
        await asyncio.to_thread(self._executor.shutdown)
        if self._unpublished_incidents:
            await asyncio.to_thread(self.run_maintenance)

    def _list_digests(self, scope: str, identifiers: list[str]) -> list[bytes]:
        """Return the digests of `identifiers`, each of which may be the original or its mask."""
        attribute = "gen_ai.conversation.id" if scope == "session" else "user.id"
        masks = [self._store.masker.mask_attribute(attribute, each) for each in identifiers]
        return [self._store.guard.compute_digest(scope, each) for each in {*identifiers, *masks}]

    def _drain_queue(self) -> None:
        """Commit the queued requests, if an earlier call has not, and answer them on the loop."""
        if requests := [self._queue.popleft() for _ in range(len(self._queue))]:
            outcomes = self._commit_requests(requests)
            loop = requests[0].future.get_loop()
            loop.call_soon_threadsafe(self._answer_requests, requests, outcomes)

    def _answer_requests(
        self, requests: list[_Request], outcomes: list[EventOutcome | Exception]
    ) -> None:
        self._unanswered_count -= len(requests)
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Exception):
                if not request.future.done():
                    request.future.set_exception(outcome)
                continue
            if (decision := outcome.decision) is not None:
                label = "allowed" if decision.allowed else "denied"
                self._decisions.labels(decision.rule or "", label).inc()
            if outcome.incidents:
                self._denial_event.set()
            if not request.future.done():
                request.future.set_result(decision)

    def _commit_requests(self, requests: list[_Request]) -> list[EventOutcome | Exception]:
        outcomes: list[EventOutcome | Exception] = []
        with self._guard_lock:
            try:
                assert self._ruleset
                guard = self._guard or DurableGuard(self._store, self._ruleset, self._limits)
                self._guard = guard
                # An event is one row. Each further statement would wait for the GIL again.
                with self._store.guard.open_transaction() if requests[1:] else nullcontext():
                    for event, trace_id, _ in requests:
                        try:
                            outcomes.append(guard.apply_event(event, trace_id))
                        except (InputError, RejectionError) as error:
                            outcomes.append(error)
                        guard.evict_scopes()
            except BaseException:  # a panic in a Rust extension is not an `Exception`
                log.exception("cannot store the guard's history")
                self._guard = None  # Its memory has events that the store does not.
                message = "cannot store the guard's history; see the daemon's log"
                return [RejectionError(RejectionReason.STORAGE, message) for _ in requests]
            self._unpublished_incidents += [
                incident
                for each in outcomes
                if isinstance(each, EventOutcome)
                for incident in each.incidents
            ]
        return outcomes
