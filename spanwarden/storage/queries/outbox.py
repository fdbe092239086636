"""The outboxes of `notify` and `export_verdicts`, which are derived from the stored rows.

The pipeline writes nothing for them. A destination's outbox is the open incidents for which it has
no receipt. An incident's receipt includes `changed_at`, so reopening the incident invalidates it.
"""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from spanwarden.rules.results import Severity
from spanwarden.storage import trace_rows
from spanwarden.storage.trace_chunks import split_by_size
from spanwarden.storage.trace_rows import StoredTrace

if TYPE_CHECKING:
    from spanwarden.storage.database import Cursor, Store

RATE_RECEIPT_PREFIX = "rate/"

_REGISTRATION_RECEIPT = "registered"
_ALERTING_INCIDENTS_SQL = (
    "(SELECT *, id || '@' || epoch_us(changed_at) AS receipt FROM incidents "
    "WHERE state = 'open' AND NOT imported)"
)
_RECEIPTS_SQL = "(FROM notification_receipts WHERE destination = ?)"
_MAX_GROUPS = 1000
_MAX_PAGE_TRACES = 1024

type GroupKey = tuple[str, str | None, str | None]
"""Rule, service and environment."""


class PendingGroup(NamedTuple):
    severity: Severity
    user_count: int
    oldest_change_time: float
    """Seconds since the epoch."""
    receipts: list[str]
    """One for each incident, sorted."""


class VerdictPage(NamedTuple):
    last_position: int
    traces: list[StoredTrace]
    """The live agent traces that have failed, or whose verdicts have all settled."""


def register_destinations(
    store: Store, destinations: Collection[str], initial_receipts: Iterable[str] = ()
) -> None:
    """Delete the receipts of all but `destinations`, and give each new one an outbox.

    That outbox is what any earlier destination has not received, since a new URL may replace an old
    one. If there was none, it is empty, and the destination also receives `initial_receipts`.
    """
    with store.open_transaction() as cursor:
        rows = cursor.execute("SELECT DISTINCT destination FROM notification_receipts").fetchall()
        registered = {destination for (destination,) in rows}
        receipts = [_REGISTRATION_RECEIPT, *initial_receipts]
        if new_destinations := set(destinations) - registered:
            rows = cursor.execute(
                "SELECT receipt FROM notification_receipts GROUP BY receipt "
                f"HAVING count(DISTINCT destination) = {len(registered)}"
                if registered
                else f"SELECT receipt FROM {_ALERTING_INCIDENTS_SQL}"
            ).fetchall()
            receipts = [receipt for (receipt,) in rows] + ([] if registered else receipts)
        for destination in new_destinations:
            _insert_receipts(cursor, destination, receipts)
        for destination in registered.difference(destinations):
            cursor.execute("DELETE FROM notification_receipts WHERE destination = ?", [destination])


def list_pending_groups(store: Store, destination: str) -> dict[GroupKey, PendingGroup]:
    """Return the oldest groups of incidents in the outbox of `destination`."""
    rows = store.query_rows(
        "SELECT rule, service, environment, min(severity), count(DISTINCT user_id), "
        "epoch(min(changed_at)) AS oldest_change_time, list_sort(list(receipt)) "
        f"FROM {_ALERTING_INCIDENTS_SQL} ANTI JOIN {_RECEIPTS_SQL} USING (receipt) "
        f"GROUP BY rule, service, environment ORDER BY oldest_change_time LIMIT {_MAX_GROUPS}",
        destination,
    )
    return {row[:3]: PendingGroup(*row[3:]) for row in rows}


def list_rate_receipts(store: Store, destination: str) -> set[str]:
    sql = f"SELECT receipt FROM {_RECEIPTS_SQL} WHERE starts_with(receipt, ?)"
    return {receipt for (receipt,) in store.query_rows(sql, destination, RATE_RECEIPT_PREFIX)}


def save_receipts(store: Store, destination: str, receipts: Collection[str]) -> None:
    if receipts:
        with store.open_transaction() as cursor:
            _insert_receipts(cursor, destination, receipts)


def delete_receipts(store: Store, destination: str, receipts: Collection[str]) -> None:
    if receipts:
        with store.open_transaction() as cursor:
            cursor.execute(
                "DELETE FROM notification_receipts WHERE destination = ? "
                "AND receipt IN (SELECT unnest(string_split(?, ',')))",
                [destination, ",".join(receipts)],
            )


def prune_receipts(store: Store, destination: str) -> None:
    """Delete the receipts of the incidents that were closed, reopened or deleted since."""
    rows = store.query_rows(
        f"SELECT receipt FROM {_RECEIPTS_SQL} ANTI JOIN {_ALERTING_INCIDENTS_SQL} USING (receipt) "
        "WHERE contains(receipt, '@')",
        destination,
    )
    delete_receipts(store, destination, [receipt for (receipt,) in rows])


def _insert_receipts(cursor: Cursor, destination: str, receipts: Iterable[str]) -> None:
    cursor.execute(
        "INSERT INTO notification_receipts SELECT ?, unnest(string_split(?, ','))",
        [destination, ",".join(receipts)],
    )


def register_verdict_export(store: Store, *, is_enabled: bool) -> None:
    """Start a newly enabled export after the last stored row, or delete a disabled one."""
    with store.open_transaction() as cursor:
        cursor.execute(
            "INSERT INTO verdict_export SELECT last_position FROM progress "
            "WHERE NOT EXISTS (FROM verdict_export)"
            if is_enabled
            else "DELETE FROM verdict_export"
        )


def read_verdict_page(store: Store) -> VerdictPage | None:
    """Return the first rows after the exported position, or `None` if there are none."""
    with store.open_snapshot() as cursor:
        ((exported_position,),) = cursor.execute("FROM verdict_export").fetchall()
        rows = cursor.execute(
            "SELECT position, is_agent AND NOT imported AND (counted OR verdict = 'fail'), "
            "content_bytes FROM traces "
            f"WHERE position > {exported_position} ORDER BY position LIMIT {_MAX_PAGE_TRACES}"
        ).fetchall()
        if not (rows := next(split_by_size(rows, lambda row: row[-1]), [])):
            return None
        positions = [position for position, is_exportable, _ in rows if is_exportable]
        traces = trace_rows.fetch_rows(cursor, trace_rows.build_stored_trace_columns(), positions)
        return VerdictPage(rows[-1][0], [StoredTrace(*row) for row in traces])


def save_exported_position(store: Store, position: int) -> None:
    with store.open_transaction() as cursor:
        cursor.execute("UPDATE verdict_export SET position = ?", [position])
