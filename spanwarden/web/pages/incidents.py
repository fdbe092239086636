"""Views of the incident list and the incident page, and their state changes."""

import itertools
import json
import re
from typing import get_args
from urllib.parse import quote

from msgspec.structs import replace
from starlette.responses import Response

from spanwarden.collector.metrics.cardinality import (
    OVERFLOW_LABEL,
    SourceLabels,
    assign_incident_labels,
)
from spanwarden.errors import InputError, NotFoundError
from spanwarden.rules.results import StepRef
from spanwarden.storage.queries import aggregates
from spanwarden.storage.queries.alert_rates import list_active_rules, measure_alert_rates
from spanwarden.storage.queries.fingerprints import summarize_fingerprints
from spanwarden.storage.queries.incidents import (
    Incident,
    IncidentFilter,
    IncidentState,
    ManualIncidentState,
    list_incidents,
    read_incident,
    set_incident_state,
)
from spanwarden.storage.queries.rulesets import read_ruleset
from spanwarden.storage.queries.traces import read_trace, read_traces
from spanwarden.storage.trace_repository import count_open_incidents
from spanwarden.traces.denials import get_denial_id
from spanwarden.web.pages.context import ROWS_PER_PAGE, PageContext, redirect_to
from spanwarden.web.pages.rules import format_rule_definition, read_rule_ids
from spanwarden.web.pages.templating import NOT_SET, build_url
from spanwarden.web.pages.timeline import TimelineBuilder
from spanwarden.web.pages.traces import load_conversation

_STATES: tuple[IncidentState, ...] = get_args(IncidentState)

# The states that a bulk update may change, by new state, so that it overrides no earlier triage.
_BULK_SOURCE_STATES: dict[ManualIncidentState, tuple[IncidentState, ...]] = {
    "acknowledged": ("open",),
    "dismissed": ("open", "acknowledged", "muted"),
    "open": ("acknowledged", "dismissed", "muted"),
}
_MAX_METRIC_LABEL_LENGTH = 100
_MAX_REASON_LENGTH = 2000
_MAX_NOTES_HEADER_LENGTH = 3000
_MAX_SIMILAR_INCIDENTS = 4
_MAX_SIMILAR_CANDIDATES = 100
_MESSAGE_VALUES = re.compile(r"\([^()]*\)|\d+")


def show_incident_list(context: PageContext) -> Response:
    """Render the groups or the incidents, or redirect to the only match of an alert's link."""
    store = context.store
    incident_filter, page = parse_incident_filter(context), context.get_page_number()
    counts = store.run_operation(aggregates.count_incidents, replace(incident_filter, states=None))
    total = sum(counts.get(state, 0) for state in incident_filter.states or _STATES)
    offset = (page - 1) * ROWS_PER_PAGE
    # The list's own links and forms set `page`, so only an external link is redirected.
    if total == 1 and context.get_text("rule") and not context.get_text("page"):
        for incident in store.run_operation(list_incidents, incident_filter, 1):
            return redirect_to(f"/incidents/{incident.id}")
    if redirect := redirect_alert_link(context):
        return redirect
    is_grouped = context.get_choice("view", ("groups", "list")) != "list"
    rows = (
        store.run_operation(summarize_fingerprints, incident_filter, ROWS_PER_PAGE + 1, offset)
        if is_grouped
        else store.run_operation(list_incidents, incident_filter, ROWS_PER_PAGE + 1, offset)
    )
    return context.render_page(
        "incidents.html",
        is_grouped=is_grouped,
        exceeded_rates=[
            item for item in store.run_operation(measure_alert_rates) if item.is_exceeded
        ],
        rows=rows[:ROWS_PER_PAGE],
        states=_STATES,
        counts=counts,
        total=total,
        page=page,
        has_next_page=len(rows) > ROWS_PER_PAGE,
        names=store.run_operation(aggregates.list_names),
        rule_ids=read_rule_ids(context),
    )


def redirect_alert_link(context: PageContext) -> Response | None:
    """Return a redirect that replaces an alert's empty labels with `NOT_SET`, if it has any."""
    overrides = {
        name: NOT_SET for name in ("service", "environment") if _is_empty_label(context, name)
    }
    return redirect_to(context.build_current_url(**overrides)) if overrides else None


def update_incidents(context: PageContext) -> Response:
    """Change the state of the selected incidents, or of all that matched when the list loaded."""
    new_state, reason = _parse_state_change(context)
    incident_ids = context.form.getlist("id")
    loaded_at = context.get_timestamp("seen")
    fingerprints = () if context.form.get("all") else tuple(context.form.getlist("group"))
    if (context.form.get("all") or fingerprints) and loaded_at:
        where = parse_incident_filter(context)
        where = replace(where, fingerprints=fingerprints or where.fingerprints)
        # An incident that opened after the page loaded must keep its alert.
        incident_ids = context.store.run_operation(aggregates.find_incidents, where, loaded_at)
    elif not incident_ids:
        raise InputError("no incident was selected")
    selection = IncidentFilter(
        ids=tuple(incident_ids), states=_BULK_SOURCE_STATES[new_state], changed_until=loaded_at
    )
    changed_ids = context.store.run_operation(set_incident_state, selection, new_state, reason)
    skipped_count = len({*incident_ids, *context.form.getlist("id")}) - len(changed_ids)
    return redirect_to(
        context.build_current_url(page=1, changed=len(changed_ids), conflict=skipped_count or None)
    )


def show_incident(context: PageContext) -> Response:
    store = context.store
    incident = store.run_operation(read_incident, context.get_path_parameter("id"))
    if incident.state == "blocked":
        return _show_denial(context, incident)
    if not (stored_traces := store.run_operation(read_traces, [incident.trace_id])):
        raise NotFoundError(f"the trace of incident {incident.id} is no longer in the store")
    trace, results = stored_traces[0].decode_evaluated_trace()
    rule_results = [result for result in results if result.rule == incident.rule]
    violating_step = rule_results[0].step if rule_results else None
    rule_document = store.run_operation(read_ruleset, stored_traces[0].ruleset)
    return context.render_page(
        "incident.html",
        incident=incident,
        trace=trace,
        other_violations=[
            result
            for result in results
            if result.verdict == "fail" and result.rule != incident.rule
        ],
        rule_definition=format_rule_definition(rule_document, incident.rule),
        timeline=TimelineBuilder(trace, rule_results).build_excerpt(violating_step),
        conversation=load_conversation(context, trace, rule_results),
        similar_incidents=_find_similar_incidents(context, incident),
        counts=store.run_operation(aggregates.count_incidents, IncidentFilter(rule=incident.rule)),
    )


def update_incident(context: PageContext) -> Response:
    """Change the incident's state, unless it changed after the form's page was loaded."""
    new_state, reason = _parse_state_change(context)
    incident = context.store.run_operation(read_incident, context.get_path_parameter("id"))
    selection = IncidentFilter(
        ids=(incident.id,),
        states=_BULK_SOURCE_STATES[new_state] if new_state == "acknowledged" else None,
        changed_until=context.get_timestamp("seen"),
    )
    changed_ids = context.store.run_operation(set_incident_state, selection, new_state, reason)
    return redirect_to(build_url(f"/incidents/{incident.id}", conflict=None if changed_ids else 1))


def download_case(context: PageContext) -> Response:
    """Promote the incident, and return its case file as an attachment, with its to-do list."""
    from spanwarden.generation.promotion import promote_incident

    patterns = context.store.store.masker.patterns
    case = promote_incident(context.store, context.get_path_parameter("id"), patterns)
    headers = {
        "content-disposition": f'attachment; filename="{quote(case.name)}"',
        "spanwarden-case-notes": _encode_case_notes(case.notes),
    }
    return Response(case.text, media_type="application/yaml", headers=headers)


def _show_denial(context: PageContext, incident: Incident) -> Response:
    """Render a `blocked` incident, whose trace may never be stored."""
    rule_definition = format_rule_definition(
        context.store.run_operation(read_ruleset), incident.rule
    )
    try:
        trace = context.store.run_operation(read_trace, incident.id).decode_trajectory()
    except NotFoundError:
        return context.render_page(
            "denial.html", incident=incident, rule_definition=rule_definition, trace=None
        )
    references = (
        StepRef("tool", -number)
        for number, call in enumerate(trace.denied_calls, 1)
        if str(get_denial_id(call)).startswith(incident.id)
    )
    return context.render_page(
        "denial.html",
        incident=incident,
        rule_definition=rule_definition,
        trace=trace,
        timeline=TimelineBuilder(trace, []).build_excerpt(next(references, None)),
        conversation=load_conversation(context, trace, []),
    )


def _encode_case_notes(notes: list[str]) -> str:
    """Return `notes` as ASCII JSON, truncated to fit the header limits of common proxies."""
    lengths = itertools.accumulate(len(json.dumps(note)) + 2 for note in notes)
    count = sum(length <= _MAX_NOTES_HEADER_LENGTH for length in lengths)
    omission = [f"and {len(notes) - count} more, marked in the file"] if notes[count:] else []
    return json.dumps(notes[:count] + omission)


def _is_empty_label(context: PageContext, name: str) -> bool:
    """Return whether parameter `name` is an alert's empty label, and not a form's blank field."""
    return context.request.query_params.get(name) == "" and not context.get_text("page")


def parse_incident_filter(context: PageContext) -> IncidentFilter:
    state = context.get_choice("state", _STATES)
    incident_filter = IncidentFilter(
        states=(state,) if state else None,
        rule=context.get_glob("rule"),
        service=_parse_label_glob(context, "service"),
        environment=_parse_label_glob(context, "environment"),
        fingerprints=(fingerprint,) if (fingerprint := context.get_text("fingerprint")) else None,
        release=context.get_text("release"),
        model=context.get_text("model"),
        user_id=context.get_text("user"),
    )
    if incident_filter.service != OVERFLOW_LABEL:
        return incident_filter
    sources = _list_overflowed_sources(context)
    if incident_filter.environment is not None:
        label = incident_filter.environment and context.get_text("environment")
        sources = {
            source: labels
            for source, labels in sources.items()
            # A notification links to a service that is named `other` with its real environment.
            if labels[1] == label or source == (OVERFLOW_LABEL, label)
        }
    return replace(incident_filter, service=None, environment=None, sources=tuple(sources))


def _list_overflowed_sources(context: PageContext) -> dict[SourceLabels, SourceLabels]:
    """Return the sources that the rule's alert reports as `OVERFLOW_LABEL`, with their labels."""
    store, metrics, rule_id = context.store.store, context.metrics, context.get_text("rule")
    sources = [(item.service, item.environment) for item in count_open_incidents(store)]
    if any(rule.alert_rate and rule.id == rule_id for rule in list_active_rules(store)):
        labels = {source: metrics.rate_label_limiter.peek_labels(*source) for source in sources}
    else:
        labels = assign_incident_labels(sources, metrics.label_limiter)
    return {source: value for source, value in labels.items() if value[0] == OVERFLOW_LABEL}


def _parse_label_glob(context: PageContext, name: str) -> str | None:
    """Return the glob for parameter `name`, which an alert's link fills from a metric label.

    A label of the maximum length may be truncated, so it matches as a prefix.
    """
    if _is_empty_label(context, name):
        return ""
    value = context.get_text(name)
    if value is None:
        return None
    return f"{context.get_glob(name)}{'*' if len(value) == _MAX_METRIC_LABEL_LENGTH else ''}"


def _parse_state_change(context: PageContext) -> tuple[ManualIncidentState, str | None]:
    """Return the new state and the reason from the form. Dismissal requires a reason."""
    new_state = context.get_choice("decision", tuple(_BULK_SOURCE_STATES))
    reason = context.get_text("reason")
    if new_state is None:
        raise InputError("the form field decision is missing")
    if new_state == "dismissed" and reason is None:
        raise InputError("a reason is required to dismiss an incident")
    if reason and len(reason) > _MAX_REASON_LENGTH:
        raise InputError(f"the reason exceeds {_MAX_REASON_LENGTH:,} characters")
    return new_state, reason


def _find_similar_incidents(context: PageContext, incident: Incident) -> list[Incident]:
    """Return recent incidents of the same rule as `incident`.

    Those of the same service come first, then those whose message differs only in its values.
    """
    latest = context.store.run_operation(
        list_incidents, IncidentFilter(rule=incident.rule), _MAX_SIMILAR_CANDIDATES
    )
    message_template = _MESSAGE_VALUES.sub("", incident.message)
    others = [other for other in latest if other.id != incident.id and other.state != "retracted"]
    others.sort(
        key=lambda other: (
            other.service != incident.service,
            _MESSAGE_VALUES.sub("", other.message) != message_template,
        )
    )
    return others[:_MAX_SIMILAR_INCIDENTS]
