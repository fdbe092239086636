"""The limits that keep one client from exhausting a server."""

import resource
from contextlib import suppress
from dataclasses import dataclass, field

from spanwarden.traces.otlp.protobuf import MAX_REQUEST_BYTES

_MAX_CONNECTIONS = 4096
# Three HTTP ports take one part each, and gRPC up to three. The rest is reserved for files.
_DESCRIPTORS_PER_CONNECTION = 8


def compute_max_connections() -> int:
    """Raise the soft `RLIMIT_NOFILE` if it is low, and return the connection limit of one port."""
    required_count = _MAX_CONNECTIONS * _DESCRIPTORS_PER_CONNECTION
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required_count:
        return _MAX_CONNECTIONS
    if hard_limit != resource.RLIM_INFINITY:
        required_count = min(required_count, hard_limit)
    with suppress(ValueError):  # macOS has a maximum below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_count, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_PER_CONNECTION


@dataclass(frozen=True)
class ServerLimits:
    """The limits of one port. The defaults are the production values."""

    max_connections: int = field(default_factory=compute_max_connections)
    read_timeout_seconds: float = 10
    """Applies to a handshake, to a request's headers, and to an interruption of its body."""
    min_body_bytes_per_second: int = 16 * 2**10
    max_header_bytes: int = 64 * 2**10
    max_buffered_bytes: int = 2 * MAX_REQUEST_BYTES
    """The total size of the OTLP/HTTP bodies that are being received or decoded."""
    message_timeout_seconds: float = 30
    """Applies to a whole gRPC message, because gRPC does not report partial progress."""
    max_streams_per_connection: int = 32
    idle_timeout_seconds: int = 75
    """Longer than an export interval, so that a request never races with the close."""
    grpc_idle_timeout_seconds: int = 35 * 60
    """Longer than a gRPC client's own idle timeout, because the client logs a server's close."""

    @property
    def max_unevicted_connections(self) -> int:
        """The count at which gRPC refuses connections. Eviction keeps the port below it."""
        return 3 * self.max_connections
