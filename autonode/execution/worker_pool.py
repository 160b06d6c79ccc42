"""Track the state of each slot's worker, and assign jobs to the idle ones."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autonode.errors import SearchError
from autonode.execution.messages import OUT_OF_MEMORY_ERROR
from autonode.execution.resources import Slot
from autonode.tuning.policies.planner import Planner
from autonode.tuning.trial import Job, JobResult

START_TIMEOUT_SECONDS = 30.0  # after this, the planner no longer counts a worker that is not ready
_MAX_FAILED_STARTS = 3


@dataclass(eq=False)
class WorkerState:
    """A slot and the state of its worker. Only a ready worker receives a job, so no job waits for a node."""

    index: int
    slot: Slot
    node_id: str = ""
    is_ready: bool = False
    is_busy: bool = False  # starting, or running `job`
    job: Job | None = None
    has_started_job: bool = False
    failed_start_count: int = 0
    unavailable_since: float = 0.0  # on the monotonic clock
    evicted_job: Job | None = None  # killed here for memory; the worker is suspended while the job runs elsewhere


class WorkerPool:
    """One `WorkerState` for each slot that the cluster has had."""

    def __init__(self, planner: Planner, start_timeout_seconds: float = START_TIMEOUT_SECONDS) -> None:
        self._planner = planner
        self._start_timeout_seconds = start_timeout_seconds
        self._slot_counts = Counter[Slot]()
        self.workers: list[WorkerState] = []

    def resize(self, slots: Sequence[Slot]) -> None:
        """Set the cluster's current slots. The workers of a lost node remain, and wait for its replacement."""
        has_new_slots = bool(Counter(slots) - self._slot_counts)
        self._slot_counts = Counter(slots)
        for slot in (self._slot_counts - Counter(worker.slot for worker in self.workers)).elements():
            self.workers.append(WorkerState(len(self.workers), slot))
        if has_new_slots:
            self._reset_start_timeouts()

    def assign_jobs(self) -> Iterator[WorkerState]:
        """Yield the workers to dispatch. Each has a new job, or has `job=None` and must be started."""
        self._resume_evicted_workers()
        available_workers = self._get_available_workers()
        self._planner.set_slots([worker.slot for worker in available_workers])
        devices_without_jobs: set[str] = set()
        for worker in self.workers:
            if worker.is_busy or worker.evicted_job or worker.failed_start_count >= _MAX_FAILED_STARTS:
                continue
            if worker.is_ready and (worker.slot.device in devices_without_jobs or worker not in available_workers):
                continue
            worker.job = self._planner.ask(worker.slot.device) if worker.is_ready else None
            if worker.is_ready and not worker.job:
                devices_without_jobs.add(worker.slot.device)
            else:
                worker.is_busy, worker.has_started_job = True, False
                yield worker

    def is_finished(self) -> bool:
        """Return whether every device type has a ready worker and no job is running. Call it after `assign_jobs`."""
        available_workers = self._get_available_workers()
        devices = {worker.slot.device for worker in available_workers}
        ready_devices = {worker.slot.device for worker in available_workers if worker.is_ready}
        return bool(ready_devices) and devices <= ready_devices and not self._planner.registry.running

    def record_ready(self, worker: WorkerState, node_id: str) -> None:
        self._reset_start_timeouts()
        worker.node_id, worker.is_ready, worker.is_busy, worker.failed_start_count = node_id, True, False, 0

    def record_completion(self, worker: WorkerState, result: JobResult) -> None:
        assert worker.job is not None
        self._planner.tell(worker.job, result)
        worker.is_busy, worker.job = False, None

    def record_failure(self, worker: WorkerState, error: str) -> None:
        """Record that `worker` died or failed to start. Its job is queued again or reported as crashed.

        Raises:
            SearchError: If every worker has failed to start `_MAX_FAILED_STARTS` times in a row.
        """
        if job := worker.job:
            if OUT_OF_MEMORY_ERROR in error and self._is_memory_contention(worker, job):
                self._planner.registry.mark_stopped(job)
                worker.evicted_job = job
            elif worker.has_started_job:
                crash = JobResult(error=f"The worker died: {error}", crashed=True, node_id=worker.node_id)
                self._planner.tell(job, crash)
            else:  # the worker died while it was idle
                self._planner.registry.mark_stopped(job)
        worker.failed_start_count += not worker.is_ready
        worker.is_ready, worker.is_busy, worker.job, worker.unavailable_since = False, False, None, time.monotonic()
        if all(other.failed_start_count >= _MAX_FAILED_STARTS for other in self.workers):
            raise SearchError(f"No worker could start: {error.strip().splitlines()[-1]}")

    def _is_memory_contention(self, worker: WorkerState, job: Job) -> bool:
        """Ray kills workers by the whole node's memory usage, so a kill counts as a crash only if `job` ran alone."""
        others = (other for other in self.workers if other is not worker and other.is_ready)
        shares_node = any((other.node_id, other.slot) == (worker.node_id, worker.slot) for other in others)
        return shares_node and self._planner.registry.is_required(job)

    def _resume_evicted_workers(self) -> None:
        """Resume all suspended workers together. One that resumed earlier would evict the jobs being retried."""
        evicted_jobs = {worker: worker.evicted_job for worker in self.workers if worker.evicted_job}
        registry, available_slots = self._planner.registry, {worker.slot for worker in self._get_available_workers()}
        if not any(registry.is_required(job) and each.slot in available_slots for each, job in evicted_jobs.items()):
            for worker in evicted_jobs:
                worker.evicted_job, worker.unavailable_since = None, time.monotonic()

    def _reset_start_timeouts(self) -> None:
        """After a node has joined or a worker has started, the other workers are likely to start soon."""
        for worker in self.workers:
            worker.unavailable_since = time.monotonic()

    def _get_available_workers(self) -> set[WorkerState]:
        """Return the ready workers, and then the starting ones, up to the cluster's count of each slot."""
        available_workers, free_slot_counts = set(), self._slot_counts.copy()
        for worker in sorted(self.workers, key=lambda worker: (not worker.is_ready, not worker.is_busy)):
            has_timed_out = time.monotonic() - worker.unavailable_since >= self._start_timeout_seconds
            is_starting = not worker.evicted_job and not has_timed_out
            if free_slot_counts[worker.slot] and (worker.is_ready or is_starting):
                free_slot_counts[worker.slot] -= 1
                available_workers.add(worker)
        return available_workers
