"""Read the columns that are not features: the target or soft labels, standard errors, weights and groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autonode.data import conversion
from autonode.data.number_parsing import is_numeric_text, parse_numbers
from autonode.data.readers.base import get_decimal_mark
from autonode.data.sources import Source
from autonode.data.table import Labels
from autonode.data.target_rules import map_label_variants
from autonode.data.task import MAX_CLASS_COUNT, MAX_INFERRED_CLASS_COUNT, Task
from autonode.errors import InputError
from autonode.support.messages import format_option


@dataclass(frozen=True)
class LabelColumns:
    """The names of the source columns from which `Labels` are built."""

    target: str
    soft_labels: Sequence[str] = ()  # if given, these replace the target
    error: str | None = None
    weight: str | None = None
    group: str | None = None

    @property
    def names(self) -> list[str]:
        names = [*(self.soft_labels or [self.target]), self.error, self.weight, self.group]
        return list(dict.fromkeys(name for name in names if name is not None))


@dataclass(frozen=True)
class Targets:
    """The parsed label columns, before a `Task` encodes them."""

    row_mask: np.ndarray  # True for rows with a target and a nonzero weight. The other fields hold only those rows.
    values: pa.Array  # with soft labels, the index of the most probable class
    probabilities: np.ndarray | None
    errors: np.ndarray | None
    weights: np.ndarray | None  # normalized to a mean of one
    groups: pa.Array | None

    def to_labels(self, task: Task, seed: int) -> Labels:
        """Encode the targets with `task`, and assign group ids in an order shuffled by `seed`."""
        generator = np.random.default_rng(seed)
        if self.groups is None:
            group_ids = generator.permutation(len(self.values))
        else:
            groups = self.groups.dictionary_encode(null_encoding="encode")
            group_ids = generator.permutation(len(groups.dictionary))[groups.indices.to_numpy()]
        target = task.encode(self.values) if self.probabilities is None else self.values.to_numpy()
        errors = None if self.errors is None else self.errors / task.scale
        return Labels(target, self.weights, group_ids, self.probabilities, errors)


def read_targets(
    source: Source,
    rows: pa.Table,
    columns: LabelColumns,
    kind: str | None,
    as_text: bool = False,
    classes: Sequence[Any] | None = None,
    excluded: Sequence[float] = (),
) -> Targets:
    """Parse the label columns, and drop the rows that have no target or zero weight.

    Args:
        source: The source of `rows`.
        rows: A table with all of `columns.names`.
        columns: Which columns to read.
        kind: The task kind, or None if it is not known yet.
        as_text: Whether to keep a text file's labels as text, even if they look like numbers or booleans.
        classes: The classes of an existing task.
        excluded: Target values whose rows are dropped too.

    Raises:
        InputError: If no row remains, or a value is invalid.
    """
    if not len(rows):
        raise InputError(f"{source.name} has no rows.")
    probabilities = _read_soft_labels(rows, columns.soft_labels) if columns.soft_labels else None
    if probabilities is None:
        targets = parse_target(
            conversion.to_plain_array(rows[columns.target]),
            columns.target,
            kind,
            source.is_untyped and not as_text,
            classes,
            get_decimal_mark(rows.schema),
        )
    else:
        targets = pa.array(probabilities.argmax(1), mask=np.isnan(probabilities[:, 0]))
    row_mask = np.asarray(targets.is_valid())
    if excluded:
        row_mask = row_mask & ~np.isin(conversion.to_numbers(targets, columns.target), excluded)
    weights = _read_nonnegative_column(rows, columns.weight, row_mask, "weights")
    row_mask = row_mask if weights is None else row_mask & (weights > 0)
    if not row_mask.any():
        raise InputError(
            f"No row of {source.name} has a value of the target {columns.target!r} and a weight above zero."
        )
    errors = _read_nonnegative_column(rows, columns.error, row_mask, "standard errors")
    group = columns.group
    groups = None if group is None else conversion.to_text(conversion.to_plain_array(rows[group]), group)
    return Targets(
        row_mask=row_mask,
        values=targets.filter(row_mask),
        probabilities=None if probabilities is None else probabilities[row_mask],
        errors=None if errors is None else errors[row_mask],
        weights=None if weights is None else weights[row_mask] / weights[row_mask].mean(),
        groups=None if groups is None else groups.filter(row_mask),
    )


def _read_numbers(rows: pa.Table, name: str) -> np.ndarray:
    return conversion.to_numbers(conversion.to_plain_array(rows[name]), name, get_decimal_mark(rows.schema))


def _read_nonnegative_column(
    rows: pa.Table, name: str | None, row_mask: np.ndarray, description: str
) -> np.ndarray | None:
    if name is None:
        return None
    values = _read_numbers(rows, name)
    if not (np.isfinite(values) & (values >= 0))[row_mask].all():
        raise InputError(f"The {description} in {name!r} must all be present, finite and not negative.")
    return values


def _read_soft_labels(rows: pa.Table, names: Sequence[str]) -> np.ndarray:
    """Return probabilities, shape (row_count, class_count). A row sums to one, or is all NaN if unlabeled."""
    votes = np.stack([_read_numbers(rows, name) for name in names], 1)
    is_blank = np.isnan(votes)
    masks_by_problem = {
        "is negative": votes < 0,
        "is infinite": np.isinf(votes),
        "is missing, though others in that row are not; write 0 for no votes": is_blank
        & ~is_blank.all(1, keepdims=True),
        "is above 1, and a single column must hold probabilities": (votes > 1) & (len(names) == 1),
    }
    for problem, is_invalid in masks_by_problem.items():
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise InputError(f"In row {row + 1:,}, the soft label {names[column]!r} {problem}.")
    if len(names) == 1:
        votes = np.concatenate([1 - votes, votes], 1)
    totals = votes.sum(1, keepdims=True)
    if (totals == 0).any():
        raise InputError(
            f"In row {np.argmax(totals == 0) + 1:,}, the soft labels are all zero. Remove the row, or leave them blank."
        )
    return votes / totals


def parse_target(
    column: pa.Array,
    name: str,
    kind: str | None,
    is_untyped: bool,
    classes: Sequence[Any] | None = None,
    decimal_mark: str | None = None,
) -> pa.Array:
    """Convert the raw target column to labels or numbers, with null where it is blank or not finite.

    Args:
        column: The raw values.
        name: The column's name, for messages.
        kind: The `task` option, or None to infer it.
        is_untyped: Whether the column comes from a text file, where text may represent numbers or booleans.
        classes: The classes of an existing task. They are never merged or treated as missing.
        decimal_mark: The file's decimal mark, if known.
    """
    if conversion.is_text(column.type):
        column = conversion.to_text(pc.utf8_trim_whitespace(column) if is_untyped else column, name, exact=True)
        column = column if kind == "regression" else _merge_label_variants(column, classes)
        distinct = column.unique().drop_null()
        if kind == "regression":
            column = pa.array(_parse_numeric_target(column, name, decimal_mark, is_required=True))
        elif is_untyped and set(pc.utf8_lower(distinct).to_pylist()) == {"true", "false"}:
            column = column.cast(pa.bool_())
        elif (is_untyped or (kind is None and len(distinct) > MAX_INFERRED_CLASS_COUNT)) and is_numeric_text(distinct):
            numbers = _parse_numeric_target(column, name, decimal_mark, is_required=False)
            column = column if numbers is None else _downcast_to_integers(numbers)
    elif not (conversion.is_number(column.type) or pa.types.is_null(column.type)):
        raise InputError(
            f"The target {name!r} has type {column.type}. Choose numbers or labels with {format_option('target')}."
        )
    elif not (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        column = pa.array(conversion.to_numbers(column, name))
    return pc.if_else(pc.is_finite(column), column, None) if pa.types.is_floating(column.type) else column


def _parse_numeric_target(text: pa.Array, name: str, decimal_mark: str | None, is_required: bool) -> np.ndarray | None:
    """Parse text as numbers, or return None if it is not numeric and not `is_required`.

    As in a feature, a few placeholders count as missing. A value with a digit, such as `<5`, is not a placeholder.
    """
    numbers, unreadable, parsed_mark = parse_numbers(text, name, decimal_mark)
    is_mostly_numeric = len(unreadable) <= len(text.unique()) // 20
    if not (is_mostly_numeric or is_required):
        return None
    placeholders = [value for value in unreadable if is_mostly_numeric and not any(map(str.isdigit, value))]
    return numbers if placeholders == unreadable else conversion.to_numbers(text, name, parsed_mark, placeholders)


def _merge_label_variants(column: pa.Array, classes: Sequence[Any] | None) -> pa.Array:
    encoded = column.dictionary_encode()
    if len(encoded.dictionary) > 10 * MAX_CLASS_COUNT:  # numbers or ids
        return column
    labels = encoded.dictionary.to_pylist()
    counts = dict(zip(labels, np.bincount(encoded.indices.drop_null(), minlength=len(labels)).tolist(), strict=True))
    replacements = map_label_variants(dict.fromkeys(map(str, classes or ()), 0) | counts)
    if classes is not None:  # `Task.encode` matches the variants
        replacements = {label: None for label, new in replacements.items() if new is None and label not in classes}
    return pa.array([replacements.get(label, label) for label in labels], column.type).take(encoded.indices)


def _downcast_to_integers(numbers: np.ndarray) -> pa.Array:
    column = pa.array(numbers, from_pandas=True)
    present = numbers[~np.isnan(numbers)]
    return column.cast(pa.int64()) if ((present == np.round(present)) & (abs(present) < 2**53)).all() else column
