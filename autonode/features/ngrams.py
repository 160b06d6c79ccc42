"""Hash the word and character n-grams of text, in any script.

Saved models hold these hashes, so a change to the tokens or to the hash function is a change of format. Character
classes are fixed ranges of code points, which no version of Unicode changes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autonode.data.texts import Texts
from autonode.support.jit import jit_kernel

Array = np.ndarray
_MIN_NGRAM_LENGTH, _MAX_NGRAM_LENGTH = 2, 5  # in characters, including the spaces around a word
_MAX_BIGRAM_COUNT = 128  # of a row; most bigrams of a long text occur once
_SPACE = 32
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WIDTH = np.uint64(32)
# Each character of these inclusive ranges is a word: punctuation, symbols, Han and emoji.
_SINGLE_CHARACTER_RANGES = (
    *((0x21, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0xBF), (0x60C, 0x60C), (0x61B, 0x61F), (0x6D4, 0x6D4)),
    *((0x964, 0x965), (0x2010, 0x2BFF), (0x2E00, 0x303F), (0x3200, 0x9FFF), (0xF900, 0xFAFF), (0xFE00, 0xFE6F)),
    (0x1F000, 0x3FFFF),
)
_IS_SINGLE_CHARACTER = np.zeros(0x110000, np.bool_)
for _first, _last in _SINGLE_CHARACTER_RANGES:
    _IS_SINGLE_CHARACTER[_first : _last + 1] = True


class NgramMatrix(NamedTuple):
    """A sparse (row, n-gram) matrix as the product of two factors, so that a repeated word is expanded once."""

    row_offsets: Array  # (row_count + 1,) into `terms`
    terms: Array  # int32: the indices of each row's distinct terms
    term_offsets: Array  # (term_count + 1,) into `hashes`
    hashes: Array  # uint32: each term's n-grams


def extract_ngrams(texts: Texts) -> Iterator[NgramMatrix]:
    """Yield two matrices for each column: its words and bigrams, and the character n-grams of its words."""
    for index, (data, offsets) in enumerate(texts.iterate_buffers()):
        byte_count, row_count = offsets[-1] - offsets[0], len(offsets) - 1
        # Upper bounds. The pages that stay unwritten take no memory.
        characters, word_starts = np.empty(2 * byte_count + 1, np.int32), np.empty(byte_count + 1, np.int64)
        word_offsets = np.zeros(row_count + 1, np.int64)
        _split_words(data, offsets, _IS_SINGLE_CHARACTER, characters, word_starts, word_offsets)
        word_count = word_offsets[-1]
        keys, key_offsets = np.empty(2 * word_count, np.uint64), np.zeros(row_count + 1, np.int64)
        word_keys = np.empty(word_count, np.uint64)
        _hash_words(characters, word_starts, word_offsets, 2 * index + 1, word_keys, keys, key_offsets)

        row_offsets, terms, first_indices = _index_terms(keys, key_offsets)
        hashes = (keys[first_indices] >> _HALF_WIDTH).astype(np.uint32)
        yield NgramMatrix(row_offsets, terms, np.arange(len(hashes) + 1), hashes)

        row_offsets, terms, first_indices = _index_terms(word_keys, word_offsets)
        starts, ends = word_starts[first_indices], word_starts[first_indices + 1]
        hashes = np.empty((ends - starts).sum() * (_MAX_NGRAM_LENGTH - _MIN_NGRAM_LENGTH + 1), np.uint32)
        term_offsets = np.zeros(len(starts) + 1, np.int64)
        _hash_characters(characters, starts, ends, 2 * index + 2, term_offsets, hashes)
        yield NgramMatrix(row_offsets, terms, term_offsets, hashes[: term_offsets[-1]])


def _index_terms(keys: Array, key_offsets: Array) -> tuple[Array, Array, Array]:
    """Return the `row_offsets` and `terms` of a matrix, and the index of each term's first occurrence in `keys`."""
    key_count = int(key_offsets[-1])
    row_offsets, terms = np.zeros_like(key_offsets), np.empty(key_count, np.int32)
    slots = np.full(2 << key_count.bit_length(), -1, np.int32)
    first_indices, last_rows = np.empty((2, key_count), np.int32)
    term_count = _fill_terms(keys, key_offsets, slots, last_rows, first_indices, row_offsets, terms)
    return row_offsets, terms[: row_offsets[-1]], first_indices[:term_count]


@jit_kernel()
def _update_hash(state: np.uint64, value: np.uint64) -> np.uint64:
    product = (state ^ value) * _MULTIPLIER
    return product ^ (product >> _HALF_WIDTH)


@jit_kernel()
def _split_words(
    data: Array, offsets: Array, is_single_character: Array, characters: Array, word_starts: Array, word_offsets: Array
) -> None:
    """Decode UTF-8 into `characters`, with a space around each word. `word_starts` indexes those spaces."""
    size = word_count = 0
    for row in range(len(offsets) - 1):
        index, is_in_word = offsets[row], False
        while index < offsets[row + 1]:
            character = np.int64(data[index])
            index += 1
            if character >= 0xC0:
                character &= 0x1F if character < 0xE0 else 0x0F if character < 0xF0 else 0x07
                while index < offsets[row + 1] and data[index] & 0xC0 == 0x80:
                    character = character << 6 | data[index] & 0x3F
                    index += 1
            if character <= _SPACE or character >= len(is_single_character):
                is_in_word = False
                continue
            if is_single_character[character] or not is_in_word:
                characters[size], word_starts[word_count] = _SPACE, size
                size, word_count = size + 1, word_count + 1
            characters[size], is_in_word = character, not is_single_character[character]
            size += 1
        word_offsets[row + 1] = word_count
    characters[size], word_starts[word_count] = _SPACE, size


@jit_kernel()
def _hash_words(
    characters: Array, word_starts: Array, word_offsets: Array, seed: int, word_keys: Array, keys: Array,
    key_offsets: Array,
) -> None:  # fmt: skip
    """Fill `word_keys` with the 64-bit hashes of the words, and `keys` with those of the words and the bigrams."""
    size = 0
    for row in range(len(word_offsets) - 1):
        for word in range(word_offsets[row], word_offsets[row + 1]):
            state = np.uint64(seed) * _MULTIPLIER
            for index in range(word_starts[word], word_starts[word + 1]):
                state = _update_hash(state, np.uint64(characters[index]))
            word_keys[word] = keys[size] = state
            size += 1
            if 0 < word - word_offsets[row] <= _MAX_BIGRAM_COUNT:
                keys[size] = _update_hash(word_keys[word - 1] * _MULTIPLIER, state)
                size += 1
        key_offsets[row + 1] = size


@jit_kernel()
def _fill_terms(
    keys: Array, key_offsets: Array, slots: Array, last_rows: Array, first_indices: Array, row_offsets: Array,
    terms: Array,
) -> int:  # fmt: skip
    """Number the distinct `keys` with the open-addressing table `slots`, and return their count."""
    size = term_count = 0
    for row in range(len(key_offsets) - 1):
        for index in range(key_offsets[row], key_offsets[row + 1]):
            slot = np.int64(keys[index] >> _HALF_WIDTH) & (len(slots) - 1)
            while slots[slot] >= 0 and keys[first_indices[slots[slot]]] != keys[index]:
                slot = (slot + 1) & (len(slots) - 1)
            if slots[slot] < 0:
                slots[slot], first_indices[term_count], last_rows[term_count] = term_count, index, -1
                term_count += 1
            if last_rows[slots[slot]] != row:
                terms[size], last_rows[slots[slot]] = slots[slot], row
                size += 1
        row_offsets[row + 1] = size
    return term_count


@jit_kernel()
def _hash_characters(
    characters: Array, starts: Array, ends: Array, seed: int, term_offsets: Array, hashes: Array
) -> None:
    """Fill `hashes` with the n-grams of each term's `characters`, from `starts` to `ends` inclusive."""
    size = 0
    for term in range(len(starts)):
        for start in range(starts[term], ends[term]):
            state = np.uint64(seed) * _MULTIPLIER
            for length in range(1, _MAX_NGRAM_LENGTH + 1):
                if start + length - 1 > ends[term]:
                    break
                state = _update_hash(state, np.uint64(characters[start + length - 1]))
                if length >= _MIN_NGRAM_LENGTH:
                    hashes[size] = state >> _HALF_WIDTH
                    size += 1
        term_offsets[term + 1] = size
