"""Resume a search from its run directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autonode.data.sources import Source, open_source
from autonode.errors import InputError
from autonode.pipeline.labels import is_label_array, join_labels, join_test_labels
from autonode.pipeline.result import SearchResult
from autonode.pipeline.search import execute_run, translate_disk_full_error
from autonode.pipeline.validation import validate_inputs
from autonode.report.progress import Observer
from autonode.support.files import check_no_overwrite
from autonode.support.uris import redact_credentials
from autonode.tracking.store import resolve_uri
from autonode.tuning.clock import Clock
from autonode.tuning.integrity import remove_corrupt_trials
from autonode.tuning.option_parsers import parse_duration
from autonode.tuning.options import SearchOptions, omit_none_values, parse_options
from autonode.tuning.space import load_space
from autonode.tuning.storage import RunStorage

_REWRITTEN_DIRECTORIES = ("model", "families", "trials")


def run_resume(
    directory: Path, data: Any, arguments: Mapping[str, Any], observer: Observer, start_time: float
) -> SearchResult:
    """Continue the search in `directory` for its remaining time, plus `arguments["time"]`.

    Args:
        directory: The run directory.
        data: The training table. None means the location that the run recorded.
        arguments: Raw values of `RESUME_OPTIONS`, and as `target` the labels that `data` lacks.
        observer: Receives the search's progress.
        start_time: The `time.monotonic()` at which the command began.
    """
    if not ((directory := directory.expanduser()) / "run.json").is_file():
        raise InputError(f"{directory} is not a run directory: it has no run.json.")
    overrides = omit_none_values(arguments)
    extra_seconds = parse_duration("time", overrides.pop("time")) if "time" in overrides else 0.0
    if (labels := overrides.pop("target", None)) is not None and not is_label_array(labels, data):
        raise InputError("A resumed search cannot change its target. Pass target= only to repeat an array of labels.")
    with translate_disk_full_error(directory), RunStorage(directory) as storage:
        spec, state = storage.open_run(), storage.state
        storage.remove_partial_files()
        if data is None and (data := state["data"]) is None:
            raise InputError(
                "This search was given a table in memory. Pass it again: autonode.resume(run, data=table)."
            )
        if labels is not None:
            data, _ = join_labels(data, labels, spec.task.target)
        if "test" in overrides:
            overrides["test"] = join_test_labels(overrides["test"], spec.task.target)
        options = parse_options(_load_saved_arguments(storage, keep_trial_limit=not extra_seconds) | overrides)
        source = open_source(data)
        _check_inputs_are_outside_run(directory, source, options)
        inputs = validate_inputs(source, options, load_space(directory / "space.yaml"), spec)
        if inputs.dataset.compute_fingerprint() != state["fingerprint"]:
            raise InputError(f"The data has changed since the search in {directory} began. Start a new search.")
        if inputs.metric.name != state["metric"]:
            raise InputError(f"This search used the metric {state['metric']!r}. Pass it to autonode.resume again.")
        warnings = []
        if corrupt_numbers := remove_corrupt_trials(storage, inputs.dataset):
            warnings.append(f"Dropped the trials numbered {corrupt_numbers}, because their files are corrupt.")

        elapsed = max(state["elapsed"], *(trial.finished_at for trial in storage.load_trials()), 0)
        is_extended = state["finished"] and extra_seconds  # the unused time of a finished search is not carried over
        budget = (elapsed if is_extended else max(state["budget"], elapsed)) + extra_seconds
        config = {name: value for name, value in state["options"].items() if name != "trials"}
        storage.update_state(
            budget=budget,
            finished=state["finished"] and not extra_seconds and "trials" not in overrides,
            tracking_uri=redact_credentials(resolve_uri(options.tracking_uri)),
            options=config | ({"trials": options.trials} if options.trials else {}),
        )
        return execute_run(inputs, storage, Clock(budget, elapsed, start_time), observer, warnings)


def _load_saved_arguments(storage: RunStorage, *, keep_trial_limit: bool) -> dict[str, Any]:
    state = storage.state
    arguments = state["options"] | {"test": state["test"]}
    # Credentials are not saved, so the environment's URI is used if it names the same store.
    is_default_store = redact_credentials(resolve_uri(None)) == state["tracking_uri"]
    arguments["tracking_uri"] = None if is_default_store else state["tracking_uri"]
    if not keep_trial_limit:
        arguments.pop("trials", None)
    return arguments


def _check_inputs_are_outside_run(directory: Path, source: Source, options: SearchOptions) -> None:
    test_paths = [] if options.test is None else open_source(options.test).local_paths
    input_files = [path for path in [*source.local_paths, *test_paths] if path.is_file()]
    for name in _REWRITTEN_DIRECTORIES:
        check_no_overwrite(directory / name, input_files)
