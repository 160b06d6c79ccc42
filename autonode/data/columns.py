"""Column types and their encoders. All encoding parameters are fixed at training and saved with the model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data import conversion
from autonode.data.number_parsing import parse_numbers, split_notes
from autonode.data.precision import apply_knots
from autonode.data.table import MISSING, RESERVED_CODE_COUNT, UNKNOWN
from autonode.data.text_normalization import BLANKS, COMMON_BLANKS, NULL_MARKERS, remove_null_markers
from autonode.errors import InputError
from autonode.support.serialization import Serializer

_MAX_MAGNITUDE = 1e30  # leaves float32 headroom for the families' arithmetic
_MILLISECONDS_PER_DAY = 86_400_000
TERM_PREFIX_LENGTH, _NGRAM_PREFIX_LENGTH = 200, 4000  # in characters; they bound the cost of a row
UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


@dataclass(frozen=True)
class Column:
    """The encoder of one source column."""

    path: list[str]  # the top-level name, then any nested struct fields

    role: ClassVar[str]  # the type's name in saved models and in summaries

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def feature_names(self) -> list[str]:
        """The name of each encoded feature, in order."""
        return [self.role]

    @cached_property
    def width(self) -> int:
        return len(self.feature_names)

    def encode(self, column: pa.Array) -> np.ndarray:
        """Return the features, shape (width, row_count), or (row_count,) if `width` is 1."""
        raise NotImplementedError

    def adapt_to_file(self, decimal_mark: str | None) -> "Column":
        """Return this column with the decimal mark of the file being read, which overrides the one from training."""
        if decimal_mark and isinstance(self, NumericColumn | AnnotatedNumericColumn):
            return replace(self, decimal_mark=decimal_mark)
        return self


@dataclass(frozen=True)
class NumericColumn(Column):
    # Float32 would lose the differences between values that are far from zero, huge or tiny.
    offset: float = 0.0
    scale: float = 1.0
    decimal_mark: str | None = None
    placeholders: list[str] | None = None  # non-numeric training values, which count as missing
    knots: list[list[float]] | None = None  # from `precision.find_knots`; if set, replaces `offset` and `scale`

    role = "number"

    def encode(self, column: pa.Array) -> np.ndarray:
        return self.rescale_numbers(
            conversion.to_numbers(column, self.name, self.decimal_mark, self.placeholders or ())
        )

    def rescale_numbers(self, numbers: np.ndarray) -> np.ndarray:
        if self.knots:
            numbers = apply_knots(numbers, self.knots)
        elif (self.offset, self.scale) != (0, 1):
            with np.errstate(over="ignore"):
                numbers = (numbers - self.offset) / self.scale
        return numbers.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)

    def encode_scalar(self, number: float) -> float:
        """Encode one number as `encode` does, without the overhead of an array."""
        if self.knots:
            return float(self.rescale_numbers(np.array([number], float))[0])
        return min(max((float(number) - self.offset) / self.scale, -_MAX_MAGNITUDE), _MAX_MAGNITUDE)  # NaN is kept


@dataclass(frozen=True)
class AnnotatedNumericColumn(Column):
    """Numbers mixed with units, bounds and notes, such as `12 kg`, `<0.5` and `not measured`."""

    notes: list[str]  # the most frequent, with numbers replaced by #
    offset: float
    scale: float
    decimal_mark: str | None
    unreadable_count: int  # training rows with a note and no number

    role = "number with notes"

    @property
    def feature_names(self) -> list[str]:
        return ["number", *(f"has the note {note}" for note in self.notes), "has another note"]

    def encode(self, column: pa.Array) -> np.ndarray:
        features, numeric_column = (
            np.zeros((self.width, len(column))),
            NumericColumn(self.path, self.offset, self.scale),
        )
        if not conversion.is_text(column.type):
            features[0] = numeric_column.encode(column)
            return features
        numerals, notes = split_notes(column)
        features[0] = numeric_column.rescale_numbers(parse_numbers(numerals, self.name, self.decimal_mark).numbers)
        row_indices = np.flatnonzero(notes.is_valid())
        indices = pc.index_in(notes.drop_null(), pa.array(self.notes, notes.type)).fill_null(len(self.notes))
        features[1 + indices.to_numpy(), row_indices] = 1
        return features


@dataclass(frozen=True)
class CategoricalColumn(Column):
    """Integer codes: `MISSING`, `UNKNOWN`, then one for each of `levels`."""

    levels: list[str]  # in descending order of frequency
    ignores_case: bool = False  # False in formats 1 to 3, where a level in another case is unseen

    role = "category"

    @cached_property
    def codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels, RESERVED_CODE_COUNT)}

    @cached_property
    def _codes_by_canonical_form(self) -> dict[str, int]:
        return {conversion.to_canonical_form(level): code for level, code in reversed(self.codes.items())}

    @cached_property
    def _codes_by_folded_case(self) -> dict[str, int]:
        """Codes by case-folded level. A key that several levels share maps to `UNKNOWN`."""
        codes: dict[str, int] = {}
        for level, code in self.codes.items() if self.ignores_case else ():
            codes[casefold_level(level)] = UNKNOWN if casefold_level(level) in codes else code
        return codes

    def encode(self, column: pa.Array) -> np.ndarray:
        text = column if conversion.is_text(column.type) else conversion.to_text(column, self.name)
        encoded = text.dictionary_encode()
        levels = conversion.to_text(encoded.dictionary, self.name).to_pylist()
        codes = [
            MISSING if level is None else self.codes.get(level) or self._find_fallback_code(level) for level in levels
        ]
        return np.array([*codes, MISSING], np.int32)[encoded.indices.fill_null(-1).to_numpy()]

    def _find_fallback_code(self, level: str) -> int:
        if code := self._codes_by_canonical_form.get(conversion.to_canonical_form(level)):
            return code
        unmatched = MISSING if level.lower() in (BLANKS if self.ignores_case else COMMON_BLANKS) else UNKNOWN
        # pandas reads `None` as null, so it is not a variant of a level `none`.
        return unmatched if level in NULL_MARKERS else self._codes_by_folded_case.get(casefold_level(level), unmatched)


@dataclass(frozen=True)
class DatetimeColumn(Column):
    """The elapsed days since `origin`, and calendar features."""

    origin: float  # in days since 1970
    has_time: bool
    timezone: str | None
    layout: str | None  # of text values; see `date_parsing`
    omitted_features: list[str] | None = None
    placeholders: list[str] | None = None  # training values that are not dates, which count as missing
    year_start: int = 0  # 366 is added to days of the year up to this one, to move the wraparound off 1 January

    role = "date"

    @property
    def feature_names(self) -> list[str]:
        return [name for name in self._all_feature_names if name not in (self.omitted_features or ())]

    @cached_property
    def _all_feature_names(self) -> list[str]:
        elapsed_name = f"days since {np.datetime64(int(self.origin), 'D')}"
        return [elapsed_name, "day of the year", "day of the month", "weekday", "hour"][: 4 + self.has_time]

    def shift_day_of_year(self, day_of_year: np.ndarray) -> np.ndarray:
        return day_of_year + 366 * (day_of_year <= self.year_start)

    def encode(self, column: pa.Array) -> np.ndarray:
        datetimes = conversion.to_datetimes(column, self.name, self.timezone, self.layout, self.placeholders or ())
        days = to_epoch_days(datetimes.to_numpy())
        day_of_year = self.shift_day_of_year(np.asarray(datetimes.day_of_year))
        features = [days - self.origin, day_of_year, datetimes.day, datetimes.day_of_week, days % 1 * 24]
        features_by_name = dict(zip(self._all_feature_names, features, strict=False))
        return np.array([features_by_name[name] for name in self.feature_names], np.float64)


@dataclass(frozen=True)
class TextColumn(Column):
    """Free text: its length, and an indicator for each frequent word or bigram. The text stage reads its n-grams."""

    terms: list[str]
    # Both are False in formats 1 to 3.
    splits_characters: bool = False  # of scripts that have no spaces between words
    removes_null_markers: bool = False
    # Whether the text is in `Table.texts`, and `terms` are sought only in its prefix. False in formats 1 to 4.
    has_ngrams: bool = False

    role = "text"

    @property
    def feature_names(self) -> list[str]:
        return ["length", *(f"has {term}" for term in self.terms)]

    def encode(self, column: pa.Array) -> np.ndarray:
        text = self._read_text(column)
        features = np.zeros((self.width, len(text)), np.float32)
        features[0] = pc.utf8_length(text).to_numpy(zero_copy_only=False)
        text = truncate_text(text, TERM_PREFIX_LENGTH) if self.has_ngrams else text
        terms, row_indices = tokenize_text(text, self.splits_characters)
        term_indices = pc.index_in(terms, pa.array(self.terms, terms.type)).fill_null(-1).to_numpy()
        features[1 + term_indices[term_indices >= 0], row_indices[term_indices >= 0]] = 1
        return features

    def encode_text(self, column: pa.Array) -> pa.LargeStringArray:
        """Return the column of `Table.texts`: each value's lowercase prefix, which is empty for a missing value."""
        return pc.utf8_lower(truncate_text(self._read_text(column), _NGRAM_PREFIX_LENGTH)).fill_null("")

    def _read_text(self, column: pa.Array) -> pa.Array:
        text = conversion.to_text(column, self.name)
        return remove_null_markers(text) if self.removes_null_markers else text


@dataclass(frozen=True)
class VectorColumn(Column):
    """Fixed-length lists of numbers, with one feature per element."""

    length: int

    role = "vector"

    @property
    def feature_names(self) -> list[str]:
        return [f"element {index}" for index in range(self.length)]

    def encode(self, column: pa.Array) -> np.ndarray:
        features = np.full((len(column), self.length), np.nan)
        if column.null_count < len(column):
            lengths = pc.list_value_length(column).unique() if conversion.is_list(column.type) else pa.array([0])
            if lengths.drop_null().to_pylist() != [self.length]:
                raise InputError(f"Column {self.name!r} should hold lists of {self.length} numbers.")
            numbers = conversion.to_numbers(conversion.to_plain_array(column.flatten()), self.name)
            features[np.asarray(column.is_valid())] = numbers.reshape(-1, self.length)
        return features.T.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


COLUMN_SERIALIZERS: dict[str, Serializer[Any]] = {  # by `role`
    "number": Serializer(NumericColumn, "path", "offset", "scale", "decimal_mark", "placeholders", "knots"),
    "number with notes": Serializer(
        AnnotatedNumericColumn, "path", "notes", "offset", "scale", "decimal_mark", "unreadable_count"
    ),
    "category": Serializer(CategoricalColumn, "path", "levels", "ignores_case"),
    "date": Serializer(
        DatetimeColumn,
        "path",
        "origin",
        timed="has_time",
        zone="timezone",
        layout="layout",
        omitted_parts="omitted_features",
        placeholders="placeholders",
        year_start="year_start",
    ),
    "text": Serializer(TextColumn, "path", "terms", "splits_characters", "removes_null_markers", "has_ngrams"),
    "vector": Serializer(VectorColumn, "path", "length"),
}


def casefold_level(level: str) -> str:
    """Normalize the variations of manual entry: case and a trailing period."""
    return level.casefold().removesuffix(".")


def to_epoch_days(datetimes: np.ndarray) -> np.ndarray:
    """Convert datetime64[ms] values to fractional days since 1970, with NaN for NaT."""
    return np.where(np.isnat(datetimes), np.nan, datetimes.view(np.int64) / _MILLISECONDS_PER_DAY)


def truncate_text(text: pa.Array, max_length: int) -> pa.Array:
    """Return the first `max_length` characters of each value."""
    is_short = (pc.max(pc.binary_length(text)).as_py() or 0) <= max_length
    return text if is_short else pc.utf8_slice_codeunits(text, 0, max_length)


def tokenize_text(text: pa.Array, splits_characters: bool) -> tuple[pa.Array, np.ndarray]:
    """Return all lowercase words and bigrams, and the row index of each."""
    if splits_characters:
        text = pc.replace_substring_regex(text, rf"{UNSPACED_CHARACTER}\pM*", r" \0 ")
    word_lists = pc.split_pattern_regex(pc.utf8_lower(text), r"[^\pL\pM\pN]+")
    words = word_lists.flatten()
    is_nonempty = np.asarray(pc.not_equal(words, ""))
    words, row_indices = words.filter(is_nonempty), pc.list_parent_indices(word_lists).to_numpy()[is_nonempty]
    pair_starts = np.flatnonzero(row_indices[1:] == row_indices[:-1])
    pairs = pc.binary_join_element_wise(
        words.take(pair_starts), words.take(pair_starts + 1), pa.scalar(" ", words.type)
    )
    return pa.concat_arrays([words, pairs]), np.concatenate([row_indices, row_indices[pair_starts]])
