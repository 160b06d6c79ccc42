"""Gaussian mixtures, the predictive distribution of a regression.

An array of mixtures has shape (row_count, 3 × component_count), with each component's weight, mean and scale in
adjacent columns. So an ensemble averages mixtures exactly, by scaling their weights and concatenating their columns.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Array = np.ndarray
LOG_SCALE_RANGE = (-7.0, 7.0)  # of a standardized target
LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
_BISECTION_COUNT = 36


def from_parameters(weights: Array | float, means: Array, log_scales: Array) -> Array:
    """Build mixtures from parameters that broadcast to (row_count,) or (row_count, component_count)."""
    parameters = np.broadcast_arrays(weights, means, np.exp(np.clip(log_scales, *LOG_SCALE_RANGE)))
    return np.stack(parameters, -1).reshape(len(means), 3 * math.prod(means.shape[1:])).astype(np.float32)


def split_parameters(mixtures: Array) -> tuple[Array, Array, Array]:
    """Return the weights, means and scales, each of shape (row_count, component_count)."""
    return mixtures[:, 0::3], mixtures[:, 1::3], mixtures[:, 2::3]


def combine_weighted(weighted: Iterable[tuple[float, Array]]) -> Array:
    """Return the weighted sum of (weight, mixtures) pairs for the same rows, as one wider array of mixtures."""
    return np.concatenate([block * _tile_component([weight, 1, 1], block.shape[1]) for weight, block in weighted], 1)


def concatenate_rows(blocks: Sequence[Array]) -> Array:
    """Concatenate `blocks` along the row axis, padding narrower ones with zero-weight components."""
    width = max(block.shape[1] for block in blocks)
    paddings = (_tile_component([0, 0, 1], len(block), width - block.shape[1]) for block in blocks)
    return np.concatenate([np.concatenate(pair, 1) for pair in zip(blocks, paddings, strict=True)])


def _tile_component(component: list[float], *shape: int) -> Array:
    return np.resize(np.array(component, np.float32), shape)


def compute_mean(predictions: Array) -> Array:
    """Return the means, shape (row_count, 1). Point predictions already have that shape and are returned as is."""
    if predictions.shape[1] == 1:
        return predictions
    weights, means, _ = split_parameters(predictions)
    return (weights * means).sum(1, keepdims=True)


def shift_means(predictions: Array, offsets: Array | None) -> Array:
    """Add `offsets`, shape (row_count,), to point predictions or to the means of all components."""
    if offsets is None:
        return predictions
    width = predictions.shape[1]
    return predictions + offsets[:, None] * (1 if width == 1 else _tile_component([0, 1, 0], width))


def compute_log_density(mixtures: Array, values: Array) -> Array:
    """Return the log density of each row's mixture at its entry of `values`, shape (row_count,)."""
    weights, means, scales = split_parameters(mixtures)
    with np.errstate(divide="ignore"):
        terms = np.log(weights / scales) - np.square((values[:, None] - means) / scales) / 2
    max_terms = terms.max(1, keepdims=True)
    return max_terms[:, 0] + np.log(np.exp(terms - max_terms).sum(1)) - LOG_SQRT_TWO_PI


def compute_normal_cdf(z_scores: Array) -> Array:
    from scipy.special import ndtr  # a slow import, which most models never need

    return ndtr(z_scores)


def compute_cdf(mixtures: Array, values: Array) -> Array:
    weights, means, scales = split_parameters(mixtures)
    return (weights * compute_normal_cdf((values[:, None] - means) / scales)).sum(1)


def compute_quantile(mixtures: Array, level: float) -> Array:
    """Return each row's quantile at `level`, in (0, 1), by bisection."""
    _, means, scales = split_parameters(mixtures.astype(np.float64))
    low, high = (means - 8 * scales).min(1), (means + 8 * scales).max(1)
    for _ in range(_BISECTION_COUNT):
        is_below = compute_cdf(mixtures, middle := (low + high) / 2) < level
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return (low + high) / 2


def compute_crps(mixtures: Array, values: Array, errors: Array | None = None) -> Array:
    """Return each row's continuous ranked probability score, E|X - y| - E|X - X'| / 2, in closed form.

    With `errors`, the label y is normal, with mean `values` and standard deviation `errors`.
    """
    weights, means, scales = split_parameters(mixtures)
    label_scales = scales if errors is None else np.hypot(scales, errors[:, None])
    score = (weights * _compute_folded_normal_mean(means - values[:, None], label_scales)).sum(1)
    score -= (weights * weights * scales).sum(1) / math.sqrt(math.pi)  # each component against itself
    for index in range(1, weights.shape[1]):
        pair_scales = np.hypot(scales[:, :index], scales[:, [index]])
        distances = _compute_folded_normal_mean(means[:, :index] - means[:, [index]], pair_scales)
        score -= weights[:, index] * (weights[:, :index] * distances).sum(1)
    return score


def _compute_folded_normal_mean(means: Array, scales: Array) -> Array:
    """Return E|X| for a normal X."""
    z_scores = means / scales
    tail_term = scales * math.sqrt(2 / math.pi) * np.exp(-z_scores * z_scores / 2)
    return means * (2 * compute_normal_cdf(z_scores) - 1) + tail_term
