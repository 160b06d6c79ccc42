"""Hash the keys of training rows, as `GeneratedFeatures` does for new rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autonode.data.table import Table
from autonode.features.generated import HASH_MODULUS

Array = np.ndarray


class Component(NamedTuple):
    column: int  # a number's index, or the complement of a category's
    bin_count: int  # 0 for a category


Key = frozenset[Component]


class KeyHasher:
    """Bin the columns of `table` on demand, and cache each component's term of the hash."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._terms: dict[Component, Array] = {}
        self._distinct_values: dict[int, tuple[Array, Array, Array]] = {}

    def create_key(self, columns: Iterable[int], bin_count: int) -> Key:
        return frozenset(
            Component(column, 0 if column < 0 else min(bin_count, len(self._get_distinct_values(column)[0])))
            for column in columns
        )

    def compute_edges(self, component: Component) -> Array:
        if component.column < 0:
            return np.empty(0, np.float32)
        values, _, counts = self._get_distinct_values(component.column)
        cuts = np.arange(len(values) - 1)
        if len(values) > component.bin_count:
            ranks = np.arange(1, component.bin_count) / component.bin_count * counts.sum()
            cuts = np.unique(counts.cumsum().searchsorted(ranks).clip(0, len(values) - 2))
        edges = values[cuts] / 2 + values[cuts + 1] / 2
        return edges[~np.isnan(edges)]

    def compute_hashes(self, key: Key) -> Array:
        """Return the hashes before the modulus, shape (row_count,)."""
        return sum(map(self._get_term, key), np.zeros(len(self._table), np.int64))

    def _get_term(self, component: Component) -> Array:
        if component not in self._terms:
            if component.column < 0:
                codes = self._table.codes[:, ~component.column].astype(np.int64)
            else:
                values, positions, _ = self._get_distinct_values(component.column)
                codes = np.where(np.isnan(values), 0, 1 + self.compute_edges(component).searchsorted(values))[positions]
            self._terms[component] = codes * get_multiplier(component)
        return self._terms[component]

    def _get_distinct_values(self, column: int) -> tuple[Array, Array, Array]:
        if column not in self._distinct_values:
            numbers = self._table.numbers[:, column]
            self._distinct_values[column] = np.unique(numbers, return_inverse=True, return_counts=True)
        return self._distinct_values[column]


def get_multiplier(component: Component) -> int:
    """Return a pseudorandom multiplier, which differs between columns."""
    return pow(48271, 1000 + (component.column % 2**20) ** 2, HASH_MODULUS)
