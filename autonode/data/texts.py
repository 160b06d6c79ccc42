"""The free text of encoded rows. It is several times smaller than its n-grams, which each fit hashes as needed."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True, eq=False)
class Texts:
    """The result of `TextColumn.encode_text` for each text column, in the schema's order."""

    columns: tuple[pa.LargeStringArray, ...]  # at least one, without nulls

    @classmethod
    def from_columns(cls, columns: Iterable[pa.LargeStringArray]) -> "Texts | None":
        """Return None if `columns` is empty."""
        return cls(arrays) if (arrays := tuple(columns)) else None

    @classmethod
    def create_empty(cls, row_count: int) -> "Texts":
        """Return one column of missing text."""
        return cls((pa.array([""] * row_count, pa.large_string()),))

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def take(self, rows: np.ndarray | slice) -> "Texts":
        indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.arange(len(self))[rows]
        return Texts(tuple(column.take(indices) for column in self.columns))

    def iterate_buffers(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield read-only views of each column: its UTF-8 bytes, and offsets into them, shape (row_count + 1,)."""
        for column in self.columns:
            _, offset_buffer, data_buffer = column.buffers()
            data = np.frombuffer(data_buffer or b"", np.uint8)
            offsets = np.frombuffer(offset_buffer, np.int64)[column.offset : column.offset + len(column) + 1]
            data.flags.writeable = offsets.flags.writeable = False  # Numba would compile each variant
            yield data, offsets

    def count_bytes(self) -> np.ndarray:
        """Return the size of each row's text, shape (row_count,)."""
        return np.sum([np.diff(offsets) for _, offsets in self.iterate_buffers()], 0)

    def compute_checksums(self) -> np.ndarray:
        """Return the CRC-32 of each value, shape (row_count, column_count)."""
        checksums = np.empty((len(self), len(self.columns)), np.uint32)
        for index, (data, offsets) in enumerate(self.iterate_buffers()):
            view, bounds = data.data, offsets.tolist()
            checksums[:, index] = [zlib.crc32(view[bounds[row] : bounds[row + 1]]) for row in range(len(self))]
        return checksums
