"""Bootstrap 95% confidence intervals for a loss, or for the paired difference of two losses."""

from collections.abc import Callable

import numpy as np

from autonode.data.table import Labels
from autonode.stats.metrics import Metric, compute_weighted_mean
from autonode.support import mixtures

Statistic = Callable[[np.ndarray], float]  # maps row indices to a value
_RESAMPLE_COUNT = 200
_NORMAL_QUANTILE = 1.96
_MIN_SKEWNESS = 1e-3
_MAX_RESAMPLED_ROWS = 10_000
_MIN_RESAMPLED_GROUPS = 30


def make_loss_statistic(metric: Metric, labels: Labels, predictions: np.ndarray) -> Statistic:
    """Return a function that computes the loss on the rows with the given indices."""
    if metric.compute_row_losses is None:
        return lambda rows: metric.compute_loss(labels.take(rows), predictions.take(rows, 0))
    losses, weights = metric.compute_row_losses(labels, predictions), labels.weights
    return lambda rows: compute_weighted_mean(losses[rows], None if weights is None else weights[rows])


def compute_margin_of_error(
    metric: Metric, labels: Labels, predictions: np.ndarray, other_predictions: np.ndarray | None = None
) -> float:
    """Return the interval's half-width for the loss or, with `other_predictions`, for the paired difference."""
    compute_loss = make_loss_statistic(metric, labels, predictions)
    if other_predictions is None:
        return compute_bootstrap_margin(compute_loss, labels.group_ids)
    compute_other_loss = make_loss_statistic(metric, labels, other_predictions)
    return compute_bootstrap_margin(lambda rows: compute_loss(rows) - compute_other_loss(rows), labels.group_ids)


def estimate_margins(metric: Metric, labels: Labels, predictions: np.ndarray) -> tuple[float, float]:
    """Return the interval's distances below and above the loss.

    A sample of heavy-tailed errors usually lacks the largest ones, so a regression's interval is longer above.
    """
    margin = compute_margin_of_error(metric, labels, predictions)
    if not (metric.is_builtin("rmse", "mse", "mae", "r2", "crps") and np.isfinite(margin)):
        return margin, margin
    exponent = 1 if metric.is_builtin("mae", "crps") else 2
    errors = np.abs(mixtures.compute_mean(predictions)[:, 0] - labels.target) ** exponent
    weights = 1 if labels.weights is None else labels.weights
    deviations = (errors - compute_weighted_mean(errors, labels.weights)) * weights
    group_sums = np.bincount(labels.group_ids, deviations)
    skewness = np.sum(group_sums**3) / (np.sum(group_sums**2) ** 1.5 + 1e-300)  # of the mean error
    if skewness < _MIN_SKEWNESS:
        return margin, margin
    # Hall (1992): invert the cubic transformation that removes the skewness of the studentized mean.
    quantile = 3 * (1 - np.cbrt(1 - skewness * (_NORMAL_QUANTILE + skewness / 6))) / skewness
    return margin, float(margin * quantile / _NORMAL_QUANTILE)


def compute_bootstrap_margin(statistic: Statistic, group_ids: np.ndarray) -> float:
    """Return the interval's half-width for `statistic`, resampling whole groups. It is infinite if undefined.

    A large table resamples fewer groups than it has, and the standard deviation is rescaled to its group count.
    """
    order = np.argsort(group_ids, kind="stable")
    _, group_starts, group_sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    sample_size = min(
        len(group_sizes), max(len(group_sizes) * _MAX_RESAMPLED_ROWS // len(group_ids), _MIN_RESAMPLED_GROUPS)
    )
    rng = np.random.default_rng(0)
    values = []
    for _ in range(_RESAMPLE_COUNT):
        sampled = rng.integers(len(group_sizes), size=sample_size)
        if len(group_sizes) < len(group_ids):
            counts = group_sizes[sampled]
            sampled = np.repeat(group_starts[sampled] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        values.append(statistic(order[sampled]))
    finite_values = np.array(values)[np.isfinite(values)]
    if len(finite_values) < 2 or len(group_sizes) < 2:
        return np.inf
    dof = len(group_sizes) - 1
    t_quantile = 1.96 + 2.37 / dof + 2.82 / dof**2 + 5.6 / dof**3  # Student's 97.5% quantile, within 3%
    return float(t_quantile * finite_values.std(ddof=1) * np.sqrt(sample_size / dof))
