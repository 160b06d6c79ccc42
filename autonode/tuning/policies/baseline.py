"""The baseline trial of each family: its first initial configuration, which is promoted before it is screened."""

from autonode.families.base import Params
from autonode.families.early_stopping import PruningLimits
from autonode.families.registry import AUXILIARY_FAMILIES, BOOSTERS
from autonode.tuning.policies import stopping
from autonode.tuning.policies.device_queues import DeviceQueue
from autonode.tuning.policies.state import SearchState
from autonode.tuning.policies.time_budget import TimeAllocator
from autonode.tuning.space import Range
from autonode.tuning.trial import Trial


def get_untried_families(state: SearchState, queue: DeviceQueue) -> list[str]:
    """Return the families of `queue` that need a baseline trial, in the order in which they get one."""
    tried_families = {trial.family for trial in state.registry.get_active_trials()}
    families = [family for family in stopping.get_open_families(state) if family not in tried_families]
    if state.folds.is_reduced and not set(state.run.options.families) <= set(AUXILIARY_FAMILIES):
        # With so little time for so many rows, these would only fit a sample. Exploration may still choose them.
        families = [family for family in families if family not in state.config.baseline.small_data_families]
    within_limit = families[: max(stopping.count_remaining_trials(state), 0)]
    return [family for family in within_limit if family in queue.families]


def compute_time_limit(state: SearchState, allocator: TimeAllocator, family: str) -> float:
    time_limit = allocator.compute_fit_time_limit(None, get_untried_families(state, allocator.queue))
    return time_limit / state.config.baseline.auxiliary_time_divisor if family in AUXILIARY_FAMILIES else time_limit


def compute_pruning_limits(state: SearchState, trial: Trial, is_retry: bool) -> PruningLimits:
    """Let a baseline trial be pruned as too slow only if it can then be retried with a higher learning rate."""
    if is_retry or trial.family not in BOOSTERS or state.run.options.trials is not None:
        return PruningLimits()
    can_retry = _get_max_learning_rate(state, trial.family) > _compute_min_retry_rate(state, trial)
    return PruningLimits(min_steps=compute_min_steps(state, trial) if can_retry else 0)


def compute_min_steps(state: SearchState, trial: Trial) -> int:
    """Return the step count below which `trial` would be underfitted."""
    config = state.config.baseline
    if trial.family in BOOSTERS:
        return min(round(config.min_boosting_progress / trial.params["learning_rate"]), trial.params["max_rounds"])
    return min(config.min_node_steps, trial.params.get("max_steps", 0))


def compute_retry_params(state: SearchState, trial: Trial, time_limit: float) -> Params:
    """Return the parameters of a booster that was too slow, with a learning rate that converges within `time_limit`."""
    config = state.config.baseline
    step_count = trial.screening.steps_per_second * time_limit
    rate = config.retry_progress_factor * config.min_boosting_progress / step_count
    rate = min(max(rate, _compute_min_retry_rate(state, trial)), _get_max_learning_rate(state, trial.family))
    return trial.params | {"learning_rate": rate}


def _compute_min_retry_rate(state: SearchState, trial: Trial) -> float:
    return state.config.baseline.min_retry_rate_factor * trial.params["learning_rate"]


def _get_max_learning_rate(state: SearchState, family: str) -> float:
    parameter = state.space[family].parameters["learning_rate"]
    return parameter.high if isinstance(parameter, Range) else 0.0
