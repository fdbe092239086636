"""Generation of cases from user feedback, whose suggested improvement becomes a criterion."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from spanwarden.errors import InputError
from spanwarden.generation.case_builder import AnonymizationOptions
from spanwarden.generation.promotion import CasePromoter
from spanwarden.generation.writer import CaseWriteResult, write_case_text
from spanwarden.replay.cases.files import CASE_FILE_SUFFIX
from spanwarden.rules.fingerprints import compute_short_hash
from spanwarden.storage.queries.feedback import Feedback, list_feedback

if TYPE_CHECKING:
    from spanwarden.storage.client import StoreConnection

# The explanation of an event with one of these labels does not suggest an improvement.
_POSITIVE_LABELS = {
    "pass", "passed", "good", "correct", "relevant", "positive", "thumbs_up", "true", "yes",
}  # fmt: skip


def write_feedback_cases(
    store: StoreConnection,
    output_directory: Path,
    event_glob: str = "*",
    masking_patterns: Sequence[str] = (),
) -> Iterator[CaseWriteResult]:
    """Write one case per trace and suggested improvement. `event_glob` filters event names."""
    for feedback in store.run_operation(list_feedback):
        if not feedback.suggested_improvement or not _is_selected(feedback, event_glob):
            continue
        name = f"feedback-{compute_short_hash(feedback.trace_id, feedback.suggested_improvement)}"
        if (path := output_directory / f"{name}{CASE_FILE_SUFFIX}").exists():
            yield CaseWriteResult(name, "exists", str(path))
            continue
        note = f"rated {feedback.rating}" if feedback.rating else "not rated"
        # The derived criteria are replaced, because the user rejected the recorded behaviour.
        overrides = {
            "source": {"kind": "feedback", "note": note},
            "dimension": "helpfulness",
            "criteria": [{"name": "feedback", "semantic": feedback.suggested_improvement}],
        }
        promoter = CasePromoter(
            store, anonymization=AnonymizationOptions(patterns=masking_patterns)
        )
        try:
            promoter.add_trace(feedback.trace_id)
            case_file = promoter.build_case_file(promoter.get_requested_groups()[0], overrides)
        except InputError as error:
            yield CaseWriteResult(name, "dropped", note=str(error))
        else:
            notes = "; ".join(case_file.notes) or None
            yield write_case_text(output_directory, name, case_file.text, notes)


def _is_selected(feedback: Feedback, event_glob: str) -> bool:
    if feedback.event is None:
        return True
    is_positive = (feedback.rating or "").lower() in _POSITIVE_LABELS
    return fnmatchcase(feedback.event, event_glob) and not is_positive
