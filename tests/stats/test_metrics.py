import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as oracle

from autonode.data.metric_names import get_metric_task
from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.errors import InputError
from autonode.stats.confidence_intervals import compute_margin_of_error
from autonode.stats.metrics import METRICS, resolve_metric
from autonode.support.messages import use_command_line_syntax

REGRESSION_TASK = Task("y", "regression", [], "double", offset=100, scale=20)


def make_classification_case(class_count, weighted):
    rng = np.random.default_rng(0)
    y_true = rng.integers(class_count, size=300)
    odds = rng.integers(1, 6, (300, class_count)) + 2 * np.eye(class_count)[y_true]  # few values, so many ties
    return Labels(y_true, rng.random(300) if weighted else None, np.arange(300)), odds / odds.sum(1, keepdims=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_metrics_match_scikit_learn(class_count, weighted):
    labels, probabilities = make_classification_case(class_count, weighted)
    task = Task("y", "binary" if class_count == 2 else "multiclass", list(range(class_count)), "int64")
    y_true, weights, y_pred = labels.target, {"sample_weight": labels.weights}, probabilities.argmax(1)
    one_hot, scores = (
        (y_true, probabilities[:, 1]) if class_count == 2 else (np.eye(class_count)[y_true], probabilities)
    )
    expected = {
        "log_loss": oracle.log_loss(y_true, probabilities, **weights),
        "brier": oracle.brier_score_loss(y_true, scores, **weights),
        "roc_auc": oracle.roc_auc_score(one_hot, scores, **weights),
        "average_precision": oracle.average_precision_score(one_hot, scores, **weights),
        "accuracy": oracle.accuracy_score(y_true, y_pred, **weights),
        "error_rate": oracle.zero_one_loss(y_true, y_pred, **weights),
        "balanced_accuracy": oracle.balanced_accuracy_score(y_true, y_pred, **weights),
        "f1": oracle.f1_score(y_true, y_pred, average="binary" if class_count == 2 else "macro", **weights),
    }
    actual = {
        name: METRICS[name].to_score(METRICS[name].compute_loss(labels, probabilities), task) for name in expected
    }
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("rmse", oracle.root_mean_squared_error),
        ("mse", oracle.mean_squared_error),
        ("mae", oracle.mean_absolute_error),
        ("r2", oracle.r2_score),
    ],
)
def test_regression_scores_are_in_target_units(name, function):
    y_true, y_pred, weights = np.random.default_rng(0).random((3, 50))
    expected = function(100 + 20 * y_true, 100 + 20 * y_pred, sample_weight=weights)
    for metric in (METRICS[name], resolve_metric(function, REGRESSION_TASK, name == "r2")):
        loss = metric.compute_loss(Labels(y_true, weights, np.arange(50)), y_pred[:, None])
        assert metric.to_score(loss, REGRESSION_TASK) == pytest.approx(expected)


def test_cross_entropy_equals_entropy_plus_kl_also_on_expanded_rows():
    (soft_labels, probabilities), weights = (
        np.random.default_rng(0).dirichlet(np.ones(4), (2, 50)),
        np.linspace(1, 2, 50),
    )
    labels = Labels(soft_labels.argmax(1), weights, np.arange(50), soft_labels)
    entropy, kl = (
        np.average(stats.entropy(soft_labels, other, axis=1), weights=weights) for other in (None, probabilities)
    )
    rows, expanded_labels = labels.expand_soft_labels()
    assert METRICS["kl"].compute_loss(labels, probabilities) == pytest.approx(kl)
    assert METRICS["log_loss"].compute_loss(labels, probabilities) == pytest.approx(entropy + kl)
    assert METRICS["log_loss"].compute_loss(expanded_labels, probabilities[rows]) == pytest.approx(entropy + kl)


def test_inapplicable_metric_error_lists_the_alternatives():
    with pytest.raises(InputError, match="rmse, mse, mae, r2"):
        resolve_metric("accuracy", REGRESSION_TASK)


def test_missing_option_is_named_in_the_callers_syntax():
    task = Task("y", "binary", [0, 1], "int64")
    with pytest.raises(InputError, match="metric='kl' needs soft_labels="):
        resolve_metric("kl", task)
    with use_command_line_syntax(), pytest.raises(InputError, match="--metric kl needs --soft-labels"):
        resolve_metric("kl", task)


@pytest.mark.parametrize("row_count", [500, 60_000])
def test_margin_matches_the_standard_error_of_a_mean(row_count):
    errors = np.random.default_rng(0).random(row_count)
    margin = compute_margin_of_error(
        METRICS["mae"], Labels(errors, None, np.arange(row_count)), np.zeros((row_count, 1))
    )
    assert margin == pytest.approx(1.96 * errors.std() / np.sqrt(row_count), rel=0.15)


def test_duplicates_within_a_group_do_not_narrow_the_interval():
    errors = np.random.default_rng(0).random(100)
    labels = Labels(np.tile(errors, 25), None, np.tile(np.arange(100), 25))
    margin = compute_margin_of_error(METRICS["mae"], labels, np.zeros((2500, 1)))
    assert margin == pytest.approx(1.96 * errors.std() / 10, rel=0.15)


def test_task_inference_knows_the_task_of_every_metric():
    expected = {name: "regression" in metric.task_kinds for name, metric in METRICS.items()}
    assert {name: {"regression": True, "classification": False}[get_metric_task(name)] for name in METRICS} == expected
