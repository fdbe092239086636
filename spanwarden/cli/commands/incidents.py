"""List incidents, newest first, or count them by group."""

from typing import Annotated

from typer import Exit, Option

from spanwarden.cli.options import (
    DEFAULT_DATA_DIRECTORY,
    DEFAULT_LIMIT,
    DataDirectoryOption,
    EnvironmentOption,
    FormatOption,
    LimitOption,
    ModelOption,
    ReleaseOption,
    RuleFilterOption,
    ServiceOption,
    SinceOption,
    UrlsOption,
    UserOption,
    get_fetch_limit,
)
from spanwarden.cli.output.incidents import print_incidents, print_incidents_by_daemon
from spanwarden.cli.output.terminal import print_notice
from spanwarden.cli.output.triage import print_groups
from spanwarden.collector.operations import get_status
from spanwarden.rules.results import Severity
from spanwarden.storage.multi_client import MultiDaemonConnection, connect_to_stores
from spanwarden.storage.queries.incident_groups import group_incidents
from spanwarden.storage.queries.incidents import IncidentFilter, IncidentState, list_incidents
from spanwarden.util.formatting import format_count

_GROUP_BY_HELP = "fingerprint, rule, service, environment, release, model, user or label.NAME."


def run_command(
    data_directory: DataDirectoryOption = DEFAULT_DATA_DIRECTORY,
    urls: UrlsOption = None,
    rule: RuleFilterOption = None,
    state: Annotated[IncidentState | None, Option(help="By default, every state.")] = None,
    severity: Annotated[Severity | None, Option(help="By default, every severity.")] = None,
    service: ServiceOption = None,
    environment: EnvironmentOption = None,
    release: ReleaseOption = None,
    model: ModelOption = None,
    user_id: UserOption = None,
    fingerprint: Annotated[str | None, Option(help="The id of a group of incidents.")] = None,
    group_by: Annotated[str | None, Option(metavar="KEY[,KEY]", help=_GROUP_BY_HELP)] = None,
    since: SinceOption = None,
    limit: LimitOption = DEFAULT_LIMIT,
    output_format: FormatOption = "text",
) -> None:
    incident_filter = IncidentFilter(
        states=(state,) if state else None,
        rule=rule,
        severity=severity,
        service=service,
        environment=environment,
        since=since,
        fingerprints=(fingerprint,) if fingerprint else None,
        release=release,
        model=model,
        user_id=user_id,
    )
    fetch_limit = get_fetch_limit(limit)
    with connect_to_stores(data_directory, urls, on_failure=print_notice) as store:
        if group_by is not None:
            keys = [key.strip() for key in group_by.split(",")]
            groups = store.run_operation(group_incidents, keys, incident_filter, fetch_limit)
            print_groups(groups, limit, output_format)
        elif isinstance(store, MultiDaemonConnection):
            responses = store.broadcast_operation(list_incidents, incident_filter, fetch_limit)
            print_incidents_by_daemon(responses, limit, output_format)
        else:
            incidents = store.run_operation(list_incidents, incident_filter, fetch_limit)
            print_incidents(incidents, limit, output_format)
            if not incidents and output_format == "text":
                _print_pending_notice(store.run_operation(get_status).pending)
    if isinstance(store, MultiDaemonConnection) and not store.is_complete:
        raise Exit(2)


def _print_pending_notice(pending_count: int) -> None:
    if pending_count:
        print_notice(
            f"{format_count(pending_count, 'span')} pending. "
            "A missing step opens an incident only after the settle window."
        )
