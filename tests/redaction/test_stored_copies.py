"""A copy of a secret leaves the store, whichever request identifies the secret."""

import asyncio
import json
import random
import string
from contextlib import closing, suppress
from functools import partial

import pytest

from spanwarden.collector.erasure import erase_traces
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.collector.rebuild import rebuild_store
from spanwarden.collector.service import run_collector
from spanwarden.errors import InputError
from spanwarden.redaction.masker import Masker
from spanwarden.redaction.masks import compute_mask
from spanwarden.redaction.stored_copies import SearchTarget, mask_request_copies
from spanwarden.rules.loading.loader import compile_document
from spanwarden.settings import MaskingSettings, Settings
from spanwarden.storage.client import LocalConnection
from spanwarden.storage.data_directory import load_mask_key
from spanwarden.storage.database import Store
from spanwarden.storage.journal import Journal
from spanwarden.storage.queries.incidents import IncidentFilter, list_incidents, set_incident_state
from spanwarden.storage.queries.snapshots import prepare_backup
from spanwarden.storage.queries.traces import read_trace
from spanwarden.traces.grouping import read_trajectories
from spanwarden.traces.reader import TraceReader
from tests.support.daemon_process import DaemonProcess, wait_until
from tests.support.span_builders import TraceBuilder, build_export_request

PASSWORD, TOKEN = "Tr0ub4dor", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"
RULES = {"rules": [{"id": "no-note", "forbid": "note"}]}
SETTINGS = Settings(masking={"key": "0123456789abcdef" * 2})


def build_prose_request(trace, secret, **options):
    message = {"role": "user", "parts": [{"type": "text", "content": f"Use {secret} to log in"}]}
    spans = [
        trace.build_span("chat", 0, 1, {"gen_ai.input.messages": json.dumps([message], **options)}),
        trace.build_tool_span("note", text=f"they said {secret}"),
    ]
    return build_export_request(*spans)


def build_keyed_request(trace, secret):
    return build_export_request(
        trace.build_tool_span("log_in", password=secret), trace.build_root_span()
    )


def run_collector_with(directory, *requests, after=lambda collector: None, rules=RULES):
    """Start a collector on `directory`, store each of `requests`, call `after` and stop."""

    async def send_requests():
        async with run_collector(directory, SETTINGS) as collector:
            collector.activate_rules(compile_document(rules))
            for request in requests:
                await collector.ingestion.accept_request("traces", request)
                await asyncio.to_thread(collector.pipeline.flush)
            return await asyncio.to_thread(after, collector)

    return asyncio.run(send_requests())


def read_all_bytes(directory):
    """Return the files, the decompressed journal and the rows of the store in `directory`."""
    journal = Journal(directory)
    entries = journal.read_entries([entry.number for entry in journal.iter_entries()])
    with closing(Store(directory)) as store:
        rows = [store.query_rows(f"FROM {table}") for table in store.list_tables()]
    files = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return b"".join([*files, *(payload for _, payload in entries), repr(rows).encode()])


@pytest.mark.parametrize("seed", range(40))
def test_secret_is_recovered_from_its_mask_in_any_escaping(seed):
    rng, trace = random.Random(seed), TraceBuilder()
    alphabet = rng.choice([string.ascii_lowercase, string.hexdigits, 'aZ7-!é漢😀"\\'])
    secret = "sqwerty" + "".join(rng.choices(alphabet, k=rng.randint(1, 24))) + "x"
    prose = build_prose_request(trace, secret, ensure_ascii=rng.random() < 0.5)
    keyed = build_keyed_request(trace, secret)
    masker = Masker(MaskingSettings(), b"key")
    (expected,) = read_trajectories(
        [("traces", masker.mask_request("traces", prose + keyed))], TraceReader()
    )
    masks_by_trace = {bytes.fromhex(trace.trace_id): SearchTarget(expected.masks)}

    masked = mask_request_copies(b"key", "traces", prose, masks_by_trace).payload

    (actual,) = read_trajectories([("traces", masked)], TraceReader())
    assert actual.user_messages[0].text == expected.user_messages[0].text
    assert actual.calls[0].args == expected.calls[0].args
    assert secret not in actual.user_messages[0].text
    assert not mask_request_copies(b"key", "traces", masked, masks_by_trace).changed_trace_ids


@pytest.mark.parametrize("is_prose_first", [True, False], ids=["prose-first", "keyed-first"])
def test_copies_leave_the_store_across_a_restart(tmp_path, is_prose_first):
    same_trace, unrelated_trace = TraceBuilder(), TraceBuilder("other")
    secrets = PASSWORD, "correcthorse", TOKEN
    prose = [
        build_prose_request(same_trace, secrets[0]),
        build_prose_request(TraceBuilder("conversation"), secrets[1]),
        build_prose_request(TraceBuilder(), secrets[2]),
        build_prose_request(unrelated_trace, "sunshine"),
    ]
    keyed = [
        build_keyed_request(same_trace, secrets[0]),
        build_keyed_request(TraceBuilder("conversation"), secrets[1]),
        build_keyed_request(TraceBuilder(), secrets[2]),
        build_keyed_request(TraceBuilder(), "sunshine"),
    ]

    for requests in (prose, keyed) if is_prose_first else (keyed, prose):
        run_collector_with(tmp_path, *requests)

    content = read_all_bytes(tmp_path)
    assert [secret for secret in secrets if secret.encode() in content] == []
    with closing(Store(tmp_path)) as store:
        trace = read_trace(store, same_trace.trace_id).decode_trajectory()
        assert trace.user_messages[0].text == f"Use {trace.calls[1].args['password']} to log in"
        assert trace.spans == 4
        assert "sunshine" in read_trace(store, unrelated_trace.trace_id).calls
        assert [incident.state for incident in list_incidents(store)] == ["open"] * 4


def test_rows_are_rebuilt_after_a_failure_that_follows_the_journal_rewrite(tmp_path, monkeypatch):
    trace = TraceBuilder()

    def acknowledge_incidents(collector):
        set_incident_state(collector.store, IncidentFilter(), "acknowledged")

    def raise_error(*_):
        raise InputError("a simulated failure")

    run_collector_with(tmp_path, build_prose_request(trace, PASSWORD), after=acknowledge_incidents)
    with monkeypatch.context() as patch:
        patch.setattr(PipelineDriver, "reload_traces", raise_error)
        run_collector_with(tmp_path, build_keyed_request(trace, PASSWORD))
    assert PASSWORD.encode() in read_all_bytes(tmp_path)

    incidents = run_collector_with(
        tmp_path, after=lambda collector: collector.flush() or list_incidents(collector.store)
    )

    assert PASSWORD.encode() not in read_all_bytes(tmp_path)
    assert [incident.state for incident in incidents] == ["acknowledged"]


@pytest.mark.parametrize("restarts", [False, True])
def test_number_with_the_mask_of_a_pin_is_not_rewritten(tmp_path, restarts):
    key, pins_by_mask = load_mask_key(tmp_path, SETTINGS.masking.key), {}
    for amount in map(str, range(1000, 10000)):
        if (pin := pins_by_mask.setdefault(compute_mask(key, amount.encode()), amount)) != amount:
            break
    turn = TraceBuilder("conversation")
    prose = build_prose_request(turn, f"{pin} and pay {amount}")
    keyed = build_keyed_request(TraceBuilder("conversation"), pin)

    for requests in [[keyed], [prose]] if restarts else [[prose, keyed]]:
        run_collector_with(tmp_path, *requests)

    with closing(Store(tmp_path)) as store:
        (message,) = read_trace(store, turn.trace_id).decode_trajectory().user_messages
    stored_pin = pin if restarts else compute_mask(key, pin.encode()).decode()
    assert message.text == f"Use {stored_pin} and pay {amount} to log in"


@pytest.mark.parametrize("copy_index", [1, 2], ids=["earlier-turn", "violating-turn"])
def test_masking_keeps_an_incident_whose_evidence_was_deleted(tmp_path, copy_index):
    rules = {"rules": [{"id": "one-refund", "limit": "refund", "max": 1, "scope": "session"}]}
    turns, requests = [TraceBuilder("conversation") for _ in range(4)], []
    for index, tool in enumerate(["refund", "note", "refund", "log_in"]):
        arguments = {"text": PASSWORD} if index == copy_index else {}
        arguments |= {"password": PASSWORD} if tool == "log_in" else {}
        spans = turns[index].build_tool_span(tool, **arguments), turns[index].build_root_span()
        for span in spans:
            span.start_time_unix_nano += index * 60 * 10**9
            span.end_time_unix_nano += index * 60 * 10**9
        requests.append(build_export_request(*spans))

    def erase_first_turn(collector):
        erase_traces(collector.store, collector.pipeline, collector.ingestion, [turns[0].trace_id])

    run_collector_with(tmp_path, *requests[:3], after=erase_first_turn, rules=rules)
    run_collector_with(tmp_path, requests[3], rules=rules)

    assert PASSWORD.encode() not in read_all_bytes(tmp_path)
    with closing(Store(tmp_path)) as store:
        assert [incident.state for incident in list_incidents(store)] == ["open"]


def test_backup_succeeds_when_the_journal_cannot_be_rewritten(tmp_path, monkeypatch):
    def raise_error(*_):
        raise OSError("a simulated write error")

    monkeypatch.setattr(Journal, "rewrite_segment", raise_error)
    trace = TraceBuilder()

    snapshot = run_collector_with(
        tmp_path,
        build_prose_request(trace, PASSWORD),
        build_keyed_request(trace, PASSWORD),
        after=lambda each: LocalConnection(each.store, each).run_operation(prepare_backup),
    )

    assert any(name.endswith(".segment") for name in snapshot.files)


def test_concurrent_intake_masking_backup_and_erasure_lose_no_span(tmp_path):
    traces = [TraceBuilder() for _ in range(12)]

    async def run_concurrently():
        async with run_collector(tmp_path, SETTINGS) as collector:
            collector.activate_rules(compile_document(RULES))
            connection = LocalConnection(collector.store, collector)
            erase = partial(erase_traces, collector.store, collector.pipeline, collector.ingestion)
            async with asyncio.TaskGroup() as tasks:
                for index, trace in enumerate(traces):
                    for build_request in (build_prose_request, build_keyed_request):
                        request = build_request(trace, PASSWORD)
                        await collector.ingestion.accept_request("traces", request)
                    tasks.create_task(asyncio.to_thread(collector.flush))
                    if index == 4:
                        tasks.create_task(asyncio.to_thread(erase, [traces[0].trace_id]))
                    elif index == 8:
                        backup = asyncio.to_thread(connection.run_operation, prepare_backup)
                        tasks.create_task(backup)
                    await asyncio.to_thread(collector.pipeline.flush)

    asyncio.run(run_concurrently())
    rebuild_store(tmp_path, SETTINGS)

    with closing(Store(tmp_path)) as store:
        stored_traces = [read_trace(store, trace.trace_id) for trace in traces[1:]]
        assert store.query_rows("SELECT count(*) FROM traces") == [(len(stored_traces),)]
        assert [incident.state for incident in list_incidents(store)] == ["open"] * 11
    assert {stored.decode_trajectory().spans for stored in stored_traces} == {4}
    assert not any(PASSWORD in stored.calls for stored in stored_traces)


def test_running_daemon_masks_an_earlier_copy_in_the_background(tmp_path):
    (rules_path := tmp_path / "rules.yaml").write_text(json.dumps(RULES))
    trace, directory = TraceBuilder(), tmp_path / "data"

    def is_secret_in_files():
        with suppress(FileNotFoundError):  # The write-ahead log was just deleted.
            return any(PASSWORD.encode() in p.read_bytes() for p in directory.glob("store.*"))
        return True

    with DaemonProcess(directory, rules_path) as daemon:
        daemon.send_payloads(build_prose_request(trace, PASSWORD))
        wait_until(is_secret_in_files)
        daemon.send_payloads(build_keyed_request(trace, PASSWORD))
        wait_until(lambda: PASSWORD not in daemon.run_operation(read_trace, trace.trace_id).calls)
        wait_until(lambda: not is_secret_in_files())
        daemon.kill()

    assert PASSWORD.encode() not in read_all_bytes(directory)
