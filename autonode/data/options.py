"""The options that control how a source becomes a dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autonode.data.metric_names import get_metric_task


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Column roles, task and split. Each field is named after its search option."""

    target: str | None = None
    task: str | None = None
    group: str | None = None
    time_column: str | None = None
    weight: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    soft_labels: Sequence[str] = ()
    target_error: str | None = None
    error_cost: Mapping[str, float] | None = None
    metric: str | Callable[..., float] | None = None
    positive_class: str | None = None
    split: str = "auto"  # or "random"
    outliers: str = "drop"  # or "keep"

    @property
    def prefers_classification(self) -> bool:
        return bool(self.error_cost) or get_metric_task(self.metric) == "classification"

    @property
    def requires_distribution(self) -> bool:
        return self.target_error is not None or str(self.metric).lower() in ("nll", "crps")
