"""CPU kernels that multiply a sparse matrix (a layer's selectors, or the head) by the activations.

Activations have shape (tiles, width, LANES). A tile holds `LANES` rows of the batch, so SIMD vectors run along rows.

A matrix is stored like CSR, as `starts`, `columns` and `weights`, except that its columns may be divided into blocks
whose activations fit the L1 cache. A segment is the entries of one matrix row within one column block. Its index is
`block * row_count + row`.
"""

from typing import Any

import numpy as np
from numba import prange

from autonode.node.kernels.cpu.launcher import allocate_aligned, inline_kernel, kernel, register_parallel
from autonode.node.kernels.cpu.simd import (
    CACHED_COLUMNS,
    REGISTER_LANES,
    add_dot,
    load,
    prefetch,
    splat,
    store,
    take_sum,
)

Array = np.ndarray
WORD_BITS = 64  # columns per mask word; each column block spans the same number of words
_ZERO_AND_ONE = np.arange(2, dtype=np.float32)
_SAMPLED_ENTRIES = 1024
_PREFETCH_DISTANCE = 10  # a wide layer's activations come from beyond the L2 cache
TREE_BLOCK_SPLITS = CACHED_COLUMNS  # splits per tree block; one tile of their gradients fits the L1 cache


@inline_kernel
def accumulate_segment(
    even_sum: Any, activations: Array, base: int, segment: int, starts: Array, columns: Array, weights: Array
) -> Any:
    """Return `even_sum` plus the product of `segment` and the activation tile at offset `base`."""
    entry, end = np.uintp(starts[np.uintp(segment)]), np.uintp(starts[np.uintp(segment + 1)])
    odd_sum = splat(0)  # two accumulators hide the multiply-add latency
    if entry < end:
        # An even-length segment loads its first entry too, with weight 0: a branch would often be mispredicted.
        is_odd = (end - entry) & np.uintp(1)
        odd_sum = load(activations, base + columns[entry]) * (weights[entry] * _ZERO_AND_ONE[is_odd])
        entry += is_odd
    while entry < end:
        next_entry = entry + np.uintp(1)
        even_sum += load(activations, base + columns[entry]) * weights[entry]
        odd_sum += load(activations, base + columns[next_entry]) * weights[next_entry]
        entry += np.uintp(2)
    return even_sum + odd_sum


@inline_kernel
def _partition_columns(columns: Array, width: int, partition: int, partition_count: int) -> range:
    """Return the column range of `partition`, chosen so that partitions have about equal entry counts."""
    cumulative_counts = np.zeros(width + 1, np.int64)
    for entry in range(0, len(columns), len(columns) // _SAMPLED_ENTRIES | 1):
        cumulative_counts[columns[entry] + 1] += 1
    for column in range(width):
        cumulative_counts[column + 1] += cumulative_counts[column]
    low = high = 0
    for column in range(width):
        owner = min(
            cumulative_counts[column] * partition_count // max(cumulative_counts[width], 1), partition_count - 1
        )
        low += owner < partition
        high += owner <= partition
    return range(low, high)


@inline_kernel
def get_block_columns(block: int, block_count: int, input_count: int) -> range:
    size = WORD_BITS * -(-input_count // (WORD_BITS * block_count))
    return range(block * size, min((block + 1) * size, input_count))


@kernel
def segments_backward(
    segments: range, column_range: range, d_products: Array, first_segment: int, target: Array, first_column: int,
    activations: Array, first_grad_column: int, starts: Array, columns: Array, weights: Array, d_weights: Array,
) -> None:  # fmt: skip
    """Backpropagate through the entries of `segments` that lie in `column_range`.

    The entries are sorted by column, so that one load from `d_products` serves both `d_weights` and `target`.

    Args:
        d_products: Gradient of the products, shape (tiles, matrix rows, LANES), from the row of `first_segment` on.
        target: Accumulates the gradient of the activations. Its column 0 is activation column `first_column`.
        first_grad_column: Activation columns before this one need no gradient.
        d_weights: Receives the gradient of each processed entry.
    """
    (tile_count, width, _), low, span = activations.shape, np.uintp(column_range.start), np.uintp(len(column_range))
    column_offsets = np.zeros(len(column_range) + 2, np.uintp)
    for entry in range(np.uintp(starts[segments.start]), np.uintp(starts[segments.stop])):
        if columns[entry] - low < span:
            column_offsets[columns[entry] - low + np.uintp(2)] += np.uintp(1)
    for offset in range(len(column_range)):
        column_offsets[offset + 2] += column_offsets[offset + 1]
    entry_count = column_offsets[-1]
    entry_indices, product_rows = np.empty(entry_count, np.uint32), np.empty(entry_count, np.uint32)
    sorted_weights, sums = np.empty(entry_count, np.float32), allocate_aligned(entry_count * REGISTER_LANES)
    for segment in segments:
        for entry in range(np.uintp(starts[segment]), np.uintp(starts[segment + 1])):
            if columns[entry] - low < span:
                cursor = columns[entry] - low + np.uintp(1)
                position = column_offsets[cursor]
                column_offsets[cursor] = position + np.uintp(1)
                entry_indices[position] = entry
                product_rows[position] = segment - first_segment
                sorted_weights[position] = weights[entry]

    for tile in range(tile_count):
        product_offset, end = tile * d_products.shape[1], np.uintp(0)
        for column in column_range:
            first, end = end, column_offsets[np.uintp(column - column_range.start + 1)]
            if first == end:
                continue
            activation = load(activations, tile * width + column)
            prefetch(activations, tile * width + column + _PREFETCH_DISTANCE)
            if column < first_grad_column:
                for position in range(first, end):
                    add_dot(sums, position, load(d_products, product_offset + product_rows[position]), activation)
            else:
                target_index = tile * target.shape[1] + column - first_column
                d_activation = load(target, target_index)
                prefetch(target, target_index + _PREFETCH_DISTANCE)
                for position in range(first, end):
                    d_product = load(d_products, product_offset + product_rows[position])
                    d_activation += d_product * sorted_weights[position]
                    add_dot(sums, position, d_product, activation)
                store(target, target_index, d_activation)
    for position in range(entry_count):
        d_weights[entry_indices[position]] = take_sum(sums, position)


@kernel
def multiply_backward(
    partition: int, partition_count: int, d_products: Array, d_activations: Array, input_count: int, activations: Array,
    first_grad_column: int, starts: Array, columns: Array, weights: Array, d_weights: Array,
) -> None:  # fmt: skip
    """Run `segments_backward` on a whole matrix, partitioned over its `input_count` columns."""
    row_count, product_args = d_products.shape[1], (activations, first_grad_column, starts, columns, weights, d_weights)
    column_range = (
        _partition_columns(columns, input_count, partition, partition_count)
        if partition_count > 1
        else range(input_count)
    )
    block_count = (len(starts) - 1) // row_count
    for block in range(block_count):
        block_columns = get_block_columns(block, block_count, input_count)
        first = block * row_count
        end = (block + 1) * row_count
        common_columns = range(max(column_range.start, block_columns.start), min(column_range.stop, block_columns.stop))
        for chunk_start in range(first, end if len(common_columns) else first, TREE_BLOCK_SPLITS):
            segments = range(chunk_start, min(chunk_start + TREE_BLOCK_SPLITS, end))
            segments_backward(segments, common_columns, d_products, first, d_activations, 0, *product_args)


@register_parallel(multiply_backward)
def _multiply_backward_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        multiply_backward(np.intp(partition), partition_count, *args)
