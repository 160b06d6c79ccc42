"""Select sums, differences, products and ratios of columns by how much of the residuals they explain."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from autonode.features.generated import OPERATORS, apply_operator
from autonode.features.residuals import Residuals, list_pairs_by_rank
from autonode.support.jit import jit_kernel

Array = np.ndarray
_BIN_COUNT = 16
_EDGE_ROW_COUNT = 128  # whose values give a candidate's bin edges
_MAX_SCORED_CELLS = 4e7  # candidates × rows × signals
_MAX_ROW_COUNT = 8000
_SHORTLIST_SIZE = 96
_PICKS_PER_RESCORE = 4
_PAIRED_COLUMN_COUNT = 12
_EXTENDED_COUNT = 4  # expressions that are also tried as operands
_MIN_GAIN_PER_BIN = 1.5  # a useless candidate gains about 1
_MAX_SELECTED_COUNT = 24
_SHRINKAGE = 0.5
_HESSIAN_PRIOR = 2.0


def rank_expressions(numbers: Array, residuals: Residuals) -> Array:
    """Return rows of `GeneratedFeatures.expressions` for `numbers`, shape (row_count, numeric_count).

    Any prefix is valid. First come those that explain the residuals, picked greedily. The pairs of the most important
    columns follow: too weak to detect singly, together they give trees oblique splits.
    """
    rng, numeric_count = np.random.default_rng(0), numbers.shape[1]
    rows = rng.permutation(len(numbers))[:_MAX_ROW_COUNT]
    gradients, hessians = residuals.gradients[:, rows].astype(np.float32, order="C"), residuals.hessians[rows]
    edge_rows = rng.choice(len(rows), _EDGE_ROW_COUNT, p=hessians / hessians.sum())  # bins of equal information
    hessians = hessians.astype(np.float32)
    values = np.empty((numeric_count + _MAX_SELECTED_COUNT, len(rows)), np.float32)
    values[:numeric_count] = numbers[rows].T
    max_operand_count = int(math.sqrt(2 * _MAX_SCORED_CELLS / gradients.size / len(OPERATORS)))
    operands = [column for column in residuals.ranked_columns if column >= 0 and _is_quantity(values[column])]
    operands = operands[:max_operand_count]

    def compute_gains(candidates: Array, shrinkage: float = 0.0) -> Array:
        return _score_expressions(values, candidates, gradients, hessians, edge_rows, shrinkage)

    def keep_best(candidates: Array) -> Array:
        return candidates[np.argsort(-compute_gains(candidates), kind="stable")[:_SHORTLIST_SIZE]]

    selected: list[Array] = []
    candidates = keep_best(_list_expressions(itertools.combinations(operands, 2)))
    is_extended = False
    while len(candidates) and len(selected) < _MAX_SELECTED_COUNT:
        for expression in candidates[: min(_PICKS_PER_RESCORE, _MAX_SELECTED_COUNT - len(selected))]:
            gain = compute_gains(expression[None])[0]
            if gain < _MIN_GAIN_PER_BIN * _BIN_COUNT * len(gradients):
                continue
            compute_gains(expression[None], _SHRINKAGE)
            _evaluate_expression(values, expression, values[numeric_count + len(selected)])
            selected.append(expression)
        candidates = candidates[_PICKS_PER_RESCORE:]
        if not is_extended and len(selected) >= 2 * _EXTENDED_COUNT:
            pairs = itertools.product(range(numeric_count, numeric_count + _EXTENDED_COUNT), operands)
            candidates, is_extended = np.concatenate([candidates, _list_expressions(pairs)]), True
        candidates = keep_best(candidates)
    unscored = _list_expressions(list_pairs_by_rank(operands[:_PAIRED_COLUMN_COUNT]))
    return np.array([*dict.fromkeys(map(tuple, [*selected, *unscored]))], np.int64).reshape(-1, 3)


def _is_quantity(column: Array) -> bool:
    """Return whether the column has more than two values."""
    return bool(((column > np.fmin.reduce(column)) & (column < np.fmax.reduce(column))).any())


def _list_expressions(pairs: Iterable[tuple[int, int]]) -> Array:
    return np.array([(operator, *pair) for pair in pairs for operator in range(len(OPERATORS))], np.int64).reshape(
        -1, 3
    )


@jit_kernel(error_model="numpy")
def _evaluate_expression(values: Array, expression: Array, result: Array) -> None:
    operator, left, right = expression[0], values[expression[1]], values[expression[2]]
    for row in range(len(result)):
        result[row] = apply_operator(operator, left[row], right[row])


@jit_kernel(error_model="numpy")
def _score_expressions(
    values: Array, candidates: Array, gradients: Array, hessians: Array, edge_rows: Array, shrinkage: float
) -> Array:
    """Return each candidate's gain over its bins, and subtract `shrinkage` times its fit from `gradients`."""
    row_count = len(hessians)
    gains, result, bins = np.zeros(len(candidates)), np.empty(row_count, np.float32), np.empty(row_count, np.uint32)
    sample, edges = np.empty(len(edge_rows), np.float32), np.empty(_BIN_COUNT, np.float32)
    hessian_sums, gradient_sums = np.empty(_BIN_COUNT + 1, np.float32), np.empty(_BIN_COUNT + 1, np.float32)
    for candidate in range(len(candidates)):
        _evaluate_expression(values, candidates[candidate], result)
        for index in range(len(sample)):
            sample[index] = result[edge_rows[index]]
        for index in range(_BIN_COUNT):
            edges[index] = np.inf
        for index in range(len(sample)):  # each value's rank, which compiles far sooner than a sort
            value, rank = sample[index], 0
            for other in range(len(sample)):
                rank += sample[other] < value
            edge = rank * _BIN_COUNT // len(sample)
            edges[edge] = value if value < edges[edge] else edges[edge]
        edges[0] = -np.inf  # bin 0 is for missing values
        for row in range(row_count):
            value, count = result[row], np.uint32(0)
            for index in range(_BIN_COUNT):
                count = np.uint32(count + (edges[index] <= value))
            bins[row] = count
        hessian_sums[:] = _HESSIAN_PRIOR
        for row in range(row_count):
            hessian_sums[bins[row]] += hessians[row]
        for signal in range(len(gradients)):
            gradient_sums[:] = 0
            for row in range(row_count):
                gradient_sums[bins[row]] += gradients[signal, row]
            for index in range(_BIN_COUNT + 1):
                gains[candidate] += gradient_sums[index] ** 2 / hessian_sums[index]
            for row in range(row_count if shrinkage else 0):
                gradients[signal, row] -= shrinkage * hessians[row] * gradient_sums[bins[row]] / hessian_sums[bins[row]]
    return gains
