"""Densely connected tree layers on the Triton kernels and cuBLAS, without host synchronisation."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autonode.node.kernels import reference
from autonode.node.kernels.gpu import embedding, entmax, trees
from autonode.node.kernels.gpu.launcher import TILE_ROWS
from autonode.node.kernels.gpu.streams import SideStreams
from autonode.node.kernels.reference import LayerTensors, group_layer_tensors
from autonode.node.kernels.torch_compat import compute_differentiable_gradients, disable_torch_compile

PADDING = 4  # cuBLAS's fastest kernels need matrix rows aligned to 16 bytes


class ForwardState(NamedTuple):
    """Intermediate values that the forward pass saves for the backward pass."""

    activations: Tensor  # (zeros for the selectors' padding + inputs + all tree outputs, rows padded to tiles)
    weights: Sequence[Tensor]  # each layer's (splits, padded inputs)
    selections: Sequence[Tensor]  # each layer's (splits, padded rows)


def allocate_state(layers: Sequence[LayerTensors], row_count: int) -> ForwardState:
    activations = _allocate_activations(layers, row_count)
    selections = [activations.new_empty(layer.thresholds.numel(), activations.shape[1]) for layer in layers]
    return ForwardState(activations, [_allocate_weights(layer.logits) for layer in layers], selections)


def get_output_offset(layers: Sequence[LayerTensors]) -> int:
    """Return the index of the first tree output in the activations."""
    return PADDING + layers[0].logits.shape[2]


def align_layer(layer: LayerTensors) -> LayerTensors:
    """Return `layer` as the kernels need it: contiguous, with leaf pairs aligned to 8 bytes."""
    layer = LayerTensors(*(tensor.contiguous() for tensor in layer))
    return layer._replace(responses=layer.responses.clone()) if layer.responses.storage_offset() % 2 else layer


def forward(layers: Sequence[LayerTensors], state: ForwardState, streams: SideStreams) -> None:
    """Fill `state`. Its input activations must be written already, or queued on `streams`."""
    entmax.forward(layers[0].logits, state.weights[0])
    for index, layer in enumerate(layers):
        streams.join()
        if index + 1 < len(layers):
            with streams.fork(0):
                entmax.forward(layers[index + 1].logits, state.weights[index + 1])
        _layer_forward(layer, state.weights[index], state.activations, state.selections[index])


def backward(
    layers: Sequence[LayerTensors], state: ForwardState, d_activations: Tensor, grad_input_count: int,
    d_layers: Sequence[LayerTensors], streams: SideStreams, on_layer_done: Callable[[int], None] = lambda index: None,
) -> None:  # fmt: skip
    """Backpropagate the tree outputs' part of `d_activations`.

    Args:
        grad_input_count: This many of the last inputs get their gradient added to `d_activations`. It can be read
            without `streams.join`.
        d_layers: Receives the parameters' gradients.
        on_layer_done: Called with a layer's index, and may queue updates to that layer and later ones. All memory is
            allocated before its first call, so running out of memory cannot leave a partial update.
    """
    d_selections = [torch.empty_like(tensor) for tensor in state.selections]
    tile_sums = [trees.allocate_tile_sums(tensor) for tensor in state.selections]
    d_weights_buffer = d_activations.new_empty(max(tensor.numel() for tensor in state.weights))
    streams.keep_alive(d_selections, tile_sums, d_weights_buffer)
    first_grad_input = get_output_offset(layers) - grad_input_count
    for index, layer in reversed(list(enumerate(layers))):
        weights, selected, d_selected = state.weights[index], state.selections[index], d_selections[index]
        end = PADDING + layer.logits.shape[2]
        start, d_outputs = end - weights.shape[1], d_activations[end:]
        trees.backward(layer, selected, d_outputs, d_selected, tile_sums[index])
        with streams.fork(1):
            trees.parameters_backward(layer, selected, d_outputs, tile_sums[index], d_layers[index])
        with streams.fork(0):
            d_weights = d_weights_buffer[: weights.numel()].view_as(weights)
            torch.mm(d_selected, state.activations[start:end].T, out=d_weights)
            entmax.backward(weights, d_weights, d_layers[index].logits)
            with streams.fork(1):
                on_layer_done(index)
        if first_grad_input < end:
            skipped = (first_grad_input - start) // PADDING * PADDING
            d_activations[start + skipped : end].addmm_(weights[:, skipped:].T, d_selected)


def compute_selectors(logits: Tensor) -> Tensor:
    weights = _allocate_weights(logits)
    with torch.cuda.device_of(logits):  # Triton launches on the current device
        entmax.forward(logits.contiguous(), weights)
    return weights


def predict(features: Tensor, layers: Sequence[LayerTensors], weights: Sequence[Tensor]) -> Tensor:
    """Compute `FusedForest` without gradients. `weights` holds each layer's `compute_selectors` result."""
    activations = _allocate_activations(layers, features.shape[1])
    with torch.cuda.device_of(features):
        embedding.copy_padded(features, activations[: get_output_offset(layers)])
        for layer, layer_weights in zip(layers, weights, strict=True):
            _layer_forward(
                align_layer(layer),
                layer_weights,
                activations,
                features.new_empty(len(layer_weights), activations.shape[1]),
            )
    return activations[get_output_offset(layers) :, : features.shape[1]]


def _allocate_activations(layers: Sequence[LayerTensors], row_count: int) -> Tensor:
    height = get_output_offset(layers) + sum(layer.output_count for layer in layers)
    return layers[0].logits.new_empty(height, row_count + -row_count % TILE_ROWS)


def _allocate_weights(logits: Tensor) -> Tensor:
    tree_count, depth, input_count = logits.shape
    return logits.new_empty(tree_count * depth, input_count + -input_count % PADDING)


def _layer_forward(layer: LayerTensors, weights: Tensor, activations: Tensor, selected: Tensor) -> None:
    end = PADDING + layer.logits.shape[2]
    torch.mm(weights, activations[end - weights.shape[1] : end], out=selected)
    trees.forward(layer, selected, activations[end:])


def _compute_reference(features: Tensor, *parameters: Tensor) -> Tensor:
    return reference.compute_forest(features, group_layer_tensors(parameters))


class FusedForest(torch.autograd.Function):
    """Maps features (inputs, rows) and the layers' tensors, in layer order, to (outputs, rows)."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, *parameters: Tensor) -> Tensor:
        layers, row_count = [align_layer(layer) for layer in group_layer_tensors(parameters)], features.shape[1]
        state = allocate_state(layers, row_count)
        with torch.cuda.device_of(features):
            embedding.copy_padded(features, state.activations[: get_output_offset(layers)])
            forward(layers, state, SideStreams())
        ctx.layer_count = len(layers)
        ctx.save_for_backward(state.activations, *state.weights, *state.selections, features, *parameters)
        return state.activations[get_output_offset(layers) :, :row_count]

    @staticmethod
    @disable_torch_compile
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (activations, *saved), layer_count = ctx.saved_tensors, ctx.layer_count
        if torch.is_grad_enabled():
            return compute_differentiable_gradients(_compute_reference, saved[2 * layer_count :], d_outputs)
        state = ForwardState(activations, saved[:layer_count], saved[layer_count : 2 * layer_count])
        features, *parameters = saved[2 * layer_count :]
        layers = [align_layer(layer) for layer in group_layer_tensors(parameters)]
        d_layers = [LayerTensors(*map(torch.empty_like, layer)) for layer in layers]
        d_activations, grad_input_count = torch.empty_like(activations), len(features) * ctx.needs_input_grad[0]
        with torch.cuda.device_of(activations):
            embedding.copy_padded(d_outputs, d_activations)
            backward(layers, state, d_activations, grad_input_count, d_layers, SideStreams())
        d_features = (
            d_activations[PADDING : PADDING + grad_input_count, : features.shape[1]] if grad_input_count else None
        )
        return d_features, *chain(*d_layers)
