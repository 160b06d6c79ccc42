"""Run a default search on each table of a suite, and record its test error, its model's cost and its use of time.

    python benchmarks/search_suite.py DIRECTORY/datasets.json [TABLE ...] --seconds 60 --out results.jsonl

portfolio.py describes datasets.json and the split. The error is log loss or RMSE or, for two classes in an entry
with a `tabarena` key, 1 - ROC AUC. Only public names are used, so that `PYTHONPATH` can select an earlier release.
"""

import argparse
import json
import tempfile
import time
import timeit
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

import autonode

BATCH_ROW_COUNT = 10_000


def split_table(directory: Path, entry: dict) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows and the test rows."""
    table = pq.read_table(directory / f"{entry['name']}.parquet").to_pandas(date_as_object=False)
    if "train_rows" not in entry:
        table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    row_count = entry.get("train_rows", len(table) * 4 // 5)
    return table[:row_count].reset_index(drop=True), table[row_count:].reset_index(drop=True)


def compute_error(model: autonode.Model, test: pd.DataFrame, entry: dict) -> float:
    truth = test[entry["target"]]
    if entry["task"] == "regression":
        return float(np.sqrt(np.mean(np.square(model.predict(test) - truth.to_numpy(float)))))
    probabilities = model.predict_proba(test).rename(columns=str)
    is_true = truth.astype(str).to_numpy()[:, None] == probabilities.columns.to_numpy()
    if entry["task"] == "binary" and "tabarena" in entry:
        return 1 - float(roc_auc_score(is_true[:, 1], probabilities.iloc[:, 1]))
    return float(-np.log((probabilities.to_numpy() * is_true).sum(1).clip(1e-7)).mean())


def measure_search(directory: Path, entry: dict, seconds: float) -> dict:
    train, test = split_table(directory, entry)
    metric = "roc_auc" if entry["task"] == "binary" and "tabarena" in entry else None
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        start_time = time.monotonic()
        result = autonode.search(train, entry["target"], task=entry["task"], metric=metric, time=seconds, out="run")
        wall_seconds = time.monotonic() - start_time
        trials = [json.loads(path.read_text()) for path in Path("run/trials").glob("*.json")]
        byte_count = sum(path.stat().st_size for path in Path("run/model").rglob("*") if path.is_file())
    model, row, batch = result.model, test[:1], test.sample(BATCH_ROW_COUNT, replace=True, random_state=0)
    fit_seconds = sum(fit["seconds"] for trial in trials for fit in (trial["fits"] | trial["refits"]).values())
    return {
        "table": entry["name"],
        "version": autonode.__version__,
        "seconds": seconds,
        "error": compute_error(model, test, entry),
        "validation_score": result.score,
        "wall_seconds": wall_seconds,
        "first_result_seconds": min(trial["screened_at"] for trial in trials if trial["fits"]),
        "fit_seconds": fit_seconds,
        "trial_count": len(trials),
        "failed_count": sum(trial["error"] is not None for trial in trials),
        "weights": result.leaderboard.set_index("model")["ensemble_weight"].dropna().round(3).to_dict(),
        "megabytes": byte_count / 1e6,
        "row_ms": 1e3 * min(timeit.repeat(lambda: model.predict(row), number=1, repeat=15)),
        "batch_seconds": timeit.timeit(lambda: model.predict(batch), number=1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("index", type=Path)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file, which is appended to")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    entries = {entry["name"]: entry for entry in json.loads(options.index.read_text())}
    for name in options.tables or entries:
        line = json.dumps(measure_search(options.index.resolve().parent, entries[name], options.seconds))
        print(line, flush=True)
        with options.out.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
