"""Every use of Ray's private API and undocumented settings. They are the reason for the exact Ray version pin.

Each use states why no public option replaces it, and has a test in tests/execution/test_ray_compat.py.
"""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.job_config import JobConfig
from ray.tune import Callback
from ray.tune.execution.tune_controller import TuneController

from autonode.execution.messages import OUT_OF_MEMORY_ERROR

# Overrides of Ray's internal C++ configuration. `ray.init` has no public option for them.
FAST_START_ENVIRONMENT = {
    "RAY_enable_worker_prestart": "0",  # Tune's actors have their own runtime environment, and cannot use these workers
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_client_connect_timeout_milliseconds": "20",  # the retry interval, by default one second
    "RAY_raylet_client_num_connect_attempts": "500",
}


def is_in_ray_job() -> bool:
    """Return whether `ray job submit` started this process. The public runtime context needs a connection first."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def count_ray_cpus() -> int:
    """Return Ray's default `num_cpus`, which rounds a container's quota down. It is public only after `ray.init`."""
    return int(get_num_cpus())


def bind_to_loopback() -> AbstractContextManager[None]:
    """Make Ray use the loopback address in this process.

    Ray reads `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` at import, and the caller may already have imported it. A loopback
    `_node_ip_address` is replaced with the routable one.
    """
    return _replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_uv_runtime_env() -> AbstractContextManager[None]:
    """Keep Ray from uploading the working directory under `uv run`. It reads the public variable at import."""
    return _replace_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextmanager
def disable_head_services() -> Iterator[None]:
    """Keep a new local Ray from starting its API server, autoscaler and log monitor.

    The API server probes the cloud-metadata addresses, even with `include_dashboard=False` and usage statistics off.
    The other two only slow the start, and only `ray start` has options to disable them.
    """
    with (
        _replace_attribute(Node, "start_api_server", _skip_service),
        _replace_attribute(Node, "start_monitor", _skip_service),
        _replace_attribute(Node, "start_log_monitor", _skip_service),
    ):
        yield


def _skip_service(*_: Any, **__: Any) -> None:
    pass


def reset_auth_token_cache() -> None:
    """Make Ray read `RAY_AUTH_TOKEN` again. It otherwise keeps the first token for the life of the process."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def create_job_config(*, inherit_sys_path: bool) -> JobConfig:
    """Return a job configuration whose workers import only from directories on the driver's `sys.path`.

    Ray puts the working directory first on each worker's `sys.path`, ahead of `PYTHONPATH`, so a `lightgbm.py` there
    would shadow the library. Only uploading a `working_dir` disables that.

    Args:
        inherit_sys_path: Give the workers all of the driver's `sys.path`. Valid only if they share its file system.
    """
    job_config = JobConfig()
    job_config._py_driver_sys_path = _WorkerSysPath(reversed(_resolve_sys_path()) if inherit_sys_path else [])
    return job_config


class _WorkerSysPath(list[str]):
    """Directories that each worker inserts, in order, at index 0 of its `sys.path`."""

    def extend(self, directories: Iterable[str]) -> None:
        driver_path = _resolve_sys_path()
        super().extend([directory for directory in directories if directory in driver_path and directory not in self])


def _resolve_sys_path() -> list[str]:
    return [str(Path(directory).resolve()) for directory in sys.path]


def create_gpu_memory_probe() -> Callable[[], int | None]:
    """Return a function that reads the bytes of the first GPU, or None if NVML cannot.

    Ray reports no GPU memory, and torch would take seconds to import and create a CUDA context, so this uses Ray's
    vendored NVML binding. The function is nested so that it is pickled by value, for nodes without autonode.
    """

    def read_gpu_memory() -> int | None:
        from ray._private.thirdparty import pynvml

        try:
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
        except pynvml.NVMLError:  # the GPUs are only declared, or are not NVIDIA's
            return None

    return read_gpu_memory


@contextmanager
def use_persistent_actors(callback: Callback) -> Iterator[None]:
    """Make `Tuner.fit` use `_Controller` with `callback` as its only callback, and kill its actors on exit.

    `Tuner` has no option for the controller class. `RunConfig(callbacks=...)` would pickle `callback`, and add a
    progress callback that retains every trial.
    """
    controllers: list[_Controller] = []

    def create_controller(**options: Any) -> _Controller:
        controllers.append(_Controller(**options | {"callbacks": [callback]}))
        return controllers[-1]

    try:
        with _replace_attribute(import_module("ray.tune.tune"), "TuneController", create_controller):
            yield
    finally:
        for controller in controllers:
            controller.kill_actors()


class _Controller(TuneController):
    """A controller for an unbounded sequence of short trials on a fixed set of actors."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._actor_manager = _ActorManager(self._actor_manager._resource_manager)
        # Even with `reuse_actors=True`, Tune stops an actor for which no trial is pending. Keep one per request.
        cache_limits: Any = defaultdict(lambda: 1)
        self._actor_cache._max_num_objects = cache_limits

    def _update_trial_queue(self, blocking: bool = False, timeout: int = 0) -> bool:
        """Never block. With no trial, Tune would wait up to 600 s without running callbacks, and miss Ctrl-C."""
        return super()._update_trial_queue()

    def checkpoint(self, force: bool = False, wait: bool = False) -> None:
        """Skip snapshots, which `RunStorage` replaces. Any `TUNE_GLOBAL_CHECKPOINT_S` still allows the first."""

    def on_step_end(self) -> None:
        """Delete the finished trials and their directories. Tune would retain and scan them until the end."""
        super().on_step_end()
        for trial in [*self._stopped_trials, *self._failed_trials]:
            self._trials.remove(trial)
            for trials in (self._stopped_trials, self._failed_trials, self._live_trials, self._trials_to_cache):
                trials.discard(trial)
            for directory in (trial.local_path, trial.path):
                shutil.rmtree(directory or "", ignore_errors=True)
        self._pending_trials_list = [trial for trial in self._pending_trials_list if trial in self._pending_trials]

    def kill_actors(self) -> None:
        """Free the resources at once, for a Ray that outlives the search. `cleanup` waits 10 s for running trials."""
        for actor, _ in self._actor_manager._live_actors_to_ray_actors_resources.values():
            ray.kill(actor)
        self._actor_manager._resource_manager.clear()


class _ActorManager(RayActorManager):
    """Fails only the trial if a worker is killed for memory or a result is lost. Tune would abort the experiment."""

    def _actor_start_failed(self, tracked_actor: Any, exception: Exception) -> None:
        super()._actor_start_failed(tracked_actor, _to_actor_error(exception))

    def _actor_task_failed(self, tracked_actor_task: Any, exception: Exception) -> None:
        super()._actor_task_failed(tracked_actor_task, _to_actor_error(exception))


def _to_actor_error(error: Exception) -> Exception:
    if isinstance(error, OutOfMemoryError):  # its message lists the largest processes' command lines, with passwords
        return RayActorError(error_msg=OUT_OF_MEMORY_ERROR)
    return error if isinstance(error, RayActorError | RayTaskError) else RayActorError(error_msg=str(error))


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # raises if Ray renames it, so a privacy setting cannot be skipped silently
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
