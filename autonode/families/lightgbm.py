"""The LightGBM family. It trains on the CPU, because its published wheels have no CUDA support."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict
from autonode.families.boosting import (
    BoosterFeatures,
    get_native_category_indices,
    get_native_label,
    make_custom_objective,
    run_boosting,
)
from autonode.families.trees import forest
from autonode.families.trees.binned_forest import make_raw_predictor
from autonode.families.trees.lightgbm_reader import read_forest

NEEDS_LIBRARY_FILE = "needs_lightgbm"  # an empty file, saved if `read_forest` did not reproduce LightGBM's predictions
_CHECKED_ROW_COUNT = 256


def warm_up() -> None:
    import_module("lightgbm")
    forest.warm_up()


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    import lightgbm

    train, valid = data.train, data.valid
    task, labels = context.task, train.labels
    objective = make_custom_objective(labels, task)
    dataset_params = {"num_threads": context.threads, "verbosity": -1, "feature_pre_filter": False}
    dataset_params["max_bin"] = params.get("max_bin", 255)

    def build_datasets() -> tuple[BoosterFeatures, Any, Any]:
        features, matrix = BoosterFeatures.fit(train, task)
        native_indices = list(range(matrix.shape[1] - len(get_native_category_indices(valid)), matrix.shape[1]))
        label = get_native_label(labels, task)
        train_set = lightgbm.Dataset(
            matrix, label, weight=labels.weights, categorical_feature=native_indices, params=dataset_params
        )
        return (
            features,
            train_set,
            train_set.create_valid(features.transform(valid), np.zeros(len(valid)), params=dataset_params),
        )

    features, train_set, valid_set = data.prepare_once(dataset_params["max_bin"], build_datasets)
    booster_params = {key: value for key, value in params.items() if key != "max_rounds"} | {
        "objective": "none" if objective else "cross_entropy" if task.soft_labels else task.kind,
        "num_class": task.output_count,
        "metric": "None",
        "bagging_freq": 1,
        "seed": context.seed,
        # By default a leaf needs 20 rows, and a category 100, which a small table does not have.
        "min_data_in_leaf": min(params["min_data_in_leaf"], max(len(train) // 20, 1)),
        "min_data_per_group": min(params["min_data_per_group"], max(len(train) // 20, 1)),
    }
    booster = lightgbm.Booster(booster_params | dataset_params, train_set)
    booster.add_valid(valid_set, "valid")

    iteration_counts = [0]  # after each round: LightGBM discards a round that finds no split

    def add_round(_: int) -> None:
        booster.update(fobj=objective)
        iteration_counts.append(booster.current_iteration())

    def validate() -> np.ndarray:
        captured = []

        def capture_predictions(predictions: np.ndarray, _: Any) -> tuple[str, float, bool]:
            captured.append(task.apply_inverse_link(predictions) if objective else _to_class_columns(predictions, task))
            return "unused", 0.0, False

        booster.eval_valid(capture_predictions)  # the only public API for LightGBM's incremental predictions
        return captured[0]

    run_boosting(add_round, validate, params, context)
    iteration_count = iteration_counts[context.early_stopping.best_step]
    model_text = booster.model_to_string(num_iteration=iteration_count).encode()
    check_inputs = features.transform(valid.take(slice(_CHECKED_ROW_COUNT)))
    expected = booster.predict(check_inputs, num_iteration=iteration_count, raw_score=True, num_threads=context.threads)
    is_read_exactly = _is_read_exactly(model_text, check_inputs, np.reshape(expected, (-1, task.output_count)))
    return features.to_files() | {"model.txt": model_text} | ({} if is_read_exactly else {NEEDS_LIBRARY_FILE: b""})


def _is_read_exactly(model_text: bytes, inputs: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether `read_forest` reproduces LightGBM's raw scores, `expected`, on `inputs`."""
    try:
        actual = read_forest(model_text, expected.shape[1])[0].predict_raw(inputs)
    except (ValueError, KeyError, IndexError):
        return False
    return bool(np.abs(actual - expected).max() <= 1e-4 * max(np.abs(expected).max(), 1))


def load(files: Files, task: Task, threads: int) -> Predict:
    features = BoosterFeatures.from_files(files)
    if NEEDS_LIBRARY_FILE in files:
        booster = import_module("lightgbm").Booster(model_str=files["model.txt"].decode())
        predict_raw: forest.RawPredictor = partial(booster.predict, raw_score=True, num_threads=threads)
    else:
        predict_raw = make_raw_predictor(*read_forest(files["model.txt"], task.output_count), threads)
    return lambda table: task.apply_inverse_link(predict_raw(features.transform(table)))


def _to_class_columns(predictions: Any, task: Task) -> np.ndarray:
    if task.kind == "binary":
        predictions = np.stack([1 - predictions, predictions], 1)
    return np.array(predictions, np.float32, order="C").reshape(len(predictions), -1)
