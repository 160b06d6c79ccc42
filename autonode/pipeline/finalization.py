"""Finalize a search: select the models, save them, write the report, and log to MLflow.

Everything is on disk before logging starts, so an MLflow failure loses nothing.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib import import_module

import pandas as pd
from pandas.api.types import is_numeric_dtype

from autonode.data import conversion
from autonode.data.columns import NumericColumn
from autonode.data.readers.frames import to_arrow
from autonode.data.schema import Schema, extract_column
from autonode.errors import SearchError
from autonode.families.registry import import_family
from autonode.families.trees import binned_forest
from autonode.model.predictor import Model
from autonode.model.storage import save_model
from autonode.report.summary import describe_search
from autonode.report.summary_types import DataDescription, MlflowReferences, Summary
from autonode.support.files import to_json, write_atomically
from autonode.support.messages import format_command
from autonode.support.uris import redact_credentials
from autonode.tracking.store import apply_mlflow_settings, resolve_uri
from autonode.tracking.tracker import Tracker
from autonode.tuning.context import RunContext
from autonode.tuning.selection import Selection, select_models

_ARTIFACT_NAMES = ("report.html", "config.yaml", "space.yaml")
_MAX_CAUSE_LENGTH = 300
_POLL_INTERVAL_SECONDS, _MAX_POLL_COUNT = 0.1, 70


class Finalizer:
    """Create it before the trials: it connects to MLflow and does its slow imports on a background thread.

    Args:
        run: The search to finalize.
        warnings: Problems found before the trials, to report with the result.
    """

    def __init__(self, run: RunContext, warnings: Sequence[str] = ()) -> None:
        self._run, self._directory, self._warnings = run, run.storage.directory, warnings
        self._tracking_uri = resolve_uri(run.options.tracking_uri)
        self._is_finalizing = threading.Event()
        self._tracker_future = _run_in_background(self._open_tracker)

    def _open_tracker(self) -> Tracker:
        for _ in range(_MAX_POLL_COUNT):  # before the first result, these seconds of CPU would delay Ray's start
            if self._is_finalizing.wait(_POLL_INTERVAL_SECONDS) or self._run.storage.list_trial_paths():
                break
        try:
            return Tracker(self._tracking_uri, self._run.options.experiment)
        finally:
            self._warm_up()

    def _warm_up(self) -> None:
        import_module("autonode.report.html")
        for name in self._run.options.families:
            import_family(name)
        if self._run.dataset.task.is_regression:  # for the intervals' spread model
            import_family("lightgbm").warm_up()
        binned_forest.warm_up()

    def finalize(self, description: DataDescription, sample: pd.DataFrame, interrupted: bool) -> tuple[Model, Summary]:
        """Write the models, `summary.json` and `report.html`, and log them. A logging failure is only a warning.

        Args:
            description: The result of `describe_data`.
            sample: Raw rows, for measuring latency and verifying the logged models.
            interrupted: Whether a signal stopped the trials.

        Returns:
            The ensemble and the summary.

        Raises:
            SearchError: If no trial succeeded, or a logged model fails its verification.
            KeyboardInterrupt: If the search was interrupted before any trial finished.
        """
        self._is_finalizing.set()
        raw_row = _parse_numeric_columns(sample[:1], self._run.dataset.schema)
        resume_command = format_command("resume", self._directory)
        try:
            selection = select_models(self._run, raw_row)
        except SearchError as error:
            if interrupted:
                raise KeyboardInterrupt(f"No trial had finished. Run: {resume_command}") from None
            raise SearchError(" ".join([*self._warnings, str(error)])) from None
        encoded_sample = self._run.dataset.rows.table.take(slice(len(sample)))
        save_model(selection.ensemble.model, self._directory / "model", encoded_sample)
        for entry in selection.family_bests:
            save_model(entry.model, self._directory / "families" / entry.name, encoded_sample)
        summary: Summary = {
            **description,
            **describe_search(self._run, selection, raw_row),
            "mlflow_run_id": None,
            "model_uri": None,
            "registered_model_uri": None,
            "interrupted": interrupted,
            "tracking_uri": redact_credentials(self._tracking_uri),
            "seconds": self._run.clock.elapsed,
        }
        summary["search_warnings"] += self._warnings
        self._write_summary(summary)
        from autonode.report.html import write_report  # imports Matplotlib, which `_warm_up` has usually done by now

        write_report(summary, self._directory)
        try:
            summary = {**summary, **self._log_to_mlflow(self._tracker_future.result(), selection, summary, sample)}
        except SearchError:
            raise
        except Exception as error:  # each store raises its own HTTP, SQL or cloud library's exceptions
            cause = redact_credentials(f"{type(error).__name__}: {error}").splitlines()[0][:_MAX_CAUSE_LENGTH]
            summary["search_warnings"].append(
                f"The model is saved, but logging it to MLflow failed ({cause}). Log it later with: {resume_command}"
            )
        self._write_summary(summary)
        return selection.ensemble.model, summary

    def _write_summary(self, summary: Summary) -> None:
        summary["seconds"] = self._run.clock.elapsed
        write_atomically(self._directory / "summary.json", to_json(summary).encode())

    @apply_mlflow_settings()
    def _log_to_mlflow(
        self, tracker: Tracker, selection: Selection, summary: Summary, sample: pd.DataFrame
    ) -> MlflowReferences:
        """Log the search unless this store has it with the same fit count. A new MLflow run replaces the previous."""
        storage, directory = self._run.storage, self._directory
        previous = storage.state.get("mlflow", {})
        stamp = [summary["tracking_uri"], sum(trial["folds"] + trial["refits"] for trial in summary["trials"])]
        if previous.get("stamp") == stamp:
            return MlflowReferences(
                mlflow_run_id=previous["mlflow_run_id"],
                model_uri=previous["model_uri"],
                registered_model_uri=previous["registered_model_uri"],
            )
        if previous:
            tracker.delete_run(previous["mlflow_run_id"])
        start_timestamp = time.time() - (time.monotonic() - self._run.clock.start_time)
        tags = {
            "autonode.run": str(directory.absolute()),
            "task": summary["task"],
            "metric": summary["metric"],
            "target": summary["target"],
        }
        run_id = tracker.start_run(directory.absolute().name, start_timestamp, tags)
        storage.update_state(mlflow={"mlflow_run_id": run_id})
        tracker.log_search(run_id, summary)
        model_uri = tracker.log_model(run_id, "ensemble", directory / "model", selection.ensemble.model, sample)
        # Encoded rows suffice for the families' models, which have the ensemble's signature.
        encoded_sample = self._run.dataset.rows.table.take(slice(len(sample)))
        for entry in selection.family_bests:
            row = next(row for row in summary["leaderboard"] if row["model"] == entry.name)
            child_run_id = tracker.log_family_run(run_id, row, summary["metric"], start_timestamp)
            model_directory = directory / "families" / entry.name
            tracker.log_model(child_run_id, entry.name, model_directory, entry.model, encoded_sample)
            tracker.finish_run(child_run_id)
        registered_name = self._run.options.register
        registered_uri = registered_name and tracker.register_model(registered_name, model_uri, run_id)
        tracker.finish_run(run_id, [directory / name for name in _ARTIFACT_NAMES])
        references = MlflowReferences(mlflow_run_id=run_id, model_uri=model_uri, registered_model_uri=registered_uri)
        storage.update_state(mlflow={**references, "stamp": stamp})
        return references


def _parse_numeric_columns(row: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Parse numbers that were read as text, so that latency is measured on a row as a program would pass it."""
    row = row.copy()
    for column in schema.columns:
        if isinstance(column, NumericColumn) and column.name in row and not is_numeric_dtype(row[column.name]):
            raw = extract_column(to_arrow(row[[column.name]]), [column.name])
            row[column.name] = conversion.to_numbers(raw, column.name, column.decimal_mark, column.placeholders or ())
    return row


def _run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` on a daemon thread, so that an unresponsive server cannot block exit after Ctrl-C."""
    future: Future[Result] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future
