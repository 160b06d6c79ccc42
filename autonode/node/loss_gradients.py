"""Closed-form gradients of the common losses, in NumPy. Autograd would add about 10% to a CPU step.

Each takes the arguments of its loss in `losses.py`, and returns a new array of shape (groups, outputs, rows).
"""

from collections.abc import Callable

import numpy as np

from autonode.data.task import Task, softmax

LossGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]


def get_loss_gradient(task: Task, loss: str, link: str, smoothing: float) -> LossGradient | None:
    """Return the gradient of the loss that `build_objective` gives, or None if it needs autograd."""
    if task.is_regression:
        return None if task.has_distribution else squared_error_gradient
    return cross_entropy_gradient if (loss, link, smoothing) == ("cross_entropy", "softmax", 0) else None


def squared_error_gradient(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return 2 * (outputs - targets)


def cross_entropy_gradient(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    class_count = max(outputs.shape[1], 2)
    target_probabilities = targets.T if targets.ndim == 2 else np.arange(class_count)[:, None] == targets
    if outputs.shape[1] == 1:
        return 1 / (1 + np.exp(-outputs)) - target_probabilities[1]
    return softmax(outputs) - target_probabilities
