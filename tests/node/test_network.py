import copy

import numpy as np
import pytest
import torch

from autonode.node import NodeNetwork
from autonode.node.frozen import FrozenNetwork
from autonode.node.kernels import reference
from autonode.node.training.optimizer import BETAS, EPSILON, NU, CheckpointAverager, QHAdam

EXTENDED_OPTIONS = {
    "head": "linear",
    "groups": 2,
    "embedding_dim": 3,
    "embedded_features": 4,
    "mixes": 2,
    "dropout": 0.2,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def build_network(outputs=1, **options):
    torch.manual_seed(0)
    batch = torch.randn(300, 6)
    network = NodeNetwork(6, outputs, layers=2, trees=8, depth=3, tree_dim=2, **options)
    network.initialize(batch)
    return network, batch


@pytest.mark.parametrize("outputs", [1, 2, 26])
def test_default_output_is_mean_of_leading_tree_channels(outputs):
    network, batch = build_network(outputs)
    trees = reference.compute_forest(batch.T, [layer.get_tensors() for layer in network.layers])
    first, last = trees.split([8 * max(2, outputs), 8 * outputs])
    expected = torch.cat([first.view(8, -1, 300)[:, :outputs], last.view(8, outputs, 300)]).mean(0).T
    torch.testing.assert_close(network(batch), expected)


def test_initialize_puts_thresholds_on_rows_and_margins_within_one():
    network, batch = build_network()
    layer = network.layers[0]
    selected = reference.compute_selectors(layer.logits) @ batch.T
    margins = ((selected - layer.thresholds[..., None]) / layer.log_scales.exp()[..., None]).abs()
    torch.testing.assert_close(margins.amin(2), torch.zeros(8, 3))
    torch.testing.assert_close(margins.amax(2), torch.ones(8, 3))


@pytest.mark.parametrize("device", DEVICES)
def test_network_trains_as_submodule(device):
    network, batch = build_network()
    model, batch = torch.nn.Sequential(torch.nn.Linear(6, 6), network).to(device), batch.to(device)
    target, optimizer = (batch[:, :1] * batch[:, 1:2]).sign(), torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        (loss := torch.nn.functional.huber_loss(model(batch), target)).backward()
        optimizer.step()
    assert loss < 0.15
    assert model[0].weight.grad.abs().sum() > 0


def test_two_forward_passes_accumulate_gradients_in_one_backward():
    network, batch = build_network()
    parameters = list(network.parameters())
    parameters = [parameter for parameter in parameters if parameter.numel()]
    two_pass_gradients = torch.autograd.grad(network(batch[:100]).sum() + network(batch[100:]).sum(), parameters)
    torch.testing.assert_close(
        two_pass_gradients, torch.autograd.grad(network(batch).sum(), parameters), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "options", [{}, EXTENDED_OPTIONS, {"choice": "gumbel_softmax"}, {"choice": "sparsemax"}, {"alpha": 1.25}]
)
def test_frozen_double_and_reloaded_networks_agree(options):
    network, batch = build_network(3, **options)
    expected = network.eval().group_outputs(batch).detach()
    frozen = FrozenNetwork.from_arrays(network.freeze().to_arrays())
    np.testing.assert_allclose(frozen.predict_group_outputs(batch.numpy(), thread_count=2), expected, atol=1e-5)
    torch.testing.assert_close(copy.deepcopy(network).double().group_outputs(batch.double()).float(), expected)
    fresh = NodeNetwork(6, 3, layers=2, trees=8, depth=3, tree_dim=2, **options).eval()
    fresh.load_state_dict(network.state_dict())
    torch.testing.assert_close(fresh.group_outputs(batch), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [EXTENDED_OPTIONS, {"choice": "sparsemax"}])
def test_chunked_prediction_detects_in_place_logit_changes(device, options, monkeypatch):
    monkeypatch.setattr("autonode.node.network._CPU_CHUNK_VALUES", 1)
    monkeypatch.setattr("autonode.node.network._GPU_CHUNK_VALUES", 1)
    network, batch = build_network(**options)
    network, batch = network.eval().to(device), batch.to(device)
    for _ in range(2):
        torch.testing.assert_close(torch.no_grad()(network)(batch), network(batch))
        network.layers[0].logits.data[0, 0, 0] += 3  # torch's version counter misses this


def test_wrong_batch_width_raises_and_empty_batch_is_accepted():
    network, batch = build_network()
    with pytest.raises(ValueError, match=r"\(rows, 6\)"):
        network(batch[:, :5])
    assert network(batch[:0]).shape == torch.no_grad()(network)(batch[:0]).shape == (0, 1)
    network(batch[:0].requires_grad_()).sum().backward()
    assert not network.layers[0].responses.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_qhadam_matches_its_definition(dtype):
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(7, 11, dtype=dtype))
    expected, mean, square = parameter.detach().double().clone(), 0, 0
    optimizer = QHAdam([parameter], weight_decay=0.1)
    for step in range(1, 6):
        gradient = torch.randn(7, 11, dtype=torch.float64)
        optimizer.begin_step(0.01)
        optimizer.gather_gradients([gradient.to(dtype)])
        optimizer.apply_update()
        mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
        square = BETAS[1] * square + (1 - BETAS[1]) * gradient**2
        direction = (1 - NU) * gradient + NU * mean / (1 - BETAS[0] ** step)
        expected = expected * 0.999 - 0.01 * direction / ((square / (1 - BETAS[1] ** step)).sqrt() + EPSILON)
    torch.testing.assert_close(parameter.detach().double(), expected, atol=1e-6, rtol=1e-5)


def test_only_the_latest_checkpoints_are_averaged():
    checkpoints, values = CheckpointAverager(5), torch.zeros(2)
    for _ in range(8):
        checkpoints.add(values.add_(1))
    assert (checkpoints.compute_mean().tolist(), checkpoints.last.tolist()) == ([6, 6], [8, 8])
