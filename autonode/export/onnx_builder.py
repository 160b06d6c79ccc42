"""A builder for ONNX graphs."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autonode import __version__

_OPSETS = {"": 18, "ai.onnx.ml": 2}
_IR_VERSION = 8


class GraphBuilder:
    """Build a graph one node at a time: `graph("Add", name, 1.0)` adds a node and returns the name of its output.

    A string input names a value in the graph. Any other input becomes a constant, and a Python float becomes float32.

    Args:
        reserved_names: The graph's input names, which generated names and output names must avoid.
    """

    def __init__(self, reserved_names: set[str]) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._used_names, self._name_index = set(reserved_names), 0

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, [output := self._generate_name()], **attributes))
        return output

    def cast(self, value: str, dtype: type) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def search_sorted(self, table: np.ndarray, offsets: np.ndarray, values: str) -> str:
        """Return the index in `table` of the last entry that is at most each value, or else of its column's first.

        Column `j` of `values`, shape (row_count, column_count), searches `table[offsets[j] : offsets[j + 1]]`.
        """
        low, entries, counts = self("Identity", offsets[:-1]), self("Identity", table), np.diff(offsets)
        while (half_counts := counts >> 1).any():
            middle = self("Add", low, half_counts)
            low = self("Where", self("LessOrEqual", self("Gather", entries, middle), values), middle, low)
            counts = counts - half_counts
        return low

    def add_input(self, name: str, dtype: type, *row_shape: int) -> str:
        self._inputs[name] = _make_value_info(name, dtype, row_shape)
        return name

    def add_output(self, name: str, value: str, dtype: Any, *row_shape: int) -> None:
        while name in self._used_names:
            name += "_"
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(_make_value_info(name, dtype, row_shape))

    def to_model(self, description: str) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "node", list(self._inputs.values()), self._outputs, self._constants)
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="autonode",
            producer_version=__version__,
            doc_string=description,
        )

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self._constants.append(numpy_helper.from_array(array, name := self._generate_name()))
        return name

    def _generate_name(self) -> str:
        while (name := f"v{self._name_index}") in self._used_names:
            self._name_index += 1
        self._used_names.add(name)
        return name


def _make_value_info(name: str, dtype: Any, row_shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["rows", *row_shape])
