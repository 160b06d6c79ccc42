"""The columns that a model reads, and the encoding of Arrow rows as a `Table`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data import conversion
from autonode.data.columns import COLUMN_SERIALIZERS, CategoricalColumn, Column, TextColumn
from autonode.data.readers.base import BATCH_ROW_COUNT, get_decimal_mark
from autonode.data.table import RESERVED_CODE_COUNT, Table
from autonode.data.texts import Texts
from autonode.errors import InputError

_TEXT_BATCH_ROW_COUNT = 4096  # each step of the normalization copies the text


@dataclass(frozen=True)
class Schema:
    columns: list[Column]  # one source column may appear twice, as a number and as a category
    dropped_columns: dict[str, str]  # name to reason

    @classmethod
    def concatenate(cls, schemas: Sequence["Schema"]) -> "Schema":
        dropped_columns = {name: reason for schema in schemas for name, reason in schema.dropped_columns.items()}
        return cls([column for schema in schemas for column in schema.columns], dropped_columns)

    def select_columns(self, inputs: Collection[str]) -> "Schema":
        """Return the subset of the schema that reads the top-level columns `inputs`."""
        return Schema([column for column in self.columns if column.path[0] in inputs], {})

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @cached_property
    def names(self) -> set[str]:
        """Every name under which a column may appear in an input."""
        return {name for column in self.columns for name in (column.name, column.path[0])}

    @cached_property
    def cardinalities(self) -> tuple[int, ...]:
        return tuple(
            len(column.levels) + RESERVED_CODE_COUNT for column in self.columns if isinstance(column, CategoricalColumn)
        )

    @cached_property
    def text_columns(self) -> list[TextColumn]:
        """The columns of `Table.texts`."""
        return [column for column in self.columns if isinstance(column, TextColumn) and column.has_ngrams]

    def get_roles(self) -> dict[str, str]:
        """Return each column's role by name, such as "number" or "number and category"."""
        roles: dict[str, list[str]] = {}
        for column in self.columns:
            roles.setdefault(column.name, []).append(column.role)
        return {name: " and ".join(column_roles) for name, column_roles in roles.items()}

    def resolve_input_columns(self, available: Collection[str]) -> list[str]:
        """Return the top-level columns to read. Struct fields may also be flat columns with dotted names.

        Raises:
            InputError: If a training column is not in `available`.
        """
        available = set(available)
        required = (
            column.name if column.name in available and column.path[0] not in available else column.path[0]
            for column in self.columns
        )
        names = list(dict.fromkeys(required))
        if missing := [name for name in names if name not in available]:
            listed = ", ".join(map(repr, missing[:8])) + (f" and {len(missing) - 8} more" if missing[8:] else "")
            raise InputError(f"The input lacks the training columns {listed}. Add them, with nulls where unknown.")
        return names

    def encode(self, rows: pa.Table) -> Table:
        categories = [column for column in self.columns if isinstance(column, CategoricalColumn)]
        others = [column for column in self.columns if not isinstance(column, CategoricalColumn)]
        numbers, codes = _encode_columns(others, rows, np.float32), _encode_columns(categories, rows, np.int32)
        texts = Texts.from_columns(_encode_text(column, rows) for column in self.text_columns)
        return Table(numbers, codes, self.cardinalities, texts)

    def iterate_features(self, table: Table) -> Iterator[tuple[Column, np.ndarray]]:
        """Yield each column with a view of its features in `table`, shape (row_count, column.width)."""
        starts = [0, 0]
        for column in self.columns:
            start = starts[is_category := isinstance(column, CategoricalColumn)]
            starts[is_category] += column.width
            yield column, (table.codes if is_category else table.numbers)[:, start : start + column.width]

    def to_json(self) -> dict[str, Any]:
        columns = [{"role": column.role} | COLUMN_SERIALIZERS[column.role].serialize(column) for column in self.columns]
        return {"columns": columns, "set_aside": self.dropped_columns}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Schema":
        columns = [
            COLUMN_SERIALIZERS[column["role"]].deserialize(
                {key: value for key, value in column.items() if key != "role"}
            )
            for column in record["columns"]
        ]
        return cls(columns, record["set_aside"])


def extract_column(rows: pa.Table, path: Sequence[str]) -> pa.Array:
    """Return the column at `path`, from a nested struct or from a flat column with the dotted name."""
    if len(path) == 1 or rows.schema.get_field_index(path[0]) < 0:
        return conversion.to_plain_array(rows[".".join(path)])
    column = rows[path[0]]
    for field in path[1:]:
        if column.null_count == len(column):
            return pa.nulls(len(column))
        if not pa.types.is_struct(column.type) or (index := column.type.get_field_index(field)) < 0:
            raise InputError(f"The input lacks the training column {'.'.join(path)!r}.")
        column = pc.struct_field(column, [index])
    return conversion.to_plain_array(column)


def _encode_text(column: TextColumn, rows: pa.Table) -> pa.LargeStringArray:
    starts = range(0, len(rows), _TEXT_BATCH_ROW_COUNT)
    batches = [
        column.encode_text(extract_column(rows.slice(start, _TEXT_BATCH_ROW_COUNT), column.path)) for start in starts
    ]
    return pa.chunked_array(batches, pa.large_string()).combine_chunks()


def _encode_columns(columns: Sequence[Column], rows: pa.Table, dtype: type) -> np.ndarray:
    if decimal_mark := get_decimal_mark(rows.schema):
        columns = [column.adapt_to_file(decimal_mark) for column in columns]
    width = sum(column.width for column in columns)
    features: np.ndarray = np.empty((len(rows), width), dtype)
    for start in range(0, len(rows), BATCH_ROW_COUNT):
        batch = rows.slice(start, BATCH_ROW_COUNT)
        # Fill feature-major, then transpose once: strided writes into `features` would miss the cache.
        by_feature: np.ndarray = np.empty((width, len(batch)), dtype)
        offset = 0
        for column in columns:
            by_feature[offset : offset + column.width] = column.encode(extract_column(batch, column.path))
            offset += column.width
        features[start : start + len(batch)] = by_feature.T
    return features
