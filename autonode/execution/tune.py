"""The scheduler's Ray Tune backend. Each job, and each start of a worker, is one Tune trial on a reused actor."""

import time
import warnings
from collections import deque
from pathlib import Path
from typing import Any, cast

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from autonode.execution import ray_compat
from autonode.execution.messages import JobCheckpointed, JobStarted, Message, WorkerFailed
from autonode.execution.scheduler import Scheduler
from autonode.execution.worker import MESSAGE_KEY, Worker, WorkerRequest
from autonode.execution.worker_pool import WorkerState
from autonode.tuning.context import RunContext

_IDLE_SLEEP_SECONDS = 0.1


def run_with_tune(scheduler: Scheduler, context: RunContext, temp_directory: Path) -> None:
    """Drive `scheduler` until it stops, and re-raise any exception from it.

    Args:
        scheduler: Stepped after each of Tune's events, and otherwise about ten times a second.
        context: Provides the dataset and the metric for the workers.
        temp_directory: Receives Tune's own files.
    """
    data_reference = ray.put((context.dataset, context.metric))  # the workers on a node share its arrays

    class SearchWorker(Worker):
        shared_data = data_reference

    searcher = _JobSearcher(scheduler.dispatch_queue)
    callback = _SchedulerCallback(scheduler, searcher.workers_by_trial_id)
    tuner = tune.Tuner(
        tune.with_resources(SearchWorker, _get_trial_resources),
        tune_config=tune.TuneConfig(
            search_alg=searcher, num_samples=-1, reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id
        ),
        run_config=tune.RunConfig(
            name="search",
            storage_path=str(temp_directory),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        with ray_compat.use_persistent_actors(callback), warnings.catch_warnings(action="ignore"):
            tuner.fit()
    except _StopTuning:
        if callback.error:
            raise callback.error from None


class _StopTuning(BaseException):
    """Exits Tune's loop immediately. After an `Exception`, Tune waits many seconds for the running trials."""


class _JobSearcher(tune.search.Searcher):
    """Turns the dispatch queue into Tune trials. `Tuner` pickles it, so it must not reference the scheduler."""

    def __init__(self, dispatch_queue: deque[WorkerState]) -> None:
        super().__init__()
        self._dispatch_queue = dispatch_queue
        self.workers_by_trial_id: dict[str, WorkerState] = {}

    def suggest(self, trial_id: str) -> Any:
        if not self._dispatch_queue:
            return None
        worker = self.workers_by_trial_id[trial_id] = self._dispatch_queue.popleft()
        return WorkerRequest(worker_index=worker.index, slot=worker.slot, job=worker.job, sent_at=time.monotonic())

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """Do nothing: `_SchedulerCallback` reports the result."""


class _SchedulerCallback(tune.Callback):
    """Translates Tune's events into messages, and steps the scheduler."""

    def __init__(self, scheduler: Scheduler, workers_by_trial_id: dict[str, WorkerState]) -> None:
        self._scheduler = scheduler
        self._workers_by_trial_id = workers_by_trial_id
        self.error: Exception | None = None

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **_: Any) -> None:
        if trial.config["job"]:
            self._post_message(trial, JobStarted())

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict, **_: Any
    ) -> None:
        self._post_message(trial, result.pop(MESSAGE_KEY))  # removed, or Tune would retain it

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **_: Any) -> None:
        # `get_error` reads a copy of this file that only Tune's snapshots create. The first line is a timestamp.
        error = Path(trial.error_file).read_text().partition("\n")[2].removesuffix("\n")
        self._post_message(trial, WorkerFailed(error))

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **_: Any) -> None:
        try:
            should_continue = self._scheduler.step()
        except Exception as error:  # re-raised outside Tune
            self.error, should_continue = error, False
        if not should_continue:
            raise _StopTuning
        if not trials and not self._scheduler.dispatch_queue:  # Tune has no event to block on
            time.sleep(_IDLE_SLEEP_SECONDS)

    def _post_message(self, trial: TuneTrial, message: Message) -> None:
        if trial.trial_id not in self._workers_by_trial_id:  # Tune can report one failure twice
            return
        self._scheduler.post_message(self._workers_by_trial_id[trial.trial_id], message)
        if not isinstance(message, JobStarted | JobCheckpointed):
            del self._workers_by_trial_id[trial.trial_id]


def _get_trial_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """Tune reuses an actor for any equal request, so a few unique bytes of memory bind each actor to one worker."""
    request = cast(WorkerRequest, config)
    slot = request["slot"]
    return tune.PlacementGroupFactory([{"CPU": slot.threads, "GPU": slot.gpus, "memory": 1 + request["worker_index"]}])
