"""Write a synthetic table of customer churn: `python make_table.py churn.parquet`."""

import sys

import numpy as np
import pandas as pd


def make_table(rows: int = 5000, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    plan = rng.choice(["basic", "plus", "family"], rows, p=[0.5, 0.3, 0.2])
    months = rng.gamma(2, 12, rows).round()
    bill = (rng.normal(30, 8, rows) + 25 * (plan != "basic")).round(2)
    hours = rng.lognormal(2.5, 0.8, rows).round(1)
    complaints = rng.poisson(0.6, rows)
    log_odds = (
        1.4 * np.log(bill.clip(1) / (hours + 1)) - 0.04 * months + complaints * (months < 18) - (plan == "family") - 1.5
    )
    return pd.DataFrame(
        {
            "customer_id": np.arange(rows),
            "plan": plan,
            "region": rng.choice(["north", "south", "east", "west", None], rows),
            "months": months,
            "monthly_bill": bill,
            "hours_used": np.where(rng.random(rows) < 0.1, np.nan, hours),
            "complaints": complaints,
            "churned": np.where(rng.logistic(size=rows) < log_odds, "yes", "no"),
        }
    )


if __name__ == "__main__":
    make_table().to_parquet(sys.argv[1])
