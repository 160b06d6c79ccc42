"""Prediction reports columns that are unlike their training values."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from tables import fit_model, make_dataset, make_frame

import autonode
from autonode.cli import main
from autonode.data.columns import CategoricalColumn

FRAME = make_frame()


@pytest.fixture(scope="module")
def model():
    return replace(fit_model(FRAME), profile=make_dataset(FRAME).profile)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": np.nan}, "'size' is missing in 600 of 600 rows"),
        ({"gappy": None}, "'gappy' is missing in 600 of 600 rows"),
        ({"size": FRAME["size"] * 100}, "'size' has magnitudes outside"),
        ({"size": FRAME["size"] / 100}, "'size' has magnitudes outside"),
        ({"shop": "x" + FRAME["shop"]}, "'shop' has levels that training never saw in 600 of 600 rows"),
    ],
)
def test_a_shifted_column_warns_by_name_and_raises_when_strict(model, change, message, capsys):
    (shifted := FRAME.assign(**change)).to_parquet("rows.parquet")
    model.save("model")
    with pytest.warns(autonode.AutonodeWarning, match=message) as caught:
        model.predict(shifted)
    assert caught[0].filename == __file__
    command = ["predict", "model", "rows.parquet", "--out", "out.csv"]
    assert main([*command, "--strict"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.csv").exists()
    assert main(command) == 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("row_count", [1, 12, 40, 2000])
def test_rows_from_the_training_distribution_give_no_warning(model, row_count):
    with warnings.catch_warnings(action="error", category=autonode.AutonodeWarning):
        for seed in range(1, 11):
            assert len(model.predict(make_frame(rows=row_count, seed=seed), strict=True)) == row_count


def test_levels_match_case_insensitively_unless_ambiguous(model):
    upper = FRAME.assign(colour=FRAME["colour"].str.upper())
    for row_count in (3, 600):
        np.testing.assert_array_equal(model.predict_proba(upper[:row_count]), model.predict_proba(FRAME[:row_count]))
    column = CategoricalColumn(["code"], ["ab", "AB", "cd"], ignores_case=True)
    assert column.encode(pa.array(["Ab", "AB", "CD"])).tolist() == [1, 3, 4]
    assert replace(column, ignores_case=False).encode(pa.array(["CD"])).tolist() == [1]
