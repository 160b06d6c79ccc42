"""The contract that every model family must satisfy."""

import gc
import time
from dataclasses import replace

import numpy as np
import pytest
from tables import FAST_PARAMS, TASK_KINDS, fit_fold, make_dataset, make_frame

from autonode.data.table import UNKNOWN
from autonode.ensemble.weights import compute_constant_prediction
from autonode.families.base import FitContext
from autonode.families.early_stopping import FixedStepStopping
from autonode.families.registry import FAMILIES, import_family
from autonode.families.stages import StagedFold
from autonode.stats.metrics import get_likelihood_metric, resolve_metric
from autonode.tuning.space import Choice, load_space

STEP_LIMIT_PARAMS = {"node": "max_steps", "extra_trees": "trees"}
pytestmark = pytest.mark.parametrize("name", FAMILIES)


def fit_and_load(dataset, name, **options):
    outcome = fit_fold(dataset, name, **options)
    assert outcome.error is None, outcome.error
    valid = dataset.rows.take(dataset.folds.get_validation_indices(0))
    return outcome, import_family(name).load(outcome.files, dataset.task, 1), valid


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_fit_beats_the_baseline_and_saves_the_best_step(name, kind):
    dataset = make_dataset(make_frame(kind))
    outcome, predict, valid = fit_and_load(dataset, name)
    predictions, metric = predict(valid.table), get_likelihood_metric(dataset.task)
    constant = np.tile(compute_constant_prediction(valid.labels, dataset.task), (len(valid), 1))

    assert predictions.shape == constant.shape
    assert kind == "regression" or np.allclose(predictions.sum(1), 1, atol=1e-5)
    loss = metric.compute_loss(valid.labels, predictions)
    assert loss < 0.55 * metric.compute_loss(valid.labels, constant)
    assert loss == pytest.approx(min(step_loss for _, step_loss in outcome.fit.curve), 1e-4)


def test_fit_leaves_no_arrays_in_reference_cycles(name):
    """A worker runs hundreds of fits between two full garbage collections."""
    dataset = make_dataset(make_frame())
    fit_fold(dataset, name)  # importing and compiling also create garbage
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert fit_fold(dataset, name).fit
        gc.collect()
        assert not [each for each in gc.get_referents(*gc.garbage) if hasattr(type(each), "nbytes")]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_metric_selects_the_best_step(name):
    dataset = make_dataset(make_frame("regression"))
    outcome, predict, valid = fit_and_load(dataset, name, metric="mae")
    saved_model_loss = resolve_metric("mae", dataset.task).compute_loss(valid.labels, predict(valid.table))
    assert saved_model_loss == pytest.approx(min(loss for _, loss in outcome.fit.curve), 1e-4)


def test_single_row_predictions_match_the_batch_with_unseen_values(name):
    _, predict, valid = fit_and_load(make_dataset(make_frame()), name)
    table = valid.table
    table.codes[:3], table.numbers[2:5] = UNKNOWN, np.nan
    batch_predictions = predict(table)
    assert np.isfinite(batch_predictions).all()
    np.testing.assert_allclose([predict(table.take([row]))[0] for row in range(6)], batch_predictions[:6], atol=1e-5)


@pytest.mark.parametrize("columns", [["size"], ["colour"], ["shop"]])
def test_fit_accepts_a_single_numeric_or_categorical_column(name, columns):
    _, predict, valid = fit_and_load(make_dataset(make_frame()[[*columns, "y"]]), name)
    assert predict(valid.table).shape == (len(valid), 2)


def test_class_absent_from_training_keeps_its_output_column(name):
    frame = make_frame("multiclass")
    frame.loc[0, "y"] = -5  # sorts first, so it is assigned to fold 0 and shifts the other class indices
    dataset = make_dataset(frame)
    assert 0 in dataset.folds.get_validation_indices(0)
    _, predict, valid = fit_and_load(dataset, name)
    predictions = predict(valid.table)
    assert predictions.shape == (len(valid), 4)
    assert np.mean(predictions.argmax(1) == valid.labels.target) > 0.7


def test_sample_weights_shift_the_predictions(name):
    frame = make_frame()[["noise", "y"]]
    dataset = make_dataset(frame.assign(w=np.where(frame["y"] == "yes", 20, 1)), target="y", weight="w")
    params = {"min_samples_leaf": 20} if name == "extra_trees" else {}
    _, predict, valid = fit_and_load(dataset, name, **params)
    assert predict(valid.table)[:, 1].mean() > 0.8


def test_expired_deadline_still_returns_a_model(name):
    outcome, predict, valid = fit_and_load(make_dataset(make_frame()), name, seconds=0)
    assert (outcome.fit.stop_reason, outcome.fit.best_step) == ("time", 1)
    assert np.isfinite(predict(valid.table)).all()


def test_fit_stops_early_on_noise(name):
    limit = {STEP_LIMIT_PARAMS.get(name, "max_rounds"): 100_000}
    outcome, _, _ = fit_and_load(make_dataset(make_frame()[["noise", "y"]]), name, **limit)
    assert outcome.fit.stop_reason == "converged"


def test_same_seed_reproduces_the_predictions(name):
    dataset = make_dataset(make_frame())
    np.testing.assert_array_equal(*(fit_fold(dataset, name, seed=3).predictions for _ in range(2)))


def test_refit_runs_for_the_fixed_step_count(name):
    dataset = make_dataset(make_frame())
    sample = dataset.rows.take(slice(8))
    early_stopping = FixedStepStopping(sample.labels, dataset.task, time.monotonic() + 600, 20)
    params = load_space()[name].defaults | FAST_PARAMS[name]
    StagedFold(dataset.rows, sample.table).fit(name, params, FitContext(dataset.task, early_stopping))
    assert 20 <= early_stopping.best_step < 25


def test_predict_accepts_read_only_arrays(name):
    dataset = make_dataset(make_frame()[["size", "y"]])
    _, predict, valid = fit_and_load(dataset, name)
    numbers = valid.table.numbers.copy()
    numbers.flags.writeable = False
    np.testing.assert_array_equal(predict(replace(valid.table, numbers=numbers)), predict(valid.table))


@pytest.mark.parametrize("space", ["default", "paper", "ablation"])
@pytest.mark.parametrize("end", [0, -1])
def test_fit_succeeds_at_both_bounds_of_the_builtin_spaces(name, space, end):
    params = {
        key: (parameter.choices if isinstance(parameter, Choice) else (parameter.low, parameter.high))[end]
        for key, parameter in load_space(space)[name].parameters.items()
    }
    size_limits = {STEP_LIMIT_PARAMS.get(name, "max_rounds"): 2} | ({"total_trees": 16} if name == "node" else {})
    outcome = fit_fold(make_dataset(make_frame("multiclass", 200)), name, **params | size_limits)
    assert outcome.error is None, outcome.error
