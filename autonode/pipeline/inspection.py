"""Describe how a search would read a table, without training."""

from collections.abc import Mapping
from typing import Any

from autonode.data.dataset import infer_schema_without_target, prepare_dataset
from autonode.data.inspection import compute_column_statistics, describe_windows
from autonode.data.sources import open_source
from autonode.errors import InputError
from autonode.pipeline.validation import validate_metric
from autonode.report.summary import describe_data
from autonode.report.summary_types import FailedInspection, Inspection
from autonode.tuning.options import parse_options


def inspect_table(data: Any, arguments: Mapping[str, Any]) -> Inspection | FailedInspection:
    """Return the target, task, split, column roles and warnings that a search with these `arguments` would have.

    If the target was guessed and cannot be searched for, return only the columns, with the error as `problem`.
    """
    options, source = parse_options(arguments), open_source(data)
    try:
        dataset = prepare_dataset(source, options, options.time, options.seed)
    except InputError as error:
        if options.target is not None:
            raise
        schema, row_count = infer_schema_without_target(source, options)
        return {
            "data": source.name,
            "rows": row_count,
            "columns": schema.get_roles(),
            "set_aside": schema.dropped_columns,
            "problem": str(error),
            "column_statistics": compute_column_statistics(source, schema, row_count),
        }
    return {
        **describe_data(source.name, dataset, validate_metric(dataset, options)),
        "column_statistics": compute_column_statistics(source, dataset.schema, len(dataset.rows)),
        "windows": describe_windows(dataset),
    }
