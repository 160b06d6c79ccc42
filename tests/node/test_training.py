"""Training steps are identical whether a batch runs in micro-batches, on several processes or in a CUDA graph."""

import math
import os
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

from autonode.errors import InputError
from autonode.node import NodeNetwork
from autonode.node.kernels.cpu.simd import LANES
from autonode.node.loss_gradients import squared_error_gradient
from autonode.node.losses import squared_error
from autonode.node.training.distributed import DistributedTrainer
from autonode.node.training.memory import MemoryPlan, estimate_training_bytes, plan_memory
from autonode.node.training.seeding import fork_seeded_rng
from autonode.node.training.trainer import Trainer, TrainingConfig

AMPLE_MEMORY = MemoryPlan(1 << 20, is_resident=True)


def build_trainer(
    trainer_class=Trainer, memory=AMPLE_MEMORY, loss=squared_error, device="cpu", dropout=0.3, layers=2, **options
):
    torch.manual_seed(0)
    features, weights = np.random.default_rng(0).random((300, 5), np.float32), np.linspace(0.5, 1.5, 300, dtype="f4")
    network = NodeNetwork(5, 1, layers, 4, 3, 2, head="linear", groups=2, embedding_dim=2, mixes=3, dropout=dropout)
    network.initialize(torch.from_numpy(features))
    return trainer_class(
        network, [features, features[:, 0] * 3, weights], TrainingConfig(loss, 51, 0.01, memory, 7, **options), device
    )


def train_and_get_values(trainer, step_count=12):
    torch.manual_seed(7)
    trainer.train(step_count, 0.01, math.inf)
    return trainer.optimizer.values.cpu()


def test_out_of_memory_halves_micro_batch_and_keeps_gradient():
    def memory_hungry_loss(outputs, targets):
        return squared_error(outputs, targets) if len(targets) <= 20 else torch.empty(1 << 60, dtype=torch.uint8)

    trainer = build_trainer(loss=memory_hungry_loss, dropout=0)
    torch.testing.assert_close(
        train_and_get_values(trainer), train_and_get_values(build_trainer(dropout=0)), atol=1e-4, rtol=0
    )
    assert trainer.micro_batch_size == 13


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("loss_gradient", [None, squared_error_gradient])
def test_micro_batches_share_dropout_and_match_fused_step(layers, loss_gradient):
    micro_batched = train_and_get_values(build_trainer(memory=MemoryPlan(16, is_resident=False), layers=layers))
    torch.testing.assert_close(
        micro_batched,
        train_and_get_values(build_trainer(layers=layers, loss_gradient=loss_gradient)),
        atol=1e-4,
        rtol=0,
    )


def test_checkpoint_resumes_identically_with_other_simd_width():
    script = f"""if True:
        import pickle, numba, numpy
        from unittest import mock
        with mock.patch.object(numba.config, "CPU_FEATURES", {"" if LANES == 64 else "+avx512f"!r}):
            from autonode.node.kernels.cpu.simd import LANES
        numpy.savez("result", lanes=LANES, values=pickle.load(open("job", "rb"))())
    """

    def train_from_state(state=None):
        features = np.random.default_rng(0).random((300, 400), np.float32)  # wide enough for several blocks
        torch.manual_seed(0)
        network = NodeNetwork(400, 1, 2, 70, 3, 2, head="linear", groups=2, embedding_dim=2, mixes=3)
        trainer = Trainer(
            network, [features, features[:, 0]], TrainingConfig(squared_error, 150, 0.01, AMPLE_MEMORY, 7), "cpu"
        )
        if state:
            trainer.restore_state(state)
        else:
            trainer.initialize()
        trainer.train(3, 0.01, math.inf)
        return trainer.get_state()

    state = train_from_state()
    assert state["tensors"].shape[1] % 64 == 32  # a saved length, which 64 lanes must not round up
    Path("job").write_bytes(cloudpickle.dumps(lambda: train_from_state(state)["tensors"]))
    environment = {"NUMBA_CACHE_DIR": "cache", "OMP_NUM_THREADS": "1"}  # one thread halves the compile time
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | environment)
    result = np.load("result.npz")
    assert {int(result["lanes"]), LANES} == {32, 64}
    np.testing.assert_allclose(result["values"], train_from_state(state)["tensors"], atol=1e-4)


def test_other_runtime_error_is_not_treated_as_out_of_memory():
    with pytest.raises(RuntimeError, match="size of tensor"):
        train_and_get_values(build_trainer(loss=lambda outputs, targets: outputs[:, 0] - targets[:2]))


def test_two_processes_match_single_process():
    trainer = build_trainer(DistributedTrainer, MemoryPlan(16, is_resident=True))
    with trainer.start_workers(["cpu"]):
        distributed_values = train_and_get_values(trainer)
    torch.testing.assert_close(distributed_values, train_and_get_values(build_trainer()), atol=1e-4, rtol=0)
    assert not torch.distributed.is_initialized()


def test_distributed_trainer_computes_only_its_shard_when_whole_batch_fits():
    row_counts = []

    def recording_loss(outputs, targets):
        row_counts.append(len(targets))
        return squared_error(outputs, targets)

    environment, trainer = dict(os.environ), build_trainer(DistributedTrainer, loss=recording_loss)
    with trainer.start_workers(["cpu"]):
        train_and_get_values(trainer, step_count=2)
    assert row_counts == [51 // 2] * 2
    assert all(os.environ.get(name) == environment.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"))


def test_memory_estimate_counts_parameters_and_rejects_oversized_network():
    fixed_bytes, bytes_per_row = estimate_training_bytes(90, 8, 128, 6, 3, 5)
    parameters = sum(parameter.numel() for parameter in NodeNetwork(90, 3, 8, 128, 6, 3).parameters())
    assert fixed_bytes == pytest.approx(64 * parameters, rel=0.01)
    assert plan_memory(fixed_bytes, bytes_per_row, 1 << 40, fixed_bytes + 100 * bytes_per_row) == MemoryPlan(
        100, is_resident=False
    )
    with pytest.raises(InputError, match="needs about"):
        plan_memory(fixed_bytes, bytes_per_row, 0, fixed_bytes / 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("is_resident", [True, False])
def test_cuda_graph_matches_cpu_steps(is_resident):
    trainer = build_trainer(memory=MemoryPlan(1 << 20, is_resident), device="cuda", dropout=0)
    torch.testing.assert_close(
        train_and_get_values(trainer), train_and_get_values(build_trainer(dropout=0)), atol=1e-3, rtol=0
    )
    assert trainer._fused_step._graph_runner._graph is not None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_fork_seeded_rng_seeds_gpu_and_restores_its_state():
    before = torch.cuda.get_rng_state()
    with fork_seeded_rng(3, torch.device("cuda")):
        drawn = torch.rand(4, device="cuda")
    assert torch.equal(drawn, torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(3)))
    assert torch.equal(torch.cuda.get_rng_state(), before)
