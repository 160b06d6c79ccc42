"""Encoded features and labels: the input of the model families."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from autonode.data.texts import Texts

MISSING = 0
UNKNOWN = 1
RESERVED_CODE_COUNT = 2
_BLOCK_ROW_COUNT = 2048
# Three-point Gauss-Hermite quadrature: exact for the expectation of a polynomial of degree up to 5 under a normal.
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.sqrt(3) * np.array([-1, 0, 1]), np.array([1, 4, 1]) / 6


@dataclass(frozen=True)
class Table:
    """Encoded features, addressed by index. Column names are kept in the `Schema`."""

    numbers: np.ndarray  # (row_count, numeric_count) float32, finite or NaN
    codes: np.ndarray  # (row_count, categorical_count) int32: MISSING, UNKNOWN, then levels by descending frequency
    cardinalities: tuple[int, ...]  # (categorical_count,), including the reserved codes
    texts: Texts | None = None  # the input of the text stage; the families do not read it

    @classmethod
    def concatenate_columns(cls, tables: Sequence["Table"]) -> "Table":
        """Concatenate the features of tables that have the same rows."""
        return cls(
            _concatenate_in_blocks([table.numbers for table in tables]),
            _concatenate_in_blocks([table.codes for table in tables]),
            tuple(cardinality for table in tables for cardinality in table.cardinalities),
            Texts.from_columns(column for table in tables for column in table.text_arrays),
        )

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def width(self) -> int:
        return self.numbers.shape[1] + self.codes.shape[1]

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self.codes.nbytes + sum(array.nbytes for array in self.text_arrays)

    @property
    def text_arrays(self) -> tuple[pa.LargeStringArray, ...]:
        return () if self.texts is None else self.texts.columns

    def take(self, rows: np.ndarray | slice) -> "Table":
        texts = None if self.texts is None else self.texts.take(rows)
        return Table(self.numbers[rows], self.codes[rows], self.cardinalities, texts)


def _concatenate_in_blocks(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate along axis 1 in row blocks. A pass over the whole result per array would miss the cache."""
    result = np.empty((len(arrays[0]), sum(array.shape[1] for array in arrays)), arrays[0].dtype)
    for start in range(0, len(result), _BLOCK_ROW_COUNT):
        rows = slice(start, start + _BLOCK_ROW_COUNT)
        np.concatenate([array[rows] for array in arrays], 1, out=result[rows])
    return result


@dataclass(frozen=True)
class Labels:
    """Each row's target, weight and group id, with optional label uncertainty."""

    target: np.ndarray  # (row_count,) class indices, or float64 values standardized by the task
    weights: np.ndarray | None
    group_ids: np.ndarray  # (row_count,) shuffled ids from 0. Rows that share one are never split apart.
    probabilities: np.ndarray | None = None  # (row_count, class_count) soft labels; `target` is their argmax
    errors: np.ndarray | None = None  # (row_count,) a regression's known standard errors, standardized too
    baseline: np.ndarray | None = None  # (row_count,) the standardized trend, which has been subtracted from `target`
    times: np.ndarray | None = None  # (row_count,) in a time split, for encoders that may only look back

    def __len__(self) -> int:
        return len(self.target)

    def take(self, rows: np.ndarray | slice) -> "Labels":
        arrays = (self.target, self.weights, self.group_ids, self.probabilities, self.errors, self.baseline, self.times)
        return Labels(*(None if array is None else array[rows] for array in arrays))  # type: ignore[arg-type]

    def restore_baseline(self) -> "Labels":
        """Return the labels with the trend added back to `target`."""
        return self if self.baseline is None else replace(self, target=self.target + self.baseline, baseline=None)

    def split_groups_in_half(self) -> np.ndarray:
        """Return a row mask that is True for every second group."""
        return np.unique(self.group_ids, return_inverse=True)[1] % 2 == 1

    @cached_property
    def entropies(self) -> np.ndarray | float:
        """The entropy of each row's soft label, or 0 for hard labels."""
        if self.probabilities is None:
            return 0.0
        return -np.einsum("ij,ij->i", self.probabilities, np.log(np.maximum(self.probabilities, 1e-300)))

    @property
    def entropy(self) -> float:
        """The weighted mean of `entropies`."""
        return 0.0 if self.probabilities is None else float(np.average(self.entropies, weights=self.weights))

    def compute_class_totals(self, class_count: int) -> np.ndarray:
        """Return the total weight of each class, shape (class_count,)."""
        _, expanded = self.expand_soft_labels()
        return np.bincount(expanded.target, expanded.weights, class_count)

    def expand_soft_labels(self) -> tuple[np.ndarray | slice, "Labels"]:
        """Expand each soft label into one hard-labeled row per class, weighted by its probability.

        Returns:
            The original row index of each expanded row, and the expanded labels. Hard labels are returned unchanged.
        """
        if self.probabilities is None:
            return slice(None), self
        rows, classes = self.probabilities.nonzero()
        weights = self.probabilities[rows, classes] * (1 if self.weights is None else self.weights[rows])
        return rows, Labels(classes, weights, self.group_ids[rows])

    def to_quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Return nodes (row_count, node_count) and weights (node_count,) that integrate over each label's error."""
        if self.errors is None:
            return self.target[:, None], np.ones(1)
        return self.target[:, None] + self.errors[:, None] * _QUADRATURE_NODES, _QUADRATURE_WEIGHTS

    def sample_targets(self, seed: int) -> np.ndarray:
        """Return the targets plus Gaussian noise with their standard errors, if they have any."""
        if self.errors is None:
            return self.target
        return self.target + self.errors * np.random.default_rng(seed).normal(size=len(self))


@dataclass(frozen=True)
class LabeledTable:
    table: Table
    labels: Labels

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: np.ndarray | slice) -> "LabeledTable":
        return LabeledTable(self.table.take(rows), self.labels.take(rows))
