"""The limits, retention and failures of the daemon's guard, without a daemon process."""

import asyncio
import time
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from spanwarden.collector.guard.durable import GuardLimits
from spanwarden.collector.guard.service import GuardService
from spanwarden.collector.receivers.errors import RejectionError
from spanwarden.redaction.masker import Masker
from spanwarden.rules.guard.events import GuardEvent, Identity
from spanwarden.settings import MaskingSettings
from spanwarden.storage.database import Store
from spanwarden.storage.guard_store import GUARD_FILENAME
from spanwarden.storage.queries.incidents import list_incidents
from tests.rules.builders import build_ruleset

ONCE = "limit: pay, max: 1, scope: session"
LEAK = "leak: send, from: login, values: result.password"


class GuardHarness:
    def __init__(self, store, rule, masking=None, key=b"k" * 32, **limits):
        store.masker = Masker(MaskingSettings(**masking or {}), key)
        self.registry = CollectorRegistry()
        self.service = GuardService(store, self.registry, GuardLimits(**limits))
        self.service.activate_rules(build_ruleset(f"{rule}, mode: block"))

    def submit_events(self, *events):
        async def gather_outcomes():
            return await asyncio.gather(
                *map(self.service.submit_event, events), return_exceptions=True
            )

        return asyncio.run(gather_outcomes())

    def run_call(self, session_id, tool, result="done", user_id=None, **args):
        identity = Identity(session_id, user_id=user_id)
        (decision,) = self.submit_events(GuardEvent("call", identity, tool=tool, args=args))
        if isinstance(decision, RejectionError):
            raise decision
        if decision.allowed:
            event = GuardEvent("result", identity, call_id=decision.call_id, text=result)
            assert self.submit_events(event) == [None]
        return decision.allowed

    def count_sessions(self):
        return self.registry.get_sample_value("spanwarden_guard_sessions")


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, write=True, create=True)) as store:
        yield store


def read_guard_files(store):
    return b"".join(path.read_bytes() for path in store.data_directory.glob(f"{GUARD_FILENAME}*"))


@pytest.mark.parametrize(
    ("limits", "expected_count"),
    [({"idle_seconds": 0}, 0), ({"max_sessions_in_memory": 2}, 2), ({"max_memory_bytes": 3000}, 1)],
)
def test_sessions_leave_memory_and_come_back(store, limits, expected_count):
    guard = GuardHarness(store, ONCE, **limits)
    assert all(guard.run_call(session_id, "pay") for session_id in "abcd")
    assert guard.count_sessions() == expected_count
    assert [guard.run_call(session_id, "pay") for session_id in "abcde"] == [False] * 4 + [True]


def test_session_over_its_size_limit_is_rejected(store):
    guard = GuardHarness(store, ONCE, max_session_bytes=5000)
    assert guard.run_call("a", "read", "x" * 5000)
    with pytest.raises(RejectionError, match="`session_id` is over 5,000 bytes"):
        guard.run_call("a", "read")
    assert guard.run_call("b", "read")


def test_full_queue_rejects_requests(store):
    guard = GuardHarness(store, ONCE, max_queued_requests=2)
    calls = [GuardEvent("call", Identity("a"), tool="pay", args={}) for _ in range(3)]
    first, second, third = guard.submit_events(*calls)
    assert (first.allowed, second.allowed, third.reason.http_status) == (True, False, 503)


def test_call_that_cannot_be_stored_is_rejected_and_not_counted(store):
    guard = GuardHarness(store, ONCE)
    guard.run_call("a", "read")
    store.guard._connection.execute("PRAGMA query_only = ON")
    with pytest.raises(RejectionError, match="cannot store"):
        guard.run_call("a", "pay")
    store.guard._connection.execute("PRAGMA query_only = OFF")
    assert guard.run_call("a", "pay")


def test_expired_history_is_deleted_and_unknown(store):
    guard = GuardHarness(store, ONCE, idle_seconds=0)
    assert [guard.run_call("a", "pay", note="private") for _ in range(2)] == [True, False]
    cutoff_time = time.time()
    guard.run_call("b", "read", note="recent")

    guard.service.delete_expired_history(cutoff_time)

    assert list_incidents(store) == []
    assert (b"private" in read_guard_files(store), b"recent" in read_guard_files(store)) == (
        False,
        True,
    )
    assert (guard.run_call("a", "pay"), guard.run_call("b", "pay")) == (False, True)


@pytest.mark.parametrize("idle_seconds", [0, 900])
@pytest.mark.parametrize(
    ("result", "body"),
    [
        ('{"password": "hunter2hunter"}', "it is hunter2hunter"),
        ('{"password": "hunter2hunter"}', "password=hunter2hunter"),
        ('{"password": "h\\u00fcnter\\"2hunter"}', 'h\u00fcnter"2hunter'),
    ],
)
def test_masking_hides_no_leak(store, idle_seconds, result, body):
    guard = GuardHarness(store, LEAK, idle_seconds=idle_seconds)
    guard.run_call("a", "login", result)
    assert not guard.run_call("a", "send", body=body)
    assert b"2hunter" not in read_guard_files(store)


def test_masking_hides_no_repeat(store):
    guard = GuardHarness(store, "repeat: login, max: 1", idle_seconds=0)
    passwords = ["hunter2hunter", "gather3gather", "hunter2hunter"]
    assert [guard.run_call("a", "login", password=p) for p in passwords] == [True, True, False]


def test_dropped_and_hashed_attributes_are_not_stored(store):
    masking = {"drop": ["gen_ai.tool.call.*"], "attributes": ["user.id"]}
    guard = GuardHarness(store, "limit: pay, max: 1, scope: user", masking, idle_seconds=0)
    decisions = [guard.run_call(name, "pay", "private", "private", to="private") for name in "ab"]
    assert decisions == [True, False]
    assert b"private" not in read_guard_files(store)


def test_earlier_prose_copy_is_masked_and_still_grounds_a_call_after_a_restart(store):
    rule, password = "ground: login, values: password, scope: session", "Tr0ub4dor"
    guard = GuardHarness(store, rule)
    guard.submit_events(GuardEvent("user", Identity("s"), text=f"Use {password} to log in"))
    assert password.encode() in read_guard_files(store)

    assert guard.run_call("s", "login", password=password)
    guard.service.run_maintenance()

    assert password.encode() not in read_guard_files(store)
    restarted_guard = GuardHarness(store, rule)
    assert restarted_guard.run_call("s", "login", password=password)
    assert not restarted_guard.run_call("s", "login", password="Xy1zw2abc")


def test_history_outlives_a_change_of_masking_key(store):
    assert GuardHarness(store, ONCE).run_call("a", "pay")
    assert GuardHarness(store, LEAK).run_call("a", "login", '{"password": "hunter2hunter"}')

    assert not GuardHarness(store, ONCE, key=b"n" * 32).run_call("a", "pay")
    assert not GuardHarness(store, LEAK, key=b"n" * 32).run_call("a", "send", body="hunter2hunter")


@pytest.mark.parametrize("idle_seconds", [0, 900])
@pytest.mark.parametrize("operator", ["==", "!="])
def test_expression_reads_the_original_of_a_hashed_user_id(store, operator, idle_seconds):
    rule = f"forbid: {{tool: read, where: args.id {operator} trace.user_id}}"
    guard = GuardHarness(store, rule, {"attributes": ["user.id"]}, idle_seconds=idle_seconds)
    allowed_id, denied_id = ("7", "private") if operator == "==" else ("private", "7")

    guard.run_call("a", "other", user_id="private")
    assert b"private" not in read_guard_files(store)

    assert guard.run_call("a", "read", user_id="private", id=allowed_id)
    assert not guard.run_call("a", "read", user_id="private", id=denied_id)
    # The user id that the session remembers is hidden once it was loaded from disk.
    assert guard.run_call("a", "read", id=allowed_id) == (idle_seconds > 0)
    assert not guard.run_call("a", "read", id=denied_id)
    assert guard.service.erase_history([], [], ["private"], False) == 8 - (idle_seconds == 0)


def test_secret_is_masked_across_denied_and_allowed_calls(store):
    earlier_password, later_password = "Tr0ub4dor", "C0rrect9horse"
    guard = GuardHarness(store, "forbid: send")
    guard.run_call("s", "send", body=f"Use {earlier_password}", password=later_password)
    guard.service.run_maintenance()
    guard.run_call("s", "login", password=earlier_password)
    guard.service.run_maintenance()
    GuardHarness(store, "forbid: send").run_call("s", "note", body=f"It is {later_password} now")

    (incident,) = list_incidents(store)
    stored_data = read_guard_files(store) + incident.message.encode()
    assert [each.encode() in stored_data for each in (earlier_password, later_password)] == [0, 0]
