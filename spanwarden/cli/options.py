"""Options and filters that several commands share."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import BadParameter, Option

from spanwarden.util.durations import parse_timestamp

if TYPE_CHECKING:
    from spanwarden.settings import Settings

DEFAULT_DATA_DIRECTORY = Path(".spanwarden")
DEFAULT_LIMIT = 100
RULES_HELP = "A rule file, or a directory of rule files."

OutputFormat = Literal["text", "json"]


def get_fetch_limit(limit: int) -> int:
    """Return the number of rows to query in order to print `limit` rows; 0 means no limit.

    The extra row reveals whether the list is truncated.
    """
    return limit + 1 if limit else 0


def load_judge_settings(config: Path | None, model: str | None, cap: float | None) -> Settings:
    """Return the settings of `config`, overridden by `--judge-model` and `--judge-cap`."""
    from spanwarden.settings import load_settings

    return load_settings(config, judge__model=model, judge__cap=cap)


def _parse_time_option(text: str) -> datetime:
    try:
        return parse_timestamp(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None


def _build_time_option(description: str) -> object:
    help_text = f"{description}: 2h, 7d or a UTC date."
    return Option(parser=_parse_time_option, metavar="TIME", help=help_text)


FormatOption = Annotated[OutputFormat, Option("--format", help="The output format.")]
RulesOption = Annotated[Path, Option("--rules", envvar="SPANWARDEN_RULES", help=RULES_HELP)]
OptionalRulesOption = Annotated[
    Path | None,
    Option("--rules", envvar="SPANWARDEN_RULES", help=f"{RULES_HELP} [default: the store's rules]"),
]
DataDirectoryOption = Annotated[
    Path, Option("--data", envvar="SPANWARDEN_DATA", help="The store's data directory.")
]
UrlOption = Annotated[
    str | None,
    Option("--url", help="The admin URL of a remote daemon, such as http://host:9464."),
]
UrlsOption = Annotated[
    list[str] | None,
    Option("--url", help="The admin URL of a remote daemon; repeat it for a fleet."),
]
ConfigOption = Annotated[
    Path | None,
    Option(
        "--config", envvar="SPANWARDEN_CONFIG", help="The settings file. [default: spanwarden.yaml]"
    ),
]
LimitOption = Annotated[
    int, Option("--limit", min=0, help="The maximum number of results; 0 means no limit.")
]
RuleFilterOption = Annotated[str | None, Option("--rule", help="A rule id or glob.")]
ServiceOption = Annotated[str | None, Option("--service", help="A service name or glob.")]
EnvironmentOption = Annotated[
    str | None, Option("--environment", help="An environment name or glob.")
]
ReleaseOption = Annotated[str | None, Option("--release", help="A `service.version`.")]
ModelOption = Annotated[str | None, Option("--model", help="A model name.")]
UserOption = Annotated[str | None, Option("--user", help="A user id.")]
SinceOption = Annotated[datetime | None, _build_time_option("Start of the time range")]
UntilOption = Annotated[datetime | None, _build_time_option("End of the time range, exclusive")]
JudgeModelOption = Annotated[
    str | None, Option("--judge-model", help="The judge's model. [default: judge.model]")
]
JudgeCapOption = Annotated[
    float | None,
    Option("--judge-cap", metavar="DOLLARS", help="The spending cap. [default: judge.cap, or 5]"),
]
