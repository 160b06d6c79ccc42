"""Sums of the target by level, computed so that no training row sees its own label."""

from dataclasses import dataclass

import numpy as np

from autonode.data.table import Labels
from autonode.data.task import Task

Array = np.ndarray
_FOLD_COUNT = 10
_TIME_BLOCK_COUNT, _FOLD_COUNT_IN_TIME = 12, 4


def compute_signals(labels: Labels, task: Task, max_class_count: int) -> Array:
    """Return shape (signal_count, row_count): the regression target, or the most frequent classes' probabilities."""
    if task.is_regression:
        return labels.target[None].astype(np.float64)
    commonest = np.argsort(-np.bincount(labels.target), kind="stable")[:max_class_count]
    classes = commonest if task.kind == "multiclass" else np.array([1])
    if labels.probabilities is not None:
        return labels.probabilities.T[classes]
    return (labels.target == classes[:, None]).astype(np.float64)


@dataclass(frozen=True)
class InnerFolds:
    """A row is encoded from the other folds, which lack its group, and with `time_blocks` from earlier rows only."""

    folds: Array  # (row_count,)
    fold_count: int
    time_blocks: Array | None  # (row_count,)

    @classmethod
    def from_groups(cls, labels: Labels) -> "InnerFolds":
        return cls(labels.group_ids % _FOLD_COUNT, _FOLD_COUNT, None)

    @classmethod
    def from_groups_and_times(cls, labels: Labels) -> "InnerFolds":
        if labels.times is None:
            return cls.from_groups(labels)
        edges = np.quantile(labels.times, np.arange(1, _TIME_BLOCK_COUNT) / _TIME_BLOCK_COUNT)
        return cls(labels.group_ids % _FOLD_COUNT_IN_TIME, _FOLD_COUNT_IN_TIME, edges.searchsorted(labels.times))

    @property
    def count_scale(self) -> float:
        """The factor that makes an out-of-fold count comparable with a total."""
        return self.fold_count / (self.fold_count - 1)

    def compute_sums(self, levels: Array, level_count: int, values: Array) -> tuple[Array, Array]:
        """Sum `values`, shape (value_count, row_count), over the rows of each level.

        Returns:
            The totals, shape (value_count, level_count), and each row's out-of-fold sums, in the shape of `values`.
        """
        totals = np.stack([np.bincount(levels, each, level_count) for each in values])
        cells, cell_count = levels * self.fold_count + self.folds, level_count * self.fold_count
        if self.time_blocks is None:
            own_sums = np.stack([np.bincount(cells, each, cell_count)[cells] for each in values])
            return totals, totals.take(levels, 1) - own_sums
        earlier_sums, own_sums = (
            np.stack([_sum_earlier_blocks(keys, self.time_blocks, each) for each in values]) for keys in (levels, cells)
        )
        return totals, earlier_sums - own_sums


def _sum_earlier_blocks(keys: Array, time_blocks: Array, values: Array) -> Array:
    """Return, for each row, the sum of `values` over the rows of its key in earlier blocks."""
    sums, result = np.zeros(keys.max() + 1), np.empty(len(keys))
    for block in range(_TIME_BLOCK_COUNT):
        rows = np.flatnonzero(time_blocks == block)
        result[rows] = sums[keys[rows]]
        np.add.at(sums, keys[rows], values[rows])
    return result
