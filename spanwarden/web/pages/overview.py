"""View of the overview page: open incidents, rule health and task statistics."""

import shlex
from collections import Counter

import msgspec
from starlette.responses import Response

from spanwarden.analysis.run_statistics import RunSample, RunStatistics, summarize_runs
from spanwarden.collector.operations import get_status
from spanwarden.rules.loading.loader import compile_document
from spanwarden.rules.tasks import TaskOutcome
from spanwarden.storage.queries import aggregates
from spanwarden.storage.queries.incidents import IncidentFilter
from spanwarden.storage.queries.rulesets import read_ruleset
from spanwarden.storage.queries.traces import TraceFilter, find_traces
from spanwarden.web.pages.context import PageContext
from spanwarden.web.pages.rule_health import load_rule_health
from spanwarden.web.pages.time_range import PERIOD_SECONDS, build_outcome_chart, select_period

_MAX_TASK_RUNS = 1000
_MAX_ENVIRONMENTS = 4
_MAX_VIOLATED_RULES = 8

_decode_outcomes = msgspec.json.Decoder(list[TaskOutcome]).decode


def show_overview(context: PageContext) -> Response:
    """Render the overview, or setup instructions if the store has no agent trace."""
    store, period = context.store, select_period(context)
    if not period.extent.traces and not store.run_operation(find_traces, TraceFilter(), 1):
        return context.render_page(
            "connect.html",
            otlp_urls=context.otlp_urls,
            data_directory=shlex.quote(str(store.store.data_directory.resolve())),
            status=store.run_operation(get_status),
        )
    trace_filter, ruleset = period.trace_filter, compile_document(store.run_operation(read_ruleset))
    open_incident_filter = IncidentFilter(
        states=("open",), service=trace_filter.service, environment=trace_filter.environment
    )
    denial_filter = msgspec.structs.replace(
        open_incident_filter, states=("blocked",), since=trace_filter.since
    )
    sources = store.run_operation(aggregates.count_verdicts_by_source, trace_filter)
    totals = aggregates.sum_by_environment(sources)
    rule_health = load_rule_health(store, ruleset.rules, trace_filter, sources)
    fail_counts = Counter[str]()
    for total in totals:
        fail_counts.update({rule: counts.get("fail", 0) for rule, counts in total.rules.items()})
    all_time_filter = msgspec.structs.replace(trace_filter, since=None)
    unknown_rules = [health for health in rule_health if health.unknown_ratio]
    unknown_rules.sort(key=lambda health: -health.unknown_ratio)
    return context.render_page(
        "overview.html",
        period=period,
        periods=PERIOD_SECONDS,
        names=store.run_operation(aggregates.list_names),
        impacts=store.run_operation(aggregates.get_incident_impact, open_incident_filter),
        denial_count=sum(store.run_operation(aggregates.count_incidents, denial_filter).values()),
        has_rules=bool(ruleset.rules),
        totals=totals,
        environments=sorted(totals, key=_rank_environment)[:_MAX_ENVIRONMENTS],
        all_time_count=store.run_operation(aggregates.get_trace_time_range, all_time_filter).traces,
        violated_rules=[rule_id for rule_id, count in fail_counts.most_common() if count],
        max_violated_rules=_MAX_VIOLATED_RULES,
        unknown_rules=unknown_rules,
        chart=build_outcome_chart(context, period),
        tasks={task.id: _summarize_task(context, task.id, trace_filter) for task in ruleset.tasks},
        max_task_runs=_MAX_TASK_RUNS,
    )


def _rank_environment(counts: aggregates.VerdictCounts) -> tuple[bool, bool]:
    """Return a sort key that orders production first and staging second."""
    name = (counts.environment or "").lower()
    return not name.startswith("prod"), not name.startswith("stag")


def _summarize_task(context: PageContext, task_id: str, trace_filter: TraceFilter) -> RunStatistics:
    encoded_outcomes = context.store.run_operation(
        aggregates.list_latest_task_outcomes, task_id, trace_filter, _MAX_TASK_RUNS
    )
    outcomes = (outcome for text in encoded_outcomes for outcome in _decode_outcomes(text))
    return summarize_runs(RunSample((), outcome) for outcome in outcomes if outcome.task == task_id)
