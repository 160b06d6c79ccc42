"""Build predictors from the saved fits of trials."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autonode.data.folds import SCREENING_KEY, FitKey
from autonode.ensemble.bag import Bag
from autonode.ensemble.weights import average_predictions, compute_constant_prediction
from autonode.model.predictor import Model
from autonode.tuning.context import RunContext
from autonode.tuning.trial import Trial

_TOTAL_FOLD_WEIGHT = 2  # of all fold models in a bag, where each refit has weight 1
_LATENCY_BUDGET_FRACTION = 0.9  # of `max_latency`, because timings vary


class ModelBuilder:
    """Build uncalibrated models. A trial of None is the constant predictor.

    If `is_partial`, a trial's bag has its screening model in place of the models of all folds.
    """

    def __init__(self, run: RunContext, is_partial: bool) -> None:
        self._run, self._task, self._is_partial = run, run.dataset.task, is_partial
        self._constant = compute_constant_prediction(run.dataset.rows.labels, self._task)
        self._bag_cache: dict[int, Bag] = {}

    def build_model(self, members: Sequence[tuple[float, Trial | None]]) -> Model:
        """Return the weighted average of `members`."""
        dataset, options, constant = self._run.dataset, self._run.options, None
        if constant_weight := sum(weight for weight, trial in members if not trial):
            constant = average_predictions([(constant_weight, self._constant[None])], self._task)[0].tolist()
        return Model(
            dataset.schema,
            self._task,
            self._run.metric.name,
            [(weight, self._get_bag(trial)) for weight, trial in members if trial],
            constant=constant,
            weight_column=options.weight,
            group_column=options.group or dataset.folds.group_column,
            profile=dataset.profile,
        )

    def load_single_fit_bag(self, trial: Trial, key: FitKey) -> Bag:
        return Bag(trial.family, trial.params, self._task, [self._run.storage.load_model_files(trial, key.number)])

    def measure_latency_fractions(self, candidates: Sequence[Trial | None], row: Any) -> np.ndarray:
        """Return each candidate's latency, as a fraction of what `max_latency` leaves after encoding the raw `row`.

        If no trial meets the limit, the fastest has fraction 1, so that it can be selected alone.
        """
        encoding_seconds = self.build_model([(1, None)]).measure_latency(row)
        seconds = np.zeros(len(candidates))
        for index, trial in enumerate(candidates):
            if trial:
                seconds[index] = self.build_model([(1, trial)]).measure_latency(row) - encoding_seconds
        min_seconds = min(latency for latency, trial in zip(seconds, candidates, strict=True) if trial)
        available_seconds = (self._run.options.max_latency or 0) / 1000 * _LATENCY_BUDGET_FRACTION - encoding_seconds
        return seconds.clip(0) / max(available_seconds, min_seconds, 1e-9)

    def _get_bag(self, trial: Trial) -> Bag:
        if trial.number not in self._bag_cache:
            folds = self._run.dataset.folds
            repeat_count = max(trial.count_completed_repeats(folds.fits_per_repeat), 1)
            keys = (SCREENING_KEY,) if self._is_partial else folds.get_final_fits(repeat_count)
            fit_numbers = [*(key.number for key in keys), *sorted(trial.refits)]
            fits = [self._run.storage.load_model_files(trial, number) for number in fit_numbers]
            weights = [_TOTAL_FOLD_WEIGHT / len(keys)] * len(keys) + [1] * len(trial.refits)
            self._bag_cache[trial.number] = Bag(trial.family, trial.params, self._task, fits, weights)
        return self._bag_cache[trial.number]
