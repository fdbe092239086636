"""The address of an agent service, and the formats of its request and response bodies."""

import ipaddress
import json
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from spanwarden.errors import InputError
from spanwarden.rules.expressions.cel import CelExpression, ExpressionError
from spanwarden.rules.expressions.json_values import parse_result

if TYPE_CHECKING:
    from spanwarden.settings import AgentSettings

_REQUEST_VARIABLES = ("message", "messages", "history", "conversation_id")


class ServiceEndpoint:
    """A validated `--agent-url`, with the compiled `agent.request` and `agent.answer` settings."""

    def __init__(self, url: str, settings: AgentSettings) -> None:
        self.url = url
        try:
            parts = urlsplit(url)
            self.port = 80 if parts.port is None else parts.port
            # `localhost` is not resolved, so no resolver can map it to another machine.
            hosts = ["127.0.0.1", "::1"] if parts.hostname == "localhost" else [parts.hostname]
            self.addresses = [ipaddress.ip_address(host or "") for host in hosts]
            is_valid = parts.scheme == "http" and self.port and self.addresses[0].is_loopback
        except ValueError:
            is_valid = False
        if not is_valid or not url.isprintable() or "@" in parts.netloc or not url.isascii():
            raise InputError(
                "the agent's URL must be an ASCII http:// URL of a loopback address or localhost, "
                "without credentials, such as http://127.0.0.1:8000/chat"
            )
        self.host_header = parts.netloc
        self._request_expression = _compile_setting("request", settings.request, _REQUEST_VARIABLES)
        self._answer_expression = _compile_setting("answer", settings.answer, ("body",))

    def encode_request(self, agent_input: dict[str, Any]) -> bytes:
        """Return the JSON body for `agent_input`. Raises `InputError` if `agent.request` fails."""
        if self._request_expression is None:
            return json.dumps(agent_input).encode()
        variables = agent_input | {"message": agent_input["messages"][-1]["content"]}
        try:
            return json.dumps(self._request_expression.compute_value(variables)).encode()
        except (ExpressionError, TypeError) as error:
            raise InputError(f"agent.request gives no JSON value: {error}") from None

    def extract_answer(self, body: str) -> str:
        """Return the answer in the response `body`. Raises `ExpressionError` if it has none."""
        if self._answer_expression is None:
            return body.strip()
        answer = self._answer_expression.compute_value({"body": parse_result(body)})
        if not isinstance(answer, str | None):
            raise ExpressionError(f"its value is a {type(answer).__name__}, not a string")
        return (answer or "").strip()


def _compile_setting(
    name: str, source: str | None, variables: tuple[str, ...]
) -> CelExpression | None:
    try:
        return None if source is None else CelExpression(source, variables)
    except InputError as error:
        raise InputError(f"agent.{name}: {error}") from None
