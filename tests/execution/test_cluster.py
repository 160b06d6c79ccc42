"""Searches on several real Ray nodes, whose GPUs are only declared."""

import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import ray
import yaml
from commands import AUTONODE_COMMAND, read_summary, read_trial_records, run_autonode, wait_until, write_quick_space
from ray.cluster_utils import Cluster
from tables import make_frame

import autonode as api
from autonode.execution.session import isolate_local_ray, open_ray_session
from autonode.tracking.store import download_model, import_mlflow

ROOT = Path(__file__).parents[2]
SEARCH_SCRIPT = """
import json, pathlib, sys, time, ray, autonode

def is_blocked():
    paths = pathlib.Path("{directory}").glob("run/trials/*.json")
    recorded = {{json.loads(path.read_text())["family"] for path in paths}}
    return pathlib.Path("{directory}/block").exists() and len(recorded) >= {block_after}

def brier_score(target, probabilities):
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        with open("{directory}/devices", "a") as log:
            print(bool(ray.get_gpu_ids()), "torch" in sys.modules, "lightgbm" in sys.modules, file=log)
        while is_blocked():
            time.sleep(0.1)
    return (((target == "yes") - probabilities) ** 2).mean()

options = dict(families="node,lightgbm", metric=brier_score, trials=6, space="{space}", out="run")
autonode.search("train.parquet", address="{address}", **options)
"""


@pytest.fixture
def cluster():
    with isolate_local_ray():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False)
            yield cluster
        finally:
            cluster.shutdown()


def start_search(cluster, block_after, **options):
    """Start a search whose fits block once `block_after` families have a record, until the file `block` is deleted."""
    make_frame().to_parquet("train.parquet")
    fields = {
        "directory": Path.cwd(),
        "address": cluster.address,
        "space": write_quick_space(),
        "block_after": block_after,
    }
    Path("search.py").write_text(SEARCH_SCRIPT.format(**fields))
    Path("block").touch()
    return subprocess.Popen([sys.executable, "search.py"], **options)


def wait_for_blocked_fits(count):
    wait_until(lambda: Path("devices").exists() and len(Path("devices").read_text().splitlines()) == count)


def get_requested_resources(cluster):
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(ray._raylet.GcsClient(address=cluster.address))
    return {
        name
        for constraint in state.cluster_resource_constraints
        for entry in constraint.resource_requests
        for name in entry.request.resources_bundle
    }


def test_a_search_uses_the_callers_ray_reuses_its_actors_and_frees_them(monkeypatch):
    (long_path := Path("t" * 120).absolute()).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long_path))
    monkeypatch.setattr("sys.path", list(sys.path))  # loading from MLflow adds to it
    log, environment = Path("pids").absolute(), dict(os.environ)

    def absolute_error(target, predictions):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return abs(target - predictions).mean()

    with open_ray_session(None):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        cpus = ray.cluster_resources()["CPU"]
        regressor = api.AutoNodeRegressor(
            metric=absolute_error, options={"trials": 8, "families": "lightgbm", "space": write_quick_space()}
        )
        frame = make_frame("regression")
        assert regressor.fit(frame.drop(columns="y"), frame["y"]).score(frame.drop(columns="y"), frame["y"]) > 0.9
        wait_until(lambda: ray.available_resources().get("CPU") == cpus, 20)
    assert len(set(log.read_text().split()) - {str(os.getpid())}) <= cpus
    assert regressor.result_.leaderboard["model"].tolist() == ["ensemble", "lightgbm", "constant"]
    served = import_mlflow().pyfunc.load_model(
        download_model(
            regressor.result_.summary["model_uri"], regressor.result_.summary["tracking_uri"], Path("logged")
        )
    )
    expected = regressor.model_.predict_interval(frame, 0.8)
    pd.testing.assert_frame_equal(served.predict(frame, params={"interval": 0.8}), expected)
    assert not ray.is_initialized()
    assert not [
        name for name in os.environ.keys() - environment.keys() if name.startswith(("RAY_AUTH", "RAY_TMP", "TUNE"))
    ]


def test_workers_import_what_the_caller_would_and_nothing_from_the_working_directory(monkeypatch):
    Path("lightgbm.py").write_text("raise SystemExit")
    for directory, expression in (("shadowed", "None"), ("first", "abs(target - predictions).mean()")):
        Path(directory).mkdir()
        Path(directory, "own_metrics.py").write_text(f"def absolute_error(target, predictions): return {expression}")
        monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr("sys.path", [directory for directory in sys.path if directory])
    metric = importlib.import_module("own_metrics").absolute_error
    result = api.search(
        make_frame("regression"), metric=metric, trials=1, families="lightgbm", space=write_quick_space()
    )
    assert result.trials["status"].tolist() == ["complete"]


def test_searches_on_threads_both_finish_and_a_fork_after_them_is_refused():
    script = """if True:
        import multiprocessing, sys, autonode
        from concurrent.futures import ThreadPoolExecutor
        def search(trials):
            return len(autonode.search("train.parquet", trials=trials, families="lightgbm", space=sys.argv[1]).trials)
        with ThreadPoolExecutor(2) as threads:
            print(*threads.map(search, [1, 2]), flush=True)
        with multiprocessing.get_context("fork").Pool(1) as processes:
            processes.apply_async(search, [1]).get(100)
    """
    make_frame().to_parquet("train.parquet")
    process = subprocess.run(
        [sys.executable, "-c", script, write_quick_space()], capture_output=True, text=True, timeout=300
    )
    assert process.stdout.split() == ["1", "2"]
    assert "forked after another search" in process.stderr


def test_a_search_requests_nodes_uses_late_ones_and_survives_a_node_failure(cluster):
    search = start_search(cluster, 2, env=os.environ | {"RAY_enable_autoscaler_v2": "1"})
    try:
        wait_until(lambda: get_requested_resources(cluster) == {"GPU"} or search.poll() is not None)
        failing_node = cluster.add_node(num_cpus=2, num_gpus=1)
        wait_until(lambda: {trial["family"] for trial in read_trial_records().values()} == {"node", "lightgbm"})
        cluster.remove_node(failing_node)
        before = read_trial_records()
        Path("block").unlink()
        cluster.add_node(num_cpus=2, num_gpus=1)
        assert search.wait(200) == 0
    finally:
        search.kill()
    after, trials = read_trial_records(), read_summary("run")["trials"]
    assert len(trials) == 6
    assert sum(trial["folds"] for trial in trials) > sum(len(trial["fits"]) for trial in before.values())
    assert not [trial for trial in trials if trial["status"] == "failed"]
    for name, trial in before.items():
        assert all(after[name]["fits"][fold]["seconds"] == fit["seconds"] for fold, fit in trial["fits"].items())
    assert set(Path("devices").read_text().splitlines()) == {"True True False", "False False True"}
    assert not get_requested_resources(cluster)


def test_a_node_that_is_never_replaced_blocks_no_other_node(cluster):
    failing_node, _ = (cluster.add_node(num_cpus=1) for _ in range(2))
    search = start_search(cluster, 0)
    try:
        wait_for_blocked_fits(2)
        cluster.remove_node(failing_node)
        Path("block").unlink()
        assert search.wait(100) == 0
    finally:
        search.kill()
    trials = read_summary("run")["trials"]
    assert len(trials) == 6
    assert not [trial for trial in trials if trial["status"] == "failed"]


def test_a_fit_survives_two_node_failures(cluster):
    search = start_search(cluster, 0)
    try:
        for count in (1, 2):
            failing_node = cluster.add_node(num_cpus=1)
            wait_for_blocked_fits(count)
            cluster.remove_node(failing_node)
        Path("block").unlink()
        cluster.add_node(num_cpus=1)
        assert search.wait(200) == 0
    finally:
        search.kill()
    assert read_trial_records()["000000.json"]["error"] is None


def test_workers_whose_clock_is_ahead_give_their_fits_the_full_time(monkeypatch):
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() - 1e8)
    api.search(make_frame(), trials=1, families="lightgbm", space=write_quick_space(), out="run")
    stop_reasons = [fit["stopped"] for fit in read_trial_records()["000000.json"]["fits"].values()]
    assert (len(stop_reasons), "time" in stop_reasons) == (5, False)


def test_a_node_with_other_versions_is_refused_before_any_trial(cluster, monkeypatch):
    make_frame().to_parquet("train.parquet")
    (package := Path("old/lightgbm-0.1.dist-info").absolute()).mkdir(parents=True)
    (package / "METADATA").write_text("Name: lightgbm\nVersion: 0.1\n")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(package.parent))
        cluster.add_node(num_cpus=1)
    refused = run_autonode("search", "train.parquet", "--address", cluster.address, "--out", "run", expected_status=2)
    assert "lightgbm 0.1, not" in refused.stderr
    assert not read_trial_records()


def test_two_concurrent_searches_on_one_machine_both_finish():
    make_frame().to_parquet("train.parquet")
    command = [
        *AUTONODE_COMMAND,
        "search",
        "train.parquet",
        "--trials",
        "2",
        "--families",
        "lightgbm",
        "--space",
        write_quick_space(),
    ]
    searches = [subprocess.Popen([*command, "--cpus", "1", "--out", name]) for name in ("one", "two")]
    assert [search.wait(200) for search in searches] == [0, 0]
    assert len({read_summary(name)["mlflow_run_id"] for name in ("one", "two")} - {None}) == 2


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/on_premises.yaml"])
def test_the_autoscaler_files_are_valid_and_open_no_port_to_the_internet(name):
    from ray.autoscaler._private.local.config import prepare_local
    from ray.autoscaler._private.util import validate_config

    config = yaml.safe_load(text := (ROOT / name).read_text())
    validate_config(prepare_local(config)[0] if config["provider"]["type"] == "local" else config)
    assert config["auth_mode"] == "token"
    assert not re.search(r"\b0\.0\.0\.0|::/0", text)


def test_the_kuberay_job_runs_a_valid_command_on_the_pinned_ray():
    from autonode.cli import _build_parser

    job = yaml.safe_load((ROOT / "examples/kuberay_job.yaml").read_text())["spec"]
    assert _build_parser().parse_args(job["entrypoint"].split()[1:]).address == "auto"
    assert job["rayClusterSpec"]["rayVersion"] == ray.__version__
    assert f"ray:{ray.__version__}-" in (ROOT / "examples/Dockerfile").read_text()
