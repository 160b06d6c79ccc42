"""The XGBoost family."""

from importlib import import_module
from typing import Any

import numpy as np

from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict, deserialize_arrays, serialize_arrays
from autonode.families.boosting import (
    MIN_GPU_CELL_COUNT,
    BoosterFeatures,
    get_native_category_indices,
    get_native_label,
    make_custom_objective,
    run_boosting,
)
from autonode.families.trees import forest
from autonode.families.trees.binned_forest import make_raw_predictor
from autonode.families.trees.xgboost_reader import read_forest

_CHECKED_ROW_COUNT = 256
_INTERCEPTS_FILE = "intercepts.safetensors"
_OBJECTIVES = {"binary": "binary:logistic", "multiclass": "multi:softprob", "regression": "reg:squarederror"}


def warm_up() -> None:
    import_module("xgboost")
    forest.warm_up()


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    import xgboost

    train, valid = data.train, data.valid
    task = context.task
    objective, labels = make_custom_objective(train.labels, task), train.labels

    def build_matrices() -> tuple[BoosterFeatures, xgboost.DMatrix, xgboost.DMatrix]:
        features, matrix = BoosterFeatures.fit(train, task)
        native_count = len(get_native_category_indices(valid))
        feature_types = ["q"] * (matrix.shape[1] - native_count) + ["c"] * native_count
        matrix_options: dict[str, Any] = {
            "feature_types": feature_types,
            "enable_categorical": True,
            "nthread": context.threads,
        }
        label = np.zeros((len(train), task.output_count), np.float32) if objective else get_native_label(labels, task)
        train_set = xgboost.QuantileDMatrix(
            matrix, label, weight=labels.weights, max_bin=params["max_bin"], **matrix_options
        )
        return features, train_set, xgboost.DMatrix(features.transform(valid), **matrix_options)

    features, train_set, valid_set = data.prepare_once(params["max_bin"], build_matrices)
    is_large = len(train) * valid.width >= MIN_GPU_CELL_COUNT
    on_gpu = context.device != "cpu" and is_large and xgboost.build_info()["USE_CUDA"]
    booster_params = {key: value for key, value in params.items() if key != "max_rounds"} | {
        "objective": _OBJECTIVES[task.kind],
        "device": "cuda" if on_gpu else "cpu",
        "seed": context.seed,
        "nthread": context.threads,
        "verbosity": 0,
    }
    if objective:  # raw outputs, with no link function and no base score
        booster_params |= {"objective": _OBJECTIVES["regression"], "base_score": 0}
    elif task.kind == "multiclass":
        booster_params["num_class"] = task.output_count
    booster = xgboost.Booster(booster_params, [train_set, valid_set])

    def validate() -> np.ndarray:
        return task.apply_inverse_link(booster.predict(valid_set, output_margin=True, validate_features=False))

    run_boosting(lambda index: booster.update(train_set, index, objective), validate, params, context)
    best_booster = booster[: max(context.early_stopping.best_step, 1)]
    files = features.to_files() | {"model.ubj": bytes(best_booster.save_raw("ubj"))}
    check_inputs = features.transform(valid.take(slice(_CHECKED_ROW_COUNT)))
    margins = best_booster.inplace_predict(check_inputs, predict_type="margin")
    return files | _build_intercepts_file(files["model.ubj"], check_inputs, margins)


def _build_intercepts_file(model: bytes, inputs: np.ndarray, margins: np.ndarray) -> Files:
    """Return a file with the intercepts that XGBoost adds to the sum of its trees.

    If `read_forest` does not reproduce `margins`, return no file, so that `load` predicts with XGBoost itself.
    """
    margins = margins.reshape(len(inputs), -1)
    try:
        residuals = margins - read_forest(model, margins.shape[1])[0].predict_raw(inputs)
    except (ValueError, KeyError, IndexError):
        return {}
    is_exact = np.ptp(residuals, axis=0).max() <= 1e-4 * max(np.abs(margins).max(), 1)
    return {_INTERCEPTS_FILE: serialize_arrays({"intercepts": np.median(residuals, axis=0)})} if is_exact else {}


def load(files: Files, task: Task, threads: int) -> Predict:
    features = BoosterFeatures.from_files(files)
    if _INTERCEPTS_FILE in files:
        predict_raw = make_raw_predictor(*read_forest(files["model.ubj"], task.output_count), threads)
        intercepts = deserialize_arrays(files[_INTERCEPTS_FILE])["intercepts"]
        return lambda table: task.apply_inverse_link(predict_raw(features.transform(table)) + intercepts)
    booster = import_module("xgboost").Booster({"nthread": threads}, model_file=bytearray(files["model.ubj"]))
    return lambda table: task.apply_inverse_link(
        booster.inplace_predict(features.transform(table), predict_type="margin")
    )
