"""The inputs that all stages of a search share."""

from dataclasses import dataclass

from autonode.data.dataset import Dataset
from autonode.stats.metrics import Metric
from autonode.tuning.clock import Clock
from autonode.tuning.options import SearchOptions
from autonode.tuning.storage import RunStorage


@dataclass(frozen=True)
class RunContext:
    dataset: Dataset
    metric: Metric
    options: SearchOptions
    storage: RunStorage
    clock: Clock
