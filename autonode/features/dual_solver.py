"""Fit several ridge-penalized linear models, which differ in their row weights, with one pass over the matrix.

The coefficients are combinations of rows, because there are fewer rows than n-grams. Arrays have the shape
(output_count, model_count, row_count), or broadcast to it.
"""

from collections.abc import Callable

import numpy as np

Array = np.ndarray
_MAX_LOGIT_CHANGE = 4.0  # in one iteration; a Newton step overshoots where the curvature is low
_EPSILON = 1e-20


class DualSolver:
    """Nonlinear conjugate gradients on the squared error, or on the cross-entropy of a sigmoid or a softmax.

    Args:
        multiply_gram: Multiplies by the matrix of the rows' inner products.
        targets: Values or probabilities, shape (output_count, row_count).
        weights: Shape (model_count, row_count), with 0 for the rows that a model does not train on.

    Attributes:
        intercepts: The best constant outputs, shape (output_count,).
        duals: The coefficient of each row.
        outputs: Every model's outputs for every row, including `intercepts`.
    """

    def __init__(
        self, multiply_gram: Callable[[Array], Array], targets: Array, weights: Array, is_regression: bool
    ) -> None:
        self._multiply_gram, self._is_regression = multiply_gram, is_regression
        self._targets, self._weights = targets[:, None], weights
        means = np.average(targets, 1, weights.max(0))
        if not is_regression:
            means = means.clip(0.5 / targets.shape[1], 1 - 0.5 / targets.shape[1])
            means = np.log(means / (1 - means) if len(means) == 1 else means)
        self.intercepts = means.astype(np.float32)
        self.duals = np.zeros((len(targets), *weights.shape), np.float32)
        self.outputs = self.duals + self.intercepts[:, None, None]

    def minimize_loss(self, penalty: float, iteration_count: int) -> None:
        """Continue from the previous solution."""
        direction = output_direction = previous_gradient = np.zeros_like(self.duals)
        previous_norm = np.full((len(self._weights), 1), np.inf, np.float32)
        for _ in range(iteration_count):
            predictions = self._apply_inverse_link(self.outputs)
            gradient = self._weights * (predictions - self._targets) + penalty * self.duals
            output_gradient = self._multiply_gram(gradient)
            norm = _compute_inner_products(gradient, output_gradient).clip(_EPSILON)
            # Polak-Ribiere, which restarts by itself after an inexact step.
            momentum = (norm - _compute_inner_products(previous_gradient, output_gradient)).clip(0) / previous_norm
            direction = momentum * direction - gradient
            output_direction = momentum * output_direction - output_gradient
            previous_gradient, previous_norm = gradient, norm
            curved = self._weights * self._multiply_hessian(predictions, output_direction) + penalty * direction
            curvature = _compute_inner_products(curved, output_direction).clip(_EPSILON)
            # The exact step is at most 1 / penalty, and rounding errors must not exceed that at the optimum.
            step = (-_compute_inner_products(gradient, output_direction) / curvature).clip(0, 1 / penalty)
            if not self._is_regression:
                max_change = np.abs(output_direction).max((0, 2))[:, None]
                step = np.minimum(step, _MAX_LOGIT_CHANGE / max_change.clip(_EPSILON))
            self.duals = self.duals + step * direction
            self.outputs = self.outputs + step * output_direction

    def compute_losses(self, model_indices: Array) -> Array:
        """Return each row's loss under the model at its entry of `model_indices`, shape (row_count,)."""
        predictions = self._apply_inverse_link(self.outputs[:, model_indices, np.arange(len(model_indices))])
        targets = self._targets[:, 0]
        if self._is_regression:
            return np.square(predictions - targets)[0]
        if len(targets) == 1:
            predictions, targets = np.vstack([predictions, 1 - predictions]), np.vstack([targets, 1 - targets])
        return -(targets * np.log(predictions.clip(1e-7))).sum(0)

    def _apply_inverse_link(self, outputs: Array) -> Array:
        if self._is_regression:
            return outputs
        if len(outputs) == 1:
            return (1 + np.tanh(outputs / 2)) / 2
        exponentials = np.exp(outputs - outputs.max(0))
        return exponentials / exponentials.sum(0)

    def _multiply_hessian(self, predictions: Array, values: Array) -> Array:
        return values if self._is_regression else predictions * (values - (predictions * values).sum(0))


def _compute_inner_products(left: Array, right: Array) -> Array:
    """Return one for each model, shape (model_count, 1)."""
    return np.einsum("omr,omr->m", left, right)[:, None]
