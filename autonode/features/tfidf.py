"""The TF-IDF matrix of training text, as a linear operator."""

import numpy as np
from scipy import sparse

from autonode.data.texts import Texts
from autonode.features.ngrams import NgramMatrix, extract_ngrams
from autonode.features.text_model import Vocabulary

Array = np.ndarray
_MIN_DOCUMENT_FREQUENCY = 2


class TfidfMatrix:
    """The (row, n-gram) matrix of `texts`, with centered columns, for the `max_ngram_count` most frequent n-grams.

    It stays a product of two sparse factors, which have several times fewer entries than their product.

    Attributes:
        hashes: As in `TextModel`.
        idf: As in `TextModel`.
        means: The column means that were subtracted, shape (ngram_count,).
    """

    def __init__(self, texts: Texts, max_ngram_count: int) -> None:
        matrices = list(extract_ngrams(texts))
        self.hashes, frequencies = _select_ngrams(matrices, max_ngram_count)
        frequencies = np.append(frequencies, 1).clip(max=len(texts))
        self.idf = (1 + np.log((1 + len(texts)) / (1 + frequencies))).astype(np.float16)
        vocabulary, idf = Vocabulary(self.hashes), self.idf.astype(np.float32)
        row_factors, term_factors = [], []
        for matrix in matrices:
            indices, term_count = vocabulary.find_indices(matrix.hashes), len(matrix.term_offsets) - 1
            terms = sparse.csr_array((idf[indices], indices, matrix.term_offsets), (term_count, len(idf)))
            ones = np.ones(len(matrix.terms), np.float32)
            rows = sparse.csr_array((ones, matrix.terms, matrix.row_offsets), (len(texts), term_count))
            squares = sparse.csr_array((np.square(terms.data), indices, matrix.term_offsets), terms.shape)
            norms = np.sqrt(np.maximum(rows @ (squares @ np.ones_like(idf)), 1))
            rows.data /= np.repeat(norms, np.diff(matrix.row_offsets))
            terms = terms[:, :-1]
            known_terms = np.flatnonzero(np.diff(terms.indptr))
            row_factors.append(rows[:, known_terms])
            term_factors.append(terms[known_terms])
        self._rows, self._terms = sparse.hstack(row_factors, "csr"), sparse.vstack(term_factors, "csr")
        self.means = self._terms.T @ (self._rows.T @ np.full(len(texts), 1 / len(texts), np.float32))

    def multiply(self, coefficients: Array) -> Array:
        """From shape (ngram_count, n) to (row_count, n)."""
        return self._rows @ (self._terms @ coefficients) - self.means @ coefficients

    def multiply_transposed(self, values: Array) -> Array:
        """From shape (row_count, n) to (ngram_count, n)."""
        return self._terms.T @ (self._rows.T @ (values - values.mean(0)))


def _select_ngrams(matrices: list[NgramMatrix], max_count: int) -> tuple[Array, Array]:
    """Return ascending hashes and their document frequencies. A row counts once for each term that has the n-gram."""
    term_frequencies = [
        np.repeat(np.bincount(each.terms, minlength=len(each.term_offsets) - 1), np.diff(each.term_offsets))
        for each in matrices
    ]
    hashes, inverse = np.unique(np.concatenate([each.hashes for each in matrices]), return_inverse=True)
    frequencies = np.bincount(inverse, np.concatenate(term_frequencies))
    selected = np.flatnonzero(frequencies >= _MIN_DOCUMENT_FREQUENCY)
    selected = np.sort(selected[np.argsort(-frequencies[selected], kind="stable")[:max_count]])
    return hashes[selected], frequencies[selected]
