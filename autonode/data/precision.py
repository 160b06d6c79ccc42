"""Rescale numbers so that distinct values stay distinct in float32."""

import numpy as np

_MIN_DISTINCT_FRACTION = 0.95  # of a sample's distinct values, which must stay distinct
_MAX_GAPS = 16
_GAP_FACTOR = 1000  # times the median step between neighbouring values


def choose_offset_and_scale(sample: np.ndarray) -> tuple[float, float]:
    """Return an offset and a scale for values that are far from zero, huge or tiny, or else (0, 1)."""
    if not len(sample):
        return 0.0, 1.0
    low, median, high = np.quantile(sample[:: len(sample) // 2000 + 1], [0.01, 0.5, 0.99], method="nearest")
    if (spread := high / 2 - low / 2) == 0:
        spread = np.abs(sample / 2 - median / 2).max() or 1.0
    return (float(median) if abs(median) / 100 > spread else 0.0), (1.0 if 1e-6 < spread < 1e12 else float(spread))


def find_knots(sample: np.ndarray, offset: float, scale: float) -> list[list[float]] | None:
    """Return the values and the features at the knots of an increasing map that narrows the gaps between clusters.

    Return None if `offset` and `scale` suffice, as they do unless a sentinel or a far cluster widens the range.
    """
    distinct = np.unique(sample[:: len(sample) // 2000 + 1])
    with np.errstate(over="ignore"):
        features, steps = ((distinct - offset) / scale).astype(np.float32), np.diff(distinct)
    if len(distinct) < 3 or 1 + np.count_nonzero(np.diff(features)) >= _MIN_DISTINCT_FRACTION * len(distinct):
        return None
    unit = np.quantile(steps, 0.5, method="lower")
    widest = np.sort(np.argsort(steps)[-_MAX_GAPS:])
    if not len(gaps := widest[steps[widest] > _GAP_FACTOR * unit]) or not np.isfinite(steps).all():
        return None
    steps[gaps] = 0
    steps[gaps] = np.clip(steps.sum(), unit, None)  # as wide as all the clusters, so that they stay apart
    positions = np.append(0, steps.cumsum()) / unit
    indices = np.unique([0, *gaps, *(gaps + 1), len(distinct) - 1])
    return [distinct[indices].tolist(), (positions[indices] - np.median(positions)).tolist(), [float(unit)]]


def apply_knots(numbers: np.ndarray, knots: list[list[float]]) -> np.ndarray:
    """Apply the piecewise-linear map of `find_knots`. Beyond the outer knots, it has the within-cluster slope."""
    values, features, [unit] = knots
    with np.errstate(over="ignore"):
        return np.interp(numbers, values, features) + (numbers - numbers.clip(values[0], values[-1])) / unit
