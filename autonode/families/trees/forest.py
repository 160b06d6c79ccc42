"""Predict with a forest of decision trees that is stored as plain arrays.

LightGBM and scikit-learn traverse one tree for one row, and stall on each mispredicted branch. Here a block of rows
traverses a tree together, one level at a time, with no data-dependent branch.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from autonode.support.jit import jit_kernel

Array = np.ndarray
RawPredictor = Callable[[Array], Array]  # maps (row_count, feature_count) to raw outputs (row_count, output_count)
_MIN_KEY = np.iinfo(np.int32).min
_MIN_THREADED_ROWS = 512


@dataclass(frozen=True)
class Forest:
    """Trees whose splits compare order-preserving int32 keys of the features.

    A root or a child is a node index or, for a leaf, the bitwise complement of a row index in `values`.
    """

    roots: Array  # (tree_count, 2) int32: the root, and the index of the first output that the tree adds to
    nodes: Array  # (node_count, 4) int32: key index, largest key that goes left, left child, right child
    masks: Array  # (node_count,) uint64: bit mask of the category codes that go left
    values: Array  # (leaf_count, outputs per tree) float32
    key_sources: Array  # (key_count,) int32: see `_fill_keys`
    output_count: int

    @classmethod
    def build(
        cls, roots: Array, features: Array, thresholds: Array, missing_left: Array, children: Array, values: Array,
        output_count: int, masks: Array | None = None,
    ) -> "Forest":  # fmt: skip
        """Build a forest from arrays with one entry for each split.

        Args:
            features: Feature indices.
            thresholds: A value goes left if it is at most the threshold.
            missing_left: Whether NaN goes left.
            children: Left and right children, shape (node_count, 2).
            masks: If nonzero, the split is on category codes below 64, and its threshold is ignored.
        """
        masks = np.zeros(len(features), np.uint64) if masks is None else masks
        node_sources = 3 * features + np.where(masks > 0, 2, missing_left)
        is_used = np.bincount(node_sources) > 0
        bits = (round_down_to_float32(thresholds) + np.float32(0)).view(np.int32)
        max_left_keys = np.where(masks > 0, _MIN_KEY, bits ^ (bits >> 31 & 0x7FFFFFFF))
        nodes = np.column_stack([(is_used.cumsum() - 1)[node_sources], max_left_keys, children]).astype(np.int32)
        sources = np.flatnonzero(is_used).astype(np.int32)
        return cls(roots.astype(np.int32), nodes, masks, values.astype(np.float32), sources, output_count)

    def compute_keys(self, inputs: Array) -> Array:
        """Convert float32 `inputs`, shape (row_count, feature_count), to int32 keys, shape (row_count, key_count)."""
        keys = np.empty((len(inputs), len(self.key_sources)), np.int32)
        _fill_keys(np.require(inputs, np.float32, ["C", "W"]), self.key_sources, keys)
        return keys

    def predict_raw(self, inputs: Array) -> Array:
        """Return the sum of the trees, shape (row_count, output_count), for (row_count, feature_count) `inputs`."""
        totals = np.zeros((len(inputs), self.output_count))
        # Larger trees get larger row blocks, so that their nodes are reused while they are in the CPU cache.
        block_size = min(max(len(self.nodes) // len(self.roots), 256), 4096)
        keys = self.compute_keys(inputs)
        _accumulate_leaf_values(keys, self.roots, self.nodes, self.masks, self.values, block_size, totals)
        return totals.astype(np.float32)


def predict_in_threads(predict_raw: RawPredictor, inputs: Array, threads: int) -> Array:
    """Apply `predict_raw` to one chunk of rows in each thread, unless `inputs` has too few rows."""
    if threads == 1 or len(inputs) < _MIN_THREADED_ROWS:
        return predict_raw(inputs)
    with ThreadPoolExecutor(threads) as executor:
        return np.concatenate(list(executor.map(predict_raw, np.array_split(inputs, threads))))


def round_down_to_float32(thresholds: Array) -> Array:
    """Round toward negative infinity, which preserves `value <= threshold` for every float32 value."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)


@cache
def warm_up() -> Forest:
    """Load the kernels or, the first time on a machine, compile them."""
    zero = np.zeros(1, np.int64)
    stump = Forest.build(np.array([[0, 0]]), zero, zero, zero, np.array([[-1, -2]]), np.zeros((2, 1)), 1)
    stump.predict_raw(np.zeros((1, 1), np.float32))
    return stump


@jit_kernel()
def _fill_keys(inputs: Array, sources: Array, keys: Array) -> None:
    """Fill `keys` with integers that sort as the values do.

    A source is 3 × the feature index, plus 0 if NaN goes right, 1 if NaN goes left, or 2 for a category code.
    """
    for row in range(len(inputs)):
        for key in range(len(sources)):
            value, kind = inputs[row, sources[key] // 3], sources[key] % 3
            bits = np.float32(value + np.float32(0)).view(np.int32)  # the sum turns -0 into 0
            if value != value:
                keys[row, key] = _MIN_KEY + 1 if kind == 1 else -(_MIN_KEY + 1)
            else:
                keys[row, key] = np.int32(value) if kind == 2 else bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit_kernel()
def _accumulate_leaf_values(
    keys: Array, roots: Array, nodes: Array, masks: Array, values: Array, block_size: int, totals: Array
) -> None:
    positions, active_rows = np.empty(block_size, np.int32), np.empty(block_size, np.uint32)
    for start in range(0, len(keys), block_size):
        row_count = min(block_size, len(keys) - start)
        for tree in range(len(roots)):
            root, first_output = roots[tree, 0], roots[tree, 1]
            for row in range(row_count):
                positions[row], active_rows[row] = root, row
            active_count = np.uintp(row_count if root >= 0 else 0)
            while active_count:
                remaining_count = np.uintp(0)  # rows that have not reached a leaf
                for index in range(active_count):
                    active_row = active_rows[index]
                    node = np.uint32(positions[active_row])
                    key = keys[np.uintp(start + active_row), np.uint32(nodes[node, 0])]
                    goes_left = np.uint64(key <= nodes[node, 1]) | (masks[node] >> np.uint64(key & 63) & np.uint64(1))
                    child = nodes[node, np.uint64(3) - goes_left]
                    positions[active_row], active_rows[remaining_count] = child, active_row
                    remaining_count += np.uintp(child >= 0)
                active_count = remaining_count
            if values.shape[1] == 1:
                for row in range(row_count):
                    totals[np.uintp(start + row), np.uint32(first_output)] += values[np.uint32(~positions[row]), 0]
            else:
                for row in range(row_count):
                    for output in range(values.shape[1]):
                        totals[np.uintp(start + row), output] += values[np.uint32(~positions[row]), output]
