"""Predict a batch with small trees by applying each tree's splits in order, which is faster than traversal.

Each row holds its current leaf index. Split `i` of a tree moves the rows of one leaf that go right to the new leaf
`i + 1`. With values binned to bytes, one SIMD instruction does that for 32 rows.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from autonode.families.trees.forest import Forest, RawPredictor, predict_in_threads
from autonode.families.trees.forest import warm_up as warm_up_forest
from autonode.support.jit import jit_kernel

Array = np.ndarray
_BLOCK_ROWS = 1024
_MIN_ROWS, _MAX_MEAN_LEAVES = 100, 400  # with fewer rows or more leaves, traversal is faster


def make_raw_predictor(forest: Forest, leaf_counts: Array, threads: int) -> RawPredictor:
    """Return a function that predicts each batch with `forest` or its `BinnedForest`, whichever is faster.

    `leaf_counts` holds each tree's leaf count. The `BinnedForest` is built on first use.
    """
    get_binned_forest = cache(lambda: BinnedForest.from_forest(forest, leaf_counts))
    has_small_trees = leaf_counts.mean() <= _MAX_MEAN_LEAVES

    def predict_raw(inputs: Array) -> Array:
        predictor = get_binned_forest() if has_small_trees and len(inputs) >= _MIN_ROWS else forest
        return predict_in_threads(predictor.predict_raw, inputs, threads)

    return predict_raw


@dataclass(frozen=True)
class BinnedForest:
    """A `Forest` over binned keys. Its nodes must be stored tree by tree, each before its children.

    A plane is one small integer for each row. A numeric key has one plane of bin indices. A categorical key has eight
    planes, each a one-hot bit mask of eight codes.
    """

    forest: Forest
    leaf_offsets: Array  # (tree_count + 1,)
    splits: Array  # (node_count, 3) int32: plane index, last bin that goes left, index of the leaf that is split
    bin_edges: list[Array]  # for each key
    values: Array  # (leaf_count,) in the order of this class's leaf indices
    plane_offsets: Array  # (key_count + 1,)
    dtype: type

    @classmethod
    def from_forest(cls, forest: Forest, leaf_counts: Array) -> "BinnedForest":
        keys, max_left_keys, leftmost, right = forest.nodes.T.copy()
        for descendants in (leftmost, right):  # replace each child by its leftmost leaf
            while len(internal := np.flatnonzero(descendants >= 0)):
                descendants[internal] = leftmost[descendants[internal]]
        leaf_offsets = np.append(0, leaf_counts.cumsum())
        leaf_indices = np.zeros(leaf_offsets[-1], np.int64)  # a split's left child keeps the leaf index
        node_offsets = leaf_offsets[:-1] - np.arange(len(leaf_counts))
        leaf_indices[~right] = 1 + np.arange(len(right)) - np.repeat(node_offsets, leaf_counts - 1)
        values = np.empty(len(leaf_indices), np.float32)
        values[np.repeat(leaf_offsets[:-1], leaf_counts) + leaf_indices] = forest.values[:, 0]
        packed_pairs = keys.astype(np.int64) << 32 | max_left_keys.astype(np.int64) + 2**31
        pairs, ranks = np.unique(packed_pairs, return_inverse=True)
        edge_offsets = np.searchsorted(pairs >> 32, np.arange(len(forest.key_sources) + 1))
        plane_offsets = np.append(0, np.where(forest.key_sources % 3 == 2, 8, 1).cumsum())
        splits = [plane_offsets[keys], ranks - edge_offsets[keys], leaf_indices[~leftmost]]
        bin_edges = np.split(((pairs & 0xFFFFFFFF) - 2**31).astype(np.int32), edge_offsets[1:-1])
        max_index = max(leaf_counts.max() - 1, *map(len, bin_edges))
        dtype = np.min_scalar_type(max_index).type
        return cls(forest, leaf_offsets, np.stack(splits, 1).astype(np.int32), bin_edges, values, plane_offsets, dtype)

    def predict_raw(self, inputs: Array) -> Array:
        """Return the same result as `Forest.predict_raw`."""
        forest = self.forest
        planes: Array = np.empty((self.plane_offsets[-1], len(inputs)), self.dtype)
        for index, keys in enumerate(forest.compute_keys(inputs).T):
            first_plane = self.plane_offsets[index]
            if forest.key_sources[index] % 3 == 2:
                planes[first_plane : first_plane + 8] = (keys >> 3 == np.arange(8)[:, None]) << (keys & 7)
            else:
                planes[first_plane] = np.searchsorted(self.bin_edges[index], keys)
        totals = np.zeros((forest.output_count, len(inputs)))
        _accumulate_leaf_values(planes, self.leaf_offsets, self.splits, forest.masks, self.values, totals)
        return totals.T.astype(np.float32, order="C")


def warm_up() -> None:
    """Load the kernels or, the first time on a machine, compile them."""
    BinnedForest.from_forest(warm_up_forest(), np.array([2])).predict_raw(np.zeros((1, 1), np.float32))


@jit_kernel()
def _accumulate_leaf_values(
    planes: Array, leaf_offsets: Array, splits: Array, masks: Array, values: Array, totals: Array
) -> None:
    row_leaves, matches = np.empty(_BLOCK_ROWS, planes.dtype), np.empty(_BLOCK_ROWS, planes.dtype)
    index_type = planes.dtype.type  # or Numba would widen the comparisons to 64 bits
    for start in range(0, planes.shape[1], _BLOCK_ROWS):
        row_count = np.uintp(min(_BLOCK_ROWS, planes.shape[1] - start))
        offset = np.uintp(start)
        for tree in range(len(leaf_offsets) - 1):
            for row in range(row_count):
                row_leaves[row] = 0
            for leaf_index in range(1, leaf_offsets[tree + 1] - leaf_offsets[tree]):
                node = leaf_offsets[tree] - tree + leaf_index - 1
                plane, last_left_bin = np.uintp(splits[node, 0]), index_type(splits[node, 1])
                old_leaf, new_leaf, mask = index_type(splits[node, 2]), index_type(leaf_index), masks[node]
                if not mask:
                    for row in range(row_count):
                        leaf = row_leaves[row]
                        moves_right = (leaf == old_leaf) & (planes[plane, offset + row] > last_left_bin)
                        row_leaves[row] = new_leaf if moves_right else leaf
                    continue
                for row in range(row_count):
                    matches[row] = 0
                while mask:
                    codes = index_type(mask & np.uint64(255))
                    for row in range(row_count):
                        matches[row] |= planes[plane, offset + row] & codes
                    plane, mask = plane + np.uintp(1), mask >> np.uint64(8)
                for row in range(row_count):
                    leaf = row_leaves[row]
                    row_leaves[row] = new_leaf if (leaf == old_leaf) & (matches[row] == 0) else leaf
            first_leaf, output = np.uintp(leaf_offsets[tree]), np.uintp(tree % len(totals))
            for row in range(row_count):
                totals[output, offset + row] += values[first_leaf + np.uintp(row_leaves[row])]
