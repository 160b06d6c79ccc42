"""Warm-up, capture and replay of a step, with `torch.cuda` mocked. `test_training.py` covers a real GPU."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from autonode.node.training.cuda_graph import CudaGraphRunner


@pytest.fixture
def cuda(monkeypatch):
    @contextmanager
    def capture(graph, **_):
        mock_cuda.events.append("record")
        yield
        mock_cuda.events.pop()  # the step was not run
        if mock_cuda.failure:
            raise mock_cuda.failure

    mock_cuda = mock.MagicMock(events=[], failure=None, graph=capture)
    mock_cuda.CUDAGraph().replay = lambda: mock_cuda.events.append("replay")
    monkeypatch.setattr(torch, "cuda", mock_cuda)
    return mock_cuda


def take_steps(cuda):
    runner = CudaGraphRunner(torch.device("cuda"))
    for _ in range(5):
        runner(lambda: cuda.events.append("run"))
    return cuda.events


def test_each_call_takes_one_step(cuda):
    assert take_steps(cuda) == ["run", "run", "run", "record", "replay", "replay"]


def test_step_runs_eagerly_if_capture_fails(cuda):
    cuda.failure = RuntimeError("operation not supported")
    with pytest.warns(UserWarning, match="without a CUDA graph.*not supported"):
        assert take_steps(cuda) == ["run", "run", "run", "record", "run", "run"]


def test_out_of_memory_during_capture_propagates(cuda):
    cuda.failure = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        take_steps(cuda)
