"""Start a private Ray on this machine, or connect to a cluster."""

import gc
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray

from autonode.errors import InputError
from autonode.execution import ray_compat
from autonode.support.system import count_usable_cores
from autonode.support.uris import redact_credentials

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # With the default of 1, workers would start one at a time, and one that waits for a node would block the rest.
    "TUNE_MAX_PENDING_TRIALS_PG": str(1 << 20),
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray's child processes on loopback, on every platform
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}
_MAX_TEMP_PATH_LENGTH = 24  # Ray creates its sockets below this path, and a socket path is limited to 103 bytes
_connected_process_ids: set[int] = set()


class RaySession(NamedTuple):
    """A connection to Ray."""

    temp_directory: Path  # deleted when the session ends
    is_private: bool  # the session started this Ray, on this machine only


@contextmanager
def open_ray_session(address: str | None) -> Iterator[RaySession]:
    """Connect to Ray for the duration of the block. An existing connection is reused and left open.

    Args:
        address: Cluster address, or "local" for a private Ray. None means the job's cluster in a Ray job, and a
            private Ray elsewhere.

    Raises:
        InputError: If the cluster is unreachable, or this process was forked from one that had connected to Ray.
    """
    if _connected_process_ids - {os.getpid()}:  # Ray would crash
        raise InputError(
            "A search cannot run in a process that was forked after another search. "
            "Start processes with multiprocessing.get_context('spawn'), or with joblib."
        )
    _connected_process_ids.add(os.getpid())
    address = address or ("auto" if ray_compat.is_in_ray_job() else None)
    address = None if address == "local" else address  # Ray would start a cluster that is not private
    with ExitStack() as stack:
        temp_directory = Path(stack.enter_context(_create_temp_directory()))
        stack.enter_context(_override_environment(_TUNE_ENVIRONMENT))
        stack.enter_context(_silence_loggers("ray", "ray.tune", "optuna"))
        is_private = address is None and not ray.is_initialized()
        if not ray.is_initialized():
            stack.enter_context(ray_compat.disable_uv_runtime_env())
            if is_private:
                stack.enter_context(isolate_local_ray())
                stack.enter_context(_override_environment({"RAY_TMPDIR": str(temp_directory)}))
            # Shut down on this thread: Ray terminates the process if one of its objects is freed during the shutdown.
            stack.callback(ray.shutdown)
            stack.callback(gc.collect)  # runs first, so that a collection on another thread has none to free
            with _preserve_sigterm_handler():
                _connect(address)
        yield RaySession(temp_directory, is_private)


@contextmanager
def isolate_local_ray() -> Iterator[None]:
    """Make a Ray started in this block listen on loopback only, require a random token, and contact no other host."""
    token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        _override_environment(_PRIVATE_ENVIRONMENT | ray_compat.FAST_START_ENVIRONMENT | token),
        ray_compat.bind_to_loopback(),
        ray_compat.disable_head_services(),
    ):
        ray_compat.reset_auth_token_cache()
        try:
            yield
        finally:
            ray_compat.reset_auth_token_cache()


def _create_temp_directory() -> tempfile.TemporaryDirectory[str]:
    is_short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH - len("/an_12345678") or os.name == "nt"
    return tempfile.TemporaryDirectory(prefix="an_", dir=None if is_short else "/tmp", ignore_cleanup_errors=True)


def _connect(address: str | None) -> None:
    job_config = ray_compat.create_job_config(inherit_sys_path=address is None)
    options: dict[str, Any] = {"log_to_driver": False, "configure_logging": False, "job_config": job_config}
    if address is None:
        cpu_count = max(min(count_usable_cores(), ray_compat.count_ray_cpus()), 1)  # Ray ignores the CPU affinity
        ray.init("local", num_cpus=cpu_count, include_dashboard=False, **options)
        return
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(redact_credentials(f"Cannot join the Ray cluster at {address}: {error}")) from error


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs its own handler, which would outlive the search."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _silence_loggers(*names: str) -> Iterator[None]:
    previous_levels = {name: logging.getLogger(name).level for name in names}
    for name in names:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for name, level in previous_levels.items():
            logging.getLogger(name).setLevel(level)
