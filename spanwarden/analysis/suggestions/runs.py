"""A bounded sample of runs by system, and its split into mining runs and held-out runs."""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from spanwarden.rules.evaluation.batch import get_start_sort_key
from spanwarden.rules.matching.ordering import get_start_time
from spanwarden.rules.ruleset import RuleSet
from spanwarden.rules.tasks import TraceExpression
from spanwarden.traces.model import Step, Trajectory, estimate_trajectory_bytes

MAX_TOOLS = 500
MAX_RUNS = 10_000

_HELD_OUT_MODULUS = 5
_MAX_SERVICES = 500
_MAX_SAMPLE_BYTES = 512 * 2**20
_MAX_TOOL_NAME_LENGTH = 200
_MAX_TASK_SHARE = 0.1
_TASK_LABEL = "task_id"


class Run(Struct):
    """The traces of one conversation, or one trace without a conversation id."""

    traces: list[Trajectory] = []
    success: bool | None = None
    size_bytes: int = 0
    task: int = 0
    """A hash that is equal for attempts at the same task."""
    calls: list[Step] = []
    """The calls to the sample's `tools`, by start time."""

    @property
    def is_held_out(self) -> bool:
        """Whether the miners must not see this run."""
        return self.task % _HELD_OUT_MODULUS == 0


class SystemSample(Struct):
    """The sampled runs of one system, which is a single service unless `systems` lists it."""

    services: set[str] = set()
    """The services that its rules apply to; empty for traces without a service name."""
    tools: set[str] = set()
    """The tools of all its traces, including those outside the sample."""
    runs: list[Run] = []
    """The mining runs, then the held-out runs."""


class RunSampler:
    """Keeps the runs with the lowest hashes, so that the sample does not depend on input order.

    A run is bad if `success` is false for any of its traces, and otherwise good if it is true for
    any. Without `success`, every run is good.
    """

    def __init__(
        self, ruleset: RuleSet, success: TraceExpression | None = None, max_runs: int = MAX_RUNS
    ) -> None:
        self.ruleset = ruleset
        self.success = success
        self._tools_by_service: dict[str | None, set[str]] = {}
        self.trace_count = 0
        self._max_runs = max_runs
        self._runs_by_hash: dict[int, Run] = {}
        self._hash_heap: list[int] = []
        self._min_evicted_hash = 2**64
        self._size_bytes = 0

    def add_trajectory(self, trace: Trajectory) -> None:
        self.trace_count += 1
        if (tools := self._tools_by_service.get(trace.service)) is None:
            if len(self._tools_by_service) >= _MAX_SERVICES:
                return
            tools = self._tools_by_service[trace.service] = set()
        for call in trace.calls:
            if call.name and len(call.name) <= _MAX_TOOL_NAME_LENGTH and len(tools) < MAX_TOOLS:
                tools.add(call.name)
        key = self.ruleset.systems.get_key(trace, "session")
        run_hash = _compute_hash(key or trace.trace_id)
        if run_hash >= self._min_evicted_hash:
            return
        if (run := self._runs_by_hash.get(run_hash)) is None:
            run = self._runs_by_hash[run_hash] = Run()
            heapq.heappush_max(self._hash_heap, run_hash)
        run.traces.append(trace)
        outcome = self.success.evaluate_trace(trace) if self.success else True
        if outcome is not None and run.success is not False:
            run.success = outcome
        size_bytes = estimate_trajectory_bytes(trace)
        run.size_bytes += size_bytes
        self._size_bytes += size_bytes
        while len(self._hash_heap) > self._max_runs or self._size_bytes > _MAX_SAMPLE_BYTES:
            self._min_evicted_hash = heapq.heappop_max(self._hash_heap)
            self._size_bytes -= self._runs_by_hash.pop(self._min_evicted_hash).size_bytes

    def build_samples(self) -> list[SystemSample]:
        """Return the sample of each system that has named tool calls, the largest first.

        Runs whose success is unknown are omitted. So are traces without a service name if other
        traces have one, since `applies_to` cannot select them.
        """
        get_system_key = self.ruleset.systems.get_system_key
        samples: defaultdict[str | None, SystemSample] = defaultdict(SystemSample)
        for service, tools in self._tools_by_service.items():
            samples[get_system_key(service)].tools |= tools
            samples[get_system_key(service)].services.update(filter(None, [service]))
        for _, run in sorted(self._runs_by_hash.items()):
            if run.success is None:
                continue
            run.traces.sort(key=get_start_sort_key)
            sample = samples[get_system_key(run.traces[0].service)]
            calls = (call for trace in run.traces for call in trace.calls)
            run.calls = sorted((c for c in calls if c.name in sample.tools), key=get_start_time)
            sample.runs.append(run)
            if sample.services:
                # A service that runs only inside other services' traces has no sample of its own.
                nested = {each.name for trace in run.traces for each in trace.nested_services}
                sample.services |= nested - self._tools_by_service.keys()
        found = [sample for sample in samples.values() if sample.tools]
        found = [sample for sample in found if sample.services] or found
        for sample in found:
            _assign_tasks(sample.runs)
            sample.runs.sort(key=lambda run: run.is_held_out)
        return sorted(found, key=lambda sample: (-len(sample.runs), sorted(sample.services)))


def _assign_tasks(runs: Sequence[Run]) -> None:
    """Set each run's `task` from the first message or the task label, whichever has fewer values.

    A message that is as common as a greeting identifies no task.
    """
    traces = [run.traces[0] for run in runs]
    input_counts = Counter(trace.input for trace in traces)
    messages = [
        trace.input
        if trace.input and input_counts[trace.input] <= _MAX_TASK_SHARE * len(runs)
        else trace.trace_id
        for trace in traces
    ]
    labels = [ascii(trace.labels.get(_TASK_LABEL, trace.trace_id)) for trace in traces]
    for run, key in zip(runs, min(messages, labels, key=lambda keys: len(set(keys))), strict=True):
        run.task = _compute_hash(("task", key))


def _compute_hash(key: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest())
