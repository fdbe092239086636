"""Lint and test rule files, and print their schema for editors."""

import json
from pathlib import Path
from typing import Annotated

import typer

from spanwarden.cli.options import RULES_HELP, FormatOption
from spanwarden.cli.output.terminal import apply_style, print_json, print_notice, sanitize_text
from spanwarden.errors import InputError
from spanwarden.util.formatting import format_count

app = typer.Typer(rich_markup_mode=None)

RulePathsArgument = Annotated[
    list[Path] | None, typer.Argument(help=RULES_HELP, show_default=False)
]
RulePathOption = Annotated[
    Path | None, typer.Option("--rules", envvar="SPANWARDEN_RULES", help=RULES_HELP)
]


@app.command("lint")
def lint_rules(
    paths: RulePathsArgument = None,
    rules_path: RulePathOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning.")] = False,
    output_format: FormatOption = "text",
) -> None:
    """List all errors and warnings in rule files. Exits with 2 if serve would reject them."""
    from spanwarden.rules.testing.lint import lint_rule_files

    rule_count, errors, warnings = lint_rule_files(_select_paths(paths, rules_path))
    if output_format == "json":
        print_json({"rules": rule_count, "errors": errors, "warnings": warnings})
    else:
        for level, lines in (("warning", warnings), ("error", errors)):
            for line in lines:
                print_notice(f"{level}: {line}")
        if not errors:
            suffix = f", {format_count(len(warnings), 'warning')}" if warnings else ""
            typer.echo(f"{format_count(rule_count, 'rule')}, no errors{suffix}")
    raise typer.Exit(2 if errors else 1 if strict and warnings else 0)


@app.command("test")
def run_rule_tests(
    paths: RulePathsArgument = None,
    rules_path: RulePathOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Run each rule's `tests`. Exits with 1 if a verdict differs from the expected one."""
    from spanwarden.rules.testing.lint import run_rule_file_tests

    outcomes, untested_ids = run_rule_file_tests(_select_paths(paths, rules_path))
    mismatches = [outcome.mismatch for outcome in outcomes if outcome.mismatch]
    if untested_ids:
        print_notice(f"no tests for {', '.join(untested_ids)}")
    if output_format == "json":
        print_json(*({**outcome._asdict(), "passed": not outcome.mismatch} for outcome in outcomes))
    else:
        for mismatch in mismatches:
            typer.echo(apply_style(sanitize_text(mismatch), "red"))
        passed_count = len(outcomes) - len(mismatches)
        typer.echo(f"{passed_count} of {format_count(len(outcomes), 'test')} passed")
    raise typer.Exit(1 if mismatches else 0)


@app.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of a rule file, for completion and validation in an editor."""
    from spanwarden.rules.spec import FileSpec

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    typer.echo(json.dumps(dialect | FileSpec.model_json_schema(), indent=2))


def _select_paths(argument_paths: list[Path] | None, option_path: Path | None) -> list[Path]:
    if argument_paths:
        return argument_paths
    if option_path:
        return [option_path]
    raise InputError("no rules were specified; pass a rule file or a directory of rule files")
