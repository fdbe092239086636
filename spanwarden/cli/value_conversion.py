"""Converts plain command-line values without pydantic, whose import takes 70 ms.

Typer imports it to convert any parameter, even an omitted one. Typer still gets each value that is
invalid or has a type or constraint that is not handled here, so it reports every error.
"""

import functools
import os
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Union

import typer
from typer.models import ParameterInfo

# The settings of `Option` and `Argument` that do not affect conversion, or that are applied here.
_HANDLED_SETTINGS = {"default", "param_decls", "help", "metavar", "envvar", "min", "parser"}


def add_plain_conversion(command: Any) -> None:
    """Make each parameter of the Typer `command`, or of its subcommands, try this module first."""
    for subcommand in getattr(command, "commands", {}).values():
        add_plain_conversion(subcommand)
    annotations = typing.get_type_hints(command.callback or object, include_extras=True)
    for parameter in command.params:
        match typing.get_args(annotations.get(parameter.name)):
            case (value_type, ParameterInfo() as info) if not info.callback:
                parameter.process_value = functools.partial(
                    _process_value, parameter.process_value, parameter.required, value_type, info
                )
    # Typer does not convert a flag whose value is a `bool`.
    command.get_help_option(typer.Context(command)).default = False


def _process_value(
    process_with_typer: Callable[[Any, Any], Any],
    is_required: bool,
    value_type: Any,
    info: ParameterInfo,
    context: Any,
    value: Any,
) -> Any:
    if value is None and not is_required:
        return None
    defaults = vars(type(info)())
    settings = {name for name, setting in vars(info).items() if setting != defaults[name]}
    if settings <= _HANDLED_SETTINGS:
        with suppress(Exception):
            return _convert_value(value, value_type, info)
    return process_with_typer(context, value)


def _convert_value(value: Any, value_type: Any, info: ParameterInfo) -> Any:
    """Return `value` as a `value_type`, or raise if it is invalid or of another kind."""
    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    if origin is Union and arguments[1:] == (type(None),):
        return _convert_value(value, arguments[0], info)
    if origin is list and value and isinstance(value, list | tuple):
        return [_convert_value(item, arguments[0], info) for item in value]
    if isinstance(value, str) and info.parser:
        return info.parser(value)
    if isinstance(value, str) and (value_type is str or (origin is Literal and value in arguments)):
        return value
    if value_type is Path and (os.access(value, os.R_OK) or not Path(value).exists()):
        return Path(value)
    is_number = value_type in (int, float) and str(value).isascii() and str(value).isdigit()
    if is_number and int(value) >= (info.min or 0):
        return value_type(value)
    raise ValueError(f"{value!r} is not a plain value of type {value_type}")
