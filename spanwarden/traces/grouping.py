"""Groups spans and log events by trace id across requests, and assembles each trace."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from spanwarden.errors import InputError
from spanwarden.traces.model import Trajectory, estimate_trajectory_bytes
from spanwarden.traces.normalization.span import NormalizedSpan, SpanRole
from spanwarden.traces.otlp import protobuf as otlp
from spanwarden.traces.reader import TraceReader
from spanwarden.util.external_grouping import MEMORY_LIMIT_BYTES, ExternalGrouper, SpillFile

_SPAN_OVERHEAD_BYTES = 300
# A shorter history is rarely read, so it costs less to keep than to parse.
_MIN_COMPACTED_HISTORY_LENGTH = 2**18
_MAX_DISCARDED_RATIO = 0.25
_MIN_DISCARDED_COUNT = 16


class _BatchSource(NamedTuple):
    """A batch that can be read again. An empty `location.path` means the spill file."""

    number: int
    signal: otlp.Signal
    location: otlp.FileLocation


class _Fragment(msgspec.Struct, gc=False):
    """The spans of one trace in one batch."""

    batch_number: int
    spans: list[NormalizedSpan]
    size_bytes: int
    source: _BatchSource | None


class _EarlyResult(NamedTuple):
    """A trajectory that is right unless its trace has spans outside `sources`."""

    trajectory: Trajectory
    sources: list[_BatchSource]


def read_trajectories(
    requests: Iterable[tuple[otlp.Signal, bytes]], reader: TraceReader
) -> Iterator[Trajectory]:
    """Yield the trajectory of each trace in the serialized `requests`."""
    return assemble_trajectories(
        ((body, otlp.decode_request(signal, body)) for signal, body in requests), reader
    )


def assemble_trajectories(
    batches: Iterable[tuple[bytes, otlp.DecodedBatch]],
    reader: TraceReader,
    memory_limit_bytes: int = MEMORY_LIMIT_BYTES,
) -> Iterator[Trajectory]:
    """Yield the trajectory of each trace in `batches`, given as payloads with their decoded forms.

    Memory use is proportional to `memory_limit_bytes`; the excess is spilled to temporary files.
    """
    with closing(SpillFile()) as spill_file:
        assembler = _TraceAssembler(reader, spill_file, memory_limit_bytes)
        for number, (payload, batch) in enumerate(batches):
            assembler.add_batch(number, payload, batch)
        yield from assembler.drain_trajectories()


class _TraceAssembler:
    """Assembles a trace soon after its root span, since a trajectory is smaller than its spans.

    Spans may come in any order, so no trajectory is yielded until the input ends. If a trace then
    has other spans, its early result is discarded and the batches behind it are read again.
    That costs more than spilling, so early assembly stops if it happens to many traces.
    """

    def __init__(self, reader: TraceReader, spill_file: SpillFile, memory_limit_bytes: int) -> None:
        self._reader = reader
        self._spill_file = spill_file
        self._memory_limit_bytes = memory_limit_bytes
        self._fragments: ExternalGrouper[_Fragment] = ExternalGrouper(memory_limit_bytes // 2)
        # `None` records that the trace has spans in `_fragments`.
        self._early_results: ExternalGrouper[_EarlyResult | None] = ExternalGrouper(
            memory_limit_bytes
        )
        self._read_bytes = self._early_count = self._discarded_count = 0
        self._delay_bytes = memory_limit_bytes // 16
        self._due_traces: deque[tuple[int, bytes]] = deque()
        """The value of `_read_bytes` at which to assemble each trace that has a root span."""

    def add_batch(self, number: int, payload: bytes, batch: otlp.DecodedBatch) -> None:
        spans = self._reader.read_batch(batch)
        span_bytes = _compact_spans(payload, spans)
        self._read_bytes += len(payload) + _SPAN_OVERHEAD_BYTES * len(spans)
        groups = _group_spans(spans)
        is_early = self._check_early_results(groups)
        location = batch.location
        if is_early and not location and self._read_bytes > self._memory_limit_bytes // 8:
            location = otlp.FileLocation("", b"", *self._spill_file.write_block(payload))
        source = _BatchSource(number, batch.signal, location) if is_early and location else None
        size_bytes = self._add_fragments(groups, number, span_bytes, source)
        if self._fragments.would_spill(size_bytes):
            self._mark_buffered_traces()
        self._fragments.record_added_bytes(size_bytes)
        if is_early:
            due_bytes = self._read_bytes + self._delay_bytes
            roots = [span for span in spans if not span.parent_id or span.has_remote_parent]
            self._due_traces += [(due_bytes, span.trace_id) for span in roots]
            while self._due_traces and self._due_traces[0][0] < self._read_bytes:
                self._assemble_early(self._due_traces.popleft()[1])

    def drain_trajectories(self) -> Iterator[Trajectory]:
        self._mark_buffered_traces()
        rereads: ExternalGrouper[tuple[_BatchSource, bytes]] = ExternalGrouper(
            self._memory_limit_bytes // 8
        )
        for trace_id, results in self._early_results.drain_groups():
            for result in filter(None, results):
                if len(results) == 1:
                    yield result.trajectory
                    continue
                for source in result.sources:
                    rereads.add_item(
                        source.number.to_bytes(8), (source, trace_id), _SPAN_OVERHEAD_BYTES
                    )
        for _, items in rereads.drain_groups():
            self._reread_batch(items[0][0], [trace_id for _, trace_id in items])
        for trace_id, fragments in self._fragments.drain_groups():
            if trajectory := self._assemble_fragments(trace_id, fragments):
                yield trajectory

    def _check_early_results(self, trace_ids: Iterable[bytes]) -> bool:
        """Count the results that new spans of `trace_ids` discard. Return whether few were."""
        for trace_id in trace_ids:
            if (results := self._early_results.buffered_groups.get(trace_id)) and results[-1]:
                results.append(None)
                self._discarded_count += 1
        max_count = max(self._early_count * _MAX_DISCARDED_RATIO, _MIN_DISCARDED_COUNT)
        return self._discarded_count <= max_count

    def _assemble_early(self, trace_id: bytes) -> None:
        fragments = self._fragments.buffered_groups.get(trace_id, [])
        sources = [fragment.source for fragment in fragments if fragment.source]
        if len(sources) < len(fragments) or trace_id in self._early_results.buffered_groups:
            return
        if trajectory := self._assemble_fragments(trace_id, fragments):
            del self._fragments.buffered_groups[trace_id]
            self._fragments.record_added_bytes(-sum(each.size_bytes for each in fragments))
            self._early_count += 1
            result = _EarlyResult(trajectory, sources)
            self._early_results.add_item(trace_id, result, estimate_trajectory_bytes(trajectory))

    def _add_fragments(
        self,
        spans_by_trace_id: dict[bytes, list[NormalizedSpan]],
        number: int,
        span_bytes: int,
        source: _BatchSource | None = None,
    ) -> int:
        """Buffer spans of `span_bytes` each without spilling, and return their total size."""
        for trace_id, spans in spans_by_trace_id.items():
            fragment = _Fragment(number, spans, span_bytes * len(spans), source)
            self._fragments.buffered_groups[trace_id].append(fragment)
        return span_bytes * sum(map(len, spans_by_trace_id.values()))

    def _mark_buffered_traces(self) -> None:
        for trace_id in self._fragments.buffered_groups:
            self._early_results.add_item(trace_id, None, _SPAN_OVERHEAD_BYTES)

    def _reread_batch(self, source: _BatchSource, trace_ids: list[bytes]) -> None:
        path, prefix, offset, size = source.location
        if path:
            with Path(path).open("rb") as file:
                payload = prefix + os.pread(file.fileno(), size, offset)
        else:
            payload = self._spill_file.read_block(offset, size)
        spans: list[NormalizedSpan] = []
        with suppress(InputError):
            spans = self._reader.read_batch(otlp.decode_request(source.signal, payload))
        all_groups = _group_spans(spans)
        groups = {trace_id: all_groups[trace_id] for trace_id in trace_ids}
        if not all(groups.values()):
            raise InputError(f"{path} was overwritten while it was read")
        span_bytes = _compact_spans(payload, spans)
        self._fragments.record_added_bytes(self._add_fragments(groups, source.number, span_bytes))

    def _assemble_fragments(self, trace_id: bytes, fragments: list[_Fragment]) -> Trajectory | None:
        """Return `None` for log events without spans, which were sampled out or are elsewhere."""
        fragments.sort(key=attrgetter("batch_number"))
        spans = [span for fragment in fragments for span in fragment.spans]
        if not any(span.is_span for span in spans):
            return None
        distinct_spans = {span.span_id: span for span in reversed(spans)}.values()
        return self._reader.assemble_trajectory(trace_id, distinct_spans)


def _group_spans(spans: list[NormalizedSpan]) -> defaultdict[bytes, list[NormalizedSpan]]:
    spans_by_trace_id = defaultdict(list)
    for span in spans:
        spans_by_trace_id[span.trace_id].append(span)
    return spans_by_trace_id


def _compact_spans(payload: bytes, spans: list[NormalizedSpan]) -> int:
    """Reduce each long history in `spans` to its last turn, and return the mean size of a span."""
    size_bytes = len(payload)
    for span in spans if size_bytes >= _MIN_COMPACTED_HISTORY_LENGTH else ():
        length = len(span.inputs or "")
        if length >= _MIN_COMPACTED_HISTORY_LENGTH and span.role is SpanRole.MODEL:
            with suppress(Exception):  # assembly raises it again, and records it in the trajectory
                items = span.get_latest_input()
                size_bytes += sum(len(item.text or "") for item in items) - length
    return size_bytes // max(len(spans), 1) + _SPAN_OVERHEAD_BYTES
