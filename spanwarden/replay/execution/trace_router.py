"""Attribution of an agent service's spans and tool requests to attempts, by trace id."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from spanwarden.replay.execution.attempt_server import (
    SpanBuffer,
    build_json_response,
    get_requested_tool,
)
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader

_TRACEPARENT_PATTERN = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")
_AGENT_ROLES = (SpanRole.TOOL, SpanRole.MODEL, SpanRole.AGENT)
# Five export delays. A service may have several top-level spans, which can be in separate batches.
_IDLE_SECONDS = 0.1


class TurnTrace:
    """The trace of one turn, and the span ids that show whether it is complete."""

    def __init__(self, buffer: SpanBuffer) -> None:
        self.buffer = buffer
        self.trace_id = secrets.token_bytes(16)
        self._caller_span_id = secrets.token_bytes(8)
        self._span_ids = {self._caller_span_id, b""}
        self._parent_ids: set[bytes] = set()
        self._updated_event = asyncio.Event()

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id.hex()}-{self._caller_span_id.hex()}-01"

    @property
    def is_complete(self) -> bool:
        """Whether spans have arrived, and so has the parent of each. A parent ends last."""
        return bool(self._parent_ids) and self._parent_ids <= self._span_ids

    def add_spans(self, spans: Sequence[NormalizedSpan], size_bytes: int) -> None:
        self.buffer.add_spans(spans, size_bytes)
        if not self.buffer.is_over_limit:
            self._span_ids.update(span.span_id for span in spans)
            self._parent_ids.update(span.parent_id for span in spans)
            self._updated_event.set()

    async def wait_for_spans(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for the trace to be complete and idle."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while True:
                    self._updated_event.clear()
                    idle_timeout = _IDLE_SECONDS if self.is_complete else None
                    await asyncio.wait_for(self._updated_event.wait(), idle_timeout)


class TraceRouter:
    """Passes each span and tool request to the attempt that owns its trace id.

    A tool request or an agent's span with no such attempt could hide a violation in any attempt,
    so it resolves `error_future` with a message. The request is refused.
    """

    def __init__(self, reader: TraceReader, tools: list[dict[str, Any]]) -> None:
        self.connection_tasks: set[asyncio.Task[Any]] = set()
        self.closed_event = asyncio.Event()
        self.handshake_event = asyncio.Event()
        self.error_future: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._reader = reader
        self._tools = tools
        self._traces_by_id: dict[bytes, TurnTrace] = {}
        self._closed_trace_ids: set[bytes] = set()
        self._first_input_time_ns: int | None = None

    def open_trace(self, buffer: SpanBuffer) -> TurnTrace:
        """Return a new trace whose spans and tool requests are routed to `buffer`."""
        self._first_input_time_ns = self._first_input_time_ns or time.time_ns()
        trace = TurnTrace(buffer)
        self._traces_by_id[trace.trace_id] = trace
        return trace

    def close_trace(self, trace: TurnTrace) -> None:
        del self._traces_by_id[trace.trace_id]
        self._closed_trace_ids.add(trace.trace_id)

    def add_batch(self, batch: otlp.DecodedBatch, size_bytes: int) -> None:
        spans = self._reader.read_batch(batch)
        spans_by_trace_id: dict[bytes, list[NormalizedSpan]] = {}
        for span in spans:
            spans_by_trace_id.setdefault(span.trace_id, []).append(span)
        for trace_id, trace_spans in spans_by_trace_id.items():
            if trace := self._traces_by_id.get(trace_id):
                trace.add_spans(trace_spans, size_bytes * len(trace_spans) // len(spans))
            elif any(map(self._is_attempt_evidence, trace_spans)):
                self._report_unattributed("a span of an agent, model or tool", trace_id)

    def record_rejection(self, subject: str) -> None:
        if self._first_input_time_ns is not None:
            self._report_unattributed(subject, b"")

    async def handle_tool_request(self, request: Request) -> Response:
        match = _TRACEPARENT_PATTERN.match(request.headers.get("traceparent", ""))
        trace_id = bytes.fromhex(match[1]) if match else b""
        if trace := self._traces_by_id.get(trace_id):
            return await trace.buffer.handle_tool_request(request)
        if tool := get_requested_tool(request):
            message = self._report_unattributed(f"a request for the tool {tool[:100]}", trace_id)
            return build_json_response(404, error=message)
        self.handshake_event.set()
        return build_json_response(200, tools=self._tools)

    def _is_attempt_evidence(self, span: NormalizedSpan) -> bool:
        """Return whether `span` could change a verdict, unlike a health check or a warm-up."""
        if self._first_input_time_ns is None:
            return False
        # Node.js rounds a start time down to milliseconds.
        if max(span.start, span.end) < self._first_input_time_ns - 10**6:
            return False
        is_agent_span = span.role in _AGENT_ROLES and not span.is_implicit_agent
        return is_agent_span or not span.is_span or bool(span.unrecognized or span.read_error)

    def _report_unattributed(self, subject: str, trace_id: bytes) -> str:
        if trace_id in self._closed_trace_ids:
            message = (
                f"the service sent {subject} after its attempt had ended. It must finish a turn's "
                "work before it responds, or enclose that work in one span"
            )
        else:
            message = (
                f"the service sent {subject} that belongs to no attempt, because it has "
                f"{'another' if trace_id else 'no'} trace id. The service must continue the trace "
                "in each request's `traceparent` header, and send that header with tool requests"
            )
        if not self.error_future.done():
            self.error_future.set_result(message)
        return message
