"""Estimate a regression target's trend in time. Trees cannot extrapolate, so the families fit the residuals."""

from dataclasses import dataclass

import numpy as np

_BIN_COUNT = 32
_MIN_BIN_COUNT = 8
_LOOKBACK_FRACTIONS = (1.0, 0.5, 0.25)
_MAX_ERROR_RATIO = 0.75  # of the backtest's squared error without a slope
_DAYS_PER_YEAR = 365.25
_WEEKS_PER_YEAR = 52
_MIN_SEASONAL_YEARS = 1.5
_MIN_ANNUAL_CORRELATION = 0.3


@dataclass(frozen=True)
class Trend:
    """A continuous piecewise-linear function of one number feature, in the target's units."""

    feature_index: int
    knots: list[float]  # the last is the latest training time
    slope_changes: list[float]  # at each knot

    def predict(self, numbers: np.ndarray) -> np.ndarray:
        """Return shape (row_count,) for `Table.numbers`. A missing time counts as the latest training time."""
        times = numbers[:, self.feature_index].astype(np.float64)
        times = np.where(np.isnan(times), self.knots[-1], times)
        return np.maximum(times[:, None] - self.knots, 0) @ self.slope_changes


def fit_trend(
    times: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray | None,
    window_starts: list[float],
    feature_index: int,
    is_in_days: bool,
) -> Trend | None:
    """Fit a piecewise-linear trend, or return None if every slope is zero.

    Each validation window's slope is estimated from the rows before it, and the final slope from all rows.

    Args:
        times: The time feature, shape (row_count,), without NaN.
        target: The target in its original units, shape (row_count,).
        weights: Optional row weights.
        window_starts: The first time of each validation window.
        feature_index: The time feature's column index in `Table.numbers`.
        is_in_days: Whether `times` are days, which enables the removal of an annual cycle.
    """
    weights = np.ones(len(times)) if weights is None else weights
    histories = [*(times < start for start in window_starts), np.ones(len(times), bool)]
    slopes = [_estimate_slope(times[rows], target[rows], weights[rows], is_in_days) for rows in histories]
    if not any(slopes):
        return None
    knots = [float(times.min()), *window_starts, float(times.max())]
    return Trend(feature_index, knots, np.diff([0, slopes[0], *slopes]).tolist())


def has_annual_cycle(days: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the detrended weekly means correlate with those of a year earlier."""
    is_dated = ~np.isnan(days)
    weeks = ((days[is_dated] - np.nanmin(days)) * _WEEKS_PER_YEAR / _DAYS_PER_YEAR).astype(int)
    present, indices = np.unique(weeks, return_inverse=True)
    has_earlier = np.isin(present - _WEEKS_PER_YEAR, present)
    if has_earlier.sum() < _MIN_BIN_COUNT:
        return False
    means = np.bincount(indices, target[is_dated]) / np.bincount(indices)
    # At most one degree a year, or the polynomial would absorb the cycle.
    residuals = means - np.polynomial.Polynomial.fit(present, means, min(present[-1] // _WEEKS_PER_YEAR, 3))(present)
    later, earlier = residuals[has_earlier], residuals[present.searchsorted(present[has_earlier] - _WEEKS_PER_YEAR)]
    return bool(later @ earlier > _MIN_ANNUAL_CORRELATION * np.linalg.norm(later) * np.linalg.norm(earlier))


def _estimate_slope(times: np.ndarray, target: np.ndarray, weights: np.ndarray, is_in_days: bool) -> float:
    """Return the slope whose extrapolation does best in a backtest, or 0 if none clearly beats the latest level."""
    if not len(times) or not (span := np.ptp(times)):
        return 0.0
    bins = ((times - times.min()) / span * (_BIN_COUNT - 1e-6)).astype(int)
    totals = np.bincount(bins, weights)
    centers, means = (np.bincount(bins, weights * each)[totals > 0] / totals[totals > 0] for each in (times, target))
    if len(centers) < _MIN_BIN_COUNT:
        return 0.0
    if is_in_days and span > _MIN_SEASONAL_YEARS * _DAYS_PER_YEAR:
        means = means - _fit_annual_cycle(times, target, weights, bins)[totals > 0] / totals[totals > 0]

    def fit_slope(bin_count: int, lookback: float) -> float:
        used = slice(bin_count - max(round(lookback * bin_count), 3), bin_count)
        offsets = centers[used] - centers[used].mean()
        return float(offsets @ means[used] / (offsets @ offsets))

    def compute_backtest_error(lookback: float | None) -> float:
        error, horizon = 0.0, len(centers) // 4
        for origin in range(len(centers) // 2, len(centers) - 1):
            latest, future = slice(origin - 2, origin), slice(origin, origin + horizon)
            slope = 0.0 if lookback is None else fit_slope(origin, lookback)
            forecast = means[latest].mean() + slope * (centers[future] - centers[latest].mean())
            error += np.square(forecast - means[future]).sum()
        return error

    error, lookback = min((compute_backtest_error(each), each) for each in _LOOKBACK_FRACTIONS)
    return fit_slope(len(centers), lookback) if error < _MAX_ERROR_RATIO * compute_backtest_error(None) else 0.0


def _fit_annual_cycle(days: np.ndarray, target: np.ndarray, weights: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return each bin's weighted sum of two annual harmonics, which are fitted together with a line."""
    angles = 2 * np.pi / _DAYS_PER_YEAR * days[:, None] * [1, 2]
    design = np.column_stack([np.sin(angles), np.cos(angles), np.ones(len(days)), (days - days.mean()) / np.ptp(days)])
    weighted = design.T * weights
    coefficients = np.linalg.lstsq(weighted @ design, weighted @ target, rcond=1e-6)[0]
    return np.bincount(bins, weights * (design[:, :4] @ coefficients[:4]))
