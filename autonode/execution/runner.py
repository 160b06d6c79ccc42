"""Run a search's trials: connect to Ray, drive the scheduler, report progress, and record why it stopped."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import pyarrow as pa

from autonode.errors import InputError
from autonode.execution.cluster import ClusterMonitor
from autonode.execution.resources import ResourceDemand
from autonode.execution.scheduler import Scheduler
from autonode.execution.session import open_ray_session
from autonode.execution.tune import run_with_tune
from autonode.report.progress import FamilyProgress, Observer, Progress
from autonode.tuning.context import RunContext
from autonode.tuning.policies.planner import Planner
from autonode.tuning.space import SearchSpace

_PROGRESS_INTERVAL_SECONDS = 0.5
_GPU_FAMILIES = {"node", "xgboost", "catboost"}


def run_trials(context: RunContext, space: SearchSpace, observer: Observer) -> bool:
    """Run trials until the planner stops, and return whether SIGINT or SIGTERM interrupted them.

    Raises:
        InputError: If the cluster is unreachable, or a node has other versions and no trial has a result yet.
        SearchError: If no worker can start.
    """
    last_progress_time = -math.inf

    def on_step() -> bool:
        nonlocal last_progress_time
        if time.monotonic() - last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            last_progress_time = time.monotonic()
            observer.on_progress(_build_progress(context, planner))
        return not interrupted.is_set()

    with open_ray_session(context.options.address) as session, ExitStack() as stack:
        cluster = stack.enter_context(closing(ClusterMonitor(_compute_demand(context), session.is_private)))
        interrupted = stack.enter_context(_catch_signals())
        if not cluster.poll_slots():
            observer.on_stage("The cluster has no worker yet. Waiting for its autoscaler to start some.")
        pa.default_memory_pool().release_unused()  # not earlier: the reader was still prefetching
        planner = Planner(context, space)
        try:
            run_with_tune(Scheduler(planner, cluster, should_continue=on_step), context, session.temp_directory)
            stop_reason, is_finished = planner.stop_reason, True
        except InputError as version_error:  # from a node that joined late
            if not planner.registry.get_screened_trials():
                raise
            stop_reason, is_finished = f"of a new node. {version_error}".rstrip("."), False
        if interrupted.is_set():
            stop_reason, is_finished = "it was interrupted", False
        context.storage.update_state(elapsed=context.clock.elapsed, stop_reason=stop_reason, finished=is_finished)
    return interrupted.is_set()


def _compute_demand(context: RunContext) -> ResourceDemand:
    options = context.options
    default_max_gpus = math.inf if _GPU_FAMILIES & set(options.families) else 0
    return ResourceDemand(
        table_bytes=context.dataset.rows.table.nbytes,
        max_cpus=options.cpus or math.inf,
        max_gpus=default_max_gpus if options.gpus is None else options.gpus,
        gpus_per_fit=options.gpus_per_fit,
    )


def _build_progress(context: RunContext, planner: Planner) -> Progress:
    families = {}
    for name in context.options.families:
        losses = [trial.screening.loss for trial in planner.registry.get_family_trials(name) if trial.is_screened]
        best_score = context.metric.to_score(min(losses), context.dataset.task) if losses else None
        families[name] = FamilyProgress(len(losses), best_score)
    running = [(job.family, job.trial_number, job.key) for job, _ in planner.registry.running.values()]
    return Progress(context.clock.elapsed, context.clock.budget, running, families)


@contextmanager
def _catch_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set, and restore their handlers on exit."""
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: interrupted.set()) for number in signals}
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
