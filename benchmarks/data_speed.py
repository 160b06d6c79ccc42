"""Measure the time and memory of preparing a Parquet file, relative to a pyarrow read: `python data_speed.py`.

With the argument `commands`, it runs a search and a prediction on the largest table instead.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SHAPES = [(1_000_000, 50), (10_000_000, 50), (20_000, 2000)]
ROW_GROUP_SIZE = 1_000_000


def make_row_group(row_count: int, column_count: int, seed: int) -> pa.Table:
    """Return a table whose features are 80% floats, 10% integers and 10% categories."""
    generator, levels = np.random.default_rng(seed), pa.array([f"level {index}" for index in range(500)])

    def make_column(index: int) -> pa.Array:
        if index % 10 < 8:
            return pa.array(generator.normal(size=row_count))
        integers = pa.array(generator.integers(500, size=row_count))
        return integers if index % 10 == 8 else levels.take(integers)

    table = {f"x{index}": make_column(index) for index in range(column_count)}
    signal = np.asarray(table["x0"]) * np.asarray(table["x1"]) + np.asarray(table["x2"])
    return pa.table(table | {"y": signal > generator.logistic(size=row_count)})


def measure_preparation(path: str) -> None:
    from autonode.data.checks import find_warnings
    from autonode.data.dataset import prepare_dataset
    from autonode.data.options import DataOptions
    from autonode.data.sources import open_source

    baseline_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_time = time.perf_counter()
    find_warnings(prepare_dataset(open_source(path), DataOptions(), 600, 0))
    prepare_seconds = time.perf_counter() - start_time
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_kilobytes
    start_time = time.perf_counter()
    table = pq.read_table(path)
    read_seconds = time.perf_counter() - start_time
    row_count, column_count = table.num_rows, table.num_columns - 1
    print(
        f"| {row_count:,} × {column_count:,} | {read_seconds:.2f} s "
        f"| {prepare_seconds:.2f} s ({prepare_seconds / read_seconds:.1f}×) "
        f"| {peak_kilobytes / 1e3:,.0f} MB ({peak_kilobytes * 1e3 / (4 * row_count * column_count):.1f}×) |"
    )


def run_commands() -> None:
    """Print each command's duration and the peak memory of its own process, including libraries."""
    script = (
        "import resource, sys; from autonode.cli import main; assert not main(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000)"
    )
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, __file__, f"{directory}/table.parquet", *map(str, max(SHAPES))], check=True)
        for command in ("search table.parquet --time 90 --out run", "predict run table.parquet --out out.parquet"):
            start_time = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-c", script, *command.split()], cwd=directory, text=True)
            print(
                f"{output}MB at the peak of `{command}`, which took {time.perf_counter() - start_time:.0f} s",
                flush=True,
            )


def write_parquet(path: str, row_count: int, column_count: int) -> None:
    with pq.ParquetWriter(path, make_row_group(1, column_count, 0).schema) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            writer.write_table(make_row_group(min(ROW_GROUP_SIZE, row_count - start), column_count, start))


def main() -> None:
    print(
        "| Rows × columns | pyarrow's read | Preparing | Peak memory (× the float32 table) |\n|---|---|---|---|",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "table.parquet"))
        for row_count, column_count in SHAPES:  # in separate processes, because `ru_maxrss` is never reset
            subprocess.run([sys.executable, __file__, path, str(row_count), str(column_count)], check=True)
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [path, row_count, column_count]:
            write_parquet(path, int(row_count), int(column_count))
        case ["commands"]:
            run_commands()
        case [path]:
            measure_preparation(path)
        case _:
            main()
