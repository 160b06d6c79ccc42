"""What a quick model leaves unexplained. Candidate features are scored on it, so they add to the plain columns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autonode.data.table import LabeledTable
from autonode.data.task import Task
from autonode.features.category_statistics import CategoryStatistics

Array = np.ndarray
_ROUND_COUNT = 30
_ROWS_PER_LEAF, _MAX_LEAF_COUNT = 250, 24
_MAX_STANDARD_RESIDUAL = 3.0


@dataclass(frozen=True)
class Residuals:
    """Scaled so that a sum of gradients squared, over the sum of hessians, is chi-squared for a useless feature."""

    gradients: Array  # (signal_count, row_count), of the log-likelihood
    hessians: Array  # (row_count,), the mean over the signals
    ranked_columns: list[int]  # the most important first: a number's index, or the complement of a category's


def compute_residuals(train: LabeledTable, signals: Array, task: Task, threads: int) -> Residuals:
    """Fit a small LightGBM to each of `signals`, shape (signal_count, row_count)."""
    import lightgbm

    table, weights = train.table, np.ones(len(train)) if train.labels.weights is None else train.labels.weights
    weights = weights / weights.mean()
    categories, statistics = CategoryStatistics.fit(train, task, 0)
    categorical_columns = np.repeat(~categories.columns, categories.statistics.shape[1])
    columns = np.append(np.arange(table.numbers.shape[1]), categorical_columns)
    params = {
        "objective": "regression" if task.is_regression else "cross_entropy",
        "learning_rate": 0.2,
        "num_leaves": int(np.clip(len(train) // _ROWS_PER_LEAF, 4, _MAX_LEAF_COUNT)),
        "min_data_in_leaf": min(20, max(len(train) // 20, 1)),
        "feature_fraction": 0.7,
        "lambda_l2": 3,
        "max_bin": 63,
        "bin_construct_sample_cnt": 5000,
        "force_col_wise": True,
        "num_threads": threads,
        "feature_pre_filter": False,
        "verbosity": -1,
    }
    matrix = np.concatenate([table.numbers, statistics], 1)
    rows = lightgbm.Dataset(matrix, signals[0], weight=weights, params=params).construct()
    predictions, gains = np.empty_like(signals), np.zeros(len(columns))
    for signal, output in zip(signals, predictions, strict=True):
        booster = lightgbm.Booster(params, rows.set_label(signal))
        for _ in range(_ROUND_COUNT):
            booster.update()

        def copy_predictions(values: Array, _: object, output: Array = output) -> tuple[str, float, bool]:
            output[:] = values
            return "unused", 0.0, False

        booster.eval_train(copy_predictions)  # the one public way to LightGBM's running predictions
        gains += booster.feature_importance("gain")
    errors = signals - predictions
    if task.is_regression:
        scale = errors.std() + 1e-12
        errors, variances = (errors / scale).clip(-_MAX_STANDARD_RESIDUAL, _MAX_STANDARD_RESIDUAL), 1.0
    else:
        variances = (predictions * (1 - predictions)).mean(0) + 1e-6
    distinct, positions = np.unique(columns, return_inverse=True)
    ranked_columns = distinct[np.argsort(-np.bincount(positions, gains), kind="stable")].tolist()
    return Residuals(errors * weights, variances * weights, ranked_columns)


def list_pairs_by_rank(ranked_columns: Sequence[int]) -> list[tuple[int, int]]:
    """Return every pair of the columns, ordered by the sum of their ranks."""
    ranks = sorted(itertools.combinations(range(len(ranked_columns)), 2), key=sum)
    return [(ranked_columns[first], ranked_columns[second]) for first, second in ranks]
