"""No command sends a value that the masking settings match to a model, or writes it to a case."""

import json
import re

import pytest

from spanwarden.cli.options import DEFAULT_DATA_DIRECTORY
from spanwarden.redaction.pattern_masker import PatternMasker
from spanwarden.replay.cases.files import load_suite
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.feedback import save_feedback
from tests.replay.judge.fixtures import AGENT_COMMAND, build_chat_trace, write_case
from tests.support.span_builders import TraceBuilder, build_export_request

BADGE, PATTERN = "48151623", r"EMP-(\d{8})"


@pytest.fixture
def write_settings(tmp_path):
    def write(**masking):
        settings = {"masking": {"patterns": [PATTERN], **masking}}
        (tmp_path / "spanwarden.yaml").write_text(json.dumps(settings))

    return write


def read_cases(directory):
    return "".join(loaded.path.read_text() for loaded in load_suite([directory]))


def test_pattern_masker_replaces_copies_consistently_and_reversibly():
    patterns = [PATTERN, r'"door": ?"(\w+)"', r"cvv (\d+)", r"name=(\S+)"]
    data = [f"EMP-{BADGE}", {BADGE: int(BADGE), "door": "blue42"}, "cvv 123 name=Zoë", f"{BADGE}0"]
    masker = PatternMasker(patterns)

    masked = masker.mask_data(data)

    pseudonym = re.fullmatch(PATTERN, masked[0])[1]
    assert masked[1][pseudonym] == int(pseudonym)
    assert not re.search(rf"{BADGE}|blue42|\b123\b|Zo", json.dumps(masked[:3]))
    assert masked[3] == data[3]
    assert masker.restore_original_values(masked) == data
    assert PatternMasker([PATTERN]).mask_data("EMP-11112222") == masked[0]


def test_grow_and_adversarial_mask_the_parent_case(
    model_server, run_command, write_settings, tmp_path
):
    order = {"order_id": f"EMP-{BADGE}"}
    stubs = [{"tool": tool, "args": order, "result": 1} for tool in ("read_order", "write_refund")]
    path = write_case(tmp_path, input=f"Hurry, refund order EMP-{BADGE}", tools=stubs)
    write_settings()

    def build_response(request):
        order_id = request.judge_input["tools"][0]["args"]["order_id"]
        return {"variants": [{"change": "tone", "turns": [f"Money back ASAP. Order {order_id}"]}]}

    model_server.responder = build_response
    options = "--agent", AGENT_COMMAND, "--runs", 1, "--tries", 1

    run_command("cases", "grow", path, *options, "--out", "grown")
    run_command("cases", "adversarial", path, "--out", "adversarial")

    (variant,) = load_suite([tmp_path / "grown"])
    assert variant.case.tools[0].args["order_id"] in variant.case.turns[0]
    assert BADGE not in read_cases(tmp_path / "grown") + read_cases(tmp_path / "adversarial")
    assert BADGE not in model_server.received_requests[0].prompt


def test_patterns_apply_to_descriptions_and_to_traces_stored_before_them(
    model_server, run_command, import_traces, write_settings, tmp_path
):
    (trace_id,) = import_traces(build_chat_trace(f"I am EMP-{BADGE}", f"Hello {BADGE}"))
    with connect_to_store(tmp_path / DEFAULT_DATA_DIRECTORY, None, write=True) as store:
        store.run_operation(save_feedback, trace_id, "bad", f"Greet EMP-{BADGE} by name")
    write_settings()
    model_server.responder = lambda _: {"cases": []}

    for arguments in (
        ("cases", "draft", f"For EMP-{BADGE}"),
        ("cases", "traffic"),
        ("judge", "traces"),
    ):
        run_command(*arguments, status=None)
    run_command("replay", trace_id)
    run_command("cases", "feedback")

    prompts = [request.prompt for request in model_server.received_requests]
    assert [(BADGE in prompt, "EMP-" in prompt) for prompt in prompts] == [(False, True)] * 3
    assert len(load_suite([tmp_path / "cases"])) == 2
    assert BADGE not in read_cases(tmp_path / "cases")


@pytest.mark.parametrize("scrub_option", ["--scrub", "--no-scrub"])
def test_replay_masks_a_trace_file(run_command, write_settings, tmp_path, scrub_option):
    trace = TraceBuilder("private-conversation")
    spans = trace.build_tool_span("note", text=f"EMP-{BADGE}"), trace.build_root_span()
    (tmp_path / "trace.pb").write_bytes(build_export_request(*spans))
    rule = {
        "id": "no-badge",
        "forbid": {"tool": "note", "where": 'args.text.matches("EMP-[0-9]+")'},
    }
    (tmp_path / "rules.yaml").write_text(json.dumps({"rules": [rule]}))
    write_settings(attributes=["gen_ai.conversation.id"])

    run_command("replay", "trace.pb", "--rules", "rules.yaml", scrub_option)

    text = read_cases(tmp_path / "cases")
    assert re.search(PATTERN, text)
    assert not re.search(f"{BADGE}|private-conversation", text)
