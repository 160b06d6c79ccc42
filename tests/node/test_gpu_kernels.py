"""The Triton kernels' accuracy against the reference, and their compiled variants."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import chain

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from tree_layers import compute_outputs_and_gradients, make_random_layers, measure_reference_error
from triton_helpers import DEVICE, import_triton_module, requires_gpu

from autonode.node import NodeNetwork
from autonode.node.kernels import dispatch, reference
from autonode.node.training.optimizer import QHAdam

fused_forest = import_triton_module("kernels.gpu.fused_forest")


def compute_fused_forest(features, layers):
    return fused_forest.FusedForest.apply(features, *chain(*layers))


@pytest.mark.parametrize(
    "shape",  # inputs, layers, trees, depth, channels, rows, spread
    [
        (2, 1, 1, 1, 1, 1, 1),
        (33, 3, 3, 3, 2, 95, 1),
        (90, 2, 3, 6, 3, 130, 8),
        (12, 1, 2, 8, 26, 70, 3),
        (8, 2, 1, 4, 1, 1100, 1),  # many tiles
        (2000, 1, 2, 5, 2, 40, 1),
    ],
)
def test_kernels_match_float64_reference(shape):
    assert measure_reference_error(compute_fused_forest, *shape, DEVICE) < 1e-5


def test_matrix_product_rows_are_aligned_to_16_bytes():
    strides = []

    class RecordStrides(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_):
                strides.extend(max(matrix.stride()) for matrix in args)
            return operation(*args, **kwargs or {})

    with RecordStrides():
        compute_outputs_and_gradients(
            compute_fused_forest,
            torch.randn(5, 8),
            make_random_layers(5, 2, 1, 2, 1, 1),
            torch.ones(2, 8),
            torch.float32,
            DEVICE,
        )
    assert len(strides) == 14
    assert {stride % 4 for stride in strides} == {0}


def test_prediction_reads_no_uninitialised_memory(monkeypatch, request):
    torch.manual_seed(0)
    network, batch = NodeNetwork(5, 2, 3, 1, 4, 3), torch.randn(9, 5)
    expected = network(batch).detach()
    monkeypatch.setattr(dispatch, "select_backend", lambda tensor: "triton")
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True, warn_only=True)  # this fills new tensors with NaN
    with torch.no_grad():
        torch.testing.assert_close(network.to(DEVICE)(batch.to(DEVICE)).cpu(), expected)


def test_kernels_support_double_backward():
    torch.manual_seed(0)
    tensors = [
        tensor.to(DEVICE).requires_grad_()
        for tensor in (torch.randn(3, 9), *chain(*make_random_layers(3, 2, 2, 2, 2, 1)))
    ]

    def compute_penalty_gradients(function):
        outputs = function(tensors[0], reference.group_layer_tensors(tensors[1:]))
        [input_gradients] = torch.autograd.grad(outputs.sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(outputs.sum() + input_gradients.square().sum(), tensors)

    torch.testing.assert_close(
        compute_penalty_gradients(compute_fused_forest),
        compute_penalty_gradients(reference.compute_forest),
        atol=1e-4,
        rtol=1e-4,
    )


def test_saturated_gates_give_finite_gradients_and_nan_affects_only_its_row():
    torch.manual_seed(0)
    layer = reference.LayerTensors(
        *(tensor.to(DEVICE).requires_grad_() for tensor in make_random_layers(3, 1, 2, 6, 1, 1)[0])
    )
    features = 1000 * torch.randn(3, 20, device=DEVICE)
    assert all(
        tensor.isfinite().all() for tensor in torch.autograd.grad(compute_fused_forest(features, [layer]).sum(), layer)
    )
    features[:, 5] = torch.nan
    assert compute_fused_forest(features, [layer]).isnan().any(0).nonzero().flatten().tolist() == [5]


def test_qhadam_kernel_matches_cpu():
    torch.manual_seed(0)
    optimizer = QHAdam([torch.nn.Parameter(torch.randn(1500))], weight_decay=0.1)
    state = [
        tensor.to(DEVICE, copy=True) for tensor in (optimizer.values, optimizer.first_moments, optimizer.second_moments)
    ]
    for _ in range(3):
        optimizer.begin_step(0.01)
        optimizer.gather_gradients([torch.randn(1500)])
        optimizer.apply_update()
        gradients, coefficients = optimizer._gradients.to(DEVICE), optimizer._coefficients.to(DEVICE)
        import_triton_module("kernels.gpu.qhadam").update(state[0], gradients, *state[1:], coefficients)
    torch.testing.assert_close(state[0].cpu(), optimizer.values)


def test_self_test_passes_and_falls_back_without_triton(monkeypatch):
    assert dispatch.is_triton_usable.__wrapped__(torch.device(DEVICE))
    monkeypatch.setitem(sys.modules, fused_forest.__name__, None)
    with pytest.warns(UserWarning, match="plain torch"):
        assert not dispatch.is_triton_usable.__wrapped__(torch.device(DEVICE))


def run_without_interpreter(script, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, script, *arguments], env=environment, text=True)


def test_kernels_compile_for_h100_without_register_spills(request):
    table = run_without_interpreter(request.config.rootpath / "benchmarks" / "triton_compile.py", "1", "6")
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert [name for name, depth, *_ in rows if depth == "6"] == ["trees_forward", "trees_backward", "leaves_backward"]
    assert len(rows) == 13
    for name, *_, stack in rows:  # CUDA's sine and cosine use a small stack array for large angles
        assert int(stack) <= (32 if name.startswith("embedding") else 0), name


def test_networks_of_equal_depth_share_compiled_kernels(request):
    counts = json.loads(run_without_interpreter(request.path.with_name("count_variants.py")))
    assert counts.pop("pad_features") == 2  # one for each layout of the features
    assert list(counts.values()) == [1] * 9


@requires_gpu
def test_tf32_error_is_small(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert measure_reference_error(dispatch.compute_forest, 90, 2, 65, 6, 3, 512, 1, DEVICE) < 2e-3
