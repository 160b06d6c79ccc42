"""Read delimited text as strings. The column encoders parse them, identically at training and at prediction."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from autonode.data.number_parsing import detect_decimal_mark
from autonode.data.readers.base import File, Fragment, create_untyped_schema
from autonode.data.readers.header import SAMPLE_ROW_COUNT, find_header, get_common_width
from autonode.errors import InputError

_DELIMITERS = "\t;|,"  # in a tie the first wins, since commas also occur in names and numbers
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ENCODING_SAMPLE_BYTES = 1 << 25
_DIALECT_SAMPLE_BYTES = 1 << 21
_BLOCK_BYTES = 1 << 22  # also the maximum row size


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    escape: str | None
    header_line_count: int  # including any title rows
    schema: pa.Schema


def open_delimited(file: File, name: str) -> Fragment:
    file = _convert_to_utf8(file, name)
    dialect = _detect_dialect(file, name)
    return Fragment(
        dialect.schema, lambda columns: (batch.select(columns) for batch in _scan_rows(file, name, dialect))
    )


def _convert_to_utf8(file: File, name: str) -> File:
    """Transcode the whole file if it is not UTF-8. pyarrow's transcoder thread can hang the process at exit."""
    with file.open_stream() as stream:
        sample = stream.read(_ENCODING_SAMPLE_BYTES)
    if len(sample) == _ENCODING_SAMPLE_BYTES:  # end it between two characters, in any of the encodings
        sample = sample[: (sample.rfind(b"\n") + 1) // 2 * 2]
    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9, preemptive_behaviour=False)
    if (best := match.best()) is None:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if best.encoding == "utf_8":
        return file
    try:
        with file.open_stream() as stream:
            return replace(file, content=stream.read().decode(best.encoding).encode())
    except UnicodeError as error:
        raise InputError(_describe_error(error, [], name)) from error


def _detect_dialect(file: File, name: str) -> _Dialect:
    with file.open_stream() as stream:
        text = stream.read(_DIALECT_SAMPLE_BYTES).decode("utf-8-sig", "ignore")
    # Spark writes a quote inside a field as \". Where quotes are doubled, only a quote or a field's end follows that.
    escape = "\\" if re.search(rf'\\"[^"\r\n{_DELIMITERS}]', text) else None
    samples = {delimiter: _split_sample(text, delimiter, escape) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda each: _score_rows([row for row, _ in samples[each]], each))
    header_index, names = find_header([row for row, _ in samples[delimiter]], name)
    body = [row for row, _ in samples[delimiter][header_index + 1 :] if len(row) == len(names)]
    schema = create_untyped_schema(names, detect_decimal_mark(list(zip(*body, strict=True))))
    return _Dialect(delimiter, escape, samples[delimiter][header_index][1], schema)


def _split_sample(text: str, delimiter: str, escape: str | None) -> list[tuple[list[str], int]]:
    """Return the first rows, each with the number of its last line."""
    reader, rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, escapechar=escape), []
    try:
        for row in islice(reader, SAMPLE_ROW_COUNT):
            rows.append((row, reader.line_num))
    except csv.Error:  # a field exceeds `csv.field_size_limit`; the preceding rows suffice
        pass
    return rows


def _score_rows(rows: list[list[str]], delimiter: str) -> tuple[bool, int, int]:
    """Return a sort key that prefers the most rows of equal width, or the comma if there is only one column."""
    width = get_common_width(rows)
    if width < 2 or not any(len(row) > 1 for row in rows):
        return False, 0, delimiter == ","
    return True, sum(len(row) == width for row in rows), 0


def _scan_rows(file: File, name: str, dialect: _Dialect) -> Iterator[pa.RecordBatch]:
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t\x1a{dialect.delimiter}"):
            return "skip"
        invalid_rows.append(row)
        return "error"

    column_names = [str(index) for index in range(len(dialect.schema))]
    options = (
        pyarrow.csv.ReadOptions(
            use_threads=False,  # with threads, errors have no row numbers
            block_size=_BLOCK_BYTES,
            skip_rows=dialect.header_line_count - 1,  # the header is read as a row, so that there is always one
            column_names=column_names,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            escape_char=dialect.escape or False,
            newlines_in_values=True,
            ignore_empty_lines=len(column_names) > 1,  # with one column, an empty line is a missing value
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )
    header, last_cell = None, None
    try:
        with file.open_stream() as stream:
            for batch in filter(len, pyarrow.csv.open_csv(stream, *options)):
                last_cell = batch.columns[-1][-1].as_py()
                if header is None:
                    header, batch = [column[0] for column in batch.columns], batch[1:]
                yield pa.RecordBatch.from_arrays(_drop_repeated_headers(batch, header).columns, schema=dialect.schema)
    except pa.ArrowInvalid as error:
        raise InputError(_describe_error(error, invalid_rows, name)) from error
    if last_cell and re.search(r"[\r\n]", last_cell) and not _ends_with_quote(file):
        raise InputError(
            f"{name} has a quote that is never closed, so the rest of the file would be one field. "
            f"It comes before {last_cell[:60]!r}."
        )


def _drop_repeated_headers(batch: pa.RecordBatch, header: list[pa.Scalar]) -> pa.RecordBatch:
    """Drop the repeated headers of concatenated files. With one column, they are kept as possible values."""
    pairs = [(column, cell) for column, cell in zip(batch.columns, header, strict=True) if cell.is_valid]
    if len(pairs) < 2 or not pc.any(pc.equal(*pairs[-1])).as_py():
        return batch
    # A later file's byte order mark stays in its first cell.
    matches = (pc.equal(pc.utf8_ltrim(column, "\ufeff"), cell) for column, cell in pairs)
    return batch.filter(pc.invert(reduce(pc.and_, matches).fill_null(False)))


def _describe_error(error: Exception, invalid_rows: list[pyarrow.csv.InvalidRow], name: str) -> str:
    if invalid_rows:
        row = invalid_rows[0]
        return (
            f"Row {row.number} of {name} has a different number of fields from the header: {row.actual_columns}, "
            f"not {row.expected_columns}. It starts with {row.text[:60]!r}."
        )
    if isinstance(error, UnicodeError) or "UTF8" in str(error):
        return f"{name} is not all in one encoding. Save it as UTF-8. ({error})"
    if "straddl" in str(error):
        return f"{name} has a quote that is never closed, or a row of over {_BLOCK_BYTES >> 20} MiB."
    return f"Cannot read {name} as CSV: {error}"


def _ends_with_quote(file: File) -> bool:
    tail = b""
    with file.open_stream() as stream:
        while block := stream.read(_BLOCK_BYTES):
            tail = block.rstrip() or tail
    return tail.endswith(b'"')
