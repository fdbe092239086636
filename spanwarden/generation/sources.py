"""The workflow of `spanwarden replay`: from its sources to written cases."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from spanwarden.errors import InputError, NotFoundError
from spanwarden.generation.case_builder import AnonymizationOptions
from spanwarden.generation.case_directory import PromotionResult
from spanwarden.generation.promotion import CasePromoter, flush_pending_masks
from spanwarden.replay.cases.files import compile_rule_document
from spanwarden.rules.loading.loader import load_rules
from spanwarden.rules.ruleset import RuleSet
from spanwarden.storage.client import StoreConnection
from spanwarden.storage.data_directory import DATABASE_FILENAME
from spanwarden.storage.multi_client import connect_to_stores
from spanwarden.storage.queries import rulesets
from spanwarden.storage.queries.incidents import IncidentFilter
from spanwarden.traces.model import ExtractionOptions, Trajectory
from spanwarden.util.yaml_document import format_suggestion


class PromotionRequest(NamedTuple):
    """The sources and options of `spanwarden replay`. With no source, all incidents are used."""

    output_directory: Path
    references: Sequence[str] = ()
    """Trace ids, trace id prefixes or incident ids."""
    session_ids: Sequence[str] = ()
    read_files: Callable[[ExtractionOptions], Iterable[Trajectory]] | None = None
    rules_path: Path | None = None
    default_rules_path: Path | None = None
    """The rules for files if `rules_path` is not set. Takes precedence over the store's rules."""
    rule_ids: Sequence[str] = ()
    case_per_trace: bool = False
    anonymization: AnonymizationOptions | None = None
    limit: int = 0
    dry_run: bool = False


def promote_sources(
    request: PromotionRequest, data_directory: Path, urls: list[str] | None
) -> list[PromotionResult]:
    """Write the cases for `request`. A store is optional if all sources are files."""
    requires_store = bool(request.references or request.session_ids or not request.read_files)
    rules = load_rules(request.rules_path) if request.rules_path else None
    with contextlib.ExitStack() as stack:
        store = None
        if requires_store or urls or (data_directory / DATABASE_FILENAME).exists():
            connection = connect_to_stores(
                data_directory, urls, write=requires_store and not request.dry_run
            )
            store = stack.enter_context(connection)
            flush_pending_masks(store)
        promoter = CasePromoter(
            store,
            rules=rules,
            rule_ids=request.rule_ids,
            case_per_trace=request.case_per_trace,
            anonymization=request.anonymization,
        )
        for reference in request.references:
            promoter.add_trace(reference)
        for session_id in request.session_ids:
            promoter.add_session(session_id)
        if request.read_files:
            rules = _load_default_rules(request, store) if rules is None else rules
            file_traces = request.read_files(rules.extraction_options._replace(definitions=True))
            promoter.add_files(file_traces, rules)
        elif not request.references and not request.session_ids:
            promoter.add_incidents(IncidentFilter())
        results = list(
            promoter.write_cases(request.output_directory, request.limit, dry_run=request.dry_run)
        )
        if not results and request.rule_ids:
            rules = _load_default_rules(request, store) if rules is None else rules
            _validate_rule_ids(request.rule_ids, rules)
        elif not results and request.read_files:
            raise InputError("the files contain no agent step")
    return results


def _load_default_rules(request: PromotionRequest, store: StoreConnection | None) -> RuleSet:
    if request.default_rules_path:
        return load_rules(request.default_rules_path)
    with contextlib.suppress(NotFoundError):
        if store is not None:
            return compile_rule_document(store.run_operation(rulesets.read_ruleset))
    raise InputError("a case embeds its rules, and no store has any; specify them with --rules")


def _validate_rule_ids(rule_ids: Sequence[str], rules: RuleSet) -> None:
    valid_ids = [rule.id for rule in rules.rules]
    for rule_id in rule_ids:
        if rule_id not in valid_ids:
            raise InputError(f"there is no rule {rule_id!r}{format_suggestion(rule_id, valid_ids)}")
