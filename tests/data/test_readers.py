"""Every file format, writer library and data frame type gives the same rows as the reference table."""

import bz2
import datetime
import gzip
import subprocess
import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from deltalake import write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import make_dataset, make_frame

from autonode.data.sources import open_source
from autonode.errors import InputError

FRAME = make_frame("multiclass", 120).round(6).replace({"colour": {"red": "Zürich €"}})
CSV = FRAME.to_csv(index=False)
PARTITIONED = pd.DataFrame({"x": range(6), "code": ["00501", "02134", "a/b c"] * 2, "year": [2023] * 3 + [2024] * 3})


def read_columns(data):
    source = open_source(data)
    return source.read(source.columns).to_pydict()


def read_csv_text(text):
    Path("table.csv").write_bytes(text.encode())
    return read_columns("table.csv")


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("export/table.csv", CSV)
        archive.writestr("__MACOSX/export/._table.csv", b"\0\5")


def write_csv_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    (path / "part-2.csv").touch()
    FRAME[:50].to_csv(path / "part-0.csv", index=False)
    FRAME.iloc[50:, ::-1].to_csv(path / "part-1.csv", index=False)


def write_workbook(path):
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame([["Exported on Monday"]]).to_excel(workbook, sheet_name="notes", index=False, header=False)
        pd.DataFrame([["Sales"]]).to_excel(workbook, sheet_name="rows", index=False, header=False)
        FRAME.to_excel(workbook, sheet_name="rows", index=False, startrow=2, startcol=1)


def write_overwritten_delta(path):
    write_deltalake(path, FRAME[:30])
    write_deltalake(path, FRAME, mode="overwrite")


WRITERS = {
    "ansi.csv": lambda path: FRAME.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "unicode.txt": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "mixed.CSV": lambda path: path.write_bytes(CSV.replace("\n", "\r\n", 30).replace("0\n", "0\r", 9).encode()),
    "hint.csv": lambda path: path.write_bytes(b"sep=|\n" + FRAME.to_csv(index=False, sep="|").encode()),
    "joined.csv": lambda path: path.write_bytes(
        b"".join(FRAME[rows].to_csv(index=False).encode("utf-8-sig") for rows in (slice(9), slice(9, None)))
    ),
    "table.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "table.csv.bz2": lambda path: path.write_bytes(bz2.compress(CSV.encode())),
    "table.zip": write_zip,
    "parts.csv": write_csv_parts,
    "table.xlsx": write_workbook,
    "table.feather": FRAME.to_feather,
    "table.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "000000_0": FRAME.to_parquet,
    "delta": write_overwritten_delta,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_reference_dataset(name):
    WRITERS[name](Path(name))
    actual, expected = make_dataset(name), make_dataset(FRAME)
    assert (actual.compute_fingerprint(), actual.schema.get_roles(), actual.task) == (
        expected.compute_fingerprint(),
        expected.schema.get_roles(),
        expected.task,
    )


CELLS = st.text("ab1 ,;|\t\"'\\\r\né", max_size=6)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t"))
def test_pandas_csv_round_trips(rows, delimiter):
    frame = pd.DataFrame([("p", "q"), ("r", "s"), *rows], columns=["first", "second"])
    expected = {name: [cell or None for cell in column] for name, column in frame.items()}
    assert read_csv_text(frame.to_csv(index=False, sep=delimiter, lineterminator="\r\n")) == expected


def test_apostrophes_are_not_quotes_and_quoting_may_start_after_the_sample():
    titles = ["plain"] * 30_000
    titles[5], titles[50], titles[25_000] = "'Til Dawn", "Rollin'", "Initech, Inc."
    assert read_csv_text(pd.DataFrame({"title": titles, "x": 1}).to_csv(index=False))["title"] == titles


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,z\n1,2\n,\n\n3,4\n  \n", {"x": ["1", None, "3"], "z": ["2", None, "4"]}),
        ("x\n1\n\n3\n", {"x": ["1", None, "3"]}),
        (",x\n0,5\n1,6\n", {"Unnamed: 0": ["0", "1"], "x": ["5", "6"]}),
        ("x,z\n", {"x": [], "z": []}),
        ('x,z\n1,"a \\"b\\", c"\n', {"x": ["1"], "z": ['a "b", c']}),
        ("0,1\n0.5,0.25\n", {"0": ["0.5"], "1": ["0.25"]}),
        ("name,2019,2021\nPeru,1.5,2\n", {"name": ["Peru"], "2019": ["1.5"], "2021": ["2"]}),
        ("a, b;c\n1,5;2\n", {"a, b": ["1,5"], "c": ["2"]}),
    ],
)
def test_no_row_is_lost_added_or_shifted(text, expected):
    assert read_csv_text(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,z,y\n" + "1,2,3\n" * 20 + "1,2,3,4\n" * 900, r"Row 22 .* fields from the header: 4, not 3"),
        ("x,z\n" + "1,2\n" * 3 + "1,2,3,4,5\n" * 900, r"Row 5 .* fields from the header: 5, not 2"),
        ('x,z\n1,"open\n2,b\n3,c\n', "quote that is never closed"),
        ("0.25,1.5,no\n0.5,2.5,yes\n", "no header.*'0.25'"),
        ("39,Clerk,13\n50,Clerk,9\n", "no header.*'Clerk'"),
        ("\n\n", "is empty"),
    ],
)
def test_malformed_csv_is_rejected(text, cause):
    with pytest.raises(InputError, match=cause):
        read_csv_text(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_process_exits_after_a_partial_csv_read(encoding):
    Path("large.csv").write_text("x,z\n" + f"1,{'é' * 100}\n" * 300_000, encoding)
    script = (
        "from autonode.data.sources import open_source; "
        "rows = open_source('large.csv').iterate_batches(['x']); next(rows)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def write_as_spark(path, keys):
    options = ds.ParquetFileFormat().make_write_options(use_deprecated_int96_timestamps=True)
    layout = {"partitioning": keys or None, "partitioning_flavor": "hive" if keys else None, "file_options": options}
    table = pa.Table.from_pandas(PARTITIONED).replace_schema_metadata()
    ds.write_dataset(table, path, format="parquet", basename_template="part-{i}.c000.snappy.parquet", **layout)
    for marker in ("_SUCCESS", "._SUCCESS.crc", "_committed_1"):
        Path(path, marker).write_text("{}")


def write_with_duckdb(path, keys):
    layout = f"PARTITION_BY ({', '.join(keys)})" if keys else "PER_THREAD_OUTPUT"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("rows", pa.Table.from_pandas(PARTITIONED))
        connection.execute(f"COPY rows TO '{path}' (FORMAT parquet, {layout})")


@pytest.mark.parametrize("keys", [[], ["year", "code"]])
@pytest.mark.parametrize(
    "write",
    [
        write_as_spark,
        write_with_duckdb,
        lambda path, keys: pl.from_pandas(PARTITIONED).write_parquet(path, partition_by=keys or None),
        lambda path, keys: PARTITIONED.to_parquet(path, partition_cols=keys or None),
        lambda path, keys: write_deltalake(path, PARTITIONED, partition_by=keys or None),
    ],
    ids=["spark", "duckdb", "polars", "pandas", "delta"],
)
def test_partitioned_dataset_round_trips_from_each_library(write, keys):
    write("rows", keys)
    has_glob = Path("rows").is_dir() and not Path("rows/_delta_log").exists()
    for location in ["rows", *["rows/*", "rows/**/*.parquet", "rows/**"] * has_glob]:
        assert pd.DataFrame(read_columns(location)).sort_values("x").to_dict("list") == PARTITIONED.to_dict("list")


def test_partition_directory_adds_a_column_and_overwrites_none():
    (directory := Path("x=9/day=03")).mkdir(parents=True)
    for name, write in [("rows.csv", pd.DataFrame.to_csv), ("rows.parquet", pd.DataFrame.to_parquet)]:
        write(pd.DataFrame({"x": ["a"], "z": ["b"]}), directory / name, index=False)
        assert read_columns(directory / name) == {"x": ["a"], "z": ["b"], "day": ["03"]}


def test_file_schemas_are_unified_and_int96_does_not_overflow():
    Path("parts").mkdir()
    ends = [datetime.datetime(9999, 12, 31)]
    for index, names in enumerate([pa.array(["a"]), pa.array(["b"]).dictionary_encode(), pa.nulls(1)]):
        pq.write_table(
            pa.table({"name": names, "end": ends}), f"parts/{index}.parquet", use_deprecated_int96_timestamps=True
        )
    assert read_columns("parts") == {"name": ["a", "b", None], "end": ends * 3}


def test_no_data_file_is_silently_skipped():
    Path("parts").mkdir()
    for name in ("a.parquet", "b.parquet.gzip", "_old.parquet"):
        FRAME.to_parquet(f"parts/{name}")
    assert [len(read_columns(each)["y"]) for each in ("parts", "parts/*.parquet")] == [2 * len(FRAME)] * 2
    Path("parts/c.csv").write_text(CSV)
    with pytest.raises(InputError, match=r"several formats.*'c\.csv'"):
        open_source("parts")


def test_delta_files_are_not_read_as_plain_parquet(monkeypatch):
    write_overwritten_delta("table")
    with pytest.raises(InputError, match="part of the Delta table"):
        open_source("table/*.parquet")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"Delta table.*\[delta\]"):
        open_source("table")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.data", r"formats are .*CSV \(\.csv"),
        ("a.xlsx", "as Excel"),
        ("a.zip", "zip file"),
        ("a.jsonl", "as JSON Lines"),
    ],
)
def test_file_with_the_wrong_extension_is_rejected(name, cause):
    Path(name).write_text(CSV)
    with pytest.raises(InputError, match=cause):
        open_source(name)


def test_workbook_with_two_tables_is_rejected():
    with pd.ExcelWriter("book.xlsx") as workbook:
        for title in ("north", "south"):
            FRAME.to_excel(workbook, sheet_name=title)
    with pytest.raises(InputError, match=r"'north', 'south'"):
        open_source("book.xlsx")


def test_single_row_lazy_frame_and_sparse_matrix_are_accepted():
    row, expected = {"x": 1.5, "city": "Lima", "tags": [1, 2]}, {"x": [1.5], "city": ["Lima"], "tags": [[1, 2]]}
    assert [read_columns(data) for data in (row, pd.Series(row), pl.LazyFrame(expected))] == [expected] * 3
    assert read_columns(scipy.sparse.csr_array([[0, 2], [3, 0]])) == {"0": [0, 3], "1": [2, 0]}


LEVELS = np.arange(60) % 3
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(LEVELS * 40, "D")


@pytest.mark.parametrize(
    "column",
    [
        pd.cut(LEVELS, 3),
        pd.arrays.IntervalArray.from_arrays(LEVELS, LEVELS + 1),
        DAYS.to_period("M"),
        pd.Categorical(DAYS.to_period("M")),
        pd.Categorical(DAYS),
        pd.Categorical([1, "a", 2.5] * 20),
        DAYS.tz_localize("Asia/Tokyo"),
        DAYS - DAYS[0],
        pd.arrays.SparseArray(LEVELS),
        *(LEVELS.astype(dtype) for dtype in ("f2", "u8", "c16", "longdouble", ">i4")),
        pd.array(LEVELS, "Int8"),
        [Decimal(int(level)) / 4 for level in LEVELS],
        [2**70 * int(level) for level in LEVELS],
        *(
            pl.Series(LEVELS).cast(dtype)
            for dtype in (pl.Int128, pl.UInt128, pl.Float16, pl.Decimal(9, 2), pl.Date, pl.Time, pl.Duration)
        ),
        *(pl.Series(LEVELS.astype(str)).cast(dtype) for dtype in (pl.Categorical, pl.Enum(["0", "1", "2"]), pl.Binary)),
        pl.Series([Path(str(level)) for level in LEVELS], dtype=pl.Object),
        pl.Series(LEVELS[:, None]),
    ],
    ids=lambda column: str(getattr(column, "dtype", "objects"))[:20],
)
def test_every_dtype_preserves_distinct_values(column):
    frame = (pl if isinstance(column, pl.Series) else pd).DataFrame({"x": column, "y": LEVELS})
    table = make_dataset(frame).rows.table
    features = np.concatenate([table.numbers, table.codes], 1)
    assert len(np.unique(features, axis=0)) == 3
    np.testing.assert_array_equal(features[3:], features[:-3])
