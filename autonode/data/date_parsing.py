"""Parse dates and times in the formats that spreadsheets and databases write.

A column's layout is `ISO`, `DAY_FIRST` or `MONTH_FIRST`. Models of formats 1 to 3 have other `strptime` formats too.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data.number_parsing import TIME_OF_DAY_PATTERN, compute_seconds
from autonode.data.text_normalization import find_blanks, normalize_text
from autonode.errors import InputError
from autonode.support.messages import format_option

ISO, DAY_FIRST, MONTH_FIRST = "ISO8601", "%d/%m/%Y", "%m/%d/%Y"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]{{0,6}}"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4}|\d\d)"
_UNAMBIGUOUS_DATES = [
    re.compile(rf"(?P<year>\d{{4}})[-/.年년 ]+(?P<month>\d\d?|{_MONTH})[-/.月월 ]+{_DAY}[.日일]?"),
    re.compile(rf"(?P<year>\d{{4}})[-/年](?P<month>\d\d?|{_MONTH})月?"),
    re.compile(rf"{_DAY}[-/. ]*(?P<month>{_MONTH})[-/., ]*{_YEAR}"),
    re.compile(rf"(?P<month>{_MONTH})[-/. ]+{_DAY}[-/., ]+{_YEAR}"),
    re.compile(rf"(?P<month>{_MONTH})[-/., ]+(?P<year>\d{{4}})"),
]
_NUMERIC_DATE = re.compile(r"(\d\d?)[-/. ] ?(\d\d?)[-/. ] ?(\d{4}|\d\d)")
_ZONE = r"(?P<utc>z|utc|gmt)?\s*(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_REWRITES = [
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? +", ""),
    (r"^(\w{3} +\d\d?) (\d\d:.*) (\d{4})$", r"\1 \3 \2"),  # C's asctime has the year last
    (r" (\d\d)\.(\d\d)\.(\d\d(\.\d+)? [ap]m)", r" \1:\2:\3"),  # Oracle's timestamps
    (r"(:\d\d:\d\d):(\d{3})", r"\1.\2"),  # SQL Server's milliseconds
]
_SAMPLE_VALUE_COUNT = 50
_NOT_A_TIME = np.datetime64("NaT", "ms")


class DateFormat(NamedTuple):
    layout: str
    placeholders: list[str]  # the few values that are not dates, such as 0000-00-00


class _ParsedCandidates(NamedTuple):
    """Each value parsed in both day/month orders, or NaT where invalid. Values with an offset are in UTC."""

    day_first: np.ndarray
    month_first: np.ndarray
    is_zoned: np.ndarray


def find_date_format(text: pa.Array, name: str) -> DateFormat | None:
    """Return the format if at least 95% of the distinct values are dates, or all but one of five or more.

    Raises:
        InputError: If the values do not show whether the day or the month comes first.
    """
    values = _remove_blanks(text).unique().drop_null()
    sample = _parse_both_orders(values[:: len(values) // _SAMPLE_VALUE_COUNT + 1])
    if not len(values) or np.mean(np.isnat(sample.day_first) & np.isnat(sample.month_first)) > 0.5:
        return None
    if not np.isnat(_parse_with_layout(values, ISO)[0]).any():
        return DateFormat(ISO, [])
    candidates = _parse_both_orders(values)
    is_unreadable = np.isnat(candidates.day_first) & np.isnat(candidates.month_first)
    if is_unreadable.sum() > max(len(values) // 20, len(values) >= 5):
        return None
    return DateFormat(_choose_layout(values, candidates, name), values.filter(is_unreadable).to_pylist())


def parse_dates(
    text: pa.Array, name: str, timezone: str | None, layout: str | None, placeholders: Collection[str] = ()
) -> pd.DatetimeIndex:
    """Return wall-clock times in `timezone`, which defaults to UTC.

    A `layout` that orders the day and the month applies to every value, regardless of the others in the batch.
    """
    encoded = _remove_blanks(text).dictionary_encode()
    values = encoded.dictionary
    times, is_zoned = _parse_with_layout(values, layout or ISO)
    if len(indices := np.flatnonzero(np.isnat(times))):
        unparsed, order = values.take(indices), re.findall("%[dm]", layout or "")
        candidates = _parse_both_orders(unparsed)
        has_order = len(order) == 2 and not str(layout).startswith("%Y")
        is_day_first = order[0] == "%d" if has_order else _choose_layout(unparsed, candidates, name) == DAY_FIRST
        times[indices], is_zoned[indices] = candidates[not is_day_first], candidates.is_zoned
        if unknown := [value for value in values.filter(np.isnat(times)).to_pylist() if value not in placeholders]:
            training = f" with the {'day' if is_day_first else 'month'} first, as in training" if has_order else ""
            raise InputError(f"Column {name!r} should hold dates{training}, but has {unknown[0][:60]!r}.")
    if timezone and is_zoned.any():
        times = np.where(is_zoned, pd.DatetimeIndex(times, tz="UTC").tz_convert(timezone).tz_localize(None), times)
    return pd.DatetimeIndex(np.append(times, _NOT_A_TIME)[encoded.indices.fill_null(-1).to_numpy()])


def _remove_blanks(text: pa.Array) -> pa.Array:
    normalized = normalize_text(text)
    return pc.if_else(find_blanks(normalized), None, normalized)


def _parse_with_layout(values: pa.Array, layout: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the times, and whether each has a UTC offset. This is much faster than `_parse_both_orders`."""
    if layout == ISO:  # pandas would also take a bare year, and words such as "today"
        values = pc.if_else(pc.match_substring_regex(values, r"^\d{4}(-\d|\d{4})"), values, None)
    times = pd.to_datetime(pd.Index(values.to_pandas(), dtype="str"), format=layout, errors="coerce", utc=True)
    is_zoned = pc.match_substring_regex(values, r":\d\d(?:\.\d+)?\s*(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$").fill_null(False)
    return times.tz_localize(None).to_numpy().astype("datetime64[ms]"), np.array(is_zoned)


def _choose_layout(values: pa.Array, candidates: _ParsedCandidates, name: str) -> str:
    day_first, month_first, _ = candidates
    only_day_first = values.filter(np.isnat(month_first) & ~np.isnat(day_first))
    only_month_first = values.filter(np.isnat(day_first) & ~np.isnat(month_first))
    hint = f"Save them as YYYY-MM-DD, or pass the column to {format_option('categorical')}."
    if len(only_day_first) and len(only_month_first):
        raise InputError(
            f"Column {name!r} has dates with the day first, such as {only_day_first[0].as_py()!r}, and with the "
            f"month first, such as {only_month_first[0].as_py()!r}. {hint}"
        )
    if len(only_day_first) or len(only_month_first):
        return DAY_FIRST if len(only_day_first) else MONTH_FIRST
    if len(ambiguous := values.filter((day_first != month_first) & ~np.isnat(day_first))):
        raise InputError(
            f"Column {name!r} has dates such as {ambiguous[0].as_py()!r}, where either the day or the month could "
            f"come first. {hint}"
        )
    return ISO


def _parse_both_orders(values: pa.Array) -> _ParsedCandidates:
    lowered = pc.utf8_lower(values)
    for pattern, replacement in _REWRITES:
        lowered = pc.replace_substring_regex(lowered, pattern, replacement)
    fields = pc.extract_regex(lowered, rf"^(?P<date>.*?\d\pL?\.?)[ t,:]+{TIME_OF_DAY_PATTERN}\s*{_ZONE}$")
    # Parse each distinct date once: even a column of unique timestamps has few.
    days = pc.coalesce(pc.struct_field(fields, "date").cast(lowered.type), lowered).dictionary_encode()
    date_candidates = np.array([_parse_date(day) for day in days.dictionary.to_pylist()], "datetime64[ms]").reshape(
        -1, 2
    )

    def get_field(field: str) -> np.ndarray:
        return pc.struct_field(fields, field).fill_null("").to_numpy(zero_copy_only=False)

    sign, hours, minutes = (get_field(field) for field in ("sign", "zone_hour", "zone_minute"))
    offsets = sum(np.where(part == "", "0", part).astype(int) * unit for part, unit in [(hours, 3600), (minutes, 60)])
    seconds = np.nan_to_num(compute_seconds(fields)) - np.where(sign == "-", -offsets, offsets)
    times = (
        date_candidates[days.indices.to_numpy()] + np.floor(seconds * 1000 + 1e-4).astype("timedelta64[ms]")[:, None]
    )
    return _ParsedCandidates(times[:, 0], times[:, 1], (sign != "") | (get_field("utc") != ""))


def _parse_date(text: str) -> tuple[np.datetime64, np.datetime64]:
    """Return the date parsed day-first and month-first."""
    if numeric := _NUMERIC_DATE.fullmatch(text):
        first, second, year = numeric.groups()
        return _create_date(year, second, first), _create_date(year, first, second)
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _UNAMBIGUOUS_DATES)), None)
    day = _create_date(**match.groupdict()) if match else _NOT_A_TIME
    return day, day


def _create_date(year: str, month: str, day: str = "1") -> np.datetime64:
    full_year = int(year) + (0 if len(year) == 4 else 2000 if int(year) < 69 else 1900)  # as `strptime` does
    month_number = int(month) if month.isdecimal() else _MONTHS.index(month[:3]) + 1
    try:
        return np.datetime64(f"{full_year:04}-{month_number:02}-{int(day):02}", "ms")
    except ValueError:
        return _NOT_A_TIME
