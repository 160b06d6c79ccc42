"""Run jobs sequentially in the current process."""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from autonode.data.dataset import Dataset
from autonode.data.folds import SCREENING_FOLD
from autonode.data.table import Labels
from autonode.ensemble.weights import compute_search_loss
from autonode.families.base import FitContext
from autonode.families.early_stopping import EarlyStopping, FixedStepStopping
from autonode.families.registry import FAMILIES
from autonode.families.stages import StagedFold, warm_up_fit
from autonode.stats.metrics import Metric, get_likelihood_metric
from autonode.tuning.trial import FitResult, Job, JobResult

_MAX_CURVE_POINTS = 60
_MAX_CACHE_BYTES = 1 << 29  # for the encoded and binned rows of all folds; above it, only the last job's are cached
_GENERATED_BYTES_PER_ROW = 200  # a mean over the families
_MAX_CHECKPOINT_TIME_FRACTION = 0.05


@dataclass(frozen=True)
class FitResources:
    """The hardware that one fit may use."""

    thread_count: int = 1
    devices: tuple[str, ...] = ("cpu",)
    memory_bytes: float = math.inf
    gpu_fraction: float = 1.0


class Fitter:
    """Run jobs, and cache each family's encoded and binned rows of a fold for its next trial."""

    def __init__(self, dataset: Dataset, metric: Metric, resources: FitResources) -> None:
        self._dataset, self._metric, self._resources = dataset, metric, resources
        # By fold, repeat and sample fraction.
        self._split_cache: dict[tuple[int | None, int, float], tuple[StagedFold, Labels]] = {}
        copy_count = (dataset.folds.fits_per_repeat * dataset.folds.max_repeat_count + 1) * (len(FAMILIES) + 1)
        copy_bytes = len(dataset.rows) * (4 * dataset.rows.table.width + _GENERATED_BYTES_PER_ROW)
        self._caches_all_splits = copy_bytes * copy_count <= _MAX_CACHE_BYTES

    def run_job(self, job: Job, on_checkpoint: Callable[[bytes], None] = lambda checkpoint: None) -> JobResult:
        """Run `job`, passing its periodic checkpoints to `on_checkpoint`. An exception is returned as the error."""
        try:
            return self._fit(job, on_checkpoint)
        except Exception as error:  # one bad configuration must not end the search
            self._split_cache.clear()
            return JobResult(error=traceback.format_exc(), crashed=isinstance(error, MemoryError))

    def _get_split(self, job: Job) -> tuple[StagedFold, Labels]:
        """Return the rows of `job`, and the validation labels."""
        if (cache_key := (job.key.fold, job.key.repeat, job.sample_fraction)) not in self._split_cache:
            if not self._caches_all_splits:
                self._split_cache.clear()
            rows, folds = self._dataset.rows, self._dataset.folds
            train_indices = folds.get_train_indices(job.key)
            if job.sample_fraction < 1:  # group ids are shuffled, so a larger sample contains every smaller one
                group_ids = rows.labels.group_ids[train_indices]
                train_indices = train_indices[group_ids <= max(job.sample_fraction * group_ids.max(), group_ids.min())]
            valid = rows.take(folds.get_validation_indices(job.key))
            fold = StagedFold(rows.take(train_indices), valid.table, self._caches_all_splits)
            self._split_cache[cache_key] = fold, valid.labels
        return self._split_cache[cache_key]

    def _fit(self, job: Job, on_checkpoint: Callable[[bytes], None]) -> JobResult:
        task, resources = self._dataset.task, self._resources
        warm_up_fit(job.family, job.params, has_text=self._dataset.rows.table.texts is not None)
        start_time = time.monotonic()
        fold, labels = self._get_split(job)
        fold.fit_stages(job.family, job.params, task, resources.thread_count)
        # Only now: whether the stages were cached must not decide how far a trial's folds train.
        deadline = min(time.monotonic() + job.time_limit, job.deadline)
        if job.fixed_steps:
            stopping: EarlyStopping = FixedStepStopping(labels, task, deadline, job.fixed_steps)
        else:
            stopping = EarlyStopping(labels, task, self._metric, deadline, job.limits)
        context = FitContext(
            task=task,
            early_stopping=stopping,
            seed=job.seed,
            threads=resources.thread_count,
            device=resources.devices[0],
            other_devices=resources.devices[1:],
            memory_bytes=resources.memory_bytes,
            gpu_fraction=resources.gpu_fraction,
            checkpoint=job.checkpoint,
            offer_checkpoint=_throttle_checkpoints(on_checkpoint, job.checkpoint_seconds),
            # On the second fold, so that only promoted trials incur the cost.
            validates_last_checkpoint=(job.key.fold, job.key.repeat) == (SCREENING_FOLD + 1, 0),
        )
        files = fold.fit(job.family, job.params, context)
        if not stopping.best_step:
            return JobResult(error="The fit diverged: its predictions were not finite.")
        fit = FitResult(
            loss=compute_search_loss(self._metric, task, labels, stopping.predictions),
            likelihood_loss=get_likelihood_metric(task).compute_loss(labels, stopping.predictions),
            seconds=time.monotonic() - start_time,
            stop_reason=stopping.stop_reason,
            best_step=stopping.best_step,
            steps_per_second=stopping.steps_per_second,
            late_improvement=stopping.late_improvement,
            size_bytes=sum(map(len, files.values())),
            curve=_downsample_curve(stopping.curve),
            extra_losses=stopping.extra_losses,
            unaveraged_curve=_downsample_curve(stopping.unaveraged_curve),
        )
        return JobResult(fit, files, stopping.predictions)


def _downsample_curve(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Return at most `_MAX_CURVE_POINTS` evenly spaced points, including the last."""
    return curve[:: -len(curve) // _MAX_CURVE_POINTS or -1][::-1]


def _throttle_checkpoints(
    on_checkpoint: Callable[[bytes], None], interval_seconds: float
) -> Callable[[Callable[[], bytes]], None]:
    """Return a callback that checkpoints every `interval_seconds`, or less often if checkpoints are slow."""
    due_time = time.monotonic() + interval_seconds

    def offer_checkpoint(make_checkpoint: Callable[[], bytes]) -> None:
        nonlocal due_time
        if (start_time := time.monotonic()) >= due_time:
            on_checkpoint(make_checkpoint())
            end_time = time.monotonic()
            due_time = end_time + max(interval_seconds, (end_time - start_time) / _MAX_CHECKPOINT_TIME_FRACTION)

    return offer_checkpoint
