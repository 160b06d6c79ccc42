"""A trial is one hyperparameter configuration. A job is one of its fits, and is the unit of work that Ray runs."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from autonode.data.folds import SCREENING_KEY, FitKey
from autonode.families.base import Files, Params
from autonode.families.early_stopping import PruningLimits

CHECKPOINT_SECONDS = 60.0

type TrialStatus = Literal["complete", "pruned", "failed"]


@dataclass(frozen=True)
class FitResult:
    """The measurements of a finished fit."""

    loss: float  # the search loss on the validation rows
    likelihood_loss: float
    seconds: float
    stop_reason: str  # see `EarlyStopping.stop_reason`
    best_step: int
    steps_per_second: float
    late_improvement: float  # see `EarlyStopping.late_improvement`
    size_bytes: int
    curve: list[tuple[int, float]]  # (step, validation loss)
    extra_losses: dict[str, float]
    unaveraged_curve: list[tuple[int, float]] = field(default_factory=list)


@dataclass
class Trial:
    """A configuration and its finished fits. `RunStorage` saves it as one record."""

    number: int
    family: str
    params: Params
    fits: dict[int, FitResult] = field(default_factory=dict)  # by `FitKey.number`
    promoted: bool = False  # selected for fitting on every fold
    discarded: bool = False  # its model files are deleted
    error: str | None = None
    screened_at: float = 0.0  # seconds since the start of the run
    finished_at: float = 0.0
    sample_fraction: float = 1.0  # of each fold's training rows
    repeat_count: int = 1  # cross-validation repeats to run, if promoted
    refits: dict[int, FitResult] = field(default_factory=dict)  # by `FitKey.number`
    checksums: dict[str, int] = field(default_factory=dict)  # CRC-32 by path, relative to the trial's directory

    @property
    def screening(self) -> FitResult:
        return self.fits[SCREENING_KEY.number]

    @property
    def is_screened(self) -> bool:
        return SCREENING_KEY.number in self.fits and self.error is None

    @property
    def all_fits(self) -> dict[int, FitResult]:
        return self.fits | self.refits

    @property
    def seconds(self) -> float:
        return sum(fit.seconds for fit in self.all_fits.values())

    def has_fit(self, key: FitKey) -> bool:
        return key.number in (self.refits if key.is_refit else self.fits)

    def add_fit(self, key: FitKey, fit: FitResult) -> None:
        (self.refits if key.is_refit else self.fits)[key.number] = fit

    def count_completed_repeats(self, fits_per_repeat: int) -> int:
        first_missing = next(number for number in range(len(self.fits) + 1) if number not in self.fits)
        return first_missing // fits_per_repeat

    def get_status(self, fits_per_repeat: int) -> TrialStatus:
        if self.error is not None:
            return "failed"
        return "complete" if self.count_completed_repeats(fits_per_repeat) else "pruned"


@dataclass(frozen=True)
class Job:
    """A request to run one fit of a trial."""

    trial_number: int
    family: str
    params: Params
    key: FitKey
    seed: int
    time_limit: float  # seconds, counted from when the family's library is loaded and the feature stages are fitted
    deadline: float  # of the whole search, on the driver's monotonic clock
    limits: PruningLimits = field(default_factory=PruningLimits)
    fixed_steps: int = 0  # replaces early stopping in a fit on all rows
    sample_fraction: float = 1.0
    checkpoint: bytes | None = field(default=None, repr=False)  # from an interrupted attempt
    checkpoint_seconds: float = field(default_factory=lambda: CHECKPOINT_SECONDS)


@dataclass(frozen=True)
class JobResult:
    """The fit that a job produced, or its error."""

    fit: FitResult | None = None
    files: Files = field(default_factory=dict)
    predictions: np.ndarray | None = None  # for the validation rows
    error: str | None = None
    crashed: bool = False  # the worker died or ran out of memory, possibly for a reason other than this job
    node_id: str = ""  # of the Ray node on which the worker died
