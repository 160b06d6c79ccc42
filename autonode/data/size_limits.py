"""Reject a table that has too few rows, has too many features, or does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from autonode.data.sources import Source
from autonode.errors import InputError
from autonode.support.messages import format_option
from autonode.support.system import get_memory_limit

MIN_ROW_COUNT = 10
MAX_FEATURE_COUNT = 20_000
_BYTES_PER_CELL = 12  # three float32 copies


def check_source_size(source: Source, column_count: int) -> None:
    """Check the column count and, if the metadata gives the row count, the memory requirement."""
    if column_count > MAX_FEATURE_COUNT:
        raise InputError(f"{source.name} has {column_count:,} columns, and the limit is {MAX_FEATURE_COUNT:,}.")
    if source.count_rows is None:
        return
    required_bytes = source.count_rows() * column_count * _BYTES_PER_CELL
    if required_bytes > (memory_limit := get_memory_limit()):
        raise InputError(
            f"{source.name} needs about {required_bytes / 2**30:.1f} GiB of memory, and this process may use "
            f"{memory_limit / 2**30:.1f} GiB. {_format_memory_hint()}"
        )


def check_row_count(source: Source, row_count: int) -> None:
    if row_count < MIN_ROW_COUNT:
        raise InputError(f"{source.name} has {row_count} rows with a target, and a search needs {MIN_ROW_COUNT}.")


def check_feature_count(feature_count: int) -> None:
    if feature_count > MAX_FEATURE_COUNT:
        raise InputError(
            f"The columns encode to {feature_count:,} features or more, and the limit is {MAX_FEATURE_COUNT:,}."
        )


@contextmanager
def wrap_memory_errors(source: Source) -> Iterator[None]:
    """Convert `MemoryError` to `InputError`. A text file's size is unknown until it is read."""
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{source.name} does not fit in this process's memory. {_format_memory_hint()}") from error


def _format_memory_hint() -> str:
    return f"Search on a sample of the rows, or pass some columns to {format_option('drop')}."
