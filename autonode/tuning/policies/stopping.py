"""Decide when a search, or one family, starts no more trials."""

import sys
from collections import Counter
from enum import Enum

from autonode.tuning.policies.device_queues import DeviceQueue
from autonode.tuning.policies.state import SearchState


class StopReason(Enum):
    """The values are saved in run.json and summary.json."""

    TIME_LIMIT = "the time ran out"
    TRIAL_LIMIT = "the last trial was done"
    STAGNATION = "it had stopped improving"
    SPACE_EXHAUSTED = "there was nothing left to try"


def find_stop_reason(state: SearchState, queue: DeviceQueue) -> StopReason | None:
    """Return the reason, other than time, for which `queue` should start no more trials."""
    if count_remaining_trials(state) <= 0:
        return StopReason.TRIAL_LIMIT
    if state.run.options.trials is None and _is_stagnant(state, queue):
        return StopReason.STAGNATION
    return None if get_open_families(state) else StopReason.SPACE_EXHAUSTED


def get_open_families(state: SearchState) -> list[str]:
    """Return the families that have untried configurations, except those that have only failed repeatedly."""
    failure_counts = Counter(trial.family for trial in state.registry.trials if trial.error)
    return [
        family
        for family in state.run.options.families
        if family not in state.exhausted_families
        and (failure_counts[family] < state.config.stopping.max_failure_count or state.registry.get_best_trial(family))
    ]


def count_remaining_trials(state: SearchState) -> int:
    return (state.run.options.trials or sys.maxsize) - len(state.registry.trials)


def count_available_trials(state: SearchState, queue: DeviceQueue) -> int:
    """Return the remaining trial count, minus the trials kept for the families of the other device queue."""
    options = state.run.options
    even_split = (options.trials or 0) / len(options.families)
    quota = max(int(even_split * state.config.stopping.device_trial_fraction), 1)
    other_families = [family for family in get_open_families(state) if family not in queue.families]
    reserved_count = sum(quota - len(state.registry.get_family_trials(family)) for family in other_families)
    return count_remaining_trials(state) - max(reserved_count, 0)


def _is_stagnant(state: SearchState, queue: DeviceQueue) -> bool:
    """Count only the trials of `queue`, or fast boosters on the CPUs would also end the search for NODE."""
    is_in_queue = [trial.family in queue.families for trial in state.registry.trials]
    earlier_count = sum(is_in_queue[: state.trial_count_at_last_gain])
    stagnant_count = sum(is_in_queue[state.trial_count_at_last_gain :])
    stagnant_count -= sum(map(state.registry.count_running_screenings, queue.families))  # these may still gain
    return stagnant_count >= max(state.config.stopping.min_stagnant_trial_count, earlier_count)
