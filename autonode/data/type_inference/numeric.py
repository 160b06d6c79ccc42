"""Infer the encoding of a numeric column, and detect row ids and nominal codes."""

import re

import numpy as np
import pyarrow as pa

from autonode.data import conversion
from autonode.data.columns import (
    AnnotatedNumericColumn,
    Column,
    NumericColumn,
)
from autonode.data.number_parsing import is_zero_padded_code, parse_numbers, split_notes
from autonode.data.precision import choose_offset_and_scale, find_knots
from autonode.data.type_inference.categorical import infer_categorical
from autonode.data.type_inference.common import MAX_LOW_CARDINALITY, SAMPLE_ROW_COUNT, UnusableColumnError, count_values

_MAX_NOTE_COUNT = 12
_MIN_ANNOTATED_NUMBER_COUNT = 12  # distinct ones; fewer, as in "36 months" and "60 months", do as well as a category
_MIN_ROW_ID_COUNT = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index|uuid|row(_?n(o|um|umber))?)[\W_]*$|^unnamed: \d+$)|[a-z]I[Dd]$")


def infer_numeric(
    path: list[str],
    column: pa.Array,
    numbers: np.ndarray,
    scalar_target: np.ndarray,
    allows_row_id: bool,
    decimal_mark: str | None = None,
    placeholders: list[str] | None = None,
) -> list[Column]:
    """Return a numeric column, a categorical one, or both. `numbers` holds the parsed values of `column`.

    Raises:
        UnusableColumnError: If the column is empty, constant, or a row id without `allows_row_id`.
    """
    minimum, maximum = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    if np.isnan(minimum):
        raise UnusableColumnError("it is empty")
    if 2**53 <= max(-minimum, maximum) < np.inf and _exceeds_float64(column, numbers):
        return [infer_categorical(path, conversion.to_text(column, path[-1]))]
    if minimum == maximum and not np.isnan(numbers).any():
        raise UnusableColumnError("it is constant")
    if minimum == maximum:  # only its presence varies, and trees split on that best as a category
        return [infer_categorical(path, conversion.to_text(column, path[-1]))]
    step = -(-len(numbers) // SAMPLE_ROW_COUNT)
    is_finite = np.isfinite(numbers[::step])
    sample, scalar_target = numbers[::step][is_finite], scalar_target[::step][is_finite]
    offset, scale = choose_offset_and_scale(sample)
    numeric_column = NumericColumn(
        path, offset, scale, decimal_mark, placeholders or None, find_knots(sample, offset, scale)
    )
    if not len(sample) or (sample != np.round(sample)).any():
        return [numeric_column]
    if not allows_row_id and _is_row_id(path[-1], numbers):
        raise UnusableColumnError("it is a row id")
    is_plain = not (decimal_mark or placeholders or _is_time_or_duration(column))
    if is_plain and (
        _is_nominal_code(sample, scalar_target) or (numeric_column.knots and 2 * len(np.unique(sample)) < len(sample))
    ):
        return [numeric_column, infer_categorical(path, conversion.to_text(column, path[-1]))]
    return [numeric_column]


def infer_annotated_number(
    path: list[str], text: pa.Array, distinct: pa.Array, file_decimal_mark: str | None
) -> AnnotatedNumericColumn | None:
    """Return None unless a third of the values start with a number, and the frequent notes cover 90% of them."""
    numerals, notes = split_notes(text.drop_null()[:: len(text) // 2000 + 1])
    is_varied = len(numerals.drop_null().unique()) >= _MIN_ANNOTATED_NUMBER_COUNT
    if not is_varied or 3 * numerals.null_count > 2 * len(numerals) or is_zero_padded_code(distinct):
        return None
    if 10 * count_values(notes)[1][_MAX_NOTE_COUNT:].sum() > len(notes):
        return None
    numerals, notes = split_notes(text)
    numbers, _, decimal_mark = parse_numbers(numerals, ".".join(path), file_decimal_mark)
    if not len(finite := numbers[np.isfinite(numbers)]):
        return None
    unreadable_count = int(np.count_nonzero(np.isnan(numbers) & np.asarray(notes.is_valid())))
    common_notes = count_values(notes)[0][:_MAX_NOTE_COUNT].to_pylist()
    return AnnotatedNumericColumn(path, common_notes, *choose_offset_and_scale(finite), decimal_mark, unreadable_count)


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def _exceeds_float64(column: pa.Array, numbers: np.ndarray) -> bool:
    """Return whether distinct integers, such as ids near 2**60, collide even in float64."""
    step = len(numbers) // SAMPLE_ROW_COUNT + 1
    return len(np.unique(numbers[::step])) < 0.95 * len(column[::step].unique())


def _is_time_or_duration(column: pa.Array) -> bool:
    """Return whether the values are times or durations, which lack the canonical text that a category needs."""
    if conversion.is_text(column.type):
        return ":" in column.drop_null()[0].as_py()
    return pa.types.is_time(column.type) or pa.types.is_duration(column.type)


def _is_row_id(name: str, numbers: np.ndarray) -> bool:
    if len(numbers) < _MIN_ROW_ID_COUNT:
        return False
    if is_id_name(name):
        return len(np.unique(numbers)) == len(numbers)
    # Dropped rows leave gaps in the sequence.
    return bool(numbers[0] in (0, 1) and numbers[-1] < 1.1 * len(numbers) and (np.diff(numbers) >= 1).all())


def _is_nominal_code(integers: np.ndarray, scalar_target: np.ndarray) -> bool:
    """Return whether the mean target varies beyond noise, and about equally for adjacent and distant values."""
    _, level_indices, counts = np.unique(integers, return_inverse=True, return_counts=True)
    if not MAX_LOW_CARDINALITY < len(counts) < len(integers) / 2:
        return False
    means = np.bincount(level_indices, scalar_target) / counts
    noise_variance = np.square(scalar_target - means[level_indices]).sum() / (len(scalar_target) - len(counts)) + 1e-12

    def compute_variance_ratio(lag: int) -> float:
        """Return about 1 if the means of levels `lag` apart differ only by noise."""
        return float(
            np.mean((means[lag:] - means[:-lag]) ** 2 / (1 / counts[lag:] + 1 / counts[:-lag])) / noise_variance
        )

    adjacent_ratio, distant_ratio = compute_variance_ratio(1), compute_variance_ratio(len(counts) // 3)
    # A continuous feature with a few special values, such as round amounts, also benefits from being categorical.
    return adjacent_ratio > 1.15 + 8 / np.sqrt(len(counts)) and adjacent_ratio - 1 > (
        0.3 if adjacent_ratio > 5 else 0.65
    ) * (distant_ratio - 1)
