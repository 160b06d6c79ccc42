"""The choice of the target column, its task, its labels and its outliers."""

import json

import numpy as np
import pandas as pd
import pytest
from searches import run_quick_search
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from tables import SHARED_DATA, fit_model, make_dataset, make_frame

import autonode
from autonode.data.checks import find_warnings
from autonode.data.column_assignment import choose_target
from autonode.data.target_rules import find_outliers, is_count_data

FRAME = make_frame(rows=400)


@pytest.mark.parametrize(
    ("common", "rare", "options", "expected"),
    [
        ("ok", "fraud", {}, "fraud"),
        ("active", "closed", {}, "closed"),
        ("Yes", "No", {}, "Yes"),
        (1, 0, {}, 1),
        (1.0, -1.0, {}, 1),
        (True, False, {}, True),
        (1, 0, {"positive_class": "0"}, 0),
    ],
)
def test_positive_class_is_given_or_conventional_or_rare(common, rare, options, expected):
    assert make_dataset(FRAME.assign(y=[common] * 390 + [rare] * 10), **options).task.positive_class == expected


def test_f1_and_its_threshold_use_the_positive_class(without_services):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=6000)})
    is_fraud = generator.random(6000) < 1 / (1 + np.exp(4 - 1.5 * frame["x"]))
    frame["y"] = np.where(is_fraud, "fraud", "ok")
    result = run_quick_search(frame[:3000], metric="f1")
    model, test = autonode.load(result.run), frame[3000:]
    assert model.positive_class == result.summary["positive_class"] == "fraud"
    assert result.summary["calibration"]["threshold"] < 0.5
    scores = model.evaluate(test)["metrics"]
    assert 0.2 < scores["f1"] == pytest.approx(f1_score(test["y"], model.predict(test), pos_label="fraud"))
    expected = average_precision_score(is_fraud[3000:], model.predict_proba(test)["fraud"])
    assert scores["average_precision"] == pytest.approx(expected)
    assert model.evaluate(test, roc_auc_score)["score"] == pytest.approx(model.evaluate(test, "roc_auc")["score"])


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda generator: generator.poisson(0.1, 5000), True),
        (lambda generator: generator.poisson(6, 5000), True),
        (lambda generator: 1 + generator.poisson(1, 5000), True),
        (lambda generator: generator.negative_binomial(2, 0.6, 5000), True),
        (lambda generator: generator.poisson(3, 5000) * (generator.random(5000) < 0.3), True),
        (lambda generator: generator.integers(7, size=5000), False),
        (lambda generator: generator.choice(5, 5000, p=[0.6, 0.2, 0.1, 0.06, 0.04]), False),
        (lambda generator: generator.choice(4, 5000, p=[0.8, 0.01, 0.18, 0.01]), False),
        (lambda generator: np.repeat(range(5), [100, 100, 100, 2, 1]), False),
        (lambda generator: 10 * generator.poisson(1, 5000), False),
    ],
)
def test_counts_are_distinguished_from_class_codes(draw, expected):
    assert is_count_data(draw(np.random.default_rng(0)).astype(float)) == expected


def test_counts_are_a_regression_unless_an_option_requires_classes():
    frame = FRAME.assign(y=np.random.default_rng(0).poisson(0.8, 400))
    assert make_dataset(frame).task.kind == "regression"
    with_total = frame.assign(y=[*frame["y"][1:], frame["y"][1:].sum()])
    assert make_dataset(with_total).task.excluded_targets == [with_total["y"].max()]
    assert make_dataset(frame, metric="accuracy").task.kind == "multiclass"


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the public tables are absent")
def test_count_detection_agrees_with_the_public_datasets():
    for entry in json.loads((SHARED_DATA / "datasets.json").read_text()):
        target = pd.read_parquet(SHARED_DATA / f"{entry['name']}.parquet", columns=[entry["target"]]).iloc[:, 0]
        if target.dtype.kind in "iu" and 2 < target.nunique() <= 20:
            assert is_count_data(target.to_numpy(float)) == (entry["task"] == "regression"), entry["name"]


def test_unseen_class_counts_as_an_error():
    model = fit_model(FRAME)
    test = FRAME.assign(y=["maybe"] * 40 + FRAME["y"][40:].str.upper().tolist())
    with pytest.warns(autonode.AutonodeWarning, match="40 rows"):
        result = model.evaluate(test, "accuracy")
    assert (result["rows"], result["unseen_class_rows"]) == (400, 40)
    assert result["score"] == pytest.approx(np.mean(model.predict(test) == test["y"].str.lower()))


@pytest.mark.parametrize(
    ("columns", "expected"), [("carat price x y z", "price"), ("x y depth", "depth"), ("x z y", "y"), ("a x y", "y")]
)
def test_coordinate_is_not_the_target(columns, expected):
    assert choose_target(columns.split())[0] == expected


def test_empty_trailing_column_is_not_the_target():
    FRAME.rename(columns={"y": "sold"}).assign(**{"": None}).to_csv("rows.csv", index=False)
    assert make_dataset("rows.csv").task.target == "sold"


@pytest.mark.parametrize(
    ("labels", "classes", "dropped_row_count"),
    [
        (["yes", "yes", "Yes ", "NO", "NO", "no", "NA", "n/a"], ["NO", "yes"], 100),
        (["EU", "NA", "APAC", "EU"], ["APAC", "EU", "NA"], 0),
        (["None", "Low", "High", "null"], ["High", "Low", "None"], 100),
        (["a", "A", "b", "c"], ["A", "a", "b", "c"], 0),
    ],
)
def test_label_variants_are_merged_and_missing_markers_are_dropped(labels, classes, dropped_row_count):
    dataset = make_dataset(FRAME.assign(y=np.resize(labels, 400)))
    assert (dataset.task.classes, dataset.dropped_row_count) == (classes, dropped_row_count)


@pytest.mark.parametrize("make_outlier", [lambda _: 999_999, lambda _: -9999, lambda prices: prices.sum()])
def test_outlier_target_is_dropped_and_reported(make_outlier):
    frame = make_frame("regression", 400).assign(y=lambda frame: frame["y"] / 10)
    frame.loc[399, "y"] = make_outlier(frame["y"][:399])
    dataset = make_dataset(frame)
    assert len(dataset.rows) == 399
    assert dataset.task.scale == pytest.approx(frame["y"][:399].std(), rel=0.01)
    assert "Dropped 1 of the rows" in find_warnings(dataset)[0]
    assert len(make_dataset(frame, outliers="keep").rows) == 400


def test_sentinel_may_repeat_more_often_than_other_outliers():
    prices = np.random.default_rng(0).normal(100, 20, 1000)
    assert find_outliers(np.append(prices, [9999] * 30)) == [9999]
    assert find_outliers(np.append(prices, [8000] * 30)) == []


def test_total_of_class_codes_is_not_a_class():
    flags = np.arange(200) % 3 // 2
    dataset = make_dataset(pd.DataFrame({"x": np.arange(201) % 7, "y": [*flags, flags.sum()]}))
    assert (dataset.task.kind, dataset.task.classes, len(dataset.rows)) == ("binary", [0, 1], 200)


def test_heavy_tails_are_kept_but_their_total_is_dropped():
    generator = np.random.default_rng(0)
    for _ in range(30):
        claims = generator.lognormal(7, 2, 2000) * (generator.random(2000) < 0.05)
        assert find_outliers(claims) == find_outliers(generator.pareto(1.2, 2000)) == []
        assert find_outliers(np.append(claims, claims.sum())) == [claims.sum()]


@pytest.mark.parametrize("metric", ["rmse", "nll"])
def test_nonnegative_target_has_no_negative_predictions(metric, without_services):
    frame = FRAME.assign(y=np.maximum(FRAME["size"] + FRAME["noise"], 0))
    [batch] = run_quick_search(frame, metric=metric).model.predict_batches(frame, interval=0.9, quantiles=[0.05])
    assert batch.to_pandas().min().min() == 0
