"""Infer the levels of a categorical column, and the terms of a free-text one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data.columns import (
    TERM_PREFIX_LENGTH,
    UNSPACED_CHARACTER,
    CategoricalColumn,
    Column,
    TextColumn,
    casefold_level,
    tokenize_text,
    truncate_text,
)
from autonode.data.type_inference.common import MAX_LOW_CARDINALITY, UnusableColumnError, count_values

_MAX_LEVEL_COUNT = 100_000
_MAX_TERM_COUNT, _TERM_SAMPLE_ROW_COUNT = 64, 10_000
_MISTYPED_FACTOR = 20
_MIN_UNSPACED_CHARACTER_COUNT = 5  # on average, in a sentence and not a name


def infer_categorical(path: list[str], text: pa.Array) -> CategoricalColumn:
    levels, counts = count_values(text)
    if len(levels) + bool(text.null_count) < 2:
        raise UnusableColumnError("it is constant")
    if len(levels) > MAX_LOW_CARDINALITY:  # singletons are encoded as UNKNOWN, so that this code is trained
        levels = levels[: min(np.count_nonzero(counts > 1), _MAX_LEVEL_COUNT)]
    if not len(levels):
        raise UnusableColumnError("every value is different, as in a row id")
    return CategoricalColumn(path, _drop_mistyped_levels(levels.to_pylist(), counts), ignores_case=True)


def _drop_mistyped_levels(levels: list[str], counts: np.ndarray) -> list[str]:
    """Remove rare variants of much more frequent levels, which then encode them. `counts` is descending."""
    common_count = int(np.count_nonzero(counts >= _MISTYPED_FACTOR))
    max_counts = {
        casefold_level(levels[index]): counts[index] for index in reversed(range(min(common_count, len(levels))))
    }
    pairs = zip(levels, (counts * _MISTYPED_FACTOR).tolist(), strict=False)
    return [level for level, threshold in pairs if max_counts.get(casefold_level(level), 0) < threshold]


def infer_text(path: list[str], text: pa.Array, distinct: pa.Array) -> list[Column]:
    """Return a categorical column for short values, a text column for sentences, or both if sentences repeat."""
    has_words = pc.mean(pc.count_substring(distinct[:1000], " ")).as_py() >= 1.5
    unspaced_count = pc.mean(pc.count_substring_regex(distinct[:1000], UNSPACED_CHARACTER)).as_py()
    if len(distinct) <= MAX_LOW_CARDINALITY or not (has_words or unspaced_count >= _MIN_UNSPACED_CHARACTER_COUNT):
        return [infer_categorical(path, text)]
    sample = truncate_text(text[:: -(-len(text) // _TERM_SAMPLE_ROW_COUNT)], TERM_PREFIX_LENGTH)
    terms, counts = count_values(tokenize_text(sample, unspaced_count > 0)[0])
    frequent_terms = terms[: min(np.count_nonzero(counts >= 5), _MAX_TERM_COUNT)].to_pylist()
    free_text = TextColumn(
        path, frequent_terms, splits_characters=unspaced_count > 0, removes_null_markers=True, has_ngrams=True
    )
    return [free_text, infer_categorical(path, text)] if len(distinct) < len(text) / 2 else [free_text]
