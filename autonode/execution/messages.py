"""Messages about a worker that an execution backend posts to the scheduler."""

from dataclasses import dataclass, field

from autonode.tuning.trial import JobResult

OUT_OF_MEMORY_ERROR = "Its machine ran out of memory."


@dataclass(frozen=True)
class WorkerReady:
    """The worker has started and accepts jobs."""

    node_id: str


@dataclass(frozen=True)
class JobStarted:
    """The worker has received its job. From now on, a worker failure counts as a crash of that job."""


@dataclass(frozen=True)
class JobCheckpointed:
    """The running job has produced a checkpoint from which it can resume."""

    checkpoint: bytes = field(repr=False)


@dataclass(frozen=True)
class JobCompleted:
    """The job has returned a model or an error, and the worker is idle."""

    result: JobResult


@dataclass(frozen=True)
class WorkerFailed:
    """The worker has died or failed to start. If Ray killed it for memory, `error` contains `OUT_OF_MEMORY_ERROR`."""

    error: str


type Message = WorkerReady | JobStarted | JobCheckpointed | JobCompleted | WorkerFailed
