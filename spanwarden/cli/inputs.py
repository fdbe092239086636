"""Reading of the trace files that are named on the command line."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from spanwarden.cli.output.terminal import print_notice, sanitize_text
from spanwarden.util.runtime import configure_gc

if TYPE_CHECKING:
    from spanwarden.settings import MaskingSettings
    from spanwarden.traces.dialects.mapping_settings import SpanMapping
    from spanwarden.traces.model import ExtractionOptions, Trajectory
    from spanwarden.traces.otlp.protobuf import Signal

_FILES_HELP = "Trace files, transcripts or directories of them; - reads standard input."
FilesArgument = Annotated[list[Path], Argument(metavar="FILE...", help=_FILES_HELP)]
OptionalFilesArgument = Annotated[
    list[Path] | None, Argument(metavar="[FILE]...", help=_FILES_HELP)
]

_MAX_PRINTED_ERRORS = 100
_MIN_PROGRESS_BAR_BYTES = 5 * 2**20


class InputFiles:
    """Reads trace files with a progress bar, and prints each read error to standard error."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._error_count = 0

    @property
    def has_errors(self) -> bool:
        return self._error_count > 0

    def __iter__(self) -> Iterator[tuple[Signal, bytes]]:
        from spanwarden.traces.files.reader import read_requests

        with self._track_progress() as on_progress:
            yield from read_requests(self._paths, self._report_error, on_progress, _report_skipped)

    def read_trajectories(
        self,
        extraction_options: ExtractionOptions,
        config_path: Path | None,
        masking: MaskingSettings | None = None,
    ) -> Iterator[Trajectory]:
        """Return the files' trajectories, read with the span mapping in `config_path`.

        The `attributes` and `drop` of `masking` are applied first.
        """
        from spanwarden.traces.files.reader import read_batches
        from spanwarden.traces.grouping import assemble_trajectories, read_trajectories
        from spanwarden.traces.otlp.protobuf import DecodedBatch
        from spanwarden.traces.reader import TraceReader

        def iter_batches() -> Iterator[tuple[bytes, DecodedBatch]]:
            with self._track_progress() as on_progress:
                yield from read_batches(
                    self._paths, self._report_error, on_progress, _report_skipped
                )

        reader = TraceReader(load_span_mapping(config_path), extraction_options)
        configure_gc()
        if masking and (masking.attributes or masking.drop):
            from spanwarden.redaction.masker import Masker

            settings = masking.model_copy(update={"credentials": False, "patterns": []})
            mask_request = Masker(settings, os.urandom(32)).mask_request
            requests = ((signal, mask_request(signal, payload)) for signal, payload in self)
            return iter(read_trajectories(requests, reader))
        return assemble_trajectories(iter_batches(), reader)

    def _report_error(self, message: str) -> None:
        self._error_count += 1
        if self._error_count <= _MAX_PRINTED_ERRORS:
            print_notice(f"error: {sanitize_text(message)}")

    @contextmanager
    def _track_progress(self) -> Iterator[Callable[[int], None] | None]:
        """Yield a callback that advances the progress bar by a byte count, or `None` if no bar."""
        from spanwarden.traces.files.reader import list_files

        files = [file for path in self._paths for file in list_files(path)]
        is_size_known = all(map(Path.is_file, files))
        total_bytes = sum(file.stat().st_size for file in files) if is_size_known else None
        if sys.stderr.isatty() and (total_bytes is None or total_bytes >= _MIN_PROGRESS_BAR_BYTES):
            from rich.console import Console
            from rich.progress import DownloadColumn, Progress

            columns = (*Progress.get_default_columns(), DownloadColumn())
            console = Console(stderr=True)
            with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task("Reading", total=total_bytes)
                yield lambda byte_count: bar.advance(task, byte_count)
        else:
            yield None
        if self._error_count > _MAX_PRINTED_ERRORS:
            print_notice(f"error: and {self._error_count - _MAX_PRINTED_ERRORS} more errors")


def _report_skipped(message: str) -> None:
    print_notice(sanitize_text(message))


def load_span_mapping(config_path: Path | None) -> SpanMapping | None:
    """Return the `mapping` setting.

    Loading settings is slow, so it is skipped unless a settings file or a variable could set it.
    """
    has_variable = any(name.startswith("SPANWARDEN_MAPPING") for name in os.environ)
    if config_path is None and not has_variable and not Path("spanwarden.yaml").exists():
        return None
    from spanwarden.settings import load_settings

    return load_settings(config_path).mapping
