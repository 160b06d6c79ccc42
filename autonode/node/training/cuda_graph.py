"""Replay a training step as a CUDA graph. On all but the largest networks, launch overhead exceeds kernel time."""

import warnings
from collections.abc import Callable

import torch

from autonode.node.training.memory import is_out_of_memory

_WARMUP_STEPS = 3  # these compile the kernels and initialise cuBLAS, which cannot happen during capture


class CudaGraphRunner:
    """Runs `step` eagerly during warm-up, then captures and replays it.

    `step` must be the same at every call, use the same tensors, and never synchronise with the host.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._call_count = device, 0
        # A dedicated stream: destroying a graph frees its stream's cuBLAS workspace. It outranks side streams.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[], None]) -> None:
        with torch.cuda.device(self._device):
            if self._call_count == _WARMUP_STEPS:
                self._graph = self._capture(step)
            self._call_count += 1
            if self._graph:
                self._graph.replay()
            else:
                self._run_eagerly(step)

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """Capture `step` without running it. Return None if it cannot be captured."""
        try:
            graph = torch.cuda.CUDAGraph()
            with (
                torch.cuda.stream(self._stream),  # `graph` does not restore the caller's stream on failure
                # In the default mode, another thread's use of CUDA would invalidate the capture.
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                step()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            warnings.warn(f"NODE trains on {self._device} without a CUDA graph, which is slower: {error}", stacklevel=2)
            return None
        return graph

    def _run_eagerly(self, step: Callable[[], None]) -> None:
        """Run `step` on the capture stream, because autograd binds its state to the stream it ran on."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
