"""Choose the validation split from the options and the data, and adapt the features and the target to it."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from autonode.data import conversion
from autonode.data.columns import CategoricalColumn, Column, DatetimeColumn, NumericColumn, to_epoch_days
from autonode.data.date_parsing import find_date_format
from autonode.data.folds import Folds, make_folds, make_ordered_folds
from autonode.data.readers.base import get_decimal_mark
from autonode.data.row_dependence import find_duplicate_groups, find_entity, find_sorted_date
from autonode.data.schema import Schema
from autonode.data.table import LabeledTable, Labels, Table
from autonode.data.task import Task
from autonode.data.texts import Texts
from autonode.data.trend import fit_trend, has_annual_cycle
from autonode.errors import InputError
from autonode.support.messages import format_option

# Over a shorter span in days, a calendar feature is a proxy for time, and would reset predictions with each new cycle.
_MIN_SPAN_DAYS_BY_FEATURE = {"day of the year": 550, "day of the month": 46}
_MIN_RESIDUAL_SCALE = 1e-3  # of the target's own standard deviation


@dataclass(frozen=True)
class SplitStructure:
    """The dependence between rows that a validation split must respect: groups, time order, or both."""

    group_column: str | None = None
    groups: np.ndarray | None = None  # (row_count,) ids from 0, unless `Labels.group_ids` holds them already
    time_column: str | None = None
    times: np.ndarray | None = None
    reason: str | None = None  # why it was inferred


def read_time_column(rows: pa.Table, name: str) -> np.ndarray:
    """Return the time column as float64, with dates in days since 1970. A missing value is an error."""
    column = conversion.to_plain_array(rows[name])
    date_format = find_date_format(column, name) if conversion.is_text(column.type) else None
    if date_format or conversion.is_datetime(column.type):
        times = to_epoch_days(
            conversion.to_datetimes(column, name, None, date_format and date_format.layout).to_numpy()
        )
    else:
        times = conversion.to_numbers(column, name, get_decimal_mark(rows.schema))
    if missing_count := int(np.isnan(times).sum()):
        raise InputError(
            f"{format_option('time_column', name)} is missing in {missing_count:,} rows. Fill them in or remove them."
        )
    return times


def infer_structure(schema: Schema, rows: LabeledTable, task: Task, given: SplitStructure, seed: int) -> SplitStructure:
    """Extend `given`, from the options, with inferred groups and time order. A group column disables inference."""
    if given.group_column is not None:
        return given
    inferred, reasons = given, []
    if given.time_column is None and (date := find_sorted_date(schema, rows.table)):
        inferred = replace(inferred, time_column=date[0], times=date[1])
    if (entity := find_entity(schema, rows, len(task.classes))) and entity[0] != inferred.time_column:
        inferred = replace(inferred, group_column=entity[0], groups=entity[1])
        reasons.append(f"the target is constant within each {entity[0]!r}")
    elif (
        inferred.time_column is None
        and (duplicate_groups := find_duplicate_groups(rows, task.is_regression)) is not None
    ):
        inferred = replace(inferred, groups=duplicate_groups)
        reasons.append("rows were oversampled, so copies stay together")
    if inferred.groups is not None:
        groups = np.random.default_rng(seed).permutation(inferred.groups.max() + 1)[inferred.groups]
        inferred = replace(inferred, groups=groups)
    if inferred.times is not None and not _can_split_by_time(inferred):
        if given.time_column is not None:
            return given
        inferred = replace(inferred, time_column=None, times=None)
    if inferred.time_column != given.time_column:
        reasons.append(f"the rows are sorted by {inferred.time_column!r}")
    return replace(inferred, reason=" and ".join(reasons) or None)


def _can_split_by_time(structure: SplitStructure) -> bool:
    assert structure.times is not None
    with suppress(InputError):
        return bool(make_ordered_folds(structure.times, structure.groups))
    return False


def create_folds(
    structure: SplitStructure, labels: Labels, task: Task, feature_count: int, time_budget: float
) -> Folds:
    """Create the folds for `structure`, whose groups must already be in `labels.group_ids`."""
    is_grouped = structure.group_column is not None or structure.groups is not None
    if structure.times is not None:
        folds = make_ordered_folds(structure.times, labels.group_ids if is_grouped else None)
    else:
        folds = make_folds(labels, len(task.classes), feature_count, time_budget, is_grouped)
    return replace(folds, **vars(structure))


def adapt_features(schema: Schema, rows: LabeledTable, task: Task, structure: SplitStructure) -> tuple[Schema, Table]:
    """Drop an inferred group id, and the calendar features that cannot extrapolate under a time split.

    The day-of-year features in `rows` are modified in place.
    """
    table = rows.table
    columns: list[Column] = []
    number_mask: list[bool] = []
    code_mask: list[bool] = []
    dropped_columns = dict(schema.dropped_columns)
    for column, features in schema.iterate_features(table):
        adapted: Column | None = column
        if column.name == structure.group_column and len(schema.get_roles()) > 1 and _is_discrete(column, features):
            adapted, dropped_columns[column.name] = None, "it identifies the groups of the split"
        elif isinstance(column, DatetimeColumn) and structure.times is not None:
            span = np.nanmax(features[:, 0]) - np.nanmin(features[:, 0])
            omitted = {name for name, days in _MIN_SPAN_DAYS_BY_FEATURE.items() if span < days}
            # Without a cycle, trees would use it to fit the last year's segment of a curved trend.
            if task.is_regression and not has_annual_cycle(features[:, 0], rows.labels.target):
                omitted.add("day of the year")
            # The day of the year wraps around half a year after the latest row, and not in the first forecasts.
            year_start = int(features[np.nanargmax(features[:, 0]), 1] + 183) % 366
            adapted = datetime_column = replace(column, omitted_features=sorted(omitted), year_start=year_start)
            features[:, 1] = datetime_column.shift_day_of_year(features[:, 1])
        columns += [adapted] if adapted else []
        mask = code_mask if isinstance(column, CategoricalColumn) else number_mask
        mask += [bool(adapted and name in adapted.feature_names) for name in column.feature_names]
    if columns == schema.columns:
        return schema, table
    adapted_schema = Schema(columns, dropped_columns)
    numbers, codes = table.numbers.compress(number_mask, 1), table.codes.compress(code_mask, 1)
    text_pairs = zip(schema.text_columns, table.text_arrays, strict=True)
    texts = Texts.from_columns(text for column, text in text_pairs if column in columns)
    return adapted_schema, Table(numbers, codes, adapted_schema.cardinalities, texts)


def _is_discrete(column: Column, features: np.ndarray) -> bool:
    """Return whether the column can be an id. A date or a fractional number is a measurement, and stays a feature."""
    if isinstance(column, NumericColumn):
        return not np.nansum(np.mod(column.knots[0] if column.knots else features, 1))
    return not isinstance(column, DatetimeColumn)


def add_trend(task: Task, schema: Schema, rows: LabeledTable, folds: Folds) -> Task:
    """Return `task` with the target's trend in time, if any, and with the offset and scale of the residuals."""
    feature_index = 0
    for column, features in schema.iterate_features(rows.table):
        if column.name == folds.time_column and isinstance(column, DatetimeColumn | NumericColumn):
            is_dated = ~np.isnan(times := features[:, 0].astype(np.float64))
            window_ids = folds.fold_ids if folds.window_ids is None else folds.window_ids
            window_starts = [float(times[is_dated & (window_ids >= fold)].min()) for fold in range(folds.fold_count)]
            dated_labels, target = rows.labels.take(is_dated), task.to_target_units(rows.labels.target)
            is_in_days = isinstance(column, DatetimeColumn)
            if trend := fit_trend(
                times[is_dated], target[is_dated], dated_labels.weights, window_starts, feature_index, is_in_days
            ):
                residuals = target - trend.predict(rows.table.numbers)
                scale = max(float(residuals.std()), _MIN_RESIDUAL_SCALE * task.scale)
                return replace(task, trend=trend, offset=float(residuals.mean()), scale=scale)
        feature_index += 0 if isinstance(column, CategoricalColumn) else column.width
    return task
