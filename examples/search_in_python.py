"""Search from Python, with a custom search space, then use the saved model."""

from pathlib import Path

from make_table import make_table

import autonode

customers, new_customers = make_table(seed=0), make_table(1000, seed=1)

result = autonode.search(
    customers,
    target="churned",
    metric="roc_auc",
    time=120,
    trials=4,
    families=["node", "lightgbm"],
    space=Path(__file__).with_name("small_node.yaml"),
)
print(result.leaderboard[["model", "score", "score_low", "score_high"]])

model = autonode.load(result.run)
print(model.predict_proba(new_customers).head())
print("ROC AUC on new customers:", round(model.evaluate(new_customers)["score"], 3))
