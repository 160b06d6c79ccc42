"""The functions of the Python API. `load` and `compare` import nothing that only a search needs."""

import os
import textwrap
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from autonode.model.evaluation import ComparisonResult, compare_models
from autonode.model.predictor import Model, TableLike
from autonode.pipeline.result import SearchResult
from autonode.report.progress import Observer, WarningObserver
from autonode.tracking import loading
from autonode.tuning.option_declarations import RESUME_OPTIONS, SEARCH_OPTIONS, Option

type PathLike = str | os.PathLike[str]
type Duration = float | str  # seconds, or text with a unit such as "10m"
# The accepted libraries are optional and share no base class, so this is checked at run time.
type ArrayLike = Any  # a list, a NumPy or Arrow array, a Series or a one-column table

_SEARCH_LOCK = threading.RLock()  # a process has one Ray instance, and the settings that keep it private are global
_DOCSTRING_WIDTH = 116


def _document_options[Function: Callable[..., Any]](options: Mapping[str, Option]) -> Callable[[Function], Function]:
    """Append the declared help of `options` to the `Args:` section of a function's docstring."""

    def decorate(function: Function) -> Function:
        if function.__doc__:  # None under `python -OO`
            docstring = textwrap.dedent(function.__doc__)
            entries = [
                textwrap.fill(
                    f"{name}: {option.help}", _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8
                )
                for name, option in options.items()
                if f"\n    {name}: " not in docstring
            ]
            function.__doc__ = docstring.replace("\n\nReturns:", "\n".join(["", *entries, "", "Returns:"]))
        return function

    return decorate


@_document_options(SEARCH_OPTIONS)
def search(
    data: TableLike,
    target: str | ArrayLike | None = None,
    *,
    task: Literal["binary", "multiclass", "classification", "regression"] | None = None,
    metric: str | Callable[..., float] | None = None,
    time: Duration | None = None,
    trials: int | None = None,
    out: PathLike | None = None,
    higher_is_better: bool | None = None,
    families: str | Sequence[str] | None = None,
    space: PathLike | None = None,
    seed: int | None = None,
    test: TableLike | tuple[TableLike, ArrayLike] | None = None,
    max_latency: float | str | None = None,
    warm_start: PathLike | None = None,
    group: str | None = None,
    time_column: str | None = None,
    split: Literal["auto", "random"] | None = None,
    positive_class: str | float | None = None,
    outliers: Literal["drop", "keep"] | None = None,
    weight: str | None = None,
    soft_labels: str | Sequence[str] | None = None,
    target_error: str | None = None,
    error_cost: Mapping[Any, float] | str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    address: str | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    gpus_per_fit: int | None = None,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    register: str | None = None,
    config: PathLike | None = None,
    verbose: bool = False,
) -> SearchResult:
    """Search for the best model for a table, save it in a run directory, and log it to MLflow.

    The keywords are the options of `autonode search`. One that is None is taken from `config`, or else from its
    default. `metric` may also be a function of `(y_true, y_pred)`, and `test` a pair `(X, y)`.

    Args:
        data: The training rows: a path or URI, a pandas, Polars or Arrow table, or a 2-D array.
        target: The name of the column to predict, or the labels themselves, as in `search(X, y)`. Default: the one
            column named target, label, class or y, else the last.
        verbose: Print the progress and the result, as the command does.

    Returns:
        The ensemble, its score, the leaderboard and the run directory.

    Raises:
        InputError: If the data or an option is invalid. This is detected before any trial.
        SearchError: If the search cannot produce a model, for example because every trial failed.
    """
    arguments = {name: value for name, value in locals().items() if name in SEARCH_OPTIONS}
    from autonode.pipeline.search import run_search

    with _SEARCH_LOCK:
        return run_search(data, arguments, _create_observer(verbose), monotonic())


@_document_options(RESUME_OPTIONS)
def resume(
    run: PathLike,
    *,
    data: TableLike | None = None,
    target: ArrayLike | None = None,
    time: Duration | None = None,
    trials: int | None = None,
    metric: str | Callable[..., float] | None = None,
    test: TableLike | tuple[TableLike, ArrayLike] | None = None,
    address: str | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    gpus_per_fit: int | None = None,
    tracking_uri: str | None = None,
    verbose: bool = False,
) -> SearchResult:
    """Continue an interrupted search for its remaining time, or extend a finished one by `time` or `trials`.

    Args:
        run: A run directory created by `search`.
        data: The training rows. Required if they were in memory or have moved.
        target: The labels. Required if they were passed as an array, as in `search(X, y)`.
        verbose: Print the progress and the result, as the command does.

    Returns:
        The result of all the trials, including the earlier ones.

    Raises:
        InputError: If `run` is in use by another process, or `data` or `metric` differs from the original.
        SearchError: If the search cannot produce a model.
    """
    arguments = {name: value for name, value in locals().items() if name in RESUME_OPTIONS}
    from autonode.pipeline.resume import run_resume

    with _SEARCH_LOCK:
        return run_resume(Path(run), data, arguments | {"target": target}, _create_observer(verbose), monotonic())


def load(location: PathLike, tracking_uri: str | None = None) -> Model:
    """Load a saved model.

    Args:
        location: A run directory, a model directory, or an MLflow model URI such as `models:/churn/1`.
        tracking_uri: The MLflow store of a model URI. Default: MLFLOW_TRACKING_URI, else sqlite:///mlflow.db.

    Returns:
        The model. For a run directory, that is its ensemble.

    Raises:
        InputError: If there is no readable model at `location`.
    """
    return loading.load(location, tracking_uri)


def compare(
    current: Model | PathLike,
    candidate: Model | PathLike,
    data: TableLike,
    *,
    metric: str | None = None,
    tolerance: float = 0.0,
    tracking_uri: str | None = None,
) -> ComparisonResult:
    """Score two models on the same rows, and decide whether `candidate` should replace `current`.

    Args:
        current: The model in use, or a location that `load` accepts.
        candidate: The model that may replace it, or its location.
        data: Rows with the target column, on which neither model was trained.
        metric: The name of a built-in metric. Default: the metric of `current`.
        tolerance: Also promote a candidate that is worse by less than this, in the metric's units.
        tracking_uri: The MLflow store of a model URI.

    Returns:
        The scores as `current` and `candidate`, their `difference` with its paired 95% `interval`, and `promote`,
        which is true if that interval shows the candidate to be better, or worse by less than `tolerance`.

    Raises:
        InputError: If the models predict different targets, or `data` lacks their columns.
    """
    models = [model if isinstance(model, Model) else load(model, tracking_uri) for model in (current, candidate)]
    return compare_models(models[0], models[1], data, metric, tolerance)


def _create_observer(verbose: bool) -> Observer:
    if not verbose:
        return WarningObserver()
    from autonode.report.console import ConsoleObserver

    class VerboseObserver(WarningObserver, ConsoleObserver): ...

    return VerboseObserver()
