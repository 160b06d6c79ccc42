"""The prediction task: its kind, its classes, and the encoding of its target."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from autonode.data.conversion import to_canonical_form, to_numbers, to_text
from autonode.data.trend import Trend
from autonode.support import mixtures
from autonode.support.serialization import Serializer

TASK_KINDS = ("binary", "multiclass", "regression")
MAX_CLASS_COUNT = 1000
UNSEEN_CLASS = -1
MAX_INFERRED_CLASS_COUNT = 20  # a numeric target with more distinct values is a regression


@dataclass(frozen=True)
class Task:
    """The target's definition, with the conversions between raw targets, training labels and predictions."""

    target: str
    kind: str
    classes: list[Any]  # sorted, or in the order of the soft labels; empty for a regression
    label_type: str  # the classes' Arrow type
    # A regression target is standardized, so that training does not depend on its magnitude.
    offset: float = 0.0
    scale: float = 1.0
    soft_labels: list[str] = field(default_factory=list)  # the columns that hold the class probabilities
    has_distribution: bool = False  # a regression whose models predict `mixtures`
    error_column: str | None = None
    costs: list[float] | None = None  # the misclassification cost of each class
    positive_index: int = 1  # the positive class of a binary task
    minimum: float | None = None  # 0 for a target that was never negative, in the target's units
    excluded_targets: list[float] = field(default_factory=list)  # outliers, whose rows are dropped
    trend: Trend | None = None  # subtracted from the target before training

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Task":
        trend = saved.get("trend") and _TREND_SERIALIZER.deserialize(saved["trend"])
        return _TASK_SERIALIZER.deserialize(saved | {"trend": trend})

    def to_json(self) -> dict[str, Any]:
        return _TASK_SERIALIZER.serialize(self) | {"trend": self.trend and _TREND_SERIALIZER.serialize(self.trend)}

    @property
    def positive_class(self) -> Any:
        return self.classes[self.positive_index] if self.kind == "binary" else None

    @property
    def is_regression(self) -> bool:
        return self.kind == "regression"

    @property
    def has_text_labels(self) -> bool:
        return "string" in self.label_type

    @property
    def output_count(self) -> int:
        """The number of raw model outputs per row. A binary task has one logit."""
        return len(self.classes) if self.kind == "multiclass" else 1 + self.has_distribution

    def encode(self, column: pa.Array) -> np.ndarray:
        """Return class indices or standardized values, shape (row_count,), for a column without nulls.

        A class that is not in `classes` becomes `UNSEEN_CLASS`.
        """
        if self.is_regression:
            return (to_numbers(column, self.target) - self.offset) / self.scale
        labels = self.decode_labels(np.arange(len(self.classes)))
        names = to_text(labels, self.target, exact=True).to_pylist()
        indices = {to_canonical_form(name).casefold(): index for index, name in enumerate(names)}
        indices |= {to_canonical_form(name): index for index, name in enumerate(names)}
        indices |= {name: index for index, name in enumerate(names)}
        encoded = to_text(column, self.target, exact=True).dictionary_encode()
        distinct = encoded.dictionary.to_pylist()
        variants = ((name, to_canonical_form(name), to_canonical_form(name).casefold()) for name in distinct)
        codes = [next((indices[key] for key in keys if key in indices), UNSEEN_CLASS) for keys in variants]
        return np.array(codes, np.int64)[encoded.indices.to_numpy()]

    def decode_labels(self, indices: np.ndarray) -> pa.Array:
        """Return the class label of each of `indices`, in the training column's type."""
        return pa.array(self.classes, pa.type_for_alias(self.label_type)).take(indices)

    def to_target_units(self, standardized: np.ndarray) -> np.ndarray:
        return standardized.astype(np.float64) * self.scale + self.offset

    def to_output(self, standardized: np.ndarray) -> np.ndarray:
        """Return predictions or bounds in the target's units, and no lower than `minimum`."""
        values = self.to_target_units(standardized)
        return values if self.minimum is None else np.maximum(values, self.minimum)

    def compute_baseline(self, numbers: np.ndarray) -> np.ndarray | None:
        """Return the standardized trend for `Table.numbers`, or None if there is no trend."""
        return self.trend.predict(numbers) / self.scale if self.trend else None

    def postprocess_predictions(self, predictions: np.ndarray, baseline: np.ndarray | None) -> np.ndarray:
        """Add `baseline` to the families' predictions, and clip point predictions at `minimum`."""
        predictions = mixtures.shift_means(predictions, baseline)
        return predictions if self.has_distribution else self.clip_values(predictions)

    def clip_values(self, standardized: np.ndarray) -> np.ndarray:
        if self.minimum is None:
            return standardized
        return np.maximum(standardized, (self.minimum - self.offset) / self.scale)

    def apply_inverse_link(self, raw: np.ndarray) -> np.ndarray:
        """Convert raw model outputs, shape (row_count, output_count), to predictions.

        Returns:
            Probabilities (row_count, class_count), values (row_count, 1), or one-component normal `mixtures`.
        """
        raw = np.asarray(raw, np.float32).reshape(-1, self.output_count)
        if self.is_regression:
            return mixtures.from_parameters(1, raw[:, 0], raw[:, 1]) if self.has_distribution else raw
        if self.kind == "binary":
            logits = raw[:, 0].clip(-80, 80)
            return 1 / (1 + np.exp(np.stack([logits, -logits], 1)))
        return softmax(raw)


_TASK_SERIALIZER = Serializer(
    Task,
    "target",
    "kind",
    "classes",
    "label_type",
    "offset",
    "scale",
    "soft_labels",
    "has_distribution",
    "error_column",
    "costs",
    "positive_index",
    "minimum",
    "excluded_targets",
    "trend",
)
_TREND_SERIALIZER = Serializer(Trend, "feature_index", "knots", "slope_changes")


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)
