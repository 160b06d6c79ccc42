import numpy as np
import pytest

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.ensemble.weights import select_weights
from autonode.stats.metrics import METRICS
from autonode.support import mixtures

ROWS = np.arange(5000)


def test_weights_average_independent_errors_and_exclude_a_biased_candidate():
    target, *noise = np.random.default_rng(0).normal(size=(4, 5000, 1)).astype(np.float32)
    candidates = [target + noise[0], 9 + noise[1], target + noise[2]]
    task = Task("y", "regression", [], "double")
    weights = select_weights(candidates, ROWS, Labels(target[:, 0], None, ROWS), METRICS["rmse"], task)
    assert weights.tolist() == pytest.approx([0.5, 0, 0.5], abs=0.07)


@pytest.mark.parametrize("metric", ["nll", "crps"])
def test_distribution_weights_match_the_true_mixture_weights(metric):
    generator, task = np.random.default_rng(0), Task("y", "regression", [], "double", has_distribution=True)
    labels = Labels(np.where(generator.random(5000) < 0.25, -2, 2) + generator.normal(size=5000), None, ROWS)
    candidates = [mixtures.from_parameters(1, np.full(5000, mean), np.zeros(5000)) for mean in (-2.0, 9.0, 2.0)]
    assert select_weights(candidates, ROWS, labels, METRICS[metric], task).tolist() == pytest.approx(
        [0.25, 0, 0.75], abs=0.04
    )


@pytest.mark.parametrize(("size", "is_kept"), [(0.01, True), (100, False)])
def test_a_member_that_adds_little_is_kept_only_if_it_is_small(size, is_kept):
    target, *noise = np.random.default_rng(0).normal(size=(4, 5000, 1)).astype(np.float32)
    candidates = [target + noise[0], target + noise[1], target + 2.5 * noise[2]]  # the last lowers the loss by 4%
    labels, task = Labels(target[:, 0], None, ROWS), Task("y", "regression", [], "double")
    weights = select_weights(candidates, ROWS, labels, METRICS["rmse"], task, sizes=np.array([1, 1, size]))
    assert (weights[2] > 0) == is_kept


def test_few_positive_rows_spread_the_weights_over_equally_good_candidates():
    rng, task = np.random.default_rng(0), Task("y", "binary", [0, 1], "int64")
    logits = rng.normal(-3, 1, 5000)
    labels = Labels((rng.logistic(size=5000) < logits).astype(int), None, ROWS)
    candidates = [task.apply_inverse_link(logits + rng.normal(0, 0.2, 5000)) for _ in range(12)]
    weights = select_weights(candidates, ROWS, labels, METRICS["roc_auc"], task)
    assert weights.sum() == pytest.approx(1)
    assert weights.max() <= 0.5 and np.count_nonzero(weights) >= 4
