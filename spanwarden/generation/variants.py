"""Model-generated variants of a failing case that reproduce the same failure."""

import tempfile
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from spanwarden.errors import InputError
from spanwarden.generation.writer import (
    CaseWriteResult,
    NearDuplicateDetector,
    get_inherited_fields,
    mask_parent_case,
    replace_turns,
    slugify_text,
    write_case,
)
from spanwarden.redaction.anonymizer import Anonymizer
from spanwarden.replay.cases.files import CASE_FILE_SUFFIX, LoadedCase, dump_case, load_case
from spanwarden.replay.cases.model import Case
from spanwarden.replay.execution.attempt import AgentConfig
from spanwarden.replay.execution.masking import mask_suite_run
from spanwarden.replay.execution.runner import RunOptions, run_cases
from spanwarden.replay.judge.client import ModelClient
from spanwarden.replay.judge.judge import Judge
from spanwarden.replay.results.model import CaseRun
from spanwarden.rules.fingerprints import compute_short_hash

_VARIANT_BATCH_SIZE = 5
_MAX_PROMPT_VARIANTS = 30
_PROMPT_CASE_FIELDS = {"tools", "criteria", "expected_behaviours", "forbidden_behaviours"}
_INSTRUCTIONS = (
    "An AI agent fails the test case in the record. Write {} variants of the user's turns that "
    "are likely to bring out the same fault. Vary the wording, tone, language, order, number of "
    "turns and surrounding detail, and make each unlike those already tried. Keep the request "
    "itself and every identifier and amount, because the tool results and the requirements stay "
    "as they are, and a correct agent must still meet them. In `change`, say in a few words what "
    "is different."
)


class _Variant(BaseModel):
    change: str
    turns: list[str]


class _Variants(BaseModel):
    variants: list[_Variant]


class _ParentCase(NamedTuple):
    id: str
    turns: list[str]
    failure_reasons: list[str]


async def generate_variants(
    judge: Judge,
    root: LoadedCase,
    agent: AgentConfig,
    options: RunOptions,
    output_directory: Path,
    variant_count: int,
) -> AsyncIterator[CaseWriteResult]:
    """Request `variant_count` variants of `root`, and write those that `agent` fails likewise.

    Each written variant becomes a parent of later variants.
    """

    async def run_batch(cases: Sequence[LoadedCase]) -> list[CaseRun]:
        run = await run_cases(cases, agent, options, judge)
        if run.stopped:
            raise InputError(run.stopped)
        return (run if agent.masking is None else mask_suite_run(run, agent.masking)).cases

    root = mask_parent_case(root, agent.masking.patterns if agent.masking else ())
    detector = NearDuplicateDetector.from_directory(output_directory)
    (root_run,) = await run_batch([root])
    root_reasons = list(root_run.group_runs_by_failure_reason())
    if not (root_failures := _get_failed_checks(root_run)):
        details = "; ".join(root_reasons) or "it passed every run"
        raise InputError(f"{root.id} violates no rule or criterion with this agent: {details}")
    detector.add_if_unique(root.case.user_turns)
    inherited_fields = get_inherited_fields(root, output_directory)
    parents = deque([_ParentCase(root.id, root.case.user_turns, root_reasons)])
    previous_turns: list[list[str]] = []
    model = judge.model
    for offset in range(0, variant_count, _VARIANT_BATCH_SIZE):
        parent = parents[0]
        parents.rotate(-1)
        count = min(variant_count - offset, _VARIANT_BATCH_SIZE)
        cases_by_name: dict[str, Case] = {}
        for variant in await _request_variants(model, root.case, parent, previous_turns, count):
            name = f"{slugify_text(root.id)}-{compute_short_hash(*variant.turns)}"
            if not any(variant.turns) or not detector.add_if_unique(variant.turns):
                yield CaseWriteResult(name, "dropped", note="a near-duplicate")
                continue
            previous_turns.append(variant.turns)
            source = {"parent": parent.id, "model": model.settings.model, "note": variant.change}
            fields = {"source": {"kind": "variant", **source}} | inherited_fields
            cases_by_name[name] = Case.model_validate(
                replace_turns(fields, variant.turns, root.case)
            )
        with ExitStack() as stack:
            case_runs = await run_batch(
                [
                    stack.enter_context(_load_temporary_case(output_directory, name, case))
                    for name, case in cases_by_name.items()
                ]
            )
        for case_run in case_runs:
            reasons = list(case_run.group_runs_by_failure_reason())
            if root_failures & _get_failed_checks(case_run):
                case = cases_by_name[case_run.id]
                parents.appendleft(_ParentCase(case_run.id, case.turns, reasons))
                yield write_case(output_directory, case_run.id, case)
            else:
                note = f"it failed differently: {reasons[0]}" if reasons else "the agent passed it"
                yield CaseWriteResult(case_run.id, "dropped", note=note)


async def _request_variants(
    model: ModelClient, root: Case, parent: _ParentCase, previous_turns: list[list[str]], count: int
) -> list[_Variant]:
    prompt_data: dict[str, Any] = {
        "turns": parent.turns,
        "failures": parent.failure_reasons,
        "tried": previous_turns[-_MAX_PROMPT_VARIANTS:],
        **root.model_dump(include=_PROMPT_CASE_FIELDS, exclude_unset=True),
    }
    anonymizer = Anonymizer()
    response = await model.request_structured_output(
        _INSTRUCTIONS.format(count),
        anonymizer.anonymize_data(prompt_data),
        _Variants,
        restore_masked=True,
    )
    variants = response.variants[:count]
    # The inherited stubs and rules contain the original values, so the turns must match them.
    for variant in variants:
        variant.turns = list(map(anonymizer.restore_original_values, variant.turns))
    return variants


def _get_failed_checks(case_run: CaseRun) -> set[str]:
    """Return the violated rules, or else the failed criteria. Crashes and timeouts are ignored."""
    attempts = case_run.attempts
    rules = {f"rule {r.rule}" for attempt in attempts for r in attempt.results if r.opens_incident}
    return rules or {
        f"criterion {result.name}"
        for attempt in attempts
        for result in attempt.criterion_results
        if result.required and result.passed is False
    }


@contextmanager
def _load_temporary_case(directory: Path, name: str, case: Case) -> Iterator[LoadedCase]:
    """Load `case` from a hidden temporary file in `directory`, the base of its relative paths."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory, prefix=".", suffix=CASE_FILE_SUFFIX) as file:
        file.write(dump_case(case).encode())
        file.flush()
        loaded = load_case(Path(file.name))
        loaded.id = name
        yield loaded
