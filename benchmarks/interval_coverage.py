"""Measure the coverage of a search's 95% score interval: how often it contains the score on a large test set.

    python benchmarks/interval_coverage.py [--searches 50] [--directory DIR]

The searches run in this process, with small models. Trials that are already in DIR are reused.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import optuna
import pandas as pd

from autonode.data.dataset import prepare_dataset
from autonode.data.sources import open_source
from autonode.execution.resources import Slot
from autonode.stats.metrics import resolve_metric
from autonode.tuning.clock import Clock
from autonode.tuning.context import RunContext
from autonode.tuning.fitter import FitResources, Fitter
from autonode.tuning.options import parse_options
from autonode.tuning.policies.planner import Planner
from autonode.tuning.selection import select_models
from autonode.tuning.space import load_space
from autonode.tuning.storage import RunStorage

METRIC_BY_CASE = {"noise": "roc_auc", "signal": "log_loss", "lognormal": "rmse"}
TRAINING_ROW_COUNT, TEST_ROW_COUNT = 400, 50_000


def make_table(case: str, row_count: int, seed: int) -> pd.DataFrame:
    generator = np.random.default_rng(seed)
    features, noise = generator.normal(size=(row_count, 8)), generator.normal(size=row_count)
    signal = 0.5 * features[:, 0] + 0.3 * features[:, 1]
    targets = {"noise": noise > 0, "signal": 2 * signal + noise > 0, "lognormal": np.exp(signal + noise)}
    return pd.DataFrame(features).add_prefix("x").assign(target=targets[case])


def run_search(case: str, seed: int, directory: Path) -> tuple[float, float, float, float]:
    """Return the reported score, its interval's bounds, and the test score."""
    raw_options = {
        "families": "lightgbm,xgboost,extra_trees",
        "trials": 10,
        "time": 3600,
        "metric": METRIC_BY_CASE[case],
    }
    options = parse_options(raw_options)
    dataset = prepare_dataset(open_source(make_table(case, TRAINING_ROW_COUNT, seed)), options, math.inf, 0)
    metric, task = resolve_metric(options.metric, dataset.task), dataset.task
    directory.mkdir(parents=True, exist_ok=True)
    run = RunContext(dataset, metric, options, RunStorage(directory), Clock(options.time))
    planner, fitter = Planner(run, load_space()), Fitter(dataset, metric, FitResources())
    planner.set_slots([Slot(1)])
    while not (directory / "finished").exists() and (job := planner.ask()):
        planner.tell(job, fitter.run_job(job))
    (directory / "finished").touch()
    entry = select_models(run).ensemble
    test_score = entry.model.evaluate(make_table(case, TEST_ROW_COUNT, 10_000))["score"]
    return metric.to_score(entry.loss, task), *metric.to_score_interval(entry.loss, entry.margins, task), test_score


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--searches", type=int, default=50)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--cases", nargs="+", default=list(METRIC_BY_CASE), choices=METRIC_BY_CASE)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in arguments.cases:
            root = (arguments.directory or Path(temporary_directory)) / case
            results = [run_search(case, seed, root / str(seed)) for seed in range(arguments.searches)]
            reported, low, high, actual = np.array(results).T
            print(
                f"{case}: {np.sum((low <= actual) & (actual <= high))} of {len(actual)} covered, "
                f"{np.sum(actual < low)} below, {np.sum(actual > high)} above; mean reported {reported.mean():.3f} "
                f"(sd {reported.std():.3f}), mean on new rows {actual.mean():.3f}; "
                f"median width {np.median(high - low):.3f}",
                flush=True,
            )
