"""`GeneratedFeatures.transform` as ONNX nodes."""

import numpy as np

from autonode.export.onnx_builder import GraphBuilder
from autonode.features.generated import HASH_MODULUS, MAX_MAGNITUDE, GeneratedFeatures

_ONNX_OPERATORS = ("Add", "Sub", "Mul", "Div")  # in the order of `generated.OPERATORS`


def add_generated_features(
    graph: GraphBuilder, features: GeneratedFeatures, numbers: str | None, numeric_count: int, codes: str | None
) -> str:
    """Return `numbers`, shape (row_count, numeric_count), with the generated features appended."""
    expressions = features.expressions
    if numbers:  # as `NumericColumn.rescale_numbers` does. ONNX leaves the result of Clip undefined for NaN.
        is_huge = graph("Greater", graph("Abs", numbers), MAX_MAGNITUDE)
        numbers = graph("Where", is_huge, graph("Mul", graph("Sign", numbers), MAX_MAGNITUDE), numbers)
    while len(expressions):  # in batches whose operands all exist
        batch_size = int(np.append(expressions[:, 1:].max(1) < numeric_count, False).argmin())
        numbers = graph("Concat", numbers, _add_expressions(graph, expressions[:batch_size], numbers), axis=1)
        expressions, numeric_count = expressions[batch_size:], numeric_count + batch_size
    statistics = _add_key_statistics(graph, features, numbers, codes) if features.key_count else None
    return graph("Concat", *filter(None, [numbers, statistics]), axis=1)


def _add_expressions(graph: GraphBuilder, expressions: np.ndarray, numbers: str | None) -> str:
    operators, *operands = expressions.T.copy()
    left, right = (graph("Gather", numbers, columns, axis=1) for columns in operands)
    result = left
    for operator in np.unique(operators):
        result = graph("Where", operators == operator, graph(_ONNX_OPERATORS[operator], left, right), result)
    return graph("Where", graph("Less", graph("Abs", result), MAX_MAGNITUDE), result, np.nan)


def _add_key_statistics(
    graph: GraphBuilder, features: GeneratedFeatures, numbers: str | None, codes: str | None
) -> str:
    columns = features.component_columns
    multipliers = np.zeros((len(columns), features.key_count), np.int64)
    keys = np.repeat(np.arange(features.key_count), np.diff(features.key_offsets))
    multipliers[features.key_components, keys] = features.multipliers[features.key_components]
    component_codes = []
    if len(categorical := np.flatnonzero(columns < 0)):
        component_codes.append(graph("Gather", codes, ~columns[categorical], axis=1))
    if len(numeric := np.flatnonzero(columns >= 0)):
        component_codes.append(_add_bin_codes(graph, features, numeric, numbers))
    sums = graph("MatMul", graph("Concat", *component_codes, axis=1), multipliers[[*categorical, *numeric]])
    hashes = graph.cast(graph("Mod", sums, np.int64(HASH_MODULUS)), np.int32)
    entries = graph.search_sorted(features.hashes, features.entry_offsets, hashes)
    is_seen = graph("Equal", graph("Gather", features.hashes, entries), hashes)
    statistics = np.vstack([features.statistics, np.zeros_like(features.statistics[:1])])
    rows = graph("Where", is_seen, entries, np.int64(len(features.hashes)))
    return graph("Flatten", graph.cast(graph("Gather", statistics, rows), np.float32))


def _add_bin_codes(
    graph: GraphBuilder, features: GeneratedFeatures, components: np.ndarray, numbers: str | None
) -> str:
    edges = np.split(features.edges, features.edge_offsets[1:-1])
    # The lowest value of each bin: an edge belongs to the bin below it.
    lows = [np.append(np.float32(-np.inf), np.nextafter(edges[index], np.float32(np.inf))) for index in components]
    offsets = np.cumsum([0, *map(len, lows)])
    values = graph("Gather", numbers, features.component_columns[components], axis=1)
    bins = graph("Sub", graph.search_sorted(np.concatenate(lows), offsets, values), offsets[:-1] - 1)
    return graph("Where", graph("IsNaN", values), np.int64(0), bins)
