"""Select the final model from the finished trials, with scores that the selection does not bias."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autonode.data.table import LabeledTable, Labels
from autonode.errors import SearchError
from autonode.families.registry import BOOSTERS
from autonode.model.predictor import Model
from autonode.support.messages import format_command
from autonode.tuning.candidates import MAX_LOSS_RATIO, select_candidates
from autonode.tuning.context import RunContext
from autonode.tuning.ensemble_builder import EnsembleBuilder, LeaderboardEntry
from autonode.tuning.model_builder import ModelBuilder
from autonode.tuning.out_of_fold import OutOfFoldScorer
from autonode.tuning.screening_ensemble import ScreeningEnsemble
from autonode.tuning.trial import Trial

logger = logging.getLogger(__name__)

_MIN_SINGLE_TRIAL_MARGINS = 2.0  # paired margins of error: the best of many trials is often ahead by one by chance


@dataclass(frozen=True)
class BoosterComparison:
    """A paired comparison of the best NODE with the best booster."""

    booster: str
    difference: float  # NODE's loss minus the booster's
    margin: float


@dataclass(frozen=True)
class Selection:
    ensemble: LeaderboardEntry
    family_bests: list[LeaderboardEntry]  # by ascending loss
    constant: LeaderboardEntry
    naive: LeaderboardEntry | None  # a time split's forecast from the latest rows
    trials: list[Trial]
    labels: Labels  # of the scored rows
    losses: dict[int, float]  # on the scored rows, by the number of each compared trial
    booster_comparison: BoosterComparison | None
    is_partial: bool  # the model is the best screened trial, because no competitive trial is complete
    held_out: tuple[Model, LabeledTable]  # the ensemble's models of one fold, and rows that they were not trained on
    conformal_residuals: tuple[np.ndarray, np.ndarray] | None  # see `EnsembleBuilder`


def select_models(run: RunContext, row: Any = None) -> Selection:
    """Build and score the ensemble, the best model of each family, and the baselines.

    Args:
        run: The run, whose saved trials are compared.
        row: One raw input row, on which the candidates are timed if `max_latency` is set.

    Raises:
        SearchError: If no trial has a usable fit.
    """
    trials = run.storage.load_trials()
    compared_trials, is_partial = _select_compared_trials(run, trials)
    scorer, model_builder = OutOfFoldScorer(run, is_partial), ModelBuilder(run, is_partial)
    builder = EnsembleBuilder(run, scorer, model_builder)

    candidates: list[Trial | None] = [*select_candidates(compared_trials)[: 1 if is_partial else None]]
    if _can_use_constant(run):
        candidates.append(None)
    latency_fractions = model_builder.measure_latency_fractions(candidates, row) if run.options.max_latency else None
    ensemble = builder.build_entry("ensemble", candidates, latency_fractions)

    losses = {trial.number: scorer.compute_trial_loss(trial) for trial in compared_trials}
    best_trials = {trial.family: trial for trial in sorted(compared_trials, key=lambda trial: -losses[trial.number])}
    family_bests = [builder.build_entry(family, [trial]) for family, trial in best_trials.items()]
    family_bests.sort(key=lambda entry: entry.loss)

    # A time split scores each window with weights from the windows before it, which may be far from the final
    # weights. So there an ensemble of one trial takes that trial's score, and any improvement on it counts.
    is_ordered = run.dataset.folds.is_ordered
    if is_ordered and len(ensemble.members) == 1:
        ensemble = builder.build_entry("ensemble", [ensemble.members[0][1]])
    if latency_fractions is not None:
        candidates = [trial for trial, fraction in zip(candidates, latency_fractions, strict=True) if fraction <= 1]
    if best_entry := next((entry for entry in family_bests if entry.members[0][1] in candidates), None):
        ensemble = _select_ensemble_or_trial(ensemble, best_entry, scorer, is_ordered)

    constant, times = builder.build_entry("constant", [None]), run.dataset.folds.times
    return Selection(
        ensemble=ensemble,
        family_bests=family_bests,
        constant=constant,
        naive=None if times is None else builder.build_naive_entry(constant, times),
        trials=trials,
        labels=scorer.scored_labels,
        losses=losses,
        booster_comparison=_compare_node_with_boosters(family_bests, scorer),
        is_partial=is_partial,
        held_out=builder.build_held_out_model(ensemble),
        conformal_residuals=builder.conformal_residuals,
    )


def _select_compared_trials(run: RunContext, trials: Sequence[Trial]) -> tuple[list[Trial], bool]:
    """Return the trials to compare, and whether they can be compared on the screening fold only."""
    screened_trials = [trial for trial in trials if trial.is_screened and not trial.discarded]
    if not screened_trials:
        raise SearchError(_explain_no_trials(run, trials))
    fits_per_repeat = run.dataset.folds.fits_per_repeat
    complete_trials = [trial for trial in screened_trials if trial.get_status(fits_per_repeat) == "complete"]
    best_trial = select_candidates(screened_trials)[0]
    if complete_trials and not _is_far_better(run, best_trial, select_candidates(complete_trials)):
        return complete_trials, False
    logger.info(
        "Trial %d (%s) selected by its screening: no complete trial is competitive.",
        best_trial.number,
        best_trial.family,
    )
    return screened_trials, True


def _is_far_better(run: RunContext, trial: Trial, complete_trials: Sequence[Trial]) -> bool:
    """Return whether the screening model of `trial` is better by more than bagging and refits can compensate."""
    if run.dataset.folds.is_ordered or run.options.max_latency:  # it would lack the latest rows, or might be too slow
        return False
    best_complete_loss = min(other.screening.likelihood_loss for other in complete_trials)
    if best_complete_loss <= MAX_LOSS_RATIO * trial.screening.likelihood_loss:
        return False
    ensemble = ScreeningEnsemble(run)
    ensemble.update_members(complete_trials)
    return ensemble.is_outperformed_by(trial)


def _can_use_constant(run: RunContext) -> bool:
    """Return whether the constant predictor may join the ensemble, which it regularizes on a noisy table.

    Under a time split it would only fit the drift, and a ranking or decision metric cannot detect how much it
    flattens the probabilities.
    """
    return not run.dataset.folds.is_ordered and (run.metric.is_proper_scoring_rule or run.dataset.task.is_regression)


def _select_ensemble_or_trial(
    ensemble: LeaderboardEntry, single: LeaderboardEntry, scorer: OutOfFoldScorer, is_ordered: bool
) -> LeaderboardEntry:
    """Return `single`, renamed, if validation ranks it above `ensemble`."""
    margin = 0.0
    if not is_ordered:
        margin = _MIN_SINGLE_TRIAL_MARGINS * scorer.compute_paired_margin(ensemble.predictions, single.predictions)
    if ensemble.loss - single.loss > margin:
        logger.info(
            "The best %s trial replaces the ensemble: loss %.5g against %.5g.", single.name, single.loss, ensemble.loss
        )
        return replace(single, name="ensemble")
    return ensemble


def _compare_node_with_boosters(
    family_bests: Sequence[LeaderboardEntry], scorer: OutOfFoldScorer
) -> BoosterComparison | None:
    node = next((entry for entry in family_bests if entry.name == "node"), None)
    booster = next((entry for entry in family_bests if entry.name in BOOSTERS), None)
    if node is None or booster is None:
        return None
    margin = scorer.compute_paired_margin(node.predictions, booster.predictions)
    return BoosterComparison(booster.name, node.loss - booster.loss, margin)


def _explain_no_trials(run: RunContext, trials: Sequence[Trial]) -> str:
    directory = run.storage.directory
    errors = {trial.family: trial.error.strip().splitlines()[-1] for trial in trials if trial.error}
    if not errors:
        return f"No trial finished in the time budget. Extend it with: {format_command('resume', directory, time='1m')}"
    causes = "".join(f"\n  {family}: {error}" for family, error in errors.items())
    return f"Every trial failed. The tracebacks are in {directory / 'trials'}.{causes}"
