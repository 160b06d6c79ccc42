"""Heuristics on target values: the positive class, label variants, count data and outliers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

_POSITIVE_LABELS = {"1", "true", "t", "yes", "y", "positive", "pos"}
_NEGATIVE_LABELS = {"0", "false", "f", "no", "n", "negative", "neg"}
_MISSING_LABELS = {"na", "n/a", "#n/a", "nan", "<na>", "null", "\\n", "?"}  # "None" and "-" are common class names
_MAX_COUNT = 100
_MIN_DISPERSION = 0.6  # variance over mean: 1 for Poisson counts, and far less for ratings
_MIN_DECAY_RATIO = 0.5  # of the frequency that a Poisson tail predicts
_TAIL_ROW_COUNT = 50
_MIN_TAIL_ROW_COUNT = 8
_MIN_OUTLIER_RATIO = 5.0
_OUTLIER_GAP = 10.0  # in mean log spacings: a Pareto tail exceeds it with probability exp(-10)
_TOTAL_TOLERANCE = 1e-4
_MAX_SENTINEL_FRACTION = 0.05


def choose_positive_index(classes: Sequence[Any], totals: np.ndarray) -> int:
    """Return the index of the conventional positive label of two, or else of the rarer one."""
    names = [str(label).strip().lower().removesuffix(".0") for label in classes]
    is_conventional = [name in _POSITIVE_LABELS for name in names]
    return is_conventional.index(True) if sum(is_conventional) == 1 else int(totals[1] <= totals[0])


def map_label_variants(counts: dict[str, int]) -> dict[str, str | None]:
    """Map each variant of a label to that label's most frequent variant, and a missing marker to None."""
    markers = {label for label in counts if label.strip().lower() in _MISSING_LABELS}
    keys = {label: label.strip().casefold() for label in counts if label not in markers}
    distinct_keys = set(keys.values())
    are_codes = all(re.fullmatch("[A-Z]{2,5}", label) for label in keys)
    if are_codes and not distinct_keys & (_POSITIVE_LABELS | _NEGATIVE_LABELS):  # NA beside EU and APAC
        markers.discard("NA")
    if len(distinct_keys) < 2:  # without the markers and the variants, nothing would be left to learn
        return {}
    if len(distinct_keys) > 2 and max(map(len, distinct_keys)) == 1:  # an alphabet, in which case matters
        keys = {label: label.strip() for label in keys}
    most_frequent = {keys[label]: label for label, _ in reversed(Counter(counts).most_common()) if label in keys}
    variants = {label: most_frequent[key] for label, key in keys.items() if most_frequent[key] != label}
    return variants | dict.fromkeys(markers)


def is_count_data(integers: np.ndarray) -> bool:
    """Return whether the values are distributed like counts: one mode besides zero, and a tail that decays to zero.

    Class codes have frequencies in no order, or stop at a last code that is still common.
    """
    if integers.min() < 0 or integers.max() > _MAX_COUNT:
        return False
    if integers.var() < _MIN_DISPERSION * (integers.mean() - (integers.min() > 0)):
        return False
    frequencies = np.bincount(integers.astype(np.int64)).astype(float)
    if frequencies[-1] > max(5, 0.02 * len(integers)):
        return False
    positive = frequencies[1:]  # zero is often inflated
    steps = np.diff(positive) / np.sqrt(positive[1:] + positive[:-1] + 1)  # in standard errors
    if (np.where(np.arange(len(steps)) < positive.argmax(), -steps, steps) > 3).any():
        return False
    previous, last, observed = frequencies[:-1], frequencies[1:], np.append(frequencies[2:], 0)
    last_lower_bound, value = last - np.sqrt(last), np.arange(2, len(frequencies) + 1)
    expected = (
        last_lower_bound * np.minimum(last_lower_bound / (previous + np.sqrt(previous) + 1), 1) * (value - 1) / value
    )
    return bool((observed + 2 * np.sqrt(observed + 1) >= _MIN_DECAY_RATIO * expected).all())


def find_total(target: np.ndarray) -> list[float]:
    """Return the one value that is the sum of all the others, if there is one."""
    largest = target[np.abs(target).argmax()]
    remaining = target[target != largest]
    with np.errstate(over="ignore", invalid="ignore"):
        is_total = len(remaining) == len(target) - 1 and abs(remaining.sum() - largest) <= _TOTAL_TOLERANCE * abs(
            largest
        )
    return [float(largest)] if is_total and np.count_nonzero(remaining) >= _MIN_TAIL_ROW_COUNT else []


def find_outliers(target: np.ndarray) -> list[float]:
    """Return the few values that are a total of the others, or lie far beyond the target's estimated tail."""
    largest = target[np.abs(target).argmax()]
    remaining = target[target != largest]
    if total := find_total(target):
        return [*total, *find_outliers(remaining)]
    max_row_count = max(len(target) // 1000, 3 if len(target) >= 100 else 1)
    distances = np.abs(target / 2 - np.median(target[:: len(target) // 100_000 + 1] / 2))  # halved against overflow
    if re.fullmatch(r"-?9{3,}\.0", repr(float(largest))):  # a conventional marker of a missing value
        max_row_count += min(len(target) - len(remaining), int(_MAX_SENTINEL_FRACTION * len(target)))
    top_count = min(max_row_count + _TAIL_ROW_COUNT, len(target) // 2 + 1)
    rows = np.argpartition(-distances, top_count - 1)[:top_count]
    rows = rows[distances[rows] > 0]
    rows = rows[np.argsort(-distances[rows])]
    logarithms = np.log(distances[rows])
    for row_count in range(min(max_row_count, len(rows) - _MIN_TAIL_ROW_COUNT), 0, -1):
        if (gap := logarithms[row_count - 1] - logarithms[row_count]) > np.log(_MIN_OUTLIER_RATIO):
            tail = logarithms[row_count : row_count + _TAIL_ROW_COUNT]
            outliers = np.unique(target[rows[:row_count]])
            # The mean excess is Hill's estimate of the tail's mean log spacing. Many different values are a real mode.
            if gap > _OUTLIER_GAP * (tail[:-1] - tail[-1]).mean() and len(outliers) <= 10:
                return outliers.tolist()
    return []
