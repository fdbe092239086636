"""The adapter for LangChain and LangGraph.

It replaces the body of each tool, so validation, middleware, interrupts and callbacks still run,
in `create_agent`, in a `ToolNode` and in a direct `invoke`.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from spanwarden.client.calls import Conversation, Interceptor, Message, ToolCall, ToolResult
from spanwarden.client.hooks import convert_to_return_value
from spanwarden.client.interception import (
    inherit_conversation,
    install_interceptor,
    intercept_call,
    intercept_call_async,
)
from spanwarden.client.stubs import StubInterceptor

# langgraph-supervisor and langgraph-swarm mark their hand-off tools with this key.
_HANDOFF_METADATA_KEY = "__handoff_destination"
_ROLE_BY_TYPE = {"human": "user", "system": "system", "tool": "tool"}
_CONTROL_FLOW_MODULES = (
    "langchain.agents.middleware.todo",
    "langchain.agents.middleware.tool_search",
)


@functools.cache
def intercept_tools() -> None:
    """Intercept every LangChain tool in this process. Call this before reading any input."""
    install_interceptor(_install_hooks)


def _install_hooks(interceptor: Interceptor) -> None:
    from langchain_core.runnables import ensure_config
    from langchain_core.tools import BaseTool

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run_tool(tool: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
            call_id, config = kwargs.get("tool_call_id"), ensure_config(kwargs.get("config"))
            tool = _copy_with_interception(interceptor, tool, tool_input, call_id, config)
            return method(tool, tool_input, *args, **kwargs)

        return run_tool

    for name in ("run", "arun"):
        setattr(BaseTool, name, wrap_method(getattr(BaseTool, name)))
    if not isinstance(interceptor, StubInterceptor) and find_spec("langchain"):
        _hook_approvals(interceptor)


def _hook_approvals(interceptor: Interceptor) -> None:
    """Report the decisions with which the human-in-the-loop middleware resumes."""
    from langchain_core.runnables import ensure_config

    middleware_module: Any = import_module("langchain.agents.middleware.human_in_the_loop")
    interrupt = middleware_module.interrupt

    def interrupt_and_report(request: Any, **options: Any) -> Any:
        response = interrupt(request, **options)
        read_conversation = functools.partial(_read_conversation, ensure_config())
        # In `per_call` mode, the request is one action and the response is one decision.
        actions = request.get("action_requests", [request])
        decisions = response.get("decisions", [response])
        # The middleware raises if the counts differ.
        if len(actions) == len(decisions):
            for action, decision in zip(actions, decisions, strict=True):
                fields = decision["edited_action"] if decision["type"] == "edit" else action
                call = ToolCall(fields["name"], fields["args"], read_conversation=read_conversation)
                approved = decision["type"] in ("approve", "edit")
                interceptor.record_approval(inherit_conversation(call), approved=approved)
        return response

    middleware_module.interrupt = interrupt_and_report


def _copy_with_interception(
    interceptor: Interceptor, tool: Any, tool_input: Any, call_id: str | None, config: Any
) -> Any:
    """Return a copy of `tool` whose `_run` and `_arun` intercept the call with `tool_input`."""
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import ToolException

    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    if isinstance(tool_input, dict):
        arguments = tool._filter_injected_args(tool_input)
    else:
        arguments = {next(iter(tool.args), "input"): tool_input}
    is_control_flow = (
        _HANDOFF_METADATA_KEY in (tool.metadata or {})
        or getattr(function, "__module__", None) in _CONTROL_FLOW_MODULES
    )
    call = ToolCall(
        tool.name,
        arguments,
        is_control_flow=is_control_flow,
        agent=config["metadata"].get("lc_agent_name"),
        read_conversation=functools.partial(_read_conversation, config),
    )

    def convert_output(output: Any) -> ToolResult:
        if tool.response_format == "content_and_artifact" and isinstance(output, tuple):
            output = output[0]
        if isinstance(output, ToolMessage):
            return ToolResult(output.text, output.status == "error")
        return ToolResult(output)

    def convert_result(result: ToolResult) -> Any:
        if not result.is_error:
            content = convert_to_return_value(result, function)
        elif call_id is None:
            raise ToolException(result.text)
        else:
            content = ToolMessage(result.text, tool_call_id=call_id, name=tool.name, status="error")
        return (content, None) if tool.response_format == "content_and_artifact" else content

    # LangChain reads the signatures of these methods to decide which arguments to inject.
    @functools.wraps(tool._run)
    def run_body(*args: Any, **kwargs: Any) -> Any:
        run_tool = functools.partial(tool._run, *args, **kwargs)
        return intercept_call(interceptor, call, run_tool, convert_result, convert_output)

    @functools.wraps(tool._arun)
    async def run_body_async(*args: Any, **kwargs: Any) -> Any:
        run_tool = functools.partial(tool._arun, *args, **kwargs)
        return await intercept_call_async(
            interceptor, call, run_tool, convert_result, convert_output
        )

    tool_copy = copy.copy(tool)
    vars(tool_copy).update(_run=run_body, _arun=run_body_async)
    return tool_copy


def _read_conversation(config: Any) -> Conversation:
    """Return the ids in the run's `config`, and the `messages` of the graph's state."""
    from langchain_core.messages import convert_to_messages

    values = config["metadata"] | config["configurable"]
    messages = []
    if read_channel := values.get("__pregel_read"):
        with contextlib.suppress(KeyError):
            messages = convert_to_messages(read_channel("messages") or ())
    turn_id = None
    for message in messages:
        if message.type == "human":
            turn_id = message.id
        elif turn_id is None and (calls := getattr(message, "tool_calls", None)):
            # Only the `add_messages` reducer assigns ids to user messages.
            turn_id = message.id or calls[0]["id"]
    return Conversation(
        values.get("thread_id") or values.get("session_id"),
        values.get("user_id"),
        turn_id,
        [Message(_ROLE_BY_TYPE.get(each.type, "assistant"), each.text) for each in messages],
    )
