"""Decide which fit runs next, through an ask-and-tell interface.

Every trial is first screened on one fold. A trial that would improve the ensemble, or that is the best of its family,
is promoted to the remaining folds; the others stop there. Each family's baseline trial is promoted from the start.
"""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from autonode.data.folds import SCREENING_KEY, FitKey
from autonode.families.early_stopping import PruningLimits
from autonode.tuning.context import RunContext
from autonode.tuning.policies import baseline, exploration, pending, promotion, refit, stopping, transitions
from autonode.tuning.policies.config import DEFAULT_CONFIG, PolicyConfig
from autonode.tuning.policies.device_queues import DeviceQueue, WorkerSlot, build_device_queues
from autonode.tuning.policies.state import SearchState
from autonode.tuning.policies.stopping import StopReason
from autonode.tuning.policies.time_budget import TimeAllocator
from autonode.tuning.space import SearchSpace
from autonode.tuning.trial import Job, JobResult, Trial

logger = logging.getLogger(__name__)


class Planner:
    """Plan the jobs of a search, continuing from the trials in `run.storage`.

    Call `set_slots`, then `ask` for each idle slot and `tell` for each finished job. The search is over when no job
    is running and `ask` returns None for every device type.
    """

    def __init__(self, run: RunContext, space: SearchSpace, config: PolicyConfig = DEFAULT_CONFIG) -> None:
        self._state = SearchState(run, space, config)
        self.registry = self._state.registry
        self._queues: dict[str, DeviceQueue] = {}  # by device type
        self._stop_reason = StopReason.TIME_LIMIT
        self._logged_stops: dict[str, StopReason] = {}  # by device type; `ask` is polled, but a stop is logged once
        transitions.update_ensemble(self._state)

    @property
    def stop_reason(self) -> str:
        """Why the search started no more trials. Meaningful once it is over."""
        return self._stop_reason.value

    def set_slots(self, slots: Sequence[WorkerSlot]) -> None:
        """Declare all slots that can run jobs, whether busy or idle."""
        self._queues = build_device_queues(slots, self._state.run.options.families, self._state.config.time_budget)

    def ask(self, device: str = "cpu") -> Job | None:
        """Return the next job for a "cpu" or "gpu" slot, and mark it as running.

        None means that there is no job for that device type, at least until a running job ends.
        """
        state, queue = self._state, self._queues[device]
        if not queue.families:
            return None
        allocator = TimeAllocator(state, queue, refit.compute_reserved_seconds(state, queue))
        job = None
        if not (self.registry.get_screened_trials() or self.registry.running):
            job = self._plan_overtime_job(allocator)
        elif state.remaining_seconds >= state.config.time_budget.min_job_seconds:
            job = self._plan_job(allocator)
        if job:
            transitions.start_job(state, job)
        elif not self.registry.running:
            self._log_stop(device)
        return job

    def tell(self, job: Job, result: JobResult) -> None:
        """Record and save the result of `job`. A fit that crashed is retried once."""
        transitions.record_result(self._state, job, result)

    def save_checkpoint(self, job: Job, checkpoint: bytes) -> None:
        """Save the checkpoint of a running job, from which a later attempt continues."""
        transitions.save_checkpoint(self._state, job, checkpoint)

    def forget_crashes_on_nodes(self, dead_node_ids: Collection[str]) -> None:
        """Do not count a crash against a fit if its whole node died, as spot instances do."""
        transitions.forget_crashes(self._state, dead_node_ids)

    def get_final_deadline(self) -> float:
        """Return the monotonic time at which to stop waiting for workers and their jobs."""
        overtime = 0 if self.registry.get_screened_trials() else self._state.config.time_budget.overtime_seconds
        return max([self._state.deadline + overtime, *(job.deadline for job, _ in self.registry.running.values())])

    def _plan_job(self, allocator: TimeAllocator) -> Job | None:
        """Return the first job that a policy proposes, in order of precedence."""
        return (
            self._plan_baseline(allocator)
            or self._plan_pending_fit(allocator)
            or self._plan_promotion(allocator)
            or self._plan_exploration(allocator)
            # A slot that would otherwise be idle starts work that normally waits for a first result.
            or self._plan_pending_fit(allocator, speculative=True)
            or self._plan_exploration(allocator, speculative=True)
            or self._plan_repeat(allocator)
            or self._plan_additional_refit(allocator)
        )

    def _plan_overtime_job(self, allocator: TimeAllocator) -> Job | None:
        """Return a job that may overrun the budget, because the search has no model yet."""
        if (job := self._plan_baseline(allocator) or self._plan_pending_fit(allocator)) is None:
            return None
        config = self._state.config.time_budget
        return replace(
            job,
            time_limit=max(job.time_limit, config.min_overtime_job_seconds),
            deadline=max(job.deadline, time.monotonic() + config.overtime_seconds),
        )

    def _plan_baseline(self, allocator: TimeAllocator) -> Job | None:
        state = self._state
        for family in baseline.get_untried_families(state, allocator.queue):
            time_limit = baseline.compute_time_limit(state, allocator, family)
            fraction = exploration.compute_sample_fraction(state, allocator.queue, time_limit)
            is_retry = family in state.retry_params
            if trial := transitions.create_trial(state, family, fraction, is_baseline=True):
                _log_trial_start(trial, time_limit, "it is its family's baseline")
                limits = baseline.compute_pruning_limits(state, trial, is_retry)
                return self._build_job(trial, SCREENING_KEY, time_limit, limits)
        return None

    def _plan_pending_fit(self, allocator: TimeAllocator, speculative: bool = False) -> Job | None:
        if fit := pending.select_pending_fit(self._state, allocator, speculative):
            return self._build_job(fit.trial, fit.key, pending.compute_time_limit(self._state, allocator, fit))
        return None

    def _plan_promotion(self, allocator: TimeAllocator) -> Job | None:
        state = self._state
        if (selected := promotion.select_promotion(state, allocator)) is None:
            return None
        if promotion.can_defer(state, selected):
            self._update_stop_reason(allocator.queue)
            if exploration.select_family(state, allocator):
                return None
        transitions.promote_trial(state, selected)
        return self._plan_pending_fit(allocator)

    def _plan_exploration(self, allocator: TimeAllocator, speculative: bool = False) -> Job | None:
        while True:  # a family whose space turns out to be exhausted is not selected again
            self._update_stop_reason(allocator.queue)
            if (stats := exploration.select_family(self._state, allocator, speculative)) is None:
                return None
            if job := self._plan_larger_sample(allocator, stats.family) or self._plan_new_config(allocator, stats):
                return job

    def _plan_larger_sample(self, allocator: TimeAllocator, family: str) -> Job | None:
        if (best_trial := self.registry.get_best_trial(family)) is None:
            return None
        time_limit = allocator.compute_screening_time_limit()
        if (fraction := exploration.find_larger_sample_fraction(self._state, best_trial, time_limit)) is None:
            return None
        trial = transitions.create_larger_sample_trial(self._state, best_trial, fraction)
        _log_trial_start(trial, time_limit, "it repeats its family's best trial, %d, on more rows", best_trial.number)
        return self._build_job(trial, SCREENING_KEY, time_limit)

    def _plan_new_config(self, allocator: TimeAllocator, stats: exploration.FamilyStats) -> Job | None:
        state, time_limit = self._state, allocator.compute_screening_time_limit()
        if best_trial := self.registry.get_best_trial(stats.family):
            fraction = best_trial.sample_fraction
        else:
            fraction = exploration.compute_sample_fraction(state, allocator.queue, time_limit)
        limits = exploration.compute_pruning_limits(state, stats.family)  # before the sampler advances
        if (
            trial := transitions.create_trial(state, stats.family, fraction, initial_index=stats.initial_index)
        ) is None:
            return None
        reason = "its family has the highest priority, with ensemble weight %.2f after %.1f s of screening"
        _log_trial_start(trial, time_limit, reason, stats.ensemble_weight, stats.completed_seconds)
        limits = replace(limits, min_steps=baseline.compute_min_steps(state, trial))
        return self._build_job(trial, SCREENING_KEY, time_limit, limits)

    def _plan_repeat(self, allocator: TimeAllocator) -> Job | None:
        if (trial := promotion.select_trial_to_repeat(self._state, allocator)) is None:
            return None
        transitions.add_repeat(self._state, trial)
        return self._plan_pending_fit(allocator)

    def _plan_additional_refit(self, allocator: TimeAllocator) -> Job | None:
        if fit := refit.select_additional_refit(self._state, allocator.queue):
            time_limit = allocator.add_margin(refit.estimate_seconds(self._state, fit.trial))
            return self._build_job(fit.trial, fit.key, time_limit)
        return None

    def _build_job(self, trial: Trial, key: FitKey, time_limit: float, limits: PruningLimits | None = None) -> Job:
        state = self._state
        return Job(
            trial_number=trial.number,
            family=trial.family,
            params=trial.params,
            key=key,
            seed=(state.run.options.seed * 1_000_003 + trial.number * 211 + key.number) % 2**31,
            time_limit=time_limit,
            deadline=state.deadline,
            limits=limits or PruningLimits(),
            fixed_steps=refit.compute_step_count(state, trial) if key.uses_all_rows else 0,
            sample_fraction=trial.sample_fraction,
            checkpoint=state.run.storage.load_checkpoint(trial, key.number),
        )

    def _update_stop_reason(self, queue: DeviceQueue) -> None:
        self._stop_reason = stopping.find_stop_reason(self._state, queue) or StopReason.TIME_LIMIT

    def _log_stop(self, device: str) -> None:
        if self._logged_stops.get(device) is not self._stop_reason:
            self._logged_stops[device] = self._stop_reason
            logger.info(
                "No more %s jobs, because %s: %d trials, %d since the last significant gain, %.1f s remaining.",
                device.upper(),
                self.stop_reason,
                len(self.registry.trials),
                len(self.registry.trials) - self._state.trial_count_at_last_gain,
                max(self._state.remaining_seconds, 0),
            )


def _log_trial_start(trial: Trial, time_limit: float, reason: str, *arguments: object) -> None:
    message = "started on %.3g%% of the training rows, with time limit %.1f s: " + reason + "."
    transitions.log_trial(trial, message, 100 * trial.sample_fraction, time_limit, *arguments)
