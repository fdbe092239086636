"""Enforces the connection limit of the gRPC port by eviction.

gRPC can only refuse connections at its limit, which would let one client lock out the others. It
does not expose its sockets either, so they are found among the descriptors of the process.
"""

import asyncio
import os
import socket
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from spanwarden.collector.receivers.limits import ServerLimits

# Above the rate at which gRPC accepts connections on loopback.
_MAX_CONNECTIONS_PER_SECOND = 20_000
# The fields `tcpi_last_data_recv` and `tcpi_bytes_received` of Linux's `tcp_info`.
_TCP_INFO = struct.Struct("52xI72xQ")
# More than the HTTP/2 preface and settings, and less than those with the headers of one call.
_MAX_UNUSED_BYTES = 200


class _Connection(NamedTuple):
    is_unused: bool
    idle_milliseconds: int
    descriptor: int
    peer_address: tuple[str, int]


async def run_eviction_loop(port: int, limits: ServerLimits) -> None:
    """Call `evict_connections` until the task is canceled.

    The delay is too short for a client to reach `limits.max_unevicted_connections`, and there is
    none while connections are being evicted.
    """
    margin = limits.max_unevicted_connections - limits.max_connections
    while True:
        if not await asyncio.to_thread(evict_connections, port, limits.max_connections):
            await asyncio.sleep(margin / _MAX_CONNECTIONS_PER_SECOND)


def evict_connections(port: int, max_connections: int) -> int:
    """Close the connections to `port` above `max_connections`, and return their count.

    Each belongs to the host that has the most. Those that made no call are closed first, and then
    the least recently used. Only Linux reports either.
    """
    try:
        descriptors = list(map(int, os.listdir("/dev/fd")))  # noqa: PTH208 - builds no paths
    except OSError:  # no descriptor is free; the next call retries
        return 0
    if len(descriptors) <= max_connections:
        return 0
    connections_by_host = defaultdict(list)
    for connection in sorted(_iter_connections(descriptors, port)):
        connections_by_host[connection.peer_address[0]].append(connection)
    excess_count = max(sum(map(len, connections_by_host.values())) - max_connections, 0)
    for _ in range(excess_count):
        evicted = max(connections_by_host.values(), key=len).pop()
        with suppress(OSError), _borrow_socket(evicted.descriptor) as client:
            if client.getpeername() == evicted.peer_address:  # the descriptor was not reused
                client.shutdown(socket.SHUT_RDWR)
    return excess_count


def _iter_connections(descriptors: list[int], port: int) -> Iterator[_Connection]:
    for descriptor in descriptors:
        with suppress(OSError), _borrow_socket(descriptor) as client:
            if client.family != socket.AF_UNIX and client.getsockname()[1] == port:
                yield _Connection(*_read_activity(client), descriptor, client.getpeername())


def _read_activity(client: socket.socket) -> tuple[bool, int]:
    """Return the `is_unused` and `idle_milliseconds` of `client`."""
    if sys.platform != "linux":
        return False, 0
    info = client.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size)
    idle_milliseconds, received_bytes = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    return received_bytes < _MAX_UNUSED_BYTES, idle_milliseconds


@contextmanager
def _borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    """Yield `descriptor` as a socket. Closing a duplicate would release DuckDB's file lock."""
    client = socket.socket(fileno=descriptor)
    try:
        yield client
    finally:
        client.detach()
