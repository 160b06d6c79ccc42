"""Choose the initial configurations of the default space, by gain per second over many tables.

    python benchmarks/portfolio.py collect CACHE DIRECTORY/datasets.json [TABLE ...]
    python benchmarks/portfolio.py select CACHE

`collect` fits each configuration of portfolio_candidates.yaml on each table's training rows, and caches its out-of-fold
predictions. A datasets.json lists tables with their `name`, `target` and `task`. The first `train_rows` of NAME.parquet
train or, without that key, the four fifths that accuracy.py trains on at seed 0. The test rows are not used.

`select` adds, in turn, the configuration that most lowers the ensembles' mean log error per second of fitting. The
weights of an ensemble are chosen on half of the validation rows, and scored on the other half.
"""

import argparse
import hashlib
import json
import math
import os
import pickle
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import yaml
from search_suite import split_table

from autonode.data.dataset import Dataset, prepare_dataset
from autonode.data.options import DataOptions
from autonode.data.sources import open_source
from autonode.ensemble.weights import select_weights
from autonode.stats.metrics import METRICS, get_likelihood_metric
from autonode.tuning.fitter import FitResources, Fitter
from autonode.tuning.space import load_space
from autonode.tuning.trial import Job

FIT_SECONDS = 3.0  # about what a one-minute search on two cores can give to a fold
MIN_VALIDATION_ROW_COUNT = 1200
MAX_TABLE_GAIN = 0.03  # of log error in one step, so that no single table decides
COST_OFFSET_SECONDS = 0.3  # what a trial costs besides its fit


def load_candidates() -> dict[str, tuple[str, dict]]:
    """Return each candidate's family and changes, by a hash of them."""
    listed = yaml.safe_load(Path(__file__).with_name("portfolio_candidates.yaml").read_text())["candidates"]
    pairs = [(family, changes) for family in listed for changes in listed[family]]
    return {hashlib.sha256(json.dumps(pair).encode()).hexdigest()[:8]: pair for pair in pairs}


def load_training_rows(directory: Path, entry: dict) -> Dataset:
    rows, _ = split_table(directory, entry)
    options = DataOptions(target=entry["target"], task=entry["task"], split="random")
    return prepare_dataset(open_source(rows), options, 60, 0)


def collect_predictions(dataset: Dataset, cache_path: Path) -> None:
    """Fit the candidates that `cache_path` lacks, on as many folds as give enough validation rows."""
    fold_count = math.ceil(MIN_VALIDATION_ROW_COUNT * dataset.folds.fold_count / len(dataset.rows))
    keys = [dataset.folds.get_fit_key(fold) for fold in range(min(fold_count, dataset.folds.fold_count))]
    labels = dataset.rows.labels.take(np.concatenate([dataset.folds.get_validation_indices(key) for key in keys]))
    cached = pickle.loads(cache_path.read_bytes()) if cache_path.exists() else {"task": dataset.task, "labels": labels}
    fitter, space = Fitter(dataset, get_likelihood_metric(dataset.task), FitResources()), load_space()
    for name, (family, changes) in load_candidates().items():
        if name in cached:
            continue
        jobs = [Job(0, family, space[family].defaults | changes, key, 0, FIT_SECONDS, math.inf) for key in keys]
        results = [fitter.run_job(job) for job in jobs]
        if errors := [result.error for result in results if result.error]:
            print(cache_path.stem, family, changes, errors[0], flush=True)
            continue
        cached[name] = {
            "predictions": np.concatenate([result.predictions for result in results]),
            "seconds": np.mean([result.fit.seconds for result in results]),
            "megabytes": np.mean([result.fit.size_bytes for result in results]) / 1e6,
        }
        cache_path.write_bytes(pickle.dumps(cached))


def compute_log_error(table: dict, names: list[str]) -> float:
    """Return the cross-fitted ensemble's log error. Two classes count both log loss and 1 - ROC AUC."""
    task, labels = table["task"], table["labels"]
    members, metric = [table[name]["predictions"] for name in names], get_likelihood_metric(task)
    predictions, is_second_half = np.empty_like(members[0]), labels.split_groups_in_half()
    for half in (is_second_half, ~is_second_half):
        weights = select_weights(members, np.flatnonzero(~half), labels, metric, task)
        predictions[half] = sum(weight * each[half] for weight, each in zip(weights, members, strict=True))
    errors = [metric.compute_loss(labels, predictions)]
    if task.kind == "binary":
        errors.append(1 - METRICS["roc_auc"].to_score(METRICS["roc_auc"].compute_loss(labels, predictions), task))
    return float(np.log(errors).mean())


def select_portfolio(tables: list[dict], size: int) -> None:
    candidates = {name: pair for name, pair in load_candidates().items() if all(name in table for table in tables)}
    seconds = {name: np.mean([table[name]["seconds"] for table in tables]) for name in candidates}
    reference = np.array([compute_log_error(table, [next(iter(candidates))]) for table in tables])
    chosen, current = [], reference + MAX_TABLE_GAIN
    print("| Median error ratio | Mean seconds a fold, in all | Family | Changes |\n|---|---|---|---|")
    while len(chosen) < min(size, len(candidates)):
        errors = {
            name: np.array([compute_log_error(table, [*chosen, name]) for table in tables])
            for name in candidates
            if name not in chosen
        }
        gains = {name: (current - each).clip(-MAX_TABLE_GAIN, MAX_TABLE_GAIN).mean() for name, each in errors.items()}
        best = max(gains, key=lambda name: gains[name] / (seconds[name] + COST_OFFSET_SECONDS))
        chosen, current = [*chosen, best], errors[best]
        ratio, total_seconds = np.exp(np.median(current - reference)), sum(seconds[name] for name in chosen)
        print(f"| {ratio:.4f} | {total_seconds:.1f} | {candidates[best][0]} | {candidates[best][1]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["collect", "select"])
    parser.add_argument("cache", type=Path)
    parser.add_argument("index", type=Path, nargs="?")
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--size", type=int, default=14, help="the number of configurations to select")
    options = parser.parse_args()
    if options.action == "select":
        select_portfolio(
            [pickle.loads(path.read_bytes()) for path in sorted(options.cache.glob("*.pkl"))], options.size
        )
        return
    time.monotonic = time.process_time  # so that several collectors can share the machine
    options.cache.mkdir(parents=True, exist_ok=True)
    for entry in json.loads(options.index.read_text()):
        if entry["name"] in options.tables or not options.tables:
            collect_predictions(load_training_rows(options.index.parent, entry), options.cache / f"{entry['name']}.pkl")
            print(entry["name"], flush=True)


if __name__ == "__main__":
    main()
