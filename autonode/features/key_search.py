"""Select sets of columns whose rows share their residuals: entities, duplicates, and cells of a grid."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from autonode.features.key_hashing import Key, KeyHasher
from autonode.features.residuals import Residuals, list_pairs_by_rank
from autonode.features.target_encoding import InnerFolds

Array = np.ndarray
_EXACT_BIN_COUNT = 2048  # keeps most columns' values apart
_PAIR_BIN_COUNTS, _REFINED_BIN_COUNTS = (_EXACT_BIN_COUNT, 32), (192, 96, 64, 48, 20, 10)
_PREFIX_LENGTHS, _PREFIX_BIN_COUNTS = (3, 4, 6, 8, 12, 40), (_EXACT_BIN_COUNT, 10, 4)
_SINGLE_COLUMN_COUNT, _PAIRED_COLUMN_COUNT, _EXTENSION_COLUMN_COUNT = 24, 8, 12
_BEAM_WIDTH, _BEAM_DEPTH, _EXTENSION_BIN_COUNT = 4, 3, 8
_PRIOR_ROW_COUNT = 3
_MIN_GAIN = 5.0  # in units of chi-squared
_MAX_SELECTED_COUNT = 24
_SHRINKAGE = 0.5
_RANDOM_KEY_COUNT, _RANDOM_KEY_LENGTHS = 40, (3, 7)
_MAX_UNIQUE_ROW_FRACTION, _MIN_LEVEL_COUNT = 0.9, 6


def rank_keys(hasher: KeyHasher, residuals: Residuals, folds: InnerFolds) -> list[Key]:
    """Return the keys that explain the residuals, and then combinations of the most important columns.

    The latter are too weak to detect singly, but many of them together help where categories interact.
    """
    scorer = _KeyScorer(hasher, residuals, folds)
    _score_candidates(scorer, hasher, residuals.ranked_columns)
    keys, partitions = scorer.pick_greedily(), set()
    for columns in _iterate_column_sets(residuals.ranked_columns):
        key = hasher.create_key(columns, _EXACT_BIN_COUNT)
        counts = np.bincount(pd.factorize(hasher.compute_hashes(key))[0])
        is_shared = (counts == 1).sum() <= _MAX_UNIQUE_ROW_FRACTION * counts.sum()
        partition = len(counts), int(counts @ counts)  # equal for keys that group the rows alike
        if is_shared and len(counts) >= _MIN_LEVEL_COUNT and key not in keys and partition not in partitions:
            keys.append(key)
        partitions.add(partition)
    return keys


class _KeyScorer:
    """Score a key by how well the other folds' rows of each level predict a row's residual."""

    def __init__(self, hasher: KeyHasher, residuals: Residuals, folds: InnerFolds) -> None:
        self._hasher, self._folds = hasher, folds
        self._values = np.vstack([residuals.hessians, residuals.gradients])
        self._hessians, self._gradients = residuals.hessians.astype(np.float32), residuals.gradients.astype(np.float32)
        self._scored_keys: set[Key] = set()
        # Out-of-fold Newton steps, shape (signal_count, row_count), with their squared norms.
        self._effects: dict[Key, tuple[Array, float]] = {}

    def score_keys(self, keys: Iterable[Key]) -> list[Key]:
        """Score those of `keys` that are new, and return the useful ones from the best down."""
        gains = {}
        for key in keys:
            if key in self._scored_keys:
                continue
            self._scored_keys.add(key)
            levels, distinct = pd.factorize(self._hasher.compute_hashes(key))
            sums = self._folds.compute_sums(levels, len(distinct), self._values)[1].astype(np.float32)
            effect = sums[1:] / (sums[0] + _PRIOR_ROW_COUNT * self._hessians.mean())
            self._effects[key] = effect, float(np.vdot(effect * self._hessians, effect)) + 1e-9
            if (gain := self._compute_gain(key)) >= _MIN_GAIN:
                gains[key] = gain
            else:
                del self._effects[key]
        return sorted(gains, key=gains.__getitem__, reverse=True)

    def pick_greedily(self) -> list[Key]:
        """Subtract part of each pick's effect from the residuals, so that the next pick adds something new."""
        picked: list[Key] = []
        while self._effects and len(picked) < _MAX_SELECTED_COUNT:
            if self._compute_gain(best := max(self._effects, key=self._compute_gain)) < _MIN_GAIN:
                break
            effect, norm = self._effects.pop(best)
            self._gradients -= _SHRINKAGE * np.vdot(effect, self._gradients) / norm * self._hessians * effect
            picked.append(best)
        return picked

    def _compute_gain(self, key: Key) -> float:
        effect, norm = self._effects[key]
        return max(float(np.vdot(effect, self._gradients)), 0) ** 2 / norm


def _score_candidates(scorer: _KeyScorer, hasher: KeyHasher, ranked_columns: list[int]) -> None:
    """Score single numbers, the top columns together, and pairs. Grow the best pairs by beam search."""

    def score_sets(column_sets: Iterable[Iterable[int]], bin_counts: Iterable[int]) -> list[Key]:
        return scorer.score_keys(itertools.starmap(hasher.create_key, itertools.product(column_sets, bin_counts)))

    score_sets([[column] for column in ranked_columns[:_SINGLE_COLUMN_COUNT] if column >= 0], [_EXACT_BIN_COUNT])
    score_sets([ranked_columns[:length] for length in _PREFIX_LENGTHS], _PREFIX_BIN_COUNTS)
    beam = score_sets(list_pairs_by_rank(ranked_columns[:_PAIRED_COLUMN_COUNT]), _PAIR_BIN_COUNTS)[:_BEAM_WIDTH]
    score_sets([[component.column for component in key] for key in beam], _REFINED_BIN_COUNTS)
    for _ in range(_BEAM_DEPTH):
        beam = scorer.score_keys(
            key | hasher.create_key([column], _EXTENSION_BIN_COUNT)
            for key, column in itertools.product(beam, ranked_columns[:_EXTENSION_COLUMN_COUNT])
            if all(component.column != column for component in key)
        )[:_BEAM_WIDTH]


def _iterate_column_sets(ranked_columns: list[int]) -> Iterator[Iterable[int]]:
    """Interleave pairs of categories, pairs of any columns, single numbers and random larger sets."""
    rng, top_columns = np.random.default_rng(0), ranked_columns[:_EXTENSION_COLUMN_COUNT]
    sources = itertools.zip_longest(
        list_pairs_by_rank([column for column in ranked_columns if column < 0][:_PAIRED_COLUMN_COUNT]),
        list_pairs_by_rank(ranked_columns[:6]),
        [[column] for column in ranked_columns if column >= 0][:_PAIRED_COLUMN_COUNT],
        [rng.permutation(top_columns)[: rng.integers(*_RANDOM_KEY_LENGTHS)].tolist() for _ in range(_RANDOM_KEY_COUNT)],
    )
    return filter(None, itertools.chain.from_iterable(sources))
