"""NODE's training step, prediction and memory against PyTorch Tabular's, as a Markdown table.

    python benchmarks/node_speed.py --peer-python PEER_VENV/bin/python [--device cuda]

The peer needs an environment of its own: `pip install pytorch-tabular requests "torch<2.16"`.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch

# features, layers, trees per layer, depth, tree_dim, outputs, batch size
SHAPES = [
    (16, 1, 256, 4, 1, 1, 256),
    (90, 1, 2048, 6, 3, 1, 512),
    (90, 8, 128, 6, 3, 1, 512),
    (28, 2, 512, 6, 3, 1, 512),
    (90, 1, 2048, 6, 3, 3, 512),
    (37, 3, 77, 2, 2, 1, 333),
    (136, 2, 128, 8, 2, 1, 256),
    (16, 1, 256, 6, 26, 26, 512),
    (2000, 2, 256, 6, 2, 1, 512),
]
STEPS_PER_SYNC = 10  # trainer steps between device synchronisations, as in a fit
LEARNING_RATE = 1e-4  # low enough that the selectors stay about as dense as they start


def build_module(
    library: str, shape: list[int], batch: torch.Tensor
) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    features, layers, trees, depth, tree_dim, outputs, _ = shape
    if library == "autonode":
        from autonode.node import NodeNetwork

        network = NodeNetwork(features, outputs, layers, trees, depth, tree_dim).to(batch.device)
        network.initialize(batch)
        return network, lambda: network(batch)

    from pytorch_tabular.models.common.layers import activations
    from pytorch_tabular.models.node.architecture_blocks import DenseODSTBlock

    functions = {"choice_function": activations.entmax15, "bin_function": activations.entmoid15}
    peer = DenseODSTBlock(features, trees, layers, tree_dim, depth=depth, **functions).to(batch.device)
    return peer, lambda: peer(batch)[..., :outputs].mean(1)


def measure_milliseconds(function: Callable[[], object], device: str) -> float:
    """Return the median time of `function`, over at least three calls and one second, after a warm-up."""
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds[1:]) < 1:
        started = time.perf_counter()
        function()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[1:])


def get_peak_megabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def build_trainer(shape: Sequence[int], device: str, **options):
    """Build the trainer that a search uses. On a GPU, it replays its step as a CUDA graph."""
    from autonode.data.table import Labels
    from autonode.data.task import Task
    from autonode.node import NodeNetwork
    from autonode.node.loss_gradients import get_loss_gradient
    from autonode.node.losses import build_objective
    from autonode.node.training.memory import MemoryPlan
    from autonode.node.training.trainer import Trainer, TrainingConfig

    features, layers, trees, depth, tree_dim, outputs, batch = shape
    if outputs == 1:
        task, labels = Task("y", "regression", [], "double"), torch.randn(8192)
    else:
        task, labels = Task("y", "multiclass", list(range(outputs)), "int64"), torch.randint(outputs, (8192,))
    loss_options = "cross_entropy", "softmax", 0
    loss, targets = build_objective(task, Labels(labels.numpy(), None, torch.arange(8192).numpy()), *loss_options)
    config = TrainingConfig(
        loss, batch, 0.0, MemoryPlan(1 << 20, True), 0, loss_gradient=get_loss_gradient(task, *loss_options)
    )
    rows = [torch.randn(8192, features).numpy(), targets]
    trainer = Trainer(NodeNetwork(features, outputs, layers, trees, depth, tree_dim, **options), rows, config, device)
    trainer.initialize()
    return trainer


def measure_trainer_step(trainer) -> float:
    return (
        measure_milliseconds(lambda: [trainer.step(LEARNING_RATE) for _ in range(STEPS_PER_SYNC)], trainer.device.type)
        / STEPS_PER_SYNC
    )


def build_step_and_predict(
    library: str, shape: list[int], device: str
) -> tuple[Callable[[], None], Callable[[], torch.Tensor]]:
    batch, target = torch.randn(shape[6], shape[0], device=device), torch.randn(shape[6], shape[5], device=device)
    module, forward = build_module(library, shape, batch)
    optimizer = torch.optim.Adam(
        [parameter for parameter in module.parameters() if parameter.requires_grad], LEARNING_RATE, fused=True
    )

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(), target).backward()
        optimizer.step()

    return step, torch.no_grad()(forward)


def measure_library(library: str, shape: list[int], device: str) -> list[float]:
    """Return milliseconds for the trainer step, module step and prediction, then the module's megabytes."""
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # as in a search
    # Warm up, so that the libraries' own memory is not counted.
    build_step_and_predict(library, [4, 2, 64, 4, 1, 1, 256], device)[0]()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = get_peak_megabytes(device)
    step, predict = build_step_and_predict(library, shape, device)
    results = [
        measure_milliseconds(step, device),
        measure_milliseconds(predict, device),
        get_peak_megabytes(device) - before,
    ]
    return [measure_trainer_step(build_trainer(shape, device)) if library == "autonode" else results[0], *results]


def format_table_row(shape: Sequence[int], autonode_results: list[float], peer_results: list[float]) -> str:
    pairs = list(zip(autonode_results, peer_results, strict=True))
    cells = [f"{value:.3g} vs {peer:,.{2 * (peer < 100)}f}: **{peer / value:.0f}×**" for value, peer in pairs[:3]]
    cells.append("{:,.0f} vs {:,.0f}".format(*pairs[3]))
    return "| {}, {} × {}, {}, {}, {}, {} | {} |".format(*shape, " | ".join(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=1, help="alternate libraries, and keep each one's best result")
    parser.add_argument("--measure", nargs=2, metavar=("LIBRARY", "SHAPES"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        library, shapes = options.measure
        print(json.dumps([measure_library(library, shape, options.device) for shape in json.loads(shapes)]))
        return

    def measure_in_subprocess(python: str, library: str, shapes: list[tuple[int, ...]]) -> list[list[float]]:
        command = [python, __file__, "--device", options.device, "--measure", library, json.dumps(shapes)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])

    print(
        "| Features, layers × trees, depth, l, outputs, batch",
        "| Trainer, ms | Module, ms | Prediction, ms | Memory, MB |",
    )
    print("|---" * 5 + "|")
    libraries = (sys.executable, "autonode"), (options.peer_python, "pytorch-tabular")
    # A GPU's peak memory can be reset, but a process's cannot.
    for shapes in [SHAPES] if options.device == "cuda" else [[shape] for shape in SHAPES]:
        rounds = [
            [measure_in_subprocess(*library, shapes) for library in libraries] for _ in range(options.repeat_count)
        ]
        for shape, autonode_results, peer_results in zip(shapes, *torch.tensor(rounds).amin(0).tolist(), strict=True):
            print(format_table_row(shape, autonode_results, peer_results), flush=True)


if __name__ == "__main__":
    main()
