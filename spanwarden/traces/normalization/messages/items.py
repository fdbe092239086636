"""The flat form of chat messages: texts, tool requests and their results."""

from collections import defaultdict, deque
from typing import Any, Literal

from msgspec import Struct

from spanwarden.traces.normalization.attributes import (
    parse_arguments,
    to_text,
)


class MessageItem(Struct, gc=False):
    """A user's or assistant's text, a request for a tool call, or a call's result.

    An `unrecognized` item is content that may be a request; its `text` describes its shape.
    """

    kind: Literal["user", "assistant", "request", "result", "unrecognized"]
    text: str | None = None
    name: str | None = None
    call_id: str | None = None
    args: Any = None
    """The arguments as exported; decode them with `parse_arguments`."""
    failed: bool = False
    is_provider_run: bool = False
    """True for a request that the model provider executes, so that it has no tool span."""


ASSISTANT_KINDS = ("assistant", "request", "unrecognized")
# Libraries that mark a provider-run call as an ordinary one keep the provider's id.
_PROVIDER_CALL_ID_PREFIXES = ("srvtoolu_", "mcptoolu_", "mcp_", "ws_", "fs_", "ci_", "ig_")


def pair_requests_with_results(
    items: list[MessageItem],
) -> list[tuple[MessageItem | None, MessageItem]]:
    """Return each result in `items` with its request, or with `None` if there is none.

    Ids can repeat or be missing, so a result is paired with the first unanswered request of the
    latest turn that has its id, else its tool name, else any id.
    """
    if len(items) == 2 and items[0].kind == "request" and items[1].kind == "result":
        return [(items[0], items[1])]
    pairs: list[tuple[MessageItem | None, MessageItem]] = []
    earlier_requests: dict[Any, deque[MessageItem]] = {}
    turn_requests: dict[Any, deque[MessageItem]] = defaultdict(deque)
    answered_ids: set[int] = set()
    previous_kind = None
    for item in items:
        if item.kind == "request":
            if previous_kind in ("result", "user"):
                earlier_requests.update(
                    (key, queue) for key, queue in turn_requests.items() if key[0] == "id"
                )
                turn_requests = defaultdict(deque)
            for key in (("id", item.call_id), ("name", item.name), ("name", None)):
                turn_requests[key].append(item)
        elif item.kind == "result":
            id_key = ("id", item.call_id)
            queue = (
                (turn_requests.get(id_key) or earlier_requests.get(id_key))
                if item.call_id
                else None
            )
            if queue is None:
                queue = turn_requests.get(("name", item.name), deque())
            while queue and id(queue[0]) in answered_ids:
                queue.popleft()
            request = queue.popleft() if queue else None
            answered_ids.add(id(request))
            pairs.append((request, item))
        previous_kind = item.kind
    return pairs


def extract_final_answer(request: MessageItem) -> str | None:
    """Return the answer text in `request`, a call to a framework's answer tool."""
    args = parse_arguments(request.args)
    return to_text(args["answer"] if args and args.keys() == {"answer"} else args)


def is_provider_run(request: MessageItem) -> bool:
    """Return whether `request` is marked as provider-run, or has the id of such a call."""
    return request.is_provider_run or (request.call_id or "").startswith(_PROVIDER_CALL_ID_PREFIXES)
