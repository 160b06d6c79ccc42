"""Measure the driver's scheduling throughput, with real Ray workers whose fits only sleep.

    python search_scale.py --slots 32 --sleep 10 --trials 200    # efficiency
    python search_scale.py --slots 2 --sleep 0 --trials 2000     # time per fit, memory and disk

The slots are on simulated nodes of eight cores. Efficiency is the fraction of slot time spent in fits, from when
every slot is first busy until the last trial starts.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import ray
from ray.cluster_utils import Cluster

from autonode.data.dataset import prepare_dataset
from autonode.data.sources import open_source
from autonode.execution import runner, tune
from autonode.execution.session import isolate_local_ray
from autonode.execution.worker import Worker
from autonode.report.progress import Observer
from autonode.stats.metrics import resolve_metric
from autonode.tuning.clock import Clock
from autonode.tuning.context import RunContext
from autonode.tuning.options import parse_options
from autonode.tuning.policies.planner import Planner
from autonode.tuning.space import load_space
from autonode.tuning.storage import RunStorage
from autonode.tuning.trial import FitResult, JobResult

ROW_COUNT, MODEL_BYTES, CORES_PER_NODE = 10_000, 200_000, 8


def make_sleeping_worker(seconds: float) -> type:
    class SleepingWorker(Worker):
        def run_job(self, job, on_checkpoint) -> JobResult:
            start_time, (dataset, _) = time.monotonic(), self.dataset_and_metric
            target = dataset.rows.labels.target[dataset.folds.get_validation_indices(job.key)]
            noise = np.random.default_rng(job.trial_number).uniform(0.3, 0.6)
            predictions = target + np.sin(1e3 * target) + np.random.default_rng(job.seed).normal(0, noise, len(target))
            loss = float(np.sqrt(np.square(predictions - target).mean()))
            time.sleep(seconds * np.random.default_rng(job.seed).uniform(0.9, 1.1))
            curve = [(step, loss) for step in range(60)]
            duration, extras = time.monotonic() - start_time, {"start_time": start_time}
            fit = FitResult(loss, loss, duration, "converged", 60, 6.0, 0.0, MODEL_BYTES, curve, extras)
            return JobResult(fit, {"model": bytes(MODEL_BYTES)}, predictions[:, None].astype(np.float32))

        def setup(self, config) -> None:
            super().setup(config)
            self.dataset_and_metric = ray.get(self.shared_data)

    return SleepingWorker


def measure_directory_megabytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def measure_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


class UsageRecorder(Observer):
    """Records the time, memory and disk usage at each quarter of the trials, and when every slot is first busy."""

    def __init__(self, context: RunContext, slot_count: int) -> None:
        self.context, self.slot_count = context, slot_count
        self.saturation_time: float | None = None
        self.samples: list[tuple[float, float, float]] = []

    def on_progress(self, progress) -> None:
        if len(progress.running) == self.slot_count:
            self.saturation_time = self.saturation_time or time.monotonic()
        trial_count = sum(family.trial_count for family in progress.families.values())
        if trial_count >= len(self.samples) * self.context.options.trials / 4:
            self.record_sample()

    def record_sample(self) -> None:
        disk_megabytes = measure_directory_megabytes(self.context.storage.directory)
        self.samples.append((time.monotonic(), measure_resident_megabytes(), disk_megabytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--sleep", type=float, default=10)
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()

    options = parse_options({"time": "10h", "trials": arguments.trials})
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=["a", "b", "y"])
    dataset = prepare_dataset(open_source(table), options, options.time, 0)
    with tempfile.TemporaryDirectory() as directory, isolate_local_ray():
        cluster, metric = Cluster(), resolve_metric(None, dataset.task)
        context = RunContext(dataset, metric, options, RunStorage(Path(directory)), Clock(options.time))
        recorder = UsageRecorder(context, arguments.slots)
        try:
            for first_slot in range(0, arguments.slots, CORES_PER_NODE):
                core_count = min(CORES_PER_NODE, arguments.slots - first_slot)
                cluster.add_node(
                    num_cpus=core_count, memory=64 << 30, object_store_memory=100 << 20, include_dashboard=False
                )
            ray.init(cluster.address, log_to_driver=False, configure_logging=False)
            with (
                mock.patch.object(tune, "Worker", make_sleeping_worker(arguments.sleep)),
                # This many workers start too slowly on one machine for the planner's deadline.
                mock.patch.object(Planner, "get_final_deadline", lambda _: context.clock.end_time),
            ):
                runner.run_trials(context, load_space(), recorder)
            recorder.record_sample()
        finally:
            ray.shutdown()
            cluster.shutdown()
        trials = context.storage.load_trials()

    fits = [fit for trial in trials for fit in trial.fits.values()]
    start_times, durations = np.array([(fit.extra_losses["start_time"], fit.seconds) for fit in fits]).T
    window = recorder.saturation_time, max(trial.screening.extra_losses["start_time"] for trial in trials)
    busy_seconds = ((start_times + durations).clip(*window) - start_times.clip(*window)).sum()
    efficiency = busy_seconds / arguments.slots / (window[1] - window[0])
    print(f"{len(trials)} trials in {len(fits)} fits. Efficiency {efficiency:.1%}.")
    print("| Quarter | Wall time per fit | Driver memory | Run directory |\n|---|---|---|---|")
    samples = [*recorder.samples[:4], recorder.samples[-1]]
    for quarter, ((start, _, _), (end, memory, disk)) in enumerate(pairwise(samples), 1):
        start = max(start, start_times.min())
        milliseconds_per_fit = 1000 * (end - start) / np.count_nonzero((start <= start_times) & (start_times < end))
        print(f"| {quarter} | {milliseconds_per_fit:.0f} ms | {memory:.0f} MB | {disk:.0f} MB |")


if __name__ == "__main__":
    main()
