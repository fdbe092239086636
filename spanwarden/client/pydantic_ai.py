"""The adapter for Pydantic AI.

It replaces `call_tool` of the toolset that implements a tool, so validation, capabilities,
approvals and instrumentation still run.
"""

import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from spanwarden.client.calls import Conversation, Interceptor, Message, ToolCall, ToolResult
from spanwarden.client.hooks import convert_to_return_value, reject_hosted_tool, wrap_attribute
from spanwarden.client.interception import install_interceptor, intercept_call_async

_CONTROL_FLOW_TOOL_KINDS = ("tool-search", "capability-load")
_ROLE_BY_PART_KIND = {
    "user-prompt": "user",
    "system-prompt": "system",
    "text": "assistant",
    "tool-return": "tool",
}

# A toolset receives a call after renaming and type conversion. Spans hold the model's version.
_model_call: ContextVar[ToolCall] = ContextVar("model_call")


@functools.cache
def intercept_tools() -> None:
    """Intercept every Pydantic AI tool in this process. Call this before reading any input."""
    install_interceptor(_install_hooks)


def _install_hooks(interceptor: Interceptor) -> None:
    from pydantic_ai.native_tools import MCPServerTool
    from pydantic_ai.tool_manager import ToolManager
    from pydantic_ai.toolsets import AbstractToolset

    execute_call = ToolManager._raw_execute

    async def execute_model_call(manager: Any, validated: Any, **options: Any) -> Any:
        call = ToolCall(
            validated.call.tool_name,
            validated.call.args_as_dict(),
            is_control_flow=validated.tool.tool_def.tool_kind in _CONTROL_FLOW_TOOL_KINDS,
        )
        with _model_call.set(call):
            return await execute_call(manager, validated, **options)

    ToolManager._raw_execute = execute_model_call
    wrap_attribute(AbstractToolset, "call_tool", functools.partial(_wrap_call_tool, interceptor))
    reject_hosted_tool(interceptor, MCPServerTool, "url")


def _wrap_call_tool(
    interceptor: Interceptor, toolset: Any, call_tool: Callable[..., Awaitable[Any]]
) -> Callable[..., Awaitable[Any]]:
    from pydantic_ai.exceptions import ToolFailed

    # The other toolsets in this package pass a call on: they combine, rename or require approval.
    package, _, module = call_tool.__module__.rpartition(".")
    is_delegating = package == "pydantic_ai.toolsets" and module != "function"

    async def call_tool_intercepted(name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        call = _model_call.get(ToolCall(name, tool_args))._replace(
            agent=ctx.agent and ctx.agent.name,
            read_conversation=functools.partial(_read_conversation, ctx),
            is_approved=ctx.tool_call_approved,
        )
        run_tool = functools.partial(call_tool, name, tool_args, ctx, tool)
        if is_delegating and not call.is_control_flow:
            return await run_tool()

        def convert_result(result: ToolResult) -> Any:
            if result.is_error:
                raise ToolFailed(result.text)
            schema = getattr(getattr(tool, "call_func", None), "__self__", None)
            return convert_to_return_value(result, getattr(schema, "function", None))

        return await intercept_call_async(
            interceptor, call, run_tool, convert_result, _convert_output
        )

    return call_tool_intercepted


def _convert_output(output: Any) -> ToolResult:
    from pydantic_ai.messages import ToolReturn

    return ToolResult(output.return_value if isinstance(output, ToolReturn) else output)


def _read_conversation(ctx: Any) -> Conversation:
    messages, turn_id = [], ctx.run_id
    for message in ctx.messages:
        for part in message.parts:
            role = _ROLE_BY_PART_KIND.get(part.part_kind)
            if role == "tool":
                messages.append(Message(role))
            elif role:
                items = [part.content] if isinstance(part.content, str) else part.content
                texts = (getattr(item, "content", item) for item in items)
                messages.append(Message(role, "\n".join(t for t in texts if isinstance(t, str))))
            if role == "user":
                turn_id = message.run_id or ctx.run_id
    return Conversation(ctx.conversation_id, (ctx.metadata or {}).get("user_id"), turn_id, messages)
