"""Describe a table and a finished search as JSON data, which the terminal, the report and MLflow all display."""

from typing import Any

import numpy as np

from autonode.data.checks import find_training_rows, find_warnings
from autonode.data.dataset import Dataset
from autonode.data.folds import SCREENING_FOLD
from autonode.families.registry import FAMILIES
from autonode.model.evaluation import EvaluationResult, evaluate_rows, read_labelled_rows
from autonode.model.predictor import Model
from autonode.report.diagnostics import compute_diagnostics, describe_calibration
from autonode.report.formatting import format_number, get_model_title
from autonode.report.summary_types import (
    Curve,
    DataDescription,
    LeaderboardRow,
    NodeComparison,
    SearchDescription,
    TrialRow,
)
from autonode.stats.metrics import METRICS, Metric
from autonode.support.messages import format_option
from autonode.tuning.context import RunContext
from autonode.tuning.selection import LeaderboardEntry, Selection
from autonode.tuning.trial import Trial

_MIN_NODE_STEPS = 200
_MAX_LATE_IMPROVEMENT = 0.03  # as a fraction of the loss, over the last third of a fit
_PARTIAL_WARNING = (
    "The time ran out before the best trial had all its folds. The model was trained on only part of the rows, and "
    "the fold that selected it also gives its score, which biases the score upward. Resume the search with more time."
)


def describe_data(name: str, dataset: Dataset, metric: Metric) -> DataDescription:
    """Describe `dataset`, whose source is displayed as `name`."""
    task, target = dataset.task, dataset.rows.labels.restore_baseline().target
    if task.is_regression:
        quartiles = task.to_target_units(np.quantile(target, [0, 0.25, 0.5, 0.75, 1])).tolist()
        distribution = dict(zip(["min", "25%", "median", "75%", "max"], quartiles, strict=True))
    else:
        counts = np.bincount(target, minlength=len(task.classes)).tolist()
        distribution = dict(zip(map(str, task.classes), counts, strict=True))
    return {
        "data": name,
        "rows": len(dataset.rows),
        "dropped_rows": dataset.dropped_row_count,
        "target": task.target,
        "target_reason": dataset.target_reason,
        "target_distribution": distribution,
        "task": task.kind,
        "positive_class": task.positive_class,
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "columns": dataset.schema.get_roles(),
        "set_aside": dataset.schema.dropped_columns,
        "split": dataset.folds.describe(),
        "warnings": find_warnings(dataset),
    }


def describe_search(run: RunContext, selection: Selection, raw_row: Any) -> SearchDescription:
    """Describe the trials and the selected models. Latency is measured on `raw_row`, a table with one row."""
    state = run.storage.state
    weights = {trial.number: weight for weight, trial in selection.ensemble.members}
    entries = filter(None, (selection.ensemble, *selection.family_bests, selection.naive, selection.constant))
    leaderboard = [_build_leaderboard_row(run, entry, selection, raw_row) for entry in entries]
    started_trials = [trial for trial in selection.trials if trial.fits or trial.error]
    trials = [_build_trial_row(run, trial, selection.losses, weights) for trial in started_trials]
    notes, warnings = _explain_missing_families(run, selection)
    test_result, test_warnings = _evaluate_test(run, selection.ensemble.model)
    warnings += test_warnings
    if undertrained := _find_undertrained_family(selection):
        notes.append(f"No verdict on NODE: the time ran out long before {get_model_title(undertrained)} converged.")
    if (max_latency := run.options.max_latency) and (latency := leaderboard[0]["latency_ms"]) > max_latency:
        warnings.append(
            f"No model met {format_option('max_latency', max_latency)}: this one takes {latency:.1f} ms a row. "
            "Try a search space of smaller models."
        )
    if (fraction := max((trial.sample_fraction for _, trial in selection.ensemble.members), default=1)) < 1:
        warnings.append(f"The time allowed training on only {fraction:.0%} of the rows. Resume the search to use more.")
    return {
        "score": leaderboard[0]["score"],
        "score_interval": leaderboard[0]["score_interval"],
        "scored_rows": len(selection.ensemble.predictions),
        "test": test_result,
        "node_against_boosters": None if undertrained else _describe_node_comparison(run, selection),
        "calibration": describe_calibration(run, selection),
        "search_warnings": [_PARTIAL_WARNING, *warnings] if selection.is_partial else warnings,
        "notes": notes,
        "run": str(run.storage.directory),
        "options": state["options"],
        "data_fingerprint": state["fingerprint"],
        "stop_reason": state["stop_reason"],
        "leaderboard": leaderboard,
        "trials": trials,
        "diagnostics": compute_diagnostics(run, selection),
    }


def _explain_missing_families(run: RunContext, selection: Selection) -> tuple[list[str], list[str]]:
    """Return notes and warnings that give a reason for each family without a leaderboard row."""
    notes, warnings = [], []
    screened = [trial for trial in selection.trials if trial.is_screened]
    best_family = min(screened, key=lambda trial: trial.screening.loss).family
    listed_families = {entry.name for entry in selection.family_bests}
    for family in (family for family in run.options.families if family not in listed_families):
        title = get_model_title(family)
        losses = [trial.screening.loss for trial in screened if trial.family == family]
        errors = [trial.error for trial in selection.trials if trial.family == family and trial.error]
        if losses:
            score = format_number(run.metric.to_score(min(losses), run.dataset.task))
            reason = f"{title} has no row, since none of its trials completed. It scored {score} on the screening fold"
            if family == best_family:
                warnings.append(f"{reason}, ahead of every other family. Resume the search with more time.")
            else:
                notes.append(f"{reason}, behind {get_model_title(best_family)}.")
        elif errors:
            warnings.append(f"No {title} trial succeeded: {errors[-1].strip().splitlines()[-1]}")
        else:
            notes.append(f"{title} has no row: the search ended before it finished a fit.")
    return notes, warnings


def _find_undertrained_family(selection: Selection) -> str | None:
    """Return NODE or the best booster, if most of its fits timed out while their loss was still falling fast."""
    compared = ("node", selection.booster_comparison.booster) if selection.booster_comparison else ()
    for entry in (entry for entry in selection.family_bests if entry.name in compared):
        fits = entry.members[0][1].fits.values()
        min_steps = _MIN_NODE_STEPS if entry.name == "node" else 0
        undertrained_count = 0
        for fit in (fit for fit in fits if fit.stop_reason == "time"):
            step_count = fit.curve[-1][0] if fit.curve else fit.best_step
            undertrained_count += step_count < min_steps or fit.late_improvement > _MAX_LATE_IMPROVEMENT
        if 2 * undertrained_count > len(fits):
            return entry.name
    return None


def _evaluate_test(run: RunContext, model: Model) -> tuple[EvaluationResult | None, list[str]]:
    """Return the result on the test rows that are not training rows, and warnings."""
    if run.options.test is None:
        return None, []
    table, labels, dropped_row_count = read_labelled_rows(model, run.options.test)
    is_new = ~find_training_rows(run.dataset, table)
    overlap = f"{np.count_nonzero(~is_new):,} of the {len(table):,} test rows are also training rows"
    if not is_new.any():
        return None, [f"{overlap}, so there is no test score."]
    result = evaluate_rows(model, table.take(is_new), labels.take(is_new), dropped_row_count, run.metric)
    warnings = [f"In the test rows: {warning}" for warning in result["warnings"]]
    if not is_new.all():
        warnings.append(f"{overlap}, so the test score excludes them.")
    return result, warnings


def _build_leaderboard_row(
    run: RunContext, entry: LeaderboardEntry, selection: Selection, raw_row: Any
) -> LeaderboardRow:
    metric, task = run.metric, run.dataset.task
    other_metrics = ("log_loss", "kl") if task.soft_labels else ("nll", "rmse") if task.has_distribution else ()
    row: LeaderboardRow = {
        "model": entry.name,
        "score": metric.to_score(entry.loss, task),
        "score_interval": list(metric.to_score_interval(entry.loss, entry.margins, task)),
        "other_scores": {
            name: METRICS[name].to_score(METRICS[name].compute_loss(selection.labels, entry.calibrated), task)
            for name in other_metrics
            if not metric.is_builtin(name)
        },
        "latency_ms": 1000 * entry.model.measure_latency(raw_row),
        "ensemble_weight": None,
        "fit_seconds": sum(trial.seconds for _, trial in entry.members),
        "megabytes": entry.model.byte_count / 1e6,
    }
    if entry.name not in FAMILIES:
        return row

    def to_scores(curve: Curve) -> Curve:
        return [(step, metric.to_score(loss, task)) for step, loss in curve]

    [(_, trial)] = entry.members
    first_repeat_fits = [fit for fold, fit in trial.fits.items() if fold < run.dataset.folds.fold_count]
    second_fit = trial.fits.get(SCREENING_FOLD + 1, trial.screening)
    if second_fit.unaveraged_curve:
        row["averaging_curves"] = {
            "averaged": to_scores(second_fit.curve),
            "last": to_scores(second_fit.unaveraged_curve),
        }
    row["ensemble_weight"] = sum(weight for weight, member in selection.ensemble.members if member.family == entry.name)
    row["trial"], row["params"] = trial.number, trial.params
    row["learning_curve"] = to_scores(trial.screening.curve)
    row["extra_scores"] = {
        name: metric.to_score(float(np.mean([fit.extra_losses[name] for fit in first_repeat_fits])), task)
        for name in trial.screening.extra_losses
    }
    return row


def _build_trial_row(run: RunContext, trial: Trial, losses: dict[int, float], weights: dict[int, float]) -> TrialRow:
    metric, task = run.metric, run.dataset.task
    screening_score = metric.to_score(trial.screening.loss, task) if trial.is_screened else None
    return {
        "number": trial.number,
        "family": trial.family,
        "params": trial.params,
        "status": trial.get_status(run.dataset.folds.fits_per_repeat),
        "score": metric.to_score(losses[trial.number], task) if trial.number in losses else screening_score,
        "screening_score": screening_score,
        "folds": len(trial.fits),
        "refits": len(trial.refits),
        "share_of_rows": trial.sample_fraction,
        "seconds": trial.seconds,
        "screened_at": trial.screened_at,
        "ensemble_weight": weights.get(trial.number, 0.0),
        "error": trial.error and trial.error.strip().splitlines()[-1],
    }


def _describe_node_comparison(run: RunContext, selection: Selection) -> NodeComparison | None:
    if not (comparison := selection.booster_comparison):
        return None
    metric, task = run.metric, run.dataset.task
    min_loss, max_loss = comparison.difference - comparison.margin, comparison.difference + comparison.margin
    low, high = sorted(metric.to_score_difference(loss, task) for loss in (min_loss, max_loss))
    outcome = "beat" if max_loss < 0 else "lost to" if min_loss > 0 else "is not significantly different from"
    difference = metric.to_score_difference(comparison.difference, task)
    return {
        "rival": comparison.booster,
        "difference": difference,
        "interval": [low, high],
        "text": f"NODE {outcome} {get_model_title(comparison.booster)}, the best booster: its {metric.name} differs by "
        f"{format_number(difference)} (95% interval {format_number(low)} to {format_number(high)}).",
    }
