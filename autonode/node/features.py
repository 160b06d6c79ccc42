"""NODE's input encoding: normal scores of numbers and category statistics, and indicator features."""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from autonode.data.table import RESERVED_CODE_COUNT, LabeledTable, Labels, Table
from autonode.data.task import Task
from autonode.features.category_statistics import CategoryStatistics
from autonode.support.jit import jit_kernel
from autonode.support.serialization import Serializer

_QUANTILE_COUNT = 512
_MAX_FIT_ROWS = 50_000
_ONE_HOT_LEVELS = 8
_BLOCK_ROWS = 512
_LINEAR_RANGE, _MAX_SCORE = 3.0, 10.0  # in standard deviations: where linear scaling is compressed, and clipped
INDICATOR_VALUE = 2.0  # about the spread of the normal scores
_RANKS = np.arange(1, 4096) / 4096
_NORMAL_SCORES = np.array([NormalDist().inv_cdf(rank) for rank in _RANKS])


@dataclass(frozen=True)
class NodeFeatures:
    categories: CategoryStatistics
    column_order: np.ndarray  # of the numbers and category statistics; those with over two values come first
    knot_starts: np.ndarray  # (numeric columns + 1,) offsets into `knots`
    knots: np.ndarray  # (2, all knots): values, and their normal scores
    missing_columns: np.ndarray  # the number columns that get a missing-value indicator
    one_hot: np.ndarray  # (2, indicators): category columns, and level codes

    @classmethod
    def fit(cls, train: LabeledTable, task: Task, linearity: float) -> tuple["NodeFeatures", np.ndarray]:
        """Return the encoder and the training rows' features. See `_fit_knots` for `linearity`."""
        table = train.table
        categories, statistics = CategoryStatistics.fit(train, task, RESERVED_CODE_COUNT + _ONE_HOT_LEVELS)
        stride = -(-len(train) // _MAX_FIT_ROWS)
        knots = [_fit_knots(column, linearity) for part in (table.numbers, statistics) for column in part[::stride].T]
        order = np.argsort([pair.shape[1] <= 2 for pair in knots], kind="stable")
        frequent_levels = [
            (column, code)
            for column, codes in enumerate(table.codes[::stride].T)
            for code, count in enumerate(np.bincount(codes)[: RESERVED_CODE_COUNT + _ONE_HOT_LEVELS])
            if count > len(codes) // 200
        ]
        features = cls(
            categories,
            order,
            np.cumsum([0, *(knots[index].shape[1] for index in order)]),
            np.ascontiguousarray(np.concatenate([np.empty((2, 0)), *(knots[index] for index in order)], 1)),
            np.flatnonzero(np.isnan(table.numbers).any(0)),
            np.array(frequent_levels, np.int64).reshape(-1, 2).T.copy(),
        )
        return features, features._build_features(table, statistics)

    @property
    def continuous_count(self) -> int:
        """The number of leading features that take more than two values."""
        return int(np.count_nonzero(np.diff(self.knot_starts) > 2))

    def transform(self, table: Table) -> np.ndarray:
        """Return float32 features, shape (rows, features)."""
        return self._build_features(table, self.categories.transform(table))

    def _build_features(self, table: Table, statistics: np.ndarray) -> np.ndarray:
        width = len(self.column_order) + len(self.missing_columns) + self.one_hot.shape[1]
        features = np.empty((width, len(table)), np.float32)
        numeric, codes = np.concatenate([table.numbers, statistics], 1), np.array(table.codes, order="C")
        layout = (self.column_order, self.knot_starts, self.knots, self.missing_columns, self.one_hot)
        _fill_features(np.ascontiguousarray(numeric), codes, *layout, features)
        return features.T

    def to_arrays(self) -> dict[str, np.ndarray]:
        record = _SERIALIZER.serialize(self)
        return record.pop("categories").to_arrays() | record

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "NodeFeatures":
        record = arrays | {"categories": CategoryStatistics.from_arrays(arrays)}
        return _SERIALIZER.deserialize({key: record[key] for key in _SERIALIZER.keys})


_SERIALIZER = Serializer(
    NodeFeatures,
    "categories",
    "knots",
    "one_hot",
    order="column_order",
    starts="knot_starts",
    with_gaps="missing_columns",
)


def _fit_knots(column: np.ndarray, linearity: float) -> np.ndarray:
    """Return the knots of the quantile transform of `column`, shape (2, knots): values and scores.

    Tied values get their middle rank, which is where the paper's small added noise puts them. Normal scores distort
    sums and differences of columns, so a fraction `linearity` of linear scaling is mixed in.
    """
    sorted_values = np.sort(column[~np.isnan(column)])
    if not len(sorted_values):
        return np.zeros((2, 1))
    values = np.unique(sorted_values[np.linspace(0, len(sorted_values) - 1, _QUANTILE_COUNT).astype(int)])
    ranks = (sorted_values.searchsorted(values, "left") + sorted_values.searchsorted(values, "right")) / (
        2 * len(sorted_values)
    )
    low, middle, high = np.quantile(sorted_values.astype(np.float64), [0.1, 0.5, 0.9])
    scaled = (values - middle) / ((high - low) / 2.56 or sorted_values.std(dtype=np.float64) or 1)  # 2.56 for a normal
    linear_scores = _LINEAR_RANGE * np.arcsinh(scaled / _LINEAR_RANGE)
    scores = (1 - linearity) * np.interp(ranks, _RANKS, _NORMAL_SCORES) + linearity * linear_scores.clip(
        -_MAX_SCORE, _MAX_SCORE
    )
    return np.stack([values, scores])


@jit_kernel()
def _fill_features(
    numeric: np.ndarray, codes: np.ndarray, column_order: np.ndarray, knot_starts: np.ndarray, knots: np.ndarray,
    missing_columns: np.ndarray, one_hot: np.ndarray, features: np.ndarray,
) -> None:  # fmt: skip
    """Fill `features`, shape (features, rows). A missing value's score is zero."""
    values, knot_indices = np.empty(_BLOCK_ROWS, numeric.dtype), np.empty(_BLOCK_ROWS, np.uintp)
    increments = np.zeros(2, np.uintp)  # a lookup, because LLVM turns a product with a comparison into a branch
    for block in range(0, len(numeric), _BLOCK_ROWS):
        rows = range(block, min(block + _BLOCK_ROWS, len(numeric)))
        for feature in range(len(column_order)):
            for index, row in enumerate(rows):
                values[index], knot_indices[index] = numeric[row, column_order[feature]], knot_starts[feature]
            # Binary search for the last knot ≤ each value, interleaved across rows to hide load latency.
            remaining = knot_starts[feature + 1] - knot_starts[feature]
            while remaining > 1:
                half = increments[1] = np.uintp(remaining >> 1)
                for index in range(len(rows)):
                    knot_indices[index] += increments[np.uintp(knots[0, knot_indices[index] + half] <= values[index])]
                remaining -= remaining >> 1
            for index, row in enumerate(rows):
                value, knot = values[index], np.intp(knot_indices[index])
                score = knots[1, knot]
                if knot + 1 < knot_starts[feature + 1] and value > knots[0, knot]:
                    score += (
                        (knots[1, knot + 1] - score) * (value - knots[0, knot]) / (knots[0, knot + 1] - knots[0, knot])
                    )
                features[feature, row] = score if value == value else 0
        for index in range(len(missing_columns)):
            for row in rows:
                features[len(column_order) + index, row] = INDICATOR_VALUE * np.isnan(
                    numeric[row, missing_columns[index]]
                )
        for index in range(one_hot.shape[1]):
            for row in rows:
                is_level = codes[row, one_hot[0, index]] == one_hot[1, index]
                features[len(column_order) + len(missing_columns) + index, row] = INDICATOR_VALUE * is_level


@cache
def warm_up() -> None:
    """Load the kernel or, the first time on a machine, compile it."""
    table = Table(np.eye(2, dtype=np.float32), np.empty((2, 0), np.int32), ())
    rows = LabeledTable(table, Labels(np.zeros(2), None, np.arange(2)))
    NodeFeatures.fit(rows, Task("target", "regression", [], "double"), 0.0)
