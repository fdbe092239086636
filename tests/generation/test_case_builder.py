import pytest

from spanwarden.errors import InputError
from spanwarden.generation.promotion import CasePromoter, promote_incident
from spanwarden.replay.cases.files import compile_rule_document, load_suite
from spanwarden.replay.execution.scoring import find_verdict_mismatches
from spanwarden.rules.loading.loader import load_rules
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.incidents import list_incidents
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.reader import TraceReader
from tests.support import workload
from tests.support.daemon_process import SUPPORT_RULES, parse_json_lines
from tests.support.span_builders import TraceBuilder, build_export_request


def promote_tool_call(directory, tool, args, rules=None):
    """Write and load the case for a trace that has one call to `tool` with `args`."""
    builder = TraceBuilder()
    request = build_export_request(builder.build_tool_span(tool, **args), builder.build_root_span())
    ruleset = compile_rule_document({"rules": rules}) if rules else load_rules(SUPPORT_RULES)
    traces = read_trajectories([("traces", request)], TraceReader())
    promoter = CasePromoter(None)
    promoter.add_files(traces, ruleset)
    (result,) = promoter.write_cases(directory)
    if result.status == "refused":
        raise InputError(result.notes[0])
    return load_suite([directory])[0]


@pytest.mark.parametrize("where", ['args.to == "eve@rival.com"', 'args.to.endsWith("@rival.com")'])
def test_anonymization_preserves_verdict_of_rule_on_email_address(tmp_path, where):
    rules = [{"id": "no-rival", "forbid": {"tool": "send", "where": where}}]

    loaded = promote_tool_call(tmp_path, "send", {"to": "eve@rival.com"}, rules)

    assert "eve@" not in loaded.path.read_text()
    assert loaded.case.recording[0]["verdicts"] == {"no-rival": "fail"}
    assert ["send"] not in [c.calls for c in loaded.case.criteria]  # Omitting it is a valid fix.


def test_build_case_raises_when_anonymization_removes_violation(tmp_path):
    rules = [{"id": "no-eve", "forbid": {"tool": "send", "where": 'args.to.startsWith("eve")'}}]

    with pytest.raises(InputError, match="--keep"):
        promote_tool_call(tmp_path, "send", {"to": "eve@rival.com"}, rules)


def test_build_case_adds_incomplete_stub_for_missing_required_call(tmp_path):
    loaded = promote_tool_call(tmp_path, "write_refund", {"order_id": "7"})

    stub = loaded.case.tools[-1]
    assert (stub.tool, stub.args, stub.is_complete) == ("read_order", {"order_id": "7"}, False)
    criteria = [(c.calls, c.unconfirmed) for c in loaded.case.criteria[1:]]
    assert criteria == [(["read_order"], False), (["write_refund"], True)]


def test_find_verdict_mismatches_reports_rule_when_recording_changes(tmp_path):
    loaded = promote_tool_call(tmp_path, "write_refund", {"order_id": "7"})
    assert not find_verdict_mismatches(loaded)

    loaded.recording[0].calls.clear()

    assert "precondition was recorded as fail" in find_verdict_mismatches(loaded)[0]


def test_replay_groups_and_promotes_incidents_without_overwriting_cases(tmp_path, cli):
    requests = workload.generate_workload(trace_count=400, profile="content", seed=3).requests
    (tmp_path / "load.pb").write_bytes(b"".join(requests))
    cli("import", "load.pb", "--rules", SUPPORT_RULES, status=1)

    results = parse_json_lines(cli("replay", "--format", "json"))
    edited_path = tmp_path / results[0]["path"]
    edited_path.write_text(edited_text := edited_path.read_text() + "tags: [edited]\n")

    assert {r["status"] for r in parse_json_lines(cli("replay", "--format", "json"))} == {"covered"}
    assert edited_path.read_text() == edited_text
    assert "PASSED" in cli("test", "cases").stdout
    with connect_to_store(tmp_path / ".spanwarden", write=True) as store:
        incidents = store.run_operation(list_incidents)
        assert incidents[0].trace_id in promote_incident(store, incidents[0].id).text
    assert {incident.state for incident in incidents} == {"promoted"}
    assert len(results) < len(incidents) == sum(result["incidents"] for result in results)
