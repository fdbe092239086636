"""Each model call repeats the conversation, of which only the last turn is read and kept."""

import json
import random
import re

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from benchmarks.agent_workload import AgentShape, generate_agent_workload
from spanwarden.rules.loading.loader import compile_document
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.model import ExtractionOptions
from spanwarden.traces.normalization.messages.items import MessageItem
from spanwarden.traces.normalization.messages.last_turn import flatten_last_turn, parse_last_turn
from spanwarden.traces.normalization.messages.parsing import parse_messages
from spanwarden.traces.reader import TraceReader
from tests.traces.builders import (
    TRACE_ID,
    build_agent_attributes,
    build_chat_attributes,
    build_span,
    build_text_message,
    build_tool_result_message,
    build_trace_request,
    group_spans_by_trace,
    read_trajectory,
    to_key_values,
)

TEXTS = ["Hello", '{"role": "user"}, {"role"', "}]", "é" * 3000, "x" * 3000, "\\"]


def generate_message(rng):
    text, call_id = rng.choice(TEXTS), f"c{rng.randrange(100)}"
    nested_messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    return rng.choice(
        [
            {"role": rng.choice(["system", "user", "assistant"]), "content": text},
            {"content": text, "role": "user"},
            {"role": "assistant", "tool_calls": [{"id": call_id, "function": {"name": "read"}}]},
            {"role": "tool", "tool_call_id": call_id, "content": nested_messages},
            {"type": "function_call", "call_id": call_id, "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call_id, "output": text},
            {"lc": 1, "type": "constructor", "kwargs": {"type": "ai", "content": text}},
            build_tool_result_message(call_id, text),
            text,
        ]
    )


def test_last_turn_of_long_history_equals_that_of_complete_parse():
    rng = random.Random(1)
    for _ in range(1500):
        messages = [generate_message(rng) for _ in range(rng.randrange(1, 14))]
        other_messages = [generate_message(rng) for _ in range(3)]
        document = rng.choice(
            [
                messages,
                [messages],
                {"model": "m", "messages": messages, "tools": other_messages},
                {"input": other_messages, "messages": [messages]},
                {"messages": [], "contents": messages},
                {"role": "assistant", "content": messages},
            ]
        )
        text = json.dumps(document, **rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}]))
        if rng.random() < 0.3:  # truncated at the end of a nested list
            text = text[: text.rfind("]", 0, rng.randrange(len(text))) + 1]

        expected = flatten_last_turn(reversed(parse_messages(text)), "user")

        assert parse_last_turn(text, "user") == expected, text


def test_earlier_messages_of_long_history_are_not_decoded():
    last_messages = [build_text_message(role, role) for role in ("user", "assistant", "user")]
    text = f'[{{"role": {"not JSON " * 1000}}}, {json.dumps(last_messages)[1:]}'

    assert parse_last_turn(text, "user") == [
        MessageItem("assistant", "assistant"),
        MessageItem("user", "user"),
    ]


def build_message_events(start_index, end_index):
    """Return a request with part of a history of 10 turns, as one event for each message."""
    records = [
        {
            "trace_id": TRACE_ID,
            "span_id": (1).to_bytes(8),
            "time_unix_nano": 1 + index,
            "event_name": f"gen_ai.{'assistant' if index % 2 else 'user'}.message",
            "attributes": to_key_values({"content": f"message {index}"}),
        }
        for index in range(start_index, end_index)
    ]
    request = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": records}]}])
    return "logs", request.SerializeToString()


def test_message_events_before_last_turn_are_not_kept():
    [events] = group_spans_by_trace([build_message_events(0, 21)], TraceReader()).values()

    texts = [item.text for event in events for item in event.get_latest_input()]
    assert texts == [None, "message 19", "message 20"]


@pytest.mark.parametrize("split_index", [1, 17, 18, 19, 20])
def test_message_events_give_same_turn_however_they_are_batched(split_index):
    spans = build_trace_request(build_span(1, 0, 0, 1, build_chat_attributes()))
    first, second = build_message_events(0, split_index), build_message_events(split_index, 21)

    for requests in ([first, second], [second, first], [first, build_message_events(0, 21)]):
        reader = TraceReader()
        [records] = group_spans_by_trace([spans, *requests], reader).values()
        distinct_records = {record.span_id: record for record in reversed(records)}.values()
        trace = reader.assemble_trajectory(TRACE_ID, distinct_records)

        assert [step.text for step in trace.user_messages] == ["message 20"]


@pytest.mark.parametrize(
    ("condition", "has_history"),
    [
        ('attrs["tenant"] == "acme"', False),
        ("'tenant' in attrs && attrs['tenant'] == 'acme'", False),
        ('attrs["gen_ai.input.messages"].contains("x")', True),
        ('attrs["tenant"] == "a" || "gen_ai.input.messages" in attrs', True),
        ('attrs["gen_ai.input" + ".messages"] == ""', True),
        ('"gen_ai.input" + ".messages" in attrs', True),
        ('attrs.exists(key, key.endsWith("messages"))', True),
    ],
)
def test_model_step_has_history_attribute_only_if_rule_may_read_it(condition, has_history):
    rules = compile_document(
        {"rules": [{"id": "r", "forbid": {"kind": "model", "where": condition}}]}
    )
    history = [build_text_message("user", "Hello")]

    trace = read_trajectory(
        build_span(1, 0, 0, 3, build_agent_attributes()),
        build_span(2, 1, 1, 2, build_chat_attributes(history) | {"tenant": "acme"}),
        options=rules.extraction_options,
    )

    [model_call] = trace.model_calls
    assert model_call.attrs["tenant"] == "acme"
    assert ("gen_ai.input.messages" in model_call.attrs) == has_history


@pytest.mark.parametrize("later_role", ["system", "developer", "user"])
def test_system_prompts_are_read_at_any_position_of_history(later_role):
    history = [
        build_text_message(role, f"text {index}")
        for index, role in enumerate(["system", "user", "assistant", later_role, "user"])
    ]

    trace = read_trajectory(
        build_span(1, 0, 0, 1, build_chat_attributes(history)),
        options=ExtractionOptions(sources=True),
    )

    [source] = trace.context_sources
    expected = ["text 0"] if later_role == "user" else ["text 0", "text 3"]
    assert re.findall(r"text \d", source.text) == expected


def test_long_histories_in_files_are_not_retained():
    workload = generate_agent_workload(AgentShape(1, 30, 50_000), min_bytes=1)
    requests = [("traces", request) for request in workload.requests]
    reader = TraceReader()
    retained_lengths = []

    def assemble_trajectory(trace_id, spans):
        retained_lengths.append(sum(len(span.inputs or "") for span in spans))
        return TraceReader.assemble_trajectory(reader, trace_id, spans)

    reader.assemble_trajectory = assemble_trajectory

    [trace] = read_trajectories(requests, reader)

    assert [call.name for call in trace.calls] == [c.name for c in workload.ground_truth[0].calls]
    assert not trace.unread_calls
    assert max(retained_lengths) < workload.raw_bytes / 20
