"""The pipeline on a real journal and store, with a clock that the test advances."""

import dataclasses
import math
import time

from spanwarden.collector.backlog import JournaledBatch
from spanwarden.collector.metrics.instruments import CollectorMetrics
from spanwarden.collector.pipeline import recovery
from spanwarden.collector.pipeline.driver import PipelineDriver
from spanwarden.collector.pipeline.limits import DEFAULT_PIPELINE_LIMITS
from spanwarden.collector.pipeline.scheduler import SettlePolicy
from spanwarden.storage.database import Store
from spanwarden.storage.journal import JournalEntry, JournalWriter
from spanwarden.storage.queries.incidents import list_incidents
from spanwarden.storage.queries.rulesets import save_ruleset
from spanwarden.storage.queries.traces import read_trace
from spanwarden.traces.otlp import protobuf as otlp
from tests.support.span_builders import build_export_request

SETTLE_SECONDS, IDLE_SECONDS = 20, 300


class PipelineHarness:
    """Drives a `PipelineDriver` synchronously. `sections` are extra keys of the rule document.

    Unless `is_sliced` is set, each method finishes the suspended evaluations, so that no result
    depends on CPU time.
    """

    is_sliced = False

    def __init__(self, data_directory, *rules, limits=DEFAULT_PIPELINE_LIMITS, **sections):
        self.store = Store(data_directory, write=True, create=True)
        resume_point = recovery.find_resume_point(self.store)
        self.writer = JournalWriter(self.store.journal, resume_point.next_entry_number)
        self.metrics = CollectorMetrics()
        self.now = resume_point.clock_time
        # Commits during recovery must not depend on wall time.
        self._limits = dataclasses.replace(
            limits, min_commit_interval_seconds=math.inf, max_commit_interval_seconds=math.inf
        )
        self.set_rules(*rules, **sections)
        self.restart_pipeline()

    def set_rules(self, *rules, **sections):
        self.ruleset_version = save_ruleset(self.store, {"rules": list(rules), **sections})

    def restart_pipeline(self):
        """Discard the in-memory state, as SIGKILL does, and recover from the journal."""
        policy = SettlePolicy(SETTLE_SECONDS, IDLE_SECONDS)
        self.pipeline = PipelineDriver(self.store, self.metrics, policy, None, self._limits)
        recovery.recover_pipeline(
            self.pipeline, self.store, self.writer.next_entry_number, self.metrics
        )
        self._commit_suspended_evaluations()

    def ingest_payload(self, payload, signal="traces", *, imported=False):
        """Journal and evaluate `payload`, without a commit."""
        request = otlp.decode_request(signal, payload)
        entry = JournalEntry(
            number=self.writer.next_entry_number,
            signal=signal,
            imported=imported,
            record_count=request.accepted_count,
            arrival_time=self.now,
            received_at=time.time(),
            ruleset_version=self.ruleset_version,
        )
        self.writer.append_entries([(entry, payload)])
        self.pipeline.ingest_batches(
            [JournaledBatch(entry, [request], request.to_summary().trace_ids, len(payload))]
        )
        self.pipeline.processor.advance_time(self.now)
        self._finish_evaluations()

    def send_spans(self, *spans, **resource):
        """Ingest `spans` as one request, and commit."""
        self.ingest_payload(build_export_request(*spans, **resource))
        self.advance_clock(0)

    def advance_clock(self, seconds):
        """Advance the settle clock by `seconds`, and commit."""
        self.now += seconds
        self.pipeline.commit_traces(self.now)
        self._commit_suspended_evaluations()

    def _finish_evaluations(self):
        while self.pipeline.processor.has_suspended_evaluations and not self.is_sliced:
            self.pipeline.processor.advance_time(self.now)

    def _commit_suspended_evaluations(self):
        while self.pipeline.processor.has_suspended_evaluations and not self.is_sliced:
            self._finish_evaluations()
            self.pipeline.commit_traces(self.now)

    def get_incident_states(self):
        incidents = list_incidents(self.store)
        return {(incident.trace_id, incident.rule): incident.state for incident in incidents}

    def get_result(self, trace, index=0):
        """Flush, and return the stored result of `trace` for the rule at `index`."""
        self.pipeline.commit_traces(self.now, flush_all=True)
        return read_trace(self.store, trace.trace_id).decode_results()[index]

    def get_metric(self, name, **labels):
        """Return the sum of the samples of `name` that have `labels`."""
        return sum(
            sample.value
            for family in self.metrics.registry.collect()
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
