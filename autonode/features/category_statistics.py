"""Frequency encoding and smoothed target encoding of categorical columns."""

from dataclasses import dataclass

import numpy as np

from autonode.data.table import LabeledTable, Table
from autonode.data.task import Task
from autonode.features.target_encoding import InnerFolds, compute_signals

_PRIOR_WEIGHT = 3.0  # in rows
_MAX_CLASS_COUNT = 8


@dataclass(frozen=True)
class CategoryStatistics:
    columns: np.ndarray  # indices into the columns of `Table.codes`
    statistics: np.ndarray  # (total_level_count, 1 + target_count) float32: log frequency, then target means

    @classmethod
    def fit(
        cls, train: LabeledTable, task: Task, cardinality_threshold: int
    ) -> tuple["CategoryStatistics", np.ndarray]:
        """Compute the statistics of each column whose cardinality exceeds `cardinality_threshold`.

        Returns:
            The encoder, and the out-of-fold features of `train`, shape (row_count, feature_count). No row's
            features depend on its own target or on the rest of its group.
        """
        table, labels = train.table, train.labels
        columns = np.flatnonzero(np.array(table.cardinalities, int) > cardinality_threshold)
        weights = np.ones(len(train)) if labels.weights is None else labels.weights
        signals = compute_signals(labels, task, _MAX_CLASS_COUNT) if len(columns) else np.empty((0, len(train)))
        priors, folds = signals @ weights / weights.sum(), InnerFolds.from_groups(labels)
        values = np.vstack([weights, signals * weights])
        statistics = [np.empty((0, len(values)), np.float32)]
        features = np.empty((len(train), len(columns), len(values)), np.float32)
        for index, column in enumerate(columns):
            totals, out_of_fold = folds.compute_sums(table.codes[:, column], table.cardinalities[column], values)
            statistics.append(_compute_statistics(totals.T, priors, 1))
            features[:, index] = _compute_statistics(out_of_fold.T, priors, folds.count_scale)
        return cls(columns, np.concatenate(statistics)), features.reshape(len(train), -1)

    def transform(self, table: Table) -> np.ndarray:
        """Return the features of new rows, shape (row_count, feature_count)."""
        cardinalities = np.array(table.cardinalities, int)[self.columns]
        features = self.statistics[table.codes[:, self.columns] + (cardinalities.cumsum() - cardinalities)]
        return features.reshape(len(table), len(self.columns) * self.statistics.shape[1])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"category_columns": self.columns, "category_statistics": self.statistics}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "CategoryStatistics":
        return cls(arrays["category_columns"], arrays["category_statistics"])


def _compute_statistics(sums: np.ndarray, priors: np.ndarray, count_scale: float) -> np.ndarray:
    counts = sums[..., :1].clip(0)
    means = (sums[..., 1:] + _PRIOR_WEIGHT * priors) / (counts + _PRIOR_WEIGHT)
    return np.concatenate([np.log1p(counts * count_scale), means], -1).astype(np.float32)
