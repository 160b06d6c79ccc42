"""Prepare a source for a search: its task, schema, encoded rows and folds."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from autonode.data import conversion
from autonode.data.column_assignment import assign_columns
from autonode.data.folds import Folds
from autonode.data.options import DataOptions
from autonode.data.profile import ColumnProfile, build_profile
from autonode.data.schema import Schema
from autonode.data.size_limits import check_feature_count, check_row_count, check_source_size, wrap_memory_errors
from autonode.data.sources import Source
from autonode.data.splitting import (
    SplitStructure,
    adapt_features,
    add_trend,
    create_folds,
    infer_structure,
    read_time_column,
)
from autonode.data.table import LabeledTable, Labels, Table
from autonode.data.targets import LabelColumns
from autonode.data.task import Task
from autonode.data.task_inference import resolve_task
from autonode.data.type_inference.dispatch import infer_schema
from autonode.errors import InputError

_MAX_UNCHUNKED_CELL_COUNT = 10_000_000
_MAX_CHUNK_COUNT = 8


@dataclass(frozen=True)
class DatasetSpec:
    """The decisions that are made once from the data. A resumed run reuses them unchanged."""

    task: Task
    schema: Schema
    folds: Folds


@dataclass(frozen=True)
class Dataset(DatasetSpec):
    """The encoded training rows, with the spec that produced them."""

    rows: LabeledTable
    target_reason: str  # why the target column was chosen
    dropped_row_count: int  # rows with a missing or excluded target, or a weight of zero
    notes: Sequence[str] = ()  # warnings about dropped or merged target values

    @cached_property
    def profile(self) -> list[ColumnProfile]:
        return build_profile(self.schema, self.rows.table)

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        table, labels = self.rows.table, self.rows.labels
        label_arrays = (labels.target, labels.weights, self.folds.fold_ids, labels.probabilities, labels.errors)
        text_checksums = None if table.texts is None else table.texts.compute_checksums()
        for array in (table.numbers, table.codes, *label_arrays, text_checksums):
            if array is not None and array.size:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]


def prepare_dataset(
    source: Source, options: DataOptions, time_budget: float, seed: int, spec: DatasetSpec | None = None
) -> Dataset:
    """Read and encode `source`, and choose its task, column types and validation split.

    Args:
        source: The training table.
        options: Column roles and overrides of what would be inferred.
        time_budget: The search's budget in seconds. A short one gives a large table fewer folds.
        seed: Seed of the fold assignment.
        spec: The spec of a resumed run, which replaces all inference.

    Raises:
        InputError: If the table is unreadable, exceeds a size limit, or conflicts with `options`.
    """
    with wrap_memory_errors(source):
        return _create_dataset(source, options, time_budget, seed, spec)


def _create_dataset(
    source: Source, options: DataOptions, time_budget: float, seed: int, spec: DatasetSpec | None
) -> Dataset:
    assignment = assign_columns(source, options)
    if spec and assignment.target != spec.task.target:  # an earlier release inferred a different target
        assignment = assign_columns(source, replace(options, target=spec.task.target))
    check_source_size(source, len(assignment.features))
    columns = LabelColumns(assignment.target, options.soft_labels, options.target_error, options.weight, options.group)
    time_columns = [] if options.time_column in (None, *columns.names) else [str(options.time_column)]
    rows = source.read([*columns.names, *time_columns])
    targets, task, notes = resolve_task(source, rows, columns, options, spec.task if spec else None)
    rows = filter_rows(rows, targets.row_mask)
    check_row_count(source, len(rows))
    labels = targets.to_labels(task, seed)

    names = spec.schema.resolve_input_columns(source.columns) if spec else assignment.features
    chunks = map(
        partial(filter_rows, row_mask=targets.row_mask), read_column_chunks(source, names, len(targets.row_mask))
    )
    schema, table = _encode_chunks(chunks, _to_scalar_target(task, labels.target), options, spec)
    if not spec:
        schema = replace(schema, dropped_columns=assignment.dropped_columns | schema.dropped_columns)
    if not schema.columns:
        reasons = "".join(f" {name!r}: {reason}." for name, reason in list(schema.dropped_columns.items())[:5])
        raise InputError(f"{source.name} has no usable column besides the target.{reasons}")

    if spec:
        folds = spec.folds
        labels = _replace_group_ids(labels, folds.groups)
    else:
        times = None if options.time_column is None else read_time_column(rows, options.time_column)
        structure = SplitStructure(group_column=options.group, time_column=options.time_column, times=times)
        if options.split == "auto":
            structure = infer_structure(schema, LabeledTable(table, labels), task, structure, seed)
        schema, table = adapt_features(schema, LabeledTable(table, labels), task, structure)
        labels = _replace_group_ids(labels, structure.groups)
        folds = create_folds(structure, labels, task, schema.width, time_budget)
        if task.is_regression and folds.scheme == "ordered":
            task = add_trend(task, schema, LabeledTable(table, labels), folds)
    if (baseline := task.compute_baseline(table.numbers)) is not None:
        labels = _replace_group_ids(targets.to_labels(task, seed), folds.groups)  # the trend changed the task's scale
        labels = replace(labels, target=labels.target - baseline, baseline=baseline)
    pa.default_memory_pool().release_unused()
    return Dataset(
        task=task,
        schema=schema,
        folds=folds,
        rows=LabeledTable(table, replace(labels, times=folds.times)),
        target_reason=assignment.target_reason,
        dropped_row_count=len(targets.row_mask) - len(rows),
        notes=notes,
    )


def _encode_chunks(
    chunks: Iterator[pa.Table], scalar_target: np.ndarray, options: DataOptions, spec: DatasetSpec | None
) -> tuple[Schema, Table]:
    """Encode each chunk of columns with the schema of `spec`, or else with an inferred one."""
    schemas, tables = [], []
    for chunk in chunks:
        if spec:
            schemas.append(spec.schema.select_columns(chunk.column_names))
        else:
            schemas.append(infer_schema(chunk, scalar_target, options.categorical, time_column=options.time_column))
        check_feature_count(Schema.concatenate(schemas).width)
        tables.append(schemas[-1].encode(chunk))
    return spec.schema if spec else Schema.concatenate(schemas), Table.concatenate_columns(tables)


def _replace_group_ids(labels: Labels, group_ids: np.ndarray | None) -> Labels:
    return labels if group_ids is None else replace(labels, group_ids=group_ids)


def _to_scalar_target(task: Task, target: np.ndarray) -> np.ndarray:
    """Return one float per row: the clipped regression target, or an indicator of the most frequent class."""
    return target.clip(-3, 3) if task.is_regression else (target == np.bincount(target).argmax()).astype(float)


def infer_schema_without_target(source: Source, options: DataOptions) -> tuple[Schema, int]:
    """Return the schema that results if the target is treated as a feature, and the row count."""
    assignment = assign_columns(source, options)
    check_source_size(source, len(assignment.features))
    names = {assignment.target, *assignment.features}
    rows = source.read([name for name in source.columns if name in names])
    schema = infer_schema(rows, np.zeros(len(rows)), options.categorical, strict=False)
    return replace(schema, dropped_columns=assignment.dropped_columns | schema.dropped_columns), len(rows)


def read_column_chunks(source: Source, columns: list[str], row_count: int) -> Iterator[pa.Table]:
    """Yield `columns` in chunks if the table is large, because raw data takes several times its encoded size."""
    is_large = row_count * len(columns) > _MAX_UNCHUNKED_CELL_COUNT and not source.is_untyped
    chunk_count = max(min(len(columns) // 2, _MAX_CHUNK_COUNT), 1) if is_large else 1
    for index in range(chunk_count):
        names = columns[len(columns) * index // chunk_count : len(columns) * (index + 1) // chunk_count]
        yield source.read(names) if names else pa.table({})


def filter_rows(rows: pa.Table, row_mask: np.ndarray) -> pa.Table:
    """Return the rows where `row_mask` is True, with the schema's metadata."""
    if row_mask.all():
        return rows
    # Arrow cannot filter string views. Dictionaries are encoded again, because that type declares a category.
    arrays = [conversion.to_plain_array(column).filter(row_mask) for column in rows.columns]
    pairs = zip(arrays, rows.schema.types, strict=True)
    arrays = [array.dictionary_encode() if pa.types.is_dictionary(data_type) else array for array, data_type in pairs]
    return pa.table(arrays, rows.column_names, metadata=rows.schema.metadata)
