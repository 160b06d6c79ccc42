"""The fused training step on the Triton kernels."""

import math
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from tree_layers import compute_max_relative_error
from triton_helpers import DEVICE, import_triton_module, requires_gpu

from autonode.node import NodeNetwork
from autonode.node.kernels import dispatch
from autonode.node.loss_gradients import cross_entropy_gradient, squared_error_gradient
from autonode.node.losses import classification_loss, mixture_loss, squared_error
from autonode.node.training.memory import MemoryPlan
from autonode.node.training.trainer import Trainer, TrainingConfig

GpuStep = import_triton_module("training.gpu_step").GpuStep
cross_entropy = partial(classification_loss, loss="cross_entropy", link="softmax", smoothing=0)
AMPLE_MEMORY = MemoryPlan(1 << 20, is_resident=True)
SEARCH_OPTIONS = {"head": "linear", "groups": 2, "embedding_dim": 2, "mixes": 2}


def build_network(features, *sizes, **options):
    torch.manual_seed(0)
    network = NodeNetwork(features.shape[1], *sizes, **options)
    network.initialize(torch.from_numpy(features))
    return network


@pytest.mark.parametrize(
    ("classes", "soft", "weighted", "rows", "sizes", "options"),  # sizes: layers, trees, depth, tree_dim
    [
        (0, False, False, 130, (1, 3, 2, 1), {}),
        (0, False, True, 7, (3, 1, 1, 1), {}),  # layers shorter than the optimiser's padding; leaves at odd offsets
        (2, False, True, 40, (2, 2, 3, 2), SEARCH_OPTIONS | {"dropout": 0.4}),
        (2, True, False, 40, (1, 2, 2, 1), SEARCH_OPTIONS | {"embedding_dim": 9, "embedded_features": 1, "mixes": 0}),
        (3, True, True, 40, (1, 2, 2, 1), {"mixes": 3}),
        (35, False, False, 40, (1, 2, 2, 2), SEARCH_OPTIONS),  # more classes than the kernel takes at once
    ],
)
def test_gradient_matches_float64_autograd_and_each_value_updates_once(
    classes, soft, weighted, rows, sizes, options, monkeypatch
):
    rng = np.random.default_rng(0)
    features, weights = rng.standard_normal((rows, 3), np.float32), rng.random(rows, np.float32)
    targets = rng.integers(classes, size=rows) if classes else features[:, 0]
    if soft:
        targets = rng.dirichlet(np.ones(classes), rows).astype(np.float32)
    loss, loss_gradient = (
        (cross_entropy, cross_entropy_gradient) if classes else (squared_error, squared_error_gradient)
    )
    network = build_network(features, classes if classes > 2 else 1, *sizes, **options)
    network.bias.data += torch.randn_like(network.bias) * (options.get("head") == "linear")
    factor = torch.as_tensor(network.draw_head_factor())
    monkeypatch.setattr(NodeNetwork, "draw_head_factor", lambda module: factor.to(module.head))

    def take_step(dtype, device):
        arrays = [item.astype(dtype) if item.dtype.kind == "f" else item for item in (features, targets, weights)]
        module = deepcopy(network).to(torch.from_numpy(arrays[0]).dtype)
        trainer = Trainer(
            module,
            arrays[: 2 + weighted],
            TrainingConfig(loss, rows, 0.5, AMPLE_MEMORY, 0, loss_gradient=loss_gradient),
            device,
        )
        trainer.step(0.01)
        return trainer, [trainer.optimizer.get_gradient_view(item).cpu() for item in trainer.optimizer.parameters]

    exact, expected = take_step(np.float64, "cpu")
    monkeypatch.setattr(dispatch, "select_backend", lambda tensor: "triton")
    fused, actual = take_step(np.float32, DEVICE)
    assert isinstance(fused._fused_step, GpuStep)
    assert compute_max_relative_error(actual, expected) < 1e-5
    torch.testing.assert_close(fused.optimizer.values.cpu().double(), exact.optimizer.values, atol=1e-3, rtol=0)


class ForbidHostSync(TorchDispatchMode):
    """Rejects what a CUDA graph cannot capture: a value read by the host, or a data-dependent shape."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags), operation
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("outputs", "loss", "loss_gradient", "targets"),
    [
        (1, squared_error, squared_error_gradient, np.linspace(0, 1, 40, dtype="f4")),
        (6, mixture_loss, None, np.ones((40, 2, 1), "f4")),
        (1, partial(classification_loss, loss="cross_entropy", link="softmax", smoothing=0.1), None, np.arange(40) % 2),
        (3, partial(classification_loss, loss="cross_entropy", link="entmax", smoothing=0), None, np.arange(40) % 3),
        (3, partial(classification_loss, loss="brier", link="sparsemax", smoothing=0), None, np.arange(40) % 3),
    ],
)
def test_step_never_synchronises_and_matches_cpu(outputs, loss, loss_gradient, targets, monkeypatch):
    features = np.random.default_rng(0).random((40, 3), np.float32)
    network = build_network(features, outputs, 2, 2, 3, 2, **SEARCH_OPTIONS)

    def train_and_predict(device):
        config = TrainingConfig(loss, 20, 0.01, AMPLE_MEMORY, 0, loss_gradient=loss_gradient)
        trainer = Trainer(deepcopy(network), [features, targets], config, device)
        trainer.train(3, 0.01, math.inf)
        return trainer.predict_group_outputs(trainer.checkpoints.last, features)

    expected, calls, run = train_and_predict("cpu"), [], GpuStep._run

    def run_without_sync(*arguments):
        with ForbidHostSync():
            calls.append(run(*arguments))

    monkeypatch.setattr(dispatch, "select_backend", lambda tensor: "triton")
    monkeypatch.setattr(GpuStep, "_run", run_without_sync)
    np.testing.assert_allclose(train_and_predict(DEVICE), expected, atol=1e-4)
    assert len(calls) == 3


@requires_gpu
@pytest.mark.parametrize("loss_gradient", [None, cross_entropy_gradient])
def test_branched_graph_matches_sequential_launches_exactly(loss_gradient):
    features = np.random.default_rng(0).standard_normal((5000, 37), np.float32)
    network = build_network(features, 5, 4, 66, 6, 3, **SEARCH_OPTIONS)

    def train_and_get_values(is_capturable):
        config = TrainingConfig(
            cross_entropy, 333, 0.01, AMPLE_MEMORY, 0, is_capturable=is_capturable, loss_gradient=loss_gradient
        )
        trainer = Trainer(deepcopy(network), [features, features[:, :5].argmax(1)], config, "cuda")
        trainer.train(100, 0.01, math.inf)
        return trainer.optimizer.values

    assert torch.equal(train_and_get_values(is_capturable=True), train_and_get_values(is_capturable=False))


@requires_gpu
def test_gpu_out_of_memory_falls_back_to_equivalent_micro_batches(request):
    features = np.random.default_rng(0).standard_normal((1 << 16, 8), np.float32)
    network = build_network(features[:1024], 1, 2, 256, 6, 2)

    def train_and_predict():
        config = TrainingConfig(
            squared_error, len(features), 0.0, AMPLE_MEMORY, 0, loss_gradient=squared_error_gradient
        )
        trainer = Trainer(deepcopy(network), [features, features[:, 0]], config, "cuda")
        trainer.train(5, 0.001, math.inf)
        return trainer.micro_batch_size, trainer.predict_group_outputs(trainer.checkpoints.last, features[:100])

    full_batch_size, expected = train_and_predict()
    torch.cuda.empty_cache()
    request.addfinalizer(partial(torch.cuda.set_per_process_memory_fraction, 1.0))
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e9) / torch.cuda.mem_get_info()[1])
    micro_batch_size, actual = train_and_predict()
    assert micro_batch_size < full_batch_size == len(features)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
