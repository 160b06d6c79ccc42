"""Type inference tolerates placeholders and formats, and a row's encoding is independent of its source."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import make_dataset

from autonode.data import conversion
from autonode.data.checks import find_warnings
from autonode.data.date_parsing import DAY_FIRST
from autonode.data.schema import Schema
from autonode.data.small_batch import encode_small_batch
from autonode.data.sources import open_source
from autonode.errors import InputError
from autonode.pipeline.inspection import inspect_table

GENERATOR = np.random.default_rng(0)
ROW_COUNT = 200
AMOUNTS = GENERATOR.integers(100, 9_000_000, ROW_COUNT)
TIMES = pd.Timestamp("2021-01-01") + pd.to_timedelta(GENERATOR.integers(0, 10**6, ROW_COUNT), "min")
TARGET = GENERATOR.normal(size=ROW_COUNT)


def to_text(*cells):
    return pa.array(cells, pa.large_string())


def prepare_column(column):
    return make_dataset(pd.DataFrame({"x": column, "z": TARGET[::-1], "y": TARGET}))


def encode_rows(schema, data):
    source = open_source(data)
    table = schema.encode(source.read(schema.resolve_input_columns(source.columns)))
    return np.concatenate([table.numbers, table.codes], 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$863,512", 863512),
        ("₹1,23,456.5", 123456.5),
        ("R$ 1.234,50", 1234.5),
        ("($1,200.00)", -1200),
        ("-$5", -5),
        ("12,5 EUR", 12.5),
        ("CHF 1'200.50", 1200.5),
        ("1.5E+03", 1500),
        ("$ -", np.nan),
        ("#DIV/0!", np.nan),
        ("13:45", 49500),
        ("12:30:01.5 AM", 1801.5),
        ("2 days 01:00:00", 176400),
    ],
)
def test_common_number_formats_are_parsed(text, expected):
    np.testing.assert_equal(conversion.to_numbers(to_text(text), "x"), [expected])


@pytest.mark.parametrize(
    "text",
    [
        "2/1/24 1:05 PM",
        "02.01.2024 13:05:00",
        "2024/1/2 13:05",
        "02-JAN-24 01.05.00.000000 PM",
        "Jan  2 2024  1:05:00:000PM",
        "Tuesday, January 2nd, 2024 1:05 p.m.",
        "Tue Jan 02 13:05:00 +0000 2024",
        "Tue, 02 Jan 2024 08:05:00 -0500",
        "02JAN2024:13:05:00",
        "2024-01-02 14:05:00+01",
        "2024-01-02 13:05:00 UTC",
        "2024年1月2日 13:05",
    ],
)
def test_common_datetime_formats_are_parsed(text):
    assert conversion.to_datetimes(to_text(text), "x", None, DAY_FIRST)[0] == pd.Timestamp("2024-01-02 13:05")


@pytest.mark.parametrize(
    ("column", "role", "warning"),
    [
        ([*TIMES[1:].strftime("%Y-%m-%d"), "0000-00-00"], "date", "0000-00-00"),
        (["unknown", *TIMES[1:100].strftime("%d/%m/%Y"), *TIMES[100:].strftime("%d/%m/%Y %H:%M")], "date", "unknown"),
        (["05", *AMOUNTS[1:].astype(str)], "number", None),
        ([f"{amount % 40 * 999:05}" for amount in AMOUNTS], "category", None),
        (TIMES.strftime("%H:%M"), "number", None),
        (["<0.5", *(AMOUNTS[1:] / 100).astype(str)], "number with notes", None),
        (
            [f"{amount} kg" if amount % 3 else f"see order {amount}" for amount in AMOUNTS],
            "number with notes",
            "only a note",
        ),
        ([f"{amount % 2 * 24 + 36} months" for amount in AMOUNTS], "category", None),
        (["".join(GENERATOR.choice(list("我们今天这个商品快递满意"), 12)) for _ in AMOUNTS], "text", None),
        (pd.Categorical(AMOUNTS % 5), "category", None),
    ],
)
def test_column_type_tolerates_placeholders_and_respects_declared_types(column, role, warning):
    frame = pd.DataFrame({"x": column, "y": [np.nan, *TARGET[1:]] if role == "category" else TARGET})
    frame.to_parquet("table.parquet")
    for dataset in map(make_dataset, (frame, "table.parquet")):
        assert dataset.schema.get_roles() == {"x": role}
        assert [warning in each for each in find_warnings(dataset) if "'x' holds" in each] == [True] * bool(warning)


def test_rare_level_variants_are_merged_and_frequent_ones_are_not():
    clean = np.array(["male", "female", "aB", "Ab"], object)[np.arange(ROW_COUNT) % 4]
    dataset = prepare_column(["Male", "female.", *clean[2:]])
    assert (
        len(set(zip(clean, dataset.rows.table.codes[:, 0], strict=True))) == len(dataset.schema.columns[0].levels) == 4
    )


def test_annotated_number_keeps_its_value_and_note():
    schema = prepare_column(["<0.5", "pending", *(AMOUNTS[2:] / 100).astype(str)]).schema
    rows = pd.DataFrame({"x": ["< 0.5", "0.5", "Pending", "lost", "NA"], "z": 0})
    expected = [[0.5, 1, 0, 0], [0.5, 0, 0, 0], [np.nan, 0, 1, 0], [np.nan, 0, 0, 1], [np.nan, 0, 0, 0]]
    np.testing.assert_equal(encode_rows(schema, rows)[:, :4], expected)


def test_file_decimal_mark_applies_to_all_columns_and_the_target():
    clean = pd.DataFrame({"x": TARGET.round(2), "price": AMOUNTS // 10, "y": AMOUNTS[::-1] // 10})
    grouped = {name: [f"{amount:,} €".replace(",", ".") for amount in clean[name]] for name in ("price", "y")}
    clean.assign(**grouped).to_csv("table.csv", sep=";", decimal=",", index=False)
    expected = make_dataset(clean)
    assert make_dataset("table.csv").compute_fingerprint() == expected.compute_fingerprint()
    np.testing.assert_equal(encode_rows(expected.schema, "table.csv"), expected.rows.table.numbers)


def test_categorical_target_is_classification_unless_the_metric_is_for_regression():
    frame = pd.DataFrame({"x": TARGET, "y": pd.Categorical(AMOUNTS % 30)})
    assert [make_dataset(frame, metric=metric).task.kind for metric in (None, "mae")] == ["multiclass", "regression"]


def test_target_placeholder_is_missing_and_a_bound_is_rejected():
    frame = pd.DataFrame({"x": TARGET, "y": ["***", *AMOUNTS[1:].astype(str)]})
    assert (
        inspect_table(frame.assign(x=frame["y"][::-1].to_numpy(), z=frame["y"]), {"target": "y"})["dropped_rows"] == 1
    )
    with pytest.raises(InputError, match="'<5'"):
        make_dataset(frame.replace("***", "<5"))


@pytest.mark.parametrize(
    "column",
    [
        np.where(AMOUNTS % 2, 4_100_000_000, 5_200_000_000) + AMOUNTS % 20,
        np.where(AMOUNTS % 20, 1_700_000_000 + AMOUNTS % 3000, 0),
        np.where(AMOUNTS % 9, 1e9 + AMOUNTS % 50 / 8, -1e15),
        2**60 + AMOUNTS % 20,
        (2**60 + AMOUNTS % 20).astype(str),
    ],
)
def test_sentinels_and_distant_clusters_preserve_float32_precision(column):
    dataset = prepare_column(column)
    schema = Schema.from_json(json.loads(json.dumps(dataset.schema.to_json())))
    _, features = next(schema.iterate_features(dataset.rows.table))
    assert len(np.unique(features)) == len(np.unique(column))
    if schema.columns[0].role == "number":
        assert (np.diff(features[np.argsort(column), 0]) >= 0).all()
        small_batch = encode_small_batch(schema, pd.DataFrame({"x": column[:5], "z": 0}))
        np.testing.assert_equal(small_batch.numbers[:, 0], features[:5, 0])


def test_row_parsing_is_independent_of_other_rows():
    dates = prepare_column(TIMES.strftime("%d/%m/%Y")).schema
    with pytest.raises(InputError, match=r"day first, as in training.*12/25/2021"):
        encode_rows(dates, pd.DataFrame({"x": ["01/12/2021", "12/25/2021"], "z": 0}))
    numbers = prepare_column([f"{amount / 100:,.2f}" for amount in AMOUNTS]).schema
    with pytest.raises(InputError, match=r"'1,200'"):
        encode_rows(numbers, pd.DataFrame({"x": ["1,200", "3,5"], "z": 0}))


FORMATS_BY_COLUMN = {
    "amount": [
        AMOUNTS / 100,
        *([pattern.format(amount / 100) for amount in AMOUNTS] for pattern in ("${:,.2f}", "{:.2f} ₹")),
    ],
    "day": [
        TIMES.normalize(),
        *(TIMES.strftime(layout) for layout in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y")),
    ],
    "time": [TIMES, TIMES.tz_localize("UTC"), TIMES.strftime("%m/%d/%Y %I:%M %p")],
    "clock": [TIMES.time, TIMES.strftime("%I:%M %p")],
    "flag": [AMOUNTS % 2 == 0, np.where(AMOUNTS % 2, "TRUE", "FALSE")],
    "grade": [
        np.array(["a", "b", "NA", "None"])[AMOUNTS % 4],
        pd.Categorical(AMOUNTS % 7),
        [f"{each % 9:03}" for each in AMOUNTS],
    ],
    "weight": [[f"{amount % 97} kg" if amount % 5 else "n/a" if amount % 3 else "not weighed" for amount in AMOUNTS]],
    "review": [[f"item {amount % 7} is fine, {amount}" if amount % 9 else "NA" for amount in AMOUNTS]],
}


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(
    st.fixed_dictionaries({name: st.integers(0, len(each) - 1) for name, each in FORMATS_BY_COLUMN.items()}),
    st.lists(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=20),
    st.booleans(),
)
def test_row_encoding_is_independent_of_source_format_and_batch(choices, rows, trains_on_csv):
    frame = pd.DataFrame({name: FORMATS_BY_COLUMN[name][index] for name, index in choices.items()}).assign(y=TARGET)
    frame.to_csv("all.csv", index=False)
    dataset = make_dataset("all.csv" if trains_on_csv else frame, split="random")
    assert dataset.schema.get_roles().keys() == FORMATS_BY_COLUMN.keys()
    batch, table = frame.iloc[rows], dataset.rows.table.take(np.array(rows))
    batch.to_csv("batch.csv", index=False)
    batch.to_parquet("batch.parquet")
    batch.to_json("batch.jsonl", orient="records", lines=True, date_format="iso")
    records = json.loads(batch.to_json(orient="records", date_format="iso"))
    expected = np.concatenate([table.numbers, table.codes], 1)
    for data in (batch, "batch.csv", "batch.parquet", "batch.jsonl", records, pd.read_csv(io.StringIO(batch.to_csv()))):
        np.testing.assert_equal(encode_rows(dataset.schema, data), expected)
    for data in (batch.iloc[0], records[0]):
        np.testing.assert_equal(encode_rows(dataset.schema, data), expected[:1])


def test_inspect_reports_column_statistics_and_time_windows():
    days = pd.date_range("2024-01-01", periods=100)
    pd.DataFrame({"day": days, "x": ["NA", "$7", "$9", "$9"] * 25, "y": TARGET[:100]}).to_csv("table.csv", index=False)
    description = inspect_table("table.csv", {"time_column": "day"})
    assert description["column_statistics"]["x"] == {"null_fraction": 0.25, "distinct_count": 2, "min": 7, "max": 9}
    assert description["column_statistics"]["day"]["max"] == "2024-04-09"
    assert description["windows"][-1] == {"start": "2024-03-26", "end": "2024-04-09", "row_count": 15}
