"""Copies the guard's denials to the `incidents` table, where their state is always `blocked`."""

from datetime import UTC

import msgspec

from spanwarden.storage.database import Store, TableWriter
from spanwarden.storage.queries.incidents import Incident, IncidentFilter

_CLOCK_MARGIN_SECONDS = 3600


def find_missing_incidents(store: Store) -> list[Incident]:
    """Return the denials that may be missing from the table after a crash or a rebuild."""
    ((latest,),) = store.query_rows("SELECT max(opened_at) FROM incidents WHERE state = 'blocked'")
    seconds = latest.replace(tzinfo=UTC).timestamp() - _CLOCK_MARGIN_SECONDS if latest else 0
    documents = store.guard.read_incidents(int(seconds) * 10**9)
    return [msgspec.json.decode(document, type=Incident) for document in documents]


def upsert_incidents(store: Store, incidents: list[Incident]) -> None:
    """Insert the `incidents` that the table lacks, and update the messages of the others."""
    incidents_by_id = {incident.id: incident for incident in incidents}
    writer = TableWriter(store, "incidents")
    condition, parameters = IncidentFilter(tuple(incidents_by_id)).to_sql()
    with store.open_transaction() as cursor:
        sql = f"SELECT id, message FROM incidents WHERE {condition}"
        for incident_id, stored_message in cursor.execute(sql, parameters).fetchall():
            incident = incidents_by_id.pop(incident_id, None)
            if incident and incident.message != stored_message:
                sql = "UPDATE incidents SET message = ? WHERE id = ?"
                cursor.execute(sql, [incident.message, incident_id])
        writer.insert_rows(cursor, list(incidents_by_id.values()))


def delete_incidents(store: Store, incident_ids: list[str]) -> None:
    if incident_ids:
        condition, parameters = IncidentFilter(tuple(incident_ids)).to_sql()
        with store.open_transaction() as cursor:
            cursor.execute(f"DELETE FROM incidents WHERE {condition}", parameters)


def list_session_ids(store: Store, trace_ids: list[str]) -> list[str]:
    """Return the session ids of the stored traces and incidents with one of `trace_ids`."""
    rows = store.query_rows(
        "SELECT DISTINCT session_id FROM (SELECT trace_id, session_id FROM traces "
        "UNION ALL SELECT trace_id, session_id FROM incidents) "
        "WHERE session_id NOTNULL AND trace_id IN (SELECT unnest(string_split(?, ',')))",
        ",".join(trace_ids),
    )
    return [session_id for (session_id,) in rows]
