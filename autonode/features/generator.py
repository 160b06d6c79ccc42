"""Fit `GeneratedFeatures` to the training rows of one fit."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from autonode.data.table import LabeledTable, Labels, Table
from autonode.data.task import Task
from autonode.features.expression_search import rank_expressions
from autonode.features.generated import HASH_MODULUS, GeneratedFeatures
from autonode.features.key_hashing import Key, KeyHasher, get_multiplier
from autonode.features.key_search import rank_keys
from autonode.features.residuals import compute_residuals
from autonode.features.target_encoding import InnerFolds, compute_signals

Array = np.ndarray
_MAX_SIGNAL_COUNT = 3
_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT = 24_000, 3_000_000  # of the rows on which candidates are scored
_PRIOR_ROW_COUNT = 1.0
_MAX_FLOAT16 = 6e4


class FeatureGenerator:
    """Rank the candidate features on `train` once, and build any number of the best.

    The result depends on the rows alone, so the trials of one fold share it.
    """

    def __init__(self, train: LabeledTable, task: Task, threads: int) -> None:
        self._train = train
        self._signals = compute_signals(train.labels, task, _MAX_SIGNAL_COUNT)
        sample_row_count = min(_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT // train.table.width, len(train))
        # Whole groups, whose ids are shuffled.
        rows = np.sort(np.argsort(train.labels.group_ids, kind="stable")[:sample_row_count])
        self._sample = train.take(rows)
        self._residuals = compute_residuals(self._sample, self._signals[:, rows], task, threads)

    def build_features(self, expression_count: int, key_count: int) -> tuple[GeneratedFeatures, Table]:
        """Return the features, and the training table with them. No row's statistics include its own label or group.

        Args:
            expression_count: The maximum number of arithmetic features.
            key_count: The maximum number of keys for one signal. With several classes there are fewer, wider keys.
        """
        expressions = self._expressions[:expression_count] if expression_count else np.empty((0, 3), np.int64)
        keys = self._keys[: -(-2 * key_count // (1 + len(self._signals)))] if key_count else []
        hasher = KeyHasher(self._train.table)
        hashes, statistics, out_of_fold = self._encode_keys(keys, hasher)
        components = sorted(set().union(*keys))
        edges = [hasher.compute_edges(component) for component in components]
        features = GeneratedFeatures(
            expressions=expressions,
            component_columns=np.array([component.column for component in components], np.int64),
            edge_offsets=np.cumsum([0, *map(len, edges)]),
            edges=np.concatenate([np.empty(0, np.float32), *edges]),
            multipliers=np.array([*map(get_multiplier, components)], np.int64),
            key_offsets=np.cumsum([0, *map(len, keys)]),
            key_components=np.array([components.index(each) for key in keys for each in sorted(key)], np.int64),
            entry_offsets=np.cumsum([0, *map(len, hashes)]),
            hashes=np.concatenate([np.empty(0, np.int32), *hashes]),
            statistics=np.concatenate(statistics) if keys else np.empty((0, 1), np.float16),
        )
        offsets = np.zeros(1, np.int64)
        no_keys = replace(
            features,
            component_columns=offsets[:0],
            key_offsets=offsets,
            entry_offsets=offsets,
            hashes=features.hashes[:0],
            statistics=features.statistics[:0],
        )
        table = no_keys.transform(self._train.table)
        return features, replace(table, numbers=np.hstack([table.numbers, *out_of_fold], dtype=np.float32))

    @cached_property
    def _expressions(self) -> Array:
        return rank_expressions(self._sample.table.numbers, self._residuals)

    @cached_property
    def _keys(self) -> list[Key]:
        folds = InnerFolds.from_groups_and_times(self._sample.labels)
        return rank_keys(KeyHasher(self._sample.table), self._residuals, folds)

    def _encode_keys(self, keys: list[Key], hasher: KeyHasher) -> tuple[list[Array], list[Array], list[Array]]:
        """Return each key's distinct hashes, their statistics, and the training rows' out-of-fold statistics."""
        labels = self._train.labels
        weights = np.ones(len(labels)) if labels.weights is None else labels.weights / labels.weights.mean()
        centered = self._signals - np.average(self._signals, 1, weights)[:, None]
        values, folds = np.vstack([weights, centered * weights]), InnerFolds.from_groups_and_times(labels)
        has_frequency = labels.times is None  # in a time split it would grow with the history
        hashes, statistics, out_of_fold = [], [], []
        for key in keys:
            distinct, levels = np.unique(hasher.compute_hashes(key) % HASH_MODULUS, return_inverse=True)
            totals, sums = folds.compute_sums(levels, len(distinct), values)
            hashes.append(distinct.astype(np.int32))
            statistics.append(_compute_statistics(totals, 1 if has_frequency else None))
            out_of_fold.append(_compute_statistics(sums, folds.count_scale if has_frequency else None))
        return hashes, statistics, out_of_fold


def _compute_statistics(sums: Array, count_scale: float | None) -> Array:
    """From sums of weights and signals, shape (1 + signal_count, n), to `GeneratedFeatures.statistics`."""
    counts = sums[:1].clip(0)
    # Rounded, because the small differences between the inner folds' counts would only reveal a row's fold.
    frequencies = [] if count_scale is None else [np.log1p(counts * count_scale).round(1)]
    statistics = np.vstack([sums[1:] / (counts + _PRIOR_ROW_COUNT), *frequencies])
    return statistics.T.clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype(np.float16)


@cache
def warm_up() -> None:
    """Import LightGBM, and load or compile the kernels."""
    numbers = np.arange(16, dtype=np.float32).reshape(8, 2)
    rows = LabeledTable(Table(numbers, np.empty((8, 0), np.int32), ()), Labels(np.arange(8.0), None, np.arange(8)))
    FeatureGenerator(rows, Task("target", "regression", [], "double"), 1).build_features(1, 0)
