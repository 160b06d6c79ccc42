"""Export a NODE model as one ONNX graph, from the table's raw columns to the prediction."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from autonode.data import conversion
from autonode.data.columns import CategoricalColumn, Column, NumericColumn, VectorColumn
from autonode.data.readers.base import get_decimal_mark
from autonode.data.schema import extract_column
from autonode.data.sources import open_source
from autonode.data.table import MISSING, UNKNOWN
from autonode.data.task import Task
from autonode.errors import InputError
from autonode.export.generated_onnx import add_generated_features
from autonode.export.onnx_builder import GraphBuilder
from autonode.export.text_inputs import compute_text_inputs, name_text_models
from autonode.families.base import Files
from autonode.families.node import deserialize_model
from autonode.families.stages import load_generated_features, load_text_model
from autonode.model.predictor import Model
from autonode.node.features import INDICATOR_VALUE, NodeFeatures
from autonode.node.frozen import FrozenNetwork
from autonode.node.kernels.cpu.fused_network import SparseLayer
from autonode.stats.metrics import MIN_PROBABILITY
from autonode.support.files import write_atomically
from autonode.support.messages import format_option

_MAX_FILE_BYTES = 2**31 - 1


def export_onnx(model: Model, path: Path) -> list[str]:
    """Write the graph to `path`. Return descriptions of what the export omits.

    Raises:
        InputError: If `model` has another family or a sparse link, or exceeds 2 GB, or `path` is a directory.
    """
    if {bag.family for _, bag in model.members} != {"node"}:
        raise InputError(
            f"{format_option('onnx')} requires a model of NODE alone. A run saves its best one in RUN/families/node."
        )
    if path.is_dir():
        raise InputError(f"{format_option('onnx', path)} is a directory.")
    graph = GraphBuilder({_get_input_name(model, column) for column in model.schema.columns})
    numbers, codes, cardinalities = _add_encoding(graph, model)
    text_names = name_text_models(model)

    def add_fit(files: Files) -> str:
        staged, numeric_count = numbers, model.schema.width - len(cardinalities)
        if text_model := load_text_model(files):
            text_input = graph.add_input(text_names[text_model], np.float32, text_model.width)
            staged, numeric_count = graph("Concat", staged, text_input, axis=1), numeric_count + text_model.width
        if generated := load_generated_features(files):
            staged = add_generated_features(graph, generated, staged, numeric_count, codes)
        return _add_fold_prediction(graph, files, staged, codes, cardinalities, model.task)

    terms = [
        graph("Mul", add_fit(files), float(weight * fit_weight))
        for weight, bag in model.members
        for fit_weight, files in zip(bag.normalized_weights, bag.fits, strict=True)
    ]
    _add_outputs(graph, graph.cast(graph("Sum", *terms), np.float64), numbers, model)
    omissions = _list_omissions(model)
    onnx_model = graph.to_model(f"NODE predicting {model.task.target}. It omits {'; '.join(omissions)}.")
    if onnx_model.ByteSize() > _MAX_FILE_BYTES:
        raise InputError("This NODE is larger than the 2 GB that an ONNX file can hold.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, onnx_model.SerializeToString())
    return omissions


def onnx_inputs(model: Model, data: Any) -> dict[str, np.ndarray]:
    """Convert raw rows to the inputs of the exported graph, parsing them as `Model.predict` does.

    Args:
        model: The model that was exported.
        data: Any table that `Model.predict` accepts.

    Returns:
        An array for each input name, to pass to `onnxruntime.InferenceSession.run`.
    """
    source = open_source(data, model.schema.names)
    rows, inputs = source.read(model.schema.resolve_input_columns(source.columns)), compute_text_inputs(model, data)
    for column in model.schema.columns:
        raw, name = extract_column(rows, column.path), _get_input_name(model, column)
        column = column.adapt_to_file(get_decimal_mark(rows.schema))
        if isinstance(column, NumericColumn):
            inputs[name] = conversion.to_numbers(raw, name, column.decimal_mark, column.placeholders or ())
        elif not isinstance(column, CategoricalColumn):
            inputs[name] = column.encode(raw).T.astype(np.float32)
        elif name not in inputs:  # no level is blank or has outer spaces
            inputs[name] = np.array(["", " unseen", *column.levels], object)[column.encode(raw)]
    return inputs


def _get_input_name(model: Model, column: Column) -> str:
    """Return the input name. Free text and annotated numbers can also be categorical, and then have two inputs."""
    has_two_inputs = (
        not isinstance(column, NumericColumn | CategoricalColumn)
        and model.schema.get_roles()[column.name] != column.role
    )
    return f"{column.name}:text" if has_two_inputs else column.name or "unnamed"


def _list_omissions(model: Model) -> list[str]:
    precomputed = [
        column.name
        for column in model.schema.columns
        if not isinstance(column, NumericColumn | CategoricalColumn | VectorColumn)
    ]
    return [
        "the parsing of files, and of other spellings of numbers and categories",
        *(
            [f"the features of the date and text columns {precomputed}, which it takes precomputed"]
            if precomputed
            else []
        ),
        *(["intervals, quantiles and densities"] if model.task.is_regression else []),
    ]


def _add_encoding(graph: GraphBuilder, model: Model) -> tuple[str | None, str | None, np.ndarray]:
    """Mirror `Schema.encode`. Return the numeric matrix and the code matrix, None if empty, and the cardinalities."""
    numbers, codes, numeric_inputs = [], [], set()
    for column in model.schema.columns:
        name = _get_input_name(model, column)
        if isinstance(column, NumericColumn):
            numeric_inputs.add(graph.add_input(name, np.float64))
            numbers.append(graph("Unsqueeze", graph.cast(_add_number_rescaling(graph, name, column), np.float32), [1]))
        elif isinstance(column, CategoricalColumn):
            codes.append(graph("Unsqueeze", _add_category_codes(graph, name, column, name in numeric_inputs), [1]))
        else:
            numbers.append(graph.add_input(name, np.float32, column.width))
    matrices = [graph("Concat", *parts, axis=1) if parts else None for parts in (numbers, codes)]
    return matrices[0], matrices[1], np.array(model.schema.cardinalities, np.int64)


def _add_number_rescaling(graph: GraphBuilder, name: str, column: NumericColumn) -> str:
    """Mirror `NumericColumn.rescale_numbers`. With knots, each linear segment applies from its first knot on."""
    if not column.knots:
        return graph("Div", graph("Sub", name, np.float64(column.offset)), np.float64(column.scale))
    knots, features, [unit] = map(np.array, column.knots)

    def add_line(index: int, slope: float) -> str:
        return graph("Add", graph("Mul", graph("Sub", name, knots[index]), np.float64(slope)), features[index])

    rescaled = add_line(0, 1 / unit)
    for index, slope in enumerate([*(np.diff(features) / np.diff(knots)), 1 / unit]):
        rescaled = graph("Where", graph("Less", name, knots[index]), rescaled, add_line(index, slope))
    return rescaled


def _add_category_codes(graph: GraphBuilder, name: str, column: CategoricalColumn, is_numeric: bool) -> str:
    code_by_level = column.codes
    lookup: dict[str, Any] = {"domain": "ai.onnx.ml", "default_int64": UNKNOWN}
    if not is_numeric:
        keys, codes = ["", *code_by_level], [MISSING, *code_by_level.values()]
        return graph("LabelEncoder", graph.add_input(name, object), keys_strings=keys, values_int64s=codes, **lookup)
    numbers = conversion.to_numbers(pa.array(column.levels, pa.large_string()), name)
    code_by_integer = {
        int(key): code
        for key, code in zip(numbers, code_by_level.values(), strict=True)
        if key % 1 == 0 and abs(key) < 2**63
    }
    looked_up = graph(
        "LabelEncoder",
        graph.cast(name, np.int64),
        keys_int64s=list(code_by_integer),
        values_int64s=list(code_by_integer.values()),
        **lookup,
    )
    looked_up = graph("Where", graph("Equal", graph("Floor", name), name), looked_up, UNKNOWN)
    return graph("Where", graph("IsNaN", name), MISSING, looked_up)


def _add_fold_prediction(
    graph: GraphBuilder, files: Files, numbers: str | None, codes: str | None, cardinalities: np.ndarray, task: Task
) -> str:
    """Add one fit's probabilities, shape (row_count, class_count), or standardized values, shape (row_count, 1)."""
    features, network, alpha = deserialize_model(files)
    if alpha != 1 and not task.is_regression:
        raise InputError("A NODE with a sparsemax or entmax link cannot be exported to ONNX.")
    inputs = _add_features(graph, features, numbers, codes, cardinalities)
    raw = _add_network(graph, network, inputs)  # (row_count, group_count, output_count)
    if task.has_distribution:
        logits, means = (graph("Slice", raw, [first], [1 << 30], [2], [3]) for first in (0, 1))
        raw = graph("ReduceSum", graph("Mul", graph("Softmax", logits, axis=2), means), [2])
    elif not task.is_regression:
        raw = graph("Softmax", graph("Pad", raw, [0, 0, int(task.kind == "binary"), 0, 0, 0]), axis=2)
    return graph("ReduceMean", raw, [1], keepdims=0)


def _add_features(
    graph: GraphBuilder, features: NodeFeatures, numbers: str | None, codes: str | None, cardinalities: np.ndarray
) -> str:
    """Mirror `NodeFeatures.transform`."""
    continuous, statistics = [numbers] if numbers else [], features.categories
    if len(statistics.columns):
        used_cardinalities = cardinalities[statistics.columns]
        rows = graph(
            "Add", graph("Gather", codes, statistics.columns, axis=1), used_cardinalities.cumsum() - used_cardinalities
        )
        continuous.append(graph("Flatten", graph("Gather", statistics.statistics, rows)))
    parts, indicators = [], []
    if continuous:
        ordered = graph("Gather", graph("Concat", *continuous, axis=1), features.column_order, axis=1)
        parts.append(_add_normal_scores(graph, graph.cast(ordered, np.float64), features))
    if len(features.missing_columns):
        indicators.append(graph("IsNaN", graph("Gather", numbers, features.missing_columns, axis=1)))
    if features.one_hot.size:
        indicators.append(graph("Equal", graph("Gather", codes, features.one_hot[0], axis=1), features.one_hot[1]))
    return graph(
        "Concat",
        *parts,
        *(graph("Mul", graph.cast(indicator, np.float32), INDICATOR_VALUE) for indicator in indicators),
        axis=1,
    )


def _add_normal_scores(graph: GraphBuilder, continuous: str, features: NodeFeatures) -> str:
    """Add the quantile transform: a binary search of each column's knots, then linear interpolation."""
    (knots, scores), first_knots = features.knots, features.knot_starts[:-1]
    last_knots, is_missing = features.knot_starts[1:] - 1, graph("IsNaN", continuous)
    clipped = graph(
        "Min",
        graph("Max", graph("Where", is_missing, knots[first_knots], continuous), knots[first_knots]),
        knots[last_knots],
    )
    low = graph.search_sorted(knots, features.knot_starts, clipped)
    knot_spacings = np.diff(knots, append=0)
    knot_spacings[last_knots] = np.inf
    increments = graph(
        "Mul",
        graph("Sub", clipped, graph("Gather", knots, low)),
        graph("Gather", np.diff(scores, append=0) / knot_spacings, low),
    )
    return graph(
        "Where", is_missing, 0.0, graph.cast(graph("Add", graph("Gather", scores, low), increments), np.float32)
    )


def _add_network(graph: GraphBuilder, network: FrozenNetwork, features: str) -> str:
    """Mirror `FrozenNetwork.predict_group_outputs`."""
    dense, parts = network.dense, [features]
    if embedded_count := len(dense["phases"]):
        embedded = graph("Unsqueeze", graph("Slice", features, [0], [embedded_count], [1]), [2])
        cosines = graph(
            "Cos", graph("Add", graph("Mul", embedded, dense["frequencies"][..., 0]), dense["phases"][..., 0])
        )
        parts.append(graph("Flatten", graph("Einsum", cosines, dense["amplitudes"], equation="ncw,csw->ncs")))
    if len(dense["mixes"]):
        parts.append(graph("MatMul", features, dense["mixes"].T))
    width = dense["mixes"].shape[1] + embedded_count * dense["amplitudes"].shape[1] + len(dense["mixes"])
    outputs: list[str] = []
    for layer in network.layers:
        outputs.append(_add_layer(graph, layer, graph("Concat", *parts, *outputs, axis=1), width))
        width += layer.output_count
    group_count, _, group_width = dense["head"].shape
    grouped = graph("Reshape", graph("Concat", *outputs, axis=1), [0, group_count, group_width])
    return graph("Add", graph("Einsum", grouped, dense["head"], equation="ngw,gow->ngo"), dense["bias"][..., 0])


def _add_layer(graph: GraphBuilder, layer: SparseLayer, activations: str, width: int) -> str:
    """Add one layer of oblivious trees. `activations` has shape (row_count, width)."""
    split_count, tree_count = len(layer.thresholds), len(layer.responses)
    selectors = np.zeros((width, split_count), np.float32)
    selectors[layer.columns, np.repeat(np.arange(split_count), np.diff(layer.starts))] = layer.weights
    margins = graph(
        "Mul", graph("Sub", graph("MatMul", activations, selectors), layer.thresholds), layer.inverse_scales
    )
    # The closed form of 1.5-entmax for two classes.
    clamped = graph("Clip", margins, -2.0, 2.0)
    gate_offsets = graph(
        "Mul", graph("Mul", clamped, 0.125), graph("Sqrt", graph("Sub", 8.0, graph("Mul", clamped, clamped)))
    )
    gates = graph("Reshape", graph("Add", gate_offsets, 0.5), [0, tree_count, 1, split_count // tree_count])
    nodes = graph("Identity", layer.responses[None])  # (rows, trees, channels, nodes); each level halves the nodes
    for level in range(split_count // tree_count):
        half = layer.responses.shape[2] >> (level + 1)
        left, right = (graph("Slice", nodes, [start], [start + half], [3]) for start in (0, half))
        nodes = graph("Add", left, graph("Mul", graph("Gather", gates, [level], axis=3), graph("Sub", right, left)))
    return graph("Flatten", nodes)


def _add_outputs(graph: GraphBuilder, averaged: str, numbers: str | None, model: Model) -> None:
    """Mirror `Model.predict_table` after the ensemble's weighted sum, and add the class decision."""
    task, calibration = model.task, model.calibration
    if model.constant:
        constant = [model.constant[0] * model.constant[1]] if task.has_distribution else model.constant
        averaged = graph("Add", averaged, np.array(constant, np.float64))
    if task.is_regression:
        value = graph("Add", graph("Mul", averaged, np.float64(task.scale)), np.float64(task.offset))
        if trend := task.trend:
            times = graph.cast(graph("Gather", numbers, [trend.feature_index], axis=1), np.float64)
            times = graph("Where", graph("IsNaN", times), np.float64(trend.knots[-1]), times)
            elapsed = graph("Max", graph("Sub", times, np.array(trend.knots)), np.float64(0))
            value = graph("Add", value, graph("MatMul", elapsed, np.array(trend.slope_changes)[:, None]))
        if task.minimum is not None:
            value = graph("Max", value, np.float64(task.minimum))
        graph.add_output("prediction", graph("Squeeze", value, [1]), np.float64)
        return
    if calibration.temperature != 1 or calibration.class_biases:
        floored = graph("Max", averaged, np.float64(MIN_PROBABILITY**2))
        logits = graph("Div", graph("Log", floored), np.float64(calibration.temperature))
        averaged = graph("Softmax", graph("Add", logits, np.array(calibration.class_biases or [0], np.float64)), axis=1)
    probabilities = graph("Div", averaged, graph("ReduceSum", averaged, [1]))
    weighted = graph("Mul", probabilities, np.array(calibration.class_weights or [1], np.float64))
    labels = task.decode_labels(np.arange(len(task.classes))).to_numpy(zero_copy_only=False)
    graph.add_output("prediction", graph("Gather", labels, graph("ArgMax", weighted, axis=1, keepdims=0)), labels.dtype)
    graph.add_output("probabilities", probabilities, np.float64, len(labels))
