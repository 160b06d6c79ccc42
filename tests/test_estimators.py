import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import config_context
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from tables import make_frame

from autonode import InputError, NodeClassifier, NodeRegressor
from autonode.families import node

SMALL_PARAMS = {"total_trees": 16, "depth": 3, "params": {"max_steps": 100}}


EXPECTED_FAILED_CHECKS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "repeating rows changes the batches and the held-out rows"
    for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [NodeClassifier(**SMALL_PARAMS), NodeRegressor(**SMALL_PARAMS)],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("estimator", "kind"), [(NodeClassifier, "multiclass"), (NodeRegressor, "regression")])
def test_a_raw_frame_works_in_a_pipeline_under_cross_validation(estimator, kind):
    frame = make_frame(kind)
    pipeline = make_pipeline(FunctionTransformer(), estimator(**SMALL_PARAMS))
    assert cross_val_score(pipeline, frame.drop(columns="y"), frame["y"], cv=2).min() > 0.75


@pytest.mark.parametrize(
    ("refit", "refit_params", "expected_row_count"),
    [
        (None, {}, 600),
        (False, {}, 540),
        (None, {"max_steps": 8}, 540),
        (None, {"learning_rate": 1e-9}, 540),
    ],
    ids=["default", "disabled", "incomplete", "higher loss"],
)
def test_a_successful_refit_on_every_row_replaces_the_first_network(
    monkeypatch, refit, refit_params, expected_row_count
):
    fit, files_by_row_count = node.fit, {}

    def record_fit(data, params, context):
        files_by_row_count[len(data.train)] = fit(data, params | (refit_params if files_by_row_count else {}), context)
        return files_by_row_count[len(data.train)]

    monkeypatch.setattr(node, "fit", record_fit)
    X, y = (frame := make_frame("regression")).drop(columns="y"), frame["y"]
    [(_, bag)] = NodeRegressor(**SMALL_PARAMS, refit=refit).fit(X, y).model_.members
    assert bag.fits == [files_by_row_count[expected_row_count]]


def fit_and_predict(_=None):
    frame = make_frame("regression")
    return (
        NodeRegressor(**SMALL_PARAMS, distribution=True).fit(frame.drop(columns="y"), frame["y"]).model_.predict(frame)
    )


@contextmanager
def use_float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting",
    [
        torch.no_grad,
        torch.inference_mode,
        use_float64_by_default,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_a_fit_is_the_same_under_the_callers_torch_settings(setting):
    with setting():
        predictions = fit_and_predict()
    np.testing.assert_array_equal(predictions, fit_and_predict())


def test_a_fit_preserves_the_callers_random_state_on_every_device(monkeypatch):
    reseeded, before = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", reseeded.append)
    fit_and_predict()
    assert torch.equal(torch.get_rng_state(), before)
    assert not reseeded


def test_fits_on_several_threads_equal_a_sequential_fit():
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(fit_and_predict, range(3))), [fit_and_predict()] * 3)


def test_a_process_that_is_forked_after_a_fit_can_fit_too():
    script = """if True:
        import multiprocessing, numpy, autonode
        rows = numpy.random.default_rng(0).normal(size=(400, 3))
        def fit_and_score():
            return autonode.NodeRegressor(params={"max_steps": 60}).fit(rows, rows[:, 0]).score(rows, rows[:, 0])
        fit_and_score()
        with multiprocessing.get_context("fork").Pool(1) as processes:
            print(processes.apply_async(fit_and_score).get(100))
    """
    assert float(subprocess.check_output([sys.executable, "-c", script], timeout=300)) > 0.8


def test_masked_values_are_missing():
    values = np.random.default_rng(0).normal(size=(200, 2))
    regressor, masked = NodeRegressor(**SMALL_PARAMS).fit(values, values.sum(1)), np.ma.masked_greater(values, 1)
    np.testing.assert_array_equal(regressor.predict(masked), regressor.predict(masked.filled(np.nan)))


def test_an_invalid_parameter_is_named():
    frame = make_frame()
    with pytest.raises(InputError, match="depth should be an integer from 1 to 12"):
        NodeClassifier(depth=40).fit(frame[["size"]], frame["y"])


def test_any_differentiable_loss_trains_and_stops_the_fit():
    def compute_pinball_loss(values, targets):
        return torch.maximum(0.9 * (targets - values), 0.1 * (values - targets))

    size, noise = np.random.default_rng(0).normal(size=(2, 3000, 1))
    y = (500 + 20 * size + 10 * noise)[:, 0]
    regressor = NodeRegressor(total_trees=16, depth=3, loss=compute_pinball_loss).fit(size, y)
    assert (y < regressor.predict(size)).mean() == pytest.approx(0.9, abs=0.04)

    def compute_weighted_loss(logits, classes):
        return torch.nn.functional.cross_entropy(logits, classes, weight=torch.tensor([1.0, 20.0]))

    assert NodeClassifier(**SMALL_PARAMS, loss=compute_weighted_loss).fit(size, y > 500).predict(size).mean() > 0.65
    with pytest.raises(InputError, match="a value for each row"):
        NodeClassifier(**SMALL_PARAMS, loss=compute_weighted_loss).fit(size, y > 500, sample_weight=np.ones(3000))


def test_one_regressor_has_intervals_and_optionally_a_density():
    frame, new = make_frame("regression", 4000), make_frame("regression", 2000, 1)
    model = NodeRegressor(**SMALL_PARAMS, distribution=True).fit(frame.drop(columns="y"), frame["y"]).model_
    bounds = model.predict_interval(new, 0.8)
    assert new["y"].between(bounds["lower"], bounds["upper"]).mean() == pytest.approx(0.8, abs=0.06)
    assert model.predict_density(new[:1], range(700, 1300)).sum(axis=1).item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "params", [{"loss": "brier"}, {"link": "sparsemax"}, {"link": "entmax", "label_smoothing": 0.1}]
)
@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_the_other_losses_and_links_learn(kind, params):
    X, y = (frame := make_frame(kind)).drop(columns="y"), frame["y"]
    classifier = NodeClassifier(total_trees=16, depth=3, params=params | {"max_steps": 100, "groups": 1}).fit(X, y)
    assert classifier.score(X, y) > 0.85
    assert params != {"link": "sparsemax"} or (classifier.predict_proba(X) == 0).any()


def test_a_fit_writes_no_file_and_its_html_shows_the_escaped_model():
    frame, regressor = make_frame("regression", 100), NodeRegressor(**SMALL_PARAMS, refit=False)
    assert "NodeRegressor" in regressor._repr_html_()
    regressor.fit(frame[["size"]], frame["y"].rename("<blink>"))
    assert not list(Path().iterdir())
    for html in (regressor._repr_html_(), regressor._repr_mimebundle_()["text/html"]):
        assert "&lt;blink&gt;" in html
        assert "<blink>" not in html
    with config_context(display="text"):
        assert not hasattr(regressor, "_repr_html_")
        assert "text/html" not in regressor._repr_mimebundle_()
