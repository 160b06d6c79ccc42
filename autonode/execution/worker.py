"""The Tune actor, which holds the dataset and runs one job at a time."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, TypedDict, cast

import ray
from ray import tune

from autonode.execution.messages import JobCheckpointed, JobCompleted, WorkerReady
from autonode.execution.resources import Slot
from autonode.tuning.fitter import FitResources, Fitter
from autonode.tuning.trial import Job, JobResult

MESSAGE_KEY = "message"  # in a Tune result


class WorkerRequest(TypedDict):
    """The config of a Tune trial."""

    worker_index: int
    slot: Slot
    job: Job | None  # None only starts the actor
    sent_at: float  # on the driver's monotonic clock


class Worker(tune.Trainable):
    """Runs each job on a thread, so that every Tune step can return one message: a checkpoint or the result."""

    shared_data: ray.ObjectRef  # the dataset and the metric

    def setup(self, config: dict[str, Any]) -> None:
        slot = cast(WorkerRequest, config)["slot"]
        dataset, metric = ray.get(self.shared_data)
        resources = FitResources(
            thread_count=slot.threads,
            devices=_select_devices(slot),
            memory_bytes=slot.memory,
            gpu_fraction=min(slot.gpus, 1),
        )
        self._fitter = Fitter(dataset, metric, resources)
        self._executor = ThreadPoolExecutor(1)
        self._messages: SimpleQueue[JobCheckpointed | JobCompleted] | None = None
        self._clock_offset = math.inf  # this clock minus the driver's, estimated from the fastest request

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._messages = None
        return True

    def step(self) -> dict[str, Any]:
        request = cast(WorkerRequest, self.config)
        if request["job"] is None:
            return {MESSAGE_KEY: WorkerReady(ray.get_runtime_context().get_node_id()), "done": True}
        if self._messages is None:
            self._messages = self._start_job(request["job"], request["sent_at"])
        message = self._messages.get()
        return {MESSAGE_KEY: message, "done": isinstance(message, JobCompleted)}

    def run_job(self, job: Job, on_checkpoint: Callable[[bytes], None]) -> JobResult:
        return self._fitter.run_job(job, on_checkpoint)

    def _start_job(self, job: Job, sent_at: float) -> SimpleQueue[JobCheckpointed | JobCompleted]:
        self._clock_offset = min(self._clock_offset, time.monotonic() - sent_at)
        job = replace(job, deadline=job.deadline + self._clock_offset)
        messages = SimpleQueue[JobCheckpointed | JobCompleted]()
        future = self._executor.submit(self.run_job, job, lambda checkpoint: messages.put(JobCheckpointed(checkpoint)))
        future.add_done_callback(lambda future: messages.put(JobCompleted(_get_result(future))))
        return messages


def _get_result(future: Future[JobResult]) -> JobResult:
    return JobResult(error=repr(future.exception())) if future.exception() else future.result()


def _select_devices(slot: Slot) -> tuple[str, ...]:
    """Ray hides the other GPUs from a worker that was assigned some, but none from a worker that was assigned none."""
    if not ray.get_gpu_ids():
        return ("cpu",)
    import torch

    if not torch.cuda.is_available():
        return ("cpu",)
    if slot.gpus < 1:  # Ray uses the fraction for scheduling only, and limits no memory
        torch.cuda.set_per_process_memory_fraction(slot.gpus)
    return tuple(f"cuda:{index}" for index in range(len(ray.get_gpu_ids())))
