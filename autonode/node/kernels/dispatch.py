"""Dispatch a network to the CPU kernels, the GPU kernels or the plain-torch reference."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autonode.node.kernels import reference
from autonode.node.kernels.cpu import fused_network, sparse_selectors
from autonode.node.kernels.reference import ChoiceFunction, DenseTensors, LayerTensors, group_layer_tensors
from autonode.node.kernels.torch_compat import compute_differentiable_gradients, disable_torch_compile, is_transformed

_MIN_PARALLEL_WORK = 1 << 15  # split evaluations below which starting threads costs more than it saves
_LOGITS_PER_SPLIT = 8  # a checksum reads about this many in the time of one split evaluation
_MAX_GPU_INPUTS = 1 << 16  # a selector must fit in one program's registers
_MAX_GPU_DEPTH = 12
_DENSE_TENSOR_COUNT = len(DenseTensors._fields)
_SELF_TEST_TOLERANCE = 1e-2  # allows for TF32


def select_backend(tensor: Tensor) -> str:
    """Return "numba", "triton" or "reference" for the device and dtype of `tensor`."""
    if tensor.dtype != torch.float32 or is_transformed():
        return "reference"
    if tensor.is_cpu:
        return "numba"
    return "triton" if tensor.is_cuda and is_triton_usable(tensor.device) else "reference"


def select_network_backend(layers: Sequence[LayerTensors], choice_function: ChoiceFunction, *others: Tensor) -> str:
    """Return the backend for `layers`. `others` are the batch and any other tensors involved."""
    first = layers[0].logits
    dtype, device = first.dtype, first.device
    is_uniform = all(tensor.dtype is dtype and tensor.device == device for tensor in chain(others, *layers))
    _, depth, input_count = layers[-1].logits.shape
    is_too_large = not first.is_cpu and (input_count > _MAX_GPU_INPUTS or depth > _MAX_GPU_DEPTH)
    return (
        select_backend(first)
        if is_uniform and choice_function is reference.compute_selectors and not is_too_large
        else "reference"
    )


def import_gpu_kernels() -> Any:
    return import_module("autonode.node.kernels.gpu.fused_forest")


@cache
def is_triton_usable(device: torch.device) -> bool:
    """Run a small self-test on `device`, and warn if it fails.

    Triton may be missing, lack a C compiler, or not support this GPU.
    """
    generator = torch.Generator().manual_seed(0)
    tree_shapes = [(2, 6), (2, 6), (2, 2, 64)]  # the default depth, so that the compiled kernels are reused
    shapes = [(5, 131), (2, 6, 5), *tree_shapes, (2, 6, 9), *tree_shapes]
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            leaves = [torch.rand(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
            outputs = (
                import_gpu_kernels().FusedForest.apply(*leaves),
                reference.compute_forest(leaves[0], group_layer_tensors(leaves[1:])),
            )
            fused, expected = (
                torch.cat([part.flatten() for part in (output, *torch.autograd.grad(output.square().sum(), leaves))])
                for output in outputs
            )
            if (fused - expected).norm() < _SELF_TEST_TOLERANCE * expected.norm():
                return True
        cause = "its kernels disagree with the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the import, the compiler and the driver raise different types
        cause = repr(error)
    warnings.warn(f"NODE runs in plain torch on {device}, because Triton is not usable: {cause}", stacklevel=2)
    return False


def compute_network(
    batch: Tensor,
    dense: DenseTensors,
    layers: Sequence[LayerTensors],
    choice_function: ChoiceFunction = reference.compute_selectors,
) -> Tensor:
    """Map (rows, features) to (groups, outputs, rows), differentiably."""
    if select_network_backend(layers, choice_function, batch, *dense) == "numba":
        return _CpuNetwork.apply(batch, *dense, *chain(*layers))
    # DistributedDataParallel waits for every parameter's gradient, even an empty one's.
    if unused := [tensor.flatten() for tensor in dense if not tensor.numel() and tensor.requires_grad]:
        dense = dense._replace(bias=dense.bias + torch.cat(unused).sum())
    return reference.apply_head(compute_forest(reference.embed(batch, dense), layers, choice_function), dense)


def compute_forest(
    features: Tensor, layers: Sequence[LayerTensors], choice_function: ChoiceFunction = reference.compute_selectors
) -> Tensor:
    """Map features (inputs, rows) to the outputs of all layers (outputs, rows)."""
    backend = select_network_backend(layers, choice_function, features)
    if backend == "numba":
        # A network with no embedding, and a group for each output.
        empty = features.new_empty(0, 0, 0)
        head = features.new_ones(sum(layer.output_count for layer in layers), 1, 1)
        dense = DenseTensors(empty, empty, empty, features.new_empty(0, len(features)), head, torch.zeros_like(head))
        return compute_network(features.T, dense, layers)[:, 0]
    if backend == "triton" and features.shape[1]:
        return import_gpu_kernels().FusedForest.apply(features, *chain(*layers))
    return reference.compute_forest(features, layers, choice_function)


def build_predictor(
    batch: Tensor,
    dense: DenseTensors,
    layers: Sequence[LayerTensors],
    choice_function: ChoiceFunction,
    selector_cache: sparse_selectors.SelectorCache,
) -> Callable[[Tensor], Tensor]:
    """Return `compute_network` without gradients, for chunks of `batch`. Selectors are computed once."""
    backend = select_network_backend(layers, choice_function, batch, *dense)
    if backend == "numba":
        sparse_layers = []
        for index, (logits, *rest) in enumerate(map(to_arrays, layers)):
            matrix = selector_cache.get(index, logits, _choose_threads_for_work(logits.size // _LOGITS_PER_SPLIT))
            sparse_layers.append(fused_network.build_sparse_layer(matrix, *rest))
        network = fused_network.FusedNetwork(to_arrays(dense), sparse_layers)
        return lambda rows: torch.from_numpy(
            network.forward(rows.numpy(force=True), choose_thread_count(len(rows), layers))
        )

    is_fused = backend == "triton" and len(batch) > 0
    weights = [
        (import_gpu_kernels().compute_selectors if is_fused else choice_function)(layer.logits) for layer in layers
    ]
    weighted_layers = [
        layer._replace(logits=layer_weights) for layer, layer_weights in zip(layers, weights, strict=True)
    ]

    def predict(rows: Tensor) -> Tensor:
        features = reference.embed(rows, dense)
        if is_fused:
            return reference.apply_head(import_gpu_kernels().predict(features, layers, weights), dense)
        return reference.apply_head(
            reference.compute_forest(features, weighted_layers, lambda selectors: selectors), dense
        )

    return predict


@torch.no_grad()
def freeze_layer(layer: LayerTensors, choice_function: ChoiceFunction) -> fused_network.SparseLayer:
    """Copy `layer` to its sparse prediction form, from any device and for any choice function."""
    layer = LayerTensors(*(tensor.to("cpu", torch.float32, copy=True) for tensor in layer))
    logits, *rest = to_arrays(layer)
    if choice_function is reference.compute_selectors:
        matrix = sparse_selectors.compute_selectors(logits, thread_count=1, use_blocks=False)
        return fused_network.build_sparse_layer(matrix, *rest)
    weights = choice_function(layer.logits).flatten(0, 1).numpy()
    starts = np.append(0, np.count_nonzero(weights, axis=1).cumsum())
    matrix = sparse_selectors.SparseMatrix(starts, weights.nonzero()[1].astype(np.uint32), weights[weights != 0])
    return fused_network.build_sparse_layer(matrix, *rest)


def to_arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in tensors]


def choose_thread_count(row_count: int, layers: Sequence[LayerTensors]) -> int:
    return _choose_threads_for_work(row_count * layers[0].thresholds.numel())


def _choose_threads_for_work(work: int) -> int:
    return torch.get_num_threads() if work >= _MIN_PARALLEL_WORK else 1


def _group_tensors(tensors: Sequence[Tensor]) -> tuple[DenseTensors, list[LayerTensors]]:
    return DenseTensors(*tensors[:_DENSE_TENSOR_COUNT]), group_layer_tensors(tensors[_DENSE_TENSOR_COUNT:])


def _compute_reference(batch: Tensor, *tensors: Tensor) -> Tensor:
    dense, layers = _group_tensors(tensors)
    return reference.apply_head(reference.compute_forest(reference.embed(batch, dense), layers), dense)


class _CpuNetwork(torch.autograd.Function):
    """Takes the batch, the tensors of a `DenseTensors`, and the layers' tensors in layer order."""

    @staticmethod
    def forward(ctx: Any, batch: Tensor, *tensors: Tensor) -> Tensor:
        dense, layers = _group_tensors(tensors)
        ctx.thread_count = choose_thread_count(len(batch), layers)
        sparse_layers = [fused_network.build_layer_from_logits(to_arrays(layer), ctx.thread_count) for layer in layers]
        ctx.network = fused_network.FusedNetwork(
            to_arrays(dense), sparse_layers, head_requires_grad=dense.head.requires_grad
        )
        ctx.state = ctx.network.allocate_state(len(batch))
        ctx.save_for_backward(batch, *tensors)
        return torch.from_numpy(ctx.network.forward(batch.numpy(force=True), ctx.thread_count, ctx.state))

    @staticmethod
    @disable_torch_compile
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # raises if one has changed
        if torch.is_grad_enabled():
            return compute_differentiable_gradients(_compute_reference, saved, d_outputs)
        gradients = [np.empty(tensor.shape, np.float32) for tensor in saved[1:]]
        d_batch = ctx.network.backward(
            d_outputs.numpy(force=True), ctx.state, ctx.thread_count, gradients, ctx.needs_input_grad[0]
        )
        pairs = zip((d_batch, *gradients), ctx.needs_input_grad, strict=True)
        return tuple(torch.from_numpy(gradient) if is_required else None for gradient, is_required in pairs)
