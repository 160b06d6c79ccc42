"""Permutation importance of the original columns, within a time budget."""

import time
from collections import defaultdict

import numpy as np

from autonode.data.table import LabeledTable, Table
from autonode.data.texts import Texts
from autonode.model.predictor import Model
from autonode.report.summary_types import PermutationImportance
from autonode.stats.metrics import Metric

_MIN_ROW_COUNT, _MAX_ROW_COUNT = 200, 5000
_MIN_COLUMN_COUNT = 10  # measured even if the time budget runs out
_MAX_BUDGET_RATIO = 1.2  # the row count is chosen from an estimate, so allow some overrun

type _EncodedIndices = dict[str, tuple[list[int], list[int]]]


def compute_permutation_importance(
    model: Model, held_out: LabeledTable, metric: Metric, time_budget: float
) -> PermutationImportance:
    """Measure how much the score worsens when one original column is permuted, with every feature derived from it.

    Args:
        model: The model to explain.
        held_out: Encoded rows that `model` did not train on.
        metric: The metric whose change is measured.
        time_budget: Seconds. To meet it, first the rows are reduced, and then the columns. The columns that
            correlate most with the target are measured first.
    """
    generator, start_time = np.random.default_rng(0), time.monotonic()
    held_out = held_out.take(generator.permutation(len(held_out))[:_MAX_ROW_COUNT])
    model.predict_table(held_out.table.take(slice(1)))  # loads the members
    probe_start_time = time.monotonic()
    model.predict_table(probe := held_out.table.take(slice(_MIN_ROW_COUNT)))
    indices = _get_encoded_indices(model)
    now = time.monotonic()
    rows_per_second = len(probe) / (now - probe_start_time + 1e-6)
    row_count = (time_budget - (now - start_time)) * rows_per_second / (len(indices) + 1)
    text_names = [column.name for column in model.schema.text_columns]
    # Text columns come first: the correlations of their features omit their n-grams.
    names = dict.fromkeys([*text_names, *_sort_by_correlation(indices, held_out)])
    rows = held_out.take(slice(int(max(row_count, _MIN_ROW_COUNT))))

    def compute_loss(table: Table) -> float:
        predictions = model.calibration.prepare_for_metric(model.predict_table(table), metric, model.task)
        return metric.compute_loss(rows.labels, predictions)

    baseline_loss, loss_increases = compute_loss(rows.table), {}
    for name in names:
        numbers, codes = rows.table.numbers.copy(), rows.table.codes.copy()
        permutation = generator.permutation(len(rows))
        for array, columns in zip((numbers, codes), indices[name], strict=True):
            array[:, columns] = array[:, columns][permutation]
        pairs = zip(text_names, rows.table.text_arrays, strict=True)
        texts = Texts.from_columns(text.take(permutation) if text_name == name else text for text_name, text in pairs)
        loss_increases[name] = compute_loss(Table(numbers, codes, rows.table.cardinalities, texts)) - baseline_loss
        if time.monotonic() - start_time > _MAX_BUDGET_RATIO * time_budget and len(loss_increases) >= _MIN_COLUMN_COUNT:
            break
    sign = -1 if metric.higher_is_better else 1
    importances = {
        name: sign * metric.to_score_difference(loss_increases[name], model.task)
        for name in sorted(loss_increases, key=lambda name: -loss_increases[name])
    }
    return {"rows": len(rows), "of_columns": len(indices), "worsening": importances}


def _get_encoded_indices(model: Model) -> _EncodedIndices:
    """Return each original column's indices in `Table.numbers` and in `Table.codes`."""
    indices: _EncodedIndices = defaultdict(lambda: ([], []))
    offsets = [0, 0]
    for column in model.schema.columns:
        array_index = int(column.role == "category")
        indices[column.name][array_index].extend(range(offsets[array_index], offsets[array_index] + column.width))
        offsets[array_index] += column.width
    return indices


def _sort_by_correlation(indices: _EncodedIndices, rows: LabeledTable) -> list[str]:
    """Sort by descending absolute correlation. Categorical columns come first: a code's correlation is meaningless."""
    numbers, target = np.nan_to_num(rows.table.numbers).astype(float), rows.labels.target - rows.labels.target.mean()
    correlations = np.abs(target @ numbers) / (numbers.std(0) + 1e-300) * (np.ptp(numbers, axis=0) > 0)
    return sorted(indices, key=lambda name: -np.inf if indices[name][1] else -correlations[indices[name][0]].max())
