"""The network in plain torch, on any device: the reference that every kernel is tested against."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from entmax.activations import _entmax_threshold_and_support
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autonode.node.kernels.torch_compat import is_transformed

ChoiceFunction = Callable[[Tensor], Tensor]  # from logits to weights that sum to one over the last axis
_MAX_CHUNK_LEAF_VALUES = 1 << 25


class DenseTensors(NamedTuple):
    """The parameters of the embedding and the head."""

    frequencies: Tensor  # (embedded features, cosine terms, 1)
    phases: Tensor
    amplitudes: Tensor  # (embedded features, embedding_dim, cosine terms)
    mixes: Tensor  # (mixes, features)
    head: Tensor  # (groups, outputs, tree outputs in a group)
    bias: Tensor  # (groups, outputs, 1)


class LayerTensors(NamedTuple):
    logits: Tensor  # (trees, depth, inputs)
    thresholds: Tensor  # (trees, depth)
    log_scales: Tensor  # (trees, depth)
    responses: Tensor  # (trees, channels, leaves); level 0 is a leaf index's highest bit

    @property
    def output_count(self) -> int:
        return self.responses.shape[0] * self.responses.shape[1]


def group_layer_tensors(tensors: Sequence[Tensor]) -> list[LayerTensors]:
    """Group a flat sequence of tensors, in layer order, into layers."""
    return [LayerTensors(*tensors[start : start + 4]) for start in range(0, len(tensors), 4)]


def embed(batch: Tensor, dense: DenseTensors) -> Tensor:
    """Map (rows, features) to (inputs, rows): the features, their periodic embedding, then their linear mixes."""
    parts = [features := batch.T]
    if embedded_count := len(dense.phases):
        angles = torch.addcmul(dense.phases, dense.frequencies, features[:embedded_count, None])
        parts.append(torch.bmm(dense.amplitudes, angles.cos()).flatten(0, 1))
    if len(dense.mixes):
        parts.append(dense.mixes @ features)
    return torch.cat(parts) if len(parts) > 1 else features


def compute_selectors(logits: Tensor) -> Tensor:
    """Apply 1.5-entmax over the last axis, in closed form on the support that the `entmax` package finds.

    The package's own function supports neither tracing nor second derivatives.
    """
    halves = (logits - logits.detach().amax(-1, keepdim=True)) / 2
    in_support = halves > _entmax_threshold_and_support(halves.detach())[0]
    support_size = in_support.sum(-1, keepdim=True)
    deviations = (halves - halves.where(in_support, 0).sum(-1, keepdim=True) / support_size).where(in_support, 0)
    mean_root = ((1 - deviations.square().sum(-1, keepdim=True)) / support_size).sqrt()
    return (deviations + mean_root).where(in_support, 0).square()


def compute_gate(margins: Tensor) -> Tensor:
    """Compute `entmax15([margin, 0])[0]` in closed form, which is much faster than the package's sort."""
    clamped = margins.clamp(-2, 2)
    return 0.5 + clamped * torch.sqrt(8 - clamped * clamped) / 8


def compute_forest(
    features: Tensor, layers: Sequence[LayerTensors], choice_function: ChoiceFunction = compute_selectors
) -> Tensor:
    """Map features (inputs, rows) to the outputs of all layers (outputs, rows)."""
    activations = features
    for layer in layers:
        selected = choice_function(layer.logits) @ activations  # (trees, depth, rows)
        margins = (selected - layer.thresholds[..., None]) * torch.exp(-layer.log_scales)[..., None]
        activations = torch.cat([activations, _compute_trees(margins, layer.responses).flatten(0, 1)])
    return activations[len(features) :]


def apply_head(trees: Tensor, dense: DenseTensors) -> Tensor:
    """Map all tree outputs (tree outputs, rows) to (groups, outputs, rows)."""
    return torch.baddbmm(dense.bias, dense.head, trees.unflatten(0, (len(dense.head), -1)))


def _compute_trees(margins: Tensor, responses: Tensor) -> Tensor:
    chunk_size = max(_MAX_CHUNK_LEAF_VALUES // responses.numel(), 1)
    if is_transformed() or margins.shape[-1] <= chunk_size:
        return _interpolate(margins, responses)
    # Recomputing each chunk in the backward pass bounds the memory.
    chunks = margins.split(chunk_size, dim=-1)
    return torch.cat([checkpoint(_interpolate, chunk, responses, use_reentrant=False) for chunk in chunks], -1)


def _interpolate(margins: Tensor, responses: Tensor) -> Tensor:
    values = responses[..., None]  # (trees, channels, nodes, rows); each level halves the nodes
    for level in reversed(compute_gate(margins).unbind(1)):
        left, right = values.unflatten(2, (-1, 2)).unbind(3)
        values = left + level[:, None, None] * (right - left)
    return values[:, :, 0]
