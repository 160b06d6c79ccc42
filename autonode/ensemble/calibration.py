"""Fit temperature scaling and decision thresholds on out-of-fold probabilities, and measure calibration."""

from dataclasses import dataclass, replace

import numpy as np

from autonode.data.table import Labels
from autonode.data.task import Task, softmax
from autonode.ensemble.weights import subsample_rows
from autonode.stats.metrics import MIN_PROBABILITY, Metric, compute_cross_entropies, compute_weighted_mean
from autonode.support.serialization import Serializer

# A change is kept if it lowers the loss by this many standard errors. A threshold is the best of many, so needs more.
_MIN_TEMPERATURE_Z_SCORE, _MIN_THRESHOLD_Z_SCORE = 1.4, 2.5
_WEIGHT_FACTORS = np.exp(np.linspace(-1.5, 1.5, 13))
_LOG_TEMPERATURE_STEPS = (0.4, 0.2, 0.1, 0.05, 0.025)
_INVERSE_TEMPERATURE_BOUNDS = (0.2, 100.0)
_MAX_ITERATIONS = 20
_MAX_TUNED_CLASS_COUNT = 10
_BIN_COUNT = 10


@dataclass(frozen=True)
class Calibration:
    """Post-processing of class probabilities, shape (row_count, class_count). The default is the identity."""

    temperature: float = 1.0
    class_weights: list[float] | None = None  # the predicted class is the argmax of the probabilities times these
    class_biases: list[float] | None = None  # added to the log probabilities after the temperature

    def apply(self, predictions: np.ndarray) -> np.ndarray:
        """Return the probabilities after the temperature and the biases."""
        if self.temperature == 1 and not self.class_biases:
            return predictions
        clipped = np.maximum(predictions, MIN_PROBABILITY**2)
        if self.class_biases:
            return softmax(np.log(clipped) / self.temperature + self.class_biases)
        powers = clipped ** np.float32(1 / self.temperature)
        return powers / powers.sum(1, keepdims=True)

    def apply_class_weights(self, probabilities: np.ndarray) -> np.ndarray:
        """Return decision scores, whose argmax is the predicted class."""
        return probabilities if self.class_weights is None else probabilities * np.array(self.class_weights, np.float32)

    def prepare_for_metric(self, probabilities: np.ndarray, metric: Metric, task: Task) -> np.ndarray:
        """Return the input of `metric`: decision scores if it scores decisions, and otherwise `probabilities`."""
        if metric.is_builtin("cost"):  # it multiplies by the costs itself, to score a fit that has no thresholds yet
            return self.apply_class_weights(probabilities) / np.array(task.costs)
        return self.apply_class_weights(probabilities) if metric.uses_decisions else probabilities


CALIBRATION_SERIALIZER = Serializer(Calibration, "temperature", "class_weights", "class_biases")


def fit_calibration(
    predictions: np.ndarray, rows: np.ndarray, labels: Labels, metric: Metric, task: Task
) -> Calibration:
    """Fit a temperature and, for a decision metric or error costs, class weights. A regression gets the identity.

    Args:
        predictions: Out-of-fold probabilities, shape (row_count, class_count).
        rows: Indices of the rows to fit on.
        labels: Labels of all `row_count` rows.
        metric: The metric that the class weights optimize.
        task: The prediction task.
    """
    if task.is_regression:
        return Calibration()
    rows = subsample_rows(rows, predictions.shape[1])
    probabilities, labels = predictions.take(rows, 0), labels.take(rows)
    priors = (labels.compute_class_totals(len(task.classes)) + 0.5) / len(labels)
    if metric.is_proper_scoring_rule:
        calibration = Calibration(_fit_temperature(probabilities, labels))
    else:  # early stopping on a rank or decision metric can leave the probabilities close to the priors
        calibration = _fit_temperature_and_biases(probabilities, labels)
    if not (task.costs or metric.uses_decisions):
        return calibration
    probabilities = calibration.apply(probabilities)
    if task.costs:
        weights = _tune_weights_for_cost(probabilities, labels, np.array(task.costs))
    elif metric.is_builtin("f1"):
        weights = _tune_weights_for_f1(probabilities, labels, priors, metric, task.positive_index)
    else:
        costs = 1 / priors if metric.is_builtin("balanced_accuracy") else np.ones(len(priors))
        weights = _tune_weights_for_cost(probabilities, labels, costs)
    return replace(calibration, class_weights=weights.tolist() if np.ptp(weights) else None)


def _is_significant(loss_reductions: np.ndarray, weights: np.ndarray | None, min_z_score: float) -> bool:
    weighted = loss_reductions if weights is None else loss_reductions * weights
    return bool(weighted.sum() > min_z_score * np.linalg.norm(weighted))


def _fit_temperature(probabilities: np.ndarray, labels: Labels) -> float:
    def compute_losses(log_temperature: float) -> np.ndarray:
        return compute_cross_entropies(labels, Calibration(float(np.exp(log_temperature))).apply(probabilities))

    uncalibrated_losses = compute_losses(0)
    best, best_loss = 0.0, compute_weighted_mean(uncalibrated_losses, labels.weights)
    for step in _LOG_TEMPERATURE_STEPS:
        neighbors = (best - step, best + step)
        candidates = [(compute_weighted_mean(compute_losses(each), labels.weights), each) for each in neighbors]
        best_loss, best = min((best_loss, best), *candidates)
    if _is_significant(uncalibrated_losses - compute_losses(best), labels.weights, _MIN_TEMPERATURE_Z_SCORE):
        return float(np.exp(best))
    return 1.0


def _fit_temperature_and_biases(probabilities: np.ndarray, labels: Labels) -> Calibration:
    """Fit Platt scaling for any number of classes, with a standard normal prior on each bias."""
    from scipy.optimize import minimize  # a slow import, which prediction never needs

    # Class-major, shape (class_count, row_count), because NumPy reduces a short last axis slowly.
    logits = np.log(np.maximum(probabilities.T, MIN_PROBABILITY**2), dtype=np.float64, order="C")
    soft_labels = labels.probabilities
    targets = np.arange(len(logits))[:, None] == labels.target if soft_labels is None else soft_labels.T
    weights = np.ones(len(labels)) if labels.weights is None else labels.weights
    means = logits.mean(1)
    standardized = logits - means[:, None]
    scale = standardized.std() + 1e-9
    standardized /= scale  # so that the slope and the biases are equally conditioned

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, biases = parameters[0], parameters[1:]
        scores = slope * standardized + (means + biases)[:, None]
        scores -= scores.max(0)
        totals = (odds := np.exp(scores)).sum(0)
        loss = (np.log(totals) - (scores * targets).sum(0)) @ weights + biases @ biases / 2
        residuals = (odds / totals - targets) * weights
        gradient = np.append(np.vdot(residuals, standardized), residuals.sum(1) + biases)
        return loss / len(labels), gradient / len(labels)

    solution = minimize(
        compute_loss_and_gradient,
        np.append(scale, np.zeros(len(logits))),
        jac=True,
        bounds=[tuple(scale * bound for bound in _INVERSE_TEMPERATURE_BOUNDS), *[(None, None)] * len(logits)],
        tol=1e-5,
        options={"maxiter": _MAX_ITERATIONS},
    ).x
    slope, biases = solution[0], solution[1:]
    fitted = Calibration(float(scale / slope), class_biases=(means * (1 - slope / scale) + biases).tolist())
    calibrated_losses = compute_cross_entropies(labels, fitted.apply(probabilities))
    loss_reductions = compute_cross_entropies(labels, probabilities) - calibrated_losses
    return fitted if _is_significant(loss_reductions, labels.weights, _MIN_TEMPERATURE_Z_SCORE) else Calibration()


def _tune_weights_for_cost(probabilities: np.ndarray, labels: Labels, costs: np.ndarray) -> np.ndarray:
    """Start from the Bayes rule, which weights each class by its cost, and keep only significant changes."""
    rows, hard_labels = labels.expand_soft_labels()
    probabilities, target = probabilities[rows], hard_labels.target

    def compute_row_costs(weights: np.ndarray) -> np.ndarray:
        return ((probabilities * weights).argmax(1) != target) * costs[target]

    weights = costs.astype(float)
    for class_index in [1] if len(costs) == 2 else np.argsort(-np.bincount(target))[:_MAX_TUNED_CLASS_COUNT]:
        candidates = (weights * np.where(np.arange(len(costs)) == class_index, factor, 1) for factor in _WEIGHT_FACTORS)
        best = min(candidates, key=lambda each: compute_weighted_mean(compute_row_costs(each), hard_labels.weights))
        cost_reductions = compute_row_costs(weights) - compute_row_costs(best)
        if _is_significant(cost_reductions, hard_labels.weights, _MIN_THRESHOLD_Z_SCORE):
            weights = best
    return weights


def _tune_weights_for_f1(
    probabilities: np.ndarray, labels: Labels, priors: np.ndarray, metric: Metric, positive_index: int
) -> np.ndarray:
    if len(priors) == 2:  # the optimal threshold for F1 is at most 0.5
        thresholds = [*np.linspace(0.5, 0.02, 25), *np.geomspace(0.015, 0.001, 6)]
        candidates = [np.where(np.arange(2) == positive_index, 1 - threshold, threshold) for threshold in thresholds]
    else:
        candidates = [priors**-power for power in np.linspace(0, 1, 11)]
    return min(candidates, key=lambda weights: metric.compute_loss(labels, probabilities * weights))


def compute_reliability_curve(labels: Labels, probabilities: np.ndarray, positive_index: int = 1) -> np.ndarray:
    """Bin the probability of the positive class by quantile. With more than two classes, use the most probable one.

    Returns:
        Each bin's mean predicted probability, observed frequency and fraction of the rows, shape (bin_count, 3).
    """
    rows = np.arange(len(labels))
    classes = np.full_like(rows, positive_index) if probabilities.shape[1] == 2 else probabilities.argmax(1)
    predicted = probabilities[rows, classes]
    observed = labels.target == classes if labels.probabilities is None else labels.probabilities[rows, classes]
    weights = np.ones(len(rows)) if labels.weights is None else labels.weights
    bins = np.searchsorted(np.quantile(predicted, np.arange(1, _BIN_COUNT) / _BIN_COUNT), predicted)
    sums = np.stack([np.bincount(bins, weights * each) for each in (predicted, observed, 1)], 1)
    sums = sums[sums[:, 2] > 0]
    return np.column_stack([sums[:, :2] / sums[:, 2:], sums[:, 2] / weights.sum()])


def compute_calibration_error(labels: Labels, probabilities: np.ndarray, positive_index: int = 1) -> float:
    """Return the expected calibration error over the bins of `compute_reliability_curve`."""
    predicted, observed, row_fractions = compute_reliability_curve(labels, probabilities, positive_index).T
    return float(np.abs(predicted - observed) @ row_fractions)
