"""The scheduler and its worker pool, without Ray."""

from collections import Counter

import pytest
from searches import InProcessSearch, StaticCluster
from tables import make_frame

from autonode.errors import SearchError
from autonode.execution.messages import JobCheckpointed, JobStarted, WorkerFailed, WorkerReady
from autonode.execution.resources import Slot
from autonode.execution.scheduler import Scheduler
from autonode.tuning.policies.config import PolicyConfig, StoppingConfig
from autonode.tuning.policies.planner import Planner

GPU_AND_CPU = [Slot(1, 1.0), Slot(1)]


def make_scheduler(cluster, **options):
    return Scheduler(InProcessSearch(make_frame(), **options).planner, cluster, poll_interval_seconds=0)


def dispatch_workers(scheduler):
    """Step `scheduler`, require that it continues, and return the dispatched workers."""
    assert scheduler.step()
    return [scheduler.dispatch_queue.popleft() for _ in range(len(scheduler.dispatch_queue))]


def start_workers(scheduler):
    for worker in dispatch_workers(scheduler):
        assert worker.job is None
        scheduler.post_message(worker, WorkerReady("node"))
    return scheduler


def test_the_first_assignment_gives_node_every_gpu_slot_and_the_boosters_every_cpu_slot():
    cluster = StaticCluster([Slot(1, 0.5)] * 2 + [Slot(1)] * 100)
    workers = dispatch_workers(start_workers(make_scheduler(cluster, families="node,lightgbm,xgboost")))
    job_counts = Counter((worker.slot.device, worker.job.family == "node") for worker in workers)
    assert job_counts == {("gpu", True): 2, ("cpu", False): 100}


@pytest.mark.parametrize("order", [("cpu", "gpu"), ("gpu", "cpu")])
@pytest.mark.parametrize(("trials", "min_count"), [(2, 1), (3, 1), (8, 2)])
def test_the_device_type_that_starts_first_leaves_trials_for_the_other(order, trials, min_count):
    search = InProcessSearch(make_frame(rows=300), slots=GPU_AND_CPU, families="node,lightgbm", trials=trials)
    for device in order:
        search.run(device=device)
    assert sorted(Counter(family for family, _ in search.get_statuses()).values()) == [min_count, trials - min_count]
    assert search.planner.stop_reason == "the last trial was done"


def test_boosters_that_have_stopped_improving_do_not_stop_node(monkeypatch):
    monkeypatch.setattr("autonode.tuning.screening_ensemble.ScreeningEnsemble.compute_gain", lambda *_, **__: 0)
    search = InProcessSearch(make_frame(rows=300), slots=GPU_AND_CPU, families="node,lightgbm")
    config = PolicyConfig(stopping=StoppingConfig(min_stagnant_trial_count=4))
    search.planner = Planner(search.context, search.space, config)
    search.run(device="cpu").run(device="gpu")
    assert Counter(family for family, _ in search.get_statuses()) == {"lightgbm": 4, "node": 4}


def test_a_worker_that_died_while_idle_does_not_count_as_a_crash_of_its_next_job():
    scheduler = make_scheduler(StaticCluster([Slot(1)]))
    for _ in range(4):
        [worker] = dispatch_workers(start_workers(scheduler))
        assert (worker.job.trial_number, worker.job.key.fold) == (0, 0)
        scheduler.post_message(worker, WorkerFailed("killed"))


def test_a_crashed_job_is_retried_once_from_its_checkpoint():
    scheduler, attempts = make_scheduler(StaticCluster([Slot(1)])), []
    for _ in range(3):
        [worker] = dispatch_workers(start_workers(scheduler))
        attempts.append((worker.job.trial_number, worker.job.checkpoint))
        for message in (JobStarted(), JobCheckpointed(b"state"), WorkerFailed("killed")):
            scheduler.post_message(worker, message)
    assert attempts == [(0, None), (0, b"state"), (1, None)]


def test_a_worker_gets_no_job_until_its_node_is_verified():
    scheduler = start_workers(make_scheduler(cluster := StaticCluster([Slot(1)])))
    cluster.slots = []
    assert dispatch_workers(scheduler) == []
    cluster.slots = [Slot(1)]
    assert dispatch_workers(scheduler)[0].job


def test_workers_that_never_start_end_the_search_with_their_error():
    scheduler = make_scheduler(StaticCluster([Slot(1)]))
    for _ in range(3):
        [worker] = dispatch_workers(scheduler)
        scheduler.post_message(worker, WorkerFailed("Traceback\nImportError: No module named 'x'"))
    with pytest.raises(SearchError, match="No module named"):
        scheduler.step()


def test_the_scheduler_stops_waiting_for_nodes_after_the_deadline():
    search = InProcessSearch(make_frame(), time=100)
    scheduler = Scheduler(search.planner, StaticCluster([]))
    assert scheduler.step()
    search.advance_clock(1000)
    assert not scheduler.step()
