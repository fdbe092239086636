"""`forget` erases quarantined files, and the journal entries that they are copies of."""

import secrets
import shutil
from compression import zstd

from spanwarden.collector.operations import erase_trace_data
from spanwarden.collector.pipeline import recovery
from spanwarden.storage.backup import verify_backup
from spanwarden.storage.operations import OperationContext
from spanwarden.traces.otlp import protobuf as otlp
from tests.collector.collector_runner import call_with_collector
from tests.collector.sample_rules import FORBID_DELETE
from tests.support.pipeline_harness import PipelineHarness
from tests.support.span_builders import TraceBuilder, build_export_request

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def forget_user(data_directory, user_id, dry_run=False):
    def erase(collector, _):
        context = OperationContext(collector.store, collector)
        return erase_trace_data(context, [], [], [user_id], dry_run)

    return call_with_collector(data_directory, FORBID_DELETE, erase)


def get_trace_ids(payload):
    return {
        trace_id.hex() for trace_id in otlp.decode_request("traces", payload).to_summary().trace_ids
    }


def test_dead_letters_lose_only_the_traces_of_the_user(tmp_path):
    stored, same_session = TraceBuilder("a", user="u-1"), TraceBuilder("a")
    split, other = TraceBuilder(), TraceBuilder("a", user="u-17")
    harness = PipelineHarness(tmp_path, FORBID_DELETE)
    harness.send_spans(stored.build_root_span(), split.build_tool_span("read"))
    harness.pipeline.commit_traces(harness.now, flush_all=True)
    harness.store.close()
    split.user = stored.user
    stored.user = stored.session = None
    spans = [trace.build_tool_span("read") for trace in (stored, same_session, split, other)]
    (directory := tmp_path / "set-aside").mkdir()
    contents = {
        "kafka-unkeyed-spans-0-1.pb": build_export_request(*spans),
        "kafka-unkeyed-spans-0-2.pb": build_export_request(spans[0]),
        "kafka-undecodable-spans-0-3.bad": b"anything",
        "store-1.duckdb": (tmp_path / "store.duckdb").read_bytes(),
        "kafka-unkeyed-spans-0-4.pb": build_export_request(spans[-1]),
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)

    mistyped = forget_user(tmp_path, "u-2")
    assert mistyped.unreadable_files == [str(directory / name) for name in list(contents)[2:4]]
    preview = forget_user(tmp_path, "u-1", dry_run=True)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == contents
    erasure = forget_user(tmp_path, "u-1")

    assert erasure == preview
    assert set(erasure.traces) == {stored.trace_id, split.trace_id}
    assert set(erasure.quarantined_files) == {str(directory / name) for name in list(contents)[:4]}
    assert {path.name: get_trace_ids(path.read_bytes()) for path in directory.iterdir()} == {
        f"kafka-unkeyed-spans-0-{offset}.pb": {other.trace_id} for offset in (1, 4)
    }


def test_truncated_write_is_erased(tmp_path):
    harness = PipelineHarness(tmp_path, FORBID_DELETE)
    harness.send_spans(TraceBuilder().build_root_span())
    harness.writer.close()
    harness.store.close()
    (segment,) = harness.store.journal.list_segments()
    content = segment.read_bytes()
    segment.write_bytes(content + content[:-1])

    forget_user(tmp_path, "u-1")

    assert segment.read_bytes() == content


def test_crashing_and_damaged_entries_are_erased_from_the_journal(tmp_path):
    user_id, data_directory = secrets.token_hex(), tmp_path / "data"
    data_directory.mkdir()
    harness = PipelineHarness(data_directory, FORBID_DELETE)
    crashing, other_crashing = TraceBuilder(user=user_id), TraceBuilder()
    damaged, valid = TraceBuilder(user=user_id), TraceBuilder()
    damaged_request = build_export_request(damaged.build_root_span())
    harness.ingest_payload(
        build_export_request(crashing.build_root_span(), other_crashing.build_root_span())
    )
    harness.writer.close()
    harness.ingest_payload(damaged_request)
    harness.ingest_payload(build_export_request(valid.build_root_span()))
    harness.writer.close()
    segment = harness.store.journal.list_segments()[-1]
    content = bytearray(segment.read_bytes())
    content[20] ^= 1  # in the header of the first entry, whose body stays readable
    segment.write_bytes(content)
    for _ in range(recovery.MAX_CRASHES):
        next(recovery.replay_journal(harness.store, 1, 2, harness.metrics))
    harness.store.close()

    forget_user(data_directory, user_id)

    frames = [
        zstd.ZstdDecompressor().decompress(ZSTD_MAGIC + part)
        for path in data_directory.rglob("*.segment")
        for part in path.read_bytes().split(ZSTD_MAGIC)[1:]
    ]
    assert set().union(*map(get_trace_ids, frames)) == {other_crashing.trace_id, valid.trace_id}
    crash_file = data_directory / "set-aside/1.pb"
    assert get_trace_ids(crash_file.read_bytes()) == {other_crashing.trace_id}
    assert verify_backup(shutil.copytree(data_directory, tmp_path / "copy")) == []
