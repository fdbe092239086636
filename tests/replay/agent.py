"""A scripted agent that starts quickly. Each argument is one action.

An action is a tool name, `hang`, `crash`, `no-spans`, `no-span-id` or `untraced-event`.
`TOOL:live` omits the stub request, `TOOL:no-span` omits the span, and
`ACTION@N` is skipped in run N.
"""

import json
import os
import sys
import time

from spanwarden.client.transport import send_json_request

send_json_request(os.environ["SPANWARDEN_TOOLS_URL"])
messages = json.load(sys.stdin)["messages"]
trace_id, root_span_id, root_start = os.urandom(16).hex(), os.urandom(8).hex(), time.time_ns()


def export_span(operation, start, ids, **fields):
    fields = {"operation.name": operation} | {k.replace("_", "."): v for k, v in fields.items()}
    attributes = [{"key": f"gen_ai.{k}", "value": {"stringValue": v}} for k, v in fields.items()]
    times = {"startTimeUnixNano": start, "endTimeUnixNano": time.time_ns()}
    span = {"traceId": trace_id, "name": operation, "attributes": attributes, **ids, **times}
    body = {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
    send_json_request(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces", body)


for argument in sys.argv[1:]:
    action, _, skipped_run = argument.partition("@")
    if skipped_run == os.environ["SPANWARDEN_RUN"]:
        continue
    if action == "hang":
        time.sleep(30)
    elif action == "no-span-id":
        export_span("execute_tool", root_start, {}, tool_name="delete_customer")
    elif action == "untraced-event":
        logs = {
            "resourceLogs": [
                {"scopeLogs": [{"logRecords": [{"eventName": "gen_ai.tool.message"}]}]}
            ]
        }
        send_json_request(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/logs", logs)
    elif action in ("crash", "no-spans"):
        sys.exit("fatal error" if action == "crash" else 0)
    else:
        tool, _, mode = action.partition(":")
        args, start = {"order_id": "991"}, time.time_ns()
        if mode != "live":
            send_json_request(f"{os.environ['SPANWARDEN_TOOLS_URL']}/{tool}", args)
        if mode != "no-span":
            ids = {"spanId": os.urandom(8).hex(), "parentSpanId": root_span_id}
            export_span(
                "execute_tool", start, ids, tool_name=tool, tool_call_arguments=json.dumps(args)
            )
export_span("invoke_agent", root_start, {"spanId": root_span_id})
print(f"Answered message {len(messages)}.")
