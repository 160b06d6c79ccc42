"""Choose the family, the row sample and the pruning limits of the next trial to screen."""

import statistics
from dataclasses import dataclass

from autonode.families.early_stopping import PruningLimits
from autonode.families.registry import AUXILIARY_FAMILIES, has_generated_features
from autonode.tuning.policies import stopping
from autonode.tuning.policies.config import PriorityConfig
from autonode.tuning.policies.device_queues import DeviceQueue
from autonode.tuning.policies.state import SearchState
from autonode.tuning.policies.time_budget import TimeAllocator
from autonode.tuning.trial import Trial


@dataclass(frozen=True)
class FamilyStats:
    family: str
    ensemble_weight: float
    screening_costs: list[float]  # seconds, of each active trial
    completed_seconds: float  # of all screenings, including those of discarded trials
    running_count: int  # of screenings
    initial_index: int  # of the most promising untried initial configuration
    initial_promise: float  # its value, from 0 to 1; 0 if there is none


def select_family(state: SearchState, allocator: TimeAllocator, speculative: bool = False) -> FamilyStats | None:
    """Return the family with the highest priority among those whose typical screening fits in the time limit.

    Args:
        state: The search state.
        allocator: The time allocator of the queue to fill.
        speculative: Include families whose first screening is still running.
    """
    queue = allocator.queue
    if stopping.find_stop_reason(state, queue) or stopping.count_available_trials(state, queue) <= 0:
        return None
    time_limit, eligible = allocator.compute_screening_time_limit(), []
    for family in stopping.get_open_families(state):
        if family in queue.families:
            stats = _compute_family_stats(state, family)
            cost = max(state.config.time_budget.min_job_seconds, statistics.median_low(stats.screening_costs or [0]))
            if time_limit >= cost and (stats.screening_costs or speculative or not stats.running_count):
                eligible.append(stats)
    return max(eligible, key=lambda stats: compute_family_priority(stats, state.config.priority), default=None)


def compute_family_priority(stats: FamilyStats, config: PriorityConfig) -> float:
    """Return ensemble weight per second of screening. The family with the highest is sampled next."""
    weight = config.base_weight + stats.ensemble_weight + config.initial_config_weight * stats.initial_promise
    if stats.family in AUXILIARY_FAMILIES:
        weight /= config.auxiliary_divisor
    running_seconds = stats.running_count * max(stats.screening_costs, default=config.default_screening_seconds)
    return weight / (stats.completed_seconds + running_seconds + config.smoothing_seconds)


def compute_pruning_limits(state: SearchState, family: str) -> PruningLimits:
    """Return the loss threshold for the next trial of `family`. Initial configurations are not pruned by loss."""
    best_trial, config = state.registry.get_best_trial(family), state.config.pruning
    if best_trial is None or state.samplers[family].has_initial_configs():
        return PruningLimits()
    return PruningLimits(
        loss_threshold=best_trial.screening.likelihood_loss * config.loss_threshold_factor,
        warmup_seconds=best_trial.screening.seconds * config.warmup_fraction,
    )


def compute_sample_fraction(state: SearchState, queue: DeviceQueue, time_limit: float) -> float:
    """Return the fraction of the rows on which a fit can converge within `time_limit`."""
    dataset, config = state.run.dataset, state.config.subsampling
    cells_per_row = dataset.schema.width * max(dataset.task.output_count / config.outputs_per_cost_unit, 1)
    cell_count = time_limit * queue.thread_count * config.cells_per_thread_second
    fraction = max(cell_count / cells_per_row, config.min_row_count) / len(dataset.rows)
    return 1.0 if fraction > config.max_fraction else fraction


def find_larger_sample_fraction(state: SearchState, best_trial: Trial, time_limit: float) -> float | None:
    """Return a larger sample fraction on which to repeat a family's best trial, if one is worth `time_limit`."""
    config = state.config.subsampling
    growth_factor = min(time_limit / best_trial.screening.seconds, config.max_growth_factor)
    fraction = min(best_trial.sample_fraction * growth_factor, 1.0)
    max_tried = max(trial.sample_fraction for trial in state.registry.get_family_trials(best_trial.family))
    is_worthwhile = fraction > max_tried and (fraction == 1 or fraction > config.min_growth_factor * max_tried)
    return fraction if is_worthwhile else None


def _rate_initial_configs(state: SearchState, family: str) -> list[float]:
    """Favor the early untried configurations, and those that agree with the ensemble on generating features."""
    config, weights = state.config.priority, state.ensemble.weights
    members = state.registry.get_promoted_trials()
    generated_weight = sum(weights.get(trial.number, 0) for trial in members if has_generated_features(trial.params))
    promises = []
    for index, params in enumerate(state.samplers[family].get_untried_configs()):
        agreement = generated_weight if has_generated_features(params) else 1 - generated_weight
        is_warm_start = params in state.space[family].get_priority_configs()
        promises.append(
            config.initial_order_decay**index * (1 if is_warm_start else max(agreement, config.min_agreement))
        )
    return promises


def _compute_family_stats(state: SearchState, family: str) -> FamilyStats:
    trials = state.registry.get_family_trials(family)
    screened_trials = [trial for trial in trials if trial.is_screened]
    promises = _rate_initial_configs(state, family) or [0.0]
    return FamilyStats(
        family=family,
        ensemble_weight=sum(state.ensemble.weights.get(trial.number, 0) for trial in trials),
        screening_costs=[trial.screening.seconds for trial in screened_trials if not trial.discarded],
        completed_seconds=sum(trial.screening.seconds for trial in screened_trials),
        running_count=state.registry.count_running_screenings(family),
        initial_index=promises.index(max(promises)),
        initial_promise=max(promises),
    )
