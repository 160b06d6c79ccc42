"""Score soft labels and mixtures on test rows.

    python benchmarks/probabilities.py [FILMS.parquet PROBABILITIES.parquet]

The first file has features and `stars`, the most-voted label. The second has the class probabilities of those rows.
"""

import contextlib
import sys
import tempfile

import numpy as np
import pandas as pd
from scipy import stats

import autonode

SEARCH_SECONDS = 30


def compute_kl_divergence(probabilities: pd.DataFrame, model: autonode.Model, rows: pd.DataFrame) -> float:
    return stats.entropy(probabilities, model.predict_proba(rows).clip(1e-7), axis=1).mean()


def compare_soft_and_hard_labels(
    name: str, features: pd.DataFrame, probabilities: pd.DataFrame, train_row_count: int
) -> None:
    order = np.random.default_rng(0).permutation(len(features))
    train, test = (features.iloc[rows] for rows in np.split(order, [train_row_count]))
    soft = autonode.search(train.join(probabilities), soft_labels=list(probabilities), time=SEARCH_SECONDS).model
    hard = autonode.search(train.assign(top=probabilities.idxmax(axis=1)), target="top", time=SEARCH_SECONDS).model
    scores = [
        compute_kl_divergence(probabilities.loc[test.index, model.classes], model, test) for model in (soft, hard)
    ]
    print(f"{name}: KL {scores[0]:.5f} from soft labels, and {scores[1]:.5f} from the most-voted one", flush=True)


def run_known_probabilities() -> None:
    features = pd.DataFrame(np.random.default_rng(1).normal(size=(13_000, 6)), columns=[*"uvwxyz"])
    u, v, w, x = features.to_numpy().T[:4]
    odds = np.exp([np.sin(2 * u) + v / 2, u * w / 2, np.abs(x) - 1, 0 * u])
    compare_soft_and_hard_labels(
        "Known probabilities", features, pd.DataFrame((odds / odds.sum(0)).T, columns=[*"abcd"]), 3000
    )


def run_bimodal_regression() -> None:
    x, mode, noise = np.random.default_rng(2).normal(size=(3, 13_000))
    table = pd.DataFrame({"x": x, "y": x + 2 * np.sign(mode) + 0.3 * noise})
    train, test = table[:3000], table[3000:]
    result = autonode.search(train, metric="nll", time=SEARCH_SECONDS)
    normal = autonode.NodeRegressor(distribution=True, params={"components": 1}).fit(train[["x"]], train["y"]).model_
    normal_nll = normal.evaluate(test.rename(columns={"y": normal.task.target}))["score"]
    density = result.model.predict_density(pd.DataFrame({"x": [0.0]}), np.arange(-80, 81) / 20).iloc[0]
    true_nll = np.log(0.6 * np.sqrt(2 * np.pi * np.e))
    print(
        f"Two modes: NLL {result.model.evaluate(test)['score']:.3f}, against {normal_nll:.3f} for one normal and "
        f"{true_nll:.3f} for the true distribution. At x = 0 the peaks are at {density[:0.0].idxmax()} and "
        f"{density[0.0:].idxmax()}, for -2 and 2."
    )


def main() -> None:
    film_tables = [pd.read_parquet(path) for path in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        run_known_probabilities()
        run_bimodal_regression()
        if film_tables:
            compare_soft_and_hard_labels(
                "Films", film_tables[0].drop(columns="stars"), film_tables[1], len(film_tables[0]) * 4 // 5
            )


if __name__ == "__main__":
    main()
