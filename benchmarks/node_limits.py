"""Profile NODE's training step, bulk prediction and each kernel against the hardware's limits (a roofline).

    python node_limits.py [--device cuda]

The limits are measured: a large copy, and multiply-adds in registers or, on a GPU, in a large matrix product.
"""

import argparse
import math
import re
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numba
import numpy as np
import torch
from node_speed import LEARNING_RATE, SHAPES, STEPS_PER_SYNC, build_trainer, measure_milliseconds, measure_trainer_step

from autonode.node.kernels.cpu import fused_network, launcher, sparse_selectors
from autonode.node.kernels.cpu.simd import LANES, load, store
from autonode.node.training.trainer import Trainer

PROFILED_SHAPES = [SHAPES[index] for index in (0, 1, 2, 4, 5, 7, 8)]
ITERATION_COUNT = 10_000_000
BACKWARD_KERNELS = ("backward_trees", "multiply_backward", "entmax_backward", "add_partial_gradients")
CUBLAS_NAMES = re.compile("gemm|gemv|nvjet|cutlass|cublas|splitK")


@numba.njit(parallel=True)
def run_multiply_adds(values: np.ndarray) -> None:
    """`values` has shape (threads, 3, LANES). BLAS is no substitute: it leaves AVX-512 unused on some CPUs."""
    for thread in numba.prange(len(values)):
        thread_values = values[thread]
        first, second, third = load(thread_values, 0), load(thread_values, 1), load(thread_values, 2)
        for _ in range(ITERATION_COUNT):
            first, second, third = first * 0.9 + 1, second * 0.9 + 1, third * 0.9 + 1
        store(thread_values, 0, first + second + third)


def measure_limits(device: str) -> dict[str, float]:
    """Return the device's peak bytes and floating-point operations per second."""
    source, copy = torch.ones(2, 1 << 26, device=device)
    limits = {"bytes": 2 * source.nbytes / measure_milliseconds(lambda: copy.copy_(source), device) * 1000}
    if device == "cpu":
        values = np.ones((torch.get_num_threads(), 3, LANES), np.float32)
        return limits | {
            "flops": 2
            * ITERATION_COUNT
            * values.size
            / measure_milliseconds(lambda: run_multiply_adds(values), device)
            * 1000
        }
    square = torch.randn(8192, 8192, device=device)
    for unit, precision in (("flops", "ieee"), ("TF32 flops", "tf32")):
        torch.backends.cuda.matmul.fp32_precision = precision
        limits[unit] = 2 * len(square) ** 3 / measure_milliseconds(lambda: square @ square, device) * 1000
    return limits


def count_work_per_step(trainer: Trainer) -> dict[str, dict[str, float]]:
    """Return each kernel's minimum floating-point operations, bytes moved, or both."""
    rows, layers = trainer.batches.batch_size, trainer.network.freeze().layers
    entries = sum(len(layer.weights) for layer in layers)
    leaves = sum(layer.responses.size for layer in layers) * rows
    logits = sum(layer.logits.numel() for layer in trainer.network.layers)
    optimizer = {"qhadam_update": {"bytes": 28 * len(trainer.optimizer.values)}}
    if trainer.device.type == "cuda":
        first_layer_logits = trainer.network.layers[0].logits.numel()  # the first layer's inputs need no gradient
        selected = 4 * rows * sum(len(layer.thresholds) for layer in layers)
        outputs = 4 * rows * sum(layer.output_count for layer in layers)
        return {
            "entmax_forward": {"bytes": 8 * logits},
            "cuBLAS": {"TF32 flops": 2 * (3 * logits - first_layer_logits) * rows, "bytes": 2 * (selected + outputs)},
            "trees_forward": {"flops": 2 * leaves, "bytes": selected + outputs},
            "trees_backward": {"flops": 2 * leaves, "bytes": 2 * selected + outputs},
            "leaves_backward": {"TF32 flops": 2 * leaves, "bytes": selected + outputs},
            "entmax_backward": {"bytes": 12 * logits},
        } | optimizer
    return {
        "find_thresholds": {"bytes": 4 * logits},
        "fill_weights": {"bytes": 4 * logits + 8 * entries},
        "forward": {"flops": 2 * entries * rows + 2 * leaves},
        "backward": {"flops": 4 * entries * rows + 6 * leaves},
    } | optimizer


def profile_cpu_kernels(trainer: Trainer) -> Counter[str]:
    """Return the seconds per step in each kernel."""
    seconds, launch = Counter(), launcher.launch

    def timed_launch(kernel, *arguments) -> None:
        started = time.perf_counter()
        launch(kernel, *arguments)
        name = "backward" if kernel.__name__ in BACKWARD_KERNELS else kernel.__name__
        seconds[name] += (time.perf_counter() - started) / STEPS_PER_SYNC

    with ExitStack() as patches:
        for module in (fused_network, launcher, sparse_selectors):
            patches.enter_context(mock.patch.object(module, "launch", timed_launch))
        for _ in range(STEPS_PER_SYNC):
            trainer.step(LEARNING_RATE)
    return seconds


def profile_gpu_kernels(trainer: Trainer) -> Counter[str]:
    """Return the GPU seconds per step in each kernel, without a graph, in which kernels would overlap."""
    trainer = Trainer(trainer.network, trainer.batches.arrays, replace(trainer.config, is_capturable=False), "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS_PER_SYNC):
            trainer.step(LEARNING_RATE)
        torch.cuda.synchronize()
    seconds = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            name = "cuBLAS" if CUBLAS_NAMES.search(event.name) else event.name
            seconds[name] += event.time_range.elapsed_us() / 1e6 / STEPS_PER_SYNC
    return seconds


def format_kernel_cells(trainer: Trainer, limits: dict[str, float]) -> dict[str, str]:
    work = count_work_per_step(trainer)
    seconds = (profile_gpu_kernels if trainer.device.type == "cuda" else profile_cpu_kernels)(trainer)
    min_seconds = {
        name: max(amount / limits[unit] for unit, amount in amounts.items()) for name, amounts in work.items()
    }
    cells = {"Step at the hardware limits": f"{1000 * sum(min_seconds.values()):.2g} ms"}
    if "forward" in min_seconds:
        cells["Batch prediction at the hardware limit"] = f"{1000 * min_seconds['forward']:.2g} ms"
    for name, units in work.items():
        elapsed = seconds.pop(name, math.nan)
        cells[f"`{name}`, of the {' or '.join(units)} limit"] = (
            f"{1000 * elapsed:.2g} ms, {min_seconds[name] / elapsed:.0%}"
        )
    return cells | {"Other kernels": f"{1000 * seconds.total():.2g} ms"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    limits = measure_limits(device)
    print("Limits, in billions per second:", ", ".join(f"{limit / 1e9:,.0f} {unit}" for unit, limit in limits.items()))
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # as in a search
    columns = []
    for shape in PROFILED_SHAPES:
        trainer = build_trainer(shape, device)
        step = measure_trainer_step(trainer)
        rows = torch.randn(1_000_000 if device == "cuda" else 10_000, shape[0], device=device)
        with torch.no_grad():
            prediction = measure_milliseconds(lambda trainer=trainer, rows=rows: trainer.network(rows), device)
        cells = {"Training step": f"{step:.3g} ms", f"Predicting {len(rows):,} rows": f"{prediction:.3g} ms"}
        columns.append(cells | format_kernel_cells(trainer, limits))
    print(
        "| Features, layers × trees, depth, outputs |",
        *("{0}, {1} × {2}, {3}, {5} |".format(*shape) for shape in PROFILED_SHAPES),
    )
    print("|---" * (1 + len(PROFILED_SHAPES)) + "|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{column[name]} |" for column in columns))


if __name__ == "__main__":
    main()
