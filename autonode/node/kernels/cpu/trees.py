"""CPU kernels for a layer of soft oblivious trees. See `sparse_matmul.py` for the data layouts.

A node's path weight is the probability that a row reaches it. A subtree is the four leaves below a tree's last two
levels. Path-weighted sums over the subtrees are small matrix products, computed on half a tile at a time so that four
accumulators fit in registers.
"""

from typing import Any

import numpy as np
from numba import prange

from autonode.node.kernels.cpu.launcher import (
    allocate_aligned,
    inline_kernel,
    kernel,
    partition_range,
    register_parallel,
)
from autonode.node.kernels.cpu.simd import (
    LANES,
    REGISTER_LANES,
    add_dot,
    load,
    load_half,
    maximum,
    minimum,
    prefetch,
    splat,
    splat_half,
    sqrt,
    store,
    take_sum,
)
from autonode.node.kernels.cpu.sparse_matmul import accumulate_segment

Array = np.ndarray


@inline_kernel
def _compute_gate(margin: Any) -> Any:
    """Return the two-class 1.5-entmax of [margin, 0], and its derivative."""
    clamped = minimum(maximum(margin, -2), 2)
    square = clamped * clamped
    root = sqrt(8 - square)
    return 0.5 + clamped * root * 0.125, (1 - square * 0.25) / root


@inline_kernel
def _route_two_levels(weight: Any, upper: Any, lower: Any) -> tuple[Any, Any, Any, Any]:
    """Divide `weight` among the four nodes below the gates `upper` and `lower`."""
    right = weight * upper
    left = weight - right
    left_right, right_right = left * lower, right * lower
    return left - left_right, left_right, right - right_right, right_right


@inline_kernel
def _fill_path_weights(path_weights: Array, gates: Array, level_count: int) -> None:
    """Fill every other level of the heap `path_weights`. Node i has the children 2i and 2i + 1."""
    if level_count & 1:
        store(path_weights, 2, 1 - load(gates, 0))
        store(path_weights, 3, load(gates, 0))
    for level in range(level_count & 1, level_count, 2):
        for half in range(2):
            upper, lower = load_half(gates, 2 * level + half), load_half(gates, 2 * level + 2 + half)
            for node in range(1 << level, 2 << level):
                first, second, third, fourth = _route_two_levels(load_half(path_weights, 2 * node + half), upper, lower)
                store(path_weights, 8 * node + half, first)
                store(path_weights, 8 * node + 2 + half, second)
                store(path_weights, 8 * node + 4 + half, third)
                store(path_weights, 8 * node + 6 + half, fourth)


@inline_kernel
def _average_subtrees(
    path_weights: Array, half: int, leaves: Array, start: int, subtree_count: int
) -> tuple[Any, Any, Any, Any]:
    """Return the path-weighted mean over the subtrees of each of their four leaves."""
    first = second = third = fourth = splat_half(0)
    for subtree in range(subtree_count):
        weight, leaf = load_half(path_weights, 2 * (subtree_count + subtree) + half), np.uintp(start + 4 * subtree)
        first += weight * leaves[leaf]
        second += weight * leaves[leaf + np.uintp(1)]
        third += weight * leaves[leaf + np.uintp(2)]
        fourth += weight * leaves[leaf + np.uintp(3)]
    return first, second, third, fourth


@inline_kernel
def _interpolate_subtree(values: tuple[Any, Any, Any, Any], upper: Any, lower: Any) -> tuple[Any, Any, Any]:
    """Return the mean of four `values` under two gates, and its derivative with respect to each."""
    first, second, third, fourth = values
    left_gap, right_gap = second - first, fourth - third
    left = first + lower * left_gap
    gap = third + lower * right_gap - left
    return left + upper * gap, gap, left_gap + upper * (right_gap - left_gap)


@kernel
def _flatten_leaves(responses: Array) -> Array:
    """Return the leaves as a flat array. A stump is padded to depth 2: a zero gate and two unused leaves."""
    leaves = responses.reshape(responses.size)
    if responses.shape[2] > 2:
        return leaves
    padded = np.zeros(2 * len(leaves), np.float32)
    for leaf in range(len(leaves)):
        padded[2 * leaf - leaf % 2] = leaves[leaf]
    return padded


@kernel
def forward(
    partition: int, partition_count: int, activations: Array, input_count: int, starts: Array, columns: Array,
    weights: Array, thresholds: Array, inverse_scales: Array, responses: Array, margins: Array,
) -> None:  # fmt: skip
    """Read the first `input_count` activation columns, and write the trees' outputs after them.

    `margins`, shape (tiles, trees × depth, LANES), is filled for the backward pass unless it is empty.
    """
    tile_count, width, _ = activations.shape
    (tree_count, channel_count, _), split_count, leaves = responses.shape, len(thresholds), _flatten_leaves(responses)
    depth, last_block = split_count // tree_count, len(starts) - 1 - split_count
    padded_depth = max(depth, 2)
    subtree_count = 1 << padded_depth - 2
    gates, path_weights = allocate_aligned(padded_depth * LANES), allocate_aligned(2 * subtree_count * LANES)
    partial_sums = allocate_aligned(split_count * LANES if last_block else 0)  # over all column blocks but the last
    store(path_weights, 1, splat(1))
    # Partition over (tile, tree) pairs, because a batch may have fewer tiles than threads.
    work_range = partition_range(tile_count * tree_count, partition, partition_count)
    for tile in range(work_range.start // tree_count, -(-work_range.stop // tree_count)):
        base = tile * width
        first = max(work_range.start - tile * tree_count, 0)
        end = min(work_range.stop - tile * tree_count, tree_count)
        for block in range(0, last_block, split_count):
            for split in range(first * depth, end * depth):
                partial_sum = load(partial_sums, split) if block else splat(0)
                store(
                    partial_sums,
                    split,
                    accumulate_segment(partial_sum, activations, base, block + split, starts, columns, weights),
                )
        for tree in range(first, end):
            for level in range(depth):
                split = tree * depth + level
                partial_sum = load(partial_sums, split) if last_block else splat(0)
                selected = accumulate_segment(
                    partial_sum, activations, base, last_block + split, starts, columns, weights
                )
                margin = (selected - thresholds[split]) * inverse_scales[split]
                if len(margins):
                    store(margins, tile * split_count + split, margin)
                    prefetch(margins, tile * split_count + split + 2 * depth)
                store(gates, padded_depth - depth + level, _compute_gate(margin)[0])
            _fill_path_weights(path_weights, gates, padded_depth - 2)
            for output in range(tree * channel_count, (tree + 1) * channel_count):
                for half in range(2):
                    subtree = _average_subtrees(path_weights, half, leaves, 4 * subtree_count * output, subtree_count)
                    upper = load_half(gates, 2 * padded_depth - 4 + half)
                    lower = load_half(gates, 2 * padded_depth - 2 + half)
                    store(
                        activations,
                        2 * (base + input_count + output) + half,
                        _interpolate_subtree(subtree, upper, lower)[0],
                    )


@inline_kernel
def _accumulate_channel(sums: Array, index: int, value: Any, channel: int) -> None:
    store(sums, index, load_half(sums, index) + value if channel else value)


@inline_kernel
def _load_grandchildren(nodes: Array, node: int, half: int) -> tuple[Any, Any, Any, Any]:
    """Load the four nodes two levels below `node`."""
    index = 8 * node + half
    return (
        load_half(nodes, index),
        load_half(nodes, index + 2),
        load_half(nodes, index + 4),
        load_half(nodes, index + 6),
    )


@kernel
def backward_trees(
    partition: int, partition_count: int, d_selected: Array, d_activations: Array, input_count: int, margins: Array,
    inverse_scales: Array, responses: Array, d_thresholds: Array, d_log_scales: Array, d_responses: Array,
) -> None:  # fmt: skip
    """Backpropagate from the trees' outputs to their parameters and to each split's selected feature.

    `d_selected` has the shape of `margins`, or has fewer splits and then covers only this partition's trees.
    """
    tile_count, width, _ = d_activations.shape
    (tree_count, channel_count, _), leaves = responses.shape, _flatten_leaves(responses)
    depth = len(inverse_scales) // tree_count
    padded_depth = max(depth, 2)
    subtree_count = 1 << padded_depth - 2
    gates = allocate_aligned(padded_depth * LANES)
    gate_derivatives = allocate_aligned(depth * LANES)
    d_gates = allocate_aligned(padded_depth * LANES)
    path_weights, d_path_weights = allocate_aligned(2 * subtree_count * LANES), allocate_aligned(subtree_count * LANES)
    leaf_sums = allocate_aligned(channel_count * 4 * subtree_count * REGISTER_LANES)
    split_sums = allocate_aligned(2 * depth * REGISTER_LANES)
    store(path_weights, 1, splat(1))
    tree_range = partition_range(tree_count, partition, partition_count)
    first_tree = tree_range.start if d_selected.shape[1] < len(inverse_scales) else 0
    for tree in tree_range:
        for tile in range(tile_count):
            feature_index = tile * d_selected.shape[1] + (tree - first_tree) * depth
            first, output_index = (tile * tree_count + tree) * depth, tile * width + input_count + tree * channel_count
            for level in range(depth):
                gate, gate_derivative = _compute_gate(load(margins, first + level))
                store(gates, padded_depth - depth + level, gate)
                store(gate_derivatives, level, gate_derivative)
                prefetch(margins, first + depth + level)
                prefetch(d_selected, feature_index + depth + level)
            _fill_path_weights(path_weights, gates, padded_depth - 2)

            for channel in range(channel_count):
                prefetch(d_activations, output_index + channel_count + channel)
                start = 4 * subtree_count * (tree * channel_count + channel)
                for half in range(2):
                    upper = load_half(gates, 2 * padded_depth - 4 + half)
                    lower = load_half(gates, 2 * padded_depth - 2 + half)
                    gradient = load_half(d_activations, 2 * (output_index + channel) + half)
                    _, upper_derivative, lower_derivative = _interpolate_subtree(
                        _average_subtrees(path_weights, half, leaves, start, subtree_count), upper, lower
                    )
                    _accumulate_channel(d_gates, 2 * padded_depth - 4 + half, gradient * upper_derivative, channel)
                    _accumulate_channel(d_gates, 2 * padded_depth - 2 + half, gradient * lower_derivative, channel)
                    d_first, d_second, d_third, d_fourth = _route_two_levels(gradient, upper, lower)
                    for subtree in range(subtree_count):
                        weight = load_half(path_weights, 2 * (subtree_count + subtree) + half)
                        leaf = np.uintp(start + 4 * subtree)
                        sum_index = 4 * (channel * subtree_count + subtree)
                        add_dot(leaf_sums, sum_index, weight, d_first)
                        add_dot(leaf_sums, sum_index + 1, weight, d_second)
                        add_dot(leaf_sums, sum_index + 2, weight, d_third)
                        add_dot(leaf_sums, sum_index + 3, weight, d_fourth)
                        value = load_half(d_path_weights, 2 * subtree + half) if channel else splat_half(0)
                        value += d_first * leaves[leaf]
                        value += d_second * leaves[leaf + np.uintp(1)]
                        value += d_third * leaves[leaf + np.uintp(2)]
                        store(d_path_weights, 2 * subtree + half, value + d_fourth * leaves[leaf + np.uintp(3)])

            for level in range(padded_depth - 4, -1, -2):
                for half in range(2):
                    upper, lower = load_half(gates, 2 * level + half), load_half(gates, 2 * level + 2 + half)
                    d_upper = d_lower = splat_half(0)
                    for node in range(1 << level):
                        value, upper_derivative, lower_derivative = _interpolate_subtree(
                            _load_grandchildren(d_path_weights, node, half), upper, lower
                        )
                        weight = load_half(path_weights, 2 * ((1 << level) + node) + half)
                        d_upper += weight * upper_derivative
                        d_lower += weight * lower_derivative
                        store(d_path_weights, 2 * node + half, value)
                    store(d_gates, 2 * level + half, d_upper)
                    store(d_gates, 2 * level + 2 + half, d_lower)
            if padded_depth & 1:
                store(d_gates, 0, load(d_path_weights, 1) - load(d_path_weights, 0))

            for level in range(depth):
                d_margin = load(d_gates, padded_depth - depth + level) * load(gate_derivatives, level)
                inverse_scale = splat(inverse_scales[tree * depth + level])
                add_dot(split_sums, 2 * level, d_margin, inverse_scale)
                add_dot(split_sums, 2 * level + 1, d_margin, load(margins, first + level))
                store(d_selected, feature_index + level, d_margin * inverse_scale)

        for level in range(depth):
            d_thresholds[tree, level] = -take_sum(split_sums, 2 * level)
            d_log_scales[tree, level] = -take_sum(split_sums, 2 * level + 1)
        for channel in range(channel_count):
            for index in range(responses.shape[2]):
                d_responses[tree, channel, index] = take_sum(leaf_sums, channel * 4 * subtree_count + index)


@register_parallel(forward)
def _forward_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        forward(np.intp(partition), partition_count, *args)


@register_parallel(backward_trees)
def _backward_trees_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        backward_trees(np.intp(partition), partition_count, *args)
