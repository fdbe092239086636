"""Views of the trace list, the trace page and the text of one step."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, get_args

import msgspec
from starlette.responses import PlainTextResponse, Response

from spanwarden.errors import NotFoundError
from spanwarden.rules.results import Result, StepRef, Verdict
from spanwarden.storage.queries import aggregates
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents
from spanwarden.storage.queries.rulesets import compile_stored_document, read_ruleset
from spanwarden.storage.queries.search import list_conversation_sources
from spanwarden.storage.queries.traces import TraceFilter, find_traces, read_trace, read_traces
from spanwarden.storage.trace_rows import STEP_COLUMNS
from spanwarden.traces.dialects.instrumentations import get_remediation
from spanwarden.traces.model import Step, Trajectory
from spanwarden.web.pages.context import ROWS_PER_PAGE, PageContext, redirect_to
from spanwarden.web.pages.filters import format_json, unescape_json
from spanwarden.web.pages.rules import read_rule_ids
from spanwarden.web.pages.templating import build_url
from spanwarden.web.pages.timeline import TimelineBuilder

_VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_VERDICT_ORDER = ("fail", "unknown", "pass", "not_triggered")
_MAX_EARLIER_TURNS = 5
_TIMESTAMP_RESOLUTION = timedelta(microseconds=1)


class Turn(NamedTuple):
    number: int
    trace: Trajectory
    related_steps: list[tuple[int, Step]]
    """The steps of `trace` that a result of the later trace refers to, with their numbers."""


class Conversation(NamedTuple):
    earlier_turns: list[Turn]
    turn_number: int
    turn_count: int
    next_trace_id: str | None
    has_other_services: bool


def show_trace_list(context: PageContext) -> Response:
    """Render one page of the matching traces, or search for parameter `id`."""
    store = context.store
    if requested_id := context.get_text("id"):
        return redirect_to(build_url("/search", q=requested_id))
    page = context.get_page_number()
    trace_filter = TraceFilter(
        service=context.get_glob("service"),
        environment=context.get_glob("environment"),
        session_id=context.get_text("session"),
        user_id=context.get_text("user"),
        release=context.get_text("release"),
        model=context.get_text("model"),
        tool=context.get_glob("tool"),
        rule=context.get_text("rule"),
        verdict=context.get_choice("verdict", _VERDICTS),
        since=context.get_timestamp("since"),
        until=context.get_timestamp("until"),
        agents_only=context.get_text("all") is None,
        rulesets=tuple(rulesets.split(",")) if (rulesets := context.get_text("rulesets")) else None,
        use_effective_time=True,
    )
    offset = (page - 1) * ROWS_PER_PAGE
    trace_ids = store.run_operation(find_traces, trace_filter, ROWS_PER_PAGE + 1, offset)
    summaries = store.run_operation(aggregates.read_trace_summaries, trace_ids[:ROWS_PER_PAGE])
    # A fixed `until` keeps the offsets of later pages stable while new traces arrive.
    end_time = (
        summaries[0].effective_time + _TIMESTAMP_RESOLUTION if summaries and page == 1 else None
    )
    return context.render_page(
        "traces.html",
        traces=summaries,
        page=page,
        has_next_page=len(trace_ids) > ROWS_PER_PAGE,
        until=context.get_text("until") or (end_time and f"{end_time:%Y-%m-%dT%H:%M:%S.%f}"),
        is_filtered=trace_filter != TraceFilter(use_effective_time=True),
        verdicts=_VERDICTS,
        names=store.run_operation(aggregates.list_names),
        rule_ids=read_rule_ids(context),
    )


def show_trace(context: PageContext) -> Response:
    """Render a trace with its stored results, or with those of the backtest in `draft`."""
    trace, results = _read_requested_trace(context)
    draft = context.ui_state.get_draft(context.get_text("draft"))
    if draft_results := draft and draft.preview.example_results.get(trace.trace_id):
        results = draft_results
    timeline_builder = TimelineBuilder(trace, results)
    incident_filter = IncidentFilter(trace_ids=(trace.trace_id,))
    incidents = context.store.run_operation(list_incidents, incident_filter)
    return context.render_page(
        "trace.html",
        trace=trace,
        results=sorted(results, key=lambda result: _VERDICT_ORDER.index(result.verdict)),
        incidents={} if draft_results else {incident.rule: incident for incident in incidents},
        shows_draft=bool(draft_results),
        timeline=timeline_builder.build_page(context.get_page_number(), context.get_text("find")),
        find_page_number=timeline_builder.find_page_number,
        conversation=load_conversation(context, trace, results),
        remediations={gap: get_remediation(trace, gap) for gap in trace.gaps},
    )


def show_step_text(context: PageContext) -> Response:
    """Return one complete step as plain text, since the trace page truncates long values."""
    trace, _ = _read_requested_trace(context)
    requested_kind = context.get_path_parameter("kind")
    number = int(context.get_path_parameter("number"))
    kind = next((kind for kind in STEP_COLUMNS if kind == requested_kind), None)
    step = kind and _find_step(trace, StepRef(kind, number))
    if not step:
        raise NotFoundError(f"trace {trace.trace_id} has no {requested_kind} step {number}")
    fields = msgspec.to_builtins(msgspec.structs.replace(step, text=None, arrived=0.0))
    text = f"{format_json(fields)}\n\n{unescape_json(step.text or '')}\n"
    return PlainTextResponse(text.encode(errors="backslashreplace"))


def load_conversation(
    context: PageContext, trace: Trajectory, results: Sequence[Result]
) -> Conversation | None:
    """Return the turns just before `trace`, and earlier ones with a step that `results` refer to.

    Returns `None` if the session of `trace` has no other trace.
    """
    if trace.session_id is None:
        return None
    other_services = _find_other_services(context, trace)
    trace_ids = context.store.run_operation(
        aggregates.find_conversation,
        trace.service,
        trace.environment,
        trace.session_id,
        other_services,
    )
    if trace.trace_id not in trace_ids or len(trace_ids) == 1:
        return None
    index = trace_ids.index(trace.trace_id)
    related_refs = [ref for result in results for ref in result.related if ref.trace_id]
    related_trace_ids = {ref.trace_id for ref in related_refs[:_MAX_EARLIER_TURNS]}
    turn_number_by_id = {
        trace_id: number
        for number, trace_id in enumerate(trace_ids[:index], 1)
        if number > index - _MAX_EARLIER_TURNS or trace_id in related_trace_ids
    }
    earlier_turns = []
    for stored_trace in context.store.run_operation(read_traces, list(turn_number_by_id)):
        turn_trace, _ = stored_trace.decode_evaluated_trace()
        refs = dict.fromkeys(ref for ref in related_refs if ref.trace_id == turn_trace.trace_id)
        steps = [(ref.number, step) for ref in refs if (step := _find_step(turn_trace, ref))]
        earlier_turns.append(Turn(turn_number_by_id[turn_trace.trace_id], turn_trace, steps))
    next_trace_id = next(iter(trace_ids[index + 1 :]), None)
    return Conversation(
        earlier_turns, index + 1, len(trace_ids), next_trace_id, bool(other_services)
    )


def _find_other_services(context: PageContext, trace: Trajectory) -> tuple[str | None, ...]:
    """Return the other services in the system of `trace` that have a turn of its conversation."""
    if not (document := context.store.run_operation(read_ruleset)).get("systems"):
        return ()
    systems = compile_stored_document(document).systems
    return tuple(
        source.service
        for source in context.store.run_operation(list_conversation_sources, trace.session_id or "")
        if source.service != trace.service
        and systems.build_key(source.service, source.environment, trace.session_id)
        == systems.get_key(trace, "session")
    )


def _read_requested_trace(context: PageContext) -> tuple[Trajectory, list[Result]]:
    stored_trace = context.store.run_operation(read_trace, context.get_path_parameter("id"))
    return stored_trace.decode_evaluated_trace()


def _find_step(trace: Trajectory, ref: StepRef) -> Step | None:
    steps = trace.get_steps(ref.kind)
    return steps[ref.number - 1] if 0 < ref.number <= len(steps) else None
