from itertools import chain

import numpy as np
import pytest
import torch
from entmax import entmax15
from tree_layers import (
    compute_max_relative_error,
    compute_outputs_and_gradients,
    make_random_layers,
    measure_reference_error,
)

from autonode.node.kernels import dispatch, reference
from autonode.node.kernels.cpu import fused_network, sparse_matmul, sparse_selectors


@pytest.fixture
def threads(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous)


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize(
    ("inputs", "layers", "trees", "depth", "channels", "rows", "spread"),
    [
        (2, 1, 1, 1, 1, 1, 1),
        (7, 2, 5, 1, 3, 33, 1),
        (7, 1, 5, 2, 3, 33, 1),
        (33, 3, 7, 3, 2, 95, 1),
        (90, 2, 65, 6, 3, 130, 1),
        (90, 1, 65, 6, 1, 257, 8),
        (12, 1, 9, 8, 26, 64, 3),
        (2000, 1, 11, 5, 2, 700, 1),
        (500, 2, 70, 7, 1, 40, 1),
    ],
)
def test_fused_kernels_match_the_float64_reference(threads, inputs, layers, trees, depth, channels, rows, spread):
    assert measure_reference_error(dispatch.compute_forest, inputs, layers, trees, depth, channels, rows, spread) < 1e-5


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize("frozen", [None, "batch", "head"])
@pytest.mark.parametrize(
    ("embedded", "size", "mixes", "layers", "groups", "outputs", "rows"),
    [
        (1, 1, 0, 1, 1, 1, 1),
        (5, 8, 3, 1, 4, 1, 700),  # the head is folded into the leaves
        (0, 0, 2, 1, 3, 1, 64),  # a group ends within a tree, so the head is not folded
        (9, 2, 4, 2, 4, 5, 1000),
    ],
)
def test_whole_network_matches_reference_with_zero_head_weights(
    threads, frozen, embedded, size, mixes, layers, groups, outputs, rows, monkeypatch
):
    monkeypatch.setattr(fused_network, "_MIN_PARALLEL_PRODUCTS", 0)
    torch.manual_seed(0)
    shapes = [(rows, 9), (embedded, 16, 1), (embedded, 16, 1), (embedded, size, 16), (mixes, 9)]
    head = torch.randn(groups, outputs, 120 * layers // groups).relu()
    trees = make_random_layers(9 + embedded * size + mixes, layers, 40, 4, 3, 1)
    tensors = [*map(torch.randn, shapes), head, torch.randn(groups, outputs, 1), *chain(*trees)]
    upstream, frozen_index = torch.randn(groups, outputs, rows), {"batch": 0, "head": 5}.get(frozen)

    def compute_results(dtype):
        copies = [
            tensor.to(dtype, copy=True).requires_grad_(index != frozen_index) for index, tensor in enumerate(tensors)
        ]
        actual = dispatch.compute_network(
            copies[0], reference.DenseTensors(*copies[1:7]), reference.group_layer_tensors(copies[7:])
        )
        grad_inputs = [tensor for tensor in copies if tensor.requires_grad and tensor.numel()]
        return actual.detach(), *torch.autograd.grad(actual, grad_inputs, upstream.to(dtype))

    assert compute_max_relative_error(compute_results(torch.float32), compute_results(torch.float64)) < 1e-5


@pytest.mark.parametrize("by_trees", [True, False])
@pytest.mark.parametrize("trees", [1, 101])
def test_partitions_are_correct_with_more_threads_than_cores(by_trees, trees, monkeypatch):
    def launch_serially(kernel, threads, *arguments):
        for partition in reversed(range(threads)):
            kernel(partition, threads, *arguments)

    monkeypatch.setattr(dispatch, "_choose_threads_for_work", lambda _: 7)
    monkeypatch.setattr(fused_network, "_MIN_PARALLEL_PRODUCTS", 0)
    monkeypatch.setattr(fused_network, "_should_partition_trees", lambda *_: by_trees)
    for module in (fused_network, sparse_selectors):
        monkeypatch.setattr(module, "launch", launch_serially)
    assert measure_reference_error(dispatch.compute_forest, 21, 3, trees, 5, 2, 150, 1) < 1e-5


@pytest.mark.parametrize("inputs", [1, 5, 64, 700])
@pytest.mark.parametrize("warm_start", [-np.inf, -50, 0.5, 2.9, 50, np.inf, np.nan])
def test_selectors_do_not_depend_on_threshold_warm_start(inputs, warm_start):
    logits = 3 * np.random.default_rng(0).random((5, 4, inputs), np.float32)
    starts, columns, weights = sparse_selectors.compute_selectors(
        logits, 1, np.full(20, warm_start, np.float32), use_blocks=False
    )
    dense = np.zeros((20, inputs))
    dense[np.repeat(np.arange(20), np.diff(starts)), columns] = weights
    np.testing.assert_allclose(
        dense, reference.compute_selectors(torch.tensor(logits).double()).flatten(0, 1), atol=1e-6
    )


@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_block_entries_lie_in_columns_that_backward_expects(spread):
    counts = set()
    for inputs in range(1, 3000, 37):
        logits = spread * np.random.default_rng(inputs).random((2, 2, inputs), np.float32)
        starts, columns, _ = sparse_selectors.compute_selectors(logits, 1)
        blocks = np.split(columns, starts[4:-1:4])
        counts.add(len(blocks))
        for index, block in enumerate(blocks):
            assert set(block.tolist()) <= set(sparse_matmul.get_block_columns.py_func(index, len(blocks), inputs))
    assert len(counts) > 5


def test_gate_is_two_class_entmax():
    margins = torch.linspace(-3, 3, 101, dtype=torch.float64)
    expected = entmax15(torch.stack([margins, torch.zeros_like(margins)], -1), dim=-1)[:, 0]
    torch.testing.assert_close(reference.compute_gate(margins), expected)


def test_one_hot_selectors_give_a_decision_table():
    logits = torch.tensor([[[9.0, 0.0], [0.0, 9.0]]])
    table = reference.LayerTensors(logits, torch.zeros(1, 2), torch.full((1, 2), -9.0), torch.arange(4.0)[None, None])
    corners = torch.tensor([[-1.0, -1, 1, 1], [-1, 1, -1, 1]])
    for forest in (reference.compute_forest, dispatch.compute_forest):
        torch.testing.assert_close(forest(corners, [table]), torch.arange(4.0)[None])


def test_chunked_reference_gives_same_gradients(monkeypatch):
    torch.manual_seed(0)
    arguments = torch.randn(6, 50), make_random_layers(6, 2, 4, 3, 2, 1), torch.randn(16, 50), torch.float64
    expected = compute_outputs_and_gradients(reference.compute_forest, *arguments)
    monkeypatch.setattr(reference, "_MAX_CHUNK_LEAF_VALUES", 7 * 4 * 2 * 8)
    torch.testing.assert_close(compute_outputs_and_gradients(reference.compute_forest, *arguments), expected)


def test_nan_input_affects_only_its_row():
    torch.manual_seed(0)
    features = torch.randn(3, 40)
    features[:, 5] = torch.nan
    is_nan = dispatch.compute_forest(features, make_random_layers(3, 1, 4, 2, 1, 1)).isnan().any(0)
    assert is_nan.nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf, 1e38])
def test_diverged_logits_do_not_crash_the_kernels(invalid_value):
    layers = make_random_layers(40, 1, 4, 2, 1, 1)
    layers[0].logits[1:3, :, ::3] = invalid_value
    results = compute_outputs_and_gradients(
        dispatch.compute_forest, torch.randn(40, 9), layers, torch.ones(4, 9), torch.float32
    )
    assert results[0][0].isfinite().all()
