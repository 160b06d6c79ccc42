"""The input and output types of the format readers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import pyarrow as pa
from pyarrow.fs import FileSystem

BATCH_ROW_COUNT = 1 << 16
_TEXT_FILE_KEY = b"autonode.decimal_mark"  # in the metadata of a schema whose columns all arrived as text
COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")  # pyarrow decompresses these by their extension


def create_untyped_schema(names: list[str], decimal_mark: str | None) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names], {_TEXT_FILE_KEY: decimal_mark or ""})


def is_untyped(schema: pa.Schema) -> bool:
    """Return whether `schema` belongs to a text file, whose columns are all read as strings."""
    return _TEXT_FILE_KEY in (schema.metadata or {})


def get_decimal_mark(schema: pa.Schema) -> str | None:
    """Return the decimal mark that was detected in a text file, or None."""
    return (schema.metadata or {}).get(_TEXT_FILE_KEY, b"").decode() or None


@dataclass(frozen=True)
class File:
    filesystem: FileSystem
    path: str
    content: bytes | None = None  # set for an archive member or a transcoded file

    @property
    def extension(self) -> str:
        """The lowercase extension, ignoring a compression suffix."""
        path = PurePosixPath(self.path.lower())
        return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix

    @cached_property
    def buffer(self) -> pa.Buffer:
        """`content` in Arrow's own memory, which its threads can release without the GIL."""
        stream = pa.BufferOutputStream()
        stream.write(self.content)
        return stream.getvalue()

    def open_stream(self) -> pa.NativeFile:
        """Return the decompressed bytes."""
        if self.content is not None:
            return pa.BufferReader(self.buffer)
        return self.filesystem.open_input_stream(self.path)


@dataclass(frozen=True)
class Fragment:
    """The rows of one file, or of a table in memory."""

    schema: pa.Schema
    scan: Callable[[list[str]], Iterator[pa.RecordBatch]]  # yields those columns, in the rows' order
    count_rows: Callable[[], int] | None = None  # None unless the metadata gives the row count

    @classmethod
    def from_table(cls, table: pa.Table) -> "Fragment":
        return cls(table.schema, lambda columns: iter(table.select(columns).to_batches(BATCH_ROW_COUNT)), table.__len__)
