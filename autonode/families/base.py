"""The interface that every model family implements. Families do not depend on Ray."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import safetensors.numpy

from autonode.data.table import LabeledTable, Table
from autonode.data.task import Task
from autonode.families.early_stopping import EarlyStopping

Params = dict[str, Any]
Files = dict[str, bytes]  # the contents of a fitted model's files, by name
# Returns class probabilities (row_count, class_count), standardized values (row_count, 1), or Gaussian mixtures.
Predict = Callable[[Table], np.ndarray]


@dataclass(frozen=True)
class FoldData:
    """The rows of one fit. A worker reuses the object for a family's later fits on the same rows."""

    train: LabeledTable
    valid: Table
    _cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def prepare_once[Prepared](self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        """Return the encoded or binned rows from `prepare`, or those of the previous fit if it had the same `key`."""
        if key not in self._cache:
            self._cache.clear()
            self._cache[key] = prepare()
        return self._cache[key]


@dataclass(frozen=True)
class FitContext:
    """The inputs of a fit, other than its rows and hyperparameters.

    Attributes:
        device: "cpu", or a CUDA device.
        other_devices: Further devices for a data-parallel NODE fit.
        memory_bytes: Host memory limit.
        gpu_fraction: Fraction of the GPU's memory that the fit may use.
        checkpoint: Serialized state to resume from.
        offer_checkpoint: Takes a function that serializes the state, and calls it only if a checkpoint is due.
        loss: Custom torch loss that replaces NODE's built-in one.
        validates_last_checkpoint: Whether NODE also validates without checkpoint averaging, for the report.
    """

    task: Task
    early_stopping: EarlyStopping
    seed: int = 0
    threads: int = 1
    device: str = "cpu"
    other_devices: tuple[str, ...] = ()
    memory_bytes: float = math.inf
    gpu_fraction: float = 1.0
    checkpoint: bytes | None = None
    offer_checkpoint: Callable[[Callable[[], bytes]], None] = lambda serialize: None
    loss: Callable[[Any, Any], Any] | None = None
    validates_last_checkpoint: bool = False


class Family(Protocol):
    """A model family: a module with these three functions."""

    def warm_up(self) -> None:
        """Import libraries and load kernels, so that this one-time cost does not count toward a fit's duration."""

    def fit(self, data: FoldData, params: Params, context: FitContext) -> Files:
        """Train on `data.train`, and return the files of the model at the best step.

        Report predictions for `data.valid` to `context.early_stopping`, and stop when it returns False.
        """

    def load(self, files: Files, task: Task, threads: int) -> Predict:
        """Return the prediction function of the model that `fit` saved as `files`."""


def serialize_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def deserialize_arrays(content: bytes) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(content)
