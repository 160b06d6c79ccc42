"""Detect dependence between rows, which makes a random split optimistic: date order, entities and duplicates."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from autonode.data.columns import CategoricalColumn, Column, DatetimeColumn, NumericColumn
from autonode.data.schema import Schema
from autonode.data.table import RESERVED_CODE_COUNT, LabeledTable, Table
from autonode.data.type_inference.numeric import is_id_name

_SAMPLE_CELL_COUNT = 500_000
_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT = 1000, 20_000
_MIN_ROW_COUNT = 50
_MIN_DATE_CHANGE_COUNT = 8
_MIN_SORTED_FRACTION = 0.95
_STRIDED_ROW_COUNT = 100
_MAX_MISSING_DATE_FRACTION = 0.05
_MIN_GROUP_COUNT = 20
_MIN_GROUPS_PER_CLASS = 4  # with fewer, the column is an alias of the target
_MIN_REPEAT_FRACTION = 0.2  # of the rows repeat an earlier row's entity
_MAX_ENTITY_VARIATION = 0.05  # the target's variation within an entity, relative to that between random rows
_MAX_SMOOTH_VARIATION = 0.2  # the same, between adjacent values of a continuous feature
_MIN_DUPLICATE_FRACTION, _MIN_CLASS_DUPLICATE_FRACTION = 0.3, 0.45
_MAX_CHANCE_DUPLICATE_FRACTION = 0.01
_HASHED_CELL_COUNT = 1 << 20


def find_sorted_date(schema: Schema, table: Table) -> tuple[str, np.ndarray] | None:
    """Return the first date column that the rows are sorted by, in either direction, and its times in days."""
    for column, features in schema.iterate_features(table):
        if not isinstance(column, DatetimeColumn) or len(table) < _MIN_ROW_COUNT:
            continue
        is_present = ~np.isnan(days := features[:, 0].astype(np.float64))
        present = days[is_present]
        # The first test detects order within each of many series. The strided one tolerates local jitter.
        is_sorted = _is_sorted(present) or _is_sorted(present[:: len(present) // _STRIDED_ROW_COUNT + 1])
        if is_sorted and is_present.mean() >= 1 - _MAX_MISSING_DATE_FRACTION:
            return column.name, pd.Series(days).ffill().bfill().to_numpy()
    return None


def _is_sorted(values: np.ndarray) -> bool:
    rise_count, fall_count = (np.count_nonzero(compare(values[1:], values[:-1])) for compare in (np.greater, np.less))
    total = rise_count + fall_count
    return bool(total >= _MIN_DATE_CHANGE_COUNT and max(rise_count, fall_count) >= _MIN_SORTED_FRACTION * total)


def find_entity(schema: Schema, rows: LabeledTable, class_count: int) -> tuple[str, np.ndarray] | None:
    """Return the name and group ids of the coarsest column whose repeated values each have a constant target."""
    if len(rows) < _MIN_ROW_COUNT:
        return None
    sample = _draw_sample(rows)
    candidates = {
        name for name, keys in _iterate_keys(schema, sample.table) if _determines_target(keys, sample.labels.target)
    }
    groups_by_name = {}
    for column, features in schema.iterate_features(rows.table):
        if (column.name, column.role) in candidates:
            keys = _to_keys(column, features)
            groups = pd.factorize(keys)[0]
            repeated_count = np.count_nonzero(np.bincount(groups[groups >= 0]) > 1)
            groups[groups < 0] = groups.max() + 1 + np.arange(np.count_nonzero(groups < 0))
            if (
                repeated_count >= max(_MIN_GROUP_COUNT, _MIN_GROUPS_PER_CLASS * class_count)
                and groups.max() + 1 <= (1 - _MIN_REPEAT_FRACTION) * len(rows)
                and _determines_target(keys, rows.labels.target)
                and (
                    isinstance(column, CategoricalColumn)
                    or not _is_continuous_predictor(column.name, keys, rows.labels.target)
                )
            ):
                groups_by_name[column.name] = groups
    # An id is preferred to one of the entity's measurements, whose values may collide.
    roles = schema.get_roles()
    names = [name for name in groups_by_name if "category" in roles[name] or is_id_name(name)] or groups_by_name
    return min(((name, groups_by_name[name]) for name in names), key=lambda pair: pair[1].max(), default=None)


def _iterate_keys(schema: Schema, table: Table) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    for column, features in schema.iterate_features(table):
        if isinstance(column, NumericColumn | CategoricalColumn | DatetimeColumn):
            yield (column.name, column.role), _to_keys(column, features)


def _to_keys(column: Column, features: np.ndarray) -> np.ndarray:
    """Return each row's entity key, with NaN for a missing or unseen value, which identifies no entity."""
    values = features[:, 0]
    return np.where(values >= RESERVED_CODE_COUNT, values, np.nan) if isinstance(column, CategoricalColumn) else values


def _determines_target(keys: np.ndarray, target: np.ndarray) -> bool:
    order = np.argsort(keys)
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    if np.count_nonzero(is_repeat) < _MIN_GROUP_COUNT // 2:
        return False
    is_change = target[order[1:]] != target[order[:-1]]
    repeated_target = target[order[1:]][is_repeat]
    chance_disagreement = 1 - np.square(np.unique(repeated_target, return_counts=True)[1] / len(repeated_target)).sum()
    # With a rare class, a few repeats agree by chance.
    return (
        chance_disagreement * len(repeated_target) >= 5
        and is_change[is_repeat].mean() <= _MAX_ENTITY_VARIATION * chance_disagreement
    )


def _is_continuous_predictor(name: str, keys: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the target is a smooth function of `keys`, as of an age, and so generalizes to new values."""
    ranks = pd.Series(target[np.unique(keys, return_index=True)[1]]).rank().to_numpy()
    return not is_id_name(name) and np.square(np.diff(ranks)).mean() < _MAX_SMOOTH_VARIATION * 2 * ranks.var()


def find_duplicate_groups(rows: LabeledTable, is_regression: bool) -> np.ndarray | None:
    """Return group ids that join identical rows, if the table or one of its classes was oversampled."""
    if len(rows) < _MIN_ROW_COUNT or not pd.Series(hash_rows((sample := _draw_sample(rows)).table)).duplicated().any():
        return None
    columns = (*sample.table.numbers.T, *sample.table.codes.T)
    level_counts = (np.unique(each, return_counts=True)[1] for each in columns)
    match_probability = np.prod([np.square(counts / len(sample)).sum() for counts in level_counts])
    if match_probability * len(rows) > _MAX_CHANCE_DUPLICATE_FRACTION:
        return None  # there are so few combinations that rows repeat by chance
    target, feature_groups = rows.labels.target, pd.factorize(hash_rows(rows.table))[0]
    is_duplicate = pd.Series(feature_groups).duplicated().to_numpy()
    strata = np.zeros(len(rows), int) if is_regression else target
    duplicate_counts = np.bincount(strata, is_duplicate)
    min_duplicate_counts = np.maximum(_MIN_CLASS_DUPLICATE_FRACTION * np.bincount(strata), _MIN_GROUP_COUNT)
    is_oversampled = is_duplicate.mean() >= _MIN_DUPLICATE_FRACTION or (duplicate_counts >= min_duplicate_counts).any()
    has_enough_groups = feature_groups.max() >= _MIN_GROUP_COUNT
    # Natural repeats sometimes disagree on the target, and copies never do.
    is_conflict = target != target[~is_duplicate][feature_groups]
    are_exact = np.count_nonzero(is_conflict) <= _MAX_CHANCE_DUPLICATE_FRACTION * np.count_nonzero(is_duplicate)
    return feature_groups if is_oversampled and has_enough_groups and are_exact else None


def hash_rows(table: Table) -> np.ndarray:
    """Return a uint64 for each row, equal for rows with equal features."""
    multipliers = np.random.default_rng(0).integers(2**64, size=table.width, dtype=np.uint64)
    hashes, step = np.empty(len(table), np.uint64), max(_HASHED_CELL_COUNT // table.width, 1)
    for start in range(0, len(table), step):
        numbers, codes = table.numbers[start : start + step], table.codes[start : start + step]
        numbers = np.where(np.isnan(numbers), np.float32(np.inf), numbers + np.float32(0))  # one NaN, one 0
        hashes[start : start + step] = np.hstack([numbers.view(np.uint32), codes.view(np.uint32)]) @ multipliers
    if table.texts is not None:
        text_multipliers = np.random.default_rng(1).integers(2**64, size=len(table.texts.columns), dtype=np.uint64)
        hashes += table.texts.compute_checksums() @ text_multipliers
    return hashes


def _draw_sample(rows: LabeledTable) -> LabeledTable:
    sample_size = int(np.clip(_SAMPLE_CELL_COUNT // rows.table.width, _MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT))
    return (
        rows
        if len(rows) <= sample_size
        else rows.take(np.random.default_rng(0).choice(len(rows), sample_size, replace=False))
    )
