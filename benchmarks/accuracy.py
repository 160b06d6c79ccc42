"""Print one tool's test loss on one table, as a JSON line. Run each tool from its own environment.

    python benchmarks/accuracy.py autonode adult.parquet --target income --task binary --seconds 60

The rows are shuffled and the last fifth is the test set. The loss is log loss or RMSE.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

# Maps rows to predicted values, or to a frame with a column of probabilities for each class.
Predictor = Callable[[pd.DataFrame], pd.DataFrame | np.ndarray]


def fit_autonode(train: pd.DataFrame, target: str, task: str, seconds: float) -> Predictor:
    from autonode import search

    model = search(train, target, task=task, time=seconds).model
    return model.predict if task == "regression" else model.predict_proba


def fit_node(train: pd.DataFrame, target: str, task: str, seconds: float) -> Predictor:
    """Fit one NODE with its defaults and no time limit."""
    from autonode import NodeClassifier, NodeRegressor

    estimator = NodeRegressor() if task == "regression" else NodeClassifier()
    return _make_predictor(estimator.fit(train.drop(columns=target), train[target]), task, lambda rows: rows)


def fit_tabm(train: pd.DataFrame, target: str, task: str, seconds: float) -> Predictor:
    """Fit TabM with no time limit."""
    from tabm_peer import TabM

    return _make_predictor(
        TabM(task == "regression").fit(train.drop(columns=target), train[target]), task, lambda rows: rows
    )


def fit_autogluon(train: pd.DataFrame, target: str, task: str, seconds: float) -> Predictor:
    from autogluon.tabular import TabularPredictor

    metric = "rmse" if task == "regression" else "log_loss"
    predictor = TabularPredictor(target, task, metric, path="autogluon", verbosity=0)
    predictor.fit(train, presets="best_quality", time_limit=seconds, dynamic_stacking=False)
    return predictor.predict if task == "regression" else predictor.predict_proba


def fit_flaml(train: pd.DataFrame, target: str, task: str, seconds: float) -> Predictor:
    from flaml import AutoML

    flaml_task, metric = ("regression", "rmse") if task == "regression" else ("classification", "log_loss")
    automl = AutoML(task=flaml_task, metric=metric, time_budget=seconds, seed=0, verbose=0)
    automl.fit(dataframe=train, label=target)
    return _make_predictor(automl, task, lambda rows: rows)


def fit_catboost(train: pd.DataFrame, target: str, task: str, seconds: float) -> Predictor:
    """Fit CatBoost with its defaults and no time limit."""
    import catboost as library

    def encode_for_catboost(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows.astype(dict.fromkeys(rows.select_dtypes(["datetime", "datetimetz"]), "int64"))
        text_columns = list(rows.select_dtypes(exclude=["number", "bool"]))
        return rows.astype(dict.fromkeys(text_columns, object)).fillna(dict.fromkeys(text_columns, ""))

    inputs = encode_for_catboost(train.drop(columns=target))
    estimator = library.CatBoostRegressor if task == "regression" else library.CatBoostClassifier
    model = estimator(verbose=0, cat_features=list(inputs.select_dtypes(exclude=["number", "bool"])))
    return _make_predictor(model.fit(inputs, train[target]), task, encode_for_catboost)


def _make_predictor(model, task: str, prepare: Callable[[pd.DataFrame], pd.DataFrame]) -> Predictor:
    if task == "regression":
        return lambda rows: model.predict(prepare(rows))
    return lambda rows: pd.DataFrame(model.predict_proba(prepare(rows)), columns=model.classes_)


def compute_test_loss(truth: pd.Series, predictions: pd.DataFrame | np.ndarray, task: str) -> float:
    if task == "regression":
        return float(np.sqrt(np.square(np.asarray(predictions, float) - truth.to_numpy(float)).mean()))
    is_true = truth.astype(str).to_numpy()[:, None] == np.array([str(label) for label in predictions])
    return float(-np.log(np.maximum((np.asarray(predictions) * is_true).sum(1), 1e-7)).mean())


def main() -> None:
    functions = (fit_autonode, fit_node, fit_tabm, fit_autogluon, fit_flaml, fit_catboost)
    tools = {function.__name__.removeprefix("fit_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    parser.add_argument("table", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--task", required=True, choices=["binary", "multiclass", "regression"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the split")
    options = parser.parse_args()

    table = pq.read_table(options.table).to_pandas(date_as_object=False)
    order = np.random.default_rng(options.seed).permutation(len(table))
    train, test = (table.iloc[rows].reset_index(drop=True) for rows in np.split(order, [len(table) * 4 // 5]))
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        timestamps = [time.perf_counter()]
        predict = tools[options.tool](train, options.target, options.task, options.seconds)
        timestamps.append(time.perf_counter())
        predictions = predict(test.drop(columns=options.target))
        timestamps.append(time.perf_counter())
        getattr(getattr(predict, "__self__", None), "persist", lambda: None)()  # keep AutoGluon's models in memory
        row = test.drop(columns=options.target)[:1]
        row_seconds = statistics.median(timeit.repeat(lambda: predict(row), number=1, repeat=5))
    loss = compute_test_loss(test[options.target], predictions, options.task)
    timings = dict(zip(("fit_s", "predict_s"), np.diff(timestamps).round(3).tolist(), strict=True))
    result = {"table": options.table.stem, "tool": options.tool, "seconds": options.seconds, "loss": loss}
    print(json.dumps(result | timings | {"row_ms": round(1000 * row_seconds, 2)}))


if __name__ == "__main__":
    main()
