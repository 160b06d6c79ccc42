"""The gradients of `node/loss_gradients.py` as one Triton kernel, where autograd would launch a dozen."""

import triton
import triton.language as tl
from torch import Tensor

from autonode.node.kernels.gpu.launcher import Value, kernel, launch

_ROWS = tl.constexpr(32)
_BLOCK_OUTPUTS = tl.constexpr(32)


def compute_loss_gradient(
    products: Tensor, bias: Tensor, is_squared_error: bool, targets: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return the gradient of the mean squared error or cross-entropy with respect to `products`.

    `products`, shape (groups, outputs, padded rows), is the head's output before `bias` is added.
    """
    (group_count, output_count, width), d_products = products.shape, products.new_empty(products.shape)
    arguments = (
        products,
        d_products,
        bias,
        targets,
        weights,
        output_count,
        len(targets),
        width,
        1 / (group_count * len(targets)),
    )
    launch(
        loss_backward,
        (group_count * width // _ROWS.value,),
        *arguments,
        IS_SQUARED_ERROR=is_squared_error,
        HAS_SOFT_TARGETS=targets.ndim == 2,
        num_warps=4,
    )
    return d_products


@triton.jit
def _load_outputs(products: Value, bias: Value, indices: Value, output_count: Value, width: Value) -> Value:
    mask = indices < output_count
    return tl.load(products + indices * width, mask, other=0.0) + tl.load(bias + indices, mask, other=float("-inf"))


@kernel("products", "d_products", "width")
def loss_backward(
    products: Value, d_products: Value, bias: Value, targets: Value, weights: Value, output_count: Value,
    row_count: Value, width: Value, scale: Value, IS_SQUARED_ERROR: tl.constexpr, HAS_SOFT_TARGETS: tl.constexpr,
) -> None:  # fmt: skip
    group = (tl.program_id(0) // (width // _ROWS)).to(tl.int64)
    offsets = (tl.program_id(0) % (width // _ROWS) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[None, :]
    block, is_row = tl.arange(0, _BLOCK_OUTPUTS).to(tl.int64)[:, None], offsets < row_count
    products += group * output_count * width + offsets
    d_products += group * output_count * width + offsets
    bias += group * output_count
    if weights is not None:
        scale *= tl.load(weights + offsets, is_row)
    if IS_SQUARED_ERROR:
        errors = tl.load(products) + tl.load(bias) - tl.load(targets + offsets, is_row)
        tl.store(d_products, tl.where(is_row, 2 * errors * scale, 0.0))
    else:
        implicit_classes = (output_count == 1).to(tl.int32)  # a single logit implies a first class with logit 0
        max_logit = tl.zeros((1, _ROWS), tl.float32) + tl.where(implicit_classes == 1, 0.0, float("-inf"))
        exp_sum = tl.zeros((1, _ROWS), tl.float32) + implicit_classes
        for first in range(0, output_count, _BLOCK_OUTPUTS):
            logits = _load_outputs(products, bias, first + block, output_count, width)
            previous_max, max_logit = max_logit, tl.maximum(max_logit, tl.max(logits, 0, keep_dims=True))
            exp_sum = exp_sum * tl.exp(previous_max - max_logit) + tl.sum(tl.exp(logits - max_logit), 0, keep_dims=True)
        for first in range(0, output_count, _BLOCK_OUTPUTS):
            indices = first + block
            if HAS_SOFT_TARGETS:
                target_probabilities = tl.load(
                    targets + offsets * (output_count + implicit_classes) + indices + implicit_classes,
                    is_row & (indices < output_count),
                )
            else:
                target_probabilities = (tl.load(targets + offsets, is_row) == indices + implicit_classes).to(tl.float32)
            errors = (
                tl.exp(_load_outputs(products, bias, indices, output_count, width) - max_logit) / exp_sum
                - target_probabilities
            )
            tl.store(d_products + indices * width, tl.where(is_row, errors * scale, 0.0), indices < output_count)
