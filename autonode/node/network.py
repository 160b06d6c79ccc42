"""NODE as an ordinary torch module."""

import math

import torch
from torch import Tensor, nn

from autonode.node.choice_functions import get_choice_function
from autonode.node.frozen import DENSE_KEYS, FrozenNetwork
from autonode.node.kernels import dispatch, reference
from autonode.node.kernels.cpu import sparse_selectors
from autonode.node.kernels.torch_compat import disable_torch_compile, is_transformed

_COSINE_COUNT = 16
_HEAD_GAIN = 3  # the head is stored divided by this, so it learns this much faster
_CPU_CHUNK_VALUES, _GPU_CHUNK_VALUES = 1 << 23, 1 << 27  # activations per prediction chunk


class TreeLayer(nn.Module):
    """The parameters of `tree_count` oblivious trees that read the same inputs."""

    def __init__(
        self, input_count: int, tree_count: int, depth: int, channel_count: int, response_scale: float
    ) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.rand(tree_count, depth, input_count))
        self.thresholds = nn.Parameter(torch.zeros(tree_count, depth))
        self.log_scales = nn.Parameter(torch.zeros(tree_count, depth))
        self.responses = nn.Parameter(torch.randn(tree_count, channel_count, 2**depth) * response_scale)

    def get_tensors(self) -> reference.LayerTensors:
        return reference.LayerTensors(self.logits, self.thresholds, self.log_scales, self.responses)

    @torch.no_grad()
    def initialize(self, features: Tensor, choice_function: reference.ChoiceFunction, split_scale: float) -> None:
        """Initialise from `features`, shape (inputs, rows).

        Each threshold is the selected feature of a random row. With `split_scale=1`, every row's margin is within ±1.
        """
        selected = choice_function(self.logits) @ features  # (trees, depth, rows)
        row_indices = torch.randint(features.shape[1], (*self.thresholds.shape, 1), device=features.device)
        thresholds = selected.gather(2, row_indices)
        spread = (selected - thresholds).abs().amax(2)
        self.thresholds.copy_(thresholds[..., 0])
        self.log_scales.copy_(torch.where(spread > 1e-6, spread * split_scale, 1).log())


class Embedding(nn.Module):
    """The parameters of the learned features that follow the raw features.

    Each of the first `embedded_count` features gets `embedding_dim` learned sums of cosines. `mix_count` linear
    combinations of all features allow oblique splits with weights of either sign.
    """

    def __init__(
        self, feature_count: int, embedded_count: int, embedding_dim: int, mix_count: int, frequency_scale: float
    ) -> None:
        super().__init__()
        embedded_count = embedded_count if embedding_dim else 0
        self.frequencies = nn.Parameter(torch.randn(embedded_count, _COSINE_COUNT, 1) * 2 * math.pi * frequency_scale)
        self.phases = nn.Parameter((torch.rand(embedded_count, _COSINE_COUNT, 1) * 2 - 1) * math.pi)
        self.amplitudes = nn.Parameter(
            torch.randn(embedded_count, embedding_dim, _COSINE_COUNT) * math.sqrt(2 / _COSINE_COUNT)
        )
        self.mixes = nn.Parameter(torch.randn(mix_count, feature_count) / math.sqrt(feature_count))
        self.width = feature_count + embedded_count * embedding_dim + mix_count


class NodeNetwork(nn.Module):
    """Densely connected layers of differentiable oblivious trees: (rows, in_features) -> (rows, out_features).

    With the default keywords this is the paper's network. Call `initialize` on a batch before training.

    Args:
        layers: Number of tree layers. Each reads the input and all earlier layers' outputs.
        trees: Trees in each layer.
        depth: Levels in each tree.
        tree_dim: Values in each leaf. Under the mean head it is raised to `out_features` if it is less.
        head: "mean" averages the trees' first `out_features` values; "linear" learns a map from all of them.
        groups: Equal groups of trees, each with a linear head of its own. See `group_outputs`.
        embedding_dim: Periodic features learned for each of the first `embedded_features` inputs (default: all).
        frequency_scale: The standard deviation of their initial frequencies, in cycles per unit of the input.
        mixes: Number of learned linear combinations of the inputs.
        dropout: The fraction of tree outputs that the head ignores at each training step.
        split_scale: The splits' initial width, relative to the spread of the first batch.
        choice: How a split picks its features: "entmax" with `alpha`, "softmax", "gumbel_softmax" or "sparsemax".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layers: int = 1,
        trees: int = 2048,
        depth: int = 6,
        tree_dim: int = 3,
        *,
        head: str = "mean",
        groups: int = 1,
        embedding_dim: int = 0,
        embedded_features: int | None = None,
        frequency_scale: float = 0.2,
        mixes: int = 0,
        dropout: float = 0.0,
        split_scale: float = 1.0,
        choice: str = "entmax",
        alpha: float = 1.5,
    ) -> None:
        super().__init__()
        if min(in_features, out_features, layers, trees, depth, tree_dim, groups) < 1:
            raise ValueError("in_features, out_features, layers, trees, depth, tree_dim and groups must be at least 1.")
        if head not in ("mean", "linear"):
            raise ValueError(f"head must be 'mean' or 'linear', not {head!r}.")
        if groups > 1 and (head == "mean" or layers * trees % groups):
            raise ValueError(
                f"groups={groups} needs head='linear', and must divide the number of trees, {layers * trees}."
            )
        self.in_features, self.dropout, self.split_scale = in_features, dropout, split_scale
        self._choice_functions = {training: get_choice_function(choice, alpha, training) for training in (False, True)}
        self._selector_cache = sparse_selectors.SelectorCache()
        embedded_count = in_features if embedded_features is None else embedded_features
        self.embedding = Embedding(in_features, embedded_count, embedding_dim, mixes, frequency_scale)

        # The mean head reads only `out_features` channels of the last layer, so the others are omitted.
        mean_head_channels = [max(tree_dim, out_features)] * (layers - 1) + [out_features]
        channels = mean_head_channels if head == "mean" else [tree_dim] * layers
        self.layers = nn.ModuleList(
            TreeLayer(
                self.embedding.width + trees * sum(channels[:index]),
                trees,
                depth,
                channel_count,
                response_scale=1.0 if head == "mean" else 0.1,
            )
            for index, channel_count in enumerate(channels)
        )

        self._values_per_row = 4 * self.embedding.width + trees * (2 * sum(channels) + layers * depth)
        self.head: Tensor  # (groups, out_features, tree outputs in a group)
        self.bias: Tensor
        if head == "mean":
            self._set_mean_head()
            # The buffers are not in the state dict, so a network built on the meta device must rebuild them.
            self.register_load_state_dict_post_hook(NodeNetwork._set_mean_head)
            self.gain = 1.0
        else:
            width = trees * sum(channels) // groups
            self.head = nn.Parameter(torch.randn(groups, out_features, width) / _HEAD_GAIN)
            self.bias = nn.Parameter(torch.zeros(groups, out_features, 1))
            self.gain = _HEAD_GAIN / math.sqrt(width)

    def _set_mean_head(self, *_: object) -> None:
        responses = [layer.responses for layer in self._get_tree_layers()]
        tree_count, output_count, _leaves = responses[-1].shape
        selections = [torch.eye(output_count, tensor.shape[1]).to(tensor).repeat(1, tree_count) for tensor in responses]
        self.register_buffer("head", torch.cat(selections, 1)[None] / (len(selections) * tree_count), persistent=False)
        self.register_buffer("bias", self.head.new_zeros(1, output_count, 1), persistent=False)

    @torch.no_grad()
    def initialize(self, batch: Tensor) -> None:
        """Fit the thresholds and scales to a first batch, ideally of 1,000 rows or more."""
        self._check_batch(batch)
        dense, layers = self.get_tensors()
        features = reference.embed(batch, dense)
        for index, layer in enumerate(self._get_tree_layers()):
            if index:
                features = torch.cat(
                    [features, dispatch.compute_forest(features, [layers[index - 1]], self._choice_functions[False])]
                )
            layer.initialize(features, self._choice_functions[False], self.split_scale)

    def freeze(self) -> FrozenNetwork:
        """Return a copy for prediction that needs no torch."""
        dense, layers = self.get_tensors(self.gain)
        arrays = {name: tensor.float().numpy(force=True).copy() for name, tensor in zip(DENSE_KEYS, dense, strict=True)}
        return FrozenNetwork(arrays, [dispatch.freeze_layer(layer, self._choice_functions[False]) for layer in layers])

    def get_tensors(
        self, head_factor: Tensor | float = 1.0
    ) -> tuple[reference.DenseTensors, list[reference.LayerTensors]]:
        """Return the parameters as the kernels take them, with the head multiplied by `head_factor`."""
        head = self.head if isinstance(head_factor, float) and head_factor == 1 else self.head * head_factor
        embedding, layers = self.embedding, [layer.get_tensors() for layer in self._get_tree_layers()]
        return reference.DenseTensors(
            embedding.frequencies, embedding.phases, embedding.amplitudes, embedding.mixes, head, self.bias
        ), layers

    def _get_tree_layers(self) -> list[TreeLayer]:
        return [layer for layer in self.layers if isinstance(layer, TreeLayer)]

    def select_backend(self) -> str:
        """Return the training backend for this device, dtype and choice function. See `dispatch`."""
        dense, layers = self.get_tensors()
        return dispatch.select_network_backend(layers, self._choice_functions[True], *dense)

    def draw_head_factor(self) -> Tensor | float:
        """Return the head's multiplier for one step: its gain, times a dropout mask in training."""
        if not (self.training and self.dropout):
            return self.gain
        return nn.functional.dropout(torch.full_like(self.head[:, :1], self.gain), self.dropout)

    @disable_torch_compile
    def group_outputs(self, batch: Tensor, head_factor: Tensor | float | None = None) -> Tensor:
        """Return each group's prediction, shape (groups, out_features, rows).

        Train on the mean of the groups' losses.

        Args:
            batch: Shape (rows, in_features).
            head_factor: A result of `draw_head_factor`. By default a new one is drawn.
        """
        self._check_batch(batch)
        dense, layers = self.get_tensors(self.draw_head_factor() if head_factor is None else head_factor)
        choice_function = self._choice_functions[self.training]
        if torch.is_grad_enabled() or is_transformed():
            return dispatch.compute_network(batch, dense, layers, choice_function)
        predict = dispatch.build_predictor(batch, dense, layers, choice_function, self._selector_cache)
        max_values = _CPU_CHUNK_VALUES if batch.is_cpu else _GPU_CHUNK_VALUES
        chunk_size = 64 * max(max_values // self._values_per_row // 64, 1)
        return (
            predict(batch)
            if len(batch) <= chunk_size
            else torch.cat([predict(chunk) for chunk in batch.split(chunk_size)], 2)
        )

    def forward(self, batch: Tensor) -> Tensor:
        return self.group_outputs(batch).mean(0).T.contiguous()

    def _check_batch(self, batch: Tensor) -> None:
        if batch.ndim != 2 or batch.shape[1] != self.in_features:
            raise ValueError(f"Expected a batch of shape (rows, {self.in_features}), not {tuple(batch.shape)}.")
