"""Penalized maximum likelihood on fixed basis functions, for the linear and kernel families."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from autonode.data.table import Labels
from autonode.data.task import Task, softmax
from autonode.families.base import FitContext
from autonode.support import mixtures

Array = np.ndarray
Arrays = dict[str, Array]
# With a growth of 3 a path ends at the second step that does not improve, and with 4 at the first.
_STOPPING_STEP_FRACTION = 0.7
_BLOCK_ROW_COUNT = 256
_HISTORY_SIZE = 8
_MAX_BACKTRACKS = 12
_TOLERANCE = 3e-5  # of the objective, for one iteration's decrease


@dataclass(frozen=True)
class Objective:
    """The negative log-likelihood, summed over rows whose weights average 1."""

    task: Task
    targets: Array  # (row_count, output_count): values, or the probabilities of the classes that have a logit
    weights: Array  # (row_count, 1)
    label_variances: Array | float  # (row_count, 1), the squares of a regression's known errors

    @classmethod
    def from_labels(cls, labels: Labels, task: Task) -> "Objective":
        if task.is_regression:
            targets = labels.target[:, None]
        else:
            is_hard = labels.probabilities is None
            targets = np.asarray(
                labels.target[:, None] == np.arange(len(task.classes)) if is_hard else labels.probabilities
            )
            targets = targets[:, 1:] if task.kind == "binary" else targets
        weights = np.ones(len(labels)) if labels.weights is None else labels.weights / labels.weights.mean()
        label_variances = 0.0 if labels.errors is None else np.square(labels.errors[:, None], dtype=np.float32)
        return cls(task, targets.astype(np.float32), weights[:, None].astype(np.float32), label_variances)

    def evaluate_log_scales(self, means: Array, log_scales: Array) -> tuple[float, Array]:
        """Return half a normal's loss and its gradient by `log_scales`, whose Hessian then averages 1."""
        log_scales = log_scales.clip(*mixtures.LOG_SCALE_RANGE)
        squares = (np.square(means - self.targets) + self.label_variances) * np.exp(-2 * log_scales)
        loss = float(np.sum(self.weights * (log_scales + squares / 2), dtype=np.float64))
        return loss / 2, self.weights * (1 - squares) / 2

    def compute_intercepts(self) -> Array:
        """Return the best constant outputs, shape (output_count,)."""
        means = (self.weights * self.targets).sum(0) / self.weights.sum()
        if self.task.is_regression:
            return means
        means = means.clip(0.5 / len(self.targets), 1 - 0.5 / len(self.targets))
        return np.log(means / (1 - means) if self.task.kind == "binary" else means)

    def compute_mean_hessian(self) -> float:
        if self.task.is_regression:
            return 1.0
        means = self.targets.mean(0)
        return float((means * (1 - means)).mean()) + 1e-4

    def evaluate(self, raw: Array) -> tuple[float, Array]:
        """Return the loss and its gradient for outputs of shape (row_count, output_count)."""
        if self.task.is_regression:
            errors = raw - self.targets
            return float(np.sum(self.weights * errors * errors, dtype=np.float64)) / 2, self.weights * errors
        if self.task.kind == "binary":
            exponentials = np.exp(-np.abs(raw))
            losses = np.maximum(raw, 0) + np.log1p(exponentials) - raw * self.targets
            probabilities = np.where(raw > 0, 1, exponentials) / (1 + exponentials)
        else:
            probabilities = softmax(raw)
            losses = -self.targets * np.log(np.maximum(probabilities, 1e-30))
        return float(np.sum(self.weights * losses, dtype=np.float64)), self.weights * (probabilities - self.targets)


def minimize_lbfgs(
    evaluate: Callable[[Array], tuple[float, Array]],
    precondition: Callable[[Array], Array],
    start: Array,
    max_iterations: int,
    should_stop: Callable[[], bool],
) -> Array:
    """Minimize a convex function. SciPy's L-BFGS takes no preconditioner, without which these problems are slow.

    Args:
        evaluate: Returns the value and the gradient at a point.
        precondition: Multiplies by an approximate inverse of the Hessian.
    """
    point, (value, gradient) = start, evaluate(start)
    history: list[tuple[Array, Array, float]] = []
    scale = 1.0
    for _ in range(max_iterations):
        direction, coefficients = gradient, []
        for step, change, curvature in reversed(history):
            coefficients.append(float(np.vdot(step, direction)) / curvature)
            direction = direction - coefficients[-1] * change
        direction = scale * precondition(direction)
        for (step, change, curvature), coefficient in zip(history, reversed(coefficients), strict=True):
            direction = direction + (coefficient - float(np.vdot(change, direction)) / curvature) * step
        for _ in range(_MAX_BACKTRACKS):
            new_value, new_gradient = evaluate(point - direction)
            if new_value < value:
                break
            direction = direction / 4
        else:
            break
        change, decrease = new_gradient - gradient, value - new_value
        if (curvature := -float(np.vdot(direction, change))) > 0:
            history = [*history[1 - _HISTORY_SIZE :], (-direction, change, curvature)]
            scale = curvature / float(np.vdot(change, precondition(change)))
        point, value, gradient = point - direction, new_value, new_gradient
        if decrease < _TOLERANCE * abs(value) or should_stop():
            break
    return point


def follow_penalty_path(
    fit_at_step: Callable[[int], Arrays],
    predict: Callable[[Arrays], Array],
    growth: int,
    max_step: int,
    context: FitContext,
) -> Arrays:
    """Weaken the penalty until the validation loss stops improving, and return the best step's coefficients.

    Args:
        fit_at_step: Returns the coefficients at a step, whose penalty is proportional to 1 / step.
        predict: Returns the validation predictions of coefficients.
        growth: The ratio of consecutive steps.
    """
    early_stopping, step = context.early_stopping, 1
    last_step, best = early_stopping.fixed_steps or max_step, None
    while True:
        coefficients = fit_at_step(step)
        should_continue = early_stopping.update(step, predict(coefficients), math.ceil(_STOPPING_STEP_FRACTION * step))
        best = coefficients if best is None or early_stopping.best_step == step else best
        if not should_continue or step >= last_step:
            return best
        step = min(step * growth, last_step)


def predict_from_basis(basis: Array, coefficients: Arrays, task: Task) -> Array:
    """Predict from `basis`, shape (row_count, basis_count). A distribution is one normal for each row."""
    return task.apply_inverse_link(basis @ coefficients["weights"] + coefficients["intercepts"])


class PenalizedModel:
    """A generalized linear model on `basis`, shape (row_count, basis_count), which it centers in place."""

    def __init__(self, basis: Array, labels: Labels, context: FitContext) -> None:
        self._objective, self._context = Objective.from_labels(labels, context.task), context
        self._basis, self._means = basis, basis.mean(0)
        basis -= self._means
        self.mean_hessian = self._objective.compute_mean_hessian()
        self._parameters = np.zeros((1 + basis.shape[1], self._objective.targets.shape[1]), np.float32)
        self._parameters[0] = self._objective.compute_intercepts()
        self._scale_parameters = np.zeros_like(self._parameters)

    def estimate_hessian(self, max_row_count: int) -> Array:
        """Return the loss's Hessian for one output at the constant model, from a sample of the rows."""
        sample = self._basis[:: -(-len(self._basis) // max_row_count)]
        return sample.T @ sample * np.float32(self.mean_hessian * len(self._basis) / len(sample))

    def fit_coefficients(
        self, penalize: Callable[[Array], Array], precondition: Callable[[Array], Array], max_iterations: int
    ) -> Arrays:
        """Continue from the previous solution, and return the coefficients for `predict_from_basis`.

        Args:
            penalize: Multiplies the weights by the matrix of the quadratic penalty.
            precondition: Multiplies a gradient of the weights by the approximate inverse of the penalized Hessian.
        """
        basis, intercept_hessian = self._basis, self.mean_hessian * len(self._basis)

        def precondition_all(gradient: Array) -> Array:
            return np.vstack([gradient[0] / intercept_hessian, precondition(gradient[1:])], dtype=np.float32)

        def minimize_loss(evaluate_loss: Callable[[Array], tuple[float, Array]], start: Array) -> Array:
            def evaluate(parameters: Array) -> tuple[float, Array]:
                loss, gradient = evaluate_loss(basis @ parameters[1:] + parameters[0])
                penalty_gradient = penalize(parameters[1:])
                value = loss + float(np.vdot(parameters[1:], penalty_gradient)) / 2
                return value, np.vstack([gradient.sum(0), basis.T @ gradient + penalty_gradient])

            should_stop = self._context.early_stopping.is_past_deadline
            return minimize_lbfgs(evaluate, precondition_all, start, max_iterations, should_stop)

        parameters = self._parameters = minimize_loss(self._objective.evaluate, self._parameters)
        if self._context.task.has_distribution:
            evaluate_scales = partial(self._objective.evaluate_log_scales, basis @ parameters[1:] + parameters[0])
            self._scale_parameters = minimize_loss(evaluate_scales, self._scale_parameters)
            parameters = np.hstack([parameters, self._scale_parameters])
        return {"weights": parameters[1:], "intercepts": parameters[0] - self._means @ parameters[1:]}


def predict_in_blocks(predict: Callable[[Array], Array], inputs: Array) -> Array:
    """Apply `predict` to blocks of rows, so that their basis stays in the cache."""
    starts = range(0, max(len(inputs), 1), _BLOCK_ROW_COUNT)
    return np.concatenate([predict(inputs[start : start + _BLOCK_ROW_COUNT]) for start in starts])
