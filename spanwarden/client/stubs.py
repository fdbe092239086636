"""The interceptor that serves calls from the stubs of a case under `spanwarden test`."""

from spanwarden.client.calls import Proceed, ToolCall, ToolResult
from spanwarden.client.transport import encode_json, send_json_request

TOOLS_URL_VARIABLE = "SPANWARDEN_TOOLS_URL"
DEFAULTS_HEADER = "Spanwarden-Defaults"
TOOL_KIND_HEADER = "Spanwarden-Tool-Kind"
"""Sent by a client that can run the real tool, and so accepts the response `{"local": true}`."""
FUNCTION_KIND, CONTROL_FLOW_KIND = "function", "control-flow"


class ToolError(Exception):
    """Raised when the stub that matches a call has an `error`."""


class NotRecordedError(Exception):
    """Raised when no stub matches a call. The attempt is then inconclusive."""


class StubInterceptor:
    """Replaces every call with its stub, except control flow and the case's `local_tools`."""

    def __init__(self, url: str) -> None:
        self._url = url

    def send_handshake(self) -> None:
        """Notify `spanwarden test` that tools are redirected, so that it sends the input."""
        send_json_request(self._url)

    def decide_call(self, call: ToolCall) -> ToolResult | Proceed:
        kind = CONTROL_FLOW_KIND if call.is_control_flow else FUNCTION_KIND
        body = self._request_stub(call, {TOOL_KIND_HEADER: kind})
        return Proceed() if body.get("local") is True else _to_tool_result(body)

    def record_approval(self, call: ToolCall, *, approved: bool) -> None:
        """Do nothing, because a test reads approvals from the spans."""

    def fetch_result(self, call: ToolCall) -> ToolResult:
        """Return the result of the stub for `call`, even if the case lists it in `local_tools`."""
        return _to_tool_result(self._request_stub(call, {}))

    def _request_stub(self, call: ToolCall, headers: dict[str, str]) -> dict[str, object]:
        from urllib.parse import quote

        if call.defaults is not None:
            headers[DEFAULTS_HEADER] = encode_json(dict(call.defaults))
        if call.traceparent:
            headers["traceparent"] = call.traceparent
        url = f"{self._url}/{quote(call.name, safe='')}"
        status, body = send_json_request(url, {} if call.args is None else call.args, headers)
        if status != 200:
            raise NotRecordedError(body["error"])
        return dict(body)


def _to_tool_result(body: dict[str, object]) -> ToolResult:
    return ToolResult(body["error"], True) if "error" in body else ToolResult(body["result"])
