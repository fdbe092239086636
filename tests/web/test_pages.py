"""Tests of the pages and the OpenAPI document over HTTP, against a daemon process."""

import html
import json
import re
from urllib.parse import urlencode

import pytest
from openapi_spec_validator import validate

from spanwarden.analysis import backtest_subprocess
from spanwarden.collector.operations import load_operations
from spanwarden.collector.pipeline.incidents import compute_incident_id
from spanwarden.replay.cases.criteria import CriterionResult
from spanwarden.replay.results.repository import save_run
from spanwarden.rules.expressions.json_schema import compile_schema
from spanwarden.storage.client import connect_to_store
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents, read_incident
from spanwarden.storage.queries.traces import TraceFilter, find_traces
from spanwarden.web.api import MAX_BODY_BYTES
from spanwarden.web.pages.routes import MAX_FORM_BYTES
from tests.support import sample_data
from tests.support.daemon_process import DaemonProcess, send_http_request, wait_until

FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    (directory / "rules.yaml").write_text(sample_data.RULES)
    with DaemonProcess(directory / "data", directory / "rules.yaml") as daemon:
        paths = ("/", "/incidents", "/traces", "/rules", "/runs", "/labels")
        daemon.empty_store_pages = {path: fetch_page(daemon, path) for path in paths}
        daemon.send_payloads(*sample_data.generate_requests(130))
        daemon.wait_until_settled()
        yield daemon


def send_get(daemon, path):
    return send_http_request(daemon.admin_address, "GET", path)


def send_post(daemon, path, **fields):
    return send_http_request(
        daemon.admin_address, "POST", path, urlencode(fields, doseq=True), FORM_HEADERS
    )


def fetch_page(daemon, path):
    response = send_get(daemon, path)
    assert response.status == 200, response.body
    return response.body.decode()


def extract_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def extract_row_ids(page):
    return re.findall(r'class="line" href="/\w+/(\w+)"', page)


def create_incident(daemon, service, **options):
    """Send a trace of `service` that violates `read-before-refund`; return the incident's id."""
    builder = sample_data.build_overlapping_refund(**options)
    daemon.send_payloads(builder.build_request("Refunded.", service))
    daemon.wait_until_settled()
    return compute_incident_id(builder.id, "read-before-refund")


def test_pages_show_setup_instructions_when_store_is_empty(daemon):
    assert "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:" in daemon.empty_store_pages["/"]
    assert "No agent has sent a trace" in daemon.empty_store_pages["/traces"]
    assert "spanwarden test" in daemon.empty_store_pages["/runs"]


def test_overview_matches_stored_counts(daemon):
    trace_filter = TraceFilter(service="support-agent")
    failed_ids = daemon.run_operation(
        find_traces, TraceFilter(service="support-agent", verdict="fail")
    )

    def fetch_settled_overview():
        page = extract_text(fetch_page(daemon, "/?service=support-agent&period=7d"))
        return page if "Blind rules" in page else None

    page = wait_until(fetch_settled_overview)
    assert f"Traces checked {len(daemon.run_operation(find_traces, trace_filter))} " in page
    assert f"Open incidents {len(failed_ids)} " in page
    assert page.index("critical read-before-refund") < page.index("warning no-repeats")
    assert "production 33 traces staging 97 traces" in page
    assert re.search(r"Blind rules .* small-vouchers .*CAPTURE_MESSAGE_CONTENT", page)
    assert re.search(r"support 130 9\d(\.\d)?% ", page)


@pytest.mark.parametrize("service", ["plain", "we[i]rd? \\ & co", "long" * 40])
def test_alert_link_redirects_to_incident_when_one_matches(daemon, service):
    expected_id = create_incident(daemon, service)
    labels = {"rule": "read-before-refund", "service": service[:100], "environment": "production"}

    response = send_get(daemon, f"/incidents?{urlencode(labels)}&state=open")

    assert (response.status, response.headers["location"]) == (303, f"/incidents/{expected_id}")


def test_bulk_update_skips_incidents_opened_after_page_load(daemon):
    listed_ids = {create_incident(daemon, "bulk"), create_incident(daemon, "bulk")}
    path = "/incidents?rule=read-before-refund&service=bulk&state=open&view=list"
    page = fetch_page(daemon, path)
    later_id = create_incident(daemon, "bulk")
    loaded_at = re.search(r'name="seen" value="([^"]+)"', page)[1]

    response = send_post(daemon, path, all=1, seen=loaded_at, decision="acknowledged")

    assert set(extract_row_ids(page)) == listed_ids
    states = {
        incident.id: incident.state
        for incident in daemon.run_operation(list_incidents, IncidentFilter(service="bulk"))
    }
    assert states == {later_id: "open", **dict.fromkeys(listed_ids, "acknowledged")}
    assert extract_row_ids(fetch_page(daemon, response.headers["location"])) == [later_id]


def test_dismissal_requires_same_origin_post_with_reason(daemon):
    path = f"/incidents/{(incident := create_incident(daemon, 'dismissing'))}"
    cross_site_headers = {**FORM_HEADERS, "Origin": "https://elsewhere.example"}

    assert send_post(daemon, path, decision="dismissed", reason=" ").status == 400
    assert (
        send_http_request(
            daemon.admin_address, "POST", path, "decision=acknowledged", cross_site_headers
        ).status
        == 403
    )
    assert send_get(daemon, f"{path}?decision=acknowledged").status == 200
    assert send_get(daemon, f"{path}/case").status == 405
    assert daemon.run_operation(read_incident, incident).state == "open"
    assert send_post(daemon, path, decision="dismissed", reason="un test, déjà vu").status == 303
    assert "Dismissed just now : un test, déjà vu" in extract_text(fetch_page(daemon, path))


def test_incident_page_shows_only_earlier_turns(daemon):
    for question, age_seconds in (("Has it shipped?", 500), ("Thanks, goodbye.", 50)):
        daemon.send_payloads(
            sample_data.SampleTraceBuilder(question, age_seconds=age_seconds, session="c-9")
            .add_model_call()
            .build_request("Yes.", "chat")
        )

    page = extract_text(
        fetch_page(daemon, f"/incidents/{create_incident(daemon, 'chat', session='c-9')}")
    )

    assert "turn 2 of 3 Turn 1 User Has it shipped?" in page
    assert "goodbye" not in page


def test_trace_pagination_is_stable_when_traces_arrive(daemon):
    daemon.send_payloads(
        *(
            sample_data.SampleTraceBuilder("Hi", age_seconds=900 + index)
            .add_model_call()
            .build_request("Hi", "paged")
            for index in range(60)
        )
    )
    daemon.wait_until_settled()
    expected_ids = daemon.run_operation(find_traces, TraceFilter(service="paged"))
    first_page = fetch_page(daemon, "/traces?service=paged")
    create_incident(daemon, "paged")

    second_page = fetch_page(
        daemon, html.unescape(re.search(r'rel="next" href="([^"]+)"', first_page)[1])
    )

    assert extract_row_ids(first_page) + extract_row_ids(second_page) == expected_ids


@pytest.mark.parametrize(
    "filters",
    [
        {"tool": "write_refund", "environment": "staging"},
        {"tool": "send_*", "verdict": "unknown"},
        {"rule": "no-repeats", "service": "support-*"},
    ],
)
def test_trace_list_filters_match_find_traces(daemon, filters):
    expected_ids = daemon.run_operation(find_traces, TraceFilter(**filters))

    assert (
        extract_row_ids(fetch_page(daemon, f"/traces?{urlencode(filters)}")) == expected_ids != []
    )


def test_long_value_is_truncated_on_page_and_complete_as_text(daemon):
    builder = sample_data.SampleTraceBuilder("Read it.").add_tool_call(
        "read_file", {"path": "a"}, "x" * 50_000 + " the end"
    )
    daemon.send_payloads(builder.build_request("Read.", "files"))
    daemon.wait_until_settled()

    text_response = send_get(daemon, f"/traces/{builder.id}/tool/1")

    assert "the end" not in fetch_page(daemon, f"/traces/{builder.id}")
    assert text_response.headers["content-type"].startswith("text/plain")
    assert b"x" * 50_000 + b" the end" in text_response.body


@pytest.mark.parametrize(
    ("path", "status", "expected_message"),
    [
        ("/nowhere", 404, "no page at this URL"),
        ("/incidents/abc", 404, "no incident 'abc'"),
        ("/traces/xyz", 404, "no trace 'xyz'"),
        ("/traces?page=0", 400, "positive integer"),
        ("/traces?page=" + "9" * 30, 400, "positive integer"),
        ("/traces?since=yesterday", 400, "like 2h or 7d"),
        ("/traces?since=99999999999w", 400, "like 2h or 7d"),
        ("/traces?verdict=bad", 400, "one of pass, fail"),
        ("/traces?service=%00%ff[&path=x", 200, "No trace matches"),
        ("/?period=1h&service=nobody", 200, "No trace in this period"),
        ("/static/missing.css", 404, "no page at this URL"),
        ("/runs/abc", 404, "no suite run"),
    ],
)
def test_invalid_url_returns_message_and_security_headers(daemon, path, status, expected_message):
    response = send_get(daemon, path)

    assert (response.status, expected_message in extract_text(response.body.decode())) == (
        status,
        True,
    )
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert "unsafe" not in response.headers["content-security-policy"]


def test_backtest_preview_compares_stored_verdicts_without_saving(daemon):
    repeats = daemon.run_operation(list_incidents, IncidentFilter(rule="no-repeats"))
    incidents_before = daemon.get_incidents()
    text = "- id: no-repeats\r\n  repeat: '*'\r\n  max: 3\r\n"

    draft_url = send_post(daemon, "/rules?period=all", text=text).headers["location"]
    page = extract_text(fetch_page(daemon, draft_url))

    assert re.search(rf"No longer caught no-repeats 0 \d+ 0 {len(repeats)} ", page)
    assert daemon.get_incidents() == incidents_before
    assert "max: 2" in fetch_page(daemon, "/rules?rule=no-repeats")


def test_backtest_preview_rejects_schema_files_and_reports_line_numbers(daemon, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "object"}')

    def get_preview_error(text):
        return backtest_subprocess.run_backtest_preview(
            backtest_subprocess.BacktestPreviewRequest(
                str(daemon.data_directory), text, TraceFilter()
            )
        ).error

    assert "schema" in get_preview_error(f"id: a\nvalidate: '*'\nschema: {schema}")
    assert get_preview_error("rules:\n- id: a\n  forbid: b\n  severty: warning").startswith(
        "line 4"
    )
    assert get_preview_error("# nothing") == "The draft contains no rule."


def test_backtest_preview_stops_at_trace_limit_and_timeout(daemon):
    def run_preview(**limits):
        trace_filter = TraceFilter(service="support-agent")
        preview = backtest_subprocess.run_backtest_preview(
            backtest_subprocess.BacktestPreviewRequest(
                str(daemon.data_directory), "id: a\nforbid: b", trace_filter, **limits
            )
        )
        return preview.summary.traces, preview.is_partial

    assert run_preview(max_traces=130) == (130, False)
    assert run_preview(max_traces=20) == (20, True)
    assert run_preview(timeout_seconds=0) == (0, True)


def test_run_page_and_report_count_unjudged_criteria(daemon):
    run = sample_data.build_suite_run(1, {"polite": 5})
    run.cases[0].attempts[0].criterion_results = [CriterionResult("is polite", "semantic", None)]
    with connect_to_store(daemon.data_directory, write=True) as store:
        save_run(store, run)

    assert run.id in fetch_page(daemon, "/runs?labels=prompt%3Dv1")
    assert run.id not in fetch_page(daemon, "/runs?labels=prompt%3Dv2")
    for path in (f"/runs/{run.id}", f"/runs/{run.id}/report.html"):
        assert "only --judge can score: 1" in fetch_page(daemon, path)


def test_openapi_document_is_valid_and_matches_responses(daemon):
    document = json.loads(fetch_page(daemon, "/api/openapi.json"))
    validate(document)
    assert set(document["paths"]) == {f"/api/{name}" for name in load_operations()}

    for name in ("status", "list_incidents", "incident_impact", "outcomes_over_time"):
        path, headers = f"/api/{name}", {"Content-Type": "application/json"}
        response = json.loads(
            send_http_request(daemon.admin_address, "POST", path, "{}", headers).body
        )
        content = document["paths"][path]["post"]["responses"]["200"]["content"]
        schema = {**content["application/json"]["schema"], "components": document["components"]}
        assert not compile_schema(schema).find_violations(response)
        assert compile_schema(schema).find_violations("something else")


def test_api_returns_json_error_when_content_length_exceeds_limit(daemon):
    headers = {"Content-Type": "application/json", "Content-Length": str(MAX_BODY_BYTES + 1)}

    response = send_http_request(daemon.admin_address, "POST", "/api/status", b"", headers)

    assert response.status == 413
    assert f"{MAX_BODY_BYTES:,} bytes" in json.loads(response.body)["error"]


@pytest.mark.parametrize(("extra_bytes", "expected_status"), [(0, 400), (1, 413)])
def test_chunked_form_is_limited_to_max_form_bytes(daemon, extra_bytes, expected_status):
    chunks = iter([b"x" * MAX_FORM_BYTES, b"x" * extra_bytes])

    response = send_http_request(daemon.admin_address, "POST", "/labels", chunks, FORM_HEADERS)

    assert response.status == expected_status
    assert "The request failed" in response.body.decode()
