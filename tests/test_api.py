"""The Python API: its signatures and types, `search(X, y)`, the reprs, and where an estimator writes."""

import gc
import inspect
import os
import pickle
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from commands import write_quick_space
from tables import make_frame

import autonode
from autonode.cli import _build_parser
from autonode.data.options import DataOptions
from autonode.families.registry import FAMILIES
from autonode.pipeline.labels import is_label_array, join_labels
from autonode.tuning.option_declarations import OPTIONS, RESUME_OPTIONS, SEARCH_OPTIONS
from autonode.tuning.options import SearchOptions

ROOT = Path(__file__).parents[1]
FRAME = make_frame(rows=200)
X, y = FRAME.drop(columns="y"), FRAME["y"]


@pytest.fixture
def quick_options(tmp_path_factory):
    return {"families": "lightgbm", "trials": 1, "space": write_quick_space(tmp_path_factory.mktemp("space"))}


@pytest.mark.parametrize(
    ("name", "options", "other_parameters"),
    [("search", SEARCH_OPTIONS, {"data", "verbose"}), ("resume", RESUME_OPTIONS, {"run", "data", "target", "verbose"})],
)
def test_the_signature_the_docstring_and_the_flags_match_the_declarations(name, options, other_parameters):
    function = getattr(autonode, name)
    parameters = inspect.signature(function).parameters
    assert parameters.keys() == options.keys() | other_parameters
    assert all(parameters[option].default is None for option in options)  # or it would override the config file
    assert all(f"\n    {parameter}: " in function.__doc__ for parameter in parameters)
    flags = vars(_build_parser().parse_args([name, "path"])).keys() - other_parameters - {"command"}
    assert flags == {option for option in options if options[option].metavar}


def test_the_declared_defaults_match_the_data_layer_and_the_family_registry():
    assert {field.name for field in fields(SearchOptions)} == OPTIONS.keys()
    assert vars(DataOptions()).items() <= vars(SearchOptions()).items()
    assert all(family in OPTIONS["families"].help for family in FAMILIES)


def test_every_export_resolves():
    assert set(autonode.__all__) == autonode._EXPORT_MODULES.keys()
    assert [getattr(autonode, name).__name__ for name in autonode.__all__] == autonode.__all__


def test_a_type_checker_accepts_a_valid_program_and_rejects_mistakes():
    lines = [
        "from typing import assert_type",
        "import autonode",
        "result = autonode.search('data.csv', 'y', time='1m', families=['node'], error_cost={True: 9})",
        "assert_type(autonode.resume(result.run, time=60), autonode.SearchResult)",
        "assert_type(result.score, float)",
        "assert_type(autonode.load(result.run), autonode.Model)",
        "autonode.search('data.csv', trails=3)  # type: ignore[call-arg]",
        "autonode.search('data.csv', split='time')  # type: ignore[arg-type]",
        "autonode.NodeClassifier(depth='deep')  # type: ignore[arg-type]",
        "autonode.serch  # type: ignore[attr-defined]",
        *(f"autonode.{name}" for name in autonode.__all__),
    ]
    Path("program.py").write_text("\n".join(lines))
    # Third-party packages are skipped, because analysing torch and pandas would take a minute.
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--warn-unused-ignores"]
    command = [sys.executable, "-m", "mypy", *flags, "--cache-dir", os.devnull, "program.py"]
    completed = subprocess.run(command, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert (ROOT / "autonode/py.typed").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus_per_fit": 0}, "gpus_per_fit= should be an integer"),
        ({"time": "soon"}, "time= should be a duration"),
        ({"split": "random", "time_column": "size"}, "split='random' contradicts time_column='size'"),
        ({"weight": np.ones(200)}, "weight= should be the name of a column"),
        ({"test": (X, y)}, "needs target="),
    ],
)
def test_errors_name_keywords(options, message):
    with pytest.raises(autonode.InputError, match=message):
        autonode.search(FRAME, **options)


@pytest.mark.parametrize(
    ("features", "labels", "expected_name"),
    [
        (X, y, "y"),
        (X, y.to_frame(), "y"),
        (X, y.tolist(), "target"),
        (X, tuple(y), "target"),
        (X, pd.Categorical(y), "target"),
        (X.to_numpy(), y.to_numpy()[:, None], "target"),
        (X.set_axis(X.index[::-1]), y.to_numpy(), "target"),
        (X.rename(columns={"noise": "target"}), y.rename(None), "target_"),
        (FRAME, y, "y"),
        (pl.from_pandas(X), pl.from_pandas(y), "y"),
        (pa.table(X), pa.array(y), "target"),
        (pa.table(X), pa.table(y.to_frame()), "y"),
    ],
)
def test_labels_become_one_column(features, labels, expected_name):
    assert is_label_array(labels, features)
    table, name = join_labels(features, labels)
    assert (name, table.num_columns) == (expected_name, FRAME.shape[1])
    assert table[name].to_pylist() == y.tolist()


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (X, y[:-1], "200 rows, but there are 199 labels"),
        (X, y[::-1], "different indexes"),
        (X, np.exp(X["size"]), "column 'size' that differs"),
        (X, FRAME[["y", "size"]], "one column, not 2"),
        (X["size"], y, "to_frame"),
        ("data.parquet", y, "name the target column"),
    ],
)
def test_ambiguous_labels_are_rejected(features, labels, message):
    with pytest.raises(autonode.InputError, match=message):
        autonode.search(features, labels)
    assert not list(Path().iterdir())


def test_a_search_of_arrays_predicts_from_arrays_and_resumes(without_services, quick_options):
    features = np.random.default_rng(0).normal(size=(300, 3))
    labels = features[:, 0] + features[:, 1] > 0
    train, test = (features[:200], labels[:200]), (features[200:], labels[200:])
    result = autonode.search(*train, test=test, **quick_options)
    assert (result.model.predict(test[0]) == test[1]).mean() > 0.8
    assert result.summary["test"]["rows"] == 100
    resumed = autonode.resume(result.run, data=train[0], target=train[1], test=test)
    assert (resumed.score, resumed.summary["test"]["score"]) == (result.score, result.summary["test"]["score"])
    with pytest.raises(autonode.InputError, match="cannot change its target"):
        autonode.resume(result.run, data=train[0], target="0")


def test_the_results_reprs_show_the_score_and_escape_the_users_text(without_services, quick_options):
    with pytest.warns(autonode.AutonodeWarning):
        result = autonode.search(X.assign(**{"<u>": y}), y.rename("<blink>"), out="<s>\x1b", **quick_options)
    assert repr(result).startswith("<autonode.SearchResult of '<blink>' (binary): log_loss ")
    html = result._repr_html_()
    assert all(text in html for text in ("&lt;blink&gt;", "&lt;u&gt;", "&lt;s&gt;", "<table", "lightgbm"))
    assert not any(text in html for text in ("<blink>", "<u>", "<s>"))
    assert "\x1b" not in html + repr(result)


def test_a_search_estimator_writes_to_a_temporary_directory(without_ray, quick_options, monkeypatch):
    monkeypatch.setattr("autonode.report.html.draw_charts", lambda _: {})
    estimator = autonode.AutoNodeClassifier(options=quick_options).fit(X, y)
    directory, expected = estimator.result_.run, estimator.predict_proba(X)
    assert not list(Path().iterdir())
    assert estimator.result_.summary["model_uri"]
    assert estimator.result_.summary["tracking_uri"] == f"sqlite:///{directory}/mlflow.db"
    np.testing.assert_array_equal(autonode.load(directory).predict_proba(X), expected)
    assert estimator.result_._repr_html_() in estimator._repr_html_()
    estimator = pickle.loads(pickle.dumps(estimator))
    gc.collect()
    assert not directory.exists()
    np.testing.assert_array_equal(estimator.predict_proba(X), expected)


@pytest.mark.parametrize(
    ("options", "environment", "expected_store"),
    [
        ({"out": "run"}, {}, "run/mlflow.db"),
        ({"out": "run", "experiment": "autonode"}, {}, None),
        ({"config": "options.yaml"}, {}, None),
        ({"out": "run"}, {"MLFLOW_TRACKING_URI": "sqlite:///own.db"}, None),
    ],
)
def test_a_search_estimator_writes_where_it_is_asked_to(monkeypatch, options, environment, expected_store):
    def record_arguments(table, **arguments):
        calls.append(arguments)
        raise autonode.SearchError

    calls = []
    Path("options.yaml").write_text("out: run\nregister: churn")
    monkeypatch.setattr("autonode.estimators.search.search", record_arguments)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(autonode.SearchError):
        autonode.AutoNodeClassifier(options=options).fit(X, y)
    [arguments] = calls
    assert arguments["out"] == Path("run")
    assert arguments.get("tracking_uri") == (expected_store and f"sqlite:///{Path(expected_store).absolute()}")
