"""The wheel and the examples."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from commands import read_summary, write_quick_space
from tables import make_frame

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_a_search_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, next(tmp_path.glob("*.whl"))], check=True)
    subprocess.run([sys.executable, ROOT / "examples/make_table.py", "churn.parquet"], check=True)
    script = (
        "import autonode, autonode.tuning.space as spaces;"
        "assert spaces.get_builtin_space_directory().match('site/autonode/_search_spaces');"
        "autonode.search('churn.parquet', trials=1, families='xgboost', space='paper', out='run')"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert read_summary("run")["target"] == "churned"


@pytest.mark.parametrize(
    ("example", "last_line"),
    [("search_in_python.py", r"ROC AUC on new customers: 0\.[789]"), ("node_in_torch.py", r".*: (8[5-9]|9[0-5])%")],
)
def test_the_examples_run(example, last_line, run_example):
    assert re.match(last_line, run_example(example).splitlines()[-1])


def test_the_papers_protocol_prints_its_table(run_example):
    for name, seed in [("train", 0), ("test", 1)]:
        make_frame(rows=300, seed=seed).to_parquet(f"{name}.parquet")
    options = ["--target", "y", "--seeds", "2", "--trials", "2", "--space", str(write_quick_space())]
    table = run_example("paper_protocol.py", "train.parquet", "test.parquet", *options)
    assert len(errors := re.findall(r"(0\.\d+) ± ", table)) == 6
    assert max(map(float, errors)) < 0.25


@pytest.fixture
def run_example(without_ray, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run
