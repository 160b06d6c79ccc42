"""Soft labels, decisions and distributions, from the options to the saved and the logged model."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import read_summary, write_quick_space
from searches import InProcessSearch
from tables import make_dataset, make_frame, make_soft_label_frame

import autonode
from autonode.cli import main
from autonode.errors import InputError
from autonode.tracking.store import download_model, import_mlflow

pytestmark = pytest.mark.usefixtures("without_ray")


def load_logged_model(summary):
    return import_mlflow().pyfunc.load_model(download_model(summary["model_uri"], None, Path("logged")))


def test_vote_counts_give_probabilities_named_after_their_columns(capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    frame = make_soft_label_frame(1000)
    votes = frame.assign(**{name: 40 * frame[name] for name in "abc"}, top_label=frame[[*"abc"]].idxmax(axis=1))
    votes.loc[0, [*"abc"]] = np.nan
    votes.to_csv("votes.csv", index=False)
    options = "--soft-labels c,a,b --target top_label --trials 2 --families lightgbm,node --out run"
    assert main(f"search votes.csv {options} --space {write_quick_space()}".split()) == 0
    assert " kl " in capsys.readouterr().out
    summary = read_summary("run")
    assert (summary["dropped_rows"], list(summary["columns"])) == (1, ["x", "z"])

    assert main(["predict", "run", "votes.csv", "--out", "out.csv"]) == 0
    predicted = pd.read_csv("out.csv")
    assert list(predicted) == ["prediction", "proba_c", "proba_a", "proba_b"]
    assert (predicted["proba_a"] - frame["a"]).abs().mean() < 0.02
    pd.testing.assert_frame_equal(load_logged_model(summary).predict(votes), predicted, check_dtype=False)
    capsys.readouterr()
    assert main(["evaluate", "run", "votes.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["kl"] < 0.005
    assert main(["resume", "run", "--trials", "3"]) == 0


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ([-1, 2, 3], "abc", "row 4, the soft label 'a' is negative"),
        ([0, 0, 0], "abc", "row 4, the soft labels are all zero"),
        ([1, np.nan, 0], "abc", "'b' is missing"),
        ([1, np.inf, 0], "abc", "'b' is infinite"),
        ([7, 0, 0], "a", "must hold probabilities"),
        ([1, 0, 0], "aa", "different columns"),
    ],
)
def test_invalid_soft_labels_raise_with_their_cause(row, columns, message):
    frame = make_soft_label_frame(50)
    frame.loc[3, [*"abc"]] = row
    with pytest.raises(InputError, match=message):
        make_dataset(frame, soft_labels=[*columns])


def make_bimodal_frame(row_count, seed):
    size, noise, mode = np.random.default_rng(seed).normal(size=(3, row_count))
    return pd.DataFrame({"size": size, "y": 500 + 10 * size + 30 * np.sign(mode) + 4 * noise})


@pytest.mark.parametrize("metric", ["nll", "crps"])
def test_a_mixture_finds_two_modes_that_one_normal_cannot(metric, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    options = {"metric": metric, "families": "node,xgboost", "trials": 2, "space": write_quick_space(), "out": "run"}
    result = autonode.search(make_bimodal_frame(3000, 0), **options)
    model, test_rows, row = autonode.load("run"), make_bimodal_frame(2000, 1), pd.DataFrame({"size": [0.0]})
    nll = model.evaluate(test_rows)["metrics"]["nll"]
    assert nll == pytest.approx(np.log(2 * 4 * np.sqrt(2 * np.pi * np.e)), abs=0.15)
    assert nll < autonode.load("run/families/xgboost").evaluate(test_rows)["metrics"]["nll"] - 1
    assert result.score == pytest.approx(model.evaluate(test_rows)["score"], rel=0.05)

    density = model.predict_density(row, np.arange(400, 600)).iloc[0]
    assert density.sum() == pytest.approx(1, abs=0.01)
    assert min(density[470], density[530]) > 20 * density[500]
    assert model.predict_quantiles(row, [0.25, 0.75]).iloc[0].tolist() == pytest.approx([470, 530], abs=4)
    logged = load_logged_model(result.summary).predict(
        row, params={"quantiles": [0.25], "density": [470.0], "interval": 0.5}
    )
    assert list(logged) == ["prediction", "lower", "upper", "quantile_0.25", "density_470"]
    assert logged["density_470"][0] == pytest.approx(density[470])


def test_a_point_regression_has_conformal_quantiles_and_no_density():
    model = InProcessSearch(make_frame("regression", 2000), trials=1).run().select_models().ensemble.model
    test_rows = make_frame("regression", 2000, 1)
    fractions_below = model.predict_quantiles(test_rows, [0.1, 0.5, 0.9]).gt(test_rows["y"], axis=0).mean()
    assert fractions_below.tolist() == pytest.approx([0.1, 0.5, 0.9], abs=0.05)
    with pytest.raises(InputError, match="metric='nll'"):
        model.predict_density(test_rows, [1000])
    with pytest.raises(InputError, match=r"interval level 0\.99999 exceeds 0\.99\d, the maximum"):
        model.predict_interval(test_rows, 0.99999)
    with pytest.raises(InputError, match="quantile level 1e-05 is within"):
        model.predict_quantiles(test_rows, [0.5, 1e-5])


def test_error_costs_move_the_threshold_and_are_saved_with_the_model():
    def make_noisy_frame(seed):
        size, noise = np.random.default_rng(seed).logistic(size=(2, 4000))
        return pd.DataFrame({"size": size, "y": size > noise})

    options = {"families": "lightgbm", "trials": 1, "space": write_quick_space(), "out": "run"}
    summary = autonode.search(make_noisy_frame(0), error_cost={True: 9}, **options).summary
    assert (summary["metric"], summary["calibration"]["threshold"]) == ("cost", pytest.approx(0.1, abs=0.05))
    assert summary["calibration"]["after"].keys() == {"log_loss", "brier", "calibration_error"}
    model, test_rows = autonode.load("run"), make_noisy_frame(1)
    is_misclassified = model.predict(test_rows) != test_rows["y"]
    assert model.evaluate(test_rows)["score"] == pytest.approx(
        (is_misclassified * np.where(test_rows["y"], 9, 1)).mean()
    )
    assert model.evaluate(test_rows)["score"] < 0.5
