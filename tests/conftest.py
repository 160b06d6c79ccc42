import os

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _temp_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_ray(monkeypatch):
    from searches import run_trials_in_process

    monkeypatch.setattr("autonode.execution.runner.run_trials", run_trials_in_process)


@pytest.fixture
def without_services(without_ray, monkeypatch):
    """Skip Ray, MLflow and the report's charts, which take most of a small search's time."""
    monkeypatch.setattr("autonode.pipeline.finalization.Tracker", lambda *_: None)
    monkeypatch.setattr("autonode.pipeline.finalization.Finalizer._log_to_mlflow", lambda *_: {})
    monkeypatch.setattr("autonode.report.html.draw_charts", lambda _: {})
