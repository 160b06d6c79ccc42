"""Assign each source column to the target, the features, or neither, before the table is read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from autonode.data.options import DataOptions
from autonode.data.sources import Source
from autonode.errors import InputError
from autonode.support.messages import format_option

_TARGET_NAMES = ("target", "label", "class", "y")
# These are saved with the model, so they use neither flags nor keywords. A later entry overrides an earlier one.
_DROP_REASONS_BY_OPTION = {
    "group": "it is the group column",
    "weight": "it is the weight column",
    "target_error": "it is the target error column",
    "drop": "it is listed in the drop option",
}


class ColumnAssignment(NamedTuple):
    target: str
    target_reason: str
    features: list[str]
    dropped_columns: dict[str, str]  # name to reason


def assign_columns(source: Source, options: DataOptions) -> ColumnAssignment:
    """Apply the options that name columns, and choose the target if none is given.

    Raises:
        InputError: If an option names an unknown column, or gives the target a second role.
    """
    columns_by_option = {
        "drop": options.drop,
        "categorical": options.categorical,
        "group": [options.group],
        "weight": [options.weight],
        "time_column": [options.time_column],
        "soft_labels": options.soft_labels,
        "target_error": [options.target_error],
    }
    options_by_column = {
        name: option for option, names in columns_by_option.items() for name in names if name is not None
    }
    for name, option in options_by_column.items():
        source.require_column(name, format_option(option))
    index_columns = [name for name in source.stored_index if name not in options_by_column and name != options.target]
    dropped_columns = dict.fromkeys(index_columns, "it is a stored pandas index")
    if options.soft_labels:
        target, target_reason = ",".join(options.soft_labels), "as soft labels"
        if options.target is not None and options.target not in options.soft_labels:
            source.require_column(options.target, format_option("target"))
            dropped_columns[options.target] = "it is the hard label, and the soft labels replace it"
    elif options.target is None:
        reserved = {*index_columns, *(name for name, option in options_by_column.items() if option != "categorical")}
        candidates = [name for name in source.columns if name not in reserved]
        # Partition columns are listed last, but were not last in the table that was written.
        candidates.sort(key=lambda name: name not in source.partition_columns)
        target, target_reason = choose_target(candidates, partial(_is_empty, source))
    else:
        target, target_reason = options.target, "as given"
        source.require_column(target, format_option("target"))
        if (option := options_by_column.get(target, "categorical")) != "categorical":
            raise InputError(f"The target {target!r} cannot also be given to {format_option(option)}.")
    for option, reason in _DROP_REASONS_BY_OPTION.items():
        dropped_columns |= {name: reason for name in columns_by_option[option] if name is not None}
    excluded = {target, *options.soft_labels, *dropped_columns}
    features = [name for name in source.columns if name not in excluded]
    return ColumnAssignment(target, target_reason, features, dropped_columns)


def choose_target(columns: Sequence[str], is_empty: Callable[[str], bool] = lambda _: False) -> tuple[str, str]:
    """Return the name of the column to predict, and the reason for the choice."""
    keys = [name.strip().lower() for name in columns]
    named = [name for name, key in zip(columns, keys, strict=True) if key in _TARGET_NAMES]
    coordinates = _find_coordinates(columns, keys)
    if len(named) == 1 and named[0] not in coordinates:
        return named[0], "chosen by its name"
    candidates = [name for name in columns if name not in coordinates] or columns
    if (last := next((name for name in reversed(candidates) if not is_empty(name)), None)) is None:
        raise InputError("The table has no rows, or no column that could be the target.")
    return last, "the last column" + ("" if last == columns[-1] else " that is not empty or a coordinate")


def _find_coordinates(columns: Sequence[str], keys: list[str]) -> Sequence[str]:
    """Return adjacent columns named x, y and perhaps z, unless y is the table's last column."""
    for start in range(len(keys) - 2):
        if keys[start : start + 2] == ["x", "y"]:
            return columns[start : start + 2 + (keys[start + 2] == "z")]
    return []


def _is_empty(source: Source, name: str) -> bool:
    return all(rows[name].null_count == len(rows) for rows in source.iterate_batches([name]))
