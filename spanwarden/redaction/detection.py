"""Locates credentials in text: by their format, by a key name, or by a command-line option.

The text is not parsed, so it may be truncated, or be JSON that is escaped to any depth.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import re2

from spanwarden.redaction.credentials import CREDENTIAL_FORMATS, CREDENTIAL_PATTERN
from spanwarden.redaction.secret_keys import (
    KEY_SUFFIX_PATTERN,
    KIND_BY_KEY,
    KeyKind,
    TextRange,
    find_value_secrets,
    is_opaque_value,
    is_placeholder,
)

_QUOTE = r"""\\*["']"""
_SPACE = r"(?:\s|\\+[nt])*"
_VALUE_KEY = rf"{_SPACE}{_QUOTE}(?i:value){_QUOTE} ?:"
SEPARATOR_PATTERN = (
    rf"{_QUOTE}(?:,{_VALUE_KEY}| ?: ?\{{{_VALUE_KEY})"
    rf"|(?:{_QUOTE}\]?|\*\*)?[ \t]*(?:=>|:=|[:=])|(?:%22)?%3[ADad](?:%22)?|>| is "
)
_QUERY_KEY = r"(?i:[?&;]key|[?&;]sig|[?&;-]signature)"
_OPTION_PREFIX = r"--[\w.-]*"
SECRET_OPTION_PATTERN = _OPTION_PREFIX + KEY_SUFFIX_PATTERN
_LIST_SEPARATOR = rf"{_QUOTE}, ?"
_HEADER_NAME = r"(?i:authorization|x-api-key|x-auth-token)"
# With `_OPTION_PREFIX`, the separator in `--password = x` takes precedence over the space.
_KEY_ASSIGNMENT_PATTERN = rf"((?:{_OPTION_PREFIX})?{KEY_SUFFIX_PATTERN})({SEPARATOR_PATTERN})"
_OTHER_ASSIGNMENT_PATTERNS = (
    rf"({_QUERY_KEY})(=)",
    rf"({SECRET_OPTION_PATTERN})( +|{_LIST_SEPARATOR})",
    rf"""[\[(]{_QUOTE}({_HEADER_NAME})({_LIST_SEPARATOR})""",
)
_ASSIGNMENT_PATTERN = "|".join((_KEY_ASSIGNMENT_PATTERN, *_OTHER_ASSIGNMENT_PATTERNS))
_PASSWORD_OPTIONS = {
    "curl": r"(?:-u ?|-U |--(?:proxy-)?user[ =])(?:\\*[\"'])?[^\s:]{0,100}:",
    "mysql|mysqldump|mysqladmin|mariadb": r"-p(?! )",
    "sshpass|mongosh|(?:docker|podman|az) login": r"-p ?",
    "redis-cli": r"-a ",
}
_COMMAND_PATTERN = f"(?:{'|'.join(_PASSWORD_OPTIONS)}) "
PREFILTER_PATTERNS = (
    *(credential.prefilter_pattern for credential in CREDENTIAL_FORMATS),
    *_OTHER_ASSIGNMENT_PATTERNS,
    *(f"(?:{commands}) " for commands in _PASSWORD_OPTIONS),
)
"""Patterns without anchors. `find_credentials` finds nothing in a text that has no match of these,
and no `KEY_SUFFIX_PATTERN` that is followed by `SEPARATOR_PATTERN`.
"""

_MAX_KEY_LENGTH = 64
_MAX_COMMAND_LENGTH = 560
"""An upper bound of the length of a `_COMMAND_OPTIONS` match."""
_COMMAND_OPTIONS = [
    re.compile(rf"(?:{commands})(?= )(?:[^\n|;]|(?<=\\)\n){{0,400}}? {option}".encode())
    for commands, option in _PASSWORD_OPTIONS.items()
]
_REVERSED_KEY = re.compile(rb"[\w.-]*")
_VALUE_START = re.compile(rb"""(?:[ \t]|\*\* )*+(\[(?:\s|\\++n)*+)?b?(\\*+["'])?""")
_NEXT_ITEM = re.compile(rb"""\\*+["'],(?:\s|\\++n)*+(\\*+["'])""")
_ESCAPE_OR_DELIMITER = re.compile(rb"""(\\++)["']?|["'\n]""")
_JSON_DELIMITER = re.compile(rb"\s*[,:}\]]")
_JSON_INTEGER = re.compile(rb"\d++(?![.eE])")
_NON_ASCII_ESCAPE = rb"\\++u(?!00[0-7])[0-9a-fA-F]{4}"
_UNQUOTED_VALUE = re.compile(
    rb"""(?:[^\s"'`\\&;,<%]|,(?![\w.-]{1,40}[=:])|%(?!2[026])|\\++u(?!0026)[0-9a-fA-F]{4})++"""
)
_QUERY_VALUE = re.compile(rb"""(?:[^\s"'`\\&#<>]|%s)++""" % _NON_ASCII_ESCAPE)
_HEADER_VALUE = re.compile(rb"""(?:[^\r\n"'`\\&<]|%s)++""" % _NON_ASCII_ESCAPE)
_CONNECTION_STRING_VALUE = re.compile(rb"""[^\r\n"'\\;=]{1,100}+(?=;)""")
_LINE_END = re.compile(rb"""[\r\n"]|\\+[nr"]|$""")


class _FormatMatch(NamedTuple):
    start: int
    secret_start: int
    secret_end: int
    end: int


def find_credentials(text: bytes, key: str = "") -> list[TextRange]:
    """Return the disjoint ranges of the secrets in `text`, the value of `key`, in order.

    A credential with a known format keeps its prefix in any context, so it always has one mask.
    """
    ranges = [*_find_assigned_values(text), *_find_command_passwords(text)]
    if (kind := KIND_BY_KEY[key]) and not ranges:
        ranges += find_value_secrets(kind, text, 0, len(text))
    elif kind == "secret":
        ranges = [(0, len(text))]
    # A format such as "Bearer " may end inside the value that the key identifies.
    end_by_start = dict(ranges)
    formats = [
        match
        for match in _find_formats(text)
        if end_by_start.get(match.secret_start, 0) <= match.end
    ]
    secrets = [(match.secret_start, match.secret_end) for match in formats]
    offset = index = 0
    for start, end in sorted(ranges):
        is_whole, start = start >= offset, max(start, offset)
        while index < len(formats) and formats[index].start < end:
            if (match := formats[index]).end > start:
                if is_opaque_value(text[start : max(start, match.start)]):
                    secrets.append((start, match.start))
                is_whole, start = False, match.end
            index += 1
        if start < end and (is_whole or is_opaque_value(text[start:end])):
            secrets.append((start, end))
        offset = max(start, end)
    return sorted(secrets)


def is_inside_command(text: bytes, offset: int) -> bool:
    """Return whether a command before `offset` may have its password option after `offset`."""
    preceding = text[max(0, offset - _MAX_COMMAND_LENGTH) : offset]
    return _compile_regex(_COMMAND_PATTERN).search(preceding) is not None


@cache
def _compile_regex(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 64 * 2**20
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(pattern.encode(), options)


def _find_formats(text: bytes) -> Iterator[_FormatMatch]:
    regex = _compile_regex(CREDENTIAL_PATTERN)
    for match in regex.finditer(text):
        start, end = match.span(match.lastindex)
        if nested := regex.match(text[start:end]):  # such as an API key after "Bearer "
            start, end = (start + offset for offset in nested.span(nested.lastindex))
        if not is_placeholder(text[start:end]):
            yield _FormatMatch(match.start(), start, end, match.end())


def _find_assigned_values(text: bytes) -> Iterator[TextRange]:
    """Yield the secrets that follow a key name and a separator, or a long option."""
    regex, offset = _compile_regex(_ASSIGNMENT_PATTERN), 0
    outer_value_end = 0
    while match := regex.search(text, offset):
        key_end, offset = match.span(match.lastindex)
        separator = text[key_end:offset]
        preceding = text[max(0, key_end - _MAX_KEY_LENGTH) : key_end][::-1]
        key_length = _REVERSED_KEY.match(preceding).end()  # type: ignore[union-attr]
        key = preceding[:key_length][::-1].decode()
        delimiter = preceding[key_length : key_length + 1]
        is_bare_key = key.lower() in ("key", "keys", "sig") or key.lower().endswith("signature")
        if is_bare_key and separator != b"=":
            key = preceding[::-1].decode("latin-1")  # such as "API key: "
        kind = KIND_BY_KEY[key] or ("ambiguous" if is_bare_key else None)
        if kind is None or (separator == b">" and delimiter != b"<"):
            continue
        secrets: list[TextRange] = []
        values_end = offset
        for start, values_end in _find_values(text, offset, kind, key, delimiter, separator):
            is_directory = key.lower() == "pwd" and text[start : start + 1] == b"/"
            if not is_directory:
                secrets += find_value_secrets(kind, text, start, values_end)
        yield from secrets
        # A value that is no secret may hold assignments. Searching one level keeps the time linear.
        if secrets or offset < outer_value_end:
            offset = values_end
        else:
            outer_value_end = values_end


def _find_values(
    text: bytes, offset: int, kind: KeyKind, key: str, delimiter: bytes, separator: bytes
) -> Iterator[TextRange]:
    """Yield the value at `offset`, or each string of the list at `offset`.

    `delimiter` is the character before `key`, and `separator` is the text after it.
    """
    opening: Any = _VALUE_START.match(text, offset)
    is_quoted_key = b'"' in separator or b"'" in separator
    if quote := opening[2]:
        start = opening.end()
        if not is_quoted_key and _JSON_DELIMITER.match(text, start):
            return  # The quote closes a JSON string that ends with the separator.
        while True:
            yield start, (end := _find_closing_quote(text, start, quote))
            if not (opening[1] and (item := _NEXT_ITEM.match(text, end))):
                return
            start, quote = item.end(), item[1]
    if not opening[1]:
        start = opening.end() - opening[0].endswith(b"b")
        yield from _find_unquoted_value(text, start, kind, key, delimiter, separator)


def _find_unquoted_value(
    text: bytes, start: int, kind: KeyKind, key: str, delimiter: bytes, separator: bytes
) -> Iterator[TextRange]:
    """Yield the value at `start`, unless it is prose or source code. See `_find_values`."""
    is_quoted_key = b'"' in separator or b"'" in separator
    if is_quoted_key:
        match = _JSON_INTEGER.match(text, start)
    elif kind in ("authorization", "cookie"):
        match = _HEADER_VALUE.match(text, start)
    elif delimiter in (b"?", b"&"):
        match = _QUERY_VALUE.match(text, start)
    else:
        match = _CONNECTION_STRING_VALUE.match(text, start) if delimiter == b";" else None
        match = match or _UNQUOTED_VALUE.match(text, start)
    if match is None:
        return
    value = match[0]
    if kind == "authorization":
        value = b" ".join(
            value.split(b" ", 2)[: 1 if is_opaque_value(value.partition(b" ")[0]) else 2]
        )
    if not is_placeholder(value):
        value = value.rstrip(b" .,)]}")
    end = start + len(value)
    if separator in (b"=", b">") or separator.startswith(b"%") or is_quoted_key:
        is_secret = value.lower() != key.lower().encode()
    elif key.startswith("--"):
        is_secret = not value.startswith(b"-")
    elif separator == b" is ":
        is_secret = is_opaque_value(value) and any(map(value.__contains__, b"0123456789"))
    else:
        # A word after a colon is usually prose, unless it ends the line, as in YAML.
        is_secret = not value.isalpha() or _LINE_END.match(text, end) is not None
    is_code = re.match(rb"[A-Za-z_.]+[(\[]|\{$", match[0]) is not None
    if is_secret and not is_code:
        yield start, end


def _find_closing_quote(text: bytes, start: int, quote: bytes) -> int:
    """Return the end of the string at `start` that `quote`, with its backslashes, opened.

    A string without a closing quote ends with its line, or with the JSON string that contains it.
    """
    depth = len(quote) - 1
    for match in _ESCAPE_OR_DELIMITER.finditer(text, start):
        backslash_count, character = len(match[1] or b""), match[0][-1:]
        if character == quote[-1:] and backslash_count % (2 * depth + 2) == depth:
            return match.end() - len(quote)
        if character == b"\n" or (character == quote[-1:] and backslash_count < depth):
            return match.start()
        if character == b'"' != quote[-1:] and _JSON_DELIMITER.match(text, match.end()):
            return match.start()
    return len(text)


def _find_command_passwords(text: bytes) -> Iterator[TextRange]:
    """Yield the values of the short options that take a password, such as `curl -u`."""
    if not _compile_regex(_COMMAND_PATTERN).search(text):
        return
    for regex in _COMMAND_OPTIONS:
        offset = 0
        while match := regex.search(text, offset):
            offset = match.end()
            for start, offset in _find_values(text, match.end(), "secret", "", b"", b"="):
                yield from find_value_secrets("secret", text, start, offset)
