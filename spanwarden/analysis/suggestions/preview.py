"""Suggestions for the latest stored traces, mined in a child process for the rules page.

The child reads a `SuggestionRequest` from stdin and writes a `SuggestionPreview` to stdout.
"""

import os
import sys
from pathlib import Path

import msgspec

from spanwarden.analysis.backtest_subprocess import limit_trace_filter, run_module
from spanwarden.analysis.history import stream_stored_sessions
from spanwarden.analysis.suggestions.report import SuggestionReport, suggest_rules
from spanwarden.analysis.suggestions.runs import RunSampler
from spanwarden.errors import InputError
from spanwarden.rules.loading.loader import compile_document
from spanwarden.rules.tasks import TraceExpression
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.rulesets import read_ruleset
from spanwarden.storage.queries.traces import TraceFilter

_MAX_TRACES = 5000
_TIMEOUT_SECONDS = 60
# `scope: session` makes the store return each selected trace's whole conversation.
_SESSION_RULES = {"rules": [{"id": "sessions", "scope": "session", "limit": "*", "max": 1}]}


class SuggestionRequest(msgspec.Struct):
    data_directory: str
    trace_filter: TraceFilter
    success_source: str | None = None


class SuggestionPreview(msgspec.Struct):
    report: SuggestionReport | None = None
    error: str | None = None


def suggest_in_subprocess(request: SuggestionRequest) -> SuggestionPreview:
    try:
        output = run_module(__name__, request, _TIMEOUT_SECONDS, "doctor --write-rules")
    except InputError as error:
        return SuggestionPreview(error=str(error))
    return msgspec.json.decode(output, type=SuggestionPreview)


def _suggest_for_store(request: SuggestionRequest) -> SuggestionReport:
    source = request.success_source
    success = TraceExpression(source, is_condition=True) if source else None
    with connect_to_store(Path(request.data_directory)) as store:
        ruleset = compile_document(store.run_operation(read_ruleset))
        sampler = RunSampler(ruleset, success)
        trace_filter = limit_trace_filter(store, request.trace_filter, _MAX_TRACES)
        session_rules = compile_document(_SESSION_RULES)
        for session in stream_stored_sessions(store, trace_filter, ruleset=session_rules):
            for trace in session:
                if trace.trajectory.is_agent:
                    sampler.add_trajectory(ruleset.overrides.apply_to_trajectory(trace.trajectory))
    return suggest_rules(sampler)


def main() -> None:
    os.nice(5)
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=SuggestionRequest)
    try:
        preview = SuggestionPreview(_suggest_for_store(request))
    except InputError as error:
        preview = SuggestionPreview(error=str(error))
    sys.stdout.buffer.write(msgspec.json.encode(preview))


if __name__ == "__main__":
    main()
