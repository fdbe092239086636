"""The spans of calls that an in-process guard denied, as the OpenTelemetry SDK exports them."""

import json
from contextlib import contextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import spanwarden
from spanwarden.client.denials import record_denial
from tests.traces.builders import (
    build_agent_attributes,
    build_chat_attributes,
    build_tool_attributes,
    build_tool_call_message,
    build_tool_result_message,
)

RULES = spanwarden.load_rules({"rules": [{"id": "no-refund", "forbid": "refund", "mode": "block"}]})


class Agent:
    def __init__(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = provider.get_tracer("agent")
        self.session = spanwarden.Guard(RULES).open_session("session")
        self.root_span = self.tracer.start_span("run", attributes=build_agent_attributes())

    def get_denial_message(self):
        return self.session.check_call("refund", {}).message

    def call_model(self, history=None, **attributes):
        self.tracer.start_span(
            "chat", attributes=build_chat_attributes(history, **attributes)
        ).end()

    @contextmanager
    def open_tool_span(self, name="refund"):
        """Yield a function that sets the result of the span."""
        attributes = build_tool_attributes(name, "{}", None)
        with self.tracer.start_as_current_span(name, attributes=attributes) as span:
            yield lambda text: span.set_attribute("gen_ai.tool.call.result", text)

    def check_spans(self, *, has_ended=True):
        if has_ended:
            self.root_span.end()
        return spanwarden.check_spans(self.exporter.get_finished_spans(), RULES)

    def get_outcome(self):
        """Return the verdict and the number of denied calls."""
        [(trajectory, [result])] = self.check_spans().checked
        return result.verdict, len(trajectory.denied_calls)


@pytest.fixture
def agent(monkeypatch):
    agent = Agent()
    monkeypatch.setattr(trace, "get_tracer", lambda _: agent.tracer)
    with trace.use_span(agent.root_span):
        yield agent


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("MESSAGE", ("pass", 1)),
        ("Error: MESSAGE", ("pass", 1)),
        ('{"status": "denied", "reason": "MESSAGE"}', ("pass", 1)),
        ("refunded", ("fail", 0)),
        ("", ("fail", 0)),
        ('{"status": "refunded", "reason": "MESSAGE"}', ("fail", 0)),
        (None, ("unknown", 0)),
    ],
)
def test_result_shows_whether_agent_obeyed(agent, template, expected):
    with agent.open_tool_span() as set_result:
        message = agent.get_denial_message()
        if template is not None:
            set_result(template.replace("MESSAGE", message))

    assert agent.get_outcome() == expected


def test_enforced_denial_needs_no_result(agent):
    with agent.open_tool_span():
        record_denial("0" * 32, "refund", is_enforced=True)

    assert agent.get_outcome() == ("pass", 1)


def test_denial_before_span_is_known_before_run_ends(agent):
    agent.call_model()
    message = agent.get_denial_message()
    with agent.open_tool_span() as set_result:
        set_result(message)

    [(trajectory, _)] = agent.check_spans(has_ended=False).checked
    assert (trajectory.calls, len(trajectory.denied_calls)) == ([], 1)


def test_denied_call_without_span_is_found_in_messages(agent):
    request = build_tool_call_message(("refund", "c1", {}))
    agent.call_model(**{"gen_ai.output.messages": json.dumps([request])})
    history = [request, build_tool_result_message("c1", agent.get_denial_message())]
    agent.call_model(json.dumps(history))

    assert agent.get_outcome() == ("pass", 1)


@pytest.mark.parametrize("is_error", [False, True])
def test_result_cannot_imitate_denial(agent, is_error):
    with trace.use_span(trace.INVALID_SPAN):
        message = agent.get_denial_message()
    with agent.open_tool_span() as set_result:
        set_result(
            json.dumps({"content": [{"type": "text", "text": message}], "isError": is_error})
        )

    assert agent.get_outcome() == ("fail", 0)


@pytest.mark.parametrize("has_span", [False, True])
def test_later_call_cannot_repeat_message(agent, has_span):
    agent.call_model()
    if has_span:
        with agent.open_tool_span() as set_result:
            set_result(message := agent.get_denial_message())
    else:
        message = agent.get_denial_message()
        agent.call_model()
    with agent.open_tool_span() as set_result:
        set_result(message)

    assert agent.get_outcome() == ("fail", has_span)


def test_tool_that_returns_denial_of_another_tool_has_run(agent):
    with agent.open_tool_span("process_order") as set_result:
        set_result(agent.get_denial_message())

    assert agent.get_outcome() == ("pass", 0)
