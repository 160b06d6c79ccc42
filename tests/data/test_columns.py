import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from tables import make_dataset

from autonode.data.schema import Schema
from autonode.data.table import MISSING, UNKNOWN
from autonode.data.type_inference.dispatch import infer_schema
from autonode.errors import InputError

NAN = np.nan


def infer_column_schema(column, name="x"):
    table = pa.table({name: column, "other": np.arange(len(column)) % 2})
    schema = infer_schema(table, np.zeros(len(column)))
    return Schema.from_json(json.loads(json.dumps(Schema(schema.columns[:-1], schema.dropped_columns).to_json())))


def encode_numbers(training_values, input_values=None):
    return (
        infer_column_schema(training_values)
        .encode(pa.table({"x": training_values if input_values is None else input_values}))
        .numbers
    )


def encode_codes(training_values, input_values):
    return infer_column_schema(training_values).encode(pa.table({"x": input_values})).codes[:, 0].tolist()


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1, None, 3], pa.uint64()), [1, NAN, 3]),
        (pa.array(np.float16([0.5, NAN, 3])), [0.5, NAN, 3]),
        ([decimal.Decimal("1.25"), None, decimal.Decimal("-3")], [1.25, NAN, -3]),
        ([True, None, False], [1, NAN, 0]),
        ([datetime.timedelta(minutes=1), None, datetime.timedelta(0)], [60, NAN, 0]),
        ([datetime.time(1), None, datetime.time(0, 1)], [3600, NAN, 60]),
        ([" 1.5", "", "N/A", "2e3"], [1.5, NAN, NAN, 2000]),
        (["$1,234.50", "(7.25)", "12"], [1234.5, -7.25, 12]),
        (["1.234,5", "0,25", "1.000"], [1234.5, 0.25, 1000]),
        (["1 234 567", "15%", "\u22123"], [1234567, 15, -3]),
        (["12.5-", "\uff13", "1\u00a0000"], [-12.5, 3, 1000]),
        ([np.inf, -np.inf, 1, 2], [1e30, -1e30, 1, 2]),
    ],
)
def test_numbers_are_parsed_from_any_type(column, expected):
    np.testing.assert_allclose(encode_numbers(column)[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("column", [1.7e15 + np.arange(5), 1e300 * np.arange(5), 1e-200 * np.arange(5)])
def test_extreme_numbers_stay_distinct(column):
    assert (np.diff(encode_numbers(column)[:, 0]) > 0).all()


def test_placeholders_among_numbers_are_missing():
    column = [*map(str, np.arange(60) / 4), "unknown"]
    assert np.isnan(encode_numbers(column)[:, 0]).tolist() == [False] * 60 + [True]
    with pytest.raises(InputError, match="'x' should hold numbers, but has 'seven'"):
        encode_numbers(column, ["seven"])


@pytest.mark.parametrize(
    ("column", "cause"),
    [(["1,234", "999", "5,678"], "thousands or decimals"), (["01/02/2024", "03/04/2024"], "day or the month")],
)
def test_ambiguous_text_is_rejected(column, cause):
    with pytest.raises(InputError, match=f"'x' has.*{cause}"):
        infer_column_schema(column)


def test_ambiguous_value_uses_the_training_format():
    assert encode_numbers(["1,5", "2,25"], ["1,234"])[0, 0] == pytest.approx(1.234)
    assert encode_numbers(["1,5", "2,25"], ["1.5"])[0, 0] == 1.5
    assert encode_numbers(["25/12/2024", "01/01/2024"], ["02/03/2024"])[0, 1:3].tolist() == [62, 2]


def test_missing_code_differs_from_nan_text_and_unseen_levels():
    assert encode_codes(["a", "a", "b", None, "nan"], ["b", "a", "nan", None, "", "c"]) == [
        3,
        2,
        4,
        MISSING,
        MISSING,
        UNKNOWN,
    ]


def test_levels_are_unicode_normalized():
    assert encode_codes(["Z\u00fcrich", "Zu\u0308rich", "Oslo"], ["Zu\u0308rich", " Z\u00fcrich", "Oslo"]) == [2, 2, 3]


def test_category_codes_are_independent_of_input_type():
    training_values = ["007", "007", "012"]
    assert (
        encode_codes(training_values, [7, 12])
        == encode_codes(training_values, [7.0, 12.0])
        == encode_codes(training_values, [b"007", b"012"])
        == [2, 3]
    )
    assert (
        encode_codes(training_values, [NAN, NAN])
        == encode_codes(training_values, pa.nulls(2))
        == encode_codes(training_values, ["NA", "null"])
        == [MISSING] * 2
    )
    assert encode_codes(["012345678901", "5"], [12345678901.0, NAN]) == [2, MISSING]


def test_calendar_features_are_independent_of_timezone_and_type():
    zoned = pd.Series(pd.to_datetime(["2024-03-31 23:30", "2024-01-01 08:00"])).dt.tz_localize("Asia/Tokyo")
    expected = encode_numbers(zoned)
    assert expected[0, 1:].tolist() == [91, 31, 6, 23.5]
    for input_values in (
        zoned.dt.tz_convert("UTC"),
        zoned.astype(str),
        zoned.dt.tz_localize(None),
        zoned.dt.as_unit("s"),
    ):
        np.testing.assert_array_equal(encode_numbers(zoned, input_values), expected)


@pytest.mark.parametrize("layout", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d"])
def test_text_dates_are_parsed(layout):
    dates = [datetime.date(2024, 2, 3), datetime.date(2023, 12, 25)]
    np.testing.assert_array_equal(
        encode_numbers([*(date.strftime(layout) for date in dates), ""]), encode_numbers([*dates, None])
    )


def test_structs_are_flattened_and_accepted_as_flat_columns():
    schema = infer_column_schema([{"a": 1, "b": {"c": "u"}}, None, {"a": 3, "b": {"c": "v"}}])
    assert schema.get_roles() == {"x.a": "number", "x.b.c": "category"}
    flat = schema.encode(pa.table({"x.b.c": ["v"], "x.a": [3]}))
    assert (flat.numbers.tolist(), flat.codes.tolist()) == ([[3]], [[3]])


def test_fixed_length_lists_become_features():
    column = [[1.0, 2.0], None, [3.0, None]]
    np.testing.assert_array_equal(encode_numbers(column), [[1, 2], [NAN, NAN], [3, NAN]])
    with pytest.raises(InputError, match="lists of 2 numbers"):
        encode_numbers(column, [[1.0]])


def test_free_text_has_word_and_bigram_features():
    column = [f"Order {index} was {'not good' if index % 2 else 'GOOD'}!" for index in range(50)]
    terms = infer_column_schema(column).columns[0].terms
    assert encode_numbers(column)[:4, 1 + terms.index("not good")].tolist() == [0, 1, 0, 1]
    assert encode_numbers(column)[:, 1 + terms.index("good")].all()


@pytest.mark.parametrize(
    ("name", "column", "reason"),
    [
        ("x", [7] * 40, "constant"),
        ("x", ["a"] * 40, "constant"),
        ("x", [None] * 40, "empty"),
        ("x", list(range(40)), "row id"),
        ("CustomerId", [index * 7 % 40 for index in range(40)], "row id"),
        ("x", [f"k{index}" for index in range(40)], "row id"),
        ("x", [[1], [1, 2]] * 20, "one length"),
    ],
)
def test_unusable_columns_are_dropped_with_a_reason(name, column, reason):
    assert reason in infer_column_schema(column, name).dropped_columns[name]


def test_nominal_integers_are_also_categorical():
    generator = np.random.default_rng(0)
    code, amount = generator.integers(300, size=(2, 4000))
    y = generator.normal(size=300)[code] + amount / 100 + generator.normal(size=4000)
    roles = make_dataset(pd.DataFrame({"code": code, "amount": amount, "y": y})).schema.get_roles()
    assert roles == {"code": "number and category", "amount": "number"}
