"""One fit on several devices of a machine, with torch's DistributedDataParallel.

The calling process is rank 0: it alone validates and decides when to stop. Each other device gets a worker process that
runs this module and takes the steps that rank 0 broadcasts.
"""

import copy
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, distributed, nn

from autonode.errors import InputError
from autonode.node.network import NodeNetwork
from autonode.node.training.seeding import fork_seeded_rng
from autonode.node.training.trainer import Trainer

_WORKER_COMMAND = (sys.executable, "-P", "-m", __name__)  # -P: import nothing from the working directory
_STEPS_PER_COMMAND = 10
_TIMEOUT = timedelta(minutes=10)  # workers wait while rank 0 validates


class _GroupOutputsModule(nn.Module):
    def __init__(self, network: NodeNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Tensor, head_factor: Tensor | float) -> Tensor:
        return self.network.group_outputs(batch, head_factor)


class DistributedTrainer(Trainer):
    """Each process takes a shard of every batch, so the gradient equals that of a single process."""

    @contextmanager
    def start_workers(self, worker_devices: Sequence[str]) -> Iterator[None]:
        """Run a worker process for each of `worker_devices` within the block.

        Raises:
            InputError: If a batch has fewer rows than there are devices, or `torch.distributed` is already initialised.
        """
        if distributed.is_initialized() or self.batches.batch_size <= len(worker_devices):
            raise InputError(
                f"A fit on {len(worker_devices) + 1} devices needs at least one row per device in a batch "
                f"(batch_size={self.batches.batch_size}), and torch.distributed must not be initialised already."
            )
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(_set_environment(_get_loopback_environment()))
            for index, array in enumerate(self.batches.arrays):
                np.save(directory / f"{index}.npy", array)
            job = copy.deepcopy(self.network).cpu(), self.config, self.get_state(), torch.get_num_threads()
            (directory / "job").write_bytes(cloudpickle.dumps(job))
            workers = []
            for rank, device in enumerate(worker_devices, 1):
                command = [*_WORKER_COMMAND, str(directory), str(rank), str(len(worker_devices) + 1), device]
                python_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                worker = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | python_path)
                workers.append(stack.enter_context(worker))
                stack.callback(worker.kill)
            if not all(worker.stdout and worker.stdout.readline() for worker in workers):
                raise RuntimeError("A distributed training worker failed to start. Its error is above.")
            stack.enter_context(self._join_process_group(directory, 0, len(worker_devices) + 1))
            yield
            self._broadcast_command(0, 0)

    def run_worker_loop(self, directory: Path, rank: int, world_size: int) -> None:
        with self._join_process_group(directory, rank, world_size):
            while (command := self._broadcast_command(0, 0))[0]:
                super()._take_steps(*command, math.inf)

    @contextmanager
    def _join_process_group(self, directory: Path, rank: int, world_size: int) -> Iterator[None]:
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else nullcontext():
            store = distributed.FileStore(str(directory / "store"), world_size)
            backend = "nccl" if on_gpu and distributed.is_nccl_available() else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
            try:
                self._ddp_module = nn.parallel.DistributedDataParallel(_GroupOutputsModule(self.network.train()))
                batch_size, self._world_size = self.batches.batch_size, world_size
                self._shard = range(batch_size * rank // world_size, batch_size * (rank + 1) // world_size)
                self._fused_step = None  # it would bypass DDP, and process the whole batch
                with fork_seeded_rng(self.config.seed + self.step_count, self.device):  # same dropout on all ranks
                    yield
            finally:
                distributed.destroy_process_group()

    def _broadcast_command(self, step_count: int, learning_rate: float) -> tuple[int, float]:
        """Return rank 0's arguments in every process. A `step_count` of 0 stops the workers."""
        command = torch.tensor([step_count, learning_rate], dtype=torch.float64, device=self.device)
        distributed.broadcast(command, 0)
        return int(command[0]), float(command[1])

    def _take_steps(self, step_count: int, learning_rate: float, deadline: float) -> None:
        for completed in range(0, step_count, _STEPS_PER_COMMAND):
            command = self._broadcast_command(min(_STEPS_PER_COMMAND, step_count - completed), learning_rate)
            super()._take_steps(*command, math.inf)
            if time.monotonic() >= deadline:
                break

    def _update_with_autograd(self) -> None:
        self.network.zero_grad()
        head_factor = self.network.draw_head_factor()
        for rows in self._split_micro_batches(self._shard):
            with nullcontext() if rows.stop == self._shard.stop else self._ddp_module.no_sync():
                outputs = self._ddp_module(self.batches.current[0][rows], head_factor)
                (self._compute_loss(outputs, rows) * self._world_size).backward()  # DDP averages
        gradients: list[Any] = [parameter.grad for parameter in self.optimizer.parameters]
        self.optimizer.gather_gradients(gradients)
        self.optimizer.apply_update()


def _get_loopback_environment() -> dict[str, str]:
    """Return variables that bind Gloo and NCCL to loopback. By default they listen externally."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), names[0]) if names else {}


@contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _run_worker(directory: Path, rank: int, world_size: int, device: str) -> None:
    network, config, state, thread_count = cloudpickle.loads((directory / "job").read_bytes())
    torch.set_num_threads(thread_count)
    arrays = [np.load(path, mmap_mode="c") for path in sorted(directory.glob("*.npy"))]
    trainer = DistributedTrainer(network, arrays, config, device)
    trainer.restore_state(state)
    print("ready", flush=True)
    trainer.run_worker_loop(directory, rank, world_size)


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
