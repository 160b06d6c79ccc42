"""Infer the `Task` from the target's values and the options."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from autonode.data import conversion
from autonode.data.metric_names import get_metric_task
from autonode.data.options import DataOptions
from autonode.data.sources import Source
from autonode.data.target_rules import choose_positive_index, find_outliers, find_total, is_count_data
from autonode.data.targets import LabelColumns, Targets, read_targets
from autonode.data.task import MAX_CLASS_COUNT, MAX_INFERRED_CLASS_COUNT, UNSEEN_CLASS, Task
from autonode.data.type_inference.dispatch import find_declared_categories
from autonode.errors import InputError
from autonode.support.messages import format_option


def resolve_task(
    source: Source, rows: pa.Table, columns: LabelColumns, options: DataOptions, saved_task: Task | None
) -> tuple[Targets, Task, list[str]]:
    """Read the training targets, and infer their task unless a resumed run supplies `saved_task`.

    Returns:
        The targets without outliers, the task, and warnings about dropped or merged values.
    """
    if saved_task is None and options.task is None and columns.target in find_declared_categories(rows.schema):
        is_regression = options.requires_distribution or get_metric_task(options.metric) == "regression"
        options = options if is_regression else replace(options, task="classification")
    read = partial(read_targets, source, rows, columns, options.task)
    targets = read(saved_task.has_text_labels, saved_task.classes) if saved_task else read()
    task = saved_task or _build_task(targets, columns.target, options)
    excluded, notes = task.excluded_targets, []
    if saved_task is None and options.outliers == "drop" and (task.is_regression or _has_numeric_values(targets)):
        find_excluded = find_outliers if task.is_regression else find_total
        excluded = find_excluded(conversion.to_numbers(targets.values, task.target))
    if excluded:
        row_count, targets = len(targets.values), read(excluded=excluded)
        if saved_task is None:
            options = replace(options, task="regression") if task.is_regression else options
            task = replace(_build_task(targets, columns.target, options), excluded_targets=excluded)
        notes.append(
            f"Dropped {row_count - len(targets.values):,} of the rows, whose {task.target!r} is a total or an outlier: "
            f"{', '.join(f'{value:.10g}' for value in excluded)}. "
            f"To train on them, pass {format_option('outliers', 'keep')}."
        )
    if task.has_text_labels and not task.soft_labels:
        distinct = conversion.to_plain_array(rows[task.target]).unique()
        raw_labels = conversion.to_text(distinct, task.target, exact=True).drop_null().to_pylist()
        classes = set(task.classes)
        if unmatched := [label for label in raw_labels if classes.isdisjoint((label, label.strip()))]:
            notes.append(f"The labels {unmatched[:12]} were read as missing, or as spellings of {task.classes[:12]}.")
    return targets, task, notes


def _build_task(targets: Targets, target: str, options: DataOptions) -> Task:
    if options.soft_labels:
        task = create_soft_label_task(options.soft_labels, options.task)
    else:
        default_kind = "regression" if options.requires_distribution and _has_numeric_values(targets) else None
        task = infer_task(targets.values, target, options.task or default_kind, options.prefers_classification)
    if task.is_regression:
        task = replace(task, has_distribution=options.requires_distribution, error_column=options.target_error)
    elif options.target_error is not None:
        raise InputError(
            f"{format_option('target_error')} is for a regression. "
            f"Uncertain classes go in {format_option('soft_labels')}."
        )
    if options.positive_class is not None:
        if task.kind != "binary":
            raise InputError(f"{format_option('positive_class')} is for two classes, and this task is {task.kind}.")
        [positive_index] = find_class_indices(task, [options.positive_class], "positive_class")
        task = replace(task, positive_index=int(positive_index))
    elif task.kind == "binary" and len(options.soft_labels) != 1:
        probabilities = targets.probabilities
        class_totals = np.bincount(task.encode(targets.values)) if probabilities is None else probabilities.sum(0)
        task = replace(task, positive_index=choose_positive_index(task.classes, class_totals))
    return replace(task, costs=resolve_class_costs(task, options.error_cost)) if options.error_cost else task


def _has_numeric_values(targets: Targets) -> bool:
    return conversion.is_number(targets.values.type) and len(targets.values.unique()) > 2


def infer_task(column: pa.Array, name: str, kind: str | None, prefers_classification: bool = False) -> Task:
    """Infer the task from a `parse_target` result without nulls. `prefers_classification` makes counts classes."""
    distinct = column.unique()
    if len(distinct) < 2:
        raise InputError(
            f"The target {name!r} has only one class or value ({distinct[0].as_py()!r}), so there is nothing "
            f"to learn. Choose another with {format_option('target')}."
        )
    if kind == "regression" or (kind is None and _is_regression_target(distinct, column, prefers_classification)):
        numbers = conversion.to_numbers(column, name)
        max_magnitude = np.abs(numbers).max()  # normalize first: the squares of huge values overflow
        normalized = numbers / max_magnitude
        offset, scale = float(normalized.mean() * max_magnitude), float(normalized.std() * max_magnitude) or 1.0
        return Task(name, "regression", [], "double", offset, scale, minimum=0.0 if numbers.min() >= 0 else None)
    if len(distinct) == len(column):
        raise InputError(
            f"Every value of the target {name!r} is different, as in an id. "
            f"Choose another with {format_option('target')}."
        )
    if len(distinct) > MAX_CLASS_COUNT:
        raise InputError(
            f"The target {name!r} has {len(distinct):,} classes, and the limit is {MAX_CLASS_COUNT:,}. "
            f"Choose another with {format_option('target')}, or pass {format_option('task', 'regression')} if it is "
            "continuous."
        )
    if kind == "binary" and len(distinct) > 2:
        raise InputError(
            f"{format_option('task', 'binary')} needs two classes, but the target {name!r} has {len(distinct)}."
        )
    kind = "binary" if len(distinct) == 2 else "multiclass"
    return Task(name, kind, sorted(distinct.to_pylist()), str(column.type))


def _is_regression_target(distinct: pa.Array, column: pa.Array, prefers_classification: bool) -> bool:
    if conversion.is_text(distinct.type) or len(distinct) == 2:
        return False
    if len(distinct) > min(MAX_INFERRED_CLASS_COUNT, len(column) / 4):
        return True
    if any(value != round(value) for value in distinct.to_pylist()):
        return True
    numbers = conversion.to_numbers(column, "target")
    outliers = find_outliers(numbers)  # a total row must not distort the test for counts
    return (
        not prefers_classification
        and len(distinct) > 2 + len(outliers)
        and is_count_data(numbers[~np.isin(numbers, outliers)])
    )


def create_soft_label_task(columns: Sequence[str], kind: str | None) -> Task:
    classes = list(columns) if len(columns) > 1 else [f"not_{columns[0]}", columns[0]]
    if len(set(classes)) < len(classes) or len(classes) > MAX_CLASS_COUNT:
        raise InputError(f"{format_option('soft_labels')} should name up to {MAX_CLASS_COUNT:,} different columns.")
    if kind == "regression" or (kind == "binary" and len(classes) > 2):
        raise InputError(f"{format_option('task', kind)} does not suit soft labels of {len(classes)} classes.")
    kind = "binary" if len(classes) == 2 else "multiclass"
    return Task(",".join(columns), kind, classes, "large_string", soft_labels=list(columns))


def resolve_class_costs(task: Task, costs_by_label: Mapping[str, float]) -> list[float]:
    """Return the misclassification cost of each class. The default is 1."""
    if task.is_regression:
        raise InputError(f"{format_option('error_cost')} is for classes, and this task is a regression.")
    costs = np.ones(len(task.classes))
    costs[find_class_indices(task, list(costs_by_label), "error_cost")] = list(costs_by_label.values())
    return costs.tolist()


def find_class_indices(task: Task, labels: list[str], option: str) -> np.ndarray:
    """Return the class index of each of `labels`. `option` is the name of the option that listed them."""
    if not all(map(str.strip, labels)) or UNSEEN_CLASS in (indices := task.encode(pa.array(labels, pa.large_string()))):
        raise InputError(f"{format_option(option)} names a class that is not among {task.classes[:12]}.")
    return indices
