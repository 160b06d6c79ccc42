"""The types of `summary.json` and of `autonode inspect --json`. Their keys are a saved format: see docs/format.md.

In the JSON, a float that is not finite is null.
"""

from typing import Any, NotRequired, TypedDict, final

from autonode.model.evaluation import EvaluationResult

type Curve = list[tuple[int, float]]  # (step, score)


class DataDescription(TypedDict):
    """The table and the task, known before the first trial."""

    data: str
    rows: int
    dropped_rows: int  # with no target or weight
    target: str
    target_reason: str
    target_distribution: dict[str, float]  # class counts, or a regression's quartiles
    task: str
    positive_class: Any
    metric: str
    higher_is_better: bool
    columns: dict[str, str]  # each feature column's role
    set_aside: dict[str, str]  # each dropped column's reason
    split: str
    warnings: list[str]


@final
class Inspection(DataDescription):
    """The result of `autonode inspect` for a table that can be searched."""

    column_statistics: dict[str, dict[str, Any]]
    windows: list[dict[str, Any]]  # of a time split


@final
class FailedInspection(TypedDict):
    """The result of `autonode inspect` for a table that cannot be searched for the inferred target."""

    data: str
    rows: int
    columns: dict[str, str]
    set_aside: dict[str, str]
    problem: str
    column_statistics: dict[str, dict[str, Any]]


class LeaderboardRow(TypedDict):
    model: str  # "ensemble", "constant", "naive" or a family
    score: float
    score_interval: list[float]
    other_scores: dict[str, float]
    latency_ms: float
    ensemble_weight: float | None
    fit_seconds: float
    megabytes: float
    # Only in a family's row:
    trial: NotRequired[int]
    params: NotRequired[dict[str, Any]]
    learning_curve: NotRequired[Curve]
    extra_scores: NotRequired[dict[str, float]]
    averaging_curves: NotRequired[dict[str, Curve]]  # NODE's, with and without checkpoint averaging


class TrialRow(TypedDict):
    number: int
    family: str
    params: dict[str, Any]
    status: str  # "complete", "pruned" or "failed"
    score: float | None
    screening_score: float | None
    folds: int
    refits: int
    share_of_rows: float  # the trial's sample fraction
    seconds: float
    screened_at: float  # seconds since the search began
    ensemble_weight: float
    error: str | None


class NodeComparison(TypedDict):
    rival: str  # the best booster
    difference: float  # NODE's score - the booster's
    interval: list[float]
    text: str


class CalibrationSummary(TypedDict):
    temperature: float
    threshold: float | None  # of a binary task
    class_weights: list[float] | None
    before: dict[str, float]  # log_loss, brier and calibration_error
    after: dict[str, float]


class ConfusionMatrix(TypedDict):
    classes: list[str]
    counts: list[list[float]]  # [actual][predicted]


class BinnedCoverage(TypedDict):
    level: float
    predictions: list[float]  # each bin's median prediction
    shares: list[float]  # each bin's coverage


class PermutationImportance(TypedDict):
    rows: int
    of_columns: int  # the total, of which the time budget allowed those in `worsening`
    worsening: dict[str, float]  # in the metric's units, largest first


class Diagnostics(TypedDict, total=False):
    # Classification:
    reliability: dict[str, list[list[float]]]  # by stage: predicted probabilities and observed frequencies
    confusion: ConfusionMatrix
    roc: dict[str, list[list[float]]]  # by class: false and true positive rates
    # Regression:
    residuals: list[list[float]]  # predictions and residuals
    coverage: BinnedCoverage
    # Both:
    importance: PermutationImportance


class SearchDescription(TypedDict):
    """The trials and the selected models."""

    score: float
    score_interval: list[float]
    scored_rows: int
    test: EvaluationResult | None
    node_against_boosters: NodeComparison | None
    calibration: CalibrationSummary | None
    search_warnings: list[str]
    notes: list[str]
    run: str
    options: dict[str, Any]
    data_fingerprint: str
    stop_reason: str
    leaderboard: list[LeaderboardRow]  # the ensemble first
    trials: list[TrialRow]
    diagnostics: Diagnostics


class MlflowReferences(TypedDict):
    """All None if logging failed."""

    mlflow_run_id: str | None
    model_uri: str | None
    registered_model_uri: str | None


class Summary(DataDescription, SearchDescription, MlflowReferences):
    """The content of `summary.json`, and `SearchResult.summary`."""

    interrupted: bool
    tracking_uri: str
    seconds: float
