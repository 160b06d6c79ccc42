"""Choose the trials to demote or discard, because they are unlikely to join the ensemble."""

from autonode.families.registry import AUXILIARY_FAMILIES
from autonode.tuning.candidates import MAX_CANDIDATES, MAX_LOSS_RATIO, select_candidates
from autonode.tuning.policies.state import SearchState
from autonode.tuning.trial import Trial


def select_demotions(state: SearchState) -> list[tuple[Trial, str]]:
    """Return the promoted trials whose remaining folds are not worth running, each with the reason."""
    promoted_trials, demotions = state.registry.get_promoted_trials(), []
    best_loss = min((trial.screening.likelihood_loss for trial in promoted_trials), default=0)
    max_fit_count = state.config.retention.max_demotion_fit_fraction * state.folds.fits_per_repeat
    for trial in promoted_trials:
        if state.ensemble.weights[trial.number] or len(trial.fits) > max_fit_count:
            continue
        if trial.number in state.demoted_trials:
            continue
        loss = trial.screening.likelihood_loss
        if trial.family in AUXILIARY_FAMILIES:
            demotions.append((trial, "its family is auxiliary"))
        elif trial.screening.stop_reason == "time" and loss > MAX_LOSS_RATIO * best_loss:
            demotions.append((trial, f"it timed out at likelihood loss {loss:.5g}, against the best {best_loss:.5g}"))
    return demotions


def select_surplus_promotable_trials(state: SearchState) -> list[Trial]:
    """Return the promotable trials that are neither their family's best nor among its highest gains."""
    max_count, surplus_trials = state.config.retention.max_promotable_per_family, []
    ranked_trials = sorted(state.registry.get_promotable_trials(), key=state.compute_gain, reverse=True)
    for family in state.run.options.families:
        low_gain_trials = [trial for trial in ranked_trials if trial.family == family][max_count:]
        surplus_trials += [trial for trial in low_gain_trials if trial is not state.registry.get_best_trial(family)]
    return surplus_trials


def select_surplus_complete_trials(state: SearchState) -> list[Trial]:
    """Return the complete trials that have no ensemble weight and are not candidates for the final ensemble."""
    fits_per_repeat = state.folds.fits_per_repeat
    trials = [trial for trial in state.registry.get_promoted_trials() if trial.count_completed_repeats(fits_per_repeat)]
    if len(trials) <= MAX_CANDIDATES:
        return []
    candidate_numbers = {trial.number for trial in select_candidates(trials)}
    return [
        trial for trial in trials if not (state.ensemble.weights[trial.number] or trial.number in candidate_numbers)
    ]
