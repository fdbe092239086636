"""Selection of the interceptor, and the execution of a call through it."""

import functools
import os
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from spanwarden.client.calls import Conversation, Interceptor, Proceed, ToolCall, ToolResult
from spanwarden.client.stubs import TOOLS_URL_VARIABLE, StubInterceptor

GUARD_URL_VARIABLE = "SPANWARDEN_GUARD_URL"
CHECKED_META_KEY = "spanwarden/checked"
"""Set in the `_meta` of an MCP request that the guard has allowed, so `mcp-proxy` skips it."""

# A tool that wraps another tool passes one call through two hooks, but it is decided only once.
_running_call: ContextVar[ToolCall | None] = ContextVar("running_call", default=None)


def install_interceptor(
    install_hooks: Callable[[Interceptor], None], tools_url: str | None = None
) -> None:
    """Call `install_hooks` with the interceptor that the environment selects, if there is one.

    The handshake follows `install_hooks`, so an agent whose hooks fail receives no input.
    """
    if url := tools_url or os.environ.get(TOOLS_URL_VARIABLE):
        interceptor = StubInterceptor(url)
        install_hooks(interceptor)
        interceptor.send_handshake()
    elif guard := create_guard_interceptor():
        install_hooks(guard)


def create_guard_interceptor() -> Interceptor | None:
    """Return the interceptor for `SPANWARDEN_GUARD_URL`, or `None` if that is not set."""
    if not (url := os.environ.get(GUARD_URL_VARIABLE)):
        return None
    from spanwarden.client.guard import GuardInterceptor

    return GuardInterceptor(url)


def record_approval(tool: str, args: Any, *, approved: bool) -> None:
    """Report a decision that no adapter sees to the guard, if there is one. Use `use_session`."""
    if not os.environ.get(TOOLS_URL_VARIABLE) and (guard := create_guard_interceptor()):
        guard.record_approval(inherit_conversation(ToolCall(tool, args)), approved=approved)


def intercept_call[Output](
    interceptor: Interceptor,
    call: ToolCall,
    run_tool: Callable[[], Output],
    convert_result: Callable[[ToolResult], Output],
    convert_output: Callable[[Output], ToolResult] = ToolResult,
) -> Output:
    """Return `run_tool()`, or `convert_result` of the result that replaces `call`.

    `convert_output` gives the result that is reported for the return value of `run_tool`.
    """
    call = inherit_conversation(call)
    decision = _decide_call(interceptor, call)
    if isinstance(decision, ToolResult):
        return convert_result(decision)
    report_result = decision.report_result or (lambda _: None)
    try:
        with _running_call.set(call):
            output = run_tool()
    except Exception as error:
        report_result(ToolResult(str(error), is_error=True))
        raise
    except BaseException:
        report_result(None)
        raise
    report_result(convert_output(output))
    return output


async def intercept_call_async[Output](
    interceptor: Interceptor,
    call: ToolCall,
    run_tool: Callable[[], Awaitable[Output]],
    convert_result: Callable[[ToolResult], Output],
    convert_output: Callable[[Output], ToolResult] = ToolResult,
) -> Output:
    """Like `intercept_call`, but `interceptor` runs in a thread, so the event loop continues."""
    import asyncio

    call = inherit_conversation(call)
    decision = await asyncio.to_thread(_decide_call, interceptor, call)
    if isinstance(decision, ToolResult):
        return convert_result(decision)
    report_result = decision.report_result or (lambda _: None)
    try:
        with _running_call.set(call):
            output = await run_tool()
    except Exception as error:
        await asyncio.to_thread(report_result, ToolResult(str(error), is_error=True))
        raise
    except BaseException:
        report_result(None)  # A canceled task must not await again.
        raise
    await asyncio.to_thread(report_result, convert_output(output))
    return output


def inherit_conversation(call: ToolCall) -> ToolCall:
    """Put a call that a tool makes, as through a sub-agent, in the conversation of that tool."""
    outer_call = _running_call.get()
    if outer_call is None or outer_call.read_conversation is Conversation:
        return call
    return call._replace(read_conversation=outer_call.read_conversation)


def _decide_call(interceptor: Interceptor, call: ToolCall) -> ToolResult | Proceed:
    outer_call = _running_call.get()
    if outer_call and outer_call.name == call.name:
        # Only `@recorded` sets `defaults`. It sees the arguments after the framework's conversion.
        is_decorated_body = call.defaults is not None and outer_call.defaults is None
        if is_decorated_body or outer_call.args == call.args:
            return Proceed()
    # A framework imports the MCP SDK before it lists a server's tools.
    session_class = getattr(sys.modules.get("mcp.client.session"), "ClientSession", None)
    if session_class and not isinstance(interceptor, StubInterceptor):
        _mark_checked_requests(session_class)
    return interceptor.decide_call(call)


@functools.cache
def _mark_checked_requests(session_class: Any) -> None:
    """Make `session_class.call_tool` set `CHECKED_META_KEY` when it sends the running call."""
    call_tool = session_class.call_tool

    @functools.wraps(call_tool)
    def call_marked_tool(
        session: Any, name: str, arguments: Any = None, *args: Any, **options: Any
    ) -> Any:
        call = _running_call.get()
        # A framework may prefix the tool's name with that of its server.
        if call and call.name.endswith(name) and (call.args or {}) == (arguments or {}):
            options["meta"] = {**(options.get("meta") or {}), CHECKED_META_KEY: True}
        return call_tool(session, name, arguments, *args, **options)

    session_class.call_tool = call_marked_tool
