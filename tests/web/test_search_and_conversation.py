"""Tests of the search box and the conversation page in Chromium."""

import pytest
from playwright.sync_api import expect

from spanwarden.collector.pipeline.incidents import compute_incident_id
from tests.support.daemon_process import DaemonProcess
from tests.support.sample_data import RULES, SampleTraceBuilder

SESSION_ID = "chat/7?a=<i id=injected>&b#会話"
TURN_COUNT, FAILED_TURN = 30, 27


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    (directory / "rules.yaml").write_text("systems:\n  desk: [triage, billing]\n" + RULES)
    with DaemonProcess(directory / "data", directory / "rules.yaml") as process:
        process.url, process.turn_ids, requests = f"http://{process.admin_address}", {}, []
        for number in range(TURN_COUNT, 0, -1):
            turn = SampleTraceBuilder(
                f"Question {number}", age_seconds=900 - number * 10, session=SESSION_ID, user="Ada"
            )
            turn.add_tool_call("delete_customer" if number == FAILED_TURN else "read_order", None)
            requests.append(turn.build_request(f"Answer {number} <i id=injected>"))
            process.turn_ids[number] = turn.id
        for service in ("shop", "bank"):
            turn = SampleTraceBuilder(f"To the {service}", session="42", user="42")
            requests.append(turn.build_request("long " * 1000, service))
        for index, service in enumerate(["triage", "bank", "billing"]):
            turn = SampleTraceBuilder(f"To {service}", age_seconds=90 - index * 10, session="s-1")
            requests.append(turn.build_request("Done.", service))
            process.turn_ids[service] = turn.id
        process.send_payloads(b"".join(requests))
        process.wait_until_settled()
        yield process


def submit_search(page, text):
    page.get_by_label("Search by id").fill(text)
    page.keyboard.press("Enter")


def test_search_opens_each_kind_of_id(daemon, page):
    trace_id = daemon.turn_ids[FAILED_TURN]
    incident_id = compute_incident_id(trace_id, "never-delete")
    page.goto(f"{daemon.url}/traces")
    for text, expected_path in [
        (f" {trace_id.upper()} ", f"/traces/{trace_id}"),
        (incident_id, f"/incidents/{incident_id}"),
        (trace_id[:8], f"/traces/{trace_id}"),
        ("Ada", "/traces?user=Ada"),
    ]:
        submit_search(page, text)
        page.wait_for_url(daemon.url + expected_path)
    submit_search(page, SESSION_ID)
    expect(page.locator("h1")).to_have_text(f"Conversation {SESSION_ID}")
    submit_search(page, "<i id=injected>")
    expect(page.locator("h1")).to_have_text("No match for <i id=injected>")


def test_ambiguous_id_lists_its_matches_and_services(daemon, page):
    page.goto(f"{daemon.url}/traces?id=42")
    expect(page.locator(".rows a")).to_have_text(["User 42", "Conversation 42"])
    page.get_by_role("link", name="Conversation 42").click()
    expect(page.locator("h2")).to_have_count(2)
    page.get_by_role("link", name="bank").click()
    expect(page.locator(".transcript-message p").first).to_have_text("To the bank")
    expect(page.locator("h2")).to_have_count(1)
    path = page.get_by_role("link", name="The full text").get_attribute("href")
    assert "long " * 999 in page.request.get(daemon.url + path).text()


def test_trace_lists_earlier_turns_of_every_service_in_its_system(daemon, page):
    page.goto(f"{daemon.url}/traces/{daemon.turn_ids['billing']}")

    expect(page.get_by_text("This is turn 2 of 2")).to_be_visible()
    expect(page.locator(".turn")).to_contain_text("To triage")
    page.get_by_role("link", name="s-1").click()
    expect(page.get_by_text("To triage")).to_be_visible()

    page.goto(f"{daemon.url}/traces/{daemon.turn_ids['bank']}")
    expect(page.locator(".turn")).to_have_count(0)


def test_conversation_shows_every_turn_in_order_with_its_violations(daemon, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{daemon.url}/traces/{daemon.turn_ids[FAILED_TURN]}")
    page.get_by_role("link", name=SESSION_ID).click()

    expect(page.locator("h2")).to_have_text([f"Turn {n}" for n in range(26, TURN_COUNT + 1)])
    expect(page.locator(".finding")).to_have_count(1)
    page.get_by_role("link", name="Earlier").click()
    expect(page.locator(".agent p")).to_have_text(
        [f"Answer {number} <i id=injected>" for number in range(1, 26)]
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name=str(FAILED_TURN), exact=True).click()
    page.locator(f"#turn-{FAILED_TURN}").get_by_role("link", name="Incident (open)").click()
    expect(page.locator(".message")).to_contain_text("delete_customer")


def test_unknown_conversation_is_not_found(daemon, open_page):
    page = open_page(expected_status=404)
    assert page.goto(f"{daemon.url}/conversations?id=missing").status == 404
    expect(page.locator("main")).to_contain_text("no conversation 'missing'")
