"""Triton kernels that write a batch's features and their periodic embedding to the activations."""

import triton
import triton.language as tl
from torch import Tensor

from autonode.node.kernels.gpu.launcher import TILE_ROWS, Value, kernel, launch
from autonode.node.kernels.reference import DenseTensors

_BLOCK = tl.constexpr(32)
_BLOCK_DIMS = tl.constexpr(8)


def copy_padded(features: Tensor, padded: Tensor) -> None:
    """Copy (features, rows), with any strides, to the bottom left corner of `padded`, and zero the rest."""
    grid = (triton.cdiv(len(padded), _BLOCK.value) * padded.shape[1] // _BLOCK.value,)
    feature_stride, row_stride = features.stride()
    arguments = features, padded, *features.shape, *padded.shape, feature_stride, row_stride
    launch(pad_features, grid, *arguments, TRANSPOSED=feature_stride == 1, num_warps=4)


def forward(dense: DenseTensors, features: Tensor, outputs: Tensor) -> None:
    """Map (features, rows) to `outputs`, shape (embedded features × embedding_dim, rows)."""
    (embedded_count, embedding_dim, cosine_count), row_count = dense.amplitudes.shape, features.shape[1]
    launch(
        embedding_forward,
        (embedded_count * row_count // _BLOCK.value,),
        features,
        *dense[:3],
        outputs,
        embedding_dim,
        row_count,
        COSINE_COUNT=cosine_count,
    )


def backward(dense: DenseTensors, features: Tensor, d_outputs: Tensor, d_dense: DenseTensors) -> None:
    embedded_count, embedding_dim, cosine_count = dense.amplitudes.shape
    arguments = features, *dense[:3], d_outputs, *d_dense[:3], embedding_dim, features.shape[1]
    launch(embedding_backward, (embedded_count * cosine_count,), *arguments, COSINE_COUNT=cosine_count, ROWS=TILE_ROWS)


@kernel("padded", "width")
def pad_features(
    source: Value, padded: Value, feature_count: Value, row_count: Value, height: Value, width: Value,
    feature_stride: Value, row_stride: Value, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    padded_indices = (tl.program_id(0) // (width // _BLOCK) * _BLOCK + tl.arange(0, _BLOCK)).to(tl.int64)[:, None]
    offsets = (tl.program_id(0) % (width // _BLOCK) * _BLOCK + tl.arange(0, _BLOCK)).to(tl.int64)[None, :]
    feature_indices = padded_indices - (height - feature_count)
    mask = (feature_indices >= 0) & (padded_indices < height) & (offsets < row_count)
    values = tl.load(
        source + (feature_indices if TRANSPOSED else feature_indices * feature_stride) + offsets * row_stride,
        mask,
        other=0.0,
    )
    tl.store(padded + padded_indices * width + offsets, values, padded_indices < height)


@kernel("row_count")
def embedding_forward(
    features: Value, frequencies: Value, phases: Value, amplitudes: Value, outputs: Value, embedding_dim: Value,
    row_count: Value, COSINE_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """One program per feature and block of 32 rows."""
    column = (tl.program_id(0) // (row_count // _BLOCK)).to(tl.int64)
    offsets = tl.program_id(0) % (row_count // _BLOCK) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(features + column * row_count + offsets)
    for first in range(0, embedding_dim, _BLOCK_DIMS):
        dims = first + tl.arange(0, _BLOCK_DIMS)[:, None]
        totals = tl.zeros((_BLOCK_DIMS, _BLOCK), tl.float32)
        for term in tl.range(COSINE_COUNT, loop_unroll_factor=4):
            angles = (
                tl.load(phases + column * COSINE_COUNT + term)
                + tl.load(frequencies + column * COSINE_COUNT + term) * values
            )
            totals += tl.load(
                amplitudes + (column * embedding_dim + dims) * COSINE_COUNT + term, dims < embedding_dim, other=0.0
            ) * tl.cos(angles)
        tl.store(outputs + (column * embedding_dim + dims) * row_count + offsets, totals, dims < embedding_dim)


@kernel("features", "d_outputs", "row_count")
def embedding_backward(
    features: Value, frequencies: Value, phases: Value, amplitudes: Value, d_outputs: Value, d_frequencies: Value,
    d_phases: Value, d_amplitudes: Value, embedding_dim: Value, row_count: Value, COSINE_COUNT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program per cosine term of each feature."""
    term = tl.program_id(0).to(tl.int64)
    column, phase, frequency = term // COSINE_COUNT, tl.load(phases + term), tl.load(frequencies + term)
    d_phase, d_frequency = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, embedding_dim, _BLOCK_DIMS):
        dims = first + tl.arange(0, _BLOCK_DIMS)[:, None]
        amplitude_offsets = (column * embedding_dim + dims) * COSINE_COUNT + term % COSINE_COUNT
        amplitude = tl.load(amplitudes + amplitude_offsets, dims < embedding_dim, other=0.0)
        d_amplitude = tl.zeros((_BLOCK_DIMS, ROWS), tl.float32)
        for start in range(0, row_count, ROWS):
            offsets = start + tl.arange(0, ROWS)
            values = tl.load(features + column * row_count + offsets)
            gradient = tl.load(
                d_outputs + (column * embedding_dim + dims) * row_count + offsets, dims < embedding_dim, other=0.0
            )
            d_amplitude += gradient * tl.cos(phase + frequency * values)
            d_angles = -tl.sum(gradient * amplitude, 0) * tl.sin(phase + frequency * values)
            d_phase += d_angles
            d_frequency += d_angles * values
        tl.store(d_amplitudes + amplitude_offsets, tl.sum(d_amplitude, 1, keep_dims=True), dims < embedding_dim)
    tl.store(d_phases + term, tl.sum(d_phase, 0))
    tl.store(d_frequencies + term, tl.sum(d_frequency, 0))
