"""Validate a search's input before Ray starts or any file is written."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from autonode.data.dataset import Dataset, DatasetSpec, prepare_dataset
from autonode.data.folds import SCREENING_FOLD
from autonode.data.sources import Source
from autonode.ensemble.weights import compute_constant_prediction
from autonode.errors import InputError
from autonode.model.evaluation import read_labelled_rows
from autonode.model.predictor import Model
from autonode.report.summary import describe_data
from autonode.report.summary_types import DataDescription
from autonode.stats.metrics import Metric, resolve_metric
from autonode.support.messages import format_option
from autonode.tuning.options import SearchOptions
from autonode.tuning.space import SearchSpace

_SAMPLE_ROW_COUNT = 64


@dataclass(frozen=True)
class SearchInputs:
    dataset: Dataset
    metric: Metric
    options: SearchOptions
    space: SearchSpace
    description: DataDescription
    sample: pd.DataFrame  # raw rows, for checking the logged models


def validate_inputs(
    source: Source, options: SearchOptions, space: SearchSpace, spec: DatasetSpec | None = None
) -> SearchInputs:
    """Read the training data, and check the metric and the test rows against it.

    Args:
        spec: The task, schema and folds of a run that is being resumed. Default: inferred from `source`.

    Raises:
        InputError: If the data, the metric or the test rows are invalid.
    """
    dataset = prepare_dataset(source, options, options.time, options.seed, spec)
    metric = validate_metric(dataset, options)
    if options.test is not None:
        empty_model = Model(dataset.schema, dataset.task, metric.name, [], weight_column=options.weight)
        read_labelled_rows(empty_model, options.test)
    sample = _read_sample_rows(source, dataset.schema.resolve_input_columns(source.columns))
    return SearchInputs(dataset, metric, options, space, describe_data(source.name, dataset, metric), sample)


def validate_metric(dataset: Dataset, options: SearchOptions) -> Metric:
    """Return the search's metric, after computing it once on the screening fold."""
    class_index = 1 if options.positive_class is None else dataset.task.positive_index
    metric = resolve_metric(options.metric, dataset.task, options.higher_is_better, class_index)
    labels = dataset.rows.labels.take(dataset.folds.get_validation_indices(SCREENING_FOLD))
    predictions = np.tile(compute_constant_prediction(labels, dataset.task), (len(labels), 1))
    loss = metric.compute_loss(labels, predictions)  # a metric function raises here, rather than in every trial
    if not callable(options.metric) and np.isnan(loss):
        raise InputError(
            f"A validation fold has too few different targets to measure {metric.name}. "
            f"Choose another metric with {format_option('metric')}."
        )
    return metric


def _read_sample_rows(source: Source, columns: list[str]) -> pd.DataFrame:
    rows = next(source.iterate_batches(columns))[:_SAMPLE_ROW_COUNT]
    return rows.replace_schema_metadata().to_pandas(integer_object_nulls=True)
