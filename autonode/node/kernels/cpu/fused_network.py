"""A whole network on the CPU kernels. It uses only NumPy and Numba, so that prediction needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autonode.node.kernels.cpu import embedding, entmax, head, layer_backward, sparse_matmul, trees
from autonode.node.kernels.cpu.buffers import allocate_buffer, get_scratch_buffer
from autonode.node.kernels.cpu.launcher import launch
from autonode.node.kernels.cpu.simd import LANES
from autonode.node.kernels.cpu.sparse_selectors import SparseMatrix, compute_selectors

Array = np.ndarray
_MIN_PARALLEL_PRODUCTS = 1 << 15  # tile-by-scalar products; fewer take less time than waking the threads
_NO_MARGINS = np.empty((0, 0, LANES), np.float32)


class SparseLayer(NamedTuple):
    """A layer with precomputed selectors. Split `tree * depth + level` is a row of a sparse matrix."""

    starts: Array
    columns: Array
    weights: Array
    thresholds: Array  # (splits,)
    inverse_scales: Array  # (splits,)
    responses: Array  # (trees, channels, leaves)

    @property
    def output_count(self) -> int:
        return self.responses.shape[0] * self.responses.shape[1]


def build_sparse_layer(matrix: SparseMatrix, thresholds: Array, log_scales: Array, responses: Array) -> SparseLayer:
    with np.errstate(over="ignore"):  # in a fit that diverges
        inverse_scales = np.exp(-log_scales.ravel())
    return SparseLayer(*matrix, thresholds.ravel(), inverse_scales, responses)


def build_layer_from_logits(
    layer: Sequence[Array], thread_count: int, entmax_thresholds: Array | None = None
) -> SparseLayer:
    """Build a `SparseLayer` from the arrays of a `reference.LayerTensors`."""
    return build_sparse_layer(compute_selectors(layer[0], thread_count, entmax_thresholds), *layer[1:])


class ForwardState(NamedTuple):
    """Intermediate values that the forward pass saves for the backward pass."""

    activations: Array  # (tiles, embedded features + all tree outputs, LANES)
    margins: list[Array]


class FusedNetwork:
    """The embedding, the tree layers and the head, for one set of parameter values.

    Args:
        dense: The arrays of a `reference.DenseTensors`.
        head_requires_grad: Keep the head's zero weights, which need gradients. Otherwise they are skipped.
    """

    def __init__(self, dense: Sequence[Array], layers: Sequence[SparseLayer], head_requires_grad: bool = False) -> None:
        *self._embedding, head_weights, self._bias = dense
        embedded_count, embedding_dim, cosine_count = self._embedding[2].shape
        mix_count, self._feature_count = self._embedding[3].shape
        self._input_count = self._feature_count + embedded_count * embedding_dim + mix_count
        self._head_requires_grad = head_requires_grad
        periodic_products = embedded_count * embedding_dim * cosine_count
        self._embedding_product_count = periodic_products + self._feature_count * (mix_count + LANES // 4)
        self._unfolded: tuple[Array, Array] | None = None  # the original head and leaves, if they are folded
        (group_count, output_count, width), (_, channel_count, _) = head_weights.shape, layers[0].responses.shape
        if len(layers) == output_count == 1 < channel_count and not width % channel_count:
            self._unfolded = head_weights.reshape(-1, channel_count), layers[0].responses
            layers = [layers[0]._replace(responses=head.fold_into_leaves(*self._unfolded))]
            head_weights = np.ones((group_count, 1, width // channel_count), np.float32)
        self._layers, self._head = layers, head.to_sparse(head_weights, self._input_count, head_requires_grad)
        self._width = self._input_count + group_count * head_weights.shape[2]

    def allocate_state(self, row_count: int) -> ForwardState:
        tile_count = -(-row_count // LANES)
        margins = [allocate_buffer(tile_count, len(layer.thresholds), LANES) for layer in self._layers]
        return ForwardState(allocate_buffer(tile_count, self._width, LANES), margins)

    def forward(self, rows: Array, thread_count: int = 1, state: ForwardState | None = None) -> Array:
        """Map (rows, features) to (groups, outputs, rows), and fill `state` if it is given."""
        if rows.shape[1] != self._feature_count:  # the kernels check no bounds
            raise ValueError(f"Expected {self._feature_count} features, but got {rows.shape[1]}.")
        tile_count, column_count = -(-len(rows) // LANES), self._input_count
        activations = state.activations if state else get_scratch_buffer("activations", tile_count, self._width, LANES)
        kernel_threads = _choose_thread_count(thread_count, tile_count * self._embedding_product_count)
        launch(embedding.embed, kernel_threads, np.ascontiguousarray(rows), *self._embedding, activations)
        for index, layer in enumerate(self._layers):
            margins = state.margins[index] if state else _NO_MARGINS
            launch(trees.forward, thread_count, activations, column_count, *layer, margins)
            column_count += layer.output_count
        outputs = np.empty((*self._bias.shape[:2], tile_count * LANES), np.float32)
        kernel_threads = _choose_thread_count(thread_count, tile_count * len(self._head[2]))
        launch(head.apply_head, kernel_threads, activations, *self._head, self._bias, outputs)
        return outputs[..., : len(rows)]

    def backward(
        self,
        d_outputs: Array,
        state: ForwardState,
        thread_count: int,
        gradients: Sequence[Array],
        input_requires_grad: bool = False,
    ) -> Array | None:
        """Backpropagate `d_outputs`, shape (groups, outputs, rows).

        Args:
            gradients: Output arrays, shaped like those of `dense` and then of each `reference.LayerTensors`.

        Returns:
            The gradient of the batch, shape (rows, features), if `input_requires_grad`, and otherwise None.
        """
        d_embedding, (d_head, d_bias), d_layers = gradients[:4], gradients[4:6], list(gradients[6:])
        (tile_count, column_count, _), row_count = state.activations.shape, d_outputs.shape[2]
        d_activations = get_scratch_buffer("activations", *state.activations.shape)
        first_grad_column = 0 if input_requires_grad else self._feature_count
        d_products = head.start_backward(np.ascontiguousarray(d_outputs), d_bias, d_activations)
        d_head_weights = np.empty(len(self._head[2]), np.float32)
        product_args = (state.activations, first_grad_column, *self._head, d_head_weights)
        kernel_threads = _choose_thread_count(thread_count, 2 * tile_count * len(d_head_weights))
        launch(sparse_matmul.multiply_backward, kernel_threads, d_products, d_activations, column_count, *product_args)
        if self._unfolded:
            d_layers[-1] = get_scratch_buffer("folded", *self._layers[0].responses.shape)
        elif self._head_requires_grad:
            d_head[:] = d_head_weights.reshape(d_head.shape)
        for index, layer in reversed(list(enumerate(self._layers))):
            margins, d_layer = state.margins[index], d_layers[4 * index : 4 * index + 4]
            _layer_backward(layer, state.activations, margins, d_activations, first_grad_column, thread_count, *d_layer)
        if self._unfolded:
            factors, responses = self._unfolded
            head.fold_backward(d_layers[-1], factors, responses, d_head.reshape(factors.shape), gradients[-1])
        if self._input_count > self._feature_count:
            embedding_args = (state.activations, d_activations, input_requires_grad, *self._embedding)
            kernel_threads = _choose_thread_count(thread_count, 2 * tile_count * self._embedding_product_count)
            launch(embedding.embed_backward, kernel_threads, *embedding_args, *d_embedding)
        if not input_requires_grad:
            return None
        d_tiles = d_activations[:, : self._feature_count].transpose(0, 2, 1).copy()
        return d_tiles.reshape(-1, self._feature_count)[:row_count]


def _layer_backward(
    layer: SparseLayer, activations: Array, margins: Array, d_activations: Array, first_grad_column: int,
    thread_count: int, d_logits: Array, *d_trees: Array,
) -> None:  # fmt: skip
    (tile_count, split_count, _), input_count = margins.shape, d_logits.shape[2]
    tree_args = (d_activations, input_count, margins, layer.inverse_scales, layer.responses, *d_trees)
    matrix = (*layer[:3], np.empty(len(layer.weights), np.float32))
    product_args = (activations, first_grad_column, *matrix)
    if _should_partition_trees(thread_count, input_count - first_grad_column, split_count):
        partial_gradients = get_scratch_buffer(
            "partial_gradients", thread_count - 1, tile_count, input_count - first_grad_column, LANES
        )
        launch(layer_backward.backward, thread_count, partial_gradients, *tree_args, *product_args, d_logits)
        if partial_gradients.size:
            launch(
                layer_backward.add_partial_gradients, thread_count, partial_gradients, first_grad_column, d_activations
            )
    else:
        d_products = get_scratch_buffer("products", *margins.shape)
        launch(trees.backward_trees, thread_count, d_products, *tree_args)
        launch(sparse_matmul.multiply_backward, thread_count, d_products, d_activations, input_count, *product_args)
        launch(entmax.entmax_backward, thread_count, *matrix, d_logits)


def _should_partition_trees(thread_count: int, grad_column_count: int, split_count: int) -> bool:
    """Return whether threads should divide the trees rather than the input columns.

    Dividing the trees needs an input-gradient buffer per extra thread; dividing the columns needs one shared buffer for
    the splits' gradients. The smaller is chosen.
    """
    return (thread_count - 1) * grad_column_count <= split_count


def _choose_thread_count(thread_count: int, product_count: int) -> int:
    return thread_count if product_count >= _MIN_PARALLEL_PRODUCTS else 1
