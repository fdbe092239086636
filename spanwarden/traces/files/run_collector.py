"""Groups the records of run logs by run, across files, and converts each run to OTLP."""

import io
import marshal
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from spanwarden.errors import InputError
from spanwarden.traces.files.json_stream import MAX_VALUE_CHARS
from spanwarden.traces.files.protobuf_stream import split_requests
from spanwarden.traces.files.records import MALFORMED_RECORD_ERRORS, Record, describe_error
from spanwarden.util.external_grouping import ExternalGrouper

if TYPE_CHECKING:
    from spanwarden.traces.files.formats import Format


class RunCollector:
    """Holds the state that the files of one command share."""

    def __init__(
        self, max_run_bytes: int = MAX_VALUE_CHARS, max_request_bytes: int = 8 * 2**20
    ) -> None:
        self._max_request_bytes = max_request_bytes
        self._max_run_bytes = max_run_bytes
        self._transcript_counts: Counter[int] = Counter()
        self._grouper: ExternalGrouper[tuple[str, bytes]] = ExternalGrouper()
        self._formats_by_key: dict[bytes, Format] = {}
        self._sizes_by_key: Counter[bytes] = Counter()

    def convert_transcript(self, transcript: Any, index: int) -> Iterator[bytes]:
        """Yield the OTLP requests for `transcript`, which is at `index` in its file."""
        from spanwarden.traces.files.transcripts import to_otlp_request

        payload = to_otlp_request(transcript, b"%d" % index)
        # Identical transcripts in separate files are still separate traces.
        duplicate_count = self._transcript_counts[hash(payload)]
        self._transcript_counts[hash(payload)] += 1
        if duplicate_count:
            payload = to_otlp_request(transcript, b"%d.%d" % (index, duplicate_count))
        if len(payload) > self._max_request_bytes:
            for chunk in split_requests(io.BytesIO(payload), self._max_request_bytes):
                yield chunk.prefix + chunk.content
        else:
            yield payload

    def add_record(self, log_format: Format, run_id: str, file_name: str, record: Record) -> None:
        key = f"{log_format.name} {run_id}".encode(errors="replace")
        serialized_record = marshal.dumps(record)
        self._formats_by_key[key] = log_format
        if self._sizes_by_key[key] <= self._max_run_bytes:
            self._sizes_by_key[key] += len(serialized_record)
            self._grouper.buffered_groups[key].append((file_name, serialized_record))
            self._grouper.record_added_bytes(len(serialized_record) + 100)

    def drain_requests(self, on_error: Callable[[str], None]) -> Iterator[bytes]:
        """Yield the OTLP requests of each collected run that has a message."""
        for key, entries in self._grouper.drain_groups():
            log_format, file_name = self._formats_by_key[key], entries[0][0]
            if self._sizes_by_key[key] > self._max_run_bytes:
                limit = f"{self._max_run_bytes >> 20} MB"
                on_error(f"{file_name}: one run is longer than the limit of {limit}")
                continue
            logs = [
                [marshal.loads(record) for _, record in file_entries]
                for _, file_entries in groupby(entries, itemgetter(0))
            ]
            try:
                transcript = log_format.import_module().build_transcript(logs)
                if transcript["messages"]:
                    yield from self.convert_transcript(transcript, 0)
            except (InputError, RecursionError, *MALFORMED_RECORD_ERRORS) as error:
                on_error(f"{file_name}: invalid {log_format.name} log: {describe_error(error)}")
