"""Order the pending fits, which are those that a promotion or a required refit has already decided on."""

import math

from autonode.data.folds import SCREENING_KEY
from autonode.tuning.policies import baseline, refit
from autonode.tuning.policies.state import SearchState
from autonode.tuning.policies.time_budget import TimeAllocator
from autonode.tuning.trial_registry import TrialFit


def select_pending_fit(state: SearchState, allocator: TimeAllocator, speculative: bool = False) -> TrialFit | None:
    """Return the next ready fit of an unscreened trial, or else of the trial with the lowest screening loss.

    Args:
        state: The search state.
        allocator: The time allocator of the queue to fill.
        speculative: Include the later folds of a trial whose screening is still running.
    """
    pending_fits = state.registry.iterate_pending_fits(allocator.queue.families)
    ready_fits = (fit for fit in pending_fits if _is_ready(state, allocator, fit, speculative))
    return min(
        ready_fits, key=lambda fit: fit.trial.screening.loss if fit.trial.is_screened else -math.inf, default=None
    )


def compute_time_limit(state: SearchState, allocator: TimeAllocator, fit: TrialFit) -> float:
    time_limit = allocator.compute_fit_time_limit(fit.trial, baseline.get_untried_families(state, allocator.queue))
    return time_limit * state.folds.refit_row_ratio if fit.key.is_refit else time_limit


def _is_ready(state: SearchState, allocator: TimeAllocator, fit: TrialFit, speculative: bool) -> bool:
    trial, key = fit
    if key.is_refit:
        return refit.can_start(state, trial)
    if trial.is_screened and state.remaining_seconds < allocator.compute_min_time_limit(trial):
        return False
    if key.uses_all_rows:  # the final fit of an ordered split takes its step count from the last fold
        return trial.has_fit(state.folds.last_fold_key)
    return key == SCREENING_KEY or trial.is_screened or speculative
