"""Train a `NodeNetwork` one checkpoint at a time. The caller validates and decides when to stop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from autonode.node.loss_gradients import LossGradient
from autonode.node.losses import Loss
from autonode.node.network import NodeNetwork
from autonode.node.training.batches import BatchLoader
from autonode.node.training.cpu_step import CpuStep
from autonode.node.training.memory import MemoryPlan, is_out_of_memory
from autonode.node.training.optimizer import BETAS, CheckpointAverager, QHAdam

_INITIALIZATION_ROW_COUNT = 1024


@dataclass(frozen=True)
class TrainingConfig:
    """The options of one fit.

    Attributes:
        averaged_checkpoints: The number of recent checkpoints that are averaged.
        is_capturable: Whether `loss` can be captured in a CUDA graph: it never synchronises with the host.
        loss_gradient: The closed-form gradient of `loss`. Autograd is used if it is None.
    """

    loss: Loss
    batch_size: int
    weight_decay: float
    memory: MemoryPlan
    seed: int
    averaged_checkpoints: int = 5
    beta2: float = BETAS[1]
    is_capturable: bool = True
    loss_gradient: LossGradient | None = None


class Trainer:
    """Trains `network` on `arrays`: the features, the targets and, optionally, the sample weights.

    It must not be part of a reference cycle, or its memory would be held until garbage collection.
    """

    def __init__(self, network: NodeNetwork, arrays: Sequence[np.ndarray], config: TrainingConfig, device: str) -> None:
        self.network, self.config, self.device = network.to(device), config, torch.device(device)
        for parameter in network.parameters():
            parameter.requires_grad_(parameter.numel() > 0)  # an empty gradient would cost three GPU launches
        self.batches = BatchLoader(arrays, config.batch_size, self.device, config.memory.is_resident, config.seed)
        self.optimizer = QHAdam(network.parameters(), config.weight_decay, config.beta2)
        self.checkpoints = CheckpointAverager(config.averaged_checkpoints)
        self.micro_batch_size = min(config.memory.micro_batch_size, self.batches.batch_size)
        self._fused_step = self._create_fused_step()

    @property
    def step_count(self) -> int:
        return self.optimizer.step_count

    def initialize(self) -> None:
        """Run the network's data-aware initialisation on a random sample of rows."""
        features = self.batches.arrays[0]
        row_count = min(_INITIALIZATION_ROW_COUNT, self.config.memory.micro_batch_size)
        indices = torch.randperm(len(features))[:row_count].numpy()
        self.network.initialize(torch.from_numpy(features[indices]).to(self.device))

    def train(self, step_count: int, learning_rate: float, deadline: float) -> None:
        """Take `step_count` steps, then a checkpoint.

        It stops early, after at least one step, once `time.monotonic()` reaches `deadline`.
        """
        self.network.train()
        self._take_steps(step_count, learning_rate, deadline)
        self.checkpoints.add(self.optimizer.values)

    def _take_steps(self, step_count: int, learning_rate: float, deadline: float) -> None:
        for _ in range(step_count):
            self.step(learning_rate)
            if time.monotonic() >= deadline:
                break

    def step(self, learning_rate: float) -> None:
        """Take one step. On an out-of-memory error, halve the micro-batch size and accumulate the gradients."""
        self.batches.load_next_batch()
        self.optimizer.begin_step(learning_rate)
        while True:
            try:
                return self._update()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or self.micro_batch_size == 1:
                    raise
            self.micro_batch_size, self._fused_step = -(-self.micro_batch_size // 2), None

    def _create_fused_step(self) -> CpuStep | Callable[[Callable[[Tensor], Tensor]], None] | None:
        is_single_pass, backend = self.micro_batch_size == self.batches.batch_size, self.network.select_backend()
        if is_single_pass and backend == "numba":
            return CpuStep(self.network, self.optimizer, self.batches.host_arrays[0])
        if is_single_pass and backend == "triton":
            from autonode.node.training.gpu_step import GpuStep  # deferred, because Triton may be missing

            return GpuStep(
                self.network, self.optimizer, self.batches.current, self.config.loss_gradient, self.config.is_capturable
            )
        return None

    def _update(self) -> None:
        if isinstance(self._fused_step, CpuStep):
            self._fused_step(self._compute_loss_gradient)
        elif self._fused_step:
            self._fused_step(self._compute_loss)
        else:
            self._update_with_autograd()

    def _update_with_autograd(self) -> None:
        head_factor = self.network.draw_head_factor()  # shared by all micro-batches
        for rows in self._split_micro_batches(range(self.batches.batch_size)):
            loss = self._compute_loss(self.network.group_outputs(self.batches.current[0][rows], head_factor), rows)
            gradients = torch.autograd.grad(loss, self.optimizer.parameters)
            self.optimizer.gather_gradients(gradients, accumulate=rows.start > 0)
        self.optimizer.apply_update()

    def _split_micro_batches(self, rows: range) -> list[slice]:
        return [slice(start, min(start + self.micro_batch_size, rows.stop)) for start in rows[:: self.micro_batch_size]]

    def _compute_loss(self, outputs: Tensor, rows: slice | None = None) -> Tensor:
        """Return the contribution of `rows` to the whole batch's mean loss."""
        targets, *weights = (tensor if rows is None else tensor[rows] for tensor in self.batches.current[1:])
        losses = self.config.loss(outputs, targets)
        return (losses * weights[0] if weights else losses).sum() / (len(losses) * self.batches.batch_size)

    def _compute_loss_gradient(self, outputs: np.ndarray) -> np.ndarray:
        """Return the gradient of `_compute_loss` on the whole batch, on the CPU."""
        if self.config.loss_gradient is None:
            leaf = torch.from_numpy(outputs).requires_grad_()
            return torch.autograd.grad(self._compute_loss(leaf), leaf)[0].numpy()
        _, targets, *weights = self.batches.host_arrays
        with np.errstate(over="ignore", invalid="ignore"):  # early stopping handles a diverged fit
            gradient = self.config.loss_gradient(outputs, targets)
            gradient *= (weights[0] if weights else 1) / (len(outputs) * self.batches.batch_size)
        return gradient

    @contextmanager
    def use_parameters(self, values: Tensor) -> Iterator[NodeNetwork]:
        """Load `values` into the network within the block, then restore the last checkpoint."""
        self.optimizer.values.copy_(values)
        yield self.network.eval()
        self.optimizer.values.copy_(self.checkpoints.last)

    @torch.no_grad()
    def predict_group_outputs(self, values: Tensor, features: np.ndarray) -> np.ndarray:
        """Return (groups, outputs, rows) for `features`, under the flat parameter `values`."""
        with self.use_parameters(values) as network:
            chunks = torch.from_numpy(features).split(64 * self.micro_batch_size)
            return torch.cat([network.group_outputs(chunk.to(self.device)).cpu() for chunk in chunks], 2).numpy()

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the arrays from which `restore_state` resumes an identically configured trainer."""
        optimizer = self.optimizer
        tensors = [optimizer.values, optimizer.first_moments, optimizer.second_moments, *self.checkpoints.snapshots]
        return {
            "steps": np.array([self.step_count]),
            "tensors": np.stack([tensor.numpy(force=True) for tensor in tensors]),
        }

    def restore_state(self, state: dict[str, np.ndarray]) -> None:
        optimizer = self.optimizer
        optimizer.step_count = int(state["steps"][0])
        for tensor, saved in zip(
            (optimizer.values, optimizer.first_moments, optimizer.second_moments), state["tensors"], strict=False
        ):
            tensor.copy_(torch.tensor(saved))
        self.checkpoints.snapshots.extend(torch.tensor(saved, device=self.device) for saved in state["tensors"][3:])
        self.batches.shuffle(self.config.seed + self.step_count)
