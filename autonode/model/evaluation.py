"""Score a model, or compare two, on labelled rows."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypedDict

import numpy as np

from autonode.data.dataset import filter_rows
from autonode.data.profile import InputCheck
from autonode.data.sources import open_source
from autonode.data.table import Labels, Table
from autonode.data.target_rules import find_outliers
from autonode.data.targets import LabelColumns, read_targets
from autonode.data.task import UNSEEN_CLASS
from autonode.ensemble.calibration import compute_calibration_error
from autonode.errors import InputError
from autonode.model.base import BaseModel
from autonode.stats.confidence_intervals import (
    Statistic,
    compute_bootstrap_margin,
    estimate_margins,
    make_loss_statistic,
)
from autonode.stats.metrics import Metric, compute_weighted_mean, get_task_metrics, resolve_metric
from autonode.support import mixtures
from autonode.support.messages import format_option

COVERAGE_LEVEL = 0.9


class Coverage(TypedDict):
    level: float  # of the prediction interval
    fraction: float  # of the targets inside it


class EvaluationResult(TypedDict):
    """The result of `Model.evaluate` and `autonode evaluate --json`."""

    metric: str
    score: float
    score_interval: list[float]  # the 95% confidence interval's lower and upper bound
    rows: int
    dropped_rows: int  # with no target or weight
    unseen_class_rows: int
    coverage: Coverage | None
    metrics: dict[str, float]
    warnings: list[str]


class ComparisonResult(TypedDict):
    """The result of `autonode.compare` and `autonode compare --json`."""

    metric: str
    higher_is_better: bool
    current: float
    candidate: float
    difference: float  # candidate - current
    interval: list[float]  # the paired 95% confidence interval of `difference`
    rows: int
    verdict: Literal["better", "worse", "too close to call"]  # of the candidate; scripts match these values
    tolerance: float
    promote: bool


def read_labelled_rows(model: BaseModel, data: Any) -> tuple[Table, Labels, int]:
    """Read and encode the rows of `data` that can be scored, with the training's weight, group and error columns.

    Returns:
        The encoded rows, their labels, and the number of rows dropped for lack of a target or weight.

    Raises:
        InputError: If the target or a training column is missing, or every row has an unseen class.
    """
    task, source = model.task, open_source(data)
    for name in task.soft_labels or [task.target]:
        source.require_column(name, "the model's target")
    optional_names = (task.error_column, model.weight_column, model.group_column)
    columns = LabelColumns(
        task.target, task.soft_labels, *(name if name in source.columns else None for name in optional_names)
    )
    all_rows = source.read(list(dict.fromkeys([*model.schema.resolve_input_columns(source.columns), *columns.names])))
    targets = read_targets(source, all_rows, columns, task.kind, task.has_text_labels, task.classes)
    rows = filter_rows(all_rows, targets.row_mask)
    labels = targets.to_labels(task, 0)
    if not task.is_regression and (labels.target == UNSEEN_CLASS).all():
        label = str(targets.values[0].as_py())
        raise InputError(f"Every row has a new {task.target!r}, such as the class {label!r}, which training never saw.")
    return model.schema.encode(rows), labels, len(all_rows) - len(rows)


@dataclass(frozen=True)
class _Scorer:
    """A model's predictions of labelled rows, computed once and scored by any metric."""

    model: BaseModel
    labels: Labels
    predictions: np.ndarray
    unseen_class_row_count: int

    @classmethod
    def from_model(cls, model: BaseModel, table: Table, labels: Labels) -> Self:
        predictions = model.predict_table(table)
        if model.task.is_regression or not (is_unseen := labels.target == UNSEEN_CLASS).any():
            return cls(model, labels, predictions, 0)
        # Every metric scores such a row as a wrong prediction of probability 1: its label becomes the second choice.
        ranks = np.argsort(-model.calibration.apply_class_weights(predictions[is_unseen]), 1, kind="stable")
        target = labels.target.copy()
        target[is_unseen], predictions[is_unseen] = ranks[:, 1], np.eye(len(model.task.classes))[ranks[:, 0]]
        return cls(model, replace(labels, target=target), predictions, len(ranks))

    def prepare_predictions(self, metric: Metric) -> np.ndarray:
        task = self.model.task
        if task.has_distribution and not metric.is_builtin("nll", "crps"):
            return task.clip_values(mixtures.compute_mean(self.predictions))
        return self.model.calibration.prepare_for_metric(self.predictions, metric, task)

    def make_score_statistic(self, metric: Metric) -> Statistic:
        compute_loss = make_loss_statistic(metric, self.labels, self.prepare_predictions(metric))
        return lambda rows: metric.to_score(compute_loss(rows), self.model.task)


def _get_default_metric(model: BaseModel) -> Metric:
    """Return the search's metric, or the task's default if it was a function, which a model does not store."""
    return get_task_metrics(model.task).get(model.metric) or resolve_metric(None, model.task)


def evaluate_model(model: BaseModel, data: Any, metric: str | Metric | None = None) -> EvaluationResult:
    """Score `model` on the raw rows `data`. Unlike `Model.evaluate`, this issues no warnings."""
    if not (metric is None or isinstance(metric, Metric)):
        metric = resolve_metric(metric, model.task)
    return evaluate_rows(model, *read_labelled_rows(model, data), metric or _get_default_metric(model))


def evaluate_rows(
    model: BaseModel, table: Table, labels: Labels, dropped_row_count: int, metric: Metric
) -> EvaluationResult:
    """Score `model` on the result of `read_labelled_rows`."""
    scorer, task, all_rows = _Scorer.from_model(model, table, labels), model.task, np.arange(len(labels))
    predictions = scorer.prepare_predictions(metric)
    loss = make_loss_statistic(metric, scorer.labels, predictions)(all_rows)
    margins = estimate_margins(metric, scorer.labels, predictions)
    score = metric.to_score(loss, task)
    scores = {
        name: score if metric.is_builtin(name) else scorer.make_score_statistic(other_metric)(all_rows)
        for name, other_metric in get_task_metrics(task).items()
    }
    if not task.is_regression:
        scores["calibration_error"] = compute_calibration_error(scorer.labels, scorer.predictions, task.positive_index)
    return {
        "metric": metric.name,
        "score": score,
        "score_interval": list(metric.to_score_interval(loss, margins, task)),
        "rows": len(labels),
        "dropped_rows": dropped_row_count,
        "unseen_class_rows": scorer.unseen_class_row_count,
        "coverage": _measure_coverage(scorer, table),
        "metrics": scores,
        "warnings": _describe_problems(scorer, table),
    }


def _measure_coverage(scorer: _Scorer, table: Table) -> Coverage | None:
    """Return the prediction intervals' coverage, or None if the model has no intervals at `COVERAGE_LEVEL`."""
    model, labels = scorer.model, scorer.labels
    if not (model.intervals and model.intervals.count_tail_scores(COVERAGE_LEVEL)):
        return None
    bounds = model.intervals.predict_bounds(table, mixtures.compute_mean(scorer.predictions), COVERAGE_LEVEL)
    lower, upper = model.task.clip_values(bounds).T
    is_covered = (lower <= labels.target) & (labels.target <= upper)
    return {"level": COVERAGE_LEVEL, "fraction": float(compute_weighted_mean(is_covered, labels.weights))}


def _describe_problems(scorer: _Scorer, table: Table) -> list[str]:
    model, check = scorer.model, InputCheck(scorer.model.schema, scorer.model.profile)
    check.count_values(table)
    problems = check.describe_problems()
    if row_count := scorer.unseen_class_row_count:
        problems.append(f"A class that training never saw is in {row_count:,} rows, which count as misclassified.")
    if model.task.is_regression and (outliers := find_outliers(model.task.to_target_units(scorer.labels.target))):
        values = ", ".join(f"{value:.10g}" for value in outliers)
        problems.append(f"The score includes targets that are a total or far from every other value: {values}.")
    return problems


def compare_models(
    current: BaseModel, candidate: BaseModel, data: Any, metric: str | None, tolerance: float
) -> ComparisonResult:
    """Score both models on `data`, with the positive class, weights and groups of `current`.

    Args:
        current: The baseline model.
        candidate: The model that may replace it.
        data: Raw rows with the target.
        metric: A metric's name. The default is that of `current`.
        tolerance: How much worse `candidate` may be and still be promoted, in the metric's units.

    Raises:
        InputError: If the models differ in target, task or error costs, or `tolerance` is negative.
    """
    _check_comparable(current, candidate, tolerance)
    has_same_classes = candidate.task.classes == current.task.classes
    positive_index = (current if has_same_classes else candidate).task.positive_index
    candidate = replace(
        candidate,
        task=replace(candidate.task, error_column=current.task.error_column, positive_index=positive_index),
        weight_column=current.weight_column,
        group_column=current.group_column,
    )
    metric_name, source = metric or _get_default_metric(current).name, open_source(data)
    current_scorer, candidate_scorer = (
        _Scorer.from_model(model, *read_labelled_rows(model, source)[:2]) for model in (current, candidate)
    )
    current_metric, candidate_metric = (resolve_metric(metric_name, model.task) for model in (current, candidate))
    if current_metric.is_builtin("cost") and current.task.costs != candidate.task.costs:
        raise InputError(f"The two models have different error costs. Choose another {format_option('metric')}.")
    score_current = current_scorer.make_score_statistic(current_metric)
    score_candidate = candidate_scorer.make_score_statistic(candidate_metric)

    all_rows = np.arange(len(current_scorer.labels))
    current_score, candidate_score = score_current(all_rows), score_candidate(all_rows)
    difference = candidate_score - current_score
    margin = compute_bootstrap_margin(
        lambda rows: score_candidate(rows) - score_current(rows), current_scorer.labels.group_ids
    )
    improvement = difference if current_metric.higher_is_better else -difference
    return {
        "metric": current_metric.name,
        "higher_is_better": current_metric.higher_is_better,
        "current": current_score,
        "candidate": candidate_score,
        "difference": difference,
        "interval": [difference - margin, difference + margin],
        "rows": len(all_rows),
        "verdict": "better" if improvement > margin else "worse" if improvement < -margin else "too close to call",
        "tolerance": tolerance,
        "promote": bool(improvement - margin > -tolerance),
    }


def _check_comparable(current: BaseModel, candidate: BaseModel, tolerance: float) -> None:
    first, second = current.task, candidate.task
    if (first.target, first.is_regression) != (second.target, second.is_regression):
        raise InputError(
            f"The models have different targets or tasks: {first.target!r} ({first.kind}) "
            f"and {second.target!r} ({second.kind})."
        )
    if not tolerance >= 0:
        raise InputError(f"{format_option('tolerance')} should be a non-negative number, not {tolerance}.")
