"""Compute and cache a layer's selectors on the CPU, as a sparse matrix."""

from typing import Any, NamedTuple

import numpy as np

from autonode.node.kernels.cpu import entmax
from autonode.node.kernels.cpu.launcher import launch


class SparseMatrix(NamedTuple):
    """A matrix in the format that `sparse_matmul.py` describes. A saved matrix has one column block."""

    starts: np.ndarray  # (segments + 1,) int64
    columns: np.ndarray  # (entries,) uint32
    weights: np.ndarray  # (entries,)


def create_entmax_thresholds(logits: np.ndarray) -> np.ndarray:
    """Return a placeholder threshold for each selector, to be solved without a warm start."""
    return np.full(logits.shape[0] * logits.shape[1], -np.inf, np.float32)


def compute_selectors(
    logits: np.ndarray, thread_count: int, thresholds: np.ndarray | None = None, use_blocks: bool = True
) -> SparseMatrix:
    """Apply 1.5-entmax to `logits`, shape (trees, depth, inputs).

    Args:
        thresholds: Entmax thresholds, updated in place. Those of the previous step save most Newton iterations.
        use_blocks: Divide the columns into cache-sized blocks.
    """
    thresholds = create_entmax_thresholds(logits) if thresholds is None else thresholds
    logits = logits.reshape(len(thresholds), -1)
    masks = np.zeros((len(thresholds), -(-logits.shape[1] // entmax.WORD_BITS)), np.uint64)
    launch(entmax.find_thresholds, thread_count, logits, thresholds, masks)
    block_words, *matrix = entmax.allocate_matrix(masks, use_blocks)
    launch(entmax.fill_weights, thread_count, logits, thresholds, masks, block_words, *matrix)
    return SparseMatrix(*matrix)


class SelectorCache:
    """Each layer's selectors, cached until its logits change.

    Changes are detected by checksum, because torch's version counter misses writes through `.data` or NumPy.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, SparseMatrix]] = {}

    def get(self, layer_index: int, logits: np.ndarray, thread_count: int) -> SparseMatrix:
        sums = np.zeros(thread_count, np.uint64)
        launch(entmax.compute_checksum, thread_count, logits.reshape(-1).view(np.uint32), sums)
        key = logits.shape, sums.tobytes()
        if (entry := self._entries.get(layer_index)) is None or entry[0] != key:
            entry = self._entries[layer_index] = key, compute_selectors(logits, thread_count)
        return entry[1]
