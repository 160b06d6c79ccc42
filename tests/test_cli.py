import logging
import subprocess
import sys
from pathlib import Path

import pytest
from tables import fit_model, make_frame

from autonode.cli import main
from autonode.tuning.options import parse_options


@pytest.fixture
def input_files():
    frame = make_frame(rows=100)
    frame.to_parquet("good.parquet")
    frame[:0].to_parquet("empty.parquet")
    frame.assign(y=1).to_parquet("one_class.parquet")
    frame.drop(columns="size").to_parquet("narrow.parquet")
    Path("text.parquet").write_text("not a table")
    Path("space.yaml").write_text("node: {dept: 3}")
    Path("options.yaml").write_text("tragets: y")
    Path("occupied").mkdir()
    Path("occupied/user_file.txt").write_text("keep me")
    fit_model(frame).save("model")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("search nowhere.parquet", "No such file"),
        ("search text.parquet", "Cannot read text.parquet as Parquet"),
        ("search empty.parquet", "has no rows"),
        ("search one_class.parquet", "only one class"),
        ("search good.parquet --target sise", "no column 'sise'"),
        ("search good.parquet --space space.yaml", "no parameter 'dept'"),
        ("search good.parquet --space huge", "neither a file nor one of ablation, default, losses, paper"),
        ("search good.parquet --config options.yaml", "no option 'tragets'. Try target"),
        ("search good.parquet --out occupied", "never overwritten"),
        ("search good.parquet --out good.parquet/run", "Cannot create"),
        ("search good.parquet --time soon", "90s, 10m or 2h"),
        ("search good.parquet --time 0", "90s, 10m or 2h"),
        ("search good.parquet --trials 0", "--trials should be"),
        ("search good.parquet --seed -1", "--seed should be"),
        ("search good.parquet --families node,forest", "--families should list"),
        ("search good.parquet --metric rmse", "does not suit a binary task"),
        ("search good.parquet --task ranking", "--task should be"),
        ("search good.parquet --test narrow.parquet", "lacks the training columns 'size'"),
        ("search good.parquet --register a/b", "no slash"),
        ("search good.parquet --split random --time-column size", "--split random contradicts --time-column size"),
        ("resume occupied", "not a run directory"),
        ("report occupied", "no summary.json"),
        ("predict occupied good.parquet --out out.csv", "No model at occupied"),
        ("predict models:/m-1 good.parquet --out out.csv", "no MLflow database"),
        ("predict model narrow.parquet --out out.csv", "lacks the training columns 'size'"),
        ("predict model good.parquet --out out.xlsx", "should end in .parquet"),
        ("predict model good.parquet --out good.parquet", "is the input file"),
        ("predict model good.parquet --out out.csv --keep id", "no column 'id'"),
        ("predict model good.parquet --out out.csv --interval 0.9", "Intervals and quantiles are for"),
        ("predict model good.parquet --out out.csv --density 1", "has no density"),
        ("search good.parquet --metric nll", "does not suit a binary task"),
        ("search good.parquet --metric kl", "needs --soft-labels"),
        ("search good.parquet --target-error size", "standard errors in 'size' must"),
        ("search good.parquet --error-cost maybe=3", "not among ['no', 'yes']"),
        ("search good.parquet --error-cost 3", "should be CLASS=COST"),
        ("search good.parquet --max-latency fast", "should be milliseconds"),
        ("search good.parquet --warm-start occupied", "not a run directory"),
        ("export model --onnx out.onnx", "RUN/families/node"),
        ("export model --native occupied", "already exists"),
        ("compare model model narrow.parquet", "lacks the training columns"),
        ("evaluate model one_class.parquet", "class '1', which training never saw"),
        ("ui", "no MLflow database"),
    ],
)
def test_invalid_input_prints_one_line_exits_with_2_and_changes_no_file(
    input_files, capsys, monkeypatch, command, cause
):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that any use of Ray fails
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert main(command.split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


def test_help_imports_no_heavy_library():
    script = (
        "import sys; from autonode.cli import main\n"
        "try: main(['search', '--help'])\n"
        "finally: assert not {'numpy', 'pandas', 'pyarrow', 'rich'} & set(sys.modules)"
    )
    assert "--target" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("10m", 600), ("1.5h", 5400), (7, 7), (None, 600)]
)
def test_time_is_read_in_any_unit(text, seconds):
    assert parse_options({"time": text}).time == seconds


def test_arguments_override_the_config_file_and_credentials_are_not_saved():
    Path("options.yaml").write_text("time: 2m\nseed: 4\ntime-column: day\ntracking_uri: https://me:secret@host/x")
    options = parse_options({"config": "options.yaml", "seed": "5", "time": None})
    assert (options.time, options.seed, options.time_column) == (120, 5, "day")
    assert options.to_config()["tracking_uri"] == "https://host/x"


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_verbose_prints_escaped_info_records_only_during_the_command(monkeypatch, capsys, flags):
    logger = logging.getLogger("autonode.tuning")
    monkeypatch.setattr("autonode.pipeline.search.run_search", lambda *_: logger.info("Promoted \x1b[2J"))
    assert main(["search", "data.parquet", *flags]) == 0
    logger.info("After the command")
    assert [line.split(" ", 1)[1] for line in capsys.readouterr().err.splitlines()] == ["Promoted \\x1b[2J"] * len(
        flags
    )
