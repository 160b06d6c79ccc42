"""One real search through the command line, and everything that it writes."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from commands import AUTONODE_COMMAND, find_free_port, read_summary, run_autonode, run_server, write_quick_space
from tables import make_frame

import autonode as api
from autonode.cli import main
from autonode.families.registry import FAMILIES
from autonode.tracking.store import import_mlflow

MARKUP_COLUMN_NAME = "<script>[red]\x1b[2J"
UNSHARE_COMMAND = ["unshare", "--user", "--map-root-user", "--net"]


def make_rows(row_count, seed):
    frame = (
        make_frame("multiclass", row_count, seed)
        .rename(columns={"noise": MARKUP_COLUMN_NAME})
        .astype({"shop": "category"})
    )
    when = pd.date_range("2024-01-01", periods=row_count, freq="5h", tz="Europe/Paris")
    visits = pd.array(np.resize([1, None, 3], row_count), "Int64")
    return frame.assign(colour=frame["colour"].replace("red", "None"), when=when, visits=visits)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    make_rows(800, 0).to_parquet(directory / "train.parquet")
    make_rows(300, 1).to_parquet(directory / "test.parquet")
    is_isolated = (
        bool(shutil.which("unshare"))
        and subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode == 0
    )
    watcher = [*UNSHARE_COMMAND, sys.executable, Path(__file__).with_name("watch_network.py"), "network.json"]
    # A user's environment: MLflow turns its own telemetry off in tests and CI.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW", "PYTEST", "CI"))}
    completed = run_autonode(
        "search",
        "train.parquet",
        "--trials",
        8,
        "--space",
        write_quick_space(directory),
        "--out",
        "run",
        "--test",
        "test.parquet",
        "--register",
        "shops",
        cwd=directory,
        prefix=watcher if is_isolated else (),
        env=environment if is_isolated else None,
    )
    summary = read_summary(directory / "run")
    client = import_mlflow().MlflowClient(summary["tracking_uri"], summary["tracking_uri"])
    return SimpleNamespace(
        directory=directory,
        run=str(directory / "run"),
        test=str(directory / "test.parquet"),
        output=completed,
        summary=summary,
        client=client,
    )


def test_the_output_has_the_inferred_options_and_next_steps_and_stderr_is_empty(search):
    for text in (
        "'y', chosen by its name",
        "--target",
        "multiclass",
        "--task",
        "log_loss",
        "--metric",
        "Constant",
        "autonode predict run",
        "autonode evaluate run",
        "autonode ui",
    ):
        assert text in search.output.stdout
    assert "\x1b" not in search.output.stdout
    assert search.output.stderr == ""


def test_ray_and_mlflow_use_only_loopback(search):
    if not (report := search.directory / "network.json").exists():
        pytest.skip("no network namespace can be created here")
    network = json.loads(report.read_text())
    assert network["listeners"]
    assert set(network["listeners"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any(network["counters"].values()), network["counters"]


def test_the_summary_has_the_documented_fields(search):
    summary = search.summary
    assert (summary["target"], summary["task"], summary["metric"]) == ("y", "multiclass", "log_loss")
    assert summary["score_interval"][0] < summary["score"] < summary["score_interval"][1] < 0.6
    assert len(summary["trials"]) == 8
    complete = {trial["family"] for trial in summary["trials"] if trial["status"] == "complete"}
    assert complete >= {"node", "xgboost", "catboost", "lightgbm"}
    assert all({"params", "score", "seconds"} <= trial.keys() for trial in summary["trials"])


def test_mlflow_has_a_parent_run_and_a_child_for_each_family(search):
    client, summary = search.client, search.summary
    parent = client.get_run(summary["mlflow_run_id"])
    assert (parent.info.status, parent.data.metrics["score"]) == ("FINISHED", summary["score"])
    assert (parent.data.params["trials"], parent.data.params["data_fingerprint"]) == ("8", summary["data_fingerprint"])
    assert {"trials.json", "report.html"} <= {file.path for file in client.list_artifacts(parent.info.run_id)}
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    by_family = {child.data.tags["family"]: child for child in children}
    assert by_family.keys() == {row["model"] for row in summary["leaderboard"]} & FAMILIES.keys()
    for child in children:
        assert child.data.params and child.outputs.model_outputs
        assert len(client.get_metric_history(child.info.run_id, "validation_log_loss")) > 1
    node = by_family["node"].data.metrics
    assert node["averaged_score"] != node["last_checkpoint_score"]


def test_every_model_location_gives_the_same_predictions(search, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", search.summary["tracking_uri"])
    frame = pd.read_parquet(search.test)
    frame.to_csv("test.csv", index=False)
    assert main(["predict", search.run, search.test, "--out", "expected.parquet"]) == 0
    expected = pd.read_parquet("expected.parquet")
    assert list(expected) == ["prediction", "proba_0", "proba_10", "proba_20"]
    assert expected["prediction"].dtype == frame["y"].dtype
    assert (expected["prediction"] == frame["y"]).mean() > 0.8

    for model in (f"{search.run}/model", search.summary["model_uri"], "models:/shops/1"):
        assert main(["predict", model, "test.csv", "--out", "out.csv"]) == 0
        pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected)
    script = (
        "import sys, mlflow, pandas;"
        "sys.modules.update(dict.fromkeys(['autonode', 'ray', 'optuna', 'entmax', 'duckdb', 'rich', 'lightgbm']));"
        "model = mlflow.pyfunc.load_model(sys.argv[1]);"
        "model.predict(pandas.read_parquet(sys.argv[2])).to_parquet('served.parquet');"
        "assert 'mlruns' in sys.modules[type(model.get_raw_model()).__module__].__file__;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, search.summary["model_uri"], search.test], check=True)
    pd.testing.assert_frame_equal(pd.read_parquet("served.parquet"), expected)


def test_evaluate_agrees_with_the_test_score_and_with_the_predictions(search, capsys):
    assert main(["evaluate", search.run, search.test, "--json"]) == 0
    result, frame = json.loads(capsys.readouterr().out), pd.read_parquet(search.test)
    true_class_probabilities = api.load(search.run).predict_proba(frame).to_numpy()[np.arange(300), frame["y"] // 10]
    assert result["score"] == search.summary["test"]["score"] == pytest.approx(-np.log(true_class_probabilities).mean())
    assert main(["evaluate", search.run, search.test]) == 0
    assert "balanced_accuracy" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["model", "families/node"])
def test_prediction_imports_no_search_library(search, model):
    script = (
        "import sys, autonode;"
        "autonode.load(sys.argv[1]).predict(sys.argv[2]);"
        "assert not {'ray', 'optuna', 'mlflow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, f"{search.run}/{model}", search.test], check=True)


def test_the_report_escapes_names_and_can_be_regenerated(search):
    Path(search.run, "report.html").unlink()
    assert main(["report", search.run]) == 0
    page = Path(search.run, "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    charts = [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall(r'base64,([^"]*)"', page)]
    texts = {text for chart in charts for text in chart.itertext()}
    assert {"seconds", "mean of the last checkpoints", "Calibration", "ROC", "<script>[red]\\x1b[2J"} <= texts
    assert {*list(search.summary["diagnostics"]["importance"]["worsening"])[:3]} == {"size", "colour", "gappy"}


def test_resuming_a_finished_search_runs_and_logs_nothing_again(search):
    shutil.copytree(search.run, "run")
    assert main(["resume", "run"]) == 0
    resumed = read_summary("run")
    assert [resumed[key] for key in ("trials", "score", "mlflow_run_id")] == [
        search.summary[key] for key in ("trials", "score", "mlflow_run_id")
    ]


def test_the_saved_options_can_be_read_back(search, capsys):
    assert main(["inspect", str(search.directory / "train.parquet"), "--config", f"{search.run}/config.yaml"]) == 0
    assert "<script>[red]\\x1b[2J" in capsys.readouterr().out


def test_ui_serves_the_run_on_loopback(search):
    Path("mlflow.py").write_text("raise SystemExit")  # the user's own script
    Path("mlflow.db").symlink_to(search.directory / "mlflow.db")
    with run_server([*AUTONODE_COMMAND, "ui", "--port", port := find_free_port()], port) as send_request:
        assert (
            send_request(f"/api/2.0/mlflow/runs/get?run_id={search.summary['mlflow_run_id']}")["run"]["info"][
                "run_name"
            ]
            == "run"
        )


def test_mlflow_serves_raw_json_and_csv_with_the_same_predictions_as_the_command(search):
    frame = pd.read_parquet(search.test).astype({"shop": str})
    frame.loc[:4, "shop"], frame.loc[3:9, "size"] = "never seen", np.nan
    frame.to_parquet("rows.parquet")
    assert {"None", None} <= set(frame["colour"].astype(object).where(frame["colour"].notna(), None))
    assert main(["predict", search.run, "rows.parquet", "--out", "expected.parquet"]) == 0
    records = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
    bodies = {"application/json": json.dumps({"dataframe_records": records}), "text/csv": frame.to_csv(index=False)}
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/shops/1", "--env-manager", "local"]
    with run_server([*command, "--port", port := find_free_port()], port, cwd=search.directory) as send_request:
        for content_type, body in bodies.items():
            response = pd.DataFrame(send_request("/invocations", body.encode(), content_type)["predictions"])
            pd.testing.assert_frame_equal(response, pd.read_parquet("expected.parquet"), atol=1e-6)
        for invalid_rows in (frame.drop(columns="size"), frame.assign(size="large")):
            with pytest.raises(HTTPError, match="400") as caught:
                send_request("/invocations", invalid_rows[:1].to_csv(index=False).encode(), "text/csv")
            assert "'size'" in json.load(caught.value)["message"]


def test_mlflow_models_predict_reads_csv_as_text(search, monkeypatch):
    from mlflow.pyfunc import scoring_server

    monkeypatch.setenv("MLFLOW_TRACKING_URI", search.summary["tracking_uri"])
    monkeypatch.setattr(scoring_server, "parse_csv_input", scoring_server.parse_csv_input)  # restored afterwards
    monkeypatch.setattr("sys.path", list(sys.path))
    (frame := pd.read_parquet(search.test)).to_csv("rows.csv", index=False)
    scoring_server._predict(search.summary["model_uri"], "rows.csv", "out.json", "csv")  # what the command calls
    response = pd.DataFrame(json.loads(Path("out.json").read_text())["predictions"])
    np.testing.assert_allclose(response.iloc[:, 1:], api.load(search.run).predict_proba(frame), atol=1e-6)
    assert not Path(sys.path[0], "autonode").exists()  # the model's copy cannot shadow another's
