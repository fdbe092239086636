"""Selects the stored traces that may hold an unmasked copy of a secret, and records progress."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from spanwarden.storage.sql import build_integer_list_sql
from spanwarden.storage.trace_chunks import iter_batched_rows

if TYPE_CHECKING:
    from spanwarden.storage.database import Store

_ID_LIST_SQL = "(SELECT unnest(string_split(?, ',')))"
_JSON_LIST_SQL = "(SELECT unnest(from_json(?, '[\"VARCHAR\"]')))"
_TRACE_COLUMNS = "position, trace_id, session_id, entries"


class RemaskingState(NamedTuple):
    position: int
    stale_trace_ids: list[str]
    needs_compaction: bool


class TraceLocation(NamedTuple):
    position: int
    trace_id: str
    session_id: str | None
    entry_numbers: list[int]


class MaskRecord(NamedTuple):
    position: int
    trace_id: str
    session_id: str | None
    mask: str


def read_remasking_state(store: Store) -> RemaskingState:
    return RemaskingState(*store.query_rows("FROM remasking")[0])


def read_last_position(store: Store) -> int:
    return int(store.query_rows("SELECT last_position FROM progress")[0][0])


def list_masked_traces(
    store: Store, positions: range
) -> list[tuple[TraceLocation, dict[str, bool]]]:
    """Return the traces in `positions` that have masks, each with its `Trajectory.masks`."""
    with store.open_snapshot() as cursor:
        rows = iter_batched_rows(
            cursor,
            f"SELECT {_TRACE_COLUMNS}, outline -> 'masks' FROM traces ORDER BY position",
            f"""{_build_range_sql(positions)} AND coalesce(contains(outline, '"masks":'), true)""",
        )
        return [
            (TraceLocation(*location), masks)
            for *location, masks_json in rows
            if (masks := msgspec.json.decode(masks_json or "null"))
        ]


def list_traces_in_range(store: Store, positions: range) -> list[TraceLocation]:
    sql = f"SELECT {_TRACE_COLUMNS} FROM traces WHERE {_build_range_sql(positions)}"
    return [TraceLocation(*row) for row in store.query_rows(sql)]


def list_session_traces(
    store: Store, session_ids: Collection[str], end_position: int, limit: int
) -> list[TraceLocation]:
    """Return the last `limit` traces of each of `session_ids` before `end_position`."""
    if not session_ids:
        return []
    rows = store.query_rows(
        f"SELECT {_TRACE_COLUMNS} FROM traces WHERE position IN ("
        f"SELECT position FROM traces WHERE position < {end_position} "
        f"AND session_id IN {_JSON_LIST_SQL} "
        f"QUALIFY row_number() OVER (PARTITION BY session_id ORDER BY position DESC) <= {limit})",
        _encode_json(list(session_ids)),
    )
    return [TraceLocation(*row) for row in rows]


def list_mask_records(
    store: Store, positions: range, min_position: int, masks: Collection[str]
) -> list[MaskRecord]:
    """Return the records of the sessions in `positions`, of `masks` and from `min_position` on."""
    if not store.query_rows("FROM trace_masks LIMIT 1"):
        return []
    rows = store.query_rows(
        "SELECT position, trace_id, session_id, mask FROM trace_masks "
        f"WHERE session_id IN (SELECT session_id FROM traces WHERE {_build_range_sql(positions)}) "
        f"OR position >= {min_position} "
        "UNION SELECT min(position), arg_min(trace_id, position), "
        "arg_min_null(session_id, position), mask FROM trace_masks "
        f"WHERE mask IN {_JSON_LIST_SQL} GROUP BY mask ORDER BY 1",
        _encode_json(list(masks)),
    )
    return [MaskRecord(*row) for row in rows]


def save_progress(store: Store, position: int, new_records: Sequence[MaskRecord]) -> None:
    """Record that the rows up to `position` were searched. `new_records` are in position order."""
    positions_sql = build_integer_list_sql(record.position for record in new_records)
    with store.open_transaction() as cursor:
        cursor.execute("UPDATE remasking SET position = ?", [position])
        if new_records:
            cursor.execute(
                "INSERT INTO trace_masks SELECT trace_id, position, session_id, mask "
                f"FROM (FROM traces WHERE position >= {new_records[0].position}) JOIN "
                f"(SELECT * FROM {positions_sql} AS p(position) "
                f"POSITIONAL JOIN {_JSON_LIST_SQL} AS m(mask)) USING (position)",
                [_encode_json([record.mask for record in new_records])],
            )


def mark_traces_stale(
    store: Store, trace_ids: Collection[str], mask_message: Callable[[str, str], str]
) -> None:
    """Record that the rows of `trace_ids` must be rebuilt, and the database file then compacted.

    The incidents that a rebuild of the row leaves alone get `mask_message(trace_id, message)`.
    """
    joined_ids = ",".join(trace_ids)
    with store.open_transaction() as cursor:
        cursor.execute(
            "UPDATE remasking SET stale_trace_ids = string_split(?, ','), needs_compaction = true",
            [joined_ids],
        )
        rows = cursor.execute(
            "SELECT id, trace_id, message FROM incidents "
            f"WHERE state IN ('retracted', 'blocked') AND trace_id IN {_ID_LIST_SQL}",
            [joined_ids],
        ).fetchall()
        for incident_id, trace_id, message in rows:
            if (masked := mask_message(trace_id, message)) != message:
                cursor.execute(
                    "UPDATE incidents SET message = ? WHERE id = ?", [masked, incident_id]
                )


def clear_stale_traces(store: Store) -> None:
    with store.open_transaction() as cursor:
        cursor.execute("UPDATE remasking SET stale_trace_ids = []")


def record_compaction(store: Store) -> None:
    with store.open_transaction() as cursor:
        cursor.execute("UPDATE remasking SET needs_compaction = false")


def _build_range_sql(positions: range) -> str:
    return f"position >= {positions.start} AND position < {positions.stop}"


def _encode_json(values: list[str]) -> str:
    return msgspec.json.encode(values).decode()
