"""The `spanwarden` entry point. It imports only the invoked command, to keep startup short."""

import ast
import gc
import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from spanwarden.cli.output.terminal import sanitize_text
from spanwarden.cli.value_conversion import add_plain_conversion
from spanwarden.errors import InputError

_MODULE_PATH_BY_COMMAND = {
    path.stem.rstrip("_").replace("_", "-"): path
    for path in sorted((Path(__file__).parent / "commands").glob("[a-z]*.py"))
}


class _LazyCommandGroup(TyperGroup):
    """Loads commands on demand. A module defines `run_command` or a Typer `app`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        add_plain_conversion(self)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULE_PATH_BY_COMMAND)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """Return a placeholder with the help text of `cmd_name`, without importing its module."""
        if cmd_name not in _MODULE_PATH_BY_COMMAND:
            return None
        help_text = ast.get_docstring(ast.parse(_MODULE_PATH_BY_COMMAND[cmd_name].read_bytes()))
        return TyperCommand(cmd_name, help=help_text)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        # Typer suggests these names after a typo.
        self.commands = dict.fromkeys(_MODULE_PATH_BY_COMMAND, self)
        name, _, remaining_args = super().resolve_command(ctx, args)
        module_name = _MODULE_PATH_BY_COMMAND[str(name)].stem
        # Imports create almost no garbage, but collections during them take 8% of their time.
        gc.disable()
        module = importlib.import_module(f"spanwarden.cli.commands.{module_name}")
        parent_app = typer.Typer(add_completion=False, rich_markup_mode=None)
        if hasattr(module, "app"):
            parent_app.add_typer(module.app, name=name, help=module.__doc__, no_args_is_help=True)
        else:
            parent_app.command(name, help=module.__doc__)(module.run_command)
        command = typer.main.get_group(parent_app).commands[str(name)]
        add_plain_conversion(command)
        # Without this, the garbage collector traverses every imported module at exit.
        gc.freeze()
        gc.enable()
        return name, command, remaining_args


app = typer.Typer(
    cls=_LazyCommandGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("spanwarden"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Check LLM agents' traces against invariants, and turn incidents into regression cases."""


def main() -> None:
    try:
        app(prog_name="spanwarden")
    except (InputError, OSError) as error:
        print(f"error: {sanitize_text(str(error), keep_newlines=True)}", file=sys.stderr)
        sys.exit(2)
