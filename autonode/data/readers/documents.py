"""Read spreadsheets and JSON Lines, which are loaded entirely into memory."""

import io

import pandas as pd
import pyarrow as pa
import pyarrow.json

from autonode.data.readers.base import File, Fragment
from autonode.data.readers.frames import convert_column
from autonode.data.readers.header import SAMPLE_ROW_COUNT, find_header
from autonode.errors import InputError

_MAX_NOTE_ROW_COUNT = 10  # a sheet with no more than this is not a second table


def open_json_lines(file: File, name: str) -> Fragment:
    with file.open_stream() as stream:
        return Fragment.from_table(pyarrow.json.read_json(stream))


def open_spreadsheet(file: File, name: str) -> Fragment:
    from python_calamine import CalamineError

    try:
        with file.open_stream() as stream:
            options = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
            sheets = pd.read_excel(io.BytesIO(stream.read()), sheet_name=None, engine="calamine", **options)
    except CalamineError as error:
        raise OSError(str(error)) from error
    if len(sheet_names := [sheet_name for sheet_name, sheet in sheets.items() if len(sheet) > _MAX_NOTE_ROW_COUNT]) > 1:
        raise InputError(f"{name} has tables on the sheets {sheet_names}. Save the one to use in a file of its own.")
    sheet = max(sheets.values(), key=len).dropna(axis=1, how="all")
    header_index, names = find_header(sheet[:SAMPLE_ROW_COUNT].fillna("").astype(str).to_numpy().tolist(), name)
    return Fragment.from_table(
        pa.table([convert_column(column) for _, column in sheet[header_index + 1 :].items()], names)
    )
