"""Shuffled training batches, loaded into fixed tensors so that a captured CUDA graph can read them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor


class BatchLoader:
    """Loads each batch into the tensors `current`.

    Args:
        arrays: Arrays whose first axis is the training rows.
        is_resident: Copy `arrays` to `device` once. Otherwise each batch is streamed from the host.
    """

    def __init__(
        self, arrays: Sequence[np.ndarray], batch_size: int, device: torch.device, is_resident: bool, seed: int
    ) -> None:
        self.arrays = [np.require(array, requirements=["C", "W"]) for array in arrays]
        self._sources = [torch.from_numpy(array).to(device if is_resident else "cpu") for array in self.arrays]
        self.batch_size = min(batch_size, len(arrays[0]))
        self.current = [source.new_empty(self.batch_size, *source.shape[1:], device=device) for source in self._sources]
        self.host_arrays = [batch.numpy() for batch in self.current if batch.is_cpu]  # views of `current`
        self.shuffle(seed)

    def shuffle(self, seed: int) -> None:
        """Restart the row order. It depends only on `seed`, so that several processes agree on it."""
        self._batch_indices = _iterate_batch_indices(
            self._sources[0], self.batch_size, torch.Generator().manual_seed(seed)
        )

    def load_next_batch(self) -> None:
        indices = next(self._batch_indices)
        for source, batch in zip(self._sources, self.current, strict=True):
            if source.device == batch.device:
                torch.index_select(source, 0, indices, out=batch)
            else:
                batch.copy_(source[indices].pin_memory(), non_blocking=True)


def _iterate_batch_indices(rows: Tensor, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        order = torch.randperm(len(rows), generator=generator).to(rows.device, non_blocking=rows.is_cuda)
        yield from order[: len(rows) - len(rows) % batch_size].split(batch_size)
