"""Estimate the time between the last fit and the end of a search, which the fits must leave unused."""

import time
from collections.abc import Sequence

import numpy as np

from autonode.ensemble.weights import SELECTION_ROUND_COUNT, compute_constant_prediction
from autonode.families.registry import FAMILIES
from autonode.tuning.candidates import MAX_CANDIDATES
from autonode.tuning.context import RunContext
from autonode.tuning.policies.config import DEFAULT_CONFIG, FinalizationConfig
from autonode.tuning.trial import Trial


def get_importance_time_budget(budget: float, config: FinalizationConfig = DEFAULT_CONFIG.finalization) -> float:
    """Return the seconds, out of a run's `budget`, that the report may spend on permutation importance."""
    return min(config.importance_budget_fraction * budget, config.max_importance_seconds)


class FinalizationTimeEstimator:
    def __init__(self, run: RunContext, config: FinalizationConfig) -> None:
        self._run, self._config = run, config
        self._metric_seconds_per_row = _measure_metric_seconds_per_row(run, config)
        self._validated_row_count = int(np.count_nonzero(run.dataset.folds.fold_ids >= 0))

    def estimate_seconds(self, promoted_trials: Sequence[Trial], weights: dict[int, float]) -> float:
        """Return the finalization time, given the ensemble `weights` by trial number."""
        dataset, config = self._run.dataset, self._config
        worst_first = sorted(promoted_trials, key=lambda trial: -trial.screening.loss)
        family_bests = {trial.family: trial for trial in worst_first}
        saved_trials = [*family_bests.values(), *(trial for trial in promoted_trials if weights.get(trial.number))]
        if self._run.options.max_latency:  # every candidate is loaded and timed
            saved_trials += promoted_trials
        interval_seconds = config.interval_seconds if dataset.task.is_regression else 0
        column_count = len(dataset.schema.columns) + sum(dataset.schema.cardinalities) / config.levels_per_column
        return (
            config.fixed_seconds
            + config.seconds_per_family * len(family_bests)
            + get_importance_time_budget(self._run.clock.budget, config)
            + interval_seconds * (config.ordered_interval_factor if dataset.folds.is_ordered else 1)
            + self._count_metric_rows(len(promoted_trials)) * self._metric_seconds_per_row * config.metric_cost_factor
            + sum(map(self._estimate_bag_bytes, saved_trials)) / config.bytes_per_second
            + len(dataset.rows) * config.seconds_per_row
            + column_count * (len(family_bests) + config.ensemble_cost_factor) * config.seconds_per_column
        )

    def _count_metric_rows(self, trial_count: int) -> int:
        """Return the total number of rows on which weight selection and the bootstrap evaluate the metric."""
        config, row_count = self._config, self._validated_row_count
        candidate_count = min(trial_count, MAX_CANDIDATES) + 1  # with the constant predictor
        selection_call_count = self._run.dataset.folds.fold_count * SELECTION_ROUND_COUNT * candidate_count
        bootstrap_call_count = config.bootstrap_resample_count * (len(FAMILIES) + config.extra_bootstrap_count)
        selection_row_count = selection_call_count * min(row_count, config.max_selection_row_count)
        return selection_row_count + bootstrap_call_count * min(row_count, config.max_bootstrap_row_count)

    def _estimate_bag_bytes(self, trial: Trial) -> int:
        fit_count = len(self._run.dataset.folds.get_final_fits(trial.repeat_count))
        refit_bytes = sum(fit.size_bytes for fit in trial.refits.values())
        return fit_count * max(fit.size_bytes for fit in trial.fits.values()) + refit_bytes


def _measure_metric_seconds_per_row(run: RunContext, config: FinalizationConfig) -> float:
    task, labels = run.dataset.task, run.dataset.rows.labels.take(slice(config.timed_row_count))
    predictions = np.tile(compute_constant_prediction(labels, task), (len(labels), 1))
    predictions *= np.random.default_rng(0).uniform(0.9, 1, predictions.shape)  # ties would sort unrealistically fast
    timings = []
    for _ in range(config.timing_count):
        start_time = time.thread_time()  # not wall time: other threads may hold the GIL
        run.metric.compute_loss(
            labels, predictions if task.is_regression else predictions / predictions.sum(1)[:, None]
        )
        timings.append(time.thread_time() - start_time)
    factor = config.ranking_cost_factor if run.metric.is_builtin("roc_auc", "average_precision") else 1
    return factor * (min(timings) / len(labels) + config.indexing_seconds_per_row)
