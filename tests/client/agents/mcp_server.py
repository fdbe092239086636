"""An MCP server whose tools log each real call."""

import sys
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("shop")


def add_tool(name):
    def log_real_call(order_id: str) -> str:
        with Path("ledger").open("a") as file:
            print(name, file=file)
        if name == "failing_mcp_tool":
            raise ValueError("no such order")
        return "real"

    server.add_tool(log_real_call, name, description=f"The description of {name}.")


for name in ("mcp_tool", "local_mcp_tool", "unrecorded_mcp_tool", *sys.argv[1:]):
    add_tool(name)
server.run()
