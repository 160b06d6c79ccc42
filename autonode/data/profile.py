"""Profile each training column, and detect input columns that deviate grossly from their profiles."""

from dataclasses import dataclass

import numpy as np

from autonode.data.columns import CategoricalColumn, Column, NumericColumn
from autonode.data.schema import Schema
from autonode.data.table import MISSING, UNKNOWN, Table
from autonode.support.serialization import Serializer

MIN_ROW_COUNT = 10  # fewer rows cannot show that a column, and not a value, is wrong
_SAMPLE_CELL_COUNT = 1_000_000
_MIN_SAMPLE_ROW_COUNT = 2000
_MAGNITUDE_QUANTILES = (0.05, 0.95)
_MAGNITUDE_MARGIN = 2.0
_MIN_STANDARD_ERRORS = 4.0


@dataclass(frozen=True)
class ColumnProfile:
    missing_fraction: float
    unusual_fraction: float = 0.0  # a category's unseen levels, or a number's values outside `magnitudes`
    magnitudes: list[float] | None = None  # the usual range of a number's nonzero absolute values


PROFILE_SERIALIZER = Serializer(ColumnProfile, "missing_fraction", "unusual_fraction", "magnitudes")


def build_profile(schema: Schema, table: Table) -> list[ColumnProfile]:
    """Return a profile for each of `schema.columns`."""
    sample_size = max(_SAMPLE_CELL_COUNT // table.width, _MIN_SAMPLE_ROW_COUNT)
    if len(table) > sample_size:
        table = table.take(np.random.default_rng(0).choice(len(table), sample_size, replace=False))
    profiles = []
    for column, features in schema.iterate_features(table):
        magnitudes = None
        if (
            isinstance(column, NumericColumn)
            and not column.knots
            and len(present := np.sort(_compute_magnitudes(column, features)))
        ):
            low, high = (float(present[round(level * (len(present) - 1))]) for level in _MAGNITUDE_QUANTILES)
            magnitudes = [low / _MAGNITUDE_MARGIN, high * _MAGNITUDE_MARGIN]
        missing_count, unusual_count, compared_count = _count_values(column, features, magnitudes)
        profiles.append(ColumnProfile(missing_count / len(table), unusual_count / max(compared_count, 1), magnitudes))
    return profiles


class InputCheck:
    """Accumulates counts of missing and unusual values over the batches of one input."""

    def __init__(self, schema: Schema, profiles: list[ColumnProfile] | None) -> None:
        self._schema, self._profiles, self._row_count = schema, profiles or [], 0
        self._counts = np.zeros((len(self._profiles), 3), np.int64)

    def count_values(self, table: Table) -> Table:
        """Count the rows of `table`, and return it."""
        if self._profiles and len(table) + self._row_count >= MIN_ROW_COUNT:
            self._row_count += len(table)
            column_major = Table(np.asfortranarray(table.numbers), np.asfortranarray(table.codes), table.cardinalities)
            pairs = zip(self._schema.iterate_features(column_major), self._profiles, strict=True)
            self._counts += [_count_values(*each, profile.magnitudes) for each, profile in pairs]
        return table

    def describe_problems(self) -> list[str]:
        """Return one message for each column that deviates from its profile."""
        problems: dict[str, str] = {}
        for column, profile, counts in zip(self._schema.columns, self._profiles, self._counts.tolist(), strict=False):
            missing_count, unusual_count, compared_count = counts
            if _is_excessive(missing_count, self._row_count, profile.missing_fraction):
                problem = f"is missing in {missing_count:,} of {self._row_count:,} rows"
                training_fraction = profile.missing_fraction
            elif _is_excessive(unusual_count, compared_count, profile.unusual_fraction):
                kind = "levels that training never saw"
                if profile.magnitudes:
                    kind = "magnitudes outside {:.3g} to {:.3g}".format(*profile.magnitudes)
                problem = f"has {kind} in {unusual_count:,} of {self._row_count:,} rows"
                training_fraction = profile.unusual_fraction
            else:
                continue
            problems.setdefault(column.name, f"{problem}, against {training_fraction:.0%} in training")
        return [f"Column {name!r} {problem}." for name, problem in problems.items()]


def _compute_magnitudes(column: NumericColumn, features: np.ndarray) -> np.ndarray:
    values = features[:, 0]
    if (column.offset, column.scale) != (0, 1):
        values = values.astype(np.float64) * column.scale + column.offset
    return (magnitudes := np.abs(values))[magnitudes > 0]


def _count_values(column: Column, features: np.ndarray, magnitudes: list[float] | None) -> tuple[int, int, int]:
    """Return the counts of missing values, of unusual values, and of the values that could have been unusual."""
    if isinstance(column, CategoricalColumn):
        missing_count = int(np.count_nonzero(features == MISSING))
        return missing_count, int(np.count_nonzero(features == UNKNOWN)), len(features) - missing_count
    missing_count = int(np.count_nonzero(np.isnan(features[:, 0])))
    if not (isinstance(column, NumericColumn) and magnitudes):
        return missing_count, 0, 0
    present = _compute_magnitudes(column, features)
    return missing_count, int(np.count_nonzero((present < magnitudes[0]) | (present > magnitudes[1]))), len(present)


def _is_excessive(count: int, total: int, training_fraction: float) -> bool:
    """Return whether `count / total` is over halfway from `training_fraction` to 1, and significantly above it."""
    excess, standard_error = (
        count - training_fraction * total,
        (total * training_fraction * (1 - training_fraction)) ** 0.5,
    )
    threshold = max((1 - training_fraction) * total / 2, _MIN_STANDARD_ERRORS * standard_error)
    return count >= MIN_ROW_COUNT and excess > threshold
