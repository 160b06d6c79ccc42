"""The trials of a search in memory, with their running and pending fits."""

import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from autonode.data.folds import REFIT_KEYS, SCREENING_KEY, FitKey, Folds
from autonode.families.base import Params
from autonode.tuning.trial import Job, Trial


class RunningJob(NamedTuple):
    job: Job
    start_time: float  # on the monotonic clock


class TrialFit(NamedTuple):
    trial: Trial
    key: FitKey


class TrialRegistry:
    """Index the trials by status.

    Attributes:
        trials: All trials, in order of their numbers.
        running: The running jobs, by trial number and fit key.
        required_refit_trials: Numbers of the trials whose first refit is pending once their folds are complete.
    """

    def __init__(self, trials: list[Trial], folds: Folds) -> None:
        self.trials = trials
        self.running: dict[tuple[int, FitKey], RunningJob] = {}
        self.required_refit_trials: set[int] = set()
        self._folds = folds
        self._recent_trials = list(trials)  # a long search discards nearly all trials, and should not scan those

    @property
    def next_number(self) -> int:
        return self.trials[-1].number + 1 if self.trials else 0

    def create_trial(self, family: str, params: Params, sample_fraction: float) -> Trial:
        trial = Trial(self.next_number, family, params, sample_fraction=sample_fraction)
        self.trials.append(trial)
        self._recent_trials = [*self.get_active_trials(), trial]
        return trial

    def mark_running(self, job: Job) -> None:
        self.running[job.trial_number, job.key] = RunningJob(job, time.monotonic())

    def mark_stopped(self, job: Job) -> Trial:
        """Remove `job` from `running`, and return its trial. Unless a result is recorded, the fit is pending again."""
        del self.running[job.trial_number, job.key]
        return self.get_trial(job)

    def get_trial(self, job: Job) -> Trial:
        return next(trial for trial in reversed(self.trials) if trial.number == job.trial_number)

    def get_family_trials(self, family: str) -> list[Trial]:
        """Return all trials of `family`, including the discarded ones."""
        return [trial for trial in self.trials if trial.family == family]

    def get_active_trials(self) -> list[Trial]:
        """Return the trials that are not discarded. The three getters below return subsets of these."""
        return [trial for trial in self._recent_trials if not trial.discarded]

    def get_screened_trials(self) -> list[Trial]:
        return [trial for trial in self.get_active_trials() if trial.is_screened]

    def get_promoted_trials(self) -> list[Trial]:
        return [trial for trial in self.get_screened_trials() if trial.promoted]

    def get_promotable_trials(self) -> list[Trial]:
        return [trial for trial in self.get_screened_trials() if not trial.promoted]

    def get_best_trial(self, family: str) -> Trial | None:
        """Return the active trial of `family` with the lowest screening loss."""
        trials = (trial for trial in self.get_screened_trials() if trial.family == family)
        return min(trials, key=lambda trial: trial.screening.loss, default=None)

    def count_running_screenings(self, family: str) -> int:
        return sum(job.family == family and job.key == SCREENING_KEY for job, _ in self.running.values())

    def iterate_pending_fits(self, families: Collection[str]) -> Iterator[TrialFit]:
        """Yield the required fits of `families` that are neither completed nor running."""
        for trial in self.get_active_trials():
            if trial.family in families:
                for key in self._get_required_keys(trial):
                    if self.can_schedule(trial, key):
                        yield TrialFit(trial, key)

    def is_required(self, job: Job) -> bool:
        """Return whether the fit of `job` is required and not completed. It may be running."""
        trial = self.get_trial(job)
        return job.key in self._get_required_keys(trial) and not (trial.has_fit(job.key) or trial.discarded)

    def can_schedule(self, trial: Trial, key: FitKey) -> bool:
        """Return whether the fit is neither completed nor running."""
        return not trial.has_fit(key) and (trial.number, key) not in self.running

    def _get_required_keys(self, trial: Trial) -> tuple[FitKey, ...]:
        keys = self._folds.get_fit_keys(trial.repeat_count) if trial.promoted else (SCREENING_KEY,)
        return (*keys, REFIT_KEYS[0]) if trial.number in self.required_refit_trials else keys
