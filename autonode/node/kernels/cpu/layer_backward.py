"""A layer's whole backward pass as one CPU kernel. See `sparse_matmul.py` for the data layouts."""

import numpy as np
from numba import prange

from autonode.node.kernels.cpu.entmax import entmax_backward
from autonode.node.kernels.cpu.launcher import allocate_aligned, kernel, partition_range, register_parallel
from autonode.node.kernels.cpu.simd import LANES, load, splat, store
from autonode.node.kernels.cpu.sparse_matmul import TREE_BLOCK_SPLITS, get_block_columns, segments_backward
from autonode.node.kernels.cpu.trees import backward_trees

Array = np.ndarray


@kernel
def backward(
    partition: int, partition_count: int, partial_gradients: Array, d_activations: Array, input_count: int,
    margins: Array, inverse_scales: Array, responses: Array, d_thresholds: Array, d_log_scales: Array,
    d_responses: Array, activations: Array, first_grad_column: int, starts: Array, columns: Array, weights: Array,
    d_weights: Array, d_logits: Array,
) -> None:  # fmt: skip
    """Backpropagate through the trees, the sparse product and entmax, one tree block at a time.

    Blocking keeps the intermediate gradients in the cache. Tree blocks are divided among the partitions. Partition 0
    adds the gradient of the layer's inputs to `d_activations`. Partition `p` writes it to `partial_gradients[p - 1]`,
    shape (tiles, columns that need a gradient, LANES), for `add_partial_gradients`.
    """
    tree_args = d_activations, input_count, margins, inverse_scales, responses, d_thresholds, d_log_scales, d_responses
    product_args = activations, first_grad_column, starts, columns, weights, d_weights
    tile_count, split_count, (tree_count, depth, _) = len(margins), len(inverse_scales), d_logits.shape
    target, first_column = d_activations, 0
    if partition:
        target, first_column = partial_gradients[partition - 1], first_grad_column
        for index in range(tile_count * target.shape[1]):
            store(target, index, splat(0))
    tree_block_count = partition_count * -(-split_count // (partition_count * TREE_BLOCK_SPLITS))
    column_block_count = (len(starts) - 1) // split_count
    max_splits = depth * -(-tree_count // tree_block_count)
    d_products = allocate_aligned(tile_count * max_splits * LANES).reshape(tile_count, max_splits, LANES)
    for tree_block in partition_range(tree_block_count, partition, partition_count):
        backward_trees(tree_block, tree_block_count, d_products, *tree_args)
        tree_range = partition_range(tree_count, tree_block, tree_block_count)
        for column_block in range(column_block_count):
            segments = range(
                column_block * split_count + tree_range.start * depth,
                column_block * split_count + tree_range.stop * depth,
            )
            column_range = get_block_columns(column_block, column_block_count, input_count)
            segments_backward(segments, column_range, d_products, segments.start, target, first_column, *product_args)
        entmax_backward(tree_block, tree_block_count, starts, columns, weights, d_weights, d_logits)


@kernel
def add_partial_gradients(
    partition: int, partition_count: int, partial_gradients: Array, first_grad_column: int, d_activations: Array
) -> None:
    """Add the per-thread buffers that `backward` filled to `d_activations`."""
    (tile_count, width, _), grad_column_count = d_activations.shape, partial_gradients.shape[2]
    for tile in partition_range(tile_count, partition, partition_count):
        for buffer_index in range(partition_count - 1):
            for column in range(grad_column_count):
                target_index = tile * width + first_grad_column + column
                source_index = (buffer_index * tile_count + tile) * grad_column_count + column
                store(
                    d_activations,
                    target_index,
                    load(d_activations, target_index) + load(partial_gradients, source_index),
                )


@register_parallel(backward)
def _backward_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        backward(np.intp(partition), partition_count, *args)


@register_parallel(add_partial_gradients)
def _add_partial_gradients_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        add_partial_gradients(np.intp(partition), partition_count, *args)
