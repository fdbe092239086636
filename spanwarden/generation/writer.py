"""Creation of case files without overwriting, and near-duplicate detection."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import Struct

from spanwarden.redaction.pattern_masker import PatternMasker
from spanwarden.replay.cases.files import (
    CASE_FILE_SUFFIX,
    LoadedCase,
    dump_case,
    find_case_files,
    load_suite,
)
from spanwarden.replay.cases.model import Case
from spanwarden.util.json_strings import collect_literals

NEAR_DUPLICATE_THRESHOLD = 0.8

_CONTENT_KEYS = frozenset({
    "args", "contains", "description", "error", "expected_behaviours", "forbidden_behaviours",
    "format", "input", "input_schema", "not_contains", "note", "result", "semantic",
    "task", "turns",
})  # fmt: skip
_MODEL_WRITTEN_COMMENT = "A model wrote this case. Read it before you rely on it."


class CaseWriteResult(Struct):
    """The status of one generated case, and its path if it has a file."""

    id: str
    status: Literal["written", "exists", "dropped"]
    path: str | None = None
    note: str | None = None


def write_case(directory: Path, name: str, case: Case) -> CaseWriteResult:
    comments = [_MODEL_WRITTEN_COMMENT] if case.source.model else []
    return write_case_text(directory, name, dump_case(case, comments), case.source.note)


def write_case_text(directory: Path, name: str, text: str, note: str | None) -> CaseWriteResult:
    """Create the case file `name` in `directory` with `text`, unless the file exists."""
    path = directory / f"{name}{CASE_FILE_SUFFIX}"
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return CaseWriteResult(name, "exists", str(path))
    return CaseWriteResult(name, "written", str(path), note)


def slugify_text(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:120].strip("-") or "case"


def mask_parent_case(parent: LoadedCase, patterns: Sequence[str]) -> LoadedCase:
    """Return `parent` with `patterns` masked, except for the values that its rules spell out."""
    if not patterns:
        return parent
    fields = parent.case.model_dump(exclude_unset=True)
    masker = PatternMasker(patterns, collect_literals(parent.rules.document))
    masker.collect_sensitive_values(fields)

    def mask_content(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(mask_content, data))
        if not isinstance(data, dict):
            return data
        return {
            key: (masker.replace_sensitive_values if key in _CONTENT_KEYS else mask_content)(value)
            for key, value in data.items()
        }

    content = {key: fields[key] for key in fields.keys() - {"format", "rules", "recording"}}
    masked = mask_content(dict(sorted(content.items())))
    return dataclasses.replace(parent, case=Case.model_validate(fields | masked))


def get_inherited_fields(parent: LoadedCase, directory: Path) -> dict[str, Any]:
    """Return the fields of `parent` other than its identity, input and recording.

    Relative paths in them are rewritten for a variant in `directory`.
    """
    excluded_fields = {"id", "description", "source", "impact", "input", "turns", "recording"}
    fields = parent.case.model_dump(exclude_unset=True, exclude=excluded_fields)

    def rebase_path(path: str) -> str:
        return Path(os.path.relpath(parent.path.parent / path, directory)).as_posix()

    if isinstance(fields.get("rules"), str):
        fields["rules"] = rebase_path(fields["rules"])
    for criterion in fields.get("criteria", ()):
        location, _, function_name = (criterion.get("custom") or "").rpartition(":")
        if location.endswith(".py"):
            criterion["custom"] = f"{rebase_path(location)}:{function_name}"
    return fields


def replace_turns(fields: dict[str, Any], turns: list[str], parent: Case) -> dict[str, Any]:
    """Return `fields` with `turns`. If `parent` has another turn count, no criterion has `turn`."""
    fields = fields | {"turns": turns}
    if len(turns) != len(parent.user_turns) and "criteria" in fields:
        fields["criteria"] = [
            {key: value for key, value in criterion.items() if key != "turn"}
            for criterion in fields["criteria"]
        ]
    return fields


class NearDuplicateDetector:
    """Detects near-duplicate conversations by the Jaccard similarity of character trigrams."""

    def __init__(self, conversations: Iterable[Sequence[str]] = ()) -> None:
        self._trigram_sets = list(map(_extract_trigrams, conversations))

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return a detector that contains the user turns of the cases in `directory`."""
        cases = load_suite([directory]) if directory.is_dir() and find_case_files(directory) else []
        return cls(loaded.case.user_turns for loaded in cases)

    def add_if_unique(self, turns: Sequence[str]) -> bool:
        """Add `turns` and return true, unless they are a near-duplicate of an earlier entry.

        Letter case and punctuation are ignored.
        """
        trigrams = _extract_trigrams(turns)
        if any(
            len(trigrams & other) >= NEAR_DUPLICATE_THRESHOLD * len(trigrams | other)
            for other in self._trigram_sets
        ):
            return False
        self._trigram_sets.append(trigrams)
        return True


def _extract_trigrams(turns: Sequence[str]) -> set[str]:
    text = " ".join(re.findall(r"\w+", " ".join(turns).casefold()))
    return {text[offset : offset + 3] for offset in range(max(len(text) - 2, 1))}
