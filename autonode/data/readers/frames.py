"""Convert in-memory tables to Arrow."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from autonode.errors import InputError


def to_arrow(data: Any, columns: Collection[str] | None = None) -> pa.Table:
    """Convert a table, or one row as a dict or a Series. Given `columns`, others may be left out."""
    if is_sparse_matrix(data):
        data = data.toarray()
    elif isinstance(data, pd.Series):
        data = pd.DataFrame([data.to_dict()])
    elif isinstance(data, Mapping) and any(map(pd.api.types.is_scalar, data.values())):
        data = [data]
    if isinstance(data, np.ndarray | list | Mapping):
        try:
            data = pd.DataFrame(data)
        except ValueError as error:
            raise InputError(f"The data is not a table: {error}") from error
    if isinstance(data, pd.DataFrame):
        items = [(str(name), column) for name, column in data.items() if columns is None or str(name) in columns]
        return pa.table([convert_column(column) for _, column in items], [name for name, _ in items])
    if (polars := sys.modules.get("polars")) and isinstance(data, polars.DataFrame | polars.LazyFrame):
        return _convert_polars(data.lazy(), columns, polars)
    if hasattr(data, "__arrow_c_stream__"):
        return pa.table(data)
    raise InputError(f"Expected a path, or a pandas, Polars or Arrow table, not {type(data).__name__}.")


def is_sparse_matrix(data: Any) -> bool:
    return bool((sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(data))


def convert_column(column: pd.Series) -> pa.Array:
    """Convert a pandas column. Periods become start times; intervals and mixed-type objects become text."""
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return convert_column(column.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        return convert_column(column.dt.to_timestamp())
    values = dtype.categories if isinstance(dtype, pd.CategoricalDtype) else column
    if not isinstance(values.dtype, pd.IntervalDtype | pd.PeriodDtype):
        try:
            return pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            pass
    return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _convert_polars(frame: Any, columns: Collection[str] | None, polars: Any) -> pa.Table:
    """Convert a lazy frame. Objects and 128-bit integers, which Arrow lacks, are converted through pandas."""
    names = [name for name in frame.collect_schema() if columns is None or name in columns]
    frame = frame.select(polars.selectors.by_name(names)).collect()
    arrays = [
        convert_column(pd.Series(column.to_list(), dtype=object))
        if column.dtype in (polars.Object, polars.Int128, polars.UInt128)
        else pa.chunked_array(column)
        for column in frame
    ]
    return pa.table(arrays, frame.columns)
