"""The QHAdam update as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autonode.node.kernels.gpu.launcher import Value, kernel, launch

_BLOCK = tl.constexpr(1024)


def update(
    values: Tensor, gradients: Tensor, first_moments: Tensor, second_moments: Tensor, coefficients: Tensor
) -> None:
    with torch.cuda.device_of(values):
        grid = (triton.cdiv(len(values), _BLOCK.value),)
        launch(
            qhadam_update,
            grid,
            values,
            gradients,
            first_moments,
            second_moments,
            coefficients,
            len(values),
            num_warps=4,
        )


@kernel("values", "gradients", "first_moments", "second_moments", "size")
def qhadam_update(
    values: Value, gradients: Value, first_moments: Value, second_moments: Value, coefficients: Value, size: Value
) -> None:
    """See `QHAdam` for `coefficients`. They are read from memory, so a captured graph sees new values."""
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    mask = offsets < size
    gradient, decayed = tl.load(gradients + offsets, mask), tl.load(values + offsets, mask) * tl.load(coefficients)
    first_moment, second_moment = tl.load(first_moments + offsets, mask), tl.load(second_moments + offsets, mask)
    first_moment += (gradient - first_moment) * tl.load(coefficients + 2)
    second_moment += (gradient * gradient - second_moment) * tl.load(coefficients + 3)
    direction = (gradient + (first_moment - gradient) * tl.load(coefficients + 4)) / (
        tl.sqrt(second_moment) + tl.load(coefficients + 5)
    )
    tl.store(values + offsets, decayed - direction * tl.load(coefficients + 1), mask)
    tl.store(first_moments + offsets, first_moment, mask)
    tl.store(second_moments + offsets, second_moment, mask)
