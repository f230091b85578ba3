"""Choosing the interval that a tensor's 256 levels cover. Every interval contains zero."""

from collections.abc import Callable

import numpy as np

from edgesod.quantize.statistics import Statistics

Range = tuple[float, float]

TAIL = 1e-5
#: How much more an error of clipping counts than one of rounding: the rare large values are those of the objects.
CLIPPING = 4


def min_max(statistics: Statistics, symmetric: bool) -> Range:
    return statistics.low, statistics.high


def percentile(statistics: Statistics, symmetric: bool) -> Range:
    """Clip 0.001% of the non-zero values at each end."""
    lower, upper, counts = statistics.bins()
    first, last = np.searchsorted(counts.cumsum() / counts.sum(), [TAIL, 1 - TAIL])
    return lower[first], upper[last]


def least_squares(statistics: Statistics, symmetric: bool) -> Range:
    """Minimise the squared error of clipping plus that of rounding, step² / 12 per value."""
    lower, upper, counts = statistics.bins()
    centres, shares = (lower + upper) / 2, np.geomspace(1, 1 / 32, 81)
    lows, highs = min(statistics.low, 0) * shares, max(statistics.high, 0) * shares
    below = np.minimum(centres - lows[:, None], 0) ** 2 @ counts
    above = np.maximum(centres - highs[:, None], 0) ** 2 @ counts
    width = 2 * np.maximum(-lows[:, None], highs) if symmetric else highs - lows[:, None]
    error = CLIPPING * (below[:, None] + above) + counts.sum() * (width / 255) ** 2 / 12
    i, j = np.unravel_index(error.argmin(), error.shape)
    return float(lows[i]), float(highs[j])


def entropy(statistics: Statistics, symmetric: bool) -> Range:
    """Minimise the Kullback-Leibler divergence between clipped magnitudes and their 128-level version."""
    lower, upper, counts = statistics.bins()
    near, far = np.sort(np.abs([lower, upper]), axis=0)
    edges = np.linspace(0, statistics.peak, 2049)
    fine = np.diff(((edges[:, None] - near) / np.maximum(far - near, 1e-30)).clip(0, 1) @ counts).clip(0)

    def divergence(kept: int) -> float:
        level, occupied = np.arange(kept) * 128 // kept, fine[:kept] > 0
        coarse = (np.bincount(level, fine[:kept]) / np.bincount(level, occupied).clip(1))[level] * occupied
        clipped = np.append(fine[: kept - 1], counts.sum() - fine[: kept - 1].sum()).clip(0)
        p, q = clipped / counts.sum() + 1e-12, coarse / max(coarse.sum(), 1e-12) + 1e-12
        return float(p @ np.log(p / q))

    limit = edges[min(range(2048, 127, -32), key=divergence)]
    return max(statistics.low, -limit), min(statistics.high, limit)


METHODS: dict[str, Callable[[Statistics, bool], Range]] = {
    "mse": least_squares,
    "minmax": min_max,
    "percentile": percentile,
    "entropy": entropy,
}


def choose_range(statistics: Statistics, method: str, symmetric: bool) -> Range:
    measured = statistics.histogram is not None and statistics.bins()[2].size > 0
    low, high = (METHODS[method] if measured else min_max)(statistics, symmetric)
    return min(float(low), 0.0), max(float(high), 0.0)
