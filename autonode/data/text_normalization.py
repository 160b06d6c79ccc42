"""Normalize text values, and recognize the markers of a missing value."""

import pyarrow as pa
import pyarrow.compute as pc

# The values that `pandas.read_csv` reads as null. A file and its data frame must give the same predictions.
NULL_MARKERS = [
    *("#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA"),
    *("NULL", "NaN", "None", "n/a", "nan", "null"),
]
_SPREADSHEET_ERRORS = ["#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"]
# In lower case. The categories of formats 1 to 3 use only `COMMON_BLANKS`.
COMMON_BLANKS = ["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "?", "-", "--", "."]
BLANKS = sorted({*COMMON_BLANKS, *map(str.lower, NULL_MARKERS), *_SPREADSHEET_ERRORS})


def normalize_text(text: pa.Array) -> pa.Array:
    """Trim whitespace, and apply Unicode NFKC normalization."""
    trimmed = pc.utf8_trim_whitespace(text)
    return trimmed if pc.all(pc.string_is_ascii(trimmed)).as_py() else pc.utf8_normalize(trimmed, "NFKC")


def find_blanks(trimmed: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(trimmed), pa.array(BLANKS))


def remove_null_markers(trimmed: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(trimmed, pa.array(NULL_MARKERS)), None, trimmed)
