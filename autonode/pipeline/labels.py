"""Join features `X` and labels `y` into the one table that a search reads."""

import os
from collections.abc import Sized
from typing import Any

import pandas as pd
import pyarrow as pa

from autonode.data.readers.frames import to_arrow
from autonode.errors import InputError


def is_label_array(target: Any, data: Any) -> bool:
    """Return whether `target` holds a label for each row of `data`, rather than a column's name."""
    if isinstance(target, tuple):  # the name of a column under a pandas MultiIndex is a tuple too
        return not isinstance(data, str | os.PathLike) and not isinstance(getattr(data, "columns", None), pd.MultiIndex)
    return isinstance(target, Sized) and not isinstance(target, str)


def choose_column_name(values: Any, default: str, table: pa.Table) -> str:
    """Return the name of `values`, or else `default`, with underscores appended until `table` has no such column."""
    name = _get_name(values) or default
    while name in table.column_names:
        name += "_"
    return name


def join_labels(features: Any, labels: Any, name: str | None = None) -> tuple[pa.Table, str]:
    """Return `features` with `labels` as a column, and that column's name.

    Args:
        features: An in-memory table or array, shape (row_count, column_count).
        labels: Shape (row_count,) or (row_count, 1).
        name: The column's name. Default: the name of `labels`, or else "target".

    Raises:
        InputError: If the rows do not align, or `features` has a column of that name with other values.
    """
    if isinstance(features, str | os.PathLike):
        raise InputError("Labels can only be passed with an in-memory table. With a path, name the target column.")
    if isinstance(features, pd.Series):
        raise InputError("The features are a Series, which is read as one row. Pass X.to_frame().")
    table, column = to_arrow(features), _to_column(labels)
    if len(column) != len(table):
        raise InputError(f"The features have {len(table):,} rows, but there are {len(column):,} labels.")
    are_pandas = isinstance(features, pd.DataFrame) and isinstance(labels, pd.Series | pd.DataFrame)
    if are_pandas and not features.index.equals(labels.index):
        raise InputError(
            "The features and the labels have different indexes. "
            "Pass y.loc[X.index] to align them by index, or y.to_numpy() to align them by position."
        )
    name = name or _get_name(labels) or choose_column_name(labels, "target", table)
    if name not in table.column_names:
        return table.append_column(name, column), name
    if table.column_names.count(name) > 1 or not table[name].equals(column):
        # Such a feature is usually the target before a transformation, and would leak it.
        raise InputError(
            f"The features have a column {name!r} that differs from the labels of the same name. "
            "Drop that column, or rename the labels."
        )
    return table, name


def join_test_labels(test: Any, name: str | None) -> Any:
    """Return a pair `(X, y)` as one table whose target column is `name`, and any other `test` unchanged."""
    if not isinstance(test, tuple):
        return test
    if len(test) != 2 or name is None:
        raise InputError("A tuple passed as test= should be (X, y), and needs target= to be passed too.")
    return join_labels(test[0], test[1], name)[0]


def _get_name(values: Any) -> str | None:
    """Return the name of a Series or of a one-column table, if it is a non-empty string."""
    names = getattr(values, "column_names" if isinstance(values, pa.Table) else "columns", None)
    name = getattr(values, "name", None) if names is None else next(iter(names), None)
    return name if isinstance(name, str) and name else None


def _to_column(labels: Any) -> pa.ChunkedArray:
    if isinstance(labels, pa.Array | pa.ChunkedArray):
        return pa.table([labels], ["labels"]).column(0)
    if isinstance(labels, pd.api.extensions.ExtensionArray | range | tuple):
        labels = pd.Series(labels)
    table = to_arrow(labels.to_frame() if hasattr(type(labels), "to_frame") else labels)
    if table.num_columns != 1:
        raise InputError(f"The labels should be one column, not {table.num_columns}.")
    return table.column(0)
