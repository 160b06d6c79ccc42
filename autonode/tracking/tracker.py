"""Log a search to MLflow: a parent run, a child run for each family's best trial, and verified models."""

import json
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from autonode.data.table import Table
from autonode.errors import SearchError
from autonode.families.registry import FAMILIES
from autonode.model.predictor import Model
from autonode.model.serving import ServedModel
from autonode.report.summary_types import LeaderboardRow, Summary
from autonode.tracking.loading import load
from autonode.tracking.pyfunc_package import write_pyfunc_package
from autonode.tracking.store import apply_mlflow_settings, download_model, get_database_path, import_mlflow

_MAX_PARAM_LENGTH = 6000  # MLflow's limit
_RELATIVE_TOLERANCE = 1e-6


class Tracker:
    """Logs to one experiment through `MlflowClient`, so the caller's active run and tracking URI are unchanged."""

    @apply_mlflow_settings()
    def __init__(self, uri: str, experiment: str) -> None:
        """Connect to the store at `uri`, and create or restore the experiment named `experiment`."""
        self._mlflow, self._uri = import_mlflow(), uri
        database = get_database_path(uri)
        if database:
            database.parent.mkdir(parents=True, exist_ok=True)
        # Two searches must not both create the tables.
        with FileLock(database.with_name(f".{database.name}.lock")) if database else nullcontext():
            self._client = self._mlflow.MlflowClient(uri, uri)
            if existing := self._client.get_experiment_by_name(experiment):
                self._experiment_id = existing.experiment_id
                if existing.lifecycle_stage == "deleted":  # it keeps its name, and accepts no run
                    self._restore_experiment()
            else:
                artifact_uri = (database.parent / "mlruns").as_uri() if database else None
                self._experiment_id = self._client.create_experiment(experiment, artifact_uri)

    def _restore_experiment(self) -> None:
        """Restore the experiment, and delete its runs again, because MLflow restores them with it."""
        self._client.restore_experiment(self._experiment_id)
        while runs := self._client.search_runs([self._experiment_id]):
            for run in runs:
                self._client.delete_run(run.info.run_id)

    def start_run(self, name: str, start_timestamp: float, tags: dict[str, str]) -> str:
        """Create a run that began at the Unix time `start_timestamp`, and return its id."""
        return self._client.create_run(self._experiment_id, int(start_timestamp * 1000), tags, name).info.run_id

    def delete_run(self, run_id: str) -> None:
        """Soft-delete a run and its children. Their models can still be loaded."""
        children = self._client.search_runs([self._experiment_id], f"tags.mlflow.parentRunId = '{run_id}'")
        for each_id in [*(child.info.run_id for child in children), run_id]:
            try:
                self._client.delete_run(each_id)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise

    def log_search(self, run_id: str, summary: Summary) -> None:
        """Log the parent run's parameters, metrics, dataset and table of trials."""
        low, high = summary["score_interval"]
        metrics = {
            "score": summary["score"],
            summary["metric"]: summary["score"],
            "score_low": low,
            "score_high": high,
            "trials": len(summary["trials"]),
            "latency_ms": summary["leaderboard"][0]["latency_ms"],
        }
        if calibration := summary["calibration"]:
            metrics |= {f"{name}_before_calibration": value for name, value in calibration["before"].items()}
            metrics |= {f"{name}_after_calibration": value for name, value in calibration["after"].items()}
        if summary["test"]:
            metrics["test_score"] = summary["test"]["score"]
        params = summary["options"] | {
            "target": summary["target"],
            "task": summary["task"],
            "metric": summary["metric"],
            "higher_is_better": summary["higher_is_better"],
            "rows": summary["rows"],
            "data_fingerprint": summary["data_fingerprint"],
        }
        if summary["positive_class"] is not None:
            params["positive_class"] = summary["positive_class"]
        self._log_batch(run_id, params, [(name, value, 0) for name, value in metrics.items()])
        entities = self._mlflow.entities
        source = json.dumps({"uri": summary["data"]})
        dataset = entities.Dataset(Path(summary["data"]).name, summary["data_fingerprint"], "local", source)
        context = entities.InputTag("mlflow.data.context", "training")
        self._client.log_inputs(run_id, [entities.DatasetInput(dataset, [context])])
        trials = pd.DataFrame(summary["trials"])
        with warnings.catch_warnings(action="ignore"):  # MLflow calls a deprecated pandas API
            self._client.log_table(run_id, trials.assign(params=trials["params"].map(json.dumps)), "trials.json")

    def log_family_run(self, parent_run_id: str, row: LeaderboardRow, metric_name: str, start_timestamp: float) -> str:
        """Start a child run for a family's leaderboard row, log its parameters and metrics, and return its id."""
        tags = {"mlflow.parentRunId": parent_run_id, "family": row["model"]}
        run_id = self.start_run(FAMILIES[row["model"]].title, start_timestamp, tags)
        metrics = {
            "score": row["score"],
            metric_name: row["score"],
            "fit_seconds": row["fit_seconds"],
            "latency_ms": row["latency_ms"],
            **{f"{name}_score": score for name, score in row["extra_scores"].items()},
        }
        curve = [(f"validation_{metric_name}", score, step) for step, score in row["learning_curve"]]
        self._log_batch(run_id, row["params"], [*((name, value, 0) for name, value in metrics.items()), *curve])
        return run_id

    @apply_mlflow_settings()
    def log_model(self, run_id: str, name: str, directory: Path, model: Model, sample: pd.DataFrame | Table) -> str:
        """Log a saved model, download it again, and verify its predictions.

        Args:
            run_id: The run that produced the model.
            name: The logged model's name.
            directory: Where `model` is saved.
            model: The source of the expected predictions.
            sample: Rows to verify on. Raw rows go through MLflow's loader, which is slow on a wide table. Encoded
                rows bypass it, and skip downloading the code, which takes a request for each file on a remote store.

        Returns:
            The logged model's URI.

        Raises:
            SearchError: If the logged model's predictions differ from those of `model`.
        """
        logged = self._client.create_logged_model(self._experiment_id, name, run_id)
        with tempfile.TemporaryDirectory() as temporary_directory:
            package_path = write_pyfunc_package(model, directory, run_id, Path(temporary_directory))
            self._client.log_model_artifacts(logged.model_id, str(package_path))
            is_verified = self._has_same_predictions(logged, Path(temporary_directory, "download"), model, sample)
        self._client.finalize_logged_model(logged.model_id, "READY" if is_verified else "FAILED")
        if not is_verified:
            raise SearchError(f"The model that MLflow logged does not predict what {directory} does. Use {directory}.")
        self._client.log_outputs(run_id, [self._mlflow.entities.LoggedModelOutput(logged.model_id, 0)])
        return logged.model_uri

    def register_model(self, name: str, model_uri: str, run_id: str) -> str:
        """Add a version of the registered model `name`, and return its URI."""
        try:
            self._client.create_registered_model(name)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        model_id = model_uri.removeprefix("models:/")
        version = self._client.create_model_version(name, model_uri, run_id, model_id=model_id)
        return f"models:/{name}/{version.version}"

    def finish_run(self, run_id: str, artifact_paths: Iterable[Path] = ()) -> None:
        for path in artifact_paths:
            self._client.log_artifact(run_id, str(path))
        self._client.set_terminated(run_id)

    def _has_same_predictions(
        self, logged: Any, download_directory: Path, model: Model, sample: pd.DataFrame | Table
    ) -> bool:
        if isinstance(sample, Table):
            data_path = download_model(f"{logged.artifact_location}/data", self._uri, download_directory)
            actual, expected = load(data_path.parent).predict_table(sample), model.predict_table(sample)
            return np.allclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=0)
        package_path = download_model(logged.model_uri, self._uri, download_directory)
        original_sys_path = list(sys.path)
        try:
            reloaded = self._mlflow.pyfunc.load_model(str(package_path))
        finally:
            sys.path[:] = original_sys_path  # MLflow adds the model's copy of the code
        with warnings.catch_warnings(action="ignore"):  # a table's first rows may be unlike its column profiles
            return _is_frame_close(reloaded.predict(sample), ServedModel(model).predict(sample))

    def _log_batch(self, run_id: str, params: dict[str, Any], metrics: list[tuple[str, float, int]]) -> None:
        """Log `params`, and the finite `metrics`, each a (name, value, step)."""
        entities, timestamp_ms = self._mlflow.entities, int(time.time() * 1000)
        self._client.log_batch(
            run_id,
            [entities.Metric(name, value, timestamp_ms, step) for name, value, step in metrics if np.isfinite(value)],
            [entities.Param(name, str(value)[:_MAX_PARAM_LENGTH]) for name, value in params.items()],
        )


def _is_frame_close(actual: pd.DataFrame, expected: pd.DataFrame) -> bool:
    try:
        pd.testing.assert_frame_equal(actual, expected, rtol=_RELATIVE_TOLERANCE)
    except AssertionError:
        return False
    return True
