from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables import SHARED_DATA, make_dataset, make_frame

from autonode.data.sources import open_source
from autonode.errors import InputError
from autonode.pipeline.inspection import inspect_table
from autonode.support.uris import redact_credentials

FRAME = make_frame("multiclass", 200)


def matches_reference(data):
    expected, actual = make_dataset(FRAME), make_dataset(data)
    return actual.compute_fingerprint() == expected.compute_fingerprint() and actual.task == expected.task


def test_every_source_type_gives_the_same_dataset():
    Path("parts").mkdir()
    FRAME.to_parquet("whole.parquet")
    FRAME[:120].to_parquet("parts/0.parquet")
    FRAME[120:].to_parquet("parts/1.parquet", index=False)
    Path("parts/_SUCCESS").touch()
    in_memory = [
        pa.Table.from_pandas(FRAME),
        pl.from_pandas(FRAME),
        FRAME.convert_dtypes(),
        FRAME.astype({"shop": "category"}),
    ]
    for data in [
        "whole.parquet",
        Path("parts"),
        "parts/*.parquet",
        Path("whole.parquet").absolute().as_uri(),
        *in_memory,
    ]:
        assert matches_reference(data)


@pytest.mark.parametrize(
    ("options", "prefix", "suffix"),
    [
        ({}, "", ""),
        ({"sep": ";", "decimal": ","}, "", ""),
        ({"sep": "\t", "lineterminator": "\r\n"}, "\ufeff", ""),
        ({}, "Sales export\n\n", "\n\n"),
        ({}, "Sales export,,,,,\n,,,,,\n", ",,,,,\n,,,,,\n"),
    ],
)
def test_csv_dialects_give_the_same_dataset(options, prefix, suffix):
    Path("table.csv").write_bytes((prefix + FRAME.to_csv(index=False, **options) + suffix).encode())
    assert matches_reference("table.csv")


def test_csv_with_a_short_row_is_rejected():
    Path("table.csv").write_text(
        FRAME[:50].to_csv(index=False) + "1,2\n" + FRAME[50:].to_csv(index=False, header=False)
    )
    with pytest.raises(InputError, match="different number of fields"):
        make_dataset("table.csv")


def test_hive_partitions_become_a_column():
    FRAME.assign(region=np.tile(["north", "south"], 100)).to_parquet("parts", partition_cols=["region"])
    dataset = make_dataset("parts")
    assert (dataset.schema.get_roles()["region"], dataset.task.target) == ("category", "y")


def test_partition_column_is_not_chosen_as_the_target():
    FRAME.rename(columns={"y": "price"}).assign(day=np.tile([1, 2], 100)).to_parquet("parts", partition_cols=["day"])
    assert make_dataset("parts").task.target == "price"


def test_column_present_only_in_later_files_is_kept():
    Path("parts").mkdir()
    FRAME[:100].drop(columns="size").to_parquet("parts/0.parquet")
    FRAME[100:].to_parquet("parts/1.parquet")
    assert "size" in make_dataset("parts").schema.get_roles()


def test_stored_index_is_neither_the_target_nor_a_feature():
    FRAME.rename(columns={"y": "price"}).sample(frac=1, random_state=0).to_parquet("table.parquet")
    dataset = make_dataset("table.parquet")
    assert dataset.task.target == "price"
    assert dataset.schema.dropped_columns == {"__index_level_0__": "it is a stored pandas index"}


def test_special_characters_in_column_names_are_preserved():
    names = ["a.b", "a[0]", "a<0", ' größe"; DROP', "", "y"]
    FRAME.set_axis(names, axis=1).to_parquet("table.parquet")
    assert matches_reference("table.parquet")
    assert list(make_dataset("table.parquet").schema.get_roles()) == names[:-1]


def test_duplicate_column_names_are_rejected():
    with pytest.raises(InputError, match="more than one column named 'a'"):
        open_source(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_corrupt_file_error_names_the_file():
    pq.write_table(pa.Table.from_pandas(FRAME), "table.parquet")
    content = Path("table.parquet").read_bytes()
    Path("table.parquet").write_bytes(content[:4] + b"\xff" * 300 + content[304:])
    with pytest.raises(InputError, match=r"Cannot read table\.parquet"):
        make_dataset("table.parquet")


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("postgresql://me:p@ss@db/runs", "postgresql://db/runs"),
        ("s3://key:se/cret@bucket/t.parquet", "s3://bucket/t.parquet"),
        ("https://host/x?region=eu&access_token=abc", "https://host/x?region=eu&access_token=***"),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
    ],
)
def test_credentials_are_redacted(uri, expected):
    assert redact_credentials(uri) == expected


@pytest.mark.parametrize("path", sorted(SHARED_DATA.glob("parquet-testing/*.parquet")), ids=lambda path: path.stem)
def test_apache_sample_files_can_be_inspected(path):
    description = inspect_table(path, {})
    assert description["rows"] + description.get("dropped_rows", 0) == pq.read_metadata(path).num_rows
    assert description["columns"] or description["set_aside"]


def test_azure_container_is_not_redacted():
    uri = "abfss://sales@account.dfs.core.windows.net/rows.parquet"
    assert redact_credentials(uri) == uri
    assert redact_credentials("abfs://account:secret@host/sales") == "abfs://host/sales"
