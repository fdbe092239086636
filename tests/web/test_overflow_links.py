"""An alert's link with the overflow label selects the incidents that the alert counts."""

import html
import json
import re

from spanwarden.collector.metrics.cardinality import MAX_SOURCES
from tests.support.daemon_process import DaemonProcess, send_http_request
from tests.support.span_builders import TraceBuilder, build_export_request

RULES = [
    {"id": "each", "forbid": "delete"},
    {"id": "rate", "forbid": "delete", "alert_rate": {"above": 0.5, "over": "1h"}},
]
METRIC_BY_RULE = {
    "each": "spanwarden_incidents_open",
    "rate": "spanwarden_alert_rate_failed_traces",
}


def test_overflow_link_selects_only_the_overflowed_sources(tmp_path):
    (rules_path := tmp_path / "rules.yaml").write_text(json.dumps({"rules": RULES}))
    requests = [
        build_export_request(
            TraceBuilder().build_tool_span("delete"),
            service=f"service-{index}",
            environment=("prod-eu", "staging", "eu1", None)[index % 4],
        )
        for index in range(2 * MAX_SOURCES + 20)
    ]

    with DaemonProcess(tmp_path / "data", rules_path) as daemon:

        def fetch_page(path):
            response = send_http_request(daemon.admin_address, "GET", path)
            assert response.status == 200, path
            return response.body.decode()

        daemon.send_payloads(b"".join(requests))
        daemon.wait_until_settled()
        for rule, metric in METRIC_BY_RULE.items():
            for label in ("prod", "staging", "other", ""):
                count = daemon.get_metric(metric, rule=rule, service="other", environment=label)
                query = f"rule={rule}&service=other&environment={label or '(not+set)'}&state=open"
                page = fetch_page(f"/incidents?{query}&page=1")

                assert 0 < count < len(requests) / 4
                assert f"Open <small>{count:.0f}</small>" in page
                fetch_page(html.unescape(re.search(r'href="(/incidents/groups/[^"]+)', page)[1]))
