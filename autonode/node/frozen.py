"""A trained network for prediction without torch. Its selectors are precomputed and stored sparse."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autonode.node.kernels.cpu import fused_network
from autonode.support.serialization import Serializer

_CHUNK_ROWS = 256
DENSE_KEYS = ("frequencies", "phases", "amplitudes", "mixes", "head", "bias")  # in the order of `DenseTensors`
_LAYER_SERIALIZER = Serializer(
    fused_network.SparseLayer, "starts", "columns", "weights", "thresholds", "responses", sharpness="inverse_scales"
)


@dataclass(frozen=True)
class FrozenNetwork:
    dense: dict[str, np.ndarray]  # the embedding's and the head's arrays, as in `DenseTensors`
    layers: list[fused_network.SparseLayer]

    def predict_group_outputs(self, rows: np.ndarray, thread_count: int) -> np.ndarray:
        """Map (rows, features) to (groups, outputs, rows)."""
        chunks = [rows[start : start + _CHUNK_ROWS] for start in range(0, max(len(rows), 1), _CHUNK_ROWS)]
        if thread_count == 1 or len(chunks) == 1:
            return np.concatenate([self._fused_network.forward(chunk) for chunk in chunks], 2)
        with ThreadPoolExecutor(thread_count) as pool:
            return np.concatenate(list(pool.map(self._fused_network.forward, chunks)), 2)

    @cached_property
    def _fused_network(self) -> fused_network.FusedNetwork:
        return fused_network.FusedNetwork([self.dense[name] for name in DENSE_KEYS], self.layers)

    def to_arrays(self) -> dict[str, np.ndarray]:
        records = enumerate(_LAYER_SERIALIZER.serialize(layer) for layer in self.layers)
        return self.dense | {f"layer{index}.{name}": array for index, layer in records for name, array in layer.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "FrozenNetwork":
        layers = [
            _LAYER_SERIALIZER.deserialize({key: arrays[f"layer{index}.{key}"] for key in _LAYER_SERIALIZER.keys})
            for index in range(sum(name.endswith(".responses") for name in arrays))
        ]
        return cls({name: arrays[name] for name in DENSE_KEYS}, layers)
