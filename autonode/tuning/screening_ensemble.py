"""The provisional ensemble that guides a search. It uses the screening fold only."""

from collections.abc import Sequence

import numpy as np

from autonode.data.folds import SCREENING_KEY
from autonode.ensemble.weights import (
    average_predictions,
    compute_constant_prediction,
    compute_search_loss,
    select_weights,
)
from autonode.stats.confidence_intervals import compute_margin_of_error
from autonode.tuning.context import RunContext
from autonode.tuning.trial import Trial


class ScreeningEnsemble:
    """A weighted average of trials' predictions for the screening fold. It starts as the constant predictor."""

    def __init__(self, run: RunContext) -> None:
        self.weights: dict[int, float] = {}  # by trial number
        self._task, self._metric, self._storage = run.dataset.task, run.metric, run.storage
        labels, folds = run.dataset.rows.labels, run.dataset.folds
        self._labels = labels.take(folds.get_validation_indices(SCREENING_KEY))
        self.row_count = len(self._labels)
        constant = compute_constant_prediction(labels.take(folds.get_train_indices(SCREENING_KEY)), self._task)
        self._predictions = np.tile(constant, (len(self._labels), 1))
        self.loss = self._constant_loss = self._compute_loss(self._predictions)
        # With soft labels, cross-entropy is mostly the labels' own entropy, which no model can reduce.
        self._min_loss = self._labels.entropy if run.metric.is_builtin("log_loss") else 0
        self._extended_loss_cache: dict[tuple[int, tuple[float, ...]], float] = {}

    def update_members(self, members: Sequence[Trial]) -> None:
        """Select weights for `members`, unless it is empty or has not changed."""
        if not members or self.weights.keys() == {trial.number for trial in members}:
            return
        predictions = [self._load_predictions(trial) for trial in members]
        weights = select_weights(predictions, np.arange(len(self._labels)), self._labels, self._metric, self._task)
        self.weights = {trial.number: float(weight) for trial, weight in zip(members, weights, strict=True)}
        self._predictions = average_predictions(zip(weights, predictions, strict=True), self._task)
        self.loss = self._compute_loss(self._predictions)
        self._extended_loss_cache.clear()

    def compute_gain(self, trial: Trial, trial_weights: tuple[float, ...], unit: float, loss_fraction: float) -> float:
        """Return the reduction in loss from adding `trial` at the best of `trial_weights`.

        The result is in multiples of `unit` times a reference: the ensemble's improvement over the constant
        predictor or, if that is larger, `loss_fraction` of its reducible loss.
        """
        if (key := (trial.number, trial_weights)) not in self._extended_loss_cache:
            added = self._load_predictions(trial)
            self._extended_loss_cache[key] = min(
                self._compute_loss(average_predictions([(1 - weight, self._predictions), (weight, added)], self._task))
                for weight in trial_weights
            )
        reference = max(abs(self._constant_loss - self.loss), abs(self.loss - self._min_loss) * loss_fraction, 1e-12)
        return (self.loss - self._extended_loss_cache[key]) / (reference * unit)

    def is_outperformed_by(self, trial: Trial) -> bool:
        """Return whether `trial` alone is better than the ensemble, beyond the 95% interval of their difference."""
        predictions, metric, labels = self._load_predictions(trial), self._metric, self._labels
        difference = metric.compute_loss(labels, self._predictions) - metric.compute_loss(labels, predictions)
        return difference > compute_margin_of_error(metric, labels, predictions, self._predictions)

    def _load_predictions(self, trial: Trial) -> np.ndarray:
        return self._storage.load_predictions(trial, SCREENING_KEY.number)

    def _compute_loss(self, predictions: np.ndarray) -> float:
        return compute_search_loss(self._metric, self._task, self._labels, predictions)
