"""Load a model from a run directory, a model directory or an MLflow URI."""

import os
import re
import tempfile
from pathlib import Path

from autonode.errors import InputError
from autonode.model.predictor import Model
from autonode.model.storage import MANIFEST_NAME
from autonode.support.messages import format_command
from autonode.tracking.store import download_model, get_database_path, resolve_uri

_MODEL_SUBDIRECTORIES = (".", "model", "data/*")  # in a model directory, a run directory, and an MLflow model


def load(location: str | os.PathLike, tracking_uri: str | None = None) -> Model:
    """Load a model.

    Args:
        location: A run directory, a saved model's directory, or an MLflow model URI such as `models:/churn/1`.
        tracking_uri: The MLflow store. The default is `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.

    Raises:
        InputError: If `location` has no model, or the model is incomplete, damaged or of a newer format.
    """
    directory = Path(location).expanduser()
    if not directory.exists() and re.match(r"[a-z][\w+.-]+:/", os.fspath(location)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            return load(download_model(os.fspath(location), tracking_uri, Path(temporary_directory)))
    for subdirectory in _MODEL_SUBDIRECTORIES:
        if manifest := next(directory.glob(f"{subdirectory}/{MANIFEST_NAME}"), None):
            return Model.from_directory(manifest.parent)
    if (directory / "run.json").is_file():
        command = format_command("resume", directory)
        raise InputError(f"The search in {directory} did not finish, so it has no model. Run: {command}")
    raise InputError(f"No model at {location}. Pass a run directory, a model directory or an MLflow model URI.")


def list_model_files(location: str | os.PathLike, tracking_uri: str | None) -> list[Path]:
    """Return the local files that hold the model at `location`: its directory's, or its MLflow store's."""
    paths = [directory := Path(location).expanduser()]
    if not directory.exists() and (database := get_database_path(resolve_uri(tracking_uri))):
        paths = [database, database.parent / "mlruns"]
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return [file for file in files if file.suffix != ".onnx"]  # an earlier export may be replaced
