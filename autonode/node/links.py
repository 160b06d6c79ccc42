"""Convert a network's raw outputs to predictions, without torch."""

import numpy as np

from autonode.data.task import Task, softmax
from autonode.support import mixtures

ALPHAS = {"softmax": 1.0, "entmax": 1.5, "sparsemax": 2.0}
_NEWTON_STEPS = 16


def average_group_predictions(outputs: np.ndarray, task: Task, alpha: float) -> np.ndarray:
    """Convert `outputs`, shape (groups, outputs, rows), and return the mean over the groups.

    `alpha` selects the classification link; see `ALPHAS`.
    """
    group_count, width, row_count = outputs.shape
    raw = outputs.transpose(0, 2, 1).reshape(group_count * row_count, width)
    with np.errstate(invalid="ignore"):  # early stopping handles a diverged fit
        if task.has_distribution:
            logits, means, log_scales = mixtures.split_parameters(raw)
            group_mixtures = mixtures.from_parameters(softmax(logits), means, log_scales).reshape(
                group_count, row_count, width
            )
            return mixtures.combine_weighted((1 / group_count, group) for group in group_mixtures)
        predictions = task.apply_inverse_link(raw) if alpha == 1 or task.is_regression else entmax(raw, alpha)
    return predictions.reshape(group_count, row_count, predictions.shape[1]).mean(0)


def entmax(logits: np.ndarray, alpha: float) -> np.ndarray:
    """Apply α-entmax to `logits`, shape (rows, classes), by Newton's method. One logit means two classes."""
    scaled = np.pad(logits, ((0, 0), (int(logits.shape[1] == 1), 0))) * np.float32(alpha - 1)
    power, threshold = 1 / (alpha - 1), scaled.max(1, keepdims=True) - 1
    for _ in range(_NEWTON_STEPS):
        excess = np.maximum(scaled - threshold, 0)
        total = (excess**power).sum(1, keepdims=True)
        derivative = np.where(excess > 0, excess ** (power - 1), 0).sum(1, keepdims=True)
        threshold += (total - total ** (2 - alpha)) / derivative
    return excess**power / total
