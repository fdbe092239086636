"""The scripted calls, real tools and tracer provider that the four adapter scenarios share."""

import json
import os
import sys
from pathlib import Path

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

ARGUMENTS = {"order_id": "991"}
MCP_SERVER_ARGUMENTS = [str(Path(__file__).with_name("mcp_server.py"))]
if IS_GUARDED := "SPANWARDEN_GUARD_URL" in os.environ:
    PROXY_ARGUMENTS = ["-m", "spanwarden.client.mcp_proxy", "--", sys.executable]
    MCP_SERVER_ARGUMENTS = [*PROXY_ARGUMENTS, *MCP_SERVER_ARGUMENTS, "failing_mcp_tool"]

tracer_provider = TracerProvider()
tracer_provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))


def read_tool_names():
    """Return the tools that the model calls in order, which the user's message lists."""
    return json.load(sys.stdin)["messages"][-1]["content"].split()


def log_real_call(tool):
    with Path("ledger").open("a") as file:
        print(tool, file=file)
    return "real"


def sync_tool(order_id: str, verbose: bool = False) -> dict:
    """Return an object."""
    return log_real_call("sync_tool")


async def async_tool(order_id: str) -> str:
    """Return JSON text."""
    return log_real_call("async_tool")


def failing_tool(order_id: str) -> str:
    """Has a stub with an error."""
    return log_real_call("failing_tool")


def inner_tool(order_id: str) -> str:
    """Belongs to the sub-agent."""
    return log_real_call("inner_tool")


def local_tool(order_id: str) -> str:
    """Is listed in `local_tools`."""
    return log_real_call("local_tool")


def unrecorded_tool(order_id: str) -> str:
    """Has no stub."""
    return log_real_call("unrecorded_tool")


FUNCTIONS = [sync_tool, async_tool, failing_tool, local_tool, unrecorded_tool]
