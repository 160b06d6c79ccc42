"""The names of the built-in metrics, as far as they help to infer the task. `stats.metrics` defines the metrics."""

from typing import Literal

_ALIASES = {"logloss": "log_loss", "cross_entropy": "log_loss", "auc": "roc_auc", "error": "error_rate"}
_REGRESSION_METRICS = ("rmse", "mse", "mae", "r2", "nll", "crps")
_CLASSIFICATION_METRICS = (
    *("log_loss", "brier", "kl", "roc_auc", "average_precision"),
    *("accuracy", "error_rate", "balanced_accuracy", "f1", "cost"),
)


def normalize_metric_name(name: str) -> str:
    name = name.lower().replace("-", "_")
    return _ALIASES.get(name, name)


def get_metric_task(choice: object) -> Literal["regression", "classification"] | None:
    """Return the task that the metric `choice` is for, or None if it is not a built-in metric's name."""
    name = normalize_metric_name(choice) if isinstance(choice, str) else None
    return (
        "regression" if name in _REGRESSION_METRICS else "classification" if name in _CLASSIFICATION_METRICS else None
    )
