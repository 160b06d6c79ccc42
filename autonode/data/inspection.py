"""Statistics for `autonode inspect`: each column's values, and the windows of a time split."""

from typing import Any

import numpy as np
import pyarrow as pa

from autonode.data import conversion
from autonode.data.columns import AnnotatedNumericColumn, Column, DatetimeColumn, NumericColumn
from autonode.data.dataset import Dataset, read_column_chunks
from autonode.data.number_parsing import parse_numbers, split_notes
from autonode.data.readers.base import get_decimal_mark
from autonode.data.schema import Schema, extract_column
from autonode.data.sources import Source
from autonode.data.text_normalization import remove_null_markers
from autonode.errors import InputError


def compute_column_statistics(source: Source, schema: Schema, row_count: int) -> dict[str, dict[str, Any]]:
    """Return each column's `null_fraction`, `distinct_count`, `min` and `max`, over all of the source's rows.

    Values are counted after parsing, so a placeholder among numbers is null. An inapplicable statistic is None.
    """
    columns = {column.name: column for column in reversed(schema.columns)}  # a number comes before its category
    statistics = {}
    for rows in read_column_chunks(source, source.columns, row_count):
        paths = [column.path for column in columns.values() if column.path[1:] and column.path[0] in rows.schema.names]
        for path in [*([name] for name in rows.column_names), *paths]:
            column = columns.get(name := ".".join(path))
            adapted = column and column.adapt_to_file(get_decimal_mark(rows.schema))
            try:
                statistics[name] = _describe_values(extract_column(rows, path), name, adapted, source.is_untyped)
            except InputError:  # in a row that has no target, so type inference skipped it
                statistics[name] = _describe_values(extract_column(rows, path), name, None, source.is_untyped)
    return statistics


def describe_windows(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the `start`, `end` and `row_count` of each validated window of a time split whose column is a feature."""
    for column, features in dataset.schema.iterate_features(dataset.rows.table):
        if column.name == dataset.folds.time_column and isinstance(column, DatetimeColumn | NumericColumn):
            windows = [
                features[dataset.folds.get_validation_indices(fold), 0] for fold in range(dataset.folds.fold_count)
            ]
            return [
                {
                    "start": _decode_time(column, float(np.nanmin(times))),
                    "end": _decode_time(column, float(np.nanmax(times))),
                    "row_count": len(times),
                }
                for times in windows
            ]
    return []


def _decode_time(column: DatetimeColumn | NumericColumn, feature: float) -> str | float:
    if isinstance(column, DatetimeColumn):
        return str(np.datetime64(int(np.floor(feature + column.origin)), "D"))
    if column.knots:
        return float(np.interp(feature, column.knots[1], column.knots[0]))
    return feature * column.scale + column.offset


def _describe_values(raw: pa.Array, name: str, column: Column | None, is_untyped: bool) -> dict[str, Any]:
    ordered: np.ndarray | None = None
    if isinstance(column, DatetimeColumn):
        ordered = conversion.to_datetimes(
            raw, name, column.timezone, column.layout, column.placeholders or ()
        ).to_numpy()
    elif isinstance(column, NumericColumn):
        ordered = conversion.to_numbers(raw, name, column.decimal_mark, column.placeholders or ())
    elif isinstance(column, AnnotatedNumericColumn):
        ordered = parse_numbers(split_notes(raw)[0], name, column.decimal_mark).numbers
    elif column is None and conversion.is_number(raw.type):
        ordered = conversion.to_numbers(raw, name)
    elif conversion.is_text(raw.type):
        raw = remove_null_markers(conversion.to_text(raw, name)) if is_untyped else conversion.to_text(raw, name)
    if ordered is None:
        null_count, bounds = raw.null_count, [None, None]
        distinct_count = None if pa.types.is_nested(raw.type) else len(raw.unique().drop_null())
    else:
        distinct = np.unique(present := ordered[~np.isnan(ordered)])
        null_count, distinct_count = len(ordered) - len(present), len(distinct)
        bounds = [_format_bound(distinct[index]) if len(distinct) else None for index in (0, -1)]
    counts = {"null_fraction": null_count / max(len(raw), 1), "distinct_count": distinct_count}
    return counts | dict(zip(("min", "max"), bounds, strict=True))


def _format_bound(value: np.generic) -> Any:
    return np.datetime_as_string(value, "auto") if isinstance(value, np.datetime64) else value.item()
