"""No command overwrites its input, and no model is built from corrupt files."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from searches import run_quick_search
from tables import fit_model, make_frame

import autonode
from autonode.cli import main
from autonode.data.readers.frames import to_arrow
from autonode.model.storage import save_model
from autonode.tuning.storage import RunStorage
from autonode.tuning.trial import Trial

FRAME = make_frame(rows=200)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize(
    "command",
    [
        "predict model parts --out parts/a.parquet",
        "predict model parts --out parts/new.parquet",
        "predict model parts/*.parquet --out parts/../parts/b.parquet",
        "predict model *.csv --out rows.csv",
        "predict model ~/rows.csv --out rows.csv",
        "predict model link.parquet --out parts/a.parquet",
        "predict model file://{directory}/parts --out parts/a.parquet",
        "export model --onnx model/model.json",
        "export model --onnx model/0-lightgbm/0/model.txt",
    ],
)
def test_no_command_overwrites_an_input(command, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    fit_model(FRAME).save("~/model")
    Path("parts").mkdir()
    FRAME.to_parquet("parts/a.parquet")
    FRAME.to_parquet("parts/b.parquet")
    FRAME.to_csv("rows.csv")
    Path("link.parquet").symlink_to("parts/a.parquet")
    original_files = read_all_files()
    assert main(command.format(directory=Path.cwd()).split()) == 2
    assert "the input" in capsys.readouterr().err
    assert read_all_files() == original_files


@pytest.mark.parametrize("pattern", ["000001/1/model.ubj", "000001/0/predictions.npy", "000001.json"])
def test_resume_drops_and_reports_a_corrupt_trial(pattern, without_services):
    run_quick_search(FRAME, families="lightgbm,xgboost", trials=2, out="run")
    expected = autonode.load("run/families/lightgbm").predict_proba(FRAME)
    zero_second_half(Path("run/trials", pattern))
    with pytest.warns(autonode.AutonodeWarning, match=r"\[1\], because their files are corrupt"):
        result = autonode.resume("run", data=FRAME)
    assert [trial["number"] for trial in result.summary["trials"]] == [0]
    np.testing.assert_allclose(result.model.predict_proba(FRAME), expected, atol=0.05)


def test_resume_keeps_the_model_when_every_trial_is_corrupt(without_services):
    expected = run_quick_search(FRAME, out="run").model.predict_proba(FRAME)
    FRAME.to_parquet("run/model/rows.parquet")
    with pytest.raises(autonode.InputError, match="would be replaced"):
        autonode.resume("run", data="run/model/rows.parquet")
    record = Path("run/trials/000000.json")
    record.write_text(record.read_text().replace('"sample": 1.0', '"sample": 0.1'))
    with pytest.raises(autonode.SearchError, match="corrupt"):
        autonode.resume("run", data=FRAME)
    np.testing.assert_array_equal(autonode.load("run").predict_proba(FRAME), expected)
    Path("run/folds.npy").write_bytes(b"")
    with pytest.raises(autonode.InputError, match="corrupt"):
        autonode.resume("run", data=FRAME)


def test_resume_finds_corruption_in_a_run_without_checksums(without_services):
    with zipfile.ZipFile(Path(__file__).with_name("fixtures") / "model3-run3-refits.zip") as archive:
        archive.extractall()
    numbers = {trial.family: trial.number for trial in reversed(RunStorage(Path("run")).load_trials())}
    zero_second_half(Path(f"run/trials/{numbers['extra_trees']:06d}/1/model.safetensors"))
    zero_second_half(Path(f"run/trials/{numbers['lightgbm']:06d}/1/predictions.npy"))
    with pytest.warns(autonode.AutonodeWarning, match="corrupt"):
        result = autonode.resume("run", data="rows.parquet")
    assert {trial["family"] for trial in result.summary["trials"]} == {"node", "xgboost", "catboost"}


def test_a_corrupt_checkpoint_is_ignored():
    storage, trial = RunStorage(Path()), Trial(0, "node", {})
    storage.save_checkpoint(trial, 0, b"weights")
    assert storage.load_checkpoint(storage.load_trials()[0], 0) == b"weights"
    zero_second_half(Path("trials/000000/0.checkpoint"))
    assert storage.load_checkpoint(storage.load_trials()[0], 0) is None


def test_a_model_that_cannot_predict_does_not_replace_a_saved_one():
    (model := fit_model(FRAME)).save("model")
    original_files = read_all_files()
    model.members[0][1].fits[0]["features.safetensors"] = b"malformed"
    with pytest.raises(Exception, match="header"):
        save_model(model, Path("model"), model.schema.encode(to_arrow(FRAME)))
    assert read_all_files() == original_files


def test_resume_expands_the_home_directory_and_keeps_a_raised_trial_limit(without_services, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    run_quick_search(FRAME, out="~/run")
    autonode.resume("~/run", data=FRAME, trials=2)
    assert json.loads(Path("run/run.json").read_text())["options"]["trials"] == 2
