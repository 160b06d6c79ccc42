"""`Model`, the public interface of a trained ensemble: prediction from raw rows, evaluation and saving."""

import os
import statistics
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from autonode.data.profile import MIN_ROW_COUNT, InputCheck
from autonode.data.small_batch import MAX_SMALL_BATCH_ROW_COUNT, encode_small_batch
from autonode.data.sources import open_source
from autonode.data.table import Table
from autonode.ensemble.weights import concatenate_predictions
from autonode.errors import InputError, emit_warning
from autonode.model.base import BaseModel
from autonode.model.display import format_model_html, format_model_text
from autonode.model.evaluation import EvaluationResult, evaluate_model
from autonode.model.storage import load_model, save_model
from autonode.stats.metrics import Metric
from autonode.support import mixtures
from autonode.support.messages import format_option

# A path, a URI, records, or a pandas, Polars or Arrow table. Tables are duck-typed, so no union can list them all.
type TableLike = Any


@dataclass(frozen=True, eq=False, repr=False)
class Model(BaseModel):
    """A trained ensemble with its preprocessing. Get one from `search` or `load`.

    Each method's `data` is a path or URI, a list of records, or a pandas, Polars or Arrow table. It needs the
    training columns, in any order. Other columns are ignored.
    """

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read a directory that `save` wrote. `autonode.load` also accepts run directories and MLflow URIs."""
        return cls(**vars(load_model(directory)))

    def __repr__(self) -> str:
        return format_model_text(self)

    def _repr_html_(self) -> str:
        return format_model_html(self)

    @property
    def classes(self) -> list[Any]:
        """The class labels, in the order of the columns of `predict_proba`. Empty for a regression."""
        return self.task.classes

    @property
    def positive_class(self) -> Any:
        """The class that F1, average precision and the threshold refer to. None unless there are two classes."""
        return self.task.positive_class

    def predict(self, data: TableLike, *, strict: bool = False) -> np.ndarray:
        """Predict a class label or a value for each row.

        Args:
            data: The rows to predict.
            strict: Raise instead of issuing an `AutonodeWarning` if a column is unlike its training values.

        Returns:
            An array of shape (row_count,). Labels have the target's own type.

        Raises:
            InputError: If a training column is missing or unreadable, or the `strict` check fails.
        """
        return self._to_output_column(self._predict_all(data, strict)).to_numpy(zero_copy_only=False, writable=True)

    def predict_proba(self, data: TableLike, *, strict: bool = False) -> pd.DataFrame:
        """Predict calibrated class probabilities.

        Args:
            data: The rows to predict. A pandas DataFrame's index is kept.
            strict: Raise instead of issuing an `AutonodeWarning` if a column is unlike its training values.

        Returns:
            A DataFrame with a column for each of `classes`.

        Raises:
            InputError: If the model is a regression, or as in `predict`.
        """
        if self.task.is_regression:
            raise InputError("This is a regression model, so it has no class probabilities. Use predict.")
        index = data.index if isinstance(data, pd.DataFrame) else None
        return pd.DataFrame(self._predict_all(data, strict), index=index, columns=self.classes)

    def predict_interval(self, data: TableLike, level: float = 0.9) -> pd.DataFrame:
        """Predict values with conformal prediction intervals.

        Args:
            data: The rows to predict. A pandas DataFrame's index is kept.
            level: The expected fraction of new targets between the bounds, between 0 and 1.

        Returns:
            A DataFrame with the columns `prediction`, `lower` and `upper`.

        Raises:
            InputError: If the model is not a regression, or has too few calibration scores for `level`.
        """
        return self._predict_frame(data, interval=level)

    def predict_quantiles(self, data: TableLike, levels: Sequence[float] = (0.1, 0.5, 0.9)) -> pd.DataFrame:
        """Predict quantiles of the target, from the predicted distribution if there is one, and otherwise conformally.

        Args:
            data: The rows to predict. A pandas DataFrame's index is kept.
            levels: Distinct quantile levels, each between 0 and 1.

        Returns:
            A DataFrame with a column for each of `levels`.

        Raises:
            InputError: If the model is not a regression, or has too few calibration scores for a level.
        """
        return self._predict_frame(data, quantiles=levels).iloc[:, 1:].set_axis(list(levels), axis=1)

    def predict_density(self, data: TableLike, values: Sequence[float]) -> pd.DataFrame:
        """Predict the probability density of each row's target.

        Args:
            data: The rows to predict. A pandas DataFrame's index is kept.
            values: Distinct finite target values at which to evaluate the density.

        Returns:
            A DataFrame with a column for each of `values`.

        Raises:
            InputError: If the model predicts no distribution. A search with the metric `nll` or `crps` gives one.
        """
        return self._predict_frame(data, density=values).iloc[:, 1:].set_axis(list(values), axis=1)

    def predict_batches(
        self,
        data: TableLike,
        keep: Sequence[str] = (),
        interval: float | None = None,
        quantiles: Sequence[float] = (),
        density: Sequence[float] = (),
        strict: bool = False,
    ) -> Iterator[pa.Table]:
        """Stream the output of `autonode predict`, for data that need not fit in memory.

        Args:
            data: The rows to predict.
            keep: Input columns to copy to the output.
            interval: The level of a prediction interval, which adds `lower` and `upper`.
            quantiles: Quantile levels, each of which adds `quantile_LEVEL`.
            density: Target values, each of which adds `density_VALUE`.
            strict: Raise after the last batch, instead of warning, if a column is unlike its training values.

        Yields:
            Arrow tables with the `keep` columns, `prediction`, `proba_CLASS` for each class, and the added columns.

        Raises:
            InputError: If an argument does not apply to this model, or as in `predict`.
        """
        self._validate_output_options(interval, quantiles, density)
        output_names = [
            "prediction",
            *(f"proba_{label}" for label in self.classes),
            *(["lower", "upper"] if interval else []),
            *(f"quantile_{level:.15g}" for level in quantiles),
            *(f"density_{value:.15g}" for value in density),
        ]
        source, keep = open_source(data, {*self.schema.names, *keep}), list(dict.fromkeys(keep))
        for name in keep:
            source.require_column(name, format_option("keep"))
            if name in output_names:
                raise InputError(f"Cannot keep the column {name!r}, because an output column has that name.")
        input_names = list(dict.fromkeys([*self.schema.resolve_input_columns(source.columns), *keep]))
        check = InputCheck(self.schema, self.profile)
        for batch in source.iterate_batches(input_names):
            table = check.count_values(self.schema.encode(batch))
            predictions = self.predict_table(table)
            extra_columns = self._compute_extra_columns(table, predictions, interval, quantiles, density)
            columns = [*(batch[name] for name in keep), self._to_output_column(predictions), *extra_columns]
            yield pa.table(columns, [*keep, *output_names])
        _report_problems(check, strict)

    def evaluate(self, data: TableLike, metric: str | Metric | None = None) -> EvaluationResult:
        """Score the model on labelled rows.

        Args:
            data: Rows with the target. The training's weight, group and error columns are used if present.
            metric: The name of the main metric. The default is the search's, or the task's default if the search
                used a function.

        Returns:
            A dict with the main metric's `score` and 95% `score_interval`, every applicable metric in `metrics`, the
            row counts, the intervals' `coverage`, and `warnings`, each also issued as an `AutonodeWarning`.

        Raises:
            InputError: If the target or a training column is missing, or `metric` does not apply to the task.
        """
        result = evaluate_model(self, data, metric)
        for message in result["warnings"]:
            emit_warning(message)
        return result

    def measure_latency(self, row: TableLike) -> float:
        """Time `predict` on this machine.

        Args:
            row: A table with one row.

        Returns:
            The median of five calls, in seconds, after one warm-up call.
        """
        return statistics.median(timeit.repeat(lambda: self.predict(row), number=1, repeat=6)[1:])

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the model as a relocatable directory with no pickle, which `autonode.load` opens.

        Args:
            directory: A new or empty directory.

        Raises:
            InputError: If `directory` is a file or is not empty.
        """
        path = Path(directory).expanduser()
        require_empty_directory(path)
        save_model(self, path)

    def _predict_all(self, data: TableLike, strict: bool) -> np.ndarray:
        is_small_batch = isinstance(data, pd.DataFrame) and 0 < len(data) <= MAX_SMALL_BATCH_ROW_COUNT
        if is_small_batch and (table := encode_small_batch(self.schema, data)) is not None:
            if len(table) < MIN_ROW_COUNT:  # too few rows for the input check
                return self.predict_table(table)
            tables: Iterator[Table] = iter([table])
        else:
            source = open_source(data, self.schema.names)
            tables = map(self.schema.encode, source.iterate_batches(self.schema.resolve_input_columns(source.columns)))
        check = InputCheck(self.schema, self.profile)
        blocks = [self.predict_table(check.count_values(table)) for table in tables]
        _report_problems(check, strict)
        return concatenate_predictions(blocks, self.task)

    def _to_output_column(self, predictions: np.ndarray) -> pa.Array:
        if self.task.is_regression:
            return pa.array(self.task.to_output(mixtures.compute_mean(predictions)[:, 0]))
        return self.task.decode_labels(self.calibration.apply_class_weights(predictions).argmax(1))

    def _predict_frame(self, data: TableLike, **options: Any) -> pd.DataFrame:
        frame = pa.concat_tables(self.predict_batches(data, **options)).to_pandas()
        return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame

    def _validate_output_options(
        self, interval: float | None, quantiles: Sequence[float], density: Sequence[float]
    ) -> None:
        if (interval is not None or len(quantiles)) and self.intervals is None:
            raise InputError("Intervals and quantiles are for regression models, and this model has none.")
        for level in [*([] if interval is None else [interval]), *quantiles]:
            if not 0 < level < 1:
                raise InputError(f"An interval or quantile level should be between 0 and 1, such as 0.9, not {level}.")
        if len(density) and not self.task.has_distribution:
            raise InputError(
                f"This model has no density. To get one, search a regression with {format_option('metric', 'nll')} "
                f"or {format_option('metric', 'crps')}."
            )
        if not np.isfinite(density).all() or any(len(set(each)) < len(each) for each in (quantiles, density)):
            raise InputError("Quantile levels and density values should be finite and distinct.")

    def _compute_extra_columns(
        self,
        table: Table,
        predictions: np.ndarray,
        interval: float | None,
        quantiles: Sequence[float],
        density: Sequence[float],
    ) -> list[np.ndarray]:
        """Return the output columns that follow `prediction`."""
        if not (task := self.task).is_regression:
            return list(predictions.T)
        means = mixtures.compute_mean(predictions)
        values = list(self.intervals.predict_bounds(table, means, interval).T) if self.intervals and interval else []
        if task.has_distribution:
            values += [mixtures.compute_quantile(predictions, level) for level in quantiles]
        elif self.intervals and len(quantiles):
            values += list(self.intervals.predict_quantiles(table, means, quantiles).T)
        points = (np.full(len(table), (value - task.offset) / task.scale) for value in density)
        densities = [np.exp(mixtures.compute_log_density(predictions, point)) / task.scale for point in points]
        return [*map(task.to_output, values), *densities]


def _report_problems(check: InputCheck, strict: bool) -> None:
    if problems := check.describe_problems():
        if strict:
            remedy = f"Fix the input, or predict without {format_option('strict', True)}."
            raise InputError(" ".join([*problems, remedy]))
        emit_warning(" ".join(problems))


def require_empty_directory(directory: Path) -> None:
    """Raise an `InputError` unless `directory` is empty or does not exist."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Pass a new or empty directory.")
