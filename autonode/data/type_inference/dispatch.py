"""Infer each column's type and encoding parameters from its Arrow type and its values."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data import conversion
from autonode.data.columns import (
    CategoricalColumn,
    Column,
    DatetimeColumn,
    VectorColumn,
    to_epoch_days,
)
from autonode.data.date_parsing import DateFormat, find_date_format
from autonode.data.number_parsing import is_numeric_text, parse_numbers, split_notes
from autonode.data.readers.base import get_decimal_mark, is_untyped
from autonode.data.schema import Schema, extract_column
from autonode.data.text_normalization import NULL_MARKERS
from autonode.data.type_inference.categorical import infer_categorical, infer_text
from autonode.data.type_inference.common import UnusableColumnError
from autonode.data.type_inference.numeric import infer_annotated_number, infer_numeric
from autonode.errors import InputError

_MAX_PARSED_BYTE_COUNT = 500  # longer values are not numbers or dates, and the parsers would copy them


def infer_schema(
    rows: pa.Table,
    scalar_target: np.ndarray,
    categorical: Collection[str] = (),
    strict: bool = True,
    time_column: str | None = None,
) -> Schema:
    """Infer an encoder for each column and struct field of `rows`.

    Args:
        rows: The feature columns.
        scalar_target: One float per row. It only decides which integer columns are also categorical.
        categorical: Names of columns that must be categorical.
        strict: Whether an unreadable column is an error. Otherwise it is dropped.
        time_column: Name of a column that is never dropped as a row id.

    Raises:
        InputError: If `strict`, and a column's numbers or dates are ambiguous.
    """
    columns: list[Column] = []
    dropped_columns: dict[str, str] = {}
    declared, file_decimal_mark = {*categorical, *find_declared_categories(rows.schema)}, get_decimal_mark(rows.schema)
    for path in _iterate_leaf_paths(list(rows.schema), []):
        column, name = extract_column(rows, path), ".".join(path)
        try:
            if name in declared and (name in categorical or name != time_column):
                inferred: list[Column] = [infer_categorical(path, conversion.to_text(column, name))]
            else:
                allows_row_id = rows.num_columns == 1 or name == time_column
                inferred = _infer_column(path, column, scalar_target, allows_row_id, file_decimal_mark)
            # pandas reads "NA" in a file as null. Only a typed column that has both shows that they differ.
            columns += _merge_null_markers(inferred) if is_untyped(rows.schema) or not column.null_count else inferred
        except (UnusableColumnError, InputError) as reason:
            if strict and isinstance(reason, InputError):
                raise
            dropped_columns[name] = str(reason)
    return Schema(columns, dropped_columns)


def find_declared_categories(schema: pa.Schema) -> set[str]:
    """Return the names of dictionary columns, except dates. Parquet marks numeric ones only in pandas metadata."""
    pandas_categoricals = {
        column["field_name"]
        for column in (schema.pandas_metadata or {}).get("columns", [])
        if column["pandas_type"] == "categorical"
    }
    return {
        field.name
        for field in schema
        if (pa.types.is_dictionary(field.type) or field.name in pandas_categoricals)
        and not conversion.is_datetime(getattr(field.type, "value_type", field.type))
    }


def _merge_null_markers(columns: list[Column]) -> list[Column]:
    """Remove null markers from the levels, so that they are encoded as missing."""
    merged, markers = [], set(NULL_MARKERS)
    for column in columns:
        if not isinstance(column, CategoricalColumn):
            merged.append(column)
        elif levels := [level for level in column.levels if level not in markers]:
            merged.append(replace(column, levels=levels))
    if not merged:
        raise UnusableColumnError("it has no repeated value but blanks")
    return merged


def _iterate_leaf_paths(fields: list[pa.Field], prefix: list[str]) -> Iterator[list[str]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _iterate_leaf_paths(list(field.type), [*prefix, field.name])
        else:
            yield [*prefix, field.name]


def _infer_column(
    path: list[str], column: pa.Array, scalar_target: np.ndarray, allows_row_id: bool, file_decimal_mark: str | None
) -> list[Column]:
    data_type, name = column.type, ".".join(path)
    if column.null_count == len(column):
        raise UnusableColumnError("it is empty")
    if conversion.is_datetime(data_type):
        return [_infer_datetime(path, column, None)]
    if conversion.is_list(data_type):
        return [_infer_vector(path, column)]
    if conversion.is_number(data_type):
        return infer_numeric(path, column, conversion.to_numbers(column, name), scalar_target, allows_row_id)
    if not conversion.is_text(data_type):
        raise UnusableColumnError(f"its type, {data_type}, is not supported")

    text = conversion.to_text(column, name)
    distinct = text.unique().drop_null()
    if not len(distinct):
        raise UnusableColumnError("it is empty")
    if np.median(pc.binary_length(distinct)) > _MAX_PARSED_BYTE_COUNT:
        return infer_text(path, text, distinct)
    if is_numeric_text(distinct):
        numbers, unreadable, decimal_mark = parse_numbers(text, name, file_decimal_mark)
        if len(unreadable) <= len(distinct) // 20 and not _has_bounds_or_units(unreadable):
            return infer_numeric(path, column, numbers, scalar_target, allows_row_id, decimal_mark, unreadable)
    if date_format := find_date_format(distinct, name):
        return [_infer_datetime(path, column, date_format)]
    if annotated := infer_annotated_number(path, text, distinct, file_decimal_mark):
        has_repeats = 10 * len(distinct) < 9 * (len(text) - text.null_count)  # as tickets and other codes do
        return [annotated, infer_categorical(path, text)] if has_repeats else [annotated]
    return infer_text(path, text, distinct)


def _has_bounds_or_units(unreadable: list[str]) -> bool:
    numerals, notes = split_notes(pa.array(unreadable, pa.large_string()))
    return bool(pc.any(pc.and_(numerals.is_valid(), notes.is_valid())).as_py())


def _infer_datetime(path: list[str], column: pa.Array, date_format: DateFormat | None) -> DatetimeColumn:
    timezone, (layout, placeholders) = getattr(column.type, "tz", None), date_format or (None, [])
    days = to_epoch_days(conversion.to_datetimes(column, ".".join(path), timezone, layout, placeholders).to_numpy())
    if (days == days[0]).all():
        raise UnusableColumnError("it is constant")
    return DatetimeColumn(
        path,
        origin=float(np.floor(np.nanmedian(days))),
        has_time=bool((days % 1 > 0).any()),
        timezone=timezone,
        layout=layout,
        placeholders=placeholders or None,
    )


def _infer_vector(path: list[str], column: pa.Array) -> VectorColumn:
    lengths = pc.list_value_length(column).unique().drop_null().to_pylist()
    if len(lengths) != 1 or not lengths[0] or not conversion.is_number(column.type.value_type):
        raise UnusableColumnError("only lists of numbers, all of one length, are supported")
    return VectorColumn(path, lengths[0])
