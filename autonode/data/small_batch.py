"""Encode a few pandas rows without Arrow, whose call overhead would exceed the model's prediction time.

Only built-in values that need no parsing take this fast path. Other columns fall back to `Column.encode`.
"""

from typing import Any

import numpy as np
import pandas as pd

from autonode.data.columns import CategoricalColumn, Column, NumericColumn, TextColumn
from autonode.data.readers.frames import to_arrow
from autonode.data.schema import Schema, extract_column
from autonode.data.table import MISSING, Table
from autonode.data.texts import Texts

MAX_SMALL_BATCH_ROW_COUNT = 16
_BUILTIN_NUMBER_TYPES = (float, int, bool)


def encode_small_batch(schema: Schema, frame: pd.DataFrame) -> Table | None:
    """Encode `frame`, or return None if it has duplicate names, or a schema column is absent or nested."""
    cells = dict(zip(map(str, frame.columns.tolist()), frame.to_numpy(object).T.tolist(), strict=True))
    if len(cells) < frame.shape[1] or any(column.path[1:] or column.path[0] not in cells for column in schema.columns):
        return None
    numbers: list[Any] = []
    codes: list[Any] = []
    texts = []
    for column in schema.columns:
        features = codes if isinstance(column, CategoricalColumn) else numbers
        if (encoded := _encode_builtin_values(column, cells[column.path[0]])) is not None:
            features.append(encoded)
        else:
            raw = extract_column(to_arrow(frame.iloc[:, [list(cells).index(column.path[0])]]), column.path)
            features.extend(np.atleast_2d(column.encode(raw)))
            if isinstance(column, TextColumn) and column.has_ngrams:
                texts.append(column.encode_text(raw))
    arrays = (np.array(values, dtype).reshape(-1, len(frame)).T for values, dtype in ((numbers, "f4"), (codes, "i4")))
    return Table(next(arrays), next(arrays), schema.cardinalities, Texts.from_columns(texts))


def _encode_builtin_values(column: Column, cells: list[Any]) -> list[Any] | None:
    if isinstance(column, NumericColumn) and all(type(cell) in _BUILTIN_NUMBER_TYPES for cell in cells):
        return [column.encode_scalar(cell) for cell in cells]
    if not isinstance(column, CategoricalColumn):
        return None
    codes = [_get_category_code(column, cell) for cell in cells]
    return None if None in codes else codes


def _get_category_code(column: CategoricalColumn, cell: Any) -> int | None:
    if cell is None or (type(cell) is float and cell != cell):
        return MISSING
    if type(cell) is float and cell.is_integer() and 0 <= cell < 1e6:
        cell = int(cell)
    return column.codes.get(str(cell)) if type(cell) in (str, int) else None
