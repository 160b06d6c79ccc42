"""Assemble the out-of-fold predictions of trials, and score them all on the same rows."""

import numpy as np

from autonode.data.folds import SCREENING_FOLD
from autonode.data.table import LabeledTable
from autonode.ensemble.weights import average_predictions, compute_constant_prediction
from autonode.stats.confidence_intervals import compute_margin_of_error, estimate_margins
from autonode.tuning.context import RunContext
from autonode.tuning.trial import Trial

_CLEAR_IMPROVEMENT_MARGINS = 3.0  # an improvement over the constant predictor that is clearly not noise
_RECENT_DAY_COUNT = 7
_RECENT_TIME_QUANTILE = 0.95


class OutOfFoldScorer:
    """Score predictions for the validated rows. A trial of None is the constant predictor.

    Attributes:
        row_indices: The dataset rows that some fold validates. Out-of-fold arrays have one row for each.
        fold_ids: The validation fold of each of those rows.
        labels: Their labels.
        scored_folds: All folds but the screening fold or, if `is_partial`, only the screening fold.
        scored_labels: The labels of those folds, concatenated in fold order.
    """

    def __init__(self, run: RunContext, is_partial: bool) -> None:
        self._run, self._task, self._folds = run, run.dataset.task, run.dataset.folds
        self._validated_folds = [SCREENING_FOLD] if is_partial else list(range(self._folds.fold_count))
        self.row_indices = np.flatnonzero(np.isin(self._folds.fold_ids, self._validated_folds))
        self.fold_ids = self._folds.fold_ids[self.row_indices]
        labels = run.dataset.rows.labels.take(self.row_indices)
        self._baseline, self.labels = labels.baseline, labels.restore_baseline()
        self._all_labels = run.dataset.rows.labels.restore_baseline()
        self.scored_folds = [fold for fold in self._validated_folds if fold != SCREENING_FOLD] or [SCREENING_FOLD]
        self._scored_positions = np.concatenate([np.flatnonzero(self.fold_ids == fold) for fold in self.scored_folds])
        self.scored_labels = self.labels.take(self._scored_positions)
        self._prediction_cache: dict[int | None, np.ndarray] = {}

    def get_predictions(self, trial: Trial | None) -> np.ndarray:
        """Return out-of-fold predictions for `row_indices`, averaged over the trial's completed repeats."""
        if (number := trial.number if trial else None) not in self._prediction_cache:
            repeat_count = max(trial.count_completed_repeats(self._folds.fits_per_repeat), 1) if trial else 1
            repeats = ((1 / repeat_count, self._load_repeat(trial, repeat)) for repeat in range(repeat_count))
            mean = average_predictions(repeats, self._task)
            self._prediction_cache[number] = self._task.postprocess_predictions(mean, self._baseline if trial else None)
        return self._prediction_cache[number]

    def compute_trial_loss(self, trial: Trial | None) -> float:
        return self._run.metric.compute_loss(self.scored_labels, self.get_predictions(trial)[self._scored_positions])

    def compute_paired_margin(self, predictions: np.ndarray, other_predictions: np.ndarray) -> float:
        """Return the 95% margin of error of the difference in loss. Both arrays are for the scored rows."""
        return compute_margin_of_error(self._run.metric, self.scored_labels, predictions, other_predictions)

    def compute_loss_and_margins(self, predictions: np.ndarray) -> tuple[float, tuple[float, float]]:
        """Return the loss of `predictions` for the scored rows, and its 95% margins below and above.

        Each fold's rows train the other folds' models. That doubles the variance of the score of a model that fits
        only noise, and the effect decays as the model's improvement over the constant predictor grows.
        """
        loss = self._run.metric.compute_loss(self.scored_labels, predictions)
        below, above = estimate_margins(self._run.metric, self.scored_labels, predictions)
        if len(self.scored_folds) == 1 or not 0 < below < np.inf:
            return loss, (below, above)
        improvement = np.fmax(self.compute_trial_loss(None) - loss, 0) / (_CLEAR_IMPROVEMENT_MARGINS * below)
        inflation = float(np.sqrt(1 + 1 / (1 + improvement**4)))
        return loss, (inflation * below, inflation * above)

    def compute_naive_forecast(self, times: np.ndarray) -> np.ndarray:
        """Predict each scored window from the mean of the week before it or, without dates, of the latest rows."""
        is_in_days = self._run.dataset.schema.get_roles().get(self._folds.time_column or "") == "date"
        blocks = []
        for key in map(self._folds.get_fit_key, self.scored_folds):
            train_indices = self._folds.get_train_indices(key)
            train_times = times[train_indices]
            if is_in_days:
                is_recent = train_times > train_times.max() - _RECENT_DAY_COUNT
            else:
                is_recent = train_times >= np.quantile(train_times, _RECENT_TIME_QUANTILE)
            forecast = compute_constant_prediction(self._all_labels.take(train_indices[is_recent]), self._task)
            blocks.append(np.tile(forecast, (len(self._folds.get_validation_indices(key)), 1)))
        return np.concatenate(blocks)

    def take_rows(self, indices: np.ndarray) -> LabeledTable:
        """Return the dataset rows at `indices`, with the baseline restored to their labels."""
        return LabeledTable(self._run.dataset.rows.table.take(indices), self._all_labels.take(indices))

    def _load_repeat(self, trial: Trial | None, repeat: int) -> np.ndarray:
        predictions = None
        for fold in self._validated_folds:
            key = self._folds.get_fit_key(fold, repeat)
            if trial:
                block = self._run.storage.load_predictions(trial, key.number)
            else:
                block = compute_constant_prediction(
                    self._all_labels.take(self._folds.get_train_indices(key)), self._task
                )
            if predictions is None:
                predictions = np.empty((len(self.row_indices), block.shape[-1]), np.float32)
            predictions[np.searchsorted(self.row_indices, self._folds.get_validation_indices(key))] = block
        assert predictions is not None
        return predictions
