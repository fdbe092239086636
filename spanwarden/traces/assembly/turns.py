"""Derives the user message steps and the answer steps of a trace.

A turn is one outermost agent span, or one sequence of model calls that ends in an answer. Hidden
content still produces a step, with no text, so that rules treat it as unknown and not as absent.
"""

from bisect import bisect_right
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from spanwarden.traces.assembly.ancestry import AncestryBySpanId
from spanwarden.traces.assembly.span_index import SpanIndex
from spanwarden.traces.model import Step, StepKind
from spanwarden.traces.normalization import attributes
from spanwarden.traces.normalization.messages.items import MessageItem, extract_final_answer
from spanwarden.traces.normalization.messages.last_turn import parse_last_turn
from spanwarden.traces.normalization.span import ANSWER_TOOLS, NormalizedSpan


class _Turn(Struct, gc=False):
    start: int
    opened_by: NormalizedSpan | None
    """The agent span, if this is its first turn."""
    closed_by: NormalizedSpan | None
    models: list[NormalizedSpan]


def build_message_steps(
    runs: list[NormalizedSpan],
    models: list[NormalizedSpan],
    calls: list[Step],
    ancestries: AncestryBySpanId,
    *,
    ended: bool,
) -> tuple[list[Step], list[Step]]:
    """Return the user messages that are new in this trace, and the answers."""
    turns = _split_into_turns(runs, models, ancestries, ended)
    user_steps: list[Step] = []
    answers: list[Step] = []
    call_starts: list[int] = []
    call_ends: list[int] = []
    for turn in turns:
        if not user_steps or not _is_repeated_message(turn, user_steps[-1]):
            turn_steps = _build_user_steps(turn, ancestries)
            if user_steps and _may_be_handoff(turn, user_steps[0], ancestries):
                for step in turn_steps:
                    step.tentative = True
            user_steps += turn_steps
        answer = _build_answer_step(turn, ancestries)
        if answer is not None and (ended or _is_final_answer(answer, turn, turn is turns[-1])):
            if calls and turn.closed_by is None:  # an agent span already ends after its calls
                call_starts = call_starts or [call.start for call in calls]
                call_ends = call_ends or list(accumulate([call.end for call in calls], max))
                if started_count := bisect_right(call_starts, answer.start):
                    answer.start = answer.end = max(answer.start, call_ends[started_count - 1])
            answer.tentative = not ended
            answers.append(answer)
    if not ended and user_steps and calls and calls[0].start < user_steps[0].start:
        # The span with the run's own user message has yet to arrive.
        user_steps.append(
            Step("user", calls[0].start, calls[0].start, timed=False, arrived=calls[0].arrived)
        )
    user_steps.sort(key=attrgetter("start"))
    answers.sort(key=attrgetter("start"))
    return user_steps, answers


def may_have_earlier_turns(span_index: SpanIndex, runs: list[NormalizedSpan]) -> bool:
    """Return whether a trace without a conversation id may continue a conversation.

    Either an attribute limit may have dropped the id, or the first request has an earlier response.
    """
    if span_index.has_dropped_attributes and (not runs or runs[0].has_dropped_attributes):
        return True
    for span in span_index.models[:1] or runs[:1]:
        text = span.inputs
        if (
            text is None
            or "assistant" in text
            or '"model"' in text
            or "AIM" in text
            or '"ai"' in text
        ):
            return any(item.kind != "user" for item in span.get_latest_input())
    return False


def _may_be_handoff(turn: _Turn, first_message: Step, ancestries: AncestryBySpanId) -> bool:
    """Return whether a span that has yet to arrive could join `turn` to the first agent's run."""
    run = turn.opened_by
    return bool(
        run
        and run.agent_name != first_message.agent
        and (ancestries[run.span_id].top_ancestor or run).parent_id
    )


def _is_final_answer(answer: Step, turn: _Turn, is_last: bool) -> bool:
    """Return whether `answer` is final although the run has not ended.

    A response that is hidden or has no finish reason may still be followed by more calls.
    """
    if answer.text is None:
        return False
    return not is_last or turn.closed_by is not None or turn.models[-1].requested_tools is False


def _split_into_turns(
    runs: list[NormalizedSpan],
    models: list[NormalizedSpan],
    ancestries: AncestryBySpanId,
    ended: bool,
) -> list[_Turn]:
    turns = [_Turn(run.start, run, run, []) for run in runs]
    if len(runs) == 1 and all([model.requested_tools for model in models[:-1]]):  # noqa: C419
        boundary_models = [
            model
            for model in models[:1] + models[-1:]
            if ancestries[model.span_id].run_span is runs[0]
        ]
        if len(boundary_models) == 2 and not (
            ancestries[boundary_models[0].span_id].tool_span
            or ancestries[boundary_models[1].span_id].tool_span
        ):
            turns[
                0
            ].models = boundary_models  # the common tool loop, whose middle calls have no answer
            return turns
    turns_by_run_id: dict[bytes | None, _Turn] = {
        run.span_id: turn for run, turn in zip(runs, turns, strict=True)
    }
    for model in models:
        ancestry = ancestries[model.span_id]
        if ancestry.tool_span:
            continue
        run_id = ancestry.run_span.span_id if ancestry.run_span else None
        turn = turns_by_run_id.get(run_id)
        if turn is None or (
            turn.models
            and not turn.models[-1].requested_tools
            and _follows_answer(model, turn, run_id is None)
        ):
            closed_by = None
            if turn is not None:
                closed_by, turn.closed_by = turn.closed_by, None
            turn = turns_by_run_id[run_id] = _Turn(model.start, None, closed_by, [])
            turns.append(turn)
        turn.models.append(model)
    if len(turns) > 1:
        turns.sort(key=lambda turn: turn.start)
        agent_turns = [
            turn for turn in turns if not turn.models or ancestries[turn.models[0].span_id].run_span
        ]
        if agent_turns and (ended or agent_turns[0] is turns[0]):
            return agent_turns  # the other model calls belong to the application, not the agent
        # The outermost agent span has yet to arrive, so the agent spans present are sub-agents.
        return [
            turn
            for turn in turns
            if turn.models and not ancestries[turn.models[0].span_id].run_span
        ]
    return turns


def _follows_answer(model: NormalizedSpan, turn: _Turn, is_outside_agent: bool) -> bool:
    previous_output = turn.models[-1].output_items
    if not previous_output or previous_output[-1].kind != "assistant":
        return False
    input_items = model.get_latest_input()
    if not input_items or input_items[-1].kind != "user":
        return False
    # Within an agent, a prompt that does not continue the last response is an internal step.
    assistant_texts = [
        (item.text or "").strip() for item in input_items if item.kind == "assistant"
    ]
    return is_outside_agent or (previous_output[-1].text or "").strip() in assistant_texts


def _is_repeated_message(turn: _Turn, previous: Step) -> bool:
    """Return whether `turn` only passes the message `previous` to another agent or prompt."""
    if turn.opened_by and turn.opened_by.agent_name == previous.agent:
        return False
    input_items = _get_turn_input(turn)[0]
    return (
        len(input_items) == 1
        and input_items[0].text is not None
        and input_items[0].text == previous.text
    )


def _get_turn_input(turn: _Turn) -> tuple[list[MessageItem], NormalizedSpan]:
    """Return the latest input messages of `turn`, and the span that holds them."""
    run = turn.opened_by
    if run:
        run_input = run.get_latest_input()
        if not turn.models or (run_input and run_input[-1].kind == "user" and run_input[-1].text):
            return run_input, run
    return turn.models[0].get_latest_input(), turn.models[0]


def _build_user_steps(turn: _Turn, ancestries: AncestryBySpanId) -> list[Step]:
    input_items, source_span = _get_turn_input(turn)
    texts = [item.text for item in input_items if item.kind == "user"] if input_items else [None]
    timestamp = min(turn.start, turn.models[0].start) if turn.models else turn.start
    return [_build_message_step("user", timestamp, text, source_span, ancestries) for text in texts]


def _build_answer_step(turn: _Turn, ancestries: AncestryBySpanId) -> Step | None:
    run = turn.closed_by
    last_model = turn.models[-1] if turn.models else None
    if run and (run.error is not None or run.is_interrupted):
        return None
    items = (run.output_items or parse_last_turn(run.outputs, "assistant")) if run else []
    source_span = run
    if not (items and items[-1].kind == "assistant" and items[-1].text):
        if last_model and last_model.error is not None:
            return None
        items, source_span = (
            (last_model.output_items or [], last_model) if last_model else (items, run)
        )
    text = items[-1].text if items else None
    if items and items[-1].kind != "assistant":
        if items[-1].name not in ANSWER_TOOLS:
            return None
        text = extract_final_answer(items[-1])
    elif source_span is None or (source_span is last_model and last_model.requested_tools):
        return None
    assert source_span is not None
    timestamp = max(span.end for span in (run, last_model) if span)
    step = _build_message_step("answer", timestamp, text, source_span, ancestries)
    if last_model:
        step.output_tokens = last_model.output_tokens
        step.agent = (
            last_model.agent_name or ancestries[last_model.span_id].agent_name or step.agent
        )
    return step


def _build_message_step(
    kind: StepKind,
    timestamp: int,
    text: str | None,
    source_span: NormalizedSpan,
    ancestries: AncestryBySpanId,
) -> Step:
    return Step(
        kind,
        timestamp,
        timestamp,
        text=text,
        agent=source_span.agent_name or ancestries[source_span.span_id].agent_name,
        span_id=source_span.span_id.hex(),
        partial_text=text is not None and attributes.is_truncated(text),
        timed=False,
        attrs=source_span.attrs,
        arrived=source_span.arrival_time,
    )
