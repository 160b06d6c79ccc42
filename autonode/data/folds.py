"""The validation split. It is fixed once per run, and every trial, encoder, ensemble and interval uses it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autonode.data.table import Labels
from autonode.errors import InputError
from autonode.support.messages import format_option

SCREENING_FOLD = 0
SMALL_TABLE_ROWS = 10_000
_REFIT_NUMBERS = range(100, 103)  # the `FitKey.number` of each refit
_MAX_REFIT_CHECK_ROWS = 500
_DEFAULT_FOLD_COUNT = 5
_WINDOW_START_QUANTILES = (0.55, 0.7, 0.85)
_EXTRA_REPEAT_COUNT = 2
_LARGE_TABLE_MIN_ROWS = 50_000
_LARGE_TABLE_MIN_CELLS_PER_SECOND = 50_000  # training cells per second of the time budget
_SUFFICIENT_VALIDATION_ROWS = 100_000


class FitKey(NamedTuple):
    """Identify one fit of a trial: a fold of a repeat, the final fit of an ordered split, or a refit.

    Get keys from `Folds.get_fit_key`, `Folds.get_fit_keys` and `REFIT_KEYS`.
    """

    number: int  # the serialized form, which names the fit in a saved run
    fold: int | None  # the validation fold; None for a fit on all rows
    repeat: int = 0
    refit_index: int | None = None

    @property
    def is_refit(self) -> bool:
        return self.refit_index is not None

    @property
    def uses_all_rows(self) -> bool:
        return self.fold is None

    def __str__(self) -> str:
        if self.refit_index is not None:
            return f"refit {self.refit_index + 1}"
        if self.fold is None:
            return "final fit"
        return f"fold {self.fold + 1}" + (f" of repeat {self.repeat + 1}" if self.repeat else "")


SCREENING_KEY = FitKey(number=SCREENING_FOLD, fold=SCREENING_FOLD)
REFIT_KEYS = tuple(FitKey(number, fold=None, refit_index=index) for index, number in enumerate(_REFIT_NUMBERS))


@dataclass(frozen=True)
class Folds:
    """The assignment of rows to validation folds.

    The search compares configurations on `SCREENING_FOLD` only. The reported score comes from the other folds, so
    those comparisons do not bias it.
    """

    fold_ids: np.ndarray  # (row_count,) int8: the fold that validates on each row, or -1 for a training-only row
    fold_count: int
    scheme: str  # "stratified", "grouped" or "ordered"
    repeat_fold_ids: np.ndarray | None = None  # (max_repeat_count - 1, row_count): `fold_ids` of the later repeats
    window_ids: np.ndarray | None = None  # in an ordered split with groups, each row's window, validated or not
    # The remaining fields are the table structure that `splitting` detected.
    group_column: str | None = None
    groups: np.ndarray | None = None
    time_column: str | None = None
    times: np.ndarray | None = None
    reason: str | None = None

    @classmethod
    def make_stratified(cls, labels: Labels, class_count: int, partition_count: int, fold_count: int) -> "Folds":
        """Assign rows round-robin in target order, which balances every class or target range over the partitions.

        The first `fold_count` of the `partition_count` partitions become validation folds.
        """
        strata = labels.target if class_count else labels.target.argsort().argsort() // (4 * partition_count)
        partitions = np.empty(len(labels), np.int8)
        partitions[np.argsort(strata * len(labels) + labels.group_ids)] = np.arange(len(labels)) % partition_count
        return cls(_to_fold_ids(partitions, fold_count), fold_count, "stratified")

    @property
    def is_ordered(self) -> bool:
        return self.scheme == "ordered"

    @property
    def is_reduced(self) -> bool:
        """Whether the time budget was too short to validate on every row."""
        return not self.is_ordered and self.fold_count == 2

    @property
    def fits_per_repeat(self) -> int:
        """An ordered split adds a final fit on all rows, so that the model is trained on the latest ones."""
        return self.fold_count + self.is_ordered

    @property
    def max_repeat_count(self) -> int:
        return 1 if self.repeat_fold_ids is None else 1 + len(self.repeat_fold_ids)

    @property
    def last_fold_key(self) -> FitKey:
        return self.get_fit_key(self.fold_count - 1)

    @cached_property
    def refit_row_ratio(self) -> float:
        """The row count divided by the training row count of the last fold."""
        return len(self.fold_ids) / len(self.get_train_indices(self.last_fold_key))

    def get_fit_key(self, fold: int, repeat: int = 0) -> FitKey:
        return FitKey(repeat * self.fits_per_repeat + fold, fold, repeat)

    def get_fit_keys(self, repeat_count: int = 1) -> tuple[FitKey, ...]:
        """Return the keys of all fits in `repeat_count` repeats, in order and without refits."""
        return self._fit_keys[: repeat_count * self.fits_per_repeat]

    def get_final_fits(self, repeat_count: int = 1) -> tuple[FitKey, ...]:
        """Return the keys of the fits that a trial's bag averages, in addition to its refits."""
        return self._fit_keys[-1:] if self.is_ordered else self.get_fit_keys(repeat_count)

    def deserialize_fit_key(self, number: int) -> FitKey:
        return REFIT_KEYS[_REFIT_NUMBERS.index(number)] if number in _REFIT_NUMBERS else self._fit_keys[number]

    @cached_property
    def _fit_keys(self) -> tuple[FitKey, ...]:
        repeats, folds = range(self.max_repeat_count), range(self.fold_count)
        keys = tuple(self.get_fit_key(fold, repeat) for repeat in repeats for fold in folds)
        return (*keys, FitKey(self.fold_count, fold=None)) if self.is_ordered else keys

    def get_train_indices(self, fit: FitKey | int) -> np.ndarray:
        """Return the training rows of a fit, given its key or its number, which for the first repeat is the fold."""
        key = fit if isinstance(fit, FitKey) else self.deserialize_fit_key(fit)
        if key.fold is None:
            return np.arange(len(self.fold_ids))
        if self.is_ordered:
            return np.flatnonzero((self.fold_ids if self.window_ids is None else self.window_ids) < key.fold)
        return np.flatnonzero(self._get_fold_ids(key.repeat) != key.fold)

    def get_validation_indices(self, fit: FitKey | int) -> np.ndarray:
        """Return the validation rows of a fit, given its key or its number.

        A fit on all rows has none. It is only checked, on a subsample of the screening fold.
        """
        key = fit if isinstance(fit, FitKey) else self.deserialize_fit_key(fit)
        if key.fold is None:
            indices = self.get_validation_indices(SCREENING_KEY)
            return indices[:: -(-len(indices) // _MAX_REFIT_CHECK_ROWS)]
        return np.flatnonzero(self._get_fold_ids(key.repeat) == key.fold)

    def _get_fold_ids(self, repeat: int) -> np.ndarray:
        return self.fold_ids if self.repeat_fold_ids is None or not repeat else self.repeat_fold_ids[repeat - 1]

    def describe(self) -> str:
        return self._describe_scheme() + (f", because {self.reason}" if self.reason else "")

    def _describe_scheme(self) -> str:
        if self.is_ordered:
            suffix = "" if self.window_ids is None else ", and scored on its new groups only"
            return f"{self.fold_count} windows in time, each predicted from the rows before it{suffix}"
        fraction = np.mean(self.fold_ids == SCREENING_FOLD)
        return f"{self.fold_count} {self.scheme} folds of {fraction:.0%} of the rows each"


def make_folds(labels: Labels, class_count: int, feature_count: int, time_budget: float, grouped: bool) -> Folds:
    """Return five folds or, if `time_budget` is short for the table's size, two of at most 10% of the rows each.

    A table under `SMALL_TABLE_ROWS` also gets the fold assignments of further cross-validation repeats.

    Args:
        labels: The targets and the shuffled group ids of all rows.
        class_count: 0 for regression.
        feature_count: The width of the encoded table.
        time_budget: The search's budget in seconds.
        grouped: Keep the rows of each group in one fold.

    Raises:
        InputError: If `grouped` is true and there are fewer than 3 groups.
    """
    row_count, group_count = len(labels), int(labels.group_ids.max()) + 1
    if grouped and group_count < 3:
        raise InputError(
            f"{format_option('group')} needs at least 3 different groups, but the column has {group_count}."
        )
    cells_per_second = row_count * (feature_count + 20) * max(class_count / 3, 1) / time_budget
    is_large = row_count >= _LARGE_TABLE_MIN_ROWS and cells_per_second > _LARGE_TABLE_MIN_CELLS_PER_SECOND
    if is_large and group_count >= 100:
        partition_count = max(min(row_count // _SUFFICIENT_VALIDATION_ROWS, group_count // 10, 100), 10)
        fold_count = 2
    else:
        partition_count = fold_count = min(_DEFAULT_FOLD_COUNT, group_count)

    def assign_folds(labels: Labels) -> Folds:
        if not grouped:
            return Folds.make_stratified(labels, class_count, partition_count, fold_count)
        partitions = _assign_groups(labels, class_count, partition_count)
        return Folds(_to_fold_ids(partitions, fold_count), fold_count, "grouped")

    if row_count >= SMALL_TABLE_ROWS:
        return assign_folds(labels)
    repeat_fold_ids = []
    for seed in range(_EXTRA_REPEAT_COUNT):
        group_ids = np.random.default_rng(seed).permutation(group_count)[labels.group_ids]
        repeat_fold_ids.append(assign_folds(replace(labels, group_ids=group_ids)).fold_ids)
    return replace(assign_folds(labels), repeat_fold_ids=np.stack(repeat_fold_ids))


def _to_fold_ids(partitions: np.ndarray, fold_count: int) -> np.ndarray:
    return np.where(partitions < fold_count, partitions, -1).astype(np.int8)


def _assign_groups(labels: Labels, class_count: int, partition_count: int) -> np.ndarray:
    """Return each row's partition. Groups are assigned in serpentine order, sorted by rarest class and then by size."""
    group_sizes = np.bincount(labels.group_ids)
    rarest_class_sizes = np.full(len(group_sizes), len(labels))
    if class_count:
        np.minimum.at(rarest_class_sizes, labels.group_ids, np.bincount(labels.target)[labels.target])
    positions = np.arange(len(group_sizes)) % (2 * partition_count)
    partitions = np.empty(len(group_sizes), np.int8)
    partitions[np.lexsort((-group_sizes, rarest_class_sizes))] = np.minimum(
        positions, 2 * partition_count - 1 - positions
    )
    return partitions[labels.group_ids]


def make_ordered_folds(times: np.ndarray, groups: np.ndarray | None = None) -> Folds:
    """Return expanding-window folds. Rows with equal `times` stay in the same window.

    Args:
        times: Shape (row_count,).
        groups: Group ids, shape (row_count,). If given, a window validates only the groups that first appear in it.

    Raises:
        InputError: If there are too few distinct times, or a window has fewer than two new groups.
    """
    window_count, distinct_times = len(_WINDOW_START_QUANTILES), np.unique(times)
    if len(distinct_times) <= window_count:
        raise InputError(f"{format_option('time_column')} needs at least {window_count + 1} different times.")
    start_times = np.unique(np.quantile(times, _WINDOW_START_QUANTILES, method="higher"))
    if len(start_times) < window_count or start_times[0] == distinct_times[0]:
        start_times = distinct_times[-window_count:]
    window_ids = (np.searchsorted(start_times, times, side="right") - 1).astype(np.int8)
    if groups is None:
        return Folds(window_ids, window_count, "ordered")
    first_windows = np.full(groups.max() + 1, window_count, np.int8)
    np.minimum.at(first_windows, groups, window_ids)
    if np.bincount(first_windows + 1, minlength=window_count + 1)[1:].min() < 2:
        raise InputError(
            f"With both {format_option('group')} and {format_option('time_column')}, only groups that are new in a "
            "window can be validated, and one window has fewer than two. Pass the one option that matches how the "
            "model will be used."
        )
    fold_ids = np.where(first_windows[groups] == window_ids, window_ids, -1).astype(np.int8)
    return Folds(fold_ids, window_count, "ordered", window_ids=window_ids)
