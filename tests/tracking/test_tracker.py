import os
from pathlib import Path

import pytest
from searches import run_quick_search
from tables import fit_model, make_dataset, make_frame

from autonode.errors import SearchError
from autonode.tracking.store import import_mlflow, resolve_uri
from autonode.tracking.tracker import Tracker


def test_a_logged_model_with_different_predictions_is_rejected():
    frame, tracker = make_frame(), Tracker(resolve_uri(None), "checks")
    saved, other = fit_model(frame), fit_model(frame, params={"max_rounds": 3})
    saved.save("saved")
    run_id = tracker.start_run("run", 0, {})
    for sample in (frame.drop(columns="y")[:5], make_dataset(frame).rows.table.take(slice(5))):
        assert tracker.log_model(run_id, "same", Path("saved"), saved, sample).startswith("models:/")
        with pytest.raises(SearchError, match="does not predict"):
            tracker.log_model(run_id, "other", Path("saved"), other, sample)


def test_a_deleted_experiment_accepts_runs_again_and_its_old_runs_stay_deleted():
    uri = resolve_uri(None)
    old_run_id = Tracker(uri, "checks").start_run("old", 0, {})
    client = import_mlflow().MlflowClient(uri, uri)
    client.delete_experiment(experiment_id := client.get_run(old_run_id).info.experiment_id)
    new_run_id = Tracker(uri, "checks").start_run("new", 0, {})
    assert [run.info.run_id for run in client.search_runs([experiment_id])] == [new_run_id]


def test_a_search_logs_the_metrics_direction_and_restores_the_environment(without_ray, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "7")
    before = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW")}
    summary = run_quick_search(make_frame(rows=200), metric="roc_auc").summary
    assert {name: value for name, value in os.environ.items() if name.startswith("MLFLOW")} == before
    run = import_mlflow().MlflowClient(summary["tracking_uri"]).get_run(summary["mlflow_run_id"])
    assert run.data.params["higher_is_better"] == "True"
