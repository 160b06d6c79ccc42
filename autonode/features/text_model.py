"""A linear model on the TF-IDF of hashed n-grams, whose outputs are features of every family."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from autonode.data.table import Table
from autonode.data.texts import Texts
from autonode.features.ngrams import extract_ngrams
from autonode.support.jit import jit_kernel
from autonode.support.serialization import Serializer

Array = np.ndarray
_BLOCK_BYTE_COUNT = 1 << 20  # of text; it bounds the memory of the n-grams


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The n-grams that have a weight. Any other has the index `len(hashes)`."""

    hashes: Array  # (ngram_count,) uint32, ascending

    def find_indices(self, hashes: Array) -> Array:
        indices = np.empty(len(hashes), np.int32)
        _fill_indices(self.hashes, self._bucket_offsets, hashes, indices)
        return indices

    @cached_property
    def _bucket_offsets(self) -> Array:
        bucket_count = 2 * len(self.hashes) + 1
        buckets = self.hashes.astype(np.int64) * bucket_count >> 32
        return np.append(0, np.bincount(buckets, minlength=bucket_count).cumsum()).astype(np.int32)


@dataclass(frozen=True, eq=False)
class TextModel:
    """Appends numbers to a `Table`: a regression's prediction, a binary task's logit, or log probabilities.

    A row's sum of `weights` over each `NgramMatrix` is divided by the Euclidean norm of its `idf` values.
    """

    hashes: Array  # see `Vocabulary`
    idf: Array  # (ngram_count + 1,) float16 inverse document frequencies; the last is that of any other n-gram
    weights: Array  # (ngram_count, width) float16, already multiplied by `idf`
    intercepts: Array  # (width,) float32

    @property
    def width(self) -> int:
        return len(self.intercepts)

    def transform(self, table: Table) -> Table:
        """Return `table` with the outputs after its own numbers. A table without `texts` counts as missing text."""
        texts = Texts.create_empty(len(table)) if table.texts is None else table.texts
        if (outputs := self._output_cache.get(texts)) is None:
            outputs = self._output_cache[texts] = self.predict(texts)
        return append_numbers(table, outputs)

    def predict(self, texts: Texts) -> Array:
        """Return the outputs, shape (row_count, width)."""
        outputs = np.tile(self.intercepts, (len(texts), 1))
        if texts.nbytes <= _BLOCK_BYTE_COUNT:
            self._add_scores(texts, outputs)
        else:
            boundaries = np.flatnonzero(np.diff(texts.count_bytes().cumsum() // _BLOCK_BYTE_COUNT)) + 1
            for start, end in pairwise([0, *boundaries, len(texts)]):
                self._add_scores(texts.take(slice(start, end)), outputs[start:end])
        return outputs if self.width == 1 else outputs - np.logaddexp.reduce(outputs, 1, keepdims=True)

    def _add_scores(self, texts: Texts, outputs: Array) -> None:
        for matrix in extract_ngrams(texts):
            indices = self._vocabulary.find_indices(matrix.hashes)
            term_sums = np.zeros((len(matrix.term_offsets) - 1, self.width + 1), np.float32)
            _sum_segments(matrix.term_offsets, indices, self._ngram_values, term_sums)
            row_sums = np.zeros((len(texts), self.width + 1), np.float32)
            _sum_segments(matrix.row_offsets, matrix.terms, term_sums, row_sums)
            outputs += row_sums[:, 1:] / np.sqrt(np.maximum(row_sums[:, :1], 1))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.hashes)

    @cached_property
    def _ngram_values(self) -> Array:
        """The square of `idf`, then `weights`, shape (ngram_count + 1, 1 + width)."""
        values = np.zeros((len(self.idf), 1 + self.width), np.float32)
        values[:, 0], values[:-1, 1:] = np.square(self.idf, dtype=np.float32), self.weights
        return values

    @cached_property
    def _output_cache(self) -> WeakKeyDictionary[Texts, Array]:
        """An ensemble's members share the text model of each fold, and are given the same table."""
        return WeakKeyDictionary()

    def to_arrays(self) -> dict[str, Array]:
        return _SERIALIZER.serialize(self)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "TextModel":
        return _SERIALIZER.deserialize(arrays)


_SERIALIZER = Serializer(TextModel, "hashes", "idf", "weights", "intercepts")


def append_numbers(table: Table, numbers: Array) -> Table:
    return replace(table, numbers=np.concatenate([table.numbers, numbers], 1))


@jit_kernel()
def _fill_indices(known_hashes: Array, bucket_offsets: Array, hashes: Array, indices: Array) -> None:
    for index in range(len(hashes)):
        bucket = np.int64(hashes[index]) * (len(bucket_offsets) - 1) >> 32
        indices[index] = len(known_hashes)
        for entry in range(bucket_offsets[bucket], bucket_offsets[bucket + 1]):
            if known_hashes[entry] == hashes[index]:
                indices[index] = entry


@jit_kernel()
def _sum_segments(offsets: Array, indices: Array, values: Array, sums: Array) -> None:
    """Add to each row of `sums` the rows of `values` at its segment of `indices`."""
    for segment in range(len(sums)):
        for entry in range(offsets[segment], offsets[segment + 1]):
            for column in range(values.shape[1]):
                sums[segment, column] += values[indices[entry], column]
