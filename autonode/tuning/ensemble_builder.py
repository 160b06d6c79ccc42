"""Fit the weights, the calibration and the intervals of an ensemble, and score it by cross-fitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autonode.data.table import LabeledTable
from autonode.ensemble.calibration import Calibration, fit_calibration
from autonode.ensemble.intervals import ConformalIntervals, SpreadModel
from autonode.ensemble.weights import average_predictions, concatenate_predictions, select_weights, subsample_rows
from autonode.model.predictor import Model
from autonode.support import mixtures
from autonode.tuning.context import RunContext
from autonode.tuning.model_builder import ModelBuilder
from autonode.tuning.out_of_fold import OutOfFoldScorer
from autonode.tuning.trial import Trial


@dataclass(frozen=True)
class LeaderboardEntry:
    """A model and its cross-fitted predictions for the scored rows."""

    name: str  # "ensemble", "constant", "naive" or a family
    model: Model
    members: list[tuple[float, Trial]]  # (weight, trial)
    uncalibrated: np.ndarray
    calibrated: np.ndarray
    decision_scores: np.ndarray  # their argmax is the predicted class
    predictions: np.ndarray  # in the form that the metric takes
    loss: float
    margins: tuple[float, float]  # of the 95% interval, below and above the loss


@dataclass(frozen=True)
class _CandidatePool:
    """The arguments of `select_weights` that have an item for each candidate."""

    predictions: list[np.ndarray]
    sizes: np.ndarray
    latency_fractions: np.ndarray | None


class EnsembleBuilder:
    """Build leaderboard entries from trials. A trial of None is the constant predictor.

    Attributes:
        conformal_residuals: For a regression, the first entry's out-of-fold predictions and their conformal scores.
    """

    def __init__(self, run: RunContext, scorer: OutOfFoldScorer, model_builder: ModelBuilder) -> None:
        self._dataset, self._metric, self._task = run.dataset, run.metric, run.dataset.task
        self._scorer, self._model_builder = scorer, model_builder
        self._spread_model: SpreadModel | None = None
        self.conformal_residuals: tuple[np.ndarray, np.ndarray] | None = None

    def build_entry(
        self, name: str, candidates: Sequence[Trial | None], latency_fractions: np.ndarray | None = None
    ) -> LeaderboardEntry:
        """Select and calibrate an ensemble of `candidates`.

        Args:
            name: The entry's name.
            candidates: The trials that may get a weight.
            latency_fractions: Each candidate's fraction of the latency budget, if there is one.
        """
        scorer = self._scorer
        pool = _CandidatePool(
            predictions=[scorer.get_predictions(trial) for trial in candidates],
            sizes=np.array(
                [sum(fit.size_bytes for fit in trial.all_fits.values()) if trial else 0 for trial in candidates]
            ),
            latency_fractions=latency_fractions,
        )
        all_positions = np.arange(len(scorer.row_indices))
        weights, calibration, averaged = self._fit_ensemble(pool, all_positions)
        members = [(float(weight), trial) for weight, trial in zip(weights, candidates, strict=True) if weight]
        intervals = self._fit_intervals(mixtures.compute_mean(averaged)) if self._task.is_regression else None
        model = replace(self._model_builder.build_model(members), calibration=calibration, intervals=intervals)
        fold_stages = [self._cross_fit(pool, fold) for fold in scorer.scored_folds]
        uncalibrated, calibrated, decision_scores, predictions = (
            concatenate_predictions(blocks, self._task) for blocks in zip(*fold_stages, strict=True)
        )
        loss, margins = scorer.compute_loss_and_margins(predictions)
        return LeaderboardEntry(
            name=name,
            model=model,
            members=[(weight, trial) for weight, trial in members if trial],
            uncalibrated=uncalibrated,
            calibrated=calibrated,
            decision_scores=decision_scores,
            predictions=predictions,
            loss=loss,
            margins=margins,
        )

    def build_naive_entry(self, constant: LeaderboardEntry, times: np.ndarray) -> LeaderboardEntry:
        """Return the naive forecast of a time split. It has no model of its own, and reuses that of `constant`."""
        forecast = self._scorer.compute_naive_forecast(times)
        loss, margins = self._scorer.compute_loss_and_margins(forecast)
        return LeaderboardEntry(
            name="naive",
            model=constant.model,
            members=[],
            uncalibrated=forecast,
            calibrated=forecast,
            decision_scores=forecast,
            predictions=forecast,
            loss=loss,
            margins=margins,
        )

    def build_held_out_model(self, entry: LeaderboardEntry) -> tuple[Model, LabeledTable]:
        """Return the entry's model reduced to the fits of one fold, and a sample of that fold's validation rows."""
        key = self._dataset.folds.get_fit_key(self._scorer.scored_folds[-1])
        bags = [(weight, self._model_builder.load_single_fit_bag(trial, key)) for weight, trial in entry.members]
        indices = subsample_rows(self._dataset.folds.get_validation_indices(key), self._dataset.schema.width)
        return replace(entry.model, members=bags), self._scorer.take_rows(indices)

    def _fit_ensemble(self, pool: _CandidatePool, positions: np.ndarray) -> tuple[np.ndarray, Calibration, np.ndarray]:
        """Return the weights and the calibration fitted on `positions`, and the weighted average for all rows."""
        candidate_predictions, latency_fractions = pool.predictions, pool.latency_fractions
        if not len(positions):
            index = 0 if latency_fractions is None else int(np.argmax(latency_fractions <= 1))
            return np.eye(len(candidate_predictions))[index], Calibration(), candidate_predictions[index]
        labels = self._scorer.labels
        weights = select_weights(
            candidate_predictions, positions, labels, self._metric, self._task, latency_fractions, pool.sizes
        )
        averaged = average_predictions(zip(weights, candidate_predictions, strict=True), self._task)
        return weights, fit_calibration(averaged, positions, labels, self._metric, self._task), averaged

    def _cross_fit(self, pool: _CandidatePool, fold: int) -> tuple[np.ndarray, ...]:
        """Return the four prediction arrays of an entry for `fold`, from weights and calibration fitted without it."""
        fold_ids = self._scorer.fold_ids
        is_training = fold_ids < fold if self._dataset.folds.is_ordered else fold_ids != fold
        _, calibration, averaged = self._fit_ensemble(pool, np.flatnonzero(is_training))
        uncalibrated = averaged[fold_ids == fold]
        calibrated = calibration.apply(uncalibrated)
        predictions = calibration.prepare_for_metric(calibrated, self._metric, self._task)
        return uncalibrated, calibrated, calibration.apply_class_weights(calibrated), predictions

    def _fit_intervals(self, out_of_fold_means: np.ndarray) -> ConformalIntervals:
        """Calibrate intervals. All entries share a spread model that is fitted on the first entry's residuals."""
        scorer = self._scorer
        positions = subsample_rows(np.arange(len(scorer.row_indices)), self._dataset.schema.width)
        sample, predictions = scorer.take_rows(scorer.row_indices[positions]), out_of_fold_means[positions]
        if self._spread_model is None:
            if self._dataset.folds.is_ordered:
                self._spread_model = SpreadModel.fit_forward(sample, predictions, scorer.fold_ids[positions])
            else:
                self._spread_model = SpreadModel.fit(sample, predictions)
            scores = self._spread_model.compute_scores(sample, predictions)
            is_scored = ~np.isnan(scores)
            self.conformal_residuals = predictions[is_scored, 0], scores[is_scored]
        return self._spread_model.calibrate_intervals(sample, predictions)
