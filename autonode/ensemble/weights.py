"""Fit ensemble weights on out-of-fold predictions, and average predictions with them."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.stats.metrics import MIN_PROBABILITY, Metric, compute_weighted_mean, get_likelihood_metric
from autonode.support import mixtures

SELECTION_ROUND_COUNT = 16
_MAX_CELL_COUNT = 400_000  # rows times columns of each candidate's subsampled predictions
_MIN_COLUMN_COUNT = 8  # a narrower array is subsampled as if it had this many columns
_MIN_ROW_COUNT = 2000
_CRPS_COLUMN_COUNT = 128  # a row of CRPS terms counts as this many columns
_MAX_BAGGED_EVENT_COUNT, _MIN_BAGGED_CANDIDATE_COUNT = 500, 8
_PARTITION_COUNT, _MIN_BAGGED_WEIGHT = 3, 0.04
_MAX_DROPPED_GAIN_FRACTION = 0.15  # if all of an ensemble's size were dropped
_TIE_BREAK_WEIGHT = 1e-3
_CRPS_EDGES = np.append(0, np.geomspace(0.1, 30, 8))  # distances from the target, in mean absolute errors
_LossFunction = Callable[[np.ndarray], float]


def compute_search_loss(metric: Metric, task: Task, labels: Labels, predictions: np.ndarray) -> float:
    """Return the search's objective: the metric's loss, with the likelihood as a tie-breaker for decision metrics."""
    loss = metric.compute_loss(labels, predictions)
    if np.isnan(loss):  # the metric is undefined on these rows
        return get_likelihood_metric(task).compute_loss(labels, predictions)
    if metric.uses_decisions:
        return loss + _TIE_BREAK_WEIGHT * get_likelihood_metric(task).compute_loss(labels, predictions)
    return loss


def average_predictions(weighted: Iterable[tuple[float, np.ndarray]], task: Task) -> np.ndarray:
    """Return the weighted sum of (weight, predictions) pairs, or their mixture if the task has a distribution."""
    nonzero = ((weight, predictions) for weight, predictions in weighted if weight)
    if task.has_distribution:
        return mixtures.combine_weighted(nonzero)
    terms = (np.float32(weight) * predictions for weight, predictions in nonzero)
    return sum(terms, next(terms))


def concatenate_predictions(blocks: Sequence[np.ndarray], task: Task) -> np.ndarray:
    """Concatenate along the row axis. Mixtures may differ in their component counts."""
    return mixtures.concatenate_rows(blocks) if task.has_distribution else np.concatenate(blocks)


def select_weights(
    candidates: Sequence[np.ndarray],
    rows: np.ndarray,
    labels: Labels,
    metric: Metric,
    task: Task,
    latency_fractions: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
) -> np.ndarray:
    """Fit ensemble weights by greedy selection with replacement (Caruana et al., 2004).

    Args:
        candidates: Each candidate's out-of-fold predictions, shape (row_count, output_count).
        rows: Indices of the rows to fit on.
        labels: Labels of all `row_count` rows.
        metric: The metric to optimize.
        task: The prediction task.
        latency_fractions: Each candidate's latency divided by the limit. Those of the selected candidates sum to at
            most 1, so at least one must be at most 1.
        sizes: Each candidate's size, in any unit. A large member must add more to be kept.

    Returns:
        Weights that sum to 1, shape (len(candidates),).
    """
    if len(candidates) == 1:
        return np.ones(1)
    if _is_hard_label_log_loss(metric, labels):
        column_count = 1
    else:
        column_count = _CRPS_COLUMN_COUNT if metric.is_builtin("crps") else candidates[0].shape[1]
    rows = subsample_rows(rows, column_count)
    terms, compute_loss = _linearize_loss((each.take(rows, 0) for each in candidates), labels.take(rows), metric, task)
    if latency_fractions is None and len(terms) >= _MIN_BAGGED_CANDIDATE_COUNT and _has_few_events(labels, rows, task):
        return _select_from_subsets(terms, compute_loss)
    weights = _select_greedily(
        terms, compute_loss, np.zeros(len(terms)) if latency_fractions is None else latency_fractions
    )
    return _drop_useless_members(weights, terms, compute_loss, np.ones(len(terms)) if sizes is None else sizes)


def _has_few_events(labels: Labels, rows: np.ndarray, task: Task) -> bool:
    """Return whether so few of `rows` lie outside the most frequent class that greedy selection would overfit."""
    return not task.is_regression and len(rows) - int(np.bincount(labels.target[rows]).max()) < _MAX_BAGGED_EVENT_COUNT


def _select_from_subsets(candidates: Sequence[np.ndarray], compute_loss: _LossFunction) -> np.ndarray:
    """Average the weights that are selected from each half of several random partitions of the candidates."""
    rng, weights = np.random.default_rng(0), np.zeros(len(candidates))
    for _ in range(_PARTITION_COUNT):
        for half in np.array_split(rng.permutation(len(candidates)), 2):
            weights[half] += _select_greedily([candidates[index] for index in half], compute_loss, np.zeros(len(half)))
    weights[weights < min(_MIN_BAGGED_WEIGHT * weights.sum(), weights.max())] = 0
    return weights / weights.sum()


def _drop_useless_members(
    weights: np.ndarray, candidates: Sequence[np.ndarray], compute_loss: _LossFunction, sizes: np.ndarray
) -> np.ndarray:
    """Remove each member whose part of the gain over the best single member is far below its part of the size."""

    def compute_ensemble_loss(weights: np.ndarray) -> float:
        terms = (np.float32(weights[index]) * candidates[index] for index in np.flatnonzero(weights).tolist())
        return compute_loss(sum(terms, next(terms)))

    members, loss = np.flatnonzero(weights), compute_ensemble_loss(weights)
    gain = max(min(compute_loss(candidates[index]) for index in members.tolist()) - loss, 0)
    tolerances = _MAX_DROPPED_GAIN_FRACTION * gain * sizes / (sizes[members].sum() or 1)
    for index in members[np.argsort(-sizes[members] / weights[members], kind="stable")][:-1]:
        reduced = np.where(np.arange(len(weights)) == index, 0, weights)
        if (reduced_loss := compute_ensemble_loss(reduced := reduced / reduced.sum())) <= loss + tolerances[index]:
            weights, loss = reduced, reduced_loss
    return weights


def _is_hard_label_log_loss(metric: Metric, labels: Labels) -> bool:
    return metric.is_builtin("log_loss") and labels.probabilities is None


def _linearize_loss(
    candidates: Iterable[np.ndarray], labels: Labels, metric: Metric, task: Task
) -> tuple[list[np.ndarray], _LossFunction]:
    """Reduce each candidate to the terms that the loss needs, such that an ensemble's terms are their average."""

    def make_negative_log_likelihood(min_likelihood: float, column_weights: np.ndarray) -> _LossFunction:
        return lambda likelihoods: (
            -compute_weighted_mean(np.log(np.maximum(likelihoods, min_likelihood)) @ column_weights, labels.weights)
        )

    if _is_hard_label_log_loss(metric, labels):
        true_class_probabilities = [np.take_along_axis(each, labels.target[:, None], 1) for each in candidates]
        return true_class_probabilities, make_negative_log_likelihood(MIN_PROBABILITY, np.ones(1, np.float32))
    if metric.is_builtin("nll"):
        points, point_weights = labels.to_quadrature()
        densities = [np.exp([mixtures.compute_log_density(each, point) for point in points.T]).T for each in candidates]
        return densities, make_negative_log_likelihood(1e-300, point_weights)
    if metric.is_builtin("crps"):
        crps_terms = _compute_crps_terms(list(candidates), labels)
        return crps_terms, lambda terms: compute_weighted_mean(np.square(terms).sum(1), labels.weights)
    if task.has_distribution:
        return [mixtures.compute_mean(each) for each in candidates], lambda means: metric.compute_loss(labels, means)
    return list(candidates), lambda predictions: compute_search_loss(metric, task, labels, predictions)


def _compute_crps_terms(candidates: list[np.ndarray], labels: Labels) -> list[np.ndarray]:
    """Discretize CRPS, the integral of the squared difference of two CDFs. A row's squared terms sum to its CRPS."""
    min_error = min(np.abs(mixtures.compute_mean(each)[:, 0] - labels.target).mean() for each in candidates) + 1e-9
    edges = min_error * np.concatenate([-_CRPS_EDGES[:0:-1], _CRPS_EDGES])
    # A random point in each cell, because fixed midpoints would favour candidates with errors of particular sizes.
    offsets = np.random.default_rng(0).uniform(edges[:-1], edges[1:], (len(labels), len(edges) - 1))
    if labels.errors is None:
        label_cdf = offsets > 0
    else:
        label_cdf = mixtures.compute_normal_cdf(offsets / (labels.errors[:, None] + 1e-12))
    cdfs = (
        np.stack([mixtures.compute_cdf(each, labels.target + offset) for offset in offsets.T], 1) for each in candidates
    )
    return [(cdf - label_cdf) * np.sqrt(np.diff(edges)) for cdf in cdfs]


def _select_greedily(
    candidates: Sequence[np.ndarray], compute_loss: _LossFunction, latency_fractions: np.ndarray
) -> np.ndarray:
    counts, total = np.zeros(len(candidates)), np.zeros_like(candidates[0])
    best_weights, best_loss = counts, np.inf
    for size in range(1, SELECTION_ROUND_COUNT + 1):
        is_selected = counts > 0
        is_within_limit = latency_fractions + latency_fractions[is_selected].sum() <= 1
        eligible = np.flatnonzero(is_selected | is_within_limit).tolist()
        losses = [compute_loss((total + candidates[index]) / np.float32(size)) for index in eligible]
        best_index = eligible[np.argmin(losses)]
        counts[best_index] += 1
        total += candidates[best_index]
        if size == 1 or min(losses) < best_loss:
            best_weights, best_loss = counts / size, min(losses)
    return best_weights


def subsample_rows(rows: np.ndarray, column_count: int) -> np.ndarray:
    """Return a fixed-seed subset of the indices `rows`, to bound the time of a fit on `column_count` columns."""
    limit = max(_MAX_CELL_COUNT // max(column_count, _MIN_COLUMN_COUNT), _MIN_ROW_COUNT)
    return rows if len(rows) <= limit else np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))


def compute_constant_prediction(labels: Labels, task: Task) -> np.ndarray:
    """Return the best prediction without features: class frequencies, the mean, or the maximum-likelihood normal."""
    if not task.is_regression:
        counts = labels.compute_class_totals(len(task.classes)) + 0.5 / len(task.classes)
        return (counts / counts.sum()).astype(np.float32)
    mean = compute_weighted_mean(labels.target, labels.weights)
    if not task.has_distribution:
        return np.array([mean], np.float32)
    points, point_weights = labels.to_quadrature()
    variance = compute_weighted_mean(np.square(points - mean) @ point_weights, labels.weights)
    return mixtures.from_parameters(1, np.array([mean]), np.array([math.log(variance + 1e-12) / 2]))[0]
