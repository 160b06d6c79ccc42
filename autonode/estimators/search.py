"""scikit-learn estimators that run a whole search."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from autonode.api import Duration, search
from autonode.estimators.base import TableClassifier, TableEstimator, TableRegressor
from autonode.model.predictor import Model
from autonode.pipeline.result import SearchResult
from autonode.tuning.options import SearchOptions, parse_options


class _SearchEstimator(TableEstimator):
    """`autonode.search` as an estimator. By default, `fit` writes nothing to the working directory.

    Without `out` in `options`, the run directory is temporary, and is deleted with `result_` or when Python exits.
    The MLflow store is inside the run directory, unless `options` has `tracking_uri`, `experiment` or `register`,
    or MLFLOW_TRACKING_URI is set.

    Args:
        time: The wall-clock budget of `fit`, in seconds or with a unit such as "10m".
        metric: A metric's name, or a function of `(y_true, y_pred)`.
        random_state: The search's `seed`.
        options: Any other keywords of `search`.

    Attributes:
        model_: The fitted ensemble, a `Model`.
        result_: The `SearchResult`, with the leaderboard and the trials.
    """

    result_: SearchResult

    def __init__(
        self,
        time: Duration = 600,
        *,
        metric: str | Callable[..., float] | None = None,
        random_state: int = 0,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.time, self.metric, self.random_state, self.options = time, metric, random_state, options

    def _fit_table(self, table: pa.Table, options: dict[str, Any]) -> Model:
        parameters = {"time": self.time, "metric": self.metric, "seed": self.random_state}
        self.result_ = _search_outside_working_directory(table, parameters | (self.options or {}) | options)
        return self.result_.model


class AutoNodeClassifier(TableClassifier, _SearchEstimator):
    __doc__ = _SearchEstimator.__doc__


class AutoNodeRegressor(TableRegressor, _SearchEstimator):
    __doc__ = _SearchEstimator.__doc__


def _search_outside_working_directory(table: pa.Table, arguments: dict[str, Any]) -> SearchResult:
    options = parse_options(arguments | {"verbose": None, "test": None})  # a `config` file may name the locations
    directory = Path(options.out or tempfile.mkdtemp(prefix="autonode-")).expanduser()
    arguments = arguments | {"out": directory}
    if not (arguments.get("experiment") or _is_mlflow_requested(options)):
        arguments["tracking_uri"] = f"sqlite:///{(directory.absolute() / 'mlflow.db').as_posix()}"
    if options.out:
        return search(table, **arguments)
    try:
        result = search(table, **arguments)
    except Exception:  # a KeyboardInterrupt keeps the directory, because its message points to the model there
        shutil.rmtree(directory, ignore_errors=True)
        raise
    weakref.finalize(result, _remove_temporary_run, directory, os.getpid())
    return result


def _is_mlflow_requested(options: SearchOptions) -> bool:
    has_custom_experiment = options.experiment != SearchOptions.experiment
    return bool(options.tracking_uri or options.register or has_custom_experiment or os.getenv("MLFLOW_TRACKING_URI"))


def _remove_temporary_run(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must not delete its parent's run
        shutil.rmtree(directory, ignore_errors=True)
