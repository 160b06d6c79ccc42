"""Stream predictions into a Parquet or CSV file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from autonode.data import conversion
from autonode.errors import InputError
from autonode.support.files import stage_atomically
from autonode.support.messages import format_option

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_PARQUET_SUFFIXES = (".parquet", ".pq")
_FORMULA_PATTERN = r"^[\t\r]|^\s*[=@]|^\s*[-+]"
_SIGNED_NUMBER_PATTERN = r"^[-+][\d.,]*([eE][-+]?\d+)?$"  # a signed number, or a lone sign


def write_batches(batches: Iterator[pa.Table], path: Path) -> int:
    """Write `batches` atomically to `path`, in the format of its suffix, and return the row count."""
    suffix = path.suffix.lower()
    if suffix not in (*_PARQUET_SUFFIXES, *_DELIMITERS):
        raise InputError(f"{format_option('out')} should end in .parquet, .csv or .tsv, and {path.name!r} does not.")
    if path.is_dir():
        raise InputError(f"{format_option('out', path)} is a directory.")
    if suffix in _DELIMITERS:
        batches = map(_sanitize_for_csv, batches)
    first_batch, row_count = next(batches), 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with stage_atomically(path) as staging_path:
        if suffix in _DELIMITERS:
            options = pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[suffix])
            writer = pyarrow.csv.CSVWriter(str(staging_path), first_batch.schema, write_options=options)
        else:
            writer = pyarrow.parquet.ParquetWriter(staging_path, first_batch.schema)
        with writer:
            for batch in chain([first_batch], batches):
                writer.write_table(batch)
                row_count += len(batch)
    return row_count


def _sanitize_for_csv(table: pa.Table) -> pa.Table:
    columns = [conversion.to_plain_array(column) for column in table.columns]
    for name, column in zip(table.column_names, columns, strict=True):
        if pa.types.is_nested(column.type):
            raise InputError(f"CSV cannot hold the column {name!r}, of type {column.type}. Write Parquet.")
    names = _escape_formulas(pa.array(table.column_names, pa.large_string())).to_pylist()
    return pa.table(
        [_escape_formulas(column) if conversion.is_text(column.type) else column for column in columns], names
    )


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA_PATTERN), pc.match_substring_regex(text, _SIGNED_NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
