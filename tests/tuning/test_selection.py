"""The model and the scores that a search selects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from searches import InProcessSearch, run_quick_search
from tables import make_dataset, make_frame

import autonode
from autonode.data.table import Labels
from autonode.ensemble.calibration import fit_calibration
from autonode.stats.confidence_intervals import estimate_margins
from autonode.stats.metrics import METRICS
from autonode.tuning import ensemble_builder
from autonode.tuning.fitter import Fitter

FRAME = make_frame(rows=400)


def compute_uniform_weights(candidates, *_):
    return np.full(len(candidates), 1 / len(candidates))


@pytest.mark.parametrize("metric", ["roc_auc", "accuracy"])
def test_underconfident_probabilities_are_calibrated(metric):
    generator = np.random.default_rng(0)
    logits = generator.normal(-2, 1.5, 5000)
    labels = Labels((generator.random(5000) < 1 / (1 + np.exp(-logits))).astype(int), None, np.arange(5000))
    task = make_dataset(FRAME).task
    true, flat = task.apply_inverse_link(logits), task.apply_inverse_link(-1.5 + 0.1 * (logits + 1.5))
    calibrated = fit_calibration(flat, np.arange(5000), labels, METRICS[metric], task).apply(flat)
    assert METRICS["log_loss"].compute_loss(labels, calibrated) < 1.02 * METRICS["log_loss"].compute_loss(labels, true)


def test_ranking_metric_never_gives_the_constant_a_weight(monkeypatch):
    search = InProcessSearch(FRAME, metric="roc_auc", trials=2).run()
    monkeypatch.setattr(ensemble_builder, "select_weights", compute_uniform_weights)
    assert search.select_models().ensemble.model.constant is None


@pytest.mark.parametrize("options", [{}, {"time_column": "noise"}])
def test_ensemble_that_ranks_below_a_member_is_replaced(options, monkeypatch):
    search = InProcessSearch(make_frame("regression", 400), families="lightgbm,xgboost", trials=2, **options)

    def bias_xgboost(job, result):
        return replace(result, predictions=result.predictions + 2 * (job.family == "xgboost"))

    search.run(transform_outcome=bias_xgboost)
    monkeypatch.setattr(ensemble_builder, "select_weights", compute_uniform_weights)
    selection = search.select_models()
    assert [(weight, trial.family) for weight, trial in selection.ensemble.members] == [(1, "lightgbm")]
    assert selection.ensemble.loss == selection.family_bests[0].loss


def test_every_family_has_a_row_or_a_reason_and_undertrained_node_is_not_compared(without_services, monkeypatch):
    run_job = Fitter.run_job

    def run_with_node_timeout(self, job):
        result = run_job(self, job)
        return (
            replace(result, fit=replace(result.fit, stop_reason="time", late_improvement=0.2))
            if job.family == "node"
            else result
        )

    monkeypatch.setattr(Fitter, "run_job", run_with_node_timeout)
    summary = run_quick_search(FRAME, families="lightgbm,node,catboost", trials=2).summary
    assert "node" in [row["model"] for row in summary["leaderboard"]]
    assert summary["node_against_boosters"] is None
    assert [note.split(":")[0] for note in summary["notes"]] == ["CatBoost has no row", "No verdict on NODE"]


def test_score_interval_covers_a_heavy_tailed_error():
    generator, covered_count = np.random.default_rng(0), 0
    variance = (np.exp(0.64) - 1) * np.exp(0.64)
    for _ in range(100):
        labels, predictions = (
            Labels(generator.lognormal(0, 0.8, 300), None, np.arange(300)),
            np.full((300, 1), np.exp(0.32)),
        )
        loss, (below, above) = (
            METRICS["rmse"].compute_loss(labels, predictions),
            estimate_margins(METRICS["rmse"], labels, predictions),
        )
        covered_count += loss - below <= np.sqrt(variance) <= loss + above
    assert covered_count >= 90


def test_search_issues_python_warnings_for_leaks_and_failed_logging(without_services, monkeypatch):
    monkeypatch.setattr("autonode.pipeline.finalization.Finalizer._log_to_mlflow", lambda *_: 1 / 0)
    with pytest.warns(autonode.AutonodeWarning) as caught:
        run_quick_search(FRAME.assign(leak=FRAME["y"]))
    leak_message, logging_message = (str(each.message) for each in caught if each.category is autonode.AutonodeWarning)
    assert "'leak' predicts" in leak_message
    assert "logging it to MLflow failed" in logging_message


def test_estimator_keeps_the_original_labels_and_target_name(without_services):
    X, y = FRAME[["size"]], pd.Series(1 + (FRAME["y"] == "yes"), name="outcome")
    options = {"error_cost": {1: 9}, "families": "lightgbm", "trials": 1}
    estimator = autonode.AutoNodeClassifier(options=options).fit(X, y)
    task = estimator.model_.task
    assert (task.target, task.classes, task.costs) == ("outcome", [1, 2], [9, 1])
    assert np.mean(estimator.predict(X) == 1) > np.mean(y == 1) + 0.1
    np.testing.assert_array_equal(estimator.model_.predict(X), estimator.predict(X))
