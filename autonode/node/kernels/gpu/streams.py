"""CUDA side streams. In a captured graph they become branches, which run alongside a chain of small kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch


@cache
def get_side_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Return the same two streams at each call, because cuBLAS keeps a workspace for every stream it uses."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


class SideStreams:
    """Fork and join work on `streams`. With no streams, all work runs in order on the current stream."""

    def __init__(self, streams: Sequence[torch.cuda.Stream] = ()) -> None:
        self._streams = streams
        self._active: set[torch.cuda.Stream] = set()
        self._retained: list[object] = []

    @contextmanager
    def fork(self, index: int) -> Iterator[None]:
        """Run the block on side stream `index`, after the work already queued on the current stream."""
        if not self._streams:
            yield
            return
        self._active.add(stream := self._streams[index])
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield

    def keep_alive(self, *tensors: object) -> None:
        """Hold `tensors` until `join`: torch reuses freed memory even if a side stream still needs it."""
        self._retained.extend(tensors)

    def join(self) -> None:
        """Make the current stream wait for all forked work."""
        while self._active:
            torch.cuda.current_stream().wait_stream(self._active.pop())
        self._retained.clear()
