"""The receiver for OTLP over HTTP, as protobuf or JSON. For speed it is a plain ASGI app."""

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from compression import zstd
from typing import Any, NamedTuple

import msgspec
from google.protobuf.json_format import MessageToJson
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from spanwarden.collector.receivers import errors
from spanwarden.collector.receivers.auth import UNAUTHENTICATED_ACCESS, AccessPolicy
from spanwarden.collector.receivers.body_buffer import BodyBuffer
from spanwarden.collector.receivers.errors import (
    RejectionCallback,
    RejectionError,
    RejectionReason,
    RequestHandler,
)
from spanwarden.collector.receivers.limits import ServerLimits
from spanwarden.traces.otlp.json_encoding import to_protobuf
from spanwarden.traces.otlp.protobuf import MAX_REQUEST_BYTES, RequestSummary, Signal

_JSON_TYPE = b"application/json"
_PROTOBUF_TYPE = b"application/x-protobuf"
_SIGNALS: dict[str, Signal | None] = {"traces": "traces", "logs": "logs", "metrics": None}
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")
# A larger body is decoded in a worker thread.
_MAX_INLINE_JSON_BYTES = 64 * 2**10
_MAX_INLINE_COMPRESSED_BYTES = 4 * 2**10
# A body can inflate a thousandfold.
_MAX_CONCURRENT_DECODES = 2
# Empty gzip members cost CPU time, but do not count toward the limit on the inflated size.
_MAX_GZIP_MEMBERS = 4096
# zlib copies the input that follows a member, so the input is passed in slices.
_GZIP_SLICE_BYTES = 64 * 2**10


class JsonHandler(NamedTuple):
    handle_request: Callable[[bytes, str | None], Awaitable[Any]]
    """Takes a request body and the trace id of its `traceparent`, and returns the JSON response."""
    build_error_response: Callable[[str], Any] | None = None
    """If set, converts the message of any error to a JSON response that has status 200."""


class _HttpReceiver:
    def __init__(
        self,
        accept_request: RequestHandler,
        on_rejection: RejectionCallback,
        access: AccessPolicy,
        limits: ServerLimits,
        json_handlers: Mapping[str, JsonHandler],
    ) -> None:
        self._json_handlers = json_handlers
        self._accept_request = accept_request
        self._on_rejection = on_rejection
        self._access = access
        self._body_buffer = BodyBuffer(limits.max_buffered_bytes)
        self._decode_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_DECODES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The middleware's `send` is not used: it would replace an OTLP status with plain text.
        await RequestBodyLimitMiddleware(
            lambda _scope, limited_receive, _send: self._handle_request(
                scope, limited_receive, send
            ),
            MAX_REQUEST_BYTES,
        )(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if handler := self._json_handlers.get(scope["path"]):
            return await self._handle_json_request(handler, scope, receive, send)
        # Some SDKs put a vendor prefix before the standard path.
        name = scope["path"].rstrip("/").rpartition("/v1/")[2]
        if name not in _SIGNALS or scope["method"] != "POST":
            hint = b"POST OTLP to /v1/traces or /v1/logs\n"
            return await _send_response(send, 405 if name in _SIGNALS else 404, b"text/plain", hint)
        headers = dict(scope["headers"])
        media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        encoding = headers.get(b"content-encoding", b"").strip().lower() or b"identity"
        try:
            self._validate_headers(headers, media_type, encoding)
            body = await self._read_body(Request(scope, receive))
            summary = errors.EMPTY_SUMMARY
            if signal := _SIGNALS[name]:
                summary = await self._ingest_body(signal, body, media_type, encoding)
            status, message = 200, errors.build_export_response(summary)
        except ClientDisconnect:
            return None
        except Exception as error:  # noqa: BLE001 - every failure gets an OTLP status
            rejection = errors.to_rejection_error(error)
            self._on_rejection(rejection)
            status, message = rejection.reason.http_status, rejection.to_status()
        if media_type != _JSON_TYPE:
            return await _send_response(send, status, _PROTOBUF_TYPE, message.SerializeToString())
        text = MessageToJson(message, indent=None) if message.ByteSize() else "{}"
        return await _send_response(send, status, _JSON_TYPE, text.encode())

    async def _handle_json_request(
        self, handler: JsonHandler, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if scope["method"] != "POST":
            return await _send_response(
                send, 405, _JSON_TYPE, b'{"error":"the method must be POST"}'
            )
        headers = dict(scope["headers"])
        try:
            self._validate_access(headers)
            if not headers.get(b"content-type", b"").lower().startswith(_JSON_TYPE):
                message = "the content type must be application/json"
                raise RejectionError(RejectionReason.UNSUPPORTED, message)
            body = await self._read_body(Request(scope, receive))
            match = _TRACEPARENT.match(headers.get(b"traceparent", b""))
            trace_id = match[1].decode() if match else None
            status, response = 200, await handler.handle_request(body, trace_id)
        except ClientDisconnect:
            return None
        except Exception as error:  # noqa: BLE001 - every failure gets a JSON response
            rejection = errors.to_rejection_error(error)
            status, response = rejection.reason.http_status, {"error": str(rejection)}
            if handler.build_error_response:
                status, response = 200, handler.build_error_response(str(rejection))
        return await _send_response(send, status, _JSON_TYPE, msgspec.json.encode(response))

    def _validate_access(self, headers: dict[bytes, bytes]) -> None:
        if b"origin" in headers or not self._access.is_allowed_host(headers):
            message = "the request has an Origin header, or a Host that is not in allowed_hosts"
            raise RejectionError(RejectionReason.FORBIDDEN, message)
        if not self._access.is_authorized(headers.get(b"authorization", b"")):
            raise errors.create_unauthenticated_error()

    def _validate_headers(
        self, headers: dict[bytes, bytes], media_type: bytes, encoding: bytes
    ) -> None:
        self._validate_access(headers)
        if media_type not in (_JSON_TYPE, _PROTOBUF_TYPE, b"application/protobuf"):
            message = "the content type must be application/x-protobuf or application/json"
            raise RejectionError(RejectionReason.UNSUPPORTED, message)
        if encoding not in (b"identity", b"gzip", b"deflate", b"zstd"):
            message = "the content encoding must be gzip, deflate or zstd"
            raise RejectionError(RejectionReason.UNSUPPORTED, message)

    async def _read_body(self, request: Request) -> bytes:
        try:
            return await self._body_buffer.read_body(request.stream())
        except HTTPException:  # from `RequestBodyLimitMiddleware`
            raise errors.create_too_large_error() from None

    async def _ingest_body(
        self, signal: Signal, body: bytes, media_type: bytes, encoding: bytes
    ) -> RequestSummary:
        is_compressed = encoding != b"identity"
        if not is_compressed and media_type != _JSON_TYPE:
            payload = body
        # Even a small zstd body can inflate to the size limit.
        elif encoding != b"zstd" and len(body) <= (
            _MAX_INLINE_COMPRESSED_BYTES if is_compressed else _MAX_INLINE_JSON_BYTES
        ):
            payload = _decode_body(signal, body, media_type, encoding)
        else:
            with self._body_buffer.reserve_bytes(len(body)):
                async with self._decode_semaphore:
                    payload = await asyncio.to_thread(
                        _decode_body, signal, body, media_type, encoding
                    )
        return await self._accept_request(signal, payload)


def create_otlp_http_app(
    accept_request: RequestHandler,
    on_rejection: RejectionCallback = lambda _: None,
    access: AccessPolicy = UNAUTHENTICATED_ACCESS,
    limits: ServerLimits | None = None,
    json_handlers: Mapping[str, JsonHandler] | None = None,
) -> ASGIApp:
    return _HttpReceiver(
        accept_request, on_rejection, access, limits or ServerLimits(), json_handlers or {}
    )


def _decode_body(signal: Signal, body: bytes, media_type: bytes, encoding: bytes) -> bytes:
    """Convert `body` to an uncompressed OTLP protobuf request."""
    if body and encoding != b"identity":
        try:
            body = (
                _decompress_gzip(body)
                if encoding == b"gzip"
                else _decompress_stream(body, encoding)
            )
        except (zlib.error, zstd.ZstdError) as error:
            message = f"the body is not valid {encoding.decode()}: {error}"
            raise RejectionError(RejectionReason.UNDECODABLE, message) from error
        if len(body) > MAX_REQUEST_BYTES:
            raise errors.create_too_large_error()
    return to_protobuf(signal, body) if media_type == _JSON_TYPE else body


def _decompress_gzip(body: bytes) -> bytes:
    """Return at most `MAX_REQUEST_BYTES + 1` bytes of the decompressed `body`.

    The `gzip` module reads padding and header fields one byte at a time, in Python.
    """
    parts, remaining_bytes, member_count = [], MAX_REQUEST_BYTES + 1, 1
    decompressor = zlib.decompressobj(wbits=31)
    for offset in range(0, len(body), _GZIP_SLICE_BYTES):
        data = body[offset : offset + _GZIP_SLICE_BYTES]
        while remaining_bytes and (data := data.lstrip(b"\0") if decompressor.eof else data):
            if decompressor.eof:
                decompressor, member_count = zlib.decompressobj(wbits=31), member_count + 1
            if member_count > _MAX_GZIP_MEMBERS:
                message = f"the body has over {_MAX_GZIP_MEMBERS} gzip members"
                raise RejectionError(RejectionReason.TOO_LARGE, message)
            parts.append(decompressor.decompress(data, remaining_bytes))
            remaining_bytes -= len(parts[-1])
            data = decompressor.unused_data
    if remaining_bytes and not decompressor.eof:
        raise zlib.error("the last member is truncated")
    return b"".join(parts)


def _decompress_stream(body: bytes, encoding: bytes) -> bytes:
    """Return at most `MAX_REQUEST_BYTES + 1` bytes of the decompressed `body`."""
    decompressor = zstd.ZstdDecompressor() if encoding == b"zstd" else zlib.decompressobj()
    data = decompressor.decompress(body, MAX_REQUEST_BYTES + 1)
    if len(data) <= MAX_REQUEST_BYTES and (decompressor.unused_data or not decompressor.eof):
        raise zlib.error("expected exactly one complete stream")
    return data


async def _send_response(send: Send, status: int, media_type: bytes, body: bytes) -> None:
    headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(body))]
    if status == 503:
        headers.append((b"retry-after", b"%d" % errors.RETRY_SECONDS))
    elif status == 405:
        headers.append((b"allow", b"POST"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
