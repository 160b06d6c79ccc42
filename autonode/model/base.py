"""A model's fitted state, and prediction from encoded rows.

`storage` and `evaluation` depend on this module, and the public `Model` in `predictor` depends on all three.
"""

from dataclasses import dataclass, field

import numpy as np

from autonode.data.profile import ColumnProfile
from autonode.data.schema import Schema
from autonode.data.table import Table
from autonode.data.task import Task
from autonode.ensemble.bag import Bag
from autonode.ensemble.calibration import Calibration
from autonode.ensemble.intervals import ConformalIntervals
from autonode.ensemble.weights import average_predictions
from autonode.errors import AutonodeError

_NORMAL_PARAMETER_COUNT = 3  # a mixture component's weight, mean and scale


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel:
    """Everything that a saved model holds."""

    schema: Schema
    task: Task
    metric: str
    members: list[tuple[float, Bag]]  # with their ensemble weights
    calibration: Calibration = field(default_factory=Calibration)
    constant: list[float] | None = None  # the ensemble's constant term, already weighted
    intervals: ConformalIntervals | None = None
    weight_column: str | None = None
    group_column: str | None = None
    profile: list[ColumnProfile] | None = None  # one for each of `schema.columns`; formats 1 to 3 have none

    @property
    def byte_count(self) -> int:
        """The size of the members' files. Identical files count once, as a feature stage's are saved once."""
        return sum(map(len, {content for _, bag in self.members for files in bag.fits for content in files.values()}))

    def predict_table(self, table: Table) -> np.ndarray:
        """Predict from rows that `schema` has encoded.

        Returns:
            A float64 array: calibrated probabilities, shape (row_count, class_count); standardized values, shape
            (row_count, 1); or mixture parameters, if the task has a distribution.

        Raises:
            AutonodeError: If a prediction is not finite.
        """
        terms = [(weight, bag.predict(table)) for weight, bag in self.members if len(table)]
        if not terms or (self.constant and self.constant[0]):
            zeros = [0] * (_NORMAL_PARAMETER_COUNT if self.task.has_distribution else len(self.task.classes) or 1)
            terms.append((1, np.tile(np.array(self.constant or zeros, float), (len(table), 1))))
        predictions = average_predictions(terms, self.task).astype(np.float64)
        if not np.isfinite(predictions).all():
            raise AutonodeError("The model gave a prediction that is not finite. Its files may be damaged.")
        if self.task.is_regression:
            return self.task.postprocess_predictions(predictions, self.task.compute_baseline(table.numbers))
        return self.calibration.apply(predictions / predictions.sum(1, keepdims=True))
