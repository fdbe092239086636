"""Runs a backtest on a store, or on archives with or without Ray."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spanwarden.analysis.backtest import BacktestSummary, apply_success_condition, run_backtest
from spanwarden.analysis.history import stream_sessions_for_rules
from spanwarden.errors import InputError
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.traces import TraceFilter
from spanwarden.util.runtime import configure_gc

if TYPE_CHECKING:
    from spanwarden.traces.dialects.mapping_settings import SpanMapping


class BacktestSource(NamedTuple):
    """The archives at `archive_urls`, or else the store at `url` or in `data_directory`."""

    data_directory: Path
    url: str | None
    archive_urls: Sequence[str]
    ray_address: str | None


def backtest_source(
    source: BacktestSource,
    ruleset: RuleSet,
    trace_filter: TraceFilter,
    load_mapping: Callable[[], SpanMapping | None],
    *,
    example_limit: int,
    reread: bool,
    success_source: str | None,
) -> BacktestSummary:
    """Evaluate `ruleset` on the traces of `source` that match `trace_filter`.

    With `reread`, trajectories are assembled again from the original spans. `success_source` is
    the expression for `apply_success_condition`.
    """
    if source.ray_address is not None and not source.archive_urls:
        raise InputError("--ray requires --archive")
    if source.archive_urls and source.url:
        raise InputError("--archive and --url are mutually exclusive")
    if success_source:
        ruleset = apply_success_condition(ruleset, success_source)
    if not source.archive_urls:
        with connect_to_store(source.data_directory, source.url) as store:
            configure_gc()
            sessions = stream_sessions_for_rules(
                store, trace_filter, ruleset, load_mapping, reread_spans=reread
            )
            return run_backtest(sessions, ruleset, example_limit)

    from spanwarden.analysis.distributed.archive_reader import BacktestQuery
    from spanwarden.analysis.distributed.backtest import backtest_archives
    from spanwarden.analysis.distributed.executors import create_executor
    from spanwarden.archive.filesystem import ArchiveFileSystem

    query = BacktestQuery(ruleset.document, trace_filter, example_limit, load_mapping(), reread)
    archives = list(map(ArchiveFileSystem, source.archive_urls))
    with create_executor(source.ray_address) as executor:
        configure_gc()
        return backtest_archives(archives, query, executor)
