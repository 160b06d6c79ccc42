"""Any table either trains and predicts, or is rejected with a message."""

import datetime

import numpy as np
import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tables import fit_model

from autonode.errors import InputError
from autonode.families.registry import FAMILIES
from autonode.pipeline.inspection import inspect_table

DATETIMES = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
TYPED_STRATEGIES = [
    (pa.int8(), st.integers(-3, 3)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float64(), st.floats()),
    (pa.float32(), st.floats(width=32)),
    (pa.decimal128(20, 3), st.decimals(-1e9, 1e9, places=3)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text(max_size=8)),
    (pa.string(), st.text("0123456789.,-+e/: $", max_size=10)),
    (pa.string_view(), st.sampled_from(["a", "b", "nan", " ", "1"])),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("abc")),
    (pa.binary(), st.binary(max_size=4)),
    (pa.date32(), st.dates()),
    (pa.timestamp("us", "Europe/Paris"), DATETIMES),
    (pa.string(), DATETIMES.map(str)),
    (pa.duration("s"), st.integers(-(10**9), 10**9)),
    (pa.list_(pa.float32(), 2), st.lists(st.floats(width=32), min_size=2, max_size=2)),
    (pa.list_(pa.string()), st.lists(st.just("a"), max_size=2)),
    (
        pa.struct({"a": pa.int8(), "b": pa.string()}),
        st.fixed_dictionaries({"a": st.integers(0, 9), "b": st.text("xy")}),
    ),
    (pa.map_(pa.string(), pa.int8()), st.just([("k", 1)])),
    (pa.null(), st.none()),
]


@st.composite
def draw_table(draw):
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    row_count = draw(st.sampled_from([60, 25, 11, 3]))
    columns = {}
    for name in [*draw(st.lists(st.text("a.[ö ", max_size=3), min_size=1, max_size=4, unique=True)), "y"]:
        data_type, strategy = draw(st.sampled_from(TYPED_STRATEGIES[:12] if name == "y" else TYPED_STRATEGIES))
        pool = [*draw(st.lists(strategy, min_size=2, max_size=8)), None]
        columns[name] = pa.array([pool[index] for index in generator.integers(len(pool), size=row_count)], data_type)
    return pa.table(columns)


@given(draw_table(), st.sampled_from(list(FAMILIES)))
@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
def test_any_table_trains_and_predicts_or_is_rejected(table, family):
    try:
        inspect_table(table, {})
        model = fit_model(table, family)
    except InputError as error:
        assert len(str(error)) > 20
        return
    batch_predictions = pa.concat_tables(model.predict_batches(table)).to_pandas()
    row_predictions = next(model.predict_batches(table[-1:])).to_pandas()
    assert len(batch_predictions) == len(table)
    assert batch_predictions.notna().all(axis=None)
    tolerance = 1e-4 * model.task.scale
    np.testing.assert_allclose(row_predictions.iloc[0, -1], batch_predictions.iloc[-1, -1], rtol=1e-4, atol=tolerance)
