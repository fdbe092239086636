"""The registry of operations: functions that run on a store, locally or through a daemon."""

import functools
import importlib
import inspect
import pkgutil
import typing
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, Protocol

import msgspec

from spanwarden.errors import InputError

if TYPE_CHECKING:
    from spanwarden.storage.database import Store
    from spanwarden.traces.model import UncorrelatedEvents
    from spanwarden.traces.otlp.protobuf import Signal

type OperationFunction[**P, R] = (
    Callable[Concatenate[Store, P], R] | Callable[Concatenate[OperationContext, P], R]
)
type MergeFunction = Callable[[FanOutResults[Any]], Any]


class ErasureSelection(NamedTuple):
    trace_ids: list[str]
    session_ids: list[str]
    user_ids: list[str]
    has_stored_traces: bool


class QuarantineErasure(NamedTuple):
    paths: list[str]
    """The quarantined files that are changed or deleted."""
    trace_ids: list[str]
    """The traces that a quarantined span links to a selected session or user."""
    unreadable_paths: Sequence[str] = ()
    """The files that may hold the selected data, and are kept because nothing matched."""


class CollectorControl(Protocol):
    """The requests that an operation can make of a running collector."""

    def count_pending_records(self) -> int: ...

    def list_rejected_events(self) -> list[UncorrelatedEvents]: ...

    def import_request(self, signal: Signal, payload: bytes, ruleset: str, /) -> list[str]: ...

    def flush(self) -> None: ...

    def erase_guard_history(
        self, trace_ids: list[str], session_ids: list[str], user_ids: list[str], dry_run: bool, /
    ) -> int: ...

    def erase_quarantined_data(
        self, selection: ErasureSelection, dry_run: bool, /
    ) -> QuarantineErasure: ...

    def erase_traces(self, trace_ids: Collection[str], /) -> None: ...


@dataclass(frozen=True)
class OperationContext:
    """A store and, if this process runs one on it, the collector."""

    store: Store
    collector: CollectorControl | None = None

    def require_collector(self) -> CollectorControl:
        if self.collector is None:
            raise InputError(f"no collector is running on {self.store.data_directory}")
        return self.collector


@dataclass(frozen=True)
class FanOutResults[R]:
    """The input of a merge function: the results of one operation on several daemons."""

    results: list[R]
    arguments: Mapping[str, Any]
    """The arguments that the caller passed, by Python parameter name."""
    run_operation: Callable[..., Any]
    """Runs a follow-up operation on all daemons."""


class OperationSpec(NamedTuple):
    name: str
    merge: MergeFunction | None
    wire_names: Mapping[str, str]
    takes_context: bool


class OperationSignature(NamedTuple):
    arguments_type: type[msgspec.Struct]
    result_type: Any


_SPECS_BY_FUNCTION: dict[Callable[..., Any], OperationSpec] = {}


def operation[Function: Callable[..., Any]](
    name: str,
    *,
    merge: MergeFunction | None = None,
    wire_names: Mapping[str, str] | None = None,
    takes_context: bool = False,
) -> Callable[[Function], Function]:
    """Register the decorated function as `POST /api/<name>`.

    Its first parameter is the `Store`, or an `OperationContext` if `takes_context` is true. Its
    other parameters and its result must have types that msgspec decodes from JSON. Import `Store`
    only for type checking, so that a daemon's clients never load DuckDB.

    `name` and the argument names are released; `wire_names` maps a Python parameter to its
    argument name where they differ. `merge` combines the results of several daemons; without it,
    the operation accepts only one daemon.
    """

    def register_function(function: Function) -> Function:
        if any(spec.name == name for spec in _SPECS_BY_FUNCTION.values()):
            raise ValueError(f"duplicate operation name {name!r}")
        _SPECS_BY_FUNCTION[function] = OperationSpec(name, merge, wire_names or {}, takes_context)
        return function

    return register_function


def select_first_result[R](fan_out: FanOutResults[R]) -> R:
    return fan_out.results[0]


def concatenate_unique(fan_out: FanOutResults[list[str]]) -> list[str]:
    """Concatenate the lists in `fan_out.results`, and keep the first of any duplicates."""
    return list(dict.fromkeys(item for items in fan_out.results for item in items))


def get_operation_spec(function: Callable[..., Any]) -> OperationSpec:
    return _SPECS_BY_FUNCTION[function]


def get_operation_name(function: Callable[..., Any]) -> str:
    return _SPECS_BY_FUNCTION[function].name


def load_registered_operations() -> dict[str, Callable[..., Any]]:
    """Import all modules of `storage.queries`, and return the registered functions by name."""
    package = importlib.import_module("spanwarden.storage.queries")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return {spec.name: function for function, spec in _SPECS_BY_FUNCTION.items()}


@functools.cache
def get_operation_signature(function: Callable[..., Any]) -> OperationSignature:
    """Return the types of the JSON request and response of the operation `function`."""
    spec = get_operation_spec(function)
    type_hints = typing.get_type_hints(
        function, localns={"Store": object}, include_extras=True, format=Format.FORWARDREF
    )
    _store, *parameters = inspect.signature(
        function, annotation_format=Format.STRING
    ).parameters.values()
    fields = [
        (
            parameter.name,
            type_hints[parameter.name],
            msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in parameters
    ]
    arguments_type = msgspec.defstruct(
        spec.name.title().replace("_", "") + "Arguments",
        fields,
        rename=spec.wire_names,
        kw_only=True,
        forbid_unknown_fields=True,
    )
    return OperationSignature(arguments_type, type_hints["return"])


def bind_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `args` and `kwargs` of a call to the operation `function`, by parameter name."""
    parameter_names = get_operation_signature(function).arguments_type.__struct_fields__
    return {**dict(zip(parameter_names, args, strict=False)), **kwargs}
