import time

import numpy as np
import pytest
from tables import fit_fold, make_dataset, make_frame

from autonode.data.folds import SCREENING_KEY
from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.families import catboost
from autonode.families.early_stopping import EarlyStopping, FixedStepStopping, PruningLimits
from autonode.stats.metrics import METRICS
from autonode.tuning.fitter import FitResources, Fitter
from autonode.tuning.space import load_space
from autonode.tuning.trial import Job

REGRESSION_TASK = Task("y", "regression", [], "double")
BINARY_TASK = Task("y", "binary", [0, 1], "int64")


def replay_losses(losses, stopping_steps=1000, limits=None):
    early_stopping = EarlyStopping(
        Labels(np.zeros(10), None, np.arange(10)), REGRESSION_TASK, METRICS["rmse"], 1e18, limits
    )
    for step, loss in enumerate(losses, 1):
        if not early_stopping.update(step, np.full((10, 1), loss), stopping_steps):
            break
    return early_stopping


def test_predictions_come_from_the_best_step():
    early_stopping = replay_losses([0.5, 0.3, 0.4])
    assert early_stopping.best_step == 2
    np.testing.assert_allclose(early_stopping.predictions, 0.3)


def test_fit_converges_after_stopping_steps_without_improvement():
    early_stopping = replay_losses([0.5, 0.3, *[0.4] * 9], stopping_steps=3)
    assert (early_stopping.stop_reason, early_stopping.curve[-1][0]) == ("converged", 5)


def test_only_a_flat_curve_above_the_threshold_is_pruned():
    assert (
        replay_losses(0.9 + 0.01 / np.arange(1, 20), limits=PruningLimits(loss_threshold=0.5)).stop_reason == "pruned"
    )
    assert replay_losses(np.linspace(1, 0.1, 12), limits=PruningLimits(loss_threshold=0.5)).stop_reason == "limit"


def test_step_selection_does_not_bias_the_stored_predictions():
    rng, metric = np.random.default_rng(0), METRICS["roc_auc"]
    cross_fitted_scores, best_step_scores = [], []
    for _ in range(30):
        labels = Labels(rng.integers(2, size=200), None, np.arange(200))
        early_stopping = EarlyStopping(labels, BINARY_TASK, metric, np.inf)
        for step in range(1, 30):
            early_stopping.record_predictions(step, BINARY_TASK.apply_inverse_link(rng.normal(size=200)))
        cross_fitted_scores.append(-metric.compute_loss(labels, early_stopping.predictions))
        best_step_scores.append(-dict(early_stopping.curve)[early_stopping.best_step])
    assert np.mean(best_step_scores) > 0.56
    assert np.mean(cross_fitted_scores) == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize(("seconds", "expected"), [(600, (True, "limit")), (0, (False, "time"))])
def test_fixed_step_stopping_reports_an_expired_deadline(seconds, expected):
    early_stopping = FixedStepStopping(
        Labels(np.zeros(10), None, np.arange(10)), REGRESSION_TASK, time.monotonic() + seconds, 5
    )
    assert (early_stopping.update(1, np.zeros((10, 1)), 1000), early_stopping.stop_reason) == expected


def test_diverging_fit_returns_an_error():
    outcome = fit_fold(make_dataset(make_frame("regression")), "node", learning_rate=1e30)
    assert "diverged" in outcome.error


def test_catboost_meets_the_deadline_without_callbacks():
    dataset = make_dataset(make_frame("regression"))
    rows, task = dataset.rows, dataset.task
    pool = catboost._build_pool(rows.table, 1, label=rows.labels.target)
    library_params = {"iterations": 50, "logging_level": "Silent", "allow_writing_files": False, "thread_count": 1}

    def fit_until(early_stopping):
        model = catboost.fit_without_callbacks(library_params, pool, pool, 99, early_stopping)
        return model.tree_count_, early_stopping.stop_reason

    now, metric = time.monotonic(), METRICS["rmse"]
    assert fit_until(EarlyStopping(rows.labels, task, metric, now)) == (1, "time")
    assert fit_until(EarlyStopping(rows.labels, task, metric, now + 600)) == (50, "limit")
    assert fit_until(FixedStepStopping(rows.labels, task, now + 600, 7)) == (7, "limit")


def test_catboost_gpu_parameters_are_valid_for_multiclass(monkeypatch):
    """CatBoost checks its options before it probes for a GPU."""
    monkeypatch.setattr(catboost, "MIN_GPU_CELL_COUNT", 0)
    dataset = make_dataset(make_frame("multiclass"))
    job = Job(
        0,
        "catboost",
        load_space()["catboost"].defaults | {"max_rounds": 5},
        SCREENING_KEY,
        0,
        60,
        time.monotonic() + 60,
    )
    error = Fitter(dataset, METRICS["log_loss"], FitResources(devices=("cuda:0",))).run_job(job).error
    assert error is None or "CUDA" in error.strip().splitlines()[-1], error
