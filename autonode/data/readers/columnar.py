"""Read Parquet, Feather and Delta with `pyarrow.dataset`."""

from collections.abc import Iterator
from importlib import import_module, util

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import FileSystem

from autonode.data.readers.base import BATCH_ROW_COUNT, File, Fragment
from autonode.errors import InputError

_READ_OPTIONS = ds.ParquetReadOptions(coerce_int96_timestamp_unit="us")  # nanoseconds wrap around after the year 2262


def open_parquet(file: File, name: str) -> Fragment:
    scan_options = ds.ParquetFragmentScanOptions(pre_buffer=file.filesystem.type_name != "local")
    return _open_fragment(file, ds.ParquetFileFormat(_READ_OPTIONS, scan_options))


def open_feather(file: File, name: str) -> Fragment:
    return _open_fragment(file, ds.IpcFileFormat())


def open_delta(location: str, root: FileSystem, name: str) -> tuple[Fragment, list[str]]:
    """Return the table's live rows, and its partition columns.

    `root` holds the table's files. The package's own file system would run Python on Arrow's threads.
    """
    if util.find_spec("deltalake") is None:
        raise InputError(
            f"{name} is a Delta table. To read it, install autonode with its extra: pip install '.[delta]'"
        )
    deltalake = import_module("deltalake")
    try:
        table = deltalake.DeltaTable(location)
        dataset = table.to_pyarrow_dataset(filesystem=root, parquet_read_options=_READ_OPTIONS)
    except deltalake.exceptions.DeltaError as error:
        raise OSError(f"Delta: {error}") from error
    fragments = sorted(dataset.get_fragments(), key=lambda fragment: fragment.path)  # the log's order can vary
    ordered = ds.FileSystemDataset(fragments, dataset.schema, dataset.format, dataset.filesystem)
    return _create_fragment(ordered, ordered.schema), table.metadata().partition_columns


def _open_fragment(file: File, file_format: ds.FileFormat) -> Fragment:
    location = (file.path, file.filesystem) if file.content is None else (file.buffer,)
    fragment = file_format.make_fragment(*location)
    return _create_fragment(fragment, fragment.physical_schema)


def _create_fragment(rows: ds.Dataset | ds.Fragment, schema: pa.Schema) -> Fragment:
    def scan_columns(columns: list[str]) -> Iterator[pa.RecordBatch]:
        # Projecting by field, because a plain name with a dot in it would be read as a path into a struct.
        projection = {column: ds.field(column) for column in columns}
        return rows.to_batches(columns=projection, batch_size=BATCH_ROW_COUNT, batch_readahead=2, fragment_readahead=1)

    return Fragment(schema, scan_columns, rows.count_rows)
