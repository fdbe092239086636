"""Exports settled verdicts as OTLP log events."""

from collections import defaultdict
from functools import lru_cache
from http import HTTPStatus
from itertools import batched
from typing import NamedTuple
from urllib.parse import urlsplit

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, LogRecord
from pydantic import SecretStr

from spanwarden.collector.delivery.endpoint import DeliveryError, Endpoint
from spanwarden.collector.delivery.messages import truncate_name
from spanwarden.rules.results import Result, Verdict
from spanwarden.storage.database import Store
from spanwarden.storage.queries import outbox
from spanwarden.traces.model import Trajectory
from spanwarden.traces.otlp.protobuf import VERDICT_SCOPE_NAME

_EVENT_NAME = "gen_ai.evaluation.result"
_SCORE_BY_VERDICT = {"pass": 1.0, "fail": 0.0}
_MAX_REQUEST_EVENTS = 1000
_MAX_CACHED_VERDICTS = 100_000


class _Event(NamedTuple):
    trace: Trajectory
    result: Result
    received_at: float


def build_logs_url(url: SecretStr) -> SecretStr:
    """Return `url` with the OTLP path for logs, unless it already has it."""
    parts = urlsplit(url.get_secret_value())
    path = parts.path.rstrip("/").removesuffix("/v1/logs") + "/v1/logs"
    return SecretStr(parts._replace(path=path).geturl())


class VerdictExporter:
    """Exports the rows after the registered position. `base_url` is that of the pages."""

    def __init__(self, store: Store, endpoint: Endpoint, base_url: str) -> None:
        self._store = store
        self._endpoint = endpoint
        self._base_url = base_url
        self._exported_verdicts: dict[str, Verdict] = {}
        """The latest verdicts by trace and rule, since a late span rewrites a trace's whole row."""

    def deliver_batch(self) -> bool:
        """Export one page of rows. Return whether there was one."""
        if (page := outbox.read_verdict_page(self._store)) is None:
            return False
        events = []
        for stored_trace in page.traces:
            trace, results = stored_trace.decode_trajectory(), stored_trace.decode_results()
            events += [_Event(trace, result, stored_trace.received_at) for result in results]
        for batch in batched(filter(self._is_changed, events), _MAX_REQUEST_EVENTS, strict=False):
            try:
                self._endpoint.post_body(self._encode_request(batch))
            except DeliveryError as error:
                if error.status == HTTPStatus.BAD_REQUEST:  # OTLP forbids retrying this status.
                    self._cache_verdicts(batch)
                raise
            self._cache_verdicts(batch)
        outbox.save_exported_position(self._store, page.last_position)
        self._trim_cache()
        return True

    def _is_changed(self, event: _Event) -> bool:
        """Return whether `event` is final and differs from the last exported verdict."""
        previous_verdict = self._exported_verdicts.get(_build_cache_key(event), "not_triggered")
        return not event.result.waiting and event.result.verdict != previous_verdict

    def _cache_verdicts(self, events: tuple[_Event, ...]) -> None:
        self._exported_verdicts |= {_build_cache_key(item): item.result.verdict for item in events}

    def _trim_cache(self) -> None:
        if len(self._exported_verdicts) > _MAX_CACHED_VERDICTS:
            items = list(self._exported_verdicts.items())
            self._exported_verdicts = dict(items[-_MAX_CACHED_VERDICTS // 2 :])

    def _encode_request(self, events: tuple[_Event, ...]) -> bytes:
        events_by_source = defaultdict(list)
        for event in events:
            events_by_source[event.trace.service, event.trace.environment].append(event)
        request = ExportLogsServiceRequest()
        for (service, environment), source_events in events_by_source.items():
            resource_logs = request.resource_logs.add()
            resource = {"service.name": service, "deployment.environment.name": environment}
            resource_logs.resource.attributes.extend(
                _build_attributes({key: truncate_name(name) for key, name in resource.items()})
            )
            scope_logs = resource_logs.scope_logs.add(scope={"name": VERDICT_SCOPE_NAME})
            for event in source_events:
                self._fill_record(scope_logs.log_records.add(), event)
        return request.SerializeToString()

    def _fill_record(self, record: LogRecord, event: _Event) -> None:
        trace, result, received_at = event
        record.CopyFrom(
            _build_template(result.rule, result.verdict, result.severity, result.shadow)
        )
        record.time_unix_nano = int(received_at * 1e9)
        record.trace_id = bytes.fromhex(trace.trace_id)
        record.span_id = bytes.fromhex(_find_span_id(trace, result))
        record.attributes[-1].value.string_value = f"{self._base_url}/traces/{trace.trace_id}"


@lru_cache(maxsize=4096)
def _build_template(rule_id: str, verdict: Verdict, severity: str, is_shadow: bool) -> LogRecord:
    """Return the fields that do not depend on the trace. The last attribute is for its URL."""
    attributes: dict[str, str | float | None] = {
        "event.name": _EVENT_NAME,
        "gen_ai.evaluation.name": rule_id,
        "gen_ai.evaluation.score.label": verdict,
        "gen_ai.evaluation.score.value": _SCORE_BY_VERDICT.get(verdict),
        "spanwarden.severity": severity,
        "spanwarden.shadow": is_shadow,
        "spanwarden.url": "",
    }
    return LogRecord(
        severity_number=SEVERITY_NUMBER_INFO,
        event_name=_EVENT_NAME,
        attributes=_build_attributes(attributes),
    )


def _find_span_id(trace: Trajectory, result: Result) -> str:
    """Return the span of the step that `result` cites, or else of the last answer or call."""
    steps = [*trace.answers[-1:], *trace.model_calls[-1:], *trace.calls[-1:]]
    if (cited := result.step) and cited.trace_id is None:
        steps[:0] = trace.get_steps(cited.kind)[cited.number - 1 : cited.number]
    return next((step.span_id for step in steps if len(step.span_id or "") == 16), None) or ""


def _build_cache_key(event: _Event) -> str:
    return f"{event.trace.trace_id}/{event.result.rule}"


def _build_attributes(values: dict[str, str | float | None]) -> list[KeyValue]:
    """Return the OTLP attributes for the `values` that are not `None`."""
    return [
        KeyValue(key=key, value=_build_value(value))
        for key, value in values.items()
        if value is not None
    ]


def _build_value(value: str | float) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value)
    return AnyValue(bool_value=value) if isinstance(value, bool) else AnyValue(double_value=value)
