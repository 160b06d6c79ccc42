"""Import MLflow with its telemetry off, and locate, download from and serve a tracking store."""

import importlib
import logging
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autonode.errors import InputError
from autonode.support.messages import format_option
from autonode.support.uris import redact_credentials

_URI_VARIABLE = "MLFLOW_TRACKING_URI"
# These stay set, because MLflow's own threads may read them after autonode's calls have returned.
_PRIVACY_SETTINGS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_CALL_SETTINGS = {
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_LOG_UV_FILES": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # a file store is used only if the user passes its URI
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, a server that is down takes minutes to fail
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def resolve_uri(tracking_uri: str | None) -> str:
    """Apply the defaults, and make a SQLite path absolute so that the URI is valid in any working directory."""
    uri = tracking_uri or os.environ.get(_URI_VARIABLE) or "sqlite:///mlflow.db"
    return f"sqlite:///{path.absolute().as_posix()}" if (path := get_database_path(uri)) else uri


def get_database_path(uri: str) -> Path | None:
    """Return the file of a SQLite URI, or None for any other store."""
    return Path(uri.removeprefix("sqlite:///")).expanduser() if uri.startswith("sqlite:///") else None


@contextmanager
def apply_mlflow_settings() -> Iterator[None]:
    """Set the variables of `_CALL_SETTINGS` that the caller has not set, and remove them on exit."""
    added = {name: value for name, value in _CALL_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@apply_mlflow_settings()
def import_mlflow() -> Any:
    for name, value in _PRIVACY_SETTINGS.items():
        os.environ.setdefault(name, value)
    is_first_import = "mlflow" not in sys.modules
    mlflow = importlib.import_module("mlflow")
    if is_first_import:  # a program that uses MLflow itself keeps its own logging
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow


@apply_mlflow_settings()
def download_model(model_uri: str, tracking_uri: str | None, directory: Path) -> Path:
    """Download the artifacts at `model_uri` into `directory`, and return their path."""
    uri = resolve_uri(tracking_uri)
    if model_uri.startswith(("models:", "runs:")):
        require_store(uri)
    mlflow = import_mlflow()
    try:
        with _use_global_tracking_uri(mlflow, uri):
            return Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=str(directory)))
    except (mlflow.MlflowException, OSError) as error:
        raise InputError(redact_credentials(f"Cannot fetch {model_uri} from {uri}: {error}")) from error


@contextmanager
def _use_global_tracking_uri(mlflow: Any, uri: str) -> Iterator[None]:
    """Set the global tracking URI in this block, because MLflow ignores any other when it downloads a model."""
    previous_variable, previous_uri = os.environ.get(_URI_VARIABLE), mlflow.get_tracking_uri()
    was_set_in_code = mlflow.is_tracking_uri_set() and previous_uri != previous_variable
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(previous_uri if was_set_in_code else None)  # this also writes the variable
        os.environ.pop(_URI_VARIABLE, None)
        os.environ.update({_URI_VARIABLE: previous_variable} if previous_variable else {})


def require_store(uri: str) -> None:
    """Raise if a SQLite store is missing, because MLflow would create an empty one."""
    if (path := get_database_path(uri)) and not path.is_file():
        raise InputError(
            f"There is no MLflow database at {path}. "
            f"Change to the search's working directory, or pass {format_option('tracking_uri')}."
        )


@apply_mlflow_settings()
def get_runs_page_fragment(uri: str) -> str:
    """Return the URL fragment of the newest experiment's runs. MLflow's default page is for language models."""
    try:
        newest = import_mlflow().MlflowClient(uri, uri).search_experiments(max_results=1)
    except Exception as error:  # each store raises its own SQL library's exceptions
        raise InputError(redact_credentials(f"Cannot open the MLflow store {uri}: {error}").splitlines()[0]) from error
    return f"#/experiments/{newest[0].experiment_id}/runs?workflowType=machine_learning" if newest else ""


def build_ui_command(uri: str, port: int) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that serve MLflow's UI on loopback. It has no authentication."""
    command = [sys.executable, "-m", "mlflow", "ui", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # In the environment, because other users can read a command line.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    # Python and Uvicorn each put the working directory on the path, where any `mlflow.py` would be imported.
    settings |= {"PYTHONSAFEPATH": "1", "UVICORN_APP_DIR": sysconfig.get_path("stdlib")}
    return command, _PRIVACY_SETTINGS | _CALL_SETTINGS | os.environ | settings
