"""The operations that use a running collector.

A daemon's clients import this module, so it must not import DuckDB or the rest of the collector.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, Literal

import msgspec

from spanwarden.errors import InputError
from spanwarden.storage.operations import (
    ErasureSelection,
    FanOutResults,
    OperationContext,
    load_registered_operations,
    operation,
)
from spanwarden.storage.queries.erasure import find_traces_to_erase, list_remaining_copies
from spanwarden.storage.queries.mutes import erase_user_mutes
from spanwarden.storage.queries.rulesets import has_ruleset
from spanwarden.storage.queries.status import StoreStatus, read_store_status, sum_statuses
from spanwarden.traces.model import UncorrelatedEvents


class ErasureResult(msgspec.Struct, omit_defaults=True):
    traces: list[str]
    remaining_copies: list[str] = msgspec.field(name="unreachable")
    """The locations that may still hold a copy of the traces."""
    guard_events: int = 0
    quarantined_files: list[str] = []
    """The files in `set-aside/` that are changed or deleted."""
    unreadable_files: list[str] = []
    """The files in `set-aside/` that cannot be searched, and are kept because nothing matched."""


def load_operations() -> dict[str, Callable[..., Any]]:
    """Return all operations by name: those of this module and those of `storage.queries`."""
    return load_registered_operations()


@operation("status", merge=sum_statuses, takes_context=True)
def get_status(context: OperationContext) -> StoreStatus:
    """Return the counts of stored spans, traces and incidents, and of pending spans."""
    if context.collector is None:
        return read_store_status(context.store)
    return read_store_status(context.store, context.collector.count_pending_records())


def _concatenate_events(
    fan_out: FanOutResults[list[UncorrelatedEvents]],
) -> list[UncorrelatedEvents]:
    return list(chain.from_iterable(fan_out.results))


@operation("rejected_events", merge=_concatenate_events, takes_context=True)
def list_rejected_events(context: OperationContext) -> list[UncorrelatedEvents]:
    """Return the tool events without a trace id that the running collector has rejected."""
    return context.collector.list_rejected_events() if context.collector else []


@operation("import_request", wire_names={"ruleset_version": "ruleset"}, takes_context=True)
def import_request(
    context: OperationContext,
    signal: Literal["traces", "logs"],
    payload: bytes,
    ruleset_version: str,
) -> list[str]:
    """Ingest the OTLP protobuf request `payload` without alerts, and return its trace ids.

    The traces are evaluated with the saved rule set that has the requested version.
    """
    if not has_ruleset(context.store, ruleset_version):
        raise InputError(f"the store has no rules of version {ruleset_version!r}")
    return context.require_collector().import_request(signal, payload, ruleset_version)


@operation("flush", takes_context=True)
def flush_collector(context: OperationContext) -> None:
    """Wait until all spans acknowledged so far can be queried."""
    context.require_collector().flush()


@operation("forget", takes_context=True)
def erase_trace_data(
    context: OperationContext,
    trace_ids: list[str],
    session_ids: list[str],
    user_ids: list[str],
    dry_run: bool,
) -> ErasureResult:
    """Erase the traces of `trace_ids`, `session_ids` and `user_ids`, with incidents and raw spans.

    All traces of a user's sessions are erased, except those that have another user id.
    """
    collector = context.require_collector()
    collector.flush()
    selected_ids = find_traces_to_erase(context.store, trace_ids, session_ids, user_ids)
    selection = ErasureSelection(
        [*trace_ids, *selected_ids], session_ids, user_ids, bool(selected_ids)
    )
    quarantined = collector.erase_quarantined_data(selection, dry_run)
    if quarantined.trace_ids:
        selected_ids = find_traces_to_erase(
            context.store, [*selected_ids, *quarantined.trace_ids], [], []
        )
    remaining_copies = list_remaining_copies(context.store, selected_ids)
    event_count = collector.erase_guard_history(trace_ids, session_ids, user_ids, dry_run)
    if not dry_run:
        # Also with no match: an earlier attempt may have stopped before its last step.
        collector.erase_traces(selected_ids)
        erase_user_mutes(context.store, user_ids)
    return ErasureResult(
        selected_ids,
        remaining_copies,
        event_count,
        quarantined.paths,
        list(quarantined.unreadable_paths),
    )
