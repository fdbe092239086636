"""The receiver for OTLP over gRPC."""

import asyncio
import logging
import math
import time
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from spanwarden.collector.receivers import errors
from spanwarden.collector.receivers.auth import UNAUTHENTICATED_ACCESS, AccessPolicy
from spanwarden.collector.receivers.errors import RejectionCallback, RejectionError, RequestHandler
from spanwarden.collector.receivers.limits import ServerLimits
from spanwarden.errors import InputError
from spanwarden.traces.otlp.protobuf import MAX_REQUEST_BYTES, Signal

if TYPE_CHECKING:
    from spanwarden.settings import TlsSettings

_SERVICE_NAMES: dict[Signal | None, str] = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    None: "opentelemetry.proto.collector.metrics.v1.MetricsService",
}
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
_ABORTED_MESSAGE = (
    "a gRPC export ended before its message was read. Unless the sender cancelled it, the batch "
    "is lost: set the exporter's `compression` to gzip or none, not zstd or snappy, and keep "
    f"batches under {MAX_REQUEST_BYTES // 2**20} MiB"
)
_WARNING_INTERVAL_SECONDS = 60

log = logging.getLogger(__name__)


class _ExportHandler(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(
        self,
        accept_request: RequestHandler,
        on_rejection: RejectionCallback,
        access: AccessPolicy,
        limits: ServerLimits,
    ) -> None:
        self._accept_request = accept_request
        self._on_rejection = on_rejection
        self._access = access
        self._timeout_seconds = limits.message_timeout_seconds
        self._next_warning_time = -math.inf
        # A streaming handler runs before the message is read, so it can apply a timeout.
        self._method_handlers = {
            f"/{service_name}/Export": grpc.stream_unary_rpc_method_handler(
                partial(self._handle_export, signal)
            )
            for signal, service_name in _SERVICE_NAMES.items()
        }

    def service(self, call_details: Any) -> Any:
        """Return the method handler for `call_details`, as `grpc.GenericRpcHandler` requires."""
        if self._access.token is not None:
            header = dict(call_details.invocation_metadata).get("authorization", "")
            if not self._access.is_authorized(header.encode(errors="replace")):
                return grpc.stream_unary_rpc_method_handler(self._reject_unauthenticated)
        return self._method_handlers.get(call_details.method)

    async def _handle_export(self, signal: Signal | None, _requests: Any, context: Any) -> bytes:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                payload = await context.read()
        except TimeoutError:
            cause = f"it took over {self._timeout_seconds:g} s to arrive"
            await self._abort_call(errors.create_incomplete_error(cause), context)
        except asyncio.CancelledError:
            self._report_aborted_call(context)
            raise
        if payload is grpc.aio.EOF:
            self._report_aborted_call(context)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the call has no complete message")
        try:
            summary = (
                await self._accept_request(signal, payload) if signal else errors.EMPTY_SUMMARY
            )
        except Exception as error:  # noqa: BLE001 - gRPC's default status is not retryable
            del payload  # or the traceback of the abort would reference it
            await self._abort_call(errors.to_rejection_error(error), context)
        return errors.build_export_response(summary).SerializeToString()

    def _report_aborted_call(self, context: Any) -> None:
        """Count and log a call without a message.

        Usually gRPC has already sent its own status. It exposes neither that status nor the
        `grpc-encoding` header, so the possible causes cannot be distinguished.
        """
        if (now := time.monotonic()) >= self._next_warning_time:
            self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
            log.warning("%s: %s", context.peer(), _ABORTED_MESSAGE)
        self._on_rejection(RejectionError(errors.RejectionReason.GRPC_ABORTED, _ABORTED_MESSAGE))

    async def _reject_unauthenticated(self, _requests: Any, context: Any) -> None:
        await self._abort_call(errors.create_unauthenticated_error(), context)

    async def _abort_call(self, rejection: RejectionError, context: Any) -> None:
        self._on_rejection(rejection)
        status_code = _STATUS_CODES[rejection.reason.grpc_code]
        await context.abort(status_code, str(rejection), _build_trailers(rejection))


async def start_grpc_server(
    address: str,
    accept_request: RequestHandler,
    on_rejection: RejectionCallback = lambda _: None,
    access: AccessPolicy = UNAUTHENTICATED_ACCESS,
    tls: TlsSettings | None = None,
    limits: ServerLimits | None = None,
) -> tuple[Any, int]:
    """Start a server on `address` (`host:port`); return the `grpc.aio.Server` and its port."""
    limits = limits or ServerLimits()
    handler = _ExportHandler(accept_request, on_rejection, access, limits)
    server = grpc.aio.server(handlers=[handler], options=_build_server_options(limits))
    try:
        if tls is None:
            port = server.add_insecure_port(address)
        else:
            key_pairs = [(tls.key.read_bytes(), tls.cert.read_bytes())]
            client_ca = tls.client_ca and tls.client_ca.read_bytes()
            credentials = grpc.ssl_server_credentials(key_pairs, client_ca, client_ca is not None)
            port = server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise InputError(f"cannot listen for gRPC on {address}: address already in use") from error
    await server.start()
    return server, port


def _build_server_options(limits: ServerLimits) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        # With SO_REUSEPORT, a second server could bind the port and receive half of the spans.
        ("grpc.so_reuseport", 0),
        # The margin admits new connections until `evict_connections` restores the limit.
        ("grpc.max_allowed_incoming_connections", limits.max_unevicted_connections),
        ("grpc.max_concurrent_streams", limits.max_streams_per_connection),
        ("grpc.server_handshake_timeout_ms", int(limits.read_timeout_seconds * 1000)),
        ("grpc.max_connection_idle_ms", limits.grpc_idle_timeout_seconds * 1000),
    ]


def _build_trailers(rejection: RejectionError) -> tuple[tuple[str, bytes], ...]:
    """Return the trailing metadata for `rejection`.

    The OpenTelemetry Collector reads the retry delay from the status details, and the Python SDK
    from a separate trailer.
    """
    status_details = ("grpc-status-details-bin", rejection.to_status().SerializeToString())
    retry_info = ("google.rpc.retryinfo-bin", errors.RETRY_INFO.SerializeToString())
    return (status_details, retry_info) if rejection.reason.retryable else (status_details,)
