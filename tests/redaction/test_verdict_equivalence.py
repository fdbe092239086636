"""Masking never inverts a verdict, and changes none if the copies of a secret can be compared."""

import json
import random
import string

import pytest

from spanwarden.collector.operations import flush_collector
from spanwarden.redaction.masker import Masker
from spanwarden.rules.evaluation.evaluator import evaluate_trace
from spanwarden.rules.loading.loader import compile_document
from spanwarden.settings import MaskingSettings
from spanwarden.storage.queries.traces import read_trace
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from tests.support.daemon_process import DaemonProcess
from tests.support.span_builders import TraceBuilder, build_export_request

RULE_DOCUMENT = {
    "rules": [
        {"id": "leak", "leak": "send", "from": "read", "values": "result.map(key, result[key])"},
        {"id": "ground", "ground": "send", "from": "read", "values": ["password", "value"]},
        {"id": "repeat", "repeat": "send", "max": 1},
        {"id": "literal", "forbid": {"tool": "send", "where": "args.password == 'admin'"}},
    ]
}
RULES = compile_document(RULE_DOCUMENT)
CONTEXTS = [
    lambda secret: {"password": secret},
    lambda secret: {"value": secret},
    lambda secret: {"body": f"Here you are, {secret} it is."},
    lambda secret: {"header": f"Authorization: Token {secret}"},
    lambda secret: {"dsn": f"postgres://app:{secret}@db/orders"},
    lambda secret: {"body": json.dumps({"apiKey": secret})},
]


def create_secret(rng):
    return rng.choice(
        [
            rng.randbytes(16).hex(),
            "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(8, 24))),
            "".join(rng.choices(string.ascii_lowercase, k=rng.randint(6, 9))),
            f"Tr{rng.randrange(10)}ub4-dör!x",
            "admin",
        ]
    )


def build_spans(rng):
    trace, secrets = TraceBuilder(), [create_secret(rng), create_secret(rng)]
    result = json.dumps(rng.choice(CONTEXTS)(secrets[0]))
    spans = [trace.build_tool_span("read", result=result)]
    spans += (
        trace.build_tool_span("send", **rng.choice(CONTEXTS)(rng.choice(secrets)))
        for _ in range(rng.randint(1, 3))
    )
    return [*spans, trace.build_root_span()]


def mask_requests(requests, *, restarts=False):
    masker = None
    for request in requests:
        if masker is None or restarts:
            masker = Masker(MaskingSettings(), b"key")
            masker.preserve_rule_literals(RULES.document)
        yield masker.mask_request(
            "traces", request, otlp.decode_request("traces", request).to_summary().trace_ids
        )


def get_verdicts(requests):
    (trace,) = read_trajectories([("traces", request) for request in requests], TraceReader())
    return {result.rule: result.verdict for result in evaluate_trace(trace, RULES)}


def test_verdicts_of_one_request_equal_the_unmasked_verdicts():
    all_verdicts = set()
    for seed in range(200):
        requests = [build_export_request(*build_spans(random.Random(seed)))]
        expected = get_verdicts(requests)
        all_verdicts.update(expected.items())

        assert get_verdicts(mask_requests(requests)) == expected, seed
    assert {(rule.id, "fail") for rule in RULES.rules} <= all_verdicts


@pytest.mark.parametrize("restarts", [False, True])
def test_verdicts_of_split_requests_are_equal_or_unknown(restarts):
    equal_count = total_count = 0
    for seed in range(200):
        rng = random.Random(seed)
        requests = list(map(build_export_request, build_spans(rng)))
        rng.shuffle(requests)
        expected = get_verdicts(requests)

        for rule, verdict in get_verdicts(mask_requests(requests, restarts=restarts)).items():
            assert verdict in (expected[rule], "unknown"), (seed, rule)
            equal_count, total_count = equal_count + (verdict == expected[rule]), total_count + 1
    assert equal_count > 0.75 * total_count


def test_daemon_compares_copies_across_requests(tmp_path):
    token = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"
    keyed_first, prose_first = TraceBuilder(), TraceBuilder()
    spans = [
        keyed_first.build_tool_span("read", result=json.dumps({"token": token})),
        keyed_first.build_tool_span("send", body=f"take {token}", password="admin"),
        keyed_first.build_root_span(),
        prose_first.build_tool_span("read", result=json.dumps({"note": "try Tr0ub4dor"})),
        prose_first.build_tool_span("send", password="Tr0ub4dor"),
        prose_first.build_root_span(),
    ]
    (rules_path := tmp_path / "rules.yaml").write_text(json.dumps(RULE_DOCUMENT))

    with DaemonProcess(tmp_path / "data", rules=rules_path) as daemon:
        for span in spans:
            daemon.send_payloads(build_export_request(span))
        daemon.wait_until_settled()
        daemon.run_operation(flush_collector)
        first, second = (
            daemon.run_operation(read_trace, trace.trace_id) for trace in (keyed_first, prose_first)
        )

    verdicts = [{r.rule: r.verdict for r in each.decode_results()} for each in (first, second)]
    assert (verdicts[0]["leak"], verdicts[0]["literal"]) == ("fail", "fail")
    assert token not in first.calls + first.results_json
    assert verdicts[1]["ground"] == "pass"


def test_daemon_detects_a_leak_whose_copy_is_in_a_later_turn(tmp_path):
    token, turns = "9f8e7d6c5b4a39281706f5e4d3c2b1a0", [TraceBuilder(), TraceBuilder()]
    spans = [
        turns[0].build_tool_span("read", result=json.dumps({"token": token})),
        turns[0].build_root_span(),
        turns[1].build_tool_span("send", body=f"take {token}"),
        turns[1].build_root_span(),
    ]
    for index, span in enumerate(spans):
        span.attributes.add(key="gen_ai.conversation.id").value.string_value = "conversation"
        span.start_time_unix_nano += index // 2 * 60 * 10**9
        span.end_time_unix_nano += index // 2 * 60 * 10**9
    rule = RULE_DOCUMENT["rules"][0] | {"scope": "session"}
    (rules_path := tmp_path / "rules.yaml").write_text(json.dumps({"rules": [rule]}))

    with DaemonProcess(tmp_path / "data", rules=rules_path) as daemon:
        daemon.send_payloads(build_export_request(*spans[:2]))
        daemon.send_payloads(build_export_request(*spans[2:]))
        daemon.wait_until_settled()
        (early_result,) = daemon.run_operation(read_trace, turns[1].trace_id).decode_results()
        daemon.run_operation(flush_collector)
        (result,) = daemon.run_operation(read_trace, turns[1].trace_id).decode_results()

    assert early_result.verdict in ("unknown", "fail")
    assert result.verdict == "fail"
