"""Random stacks of tree layers, and their error relative to the float64 reference."""

import torch

from autonode.node.kernels import reference


def make_random_layers(inputs, layers, trees, depth, channels, spread):
    return [
        reference.LayerTensors(
            torch.rand(trees, depth, inputs + index * trees * channels) * spread,
            torch.randn(trees, depth) * 0.3,
            torch.randn(trees, depth) * 0.3 - 0.5,
            torch.randn(trees, channels, 2**depth),
        )
        for index in range(layers)
    ]


def compute_outputs_and_gradients(forest, features, layers, upstream, dtype, device="cpu"):
    features = features.to(device, dtype).requires_grad_()
    layers = [
        reference.LayerTensors(*(tensor.to(device, dtype).requires_grad_() for tensor in layer)) for layer in layers
    ]
    outputs = forest(features, layers)
    leaves = [features, *(tensor for layer in layers for tensor in layer)]
    return [tensor.cpu() for tensor in (outputs.detach(), *torch.autograd.grad(outputs, leaves, upstream.to(outputs)))]


def measure_reference_error(forest, inputs, layers, trees, depth, channels, rows, spread, device="cpu"):
    torch.manual_seed(0)
    stack = make_random_layers(inputs, layers, trees, depth, channels, spread)
    features, upstream = torch.randn(inputs, rows), torch.randn(layers * trees * channels, rows)
    actual_tensors = compute_outputs_and_gradients(forest, features, stack, upstream, torch.float32, device)
    expected_tensors = compute_outputs_and_gradients(reference.compute_forest, features, stack, upstream, torch.float64)
    return compute_max_relative_error(actual_tensors, expected_tensors)


def compute_max_relative_error(actual_tensors, expected_tensors):
    return max(
        float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True)
    )
