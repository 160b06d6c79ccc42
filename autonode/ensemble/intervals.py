"""Normalized conformal prediction intervals for regression, scaled by a model of the absolute residuals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autonode.data.table import LabeledTable, Labels, Table
from autonode.data.task import Task
from autonode.ensemble.bag import Bag
from autonode.errors import InputError
from autonode.families.base import FitContext, FoldData, Params
from autonode.families.early_stopping import EarlyStopping
from autonode.families.registry import import_family
from autonode.stats.metrics import METRICS
from autonode.support.system import count_usable_cores

SPREAD_TASK = Task("spread", "regression", [], "double")
_SPREAD_PARAMS: dict[str, Params] = {
    "lightgbm": {
        "learning_rate": 0.1,
        "num_leaves": 20,
        "min_data_in_leaf": 40,
        "min_data_per_group": 50,
        "feature_fraction": 0.7,
        "max_rounds": 150,
    },
    "extra_trees": {"trees": 20, "max_features": 0.7, "min_samples_leaf": 10},
}
_MIN_SCALE = 0.05  # relative to a typical scale of 1
_MAX_SCORE_COUNT = 2000
_MIN_FORWARD_ROW_COUNT = 20
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class ConformalIntervals:
    """Bounds and quantiles around point predictions. Inputs and outputs are in standardized target units."""

    spread: Bag  # predicts sqrt(|residual|), which has lighter tails than |residual|
    scores: list[float]  # out-of-fold residuals divided by their predicted scale, sorted

    def count_tail_scores(self, level: float) -> int:
        """Return the number of scores beyond each bound. 0 means that there are too few scores for `level`."""
        return int((len(self.scores) + 1) * (1 - level) / 2 + _ROUNDING_TOLERANCE)

    def predict_bounds(self, table: Table, predictions: np.ndarray, level: float) -> np.ndarray:
        """Return lower and upper bounds, shape (row_count, 2), for `predictions`, shape (row_count, 1)."""
        tail_count = self.count_tail_scores(level)
        if tail_count == 0:
            max_level = math.floor(1000 * (1 - 2 / (len(self.scores) + 1))) / 1000
            raise InputError(
                f"The interval level {level} exceeds {max_level}, "
                f"the maximum for this model's {len(self.scores):,} calibration scores."
            )
        lower_score, upper_score = min(self.scores[tail_count - 1], 0), max(self.scores[-tail_count], 0)
        return self._add_scaled_scores(table, predictions, [lower_score, upper_score])

    def predict_quantiles(self, table: Table, predictions: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        """Return quantiles, shape (row_count, len(levels)), for `predictions`, shape (row_count, 1)."""
        ranks = np.arange(1, len(self.scores) + 1) / (len(self.scores) + 1)
        for level in levels:
            if not ranks[0] <= level <= ranks[-1]:
                raise InputError(
                    f"The quantile level {level} is within {ranks[0]:.2g} of 0 or 1, "
                    f"the limit for this model's {len(self.scores):,} calibration scores."
                )
        return self._add_scaled_scores(table, predictions, np.interp(levels, ranks, self.scores).tolist())

    def _add_scaled_scores(self, table: Table, predictions: np.ndarray, scores: list[float]) -> np.ndarray:
        if not len(table):
            return np.empty((0, len(scores)))
        return predictions + _to_scales(self.spread.predict(_append_predictions(table, predictions))) * scores


@dataclass(frozen=True)
class SpreadModel:
    """A model of the residuals' scale, with its out-of-sample scales for the rows that it was fitted on."""

    bag: Bag
    scales: np.ndarray  # shape (row_count, 1), each from the fit that did not train on that row
    is_forward: bool = False  # `scales` come from earlier time windows instead, and are NaN in the first window

    @classmethod
    def fit(cls, rows: LabeledTable, predictions: np.ndarray, family_name: str = "lightgbm") -> "SpreadModel":
        """Cross-fit on two halves of `rows`, given their out-of-fold `predictions`, shape (row_count, 1)."""
        root_residuals = _compute_root_residuals(rows, predictions)
        labels = Labels(root_residuals / (root_residuals.mean() or 1), rows.labels.weights, rows.labels.group_ids)
        residual_rows = LabeledTable(_append_predictions(rows.table, predictions), labels)
        half_mask = labels.split_groups_in_half()
        if half_mask.sum() < 2:  # too few rows or groups to split by group
            half_mask = np.arange(len(rows)) % 2 == 1
        family, params = import_family(family_name), _SPREAD_PARAMS[family_name]
        fits, out_of_fold = [], np.empty_like(predictions)
        for is_validation in (half_mask, ~half_mask):
            early_stopping = EarlyStopping(labels.take(is_validation), SPREAD_TASK, METRICS["rmse"], math.inf)
            data = FoldData(residual_rows.take(~is_validation), residual_rows.table.take(is_validation))
            fits.append(family.fit(data, params, FitContext(SPREAD_TASK, early_stopping, threads=count_usable_cores())))
            out_of_fold[is_validation] = early_stopping.predictions
        return cls(Bag(family_name, params, SPREAD_TASK, fits), _to_scales(out_of_fold))

    @classmethod
    def fit_forward(cls, rows: LabeledTable, predictions: np.ndarray, windows: np.ndarray) -> "SpreadModel":
        """Fit for a time split, in which residuals grow and shift over time. `windows` has each row's window index."""
        model, scales = cls.fit(rows, predictions), np.full_like(predictions, np.nan)
        root_residuals = _compute_root_residuals(rows, predictions)
        for window in np.unique(windows)[1:]:
            is_earlier, is_current = windows < window, windows == window
            if is_earlier.sum() >= _MIN_FORWARD_ROW_COUNT:
                earlier_model = cls.fit(rows.take(is_earlier), predictions[is_earlier])
                roots = earlier_model.bag.predict(
                    _append_predictions(rows.table.take(is_current), predictions[is_current])
                )
                earlier_mean, overall_mean = root_residuals[is_earlier].mean() or 1, root_residuals.mean() or 1
                scales[is_current] = _to_scales(roots * earlier_mean / overall_mean)
        return model if np.isnan(scales).all() else cls(model.bag, scales, is_forward=True)

    def compute_scores(self, rows: LabeledTable, predictions: np.ndarray) -> np.ndarray:
        """Return the signed conformal scores, shape (row_count,)."""
        return (rows.labels.target - predictions[:, 0]) / self.scales[:, 0]

    def calibrate_intervals(self, rows: LabeledTable, predictions: np.ndarray) -> ConformalIntervals:
        """Build intervals from any model's out-of-fold `predictions` of the rows that this model was fitted on."""
        scores, weights = self.compute_scores(rows, predictions), rows.labels.weights
        if self.is_forward:  # symmetric, because the next window may drift in either direction
            is_scored = ~np.isnan(scores)
            scores = np.concatenate([scores[is_scored], -scores[is_scored]])
            weights = None if weights is None else np.tile(weights[is_scored], 2)
        score_count = min(len(scores), _MAX_SCORE_COUNT)
        ranks = np.arange(1, score_count + 1) / (score_count + 1)
        return ConformalIntervals(self.bag, np.quantile(scores, ranks, weights=weights, method="inverted_cdf").tolist())


def _compute_root_residuals(rows: LabeledTable, predictions: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(rows.labels.target - predictions[:, 0]))


def _append_predictions(table: Table, predictions: np.ndarray) -> Table:
    return replace(table, numbers=np.concatenate([table.numbers, predictions], 1, dtype=np.float32))


def _to_scales(roots: np.ndarray) -> np.ndarray:
    return np.maximum(np.square(roots.clip(0)), _MIN_SCALE)
