import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from tables import fit_model, make_dataset, make_frame

import autonode
from autonode.data import sources
from autonode.data.small_batch import encode_small_batch
from autonode.errors import InputError
from autonode.families.registry import FAMILIES
from autonode.model.prediction_writer import write_batches

FRAME = make_frame()


@pytest.fixture(scope="module")
def model():
    return fit_model(FRAME)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_is_relocatable_and_has_no_pickle(family):
    model = fit_model(FRAME, family)
    model.save("first")
    shutil.move("first", "second")
    assert {path.suffix for path in Path("second").rglob("*.*")} <= {".json", ".safetensors", ".txt", ".ubj", ".cbm"}
    loaded = autonode.load("second")
    shutil.rmtree("second")
    pd.testing.assert_frame_equal(loaded.predict_proba(FRAME), model.predict_proba(FRAME))
    assert (pickle.loads(pickle.dumps(loaded)).predict(FRAME) == model.predict(FRAME)).all()


def test_a_newer_damaged_or_incomplete_model_is_rejected(model):
    for directory in ("newer", "damaged", "incomplete"):
        model.save(directory)
    manifest = Path("newer/model.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    next(Path("damaged").rglob("model.txt")).write_text("tree")
    next(Path("incomplete").rglob("model.txt")).unlink()
    for directory, message in [
        ("newer", "Upgrade autonode"),
        ("damaged", "is damaged"),
        ("incomplete", "is incomplete"),
    ]:
        with pytest.raises(InputError, match=message):
            autonode.load(directory)
    with pytest.raises(InputError, match="already exists"):
        model.save("newer")


def test_predictions_are_equal_for_every_input_format(model, monkeypatch):
    expected = model.predict_proba(FRAME).to_numpy()
    FRAME.to_csv("rows.csv")
    monkeypatch.setattr(sources, "BATCH_ROW_COUNT", 64)
    for rows in (
        FRAME.iloc[:, ::-1].assign(extra=[{1}] * len(FRAME)),
        FRAME.astype({"size": str, "colour": "category", "gappy": "Float64"}),
        pl.from_pandas(FRAME),
        FRAME.to_dict("records"),
        "rows.csv",
    ):
        np.testing.assert_array_equal(model.predict_proba(rows), expected)


def test_small_batch_encoding_matches_the_arrow_path():
    frame = FRAME.assign(
        when=pd.date_range("2024-01-01", periods=len(FRAME), freq="7h"),
        flag=FRAME["size"] > 0,
        stamp=10**15 + FRAME.index % 77,
        code=FRAME.index % 5,
    )
    schema = make_dataset(frame, target="y", categorical=["code"]).schema
    irregular = frame.astype({"noise": str, "gappy": "Float64", "code": float, "shop": "category"})
    irregular = irregular.assign(colour=irregular["colour"].replace({"red": " red", "blue": "mauve"}), size=np.inf)
    for rows in (frame[:16], irregular[:16], irregular[5:6]):
        small_batch, batch = encode_small_batch(schema, rows), schema.encode(sources.to_arrow(rows))
        np.testing.assert_array_equal(small_batch.numbers, batch.numbers)
        np.testing.assert_array_equal(small_batch.codes, batch.codes)
    assert encode_small_batch(schema, frame.drop(columns="size")[:1]) is None


def test_predict_proba_keeps_the_index_and_accepts_empty_input(model):
    assert model.predict_proba(FRAME[::-7]).index.equals(FRAME[::-7].index)
    assert list(model.predict_proba(FRAME[:0])) == ["no", "yes"]
    assert len(model.predict(FRAME[:0])) == 0


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([False, True]),
        pa.array([-3, 7], pa.int8()),
        pa.array(["01", "1"]),
        pa.array([" no", " yes"]),
        pa.array([0.5, 2.0]),
    ],
)
def test_predicted_labels_have_the_target_type(labels):
    table = pa.Table.from_pandas(FRAME.drop(columns="y")).append_column("y", labels.take(np.int8(FRAME["y"] == "yes")))
    model = fit_model(table)
    assert set(model.predict(table)) == set(labels.to_pylist())
    assert model.predict(table).dtype == labels.to_numpy(zero_copy_only=False).dtype
    assert model.evaluate(table)["metrics"]["accuracy"] > 0.9


@pytest.mark.parametrize(("offset", "scale"), [(1e15, 1), (0, 1e200), (0, 1e-12)])
def test_a_target_of_any_magnitude_trains(offset, scale):
    frame = make_frame("regression")
    frame["y"] = frame["y"] * scale + offset
    assert fit_model(frame, task="regression").evaluate(frame)["metrics"]["r2"] > 0.9


def test_evaluation_uses_the_weight_column_where_it_is_present(model):
    frame = FRAME.assign(w=(model.predict(FRAME) == FRAME["y"]) * 1)
    assert replace(model, weight_column="w").evaluate(frame)["metrics"]["accuracy"] == 1
    assert replace(model, weight_column="w").evaluate(FRAME)["metrics"]["accuracy"] < 1


def test_a_failed_write_preserves_the_existing_output(model, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_ROW_COUNT", 64)
    Path("out.csv").write_text("old")
    invalid = FRAME.assign(size=[*FRAME["size"][:-1].astype(str), "big"])
    with pytest.raises(InputError, match="'size' should hold numbers, but has 'big'"):
        write_batches(model.predict_batches(invalid), Path("out.csv"))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out.csv", "old")]


def test_csv_output_escapes_formulas(model):
    notes = ["=1+1", "@cmd", "-2+3", "-1.5", "plain"]
    frame = FRAME[:5].assign(**{"=note": notes})
    for name in ("out.csv", "out.parquet"):
        assert write_batches(model.predict_batches(frame, ["=note"]), Path(name)) == 5
    assert pd.read_csv("out.csv")["'=note"].tolist() == ["'=1+1", "'@cmd", "'-2+3", "-1.5", "plain"]
    assert pd.read_parquet("out.parquet")["=note"].tolist() == notes


def test_repr_names_the_target_task_metric_and_members(model):
    assert repr(model) == (
        "<autonode.Model target='y' task='binary' classes=2 metric='log_loss' columns=5 members=[lightgbm 100%]>"
    )
    assert repr(replace(fit_model(make_frame("regression")), members=[])) == (
        "<autonode.Model target='y' task='regression' metric='rmse' columns=5 members=[constant]>"
    )


def test_html_repr_escapes_names_and_labels_and_truncates_columns():
    frame = FRAME.assign(y="<i>" + FRAME["y"]).rename(columns={"y": "<script>", "size": "<b>"})
    frame = frame.assign(**{f"x{index}": FRAME["noise"] ** 2 + index * FRAME["size"] for index in range(8)})
    html = fit_model(frame, target="<script>")._repr_html_()
    assert not any(tag in html for tag in ("<script>", "<b>", "<i>"))
    for expected in ("&lt;script&gt;", "&lt;b&gt;", "&lt;i&gt;yes", "LightGBM 100%", " and 3 more"):
        assert expected in html
