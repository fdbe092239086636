"""Exports denial events from a process that has no OpenTelemetry SDK, such as `mcp-proxy`."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from spanwarden.client.denials import DENIAL_EVENT, ID_ATTRIBUTE, TOOL_ATTRIBUTE

_MAX_QUEUED_SPANS = 1000
_RETRY_SECONDS = 0.5
_match_traceparent = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}").match


class DenialExporter:
    """Sends OTLP/JSON requests in a thread, until `send_request` returns true for each."""

    def __init__(self, send_request: Callable[[dict[str, Any]], bool]) -> None:
        self._send_request = send_request
        self._spans: deque[dict[str, Any]] = deque(maxlen=_MAX_QUEUED_SPANS)
        self._lock = threading.Lock()
        self._is_running = False

    def export_denial(self, denial_id: str, tool: str, traceparent: str) -> None:
        """Queue a child span of `traceparent` with the denial's event, if that header is valid."""
        if not (match := _match_traceparent(traceparent)):
            return
        now = str(time.time_ns())
        attributes = [
            {"key": key, "value": {"stringValue": value}}
            for key, value in ((ID_ATTRIBUTE, denial_id), (TOOL_ATTRIBUTE, tool))
        ]
        span = {
            "traceId": match[1],
            "parentSpanId": match[2],
            "spanId": os.urandom(8).hex(),
            "name": DENIAL_EVENT,
            "startTimeUnixNano": now,
            "endTimeUnixNano": now,
            "events": [{"name": DENIAL_EVENT, "timeUnixNano": now, "attributes": attributes}],
        }
        with self._lock:
            self._spans.append(span)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._drain_queue, daemon=True).start()

    def _drain_queue(self) -> None:
        while spans := self._take_spans():
            while not self._send_request({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}):
                time.sleep(_RETRY_SECONDS)

    def _take_spans(self) -> list[dict[str, Any]]:
        with self._lock:
            spans = list(self._spans)
            self._spans.clear()
            self._is_running = bool(spans)
        return spans
