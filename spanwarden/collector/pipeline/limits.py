"""The size limits and commit intervals of the pipeline."""

from dataclasses import dataclass

# Each time slice iterates over the trace again, so a larger trace gets longer slices.
_SPANS_PER_TIME_SLICE = 5000
_TRACES_PER_TIME_SLICE = 25


@dataclass(frozen=True)
class PipelineLimits:
    """The defaults are the production values."""

    max_trace_spans: int = 100_000
    max_trace_bytes: int = 200 * 2**20
    """Once a trace retains more than this or `max_trace_spans`, only single-step rules apply."""
    max_content_bytes: int = 32 * 2**20
    """The steps of one row are truncated to this size."""
    max_unfinished_bytes: int = 256 * 2**20
    max_finished_bytes: int = 32 * 2**20
    """The cache size for finished traces, which is smaller because they rarely receive a span."""
    compaction_threshold_bytes: int = 8 * 2**20
    """Above this total size, finished traces release their decoded spans and steps."""
    max_scope_bytes: int = 512 * 2**20
    """The state of all long sessions and users. One that alone exceeds it loses its older half."""
    max_small_scope_bytes: int = 64 * 2**20
    """The state of all sessions and users that are small enough to be rebuilt quickly."""
    max_batch_scope_traces: int = 4
    """Up to this length, evaluating a whole scope again costs less than keeping rule state."""
    max_commit_bytes: int = 32 * 2**20
    """A larger commit is split between scopes, because a batch holds a copy of its traces."""
    expression_slice_seconds: float = 0.02
    """The CPU time after which the evaluation of one trace, session or user yields to others."""
    max_expression_seconds: float = 60.0
    """The total CPU time after which the unfinished rules of a trace become `unknown`."""
    min_commit_interval_seconds: float = 0.4
    max_commit_interval_seconds: float = 1.0
    scrape_timeout_seconds: float = 0.5
    """The maximum time that a metrics scrape waits for uncommitted incidents."""

    def get_slice_seconds(self, span_count: int, slice_count: float = 1) -> float:
        """Return the duration of `slice_count` time slices, or more for a large `span_count`."""
        return self.expression_slice_seconds * max(span_count / _SPANS_PER_TIME_SLICE, slice_count)

    def get_first_slice_seconds(self, span_count: int, trace_count: int, peer_count: int) -> float:
        """Return the first slice of one of `peer_count` evaluations that begin together.

        They share one slice, and each of its `trace_count` traces adds time for usual rules.
        """
        slice_count = 1 / peer_count + trace_count / _TRACES_PER_TIME_SLICE
        return self.get_slice_seconds(span_count, slice_count)


DEFAULT_PIPELINE_LIMITS = PipelineLimits()
