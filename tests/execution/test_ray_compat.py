"""One test for each use of Ray's internals. Run these first when the pinned Ray version changes."""

import ast
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import cloudpickle
import pytest
import ray
from commands import wait_until
from ray._private import ray_constants, services
from ray._private.runtime_env import uv_runtime_env_hook
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray._private.thirdparty import pynvml
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from searches import InProcessSearch, StaticCluster
from tables import make_frame

from autonode.execution import ray_compat
from autonode.execution.cluster import _create_probe
from autonode.execution.messages import OUT_OF_MEMORY_ERROR
from autonode.execution.resources import Slot
from autonode.execution.scheduler import Scheduler
from autonode.execution.session import open_ray_session
from autonode.execution.tune import run_with_tune

PACKAGE_DIRECTORY = Path(ray_compat.__file__).parents[1]


def iterate_dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_module_uses_rays_internals_and_none_uses_unittest():
    names = {(path.name, name) for path in PACKAGE_DIRECTORY.rglob("*.py") for name in iterate_dotted_names(path)}
    assert {file for file, name in names if name.startswith("ray.") and "._" in name} == {"ray_compat.py"}
    assert {file for file, name in names if name.startswith("unittest")} == set()


def test_the_fast_start_variables_name_options_of_rays_core():
    library = Path(ray._raylet.__file__).read_bytes()
    assert [name for name in ray_compat.FAST_START_ENVIRONMENT if name[len("RAY_") :].encode() not in library] == []


def test_a_ray_job_is_detected(monkeypatch):
    monkeypatch.delenv(RAY_JOB_CONFIG_JSON_ENV_VAR, raising=False)
    assert not ray_compat.is_in_ray_job()
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, "{}")
    assert ray_compat.is_in_ray_job()


def test_a_fractional_cpu_quota_is_rounded_down(monkeypatch):
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: 1.5)
    assert ray_compat.count_ray_cpus() == 1


def test_loopback_is_used_although_ray_was_imported_without_the_setting(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "routable address")
    with ray_compat.bind_to_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_uv_run_does_not_upload_the_working_directory(monkeypatch):
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: {"working_dir": "."})
    with ray_compat.disable_uv_runtime_env():
        assert ray._private.worker._maybe_modify_runtime_env({}, True) == {}
    assert ray._private.worker._maybe_modify_runtime_env({}, True) == {"working_dir": "."}


def test_a_private_ray_starts_no_head_services_and_keeps_its_files_in_the_temp_directory(monkeypatch):
    for name in ("start_api_server", "start_monitor", "start_log_monitor"):  # so that a regression starts nothing
        monkeypatch.setattr(services, name, MagicMock(side_effect=AssertionError(name)))
    with open_ray_session(None) as session:
        node = ray._private.worker._global_node
        assert set(node.all_processes) <= {"gcs_server", "raylet", "reaper"}
        assert Path(node.get_session_dir_path()).is_relative_to(session.temp_directory)


def test_a_changed_auth_token_is_read_after_a_reset(monkeypatch):
    loader = ray._raylet.AuthenticationTokenLoader.instance()
    try:
        for token in (secrets.token_hex(32), secrets.token_hex(32)):
            monkeypatch.setenv("RAY_AUTH_TOKEN", token)
            ray_compat.reset_auth_token_cache()
            assert loader.get_raw_token() == token
    finally:
        ray_compat.reset_auth_token_cache()


@pytest.mark.parametrize(("inherit_sys_path", "expected"), [(True, ["second", "first"]), (False, ["first"])])
def test_the_workers_sys_path_has_only_the_drivers_directories(monkeypatch, inherit_sys_path, expected):
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", ["first", "second"])
        job_config = ray_compat.create_job_config(inherit_sys_path=inherit_sys_path)
        job_config._py_driver_sys_path.extend([str(Path(name).resolve()) for name in ("first", ".")])  # as Ray does
    assert [Path(directory).name for directory in job_config._get_proto_job_config().py_driver_sys_path] == expected


def test_gpu_memory_is_read_through_nvml_if_it_is_available(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(total=8 << 30))
    assert _create_probe()(True)[1] == {"gpu_memory": 8 << 30}
    monkeypatch.setattr(pynvml, "nvmlInit", MagicMock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)))
    assert _create_probe()(True)[1] == {}


def test_the_node_probe_runs_without_autonode():
    script = "import pickle, sys; sys.modules['autonode'] = None; print(pickle.load(sys.stdin.buffer)(True)[0])"
    output = subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps(_create_probe()))
    assert b"'autonode': 'missing'" in output


@pytest.mark.parametrize("method", ["_actor_start_failed", "_actor_task_failed"])
@pytest.mark.parametrize(
    ("error", "expected"),
    [(OutOfMemoryError("psql --password hunter2"), OUT_OF_MEMORY_ERROR), (ObjectLostError("0" * 56, None, ""), "lost")],
)
def test_memory_kills_and_lost_results_are_reported_as_actor_errors(monkeypatch, method, error, expected):
    monkeypatch.setattr(ray_compat.RayActorManager, method, handler := MagicMock())
    getattr(ray_compat._ActorManager(MagicMock()), method)(None, error)
    reported_error = handler.call_args.args[1]
    assert isinstance(reported_error, RayActorError)
    assert expected in str(reported_error)
    assert "hunter2" not in str(reported_error)


def test_tune_keeps_stepping_without_trials():
    search, step_times = InProcessSearch(make_frame()), []

    def should_continue():
        step_times.append(time.monotonic())
        return len(step_times) < 3

    with open_ray_session(None) as session:
        scheduler = Scheduler(search.planner, StaticCluster([]), should_continue)
        run_with_tune(scheduler, search.context, session.temp_directory)
    assert step_times[-1] - step_times[0] < 60


def test_tune_keeps_one_actor_retains_no_trials_or_snapshots_and_frees_its_resources(monkeypatch):
    pid_log, retained_counts, callback_counts = Path("pids").absolute(), [], []
    on_step_end = ray_compat._Controller.on_step_end

    def record_step(controller):
        on_step_end(controller)
        retained_counts.append(max(len(controller.get_trials()), len(controller._trials_to_cache)))
        callback_counts.append(len(controller._callbacks._callbacks))

    def absolute_error(target, predictions):
        with pid_log.open("a") as file:
            print(os.getpid(), file=file)
        return abs(target - predictions).mean()

    monkeypatch.setattr(ray_compat._Controller, "on_step_end", record_step)
    search = InProcessSearch(make_frame("regression"), metric=absolute_error, trials=2)
    with open_ray_session(None) as session:
        run_with_tune(Scheduler(search.planner, StaticCluster([Slot(1)])), search.context, session.temp_directory)
        wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 20)
        assert not list(session.temp_directory.rglob("experiment_state*"))
        assert not [path for path in (session.temp_directory / "search").iterdir() if path.is_dir()]
    assert len(search.get_statuses()) == 2
    assert len(set(pid_log.read_text().split()) - {str(os.getpid())}) == 1
    assert (max(retained_counts), set(callback_counts)) == (1, {1})
