"""The scheduling loop: apply worker messages, poll the cluster, and assign the planner's jobs to workers."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Protocol, assert_never

from autonode.execution.messages import JobCheckpointed, JobCompleted, JobStarted, Message, WorkerFailed, WorkerReady
from autonode.execution.resources import Slot
from autonode.execution.worker_pool import START_TIMEOUT_SECONDS, WorkerPool, WorkerState
from autonode.tuning.policies.planner import Planner

_DEADLINE_GRACE_SECONDS = 1.0  # lets a fit that stopped at the deadline return its model
_POLL_INTERVAL_SECONDS = 1.0


class Cluster(Protocol):
    """The scheduler's view of the nodes."""

    @property
    def lost_node_ids(self) -> Collection[str]:
        """The nodes that had died at the last poll."""

    def poll_slots(self) -> Sequence[Slot]:
        """Return the slots of the usable nodes."""

    def request_scale_up(self) -> None:
        """Request more nodes, if the cluster can grow."""


class Scheduler:
    """The scheduling loop of a search, independent of Ray.

    A backend repeats three actions until `step` returns False:

    1. Call `step`.
    2. Pop each worker from `dispatch_queue`. Run `worker.job` on it, or start it if `worker.job` is None.
    3. Report the workers' progress with `post_message`.

    Args:
        planner: Chooses the jobs and records their results.
        cluster: Provides the slots.
        should_continue: Called in every step, after the messages are applied. False stops the search.
        poll_interval_seconds: Minimum time between two polls of `cluster`.
        start_timeout_seconds: Time after which the planner no longer counts a worker that is still starting.
    """

    def __init__(
        self,
        planner: Planner,
        cluster: Cluster,
        should_continue: Callable[[], bool] = lambda: True,
        *,
        poll_interval_seconds: float = _POLL_INTERVAL_SECONDS,
        start_timeout_seconds: float = START_TIMEOUT_SECONDS,
    ) -> None:
        self._planner = planner
        self._cluster = cluster
        self._should_continue = should_continue
        self._poll_interval_seconds = poll_interval_seconds
        self._last_poll_time = -math.inf
        self._messages: deque[tuple[WorkerState, Message]] = deque()
        self.pool = WorkerPool(planner, start_timeout_seconds)
        self.dispatch_queue: deque[WorkerState] = deque()

    def post_message(self, worker: WorkerState, message: Message) -> None:
        """Queue `message` for the next step. This never raises, so it is safe in a backend's callbacks."""
        self._messages.append((worker, message))

    def step(self) -> bool:
        """Run one iteration without blocking, and return whether the search continues.

        Raises:
            SearchError: If no worker can start.
            InputError: If a node has other library versions than the driver.
        """
        has_updates = any(not isinstance(message, JobStarted) for _, message in self._messages)
        while self._messages:
            self._apply_message(*self._messages.popleft())
        if not self._should_continue() or self._is_past_deadline():
            return False
        if time.monotonic() - self._last_poll_time >= self._poll_interval_seconds:
            self._poll_cluster()
        elif not has_updates:
            return True
        self.dispatch_queue.extend(self.pool.assign_jobs())
        return not self.pool.is_finished()

    def _is_past_deadline(self) -> bool:
        return time.monotonic() > self._planner.get_final_deadline() + _DEADLINE_GRACE_SECONDS

    def _poll_cluster(self) -> None:
        self._last_poll_time = time.monotonic()
        self.pool.resize(self._cluster.poll_slots())
        self._planner.forget_crashes_on_nodes(self._cluster.lost_node_ids)
        self._cluster.request_scale_up()

    def _apply_message(self, worker: WorkerState, message: Message) -> None:
        match message:
            case WorkerReady(node_id):
                self.pool.record_ready(worker, node_id)
            case JobStarted():
                worker.has_started_job = True
            case JobCheckpointed(checkpoint):
                assert worker.job is not None
                self._planner.save_checkpoint(worker.job, checkpoint)
            case JobCompleted(result):
                self.pool.record_completion(worker, result)
            case WorkerFailed(error):
                self.pool.record_failure(worker, error)
            case _:
                assert_never(message)
