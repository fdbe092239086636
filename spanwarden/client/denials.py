"""Records a denial in the current trace, as an event that no tool result can imitate."""

import sys
from typing import Any

DENIAL_EVENT = "spanwarden.denial"
ID_ATTRIBUTE = "spanwarden.denial.id"
TOOL_ATTRIBUTE = "spanwarden.denial.tool"
ENFORCED_ATTRIBUTE = "spanwarden.denial.enforced"


def format_denial_reference(denial_id: str) -> str:
    """Return the suffix of a denial's message."""
    return f"(spanwarden denial {denial_id})"


def record_denial(denial_id: str, tool: str, *, is_enforced: bool) -> None:
    """Add a denial event to the current span, if there is one.

    `is_enforced` means that the current span is the call's own, and the tool will not run.
    """
    if (trace_api := sys.modules.get("opentelemetry.trace")) is None:
        return
    attributes = {ID_ATTRIBUTE: denial_id, TOOL_ATTRIBUTE: tool, ENFORCED_ATTRIBUTE: is_enforced}
    for span in (trace_api.get_current_span(), _get_langchain_span()):
        if span is None or not span.is_recording():
            continue
        span.add_event(DENIAL_EVENT, attributes)
        if not is_enforced:
            # `span` may be that of the whole run, which is exported long after the call.
            context = trace_api.set_span_in_context(span)
            with trace_api.get_tracer("spanwarden").start_span(DENIAL_EVENT, context) as child_span:
                child_span.add_event(DENIAL_EVENT, attributes)


def _get_langchain_span() -> Any:
    """Return the span of OpenInference's LangChain instrumentor, which is never the current one."""
    module = sys.modules.get("openinference.instrumentation.langchain")
    is_active = module and module.LangChainInstrumentor().is_instrumented_by_opentelemetry
    return module.get_current_span() if module and is_active else None
