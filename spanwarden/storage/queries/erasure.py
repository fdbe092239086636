"""Selects the traces to erase, and records the copies that erasure cannot delete."""

from typing import TYPE_CHECKING

from spanwarden.storage.operations import operation
from spanwarden.storage.trace_chunks import iter_batched_rows

if TYPE_CHECKING:
    from spanwarden.storage.database import Store

RECORD_COPY_SQL = "INSERT INTO copies SELECT $1, $2 EXCEPT FROM copies"


def find_traces_to_erase(
    store: Store, trace_ids: list[str], session_ids: list[str], user_ids: list[str]
) -> list[str]:
    """Return the ids of the traces that match `trace_ids`, `session_ids` or `user_ids`.

    A trace without a user id also matches if another trace of its session matches `user_ids`.
    """
    with store.open_snapshot() as cursor:
        other_user_rows = list(
            iter_batched_rows(
                cursor,
                "SELECT trace_id FROM traces "
                "WHERE list_has_any(json_extract_string(outline, '$.other_user_ids[*]'), ?)",
                """outline IS NULL OR contains(outline, '"other_user_ids"')""",
                [user_ids],
            )
        )
    rows = store.query_rows(
        """
        SELECT trace_id FROM traces
        WHERE trace_id IN $1 OR session_id IN $2 OR user_id IN $3
            OR user_id IS NULL AND EXISTS (
                FROM traces AS turn
                WHERE turn.user_id IN $3 AND turn.session_id = traces.session_id
                    AND turn.service IS NOT DISTINCT FROM traces.service
                    AND turn.environment IS NOT DISTINCT FROM traces.environment
            )
        ORDER BY started_at
        """,
        [trace_id.strip().lower() for trace_id in trace_ids] + [row[0] for row in other_user_rows],
        session_ids,
        user_ids,
    )
    return [trace_id for (trace_id,) in rows]


def find_user_sessions(
    store: Store, user_ids: list[str]
) -> list[tuple[str | None, str | None, str]]:
    """Return the service, environment and id of each stored session of `user_ids`."""
    return store.query_rows(
        "SELECT DISTINCT service, environment, session_id FROM traces "
        "WHERE user_id IN $1 AND session_id IS NOT NULL",
        user_ids,
    )


def list_remaining_copies(store: Store, trace_ids: list[str]) -> list[str]:
    """Describe each location that may still hold data of `trace_ids` after their erasure."""
    promoted_rows = store.query_rows(
        "SELECT DISTINCT trace_id FROM incidents WHERE state = 'promoted' "
        "AND trace_id IN (SELECT unnest(string_split(?, ',')))",
        ",".join(trace_ids),
    )
    copy_rows = store.query_rows("SELECT DISTINCT kind, place FROM copies")
    return [
        *(
            f"the case made from trace {trace_id}, and its git history"
            for (trace_id,) in promoted_rows
        ),
        *(f"{location} ({kind})" for kind, location in copy_rows),
        "other cases, label sheets, imported files, disk snapshots and other tracing backends",
    ]


@operation("note_copy", wire_names={"location": "place"})
def record_copy(store: Store, kind: str, location: str) -> None:
    """Record the location of a backup or an export (`kind`), so that `forget` can report it."""
    with store.open_transaction() as cursor:
        cursor.execute(RECORD_COPY_SQL, [kind, location])
