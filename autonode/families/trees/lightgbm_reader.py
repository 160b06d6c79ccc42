"""Read LightGBM's text model into a `Forest`, which predicts faster and without importing LightGBM."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.families.trees.forest import Forest

_CATEGORICAL, _DEFAULT_LEFT, _MISSING_SHIFT, _MISSING_IS_NAN = 1, 2, 2, 2  # the bit fields of `decision_type`


def read_forest(text: bytes, output_count: int) -> tuple[Forest, np.ndarray]:
    """Return the forest and each tree's leaf count."""
    lines = defaultdict(list)
    for key, _, value_text in (line.partition(b"=") for line in text.split(b"\n")):
        if value_text:
            lines[key].append(value_text)

    def read_field(name: str, dtype: type) -> np.ndarray:
        """Return the values of the field `name`, concatenated over the trees."""
        tokens = pc.ascii_split_whitespace(pa.array(lines[name.encode()], pa.large_string())).flatten()
        return tokens.cast(pa.from_numpy_dtype(dtype)).to_numpy()

    leaf_counts, set_counts = read_field("num_leaves", np.int64), read_field("num_cat", np.int64)
    tree_indices = np.repeat(np.arange(len(leaf_counts)), leaf_counts - 1)  # of each node
    leaf_offsets = leaf_counts.cumsum() - leaf_counts
    node_offsets = leaf_offsets - np.arange(len(leaf_counts))
    children = np.stack([read_field("left_child", np.int64), read_field("right_child", np.int64)], 1)
    children += np.where(children < 0, -leaf_offsets[tree_indices, None], node_offsets[tree_indices, None])
    roots = np.stack(
        [np.where(leaf_counts > 1, node_offsets, ~leaf_offsets), np.arange(len(leaf_counts)) % output_count], 1
    )

    decision_types, thresholds = read_field("decision_type", np.int64), read_field("threshold", np.float64)
    # If a feature had no missing value in training, LightGBM treats NaN as zero.
    missing_left = np.where(
        decision_types >> _MISSING_SHIFT == _MISSING_IS_NAN, decision_types & _DEFAULT_LEFT > 0, thresholds >= 0
    )
    masks, categorical = np.zeros(len(tree_indices), np.uint64), np.flatnonzero(decision_types & _CATEGORICAL)
    if len(categorical):  # a categorical node's threshold is the index of its category set within its tree
        set_indices = (set_counts.cumsum() - set_counts)[tree_indices[categorical]] + thresholds[categorical].astype(
            np.int64
        )
        set_masks = _read_category_masks(read_field("cat_boundaries", np.int64), read_field("cat_threshold", np.uint64))
        masks[categorical] = set_masks[set_indices]
    values = read_field("leaf_value", np.float64)[:, None]
    features = read_field("split_feature", np.int64)
    return Forest.build(roots, features, thresholds, missing_left, children, values, output_count, masks), leaf_counts


def _read_category_masks(boundaries: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Return a 64-bit mask for each category set, from one or two 32-bit words. `boundaries` restart in each tree."""
    lengths = np.diff(boundaries)[boundaries[1:] > 0]
    starts = lengths.cumsum() - lengths
    return words[starts] | np.where(lengths > 1, words[starts + lengths - 1] << np.uint64(32), np.uint64(0))
