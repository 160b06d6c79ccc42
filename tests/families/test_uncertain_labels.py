"""Every family learns soft labels, distributions and labels with known errors."""

import numpy as np
import pandas as pd
import pytest
from tables import fit_fold, make_dataset, make_soft_label_frame

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.families.boosting import make_custom_objective
from autonode.families.registry import FAMILIES, import_family
from autonode.stats.metrics import METRICS
from autonode.support import mixtures

parametrize_families = pytest.mark.parametrize("name", FAMILIES)


def fit_and_predict(dataset, name, **params):
    outcome = fit_fold(dataset, name, **params)
    assert outcome.error is None, outcome.error
    valid = dataset.rows.take(dataset.folds.get_validation_indices(0))
    return valid, import_family(name).load(outcome.files, dataset.task, 1)(valid.table)


@parametrize_families
@pytest.mark.parametrize("columns", [["a"], ["a", "b", "c"]])
def test_family_learns_soft_labels(name, columns):
    dataset = make_dataset(make_soft_label_frame(1500)[["x", "z", *columns]], soft_labels=columns)
    valid, probabilities = fit_and_predict(dataset, name)
    assert METRICS["kl"].compute_loss(valid.labels, probabilities) < 0.01


@parametrize_families
@pytest.mark.parametrize("error", [0, 4])
def test_family_learns_heteroscedastic_noise_plus_the_label_error(name, error):
    size, noise = np.random.default_rng(0).normal(size=(2, 4000))
    frame = pd.DataFrame({"size": size, "error": error, "y": 100 + 3 * size + noise * np.where(size > 0, 3, 1)})
    dataset = make_dataset(frame, target="y", target_error="error")
    valid, distributions = fit_and_predict(dataset, name, **({"components": 1} if name == "node" else {}))
    lower, upper = (mixtures.compute_quantile(distributions, level) for level in (0.1587, 0.8413))
    scales = (upper - lower) / 2 * dataset.task.scale
    is_noisy = valid.table.numbers[:, 0] > 0
    assert [scales[~is_noisy].mean(), scales[is_noisy].mean()] == pytest.approx(np.hypot([1, 3], error), rel=0.2)


def test_soft_label_objective_matches_expanded_weighted_rows():
    rng, task = np.random.default_rng(0), Task("y", "multiclass", [0, 1, 2], "int64", soft_labels=["a", "b", "c"])
    soft_labels, raw, weights = rng.dirichlet(np.ones(3), 20), rng.normal(size=(20, 3)), rng.random(20)
    labels = Labels(soft_labels.argmax(1), weights, np.arange(20), soft_labels)
    rows, expanded_labels = labels.expand_soft_labels()
    one_hot_labels = Labels(
        expanded_labels.target, expanded_labels.weights, expanded_labels.group_ids, np.eye(3)[expanded_labels.target]
    )
    soft_derivatives = make_custom_objective(labels, task)(raw, None)
    expanded_derivatives = make_custom_objective(one_hot_labels, task)(raw[rows], None)
    for soft, expanded in zip(soft_derivatives, expanded_derivatives, strict=True):
        np.testing.assert_allclose(soft, expanded.reshape(20, 3, 3).sum(1), atol=1e-9)
