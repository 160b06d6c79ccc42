"""What an earlier release saved must open, whole. Never regenerate a fixture: add one for a new format."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import autonode
from autonode.model import storage
from autonode.report.html import rewrite_report
from autonode.tuning import storage as run_storage

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(params=sorted(FIXTURES.glob("*.zip")), ids=lambda path: path.stem)
def saved(request):
    """A run with every family, its synthetic rows, and each model's predictions at the time."""
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall()


def test_the_current_format_has_a_fixture():
    assert list(FIXTURES.glob(f"model{storage.FORMAT_VERSION}-run{run_storage.FORMAT_VERSION}-*.zip"))


def test_its_models_predict_as_they_did(saved):
    for expected in Path("expected").iterdir():
        model = autonode.load("run" if expected.stem == "ensemble" else f"run/families/{expected.stem}")
        [predictions] = model.predict_batches("rows.parquet", interval=0.8 if model.task.is_regression else None)
        pd.testing.assert_frame_equal(predictions.to_pandas(), pd.read_parquet(expected), rtol=1e-4, atol=1e-5)


def test_its_report_can_be_written_again(saved):
    assert "Leaderboard" in rewrite_report(Path("run")).read_text()


def assert_contains(actual, recorded):
    """Assert that `actual` has every recorded key and value. A later format may add keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_contains(actual[key], value)
    elif isinstance(recorded, list):
        for actual_item, recorded_item in zip(actual, recorded, strict=True):
            assert_contains(actual_item, recorded_item)
    else:
        assert actual == recorded


def read_record(path):
    record = json.loads(Path(path).read_text())
    return {key: value for key, value in record.items() if key not in ("format", "autonode", "crc32")}


def test_its_model_saves_the_recorded_keys_and_values(saved):
    autonode.load("run").save("copy")
    assert_contains(read_record("copy/model.json"), read_record("run/model/model.json"))


def test_its_trials_save_the_recorded_keys_and_values(saved):
    recorded = {path: read_record(path) for path in Path("run/trials").glob("*.json")}
    saved_run = run_storage.RunStorage(Path("run"))
    for trial in saved_run.load_trials():
        saved_run.save_trial(trial)
    assert recorded
    assert_contains({path: read_record(path) for path in recorded}, recorded)


def test_it_resumes_with_its_recorded_trials(saved, without_ray):
    keys = ("number", "family", "params", "status")
    recorded = [{key: trial[key] for key in keys} for trial in read_record("run/summary.json")["trials"]]
    result = autonode.resume("run", data="rows.parquet", trials=len(recorded) + 1, tracking_uri="sqlite:///mlflow.db")
    assert result.summary["mlflow_run_id"]
    assert_contains(result.summary["trials"][:-1], recorded)


def test_a_format_1_trial_gets_the_parameter_values_that_were_in_effect():
    with zipfile.ZipFile(FIXTURES / "model1-run1-regression.zip") as archive:
        archive.extractall()
    trial = next(trial for trial in run_storage.RunStorage(Path("run")).load_trials() if trial.family == "node")
    expected = {"link": "softmax", "averaged_checkpoints": 5, "linearity": 0.0, "frequency_scale": 0.2, "beta2": 0.998}
    assert_contains(trial.params, expected)
