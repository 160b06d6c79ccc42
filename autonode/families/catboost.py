"""The CatBoost family, which uses the library's ordered target statistics for every categorical column."""

import math
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import catboost
import numpy as np
import pandas as pd

from autonode.data.table import LabeledTable, Table
from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict
from autonode.families.boosting import MIN_GPU_CELL_COUNT, compute_stopping_rounds, get_native_label
from autonode.families.early_stopping import EarlyStopping
from autonode.stats.metrics import MAX_EXPONENT

_MAX_REPLAYED_STEPS = 50
_PROBE_ROUNDS = 20
_MIN_WIDTH_FOR_SAMPLING = 12
_MAX_OBJECT_ARRAY_ROWS = 200  # up to this size, building a pandas frame costs more than it saves


def warm_up() -> None:
    """Do nothing: importing this module has loaded CatBoost."""


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    train, valid = data.train, data.valid
    task, early_stopping = context.task, context.early_stopping
    on_gpu = context.device != "cpu" and len(train) * valid.width >= MIN_GPU_CELL_COUNT
    library_params = _build_library_params(data, params, context, on_gpu)
    train_pool, eval_pool, prediction_pool = data.prepare_once(
        "pools", lambda: _build_pools(train, LabeledTable(valid, early_stopping.labels), task, context.threads)
    )
    if on_gpu:
        model = fit_without_callbacks(
            library_params, train_pool, eval_pool, compute_stopping_rounds(params), early_stopping
        )
    else:
        entropy = early_stopping.labels.entropy

        def after_iteration(info: Any) -> bool:
            loss = info.metrics["validation"][_get_loss_name(task)][-1]
            likelihood_loss = math.exp(min(loss, MAX_EXPONENT)) if task.has_distribution else loss - entropy
            return early_stopping.should_continue(info.iteration, likelihood_loss, compute_stopping_rounds(params))

        callback = SimpleNamespace(after_iteration=after_iteration)
        model = catboost.CatBoost(library_params).fit(train_pool, eval_set=eval_pool, callbacks=[callback])

    # CatBoost exposes no predictions during training, so they are replayed afterwards to select the best step.
    period = -(-model.tree_count_ // _MAX_REPLAYED_STEPS)
    stages = model.staged_predict(prediction_pool, "RawFormulaVal", eval_period=period, thread_count=context.threads)
    for stage, raw in enumerate(stages, 1):
        early_stopping.record_predictions(min(stage * period, model.tree_count_), _from_raw(raw, model, task))
    model.shrink(max(early_stopping.best_step, 1))
    with tempfile.TemporaryDirectory() as directory:
        model.save_model(str(path := Path(directory, "model.cbm")))
        return {"model.cbm": path.read_bytes()}


def _build_library_params(data: FoldData, params: Params, context: FitContext, on_gpu: bool) -> Params:
    task = context.task
    library_params = {key: value for key, value in params.items() if key != "max_rounds"} | {
        "loss_function": _get_loss_name(task),
        "iterations": params["max_rounds"],
        "use_best_model": False,
        "random_seed": context.seed,
        "thread_count": context.threads,
        "logging_level": "Silent",
        "allow_writing_files": False,
        "allow_const_label": True,
    }
    if task.output_count == 1:
        library_params["boost_from_average"] = bool(np.ptp(data.train.labels.target))
    if data.valid.width < _MIN_WIDTH_FOR_SAMPLING:  # a column sample with no usable feature would end the training
        library_params["rsm"] = 1
    if on_gpu:
        del library_params["rsm"]  # unsupported on the GPU
        library_params |= {"task_type": "GPU", "gpu_ram_part": 0.3}
        if library_params["bootstrap_type"] == "MVS" and task.output_count > 1:  # also unsupported
            library_params["bootstrap_type"] = "Bayesian"
    if library_params["bootstrap_type"] != "Bayesian":
        del library_params["bagging_temperature"]
    return library_params


def _get_loss_name(task: Task) -> str:
    if task.is_regression:
        return "RMSEWithUncertainty" if task.has_distribution else "RMSE"
    return "MultiClass" if task.kind == "multiclass" else "CrossEntropy" if task.soft_labels else "Logloss"


def _build_pools(
    train: LabeledTable, valid: LabeledTable, task: Task, threads: int
) -> tuple[catboost.Pool, catboost.Pool, catboost.Pool]:
    """Return the training pool, the evaluation pool for early stopping, and all validation rows without labels."""
    prediction_pool = _build_pool(valid.table, threads)
    if task.kind == "multiclass":  # CatBoost's MultiClass loss has no soft labels
        train, valid = _expand_soft_labels(train), _expand_soft_labels(valid)
        # It also rejects a validation class that is absent from the training rows.
        is_known_class = np.isin(valid.labels.target, train.labels.target)
        valid = valid.take(is_known_class) if is_known_class.any() else train
    elif task.kind == "binary" and not task.soft_labels and not np.ptp(train.labels.target):
        valid = train

    def build_labeled_pool(subset: LabeledTable) -> catboost.Pool:
        label = subset.labels.sample_targets(0) if task.is_regression else get_native_label(subset.labels, task)
        return _build_pool(subset.table, threads, label=label, weight=subset.labels.weights)

    return build_labeled_pool(train), build_labeled_pool(valid), prediction_pool


def _expand_soft_labels(subset: LabeledTable) -> LabeledTable:
    rows, hard_labels = subset.labels.expand_soft_labels()
    return LabeledTable(subset.table.take(rows), hard_labels)


def fit_without_callbacks(
    library_params: Params,
    train_pool: catboost.Pool,
    eval_pool: catboost.Pool,
    stopping_rounds: int,
    early_stopping: EarlyStopping,
) -> catboost.CatBoost:
    """Fit before the deadline on a GPU, where CatBoost has no callbacks and cannot be interrupted.

    Two short probe fits estimate how many rounds fit in the remaining time.
    """
    probe_seconds = []
    for round_count in (1, 1 + _PROBE_ROUNDS):
        start_time = time.monotonic()
        catboost.CatBoost(library_params | {"iterations": round_count}).fit(train_pool, eval_set=eval_pool)
        probe_seconds.append(time.monotonic() - start_time)
    seconds_per_round = max(probe_seconds[1] - probe_seconds[0], probe_seconds[1] / 4) / _PROBE_ROUNDS
    max_rounds = min(early_stopping.fixed_steps or math.inf, library_params["iterations"])
    remaining_seconds = early_stopping.deadline - time.monotonic() - probe_seconds[0]
    round_count = int(np.clip(remaining_seconds / seconds_per_round, 1, max_rounds))
    model = catboost.CatBoost(library_params | {"iterations": round_count})
    model.fit(
        train_pool, eval_set=eval_pool, early_stopping_rounds=None if early_stopping.fixed_steps else stopping_rounds
    )
    early_stopping.stop_reason = (
        "converged" if model.tree_count_ < round_count else "time" if round_count < max_rounds else "limit"
    )
    return model


def load(files: Files, task: Task, threads: int) -> Predict:
    model = catboost.CatBoost().load_model(blob=files["model.cbm"])
    return lambda table: _from_raw(
        model.predict(_build_pool(table, threads), "RawFormulaVal", thread_count=threads), model, task
    )


def _from_raw(raw: np.ndarray, model: catboost.CatBoost, task: Task) -> np.ndarray:
    if task.kind != "multiclass":
        return task.apply_inverse_link(raw)
    logits = np.full((len(raw), task.output_count), -np.inf)
    logits[:, model.classes_.astype(int)] = raw  # a class that was absent from training has no output
    return task.apply_inverse_link(logits)


def _build_pool(table: Table, threads: int, **pool_options: Any) -> catboost.Pool:
    data: Any = np.require(table.numbers, requirements="W")  # Ray's shared arrays are read-only
    category_indices = list(range(data.shape[1], table.width))
    if category_indices and len(table) <= _MAX_OBJECT_ARRAY_ROWS:
        data = np.concatenate([data, table.codes], 1, dtype=object)
    elif category_indices:
        # With a pandas Categorical, CatBoost hashes each level once instead of each row.
        codes = {name: pd.Categorical(column) for name, column in zip(category_indices, table.codes.T, strict=True)}
        data = pd.concat([pd.DataFrame(data), pd.DataFrame(codes)], axis=1)
    return catboost.Pool(data, cat_features=category_indices, thread_count=threads, **pool_options)
