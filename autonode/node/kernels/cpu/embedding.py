"""CPU kernels for `reference.embed`. See `sparse_matmul.py` for the layout of the activations."""

import math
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
from autonode.node.kernels.cpu.simd import LANES, REGISTER_LANES, add_dot, load, maximum, rint, splat, store, take_sum

Array = np.ndarray
# Taylor series of sin(2πt) / t in t², highest power first. The error is at most 6e-8 for |t| ≤ 1/4.
_SINE_COEFFICIENTS = tuple(
    (-1) ** power * math.tau ** (2 * power + 1) / math.factorial(2 * power + 1) for power in range(5, -1, -1)
)


@inline_kernel
def _compute_cosine(turns: Any) -> Any:
    """Return cos(2π × `turns`)."""
    fraction = turns - rint(turns)
    to_quarter = 0.25 - maximum(fraction, 0 - fraction)
    square, series = to_quarter * to_quarter, splat(_SINE_COEFFICIENTS[0])
    for term in range(1, len(_SINE_COEFFICIENTS)):
        series = series * square + _SINE_COEFFICIENTS[term]
    return series * to_quarter


@kernel
def embed(
    partition: int, partition_count: int, rows: Array, frequencies: Array, phases: Array, amplitudes: Array,
    mixes: Array, activations: Array,
) -> None:  # fmt: skip
    """Write `rows`, shape (rows, features), and their embedding to the first columns of `activations`.

    The last tile is padded with zero rows.
    """
    tile_count, width, _ = activations.shape
    (embedded_count, embedding_dim, cosine_count), feature_count = amplitudes.shape, rows.shape[1]
    cosines = allocate_aligned(cosine_count * LANES)
    for tile in partition_range(tile_count, partition, partition_count):
        base, tile_rows = tile * width, rows[tile * LANES : (tile + 1) * LANES]
        for feature in range(feature_count):
            store(activations, base + feature, splat(0))
            for lane in range(len(tile_rows)):
                activations[tile, feature, lane] = tile_rows[lane, feature]
        for column in range(embedded_count):
            value = load(activations, base + column)
            for term in range(cosine_count):
                angle = value * frequencies[column, term, 0] + phases[column, term, 0]
                store(cosines, term, _compute_cosine(angle * (1 / math.tau)))
            for output in range(embedding_dim):
                accumulator = splat(0)
                for term in range(cosine_count):
                    accumulator += load(cosines, term) * amplitudes[column, output, term]
                store(activations, base + feature_count + column * embedding_dim + output, accumulator)
        for mix in range(0, len(mixes), 2):  # two mixes share each load
            next_mix = min(mix + 1, len(mixes) - 1)
            first, second = splat(0), splat(0)
            for feature in range(feature_count):
                value = load(activations, base + feature)
                first += value * mixes[mix, feature]
                second += value * mixes[next_mix, feature]
            store(activations, base + feature_count + embedded_count * embedding_dim + mix, first)
            store(activations, base + feature_count + embedded_count * embedding_dim + next_mix, second)


@kernel
def embed_backward(
    partition: int, partition_count: int, activations: Array, d_activations: Array, input_requires_grad: bool,
    frequencies: Array, phases: Array, amplitudes: Array, mixes: Array, d_frequencies: Array, d_phases: Array,
    d_amplitudes: Array, d_mixes: Array,
) -> None:  # fmt: skip
    """Fill the embedding's gradients. With `input_requires_grad`, add to the input features' gradient too."""
    tile_count, width, _ = activations.shape
    (embedded_count, embedding_dim, cosine_count), feature_count = amplitudes.shape, mixes.shape[1]
    sums = allocate_aligned(max(embedding_dim + 2, len(mixes)) * REGISTER_LANES)
    # Interleaved for load balance: only the first `embedded_count` features have cosine terms.
    for feature in range(partition, feature_count, partition_count):
        for term in range(cosine_count if feature < embedded_count else 0):
            frequency = frequencies[feature, term, 0]
            for base in range(0, tile_count * width, width):
                value = load(activations, base + feature)
                turns = (value * frequency + phases[feature, term, 0]) * (1 / math.tau)
                cosine, d_cosine = _compute_cosine(turns), splat(0)
                for output in range(embedding_dim):
                    d_output = load(d_activations, base + feature_count + feature * embedding_dim + output)
                    d_cosine += d_output * amplitudes[feature, output, term]
                    add_dot(sums, output, d_output, cosine)
                d_angle = d_cosine * _compute_cosine(turns + 0.25)
                add_dot(sums, embedding_dim, d_angle, value)
                add_dot(sums, embedding_dim + 1, d_angle, splat(1))
                if input_requires_grad:
                    store(d_activations, base + feature, load(d_activations, base + feature) + d_angle * frequency)
            for output in range(embedding_dim):
                d_amplitudes[feature, output, term] = take_sum(sums, output)
            d_frequencies[feature, term, 0] = take_sum(sums, embedding_dim)
            d_phases[feature, term, 0] = take_sum(sums, embedding_dim + 1)

        for base in range(0, tile_count * width if len(mixes) else 0, width):
            value, d_value = load(activations, base + feature), load(d_activations, base + feature)
            for mix in range(len(mixes)):
                d_mix = load(d_activations, base + feature_count + embedded_count * embedding_dim + mix)
                add_dot(sums, mix, d_mix, value)
                if input_requires_grad:
                    d_value += d_mix * mixes[mix, feature]
            store(d_activations, base + feature, d_value)
        for mix in range(len(mixes)):
            d_mixes[mix, feature] = take_sum(sums, mix)


@register_parallel(embed)
def _embed_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        embed(np.intp(partition), partition_count, *args)


@register_parallel(embed_backward)
def _embed_backward_parallel(partition_count: int, args: tuple) -> None:
    for partition in prange(partition_count):
        embed_backward(np.intp(partition), partition_count, *args)
