"""CPU kernels for 1.5-entmax, from logits to sparse selector weights. See `sparse_matmul.py` for the format.

Entmax gives exact zeros with zero gradient, so no later pass reads a feature that a split does not use.
"""

import math

import numpy as np
from numba import prange

from autonode.node.kernels.cpu.launcher import allocate_aligned, kernel, partition_range, register_parallel
from autonode.node.kernels.cpu.simd import (
    CACHED_COLUMNS,
    LANES,
    count_bits,
    count_trailing_zeros,
    load,
    mask_greater,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from autonode.node.kernels.cpu.sparse_matmul import WORD_BITS

Array = np.ndarray
_MAX_NEWTON_STEPS = 20
_GROUP_SIZE = 8  # selectors solved together, to overlap the latency of the square root and the division
_BLOCK_WORDS = math.ceil(CACHED_COLUMNS / WORD_BITS)
_MIN_SEGMENT_LENGTH = 20  # with fewer entries, loop exits cost more than column blocking saves


@kernel
def find_thresholds(partition: int, partition_count: int, logits: Array, thresholds: Array, masks: Array) -> None:
    """Find each selector's entmax threshold, at which ((logits - threshold)₊ / 2)² sums to one.

    Args:
        logits: Shape (selectors, inputs).
        thresholds: Shape (selectors,). Holds the warm starts, and receives the results.
        masks: Zeros, shape (selectors, words). Receives a bit for each logit above its threshold.
    """
    selector_count, input_count = logits.shape
    vector_count, min_gap = -(-input_count // LANES), np.float32(2 / math.sqrt(input_count))
    padded = allocate_aligned(_GROUP_SIZE * vector_count * LANES)
    for vector in range(_GROUP_SIZE * vector_count):
        store(padded, vector, splat(-np.inf))
    selector_range = partition_range(selector_count, partition, partition_count)
    for first in range(selector_range.start, selector_range.stop, _GROUP_SIZE):
        group_rows = range(min(_GROUP_SIZE, selector_range.stop - first))
        for row in group_rows:
            source, target = logits[first + row], padded[row * vector_count * LANES :]
            for column in range(len(source)):
                target[column] = source[column]
        for row in group_rows:
            maxima = load(padded, row * vector_count)
            for vector in range(1, vector_count):
                maxima = maximum(maxima, load(padded, row * vector_count + vector))
            max_logit, warm_start = reduce_max(maxima), thresholds[first + row]
            thresholds[first + row] = (
                min(warm_start, max_logit - min_gap)
                if warm_start > max_logit - np.float32(2)
                else max_logit - np.float32(2)
            )
        # The norm is convex in the threshold, so Newton's method is monotone after one step, and needs no sort.
        for iteration in range(_MAX_NEWTON_STEPS):
            is_changing = False
            for row in group_rows:
                sums, squares, threshold = splat(0), splat(0), thresholds[first + row]
                for vector in range(vector_count):
                    excess = maximum(load(padded, row * vector_count + vector) - threshold, 0)
                    sums += excess
                    squares += excess * excess
                    if not iteration:
                        prefetch(logits, (first + _GROUP_SIZE + row) * input_count // LANES + vector)
                norm = math.sqrt(reduce_sum(squares))
                increment = (norm - np.float32(2)) * norm / reduce_sum(sums)
                thresholds[first + row] = threshold + increment
                is_changing |= abs(increment) > 1e-4  # the remaining error is about its square
            if not is_changing:
                break
        for row in group_rows:
            for vector in range(vector_count):
                bits = mask_greater(load(padded, row * vector_count + vector), thresholds[first + row])
                masks[first + row, np.uintp(vector * LANES // WORD_BITS)] |= bits << np.uint64(
                    vector * LANES % WORD_BITS
                )


@kernel
def allocate_matrix(masks: Array, use_blocks: bool) -> tuple[int, Array, Array, Array]:
    """Return the mask words per column block, `starts`, and uninitialised `columns` and `weights`."""
    selector_count, word_count = masks.shape
    entry_count = 0
    for selector in range(selector_count):
        for word in range(word_count):
            entry_count += count_bits(masks[selector, word])
    block_count = (
        min(-(-word_count // _BLOCK_WORDS), entry_count // (selector_count * _MIN_SEGMENT_LENGTH)) if use_blocks else 1
    )
    block_words = -(-word_count // max(block_count, 1))
    starts, segment = np.zeros(-(-word_count // block_words) * selector_count + 1, np.int64), 0
    for first in range(0, word_count, block_words):
        for selector in range(selector_count):
            count = 0
            for word in range(first, min(first + block_words, word_count)):
                count += count_bits(masks[selector, np.uintp(word)])
            starts[segment + 1] = starts[segment] + count
            segment += 1
    return block_words, starts, np.empty(entry_count, np.uint32), np.empty(entry_count, np.float32)


@kernel
def fill_weights(
    partition: int, partition_count: int, logits: Array, thresholds: Array, masks: Array, block_words: int,
    starts: Array, columns: Array, weights: Array,
) -> None:  # fmt: skip
    """Fill the `columns` and `weights` that `allocate_matrix` returned."""
    (selector_count, word_count), input_count = masks.shape, logits.shape[1]
    for selector in partition_range(selector_count, partition, partition_count):
        selector_logits, threshold, segment = logits[selector], thresholds[selector], selector
        for first in range(0, word_count, block_words):
            entry = np.uintp(starts[segment])
            for word in range(first, min(first + block_words, word_count)):
                # The reads are too scattered for the hardware prefetcher.
                for prefetch_column in range(word * WORD_BITS, (word + 1) * WORD_BITS, LANES):
                    prefetch(logits, ((selector + 2) * input_count + prefetch_column) // LANES)
                mask = masks[selector, word]
                while mask:
                    column = np.uint64(word * WORD_BITS) + count_trailing_zeros(mask)
                    root = (selector_logits[column] - threshold) * np.float32(0.5)
                    columns[entry], weights[entry] = column, root * root
                    mask &= mask - np.uint64(1)
                    entry += np.uintp(1)
            segment += selector_count


@kernel
def entmax_backward(
    partition: int,
    partition_count: int,
    starts: Array,
    columns: Array,
    weights: Array,
    d_weights: Array,
    d_logits: Array,
) -> None:
    """Compute `d_logits`, shape (trees, depth, inputs), from `d_weights`. Partitioned over trees."""
    tree_count, depth, input_count = d_logits.shape
    tree_range = partition_range(tree_count, partition, partition_count)
    d_selectors = d_logits.reshape(tree_count * depth, input_count)
    for selector in range(tree_range.start * depth, tree_range.stop * depth):
        segments, d_selector = range(selector, len(starts) - 1, tree_count * depth), d_selectors[selector]
        for column in range(input_count):
            d_selector[column] = 0
        root_sum = weighted_sum = np.float32(0)
        for segment in segments:
            for entry in range(np.uintp(starts[segment]), np.uintp(starts[segment + 1])):
                root = d_selector[columns[entry]] = math.sqrt(weights[entry])
                root_sum += root
                weighted_sum += root * d_weights[entry]
        mean = weighted_sum / root_sum
        for segment in segments:
            for entry in range(np.uintp(starts[segment]), np.uintp(starts[segment + 1])):
                d_selector[columns[entry]] *= d_weights[entry] - mean


@kernel
def compute_checksum(partition: int, partition_count: int, words: Array, sums: Array) -> None:
    """Write a checksum to `sums[partition]`. Multipliers are odd, so changing any one word changes it."""
    span = partition_range(len(words), partition, partition_count)
    partition_words, checksum = words[span.start : span.stop], np.uint64(0)
    for index in range(len(partition_words)):  # a loop-carried multiplier would stop LLVM from vectorising
        checksum += np.uint64(partition_words[index]) * np.uint64(np.uint32(index * 0x9E3779BA + 1))
    sums[partition] = checksum


@register_parallel(find_thresholds)
def _find_thresholds_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        find_thresholds(np.intp(partition), partition_count, *args)


@register_parallel(fill_weights)
def _fill_weights_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        fill_weights(np.intp(partition), partition_count, *args)


@register_parallel(entmax_backward)
def _entmax_backward_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        entmax_backward(np.intp(partition), partition_count, *args)


@register_parallel(compute_checksum)
def _compute_checksum_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        compute_checksum(np.intp(partition), partition_count, *args)
