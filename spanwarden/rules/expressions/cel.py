"""The CEL adapter. No other module imports the CEL library."""

import functools
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

from spanwarden.errors import InputError
from spanwarden.rules.expressions.fast_path import (
    compile_regex_search,
    compile_sum_expression,
    parse_variable_path,
)
from spanwarden.rules.expressions.json_values import sanitize_value
from spanwarden.rules.expressions.patterns import compile_pattern
from spanwarden.util.formatting import truncate_text
from spanwarden.util.yaml_document import format_suggestion

STRING_LITERAL = r"""(?:\b[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^']*'|"[^"]*")
    |'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_STRING_OR_COMMENT = re.compile(rf"{STRING_LITERAL}|//[^\n]*", re.DOTALL | re.VERBOSE)
_REGEX_LITERAL = re.compile(rf"\.matches\(\s*({STRING_LITERAL})\s*\)", re.DOTALL | re.VERBOSE)
_PATH = r"[A-Za-z_]\w*(?:\.\w+)*"
_REGEX_SEARCH = re.compile(rf"({_PATH}){_REGEX_LITERAL.pattern}", re.DOTALL | re.VERBOSE)
_TRACE_ID = r"trace\.(?:user_id|session_id)"
_ID_COMPARISON = re.compile(
    rf"""{STRING_LITERAL}|(?:^|(?<=[(,?:&|]))\s*
    (?:(?P<left>{_PATH})\s*[=!]=\s*{_TRACE_ID}|{_TRACE_ID}\s*[=!]=\s*(?P<right>{_PATH}))
    (?=\s*(?:$|[),?:&|]))""",
    re.DOTALL | re.VERBOSE,
)
_SEARCH_METHODS = {"contains(", "startsWith(", "matches("}
_MIXED_COMPARISON = re.compile(r"'_[<>=!]=?_' applied to '\((int, double|double, int)\)'")
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class ExpressionError(Exception):
    """Raised when an expression cannot be evaluated with the provided variables."""


class CelExpression:
    """A compiled CEL expression. A variable omitted from `compute_value` is treated as unknown.

    `members_by_variable` maps each referenced variable to its accessed members: `amount` for
    `args.amount`, `size(` for a method, and the empty string for the variable itself.
    """

    def __init__(
        self, source: str, variables: Collection[str], *, is_condition: bool = False
    ) -> None:
        self.source = source = source.strip()
        self._is_condition = is_condition
        code = _STRING_OR_COMMENT.sub('""', source)
        self.has_presence_test = "has(" in code.replace(" ", "")
        self.members_by_variable: dict[str, set[str]] = {}
        for name in variables:
            reference = rf"(?<![\w.]){re.escape(name)}\b(?:\s*\.\s*(\w+\s*\(?))?"
            if members := {"".join(member.split()) for member in re.findall(reference, code)}:
                self.members_by_variable[name] = members
        self._path = parse_variable_path(source, variables)
        self._evaluate_fast = compile_sum_expression(source, variables)
        self.has_constant_cost = bool(self._path or self._evaluate_fast)
        self._no_variables_error: str | None = None
        self._keys_by_variable = {
            name: members
            for name, members in self.members_by_variable.items()
            if all(member.isidentifier() for member in members)
        }
        if not self._path:  # A path does not need the engine, which is slow to import.
            self._program = _compile_program(source, tuple(variables), is_condition)
            if (coerced := _ID_COMPARISON.sub(_coerce_id_operand, source)) != source:
                self._program = _compile_program(coerced, tuple(variables), is_condition)
            if (search := _REGEX_SEARCH.fullmatch(source)) and (
                path := parse_variable_path(search[1], variables)
            ):
                pattern = _parse_string_literal(search[2], tuple(variables))
                self._evaluate_fast = compile_regex_search(path, pattern)

    def get_accessed_keys(self, variable: str) -> set[str] | None:
        """Return the keys of `variable` that the expression reads, or `None` if it may read any."""
        return self._keys_by_variable.get(variable)

    def is_search_only(self, variable: str) -> bool:
        """Return whether `variable` is only searched, so that a prefix in bytes may suffice."""
        return self.members_by_variable[variable] <= _SEARCH_METHODS

    def compute_value(self, variables: Mapping[str, Any]) -> Any:
        """Return the value for `variables`, or raise `ExpressionError`."""
        if self._path:
            value = self._resolve_path(variables)
        elif not self._evaluate_fast or (value := self._evaluate_fast(variables)) is None:
            value = self._run_program(variables) if variables else self._run_without_variables()
        if self._is_condition and type(value) is not bool:
            raise ExpressionError("it is neither true nor false")
        return value

    def _resolve_path(self, variables: Mapping[str, Any]) -> Any:
        value: Any = variables
        for key in self._path:
            if not isinstance(value, dict) or key not in value:
                raise ExpressionError(f"there is no key {key}")
            value = value[key]
        return sanitize_value(value)

    def _run_without_variables(self) -> Any:
        """Evaluate with no variables, and cache the error.

        If content is not captured, this happens for every step, and engine errors are slow.
        """
        if self._no_variables_error is None:
            try:
                return self._run_program({})
            except ExpressionError as error:
                self._no_variables_error = str(error)
        raise ExpressionError(self._no_variables_error)

    def _run_program(self, variables: Mapping[str, Any]) -> Any:
        data = {}
        for name, value in variables.items():
            if type(value) is dict and name in self._keys_by_variable:
                data[name] = {
                    k: sanitize_value(value[k]) for k in self._keys_by_variable[name] if k in value
                }
            else:
                data[name] = sanitize_value(value)
        try:
            outcome = self._program.eval(data=data)
        except RuntimeError as error:
            raise ExpressionError(_format_runtime_error(str(error))) from None
        value = outcome.plain_value()
        if type(value) is str and outcome.type().name() == "ERROR":
            raise ExpressionError(_format_runtime_error(value))
        return value


def _coerce_id_operand(match: re.Match[str]) -> str:
    """Convert the value that is compared with an id to a string, so that `42` equals `"42"`."""
    group = "left" if match["left"] else "right"
    if match[group] in (None, "null"):
        return match[0]
    prefix = match.string[match.start() : match.start(group)]
    return f"{prefix}string({match[group]}){match.string[match.end(group) : match.end()]}"


def _compile_program(source: str, variables: tuple[str, ...], is_condition: bool) -> Any:
    environment = _build_environment(variables)
    try:
        program = environment.compile(source)
    except RuntimeError as error:
        causes = re.findall(r"ERROR: <input>:-?\d+:-?\d+: (.*)", str(error)) or [str(error)]
        causes = [cause for cause in causes if not _MIXED_COMPARISON.search(cause)]
        if causes:
            raise InputError(_format_compile_error(causes[0], source, variables)) from None
        # Only the type checker rejects a comparison of an int with a double.
        program = environment.compile(source, disable_check=True)
    else:
        if is_condition and program.return_type().name() not in ("BOOL", "DYN"):
            raise InputError(f"`{truncate_text(source)}` should be true or false")
    for literal in _REGEX_LITERAL.findall(source):
        pattern = _parse_string_literal(literal, variables)
        if "\b" in pattern:
            raise InputError(f"in {literal}, \\b is a backspace; write r{literal}")
        compile_pattern(pattern)
    return program


def _parse_string_literal(literal: str, variables: tuple[str, ...]) -> str:
    return str(_build_environment(variables).compile(literal).eval(data={}).plain_value())


def _format_compile_error(cause: str, source: str, variables: Collection[str]) -> str:
    unknown = re.match(r"undeclared reference to '([\w.]+)'", cause)
    if unknown and re.search(rf"{re.escape(unknown[1])}\s*\(", source):
        cause = f"unknown function or field '{unknown[1]}'"
    elif unknown:
        hint = (
            format_suggestion(unknown[1], variables)
            or f"; the fields here are {', '.join(variables)}"
        )
        cause = f"unknown field '{unknown[1]}'{hint}"
    elif re.search(r"\s(and|or)\s|\bnot\s", _STRING_OR_COMMENT.sub('""', source)):
        cause += "; CEL writes and, or and not as &&, || and !"
    elif "\\" in source:
        cause += '; write a pattern with backslashes as r"..."'
    return f"`{truncate_text(source)}`: {cause}"


def _format_runtime_error(error: str) -> str:
    """Return the cause of `error` without the library's text, which may quote a secret."""
    if key := re.search(r'Key not found in map : "(\w{1,60})"', error):
        return f"there is no key {key[1]}"
    if overload := re.search(r"No matching overloads found : _?(\S+?)_?\((.*)\)", error):
        return f"{overload[1]} does not take ({overload[2]})"
    if "SELECT to non-message" in error:
        return "it looks for a key in a value that is no map"
    if "Iteration budget" in error:
        return "it loops over more than 10,000 items"
    return truncate_text(re.split("['\"]", re.sub(r"^[A-Z_]+: ", "", error))[0].strip(" :"))


def _search_truncated_substring(truncated: bytes, substring: str) -> bool:
    """Implement `contains` on `truncated` text, where only a match is conclusive."""
    if substring.encode() not in truncated:
        raise ExpressionError
    return True


def _search_truncated_prefix(truncated: bytes, prefix: str) -> bool:
    """Implement `startsWith` on `truncated` text, which is inconclusive if it is too short."""
    if prefix.encode().startswith(truncated) and prefix.encode() != truncated:
        raise ExpressionError
    return truncated.startswith(prefix.encode())


def _search_truncated_regex(truncated: bytes, pattern: str) -> bool:
    """Implement `matches` on `truncated` text, where only a match before the end is conclusive."""
    text = truncated.decode()
    match = compile_pattern(pattern)(text)
    if match is None or match.end() == len(text):  # An anchor may have matched the truncation.
        raise ExpressionError
    return True


@functools.cache
def _build_environment(variables: tuple[str, ...]) -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_lists, ext_math, ext_optional, ext_strings

    types = cel.Type
    # JSON does not distinguish 5 from 5.0, so arithmetic accepts mixed operands.
    functions = [
        cel.FunctionDecl(
            f"_{symbol}_",
            [
                cel.Overload(f"{symbol}{n}", types.DOUBLE, pair, impl=function)
                for n, pair in enumerate(([types.DOUBLE, types.INT], [types.INT, types.DOUBLE]))
            ],
        )
        for symbol, function in _ARITHMETIC.items()
    ]
    searches = {
        "contains": _search_truncated_substring,
        "startsWith": _search_truncated_prefix,
        "matches": _search_truncated_regex,
    }
    for name, search in searches.items():
        overload = cel.Overload(
            f"truncated_{name}", types.BOOL, [types.BYTES, types.STRING], True, search
        )
        functions.append(cel.FunctionDecl(name, [overload]))
    return cel.NewEnv(
        variables=dict.fromkeys(variables, types.DYN),
        extensions=[
            ext_strings.ExtStrings(),
            ext_math.ExtMath(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            cel.CelExtension("spanwarden", functions),
        ],
    )
