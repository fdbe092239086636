"""Plain values are converted as Typer converts them, without importing pydantic."""

import subprocess
import sys

import pytest
import typer

from spanwarden.cli.main import app

VALUES = [None, "", "0", "7", "-1", "1.5", "²", "json", "2026-01-02", ".", "missing/file"]


def get_outcome(process_value, context, value):
    try:
        return repr(process_value(context, value))
    except typer.TyperException as error:
        return str(error)


def test_every_parameter_is_converted_as_by_typer():
    group = typer.main.get_command(app)
    context = typer.Context(group)
    commands = [group.resolve_command(context, [name])[1] for name in group.list_commands(context)]
    commands += [child for each in commands for child in getattr(each, "commands", {}).values()]
    parameters = [parameter for command in commands for parameter in command.params]

    for parameter in parameters:
        is_list = parameter.multiple or parameter.nargs == -1
        process_with_typer = type(parameter).process_value.__get__(parameter)
        values = [None, (), *((value,) for value in VALUES[1:])] if is_list else VALUES
        for value in [*values, parameter.default]:
            expected = get_outcome(process_with_typer, context, value)
            assert get_outcome(parameter.process_value, context, value) == expected, parameter.name
    assert len(parameters) > 100


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "abc"],
        ["incidents", "--since=2h", "--limit=5", "--format=json"],
        ["sql", "SELECT 1"],
    ],
)
def test_light_command_does_not_import_pydantic(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "spanwarden", *arguments]

    stderr = subprocess.run([*command, "--data", tmp_path], capture_output=True, text=True).stderr

    assert "there is no store" in stderr
    assert "pydantic" not in stderr
