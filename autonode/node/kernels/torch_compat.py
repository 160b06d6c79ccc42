"""Compatibility of the kernels with `torch.compile`, tracing, export, `torch.func` and double backward."""

from collections.abc import Callable, Sequence
from functools import wraps

import torch
from torch import Tensor


def is_transformed() -> bool:
    """Return whether tracing, export or `torch.func` is active.

    These support only plain torch operations, which must be the same for every batch.
    """
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active()


def disable_torch_compile[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Exclude `function` from `torch.compile`, which would otherwise trace into Numba's own code.

    `torch.compiler.disable` is applied lazily, because as a decorator it adds a second to import time.
    """

    @wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        is_compiling = torch.compiler.is_compiling() and not is_transformed()
        return (torch.compiler.disable(function) if is_compiling else function)(*args, **kwargs)

    return wrapper


def compute_differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], d_outputs: Tensor
) -> tuple[Tensor | None, ...]:
    """Compute a kernel's backward pass under `create_graph=True`.

    `function` is the kernel's forward pass in plain torch.
    """
    views = [tensor.view_as(tensor) for tensor in inputs]  # otherwise an input derived from another counts twice
    grad_inputs = [tensor for tensor in views if tensor.requires_grad]
    gradients = iter(
        torch.autograd.grad(function(*views), grad_inputs, d_outputs, create_graph=True, materialize_grads=True)
    )
    return tuple(next(gradients) if tensor.requires_grad else None for tensor in views)
