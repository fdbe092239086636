"""The adapter for Google's Agent Development Kit.

It replaces `run_async` of each tool, so plugins, callbacks, confirmations and tracing still run.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from spanwarden.client.calls import Conversation, Interceptor, Message, ToolCall, ToolResult
from spanwarden.client.hooks import convert_to_return_value, wrap_attribute
from spanwarden.client.interception import install_interceptor, intercept_call_async

_CONTROL_FLOW_MODULES = {
    "agent_tool",
    "exit_loop_tool",
    "get_user_choice_tool",
    "set_model_response_tool",
    "transfer_to_agent_tool",
    "_finish_task_tool",
}


@functools.cache
def intercept_tools() -> None:
    """Intercept every ADK tool in this process. Call this before reading any input."""
    install_interceptor(_install_hooks)


def _install_hooks(interceptor: Interceptor) -> None:
    from google.adk.tools.base_tool import BaseTool

    wrap_attribute(BaseTool, "run_async", functools.partial(_wrap_run_async, interceptor))


def _wrap_run_async(
    interceptor: Interceptor, tool: Any, run_async: Callable[..., Awaitable[Any]]
) -> Callable[..., Awaitable[Any]]:
    function = getattr(tool, "func", None)

    def convert_result(result: ToolResult) -> Any:
        if result.is_error:
            return {"error": result.value}
        # A recorded object is the function response, which already wraps a plain return value.
        if isinstance(result.value, dict):
            return result.value
        return convert_to_return_value(result, function)

    async def run_intercepted(*, args: dict[str, Any], tool_context: Any) -> Any:
        call = ToolCall(
            tool.name,
            args,
            is_control_flow=_is_control_flow(tool, function or run_async),
            agent=tool_context.agent_name,
            read_conversation=functools.partial(_read_conversation, tool_context),
            is_approved=getattr(tool_context.tool_confirmation, "confirmed", False),
        )
        run_tool = functools.partial(run_async, args=args, tool_context=tool_context)
        return await intercept_call_async(
            interceptor, call, run_tool, convert_result, _convert_output
        )

    return run_intercepted


def _convert_output(output: Any) -> ToolResult:
    """Return the result of a tool, which reports a failure in its return value."""
    fields = output if isinstance(output, dict) else {}
    is_error = fields.get("error") or fields.get("isError") or fields.get("status") == "error"
    return ToolResult(output, bool(is_error))


def _read_conversation(tool_context: Any) -> Conversation:
    session, messages, turn_id = tool_context.session, [], tool_context.invocation_id
    for event in session.events:
        if event.get_function_responses():
            messages.append(Message("tool"))
        elif parts := event.content and event.content.parts:
            text = "\n".join(part.text for part in parts if part.text and not part.thought)
            messages.append(Message("user" if event.author == "user" else "assistant", text))
            if event.author == "user":
                turn_id = event.id
    return Conversation(session.id, tool_context.user_id, turn_id, messages)


def _is_control_flow(tool: Any, implementation: Callable[..., Any]) -> bool:
    module = getattr(implementation, "__module__", None) or ""
    # The tools of a remote agent run in another process, where they are not intercepted.
    agent_classes = type(getattr(tool, "agent", None)).__mro__
    return (
        module.startswith("google.adk.")
        and module.rpartition(".")[2] in _CONTROL_FLOW_MODULES
        and all(agent_class.__name__ != "RemoteA2aAgent" for agent_class in agent_classes)
    )
