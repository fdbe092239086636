"""Sends the outbox of one `notify` destination."""

import hashlib
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from spanwarden.collector.delivery import messages
from spanwarden.collector.delivery.endpoint import Endpoint
from spanwarden.collector.delivery.messages import Notification, RateDetails
from spanwarden.rules.results import Severity
from spanwarden.settings import NotifySettings
from spanwarden.storage.database import Store
from spanwarden.storage.queries import outbox
from spanwarden.storage.queries.alert_rates import (
    RateMeasurement,
    list_active_rules,
    measure_alert_rates,
)
from spanwarden.storage.queries.outbox import GroupKey, PendingGroup

_PRUNE_INTERVAL_SECONDS = 3600
# The outbox is read again after this time, so that a muted incident is not sent from a stale copy.
_MAX_BATCH_SECONDS = 2


class _Message(NamedTuple):
    notification: Notification
    receipts: list[str]
    age_seconds: float = 0.0


def register_destinations(store: Store, destinations: list[NotifySettings]) -> None:
    """Make `destinations` the only ones. A new one inherits only undelivered messages."""
    exceeded_keys = _find_exceeded_rates(store) if destinations else {}
    outbox.register_destinations(
        store,
        [_compute_destination_id(destination) for destination in destinations],
        [_build_rate_receipt(key, is_initial=True) for key in exceeded_keys],
    )


class Notifier:
    """Notifies the registered destination `settings`. `base_url` is that of the pages."""

    def __init__(
        self,
        store: Store,
        settings: NotifySettings,
        endpoint: Endpoint,
        base_url: str,
        get_time: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store = store
        self._settings = settings
        self._endpoint = endpoint
        self._base_url = base_url
        self._get_time = get_time
        self._destination = _compute_destination_id(settings)
        self._encode_body: Callable[[Notification], bytes] = (
            messages.encode_slack_message if settings.slack else msgspec.json.encode
        )
        self._due_times: dict[GroupKey, float] | None = None
        self._next_prune_time = get_time()

    def deliver_batch(self) -> bool:
        """Send the messages whose `group_wait` has elapsed. Return whether more of them remain."""
        if self._get_time() >= self._next_prune_time:
            outbox.prune_receipts(self._store, self._destination)
            self._next_prune_time = self._get_time() + _PRUNE_INTERVAL_SECONDS
        pending_messages = self._collect_messages()
        now = self._get_time()
        due_times = self._due_times = {
            key: self._get_due_time(key, message, now) for key, message in pending_messages.items()
        }
        for key in sorted(due_times, key=due_times.__getitem__):
            if due_times[key] > now:
                break
            if self._get_time() > now + _MAX_BATCH_SECONDS:
                return True
            # A rejected message moves behind the others that are due, so it cannot block them.
            due_times[key] = self._get_time()
            self._endpoint.post_body(self._encode_body(pending_messages[key].notification))
            outbox.save_receipts(self._store, self._destination, pending_messages[key].receipts)
            del due_times[key]
        return False

    def _get_due_time(self, key: GroupKey, message: _Message, now: float) -> float:
        if self._due_times is None:  # The time before a restart counts toward `group_wait`.
            return now + self._settings.group_wait - message.age_seconds
        return self._due_times.get(key, now + self._settings.group_wait)

    def _collect_messages(self) -> dict[GroupKey, _Message]:
        """Return the unsent messages, and save receipts for the incidents that need none.

        Those receipts keep a later change of `severity` or `alert_rate` from sending old incidents.
        """
        groups = outbox.list_pending_groups(self._store, self._destination)
        rules = list_active_rules(self._store)
        rate_rule_ids = {rule.id for rule in rules if rule.alert_rate}
        pending_messages, skipped_receipts = self._collect_rate_messages(groups), []
        for key, group in groups.items():
            if key[0] in rate_rule_ids or not self._accepts_severity(group.severity):
                skipped_receipts += group.receipts
                continue
            notification = self._build_notification(key, group.severity, len(group.receipts))
            notification.id = _compute_digest(group.receipts)
            notification.users = group.user_count
            age_seconds = max(time.time() - group.oldest_change_time, 0.0)
            pending_messages[key] = _Message(notification, group.receipts, age_seconds)
        outbox.save_receipts(self._store, self._destination, skipped_receipts)
        runbooks = {rule.id: rule.runbook for rule in rules}
        for message in pending_messages.values():
            message.notification.runbook = runbooks.get(message.notification.rule)
        return pending_messages

    def _collect_rate_messages(
        self, groups: dict[GroupKey, PendingGroup]
    ) -> dict[GroupKey, _Message]:
        """Return a message for each rate that is newly exceeded, and delete the stale receipts.

        A rate that was exceeded at registration is sent once `groups` has a new incident for it.
        """
        stale_receipts = outbox.list_rate_receipts(self._store, self._destination)
        pending_messages = {}
        for key, rate in _find_exceeded_rates(self._store).items():
            receipt = _build_rate_receipt(key)
            initial_receipt = _build_rate_receipt(key, is_initial=True)
            if receipt in stale_receipts:
                stale_receipts.remove(receipt)
            elif initial_receipt in stale_receipts and key not in groups:
                stale_receipts.remove(initial_receipt)
            elif self._accepts_severity(rate.severity):
                notification = self._build_notification(key, rate.severity, rate.failed)
                notification.rate = RateDetails(rate.checked, rate.threshold)
                pending_messages[key] = _Message(notification, [receipt])
        outbox.delete_receipts(self._store, self._destination, stale_receipts)
        return pending_messages

    def _accepts_severity(self, severity: Severity) -> bool:
        return severity == "critical" or self._settings.severity == "warning"

    def _build_notification(
        self, key: GroupKey, severity: Severity, incident_count: int
    ) -> Notification:
        labels = key[0], messages.truncate_name(key[1]), messages.truncate_name(key[2])
        url = messages.build_incidents_url(self._base_url, *labels)
        return Notification(*labels, severity, incident_count, url)


def _find_exceeded_rates(store: Store) -> dict[GroupKey, RateMeasurement]:
    rates = (rate for rate in measure_alert_rates(store) if rate.is_exceeded)
    return {(rate.rule, rate.service, rate.environment): rate for rate in rates}


def _build_rate_receipt(key: GroupKey, *, is_initial: bool = False) -> str:
    return outbox.RATE_RECEIPT_PREFIX + _compute_digest([key, is_initial])


def _compute_destination_id(settings: NotifySettings) -> str:
    return _compute_digest(settings.url.get_secret_value())


def _compute_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
