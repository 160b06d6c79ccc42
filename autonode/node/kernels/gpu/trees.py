"""Triton kernels for soft oblivious trees.

A tree's `UPPER` levels select a branch, and the kernels loop over the branches. The `LOWER` levels are unrolled into
tuples of row vectors, and leaves are loaded as scalars, so that each thread keeps its rows' state in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autonode.node.kernels.gpu.launcher import TILE_ROWS, Value, kernel, launch
from autonode.node.kernels.reference import LayerTensors

_LOWER_LEVELS = 4  # with more, the backward pass spills registers
_BLOCK = tl.constexpr(16)  # the minimum matrix size for the tensor cores
_BACKWARD_ROWS = TILE_ROWS // 2  # the backward pass needs more registers per row


def forward(layer: LayerTensors, selected: Tensor, outputs: Tensor) -> None:
    """Map the splits' selected features, shape (splits, rows), to `outputs`, shape (outputs, rows)."""
    (tree_count, channel_count, _), row_count = layer.responses.shape, selected.shape[1]
    arguments = selected, *layer[1:], outputs, channel_count, row_count
    launch(trees_forward, (tree_count * row_count // TILE_ROWS,), *arguments, **_split_levels(layer), ROWS=TILE_ROWS)


def allocate_tile_sums(selected: Tensor) -> Tensor:
    """Allocate (splits, 2, tiles) for per-tile gradients of each split's threshold and log scale."""
    return selected.new_empty(len(selected), 2, selected.shape[1] // _BACKWARD_ROWS)


def backward(layer: LayerTensors, selected: Tensor, d_outputs: Tensor, d_selected: Tensor, tile_sums: Tensor) -> None:
    (tree_count, channel_count, _), row_count = layer.responses.shape, selected.shape[1]
    arguments = selected, *layer[1:], d_outputs, d_selected, tile_sums, channel_count, row_count
    launch(
        trees_backward,
        (tree_count * row_count // _BACKWARD_ROWS,),
        *arguments,
        **_split_levels(layer),
        ROWS=_BACKWARD_ROWS,
    )


def parameters_backward(
    layer: LayerTensors, selected: Tensor, d_outputs: Tensor, tile_sums: Tensor, d_layer: LayerTensors
) -> None:
    """Fill `d_layer` except its logits. TF32 is used only if torch's own matrix products may use it."""
    (tree_count, channel_count, _), levels = layer.responses.shape, _split_levels(layer)
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    arguments = (
        selected,
        *layer[1:3],
        d_outputs,
        tile_sums,
        *d_layer[1:],
        channel_count,
        selected.shape[1],
        tile_sums.shape[2],
    )
    program_count = tree_count * triton.cdiv(channel_count << levels["UPPER"], _BLOCK.value)
    launch(leaves_backward, (program_count,), *arguments, **levels, PRECISION=precision, ROWS=TILE_ROWS)


def _split_levels(layer: LayerTensors) -> dict[str, int]:
    depth = layer.thresholds.shape[1]
    return {"UPPER": max(depth - _LOWER_LEVELS, 0), "LOWER": min(depth, _LOWER_LEVELS)}


@triton.jit
def _evaluate_split(selected: Value, thresholds: Value, log_scales: Value, split: Value, row_count: Value) -> tuple:
    """Return the gate, its derivative, the margin and the inverse scale. `selected` points at split 0."""
    inverse_scale = tl.exp(-tl.load(log_scales + split))
    margin = (tl.load(selected + split * row_count) - tl.load(thresholds + split)) * inverse_scale
    clamped = tl.clamp(margin, -2.0, 2.0, tl.PropagateNan.ALL)
    square = 8.0 - clamped * clamped
    inverse_root = tl.rsqrt(square)
    return 0.5 + clamped * square * inverse_root * 0.125, (square * 0.25 - 1.0) * inverse_root, margin, inverse_scale


@triton.jit
def _compute_gates(
    selected: Value, thresholds: Value, log_scales: Value, first: Value, row_count: Value, LEVELS: tl.constexpr
) -> tuple:
    gates: tl.tuple = ()
    for level in tl.static_range(LEVELS):
        gates += (_evaluate_split(selected, thresholds, log_scales, first + level, row_count)[0],)
    return gates


@triton.jit
def _compute_path_weight(weight: Value, gates: tl.tuple, nodes: Value, DERIVATIVE_LEVEL: tl.constexpr = -1) -> Value:
    """Return the part of `weight` routed to `nodes`, or its derivative by gate `DERIVATIVE_LEVEL`."""
    for level in tl.static_range(len(gates)):
        side = ((nodes >> (len(gates) - 1 - level)) & 1) * 1.0
        weight *= 2 * side - 1 if level == DERIVATIVE_LEVEL else (2 * side - 1) * gates[level] + (1 - side)
    return weight


@triton.jit
def _compute_leaf_weights(gates: tl.tuple) -> tuple:
    """Return the path weight of every node below `gates`, in order."""
    leaf_weights: tl.tuple = (1 - gates[0], gates[0])
    for level in tl.static_range(1, len(gates)):
        parents, leaf_weights = leaf_weights, ()
        for node in tl.static_range(len(parents)):
            leaf_weights += (parents[node] * (1 - gates[level]), parents[node] * gates[level])
    return leaf_weights


@triton.jit
def _load_leaves(responses: Value, branch: Value, LEVELS: tl.constexpr) -> tuple:
    """Load a branch's leaves in pairs, because single loads would exceed the cache's throughput."""
    pairs = responses.to(tl.pointer_type(tl.int64)) + (branch << (LEVELS - 1))
    leaves: tl.tuple = ()
    for index in tl.static_range(1 << (LEVELS - 1)):
        pair = tl.load(pairs + index)
        left, right = pair.to(tl.int32), (pair >> 32).to(tl.int32)
        leaves += (left.to(tl.float32, bitcast=True), right.to(tl.float32, bitcast=True))
    return leaves


@triton.jit
def _prefetch_leaves(responses: Value, tree: Value, channel_count: Value, DEPTH: tl.constexpr) -> None:
    """Touch each 32 bytes of a tree's leaves at once, so that the scalar loads do not each wait for memory."""
    size = channel_count << DEPTH
    total = tl.zeros((32,), tl.float32)
    for start in tl.range(0, size, 256, loop_unroll_factor=4):
        offsets = start + tl.arange(0, 32) * 8
        total += tl.load(responses + tree * size + offsets, offsets < size, other=0.0)
    always_false = tl.full((32,), channel_count, tl.int32) < 0  # stops the compiler from dropping the loads
    tl.store(responses + tl.arange(0, 32), total, always_false & (total > 0))


@triton.jit
def _add_scaled(totals: tl.tuple, factor: Value, terms: tl.tuple) -> tuple:
    sums: tl.tuple = ()
    for index in tl.static_range(len(terms)):
        sums += (totals[index] + factor * terms[index],)
    return sums


@triton.jit
def _make_zeros(COUNT: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    zeros: tl.tuple = ()
    for _index in tl.static_range(COUNT):
        zeros += (tl.zeros((ROWS,), tl.float32),)
    return zeros


@triton.jit
def _interpolate_level(nodes: tl.tuple, gate: Value) -> tuple:
    """Return the values of the parents of `nodes`, and their derivatives with respect to `gate`."""
    parents: tl.tuple = ()
    derivatives: tl.tuple = ()
    for index in tl.static_range(len(nodes) // 2):
        derivatives += (nodes[2 * index + 1] - nodes[2 * index],)
        parents += (nodes[2 * index] + gate * derivatives[index],)
    return parents, derivatives


@triton.jit
def _interpolate_tree(nodes: tl.tuple, gates: tl.tuple) -> tuple:
    """Return the value of the root of `nodes`, and its derivatives with respect to `gates`."""
    gate_derivatives: tl.tuple = ()
    for level in tl.static_range(len(gates) - 1, -1, -1):
        nodes, derivatives = _interpolate_level(nodes, gates[level])
        for above in tl.static_range(level - 1, -1, -1):
            derivatives = _interpolate_level(derivatives, gates[above])[0]
        gate_derivatives = derivatives + gate_derivatives
    return nodes[0], gate_derivatives


@kernel("selected", "outputs", "row_count")
def trees_forward(
    selected: Value, thresholds: Value, log_scales: Value, responses: Value, outputs: Value, channel_count: Value,
    row_count: Value, UPPER: tl.constexpr, LOWER: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program per tree and tile of rows."""
    tree, tile = (tl.program_id(0) // (row_count // ROWS)).to(tl.int64), tl.program_id(0) % (row_count // ROWS)
    first, offsets = tree * (UPPER + LOWER), tile * ROWS + tl.arange(0, ROWS)
    upper = _compute_gates(selected + offsets, thresholds, log_scales, first, row_count, UPPER)
    leaf_weights = _compute_leaf_weights(
        _compute_gates(selected + offsets, thresholds, log_scales, first + UPPER, row_count, LOWER)
    )
    _prefetch_leaves(responses, tree, channel_count, UPPER + LOWER)
    for channel in range(channel_count):
        output, total = tree * channel_count + channel, tl.zeros((ROWS,), tl.float32)
        for branch in range(1 << UPPER):
            leaves = _load_leaves(responses, (output << UPPER) + branch, LOWER)
            value = leaf_weights[0] * leaves[0]
            for leaf in tl.static_range(1, 1 << LOWER):
                value += leaf_weights[leaf] * leaves[leaf]
            total += _compute_path_weight(1.0, upper, branch) * value
        tl.store(outputs + output * row_count + offsets, total)


@kernel("selected", "d_outputs", "d_selected", "row_count")
def trees_backward(
    selected: Value, thresholds: Value, log_scales: Value, responses: Value, d_outputs: Value, d_selected: Value,
    tile_sums: Value, channel_count: Value, row_count: Value, UPPER: tl.constexpr, LOWER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program per tree and tile. Channels are summed at the leaves, so the levels are traversed once."""
    tile_count = row_count // ROWS
    tree, tile = (tl.program_id(0) // tile_count).to(tl.int64), tl.program_id(0) % tile_count
    first, offsets = tree * (UPPER + LOWER), tile * ROWS + tl.arange(0, ROWS)
    upper = _compute_gates(selected + offsets, thresholds, log_scales, first, row_count, UPPER)
    lower = _compute_gates(selected + offsets, thresholds, log_scales, first + UPPER, row_count, LOWER)
    _prefetch_leaves(responses, tree, channel_count, UPPER + LOWER)
    d_upper, d_lower = _make_zeros(UPPER, ROWS), _make_zeros(LOWER, ROWS)
    for branch in range(1 << UPPER):
        d_leaf_weights = _make_zeros(1 << LOWER, ROWS)
        for channel in tl.range(channel_count, loop_unroll_factor=3):
            output = tree * channel_count + channel
            gradient = tl.load(d_outputs + output * row_count + offsets)
            d_leaf_weights = _add_scaled(
                d_leaf_weights, gradient, _load_leaves(responses, (output << UPPER) + branch, LOWER)
            )
        d_branch_weight, lower_derivatives = _interpolate_tree(d_leaf_weights, lower)
        d_lower = _add_scaled(d_lower, _compute_path_weight(1.0, upper, branch), lower_derivatives)
        previous, d_upper = d_upper, ()
        for level in tl.static_range(UPPER):
            d_upper += (previous[level] + _compute_path_weight(d_branch_weight, upper, branch, level),)
    d_gates = d_upper + d_lower
    for level in tl.static_range(UPPER + LOWER):
        split = first + level
        _gate, gate_derivative, margin, inverse_scale = _evaluate_split(
            selected + offsets, thresholds, log_scales, split, row_count
        )
        d_margin = d_gates[level] * gate_derivative
        tl.store(d_selected + split * row_count + offsets, d_margin * inverse_scale)
        tl.store(tile_sums + 2 * split * tile_count + tile, -tl.sum(d_margin, 0) * inverse_scale)
        tl.store(tile_sums + (2 * split + 1) * tile_count + tile, -tl.sum(d_margin * margin, 0))


@kernel("selected", "d_outputs", "row_count")
def leaves_backward(
    selected: Value, thresholds: Value, log_scales: Value, d_outputs: Value, tile_sums: Value, d_thresholds: Value,
    d_log_scales: Value, d_responses: Value, channel_count: Value, row_count: Value, tile_count: Value,
    UPPER: tl.constexpr, LOWER: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the leaves' gradients as a matrix product over rows: branch gradients × leaf weights.

    A program handles 16 of a tree's branches, counted across its channels. A tree's first program also sums
    `tile_sums`.
    """
    branch_count = channel_count << UPPER
    tree = (tl.program_id(0) // tl.cdiv(branch_count, _BLOCK)).to(tl.int64)
    block_index = tl.program_id(0) % tl.cdiv(branch_count, _BLOCK)
    first, leaves = tree * (UPPER + LOWER), tl.arange(0, _BLOCK)
    branches = block_index * _BLOCK + leaves[:, None]
    outputs = tree * channel_count + tl.minimum(branches >> UPPER, channel_count - 1)
    totals = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    for start in tl.range(0, row_count, ROWS, num_stages=1):
        offsets = start + tl.arange(0, ROWS)
        upper = _compute_gates(selected + offsets, thresholds, log_scales, first, row_count, UPPER)
        lower = _compute_gates(selected + offsets, thresholds, log_scales, first + UPPER, row_count, LOWER)
        d_branches = _compute_path_weight(tl.load(d_outputs + outputs * row_count + offsets), upper, branches)
        totals = tl.dot(
            d_branches, _compute_path_weight(1.0, lower, leaves[:, None]).T, totals, input_precision=PRECISION
        )
    mask = (branches < branch_count) & (leaves < 1 << LOWER)
    tl.store(d_responses + ((tree * branch_count + branches) << LOWER) + leaves, totals, mask)
    if block_index == 0:
        sums, sum_indices = tl.zeros((32,), tl.float32), tl.arange(0, 32)
        is_valid = sum_indices < 2 * (UPPER + LOWER)
        for tile in tl.range(tile_count, loop_unroll_factor=4):
            sums += tl.load(tile_sums + (2 * first + sum_indices) * tile_count + tile, is_valid, other=0.0)
        tl.store(d_thresholds + first + sum_indices // 2, sums, is_valid & (sum_indices % 2 == 0))
        tl.store(d_log_scales + first + sum_indices // 2, sums, is_valid & (sum_indices % 2 == 1))
