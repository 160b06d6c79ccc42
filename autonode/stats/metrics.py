"""Built-in and custom metrics.

The search minimizes a metric's loss, which is on the standardized target and is negated if higher is better. Users see
its score, in the metric's own direction and the target's own units.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from autonode.data.metric_names import normalize_metric_name
from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.errors import InputError
from autonode.support import mixtures
from autonode.support.messages import format_option

Array = np.ndarray
Weights = Array | None
_RankingFunction = Callable[[Array, Array, Weights], float]
MIN_PROBABILITY = 1e-7
MAX_EXPONENT = 700  # `exp` overflows float64 above about 709
_CLASSIFICATION = ("binary", "multiclass")
_REGRESSION = ("regression",)


@dataclass(frozen=True)
class Metric:
    """A metric function, with the conversions from its loss to its score."""

    name: str
    function: Callable[[Labels, Array], float]
    task_kinds: tuple[str, ...]
    higher_is_better: bool = False
    uses_decisions: bool = False  # depends only on the predicted class, not on the probabilities
    unit_exponent: int = 0  # the score's unit is the target's unit to this power
    bounds: tuple[float, float] = (0.0, np.inf)
    compute_row_losses: Callable[[Labels, Array], Array] | None = None  # set if the metric is their weighted mean
    is_custom: bool = False

    def is_builtin(self, *names: str) -> bool:
        """Return whether this is a built-in metric in `names`. A custom function may share a built-in name."""
        return self.name in names and not self.is_custom

    @property
    def is_proper_scoring_rule(self) -> bool:
        """Whether it is a proper scoring rule for classes, which only calibrated probabilities minimize."""
        return self.is_builtin("log_loss", "kl", "brier")

    def compute_loss(self, labels: Labels, predictions: Array) -> float:
        """Return the loss, or NaN if it is undefined on these rows, as ROC AUC is on one class."""
        if not len(labels):
            return np.nan
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            value = float(self.function(labels, predictions))
        return -value if self.higher_is_better else value

    def to_score(self, loss: float, task: Task) -> float:
        """Convert a loss to a score."""
        # A density is per unit of the target, so its logarithm shifts with the target's scale.
        return self.to_score_difference(loss, task) + (math.log(task.scale) if self.is_builtin("nll") else 0)

    def to_score_difference(self, loss_difference: float, task: Task) -> float:
        """Convert a difference of two losses to the difference of their scores."""
        signed_difference = -loss_difference if self.higher_is_better else loss_difference
        with np.errstate(over="ignore"):
            return float(signed_difference * np.float64(task.scale) ** self.unit_exponent)

    def to_score_interval(self, loss: float, margins: tuple[float, float], task: Task) -> tuple[float, float]:
        """Return the score's interval, clipped to `bounds`. `margins` are the distances below and above `loss`."""
        below, above = margins
        low, high = sorted(self.to_score(end, task) for end in (loss - below, loss + above))
        return max(low, self.bounds[0]), min(high, self.bounds[1])


def compute_weighted_mean(values: Array, weights: Weights) -> float:
    return values.mean(dtype=np.float64) if weights is None else (values * weights).sum() / weights.sum()


def _make_row_metric(
    name: str, compute_row_losses: Callable[[Labels, Array], Array], task_kinds: tuple[str, ...], **attributes: Any
) -> Metric:
    def compute_mean_loss(labels: Labels, predictions: Array) -> float:
        return compute_weighted_mean(compute_row_losses(labels, predictions), labels.weights)

    return Metric(name, compute_mean_loss, task_kinds, compute_row_losses=compute_row_losses, **attributes)


def _make_classification_metric(
    name: str, function: Callable[[Array, Array, Weights], float], **attributes: Any
) -> Metric:
    """Wrap a function of hard labels. Soft labels are expanded to one weighted row for each class."""

    def compute_metric(labels: Labels, probabilities: Array) -> float:
        rows, hard_labels = labels.expand_soft_labels()
        return function(hard_labels.target, probabilities[rows], hard_labels.weights)

    return Metric(name, compute_metric, _CLASSIFICATION, **attributes)


def _make_regression_metric(name: str, function: Callable[[Array, Array, Weights], float], **attributes: Any) -> Metric:
    """Wrap a function of point predictions. A distribution is reduced to its mean."""

    def compute_metric(labels: Labels, predictions: Array) -> float:
        y_pred = mixtures.shift_means(mixtures.compute_mean(predictions), labels.baseline)[:, 0]
        return function(labels.restore_baseline().target, y_pred, labels.weights)

    return Metric(name, compute_metric, _REGRESSION, **attributes)


def _take_true_class(y_true: Array, probabilities: Array) -> Array:
    return probabilities.ravel().take(np.arange(0, probabilities.size, probabilities.shape[1]) + y_true)


def compute_cross_entropies(labels: Labels, probabilities: Array) -> Array:
    if labels.probabilities is None:
        return -np.log(np.maximum(_take_true_class(labels.target, probabilities), MIN_PROBABILITY))
    return -np.einsum("ij,ij->i", labels.probabilities, np.log(np.maximum(probabilities, MIN_PROBABILITY)))


def _compute_kl_divergences(labels: Labels, probabilities: Array) -> Array:
    return compute_cross_entropies(labels, probabilities) - labels.entropies


def _compute_brier(y_true: Array, probabilities: Array, weights: Weights) -> float:
    squared_norms = np.einsum("ij,ij->i", probabilities, probabilities)
    squared_errors = squared_norms - 2 * _take_true_class(y_true, probabilities) + 1
    return compute_weighted_mean(squared_errors, weights) / (2 if probabilities.shape[1] == 2 else 1)


def compute_cumulative_positives(is_positive: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted true and false positives at each distinct threshold, in descending order of `scores`."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    true_positives = (weights * is_positive)[order].cumsum()[ends]
    return true_positives, weights[order].cumsum()[ends] - true_positives


def _average_one_vs_rest(function: _RankingFunction) -> Callable[[Array, Array, Weights], float]:
    """Turn a function of one class's indicators, scores and weights into a macro-averaged one-vs-rest metric."""

    def compute_metric(y_true: Array, probabilities: Array, weights: Weights) -> float:
        present_classes = np.flatnonzero(np.bincount(y_true))
        if len(present_classes) < 2:
            return np.nan
        classes = [1] if probabilities.shape[1] == 2 else present_classes
        return float(np.mean([function(y_true == index, probabilities[:, index], weights) for index in classes]))

    return compute_metric


@_average_one_vs_rest
def _compute_roc_auc(is_positive: Array, scores: Array, weights: Weights) -> float:
    if weights is not None:
        true_positives, false_positives = compute_cumulative_positives(is_positive, scores, weights)
        area = np.trapezoid(np.append(0, true_positives), np.append(0, false_positives))
        return area / (true_positives[-1] * false_positives[-1])
    # The Mann-Whitney statistic. NumPy sorts values several times faster than it finds their order.
    positives, ordered = np.sort(scores.compress(is_positive)), np.sort(scores)
    double_rank_sum = ordered.searchsorted(positives, "left").sum() + ordered.searchsorted(positives, "right").sum()
    return (double_rank_sum - len(positives) ** 2) / (2 * len(positives) * (len(scores) - len(positives)))


@_average_one_vs_rest
def _compute_average_precision(is_positive: Array, scores: Array, weights: Weights) -> float:
    weights = np.ones(len(scores)) if weights is None else weights
    true_positives, false_positives = compute_cumulative_positives(is_positive, scores, weights)
    increments = np.diff(true_positives, prepend=0)
    return (increments * true_positives / (true_positives + false_positives)).sum() / true_positives[-1]


def _compute_accuracy(y_true: Array, probabilities: Array, weights: Weights) -> float:
    return compute_weighted_mean(probabilities.argmax(1) == y_true, weights)


def _compute_error_rate(y_true: Array, probabilities: Array, weights: Weights) -> float:
    return 1 - _compute_accuracy(y_true, probabilities, weights)


def _compute_cost(costs: Array, y_true: Array, probabilities: Array, weights: Weights) -> float:
    """Return the mean misclassification cost of the decisions that minimize the expected cost."""
    return compute_weighted_mean(((probabilities * costs).argmax(1) != y_true) * costs[y_true], weights)


def _sum_class_weights(y_true: Array, probabilities: Array, weights: Weights) -> tuple[Array, Array, Array]:
    """Return the total weight of each class's correct, actual and predicted rows."""
    y_pred, class_count = probabilities.argmax(1), probabilities.shape[1]
    correct = (y_pred == y_true) * (1.0 if weights is None else weights)
    return (
        np.bincount(y_true, correct, class_count),
        np.bincount(y_true, weights, class_count),
        np.bincount(y_pred, weights, class_count),
    )


def _compute_balanced_accuracy(y_true: Array, probabilities: Array, weights: Weights) -> float:
    correct, actual, _ = _sum_class_weights(y_true, probabilities, weights)
    return np.nanmean(correct / actual)


def _compute_f1(y_true: Array, probabilities: Array, weights: Weights) -> float:
    correct, actual, predicted = _sum_class_weights(y_true, probabilities, weights)
    scores = 2 * correct / (actual + predicted)
    return scores[1] if len(scores) == 2 else np.nanmean(scores)


def _compute_mse(y_true: Array, y_pred: Array, weights: Weights) -> float:
    return compute_weighted_mean(np.square(y_pred - y_true), weights)


def _compute_rmse(y_true: Array, y_pred: Array, weights: Weights) -> float:
    return np.sqrt(_compute_mse(y_true, y_pred, weights))


def _compute_mae(y_true: Array, y_pred: Array, weights: Weights) -> float:
    return compute_weighted_mean(np.abs(y_pred - y_true), weights)


def _compute_r2(y_true: Array, y_pred: Array, weights: Weights) -> float:
    variance = compute_weighted_mean(np.square(y_true - compute_weighted_mean(y_true, weights)), weights)
    return 1 - _compute_mse(y_true, y_pred, weights) / variance if variance else np.nan


def _compute_negative_log_likelihoods(labels: Labels, predictions: Array) -> Array:
    points, point_weights = labels.to_quadrature()
    return -np.stack([mixtures.compute_log_density(predictions, point) for point in points.T], 1) @ point_weights


def _compute_row_crps(labels: Labels, predictions: Array) -> Array:
    return mixtures.compute_crps(predictions, labels.target, labels.errors)


def _compute_perplexity(labels: Labels, predictions: Array) -> float:
    return np.exp(min(METRICS["nll"].function(labels, predictions), MAX_EXPONENT))


_UNIT_INTERVAL_SCORE: dict[str, Any] = {"higher_is_better": True, "bounds": (0, 1)}
METRICS = {
    metric.name: metric
    for metric in [
        _make_row_metric("log_loss", compute_cross_entropies, _CLASSIFICATION),
        _make_row_metric("kl", _compute_kl_divergences, _CLASSIFICATION),
        _make_classification_metric("brier", _compute_brier),
        _make_classification_metric("roc_auc", _compute_roc_auc, **_UNIT_INTERVAL_SCORE),
        _make_classification_metric("average_precision", _compute_average_precision, **_UNIT_INTERVAL_SCORE),
        _make_classification_metric("accuracy", _compute_accuracy, uses_decisions=True, **_UNIT_INTERVAL_SCORE),
        _make_classification_metric("error_rate", _compute_error_rate, uses_decisions=True, bounds=(0, 1)),
        _make_classification_metric(
            "balanced_accuracy", _compute_balanced_accuracy, uses_decisions=True, **_UNIT_INTERVAL_SCORE
        ),
        _make_classification_metric("f1", _compute_f1, uses_decisions=True, **_UNIT_INTERVAL_SCORE),
        _make_regression_metric("rmse", _compute_rmse, unit_exponent=1),
        _make_regression_metric("mse", _compute_mse, unit_exponent=2),
        _make_regression_metric("mae", _compute_mae, unit_exponent=1),
        _make_regression_metric("r2", _compute_r2, higher_is_better=True, bounds=(-np.inf, 1)),
        _make_row_metric("nll", _compute_negative_log_likelihoods, _REGRESSION, bounds=(-np.inf, np.inf)),
        _make_row_metric("crps", _compute_row_crps, _REGRESSION, unit_exponent=1),
    ]
}
_PERPLEXITY = Metric("perplexity", _compute_perplexity, _REGRESSION)


def get_task_metrics(task: Task) -> dict[str, Metric]:
    """Return the built-in metrics that apply to `task`, by name."""
    is_excluded = {"kl": not task.soft_labels, "nll": not task.has_distribution, "crps": not task.has_distribution}
    applicable = {
        name: metric for name, metric in METRICS.items() if task.kind in metric.task_kinds and not is_excluded.get(name)
    }
    if task.kind == "binary" and task.positive_index == 0:
        applicable |= {name: _swap_classes(applicable[name]) for name in ("f1", "average_precision")}
    if task.costs:
        applicable["cost"] = _make_classification_metric(
            "cost", partial(_compute_cost, np.array(task.costs)), uses_decisions=True
        )
    return applicable


def _swap_classes(metric: Metric) -> Metric:
    """Return `metric` with the first of two classes as the positive one."""

    def compute_swapped(labels: Labels, probabilities: Array) -> float:
        soft_labels = None if labels.probabilities is None else labels.probabilities[:, ::-1]
        return metric.function(
            replace(labels, target=1 - labels.target, probabilities=soft_labels), probabilities[:, ::-1]
        )

    return replace(metric, function=compute_swapped)


def get_likelihood_metric(task: Task) -> Metric:
    """Return the training objective of every family, in a form with minimum 0, so that loss ratios are meaningful."""
    if task.is_regression:
        return _PERPLEXITY if task.has_distribution else METRICS["rmse"]
    return METRICS["kl" if task.soft_labels else "log_loss"]


def resolve_metric(
    choice: str | Callable[..., float] | None, task: Task, higher_is_better: bool = False, class_index: int = 1
) -> Metric:
    """Return the metric that the `metric` option selects.

    Args:
        choice: A built-in name, a function `(y_true, y_pred, sample_weight=...)`, or None for the task's default.
        task: The task to score.
        higher_is_better: The direction of a function. Built-in metrics ignore it.
        class_index: In a binary task, the class whose probabilities a function receives. scikit-learn's metrics
            expect the last class.

    Raises:
        InputError: If `choice` is not the name of a metric that applies to `task`.
    """
    applicable = get_task_metrics(task)
    if choice is None:
        return next(applicable[name] for name in ("cost", "nll", "rmse", "log_loss") if name in applicable)
    if callable(choice):
        return _from_callable(choice, task, higher_is_better, class_index)
    if (name := normalize_metric_name(choice)) not in applicable:
        required_options = {} if task.is_regression else {"kl": "soft_labels", "cost": "error_cost"}
        reason = (
            f"needs {format_option(required_options[name])}"
            if name in required_options
            else f"does not suit a {task.kind} task"
        )
        names = dict.fromkeys([*applicable, *(("nll", "crps") if task.is_regression else ())])
        raise InputError(f"{format_option('metric', choice)} {reason}. Choose from {', '.join(names)}.")
    return applicable[name]


def _from_callable(function: Callable[..., float], task: Task, higher_is_better: bool, class_index: int) -> Metric:
    classes = np.array(task.classes)

    def compute_metric(labels: Labels, predictions: Array) -> float:
        keywords = {} if labels.weights is None else {"sample_weight": labels.weights}
        if task.is_regression:
            y_pred = mixtures.shift_means(mixtures.compute_mean(predictions), labels.baseline)[:, 0]
            return function(task.to_target_units(labels.restore_baseline().target), task.to_output(y_pred), **keywords)
        columns: Any = class_index if task.kind == "binary" else slice(None)
        y_true = classes[labels.target] if labels.probabilities is None else labels.probabilities[:, columns]
        return function(y_true, predictions[:, columns], **keywords)

    name = getattr(function, "__name__", "").strip("<>") or "custom"
    return Metric(name, compute_metric, (task.kind,), higher_is_better, bounds=(-np.inf, np.inf), is_custom=True)
