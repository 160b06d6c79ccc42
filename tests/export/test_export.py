import json
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors.numpy
import xgboost
from generated_reference import compute_generated_features
from tables import TASK_KINDS, fit_model, make_frame

from autonode.cli import main
from autonode.ensemble.calibration import Calibration
from autonode.export.node_onnx import onnx_inputs
from autonode.export.text_inputs import compute_text_inputs

GENERATED = {"generated_expressions": 30, "generated_keys": 12}


def make_mixed_type_frame(kind, seed):
    frame, rng = make_frame(kind, 1500, seed), np.random.default_rng(seed)
    return frame.assign(
        when=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=1500), "D"),
        note=[f"a {word} day {index % 90}" for index, word in enumerate(rng.choice(["good", "bad"], 1500))],
        v0=1.7e12 + rng.integers(999, size=1500),
        seen=np.where(rng.random(1500) < 0.1, 0, 1.7e9 + rng.uniform(0, 3000, 1500)),
        weight=[f"{value} kg" if value % 9 else "not weighed" for value in rng.integers(99, size=1500)],
    )


def export_onnx_session(model):
    model.save("model")
    assert main(["export", "model", "--onnx", "node.onnx"]) == 0
    onnx.checker.check_model("node.onnx", full_check=True)
    return onnxruntime.InferenceSession("node.onnx")


@pytest.mark.parametrize("kind", [*TASK_KINDS, "distribution"])
def test_onnxruntime_matches_autonode(kind, capsys):
    task_kind, metric = ("regression", "nll") if kind == "distribution" else (kind, None)
    model = fit_model(make_mixed_type_frame(task_kind, 0), "node", {"layers": 2} | GENERATED, target="y", metric=metric)
    if not model.task.is_regression:
        class_count, [(_, bag)] = len(model.classes), model.members
        [(_, other_bag)] = fit_model(make_mixed_type_frame(task_kind, 0), "node", target="y").members
        bag = replace(bag, fits=bag.fits + other_bag.fits, weights=[1, 3])
        calibration = Calibration(
            1.3, [1.0, 3.0, 1.0][:class_count], [0.4, 0.0, -0.2][:class_count] if class_count > 2 else None
        )
        model = replace(
            model, members=[(0.9, bag)], constant=[0.1 / class_count] * class_count, calibration=calibration
        )
    new_rows = make_mixed_type_frame(task_kind, 1)
    new_rows.loc[:9, "shop"], new_rows.loc[5:15, "size"], new_rows.loc[20, "noise"] = "never seen", np.nan, np.inf
    prediction, *probabilities = export_onnx_session(model).run(None, onnx_inputs(model, new_rows))
    assert "date and text columns ['when', 'note', 'weight']" in capsys.readouterr().out
    if model.task.is_regression:
        np.testing.assert_allclose(prediction, model.predict(new_rows), atol=1e-2)
    else:
        np.testing.assert_allclose(probabilities[0], model.predict_proba(new_rows), atol=1e-4)
        assert (prediction == model.predict(new_rows)).mean() > 0.998


def test_graph_accepts_raw_columns_and_integer_categories():
    codes = np.random.default_rng(0).integers(60, size=1500)
    frame = pd.DataFrame({"code": codes, "colour": make_frame(rows=1500)["colour"], "y": np.sin(codes**2.0)})
    model = fit_model(frame, "node", split="random")
    assert model.schema.get_roles()["code"] == "number and category"
    new_rows = pd.DataFrame({"code": [3, 777, np.nan, 3.5], "colour": ["red", "mauve", "", "blue"]})
    [prediction] = export_onnx_session(model).run(
        None, {"code": new_rows["code"].to_numpy(), "colour": new_rows["colour"].to_numpy(object)}
    )
    np.testing.assert_allclose(prediction, model.predict(new_rows), atol=1e-4)


@pytest.mark.parametrize("columns", [["colour", "shop"], ["size", "noise", "gappy"]])
def test_graph_generates_features_from_one_kind_of_column(columns):
    model, new_rows = fit_model(make_frame()[[*columns, "y"]], "node", GENERATED), make_frame(seed=1)
    assert "generated.safetensors" in model.members[0][1].fits[0]
    _, probabilities = export_onnx_session(model).run(None, onnx_inputs(model, new_rows))
    np.testing.assert_allclose(probabilities, model.predict_proba(new_rows), atol=1e-4)


@pytest.mark.parametrize(("family", "params"), [("lightgbm", {}), ("xgboost", {}), ("lightgbm", GENERATED)])
def test_native_file_and_manifest_reproduce_the_predictions(family, params):
    model, new_rows = fit_model(make_frame("regression"), family, params), make_frame("regression", 50, 1)
    model.save("model")
    assert main(["export", "model", "--native", "out"]) == 0
    manifest = json.loads(Path("out/export.json").read_text())
    [booster] = manifest["boosters"]

    def encode_feature(entry):
        if entry["as"] == "generated":
            numbers = [encode_feature(each) for each in booster["features"] if each["as"] == "number"]
            codes = [encode_feature({"column": name, "as": "code"}) for name in manifest["levels"]]
            arrays = safetensors.numpy.load_file(f"out/{booster['generated']}")
            return compute_generated_features(arrays, np.transpose(numbers), np.transpose(codes))[:, entry["index"]]
        values = new_rows[entry["column"]]
        if entry["as"] == "number":
            return (values - entry["offset"]) / entry["scale"]
        levels = manifest["levels"][entry["column"]]
        codes = [0 if pd.isna(value) else levels.index(value) if value in levels else 1 for value in values]
        return codes if entry["as"] == "code" else np.array(entry["by_code"])[codes]

    matrix, path = (
        np.column_stack([*map(encode_feature, booster["features"])]).astype(np.float32),
        f"out/{booster['file']}",
    )
    if family == "lightgbm":
        raw = lightgbm.Booster(model_file=path).predict(matrix)
    else:
        raw = xgboost.Booster(model_file=path).inplace_predict(matrix)
    np.testing.assert_allclose(
        raw * manifest["task"]["scale"] + manifest["task"]["offset"], model.predict(new_rows), rtol=1e-6
    )


def test_graph_adds_the_trend_and_clips_at_the_minimum():
    days = pd.date_range("2024-01-01", periods=900)
    frame = pd.DataFrame({"day": days, "y": np.linspace(600, -300, 900) + np.random.default_rng(0).random(900)})
    model = fit_model(frame[:550], "node")
    frame.loc[3, "day"] = pd.NaT
    [predictions] = export_onnx_session(model).run(None, onnx_inputs(model, frame))
    np.testing.assert_allclose(predictions, model.predict(frame), atol=1e-2)
    np.testing.assert_allclose(predictions[550:], frame["y"][550:].clip(0), atol=3)


def test_native_manifest_names_the_text_models_outputs():
    frame = make_mixed_type_frame("regression", 0)[["note", "y"]]
    model = fit_model(frame, "lightgbm", target="y")
    model.save("model")
    assert main(["export", "model", "--native", "out"]) == 0
    [booster] = json.loads(Path("out/export.json").read_text())["boosters"]
    [(position, entry)] = (pair for pair in enumerate(booster["features"]) if pair[1]["as"] == "text model")
    assert position == model.schema.width - len(model.schema.cardinalities)
    assert compute_text_inputs(model, frame)[entry["input"]].shape == (len(frame), 1)
    assert lightgbm.Booster(model_file=f"out/{booster['file']}").num_feature() == len(booster["features"])
