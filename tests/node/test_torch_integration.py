"""`NodeNetwork` under standard torch tools: double backward, `torch.func`, export, compile and the meta device."""

import copy
import io

import onnxruntime
import pytest
import torch
from entmax import entmax15

from autonode.node import NodeNetwork
from autonode.node.kernels import reference

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
TOLERANCES = {"atol": 1e-3, "rtol": 1e-3, "check_dtype": False}


@pytest.fixture(params=[{}, {"head": "linear", "groups": 2, "embedding_dim": 2, "mixes": 2}], ids=["paper", "modern"])
def network(request):
    torch.manual_seed(0)
    network = NodeNetwork(4, 4, layers=2, trees=4, depth=2, tree_dim=5, **request.param)
    network.initialize(torch.randn(100, 4))
    return network


def compute_gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def test_reference_selectors_match_entmax_package_and_have_second_derivatives():
    torch.manual_seed(0)
    logits = torch.randn(6, 9, dtype=torch.float64) * torch.logspace(-1, 1, 6)[:, None]
    logits[:, 0], upstream = -torch.inf, torch.randn(6, 9, dtype=torch.float64)
    actual, expected = reference.compute_selectors(logits.requires_grad_()), entmax15(logits, -1)
    torch.testing.assert_close(
        *((tensor, *torch.autograd.grad(tensor, logits, upstream)) for tensor in (actual, expected))
    )
    assert torch.autograd.gradgradcheck(reference.compute_selectors, logits[:, 1:])


def test_gradient_penalty_matches_float64_when_network_is_applied_twice(network):
    def compute_penalty_gradients(model, batch):
        outputs = model(model(batch := batch.clone().requires_grad_()))
        [input_gradients] = torch.autograd.grad(outputs.sum(), batch, create_graph=True)
        return compute_gradients(model, outputs.sum() + input_gradients.square().sum())

    batch, exact = torch.randn(20, 4), copy.deepcopy(network).double()
    torch.testing.assert_close(
        compute_penalty_gradients(network, batch), compute_penalty_gradients(exact, batch.double()), **TOLERANCES
    )


def test_torch_func_computes_per_row_jacobians(network):
    batch = torch.randn(3, 4)
    actual = torch.func.vmap(torch.func.jacrev(lambda row: network(row[None])[0]))(batch)
    expected = torch.autograd.functional.jacobian(lambda rows: network(rows).sum(0), batch).transpose(0, 1)
    torch.testing.assert_close(actual, expected, **TOLERANCES)


def trace_to_onnx(network, batch):
    """The older ONNX exporter is torch's one public tracer."""
    file = io.BytesIO()
    torch.onnx.export(network, (batch,), file, dynamo=False, input_names=["rows"], dynamic_axes={"rows": {0: "n"}})
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda rows: torch.from_numpy(session.run(None, {"rows": rows.numpy()})[0])


def export_module(network, batch):
    return torch.export.export(network, (batch,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()


@pytest.mark.parametrize("convert", [trace_to_onnx, export_module])
@pytest.mark.parametrize("with_gradients", [True, False])
def test_traced_or_exported_network_predicts_other_batch_sizes(network, convert, with_gradients):
    with torch.set_grad_enabled(with_gradients):
        converted = convert(network.eval(), torch.randn(10, 4))
    torch.testing.assert_close(converted(batch := torch.randn(33, 4)), network(batch), **TOLERANCES)


def test_torch_compile_does_not_trace_into_kernels(network):
    model, batch, graphs = torch.nn.Sequential(torch.nn.Linear(4, 4), network), torch.randn(50, 4), []

    def step():
        model.zero_grad()
        model(batch).view(-1).square().sum().backward()
        return [tensor.grad for tensor in model.parameters()]

    torch.compiler.reset()
    actual = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph.forward)()
    torch.testing.assert_close(actual, step())
    assert graphs
    assert not [node for graph in graphs for node in graph.graph.nodes if "kernels/cpu" in (node.stack_trace or "")]


@pytest.mark.parametrize("assign", [True, False])
def test_network_built_on_meta_device_loads_state_dict(assign):
    saved, batch = NodeNetwork(4, 2, layers=2, trees=4, depth=2), torch.randn(9, 4)
    with torch.device("meta"):
        loaded = NodeNetwork(4, 2, layers=2, trees=4, depth=2)
    (loaded if assign else loaded.to_empty(device="cpu")).load_state_dict(saved.state_dict(), assign=assign)
    torch.testing.assert_close(loaded(batch), saved(batch))
