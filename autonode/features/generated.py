"""Generated features: arithmetic on pairs of columns, and target statistics of keys made of several columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autonode.data.table import Table
from autonode.support.jit import jit_kernel
from autonode.support.serialization import Serializer

Array = np.ndarray
OPERATORS = ("add", "subtract", "multiply", "divide")
HASH_MODULUS = 2**31 - 1
MAX_MAGNITUDE = 1e30  # a larger result, such as that of a division by zero, is missing
_BLOCK_ROW_COUNT = 512


@dataclass(frozen=True)
class GeneratedFeatures:
    """The recipes that one fit's training rows selected. They append numbers to a `Table`.

    A key is a set of components. A component is one column's code: a category's own, or a number's bin. The key's
    hash is the sum of each code times its component's multiplier, modulo `HASH_MODULUS`, so no row's values are stored.
    """

    # (expression_count, 3): an index of `OPERATORS`, and two operands. Expression i is number `numeric_count + i`.
    expressions: Array
    component_columns: Array  # (component_count,): a number's index, or the complement of a category's
    edge_offsets: Array  # (component_count + 1,) into `edges`
    edges: Array  # float32. A number's code is 0 if it is missing, and else one more than the count of edges below it.
    multipliers: Array  # (component_count,) int64
    key_offsets: Array  # (key_count + 1,) into `key_components`
    key_components: Array
    entry_offsets: Array  # (key_count + 1,) into `hashes` and `statistics`
    hashes: Array  # int32, ascending within each key
    # (entry_count, statistic_count) float16: centered target means, then any log frequency. An unseen hash gets zeros.
    statistics: Array

    @property
    def key_count(self) -> int:
        return len(self.key_offsets) - 1

    @property
    def width(self) -> int:
        return len(self.expressions) + self.key_count * self.statistics.shape[1]

    def transform(self, table: Table) -> Table:
        """Return `table` with the expressions and then the keys' statistics after its own numbers."""
        numbers = np.zeros((len(table), table.numbers.shape[1] + self.width), np.float32)
        numbers[:, : table.numbers.shape[1]] = table.numbers
        codes = np.require(table.codes, requirements=["C", "W"])
        components = (self.component_columns, self.edge_offsets, self.edges, self.multipliers)
        keys = (self.key_offsets, self.key_components, self.entry_offsets, self.hashes, *self._index)
        _fill_features(numbers, codes, self.expressions, *components, *keys)
        return Table(numbers, table.codes, table.cardinalities, table.texts)

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """The first entry of each hash bucket, and the statistics as float32. A key has a bucket for each entry."""
        counts = np.diff(self.entry_offsets)
        buckets = np.repeat(self.entry_offsets[:-1], counts) + (self.hashes * np.repeat(counts, counts) >> 31)
        first_entries = np.append(0, np.bincount(buckets, minlength=len(buckets)).cumsum()).astype(np.int32)
        return first_entries, self.statistics.astype(np.float32)

    def to_arrays(self) -> dict[str, Array]:
        return _SERIALIZER.serialize(self)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "GeneratedFeatures":
        return _SERIALIZER.deserialize(arrays)


_SERIALIZER = Serializer(
    GeneratedFeatures,
    *("expressions", "component_columns", "edge_offsets", "edges", "multipliers"),
    *("key_offsets", "key_components", "entry_offsets", "hashes", "statistics"),
)


@jit_kernel(error_model="numpy")
def apply_operator(operator: int, left: np.float32, right: np.float32) -> np.float32:
    if operator < 2:
        result = left + right if operator == 0 else left - right
    else:
        result = left * right if operator == 2 else left / right
    return result if abs(result) < np.float32(MAX_MAGNITUDE) else np.float32(np.nan)


@jit_kernel(error_model="numpy")
def _fill_features(
    numbers: Array, codes: Array, expressions: Array, component_columns: Array, edge_offsets: Array, edges: Array,
    multipliers: Array, key_offsets: Array, key_components: Array, entry_offsets: Array, hashes: Array,
    first_entries: Array, statistics: Array,
) -> None:  # fmt: skip
    """Fill the last columns of `numbers`, shape (row_count, numeric_count + width)."""
    key_count, statistic_count = len(key_offsets) - 1, statistics.shape[1]
    key_start = numbers.shape[1] - key_count * statistic_count
    terms = np.empty((len(component_columns), _BLOCK_ROW_COUNT), np.int64)
    values, positions = np.empty(_BLOCK_ROW_COUNT, np.float32), np.empty(_BLOCK_ROW_COUNT, np.uintp)
    steps = np.zeros(2, np.uintp)
    for start in range(0, len(numbers), _BLOCK_ROW_COUNT):  # so that one key's entries stay in the cache
        rows = range(start, min(start + _BLOCK_ROW_COUNT, len(numbers)))
        for index in range(len(expressions)):
            operator, left, right = expressions[index, 0], expressions[index, 1], expressions[index, 2]
            for row in rows:
                result = apply_operator(operator, numbers[row, left], numbers[row, right])
                numbers[row, key_start - len(expressions) + index] = result
        for index in range(len(component_columns)):
            column, first_edge = component_columns[index], edge_offsets[index]
            if column < 0:
                for row in rows:
                    terms[index, row - start] = multipliers[index] * codes[row, ~column]
                continue
            for row in rows:
                values[row - start], positions[row - start] = numbers[row, column], first_edge
            # The rows' binary searches advance together and without branches, so none waits for its own loads.
            count = edge_offsets[index + 1] - first_edge
            while count:
                steps[1], count = (count + 1) >> 1, count >> 1
                for row in range(len(rows)):
                    positions[row] += steps[np.uintp(edges[positions[row] + steps[1] - np.uintp(1)] < values[row])]
            for row in range(len(rows)):
                code = 1 + np.int64(positions[row]) - first_edge
                terms[index, row] = multipliers[index] * code * (values[row] == values[row])
        for key in range(key_count):
            for row in rows:
                total = 0
                for index in range(key_offsets[key], key_offsets[key + 1]):
                    total += terms[key_components[index], row - start]
                row_hash = total % HASH_MODULUS
                bucket = entry_offsets[key] + (row_hash * (entry_offsets[key + 1] - entry_offsets[key]) >> 31)
                for entry in range(first_entries[bucket], first_entries[bucket + 1]):
                    for index in range(statistic_count if hashes[entry] == row_hash else 0):
                        numbers[row, key_start + key * statistic_count + index] = statistics[entry, index]
