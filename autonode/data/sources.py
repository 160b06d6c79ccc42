"""Open a file, directory, glob, URI or in-memory table as Arrow data."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileType, SubTreeFileSystem

from autonode.data.readers import discovery
from autonode.data.readers.base import BATCH_ROW_COUNT, File, Fragment, is_untyped
from autonode.data.readers.columnar import open_delta
from autonode.data.readers.frames import to_arrow
from autonode.errors import InputError
from autonode.support.uris import redact_credentials


@dataclass(frozen=True)
class Source:
    """A table whose schema is known, and whose columns are read on demand."""

    name: str  # for messages, so without credentials
    schema: pa.Schema
    _scan: Callable[[list[str]], Iterator[pa.RecordBatch]]
    count_rows: Callable[[], int] | None = None  # None unless the metadata gives the row count
    is_untyped: bool = False  # every column arrives as text
    partition_columns: Sequence[str] = ()  # from `key=value` directory names
    local_paths: Sequence[Path] = ()  # every local file that is read, and the directory that lists them

    def __post_init__(self) -> None:
        if duplicates := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise InputError(f"{self.name} has more than one column named {duplicates[0]!r}. Rename one of them.")

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    @property
    def stored_index(self) -> list[str]:
        """The columns that pandas wrote to hold a frame's index."""
        index = (self.schema.pandas_metadata or {}).get("index_columns", [])
        return [name for name in index if isinstance(name, str) and name in self.columns]

    def require_column(self, column: str, purpose: str) -> None:
        """Raise `InputError` if `column` is absent. `purpose` tells the user what requires it."""
        if column not in self.columns:
            by_lower_case = {name.lower(): name for name in self.columns}
            close_matches = [by_lower_case[name] for name in get_close_matches(column.lower(), by_lower_case)]
            examples = ", ".join(map(repr, close_matches or self.columns[:12]))
            raise InputError(f"{self.name} has no column {column!r} ({purpose}). Its columns include {examples}.")

    def read(self, columns: Sequence[str]) -> pa.Table:
        return pa.concat_tables(self.iterate_batches(columns))

    def iterate_batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the rows in order, about `BATCH_ROW_COUNT` at a time. An empty source yields one empty table."""
        pending: list[pa.RecordBatch] = []
        row_count, has_yielded = 0, False
        with _wrap_read_errors(self.name):
            for batch in self._scan(list(columns)):
                pending.append(batch)
                if (row_count := row_count + len(batch)) >= BATCH_ROW_COUNT:
                    yield pa.Table.from_batches(pending)
                    pending, row_count, has_yielded = [], 0, True
        if pending:
            yield pa.Table.from_batches(pending)
        elif not has_yielded:
            yield self.schema.empty_table().select(list(columns))


def open_source(data: Any, required_columns: Collection[str] | None = None) -> Source:
    """Open a table for reading.

    Args:
        data: A path, glob, URI, `Source`, or any in-memory table that `to_arrow` accepts.
        required_columns: If given, a data frame's other columns are omitted, which avoids converting them.

    Raises:
        InputError: If `data` does not exist or is not a readable table.
    """
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return _open_location(os.fspath(data))
    fragment = Fragment.from_table(to_arrow(data, required_columns))
    return Source("The table", fragment.schema, fragment.scan, fragment.count_rows)


def _open_location(location: str) -> Source:
    name = redact_credentials(location)
    with _wrap_read_errors(name):
        filesystem, paths = discovery.resolve_location(location)
        if not paths or filesystem.get_file_info(paths[0]).type == FileType.NotFound:
            raise InputError(f"No such file or directory: {name}")
        files = discovery.list_files(filesystem, paths)
        if (delta_root := discovery.find_delta_root(filesystem, paths)) and [delta_root] != paths:
            raise InputError(
                f"{name} is part of the Delta table {delta_root}, whose files include deleted rows. "
                "Pass the table's directory."
            )
        if delta_root:
            root = SubTreeFileSystem(delta_root, filesystem)
            fragment, partition_columns = open_delta(location if "://" in location else delta_root, root, name)
        else:
            fragment, partition_columns = _open_files(files, name)
    is_local = filesystem.type_name == "local"
    local_paths = [*paths, *(file.path for file in files if file.content is None)] if is_local else []
    return Source(
        name,
        fragment.schema,
        fragment.scan,
        count_rows=fragment.count_rows,
        is_untyped=is_untyped(fragment.schema),
        partition_columns=partition_columns,
        local_paths=list(map(Path, local_paths)),
    )


def _open_files(files: list[File], name: str) -> tuple[Fragment, list[str]]:
    if not files:
        raise InputError(f"{name} holds no files. {discovery.describe_formats()}")
    format_name = discovery.choose_format(files, name)
    (open_fragment, extensions), fragments = discovery.FORMATS[format_name], []
    for file in files:
        file_name = name if len(files) == 1 else redact_credentials(file.path)
        hint = "" if file.extension in extensions else f" {discovery.describe_formats()}"
        with _wrap_read_errors(f"{file_name} as {format_name}", hint):
            fragments.append(open_fragment(file, file_name))
    return discovery.concatenate_fragments(fragments, [file.path for file in files], name)


@contextmanager
def _wrap_read_errors(subject: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(redact_credentials(str(error)).splitlines()[:3])
        raise InputError(f"Cannot read {subject}: {cause}{hint}") from error
