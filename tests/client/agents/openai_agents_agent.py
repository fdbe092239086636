import asyncio
import contextlib
import json
import sys

import scenario
from agents import (
    Agent,
    ApplyPatchTool,
    CustomTool,
    HostedMCPTool,
    Model,
    ModelResponse,
    Runner,
    ShellTool,
    Usage,
    function_tool,
)
from agents.mcp import MCPServerStdio
from agents.testing import assistant_message, function_call
from openai.types.responses import (
    ResponseApplyPatchToolCall,
    ResponseCustomToolCall,
    ResponseFunctionShellToolCall,
)
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

from spanwarden.client.openai_agents import intercept_tools

BUILTIN_CALLS = {
    "shell": ResponseFunctionShellToolCall(
        type="shell_call", id="s", call_id="s", status="completed", action={"commands": ["ls"]}
    ),
    "apply_patch": ResponseApplyPatchToolCall(
        type="apply_patch_call",
        id="p",
        call_id="p",
        status="completed",
        operation={"type": "delete_file", "path": "notes.txt"},
    ),
    "custom": ResponseCustomToolCall(
        type="custom_tool_call", call_id="c", name="custom", input="x"
    ),
}


class ScriptedModel(Model):
    stream_response = None

    def __init__(self, tool_names):
        self.tool_names = tool_names

    async def get_response(self, input, **options):  # noqa: A002
        results = [item["output"] for item in input if "output" in item]
        output = assistant_message(json.dumps(results))
        for name in self.tool_names[len(results) :][:1]:
            arguments = {"input": "991"} if name == "delegate" else scenario.ARGUMENTS
            output = BUILTIN_CALLS.get(name) or function_call(name, arguments, call_id=name)
        return ModelResponse([output], Usage(), None)


class Editor:
    create_file = update_file = delete_file = lambda *_: scenario.log_real_call("apply_patch")


sub_agent = Agent(
    "inner", model=ScriptedModel(["inner_tool"]), tools=[function_tool(scenario.inner_tool)]
)
tools = [
    sub_agent.as_tool("delegate", "Run the sub-agent."),
    *map(function_tool, scenario.FUNCTIONS),
    ShellTool(lambda _: scenario.log_real_call("shell")),
    ApplyPatchTool(Editor()),
    CustomTool("custom", "A custom tool.", lambda *_: scenario.log_real_call("custom")),
]
hosted_tool = HostedMCPTool({"type": "mcp", "server_label": "shop"})
intercept_tools()


async def main():
    parameters = {"command": sys.executable, "args": scenario.MCP_SERVER_ARGUMENTS}
    model = ScriptedModel(scenario.read_tool_names())
    async with MCPServerStdio(parameters, client_session_timeout_seconds=60) as server:
        agent = Agent("outer", model=model, tools=tools, mcp_servers=[server])
        agent.tools.append(function_tool(scenario.inner_tool, name_override="late_tool"))
        print((await Runner.run(agent, "Start.", max_turns=20)).final_output)


OpenAIAgentsInstrumentor().instrument(tracer_provider=scenario.tracer_provider)
asyncio.run(main())
if not scenario.IS_GUARDED:
    with contextlib.suppress(RuntimeError):
        sys.exit(f"the hosted tool was not rejected: {hosted_tool.tool_config}")
