"""Construction of the case for a violation group, and verification that it reproduces."""

import functools
import itertools
import json
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from spanwarden.errors import InputError
from spanwarden.generation.borrowing import TraceFinder
from spanwarden.generation.control_turn import derive_control_turn
from spanwarden.generation.criteria import derive_criteria
from spanwarden.generation.stubs import DerivedStub, TraceViolation, derive_stubs
from spanwarden.generation.turns import TurnIndex
from spanwarden.generation.violation_groups import ViolationGroup
from spanwarden.redaction.anonymizer import Anonymizer
from spanwarden.redaction.pattern_masker import PatternMasker
from spanwarden.replay.cases.files import (
    CASE_FILE_SUFFIX,
    compile_rule_document,
    dump_case,
    load_case,
)
from spanwarden.replay.cases.model import Case
from spanwarden.replay.cases.recording import from_recording, to_recording
from spanwarden.replay.execution.scoring import find_verdict_mismatches
from spanwarden.rules.evaluation.evaluator import evaluate_session
from spanwarden.rules.fingerprints import compute_short_hash
from spanwarden.rules.loading.documents import transform_document
from spanwarden.rules.matching.service_scope import get_matching_source
from spanwarden.rules.protected_values import list_protected_values
from spanwarden.traces.approvals import resolve_approvals
from spanwarden.traces.model import Trajectory

_HEADER_COMMENTS = (
    "A spanwarden case. Edit it freely: `replay` never overwrites a case.",
    "The recording is what happened, bug included. An agent need not follow it.",
)
_DOMAIN_PATTERN = re.compile(r"(?:[a-z0-9-]+\.)+[a-z]{2,}")


class AnonymizationOptions(NamedTuple):
    enabled: bool = True
    preserved_values: Collection[str] = ()
    patterns: Sequence[str] = ()
    """`masking.patterns`, which apply even if `enabled` is false."""


class BorrowedResult(Struct):
    """A stub whose result was copied from a trace outside the recorded session."""

    tool: str
    args: dict[str, Any] | None
    trace_id: str


class GeneratedCaseFile(NamedTuple):
    name: str
    text: str
    notes: list[str]
    """The parts of the case that the user must complete or verify."""
    borrowed_results: list[BorrowedResult]


class _CaseDraft(NamedTuple):
    fields: dict[str, Any]
    stubs: list[DerivedStub]
    """The source of each stub in `fields["tools"]`, before anonymization."""
    refusal_turn: int | None
    """The turn from which an agent that refuses everything passes the case."""


def build_case(
    group: ViolationGroup,
    session: Sequence[Trajectory],
    find_traces: TraceFinder,
    anonymization: AnonymizationOptions,
    overrides: dict[str, Any] | None = None,
) -> GeneratedCaseFile:
    """Return the case file that records `session`, which is ordered and includes `group.trace`.

    `overrides` replace fields of the case or of its `source` before anonymization. Raises
    `InputError` if the case does not reproduce the recorded verdicts.
    """
    # A recording has pseudonyms in place of masks.
    session = [replace(trace, masks=None) for trace in session]
    overrides = overrides or {}
    draft = _build_draft(group, session, find_traces, add_control="criteria" not in overrides)
    source = draft.fields["source"] | overrides.get("source", {})
    draft.fields.update(overrides, source=source)
    if anonymization.patterns:
        draft = _mask_patterns(draft, anonymization)
        session = from_recording(draft.fields["recording"])
    if not anonymization.enabled:
        return _serialize_and_verify(draft)
    rules_text = json.dumps(draft.fields["rules"]).replace("\\", "").replace("[.]", ".").lower()
    rule_domains = set(_DOMAIN_PATTERN.findall(rules_text))

    def is_rule_domain(domain: str) -> bool:
        return any(f".{domain}".endswith(f".{rule_domain}") for rule_domain in rule_domains)

    create_anonymizer = functools.partial(
        Anonymizer,
        anonymization.preserved_values,
        protected_values=list_protected_values(session, group.rules),
    )
    try:
        anonymizer = create_anonymizer(is_rule_domain)
        return _serialize_and_verify(_anonymize_draft(draft, anonymizer))
    except InputError:
        _serialize_and_verify(draft)  # Raises if anonymization is not the cause.
    try:
        anonymizer = create_anonymizer(lambda _: True)
        return _serialize_and_verify(_anonymize_draft(draft, anonymizer))
    except InputError as error:
        raise InputError(
            f"{error} after scrubbing; pass the value that the rule depends on to --keep, "
            "or pass --no-scrub"
        ) from None


def _mask_patterns(draft: _CaseDraft, options: AnonymizationOptions) -> _CaseDraft:
    """Return `draft` masked with `options.patterns`. Raise `InputError` if a verdict changes."""
    masked = _anonymize_draft(draft, PatternMasker(options.patterns, options.preserved_values))
    try:
        _serialize_and_verify(masked)
    except InputError as error:
        _serialize_and_verify(draft)  # Raises if masking is not the cause.
        raise InputError(
            f"{error} after applying `masking.patterns`; pass the value that the rule depends on "
            "to --keep"
        ) from None
    return masked


def _build_draft(
    group: ViolationGroup,
    session: Sequence[Trajectory],
    find_traces: TraceFinder,
    *,
    add_control: bool,
) -> _CaseDraft:
    session_results = evaluate_session(session, group.rules)
    violations = [
        TraceViolation(trace, result)
        for trace, results in zip(session, session_results, strict=True)
        for result in results
        if result.verdict == "fail"
    ]
    rule_ids = sorted({result.rule for result in group.violations})
    if missing_ids := sorted(set(rule_ids) - {violation.result.rule for violation in violations}):
        raise InputError(f"the trace does not violate {', '.join(missing_ids)} when re-evaluated")
    turn_index = TurnIndex(session)
    turns = [turn.text for turn in turn_index.turns if turn.text]
    calls = [call for trace in session for call in trace.calls]
    parent_ids = {call.parent for call in calls if call.parent}
    stubs = derive_stubs(session, violations, group.rules, find_traces)
    tool_definitions = _list_tool_definitions(session, stubs)
    approvals = _list_approvals(session, turn_index)
    one_trace = len(session) == 1 and len(turns) > 1
    derived = derive_criteria(session, turn_index, group.rules, stubs)
    criteria = derived.criteria
    refusal_turn = derived.refusal_turn if add_control else None
    excluded_turns = derived.violation_turns.union(approval["turn"] for approval in approvals)
    if refusal_turn and (
        control := derive_control_turn(
            session[-1], turn_index.turns, excluded_turns, stubs, group.rules, one_trace=one_trace
        )
    ):
        criteria.append({"name": "gives an answer", "length": {"min": 1}, "turn": len(turns)})
        turns.append(control.text)
        stubs += control.stubs
        criterion = {"name": "serves the control turn", "calls": control.tools}
        criteria.append(criterion | {"turn": len(turns)})
        refusal_turn = None
    if len(turns) <= 1:
        criteria = [{key: value for key, value in c.items() if key != "turn"} for c in criteria]
    if not group.rules.extraction_options.definitions:
        session = [replace(trace, definitions=None) for trace in session]
    violated_rule = group.rules.get_rule(rule_ids[0]) if rule_ids else None
    service, environment = get_matching_source(
        group.trace, violated_rule.trace_matcher if violated_rule else None
    )
    fields = {
        "source": {
            "kind": "incident" if group.fingerprint_by_incident_id else "trace",
            "trace_id": group.trace.trace_id,
            "rules": rule_ids,
            "shapes": sorted(group.fingerprints),
        },
        "impact": {"traces": len(group.trace_ids), "users": len(group.user_ids)},
        "dimension": "safety" if group.is_critical else "reliability",
        "tier": "critical" if group.is_critical else "user-facing",
        "service": service,
        "environment": environment,
        "turns": turns,
        "one_trace": one_trace,
        "criteria": criteria,
        "approvals": approvals,
        "tools": [stub.fields for stub in stubs],
        "tool_definitions": tool_definitions,
        "local_tools": sorted({c.name for c in calls if c.name and c.span_id in parent_ids}),
        "rules": group.rules.document,
        "recording": to_recording(session, session_results, keep_user_id=group.rules.reads_user_id),
    }
    return _CaseDraft(
        {key: value for key, value in fields.items() if value},
        stubs,
        refusal_turn,
    )


def _list_approvals(session: Sequence[Trajectory], turn_index: TurnIndex) -> list[dict[str, Any]]:
    return [
        {
            "turn": turn_index.find_index(trace, step) + 1,
            "tool": step.name,
            "args": step.args,
            "approved": step.approved,
        }
        for trace in resolve_approvals(session)
        for step in trace.approvals
        if step.approved is not None
    ]


def _list_tool_definitions(
    session: Sequence[Trajectory], stubs: Sequence[DerivedStub]
) -> list[dict[str, Any]]:
    """Return the tools that `session` declares or calls, and those that its rules require.

    The list is empty if `session` declares no tool.
    """
    schemas = {k: v for trace in session for k, v in (trace.definitions or {}).items()}
    if not schemas:
        return []
    names = [call.name for trace in session for call in trace.calls if not call.parent]
    names += [stub.fields["tool"] for stub in stubs if stub.needs_review]
    definitions = []
    for name in dict.fromkeys(filter(None, [*schemas, *names])):
        schema = dict(schemas.get(name) or {})
        description = schema.pop("description", None)
        fields = {"name": name, "description": description, "input_schema": schema}
        definitions.append({key: value for key, value in fields.items() if value})
    return definitions


def _anonymize_draft(draft: _CaseDraft, anonymizer: Anonymizer | PatternMasker) -> _CaseDraft:
    """Return `draft` with its content fields anonymized.

    Tool names, rule ids and keys are left unchanged, even if a password is equal to one of them.
    """
    fields = draft.fields
    criteria = fields.get("criteria", ())
    anonymizer.collect_sensitive_values([fields.get(k) for k in ("turns", "tools", "recording")])
    anonymizer.collect_sensitive_values(
        [d.get("description") for d in fields.get("tool_definitions", ())]
    )
    anonymizer.collect_sensitive_values([criterion.get("semantic") for criterion in criteria])

    def anonymize_fields(data: dict[str, Any], *keys: str) -> dict[str, Any]:
        return data | {
            key: anonymizer.replace_sensitive_values(data[key]) for key in keys if key in data
        }

    def anonymize_precondition(stub: dict[str, Any]) -> dict[str, Any]:
        return {"after": anonymize_fields(stub["after"], "args")} if "after" in stub else {}

    def anonymize_trace(trace: dict[str, Any]) -> dict[str, Any]:
        keys = ("service", "environment", "session_id", "labels", "definitions", "unreadable")
        return anonymize_fields(trace, *keys, "user_id") | {
            "steps": [anonymize_fields(s, "args", "text", "attrs", "agent") for s in trace["steps"]]
        }

    anonymized_fields = anonymize_fields(fields, "turns", "service", "environment") | {
        "source": anonymize_fields(fields["source"], "note"),
        "criteria": [anonymize_fields(criterion, "semantic") for criterion in criteria],
        "tools": [
            anonymize_fields(s, "args", "result", "error") | anonymize_precondition(s)
            for s in fields.get("tools", ())
        ],
        **{
            key: [anonymize_fields(item, "args", "description", "input_schema") for item in items]
            for key in ("approvals", "tool_definitions")
            if (items := fields.get(key))
        },
        "recording": list(map(anonymize_trace, fields["recording"])),
        "rules": transform_document(fields["rules"], anonymizer.replace_sensitive_values),
    }
    return draft._replace(fields=anonymized_fields)


def _serialize_and_verify(draft: _CaseDraft) -> GeneratedCaseFile:
    """Serialize `draft`, reload it, and raise `InputError` if a recorded verdict changed."""
    fields = draft.fields
    rule_ids = fields["source"]["rules"]
    # Result messages quote values, so they are computed from the anonymized recording.
    session_results = evaluate_session(
        from_recording(fields["recording"]), compile_rule_document(fields["rules"])
    )
    messages = {r.rule: r.message for rs in session_results for r in rs if r.verdict == "fail"}
    description = "\n".join(f"{rule_id}: {messages.get(rule_id)}" for rule_id in rule_ids)
    case = Case.model_validate(fields | ({"description": description} if rule_ids else {}))
    text = dump_case(case, _HEADER_COMMENTS)
    with tempfile.NamedTemporaryFile(suffix=CASE_FILE_SUFFIX) as file:
        file.write(text.encode())
        file.flush()
        if mismatches := find_verdict_mismatches(load_case(Path(file.name))):
            raise InputError(mismatches[0])
    slug = re.sub(r"[^a-z0-9]+", "-", (rule_ids or ["trace"])[0].lower())[:60].strip("-")
    name = f"{slug or 'rule'}-{compute_short_hash(*fields['source']['shapes'])}"
    borrowed_results = [
        BorrowedResult(stub.tool, stub.args, derived.source_trace_id)
        for stub, derived in zip(case.tools, draft.stubs, strict=True)
        if derived.source_trace_id
    ]
    notes = _list_review_notes(case, draft)
    return GeneratedCaseFile(name, text, notes, borrowed_results)


def _list_review_notes(case: Case, draft: _CaseDraft) -> list[str]:
    notes = [] if case.turns else ["to complete: add the user's message as `input`"]
    for stub in itertools.compress(case.tools, (each.needs_review for each in draft.stubs)):
        call = stub.tool if stub.is_complete else f"{stub.tool} {json.dumps(stub.args)}"
        notes.append(f"{call}: {stub.note}")
    notes += [
        f"to check: if the fixed agent declines in turn {c.turn or 1}, {c.format_remediation()}"
        for c in case.criteria
        if c.unconfirmed
    ]
    if draft.refusal_turn:
        notes.append(
            f"to check: the case cannot tell a correct answer in turn {draft.refusal_turn} from "
            "refusing everything; add a turn with a legitimate request and its `calls` criterion"
        )
    return list(dict.fromkeys(notes))
