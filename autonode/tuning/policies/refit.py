"""Choose the ensemble members to refit on all rows.

A fold's model is trained on 80% of the rows. Averaging it with a model trained on all of them gains more than the same
time spent on new configurations. No rows remain for early stopping, so a refit takes its step count from the folds.
"""

import math
import statistics
from collections.abc import Collection

from autonode.data.folds import REFIT_KEYS, SCREENING_KEY, FitKey
from autonode.families.registry import BOOSTERS
from autonode.stats.metrics import get_likelihood_metric
from autonode.tuning.policies.device_queues import DeviceQueue
from autonode.tuning.policies.state import SearchState
from autonode.tuning.trial import FitResult, Trial
from autonode.tuning.trial_registry import TrialFit


def select_required_refit_trials(state: SearchState) -> set[int]:
    """Return the numbers of the trials whose first refit should directly follow their folds."""
    config, weights = state.config.refit, state.ensemble.weights
    if state.folds.refit_row_ratio <= config.min_row_ratio:
        return set()
    return {
        trial.number for trial in _get_eligible_trials(state) if weights[trial.number] >= config.min_required_weight
    }


def select_additional_refit(state: SearchState, queue: DeviceQueue) -> TrialFit | None:
    """Return the longest refit that has time reserved or, failing that, the one with the highest priority."""
    reserved = sorted(_get_reserved_refits(state, queue), key=lambda fit: -estimate_seconds(state, fit.trial))
    refits = [*reserved, *_rank_refits(state, queue.families)]
    return next((fit for fit in refits if can_start(state, fit.trial)), None)


def compute_reserved_seconds(state: SearchState, queue: DeviceQueue) -> float:
    """Return the seconds, summed over the slots of `queue`, to reserve for additional refits."""
    costs = [estimate_seconds(state, trial) for trial, _ in _get_reserved_refits(state, queue)]
    return max(sum(costs), queue.slot_count * max(costs, default=0))


def compute_step_count(state: SearchState, trial: Trial) -> int:
    """Return the step count of a fit of `trial` on all rows."""
    mean_best_step = statistics.mean(fit.best_step for fit in _get_reference_fits(state, trial))
    return math.ceil(mean_best_step * state.folds.refit_row_ratio)


def estimate_seconds(state: SearchState, trial: Trial) -> float:
    seconds_to_best_step = (fit.seconds * fit.best_step / fit.curve[-1][0] for fit in _get_reference_fits(state, trial))
    exponent = state.config.refit.booster_cost_exponent if trial.family in BOOSTERS else 1
    return statistics.mean(seconds_to_best_step) * state.folds.refit_row_ratio**exponent


def can_start(state: SearchState, trial: Trial) -> bool:
    if not trial.count_completed_repeats(state.folds.fits_per_repeat):
        return False
    return estimate_seconds(state, trial) * state.config.refit.min_step_fraction < state.remaining_seconds


def find_rejection_reason(state: SearchState, trial: Trial, key: FitKey, fit: FitResult) -> str | None:
    """Return why a finished refit must not join the trial's bag, or None if it may.

    On rows that it was trained on, a refit should be no worse than the screening model, which was not.
    """
    config, dataset, folds = state.config.refit, state.run.dataset, state.folds
    if fit.best_step < config.min_step_fraction * (step_count := compute_step_count(state, trial)):
        return f"it reached only step {fit.best_step} of {step_count}"
    indices = folds.get_validation_indices(key)
    positions = folds.get_validation_indices(SCREENING_KEY).searchsorted(indices)
    predictions = state.run.storage.load_predictions(trial, SCREENING_KEY.number)[positions]
    reference_loss = get_likelihood_metric(dataset.task).compute_loss(dataset.rows.labels.take(indices), predictions)
    if fit.likelihood_loss <= config.max_loss_ratio * reference_loss:
        return None
    return f"its training loss {fit.likelihood_loss:.5g} exceeds the screening model's loss {reference_loss:.5g}"


def _get_reference_fits(state: SearchState, trial: Trial) -> list[FitResult]:
    if state.folds.is_ordered:
        return [trial.fits[state.folds.last_fold_key.number]]
    return list(trial.fits.values())


def _get_eligible_trials(state: SearchState) -> list[Trial]:
    if state.run.options.max_latency or state.folds.is_ordered:  # an ordered split already ends with a fit on all rows
        return []
    return [
        trial
        for trial in state.registry.get_promoted_trials()
        if state.ensemble.weights.get(trial.number)
        and trial.sample_fraction == 1
        and trial.number not in state.rejected_refit_trials
    ]


def _rank_refits(state: SearchState, families: Collection[str]) -> list[TrialFit]:
    """Return the schedulable refits by descending ensemble weight per second. A trial's nth refit counts 1/n."""
    ranked = []
    for trial in _get_eligible_trials(state):
        for rank, key in enumerate(REFIT_KEYS, start=1):
            if trial.family in families and state.registry.can_schedule(trial, key):
                cost = estimate_seconds(state, trial) + state.config.refit.smoothing_seconds
                ranked.append((state.ensemble.weights[trial.number] / rank / cost, TrialFit(trial, key)))
    return [fit for _, fit in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


def _get_reserved_refits(state: SearchState, queue: DeviceQueue) -> list[TrialFit]:
    """Return the later refits of the trials with a required refit, as far as `RefitConfig.budget_fraction` allows."""
    refits, available_seconds = [], state.config.refit.budget_fraction * state.run.clock.budget * queue.slot_count
    for fit in _rank_refits(state, queue.families):
        is_additional = fit.key != REFIT_KEYS[0] and fit.trial.number in state.registry.required_refit_trials
        if is_additional and (cost := estimate_seconds(state, fit.trial)) <= available_seconds:
            refits.append(fit)
            available_seconds -= cost
    return refits
