"""Small synthetic tables, and helpers that fit on them without Ray."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

from autonode.data.dataset import prepare_dataset
from autonode.data.options import DataOptions
from autonode.data.sources import open_source
from autonode.ensemble.bag import Bag
from autonode.model.predictor import Model
from autonode.stats.metrics import resolve_metric
from autonode.tuning.fitter import FitResources, Fitter
from autonode.tuning.space import load_space
from autonode.tuning.trial import Job

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
TASK_KINDS = ["binary", "multiclass", "regression"]
FAST_PARAMS = {
    "node": {"total_trees": 32, "depth": 3, "max_steps": 200},
    "lightgbm": {"max_rounds": 60, "learning_rate": 0.15},
    "xgboost": {"max_rounds": 60, "learning_rate": 0.15},
    "extra_trees": {"trees": 30},
    "linear": {},
    "kernel": {"centers": 500},
    "catboost": {"max_rounds": 80, "learning_rate": 0.2, "depth": 4},
}


def make_frame(kind="binary", rows=600, seed=0):
    """Return a table whose target depends on a number, a category, and whether a value is missing."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": generator.normal(size=rows),
            "noise": generator.normal(size=rows),
            "gappy": np.where(generator.random(rows) < 0.3, np.nan, generator.normal(size=rows)),
            "colour": generator.choice(["red", "green", "blue", None], rows),
            "shop": generator.choice([f"s{index}" for index in range(70)], rows),
        }
    )
    signal = frame["size"] + 1.5 * (frame["colour"] == "red") - 1.5 * frame["gappy"].isna()
    signal += generator.normal(0, 0.2, rows)
    targets = {
        "binary": np.where(signal > 0, "yes", "no"),
        "multiclass": 10 * np.digitize(signal, [-0.7, 0.7]),
        "regression": 1000 + 50 * signal,
    }
    return frame.assign(y=targets[kind])


def make_soft_label_frame(rows, seed=0):
    """Return a table whose columns `a`, `b` and `c` are the true class probabilities."""
    x, z = np.random.default_rng(seed).normal(size=(2, rows))
    exponentials = np.exp([np.sin(2 * x), 0.5 * x + 0.5 * z, np.zeros(rows)])
    return pd.DataFrame({"x": x, "z": z} | dict(zip("abc", exponentials / exponentials.sum(0), strict=True)))


def make_dataset(data, seconds=60, **options):
    return prepare_dataset(open_source(data), DataOptions(**options), seconds, 0)


def fit_fold(dataset, family, fold=0, seconds=60, metric=None, seed=0, **param_overrides):
    params = load_space()[family].defaults | FAST_PARAMS[family] | param_overrides
    job = Job(0, family, params, dataset.folds.get_fit_key(fold), seed, seconds, time.monotonic() + 600)
    return Fitter(dataset, resolve_metric(metric, dataset.task), FitResources()).run_job(job)


def fit_model(data, family="lightgbm", params=None, **options):
    dataset = make_dataset(data, **options)
    result = fit_fold(dataset, family, **params or {})
    assert result.error is None, result.error
    bag = Bag(family, {}, dataset.task, [result.files])
    return Model(dataset.schema, dataset.task, resolve_metric(None, dataset.task).name, [(1.0, bag)])
