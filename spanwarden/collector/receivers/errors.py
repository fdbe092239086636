"""Maps failures to the gRPC codes and HTTP statuses that tell an exporter whether to retry."""

import logging
from collections.abc import Awaitable, Callable
from enum import Enum

from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanwarden.errors import InputError
from spanwarden.traces.otlp.protobuf import MAX_REQUEST_BYTES, RequestSummary, Signal

type RequestHandler = Callable[[Signal, bytes], Awaitable[RequestSummary]]
"""Ingests an OTLP protobuf request, and returns when it can be acknowledged."""
type RejectionCallback = Callable[[RejectionError], None]

# The Python SDK drops a batch if the retry delay exceeds the rest of its 10 s export timeout.
RETRY_SECONDS = 1
RETRY_INFO = error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_SECONDS})

EMPTY_SUMMARY = RequestSummary(0, 0, {})
"""The result of a metrics request, which is acknowledged and discarded."""

log = logging.getLogger(__name__)


class RejectionReason(Enum):
    """The cause of a rejection. Each value is a metric label, a gRPC code and an HTTP status."""

    UNDECODABLE = "undecodable", code_pb2.INVALID_ARGUMENT, 400
    UNAUTHENTICATED = "unauthenticated", code_pb2.UNAUTHENTICATED, 401
    FORBIDDEN = "forbidden", code_pb2.PERMISSION_DENIED, 403
    UNSUPPORTED = "unsupported", code_pb2.INVALID_ARGUMENT, 415
    TOO_LARGE = "too_large", code_pb2.RESOURCE_EXHAUSTED, 413
    OVERLOADED = "overloaded", code_pb2.UNAVAILABLE, 503
    INCOMPLETE = "incomplete", code_pb2.UNAVAILABLE, 503
    GRPC_ABORTED = "grpc_aborted", code_pb2.UNAVAILABLE, 503
    STORAGE = "storage", code_pb2.UNAVAILABLE, 503
    STOPPING = "stopping", code_pb2.UNAVAILABLE, 503
    INTERNAL = "internal", code_pb2.UNAVAILABLE, 503

    def __init__(self, label: str, grpc_code: int, http_status: int) -> None:
        self.label = label
        self.grpc_code = grpc_code
        self.http_status = http_status
        self.retryable = http_status == 503


class RejectionError(Exception):
    """Raised when an export request is rejected. `span_count` is 0 if it was not decoded."""

    def __init__(self, reason: RejectionReason, message: str, span_count: int = 0) -> None:
        super().__init__(message)
        self.reason = reason
        self.span_count = span_count

    def to_status(self) -> status_pb2.Status:
        status = status_pb2.Status(code=self.reason.grpc_code, message=str(self))
        if self.reason.retryable:
            status.details.add().Pack(RETRY_INFO)
        return status


def create_too_large_error() -> RejectionError:
    return RejectionError(
        RejectionReason.TOO_LARGE,
        f"the request is over {MAX_REQUEST_BYTES // 2**20} MiB; send smaller batches",
    )


def create_unauthenticated_error() -> RejectionError:
    return RejectionError(
        RejectionReason.UNAUTHENTICATED, "send the intake token as `Authorization: Bearer`"
    )


def create_overloaded_error() -> RejectionError:
    return RejectionError(
        RejectionReason.OVERLOADED, f"the ingestion backlog is full; retry in {RETRY_SECONDS} s"
    )


def create_incomplete_error(cause: str) -> RejectionError:
    return RejectionError(RejectionReason.INCOMPLETE, f"the request was not read whole: {cause}")


def to_rejection_error(error: Exception) -> RejectionError:
    """Convert `error` to a new `RejectionError`, and clear its traceback.

    An unexpected exception is retryable, so that a bug in the daemon loses no spans.
    """
    if isinstance(error, RejectionError):
        rejection = RejectionError(error.reason, str(error), error.span_count)
    elif isinstance(error, InputError):
        rejection = RejectionError(RejectionReason.UNDECODABLE, str(error))
    else:
        log.error("unexpected error while ingesting a request", exc_info=error)
        rejection = RejectionError(RejectionReason.INTERNAL, "internal error")
    # The frames reference the request, in a cycle that the garbage collector frees late.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return rejection


def build_export_response(summary: RequestSummary) -> Message:
    """Return the response to an accepted request, with the rejected count of `summary`.

    Without a rejected record, the responses of all signals have the same encoding.
    """
    if summary.rejected_events:
        log_response = ExportLogsServiceResponse()
        log_response.partial_success.rejected_log_records = summary.rejected_count
        log_response.partial_success.error_message = summary.rejected_events[0].describe_rejection()
        return log_response
    response = ExportTraceServiceResponse()
    if summary.rejected_count:
        response.partial_success.rejected_spans = summary.rejected_count
        response.partial_success.error_message = (
            "a span needs a trace id of 16 bytes and a span id of 8, neither all zeros"
        )
    return response
