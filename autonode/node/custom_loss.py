"""A user-defined differentiable loss, for training NODE and for early stopping."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.errors import InputError
from autonode.stats.metrics import MIN_PROBABILITY, Metric, compute_weighted_mean


@dataclass(frozen=True)
class CustomLoss:
    """Adapts `function` to the trainer's `Loss` interface.

    Attributes:
        function: Takes predictions and targets in the target's units, or logits (rows, classes) and class indices.
            Returns a loss per row or, unless `is_weighted`, their mean.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    task: Task
    is_weighted: bool

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        padded = functional.pad(outputs, (0, 0, int(self.task.kind == "binary"), 0))  # one logit for two classes
        return torch.stack([self._compute_row_losses(group.T, targets) for group in padded])

    def to_metric(self) -> Metric:
        return Metric("loss", self._evaluate_predictions, (self.task.kind,), is_custom=True)

    @torch.no_grad()
    def _evaluate_predictions(self, labels: Labels, predictions: np.ndarray) -> float:
        if self.task.is_regression:
            outputs, targets = predictions, labels.target.astype(np.float32)
        else:
            outputs, targets = np.log(np.maximum(predictions, MIN_PROBABILITY)), labels.target
        losses = self._compute_row_losses(torch.tensor(outputs), torch.tensor(targets))
        return compute_weighted_mean(losses.numpy(), labels.weights)

    def _compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.task.is_regression:
            outputs, targets = (tensor * self.task.scale + self.task.offset for tensor in (outputs[:, 0], targets))
        losses = self.function(outputs, targets)
        if not isinstance(losses, Tensor) or losses.shape not in [targets.shape, *([] if self.is_weighted else [()])]:
            raise InputError(
                "The loss should return a tensor with a value for each row or, without weights, their mean."
            )
        return losses.expand(len(targets))
