"""The extremely randomized trees family. It is seldom the best alone, but it is cheap and diversifies an ensemble.

scikit-learn grows the trees. They are saved as plain arrays, because scikit-learn's only format is pickle.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np

from autonode.data.table import Table
from autonode.data.task import Task
from autonode.families.base import Files, FitContext, FoldData, Params, Predict, deserialize_arrays, serialize_arrays
from autonode.families.boosting import is_low_cardinality
from autonode.families.trees import forest
from autonode.features.category_statistics import CategoryStatistics
from autonode.support import mixtures

# These bound the model's size. A classifier's trees stop earlier, at pure leaves.
_MAX_CLASSIFIER_LEAVES, _MAX_REGRESSOR_LEAVES = 24_000, 8_000
_MIN_ROWS_FOR_VARIANCE = 20
_VALIDATION_INTERVAL = 10  # trees
_STOPPING_TREES = 60  # trees without improvement before early stopping
Arrays = dict[str, np.ndarray]


def warm_up() -> None:
    import_module("sklearn.tree")
    forest.warm_up()


def fit(data: FoldData, params: Params, context: FitContext) -> Files:
    from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

    train, valid = data.train, data.valid
    task, early_stopping, labels = context.task, context.early_stopping, train.labels

    def encode_features() -> tuple[CategoryStatistics, np.ndarray, np.ndarray]:
        categories, statistics = CategoryStatistics.fit(train, task, cardinality_threshold=0)
        # Out-of-fold statistics give one level several values, and random splits between those separate similar rows.
        is_low_cardinality_column = np.repeat(
            [*map(is_low_cardinality, valid.cardinalities)], categories.statistics.shape[1]
        )
        statistics = np.where(is_low_cardinality_column, categories.transform(train.table), statistics)
        train_inputs = np.asfortranarray(_build_matrix(train.table, statistics))
        return categories, train_inputs, _build_matrix(valid, categories.transform(valid))

    categories, train_inputs, valid_inputs = data.prepare_once("features", encode_features)
    uses_regressor = task.is_regression or labels.probabilities is not None
    tree_class = ExtraTreeRegressor if uses_regressor else ExtraTreeClassifier
    min_leaf_rows = math.ceil(len(train) / (_MAX_REGRESSOR_LEAVES if uses_regressor else _MAX_CLASSIFIER_LEAVES))
    tree_params = {
        "max_features": params["max_features"],
        "min_samples_leaf": max(params["min_samples_leaf"], min_leaf_rows),
        "min_samples_split": _MIN_ROWS_FOR_VARIANCE if task.has_distribution else 2,
    }

    def grow_tree(index: int) -> Arrays:
        seed = (context.seed + 7919 * index) % 2**31
        tree = tree_class(**tree_params, random_state=seed)
        target = labels.sample_targets(seed) if labels.probabilities is None else labels.probabilities
        return _to_arrays(tree.fit(train_inputs, target, labels.weights), task)

    trees: list[Arrays] = []
    totals: Any = 0
    with ThreadPoolExecutor(context.threads) as executor:
        while (previous_count := len(trees)) < params["trees"]:
            trees += executor.map(
                grow_tree, range(previous_count, min(previous_count + context.threads, params["trees"]))
            )
            totals += _to_forest(_concatenate_trees(trees[previous_count:])).predict_raw(valid_inputs)
            passed_interval = len(trees) // _VALIDATION_INTERVAL > previous_count // _VALIDATION_INTERVAL
            if passed_interval or len(trees) == params["trees"] or early_stopping.is_past_deadline():
                predictions = _from_means(totals / len(trees), task)
                if not early_stopping.update(len(trees), predictions, _STOPPING_TREES):
                    break
    best_trees = _concatenate_trees(trees[: max(early_stopping.best_step, 1)])
    return {"model.safetensors": serialize_arrays(categories.to_arrays() | best_trees)}


def load(files: Files, task: Task, threads: int) -> Predict:
    arrays = deserialize_arrays(files["model.safetensors"])
    categories, trees = CategoryStatistics.from_arrays(arrays), _to_forest(arrays)

    def predict(table: Table) -> np.ndarray:
        totals = forest.predict_in_threads(
            trees.predict_raw, _build_matrix(table, categories.transform(table)), threads
        )
        return _from_means(totals / len(trees.roots), task)

    return predict


def _from_means(means: np.ndarray, task: Task) -> np.ndarray:
    """Convert mean leaf values to predictions. For a distribution, they are the target's mean and mean square."""
    if not task.has_distribution:
        return means
    variances = np.maximum(means[:, 1] - np.square(means[:, 0]), 1e-12)
    return mixtures.from_parameters(1, means[:, 0], np.log(variances) / 2)


def _build_matrix(table: Table, statistics: np.ndarray) -> np.ndarray:
    return np.concatenate([table.numbers, statistics], 1)


def _to_arrays(estimator: Any, task: Task) -> Arrays:
    """Convert a fitted tree to arrays of nodes in depth-first order, so that a left child follows its parent.

    `targets` holds a split's right child, relative to the split, or a leaf's row of `values`. `features` is -1
    at a leaf, and elsewhere twice the feature's index, plus one if missing values go left.
    """
    tree = estimator.tree_
    is_leaf = tree.children_left < 0
    targets = tree.children_right - np.arange(tree.node_count)
    if hasattr(estimator, "classes_"):  # most leaves are pure, and share their row
        values = np.zeros((is_leaf.sum(), len(task.classes)), np.float32)
        values[:, estimator.classes_] = tree.value[is_leaf, 0]
        rows, targets[is_leaf] = np.unique(values.view(f"V{values[0].nbytes}")[:, 0], return_inverse=True)
        values = rows.view(np.float32).reshape(len(rows), -1)
    else:
        values, targets[is_leaf] = tree.value[is_leaf, :, 0], np.arange(is_leaf.sum())
        if task.has_distribution:
            values = np.column_stack([values, np.square(values[:, 0]) + tree.impurity[is_leaf]])
    return {
        "features": np.where(is_leaf, -1, 2 * tree.feature + tree.missing_go_to_left).astype(np.int32),
        "thresholds": forest.round_down_to_float32(tree.threshold),
        "targets": targets.astype(np.int32),
        "values": values.astype(np.float32),
    }


def _concatenate_trees(trees: list[Arrays]) -> Arrays:
    """Concatenate the arrays of `trees`, adding `roots`, shape (tree_count, 2): each tree's node and value offsets."""
    sizes = np.array([(len(tree["features"]), len(tree["values"])) for tree in trees], np.int64)
    return {"roots": sizes.cumsum(0) - sizes} | {
        name: np.concatenate([tree[name] for tree in trees]) for name in trees[0]
    }


def _to_forest(arrays: Arrays) -> forest.Forest:
    features, targets, values = arrays["features"], arrays["targets"], arrays["values"]
    node_offsets, value_offsets = arrays["roots"].astype(np.int32).T
    is_split = features >= 0
    leaves = ~(targets + np.repeat(value_offsets, np.diff(node_offsets, append=len(features))))
    references, splits = np.where(is_split, is_split.cumsum(dtype=np.int32) - 1, leaves), np.flatnonzero(is_split)
    children = np.stack([references[splits + 1], references[splits + targets[splits]]], 1)
    roots = np.stack([references[node_offsets], np.zeros_like(node_offsets)], 1)
    features, thresholds = features[splits], arrays["thresholds"][splits]
    return forest.Forest.build(roots, features >> 1, thresholds, features & 1, children, values, values.shape[1])
