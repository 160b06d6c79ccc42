"""The training loop, custom objectives and feature matrix that the gradient-boosting families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autonode.data.table import LabeledTable, Labels, Table
from autonode.data.task import Task, softmax
from autonode.families.base import Files, FitContext, Params, deserialize_arrays, serialize_arrays
from autonode.features.category_statistics import CategoryStatistics
from autonode.support import mixtures

MIN_GPU_CELL_COUNT = 5_000_000  # in a smaller table, a GPU's launches and copies cost more than it saves
_MAX_NATIVE_CARDINALITY = 50
_VALIDATION_INTERVAL = 5  # rounds


def compute_stopping_rounds(params: Params) -> int:
    """Return the early stopping rounds. A lower learning rate needs more rounds to show an improvement."""
    return int(np.clip(2 / params["learning_rate"], 20, 300))


def run_boosting(
    add_round: Callable[[int], object], validate: Callable[[], np.ndarray], params: Params, context: FitContext
) -> None:
    """Add boosting rounds until early stopping ends the fit, or up to `params["max_rounds"]`.

    Args:
        add_round: Trains the round with the given zero-based index.
        validate: Returns the current predictions for the validation rows.
    """
    early_stopping, max_rounds = context.early_stopping, params["max_rounds"]
    stopping_rounds = compute_stopping_rounds(params)
    for step in range(1, max_rounds + 1):
        add_round(step - 1)
        is_due = step < _VALIDATION_INTERVAL or step % _VALIDATION_INTERVAL == 0 or step == max_rounds
        should_validate = is_due or early_stopping.is_past_deadline()
        if should_validate and not early_stopping.update(step, validate(), stopping_rounds):
            return


def get_native_label(labels: Labels, task: Task) -> np.ndarray:
    """Return the label for a library's built-in objective. Its binary cross-entropy accepts soft labels."""
    return labels.probabilities[:, 1] if labels.probabilities is not None and task.kind == "binary" else labels.target


def make_custom_objective(labels: Labels, task: Task) -> Callable[[np.ndarray, Any], Any] | None:
    """Return a function from raw outputs to gradients and hessians, or None if a built-in objective fits `task`.

    XGBoost and LightGBM have no objective for multiclass soft labels or for a normal distribution.
    """
    weights = 1 if labels.weights is None else labels.weights[:, None]
    label_variances = 0 if labels.errors is None else np.square(labels.errors)

    def compute_soft_label_derivatives(raw: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        probabilities = softmax(raw)
        hessians = probabilities * (1 - probabilities) * task.output_count / (task.output_count - 1) + 1e-12
        return (probabilities - labels.probabilities) * weights, hessians * weights

    def compute_normal_derivatives(raw: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        residuals, precisions = raw[:, 0] - labels.target, np.exp(-2 * raw[:, 1].clip(*mixtures.LOG_SCALE_RANGE))
        squared_z_scores = (np.square(residuals) + label_variances) * precisions
        # The log scale's expected hessian is 2. With 1 + z², an outlier's Newton step is at most 1.
        gradients, hessians = [residuals * precisions, 1 - squared_z_scores], [precisions, 1 + squared_z_scores]
        return np.stack(gradients, 1) * weights, np.stack(hessians, 1) * weights

    if task.has_distribution:
        return compute_normal_derivatives
    return compute_soft_label_derivatives if task.soft_labels and task.kind == "multiclass" else None


@dataclass(frozen=True)
class BoosterFeatures:
    """The float32 matrix for XGBoost and LightGBM: numeric columns, category statistics, then native category codes.

    Native categorical splits overfit a high-cardinality column, so such a column is encoded as statistics instead.
    """

    categories: CategoryStatistics

    @classmethod
    def fit(cls, train: LabeledTable, task: Task) -> tuple["BoosterFeatures", np.ndarray]:
        """Return the fitted encoder and the training matrix, whose statistics are out of fold."""
        categories, statistics = CategoryStatistics.fit(train, task, _MAX_NATIVE_CARDINALITY)
        return cls(categories), _build_matrix(train.table, statistics)

    def transform(self, table: Table) -> np.ndarray:
        return _build_matrix(table, self.categories.transform(table))

    def to_files(self) -> Files:
        return {"features.safetensors": serialize_arrays(self.categories.to_arrays())}

    @classmethod
    def from_files(cls, files: Files) -> "BoosterFeatures":
        return cls(CategoryStatistics.from_arrays(deserialize_arrays(files["features.safetensors"])))


def is_low_cardinality(cardinality: int) -> bool:
    return cardinality <= _MAX_NATIVE_CARDINALITY


def get_native_category_indices(table: Table) -> list[int]:
    return [index for index, cardinality in enumerate(table.cardinalities) if is_low_cardinality(cardinality)]


def _build_matrix(table: Table, statistics: np.ndarray) -> np.ndarray:
    if not table.cardinalities:
        return table.numbers
    parts = [table.numbers, statistics, table.codes[:, get_native_category_indices(table)]]
    return np.concatenate(parts, 1, dtype=np.float32, casting="unsafe")
