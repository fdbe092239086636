"""Tests of `notify` on a real store and a loopback server, with a clock that the test advances."""

import json
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client import Counter

from spanwarden.collector.delivery.endpoint import DeliveryError, Endpoint
from spanwarden.collector.delivery.notifier import Notifier, register_destinations
from spanwarden.collector.delivery.workers import run_delivery_loop
from spanwarden.errors import InputError
from spanwarden.settings import NotifySettings, load_settings
from spanwarden.storage.queries.incidents import IncidentFilter, set_incident_state
from spanwarden.storage.queries.mutes import Mute, create_mute
from spanwarden.storage.trace_repository import set_active_ruleset
from tests.support.pipeline_harness import SETTLE_SECONDS, PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

RULES = [
    {"id": "no-delete", "forbid": "delete", "runbook": "https://wiki.example.com/delete"},
    {"id": "no-voucher", "forbid": "voucher", "severity": "warning"},
    {"id": "no-email", "forbid": "email", "mode": "shadow"},
    {"id": "rare-retry", "forbid": "retry", "alert_rate": {"above": 0.5, "over": "1h"}},
]


class NotifyHarness(PipelineHarness):
    def __init__(self, directory, server):
        super().__init__(directory, *RULES)
        set_active_ruleset(self.store, self.ruleset_version)
        self.server = server

    def start_notifier(self, kind="webhook", path="hook", other_paths=(), **options):
        settings, *others = (
            NotifySettings(**{kind: f"{self.server.url}/{each}"}, **options)
            for each in (path, *other_paths)
        )
        register_destinations(self.store, [settings, *others])
        self.path = f"/{path}"
        endpoint = Endpoint(settings.url, "application/json", Counter("sent", "", registry=None))
        self.notifier = Notifier(self.store, settings, endpoint, "http://pages", lambda: self.now)

    def call_tools(self, *tools, imported=False, **resource):
        """Store one trace for each of `tools`."""
        spans = []
        for tool in tools:
            trace = TraceBuilder()
            spans += [trace.build_tool_span(tool, name="private-value"), trace.build_root_span()]
        self.ingest_payload(build_export_request(*spans, **resource), imported=imported)
        self.advance_clock(SETTLE_SECONDS + 1)
        self.pipeline.commit_traces(self.now, flush_all=True)

    def deliver_messages(self, seconds=30):
        """Return the messages that are accepted by `seconds` from now."""
        self.server.requests.clear()
        self.notifier.deliver_batch()
        self.now += seconds
        self.notifier.deliver_batch()
        return self.server.list_messages(self.path)

    def deliver_counts(self):
        return sorted((item["rule"], item["incidents"]) for item in self.deliver_messages())


@pytest.fixture
def harness(tmp_path, server):
    instance = NotifyHarness(tmp_path, server)
    with closing(instance.store):
        yield instance


def test_incidents_within_group_wait_share_one_message(harness):
    harness.start_notifier(group_wait="60s")
    assert harness.deliver_messages() == []
    harness.call_tools("delete", "delete", environment="prod")
    assert harness.deliver_messages(10) == []
    harness.call_tools("delete", environment="prod")

    (message,) = harness.deliver_messages(30)

    assert len(message.pop("id")) == 32
    assert message == {
        "rule": "no-delete",
        "service": "support",
        "environment": "prod",
        "severity": "critical",
        "incidents": 3,
        "users": 0,
        "rate": None,
        "url": "http://pages/incidents?rule=no-delete&service=support&environment=prod&state=open",
        "runbook": "https://wiki.example.com/delete",
    }
    assert harness.deliver_messages(600) == []


def test_only_open_live_incidents_are_sent_and_reopening_sends_again(harness):
    harness.start_notifier()
    until = datetime.now(UTC) + timedelta(hours=1)
    create_mute(harness.store, Mute("m", "no-delete", until, "known", service="muted"))
    harness.call_tools("delete", service="muted")
    harness.call_tools("delete", service="imported", imported=True)
    harness.call_tools("delete", service="guarded")
    with harness.store.open_transaction() as cursor:
        cursor.execute("UPDATE incidents SET state = 'blocked' WHERE service = 'guarded'")
    harness.call_tools("email")
    harness.call_tools("delete")
    live_incidents = IncidentFilter(service="support")
    set_incident_state(harness.store, live_incidents, "acknowledged")
    assert harness.deliver_counts() == []

    for _ in range(2):
        set_incident_state(harness.store, live_incidents, "open")
        assert harness.deliver_counts() == [("no-delete", 1)]
        set_incident_state(harness.store, live_incidents, "acknowledged")


def test_enabling_or_widening_a_destination_sends_no_history(harness):
    harness.call_tools("delete", "voucher")
    harness.start_notifier(severity="critical")
    harness.call_tools("delete", "voucher")
    assert harness.deliver_counts() == [("no-delete", 1)]

    harness.start_notifier()
    harness.call_tools("voucher")
    assert harness.deliver_counts() == [("no-voucher", 1)]

    register_destinations(harness.store, [])
    harness.call_tools("delete")
    harness.start_notifier()
    assert harness.deliver_counts() == []


@pytest.mark.parametrize("other_paths", [(), ("hook",)], ids=["replaced", "added"])
def test_new_url_receives_exactly_the_undelivered_messages(harness, other_paths):
    harness.start_notifier()
    harness.call_tools("delete")
    assert harness.deliver_counts() == [("no-delete", 1)]
    harness.call_tools("voucher", *["retry"] * 4)

    harness.start_notifier(path="rotated", other_paths=other_paths)
    assert harness.deliver_counts() == [("no-voucher", 1), ("rare-retry", 4)]

    harness.start_notifier(path="rotated-again")
    harness.call_tools("delete")
    expected_counts = [("no-voucher", 1), ("rare-retry", 4)] if other_paths else []
    assert harness.deliver_counts() == [("no-delete", 1), *expected_counts]


def test_rule_with_alert_rate_notifies_once_each_time_its_rate_is_exceeded(harness):
    harness.start_notifier()
    harness.call_tools("retry", "retry", "read", "read", "read")
    assert harness.deliver_counts() == []

    harness.call_tools("retry", "retry")
    (message,) = harness.deliver_messages()
    assert (message["incidents"], message["rate"]) == (4, {"checked": 7, "threshold": 0.5})
    harness.call_tools("retry")
    harness.start_notifier()
    assert harness.deliver_counts() == []

    harness.call_tools(*["read"] * 3)
    assert harness.deliver_counts() == []
    harness.call_tools("retry", "retry")
    assert harness.deliver_counts() == [("rare-retry", 7)]


def test_rate_exceeded_before_enabling_is_sent_only_after_a_new_incident(harness):
    harness.call_tools("retry", "retry")
    harness.start_notifier()
    assert harness.deliver_counts() == []
    harness.call_tools("retry")
    assert harness.deliver_counts() == [("rare-retry", 3)]


def test_rejected_message_is_retried_and_does_not_block_others(harness, server):
    harness.start_notifier(group_wait="0s")
    harness.call_tools("delete")
    harness.call_tools("voucher")
    server.get_status = lambda body: 400 if b"no-delete" in body else 200
    for _ in range(2):
        harness.now += 1
        with pytest.raises(DeliveryError, match="HTTP status 400"):
            harness.notifier.deliver_batch()
    assert [message["rule"] for message in server.list_messages()] == ["no-voucher"]

    rejected_id = json.loads(server.requests[0].body)["id"]
    server.get_status = lambda body: 200
    assert [message["id"] for message in harness.deliver_messages()] == [rejected_id]


def test_redirect_is_a_failure_and_is_not_followed(harness, server):
    harness.start_notifier(group_wait="0s")
    harness.call_tools("delete")
    server.get_status = lambda body: 307
    server.response_headers = {"Location": f"{server.url}/other", "Retry-After": "7"}

    with pytest.raises(DeliveryError, match="redirects are not followed") as raised:
        harness.notifier.deliver_batch()

    assert [request.path for request in server.requests] == ["/hook"]
    assert raised.value.retry_after == 7


def test_slack_message_escapes_and_truncates_names(harness):
    harness.start_notifier("slack")
    harness.call_tools("delete", service="`<!channel>\n<http://x|y> &", environment="e" * 9000)

    (message,) = harness.deliver_messages()

    summary, link = (block["text"]["text"] for block in message["blocks"])
    assert summary == (
        "*Critical*: `no-delete` opened 1 incident in "
        f"`'&lt;!channel&gt; &lt;http://x|y&gt; &amp;` / `{'e' * 100}*`."
    )
    assert link.startswith("<http://pages/incidents?rule=no-delete&amp;service=%60%3C%21channel")
    assert message["text"] == f"{summary} {link}"
    assert [message["text"].count(character) for character in "<|>"] == [1, 2, 1]


def test_backoff_doubles_honors_retry_after_and_resets():
    outcomes = [*[DeliveryError("")] * 8, True, DeliveryError(""), DeliveryError("", 429, 30)]
    delays = []

    class RecordingEvent(threading.Event):
        def wait(self, timeout):
            delays.append(timeout)
            return not outcomes

    def deliver_batch():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    run_delivery_loop("test", deliver_batch, Counter("failed", "", registry=None), RecordingEvent())

    assert delays == [0, 1, 2, 4, 8, 16, 32, 60, 60, 0, 1, 30]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("notify: [{webhook: example.com/s3cret}]", "must be an http"),
        ("notify: [{slack: 'https://example.com:s3cret/'}]", "must be an http"),
        ("notify: [{webhook: 'http://a/s3cret', slack: 'http://b/s3cret'}]", "exactly one"),
        ("notify: [{slack: 'http://a/s3cret'}, {slack: 'http://a/s3cret'}]", "same URL"),
        ("notify: [{slack: 'http://a/s3cret', severity: high}]", "critical"),
        ("notify: ['http://a/s3cret']", "notify"),
        ("export_verdicts: grpc://a/s3cret", "must be an http"),
    ],
)
def test_invalid_settings_are_rejected_without_the_url(tmp_path, text, expected):
    (path := tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(InputError, match=expected) as raised:
        load_settings(path)
    assert "s3cret" not in str(raised.value)
