"""Read XGBoost's UBJSON model into a `Forest`, which predicts faster and without importing XGBoost."""

import re

import numpy as np

from autonode.families.trees.forest import Forest

_UBJSON_DTYPES = {b"U": ">u1", b"i": ">i1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4"}


def read_forest(model: bytes, output_count: int) -> tuple[Forest, np.ndarray]:
    """Return the forest and each tree's leaf count."""

    def read_tree_arrays(name: str) -> list[np.ndarray]:
        """Return each tree's array `name`. In UBJSON a key follows its length, and an array its type and count."""
        matches = re.finditer(re.escape(bytes([len(name)]) + name.encode()) + rb"\[\$(.)#L(.{8})", model, re.DOTALL)
        return [
            np.frombuffer(model, _UBJSON_DTYPES[match[1]], int.from_bytes(match[2]), match.end()) for match in matches
        ]

    def read_field(name: str, dtype: type = np.int64) -> np.ndarray:
        return np.concatenate(read_tree_arrays(name)).astype(dtype)

    node_counts = np.array([len(array) for array in read_tree_arrays("left_children")])
    node_offsets = node_counts.cumsum() - node_counts
    children = np.stack([read_field("left_children"), read_field("right_children")], 1)
    is_split, conditions = children[:, 0] >= 0, read_field("split_conditions", np.float32)
    references = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
    children = references[(children + np.repeat(node_offsets, node_counts)[:, None])[is_split]]

    masks = np.zeros(len(is_split), np.uint64)
    categorical = np.flatnonzero(read_field("split_type"))
    np.bitwise_or.at(
        masks, np.repeat(categorical, read_field("categories_sizes")), 1 << read_field("categories", np.uint64)
    )
    masks = masks[is_split]
    children[masks > 0] = children[masks > 0, ::-1]  # XGBoost sends the listed categories to the right

    roots = np.stack([references[node_offsets], np.arange(len(node_counts)) % output_count], 1)
    thresholds = np.nextafter(conditions[is_split], -np.inf)  # XGBoost's comparison is `<`, and `Forest`'s is `<=`
    features, missing_left = (read_field(name)[is_split] for name in ("split_indices", "default_left"))
    values = conditions[~is_split, None]  # a leaf's split condition holds its value
    forest = Forest.build(roots, features, thresholds, missing_left, children, values, output_count, masks)
    return forest, node_counts // 2 + 1
