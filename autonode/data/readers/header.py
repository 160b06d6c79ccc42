"""Find the header among the first rows of a CSV file or a spreadsheet."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from autonode.data.text_normalization import BLANKS
from autonode.errors import InputError

SAMPLE_ROW_COUNT = 200
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|\d{4}-\d\d-\d\d[\d :.T]*")  # or an ISO date
_MAX_PREAMBLE_ROW_COUNT = 20  # of several cells, such as a key and a value
_MIN_AXIS_LENGTH = 8  # increasing numbers, such as wavelengths, that are too many to be a row's values by chance

type Rows = Sequence[Sequence[str]]


def find_header(rows: Rows, name: str) -> tuple[int, list[str]]:
    """Return the header's index in `rows`, and the column names.

    A spreadsheet pads a title to the table's width, so the header is the first row that is more than half full.

    Raises:
        InputError: If there is no row, or the first one holds values.
    """
    rows = [[cell.strip() for cell in row] for row in rows]
    if not (filled_rows := [row for row in rows if any(row)]):
        raise InputError(f"{name} is empty.")
    width = len({index for row in filled_rows for index, cell in enumerate(row[: get_common_width(rows)]) if cell})
    full_indices = (index for index, row in enumerate(rows) if _is_full(row, width))
    index = next(full_indices, rows.index(filled_rows[0]))
    skipped = [row for row in rows[:index] if sum(map(bool, row)) > 1]
    if len(skipped) > _MAX_PREAMBLE_ROW_COUNT or any(_NUMBER.fullmatch(row[0]) for row in skipped):
        index = rows.index(skipped[0])  # they are a narrower table, not a title
    if (value := _find_data_value(rows[index], rows[index + 1 :])) is not None:
        raise InputError(
            f"{name} seems to have no header: its first row has the value {value[:60]!r} where a column name "
            "should be. Add a first line that names the columns."
        )
    return index, [cell or f"Unnamed: {column_index}" for column_index, cell in enumerate(rows[index])]


def get_common_width(rows: Rows) -> int:
    """Return the most frequent field count of the non-empty rows. A tie goes to the later row."""
    widths = Counter(len(row) for row in reversed(rows) if any(row))
    return widths.most_common(1)[0][0] if widths else 0


def _is_full(row: Sequence[str], width: int) -> bool:
    """Return whether most cells are filled. A two-column header may lack the first name, as for a pandas index."""
    return 2 * sum(map(bool, row)) > width or (width == len(row) == 2 and not row[0] and bool(row[1]))


def _find_data_value(header: Sequence[str], body: Rows) -> str | None:
    """Return a cell that shows `header` to be a row of data, unless another shows it to be a header."""
    numbers, repeated = [], []
    for index, cell in enumerate(header):
        column = [row[index] for row in body if index < len(row) and row[index].lower() not in BLANKS]
        if cell.lower() in BLANKS or not column:
            continue
        if _NUMBER.fullmatch(cell):
            numbers.append(cell)
        elif 2 * sum(bool(_NUMBER.fullmatch(value)) for value in column) > len(column):
            return None  # a word above numbers
        elif cell in column and list(header) not in body:  # joined files repeat their whole header
            repeated.append(cell)
        elif 10 * len(set(column)) < len(column):
            return None  # not one of the column's few levels
    return repeated[0] if repeated else numbers[0] if numbers and not _is_axis(numbers) else None


def _is_axis(cells: Sequence[str]) -> bool:
    """Return whether numeric column names form a sequence, such as indices or years."""
    if all(cell.isdecimal() for cell in cells):
        steps = {second - first for first, second in pairwise(map(int, cells))}
        if steps == {1} or (not steps and cells[0] == "0") or all(1900 <= int(cell) <= 2100 for cell in cells):
            return True
    keys = [cell if cell[4:5] == "-" else f"{float(cell.replace(',', '.')):030.9f}" for cell in cells]
    return len(keys) >= _MIN_AXIS_LENGTH and (keys == sorted(set(keys)) or keys == sorted(set(keys), reverse=True))
