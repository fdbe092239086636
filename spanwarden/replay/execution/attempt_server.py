"""The loopback server that receives the spans and tool calls of an attempt.

A server handles one attempt or one agent service at a time, each on a new port. The port proxies
each connection to the gRPC or the HTTP server according to its first bytes, so one URL works for
every exporter. Tool requests go directly to the HTTP server, under a new path for each port,
because proxying would triple the number of sockets for each call.
"""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwarden.client.stubs import CONTROL_FLOW_KIND, DEFAULTS_HEADER, TOOL_KIND_HEADER
from spanwarden.collector.receivers.grpc import start_grpc_server
from spanwarden.collector.receivers.http import create_otlp_http_app
from spanwarden.collector.receivers.listener import bind_listener, serve_app
from spanwarden.replay.execution.tool_stubs import ToolStubRegistry
from spanwarden.traces.model import Trajectory
from spanwarden.traces.normalization.span import NormalizedSpan
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from spanwarden.traces.uncorrelated_events import summarize_batch

MAX_EXPORTED_BYTES = 256 * 2**20

_TOOLS_PATH = "/tools"
_EPHEMERAL_ADDRESS = "127.0.0.1:0"
_HTTP2_PREFACE = b"PRI"
_DRAIN_TIMEOUT_SECONDS = 1
_SPAN_OVERHEAD_BYTES = 500


class AttemptUrls(NamedTuple):
    otlp: str
    tools: str


class RequestHandler(Protocol):
    """The recipient of the spans and tool requests that arrive on one port."""

    closed_event: asyncio.Event
    connection_tasks: set[asyncio.Task[Any]]

    def add_batch(self, batch: otlp.DecodedBatch, size_bytes: int) -> None: ...

    def record_rejection(self, subject: str) -> None:
        """Record that `subject`, which may be a tool call, was rejected for its ids."""

    async def handle_tool_request(self, request: Request) -> Response: ...


class SpanBuffer:
    """The spans, tool stubs and open connections of one attempt."""

    def __init__(
        self, reader: TraceReader, stub_registry: ToolStubRegistry, tools: list[dict[str, Any]]
    ) -> None:
        self.stub_registry = stub_registry
        self._tools = tools
        self.updated_event = asyncio.Event()
        self.closed_event = asyncio.Event()
        self.handshake_event = asyncio.Event()
        self.connection_tasks: set[asyncio.Task[Any]] = set()
        self.rejected_subject: str | None = None
        self._reader = reader
        self._size_bytes = 0
        self._spans_by_trace_id: dict[bytes, dict[bytes, NormalizedSpan]] = {}

    @property
    def is_over_limit(self) -> bool:
        return self._size_bytes > MAX_EXPORTED_BYTES

    def add_batch(self, batch: otlp.DecodedBatch, size_bytes: int) -> None:
        self.add_spans(self._reader.read_batch(batch), size_bytes)

    def record_rejection(self, subject: str) -> None:
        self.rejected_subject = subject

    def add_spans(self, spans: Sequence[NormalizedSpan], size_bytes: int) -> None:
        self._size_bytes += size_bytes + _SPAN_OVERHEAD_BYTES * len(spans)
        for span in () if self.is_over_limit else spans:
            self._spans_by_trace_id.setdefault(span.trace_id, {}).setdefault(span.span_id, span)
        self.updated_event.set()

    def list_tools(self) -> list[dict[str, Any]]:
        return self._tools

    async def handle_tool_request(self, request: Request) -> Response:
        return await _handle_tool_request(self, request)

    def build_trajectories(self) -> list[Trajectory]:
        """Return the agent traces received so far, sorted by start time."""
        traces = [
            self._reader.assemble_trajectory(trace_id, spans.values())
            for trace_id, spans in self._spans_by_trace_id.items()
            if any(span.is_span for span in spans.values())
        ]
        return sorted((t for t in traces if t.is_agent), key=lambda trace: trace.run.start)

    async def drain_connections(self) -> None:
        """Wait for open connections to close, to receive spans sent just before the agent exit."""
        if self.connection_tasks:
            await asyncio.wait(self.connection_tasks, timeout=_DRAIN_TIMEOUT_SECONDS)


class AttemptServer:
    def __init__(self) -> None:
        self._handler: RequestHandler
        self._otlp_app = create_otlp_http_app(self._accept_request)
        self._grpc_port = self._http_port = 0
        self._tools_path = ""

    @contextlib.asynccontextmanager
    async def run_servers(self) -> AsyncIterator[None]:
        server, self._grpc_port = await start_grpc_server(_EPHEMERAL_ADDRESS, self._accept_request)
        try:
            listener = bind_listener(_EPHEMERAL_ADDRESS, "an attempt")
            self._http_port = listener.getsockname()[1]
            async with serve_app(self._serve_http, listener):
                yield
        finally:
            await server.stop(None)

    @contextlib.asynccontextmanager
    async def open_attempt_port(self, handler: RequestHandler) -> AsyncIterator[AttemptUrls]:
        """Yield new URLs whose requests are routed to `handler`."""

        def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._proxy_connection(reader, writer))
            handler.connection_tasks.add(task)
            task.add_done_callback(handler.connection_tasks.discard)

        self._handler = handler
        self._tools_path = f"/{secrets.token_hex(8)}{_TOOLS_PATH}"
        proxy = await asyncio.start_server(accept_connection, "127.0.0.1", 0)
        try:
            yield AttemptUrls(
                otlp=f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
                tools=f"http://127.0.0.1:{self._http_port}{self._tools_path}",
            )
        finally:
            proxy.close()
            handler.closed_event.set()
            for task in handler.connection_tasks:
                task.cancel()

    async def _proxy_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            prefix = await reader.readexactly(len(_HTTP2_PREFACE))
            port = self._grpc_port if prefix == _HTTP2_PREFACE else self._http_port
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(upstream_writer):
                upstream_writer.write(prefix)
                await asyncio.gather(
                    _copy_stream(reader, upstream_writer), _copy_stream(upstream_reader, writer)
                )

    async def _accept_request(self, signal: otlp.Signal, payload: bytes) -> otlp.RequestSummary:
        batch = otlp.decode_request(signal, payload)
        self._handler.add_batch(batch, len(payload))
        if (summary := summarize_batch(batch)).rejected_count:
            self._handler.record_rejection("a span" if signal == "traces" else "a tool's log event")
        return summary

    async def _serve_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not f"{scope['path']}/".startswith(f"{self._tools_path}/"):
            return await self._otlp_app(scope, receive, send)
        with contextlib.suppress(ClientDisconnect):
            response = await self._handler.handle_tool_request(Request(scope, receive))
            await response(scope, receive, send)
        return None


async def _copy_stream(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with contextlib.closing(target), contextlib.suppress(OSError):
        while data := await source.read(2**16):
            target.write(data)
            await target.drain()


def get_requested_tool(request: Request) -> str:
    """Return the tool's name in the path of `request`. It is empty for the handshake."""
    return str(request.scope["path"]).partition(_TOOLS_PATH)[2].strip("/")


async def _handle_tool_request(buffer: SpanBuffer, request: Request) -> Response:
    registry = buffer.stub_registry
    tool = get_requested_tool(request)
    if not tool:
        buffer.handshake_event.set()
        return build_json_response(200, tools=buffer.list_tools())
    if request.method != "POST":
        return build_json_response(405, error="POST the tool's arguments as JSON")
    kind = request.headers.get(TOOL_KIND_HEADER)
    if kind == CONTROL_FLOW_KIND:
        registry.add_local_tool(tool)
    if kind and registry.is_local_tool(tool):
        if kind != CONTROL_FLOW_KIND and (hint := registry.unconfirmed_hints.get(tool)):
            registry.unmatched_call_hints[:1] = [hint]
            return build_json_response(404, error=hint)
        return build_json_response(200, local=True)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > otlp.MAX_REQUEST_BYTES:
            message = f"the arguments exceed {otlp.MAX_REQUEST_BYTES} bytes"
            return build_json_response(413, error=message)
    try:
        args = json.loads(body or b"{}")
        defaults = request.headers.get(DEFAULTS_HEADER)
        stub = registry.resolve_stub(tool, args, dict(json.loads(defaults)) if defaults else None)
    except ValueError, TypeError, RecursionError:
        message = f"the arguments sent for {tool} are not JSON"
        registry.unmatched_call_hints[:1] = [message]
        return build_json_response(400, error=message)
    if stub is None:
        return build_json_response(404, error=registry.format_missing_stub_hint(tool, args))
    if stub.delay:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(buffer.closed_event.wait(), stub.delay)
    if stub.error is not None:
        return build_json_response(200, error=stub.error)
    return build_json_response(200, result=stub.result)


def build_json_response(status: int, **fields: Any) -> Response:
    # `JSONResponse` rejects lone surrogates and NaN, which tool arguments and results may contain.
    return Response(json.dumps(fields), status, media_type="application/json")
