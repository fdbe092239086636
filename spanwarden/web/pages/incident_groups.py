"""View of one group of incidents, which share a fingerprint."""

from msgspec.structs import replace
from starlette.responses import Response

from spanwarden.errors import NotFoundError
from spanwarden.storage.queries import aggregates, fingerprints
from spanwarden.storage.queries.aggregates import TraceOutcomeCounts
from spanwarden.storage.queries.incident_groups import group_incidents
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents
from spanwarden.web.pages.context import PageContext
from spanwarden.web.pages.incidents import parse_incident_filter
from spanwarden.web.pages.time_range import build_chart

_MAX_USERS = 15
_MAX_INCIDENTS = 5


def show_group(context: PageContext) -> Response:
    """Render the group's rates, and the users and incidents of the selected release and model."""
    store, fingerprint = context.store, context.get_path_parameter("id")
    where = replace(parse_incident_filter(context), fingerprints=(fingerprint,), states=None)
    scope = IncidentFilter(
        fingerprints=where.fingerprints, environment=where.environment, sources=where.sources
    )
    if not (
        groups := store.run_operation(fingerprints.summarize_fingerprints, scope, with_models=True)
    ):
        raise NotFoundError(f"no incident has the fingerprint {fingerprint!r}")

    def count_incidents(minutes: int) -> dict[int, TraceOutcomeCounts]:
        counts = store.run_operation(fingerprints.count_incidents_by_interval, where, minutes)
        return {start: TraceOutcomeCounts(count, count) for start, count in counts.items()}

    group = groups[0]
    start_time = min([group.first_seen, *(rate.first_seen for rate in group.releases[-2:])])
    return context.render_page(
        "incident_group.html",
        group=group,
        chart=build_chart(start_time.timestamp(), group.last_seen.timestamp(), count_incidents),
        selection=next(iter(store.run_operation(group_incidents, ["fingerprint"], where)), None),
        users=store.run_operation(group_incidents, ["user"], where, _MAX_USERS),
        incidents=store.run_operation(list_incidents, where, _MAX_INCIDENTS),
        counts=store.run_operation(aggregates.count_incidents, where),
    )
