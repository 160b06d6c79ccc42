"""Searches that drive the real scheduler, but run their jobs in this process, without Ray."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from commands import write_quick_space

import autonode
from autonode.data.dataset import prepare_dataset
from autonode.data.sources import open_source
from autonode.execution.messages import JobCompleted, JobStarted, WorkerReady
from autonode.execution.resources import Slot
from autonode.execution.scheduler import Scheduler
from autonode.stats.metrics import resolve_metric
from autonode.tuning.clock import Clock
from autonode.tuning.context import RunContext
from autonode.tuning.fitter import FitResources, Fitter
from autonode.tuning.options import parse_options
from autonode.tuning.policies.planner import Planner
from autonode.tuning.selection import select_models
from autonode.tuning.space import load_space
from autonode.tuning.storage import RunStorage


@dataclass
class StaticCluster:
    slots: list
    lost_node_ids = ()

    def poll_slots(self):
        return self.slots

    def request_scale_up(self):
        pass


def run_scheduler(planner, run_job, slots, device="cpu", should_continue=lambda: True):
    """Run jobs on the `device` slots until the scheduler has none. The other slots' workers never finish starting."""
    scheduler = Scheduler(planner, StaticCluster(slots), should_continue, start_timeout_seconds=math.inf)
    while scheduler.step() and scheduler.dispatch_queue:
        while scheduler.dispatch_queue:
            worker = scheduler.dispatch_queue.popleft()
            if worker.job:
                scheduler.post_message(worker, JobStarted())
                scheduler.post_message(worker, JobCompleted(run_job(worker.job)))
            elif worker.slot.device == device:
                scheduler.post_message(worker, WorkerReady("local"))


class InProcessSearch:
    """The tuning stage of a search. `slots` has at most one slot for each device type; the default is one CPU."""

    def __init__(self, frame, space=None, directory="run", slots=None, **options):
        self.frame, self.options = frame, parse_options({"families": "lightgbm", "time": 3600} | options)
        self.dataset = prepare_dataset(open_source(frame), self.options, 60, 0)
        self.metric, self.storage = resolve_metric(self.options.metric, self.dataset.task), RunStorage(Path(directory))
        self.storage.directory.mkdir(exist_ok=True)
        self.space = load_space(space or write_quick_space())
        self.context = RunContext(self.dataset, self.metric, self.options, self.storage, Clock(self.options.time))
        self.planner, self.fitter = Planner(self.context, self.space), Fitter(self.dataset, self.metric, FitResources())
        self.slots, self.jobs = slots or [Slot(1)], []
        self.planner.set_slots(self.slots)  # for tests that call the planner directly

    def run(self, max_job_count=math.inf, transform_outcome=lambda job, result: result, device="cpu"):
        """Run jobs until `jobs` has `max_job_count`. The planner receives `transform_outcome(job, result)`."""

        def run_job(job):
            self.jobs.append(job)
            return transform_outcome(job, self.fitter.run_job(job))

        run_scheduler(self.planner, run_job, self.slots, device, lambda: len(self.jobs) < max_job_count)
        return self

    def run_with_fit_seconds(self, seconds, max_job_count=math.inf):
        """Report every fit as taking `seconds`, and advance the clock by the same amount."""

        def set_duration(job, result):
            self.advance_clock(seconds)
            return replace(result, fit=replace(result.fit, seconds=seconds))

        return self.run(max_job_count, set_duration)

    def advance_clock(self, seconds):
        object.__setattr__(self.context.clock, "start_time", self.context.clock.start_time - seconds)

    def get_statuses(self):
        return [
            (trial.family, trial.get_status(self.dataset.folds.fits_per_repeat)) for trial in self.storage.load_trials()
        ]

    def select_models(self):
        return select_models(self.context, self.frame[:1])


def run_trials_in_process(context, space, observer):
    """Replace `autonode.execution.runner.run_trials`, to test the rest of a search quickly."""
    planner, fitter = Planner(context, space), Fitter(context.dataset, context.metric, FitResources())
    run_scheduler(planner, fitter.run_job, [Slot(1)])
    context.storage.update_state(elapsed=context.clock.elapsed, stop_reason=planner.stop_reason, finished=True)
    return False


def run_quick_search(data, target="y", **options):
    """Run `autonode.search` with one small LightGBM. The test needs the `without_ray` fixture."""
    return autonode.search(
        data, target, **{"families": "lightgbm", "trials": 1, "space": write_quick_space()} | options
    )
