"""Timeouts, connection limits and protocol upgrades, through real sockets."""

import asyncio
import subprocess
import sys
from compression import zstd
from contextlib import asynccontextmanager, closing, suppress

import grpc
import pytest
import uvloop

from spanwarden.collector.receivers.auth import AccessPolicy
from spanwarden.collector.receivers.errors import EMPTY_SUMMARY
from spanwarden.collector.receivers.grpc import start_grpc_server
from spanwarden.collector.receivers.grpc_connections import evict_connections
from spanwarden.collector.receivers.http import create_otlp_http_app
from spanwarden.collector.receivers.limits import ServerLimits
from spanwarden.collector.receivers.listener import bind_listener, serve_app
from tests.support.daemon_process import GRPC_METHODS

HEAD = b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
SHORT_TIMEOUTS = ServerLimits(read_timeout_seconds=0.1, message_timeout_seconds=0.1)


class Receiver:
    """Records the accepted payloads and the rejections of the servers that it starts."""

    def __init__(self):
        self.payloads, self.rejections, self._writers = [], [], []

    async def accept_request(self, _signal, payload):
        self.payloads.append(payload)
        return EMPTY_SUMMARY

    @asynccontextmanager
    async def serve_http(self, limits=None, access=None, **options):
        listener = bind_listener("127.0.0.1:0", "a test")
        self.port = listener.getsockname()[1]
        app = create_otlp_http_app(
            self.accept_request, self.rejections.append, access or AccessPolicy(), limits
        )
        async with serve_app(app, listener, limits, **options), asyncio.timeout(60):
            yield
            for writer in self._writers:
                writer.close()

    @asynccontextmanager
    async def serve_grpc(self, limits, access=None):
        server, self.port = await start_grpc_server(
            "127.0.0.1:0",
            self.accept_request,
            self.rejections.append,
            access or AccessPolicy(),
            limits=limits,
        )
        options = [("grpc.enable_http_proxy", 0)]
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{self.port}", options) as channel:
                async with asyncio.timeout(60):
                    yield channel
        finally:
            await server.stop(None)

    async def open_connection(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._writers.append(writer)
        writer.write(data)
        return reader, writer


@pytest.fixture
def receiver():
    return Receiver()


def build_request(body, length=None):
    return HEAD + b"Content-Length: %d\r\n\r\n" % (length or len(body)) + body


async def read_status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def read_until_closed(reader):
    with suppress(ConnectionResetError):
        return await reader.read()
    return b""


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("write_size", [1, 1000])
@pytest.mark.parametrize(
    "framing",
    [b"Content-Length: 4\r\n\r\nspan", b"Transfer-Encoding: chunked\r\n\r\n4\r\nspan\r\n0\r\n\r\n"],
)
def test_upgrade_request_is_read_completely(receiver, run_loop, write_size, framing):
    data = (HEAD + UPGRADE + framing) * 2

    async def send_requests():
        async with receiver.serve_http():
            reader, writer = await receiver.open_connection()
            for offset in range(0, len(data), write_size):
                writer.write(data[offset : offset + write_size])
                await asyncio.sleep(0)
            return [await read_status(reader), await read_status(reader)]

    assert run_loop(send_requests()) == [200, 200]
    assert receiver.payloads == [b"span", b"span"]


@pytest.mark.parametrize(
    ("data", "expected_payloads"),
    [
        pytest.param(b"", [], id="nothing"),
        pytest.param(HEAD, [], id="headers"),
        pytest.param(build_request(b"sp", 4), [], id="body"),
        pytest.param(build_request(b"span") + HEAD, [b"span"], id="second_request"),
    ],
)
def test_stalled_http_connection_is_closed(receiver, data, expected_payloads):
    async def stall_request():
        async with receiver.serve_http(SHORT_TIMEOUTS):
            reader, _ = await receiver.open_connection(data)
            return await read_until_closed(reader)

    assert uvloop.run(stall_request()).count(b"200 OK") == len(expected_payloads)
    assert receiver.payloads == expected_payloads


@pytest.mark.parametrize("prefix", [HEAD + b"Padding: ", build_request(b"x", 10**6)])
def test_client_below_minimum_rate_is_disconnected(receiver, prefix):
    async def send_slowly():
        async with receiver.serve_http(SHORT_TIMEOUTS):
            reader, writer = await receiver.open_connection(prefix)
            read_task = asyncio.create_task(read_until_closed(reader))
            while not read_task.done():
                writer.write(b"x")
                await asyncio.wait([read_task], timeout=0.02)
            return read_task.result()

    assert asyncio.run(send_slowly()) == b""


def test_unbounded_headers_are_rejected(receiver):
    async def send_headers():
        async with receiver.serve_http(ServerLimits(max_header_bytes=1000)):
            reader, _ = await receiver.open_connection(HEAD + b"Padding: " + b"x" * 1000)
            return await read_status(reader)

    assert uvloop.run(send_headers()) == 400


def test_new_connection_evicts_idle_connection(receiver):
    async def exceed_limit():
        async with receiver.serve_http(ServerLimits(max_connections=3, read_timeout_seconds=600)):
            idle_readers = [(await receiver.open_connection())[0] for _ in range(5)]
            reader, _ = await receiver.open_connection(build_request(b"span"))
            for idle_reader in idle_readers[:3]:
                await read_until_closed(idle_reader)
            return await read_status(reader)

    assert uvloop.run(exceed_limit()) == 200


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
def test_connection_in_tls_handshake_is_evicted(receiver, tmp_path, run_loop):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    options = {"ssl_certfile": tmp_path / "cert", "ssl_keyfile": tmp_path / "key"}

    async def exceed_limit():
        limits = ServerLimits(max_connections=1, read_timeout_seconds=600)
        async with receiver.serve_http(limits, **options), asyncio.timeout(30):
            reader, _ = await receiver.open_connection()
            await receiver.open_connection()
            return await read_until_closed(reader)

    assert run_loop(exceed_limit()) == b""


def test_stalled_upload_is_evicted_for_complete_request(receiver):
    async def exceed_limit():
        async with receiver.serve_http(ServerLimits(max_buffered_bytes=1000)):
            stalled_reader, _ = await receiver.open_connection(build_request(bytes(999), 2000))
            first_reader, writer = await receiver.open_connection(build_request(b"x"))
            await read_status(first_reader)
            writer.write(build_request(b"span"))
            return await read_status(first_reader), await read_status(stalled_reader)

    assert uvloop.run(exceed_limit()) == (200, 503)
    assert receiver.payloads == [b"x", b"span"]
    assert [rejection.reason.label for rejection in receiver.rejections] == ["incomplete"]


@pytest.mark.parametrize("ends_stream", [False, True])
def test_grpc_call_without_message_is_rejected_as_retryable(receiver, ends_stream):
    async def stall_call():
        async with receiver.serve_grpc(ServerLimits(message_timeout_seconds=0.1)) as channel:
            call = channel.stream_unary(GRPC_METHODS["traces"])()
            if ends_stream:
                await call.done_writing()
            return await call.code()

    assert uvloop.run(stall_call()) is grpc.StatusCode.UNAVAILABLE
    assert receiver.payloads == []


def build_grpc_call(encoding, message):
    """Return the HTTP/2 frames of an export, since Python's gRPC client has no zstd or snappy."""
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": GRPC_METHODS["traces"],
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "grpc-encoding": encoding,
    }
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    data = b"\1" + len(message).to_bytes(4) + message
    # The type, flags, stream id and payload of a SETTINGS, a HEADERS and a DATA frame.
    frames = (4, 0, 0, b""), (1, 4, 1, block), (0, 1, 1, data)
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(
        len(payload).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + payload
        for kind, flags, stream_id, payload in frames
    )


def test_grpc_export_with_unsupported_compression_is_counted_and_logged(receiver, caplog):
    async def send_calls():
        async with receiver.serve_grpc(None):
            for count, encoding in enumerate(("zstd", "snappy"), 1):
                call = build_grpc_call(encoding, zstd.compress(b"span"))
                reader, writer = await receiver.open_connection(call)
                with closing(writer):
                    await reader.readuntil(b"Error parsing 'grpc-encoding' metadata")
                    while len(receiver.rejections) < count:
                        await asyncio.sleep(0.01)

    uvloop.run(send_calls())

    assert [rejection.reason.label for rejection in receiver.rejections] == ["grpc_aborted"] * 2
    assert caplog.text.count("not zstd or snappy") == 1
    assert receiver.payloads == []


@pytest.mark.parametrize(
    ("size_bytes", "end", "expected_status"), [(4, None, 200), (4, -1, 400), (2**26 + 1, None, 413)]
)
def test_http_decompresses_zstd_up_to_the_size_limit(receiver, size_bytes, end, expected_status):
    request = build_request(zstd.compress(bytes(size_bytes))[:end])

    async def send_request():
        async with receiver.serve_http():
            data = request.replace(HEAD, HEAD + b"Content-Encoding: zstd\r\n")
            return await read_status((await receiver.open_connection(data))[0])

    assert uvloop.run(send_request()) == expected_status
    assert receiver.payloads == ([bytes(4)] if expected_status == 200 else [])


def test_grpc_connection_without_handshake_is_closed(receiver):
    async def stall_handshake():
        async with receiver.serve_grpc(SHORT_TIMEOUTS):
            reader, writer = await receiver.open_connection()
            with closing(writer):
                await read_until_closed(reader)
                return reader.at_eof() or reader.exception()

    assert uvloop.run(stall_handshake())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a socket's activity")
def test_grpc_exporter_is_neither_refused_nor_evicted_during_a_connection_flood(receiver):
    limits = ServerLimits(max_connections=8)

    async def open_connections(count):
        for _ in range(count):
            reader, _ = await receiver.open_connection()
            assert await reader.read(1)  # The server's settings show that it was accepted.

    async def export_during_flood():
        async with receiver.serve_grpc(limits) as channel:
            export = channel.unary_unary(GRPC_METHODS["traces"])
            await open_connections(2 * limits.max_connections)
            await export(b"first")
            await asyncio.sleep(0.02)  # Idle time has a resolution of up to 10 ms.
            await open_connections(limits.max_connections - 1)
            evicted_count = evict_connections(receiver.port, 2)
            await export(b"second")
            return evicted_count

    assert uvloop.run(export_during_flood()) == 3 * limits.max_connections - 2
    assert receiver.payloads == [b"first", b"second"]


def test_metrics_require_intake_token(receiver):
    method = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"

    async def export_metrics():
        async with receiver.serve_grpc(None, AccessPolicy("token")) as channel:
            grpc_code = await channel.unary_unary(method)(b"").code()
        async with receiver.serve_http(access=AccessPolicy("token")):
            request = build_request(b"x").replace(b"/traces", b"/metrics")
            reader, _ = await receiver.open_connection(request)
            return grpc_code, await read_status(reader)

    assert uvloop.run(export_metrics()) == (grpc.StatusCode.UNAUTHENTICATED, 401)
