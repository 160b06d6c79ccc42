"""Choose the screened trials that get the remaining folds, or another cross-validation repeat."""

from dataclasses import dataclass

from autonode.families.registry import AUXILIARY_FAMILIES
from autonode.tuning.policies import stopping
from autonode.tuning.policies.state import SearchState
from autonode.tuning.policies.time_budget import TimeAllocator
from autonode.tuning.trial import Trial


@dataclass(frozen=True)
class Promotion:
    trial: Trial
    gain: float  # see `SearchState.compute_gain`
    cost_seconds: float  # of its remaining folds
    spare_seconds: float  # of its queue
    is_family_best: bool


def select_promotion(state: SearchState, allocator: TimeAllocator) -> Promotion | None:
    """Return the affordable promotion with the highest gain per second."""
    config, spare_seconds, promotions = state.config.promotion, allocator.compute_spare_seconds(), []
    for trial in state.registry.get_promotable_trials():
        cost = trial.screening.seconds * max(state.folds.fits_per_repeat - len(trial.fits), 1)
        gain = state.compute_gain(trial)
        is_family_best = trial.family not in AUXILIARY_FAMILIES and trial is state.registry.get_best_trial(trial.family)
        refit_seconds = allocator.reserved_refit_seconds if gain >= config.min_gain_over_refits else 0
        is_affordable = cost <= spare_seconds + refit_seconds and _can_run_fold(state, allocator, trial)
        # One fold is too noisy to reject a configuration that has proven itself on other tables.
        is_trusted = cost <= config.max_initial_cost_fraction * spare_seconds and _is_trusted(state, trial)
        is_needed = is_family_best and (
            cost <= config.max_family_best_cost_fraction * spare_seconds
            or all(other.family != trial.family for other in state.registry.get_promoted_trials())
        )
        if is_affordable and (gain >= config.min_gain or is_needed or is_trusted):
            promotions.append(Promotion(trial, gain, cost, spare_seconds, is_family_best))
    return max(promotions, key=lambda each: max(each.gain, config.gain_floor) / each.cost_seconds, default=None)


def can_defer(state: SearchState, promotion: Promotion) -> bool:
    """Return whether `promotion` exceeds the promotion budget, and there is time to screen other trials first."""
    min_spare_seconds = state.config.promotion.min_spare_factor_to_defer * promotion.cost_seconds
    return state.promotion_budget < promotion.cost_seconds and promotion.spare_seconds > min_spare_seconds


def select_trial_to_repeat(state: SearchState, allocator: TimeAllocator) -> Trial | None:
    """Return the highest-weighted ensemble member that can use another repeat, once the search has stagnated.

    Only a small table has more than one repeat. A repeat adds models to the bag, so a latency limit rules it out.
    """
    is_stagnant = stopping.find_stop_reason(state, allocator.queue) is stopping.StopReason.STAGNATION
    if not is_stagnant or state.run.options.max_latency:
        return None
    weights, folds = state.ensemble.weights, state.folds
    for trial in sorted(state.registry.get_promoted_trials(), key=lambda trial: -weights[trial.number]):
        is_complete = trial.count_completed_repeats(folds.fits_per_repeat) == trial.repeat_count
        is_member = weights[trial.number] and trial.number not in state.demoted_trials
        if is_complete and is_member and trial.repeat_count < folds.max_repeat_count:
            cost = state.config.promotion.repeat_cost_factor * trial.seconds / trial.repeat_count
            if _can_run_fold(state, allocator, trial) and cost <= allocator.compute_spare_seconds():
                return trial
    return None


def _is_trusted(state: SearchState, trial: Trial) -> bool:
    best_loss = min(other.screening.likelihood_loss for other in state.registry.get_screened_trials())
    is_competitive = trial.screening.likelihood_loss <= state.config.promotion.max_initial_loss_ratio * best_loss
    return is_competitive and state.run.options.trials is None and state.samplers[trial.family].is_initial(trial)


def _can_run_fold(state: SearchState, allocator: TimeAllocator, trial: Trial) -> bool:
    return trial.family in allocator.queue.families and trial.screening.seconds <= state.remaining_seconds
