"""The NODE paper's comparison on any table: CatBoost, XGBoost and NODE, with default and tuned parameters.

    python paper_protocol.py train.parquet test.parquet --target y

It prints the test error rate or MSE, as the mean and standard deviation over the seeds. As in the paper, a fifth
of the training rows selects the parameters. Unlike in the paper, each model is a bag of five folds' fits and refits.
"""

import argparse
import statistics
from pathlib import Path

import autonode

FAMILIES = {"catboost": "CatBoost", "xgboost": "XGBoost", "node": "NODE"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("train")
parser.add_argument("test")
parser.add_argument("--target", required=True)
parser.add_argument("--task", choices=["classification", "regression"], default="classification")
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--trials", type=int, default=50, help="the trial count of a tuned model")
parser.add_argument("--time", default="4h", help="the time budget of each search")
parser.add_argument("--space", default="paper")
parser.add_argument("--address", help="a Ray cluster")
options = vars(parser.parse_args())
train, seeds, tuned_trials = (options.pop(name) for name in ("train", "seeds", "trials"))
metric = "mse" if options["task"] == "regression" else "error_rate"


def compute_test_error(family: str, trials: int, seed: int) -> float:
    run = autonode.search(
        train, families=family, trials=trials, seed=seed, metric=metric, **options | {"test": None}
    ).run
    return autonode.load(run / "families" / family).evaluate(options["test"])["score"]  # the family's best trial


print(f"| | {Path(train).stem} ({metric}) |\n|---|---|")
for heading, trials in [("Default hyperparameters", 1), ("Tuned hyperparameters", tuned_trials)]:
    print(f"| **{heading}** | |")
    for family, title in FAMILIES.items():
        errors = [compute_test_error(family, trials, seed) for seed in range(seeds)]
        print(f"| {title} | {statistics.mean(errors):.4g} ± {statistics.pstdev(errors):.1g} |", flush=True)
