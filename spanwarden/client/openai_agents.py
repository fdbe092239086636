"""The adapter for the OpenAI Agents SDK.

It replaces the callable behind each tool, so guardrails, approvals, hooks and tracing still run.
"""

import copy
import functools
import inspect
import json
import os
import types
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from spanwarden.client.calls import Conversation, Interceptor, Message, ToolCall, ToolResult
from spanwarden.client.hooks import convert_to_return_value, reject_hosted_tool, wrap_attribute
from spanwarden.client.interception import install_interceptor, intercept_call_async

_EDITOR_METHODS = ("create_file", "update_file", "delete_file")
_ROLE_BY_INPUT_ROLE = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}

# The SDK converts a tool's exception to text before the adapter sees the output.
_has_tool_failed: ContextVar[bool] = ContextVar("has_tool_failed", default=False)
_run_id_by_usage_id: dict[int, str] = {}


@functools.cache
def intercept_tools() -> None:
    """Intercept every OpenAI Agents tool in this process. Call this before reading any input."""
    install_interceptor(_install_hooks)


def _install_hooks(interceptor: Interceptor) -> None:
    from agents import HostedMCPTool

    _hook_function_tools(interceptor)
    _hook_builtin_tools(interceptor)
    _hook_mcp_results()
    reject_hosted_tool(interceptor, HostedMCPTool, "tool_config")


def _hook_function_tools(interceptor: Interceptor) -> None:
    """Intercept each `FunctionTool`, which includes MCP tools and agents that are used as tools."""
    from agents import tool as tool_module
    from agents.run_internal import tool_execution

    invoke_tool = tool_module._invoke_function_tool_with_metadata

    async def invoke_intercepted(*, function_tool: Any, arguments: str, **options: Any) -> Any:
        context = options["context"]
        call = _build_call(function_tool.qualified_name, _parse_arguments(arguments), context)
        call = call._replace(is_control_flow=function_tool._is_agent_tool)
        tool_copy = copy.copy(function_tool)
        tool_copy.on_invoke_tool = _wrap_callable(
            interceptor,
            function_tool.on_invoke_tool,
            lambda *_: call,
            getattr(function_tool, "__wrapped__", None),
        )
        return await invoke_tool(function_tool=tool_copy, arguments=arguments, **options)

    format_failure = tool_module.maybe_invoke_function_tool_failure_error_function

    async def record_failure(**options: Any) -> Any:
        _has_tool_failed.set(True)
        return await format_failure(**options)

    tool_module.maybe_invoke_function_tool_failure_error_function = record_failure
    for module in (tool_module, tool_execution):
        if module._invoke_function_tool_with_metadata is not invoke_tool:
            raise RuntimeError("the adapter does not support this version of openai-agents")
        module._invoke_function_tool_with_metadata = invoke_intercepted


def _hook_mcp_results() -> None:
    """Record the `isError` flag of each MCP result, which the tool's output omits."""
    from agents.mcp import _compat

    read_content = _compat.result_structured_content

    def record_error_flag(result: Any) -> Any:
        _has_tool_failed.set(bool(_compat.result_is_error(result)))
        return read_content(result)

    _compat.result_structured_content = record_error_flag


def _hook_builtin_tools(interceptor: Interceptor) -> None:
    """Intercept the tools that have their own executor: shells, patches, computers and custom."""
    from agents import ApplyPatchTool, CustomTool, LocalShellTool, ShellTool
    from agents.run_internal.tool_actions import ComputerAction

    def wrap_shell_executor(tool: Any, executor: Any) -> Any:
        return executor and _wrap_callable(
            interceptor,
            executor,
            lambda request: _build_call(
                tool.name, request.data.action, request.ctx_wrapper, request.data.call_id
            ),
        )

    def wrap_custom_executor(tool: Any, executor: Any) -> Any:
        return _wrap_callable(
            interceptor,
            executor,
            lambda context, text: _build_call(tool.name, {"input": text}, context),
        )

    def wrap_editor(tool: Any, editor: Any) -> Any:
        def build_call(operation: Any) -> ToolCall:
            fields = ("type", "path", "diff")
            arguments = {name: getattr(operation, name) for name in fields}
            return _build_call(tool.name, arguments, operation.ctx_wrapper)

        return types.SimpleNamespace(
            **{
                name: _wrap_callable(interceptor, getattr(editor, name), build_call)
                for name in _EDITOR_METHODS
            }
        )

    wrap_attribute(ShellTool, "executor", wrap_shell_executor)
    wrap_attribute(LocalShellTool, "executor", wrap_shell_executor)
    wrap_attribute(CustomTool, "on_invoke_tool", wrap_custom_executor)
    wrap_attribute(ApplyPatchTool, "editor", wrap_editor)
    ComputerAction._execute_action_and_capture = staticmethod(
        _wrap_callable(
            interceptor,
            ComputerAction._execute_action_and_capture,
            lambda _, call: _build_call("computer", call.action or {"actions": call.actions}),
        )
    )


def _wrap_callable(
    interceptor: Interceptor,
    executor: Callable[..., Any],
    build_call: Callable[..., ToolCall],
    function: Callable[..., Any] | None = None,
) -> Callable[..., Awaitable[Any]]:
    """Return an async `executor` that intercepts `build_call` of its arguments.

    A replaced result has the return type of `function`, and is text without one.
    """
    from agents.tracing import SpanError, get_current_span

    def convert_result(result: ToolResult) -> Any:
        if result.is_error and (span := get_current_span()):
            span.set_error(SpanError(message=result.text, data=None))
        if result.is_error or function is None:
            return result.text
        return convert_to_return_value(result, function)

    # The SDK reads the signature to decide which kind of context to pass.
    @functools.wraps(executor, updated=())
    async def execute_intercepted(*args: Any) -> Any:
        async def run_tool() -> Any:
            _has_tool_failed.set(False)
            output = executor(*args)
            return await output if inspect.isawaitable(output) else output

        return await intercept_call_async(
            interceptor, build_call(*args), run_tool, convert_result, _convert_output
        )

    return execute_intercepted


def _convert_output(output: Any) -> ToolResult:
    return ToolResult(output, _has_tool_failed.get())


def _build_call(
    name: str, arguments: Any, context: Any = None, call_id: str | None = None
) -> ToolCall:
    """Return a call in the conversation of the current trace and of the run's `context`."""
    from agents.tracing import get_current_trace

    trace = get_current_trace()
    run_id = context and _get_run_id(context.usage)

    def read_conversation() -> Conversation:
        fields = (trace and trace.export()) or {}
        run_config = getattr(context, "run_config", None)
        metadata = fields.get("metadata") or getattr(run_config, "trace_metadata", None) or {}
        group_id = fields.get("group_id") or getattr(run_config, "group_id", None)
        messages = [*filter(None, map(_convert_input_item, context.turn_input if context else ()))]
        return Conversation(group_id or fields.get("id"), metadata.get("user_id"), run_id, messages)

    agent_name = getattr(getattr(context, "agent", None), "name", None)
    call_id = call_id or getattr(context, "tool_call_id", None)
    return ToolCall(
        name,
        arguments,
        agent=agent_name,
        read_conversation=read_conversation,
        is_approved=bool(call_id and context.is_tool_approved(name, call_id)),
    )


def _get_run_id(usage: object) -> str:
    """Return a unique id for a run. The SDK has none, but a run's contexts share its `usage`."""
    if id(usage) not in _run_id_by_usage_id:
        _run_id_by_usage_id[id(usage)] = os.urandom(16).hex()
        weakref.finalize(usage, _run_id_by_usage_id.pop, id(usage), None)
    return _run_id_by_usage_id[id(usage)]


def _convert_input_item(item: dict[str, Any]) -> Message | None:
    if "output" in item:
        return Message("tool")
    if (role := _ROLE_BY_INPUT_ROLE.get(item.get("role", ""))) is None:
        return None
    if isinstance(content := item.get("content", ""), str):
        return Message(role, content)
    return Message(role, "\n".join(part["text"] for part in content if "text" in part))


def _parse_arguments(arguments: str) -> Any:
    """Return the decoded `arguments`, or the text itself if the model wrote invalid JSON."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments
