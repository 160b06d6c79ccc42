"""Generated features, computed from their saved arrays as docs/format.md describes them."""

import numpy as np


def compute_generated_features(arrays, numbers, codes):
    """Return shape (row_count, generated_count) for `numbers` and category `codes`, each with a row for each row."""
    columns = list(np.asarray(numbers, np.float32).T)
    with np.errstate(all="ignore"):
        for operator, left, right in arrays["expressions"]:
            result = (np.add, np.subtract, np.multiply, np.divide)[operator](columns[left], columns[right])
            columns.append(np.where(np.abs(result) < 1e30, result, np.nan))

    def get_segment(name, offsets_name, index):
        return arrays[name][arrays[offsets_name][index] : arrays[offsets_name][index + 1]]

    def compute_code(component):
        if (column := arrays["component_columns"][component]) < 0:
            return np.asarray(codes, np.int64)[:, -1 - column]
        edges_below = (get_segment("edges", "edge_offsets", component) < columns[column][:, None]).sum(1)
        return np.where(np.isnan(columns[column]), 0, 1 + edges_below)

    for key in range(len(arrays["key_offsets"]) - 1):
        components = get_segment("key_components", "key_offsets", key)
        hashes = sum(arrays["multipliers"][component] * compute_code(component) for component in components)
        entries = (get_segment(name, "entry_offsets", key) for name in ("hashes", "statistics"))
        table, zeros = dict(zip(*entries, strict=True)), np.zeros(arrays["statistics"].shape[1])
        columns += list(np.array([table.get(value, zeros) for value in hashes % (2**31 - 1)]).T)
    return np.array(columns[np.shape(numbers)[1] :], np.float32).T
