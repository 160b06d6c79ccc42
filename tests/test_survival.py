"""Searches on real Ray processes, under interruption and under failures of workers, the disk and MLflow."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import ray
from commands import (
    AUTONODE_COMMAND,
    find_free_port,
    read_summary,
    read_trial_records,
    run_autonode,
    run_server,
    wait_until,
    write_quick_space,
)
from searches import run_trials_in_process
from tables import make_frame

import autonode as api
from autonode.execution.messages import JobCompleted
from autonode.execution.worker import MESSAGE_KEY
from autonode.families.base import deserialize_arrays
from autonode.tracking.store import import_mlflow
from autonode.tuning.policies.planner import Planner
from autonode.tuning.storage import RunStorage

pytestmark = pytest.mark.skipif(not Path("/proc").exists(), reason="reads /proc")


def start_search(trials=500):
    make_frame(rows=3000).to_parquet("train.parquet")
    arguments = [
        "search",
        "train.parquet",
        "--out",
        "run",
        "--trials",
        str(trials),
        "--families",
        "lightgbm",
        "--space",
        write_quick_space(),
    ]
    search = subprocess.Popen(
        [*AUTONODE_COMMAND, *arguments], start_new_session=True, stderr=subprocess.PIPE, text=True
    )
    wait_until(lambda: len(list(Path("run/trials").glob("*.json"))) >= min(trials, 4) or search.poll() is not None)
    assert search.poll() is None, search.stderr.read()
    return search


def find_search_processes():
    """Return the ids of the other processes whose working directory is this test's."""
    process_ids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == Path.cwd() and int(process.name) != os.getpid():
                process_ids.append(int(process.name))
        except OSError:
            continue
    return process_ids


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_search_saves_and_logs_its_best_model(signal_number):
    search = start_search()
    # On Ctrl-C, a terminal signals the whole process group.
    (os.killpg if signal_number == signal.SIGINT else os.kill)(search.pid, signal_number)
    assert search.wait(120) == 130
    summary = read_summary("run")
    assert summary["interrupted"]
    assert api.load(summary["model_uri"]).evaluate("train.parquet")["score"] < 0.3
    wait_until(lambda: not find_search_processes(), 20)


def kill_search_processes(search):
    search.kill()
    search.wait()
    for process in find_search_processes():  # Ray's agents take a minute to notice
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def test_a_killed_search_resumes_with_every_finished_fit():
    search = start_search()
    assert "in use by another process" in run_autonode("resume", "run", expected_status=2).stderr
    kill_search_processes(search)
    before = read_trial_records()
    assert (
        "autonode resume run"
        in run_autonode("predict", "run", "train.parquet", "--out", "out.csv", expected_status=2).stderr
    )

    make_frame(rows=3000, seed=1).to_parquet("other.parquet")
    assert "data has changed" in run_autonode("resume", "run", "--data", "other.parquet", expected_status=2).stderr

    run_autonode("resume", "run", "--trials", len(before) + 3)
    after = read_trial_records()
    assert len(after) == len(before) + 3
    for name, trial in before.items():
        assert all(after[name]["fits"][fold]["seconds"] == fit["seconds"] for fold, fit in trial["fits"].items())
    assert len({json.dumps(trial["params"]) for trial in after.values()}) == len(after)


def test_a_search_killed_while_it_logs_its_model_runs_nothing_again_and_is_logged_once():
    search = start_search(trials=1)
    wait_until(lambda: "mlflow" in json.loads(Path("run/run.json").read_text()))
    kill_search_processes(search)
    before = read_trial_records()
    summary = api.resume("run").summary
    assert read_trial_records() == before
    assert find_parent_run_ids(summary["tracking_uri"]) == {summary["mlflow_run_id"]}


def find_parent_run_ids(uri):
    client = import_mlflow().MlflowClient(uri, uri)
    runs = client.search_runs([client.get_experiment_by_name("autonode").experiment_id])
    return {run.info.run_id for run in runs if "mlflow.parentRunId" not in run.data.tags}


def test_a_model_survives_an_mlflow_outage_and_is_logged_later_once_with_no_password_kept(capsys):
    frame, port = make_frame(), find_free_port()
    uri = f"http://me:hunter2@127.0.0.1:{port}"
    options = {"tracking_uri": uri, "verbose": True}
    result = api.search(frame, trials=1, families="lightgbm", space=write_quick_space(), out="run", **options)
    assert result.summary["mlflow_run_id"] is None
    assert "autonode.resume('run')" in result.summary["search_warnings"][0]
    assert (api.load("run").predict(frame) == result.model.predict(frame)).all()

    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///server.db", "--workers", "1"]
    with run_server([*command, "--port", port], port):
        summaries = [api.resume("run", data=frame, **options).summary for _ in range(2)]
        assert find_parent_run_ids(uri) == {summary["mlflow_run_id"] for summary in summaries}
        assert (api.load(summaries[0]["model_uri"], uri).predict(frame) == result.model.predict(frame)).all()
    assert "hunter2" not in "".join(capsys.readouterr())
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_full_disk_stops_the_search_clearly_and_it_resumes(monkeypatch):
    frame, fsync = make_frame(), os.fsync

    def fsync_until_full(descriptor):
        if len(read_trial_records()) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    message = r"disk is full.*autonode\.resume\('run'\)"
    with monkeypatch.context() as patch, pytest.raises(api.SearchError, match=message):
        patch.setattr(os, "fsync", fsync_until_full)
        api.search(frame, trials=4, families="lightgbm", space=write_quick_space(), out="run")
    before = read_trial_records()
    monkeypatch.setattr("autonode.execution.runner.run_trials", run_trials_in_process)
    assert len(api.resume("run", data=frame).trials) == 4
    saved = [(name, fold, fit) for name, trial in before.items() for fold, fit in trial["fits"].items()]
    assert saved  # which fits were saved depends on the workers' timing
    after, no_curves = read_trial_records(), {"curve": [], "unaveraged_curve": []}
    for name, fold, fit in saved:
        assert after[name]["fits"][fold] == (fit | no_curves if after[name]["discarded"] else fit)


def test_system_suspend_does_not_consume_the_time_budget(monkeypatch, without_ray):
    wall_clock, suspended_seconds = time.time, []
    monkeypatch.setattr(time, "time", lambda: wall_clock() + sum(suspended_seconds))

    def absolute_error(target, predictions):
        suspended_seconds[:] = [86_400]
        return abs(target - predictions).mean()

    result = api.search(
        make_frame("regression"), metric=absolute_error, trials=2, families="lightgbm", space=write_quick_space()
    )
    assert (len(result.trials), result.summary["stop_reason"]) == (2, "the last trial was done")
    assert result.summary["seconds"] < 600
    logged = import_mlflow().MlflowClient(result.summary["tracking_uri"]).get_run(result.summary["mlflow_run_id"])
    assert 0 < time.time() - logged.info.start_time / 1000 < 600


def test_a_node_fit_whose_worker_dies_resumes_from_its_checkpoint(monkeypatch):
    driver, log = os.getpid(), Path("metric_calls").absolute()

    def squared_error(target, predictions):
        if os.getpid() != driver:
            with log.open("a") as file:
                print(os.getpid(), file=file)
            if len(log.read_text().split()) == 30:
                time.sleep(1)  # lets the driver receive the last checkpoint
                os._exit(1)
        return ((target - predictions) ** 2).mean()

    monkeypatch.setattr("autonode.tuning.trial.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(
        "autonode.tuning.policies.planner.Planner.save_checkpoint", make_checkpoint_spy(checkpoints := [])
    )
    frame = make_frame("regression")
    result = api.search(
        frame, metric=squared_error, trials=1, cpus=1, families="node", space=write_quick_space(), out="run"
    )
    assert len(set(log.read_text().split())) == 2
    assert [(trial["status"], trial["folds"]) for trial in result.summary["trials"]] == [("complete", 5)]
    assert {is_resumed for is_resumed, _ in checkpoints} == {False, True}
    assert [steps for _, steps in checkpoints] == sorted(steps for _, steps in checkpoints)
    assert read_trial_records()["000000.json"]["fits"]["0"]["curve"][0][0] == 4
    assert (result.summary["metric"], result.score < frame["y"].var() / 5) == ("squared_error", True)
    assert not list(Path("run").rglob("*.checkpoint"))


def make_checkpoint_spy(checkpoints):
    save_checkpoint = Planner.save_checkpoint

    def record_and_save(planner, job, checkpoint):
        if job.key.number == 0:
            checkpoints.append((job.checkpoint is not None, int(deserialize_arrays(checkpoint)["steps"][0])))
        save_checkpoint(planner, job, checkpoint)

    return record_and_save


def test_a_worker_killed_for_its_memory_or_a_lost_result_fails_only_its_fit(monkeypatch):
    get, out_of_memory = ray.get, ray.exceptions.OutOfMemoryError("Top 10 memory users: psql --password hunter2")
    errors = [out_of_memory, out_of_memory, ray.exceptions.ObjectLostError("0" * 56, None, "")]

    def get_or_fail(*arguments, **options):
        result = get(*arguments, **options)
        if errors and isinstance(result, dict) and isinstance(result.get(MESSAGE_KEY), JobCompleted):
            raise errors.pop(0)
        return result

    monkeypatch.setattr(ray, "get", get_or_fail)
    result = api.search(make_frame(), trials=2, cpus=1, families="lightgbm", space=write_quick_space(), out="run")
    assert (errors, result.trials["status"].sort_values().tolist()) == ([], ["complete", "failed"])
    assert "ran out of memory" in read_trial_records()["000000.json"]["error"]
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_if_every_trial_fails_the_search_reports_the_errors():
    make_frame("regression").to_parquet("train.parquet")
    Path("space.yaml").write_text("node: {learning_rate: 1e30, total_trees: 8}")
    failed = run_autonode(
        "search", "train.parquet", "--families", "node", "--space", "space.yaml", "--out", "run", expected_status=1
    )
    assert "Every trial failed" in failed.stderr
    assert "node: The fit diverged" in failed.stderr
    assert RunStorage(Path("run")).load_trials()[0].error
