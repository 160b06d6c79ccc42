"""NODE's training losses. A `Loss` maps outputs (groups, outputs, rows) and targets to losses (groups, rows)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from entmax import entmax15, sparsemax
from torch import Tensor
from torch.nn import functional

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.node.links import ALPHAS
from autonode.support.mixtures import LOG_SCALE_RANGE, LOG_SQRT_TWO_PI

Loss = Callable[[Tensor, Tensor], Tensor]


def build_objective(task: Task, labels: Labels, loss: str, link: str, smoothing: float) -> tuple[Loss, np.ndarray]:
    """Return the loss function for `task`, and `labels` converted to the targets that it takes.

    Args:
        loss: "cross_entropy" or "brier". Like `link` and `smoothing`, it applies to classification only.
        link: A key of `links.ALPHAS`.
        smoothing: Label smoothing, from 0 to 1.
    """
    if task.has_distribution:
        points, point_weights = labels.to_quadrature()
        return mixture_loss, np.stack(np.broadcast_arrays(points, point_weights), 1).astype(np.float32)
    if task.is_regression:
        return squared_error, labels.target.astype(np.float32)
    targets = labels.target if labels.probabilities is None else labels.probabilities.astype(np.float32)
    return partial(classification_loss, loss=loss, link=link, smoothing=smoothing), targets


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs[:, 0] - targets).square()


def mixture_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the negative log-likelihood of a Gaussian mixture.

    `outputs` holds each component's logit, mean and log scale. `targets` has shape (rows, 2, points): quadrature points
    and their weights.
    """
    logits, means, log_scales = outputs.unflatten(1, (-1, 3))[..., None].unbind(2)  # (groups, components, rows, 1)
    log_scales = log_scales + (log_scales.clamp(*LOG_SCALE_RANGE) - log_scales).detach()  # straight-through clamp
    terms = logits.log_softmax(1) - log_scales - ((targets[:, 0] - means) * torch.exp(-log_scales)).square() / 2
    return ((LOG_SQRT_TWO_PI - terms.logsumexp(1)) * targets[:, 1]).sum(2)


def classification_loss(outputs: Tensor, targets: Tensor, loss: str, link: str, smoothing: float) -> Tensor:
    """`targets` are class indices (rows,) or probabilities (rows, classes). One logit means two classes."""
    class_count = max(outputs.shape[1], 2)
    target_probabilities = (
        targets.T if targets.ndim == 2 else torch.arange(class_count, device=targets.device)[:, None] == targets
    )
    target_probabilities = target_probabilities.to(outputs.dtype)
    if smoothing:
        target_probabilities = target_probabilities * (1 - smoothing) + smoothing / class_count
    if (loss, link, outputs.shape[1]) == ("cross_entropy", "softmax", 1):
        positive = target_probabilities[1].expand(len(outputs), -1)
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], positive, reduction="none")
    logits = functional.pad(outputs, (0, 0, class_count - outputs.shape[1], 0))
    if (loss, link) == ("cross_entropy", "softmax"):
        return -(logits.log_softmax(1) * target_probabilities).sum(1)
    probabilities = {"softmax": torch.softmax, "entmax": entmax15, "sparsemax": sparsemax}[link](logits, 1)
    if loss == "brier":
        return (probabilities - target_probabilities).square().sum(1)
    # Cross-entropy is infinite at probability 0. Its counterpart for a sparse link is the Fenchel-Young loss.
    alpha, probabilities = ALPHAS[link], probabilities.detach()
    entropy_gain = (target_probabilities**alpha - probabilities**alpha) / (alpha * (alpha - 1))
    return ((probabilities - target_probabilities) * logits + entropy_gain).sum(1)
