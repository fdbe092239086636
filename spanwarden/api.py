"""The public Python API, which checks spans, messages or proposed calls in process."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from spanwarden.errors import InputError
from spanwarden.rules.evaluation.batch import evaluate_trajectories
from spanwarden.rules.guard.events import Decision
from spanwarden.rules.guard.in_process import GuardSession, InProcessGuard
from spanwarden.rules.loading import loader
from spanwarden.rules.results import Result, Verdict
from spanwarden.rules.ruleset import RuleSet
from spanwarden.rules.trace_record import build_trace_record
from spanwarden.traces.files.transcripts import to_otlp_request
from spanwarden.traces.grouping import assemble_trajectories
from spanwarden.traces.model import Trajectory
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from spanwarden.traces.uncorrelated_events import find_uncorrelated_events

if TYPE_CHECKING:
    from opentelemetry.sdk.logs import ReadableLogRecord
    from opentelemetry.sdk.trace import ReadableSpan

# Aliases are evaluated lazily. A framework may pin an SDK that lacks `opentelemetry.sdk.logs`.
type SpanSource = Iterable[ReadableSpan] | bytes
type LogSource = Iterable[ReadableLogRecord] | bytes

__all__ = [
    "Decision",
    "Guard",
    "GuardSession",
    "InputError",
    "Report",
    "RuleSet",
    "check_messages",
    "check_spans",
    "load_rules",
]

type RuleSource = RuleSet | str | PathLike[str] | Mapping[str, Any]

_NO_AGENT_MESSAGE = "no agent step was found, so nothing was checked"


@dataclass(frozen=True, repr=False)
class Report:
    """The results of a check. It is truthy if `spanwarden check` would exit with status 0."""

    checked: Sequence[tuple[Trajectory, list[Result]]]
    strict: bool = False

    @property
    def results(self) -> list[Result]:
        return [result for _, results in self.checked for result in results]

    @property
    def records(self) -> list[dict[str, Any]]:
        """One record per trace, as `check --format json` prints it."""
        return [build_trace_record(trace, results) for trace, results in self.checked]

    @property
    def problems(self) -> list[str]:
        """One message per reason that the check failed; empty if it passed."""
        if not any(trace.is_agent for trace, _ in self.checked):
            return [_NO_AGENT_MESSAGE]
        blocking = (result for result in self.results if result.is_blocking(strict=self.strict))
        return [f"{result.rule}: {result.verdict}: {result.message}" for result in blocking]

    def verdicts(self, rule: str) -> list[Verdict]:
        """Return the verdict of `rule` on each agent trace. Raise `KeyError` if there is none."""
        if not (verdicts := [result.verdict for result in self.results if result.rule == rule]):
            raise KeyError(rule)
        return verdicts

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return f"<Report: {'; '.join(self.problems) or 'passed'}>"


class Guard(InProcessGuard):
    """Decides tool calls before they run, by the `rules` in `mode: block`."""

    def __init__(self, rules: RuleSource, *, max_sessions: int = 100_000) -> None:
        super().__init__(load_rules(rules), max_sessions)


def load_rules(source: RuleSource) -> RuleSet:
    """Return the rules in `source`: a rule file, a directory of them, or a file's data."""
    if isinstance(source, RuleSet):
        return source
    if isinstance(source, Mapping):
        return loader.compile_document(dict(source))
    return loader.load_rules(Path(source))


def check_spans(
    spans: SpanSource,
    rules: RuleSource,
    *,
    logs: LogSource = (),
    strict: bool = False,
) -> Report:
    """Evaluate `rules` on `spans` and `logs`: finished SDK objects or OTLP protobuf requests.

    With `strict`, a warning also fails the report.
    """
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

    if not isinstance(spans, bytes):
        spans = encode_spans(list(spans)).SerializeToString()
    log_request = logs if isinstance(logs, bytes) else encode_logs([*logs]).SerializeToString()
    return _check_requests({"traces": spans, "logs": log_request}, rules, strict)


def check_messages(
    messages: list[Any] | dict[str, Any], rules: RuleSource, *, strict: bool = False
) -> Report:
    """Evaluate `rules` on OpenAI or Anthropic `messages`, or on a mapping with a `messages` key.

    With `strict`, a warning also fails the report.
    """
    transcript = to_jsonable_python(messages, exclude_none=True, fallback=_reject_value)
    return _check_requests({"traces": to_otlp_request(transcript)}, rules, strict)


def _reject_value(value: object) -> None:
    raise InputError(
        f"not a transcript: `messages` contains a value of type {type(value).__name__}"
    )


def _check_requests(requests: dict[otlp.Signal, bytes], source: RuleSource, strict: bool) -> Report:
    rules = load_rules(source)
    batches = [(body, otlp.decode_request(signal, body)) for signal, body in requests.items()]
    if rejected_count := sum(batch.rejected_count for _, batch in batches):
        raise InputError(f"{rejected_count} of the spans have no valid trace id or span id")
    for _, batch in batches:
        if events := find_uncorrelated_events(batch):
            raise InputError(events[0].describe_rejection())
    trajectories = assemble_trajectories(batches, TraceReader(options=rules.extraction_options))
    return Report(list(evaluate_trajectories(trajectories, rules)), strict)
