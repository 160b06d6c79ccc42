"""Constants and helpers common to the inference of all column types."""

import numpy as np
import pyarrow as pa

SAMPLE_ROW_COUNT = 50_000
MAX_LOW_CARDINALITY = 32


class UnusableColumnError(Exception):
    """The column cannot be a feature. The message is the reason for dropping it."""


def count_values(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct non-null values and their counts, in descending order of count."""
    counted = pa.RecordBatch.from_struct_array(text.drop_null().value_counts())
    counted = counted.sort_by([("counts", "descending"), ("values", "ascending")])
    return counted["values"], counted["counts"].to_numpy()
