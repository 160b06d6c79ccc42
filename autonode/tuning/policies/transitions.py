"""Apply decisions and job results to the search state, save them, and log them at INFO."""

import logging
from collections.abc import Collection
from dataclasses import replace

from autonode.data.folds import SCREENING_KEY
from autonode.tuning.policies import baseline, refit, retention
from autonode.tuning.policies.promotion import Promotion
from autonode.tuning.policies.state import SearchState
from autonode.tuning.trial import FitResult, Job, JobResult, Trial

logger = logging.getLogger(__name__)


def create_trial(
    state: SearchState, family: str, sample_fraction: float, is_baseline: bool = False, initial_index: int = 0
) -> Trial | None:
    """Create a trial from the family's retry parameters or its sampler. Return None if its space is exhausted."""
    params = state.retry_params.pop(family, None) or state.samplers[family].ask(
        state.registry.next_number, initial_index
    )
    if params is None:
        state.exhausted_families.add(family)
        logger.info("Family %s closed: its search space has no untried configuration.", family)
        return None
    trial = state.registry.create_trial(family, params, sample_fraction)
    trial.promoted = is_baseline
    return trial


def create_larger_sample_trial(state: SearchState, source: Trial, sample_fraction: float) -> Trial:
    return state.registry.create_trial(source.family, source.params, sample_fraction)


def start_job(state: SearchState, job: Job) -> None:
    state.registry.mark_running(job)
    trial = state.registry.get_trial(job)
    if job.key.is_refit:
        weight = state.ensemble.weights.get(trial.number, 0)
        message = "starts %s: ensemble weight %.2f, %d steps, time limit %.1f s."
        log_trial(trial, message, job.key, weight, job.fixed_steps, job.time_limit)
    else:
        logger.debug("Trial %d (%s) starts %s: time limit %.1f s.", trial.number, trial.family, job.key, job.time_limit)


def promote_trial(state: SearchState, promotion: Promotion) -> None:
    trial = promotion.trial
    state.promotion_budget -= promotion.cost_seconds
    if promotion.gain >= state.config.stopping.min_significant_gain:
        state.trial_count_at_last_gain = len(state.registry.trials)
    trial.promoted = True
    state.run.storage.save_trial(trial)
    log_trial(
        trial,
        "promoted: %sgain %.1f, estimated cost %.1f s of %.1f s spare.",
        "best of its family, " if promotion.is_family_best else "",
        promotion.gain,
        promotion.cost_seconds,
        promotion.spare_seconds,
    )
    update_ensemble(state)


def add_repeat(state: SearchState, trial: Trial) -> None:
    trial.repeat_count += 1
    message = "gets cross-validation repeat %d: the search has stagnated, and its ensemble weight is %.2f."
    log_trial(trial, message, trial.repeat_count, state.ensemble.weights[trial.number])


def save_checkpoint(state: SearchState, job: Job, checkpoint: bytes) -> None:
    trial = state.registry.get_trial(job)
    trial.finished_at = state.run.clock.elapsed
    state.run.storage.save_checkpoint(trial, job.key.number, checkpoint)


def forget_crashes(state: SearchState, node_ids: Collection[str]) -> None:
    state.crashed_fits = {fit: node_id for fit, node_id in state.crashed_fits.items() if node_id not in node_ids}


def record_result(state: SearchState, job: Job, result: JobResult) -> None:
    trial = state.registry.mark_stopped(job)
    if result.crashed and (trial.number, job.key) not in state.crashed_fits:
        state.crashed_fits[trial.number, job.key] = result.node_id  # the fit is pending again, once
        log_trial(trial, "will retry %s: %s", job.key, _summarize_error(result))
        return
    trial.finished_at = state.run.clock.elapsed
    if job.key.is_refit:
        _record_refit(state, trial, job, result)
    elif result.fit is None:
        _record_failure(state, trial, job, result)
    elif not trial.discarded:
        trial.add_fit(job.key, result.fit)
        if result.fit.stop_reason in ("pruned", "slow"):
            _prune_trial(state, trial, job, result.fit)
        else:
            state.run.storage.save_fit(trial, job.key.number, result)
    if job.key == SCREENING_KEY:
        _record_screening(state, trial)
    if trial.discarded:
        _discard_trial(state, trial)
    else:
        state.run.storage.save_trial(trial)
    update_ensemble(state)


def update_ensemble(state: SearchState) -> None:
    """Reweight the ensemble, apply the retention policy, and update the state that depends on the weights."""
    registry = state.registry
    state.ensemble.update_members(registry.get_promoted_trials())
    for trial, reason in retention.select_demotions(state):
        state.demoted_trials.add(trial.number)
        trial.promoted = False
        state.run.storage.save_trial(trial)
        log_trial(trial, "demoted: it has no ensemble weight, and %s.", reason)
    promoted_trials = registry.get_promoted_trials()
    state.ensemble.update_members(promoted_trials)
    for trial in retention.select_surplus_promotable_trials(state):
        message = "discarded: gain %.1f is not among the %d highest of its family's promotable trials."
        log_trial(trial, message, state.compute_gain(trial), state.config.retention.max_promotable_per_family)
        _discard_trial(state, trial)
    for trial in retention.select_surplus_complete_trials(state):
        message = "discarded: it has no ensemble weight, and screening loss %.5g ranks below the ensemble's candidates."
        log_trial(trial, message, trial.screening.loss)
        _discard_trial(state, trial)
    registry.required_refit_trials = refit.select_required_refit_trials(state)
    state.finalization_seconds = state.finalization_estimator.estimate_seconds(promoted_trials, state.ensemble.weights)


def log_trial(trial: Trial, message: str, *arguments: object) -> None:
    """Log `message % arguments` at INFO, after the number and the family of `trial`."""
    logger.info("Trial %d (%s) " + message, trial.number, trial.family, *arguments, stacklevel=2)


def _record_screening(state: SearchState, trial: Trial) -> None:
    trial.screened_at = trial.finished_at
    state.samplers[trial.family].tell(trial)
    if not trial.promoted:
        state.promotion_budget += state.config.promotion.budget_per_screening_second * trial.seconds
    if not trial.discarded:
        message = "screened: loss %.5g in %.1f s; the ensemble's loss was %.5g."
        log_trial(trial, message, trial.screening.loss, trial.screening.seconds, state.ensemble.loss)


def _record_refit(state: SearchState, trial: Trial, job: Job, result: JobResult) -> None:
    if trial.discarded:
        return
    reason = refit.find_rejection_reason(state, trial, job.key, result.fit) if result.fit else _summarize_error(result)
    if result.fit and reason is None:
        trial.add_fit(job.key, result.fit)
        state.run.storage.save_fit(trial, job.key.number, result)
    else:
        state.rejected_refit_trials.add(trial.number)
        log_trial(trial, "%s rejected: %s", job.key, reason)


def _record_failure(state: SearchState, trial: Trial, job: Job, result: JobResult) -> None:
    if job.key.repeat:  # the earlier repeats remain valid
        trial.repeat_count = min(trial.repeat_count, job.key.repeat)
        state.demoted_trials.add(trial.number)
        log_trial(trial, "gets no further repeat: %s failed: %s", job.key, _summarize_error(result))
    else:
        trial.error, trial.promoted, trial.discarded = result.error, False, True
        log_trial(trial, "failed on %s: %s", job.key, _summarize_error(result))


def _prune_trial(state: SearchState, trial: Trial, job: Job, fit: FitResult) -> None:
    if fit.stop_reason == "slow":
        message = "pruned: at %.3g steps/s it would not reach step %d in %.1f s."
        log_trial(trial, message, fit.steps_per_second, job.limits.min_steps, job.time_limit)
    else:
        message = "pruned after %.1f s: likelihood loss %.5g was not projected to reach the threshold %.5g."
        log_trial(trial, message, fit.seconds, fit.likelihood_loss, job.limits.loss_threshold)
    if trial.promoted:  # only a baseline trial is promoted during its screening
        params = state.retry_params[trial.family] = baseline.compute_retry_params(state, trial, job.time_limit)
        log_trial(trial, "will be retried as a new trial with learning_rate=%.3g.", params["learning_rate"])
    trial.promoted, trial.discarded = False, True


def _discard_trial(state: SearchState, trial: Trial) -> None:
    trial.discarded = True
    trial.fits = {number: replace(fit, curve=[], unaveraged_curve=[]) for number, fit in trial.fits.items()}
    state.run.storage.save_trial(trial)


def _summarize_error(result: JobResult) -> str:
    return (result.error or "").strip().rpartition("\n")[2]
