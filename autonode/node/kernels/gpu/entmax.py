"""Triton kernels for 1.5-entmax. The weights have shape (splits, width): zero padding, then one weight per input."""

import triton
import triton.language as tl
from torch import Tensor

from autonode.node.kernels.gpu.launcher import Value, kernel, launch

_MAX_NEWTON_STEPS = tl.constexpr(20)
_VALUES_PER_WARP = 512
_MIN_PROGRAM_VALUES = 512


def forward(logits: Tensor, weights: Tensor) -> None:
    _launch(entmax_forward, logits, weights)


def backward(weights: Tensor, d_weights: Tensor, d_logits: Tensor) -> None:
    _launch(entmax_backward, d_logits, weights, d_weights)


def _launch(function: object, logits: Tensor, *weights: Tensor) -> None:
    """Launch with several narrow selectors per program, so that program start-up does not dominate."""
    split_count, width = weights[0].shape
    block = max(triton.next_power_of_2(width), 128)
    selector_count, warp_count = max(_MIN_PROGRAM_VALUES // block, 1), min(max(block // _VALUES_PER_WARP, 1), 32)
    sizes, grid = (split_count, logits.shape[2], width), (triton.cdiv(split_count, selector_count),)
    launch(function, grid, logits, *weights, *sizes, SELECTORS=selector_count, BLOCK=block, num_warps=warp_count)


@triton.jit
def _clamp_min(values: Value, floor: Value) -> Value:
    return tl.maximum(values, floor, tl.PropagateNan.ALL)


@triton.jit
def _compute_offsets(
    split_count: Value, input_count: Value, width: Value, SELECTORS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """Return offsets and masks for the logits and the weights. The last selector may be repeated."""
    selectors = tl.minimum(tl.program_id(0) * SELECTORS + tl.arange(0, SELECTORS), split_count - 1).to(tl.int64)[
        :, None
    ]
    columns = tl.arange(0, BLOCK)[None, :]
    is_weight = columns < width
    is_logit = is_weight & (columns >= width - input_count)
    return selectors * input_count - (width - input_count) + columns, is_logit, selectors * width + columns, is_weight


@kernel()
def entmax_forward(
    logits: Value, weights: Value, split_count: Value, input_count: Value, width: Value, SELECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Solve for the threshold at which ((logits - threshold)₊ / 2)² sums to one, by Newton's method."""
    logit_offsets, is_logit, weight_offsets, is_weight = _compute_offsets(
        split_count, input_count, width, SELECTORS, BLOCK
    )
    values = tl.load(logits + logit_offsets, is_logit, other=float("-inf"))
    thresholds = tl.max(values, 1, keep_dims=True) - 2.0
    max_increment, step_count = tl.full((), 1.0, tl.float32), tl.full((), 0, tl.int32)
    while (max_increment > 2e-6) & (step_count < _MAX_NEWTON_STEPS):
        excess = _clamp_min(values - thresholds, 0.0)
        norms = tl.sqrt(tl.sum(excess * excess, 1, keep_dims=True))
        increments = (norms - 2.0) * norms / tl.sum(excess, 1, keep_dims=True)
        thresholds += increments
        max_increment = tl.max(tl.max(increments, 1), 0)
        step_count += 1
    roots = _clamp_min(values - thresholds, 0.0) * 0.5
    tl.store(weights + weight_offsets, roots * roots, is_weight)


@kernel()
def entmax_backward(
    d_logits: Value, weights: Value, d_weights: Value, split_count: Value, input_count: Value, width: Value,
    SELECTORS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    logit_offsets, is_logit, weight_offsets, _is_weight = _compute_offsets(
        split_count, input_count, width, SELECTORS, BLOCK
    )
    roots = tl.sqrt(tl.load(weights + weight_offsets, is_logit, other=0.0))
    gradient = tl.load(d_weights + weight_offsets, is_logit, other=0.0)
    mean = tl.sum(roots * gradient, 1, keep_dims=True) / tl.sum(roots, 1, keep_dims=True)
    tl.store(d_logits + logit_offsets, roots * (gradient - mean), is_logit)
