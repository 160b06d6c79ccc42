"""CPU kernels for `reference.apply_head`. See `sparse_matmul.py` for the data layouts."""

import numpy as np
from numba import prange

from autonode.node.kernels.cpu.launcher import allocate_aligned, kernel, partition_range, register_parallel
from autonode.node.kernels.cpu.simd import LANES, load, reduce_sum, splat, store
from autonode.node.kernels.cpu.sparse_matmul import accumulate_segment

Array = np.ndarray


@kernel
def to_sparse(head: Array, offset: int, keep_zeros: bool) -> tuple[Array, Array, Array]:
    """Convert `head`, shape (groups, outputs, width), to a block-diagonal matrix from column `offset` on."""
    group_count, output_count, width = head.shape
    starts, entry = np.zeros(group_count * output_count + 1, np.int64), 0
    columns, weights = np.empty(head.size, np.uint32), np.empty(head.size, np.float32)
    for group in range(group_count):
        for output in range(output_count):
            for column in range(width):
                if keep_zeros or head[group, output, column]:
                    columns[entry], weights[entry] = offset + group * width + column, head[group, output, column]
                    entry += 1
            starts[group * output_count + output + 1] = entry
    return starts, columns[:entry], weights[:entry]


@kernel
def apply_head(
    partition: int, partition_count: int, activations: Array, starts: Array, columns: Array, weights: Array,
    bias: Array, outputs: Array,
) -> None:  # fmt: skip
    """Fill `outputs`, shape (groups, outputs, tiles × LANES)."""
    tile_count, width, _ = activations.shape
    for tile in partition_range(tile_count, partition, partition_count):
        for row, row_bias in enumerate(bias.flat):
            output = accumulate_segment(splat(row_bias), activations, tile * width, row, starts, columns, weights)
            store(outputs, row * tile_count + tile, output)


@kernel
def start_backward(d_outputs: Array, d_bias: Array, d_activations: Array) -> Array:
    """Fill `d_bias`, clear `d_activations`, and return `d_outputs` as (tiles, groups × outputs, LANES)."""
    (tile_count, width, _), (group_count, output_count, row_count) = d_activations.shape, d_outputs.shape
    tiled = allocate_aligned(tile_count * group_count * output_count * LANES).reshape(
        tile_count, group_count * output_count, LANES
    )
    for row in range(group_count * output_count):
        source, accumulator = d_outputs[row // output_count, row % output_count], splat(0)
        for tile in range(tile_count):
            for lane in range(min(LANES, row_count - tile * LANES)):
                tiled[tile, row, lane] = source[np.uintp(tile * LANES + lane)]
            accumulator += load(tiled, tile * group_count * output_count + row)
        d_bias[row // output_count, row % output_count, 0] = reduce_sum(accumulator)
    for index in range(tile_count * width):
        store(d_activations, index, splat(0))
    return tiled


@kernel
def fold_into_leaves(factors: Array, responses: Array) -> Array:
    """Fold a single-output head into the leaves, and return responses of shape (trees, 1, leaves).

    Such a head reads only a weighted sum of each tree's channels. `factors` is the head, shape (trees, channels).
    """
    tree_count, channel_count, leaf_count = responses.shape
    folded = np.zeros((tree_count, 1, leaf_count), np.float32)
    for tree in range(tree_count):
        for channel in range(channel_count):
            for leaf in range(leaf_count):
                folded[tree, 0, leaf] += factors[tree, channel] * responses[tree, channel, leaf]
    return folded


@kernel
def fold_backward(d_folded: Array, factors: Array, responses: Array, d_factors: Array, d_responses: Array) -> None:
    """Backpropagate through `fold_into_leaves`."""
    tree_count, channel_count, leaf_count = responses.shape
    for tree in range(tree_count):
        for channel in range(channel_count):
            accumulator, factor = np.float32(0), factors[tree, channel]
            for leaf in range(leaf_count):
                accumulator += d_folded[tree, 0, leaf] * responses[tree, channel, leaf]
                d_responses[tree, channel, leaf] = d_folded[tree, 0, leaf] * factor
            d_factors[tree, channel] = accumulator


@register_parallel(apply_head)
def _apply_head_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        apply_head(np.intp(partition), partition_count, *args)
