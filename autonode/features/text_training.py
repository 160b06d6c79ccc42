"""Fit a `TextModel` to the training rows of one fit, and score those rows out of fold."""

from functools import cache, partial

import numpy as np
import pyarrow as pa

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.data.texts import Texts
from autonode.features.dual_solver import DualSolver
from autonode.features.target_encoding import compute_signals
from autonode.features.text_model import TextModel
from autonode.features.tfidf import TfidfMatrix

Array = np.ndarray
_FOLD_COUNT = 5
_TIME_BLOCK_COUNT, _FOLD_COUNT_IN_TIME = 6, 2
_MAX_OUTPUT_COUNT = 100  # with more classes, the rarest share the last output
_MAX_NGRAM_COUNT, _MAX_WEIGHT_COUNT = 60_000, 600_000  # every fit's files include the model
# Of the rows that the models train on. A cell is one output of one row.
_MAX_SAMPLE_BYTE_COUNT, _MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT = 20_000_000, 100_000, 600_000
_PENALTIES = (6.0, 1.5, 0.4, 0.1, 0.025, 0.006)
_CLASSIFICATION_PENALTY_SCALE = 0.25  # the cross-entropy's curvature, relative to the squared error's
_ITERATION_COUNT = 6  # for each penalty
_MIN_IMPROVEMENT = 0.005  # of the out-of-fold loss, for the next penalty to be tried
_INTERCEPT_SCALE = 0.1  # the value of the constant feature; a larger one slows the convergence
_MAX_FLOAT16 = 6e4


def fit_text_model(texts: Texts, labels: Labels, task: Task) -> tuple[TextModel, Array]:
    """Return the model, and the outputs for `texts`, shape (row_count, width), of the inner folds' models.

    A row's inner model has trained on neither its group nor, with `labels.times`, rows of the same or a later time.
    """
    output_count = 1 if task.kind != "multiclass" else min(len(task.classes), _MAX_OUTPUT_COUNT)
    rows = _sample_rows(texts, min(_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT // output_count))
    sample_labels = labels.take(rows)
    model_indices, train_masks = _assign_inner_models(labels, rows)
    weights = np.ones(len(rows)) if sample_labels.weights is None else sample_labels.weights
    weights = (weights / weights.mean()).astype(np.float32)
    matrix = TfidfMatrix(texts.take(rows), min(_MAX_NGRAM_COUNT, _MAX_WEIGHT_COUNT // output_count))
    targets = _build_targets(sample_labels, task, output_count)
    solver = DualSolver(partial(_multiply_gram, matrix), targets, train_masks * weights, task.is_regression)

    best_loss, best_duals = np.inf, solver.duals
    for penalty in _PENALTIES:
        solver.minimize_loss(penalty * (1 if task.is_regression else _CLASSIFICATION_PENALTY_SCALE), _ITERATION_COUNT)
        loss = weights @ solver.compute_losses(model_indices[rows])
        best_duals = solver.duals if loss < best_loss else best_duals
        if not loss < best_loss * (1 - _MIN_IMPROVEMENT):
            break
        best_loss = loss

    out_of_fold = np.empty((len(texts), output_count), np.float32)
    for index in np.unique(model_indices):
        held_out = np.flatnonzero(model_indices == index)
        model = _build_model(matrix, best_duals[:, index], solver.intercepts)
        out_of_fold[held_out] = model.predict(texts.take(held_out))
    return _build_model(matrix, best_duals[:, -1], solver.intercepts), out_of_fold


def _sample_rows(texts: Texts, max_row_count: int) -> Array:
    """Return the ascending indices of a random sample within `max_row_count` and `_MAX_SAMPLE_BYTE_COUNT`."""
    rows = np.random.default_rng(0).permutation(len(texts))[:max_row_count]
    return np.sort(rows[texts.count_bytes()[rows].cumsum() <= _MAX_SAMPLE_BYTE_COUNT])


def _assign_inner_models(labels: Labels, rows: Array) -> tuple[Array, Array]:
    """Return the index of the model that scores each row, and each model's training mask over `rows`.

    The masks have the shape (model_count, len(rows)). The last model trains on all of `rows`, and scores none.
    """
    groups = np.unique(labels.group_ids, return_inverse=True)[1]
    if labels.times is None:
        model_indices = groups % _FOLD_COUNT
        masks = [model_indices[rows] != fold for fold in range(_FOLD_COUNT)]
    else:
        edges = np.quantile(labels.times, np.arange(1, _TIME_BLOCK_COUNT) / _TIME_BLOCK_COUNT)
        blocks = edges.searchsorted(labels.times)
        groups_span_blocks = len(np.unique(groups * _TIME_BLOCK_COUNT + blocks)) > groups.max() + 1
        fold_count = _FOLD_COUNT_IN_TIME if groups_span_blocks else 1
        folds = groups % fold_count
        model_indices = blocks * fold_count + folds
        masks = [
            (blocks[rows] < block) & ((folds[rows] != fold) | (fold_count == 1))
            for block in range(_TIME_BLOCK_COUNT)
            for fold in range(fold_count)
        ]
    return model_indices, np.array([*masks, np.ones(len(rows), bool)])


def _build_targets(labels: Labels, task: Task, output_count: int) -> Array:
    """Return shape (output_count, row_count). Classes are in descending order of frequency."""
    signals = compute_signals(labels, task, output_count)
    targets = np.zeros((output_count, len(labels)), np.float32)
    targets[: len(signals)] = signals
    if output_count > 1:
        targets[-1] = (1 - targets[:-1].sum(0)).clip(0)
    return targets


def _multiply_gram(matrix: TfidfMatrix, duals: Array) -> Array:
    by_row = np.ascontiguousarray(duals.reshape(-1, duals.shape[2]).T)
    products = np.ascontiguousarray(matrix.multiply(matrix.multiply_transposed(by_row)).T).reshape(duals.shape)
    return products + _INTERCEPT_SCALE**2 * duals.sum(2, keepdims=True)


def _build_model(matrix: TfidfMatrix, duals: Array, intercepts: Array) -> TextModel:
    """Convert one model's `duals`, shape (output_count, row_count), to the weights of the n-grams."""
    coefficients = matrix.multiply_transposed(duals.T)
    weights = (coefficients * matrix.idf[:-1, None]).clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype(np.float16)
    intercepts = intercepts + _INTERCEPT_SCALE**2 * duals.sum(1) - matrix.means @ coefficients
    return TextModel(matrix.hashes, matrix.idf, weights, intercepts)


@cache
def warm_up() -> None:
    """Load or compile the kernels."""
    texts = Texts((pa.array(["a b", "a c"], pa.large_string()),))
    fit_text_model(texts, Labels(np.arange(2.0), None, np.arange(2)), Task("target", "regression", [], "double"))
