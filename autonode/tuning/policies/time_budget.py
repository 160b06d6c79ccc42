"""Allocate the remaining time of a search to its fits."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from autonode.families.registry import AUXILIARY_FAMILIES
from autonode.tuning.policies import stopping
from autonode.tuning.policies.config import TimeBudgetConfig
from autonode.tuning.policies.device_queues import DeviceQueue
from autonode.tuning.policies.state import SearchState
from autonode.tuning.trial import FitResult, Trial


@dataclass(frozen=True)
class TimeAllocator:
    """Compute time limits for the fits of one device queue. Slot-seconds are seconds summed over its slots."""

    state: SearchState
    queue: DeviceQueue
    reserved_refit_seconds: float  # slot-seconds that new trials may not use

    @property
    def _config(self) -> TimeBudgetConfig:
        return self.state.config.time_budget

    @property
    def _total_seconds(self) -> float:
        """The slot-seconds of the whole budget."""
        return self.state.run.clock.budget * self.queue.slot_count

    def compute_fit_time_limit(self, trial: Trial | None, untried_families: Sequence[str]) -> float:
        """Return a time limit that leaves enough for the pending fits and the baselines of `untried_families`.

        Args:
            trial: The trial of a pending fit, or None for a new baseline trial.
            untried_families: The families that still need a baseline trial.
        """
        demands = [self._estimate_demand(other) for other in self._get_pending_fit_trials()]
        for family in untried_families:
            # An auxiliary family is expected to be cheap, or to be demoted after its screening.
            demands += [math.inf] * (1 if family in AUXILIARY_FAMILIES else self.state.folds.fits_per_repeat)
        capacity = self._compute_capacity()
        fair_share = compute_fair_share(capacity, demands, self.queue.slot_count)
        if not (trial and self._is_urgent(trial)):
            capacity -= self._compute_exploration_reserve(capacity)
            reduced_share = compute_fair_share(capacity, demands, self.queue.slot_count)
            fair_share = min(fair_share, max(reduced_share, self._config.min_reserved_limit_seconds))
        time_limit = min(fair_share, self._compute_max_job_seconds())
        if trial and trial.is_screened and (demand := self._estimate_demand(trial)) < math.inf:
            time_limit = min(time_limit, demand if trial.screening.stop_reason == "time" else self.add_margin(demand))
        return max(time_limit, self.compute_min_time_limit(trial))

    def compute_min_time_limit(self, trial: Trial | None) -> float:
        """Return a lower bound, so that a short budget gives the best trials good fits and not all trials poor ones."""
        if not (trial and trial.is_screened):
            return self._config.min_job_seconds
        useful_seconds = _estimate_time_to_near_best(trial.screening, self._config.near_best_tolerance)
        return max(useful_seconds, self._config.min_job_seconds)

    def compute_screening_time_limit(self) -> float:
        """Return the time limit for screening a new trial, which is useful only if time remains for its other folds."""
        fit_count = self.state.folds.fits_per_repeat
        sequential_fit_count = 1 + math.ceil((fit_count - 1) / self.queue.slot_count)
        return min(
            self.compute_spare_seconds() / fit_count,
            self.state.remaining_seconds / sequential_fit_count,
            self._compute_max_job_seconds() * self._config.max_screening_job_fraction,
            max(
                self._total_seconds * self._config.max_screening_capacity_fraction, self._get_slowest_screening_limit()
            ),
        )

    def compute_spare_seconds(self) -> float:
        """Return the slot-seconds that no running, pending or reserved fit needs."""
        max_seconds = self._compute_max_job_seconds()
        pending_seconds = sum(
            min(self._estimate_seconds(trial), max_seconds) for trial in self._get_pending_fit_trials()
        )
        return self._compute_capacity() - pending_seconds - self.reserved_refit_seconds

    def add_margin(self, estimated_seconds: float) -> float:
        """Return a time limit for a fit that is expected to take `estimated_seconds`."""
        return self._config.time_limit_factor * estimated_seconds + self._config.time_limit_slack_seconds

    def _get_pending_fit_trials(self) -> list[Trial]:
        """Return each trial once per pending fit."""
        return [trial for trial, _ in self.state.registry.iterate_pending_fits(self.queue.families)]

    def _compute_capacity(self) -> float:
        """Return the slot-seconds that remain after the running jobs."""
        registry, now, busy_seconds = self.state.registry, time.monotonic(), 0.0
        for job, start_time in registry.running.values():
            if job.family in self.queue.families:
                duration = min(job.time_limit, self._estimate_seconds(registry.get_trial(job)))
                busy_seconds += max(start_time + duration - now, 0)
        return (self.state.remaining_seconds * self.queue.slot_count - busy_seconds) * self._config.usable_fraction

    def _compute_max_job_seconds(self) -> float:
        budget, fit_count = self.state.run.clock.budget, self.state.folds.fits_per_repeat
        family_count = min(len(self.queue.families), self._config.max_even_split_family_count)
        even_split = budget * min(self.queue.slot_count, fit_count) / (family_count * fit_count)
        return min(self._config.max_even_split_factor * even_split, self._config.max_job_budget_fraction * budget)

    def _estimate_seconds(self, trial: Trial) -> float:
        """Return the expected duration of a fit of `trial`, from the promoted trials if it is not screened."""
        if trial.is_screened:
            return self._estimate_demand(trial)
        demands = map(self._estimate_demand, self.state.registry.get_promoted_trials())
        return self._config.unscreened_cost_factor * max(demands, default=math.inf)

    def _estimate_demand(self, trial: Trial) -> float:
        """Return the seconds that another fold could use: infinite if more time would keep improving the ensemble."""
        if not trial.is_screened:
            return math.inf
        fit = trial.screening
        if fit.stop_reason != "time":
            return fit.seconds * self._config.fold_cost_factor
        return math.inf if self._compute_extension_gain(trial) > self._config.min_extension_gain else fit.seconds

    def _compute_extension_gain(self, trial: Trial) -> float:
        """Return roughly how much half as much time again for `trial` would lower the ensemble's relative loss."""
        if not trial.is_screened or trial.screening.stop_reason != "time":
            return 0.0
        return self.state.ensemble.weights.get(trial.number, 1) * trial.screening.late_improvement

    def _is_urgent(self, trial: Trial) -> bool:
        """Return whether the folds of `trial` may use the exploration reserve: it came from there, or gains more."""
        return trial not in self._get_baselines() or (
            self._compute_extension_gain(trial) > self._config.min_urgent_extension_gain
        )

    def _compute_exploration_reserve(self, capacity: float) -> float:
        """Return the slot-seconds of `capacity` that are kept for the trials after the baselines."""
        state, baselines = self.state, self._get_baselines()
        if state.folds.is_reduced or stopping.find_stop_reason(state, self.queue):
            return 0.0
        trials = (trial for trial in state.registry.trials if trial.family in self.queue.families)
        spent_seconds = sum(trial.seconds for trial in trials if not any(trial is each for each in baselines))
        fraction = self._config.exploration_fraction
        return min(max(fraction * self._total_seconds - spent_seconds, 0), fraction * max(capacity, 0))

    def _get_baselines(self) -> list[Trial]:
        """Return each family's first active trial."""
        return list({trial.family: trial for trial in reversed(self.state.registry.get_active_trials())}.values())

    def _get_slowest_screening_limit(self) -> float:
        costs = (trial.screening.seconds for trial in self.state.registry.get_promoted_trials())
        return self._config.max_screening_cost_factor * max(costs, default=math.inf)


def compute_fair_share(capacity: float, demands: Sequence[float], slot_count: int) -> float:
    """Return the max-min fair time limit: what one job does not need is divided among the others.

    Args:
        capacity: The available seconds, summed over all slots.
        demands: The seconds that each job could use. Must not be empty.
        slot_count: The number of jobs that run at once.
    """
    capacity *= len(demands) / (
        slot_count * math.ceil(len(demands) / slot_count)
    )  # the last batch may leave idle slots
    for satisfied_count, demand in enumerate(sorted(demands)):
        time_limit = capacity / (len(demands) - satisfied_count)
        if demand >= time_limit:
            break
        capacity -= demand
    return time_limit


def _estimate_time_to_near_best(fit: FitResult, tolerance: float) -> float:
    """Return when `fit` came near its best loss. A fold with less time would only degrade the trial's bag."""
    if not (fit.curve and fit.steps_per_second):
        return fit.seconds
    first_loss, best_loss = fit.curve[0][1], min(loss for _, loss in fit.curve)
    threshold = best_loss + tolerance * min(abs(best_loss), first_loss - best_loss)
    step = next((step for step, loss in fit.curve if loss <= threshold), fit.best_step)
    return fit.seconds - (fit.curve[-1][0] - step) / fit.steps_per_second
