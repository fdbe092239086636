"""One iterator of evaluated traces, from trace files or from a store."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from spanwarden.analysis.history import (
    reevaluate_session,
    stream_sessions_for_rules,
    stream_stored_sessions,
)
from spanwarden.collector.operations import list_rejected_events
from spanwarden.errors import NotFoundError
from spanwarden.rules.evaluation.batch import evaluate_trajectories
from spanwarden.rules.expressions.patterns import GlobSet
from spanwarden.rules.loading.loader import compile_document
from spanwarden.rules.results import Result
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.rulesets import read_ruleset
from spanwarden.storage.queries.traces import TraceFilter
from spanwarden.traces.model import ExtractionOptions, Trajectory, UncorrelatedEvents
from spanwarden.util.runtime import configure_gc

if TYPE_CHECKING:
    from spanwarden.traces.dialects.mapping_settings import SpanMapping


class TraceWithResults(NamedTuple):
    trajectory: Trajectory
    results: list[Result]
    ruleset: RuleSet
    """The rule set that produced `results`."""


class TraceSource(Protocol):
    def load_current_rules(self) -> RuleSet:
        """Return the source's latest rule set, or an empty one if it has none."""

    def list_rejected_events(self) -> list[UncorrelatedEvents]:
        """Return the tool events that the source's daemon rejected."""

    def read_traces(
        self, ruleset: RuleSet | None, trace_filter: TraceFilter
    ) -> Iterator[TraceWithResults]:
        """Yield the traces that match `trace_filter`, evaluated against `ruleset`.

        If `ruleset` is `None`, a stored trace keeps its original rule set and results.
        """


class FileTraceSource:
    """A `TraceSource` over the trajectories that `read_trajectories` parses from files."""

    def __init__(
        self, read_trajectories: Callable[[ExtractionOptions], Iterator[Trajectory]]
    ) -> None:
        self._read_trajectories = read_trajectories

    def load_current_rules(self) -> RuleSet:
        return _create_empty_ruleset()

    def list_rejected_events(self) -> list[UncorrelatedEvents]:
        return []  # in a file, they are read errors

    def read_traces(
        self, ruleset: RuleSet | None, trace_filter: TraceFilter
    ) -> Iterator[TraceWithResults]:
        ruleset = ruleset or self.load_current_rules()
        trajectories = self._read_trajectories(ruleset.extraction_options)
        is_match = _compile_filter(trace_filter)
        for trajectory, results in evaluate_trajectories(trajectories, ruleset):
            if is_match(trajectory):
                yield TraceWithResults(trajectory, results, ruleset)


class StoreTraceSource:
    """A `TraceSource` over the daemon at `url`, or else the store in `data_directory`."""

    def __init__(
        self, data_directory: Path, url: str | None, load_mapping: Callable[[], SpanMapping | None]
    ) -> None:
        self._connect = functools.partial(connect_to_store, data_directory, url)
        self._load_mapping = load_mapping

    def load_current_rules(self) -> RuleSet:
        with self._connect() as store, suppress(NotFoundError):
            return compile_document(store.run_operation(read_ruleset))
        return _create_empty_ruleset()

    def list_rejected_events(self) -> list[UncorrelatedEvents]:
        with self._connect() as store:
            return store.run_operation(list_rejected_events)

    def read_traces(
        self, ruleset: RuleSet | None, trace_filter: TraceFilter
    ) -> Iterator[TraceWithResults]:
        with self._connect() as store:
            configure_gc()
            if ruleset is None:

                @functools.cache
                def load_ruleset(version: str) -> RuleSet:
                    return compile_document(store.run_operation(read_ruleset, version))

                for (trace,) in stream_stored_sessions(store, trace_filter):
                    stored_ruleset = load_ruleset(trace.ruleset_version)
                    yield TraceWithResults(trace.trajectory, trace.results, stored_ruleset)
                return
            for session in stream_sessions_for_rules(
                store, trace_filter, ruleset, self._load_mapping, include_all_steps=True
            ):
                session_results = reevaluate_session(session, ruleset)
                for trace, results in zip(session, session_results, strict=True):
                    if trace.is_selected:
                        yield TraceWithResults(trace.trajectory, results, ruleset)


def _create_empty_ruleset() -> RuleSet:
    return compile_document({"rules": []})


def _compile_filter(trace_filter: TraceFilter) -> Callable[[Trajectory], bool]:
    """Return a predicate for the service, environment and time range of `trace_filter`."""
    services = GlobSet([trace_filter.service or "*"])
    environments = GlobSet([trace_filter.environment or "*"])
    since_ns = trace_filter.since.timestamp() * 1e9 if trace_filter.since else -math.inf
    until_ns = trace_filter.until.timestamp() * 1e9 if trace_filter.until else math.inf
    return lambda trajectory: (
        services.matches_by_name[trajectory.service]
        and environments.matches_by_name[trajectory.environment]
        and since_ns <= trajectory.run.start < until_ns
    )
