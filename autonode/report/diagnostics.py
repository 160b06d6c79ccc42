"""Out-of-fold diagnostics of the ensemble, as JSON data for the report's charts."""

import numpy as np

from autonode.data.table import Labels
from autonode.ensemble.calibration import compute_calibration_error, compute_reliability_curve
from autonode.model.evaluation import COVERAGE_LEVEL
from autonode.report.importance import compute_permutation_importance
from autonode.report.summary_types import CalibrationSummary, Diagnostics
from autonode.stats.metrics import METRICS, compute_cumulative_positives
from autonode.support import mixtures
from autonode.tuning.context import RunContext
from autonode.tuning.policies.finalization_time import get_importance_time_budget
from autonode.tuning.selection import Selection

_MAX_CLASS_COUNT = 12
_MAX_RESIDUAL_COUNT = 400
_ROC_POINT_COUNT = 80
_MAX_COVERAGE_BIN_COUNT = 10
_MIN_ROWS_PER_COVERAGE_BIN = 50


def describe_calibration(run: RunContext, selection: Selection) -> CalibrationSummary | None:
    """Return the ensemble's calibration with its scores before and after, or None for a regression."""
    ensemble, labels, task = selection.ensemble, selection.labels, run.dataset.task
    if task.is_regression:
        return None

    def compute_scores(probabilities: np.ndarray) -> dict[str, float]:
        scores = {name: METRICS[name].compute_loss(labels, probabilities) for name in ("log_loss", "brier")}
        return scores | {"calibration_error": compute_calibration_error(labels, probabilities, task.positive_index)}

    weights = ensemble.model.calibration.class_weights
    threshold = (weights[1 - task.positive_index] / sum(weights) if weights else 0.5) if task.kind == "binary" else None
    return {
        "temperature": ensemble.model.calibration.temperature,
        "threshold": threshold,
        "class_weights": weights,
        "before": compute_scores(ensemble.uncalibrated),
        "after": compute_scores(ensemble.calibrated),
    }


def compute_diagnostics(run: RunContext, selection: Selection) -> Diagnostics:
    diagnose = _diagnose_regression if run.dataset.task.is_regression else _diagnose_classification
    diagnostics = diagnose(run, selection)
    time_budget = get_importance_time_budget(run.clock.budget)
    diagnostics["importance"] = compute_permutation_importance(*selection.held_out, run.metric, time_budget)
    return diagnostics


def _diagnose_classification(run: RunContext, selection: Selection) -> Diagnostics:
    ensemble, task = selection.ensemble, run.dataset.task
    rows, labels = selection.labels.expand_soft_labels()
    weights = np.ones(len(labels)) if labels.weights is None else labels.weights
    totals = labels.compute_class_totals(len(task.classes))
    top_classes = np.sort(np.argsort(-totals, kind="stable")[:_MAX_CLASS_COUNT])
    names = [str(task.classes[index]) for index in top_classes] + ["(others)"] * (len(top_classes) < len(task.classes))
    matrix_indices = np.full(len(task.classes), len(top_classes))  # the other classes map to a last row and column
    matrix_indices[top_classes] = np.arange(len(top_classes))
    confusion, predicted = np.zeros((len(names), len(names))), ensemble.decision_scores[rows].argmax(1)
    np.add.at(confusion, (matrix_indices[labels.target], matrix_indices[predicted]), weights)
    return {
        "reliability": {
            stage: compute_reliability_curve(selection.labels, probabilities, task.positive_index)[:, :2].T.tolist()
            for stage, probabilities in (("before", ensemble.uncalibrated), ("after", ensemble.calibrated))
        },
        "confusion": {"classes": names, "counts": confusion.tolist()},
        "roc": {
            str(task.classes[index]): _compute_roc_curve(labels, index, ensemble.calibrated[rows, index], weights)
            for index in ([task.positive_index] if len(task.classes) == 2 else top_classes)
            if 0 < totals[index] < totals.sum()
        },
    }


def _compute_roc_curve(labels: Labels, class_index: int, scores: np.ndarray, weights: np.ndarray) -> list[list[float]]:
    """Return the one-vs-rest false and true positive rates, at points that are evenly spaced along the curve."""
    counts = np.pad(compute_cumulative_positives(labels.target == class_index, scores, weights), ((0, 0), (1, 0)))
    rates = counts / np.maximum(counts[:, -1:], 1e-300)
    indices = np.searchsorted(rates.sum(0), np.linspace(0, 2, _ROC_POINT_COUNT)).clip(max=rates.shape[1] - 1)
    return rates[::-1, np.unique(indices)].round(4).tolist()


def _diagnose_regression(run: RunContext, selection: Selection) -> Diagnostics:
    task, labels = run.dataset.task, selection.labels
    sample = np.argsort(labels.group_ids, kind="stable")[:: -(-len(labels) // _MAX_RESIDUAL_COUNT)]
    sample_predictions = mixtures.compute_mean(selection.ensemble.calibrated[sample])[:, 0]
    intervals = selection.ensemble.model.intervals
    assert selection.conformal_residuals is not None and intervals is not None
    predictions, scores = selection.conformal_residuals
    low, high = np.quantile(intervals.scores, [(1 - COVERAGE_LEVEL) / 2, (1 + COVERAGE_LEVEL) / 2])
    bin_count = min(max(len(predictions) // _MIN_ROWS_PER_COVERAGE_BIN, 1), _MAX_COVERAGE_BIN_COUNT)
    bins = np.array_split(np.argsort(predictions), bin_count)
    return {
        "residuals": [
            task.to_target_units(sample_predictions).tolist(),
            ((labels.target[sample] - sample_predictions) * task.scale).tolist(),
        ],
        "coverage": {
            "level": COVERAGE_LEVEL,
            "predictions": task.to_target_units(np.array([np.median(predictions[rows]) for rows in bins])).tolist(),
            "shares": [float(np.mean((low <= scores[rows]) & (scores[rows] <= high))) for rows in bins],
        },
    }
