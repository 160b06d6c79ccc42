"""One configuration's fitted models, whose predictions are averaged."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from autonode.data.table import Table
from autonode.data.task import Task
from autonode.ensemble.weights import average_predictions
from autonode.families.base import Files, Params, Predict
from autonode.families.stages import load_predictor
from autonode.support.system import count_usable_cores


@dataclass(frozen=True, eq=False)
class Bag:
    """The serialized fits of one trial. They are loaded at the first prediction."""

    family: str
    params: Params
    task: Task
    fits: list[Files] = field(repr=False)
    weights: list[float] | None = None  # one for each fit; None means equal weights

    @property
    def normalized_weights(self) -> list[float]:
        weights = self.weights or [1] * len(self.fits)
        return [weight / sum(weights) for weight in weights]

    @cached_property
    def _predictors(self) -> list[Predict]:
        return [load_predictor(self.family, files, self.task, count_usable_cores()) for files in self.fits]

    def predict(self, table: Table) -> np.ndarray:
        predictions = (predict(table) for predict in self._predictors)
        return average_predictions(zip(self.normalized_weights, predictions, strict=True), self.task)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictors"}
