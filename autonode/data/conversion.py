"""Convert an Arrow column of any type to numbers, text or datetimes."""

import re
from collections.abc import Collection
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data.date_parsing import parse_dates
from autonode.data.number_parsing import parse_numbers
from autonode.data.text_normalization import normalize_text
from autonode.errors import InputError

_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def is_text(data_type: pa.DataType) -> bool:
    return pa.types.is_large_string(data_type)


def is_number(data_type: pa.DataType) -> bool:
    types = pa.types
    predicates = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return any(predicate(data_type) for predicate in (*predicates, types.is_duration, types.is_time))


def is_datetime(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def is_list(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def to_plain_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one contiguous array, with dictionaries and extension types decoded and strings as `large_string`."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        has_string_views = pa.types.is_string_view(data_type.value_type)  # Arrow cannot gather from these
        value_type = pa.large_string() if has_string_views else data_type.value_type
        return to_plain_array(column.cast(pa.dictionary(data_type.index_type, value_type)).cast(value_type))
    if isinstance(data_type, pa.BaseExtensionType):
        return to_plain_array(column.cast(data_type.storage_type))
    if pa.types.is_string(data_type) or pa.types.is_string_view(data_type):
        column = column.cast(pa.large_string())
    elif "binary" in str(data_type) and not pa.types.is_nested(data_type):
        decoded = [None if raw is None else raw.decode(errors="backslashreplace") for raw in column.to_pylist()]
        column = pa.array(decoded, pa.large_string())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def to_text(column: pa.Array, name: str, exact: bool = False) -> pa.Array:
    """Return the values as text, with null for empty strings and NaN. Unless `exact`, trim and normalize them."""
    if pa.types.is_nested(column.type):
        raise InputError(f"Column {name!r} should hold single values, but its type is {column.type}.")
    if pa.types.is_floating(column.type):
        column = pa.array(to_numbers(column, name), from_pandas=True)
    text = column.cast(pa.large_string())
    trimmed = pc.utf8_trim_whitespace(text) if exact else normalize_text(text)
    is_empty, text = pc.equal(trimmed, ""), text if exact else trimmed
    return pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text


def to_canonical_form(text: str) -> str:
    """Return one string for all the forms that a value takes in different types: 7, 007, 7.0, 7e+0; True, true."""
    if re.fullmatch(r"[-+]?\d{1,40}(\.\d{0,40})?(e[-+]\d\d?)?", text := text.strip()):
        return str(Fraction(text))
    return {"true": "1", "false": "0"}.get(text.lower(), text)


def to_numbers(
    column: pa.Array, name: str, decimal_mark: str | None = None, placeholders: Collection[str] = ()
) -> np.ndarray:
    """Return float64 values, with NaN where missing. Durations and times of day are in seconds.

    Args:
        column: An array from `to_plain_array`.
        name: The column's name, for messages.
        decimal_mark: The known decimal mark, which resolves ambiguous text such as `1,200`.
        placeholders: Non-numeric values that count as missing. Any other raises `InputError`.
    """
    data_type = column.type
    if is_text(data_type):
        numbers, unreadable, _ = parse_numbers(column, name, decimal_mark)
        if unknown := [value for value in unreadable if value not in placeholders]:
            raise InputError(f"Column {name!r} should hold numbers, but has {unknown[0][:60]!r}.")
        return numbers
    if pa.types.is_duration(data_type) or pa.types.is_time(data_type):
        ticks = column.view(pa.int32() if data_type.bit_width == 32 else pa.int64())
        return to_numbers(ticks, name) / _TICKS_PER_SECOND[data_type.unit]
    if not (is_number(data_type) or column.null_count == len(column)):
        raise InputError(f"Column {name!r} should hold numbers, but its type is {data_type}.")
    if not is_number(data_type):
        return np.full(len(column), np.nan)
    if pa.types.is_decimal(data_type):  # the direct cast rounds differently from parsing the number as a float
        column = column.cast(pa.string())
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def to_datetimes(
    column: pa.Array, name: str, timezone: str | None, layout: str | None, placeholders: Collection[str] = ()
) -> pd.DatetimeIndex:
    """Return wall-clock times in `timezone`, by default UTC. Naive values are assumed to be in it already.

    `layout` and `placeholders` apply to text, as in `parse_dates`.
    """
    if column.null_count == len(column):
        return pd.DatetimeIndex(np.full(len(column), "NaT", "datetime64[ms]"))
    if is_text(column.type):
        return parse_dates(column, name, timezone, layout, placeholders)
    if not is_datetime(column.type):
        raise InputError(f"Column {name!r} should hold dates, but its type is {column.type}.")
    has_timezone = getattr(column.type, "tz", None) is not None
    column = column.cast(pa.timestamp("ms", (timezone or "UTC") if has_timezone else None), safe=False)
    return pd.DatetimeIndex((pc.local_timestamp(column) if has_timezone else column).to_numpy(zero_copy_only=False))
