"""Shared by the Triton kernels, whose arrays are (features, rows), with rows contiguous and padded to whole tiles."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton.language import tensor as Value  # a pointer, a number or a block of either

__all__ = ["TILE_ROWS", "Value", "kernel", "launch"]

TILE_ROWS = 128  # four rows per thread in a one-warp program, which needs no synchronisation


def kernel(*aligned_names: str) -> Callable[[Callable[..., None]], Any]:
    """Return a `triton.jit` decorator that specialises only on the upper-case constants and `aligned_names`.

    By default Triton recompiles for each alignment of the sizes and pointers. The arguments in `aligned_names` must
    always be multiples of 16.
    """

    def decorate(function: Callable[..., None]) -> Any:
        variables = [name for name in inspect.signature(function).parameters if name.islower()]
        return triton.jit(function, do_not_specialize=[name for name in variables if name not in aligned_names])

    return decorate


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, num_warps: int = 1, **constants: Any) -> None:
    """Launch on the current device and stream. Newer Triton versions do not fuse multiply-adds by default."""
    kernel[grid](*arguments, num_warps=num_warps, enable_fp_fusion=True, **constants)
