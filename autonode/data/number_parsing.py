"""Parse numbers as spreadsheets and databases write them: with currencies, separators, units, or as times of day."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data.text_normalization import BLANKS, find_blanks, normalize_text
from autonode.errors import InputError
from autonode.support.messages import format_option

_PLAIN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_PATTERNS_BY_DECIMAL_MARK = {
    ".": r"^[-+]?([1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3}|\d*)(\.\d*)?(e[-+]?\d+)?$",  # the second is India's
    ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[-+]?\d+)?$",
}
_NUMERAL = re.compile(r"-?\d[\d.,]*")
_CURRENCY = r"(?:[a-z]{0,2}\p{Sc}|usd|eur|gbp|jpy|cny|inr|chf|cad|aud|sek|nok|dkk|pln|brl|rs\.?|kr\.?|zł|kč|元|円)"
_POINT_CURRENCY = r"^[-+(]*(us)?[$£¥₹]"  # where these lead, a comma marks thousands
_CLEANING_RULES = [
    (rf"^([-+(\x{{2212}}]?)\s*{_CURRENCY}\s*", r"\1"),
    (rf"\s*(?:{_CURRENCY}|%)(\)?)$", r"\1"),
    (r"^\((.*)\)$|^\x{2212}(.*)|^([\d.,]+)-$", r"-\1\2\3"),
    (r"(\d)[ '\x{2019}](\d{3})", r"\1\2"),
    (r"(\d)[ '\x{2019}](\d{3})", r"\1\2"),  # again, because the groups overlap
    ("^true$", "1"),
    ("^false$", "0"),
]
TIME_OF_DAY_PATTERN = (
    r"(?P<hour>\d{1,3}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*(?:(?P<half>[ap])\.?m\.?)?"
)
_DURATION = rf"^(?:(?P<days>-?\d+) days?,? \+?)?{TIME_OF_DAY_PATTERN}$"
_ANNOTATED = r"^(?P<before>[<>≤≥~≈]?=?)\s*(?P<number>[-+]?\p{Sc}?[.,]?\d[\d.,]*)\s*(?P<after>(?:\D{1,12}[23]?)?)$"


class ParsedNumbers(NamedTuple):
    numbers: np.ndarray  # float64, with NaN where a value is blank or unreadable
    unreadable: list[str]  # the distinct values that are neither numbers nor blanks
    decimal_mark: str | None


def is_zero_padded_code(distinct: pa.Array) -> bool:
    """Return whether leading zeros are significant, as in 00501. A single `05` among amounts is a typo."""
    digits = distinct.filter(pc.match_substring_regex(distinct, r"^\d+$"))
    padded = digits.filter(pc.match_substring_regex(digits, r"^0\d"))
    if not len(padded) or (len(padded) == 1 and padded[0].as_py().lstrip("0") in digits.to_pylist()):
        return False
    is_fixed_width = 2 * len(digits) > len(distinct) and len(pc.utf8_length(digits).unique()) == 1
    return is_fixed_width or 20 * len(padded) > len(distinct)


def is_numeric_text(distinct: pa.Array) -> bool:
    """Return whether most of a sample of `distinct` looks numeric. This is a cheap test before `parse_numbers`."""
    sample = pc.utf8_lower(distinct[:: len(distinct) // 1000 + 1])
    sample = sample.filter(pc.invert(find_blanks(sample)))
    if not len(sample) or is_zero_padded_code(sample):
        return False
    pattern = rf"^[^\pL]*\d[^\pL]*(e[-+]?\d+)?$|{_DURATION}"
    return pc.mean(pc.match_substring_regex(_clean_numerals(sample), pattern)).as_py() > 0.5


def parse_numbers(text: pa.Array, name: str, decimal_mark: str | None) -> ParsedNumbers:
    """Parse text as numbers. Times of day and durations become seconds.

    `decimal_mark` is the one detected in the file or at training. It resolves a value such as `1,200`.

    Raises:
        InputError: If a value is ambiguous, and the decimal mark is unknown or inconsistent.
    """
    if decimal_mark != "," or not pc.any(pc.match_substring(text, ".")).as_py():
        with suppress(pa.ArrowInvalid):
            return ParsedNumbers(text.cast(pa.float64()).to_numpy(zero_copy_only=False), [], None)
    encoded = text.dictionary_encode()
    lowered = pc.utf8_lower(normalize_text(encoded.dictionary))
    cleaned = _clean_numerals(lowered)
    has_point_currency = bool(pc.any(pc.match_substring_regex(lowered, _POINT_CURRENCY)).as_py())
    mark = _choose_decimal_mark(cleaned, name, decimal_mark, has_point_currency)
    marks = ",." if mark == "," else ".,"  # the second is a fallback for values that the first cannot parse
    numbers = pc.coalesce(*(_parse_numerals(cleaned, each) for each in marks))
    if pc.any(pc.match_substring(lowered, ":")).as_py():
        numbers = pc.coalesce(
            numbers, pa.array(compute_seconds(pc.extract_regex(lowered, _DURATION)), from_pandas=True)
        )
    is_blank = pc.or_(find_blanks(lowered), pc.equal(cleaned, "-"))  # a spreadsheet's accounting format writes "$ -"
    unreadable = encoded.dictionary.filter(pc.and_not(numbers.is_null(), is_blank)).to_pylist()
    return ParsedNumbers(numbers.take(encoded.indices).to_numpy(zero_copy_only=False), unreadable, mark)


def split_notes(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the numeral of each value, such as `0.5` of `<0.5 mg`, and its note, `<# mg`. Either may be null.

    A value that does not start with its number, such as `see order 12`, is only a note.
    """
    lowered = pc.utf8_lower(normalize_text(text))
    lowered = pc.if_else(find_blanks(lowered), None, lowered)
    is_plain = pc.match_substring_regex(_clean_numerals(lowered), rf"{_PLAIN}|^[-+]?[\d.,]+$")
    parts = pc.extract_regex(lowered, _ANNOTATED)
    before, number, after = (pc.struct_field(parts, field).cast(text.type) for field in ("before", "number", "after"))
    unit_notes = pc.utf8_rtrim_whitespace(pc.binary_join_element_wise(before, after, pa.scalar("# ", text.type)))
    notes = pc.coalesce(unit_notes, pc.replace_substring_regex(lowered, r"\d+", "#"))
    return pc.if_else(is_plain, lowered, number), pc.if_else(is_plain, None, notes)


def compute_seconds(fields: pa.StructArray) -> np.ndarray:
    """Return seconds from the groups of `TIME_OF_DAY_PATTERN` and an optional `days`, with NaN for null."""

    def read_field(name: str) -> np.ndarray:
        text = pc.replace_substring(pc.struct_field(fields, name), ",", ".")
        return pc.if_else(pc.equal(text, ""), "0", text).cast(pa.float64()).to_numpy(zero_copy_only=False)

    hours, half = read_field("hour"), pc.struct_field(fields, "half").fill_null("").to_numpy(zero_copy_only=False)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "p"))
    days = read_field("days") if "days" in fields.type.names else 0
    return ((days * 24 + hours) * 60 + read_field("minute")) * 60 + read_field("second")


def detect_decimal_mark(columns: Sequence[Sequence[str]]) -> str | None:
    """Return the decimal mark that a file's `columns` use unambiguously, or None for neither or both."""
    numerals: list[str] = []
    for column in columns:
        column_numerals = [cell for cell in column if _NUMERAL.fullmatch(cell)]
        numerals += (
            column_numerals
            if 10 * len(column_numerals) > 9 * sum(cell.lower() not in BLANKS for cell in column)
            else []
        )
    marks = _find_unambiguous_marks(pa.array(numerals, pa.string()))
    return marks.pop() if len(marks) == 1 else None


def _clean_numerals(lowered: pa.Array) -> pa.Array:
    for pattern, replacement in _CLEANING_RULES:
        lowered = pc.replace_substring_regex(lowered, pattern, replacement)
    return lowered


def _parse_numerals(cleaned: pa.Array, mark: str) -> pa.Array:
    normalized = pc.replace_substring(pc.replace_substring(cleaned, "," if mark == "." else ".", ""), ",", ".")
    matches_mark = pc.match_substring_regex(cleaned, rf"{_PATTERNS_BY_DECIMAL_MARK[mark]}|^[^.,]*$")
    return pc.if_else(pc.and_(matches_mark, pc.match_substring_regex(normalized, _PLAIN)), normalized, None).cast(
        pa.float64()
    )


def _find_unambiguous_marks(cleaned: pa.Array) -> set[str]:
    """Return each decimal mark that at least one value requires."""
    point, comma = (pc.match_substring_regex(cleaned, _PATTERNS_BY_DECIMAL_MARK[mark]) for mark in ".,")
    has_digit = pc.match_substring_regex(cleaned, r"\d")
    pairs = {".": (point, comma), ",": (comma, point)}
    return {mark for mark, pair in pairs.items() if pc.any(pc.and_(pc.and_not(*pair), has_digit)).as_py()}


def _choose_decimal_mark(cleaned: pa.Array, name: str, known_mark: str | None, has_point_currency: bool) -> str | None:
    """Return the column's decimal mark. Given `known_mark`, no row may change how another row is parsed."""
    detected_marks = _find_unambiguous_marks(cleaned)
    matches_both = pc.and_(
        *(pc.match_substring_regex(cleaned, pattern) for pattern in _PATTERNS_BY_DECIMAL_MARK.values())
    )
    ambiguous = cleaned.filter(pc.and_(matches_both, pc.match_substring_regex(cleaned, r"\d[.,]\d"))).to_pylist()
    if len(detected_marks) == 1 and not (ambiguous and known_mark and {known_mark} != detected_marks):
        return detected_marks.pop()
    if not detected_marks and (known_mark or has_point_currency):
        return known_mark or "."
    if ambiguous := [value for value in ambiguous if detected_marks or "," in value]:
        raise InputError(
            f"Column {name!r} has {ambiguous[0]!r}, where the {'comma' if ',' in ambiguous[0] else 'point'} could mark "
            "thousands or decimals. Save the column without thousands separators, or pass it to "
            f"{format_option('categorical')}."
        )
    return known_mark
