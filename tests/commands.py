"""Run the `autonode` command as a user would."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml
from tables import FAST_PARAMS

AUTONODE_COMMAND = [sys.executable, "-P", "-m", "autonode"]  # as the installed command runs
SAMPLED_PARAMETERS = {"extra_trees": "max_features", "linear": "smoothness", "kernel": "diagonal_weight"}


def run_autonode(*arguments, expected_status=0, prefix=(), **options):
    completed = subprocess.run(
        [*prefix, *AUTONODE_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert completed.returncode == expected_status, completed.stdout + completed.stderr
    return completed


def write_quick_space(directory=Path()):
    """Write a search space of small models, with one sampled hyperparameter in each family."""
    space = {name: dict(params) for name, params in FAST_PARAMS.items()}
    for name, params in space.items():
        params[SAMPLED_PARAMETERS.get(name, "learning_rate")] = {
            "low": 0.03,
            "high": 0.3,
            "default": 0.1,
        }
    (path := directory / "quick.yaml").write_text(yaml.safe_dump(space))
    return path.absolute()


def read_summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def read_trial_records():
    return {path.name: json.loads(path.read_text()) for path in Path("run/trials").glob("*.json")}


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def run_server(command, port, **options):
    """Run an MLflow server on loopback. Yield a function that sends a request and returns the JSON response."""
    from autonode.tracking.store import build_ui_command

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def send_request(path, body=None, content_type="application/json"):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, {"Content-Type": content_type})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    environment = build_ui_command("", port)[1] | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    del environment["MLFLOW_BACKEND_STORE_URI"]
    process = subprocess.Popen([*map(str, command)], start_new_session=True, env=environment, **options)
    try:
        wait_until(is_listening)
        yield send_request
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()
