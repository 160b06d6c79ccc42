"""Run a search: validate the input, create the run directory, run the trials and finalize the result."""

import errno
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from autonode.data.sources import open_source
from autonode.errors import InputError, SearchError
from autonode.pipeline.finalization import Finalizer
from autonode.pipeline.labels import is_label_array, join_labels, join_test_labels
from autonode.pipeline.precompile import precompile_node
from autonode.pipeline.result import SearchResult
from autonode.pipeline.validation import SearchInputs, validate_inputs
from autonode.report.progress import Observer
from autonode.support.messages import format_command, format_option
from autonode.support.uris import redact_credentials
from autonode.tracking.store import resolve_uri
from autonode.tuning.clock import Clock
from autonode.tuning.context import RunContext
from autonode.tuning.options import parse_options
from autonode.tuning.space import load_space
from autonode.tuning.storage import RunStorage
from autonode.tuning.warm_start import add_warm_start_configs

_MAX_STEM_LENGTH = 60


def run_search(data: Any, arguments: Mapping[str, Any], observer: Observer, start_time: float) -> SearchResult:
    """Start a new search.

    Args:
        data: A path, a URI or an in-memory table.
        arguments: Raw option values. `target` may be an array of labels, and `test` a pair `(X, y)`.
        observer: Receives the search's progress.
        start_time: The `time.monotonic()` at which the time budget began.
    """
    if is_label_array(target := arguments.get("target"), data):
        data, target = join_labels(data, target)
    test = join_test_labels(arguments.get("test"), None if target is None else str(target))
    options = parse_options({**arguments, "target": target, "test": test})
    space = load_space(options.space)
    if options.warm_start is not None:
        space = add_warm_start_configs(space, Path(options.warm_start).expanduser())
    directory = _generate_run_path(data) if options.out is None else _validate_run_path(options.out)
    inputs = validate_inputs(open_source(data), options, space)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the run directory {directory}: {error.strerror}.") from error
    with translate_disk_full_error(directory), RunStorage(directory) as storage:
        storage.create_run(
            inputs.dataset,
            options.to_config(),
            space,
            data=_resolve_data_location(data),
            test=_resolve_data_location(options.test),
            tracking_uri=redact_credentials(resolve_uri(options.tracking_uri)),
            metric=inputs.metric.name,
            fingerprint=inputs.dataset.compute_fingerprint(),
            budget=options.time,
            elapsed=0.0,
            finished=False,
        )
        return execute_run(inputs, storage, Clock(options.time, 0, start_time), observer)


def execute_run(
    inputs: SearchInputs, storage: RunStorage, clock: Clock, observer: Observer, warnings: Sequence[str] = ()
) -> SearchResult:
    """Run the remaining trials, if any, then build, save and log the ensemble.

    Args:
        warnings: Found before the trials, and reported with the result.

    Raises:
        KeyboardInterrupt: If the trials were interrupted. The best model so far is saved first.
    """
    context = RunContext(inputs.dataset, inputs.metric, inputs.options, storage, clock)
    with closing(observer):
        observer.on_data(inputs.description)
        if storage.state["finished"]:
            finalizer, is_interrupted = Finalizer(context, warnings), False
        else:
            remaining_seconds = clock.budget - clock.previous_elapsed
            observer.on_stage(f"Searching for up to {remaining_seconds:.0f} s. Ctrl-C keeps the best model so far.")
            with precompile_node(inputs.options):
                from autonode.execution.runner import run_trials  # before the finalizer's thread starts its own imports

                finalizer = Finalizer(context, warnings)
                is_interrupted = run_trials(context, inputs.space, observer)
        observer.on_stage("Building the ensemble, then saving and logging the models.")
        model, summary = finalizer.finalize(inputs.description, inputs.sample, is_interrupted)
        observer.on_result(summary)
    if is_interrupted:
        raise KeyboardInterrupt(f"The best model so far is in {storage.directory}.")
    return SearchResult(storage.directory, model, summary)


@contextmanager
def translate_disk_full_error(directory: Path) -> Iterator[None]:
    """Raise a full disk or an exceeded quota as a `SearchError` that says how to continue."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        if (directory / "run.json").exists():
            remedy = f"Every saved fit is kept. Free some space, then run: {format_command('resume', directory)}"
        else:
            remedy = "Free some space, and start again."
        raise SearchError(f"The disk is full, so the search in {directory} stopped. {remedy}") from error


def _generate_run_path(data: Any) -> Path:
    stem = Path(redact_credentials(os.fspath(data))).stem if isinstance(data, str | os.PathLike) else ""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", stem).strip("-")[:_MAX_STEM_LENGTH] or "table"
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")


def _validate_run_path(out: str) -> Path:
    directory = Path(out).expanduser()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        is_run = (directory / "run.json").exists()
        hint = f", or continue it with: {format_command('resume', directory)}" if is_run else "."
        raise InputError(
            f"{directory} already exists, and is never overwritten. Pass another path to {format_option('out')}{hint}"
        )
    return directory


def _resolve_data_location(data: Any) -> str | None:
    """Return a location that is valid from any working directory, or None for an in-memory table."""
    if not isinstance(data, str | os.PathLike):
        return None
    location = os.fspath(data)
    return redact_credentials(location) if "://" in location else str(Path(location).expanduser().absolute())
