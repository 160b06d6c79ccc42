"""The scheduler and the planner on random clusters whose nodes join and die. The clock and the fits are simulated."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from searches import InProcessSearch
from tables import make_frame

from autonode.execution.messages import OUT_OF_MEMORY_ERROR, JobCompleted, JobStarted, WorkerFailed, WorkerReady
from autonode.execution.resources import ResourceDemand, allocate_slots
from autonode.execution.scheduler import Scheduler
from autonode.tuning.trial import FitResult, JobResult

NODE_TYPES = [{"CPU": 1}, {"CPU": 4}, {"CPU": 1, "GPU": 1}, {"CPU": 2, "GPU": 1}, {"CPU": 12, "GPU": 2}]
FAMILIES = ["node", "lightgbm", "xgboost", "catboost"]


@dataclass(eq=False)
class Node:
    resources: dict
    join_time: float
    failure_time: float = math.inf
    max_concurrent_fits: float = math.inf  # above this, the newest fit is killed for memory

    @property
    def node_id(self):
        return str(id(self))

    @property
    def slots(self):
        return Counter(allocate_slots([self.resources], ResourceDemand()))


class Simulation:
    """The scheduler's cluster and backend, in simulated time.

    Args:
        fit_seconds: Duration of a fit, by family.
        start_seconds: Duration of a worker's start, by device type.
    """

    def __init__(self, monkeypatch, nodes, fit_seconds, start_seconds, **options):
        self.search, self.nodes = InProcessSearch(make_frame("regression", rows=200), **options), nodes
        self.fit_seconds, self.start_seconds = fit_seconds, start_seconds
        self.scheduler = Scheduler(self.search.planner, self, poll_interval_seconds=0)
        self.now, self.jobs = 0.0, []
        self.worker_nodes, self.end_times = {}, {}  # by worker
        monkeypatch.setattr(time, "monotonic", lambda: self.search.context.clock.start_time + self.now)

    @property
    def live_nodes(self):
        return [node for node in self.nodes if node.join_time <= self.now < node.failure_time]

    @property
    def lost_node_ids(self):
        return [node.node_id for node in self.nodes if node.failure_time <= self.now]

    def poll_slots(self):
        return allocate_slots([node.resources for node in self.live_nodes], ResourceDemand())

    def request_scale_up(self):
        pass

    def run(self):
        queue = self.scheduler.dispatch_queue
        while self.scheduler.step():
            for _ in range(len(queue)):
                if not self.try_dispatch(worker := queue.popleft()):
                    queue.append(worker)
            self.now = min([self.now + 1, *self.end_times.values()])
            self.post_messages()
        return self

    def try_dispatch(self, worker):
        """Start `worker` or its job, and return False if no node has a free slot for it."""
        for node in self.live_nodes:
            used_slots = Counter(other.slot for other, other_node in self.worker_nodes.items() if other_node is node)
            if (node.slots - used_slots)[worker.slot]:
                self.worker_nodes.setdefault(worker, node)
        if worker not in self.worker_nodes:
            return False
        if worker.job:
            self.jobs.append((worker.slot.device, worker.job))
            if self.worker_nodes[worker] in self.live_nodes:
                self.scheduler.post_message(worker, JobStarted())
        seconds = self.get_fit_seconds(worker.job) if worker.job else self.start_seconds[worker.slot.device]
        self.end_times[worker] = self.now + seconds
        return True

    def post_messages(self):
        for worker, end_time in list(self.end_times.items()):
            node = self.worker_nodes[worker]
            if node not in self.live_nodes:
                self.kill_worker(worker, "its node has died")
            elif worker is self.find_worker_to_evict(node):
                self.kill_worker(worker, OUT_OF_MEMORY_ERROR)
            elif end_time <= self.now:
                del self.end_times[worker]
                message = JobCompleted(self.make_result(worker.job)) if worker.job else WorkerReady(node.node_id)
                self.scheduler.post_message(worker, message)

    def kill_worker(self, worker, error):
        del self.end_times[worker], self.worker_nodes[worker]
        self.scheduler.post_message(worker, WorkerFailed(error))

    def find_worker_to_evict(self, node):
        fitting_workers = [worker for worker in self.end_times if worker.job and self.worker_nodes[worker] is node]
        return fitting_workers[-1] if len(fitting_workers) > node.max_concurrent_fits else None

    def get_fit_seconds(self, job):
        return min(self.fit_seconds[job.family], job.time_limit)

    def make_result(self, job):
        dataset, seconds = self.search.dataset, self.get_fit_seconds(job)
        target = dataset.rows.labels.target[dataset.folds.get_validation_indices(job.key)]
        noise = 0.1 if job.fixed_steps else random.Random(job.trial_number).uniform(0.3, 0.6)
        errors = np.random.default_rng(job.seed).normal(0, noise, len(target))
        loss, stop_reason = float(errors.std()), "time" if seconds == job.time_limit else "converged"
        steps = job.fixed_steps or 60
        fit = FitResult(loss, loss, seconds, stop_reason, steps, steps / seconds, 0.0, 1, [(1, 1.0), (steps, loss)], {})
        return JobResult(fit, {"model": b"0"}, (target + errors)[:, None].astype(np.float32))


def make_random_simulation(monkeypatch, seed, **options):
    rng = random.Random(seed)
    nodes = [Node(rng.choice(NODE_TYPES), rng.choice([0, 0, 5, 40])) for _ in range(rng.randint(1, 4))]
    for node in nodes[1:]:
        node.failure_time = node.join_time + rng.choice([rng.uniform(1, 80), math.inf])
    families = rng.sample(FAMILIES, rng.randint(1, 4))
    fit_seconds = {name: rng.choice([0.3, 2, 8]) for name in families}
    start_seconds = {device: rng.choice([1, 10, 50]) for device in ("cpu", "gpu")}
    return Simulation(monkeypatch, nodes, fit_seconds, start_seconds, families=",".join(families), **options)


@pytest.mark.parametrize("seed", range(16))
def test_every_trial_is_run_and_every_family_gets_one(monkeypatch, seed):
    simulation = make_random_simulation(monkeypatch, seed, trials=(trials := 4 + seed % 9)).run()
    search = simulation.search
    assert (len(search.get_statuses()), search.planner.stop_reason) == (trials, "the last trial was done")
    assert {family for family, status in search.get_statuses() if status == "complete"} == set(search.options.families)
    assert not list(search.planner.registry.iterate_pending_fits(FAMILIES))
    assert simulation.now < 1000


@pytest.mark.parametrize("seed", range(6))
def test_a_search_respects_its_time_budget_and_stops_early_only_without_improvement(monkeypatch, seed):
    simulation = make_random_simulation(monkeypatch, seed, time=200).run()
    search = simulation.search
    assert simulation.now <= 201
    assert simulation.now > 150 or search.planner.stop_reason == "it had stopped improving"
    assert {family for family, _ in search.get_statuses()} == set(search.options.families)
    assert {"complete"} <= {status for _, status in search.get_statuses()} <= {"complete", "pruned"}


def test_node_waits_for_a_gpu_worker_that_starts_soon_after_slow_cpu_workers(monkeypatch):
    nodes, fit_seconds = [Node({"CPU": 2, "GPU": 1}, 0)], {"node": 1, "lightgbm": 1}
    options = {"families": "node,lightgbm", "trials": 6}
    simulation = Simulation(monkeypatch, nodes, fit_seconds, {"cpu": 40, "gpu": 50}, **options).run()
    assert {(device, job.family) for device, job in simulation.jobs} == {("gpu", "node"), ("cpu", "lightgbm")}


def test_a_fit_survives_any_number_of_node_failures(monkeypatch):
    nodes = [Node({"CPU": 1}, start, start + 15) for start in range(0, 80, 20)] + [Node({"CPU": 1}, 100)]
    simulation = Simulation(monkeypatch, nodes, {"lightgbm": 10}, {"cpu": 6}, trials=1)
    assert [job.key.fold for _, job in simulation.run().jobs[:6]] == [0, 0, 0, 0, 0, 1]
    assert simulation.search.get_statuses() == [("lightgbm", "complete")]


@pytest.mark.parametrize("capacities", [[1], [3], [1, 2], [2, math.inf]])
def test_fits_evicted_by_memory_contention_all_finish(monkeypatch, capacities):
    nodes = [Node({"CPU": 8}, 0, max_concurrent_fits=capacity) for capacity in capacities]
    simulation = Simulation(monkeypatch, nodes, {"lightgbm": 10}, {"cpu": 3}, trials=8).run()
    statuses = Counter(status for _, status in simulation.search.get_statuses())
    assert (statuses.total(), statuses["failed"]) == (8, 0)
    assert not list(simulation.search.planner.registry.iterate_pending_fits(FAMILIES))
    fits = {(job.trial_number, job.key) for _, job in simulation.jobs}
    assert simulation.now < 1.5 * 10 * len(fits) / min(sum(capacities), 5)


def test_a_fit_that_is_too_large_alone_fails_and_the_suspended_workers_resume(monkeypatch):
    nodes = [Node({"CPU": 4}, 0, max_concurrent_fits=0)]
    simulation = Simulation(monkeypatch, nodes, {"lightgbm": 10}, {"cpu": 3}, trials=1).run()
    assert simulation.search.get_statuses() == [("lightgbm", "failed")]
    assert not [worker for worker in simulation.scheduler.pool.workers if worker.evicted_job]


def test_suspended_workers_resume_when_the_last_busy_worker_is_lost(monkeypatch):
    nodes = [Node({"CPU": 4}, 0, failure_time=20, max_concurrent_fits=1), Node({"CPU": 1}, 30)]
    simulation = Simulation(monkeypatch, nodes, {"lightgbm": 10}, {"cpu": 3}, trials=1).run()
    assert simulation.search.get_statuses() == [("lightgbm", "complete")]
