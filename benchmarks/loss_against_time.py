"""Plot the lines that `accuracy.py` printed, a panel for each table: `python loss_against_time.py JSONL IMAGE`."""

import sys

import pandas as pd
from matplotlib.figure import Figure

results = pd.read_json(sys.argv[1], lines=True).sort_values("seconds")
tables = results.groupby("table")
figure = Figure(figsize=(3.4 * len(tables), 3.2), layout="constrained")
for panel, (table, rows) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables, strict=True):
    for tool, tool_rows in rows.groupby("tool"):
        panel.plot(tool_rows["seconds"], tool_rows["loss"], "o-", label=tool)
    panel.set(title=table, xlim=0, xlabel="seconds allowed")
    panel.spines[["top", "right"]].set_visible(False)
figure.axes[0].set_ylabel("test loss")
figure.axes[0].legend(frameon=False)
figure.savefig(sys.argv[2], dpi=90)
