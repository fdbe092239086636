"""A proxy on standard input and output that intercepts the tool calls to an MCP server.

python -m spanwarden.client.mcp_proxy [--tools-url URL] -- SERVER_COMMAND...
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

from spanwarden.client import sessions
from spanwarden.client.ancestors import find_ancestor_variables
from spanwarden.client.calls import Conversation, Interceptor, Proceed, ToolCall, ToolResult
from spanwarden.client.guard import ON_UNAVAILABLE_VARIABLE
from spanwarden.client.interception import CHECKED_META_KEY, GUARD_URL_VARIABLE, install_interceptor
from spanwarden.client.stubs import TOOLS_URL_VARIABLE, NotRecordedError, StubInterceptor

_INVALID_REQUEST_CODE = -32600
_INTERNAL_ERROR_CODE = -32603
# The intake token is not inherited, because an MCP client withholds secrets on purpose.
_GUARD_VARIABLES = (
    GUARD_URL_VARIABLE,
    ON_UNAVAILABLE_VARIABLE,
    sessions.SESSION_ID_VARIABLE,
    sessions.USER_ID_VARIABLE,
    sessions.SERVICE_VARIABLE,
    sessions.RESOURCE_VARIABLE,
)

type _Message = dict[str, Any]


def run_proxy(server_command: Sequence[str], tools_url: str | None = None) -> int:
    """Relay MCP messages to `server_command` until it exits, and return its exit status.

    Without an interceptor, the server replaces this process. Raises `OSError` if the server cannot
    start or the handshake fails, and `ValueError` for an invalid guard setting.
    """
    if shutil.which(server_command[0]) is None:
        raise FileNotFoundError(f"the MCP server's command {server_command[0]!r} was not found")
    interceptors: list[Interceptor] = []
    server_environment = dict(os.environ)
    # Most MCP clients start a server with only a few of their environment variables.
    inherited = find_ancestor_variables((TOOLS_URL_VARIABLE, *_GUARD_VARIABLES))
    os.environ.update({name: value for name, value in inherited.items() if not os.getenv(name)})
    install_interceptor(interceptors.append, tools_url)
    if not interceptors:
        os.execvpe(server_command[0], list(server_command), server_environment)
    # A server that uses `@recorded` would otherwise have each call counted twice.
    server_environment.pop(GUARD_URL_VARIABLE, None)
    server = subprocess.Popen(
        server_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=server_environment
    )
    assert server.stdin
    assert server.stdout
    relay = _MessageRelay(interceptors[0], sys.stdout.buffer, server.stdin)
    # A daemon thread that blocks on `sys.stdin` would abort the interpreter's shutdown.
    client_input = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    threading.Thread(target=relay.read_client, args=(client_input,), daemon=True).start()
    relay.read_server(server.stdout)
    return server.wait()


def build_call_result(result: ToolResult) -> _Message:
    """Return `result` as the result of an MCP `tools/call` request."""
    content = {"content": [{"type": "text", "text": result.text}], "isError": result.is_error}
    structured = {"structuredContent": result.value} if isinstance(result.value, dict) else {}
    return {"resultType": "complete", **content, **structured}


class _MessageWriter:
    """A pipe that several threads write to. Messages are dropped after its reader has exited."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._lock = threading.Lock()

    def write_message(self, message: _Message) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._stream.write(json.dumps(message).encode() + b"\n")
            self._stream.flush()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stream.close()


class _MessageRelay:
    def __init__(
        self, interceptor: Interceptor, client_output: IO[bytes], server_input: IO[bytes]
    ) -> None:
        self._interceptor = interceptor
        self._is_test = isinstance(interceptor, StubInterceptor)
        self._client_output = _MessageWriter(client_output)
        self._server_input = _MessageWriter(server_input)
        self._conversation = Conversation(turn_id=os.urandom(16).hex())
        self._response_handlers: dict[str, Callable[[_Message], None]] = {}

    def read_client(self, stream: IO[bytes]) -> None:
        """Relay the client's messages, and close the server's input after the last one."""
        call_threads: list[threading.Thread] = []
        for line in filter(bytes.strip, stream):
            message = _parse_message(line)
            if message is None:
                # The server might read a batch or invalid JSON as a call, so neither is relayed.
                self._send_error(None, _INVALID_REQUEST_CODE, "expected one JSON object per line")
            elif message.get("method") == "tools/call":
                call_threads = [thread for thread in call_threads if thread.is_alive()]
                call_threads.append(threading.Thread(target=self._handle_call, args=(message,)))
                call_threads[-1].start()
            else:
                if self._is_test and message.get("method") == "tools/list":
                    self._response_handlers[repr(message.get("id"))] = _remove_output_schemas
                elif not self._is_test and message.get("method") == "notifications/cancelled":
                    self._cancel_call(message.get("params"))
                self._server_input.write_message(message)
        for thread in call_threads:
            thread.join()
        self._server_input.close()

    def read_server(self, stream: IO[bytes]) -> None:
        for line in stream:
            if (message := _parse_message(line)) is None:
                sys.stderr.buffer.write(line)
                continue
            request_key = None if "method" in message else repr(message.get("id"))
            if request_key and (handler := self._response_handlers.pop(request_key, None)):
                handler(message)
            self._client_output.write_message(message)

    def _handle_call(self, request: _Message) -> None:
        request_id = request.get("id")
        try:
            params = request["params"]
            meta = params.get("_meta") or {}
            call = ToolCall(
                params["name"],
                params.get("arguments") or {},
                traceparent=meta.get("traceparent"),
                read_conversation=lambda: self._conversation,
            )
            is_checked = meta.get(CHECKED_META_KEY) is True and not self._is_test
            decision = Proceed() if is_checked else self._interceptor.decide_call(call)
        except NotRecordedError as error:
            decision = ToolResult(str(error), is_error=True)
        except Exception as error:  # noqa: BLE001 (the client waits for a response)
            self._send_error(request_id, _INTERNAL_ERROR_CODE, f"the call did not run: {error!r}")
            return
        if isinstance(decision, ToolResult):
            response = {"jsonrpc": "2.0", "id": request_id, "result": build_call_result(decision)}
            self._client_output.write_message(response)
            return
        if report := decision.report_result:
            self._response_handlers[repr(request_id)] = lambda r: report(_to_tool_result(r))
        self._server_input.write_message(request)

    def _cancel_call(self, params: Any) -> None:
        """Report an unknown outcome, because the server need not respond to a canceled call."""
        request_id = params.get("requestId") if isinstance(params, dict) else None
        if handler := self._response_handlers.pop(repr(request_id), None):
            handler({})

    def _send_error(self, request_id: Any, code: int, text: str) -> None:
        error = {"code": code, "message": text}
        self._client_output.write_message({"jsonrpc": "2.0", "id": request_id, "error": error})


def _parse_message(line: bytes) -> _Message | None:
    try:
        message = json.loads(line)
    except ValueError, RecursionError:
        return None
    return message if isinstance(message, dict) else None


def _remove_output_schemas(response: _Message) -> None:
    """Remove each `outputSchema`, because a stub may lack the structured content it requires."""
    for tool in response.get("result", {}).get("tools", ()):
        tool.pop("outputSchema", None)


def _to_tool_result(response: _Message) -> ToolResult | None:
    """Return the result in `response`, or `None` if it has none, as for a task that continues."""
    try:
        if "error" in response:
            return ToolResult(response["error"]["message"], is_error=True)
        result = response["result"]
        if result.get("resultType") == "input_required":
            return ToolResult("", is_error=True)
        data = result.get("structuredContent")
        blocks = result["content"] if data is None else result.get("content", ())
        blocks = [block.get("resource", block) for block in blocks]
        text = "\n".join(block["text"] for block in blocks if "text" in block)
    except AttributeError, KeyError, TypeError:
        return None
    # A server wraps a value that is not an object in the key `result`.
    is_text = data is None or (text and isinstance(data, dict) and data.keys() == {"result"})
    return ToolResult(text if is_text else data, bool(result.get("isError")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tools-url", help="defaults to $SPANWARDEN_TOOLS_URL")
    parser.add_argument("server_command", nargs="+")
    options = parser.parse_args()
    try:
        sys.exit(run_proxy(options.server_command, options.tools_url))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
