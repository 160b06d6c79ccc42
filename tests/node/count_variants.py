"""Print how many variants of each kernel Triton would compile for several odd-sized networks. Nothing is launched."""

import json
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from node_speed import LEARNING_RATE, build_trainer
from triton_compile import record_variants

with record_variants() as variants:
    for features, outputs, trees, tree_dim, rows in [(16, 4, 8, 1, 256), (13, 3, 7, 2, 333), (8, 26, 5, 3, 1)]:
        shape = features, 2, trees, 6, tree_dim, outputs, rows
        build_trainer(shape, "cpu", head="linear", mixes=3, embedding_dim=tree_dim).step(LEARNING_RATE)
print(json.dumps(Counter(name for name, _ in variants)))
