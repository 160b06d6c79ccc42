"""Warnings about a dataset, mostly of leakage that would make the validation score optimistic."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from autonode.data.columns import AnnotatedNumericColumn, CategoricalColumn, DatetimeColumn, NumericColumn, TextColumn
from autonode.data.dataset import Dataset
from autonode.data.row_dependence import hash_rows
from autonode.data.table import RESERVED_CODE_COUNT, LabeledTable, Table
from autonode.data.task import Task
from autonode.data.type_inference.numeric import is_id_name
from autonode.support.messages import format_option

_SAMPLE_CELL_COUNT = 2_000_000
_MAX_SAMPLE_ROW_COUNT = 50_000
_MIN_ROW_COUNT = 50
_MAX_BIN_COUNT = 64
_JOINT_TERM_COUNT = 8
_LEAKAGE_R2_THRESHOLD = 0.95
_MAX_DUPLICATE_FRACTION = 0.02


def find_warnings(dataset: Dataset) -> list[str]:
    """Return warnings about the target, leakage, placeholders, duplicate rows and repeated ids."""
    if len(dataset.rows) < _MIN_ROW_COUNT:
        return [*dataset.notes, f"With only {len(dataset.rows)} rows, every score has high variance."]
    sample_size = min(
        max(_SAMPLE_CELL_COUNT // dataset.rows.table.width, 1000), _MAX_SAMPLE_ROW_COUNT, len(dataset.rows)
    )
    sample = dataset.rows.take(np.random.default_rng(0).choice(len(dataset.rows), sample_size, replace=False))
    warnings = [*dataset.notes, *_check_target_leakage(dataset, sample), *_check_placeholders(dataset)]
    if dataset.folds.scheme == "stratified":
        warnings += [*_check_duplicates(sample, len(dataset.rows)), *_check_repeated_ids(dataset, sample)]
    return list(dict.fromkeys(warnings))


def _check_placeholders(dataset: Dataset) -> Iterator[str]:
    for column in dataset.schema.columns:
        if isinstance(column, NumericColumn | DatetimeColumn) and column.placeholders:
            examples = ", ".join(repr(word[:30]) for word in column.placeholders[:3])
            yield f"{column.name!r} holds {column.role}s, so its other values, such as {examples}, count as missing."
        elif isinstance(column, AnnotatedNumericColumn) and column.unreadable_count:
            yield f"{column.name!r} holds numbers with notes. In {column.unreadable_count:,} rows it has only a note."


def _check_target_leakage(dataset: Dataset, sample: LabeledTable) -> Iterator[str]:
    targets = _build_target_matrix(sample.labels.target, dataset.task)
    for column, features in dataset.schema.iterate_features(sample.table):
        if column.name == dataset.folds.time_column:
            continue
        candidates = [each if isinstance(column, CategoricalColumn) else _bin_numbers(each) for each in features.T]
        r2_scores = [_compute_leave_one_out_r2(bins, targets) for bins in candidates]
        if isinstance(column, TextColumn):  # each class may have a word of its own
            terms = features[:, 1 + np.argsort(r2_scores[1:])[-_JOINT_TERM_COUNT:]].astype(int)
            r2_scores.append(_compute_leave_one_out_r2(terms @ 2 ** np.arange(terms.shape[1]), targets))
        if max(r2_scores) > _LEAKAGE_R2_THRESHOLD:
            yield (
                f"{column.name!r} predicts the target almost alone. If it is not known at the time of prediction, "
                f"pass it to {format_option('drop')}."
            )


def _bin_numbers(values: np.ndarray) -> np.ndarray:
    """Return quantile bin indices, or one bin per value if there are few values. Bin 0 holds missing values."""
    ordered = np.sort(values[~(is_missing := np.isnan(values))])
    if len(distinct := np.unique(ordered)) <= _MAX_BIN_COUNT:
        bins = np.searchsorted(distinct, values)
    else:
        bin_count = min(_MAX_BIN_COUNT, len(ordered) // 8)
        bins = np.searchsorted(ordered[(np.arange(1, bin_count) * len(ordered) - 1) // bin_count], values)
    return np.where(is_missing, 0, 1 + bins)


def _build_target_matrix(target: np.ndarray, task: Task) -> np.ndarray:
    """Return shape (target_count, row_count): regression ranks, or indicators of the most frequent classes."""
    if task.is_regression:
        return np.unique(target, return_inverse=True)[1][None].astype(float)  # ranks are robust to outliers
    return (target == np.argsort(-np.bincount(target))[: min(task.output_count, 8), None]).astype(float)


def _compute_leave_one_out_r2(bins: np.ndarray, targets: np.ndarray) -> float:
    """Return the R² of predicting each row's `targets` by the mean of the other rows in its bin."""
    other_counts = np.bincount(bins)[bins] - 1
    error = 0.0
    for target in targets:
        predictions = np.where(
            other_counts, (np.bincount(bins, target)[bins] - target) / other_counts.clip(1), target.mean()
        )
        error += np.square(target - predictions).mean()
    return 1 - error / variance if (variance := targets.var(1).sum()) else 0.0


def _check_duplicates(sample: LabeledTable, row_count: int) -> Iterator[str]:
    keys = pd.DataFrame({"features": hash_rows(sample.table), "target": sample.labels.target})
    if (duplicate_fraction := keys.duplicated().mean()) > _MAX_DUPLICATE_FRACTION:
        yield (
            f"{'At least ' * (len(sample) < row_count)}{duplicate_fraction:.0%} of the rows repeat another row. If "
            "they are copies, remove them: duplicates across the split make the validation score optimistic."
        )


def _check_repeated_ids(dataset: Dataset, sample: LabeledTable) -> Iterator[str]:
    for column, features in dataset.schema.iterate_features(sample.table):
        name, is_category, values = column.name, isinstance(column, CategoricalColumn), features[:, 0]
        if isinstance(column, NumericColumn | CategoricalColumn) and is_id_name(name) and not np.nansum(values % 1):
            counts = np.unique(values[values >= RESERVED_CODE_COUNT] if is_category else values, return_counts=True)[1]
            if len(counts) >= 20 and counts[counts > 1].sum() > len(values) / 2:
                yield (
                    f"{name!r} looks like an id that repeats. If the model will predict for new ids, pass it to "
                    f"{format_option('group')}, or the validation score will be optimistic."
                )


def find_training_rows(dataset: Dataset, table: Table) -> np.ndarray:
    """Return a mask of the rows of `table` that are also training rows.

    It is all False unless the overlap exceeds what the training table's own duplicate rate predicts.
    """
    training_hashes = pd.Series(hash_rows(dataset.rows.table))
    is_shared = pd.Series(hash_rows(table)).isin(training_hashes).to_numpy()
    are_repeats_natural = dataset.folds.groups is None
    expected_count = len(table) * training_hashes.duplicated(keep=False).mean() * are_repeats_natural
    return is_shared & (is_shared.sum() > 1.1 * expected_count + 3 * np.sqrt(expected_count))
