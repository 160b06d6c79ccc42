"""The linear and kernel families, against independent solvers and known functions."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from tables import fit_fold, make_dataset, make_frame

from autonode.families.base import FitContext, deserialize_arrays
from autonode.families.convex import PenalizedModel, predict_from_basis
from autonode.families.early_stopping import EarlyStopping
from autonode.node.features import NodeFeatures
from autonode.stats.metrics import get_likelihood_metric


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
def test_the_solver_matches_scikit_learn(kind, monkeypatch):
    monkeypatch.setattr("autonode.families.convex._TOLERANCE", 1e-9)
    dataset = make_dataset(make_frame(kind).assign(w=np.arange(600) % 2 + 0.5), target="y", weight="w")
    task, labels = dataset.task, dataset.rows.labels
    basis, weights = np.nan_to_num(dataset.rows.table.numbers) + 1, labels.weights / labels.weights.mean()
    model = PenalizedModel(
        basis.copy(), labels, FitContext(task, EarlyStopping(labels, task, get_likelihood_metric(task), math.inf))
    )
    actual = predict_from_basis(
        basis, model.fit_coefficients(lambda each: 5 * each, lambda gradient: gradient / 600, 200), task
    )
    if kind == "regression":
        expected = Ridge(5).fit(basis, labels.target, weights).predict(basis)[:, None]
    else:
        expected = LogisticRegression(alpha=5, tol=1e-8).fit(basis, labels.target, weights).predict_proba(basis)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def make_smooth_dataset(compute_target):
    numbers = np.random.default_rng(0).normal(size=(2000, 12))
    return make_dataset(pd.DataFrame(numbers).add_prefix("x").assign(y=compute_target(numbers.T)))


def test_splines_fit_a_curve_that_one_segment_cannot():
    dataset = make_smooth_dataset(lambda x: np.cos(1.5 * x[0]))
    assert fit_fold(dataset, "linear").fit.loss < 0.2
    assert fit_fold(dataset, "linear", segments=1).fit.loss > 0.9


def test_the_learned_metric_finds_an_oblique_direction():
    dataset = make_smooth_dataset(lambda x: np.cos(x[0] + x[1] - x[2]))
    assert fit_fold(dataset, "kernel").fit.loss < 0.5 * fit_fold(dataset, "kernel", metric_iterations=0).fit.loss


def test_no_kernel_center_is_a_training_row():
    dataset = make_smooth_dataset(lambda x: x[0] * x[1])
    arrays = deserialize_arrays(fit_fold(dataset, "kernel").files["model.safetensors"])
    points = NodeFeatures.from_arrays(arrays).transform(dataset.rows.table) @ arrays["projection"]
    assert min(np.linalg.norm(points - center, axis=1).min() for center in arrays["centers"]) > 1e-3


def test_the_kernel_keeps_the_informative_columns_of_a_wide_table():
    numbers = np.random.default_rng(0).normal(size=(1000, 600))
    dataset = make_dataset(pd.DataFrame(numbers).add_prefix("x").assign(y=numbers[:, 590] + numbers[:, 3]))
    result = fit_fold(dataset, "kernel")
    assert deserialize_arrays(result.files["model.safetensors"])["projection"].any(1).sum() <= 384
    assert result.fit.loss < 0.3
